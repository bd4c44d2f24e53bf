"""`Consumer` for asyncio. It waits on the loop, and takes a thread only to read or to save."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

from kvlog.aio.readers import LONGEST_SLICE
from kvlog.aio.threads import ThreadPool, finished, tell
from kvlog_readers.consumer import DEFAULT_MAX_MESSAGES, Poll, Polling, check_committed
from kvlog_readers.cursors import Cursor
from kvlog_readers.messages import Message, T
from kvlog_readers.validation import Duration
from kvlog_store.clock import steady
from kvlog_store.errors import LogClosedError

_R = TypeVar("_R")


class Consumer(Generic[T]):
    """`kvlog.Consumer` with `await`. It is opened by `async with`, `await` or its first call."""

    def __init__(
        self, pool: ThreadPool, prepare: Callable[[], Awaitable[None]], make: Callable[[], Polling]
    ) -> None:
        self._pool = pool
        self._prepare = prepare
        self._make = make
        self._opening: Future[Polling] | None = None
        self._closed = False
        self._moving = asyncio.Lock()
        """Held around whatever moves the cursor."""

    async def poll(
        self,
        max_messages: int = DEFAULT_MAX_MESSAGES,
        *,
        min_messages: int = 1,
        timeout: Duration | None = None,
    ) -> list[Message[T]]:
        """Wait for `min_messages`, or until `timeout`. If it is cancelled, it has taken nothing."""
        poll = Poll(max_messages, min_messages, timeout)
        poller = await self._open()
        poller.check_open()
        return await self._wait(poller, poll, poller.hand_over)

    async def commit(self, message: Message[T] | None = None) -> None:
        """Save the marker past all that was returned, or past `message` in its lane."""
        await self._pool.run((await self._open()).commit, check_committed(message))

    @property
    def cursor(self) -> Awaitable[Cursor]:
        """Where the next poll starts: `await consumer.cursor`."""
        return self._cursor()

    async def seek(self, cursor: Cursor) -> None:
        """Have the next poll start at `cursor`. The marker stays until the next commit."""
        poller = await self._open()
        async with self._moving:
            await self._pool.run(poller.seek, cursor)

    @property
    def missed(self) -> int:
        """How many messages were gone, through retention or a repair, when it came to them."""
        job = self._opening
        return job.result().missed() if job and job.done() and not job.exception() else 0

    async def close(self) -> None:
        """Leave the group, without committing. It goes on if it is cancelled."""
        if job := self._start_closing():
            await finished(job)
            job.result()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except asyncio.CancelledError:
            self._start_closing()  # there will be no `__aexit__` for what is being opened
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __aiter__(self) -> AsyncIterator[Message[T]]:
        """Each message as it comes, until the consumer is closed."""
        return _Messages(self._next_messages)

    async def _next_messages(self) -> Iterator[Message[Any]] | None:
        if self._closed or (poller := await self._open()).closing:
            return None
        return await self._wait(poller, Poll(DEFAULT_MAX_MESSAGES, 1, None), poller.hand_over_each)

    async def _cursor(self) -> Cursor:
        return await self._pool.run((await self._open()).cursor)

    async def _open(self) -> Polling:
        if self._opening is None and not self._closed:
            await self._prepare()
        if self._closed:
            raise LogClosedError("the consumer is closed")
        job = self._opening = self._opening or self._pool.submit(self._make)
        if not job.done():
            await finished(job)
        return job.result()

    def _start_closing(self) -> Future[None] | None:
        self._closed = True
        if (job := self._opening) is None:
            return None

        def close() -> None:
            if not job.exception():
                job.result().close()

        return ThreadPool(1).submit(close)

    async def _wait(self, poller: Polling, poll: Poll, finish: Callable[[Poll], _R | None]) -> _R:
        woken = asyncio.Event()
        loop = asyncio.get_running_loop()
        told = False

        def listener() -> None:
            nonlocal told
            if not told:  # once for each step, however many appends come
                told = True
                tell(loop, woken.set)

        poller.listeners.add(listener)
        try:
            while True:
                async with self._moving:
                    woken.clear()
                    told = False
                    if (over := poller.step_at_hand(poll)) is None:
                        over = await self._pool.run(poller.step, poll)
                    elif over:
                        await asyncio.sleep(0)  # the caller's loop need not ever suspend
                    if over and (outcome := finish(poll)) is not None:
                        return outcome
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(poll.pause):
                        await woken.wait()
        finally:
            poll.abandoned = True
            poller.listeners.discard(listener)


class _Messages(AsyncIterator[Message[Any]]):
    """Not a generator, which a cancelled step would end as if the consumer were closed."""

    def __init__(self, more: Callable[[], Awaitable[Iterator[Message[Any]] | None]]) -> None:
        self._more = more
        self._ready: Iterator[Message[Any]] = iter(())
        self._yield_at = 0.0

    async def __anext__(self) -> Message[Any]:
        if steady() > self._yield_at:  # the loop's body need not ever suspend
            await asyncio.sleep(0)
            self._yield_at = steady() + LONGEST_SLICE
        while (message := next(self._ready, None)) is None:
            if (ready := await self._more()) is None:
                raise StopAsyncIteration
            self._ready = ready
        return message
