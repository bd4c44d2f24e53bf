"""Keeps a log within its limits: `ttl`, `max_bytes`, `delete_when_read` and `compact`.

Rules:

- Damage in one lane stops nothing in the others.
- `delete_when_read` removes nothing past the ends that it saw before it listed the markers. So even
  without a lock it takes no message that came after a marker which it does not know of.
- An idle log costs a look at memory each second, and its files are read only when they may be due.
"""

import functools
import heapq
import math
import time
from collections.abc import Callable, Iterable
from typing import cast

import attrs

from kvlog.keys.compactor import Compactor
from kvlog.scheduler import Task
from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline, now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, LogFullError, StoreBusyError, added_before_fork
from kvlog_store.protocol import LogStore, RewritableLog
from kvlog_store.records import LaneInfo, StoredOptions
from kvlog_store.scan import count_from
from kvlog_store.threads import new_lock

_INTERVAL = 1.0
_BLOCKED_PAUSE = 0.02
_OVERTAKEN_SECONDS = 0.5
_WAITING_LOGS_A_PASS = 20
"""Of the idle logs that wait for a marker, this many look at it each second."""


@attrs.frozen(kw_only=True)
class Trimmed:
    """What `Log.trim` or `Log.compact` removed."""

    messages: int
    bytes: int


class Retention:
    def __init__(self, name: str, store: LogStore, *, can_rewrite: bool) -> None:
        self._compactor = Compactor(name, cast(RewritableLog, store)) if can_rewrite else None
        self.give_up = NEVER
        """When a blocked append stops waiting for room."""
        self.blocked = False
        self.waits_for_marker = False
        self.ran_at = 0.0
        self.task = Task(self._run)
        self._name = name
        self._store = store
        self._lanes = range(store.options().lanes)
        self._looking = new_lock()
        self._seen: tuple[StoredOptions, list[int]] | None = None
        """What the last pass saw, if it left nothing to do."""
        self._expires_us = math.inf
        self._quiet_ends: dict[int, int] = {}
        self._slowest: dict[int, str] = {}
        self._complaint: str | None = None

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

    def admit(self, incoming: int) -> bool:
        """Return once that many bytes fit, or raise `LogFullError`. True if it had to wait.

        Producers of smaller batches would take each bit of room as it comes. One that they have
        overtaken for a while goes next, as soon as the log is not past its limit.
        """
        if self._make_room(incoming):
            return False
        try:
            self.blocked, pid = True, process.pid
            ends, patience = self._store.known_ends(), Deadline(_OVERTAKEN_SECONDS)
            while True:
                time.sleep(_BLOCKED_PAUSE)
                if pid != process.pid:  # under gevent, a forked child goes on with what was waiting
                    raise added_before_fork()
                if self._make_room(incoming) or (
                    patience.passed() and self._store.known_ends() != ends and self.fits(0)
                ):
                    return True
                continue  # for signals: see threads.py
        finally:
            self.blocked = False

    def _make_room(self, incoming: int) -> bool:
        """False if the caller should wait and ask again."""
        if self.fits(incoming):
            return True
        options = self._store.options()
        limit = f"log {self._name!r} has max_bytes={options.max_bytes}"
        if options.max_bytes is not None and incoming > options.max_bytes:
            raise LogFullError(f"{limit}, so {incoming} bytes can never fit")
        errors: list[KvlogError] = []
        if self._compactor:
            try:
                self._compactor.make_room()
            except KvlogError as error:
                errors.append(error)
        errors += self._apply(incoming, eager=True)
        if self.fits(incoming):
            return True
        if errors and options.when_full != "block":
            raise errors[0]
        if options.when_full == "refuse" or self.give_up.passed():
            raise LogFullError(f"{limit}, and is full")
        self._complain(errors)
        return False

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
                if unchanged and now_us() <= self._expires_us:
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
        self._complain(errors)

    def _complain(self, errors: list[KvlogError]) -> None:
        before, self._complaint = self._complaint, str(errors[0]) if errors else None
        if errors and self._complaint != before:
            logger.error("log %r: retention failed: %s", self._name, errors[0])

    # The rules.

    def _apply(self, incoming: int, *, eager: bool) -> list[KvlogError]:
        options = self._store.options()
        errors: list[KvlogError] = []
        self._expires_us, self.waits_for_marker = math.inf, False
        if (ttl := options.ttl) is not None:
            _for_each(self._lanes, lambda lane: self._drop_expired(lane, round(ttl * 1e6)), errors)
        if options.delete_when_read:
            try:
                self._drop_read(errors, eager=eager)
            except KvlogError as error:
                errors.append(error)
        if options.when_full == "drop_oldest":
            while not self.fits(incoming) and self._drop_oldest(errors):
                pass
        return errors

    def _drop_expired(self, lane: int, ttl_us: int) -> None:
        store, cutoff_us = self._store, now_us() - ttl_us
        oldest = store.oldest_segment(lane)
        if oldest and oldest.newest_us < cutoff_us:
            store.drop_before(lane, store.seek_time(lane, cutoff_us))
            oldest = store.oldest_segment(lane)
        if oldest:
            self._expires_us = min(self._expires_us, oldest.newest_us + ttl_us)

    def _drop_read(self, errors: list[KvlogError], *, eager: bool) -> None:
        store, markers = self._store, self._store.markers
        limits: dict[int, int] = {}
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

        def drop(lane: int) -> None:
            passed = {name: found[lane].progress.position for name, found in every.items() if found}
            self._slowest[lane] = slowest = min(passed, key=passed.__getitem__)
            # A marker past the end, as after a restore, will start again from the oldest message.
            if max(passed.values()) <= store.lane_info(lane).end:
                store.drop_before(lane, min(limits[lane], passed[slowest]))

        _for_each(self._lanes, consider, errors)
        if limits:
            with markers.exclusive():
                every = {name: markers.load(name) for name in markers.names()}
                # A marker that a repair has left without its name cannot be loaded.
                if every and all(every.values()):
                    _for_each(limits, drop, errors)

    def _drop_oldest(self, errors: list[KvlogError]) -> bool:
        segments = []

        def consider(lane: int) -> None:
            if segment := self._store.oldest_segment(lane):
                segments.append((segment.newest_us, lane, segment.end))

        _for_each(self._lanes, consider, errors)
        for _, lane, end in sorted(segments):
            try:
                self._store.drop_before(lane, end)
            except KvlogError as error:
                errors.append(error)
            else:
                return True
        return False

    def _infos(self, lanes: Iterable[int], errors: list[KvlogError]) -> dict[int, LaneInfo]:
        infos: dict[int, LaneInfo] = {}
        _for_each(lanes, lambda lane: infos.update({lane: self._store.lane_info(lane)}), errors)
        return infos


def _for_each(lanes: Iterable[int], step: Callable[[int], None], errors: list[KvlogError]) -> None:
    for lane in lanes:
        try:
            step(lane)
        except StoreBusyError as error:
            errors.append(error)
            return  # each further lane would wait as long
        except KvlogError as error:
            errors.append(error)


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
