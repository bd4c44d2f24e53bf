"""Small tools for kvlog's threads."""

import collections
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator

_PACKAGES = ("kvlog", "kvlog_readers", "kvlog_store")
_CALLERS = ("kvlog.cli", "kvlog.aio", "kvlog.__main__")


class Wakeup:
    """Wakes one thread. Unlike an `Event`, it may be rung from a signal handler at any moment."""

    def __init__(self) -> None:
        self._quiet = threading.Lock()
        self._quiet.acquire()

    def set(self) -> None:
        if self._quiet.locked():
            with contextlib.suppress(RuntimeError):  # another thread rang first
                self._quiet.release()

    def wait(self, timeout: float | None) -> None:
        """Return once it has been rung since the last return, or after `timeout`."""
        self._quiet.acquire(timeout=-1 if timeout is None else max(0.0, timeout))


class Slots:
    """A semaphore that serves in order of arrival, so that a busy lane cannot starve the others."""

    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._changed = threading.Condition()
        self._line: collections.deque[object] = collections.deque()

    @contextlib.contextmanager
    def holding(self, give_up: Callable[[], bool], *, every: bool = False) -> Iterator[bool]:
        """Yield True with a slot (or all of them), or False once `give_up()` is true."""
        wanted = self._count if every else 1
        ticket = object()
        with self._changed:
            self._line.append(ticket)
            while not (got := self._line[0] is ticket and self._free >= wanted) and not give_up():
                self._changed.wait(0.1)
            self._line.remove(ticket)
            self._free -= wanted * got
            if self._free:
                self._changed.notify_all()
        try:
            yield got
        finally:
            with self._changed:
                self._free += wanted * got
                self._changed.notify_all()


def _is_ours(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _PACKAGES and not module.startswith(_CALLERS)


def called_back() -> bool:
    """Whether the user's code that called kvlog was itself called by kvlog, or interrupted it.

    Such code may run on a thread that closing would join, or above a lock that closing needs.
    """
    frame: types.FrameType | None = sys._getframe()
    while frame and _is_ours(frame):
        frame = frame.f_back
    # A forked worker has its parent's frames below its own, and never returns to them.
    while frame and frame.f_globals.get("__name__") != "multiprocessing.process":
        if _is_ours(frame):
            return True
        frame = frame.f_back
    return False
