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
from typing import Any, TypeVar, TypeVarTuple, cast

from kvlog_store import process
from kvlog_store.errors import CorruptionError, StoreBusyError
from kvlog_store.folder import layout
from kvlog_store.folder.live import Live
from kvlog_store.fs import descriptors, disk, syscalls
from kvlog_store.fs.faults import store_error
from kvlog_store.fs.locks import FileLock, inherited
from kvlog_store.process import unforked
from kvlog_store.threads import held_here_test, new_lock

_TRUST_SECONDS = 0.5
_TRY_LOCK = LOCK_EX | LOCK_NB
_Arguments = TypeVarTuple("_Arguments")
_R = TypeVar("_R")


class LogLock:
    def __init__(self, live: Live, name: str, *, by_paths: bool = False) -> None:
        """If its holder finds files `by_paths`, it is checked each time that they are the log's."""
        self.path = layout.lock_file(live.folder, name)
        self.journal = self._fd = -1
        self._live = live
        self._mutex = new_lock()
        self._acquire, self._release = self._mutex.acquire, self._mutex.release
        self.is_held_here = held_here_test(self._mutex)
        self._lock: FileLock | None = None
        self._files: list[tuple[str, disk.Identity]] = []
        self._kept = False
        self._trusted_until, self._by_paths = 0.0, by_paths

    def run(self, timeout: float, work: Callable[[*_Arguments], _R], *arguments: *_Arguments) -> _R:
        """Call `work` under the lock. Raises `StoreBusyError` if that stays taken for so long."""
        # No context manager: a signal could come between its steps and leave it locked.
        if (process.pid if unforked[0] else os.getpid()) != self._live.pid:
            raise inherited(self.path)
        if self.is_held_here():
            raise StoreBusyError(f"a signal handler interrupted the holder of {self.path}")
        held = False
        try:
            if not (self._acquire(False) or self._acquire(timeout=timeout)):
                raise StoreBusyError(f"{self.path} stayed locked for {timeout:g} s")
            if syscalls.seconds() >= self._trusted_until:
                self._open()
            if syscalls.flock(self._fd, _TRY_LOCK):
                cast(FileLock, self._lock).lock(timeout)
            held = True
            if self._by_paths:
                self._live.check()
            return work(*arguments)
        except OSError as error:
            raise store_error(error, self._live.folder) from error
        finally:
            try:
                if held and self._kept and unforked[0]:
                    syscalls.flock(self._fd, LOCK_UN)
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

    def try_run(
        self, timeout: float, work: Callable[[*_Arguments], object], *arguments: *_Arguments
    ) -> bool:
        """`run`, which gives False if the lock stays taken."""
        entered: list[bool] = []
        try:
            self.run(timeout, _noting, entered, work, arguments)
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

    def _open(self) -> None:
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
            self._kept, self._fd = descriptors.keep(self), self._lock.fd
        self._trusted_until = syscalls.seconds() + _TRUST_SECONDS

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
        self._kept, self._trusted_until, self._fd = False, 0.0, -1
        descriptors.give_back(self)
        if self._lock:
            self._lock.close()
        fd, self.journal = self.journal, -1
        if fd >= 0:
            disk.close(fd)


def _noting(entered: list[bool], work: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    entered.append(True)
    work(*arguments)
