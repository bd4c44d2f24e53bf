"""Runs blocking calls off the event loop.

Not in an executor: the default one is the application's to fill, and any other keeps idle threads
and is joined at exit before kvlog has told its blocked calls to give up.
"""

import asyncio
import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvlog_store import process
from kvlog_store.threads import new_lock

_T = TypeVar("_T")


def tell(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: object) -> None:
    """Have the loop make a call, from any thread."""
    with contextlib.suppress(RuntimeError):  # it is closed, so nobody is waiting
        loop.call_soon_threadsafe(call, *args)


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def finished(job: Future[Any]) -> None:
    """Wait until `job` is done. Cancelling the wait leaves the job alone."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    job.add_done_callback(lambda _: tell(loop, wake, waiter))
    await waiter


def perform(job: Future[_T], call: Callable[[], _T]) -> None:
    try:
        job.set_result(call())
    except BaseException as error:
        job.set_exception(error)


class ThreadPool:
    """Up to `size` threads that start calls in order, and end when there are none."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        self._lock = new_lock()
        self._jobs = collections.OrderedDict[Future[Any], Callable[[], Any]]()
        self.threads = 0
        """Zero only when every call has been made."""

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        process.check_fork()
        job: Future[_T] = Future()
        with self._lock:
            if self.threads < self._size:
                threading.Thread(target=self._work, name="kvlog-aio", daemon=True).start()
                self.threads += 1
            self._jobs[job] = call
        return job

    def withdraw(self, job: Future[Any]) -> bool:
        """False if it has started."""
        with self._lock:
            return self._jobs.pop(job, None) is not None

    async def run(self, call: Callable[..., _T], /, *args: object, **named: object) -> _T:
        """When cancelled, a call that has started goes on, and one that has not never does."""
        job = self.submit(functools.partial(call, *args, **named))
        try:
            await finished(job)
        except asyncio.CancelledError:
            self.withdraw(job)
            raise
        return job.result()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self.threads -= 1
                    return
                job, call = self._jobs.popitem(last=False)
            perform(job, call)


_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


def _after_fork() -> None:
    for pool in _pools:
        pool.reset()


process.on_fork(_after_fork)
