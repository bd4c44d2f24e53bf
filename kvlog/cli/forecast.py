"""Counts the messages that a change would remove or skip. It only reads."""

import array
import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import attrs

from kvlog.keys.newest import NewestOffsets
from kvlog.standby import if_read
from kvlog_readers.source import valid_progress, valid_rows
from kvlog_store.clock import now_us
from kvlog_store.format.frames import ExtendedBody, decode_body, keys_of, offsets_of, times_of
from kvlog_store.protocol import LogStore
from kvlog_store.records import StoredOptions
from kvlog_store.scan import count_from, frames_between, frames_within

_NEXT_PASS_SECONDS = 1.0
"""Retention applies a change within this time, so what expires until then goes with it."""

_Segment = tuple[int, int, int, float]
"""Its newest time, its lane, its end and about how many bytes it takes."""


@attrs.frozen
class Removal:
    messages: int
    unread: int
    """Those that some marker has not passed, or all if there is no marker."""
    exact: bool


class Forecast:
    def __init__(self, store: LogStore) -> None:
        self._store = store
        self._options = store.options()
        self._lanes = range(self._options.lanes)

    def of_options(self, new: StoredOptions) -> Removal | None:
        """What goes by the rules that `new` adds or tightens. None if nothing does."""
        old, cuts = self._options, [0] * len(self._lanes)
        if new.ttl is not None and new.ttl < (old.ttl or math.inf):
            cuts = [self._store.seek_time(lane, _cutoff_us(new.ttl)) for lane in self._lanes]
        if new.delete_when_read and not old.delete_when_read:
            cuts = list(map(max, cuts, self._slowest(if_read(self._store.markers.names()))))
        overfull = _dropping_at(new) < _dropping_at(old) and self._store.size() > _dropping_at(new)
        if overfull:
            cuts = self._cuts_to_fit(cuts, _dropping_at(new))
        if keeps_less := (kept := new.keep_bytes or math.inf) < (old.keep_bytes or math.inf):
            cuts = [max(cut, self._cut_to_keep(lane, kept)) for lane, cut in enumerate(cuts)]
        holes: list[Sequence[int]] = [()] * len(cuts)
        if new.compact and (not old.compact or new.tombstone_ttl < old.tombstone_ttl):
            read = self._slowest() if self._store.markers.names() else None
            holes = [self._compacted(lane, cut, new, read) for lane, cut in enumerate(cuts)]

        def count(starts: Sequence[int]) -> int:
            lanes = zip(holes, map(max, starts, cuts), strict=True)
            after = (len(offsets) - bisect.bisect_left(offsets, first) for offsets, first in lanes)
            return self._between(starts, cuts) + sum(after)

        messages = count([0] * len(cuts))
        is_exact = not (overfull or keeps_less)
        return Removal(messages, count(self._slowest()), is_exact) if messages else None

    def expiring_early(self, ttl: float | None) -> int:
        """How many scheduled messages would go before their time, beside those that go now."""
        if ttl is None or ttl >= (self._options.ttl or math.inf):
            return 0
        store, count = self._store, 0
        for lane in self._lanes:
            cut, end = store.seek_time(lane, _cutoff_us(ttl)), store.lane_info(lane).end
            for frame in frames_within(store, lane, cut, end):
                if frame.has_flags and isinstance(body := decode_body(frame), ExtendedBody):
                    times = times_of(frame.timestamp_us, body), body.delivery_times or ()
                    pairs = zip(*times, strict=False)
                    count += sum(1 for stored, due in pairs if due and due - stored >= ttl * 1e6)
        return count

    def skipped_by(self, marker: str, offsets: Sequence[int]) -> int:
        """How many messages the marker would pass on its way there."""
        store, records = self._store, self._store.markers.load(marker) or ()
        lanes = [valid_rows(store, marker, n, each.progress) for n, each in enumerate(records)]
        waiting = sum(
            len(rows.between(0, end)) for (_, rows), end in zip(lanes, offsets, strict=False)
        )
        return waiting + self._between(
            [each.unread for each, _ in lanes] or [0] * len(offsets), offsets
        )

    def held_by(self, marker: str) -> int:
        """How many messages `delete_when_read` keeps for this marker alone."""
        others = if_read(set(self._store.markers.names()) - {marker})
        if not (self._options.delete_when_read and others):
            return 0
        return self.skipped_by(marker, self._slowest(others))

    def _slowest(self, markers: Iterable[str] | None = None) -> list[int]:
        """In each lane, the lowest position of these markers, by default of all."""
        store = self._store
        names = store.markers.names() if markers is None else markers
        loaded = list(filter(None, map(store.markers.load, names)))
        return [
            min(
                (valid_progress(store, lane, of[lane].progress).position for of in loaded),
                default=0,
            )
            for lane in self._lanes
        ]

    def _between(self, starts: Sequence[int], ends: Sequence[int]) -> int:
        count, store = 0, self._store
        for lane, start, end in zip(self._lanes, starts, ends, strict=True):
            if start < end:
                info = store.lane_info(lane)
                count += count_from(store, lane, info, start) - count_from(store, lane, info, end)
        return count

    def _cuts_to_fit(self, cuts: list[int], limit: float) -> list[int]:
        """Where each lane starts once whole segments have gone, oldest first."""
        segments = list(heapq.merge(*(self._segments(lane, limit) for lane in self._lanes)))
        left = [(lane, end, size) for _, lane, end, size in segments if end > cuts[lane]]
        total, cuts = sum(size for _, _, size in left), list(cuts)
        for lane, end, size in left:
            if total <= limit:
                break
            total, cuts[lane] = total - size, end
        return cuts

    def _cut_to_keep(self, lane: int, size: float) -> int:
        info = self._store.lane_info(lane)
        return info.end - math.ceil((info.end - info.start) * size / max(size, info.bytes))

    def _segments(self, lane: int, limit: float) -> Iterator[_Segment]:
        """Each has an eighth of the lane's share. Retention cuts a larger file."""
        store, info = self._store, self._store.lane_info(lane)
        most = limit / len(self._lanes) / 8
        found, newest_us, size = [], 0, 0
        for frame in frames_between(store, lane, info.start, info.end):
            newest_us = max(newest_us, frame.timestamp_us)
            size += len(frame.body)
            if size >= most or frame.end >= info.end:
                found.append((newest_us, frame.end, size))
                size = 0
        overhead = (info.bytes - sum(size for _, _, size in found)) / max(1, len(found))
        return ((newest_us, lane, end, size + overhead) for newest_us, end, size in found)

    def _compacted(
        self, lane: int, start: int, new: StoredOptions, read: Sequence[int] | None
    ) -> Sequence[int]:
        """The sorted offsets of expired tombstones, and of what is superseded and was to stay."""
        store, newest = self._store, NewestOffsets()
        expired_end = store.seek_time(lane, _cutoff_us(new.tombstone_ttl))
        read_to = expired_end if read is None else min(expired_end, read[lane])
        keyed, expired = array.array("Q"), set[int]()
        for frame in frames_within(store, lane, start, store.lane_info(lane).end):
            if (body := decode_body(frame)).audience is None:
                keys, offsets = keys_of(body), offsets_of(frame, body)
                if isinstance(body, ExtendedBody) and frame.position < expired_end:
                    tombstones = itertools.compress(offsets, body.tombstones or ())
                    expired.update(filter(read_to.__gt__, tombstones))
                if not self._options.compact:
                    newest.add(keys, offsets, frame.unpacked_bytes)
                    keyed.extend(itertools.compress(offsets, (key is not None for key in keys)))
        if self._options.compact:
            return sorted(expired)
        kept = itertools.filterfalse(expired.__contains__, newest.finish())
        both = itertools.groupby(heapq.merge(keyed, kept))
        return array.array("Q", (offset for offset, same in both if len(list(same)) == 1))


def _cutoff_us(age: float) -> int:
    return now_us() - round((age - _NEXT_PASS_SECONDS) * 1e6)


def _dropping_at(options: StoredOptions) -> float:
    """The size past which the log loses its oldest messages."""
    return (options.when_full == "drop_oldest" and options.max_bytes) or math.inf
