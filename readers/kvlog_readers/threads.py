"""Small tools for the readers' threads."""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import TypeVar, TypeVarTuple

from kvlog_store.threads import Wakeup, new_lock

_GIVE_UP_CHECK_SECONDS = 0.1

_Arguments = TypeVarTuple("_Arguments")
_R = TypeVar("_R")


class Slots:
    """A semaphore that serves in order of arrival, so that a busy lane cannot starve the others."""

    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self._lock = new_lock()
        self._line: collections.deque[Wakeup] = collections.deque()

    def acquire(self, give_up: Callable[[], bool], wanted: int = 1) -> bool:
        """True with the slots, or False once `give_up()` is true."""
        ticket = Wakeup()
        with self._lock:
            self._line.append(ticket)
        while True:
            with self._lock:
                got = self._line[0] is ticket and self._free >= wanted
                if got or give_up():
                    self._line.remove(ticket)
                    self.release(-wanted if got else 0)
                    return got
            ticket.wait(_GIVE_UP_CHECK_SECONDS)

    def release(self, count: int = 1) -> None:
        with self._lock:
            self._free += count
            if self._free and self._line:
                self._line[0].set()

    @contextlib.contextmanager
    def holding(self, give_up: Callable[[], bool], wanted: int = 1) -> Iterator[bool]:
        got = self.acquire(give_up, wanted)
        try:
            yield got
        finally:
            self.release(wanted * got)


def call_within(self: object, work: Callable[[*_Arguments], _R], *arguments: *_Arguments) -> _R:
    """Call `work` as a method of `self` would. A compiled one has no frame for `running_in`."""
    return work(*arguments)


def running_in(belongs: Callable[[object], bool]) -> bool:
    """Whether this thread is inside a method of an object that `belongs`.

    The caller is then a callback of that object, or a signal handler that interrupted it. It may be
    on a thread that closing would join, or above a lock that closing needs. Asking the stack costs
    the methods nothing, and an interrupt cannot leave a stale answer behind.
    """
    frame: types.FrameType | None = sys._getframe(1)  # noqa: SLF001 - documented
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and belongs(frame.f_locals.get("self")):
            return True
        frame = frame.f_back
    return False
