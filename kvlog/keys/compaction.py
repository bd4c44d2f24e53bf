"""One pass of compaction over a log.

Rules:

- A message goes only in favour of a newer one that is on disk, so a pass starts with a sync.
- What a pass has decided stays right whatever happens meanwhile. So passes, erasing and retention
  may run beside each other, and a pass may stop anywhere.
- Until a merge is finished, readers get the earlier files as they were and the last one as it
  becomes. So that one must lose no tombstone, or they would see its key's older messages alone.
- Damage in one lane stops nothing in the others, except that tombstones stay.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvlog.keys.index import remove_stored_runs
from kvlog.keys.receipts import Receipts
from kvlog.keys.survey import LaneSurvey, SegmentSurvey
from kvlog.keys.tombstones import ExpiredTombstones
from kvlog_store.clock import now_us
from kvlog_store.errors import CorruptionError, KvlogError, UnsupportedFormatError
from kvlog_store.format.frames import MAX_POSITION, Frame
from kvlog_store.protocol import RewritableLog
from kvlog_store.records import Purged
from kvlog_store.scan import epoch, frames_within

_SEGMENT_OVERHEAD_BYTES = 10 * 1024
_LEAST_GAIN_BYTES = 8 * 1024
_LARGEST_MERGE_BYTES = 128 * 1024 * 1024


class Effort(enum.IntEnum):
    WHAT_PAYS = enum.auto()
    """It leaves the segments that it would shrink only a little."""
    ALL = enum.auto()
    FOR_ROOM = enum.auto()
    """It also merges the segments that retention would rather have apart."""
    LAST_RESORT = enum.auto()
    """Tombstones go whatever their age, once the markers have had them."""


def slowest_markers(store: RewritableLog) -> list[int]:
    """The position in each lane that all markers have reached."""
    slowest = [MAX_POSITION] * store.options().lanes
    for name in store.markers.names():
        for lane, record in enumerate(store.markers.load(name) or ()):
            slowest[lane] = min(slowest[lane], record.progress.position)
    return slowest


class Sweep(NamedTuple):
    """A pass that has looked for expired tombstones."""

    time_us: int = 0
    epoch: int | None = None
    """When it had removed the older messages of them all, if it did."""


class CompactionPass:
    """One that nobody has asked for sweeps once a `tombstone_ttl`, and removes only the tombstones
    that the last sweep has found. So it takes none from a reader that is quicker than that."""

    def __init__(
        self,
        store: RewritableLog,
        receipts: Receipts,
        effort: Effort,
        check: Callable[[], object],
        sweep: Sweep,
    ) -> None:
        """`check` is called often, and raises to end it."""
        self.removed = self._epoch = 0
        self.sweep = sweep
        """The last one, which may become this pass."""
        self._is_urgent = effort in (Effort.ALL, Effort.LAST_RESORT)
        self.has_tombstones = False
        self.errors: list[KvlogError] = []
        self._store = store
        self._receipts = receipts
        self._effort = effort
        self._check = check
        self._now_us = now_us()  # first, so that a later `tombstone_ttl` is not undercut
        self._options = store.options()
        self._tombstones = ExpiredTombstones(self._options, ())

    @property
    def goes_on(self) -> bool:
        """Whether it has left tombstones that another pass can remove."""
        left = self._tombstones.unfinished or (self._is_urgent and self._tombstones.waiting)
        return bool(left and self.removed)

    def run(self) -> None:
        store, now = self._store, self._now_us
        ttl_us = round(self._options.tombstone_ttl * 1e6)
        if sweeps := self._is_urgent or not 0 <= now - self.sweep.time_us < ttl_us:
            try:
                self._find_tombstones(now, ttl_us)
            except (CorruptionError, UnsupportedFormatError) as error:
                self.errors.append(error)
        for lane in range(self._options.lanes):
            try:
                spans = store.segments(lane)
                if not store.reread_options().compact:  # they may have messages from after that
                    return
                self._compact(lane, spans)
            except (CorruptionError, UnsupportedFormatError) as error:
                self.errors.append(error)
        if sweeps and self._tombstones.unfinished:
            self.sweep = Sweep()
        elif sweeps:
            self.sweep = Sweep(now, None if self.errors or self._tombstones.held else epoch(store))

    def _find_tombstones(self, now: int, ttl_us: int) -> None:
        last = self.sweep
        cutoff_us = None if self._effort is Effort.LAST_RESORT else now - ttl_us
        tombstones = self._tombstones = ExpiredTombstones(
            self._options, slowest_markers(self._store)
        )
        if self._is_urgent or last.epoch is None:
            tombstones.find(cutoff_us, math.inf, self._frames_before)
            self._epoch = epoch(self._store)
        else:
            tombstones.find(cutoff_us, last.time_us - ttl_us, self._frames_before)
            self._epoch = last.epoch

    def _compact(self, lane: int, spans: list[range]) -> None:
        if not spans:
            return
        store, survey, tombstones = self._store, LaneSurvey(spans), self._tombstones
        store.sync_through(lane, spans[-1].stop)
        markers = functools.cache(store.markers.load)

        def is_awaited(marker: str, offset: int) -> bool:
            records = markers(marker)
            return not records or records[lane].progress.position <= offset

        def change(frame: Frame) -> Frame:
            self._check()
            new = survey.compacted(frame)
            self.removed += frame.count - new.count
            return new

        def rewrite(span: range) -> None:
            own = tombstones.own[lane]
            gone = [offset for offset in survey.newest_doomed if offset in span and offset in own]
            purged = Purged(max(gone, default=0) + 1, self._epoch, len(gone))
            self._receipts.keep_changed(lane, span, survey.compacted)
            store.rewrite(lane, span, change, purged)

        frames = self._frames(lane, spans[0].start, spans[-1].stop)
        survey.run(frames, tombstones.keys, tombstones.doomed[lane], is_awaited)
        self.has_tombstones |= survey.has_tombstones
        before, merged = store.lane_info(lane).rewrite_id, self._count_to_merge(survey.segments)
        if merged:
            rewrite(range(spans[0].start, spans[merged - 1].stop))
        for segment in filter(self._pays, survey.segments[merged:]):
            rewrite(segment.span)
        if store.lane_info(lane).rewrite_id != before:
            remove_stored_runs(store, lane)

    def _pays(self, segment: SegmentSurvey) -> bool:
        if segment.kept_messages == segment.messages:
            return False
        wanted = self._effort >= Effort.ALL or segment.has_expired_key
        return wanted or _gains(segment.bytes, segment.kept_bytes)

    def _count_to_merge(self, segments: list[SegmentSurvey]) -> int:
        """How many of the first segments become one, so that emptied ones do not pile up."""
        options, is_full = self._options, self._effort >= Effort.FOR_ROOM
        retains = options.ttl or options.keep_bytes or options.delete_when_read
        if (retains or options.when_full == "drop_oldest") and not is_full:
            return 0  # retention removes those, and likes them small

        def pays(count: int, size: int, left: int) -> bool:
            if is_full and (count - 1) * _SEGMENT_OVERHEAD_BYTES >= left // 16:
                return True
            last = segments[count - 1]
            return _gains(size, left + _SEGMENT_OVERHEAD_BYTES) and _gains(
                last.bytes + _SEGMENT_OVERHEAD_BYTES, last.kept_bytes
            )

        sizes = itertools.accumulate(each.bytes + _SEGMENT_OVERHEAD_BYTES for each in segments)
        kept = itertools.accumulate(each.kept_bytes for each in segments)
        counts = (
            count
            for count, size, left in zip(itertools.count(1), sizes, kept)
            if count > 1
            and not segments[count - 1].has_doomed
            and left <= _LARGEST_MERGE_BYTES
            and pays(count, size, left)
        )
        return max(counts, default=0)

    def _frames_before(self, lane: int, timestamp_us: int | None) -> Iterator[Frame]:
        info = self._store.lane_info(lane)
        end = info.end if timestamp_us is None else self._store.seek_time(lane, timestamp_us)
        self._store.sync_through(lane, end)
        return self._frames(lane, info.start, end)

    def _frames(self, lane: int, start: int, end: int) -> Iterator[Frame]:
        for frame in frames_within(self._store, lane, start, end):
            self._check()
            yield frame


def _gains(before: int, after: int) -> bool:
    return before - after >= max(before // 4, _LEAST_GAIN_BYTES)
