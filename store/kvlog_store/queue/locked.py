"""One opening of a queue's file, and the locks that every operation on it holds."""

import os
from collections.abc import Callable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock
from typing import TypeVar

from kvlog_store import process
from kvlog_store.errors import LogClosedError, StoreBusyError, StoreError
from kvlog_store.fs import disk, mounts
from kvlog_store.fs.locks import FileLock
from kvlog_store.queue.durability import create_if_missing, open_durable
from kvlog_store.queue.fifo import Fifo
from kvlog_store.threads import new_lock

_LOCK_TIMEOUT_SECONDS = 10.0
_TRY_LOCK = LOCK_EX | LOCK_NB

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class LockedFifo:
    def __init__(self, path: str) -> None:
        self._path = path
        self._mutex = new_lock()
        self._pid = os.getpid()
        self._in_use = self._closing = self._closed = False
        self._fd = -1
        self._last_lock: FileLock | None = None

    def open(self) -> None:
        mounts.check_writable(self._path)
        try:
            try:
                create_if_missing(self._path)
                self._fd = disk.open_file(self._path, os.O_RDWR)
                self._lock = self._open_lock()
                self._fifo = Fifo(open_durable(self._path, self._fd))
            except OSError as error:
                raise StoreError(f"cannot open the queue {self._path}: {error}") from error
            self.run(lambda fifo, _: fifo.file.check(), None)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Give back the descriptors. It is also called when a queue is dropped without `close`."""
        if self._last_lock is not None:
            self._last_lock.close()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            disk.close(fd)

    def close(self) -> None:
        if os.getpid() != self._pid:
            self._after_fork()
        with self._mutex:
            if self._in_use:
                self._closing = True  # in a signal handler: a later close completes this one
            elif not self._closed:
                try:
                    self._closing = False
                    self.run(lambda fifo, _: fifo.file.finish(), None)
                finally:
                    self._closing = self._closed = True
                    self._fifo.unmap()
                    self.release()

    def run(self, operation: Callable[[Fifo, _Argument], _Result], argument: _Argument) -> _Result:
        # No context manager of our own: it would double the time of a call, and KeyboardInterrupt
        # could come between its steps and leave the file locked.
        if (pid := process.pid if process.unforked[0] else os.getpid()) != self._pid:
            self._after_fork()
        with self._mutex:
            if self._closing:
                raise LogClosedError(f"the queue {self._path} is closed")
            if self._in_use:
                raise StoreBusyError(
                    f"a signal handler interrupted a call on DiskQueue({self._path!r})"
                )
            fd = self._lock.fd
            try:
                self._in_use = True
                if fd < 0:  # in a forked child
                    self._lock = self._open_lock()
                    fd = self._lock.fd
                try:
                    flock(fd, _TRY_LOCK)
                except BlockingIOError:
                    self._lock.lock(_LOCK_TIMEOUT_SECONDS)
                result = operation(self._fifo, argument)
                flock(fd, LOCK_UN)
                return result
            except BaseException as error:
                if fd >= 0 and os.getpid() == pid:  # a forked child may be on its way out
                    flock(fd, LOCK_UN)
                if isinstance(error, OSError):
                    raise StoreError(f"cannot use the queue {self._path}: {error}") from error
                raise
            finally:
                self._in_use = False

    def _after_fork(self) -> None:
        """Forget the parent's threads. Its lock is closed, so the next call opens another."""
        process.check_fork()
        with _adopting:
            if self._pid != os.getpid():
                self._mutex, self._in_use = new_lock(), False
                self._pid = os.getpid()

    def _open_lock(self) -> FileLock:
        lock = self._last_lock = FileLock(self._path)
        if not os.path.sameopenfile(lock.fd, self._fd):
            lock.close()
            raise StoreError(f"{self._path} was replaced while the queue was open")
        return lock


_adopting = new_lock()


def _renew_lock() -> None:
    global _adopting
    _adopting = new_lock()


process.on_fork(_renew_lock)
