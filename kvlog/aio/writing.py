"""Hands messages to the core's sender without blocking the loop.

Rules:

- A message is accepted on the loop if the buffer has room and nothing is ahead of it. Otherwise it
  joins the line, where one thread does the waiting. So messages keep the order of their calls.
- The sender's thread stores a batch, and is asked to only after the tasks that are ready have had
  their turn, so that they share the commit.
- Cancelling ends only the wait, up to `MAX_ABANDONED_BYTES`.
"""

import asyncio
import atexit
import collections
import concurrent.futures
import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from kvlog.aio.readers import LONGEST_TURN
from kvlog.aio.threads import ThreadPool, finished, tell, wake
from kvlog.log import Log
from kvlog.producer import bulk
from kvlog.producer.batch import PendingBatch
from kvlog.producer.futures import CountReceipt, MessageReceipt, Receipt
from kvlog.producer.sender import Sender
from kvlog.runtime.lifetime import EXIT_WAIT
from kvlog_readers.messages import T
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import logger

MAX_ABANDONED_BYTES = 64 * 1024 * 1024
"""Bounds the line, for a program that keeps timing out on a log that takes nothing."""
_JOB_BYTES = 2048

_F = TypeVar("_F", bound=Future[Any])


class Writer:
    def __init__(self, log: Log[Any]) -> None:
        self._log = log
        self._line = ThreadPool(1)
        self._abandoned: collections.deque[tuple[Future[Any], int]] = collections.deque()
        self._abandoned_bytes = 0
        self._watched: _Watch | None = None
        _writers.add(self)

    async def accept(
        self, content: bytes, key: bytes | None, headers: dict[str, str] | None, size: int
    ) -> MessageReceipt:
        sender = self._log._sender
        if sender is not None and not self._line.threads:
            with sender.lock:
                if sender.has_room(size):
                    return sender.accept(content, key, headers, size)
        return await self.in_line(lambda s: s.accept(content, key, headers, size), size)

    async def in_line(self, accept: Callable[[Sender], _F], size: int) -> _F:
        def work() -> _F:
            receipt = accept(self._log._writable().sender)
            if isinstance(receipt, Receipt):
                receipt.hurry()
            return receipt

        job = self._line.submit(work)
        try:
            await finished(job)
        except asyncio.CancelledError:
            self._abandon(job, size + _JOB_BYTES)
            raise
        return job.result()

    def _abandon(self, job: Future[Any], size: int) -> None:
        def complain(problem: object) -> None:
            if problem:
                logger.error("log %r: a cancelled add failed: %s", self._log.name, problem)

        while self._abandoned and self._abandoned[0][0].done():
            self._abandoned_bytes -= self._abandoned.popleft()[1]
        if self._abandoned_bytes >= MAX_ABANDONED_BYTES and self._line.withdraw(job):
            complain(f"{self._abandoned_bytes} bytes of cancelled adds already wait for room")
        else:
            self._abandoned.append((job, size))
            self._abandoned_bytes += size
            job.add_done_callback(lambda _: complain(job.exception()))

    def stored(self, receipt: Receipt[Any]) -> asyncio.Future[None]:
        """Have the receipt's batch sent. After this future, its `result` does not block."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._watch(receipt, loop).waiters.append(waiter)
        return waiter

    def _watch(self, receipt: Receipt[Any], loop: asyncio.AbstractEventLoop) -> "_Watch":
        watch = self._watched
        if watch is None or watch.batch is not receipt._batch or watch.loop is not loop:
            watch = self._watched = _Watch(receipt, loop)
        return watch

    async def add_many(
        self, contents: Iterable[Any] | AsyncIterable[Any], key: bytes | None
    ) -> int:
        bulk.check_many(contents)
        if isinstance(contents, list | tuple):
            items = tuple(contents)
            guess = sys.getsizeof(items[0]) * len(items) if items else 0
            encode = self._log._encode
            future = await self.in_line(lambda s: bulk.add_many(s, items, key, encode), guess)
            if isinstance(future, Receipt):
                await self.stored(future)
            return future.result()
        return await self._add_each(
            contents if isinstance(contents, AsyncIterable) else _each(iter(contents)), key
        )

    async def _add_each(self, contents: AsyncIterable[Any], key: bytes | None) -> int:
        """Each item is accepted as it comes, since the next may be long in coming."""
        if self._log._sender is None:
            await self._line.run(self._log._writable)
        loop = asyncio.get_running_loop()
        receipts: list[MessageReceipt] = []  # one for each batch that is not known to be stored
        count = 0
        turn_ends = steady() + LONGEST_TURN
        try:
            async for value in contents:
                content = self._log._encode(value)
                receipt = await self.accept(content, key, None, len(content) + len(key or b""))
                count += 1
                if not receipts or receipts[-1]._batch is not receipt._batch:
                    self._watch(receipt, loop)
                    receipts.append(receipt)
                    while receipts and receipts[0].done():
                        receipts.pop(0).result()
                if steady() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = steady() + LONGEST_TURN
            for receipt in receipts:
                await self.stored(receipt)
                receipt.result()
        except BaseException as error:
            bulk.say_accepted(error, count)
            raise
        return count

    async def accepted(self) -> None:
        """Wait until the sender has every message whose `add` has begun."""
        if self._line.threads:
            await self._line.run(bool)

    def join(self, deadline: Deadline) -> None:
        """`accepted`, for a thread."""
        if self._line.threads:
            concurrent.futures.wait([self._line.submit(bool)], deadline.left())


class _Watch:
    """The tasks of one loop that wait for one batch. They cost the loop one wake-up in all."""

    def __init__(self, receipt: Receipt[Any], loop: asyncio.AbstractEventLoop) -> None:
        self.batch: PendingBatch | None = receipt._batch
        self.loop = loop
        self.waiters: list[asyncio.Future[None]] = []
        loop.call_soon(receipt.hurry)
        receipt.add_done_callback(lambda _: tell(loop, self._end))

    def _end(self) -> None:
        waiters, self.waiters, self.batch = self.waiters, [], None
        for waiter in waiters:
            wake(waiter)


async def _each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


class Transaction(Generic[T]):
    """Messages that go to one lane together, or not at all. `Log.transaction` returns it."""

    def __init__(self, log: Log[T], writer: Writer, key: bytes | None) -> None:
        self._writer = writer
        self._key = key
        self._gathered = bulk.Transaction[T](lambda: log._writable().sender, key, log._encode)

    def add(self, content: T) -> None:
        """Not a coroutine: it only keeps the message until the block ends."""
        self._gathered.add(content)

    async def __aenter__(self) -> Self:
        self._gathered.__enter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        contents, size = self._gathered._contents, self._gathered._size
        self._gathered._contents = None
        if not contents or kind is not None:
            return

        def accept(sender: Sender) -> CountReceipt:
            batch = sender.accept_many(contents, self._key, size, whole=True)
            return CountReceipt.of([batch], len(contents))

        receipt = await self._writer.in_line(accept, size)
        await self._writer.stored(receipt)
        receipt.result()


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@atexit.register  # after the core's handler, so it runs before that one flushes
def _empty_the_lines() -> None:
    deadline = Deadline(EXIT_WAIT)
    for writer in list(_writers):
        writer.join(deadline)
