"""Accepts messages into batches, and has them stored. Every message of a log comes this way.

Rules:

- There is at most one open batch and one in flight, so batches are stored in order.
- Whoever holds the commit lock stores the batch in flight. A caller that waits does so itself,
  which saves two thread switches; the scheduler does it for batches that nobody waits for.
- Callers that arrive in the meantime fill the open batch and share its commit.
- CPython runs signal handlers only at calls and loops. There are none between the steps that
  change a batch, so neither KeyboardInterrupt nor a handler's `add` can find it half changed.
- An interrupted batch stays in flight, and the next holder of the commit lock finishes it.
- Compiled code has no Python frame, and its loops run no signal handler. So whatever may block or
  call a user's code without a lock goes through `call_within`.
"""

import collections
import functools
import os
import threading
from typing import Any

from kvlog.keys.index import Indexes
from kvlog.options import LocalOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, BatchPointer, Caller, PendingBatch, Request
from kvlog.producer.committer import Committer, check_one_bucket
from kvlog.producer.failures import Failures
from kvlog.producer.futures import BatchFuture, MessageFuture
from kvlog.retention import Retention
from kvlog.scheduler import Task
from kvlog.validation import Details
from kvlog_readers.source import Source
from kvlog_readers.threads import call_within
from kvlog_store import diagnostics, process
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import emitting, postponed
from kvlog_store.errors import ConfigError, KvlogError, LogClosedError, added_before_fork
from kvlog_store.records import StoredOptions
from kvlog_store.threads import SIGNAL_CHECK_SECONDS, Flag, held_here_test, new_lock

BUFFER_BYTES = 8 * 1024 * 1024
_LEADER_SECONDS = 0.1
"""How long the scheduler leaves a batch to a caller that waits for it, and may be interrupted."""


def _due_of(batch: PendingBatch) -> float:
    return batch.due + _LEADER_SECONDS if batch.due and batch.leader is not None else batch.due


class Sender:
    def __init__(
        self, source: Source, retention: Retention, indexes: Indexes, options: LocalOptions
    ) -> None:
        self.id = f"{source.label}-{os.urandom(8).hex()}"
        self.name = source.name
        self.codec = options.codec
        self.context = functools.cache(source.context)
        self.immediate = options.send_delay == 0
        self._committer = Committer(self.id, source, retention, indexes)
        self._make_locks()
        self._store = source.store
        self._delay = options.send_delay
        self._batch_size = options.send_batch_size
        self._open: PendingBatch | None = None
        self._in_flight: PendingBatch | None = None
        self._room = BUFFER_BYTES
        self._next_id = 0
        self._followers: collections.deque[BatchFuture[Any]] = collections.deque()
        self._failures = Failures(source.name)
        self._to_wake: Flag | None = None
        self._closed = self._scheduled = False
        self._task = Task(self._send_when_due, self._next_look)
        self._looked_at_id = 0
        retention.has_deletes_waiting = self._has_deletes_waiting

    def _make_locks(self) -> None:
        self.lock, self.commit_lock = new_lock(), new_lock()
        self._acquire, self._release = self.lock.acquire, self.lock.release
        self._is_accepting = held_here_test(self.lock)
        self._is_committing = held_here_test(self.commit_lock)
        diagnostics.postpone_under(self.commit_lock)

    # Accepting.

    def accept(
        self, content: bytes, key: bytes | None, details: Details | None, size: int, caller: Caller
    ) -> MessageFuture:
        """`size` covers the first three. Blocks while the buffer is full."""
        future = MessageFuture()
        pointer: BatchPointer = future
        size += MESSAGE_OVERHEAD_BYTES
        while True:
            try:  # not `with`, which costs a twentieth of the call
                self._acquire()
                batch = self._open or self._open_batch(key, caller)
                if batch.size + size <= self._room or not batch.count or self._must_not_wait():
                    if key is not batch.key and key != batch.key:
                        if key is None:
                            self.check_keyless()
                        keys = batch.keys or batch.mix_keys()
                        keys += (key,)
                    pointer.batch = batch
                    pointer.index = index = batch.count
                    if caller != batch.caller:
                        batch.callers += ((index, caller),)
                        batch.caller = caller
                        batch.has_requests |= type(caller) is Request
                    if details is not None:
                        if batch.details is None:
                            batch.details = {}
                        batch.details[index] = details
                    batch.size += size
                    batch.count = count = index + 1
                    batch.contents.append(content)  # last, since a handler may run after a call
                    if count == self._batch_size and not self.immediate:
                        self.hurry(batch)
                    return future
            finally:
                try:  # noqa: SIM105 - no call may come before this one
                    self._release()
                except RuntimeError:  # the wait for it was interrupted
                    pass
            self.wait(batch, None)

    def accept_many(
        self,
        contents: list[bytes],
        key: bytes | None,
        details: dict[int, Details] | None,
        size: int,
        request: Request,
        encoded: bytes | None = None,
    ) -> PendingBatch:
        """All go into one batch. `details` are by index, and `size` covers them and the contents.

        `encoded` is what `encode_small` made of the contents. The list then becomes the sender's.
        """
        count = len(contents)
        if key is None:
            self.check_keyless()
        size += count * MESSAGE_OVERHEAD_BYTES + len(key or b"") * (1 if request.atomic else count)
        while True:
            with self.lock:
                batch = self._open or self._open_batch(key, request)
                first = batch.count
                if batch.size + size <= self._room or not first or self._must_not_wait():
                    placed = details and {first + index: each for index, each in details.items()}
                    keys = (batch.keys or batch.mix_keys()) if key != batch.key else None
                    if first != batch.count:  # a signal handler has added in the meantime
                        continue
                    if keys is not None:
                        keys += [key] * count
                    if placed:
                        batch.details = batch.details or {}
                        batch.details |= placed
                    if request != batch.caller:
                        batch.callers += ((first, request),)
                        batch.caller, batch.has_requests = request, True
                    if encoded and not first:
                        batch.contents, batch.encoded = contents, (count, encoded)
                    else:
                        batch.contents += contents
                    request.first = first
                    batch.size += size
                    batch.count += count
                    if batch.count >= self._batch_size and not self.immediate:
                        self.hurry(batch)
                    return batch
            self.wait(batch, None)

    @property
    def shape(self) -> StoredOptions:
        return self._store.options()

    @property
    def room(self) -> int:
        """The bytes that a batch takes, unless it holds just one message or transaction."""
        limit = self._store.options().max_bytes
        return BUFFER_BYTES if limit is None else min(BUFFER_BYTES, limit // 8)

    def has_room(self, size: int) -> bool:
        """Whether `accept` would return without waiting, as long as the caller holds `lock`."""
        batch = self._open
        return batch is None or batch.size + size + MESSAGE_OVERHEAD_BYTES <= self._room

    def _has_deletes_waiting(self) -> bool:
        batch = self._open
        details = batch.details if batch is not None else None
        return any(each.deleted for each in (details or {}).copy().values())

    def check_open(self) -> None:
        if self._closed:
            raise LogClosedError(f"log {self.name!r} is closed")

    def checked(self, details: Details | None) -> Details | None:
        """Refuse what this log cannot store."""
        if details is None:
            return None
        partition = details.partition
        if (
            partition
            and partition >= self._store.options().partitions
            and partition >= (count := self._store.latest_options().partitions)
        ):
            raise ConfigError(
                f"log {self.name!r} has the partitions 0 to {count - 1}, and no {partition}"
            )
        if details.expected_offset is not None:
            check_one_bucket(self.name, self._store.options())
        return details

    def check_keyless(self) -> None:
        if self._store.options().compact:
            raise ConfigError(f"log {self.name!r} has compact=True, so each message needs a key")

    def _open_batch(self, key: bytes | None, caller: Caller) -> PendingBatch:
        if self._closed:
            self.check_open()
        self._store.check_append()
        options = self._store.options()
        if options.compact and key is None:
            self.check_keyless()
        self._room = BUFFER_BYTES if options.max_bytes is None else self.room
        batch = PendingBatch(self, key, caller)
        if not self.immediate:
            batch.due = steady() + self._delay
            # While one run is pending there is no other: waking a thread for each batch would slow
            # down a caller that sends its batches itself.
            self._scheduled = self._scheduled or self._task.run_at(batch.due)
        self._open = self._open or batch
        return self._open

    # Waiting.

    def wait(self, batch: PendingBatch, timeout: float | None) -> bool:
        """Send the batch at once. False if it is not done in time."""
        if not process.unforked[0]:
            process.check_fork()
        if self.is_locked_here():
            self.hurry(batch)
            raise ConfigError("a signal handler that interrupted this log cannot wait for it")
        me = threading.get_ident()
        # Only one waiter queues for the commit lock. If all did, the first to return would be back
        # with a batch of one message before the rest had left the queue.
        follows = batch.leader not in (None, me) if timeout is None else self.hurry(batch)
        if follows and self._task.thread != me:
            if (finished := batch.finished) is None:
                with self.lock:
                    finished = batch.finished = batch.finished or Flag()
            if not batch.done:
                limit = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
                call_within(self, finished.wait, limit)
            return batch.done
        batch.leader = me
        self._send(batch)
        return True

    def confirm(self, future: BatchFuture[Any]) -> None:
        """Immediate mode's wait. A handler that kvlog called or that interrupted it cannot."""
        batch = future.batch
        if self.is_locked_here() or (emitting and self._must_not_wait()):
            self.hurry(batch)
            return
        if batch.leader is None and not self._in_flight:
            self._send(batch)
        else:
            self.wait(batch, None)
        if (batch.error or batch.refused) and (error := future.exception()):
            raise error

    def is_locked_here(self) -> bool:
        """Whether this thread holds a lock of it, as a handler that has interrupted it may."""
        return self._is_accepting() or self._is_committing()

    def _must_not_wait(self) -> bool:
        return self._is_committing() or threading.get_ident() in emitting

    def hurry(self, batch: PendingBatch) -> bool:
        """Have the scheduler send the batch now. False if it can have no thread."""
        with self.lock:
            batch.due = 0.0
            return batch.done or self._task.run_at(0.0)

    def flush(self, deadline: Deadline) -> bool:
        """Wait until everything accepted so far is done."""
        with self.lock:
            batch = self._open or self._in_flight
        done = batch is None or self.wait(batch, deadline.left())
        self._notify()
        return done

    # Errors.

    def mark_seen(self, batch: PendingBatch | None, thread: int) -> None:
        if batch and batch.error:
            with self.lock:
                self._failures.seen(batch, thread)

    def mark_conflict_seen(self, message_id: int) -> None:
        with self.lock:
            self._failures.conflict_seen(message_id)

    def abandon(self, future: BatchFuture[Any]) -> None:
        """Nobody will look at this future, so the next `flush` raises its error."""
        with self.lock:
            self._failures.abandon(future)

    def raise_unseen(self, *, closing: bool = False) -> None:
        with self.lock:
            error = self._failures.take(threading.get_ident(), closing=closing)
        if error:
            raise error

    # Sending.

    def _send(self, batch: PendingBatch) -> None:
        lock = self.commit_lock
        try:
            try:
                failed, error = 0, None
                while not (
                    lock.acquire(False)
                    or call_within(self, lock.acquire, True, SIGNAL_CHECK_SECONDS)
                ):
                    continue  # for signals: see threads.py
                while not batch.done:
                    if (current := self._in_flight) is None:
                        with self.lock:
                            current = self._in_flight = batch
                            self._open = None
                            batch.first_id = self._next_id
                            self._next_id += batch.count
                    if count := self._finish(current, self._committer.commit(current)):
                        failed, error = failed + count, error or current.error
                    continue  # for signals: see threads.py
            finally:
                try:  # noqa: SIM105 - no call may come before this one
                    lock.release()
                except RuntimeError:  # the wait for it was interrupted
                    pass
            if postponed:
                call_within(self, diagnostics.emit_postponed)
            if failed:
                call_within(self, self._failures.log, failed, error)
            if self._followers:
                self._notify()
        except BaseException:
            batch.leader, batch.due = None, 0.0
            self._task.run_at(0.0)  # for the batch, or for done-callbacks that have not run
            raise

    def _finish(self, batch: PendingBatch, error: KvlogError | None) -> int:
        with self.lock:
            noteworthy = error or batch.has_requests or batch.refused
            failed = self._failures.record(batch, error) if noteworthy else 0
            if batch.followers:
                self._followers += batch.followers
            self._in_flight = batch.followers = batch.encoded = None
            batch.done = True
            if batch.finished:
                self._to_wake = batch.finished
        if batch.finished:
            batch.finished.set()
        return failed

    def _notify(self) -> None:
        """Resolve the futures that became ordinary ones, which runs their callbacks."""
        while True:
            try:
                future = self._followers.popleft()
            except IndexError:
                return
            call_within(self, future.resolve, future)

    def _next_look(self) -> float | None:
        """When to look again, if callers are sending their batches themselves."""
        busy, self._looked_at_id = self._looked_at_id != self._next_id, self._next_id
        now = steady()
        due = self._first_due(now)
        return due if busy and due > now and self._scheduled and not self._followers else None

    def _first_due(self, now: float) -> float:
        """No later than for a batch that opens now, since that will not wake the scheduler."""
        due = now + self._delay
        for batch in (self._open, self._in_flight):
            if batch is not None:
                due = min(due, _due_of(batch))
        return due

    def _send_when_due(self) -> None:
        again = True
        try:
            if self._to_wake:
                self._to_wake.set()  # again, in case an interrupt cut that short
            self._notify()
            with self.lock:
                waiting = list(batch for batch in (self._open, self._in_flight) if batch)
                due = list(batch for batch in waiting if _due_of(batch) <= steady())
                if not due:
                    first = self._first_due(steady())
                    self._scheduled, again = bool(waiting) and self._task.run_at(first), False
                    return
            self._send(due[0])
        finally:
            if again:  # for the batch that has opened since, or after a done-callback has raised
                self._task.run_at(0.0)

    # Ending.

    def close(self, deadline: Deadline) -> bool:
        """Refuse further messages, and store the rest. False if that outlasts the deadline."""
        if not self.flush(deadline):  # first with the door open, for done-callbacks that add
            self._closed = True
            return False
        while True:
            with self.lock:
                self._closed = True
                if not (self._open or self._in_flight):
                    break
            if not self.flush(deadline):
                return False
        if self._to_wake:
            self._to_wake.set()
        if not self._task.cancel(deadline):
            return False
        self._committer.close()
        return True

    def join_callbacks(self, deadline: Deadline) -> None:
        """Wait for the done-callbacks that a background thread is running."""
        self._task.join(deadline)

    def after_fork(self) -> None:
        """The parent stores what is buffered. Here, those futures fail without their callbacks."""
        self._make_locks()
        self._closed = True
        futures = list(self._followers)
        error = added_before_fork()
        for batch in filter(None, (self._in_flight, self._open)):
            batch.unseen, batch.error, batch.results, batch.done = {}, error, [], True
            batch.refused = None
            futures += batch.followers or ()
            for _, caller in batch.callers:
                if isinstance(caller, Request):
                    caller.error = error
        for future in futures:
            vars(future).clear()
        self._in_flight = self._open = None
        self._followers.clear()
        self._failures = Failures(self.name)
