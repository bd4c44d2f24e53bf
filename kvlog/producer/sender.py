"""Accepts messages into batchs, and has them stored.

Rules:

- There is at most one open batch and one flying batch, so batchs are stored in order.
- Whoever holds the turn stores the flying batch. A caller that waits does so itself, which saves
  two thread switches; the sender's own thread does it for batchs that nobody waits for.
- Callers that arrive in the meantime fill the open batch and share its commit.
- CPython runs signal handlers only at calls and loops. There are none between the steps that
  change a batch, so neither KeyboardInterrupt nor a handler's `add` can find it half changed.
- An interrupted flying batch stays where it is, and the next holder of the turn finishes it.
"""

import collections
import os
import threading
from typing import Any

from kvlog.options import LocalOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, PendingBatch
from kvlog.producer.committer import Committer
from kvlog.producer.futures import MessageReceipt, Receipt, StoredReceipt
from kvlog.retention import Retention
from kvlog_readers.messages import Message
from kvlog_readers.threads import Wakeup
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import RAISED, logger
from kvlog_store.errors import ConfigError, KvlogError, LogClosedError, StoreError
from kvlog_store.format.frames import Body
from kvlog_store.protocol import LogStore

BUFFER_BYTES = 8 * 1024 * 1024


class Sender:
    def __init__(
        self, name: str, label: str, store: LogStore, retention: Retention, options: LocalOptions
    ) -> None:
        self.id = f"{label}-{os.urandom(8).hex()}"
        self.codec = options.codec
        self.buckets = store.options().buckets
        self.immediate = options.send_delay == 0
        self.committer = Committer(store, retention)
        self.lock = threading.RLock()
        self.turn = threading.RLock()
        self._name = name
        self._store = store
        self._delay = options.send_delay
        self._batch_size = options.send_batch_size
        self._open: PendingBatch | None = None
        self._flying: PendingBatch | None = None
        self._storing_now = False
        self._landed = PendingBatch(self, None)
        self._landed.done = True
        self._room = BUFFER_BYTES
        self._next_id = 0
        self._followers: collections.deque[Receipt[Any]] = collections.deque()
        self._failures: collections.deque[PendingBatch] = collections.deque()
        self._closed = False
        self._wakeup = Wakeup()
        self._parked = True
        self._thread: threading.Thread | None = None

    # Accepting.

    def accept(
        self, content: bytes, key: bytes | None, headers: dict[str, str] | None, size: int
    ) -> MessageReceipt:
        """`size` covers all three. Blocks while the buffer is full."""
        receipt = MessageReceipt()
        size += MESSAGE_OVERHEAD_BYTES
        while True:
            with self.lock:
                batch = self._open or self._open_batch(key)
                if batch.size + size <= self._room or not batch.count or self._stuck_in_turn():
                    if key != batch.key:
                        keys = batch.keys or batch.mix_keys()
                        keys += (key,)
                    receipt._batch = batch
                    receipt._index = index = batch.count
                    if headers:
                        batch.headers = batch.headers or {}
                        batch.headers[index] = headers
                    batch.contents += (content,)
                    batch.size += size
                    batch.count = index + 1
                    if batch.count == self._batch_size and not self.immediate:
                        self.hurry(batch)
                    return receipt
            self.wait(batch, None)

    def store_now(
        self, content: bytes, key: bytes | None, headers: dict[str, str] | None, size: int
    ) -> Receipt[Message[Any]]:
        """Immediate mode's `add`. With nobody to share a commit with, a batch doubles the cost."""
        if not (self._open or self._flying or self._storing_now or self._interrupted()):
            try:
                with self.turn:
                    if not (self._open or self._flying or self._closed):
                        try:
                            self._storing_now = True
                            self._next_id += 1
                            body = Body(self.id, self._next_id - 1, [content], key)
                            body.headers = [headers] if headers else None
                            stored = StoredReceipt()
                            stored._batch = self._landed
                            stored._message = self.committer.ship_one(body, self.codec)
                            return stored
                        finally:
                            self._storing_now = False
            except KvlogError as error:
                logger.error(
                    "log %r: a message failed: %s", self._name, error, extra={RAISED: True}
                )
                raise
        receipt = self.accept(content, key, headers, size)
        if self._interrupted():
            receipt.hurry()
        else:
            self.confirm(receipt._batch)
        return receipt

    def accept_many(
        self,
        contents: list[bytes],
        key: bytes | None,
        size: int,
        *,
        whole: bool = False,
        encoded: bytes | None = None,
    ) -> PendingBatch:
        """`size` covers the contents. With `whole` they are a transaction.

        `encoded` is what `encode_small` made of them. The list then becomes the sender's own.
        """
        count = len(contents)
        size += count * MESSAGE_OVERHEAD_BYTES + len(key or b"") * (1 if whole else count)
        while True:
            with self.lock:
                batch = self._open or self._open_batch(key)
                if batch.size + size <= self._room or not batch.count or self._stuck_in_turn():
                    span = range(batch.count, batch.count + count)
                    if key != batch.key:
                        keys = batch.keys or batch.mix_keys()
                        keys += [key] * count
                    if whole:
                        batch.transactions = batch.transactions or []
                        batch.transactions += (span,)
                    if encoded and not batch.count:
                        batch.contents, batch.encoded = contents, (count, encoded)
                    else:
                        batch.contents += contents
                    batch.size += size
                    batch.count += count
                    if batch.count >= self._batch_size and not self.immediate:
                        self.hurry(batch)
                    return batch
            self.wait(batch, None)

    @property
    def room(self) -> int:
        """The bytes that a batch takes, unless it holds just one message or transaction."""
        limit = self._store.options().max_bytes
        return BUFFER_BYTES if limit is None else min(BUFFER_BYTES, limit // 8)

    def has_room(self, size: int) -> bool:
        """Whether `accept` would return without waiting, as long as the caller holds `lock`."""
        batch = self._open
        return batch is None or batch.size + size + MESSAGE_OVERHEAD_BYTES <= self._room

    def check_open(self) -> None:
        if self._closed:
            raise LogClosedError(f"log {self._name!r} is closed")

    def _open_batch(self, key: bytes | None) -> PendingBatch:
        self.check_open()
        self._room = self.room
        batch = PendingBatch(self, key)
        if not self.immediate:
            batch.due = steady() + self._delay
            if self._parked:
                self._wake()
        self._open = self._open or batch
        return self._open

    # Waiting.

    def wait(self, batch: PendingBatch, timeout: float | None) -> bool:
        """Send the batch at once. False if it is not done in time."""
        if self._interrupted():
            self.hurry(batch)
            raise ConfigError("a signal handler that interrupted this log cannot wait for it")
        me = threading.get_ident()
        own_thread = self._thread is not None and self._thread.ident == me
        if timeout is not None and not own_thread and self.hurry(batch):
            if batch.gate.acquire(timeout=min(max(0, timeout), threading.TIMEOUT_MAX)):
                batch.gate.release()
        elif batch.leader not in (None, me) and not own_thread:
            # Only one waiter queues for the turn. If all did, the first to return would be back
            # with a batch of one message before the rest had left the queue.
            with batch.gate:
                pass
        else:
            try:
                batch.leader = me
                self._send(batch)
            except BaseException:
                batch.leader, batch.due = None, 0.0
                self._wake()  # for the batch, or for done-callbacks that have not run
                raise
        return batch.done

    def confirm(self, batch: PendingBatch) -> None:
        """Return once the batch is stored, or raise its error."""
        self.wait(batch, None)
        if batch.error:
            batch.error_seen = True
            raise batch.error

    def _interrupted(self) -> bool:
        """Whether this is a signal handler that interrupted the sender. It must not wait."""
        return bool(self.lock._is_owned() or self.turn._is_owned())  # type: ignore[attr-defined]

    def _stuck_in_turn(self) -> bool:
        return self.turn._is_owned()  # type: ignore[attr-defined,no-any-return]

    def hurry(self, batch: PendingBatch) -> bool:
        """Have the sender's thread send the batch now. False if there can be no such thread."""
        batch.due = 0.0
        return batch.done or self._wake()

    def settle(self, deadline: Deadline) -> bool:
        """Wait until everything accepted so far is done."""
        with self.lock:
            batch = self._open or self._flying
        done = batch is None or self.wait(batch, deadline.left())
        self._notify()
        return done

    def raise_unseen(self) -> None:
        """Raise the first error that no future has shown, and forget the others."""
        with self.lock:
            unseen = [batch for batch in self._failures if not batch.error_seen]
            self._failures.clear()
        if unseen and (error := unseen[0].error):
            raise error

    # Sending.

    def _send(self, batch: PendingBatch) -> None:
        failed = []
        with self.turn:
            while not batch.done:
                flying = self._flying or self._take_off()
                error = self.committer.ship(flying, self.id)
                self._land(flying, error)
                if error:
                    failed.append(flying)
        for flying in failed:
            logger.error(
                "log %r: %d messages failed: %s",
                self._name,
                flying.count,
                flying.error,
                extra={RAISED: True},
            )
        if self._followers:
            self._notify()

    def _take_off(self) -> PendingBatch:
        with self.lock:
            batch = self._open
            assert batch is not None
            batch.ids = self._next_id
            self._next_id += batch.count
            self._flying, self._open = batch, None
        return batch

    def _land(self, batch: PendingBatch, error: KvlogError | None) -> None:
        with self.lock:
            if error:
                self._remember(batch)
            batch.error = error
            self._followers += batch.followers or ()
            self._flying = batch.followers = batch.encoded = None
            batch.done = True
            batch.gate.release()

    def _remember(self, batch: PendingBatch) -> None:
        batch.contents, batch.keys, batch.headers, batch.unsent = [], None, None, None
        failures = self._failures
        while failures and failures[-1].error_seen:
            failures.pop()
        if len(failures) < 1000:  # enough to outlast any that callers will still look at
            failures.append(batch)

    def _notify(self) -> None:
        """Resolve the receipts that became ordinary futures, which runs their callbacks."""
        while True:
            try:
                receipt = self._followers.popleft()
            except IndexError:
                return
            receipt.resolve(receipt)

    # The sender's own thread.

    def _wake(self) -> bool:
        with self.lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="kvlog-sender", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the interpreter is ending, and will flush
                    return False
                self._thread = thread
        self._wakeup.set()
        return True

    def _run(self) -> None:
        sent = -1
        while not (self._closed and not self._flying and not self._open):
            try:
                self._notify()
                with self.lock:
                    batch = self._flying or self._open
                    self._parked = batch is None and (self.immediate or sent == self._next_id)
                if batch is None:
                    # After recent work, look again instead of parking: waking this thread for each
                    # batch would slow down a caller that sends its batchs itself.
                    sent = self._next_id
                    self._wakeup.wait(None if self._parked else self._delay)
                elif (left := batch.due - steady()) > 0:
                    self._wakeup.wait(min(left, self._delay))
                else:
                    self._send(batch)
            except BaseException:
                logger.exception("log %r: a done-callback ended abruptly", self._name)

    # Ending.

    def close(self, deadline: Deadline) -> bool:
        """Refuse further messages, and store the rest. False if that outlasts the deadline."""
        if not self.settle(deadline):  # first with the door open, for done-callbacks that add
            self._closed = True
            return False
        while True:
            with self.lock:
                self._closed = True
                if not (self._open or self._flying):
                    break
            if not self.settle(deadline):
                return False
        self._wakeup.set()
        if self._thread:
            self._thread.join(deadline.left())
        return not (self._thread and self._thread.is_alive())

    def after_fork(self) -> None:
        """The parent stores what is buffered. Here, those futures fail without their callbacks."""
        self.lock, self.turn, self._closed = threading.RLock(), threading.RLock(), True
        receipts = list(self._followers)
        for batch in filter(None, (self._flying, self._open)):
            batch.error = StoreError("added before a fork; only the parent learns the outcome")
            batch.done = True
            receipts += batch.followers or ()
        for receipt in receipts:
            vars(receipt).clear()
        self._flying = self._open = self._thread = None
        self._followers.clear()
        self._failures.clear()
