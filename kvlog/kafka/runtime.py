"""The threads and tasks of one server, and its warnings."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvlog_store.clock import steady
from kvlog_store.diagnostics import logger

_THREADS = 8
_QUIET_SECONDS = 60.0
_MOST_WARNINGS = 50

_T = TypeVar("_T")


class Runtime:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        # Apart, so that a slow disk's appends hold up no read.
        self._readers = ThreadPoolExecutor(_THREADS, "kvlog-kafka-read")
        self._writers = ThreadPoolExecutor(_THREADS, "kvlog-kafka-write")
        self._tasks: set[asyncio.Task[Any]] = set()
        self._warned: set[str] = set()
        self._warned_until = 0.0

    def in_thread(self, call: Callable[[], _T], *, writes: bool = False) -> asyncio.Future[_T]:
        return self.loop.run_in_executor(self._writers if writes else self._readers, call)

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def warn(self, text: str) -> None:
        """Clients try again, so each text comes once a minute, and there are few in all."""
        if steady() > self._warned_until:
            self._warned, self._warned_until = set(), steady() + _QUIET_SECONDS
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            logger.warning("%s", text)

    async def finish_tasks(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def close(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("the Kafka server has a fault: %r", error, exc_info=error)
