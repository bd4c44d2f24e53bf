"""`async for` over a blocking iterator."""

import collections
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from kvlog.aio.threads import ThreadPool, finished

CHUNK_BYTES = 1024 * 1024

_T = TypeVar("_T")


class Replay(AsyncIterator[_T]):
    """Not a generator, which a cancelled step would end as if the log had no more messages."""

    def __init__(
        self,
        pool: ThreadPool,
        prepare: Callable[[], Awaitable[None]],
        start: Callable[[], Iterator[_T]],
        weigh: Callable[[_T], int],
    ) -> None:
        self._pool = pool
        self._prepare: Callable[[], Awaitable[None]] | None = prepare
        self._start = start
        self._weigh = weigh
        self._source: Iterator[_T] | None = None
        self._ready: collections.deque[_T] = collections.deque()
        self._fetching: Future[list[_T]] | None = None
        self._error: Exception | None = None

    async def __anext__(self) -> _T:
        if self._prepare:
            await self._prepare()
            self._prepare = None
        while not self._ready:
            if self._fetching is None:
                if self._error:
                    raise self._error
                self._fetching = self._pool.submit(self._fetch)
            job = self._fetching
            await finished(job)
            if self._fetching is job:  # several tasks may share the iterator
                self._fetching = None
                self._ready += job.result()
        return self._ready.popleft()

    def _fetch(self) -> list[_T]:
        """What comes before an error is delivered before it."""
        chunk = []
        room = CHUNK_BYTES
        try:
            self._source = self._source or self._start()
            for item in self._source:
                chunk.append(item)
                if (room := room - self._weigh(item)) <= 0:
                    return chunk
            self._error = StopAsyncIteration()
        except Exception as error:
            self._error = error
        return chunk
