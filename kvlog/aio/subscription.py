"""Starting, waiting for and ending readers that run on an event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from kvlog.aio.closing import Closer
from kvlog.aio.readers import LoopReaders, current_readers
from kvlog.aio.threads import ThreadPool, finished, tell, wake
from kvlog.runtime.log_handle import LogHandle
from kvlog.runtime.manager_handle import EXIT_WAIT
from kvlog_readers.drain import Drain
from kvlog_readers.markers import ReadMarker
from kvlog_readers.replay import Bounds
from kvlog_readers.subscription import Registration
from kvlog_readers.validation import Duration, check_timeout
from kvlog_store import process
from kvlog_store.clock import Deadline
from kvlog_store.errors import ConfigError

_WAITING_THREADS = 16
_QUEUED_GRACE = 1.0

_guards: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class _CuttableDeadline(Deadline):
    cut = False

    def left(self) -> float | None:
        return 0.0 if self.cut else super().left()


class Subscription:
    """Readers that run under one marker. `Log.register_reader` returns it."""

    def __init__(self, registration: Registration, log: LogHandle) -> None:
        self._registration, self._coordinator = registration, registration.coordinator
        self._waits = ThreadPool(_WAITING_THREADS)
        self._closer = Closer(registration.stop, self._finish_closing, lambda other: other is log)

    async def wait_until_caught_up(self, timeout: Duration | None = None) -> None:
        """Wait until the marker has passed the log's present end, whoever owns the lanes."""
        seconds = check_timeout(timeout)
        self._refuse_own_callback()
        deadline = _CuttableDeadline(seconds)
        try:
            # The thread's own timeout says how far behind it is, but it may not get a turn.
            async with asyncio.timeout(None if seconds is None else seconds + _QUEUED_GRACE):
                await self._waits.run(
                    self._coordinator.wait_until_caught_up, self._registration, deadline
                )
        finally:
            deadline.cut = True

    async def wait(self, timeout: Duration | None = None) -> None:
        """Wait until the subscription is closed, or raise the error that stopped it."""
        seconds = check_timeout(timeout)
        self._refuse_own_callback()
        try:
            async with asyncio.timeout(seconds):
                await _ended(self._registration)
        except TimeoutError:
            raise TimeoutError("the subscription is still running") from None
        self._coordinator.raise_error()

    async def close(self, timeout: Duration | None = None) -> None:
        """Let running callbacks return, save the marker and stop.

        From a callback it only asks for that. After `timeout`, a stuck callback is cancelled.
        """
        await self._closer.close(timeout)
        if self._coordinator.whole.ended.is_set and not self._coordinator.forgettable:
            self._coordinator.raise_error()  # here, where a cancellation cannot swallow it

    def _finish_closing(self, deadline: Deadline) -> None:
        if not self._registration.ended.wait(deadline.left()):
            self._registration.join(deadline)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _refuse_own_callback(self) -> None:
        process.check_fork()
        every = (each for own in self._coordinator.registrations for each in own.callbacks)
        if (readers := current_readers()) and any(each.executor is readers for each in every):
            raise ConfigError("a callback cannot wait for its own subscription")


async def subscribe(
    pool: ThreadPool, readers: LoopReaders, start: Callable[[], Registration]
) -> Registration:
    """Run `start` in a thread. If this is cancelled, or the loop ends, the readers are removed."""
    job = pool.submit(start)
    guard = asyncio.create_task(_guard(job), name="kvlog-subscription")
    _guards.add(guard)
    guard.add_done_callback(_guards.discard)
    readers.leaving = lambda: guard.cancelling() > 0
    try:
        await finished(job)
    except asyncio.CancelledError:
        job.add_done_callback(lambda _: None if job.exception() else job.result().stop())
        raise
    return job.result()


async def _guard(job: Future[Registration]) -> None:
    """An ending loop cancels its tasks and waits for them. This one has the marker saved then."""
    try:
        await finished(job)
        if not job.exception():
            await _ended(job.result())
    except asyncio.CancelledError:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_WAIT):
                await finished(job)
                if not job.exception():
                    job.result().stop()
                    await _ended(job.result())
        raise


async def _ended(registration: Registration) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    listener = functools.partial(tell, loop, wake, waiter)
    registration.on_ended.add(listener)
    try:
        if not registration.ended.is_set:
            await waiter
    finally:
        registration.on_ended.discard(listener)


async def drain(reader: LoopReaders, marker: ReadMarker, bounds: Bounds) -> int:
    """Cancelling cancels the running callback, and waits until the marker is saved and free."""
    task = asyncio.current_task()
    assert task is not None
    earlier = task.cancelling()
    reader.leaving = lambda: task.cancelling() > earlier
    started: list[Drain] = []

    def run() -> int:
        opened = reader.log.use()
        started.append(running := opened.new_drain(marker, reader.callbacks[0], bounds))
        if reader.leaving():
            running.stop()
        return opened.readers.drain(running)

    job = ThreadPool(1).submit(run)
    try:
        await finished(job)
    except asyncio.CancelledError:
        reader.leave()
        for running in started:
            running.stop()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(EXIT_WAIT):
                    await finished(job)
        raise
    return job.result()
