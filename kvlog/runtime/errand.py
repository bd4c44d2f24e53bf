"""Work that no interrupt may cut in two. Signal handlers run only in the main thread, so that one
hands the work to another, and only waits.

Rules:

- The work runs under its lock. If the wait is interrupted, it has either not begun and never will,
  or goes on to its end. So it must itself put what it has made where a later call finds it.
- The waiter may hold any lock of the program's, such as a logging handler's. So the work calls
  none of the program's code, and its log records are left to the waiter.
- Where no thread can be had, or one might need a lock that the caller holds, the caller does it.
"""

import sys
import threading
import types
from collections.abc import Callable
from typing import Generic, TypeVar

from kvlog_store import diagnostics, process
from kvlog_store.threads import Flag, Lock, is_held_here, new_lock, new_thread, start_thread

_T = TypeVar("_T")


class Errand(Generic[_T]):
    def __init__(self, work: Callable[[], _T], lock: Lock, orphans: list[Flag]) -> None:
        """If the work outlasts its waiter, `orphans` gets a flag that is set at its end."""
        self._work, self._lock, self._orphans = work, lock, orphans
        self._is_wanted, self._is_running = True, False
        self._done = Flag()
        self._results: list[_T] = []
        self._errors: list[BaseException] = []

    def run(self) -> _T:
        if is_held_here(self._lock) or not _may_hand_over() or not self._hand_over():
            with self._lock:
                return self._work()
        diagnostics.emit_postponed()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def _hand_over(self) -> bool:
        thread = new_thread("kvlog-errand", self._perform)
        try:
            try:
                start_thread(thread)
            except RuntimeError:  # the interpreter is ending, or the process may have no more
                return False
            self._done.wait()
        finally:
            self._is_wanted = False
            if self._is_running:
                self._orphans += (self._done,)  # no call may come before this
        thread.join()
        return True

    def _perform(self) -> None:
        diagnostics.postpone_under(quiet := new_lock())
        with self._lock, quiet:
            self._is_running = self._is_wanted
            try:
                if self._is_running:
                    self._results.append(self._work())
            except BaseException as error:
                self._errors.append(error)
            self._is_running = False
        self._done.set()


def _may_hand_over() -> bool:
    is_main = threading.get_ident() == threading.main_thread().ident
    if not is_main or sys.is_finalizing() or process.forks_without_hooks():
        return False
    frame: types.FrameType | None = sys._getframe()  # noqa: SLF001 - documented
    while frame and not str(frame.f_globals.get("__name__")).startswith("kvlog_store."):
        frame = frame.f_back
    return frame is None  # or a handler has interrupted a store, whose logs share locks
