"""Keeps a log within its limits: `ttl`, `max_bytes`, `delete_when_read` and `compact`.

Rules:

- Damage in one lane stops nothing in the others.
- `delete_when_read` removes nothing past the ends that it saw before it listed the markers. So even
  without a lock it takes no message that came after a marker which it does not know of.
- An idle log costs a look at memory each second, and its files are read only when they may be due.
"""

import contextlib
import functools
import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import attrs

from kvlog.expiry import expire, expire_dead_letters
from kvlog.keys.compaction import Effort
from kvlog.keys.compactor import Compactor
from kvlog.keys.receipts import Receipts
from kvlog.scheduler import Task
from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline, now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    CorruptionError,
    KvlogError,
    LogFullError,
    StoreBusyError,
    StoreFullError,
    added_before_fork,
)
from kvlog_store.protocol import LogStore, RewritableLog, Store
from kvlog_store.records import LaneInfo, StoredOptions, Timeouts
from kvlog_store.scan import count_from, frames_between
from kvlog_store.threads import new_lock

_INTERVAL = 1.0
_BLOCKED_PAUSE = 0.02
_OVERTAKEN_SECONDS = 0.5
_FILE_BYTES = 16 * 1024
"""The most by which a new file takes a lane past its limit."""
_WAITING_LOGS_A_PASS = 20
"""Of the idle logs that wait for a marker, this many look at it each second."""


@attrs.frozen(kw_only=True)
class Trimmed:
    """What `Log.trim` or `Log.compact` removed."""

    messages: int
    bytes: int


class Retention:
    def __init__(self, location: Store, name: str, store: LogStore, timeouts: Timeouts) -> None:
        self.receipts = Receipts(location, name, store, timeouts)
        self._compactor = (
            Compactor(name, cast(RewritableLog, store), self.receipts)
            if location.can_rewrite
            else None
        )
        self._location = location
        self._timeouts = timeouts
        self.give_up = NEVER
        """When a blocked append stops waiting for room."""
        self.blocked = False
        self.has_appended = False
        """Whether this opening has, under a `ttl`."""
        self.waits_for_marker = False
        self.ran_at = 0.0
        self.task = Task(self._run)
        self._name = name
        self._store = store
        self._looking = new_lock()
        self._seen: tuple[StoredOptions, list[int]] | None = None
        """What the last pass saw, if it left nothing to do."""
        self._expires_us = math.inf
        self._ttl: float | None = None
        self._due_us: dict[int, float] = {}
        """With that `ttl`, when each lane that has messages next loses some."""
        self._letters_due_us = 0.0
        self._quiet_ends: dict[int, int] = {}
        self._slowest: dict[int, str] = {}
        self._complaint: str | None = None

    @property
    def _lanes(self) -> range:
        return range(self._store.options().lanes)

    def start(self) -> None:
        _open_logs[self] = None
        _start_timer()

    def close(self) -> None:
        _open_logs.pop(self, None)
        if not _open_logs:
            _timer.withdraw()
            _start_timer()  # in case another thread has just opened a log
        with self._looking:
            self.task.cancel(NEVER)
            if self._compactor:
                self._compactor.close()
            self.receipts.close()

    def expire_once(self) -> None:
        """For a producer that ends before its first pass, as each run of a script may."""
        if self.has_appended and not self.ran_at:
            self._run()

    def trim(self) -> Trimmed:
        errors: list[KvlogError] = []
        before = self._infos(self._lanes, errors)
        counts = {lane: count_from(self._store, lane, old, 0) for lane, old in before.items()}
        errors += self._apply(0, eager=True)
        after = self._infos(before, errors)
        if errors:
            raise errors[0]
        messages = sum(
            counts[lane] - count_from(self._store, lane, before[lane], new.start)
            for lane, new in after.items()
        )
        return Trimmed(messages=messages, bytes=_freed(before, after))

    def compact(self) -> Trimmed:
        """The caller has made sure that the log can be compacted."""
        assert self._compactor
        before = self._infos(self._lanes, [])
        messages = self._compactor.compact()
        return Trimmed(messages=messages, bytes=_freed(before, self._infos(before, [])))

    # Making room.

    def admit(self, incoming: int, deleting: float) -> bool:
        """Return once that many bytes fit, or raise `LogFullError`. True if it had to wait.

        `deleting` is the share of tombstones among their messages.

        Producers of smaller batches would take each bit of room as it comes. One that they have
        overtaken for a while goes next, as soon as the log is not past its limit.
        """
        if self._make_room(incoming, deleting):
            return False
        try:
            self.blocked, pid = True, process.pid
            ends, patience = self._store.known_ends(), Deadline(_OVERTAKEN_SECONDS)
            while True:
                time.sleep(_BLOCKED_PAUSE)
                if pid != process.pid:  # under gevent, a forked child goes on with what was waiting
                    raise added_before_fork()
                if self._make_room(incoming, deleting) or (
                    patience.passed() and self._store.known_ends() != ends and self.fits(0)
                ):
                    return True
                continue  # for signals: see threads.py
        finally:
            self.blocked = False

    def _make_room(self, incoming: int, deleting: float) -> bool:
        """False if the caller should wait and ask again."""
        if self.fits(incoming):
            return True
        options = self._store.options()
        limit = f"log {self._name!r} has max_bytes={options.max_bytes}"
        if options.max_bytes is not None and incoming > options.max_bytes:
            raise LogFullError(f"{limit}, so {incoming} bytes can never fit")
        needed = incoming
        if deleting and options.compact and options.when_full != "drop_oldest":
            # Deleting is the way out of a full log, so it may go past the limit.
            needed = incoming - (options.max_bytes or 0) if deleting == 1 else -_FILE_BYTES
        if deleting == 1 and self.fits(needed):
            return True
        errors: list[KvlogError] = []
        self._compact_for_room(Effort.FOR_ROOM, errors)
        errors += self._apply(incoming, eager=True)
        if not self.fits(needed):
            self._compact_for_room(Effort.LAST_RESORT, errors)
        if self.fits(needed):
            return True
        if errors and options.when_full != "block":
            raise errors[0]
        if options.when_full == "refuse" or self.give_up.passed():
            raise LogFullError(f"{limit}, and is full")
        self._complain(errors)
        return False

    def _compact_for_room(self, effort: Effort, errors: list[KvlogError]) -> None:
        if self._compactor:
            with _noting(errors):
                self._compactor.make_room(effort)

    def fits(self, incoming: int) -> bool:
        limit = self._store.options().max_bytes
        return limit is None or self._store.size() + incoming <= limit

    # In the background.

    def look(self) -> None:
        """Start a pass if something may be due. This does not wait for the disk or a server."""
        with self._looking:
            if self.task.cancelled or self.task.thread:
                return
            try:
                options = self._store.options()
                self._store.tidy()
                if options.compact and self._compactor:
                    self._compactor.look()
                if not _has_rules(options):
                    self.waits_for_marker = False
                    return
                unchanged = self._seen and self._seen == (options, self._store.known_ends())
                if unchanged:
                    self._await_expiry()
                    return
            except KvlogError as error:
                self._complain([error])
                return
            self.task.run_at(0.0)

    def _run(self) -> None:
        self.ran_at = steady()
        try:
            self._seen = self._store.options(), self._store.known_ends()
            errors = self._apply(0, eager=False)
        except KvlogError as error:
            errors = [error]
        if errors:
            self._seen = None
        else:
            self._await_expiry()
        self._complain(errors)

    def _await_expiry(self) -> None:
        if (seconds := (self._expires_us - now_us()) / 1e6) <= _INTERVAL:
            self.task.run_at(steady() + max(seconds, 0) + _BLOCKED_PAUSE)

    def _complain(self, errors: list[KvlogError]) -> None:
        before, self._complaint = self._complaint, str(errors[0]) if errors else None
        if errors and self._complaint != before:
            logger.error("log %r: retention failed: %s", self._name, errors[0])

    # The rules.

    def _apply(self, incoming: int, *, eager: bool) -> list[KvlogError]:
        options = self._store.options()
        errors: list[KvlogError] = []
        self._expires_us, self.waits_for_marker = math.inf, False
        if options.ttl is not None:
            self._drop_expired(options.ttl, errors, everywhere=eager and not incoming)
        if options.delete_when_read:
            with _noting(errors):
                self._drop_read(errors, eager=eager)
        if options.when_full == "drop_oldest" and not self.fits(incoming):
            self._compact_for_room(Effort.FOR_ROOM, errors)
            while not self.fits(incoming) and self._drop_oldest(incoming, errors):
                pass
        with _noting(errors):
            self.receipts.save()
        return errors

    def _drop_expired(self, ttl: float, errors: list[KvlogError], *, everywhere: bool) -> None:
        def drop(lane: int) -> None:
            if not 0 < due.get(lane, 0) - now_us() < math.inf:
                can_cut = self._location.can_rewrite
                due[lane] = expire(self._store, self.receipts, lane, can_cut=can_cut)

        if everywhere or ttl != self._ttl:
            self._ttl, self._due_us, self._letters_due_us = ttl, {}, 0.0
        due = self._due_us.copy()
        _for_each(self._lanes, drop, errors)
        self._due_us = due
        if (now := now_us()) >= self._letters_due_us:
            with _noting(errors):
                self._letters_due_us = min(
                    now + max(ttl, _INTERVAL) * 1e6,  # one that comes later lasts this long
                    expire_dead_letters(
                        self._location, self._name, self._timeouts, fresh=everywhere
                    ),
                )
        self._expires_us = min([self._letters_due_us, *due.values()])

    def _drop_read(self, errors: list[KvlogError], *, eager: bool) -> None:
        store, markers = self._store, self._store.markers
        limits: dict[int, int] = {}
        prepared: dict[int, int] = {}
        loaded = functools.cache(markers.load)

        def consider(lane: int) -> None:
            """With many markers, the one that was slowest usually settles it."""
            if (oldest := store.oldest_segment(lane)) is None:
                return
            self.waits_for_marker = True
            limit = end = store.lane_info(lane).end
            if not eager and self._quiet_ends.get(lane) != end:
                # Spare the segment that writers are filling, or each pass would start a new one.
                limit, self._quiet_ends[lane], self._seen = end - 1, end, None
            records = loaded(self._slowest[lane]) if lane in self._slowest else None
            if oldest.end <= min(limit, records[lane].progress.position if records else limit):
                limits[lane] = limit

        def prepare(lane: int) -> None:
            """Outside the markers' lock, for which new readers would wait."""
            passed = (found[lane].progress.position for found in every.values() if found)
            limit = min(limits[lane], min(passed, default=0))
            self.receipts.keep_before(lane, limit)
            prepared[lane] = limit

        def drop(lane: int) -> None:
            passed = {name: found[lane].progress.position for name, found in every.items() if found}
            self._slowest[lane] = slowest = min(passed, key=passed.__getitem__)
            # A marker past the end, as after a restore, will start again from the oldest message.
            if max(passed.values()) <= store.lane_info(lane).end:
                store.drop_before(lane, min(prepared[lane], passed[slowest]))

        _for_each(self._lanes, consider, errors)
        if limits:
            every = {name: loaded(name) for name in markers.names()}
            _for_each(limits, prepare, errors)
            with markers.exclusive():
                every = {name: markers.load(name) for name in markers.names()}
                # A marker that a repair has left without its name cannot be loaded.
                if every and all(every.values()):
                    _for_each(prepared, drop, errors)

    def _drop_oldest(self, incoming: int, errors: list[KvlogError]) -> bool:
        segments = []

        def consider(lane: int) -> None:
            if segment := self._store.oldest_segment(lane):
                segments.append((segment.newest_us, lane, segment.end))

        _for_each(self._lanes, consider, errors)
        for _, lane, end in sorted(segments):
            try:
                self._drop_segment(lane, end, incoming)
            except KvlogError as error:
                errors.append(error)
            else:
                return True
        return False

    def _drop_segment(self, lane: int, end: int, incoming: int) -> None:
        """One that was merged, or made under a higher limit, loses only its first part."""
        store, options = self._store, self._store.options()
        limit = options.max_bytes or 0
        share = limit // (options.lanes if options.compact else 1) // 4
        wanted = max(share, store.size() + incoming - limit, _FILE_BYTES)
        if self._location.can_rewrite and (position := _after(store, lane, end, wanted)) < end:
            with contextlib.suppress(StoreFullError):
                self.receipts.keep_before(lane, position)
                cast(RewritableLog, store).cut_before(lane, position)
                return
        self.receipts.keep_before(lane, end)
        store.drop_before(lane, end)

    def _infos(self, lanes: Iterable[int], errors: list[KvlogError]) -> dict[int, LaneInfo]:
        infos: dict[int, LaneInfo] = {}
        _for_each(lanes, lambda lane: infos.update({lane: self._store.lane_info(lane)}), errors)
        return infos


@contextlib.contextmanager
def _noting(errors: list[KvlogError]) -> Iterator[None]:
    try:
        yield
    except KvlogError as error:
        errors.append(error)


def _for_each(lanes: Iterable[int], step: Callable[[int], None], errors: list[KvlogError]) -> None:
    for lane in lanes:
        try:
            step(lane)
        except StoreBusyError as error:
            errors.append(error)
            return  # each further lane would wait as long
        except KvlogError as error:
            errors.append(error)


def _after(store: LogStore, lane: int, end: int, size: int) -> int:
    """Where the lane's first frames of that many bytes end, or else `end`."""
    with contextlib.suppress(CorruptionError):
        for frame in frames_between(store, lane, 0, end):
            if (size := size - len(frame.body)) <= 0:
                return frame.end
            continue  # for signals: see threads.py
    return end


def _freed(before: dict[int, LaneInfo], after: dict[int, LaneInfo]) -> int:
    return sum(max(0, before[lane].bytes - new.bytes) for lane, new in after.items())


def _has_rules(options: StoredOptions) -> bool:
    overfills = options.max_bytes is not None and options.when_full == "drop_oldest"
    return options.ttl is not None or options.delete_when_read or overfills


_open_logs: dict[Retention, None] = {}


def _look_at_all() -> None:
    _start_timer()
    waiting = []
    for retention in _open_logs.copy():
        retention.look()
        if retention.waits_for_marker:
            waiting.append(retention)
    for retention in heapq.nsmallest(_WAITING_LOGS_A_PASS, waiting, key=lambda each: each.ran_at):
        retention.task.run_at(0.0)


def _start_timer() -> None:
    if _open_logs and not process.forks_without_hooks():
        _timer.run_at(steady() + _INTERVAL)


_timer = Task(_look_at_all)
process.on_fork(_open_logs.clear)
