"""Locks and waits that are safe beside signal handlers.

Rules:

- A handler may raise after any call. Python 3.14 counts the taking of a lock in a `with` statement
  as one (python/cpython#148874), and so does every version inside `threading.Event` and
  `Condition`. The lock then stays held for ever. So kvlog uses only what is here.
- A handler that raises at the end of a loop can skip the `with` and `finally` around it. So a loop
  there that ends in an `if`, or has a condition, ends in `continue`; a `while` is not first in its
  `try`; and a filter is `list(x for x in xs if x)`. tests/hosts/test_loops.py finds the places.
- A signal that arrives just before a thread blocks, or in another thread, does not wake it. So no
  wait of the main thread blocks for longer than `SIGNAL_CHECK_SECONDS` at a time.
- A handler that raises inside an import can leave the interpreter's import lock held, and the next
  thread that imports then waits for ever. So no call on an open log loads a module.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from typing import cast

from kvlog_store.clock import Deadline

SIGNAL_CHECK_SECONDS = 0.25

Lock = _thread.RLock


class _GuardedLock(Lock):  # type: ignore[misc]
    """Only `__enter__` is replaced: a handler could raise at the start of a Python `__exit__`."""

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            try:  # noqa: SIM105 - `suppress` is a call, at which a second signal could come
                self.release()
            except RuntimeError:  # the wait itself was interrupted
                pass
            raise


class _LateLock:
    """Becomes a lock at its first use. One that was made before gevent's patches would let every
    greenlet in, and gunicorn's workers patch only after the fork has made new locks."""

    def __getattr__(self, name: str) -> object:
        lock = vars(self).get("lock") or vars(self).setdefault("lock", _make_lock())
        return getattr(lock, name)

    __enter__ = property(lambda self: self.__getattr__("__enter__"))
    __exit__ = property(lambda self: self.__getattr__("__exit__"))


def new_lock() -> Lock:
    """A re-entrant lock for `with`. Under gevent it is gevent's."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and not monkey.is_module_patched("threading"):
        return cast(Lock, _LateLock())
    return _make_lock()


def _make_lock() -> Lock:
    lock = threading.RLock()  # noqa: TID251
    return _GuardedLock() if sys.version_info >= (3, 14) and type(lock) is Lock else lock


def held_here_test(lock: Lock) -> Callable[[], bool]:
    """Whether this thread holds `lock`, as it does in a handler that interrupted the holder."""
    return lock._is_owned  # type: ignore[attr-defined,no-any-return]  # noqa: SLF001


def is_held_here(lock: Lock) -> bool:
    return held_here_test(lock)()


class Wakeup:
    """Wakes one waiting thread. It may be set from any thread or signal handler at any moment."""

    __slots__ = ("unset",)

    def __init__(self) -> None:
        self.unset = threading.Lock()  # noqa: TID251
        self.unset.acquire()

    def set(self) -> None:
        if self.unset.locked():
            try:  # noqa: SIM105 - `suppress` would triple the cost
                self.unset.release()
            except RuntimeError:  # another thread was first
                pass

    def wait(self, timeout: float | None) -> bool:
        """True once it has been set since the last return, or False after `timeout`."""
        if threading.get_ident() != threading.main_thread().ident:
            return self.unset.acquire(timeout=-1 if timeout is None else max(0.0, timeout))
        deadline = Deadline(timeout)
        while not self.unset.acquire(timeout=deadline.left_up_to(SIGNAL_CHECK_SECONDS)):
            if deadline.passed():
                return False
        return True


class Flag:
    """Set once and for good. Any number of threads may wait for it.

    Each waiter wakes the next. Waking all at once would have them fight for the interpreter.

    A handler may raise as `set` starts. Where that must not be, set `is_set` and call `wake`, which
    is in C. It raises `RuntimeError` if a waiter has been woken already.
    """

    __slots__ = ("_gate", "is_set", "wake")

    def __init__(self) -> None:
        self.is_set = False
        self._gate = Wakeup()
        self.wake = self._gate.unset.release

    def set(self) -> None:
        self.is_set = True
        try:  # noqa: SIM105 - no call may come before this one
            self.wake()
        except RuntimeError:
            pass

    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_set:
            try:
                self._gate.wait(timeout)
            finally:
                if self.is_set:
                    try:  # noqa: SIM105 - no call may come before this one
                        self.wake()
                    except RuntimeError:
                        pass
        return self.is_set


def new_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """A daemon thread, not started yet."""
    pid = os.getpid()

    def run() -> None:
        work()
        if pid != os.getpid() and threading.get_ident() != threading.main_thread().ident:
            Flag().wait()  # a greenlet that outlived a fork, which `threading` could not end

    return threading.Thread(target=run, name=name, daemon=True)


def start_thread(thread: threading.Thread) -> None:
    """A `RuntimeError` means that it did not start. After a handler's exception, it may have."""
    try:
        thread.start()
    except RuntimeError as error:
        if error.args == ("release unlocked lock",) and error.__context__:
            raise error.__context__ from None  # the handler's, inside `threading.Event`
        raise
