"""Closing, which runs to its end whatever becomes of the task that asked for it."""

import asyncio
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from kvlog.aio.readers import current_readers
from kvlog.aio.threads import finished, perform
from kvlog.runtime.log_handle import LogHandle
from kvlog_readers.validation import Duration, check_timeout
from kvlog_store.clock import Deadline

_Attempt = tuple[Future[None], threading.Thread]


class Closer:
    def __init__(
        self,
        begin: Callable[[], None],
        finish: Callable[[Deadline], None],
        owns: Callable[[LogHandle], bool],
    ) -> None:
        """`begin` does not block. Both may be called again. A callback of a log that it `owns`
        cannot wait for it."""
        self._owns = owns
        self._begin = begin
        self._finish = finish
        self._unreported: _Attempt | None = None

    def start(self, seconds: float | None) -> _Attempt:
        """A new attempt, unless there is one whose outcome no caller has had."""
        self._begin()
        if attempt := self._unreported:
            job, thread = attempt
            if thread.is_alive() or job.done():  # in the child of a fork it may be neither
                return attempt
        job = Future()
        work = functools.partial(perform, job, functools.partial(self._finish, Deadline(seconds)))
        thread = threading.Thread(target=work, name="kvlog-closer", daemon=True)
        thread.start()
        attempt = self._unreported = job, thread
        return attempt

    def raise_unreported(self, deadline: Deadline) -> None:
        """From a thread: wait for an attempt whose caller has left, and raise its error."""
        attempt, self._unreported = self._unreported, None
        if attempt:
            job, thread = attempt
            thread.join(deadline.left())
            if job.done():
                job.result()

    async def close(self, timeout: Duration | None) -> None:
        seconds = check_timeout(timeout)
        earlier = self._unreported
        attempt = self.start(seconds)
        if (readers := current_readers()) and self._owns(readers.log):
            return
        job, thread = attempt
        try:
            # An attempt of our own keeps to the deadline, and can say what is stuck.
            async with asyncio.timeout(seconds if attempt is earlier else None):
                await finished(job)
        except TimeoutError:
            raise TimeoutError("an earlier close still waits; a callback may be stuck") from None
        thread.join()  # it has only to return
        if self._unreported is attempt:
            self._unreported = None
        job.result()
