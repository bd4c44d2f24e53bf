"""Decides when an open log is compacted.

A pass reads the whole log. So the background starts one only when the log has doubled since the
last, or when `tombstone_ttl` has gone by and something may be due. What the last pass left is kept
with the index, so that processes share it.
"""

import contextlib
import math
from collections.abc import Callable

import msgspec

from kvlog.keys.compaction import CompactionPass, Effort, Sweep, slowest_markers
from kvlog.keys.receipts import Receipts
from kvlog.scheduler import Task
from kvlog_store.clock import NEVER, Deadline, now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError
from kvlog_store.protocol import Cache, RewritableLog
from kvlog_store.threads import new_lock

_PAUSE_FACTOR = 4
"""The background spends at most a fifth of the time on it."""
_PASSES_A_TURNOVER = 32
_RETRY_SECONDS = 30.0
_NO_SWEEP = Sweep()
_CACHE, _CHECKPOINT = "compaction", "checkpoint"


class _Checkpoint(msgspec.Struct, frozen=True):
    """The log as a pass has left it."""

    time_us: int = 0
    appended: int = 0
    messages: int = 0
    bytes: int = 0
    has_tombstones: bool = False
    sweep: Sweep = _NO_SWEEP


class _CancelledError(Exception):
    pass


class Compactor:
    def __init__(self, name: str, store: RewritableLog, receipts: Receipts) -> None:
        self._name = name
        self._store = store
        self._receipts = receipts
        self._task = Task(self._run_if_due)
        self._pause = Deadline(0)
        self._checkpoint = _Checkpoint()
        self._seen: object = None
        """The options and ends for which no pass was due, until `_due_us`."""
        self._due_us = math.inf
        self._tried: dict[Effort, tuple[int, list[int]]] = {}
        """How much had been added, and where the markers stood, at the last try to make room."""
        self._making_room = new_lock()
        self._asked: set[object] = set()
        """The calls of `compact` that are under way. The background gives way to them."""

    def compact(self, effort: Effort = Effort.ALL) -> int:
        """Remove all that can go now, and return how many messages."""
        removed, call = 0, object()
        try:
            self._asked.add(call)
            while (done := self._run(effort, bool)).goes_on and not done.errors:
                removed += done.removed
                continue  # for signals: see threads.py
        finally:
            self._asked.discard(call)
        with _locked(cache := self._store.cache(_CACHE)) as locked:
            self._save(cache if locked else None)
        if done.errors:
            raise done.errors[0]
        return removed + done.removed

    def make_room(self, effort: Effort) -> None:
        """For a log that is full. It does nothing unless enough has changed since the last time.

        One message is enough, unless the log may drop its oldest: one whose newest messages nearly
        fill it would be read whole for every append.
        """
        options, has_tombstones = self._store.options(), self._checkpoint.has_tombstones
        if not options.compact or (effort is not Effort.FOR_ROOM and not has_tombstones):
            return
        with self._making_room:  # a second caller must not drop files while the first still tries
            now, last = self._measure(), self._tried.get(effort)
            few = now.messages // _PASSES_A_TURNOVER if options.when_full == "drop_oldest" else 0
            markers = [] if effort is Effort.FOR_ROOM else slowest_markers(self._store)
            if last is None or abs(now.appended - last[0]) > few or markers != last[1]:
                self._tried[effort] = now.appended, markers
                self.compact(effort)

    def look(self) -> None:
        """Start the background task if a pass may be due. This does not wait for the disk."""
        options = self._store.options()
        if options.compact and self._pause.passed() and not self._task.thread:
            seen = options, self._store.known_ends()
            if seen != self._seen or now_us() >= self._due_us:
                self._seen = seen
                self._task.run_at(0.0)

    def close(self) -> None:
        self._task.cancel(NEVER)

    def _run_if_due(self) -> None:
        try:
            with _locked(cache := self._store.cache(_CACHE)) as locked:
                if not locked:
                    raise _CancelledError  # another process is at it
                self._checkpoint = _load(cache) or self._checkpoint
                if self._is_due():
                    done = self._run(Effort.WHAT_PAYS, self._check)
                    self._save(cache)
                    if done.errors:
                        raise done.errors[0]
        except _CancelledError:
            self._seen = None
        except KvlogError as error:
            self._fail(error)

    def _is_due(self) -> bool:
        last, now = self._checkpoint, self._measure()
        added = abs(now.appended - last.appended)  # a restore takes some away
        self._due_us = math.inf
        if added or last.has_tombstones:
            self._due_us = last.sweep.time_us + self._store.options().tombstone_ttl * 1e6
        doubled = added >= last.messages or now.bytes >= 2 * last.bytes
        return bool(added and doubled) or not last.time_us <= now.time_us < self._due_us

    def _run(self, effort: Effort, check: Callable[[], object]) -> CompactionPass:
        began, before = steady(), self._measure()
        done = CompactionPass(self._store, self._receipts, effort, check, self._checkpoint.sweep)
        done.run()
        after = self._measure()
        self._checkpoint = _Checkpoint(
            0 if done.goes_on else before.time_us,
            before.appended,
            after.messages - (after.appended - before.appended),
            min(before.bytes, after.bytes),
            done.has_tombstones,
            done.sweep,
        )
        self._seen, self._pause = None, Deadline(_PAUSE_FACTOR * (steady() - began))
        return done

    def _save(self, cache: Cache | None) -> None:
        if cache:
            cache.write(_CHECKPOINT, [msgspec.json.encode(self._checkpoint)])

    def _measure(self) -> _Checkpoint:
        infos = [self._store.lane_info(lane) for lane in range(self._store.options().lanes)]
        return _Checkpoint(
            now_us(),
            sum(info.end for info in infos),
            sum(info.count_from(0) for info in infos),
            sum(info.bytes for info in infos),
        )

    def _check(self) -> None:
        is_off = not self._store.options().compact or self._store.identity.standby
        if self._task.cancelled or self._asked or is_off:
            raise _CancelledError

    def _fail(self, error: KvlogError) -> None:
        self._seen, self._pause = None, Deadline(max(_RETRY_SECONDS, self._pause.left() or 0))
        logger.error("log %r: compaction failed: %s", self._name, error)


def _locked(cache: Cache | None) -> contextlib.AbstractContextManager[bool]:
    return cache.try_lock() if cache else contextlib.nullcontext(True)


def _load(cache: Cache | None) -> _Checkpoint | None:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(
            cache.read(_CHECKPOINT, 0, 1024) if cache else b"", type=_Checkpoint
        )
    return None
