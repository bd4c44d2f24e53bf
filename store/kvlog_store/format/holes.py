"""Frames with holes, as a rewrite leaves them. Pure functions, no I/O."""

from collections.abc import Iterable, Iterator, Sequence

from kvlog_store.format.frames import Frame, empty_frame
from kvlog_store.records import SparseSpan


def holes_in(frame: Frame) -> int:
    """A gap has none."""
    return frame.span - frame.count


def is_empty(frame: Frame) -> bool:
    return frame.count == 0


def joining_empty(frames: Iterable[Frame]) -> Iterator[Frame]:
    """One empty frame for each run of them. It has their highest time, which seeks rely on."""
    held = None
    for frame in frames:
        if held and is_empty(frame) and held.end == frame.position:
            newest_us = max(held.timestamp_us, frame.timestamp_us)
            held = empty_frame(held.position, held.span + frame.span, newest_us)
            continue
        if held:
            yield held
        held = frame if is_empty(frame) else None
        if not held:
            yield frame
    if held:
        yield held


def widened(span: SparseSpan | None, position: int, frames: Sequence[Frame]) -> SparseSpan | None:
    """A span that also covers these frames, which start at `position`, if they have holes."""
    if not (holes := sum(map(holes_in, frames))):
        return span
    end = position + sum(frame.span for frame in frames)
    return (
        SparseSpan(span.start, end, span.holes + holes)
        if span
        else SparseSpan(position, end, holes)
    )
