"""Has a log's messages stored, and tells their futures. Every message comes this way.

    add ─▶ the store's `put` ───────────────────────────┐
     └──▶ the open batch ─▶ in flight ─▶ the store's `write` ─▶ written ─▶ `confirm` ─▶ done

Rules:

- A single message takes the short way if nothing is ahead of it. Those between two syncs share a
  batch that holds only their outcome.
- There is at most one open batch and one in flight, so batches are stored in order.
- A caller that waits does the work itself, which saves two thread switches. The scheduler does it
  for batches that nobody waits for. Callers that arrive in the meantime share the next batch.
- CPython runs signal handlers only at calls and loops. There are none between the steps that
  change a batch, so neither KeyboardInterrupt nor a handler's `add` can find it half changed.
- An interrupted batch stays where it is, and the next to come finishes it.
- Compiled code has no Python frame, and its loops run no signal handler. So whatever may block or
  call a user's code without a lock goes through `call_within`.
"""

import collections
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kvlog.keys.index import Indexes
from kvlog.options import LocalOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, BatchPointer, Caller, PendingBatch, Request
from kvlog.producer.committer import Committer, check_one_bucket
from kvlog.producer.failures import Failures
from kvlog.producer.futures import BatchFuture, DirectFuture, MessageFuture
from kvlog.retention import Retention
from kvlog.scheduler import Task
from kvlog.validation import Details
from kvlog_readers.source import Source
from kvlog_readers.threads import call_within
from kvlog_store import diagnostics, process
from kvlog_store.clock import Deadline, now_us, steady
from kvlog_store.diagnostics import emitting, postponed
from kvlog_store.errors import (
    ConfigError,
    KvlogError,
    LogClosedError,
    StoreBusyError,
    StoreError,
    added_before_fork,
)
from kvlog_store.records import StoredOptions
from kvlog_store.threads import (
    SIGNAL_CHECK_SECONDS,
    Flag,
    Lock,
    held_here_test,
    new_lock,
)

BUFFER_BYTES = 8 * 1024 * 1024
_CONFIRM_SECONDS = 0.005
_BUSY_SECONDS = 0.015
"""The scheduler goes on looking for so long after an `add`, which spares the next one waking it."""
_LEAST_TIME_DUE = 0.01
_LEADER_SECONDS = 0.1
"""How long the scheduler leaves a batch to a caller that waits for it, and may be interrupted."""


_T = TypeVar("_T")


def _due_of(batch: PendingBatch) -> float:
    return batch.due + _LEADER_SECONDS if batch.due and batch.leader is not None else batch.due


class _Thread(threading.local):
    """The system gives a thread's id to later threads, which must not get its errors."""

    numbers = itertools.count(1)

    def __init__(self) -> None:
        self.number = next(self.numbers)


class Sender:
    def __init__(
        self, source: Source, retention: Retention, indexes: Indexes, options: LocalOptions
    ) -> None:
        self.id = f"{source.label}-{os.urandom(8).hex()}"
        self.name = source.name
        self.codec = options.codec
        self.immediate = options.send_delay == 0
        self._committer = Committer(self.id, source, retention, indexes)
        self.context = self._committer.context
        self._make_locks()
        self._store = source.store
        self._buffers = bool(options.send_delay)
        self._can_put = self._committer.way is not None
        self._delay = options.send_delay or _CONFIRM_SECONDS
        self._thread = _Thread()
        self._batch_size = options.send_batch_size
        self._open: PendingBatch | None = None
        self._in_flight: PendingBatch | None = None
        self._written: collections.deque[PendingBatch] = collections.deque()
        self._direct: PendingBatch | None = None
        """The last of those, while messages that take the short way can join it."""
        self._confirmed = PendingBatch(self, None, 0)
        self._confirmed.done = True
        self._room = BUFFER_BYTES
        self._next_id = self._mark = 0
        self._followers: collections.deque[BatchFuture[Any]] = collections.deque()
        self._failures = Failures(source.name)
        self._closed = self._scheduled = self._is_putting = False
        self._task = Task(self._send_when_due, self._next_look)
        self._looked_at_id, self._busy_until = 0, 0.0
        retention.has_deletes_waiting = self._has_deletes_waiting

    def _make_locks(self) -> None:
        self.lock, self.commit_lock, self.confirm_lock = new_lock(), new_lock(), new_lock()
        self._acquire, self._release = self.lock.acquire, self.lock.release
        self._begin_commit, self._end_commit = self.commit_lock.acquire, self.commit_lock.release
        self._is_accepting = held_here_test(self.lock)
        self._is_confirming = held_here_test(self.confirm_lock)
        self._is_committing = held_here_test(self.commit_lock)
        diagnostics.postpone_under(self.commit_lock)
        diagnostics.postpone_under(self.confirm_lock)

    def caller(self) -> int:
        return self._thread.number

    # Accepting.

    def add(
        self, content: bytes, key: bytes | None, details: Details | None, size: int
    ) -> MessageFuture:
        """One message, as `send_delay` has it. `size` covers the other three."""
        future: MessageFuture | None = None
        if self._can_put and not (
            self._buffers or emitting or self._is_committing() or self._is_accepting()
        ):
            future = self._put(content, key, details)
        if future is None:
            future = self.accept(content, key, details, size, self._thread.number)
        elif not self.immediate or future.batch is self._confirmed:
            return future
        self.conclude(future)
        return future

    def _put(
        self, content: bytes, key: bytes | None, details: Details | None
    ) -> DirectFuture | None:
        """None if the message must go in a batch."""
        future = DirectFuture()
        pointer: BatchPointer = future
        held = False
        try:  # not `with`, which costs a twentieth of the call
            if not (held := self._begin_commit(False)):
                return None
            self._is_putting = True  # before the look at `_closed`, so that `close` sees one
            if self._open or self._in_flight or self._closed:
                return None
            self._next_id += 1
            pointer.message = self._committer.put(content, key, details, self._next_id - 1)
            if pointer.message is None:
                self._next_id -= 1
                return None
            pointer.batch, pointer.index = self._confirmed, 0
            if mark := self._committer.way.unconfirmed():
                self._join_direct(pointer, mark)
        except StoreBusyError:
            if not self._store.is_locked_here():
                raise
            return None
        finally:
            if held:
                self._is_putting = False
            try:  # noqa: SIM105 - no call may come before this one
                self._end_commit()
            except RuntimeError:  # another thread has it
                pass
            if postponed:
                call_within(self, diagnostics.emit_postponed)
        return future

    def _join_direct(self, pointer: BatchPointer, mark: int) -> None:
        """`_confirm` takes the batch and then the mark, so the usual case needs no lock."""
        self._mark, caller = mark, self._thread.number
        if (batch := self._direct) is not None and caller == batch.caller:
            batch.count += 1
        else:
            with self.lock:
                if (batch := self._direct) is None:
                    batch = self._new_batch(None, caller)
                    batch.is_written = True
                    self._written += (batch,)
                else:
                    batch.callers += ((batch.count, caller),)
                self._direct, batch.caller = batch, caller
                batch.count += 1
        pointer.batch, pointer.index = batch, batch.count - 1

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
                    if batch.count >= self._batch_size and self._buffers and not self.immediate:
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
        if details.deliver_at_us is not None:
            self._check_delay((details.deliver_at_us - now_us()) / 1e6)
        return details

    def _check_delay(self, seconds: float) -> None:
        if (ttl := self._store.options().ttl) is not None and seconds >= ttl - _LEAST_TIME_DUE:
            raise ConfigError(
                f"deliver_at is {seconds:.6g} s from now, and log {self.name!r} has a ttl of "
                f"{ttl:g} s, so the message would expire before it is delivered"
            )

    def check_keyless(self) -> None:
        if self._store.options().compact:
            raise ConfigError(f"log {self.name!r} has compact=True, so each message needs a key")

    def _open_batch(self, key: bytes | None, caller: Caller) -> PendingBatch:
        if self._closed:
            self.check_open()
        self._store.check_append()
        options = self._store.options()
        if key is None:
            self.check_keyless()
        self._room = BUFFER_BYTES if options.max_bytes is None else self.room
        batch = self._new_batch(key, caller)
        self._open = self._open or batch
        return self._open

    def _new_batch(self, key: bytes | None, caller: Caller) -> PendingBatch:
        batch = PendingBatch(self, key, caller)
        if not self.immediate:
            batch.due = steady() + self._delay
            # While one run is pending there is no other: waking a thread for each batch would slow
            # down a caller that sends its batches itself.
            self._scheduled = self._scheduled or self._task.run_at(batch.due)
        return batch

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
        self._send(batch, True)
        return True

    def conclude(self, future: BatchFuture[Any]) -> None:
        """Wait for as much as `send_delay` promises, and raise the error that this has shown."""
        batch = future.batch
        if self._buffers and not self.immediate:
            return
        waits = self.immediate or not self._can_put
        if (
            self._is_writing()
            or (waits and self.is_locked_here())
            or (emitting and self._must_not_wait())
        ):
            self.hurry(batch)  # a handler that kvlog has called, or that has interrupted it
            return
        if not (waits or batch.is_written):
            self._send(batch, False)
        # A refusal may rest on another's write, and an error may be that of an earlier batch.
        if not batch.done and (waits or batch.refused or future.error()):
            self.wait(batch, None)
        if batch.done and (batch.error or batch.refused) and (error := future.exception()):
            raise error

    def is_locked_here(self) -> bool:
        """Whether this thread holds a lock of it, as a handler that has interrupted it may."""
        return self._is_writing() or self._is_confirming()

    def _is_writing(self) -> bool:
        return self._is_accepting() or self._is_committing() or self._way().is_locked_here()

    def _way(self) -> Any:
        """The store, or its part that answers sooner."""
        return self._committer.way if self._committer.is_ready() else self._store

    def _must_not_wait(self) -> bool:
        return self._is_committing() or threading.get_ident() in emitting

    def hurry(self, batch: PendingBatch) -> bool:
        """Have the scheduler send the batch now. False if it can have no thread."""
        with self.lock:
            batch.due = 0.0
            return batch.done or self._task.run_at(0.0)

    def flush(self, deadline: Deadline) -> bool:
        """Wait until everything accepted so far is done."""
        waiting = self._waiting()
        done = not waiting or self.wait(waiting[-1], deadline.left())
        self._notify()
        if done:
            self.confirm_written()
        return done

    def confirm_written(self) -> None:
        """So that a read gets every message whose `add` has returned, in any process."""
        if not self.is_locked_here():
            with contextlib.suppress(KvlogError):  # their own senders are told
                call_within(self, self._store.confirm)

    def _waiting(self) -> list[PendingBatch]:
        """The first and the last of those that are written, and the later ones, in order."""
        with self.lock:
            written = (self._written[0], self._written[-1]) if self._written else ()
            return list(filter(None, (*written, self._in_flight, self._open)))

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
            error = self._failures.take(self.caller(), closing=closing)
        if error:
            raise error

    # Sending.

    def _send(self, batch: PendingBatch, confirm: bool) -> None:
        try:
            if confirm:  # in here, so that an interrupt cannot leave followers without a leader
                batch.leader = threading.get_ident()
            if not (batch.is_written or batch.done):
                self._holding(self.commit_lock, self._write, batch)
            if confirm and not batch.done:
                self._holding(self.confirm_lock, self._confirm, batch)
            if postponed:
                call_within(self, diagnostics.emit_postponed)
            if self._failures.unlogged:
                call_within(self, self._failures.log)
            if self._followers:
                self._notify()
        except BaseException:
            batch.leader, batch.due = None, 0.0
            self._task.run_at(0.0)  # for the batch, or for done-callbacks that have not run
            raise

    def _holding(
        self, lock: Lock, work: Callable[[PendingBatch], None], batch: PendingBatch
    ) -> None:
        try:
            held = lock.acquire(False)
            while not (held or call_within(self, lock.acquire, True, SIGNAL_CHECK_SECONDS)):
                continue  # for signals: see threads.py
            work(batch)
        finally:
            try:  # noqa: SIM105 - no call may come before this one
                lock.release()
            except RuntimeError:  # the wait for it was interrupted
                pass

    def _write(self, goal: PendingBatch) -> None:
        while not (goal.is_written or goal.done):
            if (batch := self._in_flight) is None:
                with self.lock:
                    batch = self._in_flight = goal
                    self._open = None
                    batch.first_id = self._next_id
                    self._next_id += batch.count
            error = self._attempt(self._committer.commit, batch)
            mark = self._store.unconfirmed()
            if not error and (mark or self._written):
                with self.lock:
                    self._written += (batch,)
                    self._mark = mark or self._mark
                    self._in_flight = self._direct = None
                    batch.is_written = True
            else:  # the next batch must know of a failure
                self._mark = mark or self._mark
                if mark or self._written:
                    self._holding(self.confirm_lock, self._confirm, batch)
                self._finish(batch, batch.error or error)
            continue  # for signals: see threads.py

    def _confirm(self, goal: PendingBatch) -> None:
        if goal.done:
            return
        with self.lock:
            batches, self._direct = list(self._written), None
        error = self._attempt(self._way().confirm, self._mark)
        if error and goal is self._in_flight:
            goal.fail(error)
        for batch in batches:
            if error:
                batch.fail(error)
            self._finish(batch, error)

    def _attempt(self, work: Callable[[_T], KvlogError | None], argument: _T) -> KvlogError | None:
        """Any other exception may be a signal handler's, which is for its own thread alone."""
        try:
            return work(argument)
        except KvlogError as error:
            return error
        except Exception as cause:
            if self._task.thread != threading.get_ident():
                raise
            failure = StoreError(f"storing failed: {cause!r}")
            failure.__cause__ = cause
            return failure

    def _finish(self, batch: PendingBatch, error: KvlogError | None) -> None:
        with self.lock:
            if batch.done:  # by a signal handler
                return
            if error or batch.has_requests or batch.refused:
                self._failures.record(batch, error)
            if batch.followers:
                self._followers += batch.followers
            if batch.is_written:
                del self._written[0]
            else:
                self._in_flight = None
            batch.followers = batch.encoded = None
            batch.done = True
            if (finished := batch.finished) is not None:
                finished.is_set = True
                try:  # noqa: SIM105 - no call may come before this one
                    finished.wake()
                except RuntimeError:
                    pass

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
        now = steady()
        if self._looked_at_id != self._next_id:
            self._looked_at_id, self._busy_until = self._next_id, now + _BUSY_SECONDS
        busy = now < self._busy_until
        due = self._first_due(now)
        return due if busy and due > now and self._scheduled and not self._followers else None

    def _first_due(self, now: float) -> float:
        """No later than for a batch that opens now, since that will not wake the scheduler."""
        due = now + self._delay
        for batch in self._waiting():
            due = min(due, _due_of(batch))
        return due

    def _send_when_due(self) -> None:
        again = True
        try:
            self._notify()
            with self.lock:
                waiting, first = self._waiting(), self._first_due(steady())
                if not waiting or first > steady():
                    self._scheduled, again = bool(waiting) and self._task.run_at(first), False
                    return
            self._send(waiting[0], True)
        finally:
            if again:  # for the batch that has opened since, or after a done-callback has raised
                self._task.run_at(0.0)

    # Ending.

    def close(self, deadline: Deadline) -> bool:
        """Refuse further messages, and store the rest. False if that outlasts the deadline."""
        if not self.flush(deadline):  # first with the door open, for done-callbacks that add
            self._closed = True
            return False
        with self.lock:
            self._closed = True
        while self._is_putting or self._waiting():
            if not self.flush(deadline) or (self._is_putting and deadline.passed()):
                return False
            time.sleep(0.001 * self._is_putting)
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
        self._closed, self._is_putting = True, False
        futures = list(self._followers)
        error = added_before_fork()
        for batch in filter(None, (*self._written, self._in_flight, self._open)):
            batch.fail(error)
            batch.unseen, batch.done = {}, True
            futures += batch.followers or ()
            for _, caller in batch.callers:
                if isinstance(caller, Request):
                    caller.error = error
        for future in futures:
            vars(future).clear()
        self._in_flight = self._open = self._direct = None
        self._written.clear()
        self._followers.clear()
        self._failures = Failures(self.name)
