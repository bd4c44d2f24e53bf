"""The threads and tasks of one server, and its warnings."""

import asyncio
import queue
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kvlog_store.clock import steady
from kvlog_store.diagnostics import logger
from kvlog_store.threads import new_thread

_THREADS = 8
_QUIET_SECONDS = 60.0
_MOST_WARNINGS = 50

_T = TypeVar("_T")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class _Threads:
    """Not an executor: that refuses work once the main thread has ended, before a broker closes."""

    def __init__(self, name: str, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs = queue.SimpleQueue[_Job | None]()
        self._threads = [new_thread(name, self._work) for _ in range(_THREADS)]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Callable[[], _T]) -> asyncio.Future[_T]:
        outcome = self._loop.create_future()
        self._jobs.put((call, outcome))
        return outcome

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while _perform(self._jobs.get()):
            pass


def _perform(job: _Job | None) -> bool:
    if job:
        call, outcome = job
        try:
            outcome.get_loop().call_soon_threadsafe(outcome.set_result, call())
        except BaseException as error:
            outcome.get_loop().call_soon_threadsafe(outcome.set_exception, error)
    return job is not None


class Runtime:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_stopping = False
        # Apart, so that a slow disk's appends hold up no read.
        self._readers = _Threads("kvlog-kafka-read", self.loop)
        self._writers = _Threads("kvlog-kafka-write", self.loop)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._warned: set[str] = set()
        self._warned_until = 0.0

    def in_thread(
        self, call: Callable[[], _T], *, writes: bool = False, waits: bool = False
    ) -> asyncio.Future[_T]:
        """A call that `waits` for as long as others like gets a thread of its own."""
        if waits:
            outcome = self.loop.create_future()
            new_thread("kvlog-kafka-wait", lambda: _perform((call, outcome))).start()
            return outcome
        return (self._writers if writes else self._readers).submit(call)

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
        self._readers.close()
        self._writers.close()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("the Kafka server has a fault: %r", error, exc_info=error)
