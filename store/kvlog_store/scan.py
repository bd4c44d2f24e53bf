"""Reading through any back end's log: a range of its frames, and a check of all that it holds."""

import bisect
import contextlib
import math
from collections.abc import Generator, Iterator, Sequence

import attrs

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.findings import Finding, VerifiedLog, finding_of
from kvlog_store.format.frames import Frame, before_position, decode_body, from_position, offsets_of
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import LaneInfo, MarkerRecord, lane_name
from kvlog_store.rows import read_rows


def frames_between(
    log: LogStore,
    lane: int,
    start: int,
    end: int,
    place: int | None = None,
    *,
    unconfirmed: bool = False,
) -> Generator[Frame, None, None]:
    """Those that have a position from `start` and before `end`. The rest is as for a cursor.

    No position comes twice, even if frames are merged meanwhile.
    """
    given = 0
    with contextlib.closing(log.cursor(lane, start, place, unconfirmed=unconfirmed)) as cursor:
        while cursor.position < end and (frames := cursor.read()):
            frames[0], given = from_position(frames[0], given), frames[-1].end
            yield from (frame for frame in frames if frame.position < end)
            continue  # for signals: see threads.py


def frames_within(log: LogStore, lane: int, start: int, end: int) -> Generator[Frame, None, None]:
    """`frames_between`, with the first and the last cut to these bounds."""
    with contextlib.closing(frames_between(log, lane, start, end)) as frames:
        yield from (before_position(from_position(frame, start), end) for frame in frames)


def first_frame(
    log: LogStore, lane: int, start: int, end: int, place: int | None = None
) -> Frame | None:
    with contextlib.closing(frames_between(log, lane, start, end, place)) as frames:
        return next(frames, None)


def first_us(log: LogStore, lane: int, position: int = 0, default: float = math.inf) -> float:
    """The time of the first frame from there on. `default` at the lane's end, or at damage."""
    with (
        contextlib.suppress(CorruptionError),
        contextlib.closing(log.cursor(lane, position)) as cursor,
    ):
        if found := cursor.peek():
            return found[1]
    return default


def epoch(log: LogStore) -> int:
    """A number that rises once messages have been removed, in whatever way."""
    infos = map(log.lane_info, range(log.options().lanes))
    return sum(info.start + info.rewrites for info in infos)


def is_hole(log: LogStore, lane: int, position: int) -> bool:
    """Whether compaction or erasing has removed the message that was there."""
    return bool(holes_among(log, lane, log.lane_info(lane), [position]))


def holes_among(log: LogStore, lane: int, info: LaneInfo, positions: Sequence[int]) -> list[int]:
    """Those of these rising positions whose messages compaction or erasing has removed."""

    def between(start: int, end: int) -> Sequence[int]:
        return positions[bisect.bisect_left(positions, start) : bisect.bisect_left(positions, end)]

    holes: list[int] = []
    for inside in filter(None, (between(span.start, span.end) for span in info.sparse)):
        for frame in frames_between(log, lane, inside[0], inside[-1] + 1):
            if wanted := between(frame.position, frame.end):
                holes += sorted(set(wanted).difference(offsets_of(frame, decode_body(frame))))
    return holes


def count_from(log: LogStore, lane: int, info: LaneInfo, position: int) -> int:
    """`info.count_from`, made exact by reading the rest of a sparse span, unless it is damaged."""
    first = max(position, info.start)
    for span in info.sparse:
        if span.start < first < (end := min(span.end, info.end)):
            with contextlib.suppress(CorruptionError, UnsupportedFormatError):
                counts = (frame.count for frame in frames_within(log, lane, first, end))
                return sum(counts) + info.count_from(end)
    return info.count_from(first)


def verify_by_reading(store: Store, name: str) -> VerifiedLog:
    """Read every marker and message. It finds only the first damage in each lane."""
    damage: list[Finding] = []
    messages, newer = 0, None

    @contextlib.contextmanager
    def noting_damage(where: str) -> Iterator[None]:
        nonlocal newer
        try:
            yield
        except UnsupportedFormatError as error:
            newer = newer or str(error)
        except CorruptionError as error:
            damage.append(attrs.evolve(finding_of(error), file=error.file or where))

    with (
        noting_damage(f"log {name!r}"),
        contextlib.closing(store.open_log(name, None, store.timeouts)) as log,
    ):
        markers: dict[str, list[MarkerRecord]] = {}
        with noting_damage(f"log {name!r}"):
            for marker in log.markers.names():
                with noting_damage(f"marker {marker!r}"):
                    markers[marker] = log.markers.load(marker) or []
        options = log.options()
        for lane in range(options.lanes):
            with noting_damage(f"log {name!r}, {lane_name(lane, options.buckets)}"):
                info = log.lane_info(lane)
                for frame in frames_between(log, lane, info.start, info.end):
                    messages += len(decode_body(frame).contents)
                for marker, records in markers.items():
                    if records:
                        read_rows(log.markers, marker, lane, records[lane].progress)
                    if records and records[lane].progress.unread > info.end:
                        raise CorruptionError(f"marker {marker!r} is past the lane's end")
                    continue  # for signals: see threads.py
    return VerifiedLog(name=name, messages=messages, damage=tuple(damage), unsupported=newer)
