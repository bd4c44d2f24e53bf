"""What `ttl`, `delete_when_read`, `keep_bytes` and "drop_oldest" remove. `Retention` says when.

Rules:

- Damage in one lane stops nothing in the others. Each rule adds its errors to a list.
- Messages go only after their receipts are kept.
- A rule first settles how far to remove, and then looks whether it is still in force. So however
  long a pass has been held up, it takes nothing that came or fell due after a `configure`. In a
  standby, a rule is in force only for a pass that is `eager`: one that somebody waits for.
- `delete_when_read` removes nothing past the ends that it saw before it listed the markers. So even
  without a lock it takes no message that came after a marker which it does not know of.
- A key's messages may lie in several buckets, and an older one must not outlast a newer. So no rule
  gets far ahead in one bucket, and in a compacted log the others are cut to the same time.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from kvlog.admin.family import oldest_waiting_letter_us, opened_letters, recent_names
from kvlog.keys.receipts import Receipts
from kvlog.standby import if_read
from kvlog_store.clock import Deadline, now_us
from kvlog_store.errors import CorruptionError, KvlogError, StoreBusyError, StoreFullError
from kvlog_store.format.frames import MAX_POSITION, decode_body, keys_of, times_of
from kvlog_store.protocol import LogStore, RewritableLog, Store
from kvlog_store.records import Segment, StoredOptions, Timeouts
from kvlog_store.scan import first_us, frames_between, frames_within

FILE_BYTES = 16 * 1024
"""The most by which a new file takes a lane past its limit."""
_BUSY_PAUSE = 0.05
_SECOND_US = 10**6


class Rules:
    def __init__(self, location: Store, name: str, store: LogStore, timeouts: Timeouts) -> None:
        self.receipts = Receipts(location, name, store, timeouts)
        self._location = location
        self._name = name
        self._store = store
        self._timeouts = timeouts
        self._ttl: float | None = None
        self._due_us: dict[int, float] = {}
        """With that `ttl`, when each lane that has messages next loses some."""
        self._letters_due_us = 0.0
        self._quiet_ends: dict[int, int] = {}
        self._slowest: dict[int, str] = {}
        self.waits_for_marker = self.has_spared = False

    @property
    def lanes(self) -> range:
        return range(self._store.options().lanes)

    def _in_force(self, eager: bool) -> StoredOptions:
        options = self._store.reread_options()
        return StoredOptions() if self._store.identity.standby and not eager else options

    # ttl

    def drop_expired(
        self, ttl: float, errors: list[KvlogError], *, afresh: bool, eager: bool
    ) -> float:
        """Also in its dead-letter logs, which nobody else may open. Returns when more is due."""

        def drop(lane: int) -> None:
            if not 0 < due.get(lane, 0) - now_us() < math.inf:
                due[lane] = self._expire(lane, ttl, eager)

        if afresh or ttl != self._ttl:
            self._ttl, self._due_us, self._letters_due_us = ttl, {}, 0.0
        due = self._due_us.copy()
        for_each(self.lanes, drop, errors)
        self._due_us = due
        if (now := now_us()) >= self._letters_due_us and (
            eager or not self._store.identity.standby
        ):
            with noting(errors):
                # A letter that comes later lasts this long.
                later = now + max(ttl * 1e6, _SECOND_US)
                self._letters_due_us = min([later, *self._expire_letters(errors, afresh=afresh)])
        return min([self._letters_due_us, *due.values()])

    def _expire_letters(self, errors: list[KvlogError], *, afresh: bool) -> Iterator[float]:
        location, timeouts = self._location, self._timeouts
        names = location.log_names() if afresh else recent_names(location)
        for name, store in opened_letters(location, self._name, names, timeouts):
            rules = Rules(location, name, store, timeouts)
            if ttl := store.options().ttl:
                with contextlib.closing(rules.receipts):
                    yield rules.drop_expired(ttl, errors, afresh=False, eager=True)

    def _expire(self, lane: int, ttl: float, eager: bool) -> float:
        """A segment goes once all of it has expired, and is cut once its first message has waited a
        step for that. Returns when more is due."""
        store, ttl_us, done = self._store, round(ttl * 1e6), False
        while oldest := store.oldest_segment(lane):
            cutoff_us = now_us() - ttl_us
            cut_us = first_us(store, lane) + store.options().ttl_step_us
            if (due_us := min(oldest.newest_us, cut_us)) >= cutoff_us:
                return due_us + ttl_us
            if done:  # the clock has gone back, and later frames count as no older than earlier
                return now_us() + _SECOND_US
            position, cutting = store.seek_time(lane, cutoff_us), oldest.newest_us >= cutoff_us
            if self._in_force(eager).ttl != ttl:
                return now_us()
            self.remove(lane, position, cutting=cutting)
            self._level_buckets(lane, cutoff_us)
            done = cutting or store.oldest_segment(lane) == oldest
            continue  # for signals: see threads.py
        return math.inf

    # delete_when_read

    def drop_read(self, errors: list[KvlogError], *, eager: bool, for_room: bool) -> None:
        store, markers = self._store, self._store.markers
        limits: dict[int, int] = {}
        prepared: dict[int, int] = {}
        loaded = functools.cache(markers.load)
        self.waits_for_marker = self.has_spared = False

        def consider(lane: int) -> None:
            """With many markers, the one that was slowest usually settles it."""
            if (oldest := store.oldest_segment(lane)) is None:
                return
            self.waits_for_marker = True
            limit = end = store.lane_info(lane).end
            if not eager and self._quiet_ends.get(lane) != end:
                # Spare the segment that writers are filling, or each pass would start a new one.
                limit, self._quiet_ends[lane], self.has_spared = end - 1, end, True
            records = loaded(self._slowest[lane]) if lane in self._slowest else None
            if oldest.end <= min(limit, records[lane].progress.position if records else limit):
                limits[lane] = limit

        def passed(lane: int) -> int:
            return min((of[lane].progress.position for of in every.values() if of), default=0)

        def prepare(lane: int) -> None:
            """Outside the markers' lock, for which new readers would wait."""
            others = store.options().other_buckets(lane)
            unread = (_keyed_us(store, other, passed(other)) for other in others)
            limit, kept_us = min(limits[lane], passed(lane)), min([letter_us, *unread])
            if kept_us < math.inf:
                limit = min(limit, store.seek_time(lane, int(kept_us)))
            self.receipts.keep_before(lane, limit)
            prepared[lane] = limit

        def drop(lane: int) -> None:
            at = {name: found[lane].progress.position for name, found in every.items() if found}
            self._slowest[lane] = slowest = min(at, key=at.__getitem__)
            # A marker past the end, as after a restore, will start again from the oldest message.
            if max(at.values()) <= store.lane_info(lane).end:
                store.drop_before(lane, min(prepared[lane], at[slowest]))

        for_each(self.lanes, consider, errors)
        if limits:
            every, letter_us = {name: loaded(name) for name in markers.names()}, math.inf
            if store.options().compact and not for_room:  # a redrive must see what came after it
                letter_us = oldest_waiting_letter_us(self._location, self._name, self._timeouts)
            for_each(limits, prepare, errors)
            if not self._in_force(eager).delete_when_read:
                return
            deadline = Deadline(self._timeouts.write)
            while True:
                failed: list[KvlogError] = []
                with markers.exclusive():
                    every = {name: markers.load(name) for name in if_read(markers.names())}
                    # A marker that a repair has left without its name cannot be loaded.
                    if every and all(every.values()):
                        for_each(prepared, drop, failed)
                if not failed or type(failed[-1]) is not StoreBusyError or deadline.passed():
                    break
                time.sleep(_BUSY_PAUSE)  # for a writer, where new readers need not wait too
            errors += failed

    # keep_bytes

    def drop_surplus(self, keep_bytes: int, errors: list[KvlogError], *, eager: bool) -> None:
        """As in Kafka, a segment goes if the lane has that much without it. Large ones are cut."""
        store, step = self._store, self._store.options().segment_bytes

        def drop(lane: int) -> None:
            while (excess := (info := store.lane_info(lane)).bytes - keep_bytes) > 0:
                if (oldest := store.oldest_segment(lane)) is None:
                    return
                position, cutting = oldest.end, oldest.bytes > excess
                if cutting:
                    position = _within(store, lane, position, excess) if excess > 2 * step else 0
                if position <= info.start or self._in_force(eager).keep_bytes != keep_bytes:
                    return
                self.remove(lane, position, cutting=cutting)
                self._level_buckets(lane, MAX_POSITION)
                if cutting or store.lane_info(lane).start == info.start:
                    return
                continue  # for signals: see threads.py

        for_each(self.lanes, drop, errors)

    # drop_oldest

    def drop_oldest(
        self, max_bytes: int | None, excess: int, errors: list[KvlogError], *, eager: bool
    ) -> bool:
        """False if nothing could go, or that is no longer the limit."""
        store, segments = self._store, []
        oldest: dict[int, Segment | None] = {}

        def consider(lane: int) -> None:
            if segment := oldest.setdefault(lane, store.oldest_segment(lane)):
                began_us = first_us(store, lane) if store.options().compact else math.inf
                segments.append((min(began_us, segment.newest_us), lane, segment.end))

        for_each(self.lanes, consider, errors)
        for _, lane, end in sorted(segments):
            with noting(errors):
                options = self._in_force(eager)
                if (options.when_full, options.max_bytes) != ("drop_oldest", max_bytes):
                    return False
                self._drop_segment(lane, end, excess)
                self._level_buckets(lane, MAX_POSITION)
                if store.oldest_segment(lane) != oldest[lane]:  # a full disk can keep the journal's
                    return True
        return False

    def _drop_segment(self, lane: int, end: int, excess: int) -> None:
        """One that was merged, or made under a higher limit, loses only its first part."""
        store, options = self._store, self._store.options()
        share = (options.max_bytes or 0) // (options.lanes if options.compact else 1) // 4
        size = max(share, excess // options.buckets, FILE_BYTES)
        info = store.lane_info(lane)
        is_large = options.compact or (end - info.start) * info.bytes > size * (
            info.end - info.start
        )
        may_cut = is_large and self._location.can_rewrite
        if may_cut and (position := _after(store, lane, end, size)) < end:
            with contextlib.suppress(StoreFullError):
                self.remove(lane, position, cutting=True)
                return
        self.remove(lane, end, cutting=False)

    def remove(self, lane: int, position: int, *, cutting: bool) -> None:
        self.receipts.keep_before(lane, position)
        if cutting and self._location.can_rewrite:
            self.receipts.save()
            cast(RewritableLog, self._store).cut_before(lane, position)
        else:
            self._store.drop_before(lane, position)

    def _level_buckets(self, lane: int, before_us: int) -> None:
        store = self._store
        for other in store.options().other_buckets(lane) if store.options().compact else ():
            cutoff_us = min((store.removed_us(lane) or 0) + 1, before_us)
            self.remove(other, store.seek_time(other, cutoff_us), cutting=True)


@contextlib.contextmanager
def noting(errors: list[KvlogError]) -> Iterator[None]:
    try:
        yield
    except KvlogError as error:
        errors.append(error)


def for_each(lanes: Iterable[int], step: Callable[[int], None], errors: list[KvlogError]) -> None:
    for lane in lanes:
        try:
            step(lane)
        except StoreBusyError as error:
            errors.append(error)
            return  # each further lane would wait as long
        except KvlogError as error:
            errors.append(error)


def _keyed_us(store: LogStore, lane: int, position: int) -> float:
    """The time of the first keyed message from there on, if the next frame has one."""
    with contextlib.suppress(CorruptionError):
        for frame in frames_within(store, lane, position, store.lane_info(lane).end):
            if frame.count:
                body = decode_body(frame)
                rows = zip(keys_of(body), times_of(frame.timestamp_us, body), strict=True)
                return next((time_us for key, time_us in rows if key is not None), math.inf)
            continue  # for signals: see threads.py
    return math.inf


def _after(store: LogStore, lane: int, end: int, size: int) -> int:
    """Where the lane's first frames of that many bytes end, or else `end`."""
    with contextlib.suppress(CorruptionError):
        for frame in frames_between(store, lane, 0, end):
            if (size := size - len(frame.body)) <= 0:
                return frame.end
            continue  # for signals: see threads.py
    return end


def _within(store: LogStore, lane: int, end: int, size: int) -> int:
    """Where the lane's first frames end that have at most that many bytes, but never at `end`."""
    position = 0
    for frame in frames_between(store, lane, 0, end):
        position = frame.position
        if (size := size - len(frame.body)) < 0:
            break
    return position
