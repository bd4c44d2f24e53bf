"""A lock among threads and processes, with a descriptor of the log's journal for its holder.

Rules:

- A signal handler cannot take the lock whose holder it has interrupted.
- A forked child neither takes nor frees its parent's lock.
- The descriptors are kept while the process has room for them, until `release`.
- What is kept open may be unlinked in the meantime, so it is compared with its path twice a second.
"""

import itertools
import os
from collections.abc import Callable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN
from typing import TypeVar, TypeVarTuple

from kvlog_store import process
from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError, StoreBusyError
from kvlog_store.folder import layout
from kvlog_store.folder.live import Live
from kvlog_store.fs import descriptors, disk, syscalls
from kvlog_store.fs.faults import store_error
from kvlog_store.fs.locks import FileLock, inherited
from kvlog_store.process import unforked
from kvlog_store.threads import held_here_test, new_lock

TRUST_SECONDS = 0.5
_TRY_LOCK = LOCK_EX | LOCK_NB
_Arguments = TypeVarTuple("_Arguments")
_R = TypeVar("_R")


class LogLock:
    def __init__(self, live: Live, name: str) -> None:
        self.path = layout.lock_file(live.folder, name)
        self.journal = -1
        self._live = live
        self._mutex = new_lock()
        self._acquire, self._release = self._mutex.acquire, self._mutex.release
        self.is_held_here = held_here_test(self._mutex)
        self._lock: FileLock | None = None
        self._files: list[tuple[str, disk.Identity]] = []
        self._kept = False
        self._trusted_until = 0.0

    def run(self, timeout: float, work: Callable[[*_Arguments], _R], *arguments: *_Arguments) -> _R:
        """Call `work` under the lock. Raises `StoreBusyError` if that stays taken for so long."""
        # No context manager: a signal could come between its steps and leave it locked.
        pid, lock = self._live.pid, None
        if (process.pid if unforked[0] else os.getpid()) != pid:
            raise inherited(self.path)
        if self.is_held_here():
            raise StoreBusyError(f"a signal handler interrupted the holder of {self.path}")
        try:
            if not (self._acquire(False) or self._acquire(timeout=timeout)):
                raise StoreBusyError(f"{self.path} stayed locked for {timeout:g} s")
            lock = self._lock if steady() < self._trusted_until else self._open()
            assert lock is not None
            if syscalls.flock(lock.fd, _TRY_LOCK):
                lock.lock(timeout)
            return work(*arguments)
        except OSError as error:
            raise store_error(error, self._live.folder) from error
        finally:
            try:
                if self._kept and lock is not None and unforked[0]:
                    syscalls.flock(lock.fd, LOCK_UN)
                else:
                    self._let_go()
            except BaseException:
                self._let_go()
                raise
            finally:
                try:  # noqa: SIM105 - `suppress` is a call, at which a signal could come
                    self._release()
                except RuntimeError:  # it was never taken
                    pass

    def try_run(self, timeout: float, work: Callable[[], object]) -> bool:
        """`run`, which gives False if the lock stays taken."""
        entered = []

        def enter() -> None:
            entered.append(True)
            work()

        try:
            self.run(timeout, enter)
        except StoreBusyError:
            if entered:
                raise
        return bool(entered)

    def _let_go(self) -> None:
        if self.is_held_here():
            if not (self._kept and self._lock and self._lock.is_open()):
                self.close()
            else:
                syscalls.flock(self._lock.fd, LOCK_UN)

    def _open(self) -> FileLock:
        self._live.check()
        if not (self._lock and self._kept and all(itertools.starmap(disk.is_at, self._files))):
            self.close()
            journal = layout.journal(self._live.folder)
            try:
                self._lock = FileLock(self.path, os.O_WRONLY)
                self.journal = disk.open_file(journal, os.O_RDWR)
            except FileNotFoundError as error:
                raise CorruptionError("the file is missing", error.filename) from None
            opened = {self.path: self._lock.fd, journal: self.journal}
            self._files = [(path, disk.identity(fd)) for path, fd in opened.items()]
            self._kept = descriptors.keep(self)
        self._trusted_until = steady() + TRUST_SECONDS
        return self._lock

    def release(self, *, wait: bool) -> None:
        """Close what is kept, unless the lock is in use and the caller will not `wait`."""
        if not self.is_held_here() and (wait or self._kept):
            try:
                if self._acquire(wait):
                    self.close()
            finally:
                try:  # noqa: SIM105
                    self._release()
                except RuntimeError:
                    pass

    def close(self) -> None:
        """For the lock's holder, or a forked child."""
        self._kept, self._trusted_until = False, 0.0
        descriptors.give_back(self)
        if self._lock:
            self._lock.close()
        fd, self.journal = self.journal, -1
        if fd >= 0:
            disk.close(fd)
