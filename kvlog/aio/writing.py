"""Hands messages to the core's sender without blocking the loop.

Rules:

- A message is accepted on the loop if the buffer has room and nothing is ahead of it. Otherwise it
  joins the line, where one thread does the waiting. So messages keep the order of their calls.
- The scheduler stores a batch, and is asked to only after the tasks that are ready have run,
  so that they share the commit.
- Cancelling ends only the wait, up to `MAX_ABANDONED_BYTES`.
"""

import asyncio
import collections
import concurrent.futures
import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self, TypeVar

from kvlog.aio.readers import LONGEST_SLICE
from kvlog.aio.threads import ThreadPool, finished, tell, wake
from kvlog.producer import bulk
from kvlog.producer.batch import Caller, PendingBatch, Request
from kvlog.producer.failures import ANYONE, say_accepted
from kvlog.producer.futures import BatchFuture, MessageFuture, RequestFuture
from kvlog.producer.sender import Sender
from kvlog.runtime.log_handle import LogHandle
from kvlog.runtime.manager_handle import before_exit
from kvlog.validation import Details, encode_content
from kvlog_readers.messages import T
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import logger

MAX_ABANDONED_BYTES = 64 * 1024 * 1024
"""Bounds the line, for a program that keeps timing out on a log that takes nothing."""
_JOB_BYTES = 2048

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Future[Any])


class Writer:
    def __init__(self, log: LogHandle) -> None:
        self._log = log
        self._line = ThreadPool(1)
        self._abandoned: collections.deque[tuple[Future[Any], int]] = collections.deque()
        self._abandoned_bytes = 0
        self._watched: _Watch | None = None
        _writers.add(self)

    async def sender(self) -> Sender:
        return self._log.ready_sender() or await self._line.run(self._log.writing)

    async def accept(
        self, content: bytes, key: bytes | None, details: Details | None, caller: Caller = ANYONE
    ) -> MessageFuture:
        size = len(content) + len(key or b"") + (details.size if details else 0)
        if details:
            details.awaited = True  # or a conflict could reach another task's flush first

        def accept(sender: Sender) -> MessageFuture:
            return sender.accept(content, key, sender.checked(details), size, caller)

        sender = self._log.ready_sender()
        if sender is not None and not self._line.threads:
            with sender.lock:
                if sender.has_room(size):
                    return accept(sender)
        return await self.in_line(accept, size)

    async def in_line(self, accept: Callable[[Sender], _F], size: int) -> _F:
        def work() -> _F:
            future = accept(self._log.writing())
            if isinstance(future, BatchFuture):
                future.hurry()
            return future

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

        def report(_: object) -> None:
            complain(job.exception())
            if not job.exception():
                _leave_to_flush(job.result())

        while self._abandoned and self._abandoned[0][0].done():
            self._abandoned_bytes -= self._abandoned.popleft()[1]
        if self._abandoned_bytes >= MAX_ABANDONED_BYTES and self._line.withdraw(job):
            complain(f"{self._abandoned_bytes} bytes of cancelled adds already wait for room")
        else:
            self._abandoned.append((job, size))
            self._abandoned_bytes += size
            job.add_done_callback(report)

    async def result(self, future: Future[_T]) -> _T:
        """Have the future's batch sent, and wait for it."""
        if isinstance(future, BatchFuture):
            loop = asyncio.get_running_loop()
            waiter = loop.create_future()
            self._watch(future, loop).waiters.append(waiter)
            try:
                await waiter
            except asyncio.CancelledError:
                _leave_to_flush(future)
                raise
        return future.result()

    def _watch(self, future: BatchFuture[Any], loop: asyncio.AbstractEventLoop) -> "_Watch":
        watch = self._watched
        if watch is None or watch.batch is not future.batch or watch.loop is not loop:
            watch = self._watched = _Watch(future, loop)
        return watch

    async def add_many(
        self,
        contents: Iterable[Any] | AsyncIterable[Any],
        key: bytes | None,
        details: Details | None,
    ) -> int:
        bulk.check_many(contents)
        if isinstance(contents, list | tuple):
            items = tuple(contents)
            guess = sys.getsizeof(items[0]) * len(items) if items else 0
            return await self.result(
                await self.in_line(
                    lambda s: bulk.add_many(s, items, key, s.checked(details)), guess
                )
            )
        each = contents if isinstance(contents, AsyncIterable) else _each(iter(contents))
        return await self._add_each(each, key, details)

    async def _add_each(
        self, contents: AsyncIterable[Any], key: bytes | None, details: Details | None
    ) -> int:
        """Each item is accepted as it comes, since the next may be long in coming."""
        codec = (await self.sender()).codec
        loop = asyncio.get_running_loop()
        request, last, count = Request(ANYONE), None, 0
        yield_at = steady() + LONGEST_SLICE
        try:
            async for value in contents:
                last = await self.accept(encode_content(value, codec), key, details, request)
                count += 1
                self._watch(last, loop)
                if request.error:
                    break
                if steady() > yield_at:
                    await asyncio.sleep(0)
                    yield_at = steady() + LONGEST_SLICE
        except BaseException as error:
            say_accepted(error, request.stored if request.error else count)
            raise
        return await self.result(RequestFuture.of(request, last.batch, count)) if last else 0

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

    def __init__(self, future: BatchFuture[Any], loop: asyncio.AbstractEventLoop) -> None:
        self.batch: PendingBatch | None = future.batch
        self.loop = loop
        self.waiters: list[asyncio.Future[None]] = []
        loop.call_soon(future.hurry)
        future.add_done_callback(lambda _: tell(loop, self._end))

    def _end(self) -> None:
        waiters, self.waiters, self.batch = self.waiters, [], None
        for waiter in waiters:
            wake(waiter)


async def _each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


def _leave_to_flush(future: object) -> None:
    if isinstance(future, BatchFuture):
        future.batch.sender.abandon(future)


class Transaction(bulk.TransactionBase[T]):
    """Messages that go to one lane together, or not at all. `Log.transaction` returns it."""

    def __init__(
        self, writer: Writer, codec: Any, key: bytes | None, whole: Details | None
    ) -> None:
        super().__init__(codec, key, whole)
        self._writer = writer

    async def __aenter__(self) -> Self:
        return self._begin()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if pending := self._end(error):
            future = await self._writer.in_line(pending.accept, pending.size)
            self.last_offset = (await self._writer.result(future)).offset


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


def _empty_the_lines(deadline: Deadline) -> None:
    for writer in list(_writers):
        writer.join(deadline)


before_exit.append(_empty_the_lines)
