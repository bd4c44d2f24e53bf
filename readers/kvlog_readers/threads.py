"""Small tools for the readers' threads."""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import TypeVar, TypeVarTuple

from kvlog_store.clock import steady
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
        self._changed_at = steady()

    def acquire(
        self, give_up: Callable[[], bool], wanted: int = 1, wakeup: Wakeup | None = None
    ) -> bool:
        """True with the slots, or False once `give_up()` is true. `wakeup` has it ask at once."""
        ticket = wakeup or Wakeup()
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

    def try_acquire(self) -> bool:
        with self._lock:
            if got := bool(self._free and not self._line):
                self.release(-1)
            return got

    def stalled_seconds(self) -> float:
        """For how long no slot could be had, and none was given back."""
        with self._lock:
            return steady() - self._changed_at if self._line or not self._free else 0.0

    def release(self, count: int = 1) -> None:
        with self._lock:
            self._free += count
            if count:
                self._changed_at = steady()
            if self._free and self._line:
                self._line[0].set()

    @contextlib.contextmanager
    def holding(self, give_up: Callable[[], bool], wanted: int = 1) -> Iterator[bool]:
        got = self.acquire(give_up, wanted)
        try:
            yield got
        finally:
            self.release(wanted * got)


class KeyLocks:
    """The keys whose jobs run now, in any of a subscription's lanes."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._waiters: dict[bytes, list[Callable[[], None]]] = {}

    def try_lock(self, key: bytes, on_free: Callable[[], None]) -> bool:
        """If it is taken, `on_free` is called once, when it is worth trying again."""
        with self._lock:
            if taken := key in self._waiters:
                self._waiters[key].append(on_free)
            else:
                self._waiters[key] = []
            return not taken

    def unlock(self, key: bytes) -> None:
        with self._lock:
            waiters = self._waiters.pop(key)
        for on_free in waiters:
            on_free()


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
