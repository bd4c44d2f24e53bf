"""Works out which messages of a lane a compaction keeps, and what that frees."""

import array
import bisect
import functools
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable

import attrs

from kvlog.keys.newest import NewestOffsets
from kvlog_store.format.frames import (
    Frame,
    decode_body,
    empty_frame,
    keeping,
    keys_of,
    offsets_of,
)

_STRETCH_BYTES = 16 * 1024
"""Messages within this many bytes are taken to be of one size."""


@attrs.define
class SegmentSurvey:
    span: range
    messages: int = 0
    bytes: int = 0
    kept_messages: int = 0
    kept_bytes: int = 0
    """An estimate."""
    has_expired_key: bool = False
    """Whether it has a message of a key whose tombstone is about to go."""
    has_doomed: bool = False
    """Whether it loses a message that may be its key's newest in the lane."""


class LaneSurvey:
    def __init__(self, spans: list[range]) -> None:
        self.segments = list(map(SegmentSurvey, spans))
        self.end = 0
        """Later messages were not seen, and stay. A segment may end in some that await a sync."""
        self.has_tombstones = False
        self.newest_doomed: list[int] = []
        self._kept = array.array("Q")

    def run(
        self,
        frames: Iterable[Frame],
        expired_keys: set[bytes],
        doomed: Collection[int],
        is_awaited: Callable[[str, int], bool],
    ) -> None:
        """It keeps each key's newest message unless that is `doomed`, and those without a key.

        A redriven message stays while `is_awaited(marker, offset)`, and supersedes nothing.
        """
        newest, others = NewestOffsets(), array.array("Q")
        stretches = array.array("Q")  # of each: its segment, its end, its messages and its bytes
        number = messages = size = 0
        for frame in frames:
            while frame.position >= self.segments[number].span.stop:
                stretches.extend((number, self.segments[number].span.stop, messages, size))
                number, messages, size = number + 1, 0, 0
            body, self.end = decode_body(frame), frame.end
            keys, offsets = keys_of(body), offsets_of(frame, body)
            if body.audience is not None:
                others.extend(filter(functools.partial(is_awaited, body.audience), offsets))
            else:
                newest.add(keys, offsets, frame.unpacked_bytes)
                if None in keys:
                    others.extend(at for at, key in zip(offsets, keys, strict=True) if key is None)
                if expired_keys and not expired_keys.isdisjoint(keys):
                    self.segments[number].has_expired_key = True
                self.has_tombstones |= frame.has_tombstones
            messages, size = messages + len(offsets), size + frame.weight * bool(offsets)
            if size >= _STRETCH_BYTES:
                stretches.extend((number, frame.end, messages, size))
                messages = size = 0
        stretches.extend((number, self.end, messages, size))
        kept = newest.finish()
        kept = heapq.merge(kept, others) if others else kept
        self._kept = array.array("Q", kept)
        if doomed:
            self.newest_doomed = list(filter(doomed.__contains__, self._kept))
            self._kept = array.array("Q", itertools.filterfalse(doomed.__contains__, self._kept))
        self._tally(stretches)
        ordered = sorted(doomed)
        for segment in self.segments:
            first = bisect.bisect_left(ordered, segment.span.start)
            segment.has_doomed = first < bisect.bisect_left(ordered, segment.span.stop)

    def _tally(self, stretches: "array.array[int]") -> None:
        before = 0
        for at in range(0, len(stretches), 4):
            number, end, messages, size = stretches[at : at + 4]
            kept = (through := bisect.bisect_left(self._kept, end)) - before
            if messages:
                segment = self.segments[number]
                segment.messages += messages
                segment.bytes += size
                segment.kept_messages += kept
                segment.kept_bytes += size * kept // messages
            before = through

    def compacted(self, frame: Frame) -> Frame:
        kept, unseen = self._kept, range(max(frame.position, self.end), frame.end)
        first, stop = bisect.bisect_left(kept, frame.position), bisect.bisect_left(kept, frame.end)
        if first == stop and not unseen:
            return empty_frame(frame.position, frame.span, frame.timestamp_us)
        if stop - first + len(unseen) == frame.span:
            return frame
        body, wanted = decode_body(frame), {*kept[first:stop], *unseen}
        staying = map(wanted.__contains__, offsets_of(frame, body))
        return keeping(frame, body, list(itertools.compress(itertools.count(), staying)))
