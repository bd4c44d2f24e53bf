"""Locks between processes: `flock`, and locks on single bytes.

Both kinds belong to an open file. The kernel frees one when its holder dies, and never before. But
a forked child shares it, and would keep a dead parent's lock alive: so a child closes every lock's
descriptor as soon as it notices the fork, and a descriptor that carries a lock is never mapped
for a child to inherit.
Only the process that opened it ever locks or unlocks it.
"""

import contextlib
import errno
import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from typing import cast

from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline
from kvlog_store.closing import closing
from kvlog_store.errors import StoreBusyError, StoreError
from kvlog_store.fs import descriptors, disk, libc, permissions, syscalls
from kvlog_store.fs.faults import ignoring, is_full
from kvlog_store.threads import new_lock

# Linux's and macOS's numbers, which a Python that was built on an older system does not name.
_OFD_GETLK, _OFD_SETLK = (92, 90) if sys.platform == "darwin" else (36, 37)
_SPINS = 20
"""A commit on another core is over by then, and a sleep would take ten times as long."""
_KIND_AT = 20 if sys.platform == "darwin" else 0

CREATING = os.O_WRONLY | os.O_CREAT
_no_fork = new_lock()


def inherited(path: str) -> StoreError:
    return StoreError(f"{path} was opened before a fork, and the parent process goes on with it")


class FileLock:
    """A lock on a file or folder. Threads that share one object must exclude each other."""

    def __init__(self, path: str, flags: int = os.O_RDONLY, like: str | None = None) -> None:
        process.check_fork()
        self.path = path
        self._pid = os.getpid()
        self._unpin: Callable[[], object] | None = None
        with _no_fork:
            self.fd = disk.open_file(path, flags, like)
            descriptors.locks.add(self)

    def is_open(self) -> bool:
        """False after `close`, and in a forked child."""
        return (self.fd >= 0 or self._unpin is not None) and self._pid == os.getpid()

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> bool:
        if self._pid != os.getpid():
            raise inherited(self.path)
        try:
            fcntl.flock(self.fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lock(self, timeout: float, kind: int = fcntl.LOCK_EX) -> None:
        # flock has no timeout, and a stopped holder must not hang everyone else.
        for _ in range(_SPINS if timeout and self.is_open() else 0):
            if not syscalls.flock(self.fd, kind | fcntl.LOCK_NB):
                return
        deadline = Deadline(timeout)
        backoff = Backoff(0.00005, 0.002)
        while not self.try_lock(kind):
            if deadline.passed():
                raise StoreBusyError(
                    f"{self.path} stayed locked for {timeout:g} s; "
                    "the process that holds it may be stopped"
                )
            time.sleep(backoff.next())

    def share_byte(self, offset: int) -> None:
        """Show `is_byte_locked` a lock there, where the system has such locks."""
        with ignoring():
            fcntl.fcntl(self.fd, _OFD_SETLK, _byte(fcntl.F_RDLCK, offset))

    def pin(self) -> None:
        """Keep the lock until `close` without its descriptor, where the system allows that."""
        with _no_fork:
            self._unpin = libc.pin(self.fd)
            if self._unpin:
                descriptors.locks.discard(self)
                fd, self.fd = self.fd, -1
                disk.close(fd)

    def close(self) -> None:
        # A child may have inherited `_no_fork` in any state.
        own = self._pid == os.getpid()
        with _no_fork if own else contextlib.nullcontext():
            unpin, self._unpin = self._unpin, None
            if unpin and own:
                unpin()
            fd, self.fd = self.fd, -1
            if fd >= 0:
                try:
                    # A child that is being spawned has the descriptor too, until its exec.
                    if own:
                        fcntl.flock(fd, fcntl.LOCK_UN)
                finally:
                    descriptors.locks.discard(self)
                    disk.close(fd)


@contextlib.contextmanager
def locked(path: str, timeout: float, flags: int = os.O_WRONLY) -> Iterator[FileLock]:
    with closing(FileLock(path, flags)) as lock:
        lock.lock(timeout)
        yield lock


def folder_lock(folder: str) -> FileLock:
    """One for those who may write in a folder. It is the folder's own if there can be no file."""
    try:
        return FileLock(f"{folder}/.kvlog{permissions.LOCK_SUFFIX}", CREATING, like=folder)
    except OSError as error:
        if not (is_full(error) or isinstance(error, PermissionError)):
            raise
    return FileLock(folder)


_shared_files: dict[disk.Identity, tuple[FileLock, set[int]]] = {}
"""For each file with a `ByteLock`: its descriptor, and the bytes that are locked."""


class ByteLock:
    """An exclusive lock on one byte. A process's locks on one file take one descriptor in all."""

    def __init__(self, path: str, offset: int) -> None:
        self._path, self._offset = path, offset
        self._file: FileLock | None = None

    def is_open(self) -> bool:
        """Whether this process has it."""
        return self._file is not None and self._file.is_open()

    def try_lock(self) -> bool:
        opened = FileLock(self._path, os.O_WRONLY)
        with _no_fork:
            try:
                self._identity = disk.identity(opened.fd)
                file, taken = _shared_files.get(self._identity) or (opened, set())
                if self._offset in taken:
                    return False
                self._file, _shared_files[self._identity] = file, (file, taken)
                taken.add(self._offset)  # first, so that `close` can undo the rest
                fcntl.fcntl(file.fd, _OFD_SETLK, _byte(fcntl.F_WRLCK, self._offset))
                return True
            except BaseException as error:
                self.close()
                if isinstance(error, BlockingIOError | PermissionError):
                    return False
                raise
            finally:
                if self._file is not opened:
                    opened.close()

    def close(self) -> None:
        if not self.is_open():
            return
        unlock = _byte(fcntl.F_UNLCK, self._offset)  # no call may come between the steps below
        with _no_fork:
            file, self._file = self._file, None
            if file is None:
                return
            taken = _shared_files[self._identity][1]
            taken -= {self._offset}
            if not taken:
                del _shared_files[self._identity]
            fcntl.fcntl(file.fd, _OFD_SETLK, unlock)
            if not taken:
                file.close()


def is_byte_locked(path: str, offset: int) -> bool | None:
    """None where there are no such locks, as in some emulations of Linux."""
    with disk.opened(path) as fd:
        try:
            answer = fcntl.fcntl(fd, _OFD_GETLK, _byte(fcntl.F_WRLCK, offset))
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                return None
            raise
    kind: int = struct.unpack_from("h", answer, _KIND_AT)[0]
    return kind != fcntl.F_UNLCK


def _byte(kind: int, offset: int) -> bytes:
    """A `struct flock`."""
    if sys.platform == "darwin":
        return struct.pack("qqihh", offset, 1, 0, kind, os.SEEK_SET)
    return struct.pack("hhqqi0q", kind, os.SEEK_SET, offset, 1, 0)


def _before_fork() -> None:
    process.check_fork()  # this process may itself come from a fork without hooks
    _no_fork.acquire()


def _let_go_in_child() -> None:
    global _no_fork
    _no_fork = new_lock()
    _shared_files.clear()
    for lock in list(descriptors.locks):
        cast(FileLock, lock).close()


process.on_fork(_let_go_in_child)
os.register_at_fork(before=_before_fork, after_in_parent=lambda: _no_fork.release())
