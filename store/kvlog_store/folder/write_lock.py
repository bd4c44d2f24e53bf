"""A lane's or the journal's lock, among threads and processes, and the file that goes with it.

Rules:

- A signal handler cannot take the lock whose holder it has interrupted.
- A forked child neither takes nor frees its parent's lock.
- The lock's descriptor and the file's are closed after each use, except that appends keep them
  while the process has room, and the file's mapping in any case. `release` ends that.
- What is kept open may be unlinked in the meantime, so it is compared with its path twice a second.
"""

import math
import os
from collections.abc import Callable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock
from typing import Any, Protocol, TypeVar

from kvlog_store import process
from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError, StoreBusyError
from kvlog_store.folder.live import Live
from kvlog_store.fs import descriptors, disk
from kvlog_store.fs.faults import store_error
from kvlog_store.fs.locks import FileLock, inherited
from kvlog_store.process import unforked
from kvlog_store.threads import held_here_test, new_lock

TRUST_SECONDS = 0.5
_TRY_LOCK = LOCK_EX | LOCK_NB
_A = TypeVar("_A")
_B = TypeVar("_B")
_C = TypeVar("_C")


class KeptFile(Protocol):
    def reopen(self) -> bool:
        """False if another file, or none, has taken this one's place."""

    def close_descriptor(self) -> None: ...

    def close(self) -> None: ...


class WriteLock:
    def __init__(self, path: str, live: Live, keeping: set["WriteLock"], what: str) -> None:
        """It is in `keeping` while it keeps anything. `what` is a noun for `path`."""
        self._what = what
        self.file: Any = None
        """The `KeptFile` that the lock's holder writes to, or None."""
        self.path = path
        self._live = live
        self._pid = live.pid
        self._keeping = keeping
        self._mutex = new_lock()
        self._is_held_here = held_here_test(self._mutex)
        self._lock: FileLock | None = None
        self._kept = False
        self._trusted_until = -math.inf

    def run(self, operation: Callable[[], object], timeout: float) -> None:
        """Call `operation` under the lock."""
        self.run_with(lambda *_: operation(), None, None, None, timeout, False)

    def run_with(
        self,
        operation: Callable[[_A, _B, _C], object],
        a: _A,
        b: _B,
        c: _C,
        timeout: float,
        appends: bool,
    ) -> None:
        """`run`, with no closure to build. An append waits for other threads without a limit."""
        # No context manager: a signal could come between its steps and leave it locked.
        mutex = self._mutex
        if (process.pid if unforked[0] else os.getpid()) != self._pid:
            raise inherited(self.path)
        if self._is_held_here():
            raise StoreBusyError(f"a signal handler interrupted a change to {self.path}")
        lock = None
        try:
            if not (mutex.acquire() if appends else mutex.acquire(timeout=timeout)):
                raise StoreBusyError(f"{self.path} stayed locked for {timeout:g} s")
            lock = self._lock
            if lock is None or not appends or steady() > self._trusted_until:
                lock = self._open(appends)
            try:
                flock(lock.fd, _TRY_LOCK)
            except BlockingIOError:
                lock.lock(timeout)
            operation(a, b, c)
            if self._kept:
                flock(lock.fd, LOCK_UN)
            elif appends:
                self._close_descriptors()
            else:
                self.close()
        except BaseException as error:
            if lock and lock.is_open():
                flock(lock.fd, LOCK_UN)
            if not self._kept and self._is_held_here():
                self.close()
            if isinstance(error, OSError):
                raise store_error(error, self.path) from error
            raise
        finally:
            try:  # noqa: SIM105 - `suppress` is a call, at which a signal could come
                mutex.release()
            except RuntimeError:  # it was never taken
                pass

    def _open(self, keep: bool) -> FileLock:
        """The lock, and the file only if that is still in its place."""
        self._trusted_until = -math.inf
        self._live.check()
        if self.file and not self.file.reopen():
            self.close_file()
        if self._lock and not disk.is_at(self.path, disk.identity(self._lock.fd)):
            self.close()
        if self._lock is None:
            try:
                self._lock = FileLock(self.path)
            except FileNotFoundError:
                raise CorruptionError(f"the {self._what} is missing", self.path) from None
        if keep and not self._kept:
            self._keeping.add(self)
            self._kept = descriptors.keep(self)
        self._trusted_until = steady() + TRUST_SECONDS
        return self._lock

    def release(self, *, wait: bool) -> None:
        """Close what is kept, unless the lock is in use and the caller will not `wait`."""
        if not self._is_held_here():
            try:
                if self._mutex.acquire(wait):
                    self.close()
            finally:
                try:  # noqa: SIM105
                    self._mutex.release()
                except RuntimeError:
                    pass

    def close(self) -> None:
        """For the lock's holder, or a forked child."""
        self._kept, self._trusted_until = False, -math.inf
        try:
            self.close_file()
        finally:
            self._close_descriptors()
            descriptors.give_back(self)
            self._keeping.discard(self)

    def _close_descriptors(self) -> None:
        lock, self._lock = self._lock, None
        try:
            if self.file:
                self.file.close_descriptor()
        finally:
            if lock:
                lock.close()

    def close_file(self) -> None:
        file, self.file = self.file, None
        if file:
            file.close()
