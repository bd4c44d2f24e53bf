"""Keeps a log within its limits: `ttl`, `max_bytes`, `keep_bytes`, `delete_when_read`, `compact`.

An idle log costs a look at memory each second, and its files are read only when they may be due.
A standby loses messages only when `trim` or `compact` is called.
"""

import heapq
import math
import time
from collections.abc import Callable, Iterable
from typing import cast

import attrs

from kvlog.admin.family import recent_names
from kvlog.keys.compaction import Effort
from kvlog.keys.compactor import Compactor
from kvlog.keys.receipts import receipts_log
from kvlog.retention_rules import FILE_BYTES, Rules, for_each, noting
from kvlog.scheduler import Task
from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline, now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    KvlogError,
    LogFullError,
    added_before_fork,
)
from kvlog_store.protocol import LogStore, RewritableLog, Store
from kvlog_store.records import LaneInfo, StoredOptions, Timeouts
from kvlog_store.scan import count_from
from kvlog_store.threads import new_lock

_INTERVAL = 1.0
_BLOCKED_PAUSE = 0.02
_OVERTAKEN_SECONDS = 0.5
_RECEIPTS_SECONDS = 3600.0
_WAITING_LOGS_A_PASS = 20
"""Of the idle logs that wait for a marker, this many look at it each second."""


@attrs.frozen(kw_only=True)
class Trimmed:
    """What `Log.trim` or `Log.compact` removed."""

    messages: int
    bytes: int


class Retention:
    def __init__(self, location: Store, name: str, store: LogStore, timeouts: Timeouts) -> None:
        self._rules = Rules(location, name, store, timeouts)
        self.receipts = self._rules.receipts
        self._compactor = (
            Compactor(name, cast(RewritableLog, store), self.receipts)
            if location.can_rewrite
            else None
        )
        self._location = location
        self.give_up = NEVER
        """When a blocked append stops waiting for room."""
        self.blocked = False
        self.has_deletes_waiting: Callable[[], bool] = bool
        """Whether tombstones are queued behind the append that is blocked."""
        self.has_appended = False
        """Whether this opening has, under a `ttl`."""
        self.waits_for_marker = False
        self.ran_at = 0.0
        self.task, self._tidying = Task(self._run), Task(bool)
        self._name = name
        self._store = store
        self._looking = new_lock()
        self._seen: tuple[StoredOptions, list[int]] | None = None
        """What the last pass saw, if it left nothing to do."""
        self._expires_us = math.inf
        self._receipts_due = Deadline(_RECEIPTS_SECONDS / 60)
        self._deleting_from: int | None = None
        """The size at which deleting in a full log began."""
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
            self._tidying.cancel(NEVER)
            if self._compactor:
                self._compactor.close()
            self.receipts.close()

    def expire_once(self) -> None:
        """For a producer that ends before its first pass, as each run of a script may."""
        if self.has_appended and not self.ran_at:
            self._run()

    def trim(self) -> Trimmed:
        errors: list[KvlogError] = []
        before = self._infos(self._rules.lanes, errors)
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
        before = self._infos(self._rules.lanes, [])
        messages = self._compactor.compact()
        return Trimmed(messages=messages, bytes=_freed(before, self._infos(before, [])))

    def remove_before(self, lane: int, position: int) -> None:
        """Whatever the options say. A cluster keeps the rest of a batch that it would split."""
        self._rules.remove(lane, position, cutting=False)  # first what needs no space
        self._rules.remove(lane, position, cutting=True)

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
                deleting = deleting or self.has_deletes_waiting() / 2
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
            self._deleting_from = max(
                self._deleting_from or self._store.size(), options.max_bytes or 0
            )
            needed = incoming - self._deleting_from if deleting == 1 else -FILE_BYTES
        if deleting == 1 and self.fits(needed):
            return True
        errors: list[KvlogError] = []
        self._compact_for_room(Effort.FOR_ROOM, errors)
        errors += self._apply(incoming, eager=True)
        for effort in (Effort.ALL, Effort.LAST_RESORT):
            if not self.fits(needed):
                self._compact_for_room(effort, errors)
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
            with noting(errors):
                self._compactor.make_room(effort)

    def fits(self, incoming: int) -> bool:
        return self._excess(incoming) <= 0

    def _excess(self, incoming: int) -> int:
        limit = self._store.options().max_bytes
        return 0 if limit is None else self._store.size() + incoming - limit

    # In the background.

    def look(self) -> None:
        """Start a pass if something may be due. This does not wait for the disk or a server."""
        with self._looking:
            if self.task.cancelled:
                return
            try:
                options = self._store.options()
                if work := self._store.tidy():
                    self._tidying.work = work
                    self._tidying.run_at(0.0)
                if self._store.identity.standby:
                    self._seen, self.waits_for_marker = None, False
                    return
                if self.task.thread:
                    return
                if options.compact and self._compactor:
                    self._compactor.look()
                if self._receipts_due.passed():
                    self.task.run_at(0.0)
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

    def _apply(self, incoming: int, *, eager: bool) -> list[KvlogError]:
        options, rules, asked = self._store.options(), self._rules, eager and not incoming
        errors: list[KvlogError] = []
        self._expires_us, self.waits_for_marker = math.inf, False
        if options.ttl is not None:
            self._expires_us = rules.drop_expired(options.ttl, errors, afresh=asked, eager=eager)
        if options.delete_when_read:
            with noting(errors):
                rules.drop_read(errors, eager=eager, for_room=bool(incoming))
            self.waits_for_marker = rules.waits_for_marker
            self._seen = None if rules.has_spared else self._seen
        if options.keep_bytes is not None:
            rules.drop_surplus(options.keep_bytes, errors, eager=eager)
        if options.when_full == "drop_oldest" and not self.fits(incoming):
            self._compact_for_room(Effort.FOR_ROOM, errors)
            while (excess := self._excess(incoming)) > 0:
                if not rules.drop_oldest(options.max_bytes, excess, errors, eager=eager):
                    break
        with noting(errors):
            self.receipts.save()
            if asked or self._receipts_due.passed():
                self._receipts_due = Deadline(_RECEIPTS_SECONDS)
                if asked or receipts_log(self._name) in recent_names(self._location):
                    self.receipts.expire()
        return errors

    def _infos(self, lanes: Iterable[int], errors: list[KvlogError]) -> dict[int, LaneInfo]:
        infos: dict[int, LaneInfo] = {}
        for_each(lanes, lambda lane: infos.update({lane: self._store.lane_info(lane)}), errors)
        return infos


def _freed(before: dict[int, LaneInfo], after: dict[int, LaneInfo]) -> int:
    return sum(max(0, before[lane].bytes - new.bytes) for lane, new in after.items())


def _has_rules(options: StoredOptions) -> bool:
    overfills = options.max_bytes is not None and options.when_full == "drop_oldest"
    return bool(options.ttl or options.keep_bytes or options.delete_when_read or overfills)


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
