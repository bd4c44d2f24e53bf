"""The one state machine of managers and logs.

             first use
    OPEN <-------------- INHERITED        In a forked child, OPEN becomes INHERITED.
      |                      |
      +------> CLOSING <-----+            `begin_closing` takes no lock, so it is safe anywhere.
                  |
                CLOSED                    `finish_closing` waits. It may time out and be repeated.

Code that the object itself has called, or a signal handler that interrupted it, cannot wait for the
closing. Another thread then finishes it, and the next `close` raises that thread's error.
"""

import abc
import contextlib
import enum

from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.threads import (
    SIGNAL_CHECK_SECONDS,
    is_held_here,
    new_lock,
    new_thread,
    start_thread,
)


class State(enum.Enum):
    OPEN = enum.auto()
    INHERITED = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


class Lifecycle(abc.ABC):
    def __init__(self, what: str) -> None:
        self.state = State.OPEN
        self.late_error: BaseException | None = None
        self._what = what
        self._lock = new_lock()
        """Held while something is being opened."""
        self._close_lock = new_lock()

    @property
    def closing(self) -> bool:
        return self.state in (State.CLOSING, State.CLOSED)

    def close(self, deadline: Deadline) -> None:
        self.begin_closing()
        if not self.is_calling():
            self.finish_closing(deadline)
            return
        with contextlib.suppress(RuntimeError):  # the interpreter is ending, and does it then
            start_thread(new_thread("kvlog-closer", self._finish_for_later))

    def begin_closing(self) -> None:
        process.check_fork()
        if self.state is not State.CLOSED:
            self.state = State.CLOSING
        self.stop_readers()

    def finish_closing(self, deadline: Deadline) -> None:
        lock = self._close_lock
        try:
            error = None
            while not lock.acquire(timeout=deadline.left_up_to(SIGNAL_CHECK_SECONDS)):
                if deadline.passed():
                    raise TimeoutError(f"{self._what} is still closing; a callback may be stuck")
                continue  # for signals: see threads.py
            if self.state is not State.CLOSED:
                self._release(deadline)
            error, self.late_error = self.late_error, None
        finally:
            try:  # noqa: SIM105 - no call may come before this one
                lock.release()
            except RuntimeError:  # it was never had
                pass
        if error:
            raise error

    def is_calling(self) -> bool:
        """Whether this thread is in a callback of this object, or has interrupted it."""
        return is_held_here(self._lock) or is_held_here(self._close_lock) or self._runs_here()

    def after_fork(self) -> None:
        self._lock, self._close_lock, self.late_error = new_lock(), new_lock(), None
        if self.state is State.OPEN:
            self.state = State.INHERITED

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
    def _release(self, deadline: Deadline) -> None:
        """Finish the work and free everything. Sets `state` once nothing is left to do."""

    @abc.abstractmethod
    def _runs_here(self) -> bool: ...
