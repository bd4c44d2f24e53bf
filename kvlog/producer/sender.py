"""Accepts messages into parcels, and has them stored.

Rules:

- There is at most one open parcel and one flying parcel, so parcels are stored in order.
- Whoever holds the turn stores the flying parcel. A caller that waits does so itself, which saves
  two thread switches; the sender's own thread does it for parcels that nobody waits for.
- Callers that arrive in the meantime fill the open parcel and share its commit.
- CPython runs signal handlers only at calls and loops. There are none between the steps that
  change a parcel, so neither KeyboardInterrupt nor a handler's `add` can find it half changed.
- An interrupted flying parcel stays where it is, and the next holder of the turn finishes it.
"""

import collections
import os
import threading
from typing import Any

from kvlog.options import LocalOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, Parcel
from kvlog.producer.committer import Shipper
from kvlog.producer.futures import MessageReceipt, Receipt, StoredReceipt
from kvlog.retention import Retention
from kvlog_readers.fetcher import logger
from kvlog_readers.messages import Message
from kvlog_readers.threads import Bell
from kvlog_store.clock import Deadline, steady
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
        self.shipper = Shipper(store, retention)
        self.lock = threading.RLock()
        self.turn = threading.RLock()
        self._name = name
        self._store = store
        self._delay = options.send_delay
        self._batch_size = options.send_batch_size
        self._open: Parcel | None = None
        self._flying: Parcel | None = None
        self._storing_now = False
        self._landed = Parcel(self, None)
        self._landed.done = True
        self._room = BUFFER_BYTES
        self._next_id = 0
        self._followers: collections.deque[Receipt[Any]] = collections.deque()
        self._failures: collections.deque[Parcel] = collections.deque()
        self._closed = False
        self._bell = Bell()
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
                parcel = self._open or self._open_parcel(key)
                if parcel.size + size <= self._room or not parcel.count or self._stuck_in_turn():
                    if key != parcel.key:
                        keys = parcel.keys or parcel.mix_keys()
                        keys += (key,)
                    receipt._parcel = parcel
                    receipt._index = index = parcel.count
                    if headers:
                        parcel.headers = parcel.headers or {}
                        parcel.headers[index] = headers
                    parcel.contents += (content,)
                    parcel.size += size
                    parcel.count = index + 1
                    if parcel.count == self._batch_size and not self.immediate:
                        self.hurry(parcel)
                    return receipt
            self.wait(parcel, None)

    def store_now(
        self, content: bytes, key: bytes | None, headers: dict[str, str] | None, size: int
    ) -> Receipt[Message[Any]]:
        """Immediate mode's `add`. With nobody to share a commit with, a parcel doubles the cost."""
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
                            stored._parcel = self._landed
                            stored._message = self.shipper.ship_one(body, self.codec)
                            return stored
                        finally:
                            self._storing_now = False
            except KvlogError as error:
                logger.error("log %r: a message failed: %s", self._name, error)
                raise
        receipt = self.accept(content, key, headers, size)
        if self._interrupted():
            receipt.hurry()
        else:
            self.confirm(receipt._parcel)
        return receipt

    def accept_many(
        self,
        contents: list[bytes],
        key: bytes | None,
        size: int,
        *,
        whole: bool = False,
        encoded: bytes | None = None,
    ) -> Parcel:
        """`size` covers the contents. With `whole` they are a transaction.

        `encoded` is what `encode_small` made of them. The list then becomes the sender's own.
        """
        count = len(contents)
        size += count * MESSAGE_OVERHEAD_BYTES + len(key or b"") * (1 if whole else count)
        while True:
            with self.lock:
                parcel = self._open or self._open_parcel(key)
                if parcel.size + size <= self._room or not parcel.count or self._stuck_in_turn():
                    span = range(parcel.count, parcel.count + count)
                    if key != parcel.key:
                        keys = parcel.keys or parcel.mix_keys()
                        keys += [key] * count
                    if whole:
                        parcel.transactions = parcel.transactions or []
                        parcel.transactions += (span,)
                    if encoded and not parcel.count:
                        parcel.contents, parcel.encoded = contents, (count, encoded)
                    else:
                        parcel.contents += contents
                    parcel.size += size
                    parcel.count += count
                    if parcel.count >= self._batch_size and not self.immediate:
                        self.hurry(parcel)
                    return parcel
            self.wait(parcel, None)

    @property
    def room(self) -> int:
        """The bytes that a parcel takes, unless it holds just one message or transaction."""
        limit = self._store.options().max_bytes
        return BUFFER_BYTES if limit is None else min(BUFFER_BYTES, limit // 8)

    def has_room(self, size: int) -> bool:
        """Whether `accept` would return without waiting, as long as the caller holds `lock`."""
        parcel = self._open
        return parcel is None or parcel.size + size + MESSAGE_OVERHEAD_BYTES <= self._room

    def check_open(self) -> None:
        if self._closed:
            raise LogClosedError(f"log {self._name!r} is closed")

    def _open_parcel(self, key: bytes | None) -> Parcel:
        self.check_open()
        self._room = self.room
        parcel = Parcel(self, key)
        if not self.immediate:
            parcel.due = steady() + self._delay
            if self._parked:
                self._wake()
        self._open = self._open or parcel
        return self._open

    # Waiting.

    def wait(self, parcel: Parcel, timeout: float | None) -> bool:
        """Send the parcel at once. False if it is not done in time."""
        if self._interrupted():
            self.hurry(parcel)
            raise ConfigError("a signal handler that interrupted this log cannot wait for it")
        me = threading.get_ident()
        own_thread = self._thread is not None and self._thread.ident == me
        if timeout is not None and not own_thread and self.hurry(parcel):
            if parcel.gate.acquire(timeout=min(max(0, timeout), threading.TIMEOUT_MAX)):
                parcel.gate.release()
        elif parcel.captain not in (None, me) and not own_thread:
            # Only one waiter queues for the turn. If all did, the first to return would be back
            # with a parcel of one message before the rest had left the queue.
            with parcel.gate:
                pass
        else:
            try:
                parcel.captain = me
                self._send(parcel)
            except BaseException:
                parcel.captain, parcel.due = None, 0.0
                self._wake()  # for the parcel, or for done-callbacks that have not run
                raise
        return parcel.done

    def confirm(self, parcel: Parcel) -> None:
        """Return once the parcel is stored, or raise its error."""
        self.wait(parcel, None)
        if parcel.error:
            parcel.error_seen = True
            raise parcel.error

    def _interrupted(self) -> bool:
        """Whether this is a signal handler that interrupted the sender. It must not wait."""
        return bool(self.lock._is_owned() or self.turn._is_owned())  # type: ignore[attr-defined]

    def _stuck_in_turn(self) -> bool:
        return self.turn._is_owned()  # type: ignore[attr-defined,no-any-return]

    def hurry(self, parcel: Parcel) -> bool:
        """Have the sender's thread send the parcel now. False if there can be no such thread."""
        parcel.due = 0.0
        return parcel.done or self._wake()

    def settle(self, deadline: Deadline) -> bool:
        """Wait until everything accepted so far is done."""
        with self.lock:
            parcel = self._open or self._flying
        done = parcel is None or self.wait(parcel, deadline.left())
        self._notify()
        return done

    def raise_unseen(self) -> None:
        """Raise the first error that no future has shown, and forget the others."""
        with self.lock:
            unseen = [parcel for parcel in self._failures if not parcel.error_seen]
            self._failures.clear()
        if unseen and (error := unseen[0].error):
            raise error

    # Sending.

    def _send(self, parcel: Parcel) -> None:
        failed = []
        with self.turn:
            while not parcel.done:
                flying = self._flying or self._take_off()
                error = self.shipper.ship(flying, self.id)
                self._land(flying, error)
                if error:
                    failed.append(flying)
        for flying in failed:
            logger.error("log %r: %d messages failed: %s", self._name, flying.count, flying.error)
        if self._followers:
            self._notify()

    def _take_off(self) -> Parcel:
        with self.lock:
            parcel = self._open
            assert parcel is not None
            parcel.ids = self._next_id
            self._next_id += parcel.count
            self._flying, self._open = parcel, None
        return parcel

    def _land(self, parcel: Parcel, error: KvlogError | None) -> None:
        with self.lock:
            if error:
                self._remember(parcel)
            parcel.error = error
            self._followers += parcel.followers or ()
            self._flying = parcel.followers = parcel.encoded = None
            parcel.done = True
            parcel.gate.release()

    def _remember(self, parcel: Parcel) -> None:
        parcel.contents, parcel.keys, parcel.headers, parcel.unsent = [], None, None, None
        failures = self._failures
        while failures and failures[-1].error_seen:
            failures.pop()
        if len(failures) < 1000:  # enough to outlast any that callers will still look at
            failures.append(parcel)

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
        self._bell.ring()
        return True

    def _run(self) -> None:
        sent = -1
        while not (self._closed and not self._flying and not self._open):
            try:
                self._notify()
                with self.lock:
                    parcel = self._flying or self._open
                    self._parked = parcel is None and (self.immediate or sent == self._next_id)
                if parcel is None:
                    # After recent work, look again instead of parking: waking this thread for each
                    # parcel would slow down a caller that sends its parcels itself.
                    sent = self._next_id
                    self._bell.wait(None if self._parked else self._delay)
                elif (left := parcel.due - steady()) > 0:
                    self._bell.wait(min(left, self._delay))
                else:
                    self._send(parcel)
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
        self._bell.ring()
        if self._thread:
            self._thread.join(deadline.left())
        return not (self._thread and self._thread.is_alive())

    def after_fork(self) -> None:
        """The parent stores what is buffered. Here, those futures fail without their callbacks."""
        self.lock, self.turn, self._closed = threading.RLock(), threading.RLock(), True
        receipts = list(self._followers)
        for parcel in filter(None, (self._flying, self._open)):
            parcel.error = StoreError("added before a fork; only the parent learns the outcome")
            parcel.done = True
            receipts += parcel.followers or ()
        for receipt in receipts:
            vars(receipt).clear()
        self._flying = self._open = self._thread = None
        self._followers.clear()
        self._failures.clear()
