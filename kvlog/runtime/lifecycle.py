"""The one state machine of managers and logs.

             first use
    OPEN <-------------- INHERITED        In a forked child, OPEN becomes INHERITED.
      |                      |
      +------> CLOSING <-----+            `begin_closing` takes no lock, so it is safe anywhere.
                  |                       `finish_closing` waits. It may time out and be repeated.
              RELEASING
                  |
                CLOSED

Opening and releasing are errands, which an interrupt cannot cut short. Every other step of closing
can be repeated.

Code that the object itself has called, or a signal handler that interrupted it, cannot wait for the
closing. Another thread then finishes it, and the next `close` raises that thread's error.
"""

import abc
import contextlib
import enum
from collections.abc import Callable
from typing import TypeVar

from kvlog.runtime.errand import Errand
from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.threads import (
    SIGNAL_CHECK_SECONDS,
    Flag,
    is_held_here,
    new_lock,
    new_thread,
    start_thread,
)

_T = TypeVar("_T")


class State(enum.Enum):
    OPEN = enum.auto()
    INHERITED = enum.auto()
    CLOSING = enum.auto()
    RELEASING = enum.auto()
    CLOSED = enum.auto()


class Lifecycle(abc.ABC):
    def __init__(self, what: str) -> None:
        self.state = State.OPEN
        self.late_error: BaseException | None = None
        self._what = what
        self._lock = new_lock()
        """Held during an errand."""
        self._orphans: list[Flag] = []
        self._close_lock = new_lock()

    @property
    def closing(self) -> bool:
        return self.state in (State.CLOSING, State.RELEASING, State.CLOSED)

    def close(self, deadline: Deadline) -> None:
        self.begin_closing()
        if not self.is_calling():
            self.finish_closing(deadline)
            return
        with contextlib.suppress(RuntimeError):  # the interpreter is ending, and does it then
            start_thread(new_thread("kvlog-closer", self._finish_for_later))

    def begin_closing(self) -> None:
        process.check_fork()
        if self.state in (State.OPEN, State.INHERITED):
            self.state = State.CLOSING
        self.stop_readers()

    def finish_closing(self, deadline: Deadline) -> None:
        lock = self._close_lock
        try:
            error = None
            while not lock.acquire(timeout=deadline.left_up_to(SIGNAL_CHECK_SECONDS)):
                if deadline.passed():
                    raise self._still_closing()
                continue  # for signals: see threads.py
            if self.state is State.RELEASING and not self._orphans_end(deadline):
                raise self._still_closing()
            if self.state is not State.CLOSED:
                self._finish(deadline)
            error, self.late_error = self.late_error, None
        finally:
            try:  # noqa: SIM105 - no call may come before this one
                lock.release()
            except RuntimeError:  # it was never had
                pass
        if error:
            raise error

    def _still_closing(self) -> TimeoutError:
        return TimeoutError(f"{self._what} is still closing; a callback may be stuck")

    def errand(self, work: Callable[[], _T]) -> _T:
        return Errand(work, self._lock, self._orphans).run()

    def _orphans_end(self, deadline: Deadline) -> bool:
        """Wait for the errands whose waiters were interrupted."""
        return all(done.wait(deadline.left()) for done in self._orphans)

    def _release(self, free: Callable[[], None]) -> None:
        def work() -> None:
            if self.state is State.CLOSING:
                self.state = State.RELEASING
                try:
                    free()
                except BaseException as error:
                    self.late_error = error
                self.state = State.CLOSED

        self.errand(work)
        error, self.late_error = self.late_error, None
        if error:
            raise error

    def is_calling(self) -> bool:
        """Whether this thread is in a callback of this object, or has interrupted it."""
        return is_held_here(self._lock) or is_held_here(self._close_lock) or self._runs_here()

    def after_fork(self) -> None:
        self._lock, self._close_lock, self.late_error = new_lock(), new_lock(), None
        self._orphans = []
        if self.state is State.OPEN:
            self.state = State.INHERITED
        elif self.state is State.RELEASING:
            self.state = State.CLOSED

    def _finish_for_later(self) -> None:
        with self._close_lock:
            try:
                self.finish_closing(NEVER)
            except BaseException as error:  # it has been logged
                self.late_error = error

    @abc.abstractmethod
    def stop_readers(self) -> None:
        """Only ask them to. Takes no lock."""

    @abc.abstractmethod
    def _finish(self, deadline: Deadline) -> None:
        """Finish the work, and call `_release` once nothing is left to do."""

    @abc.abstractmethod
    def _runs_here(self) -> bool: ...
