"""Locks between processes, on `flock`.

The kernel frees such a lock when its holder dies, and never before. But a forked child shares it,
and would keep a dead parent's lock alive: so a child closes every lock's descriptor at once, and a
descriptor that carries a lock is never mapped. Only the process that opened it ever unlocks it.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline
from kvlog_store.errors import StoreBusyError
from kvlog_store.fs import disk
from kvlog_store.threads import new_lock

_open_locks: set["FileLock"] = set()
_no_fork = new_lock()


class FileLock:
    """A lock on a file or folder. Threads that share one object must exclude each other."""

    def __init__(self, path: str, *, create: bool = False) -> None:
        self.path = path
        self._pid = os.getpid()
        with _no_fork:
            self.fd = disk.open_file(path, os.O_RDONLY | (os.O_CREAT if create else 0))
            _open_locks.add(self)

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self.fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lock(self, timeout: float, kind: int = fcntl.LOCK_EX) -> None:
        # flock has no timeout, and a stopped holder must not hang everyone else.
        deadline = Deadline(timeout)
        backoff = Backoff(0.00005, 0.002)
        while not self.try_lock(kind):
            if deadline.passed():
                raise StoreBusyError(
                    f"{self.path} stayed locked for {timeout:g} s; "
                    "the process that holds it may be stopped"
                )
            time.sleep(backoff.next())

    def close(self) -> None:
        # A child may have inherited `_no_fork` in any state.
        own = self._pid == os.getpid()
        with _no_fork if own else contextlib.nullcontext():
            fd, self.fd = self.fd, -1
            if fd >= 0:
                try:
                    # A child that is being spawned has the descriptor too, until its exec.
                    if own:
                        fcntl.flock(fd, fcntl.LOCK_UN)
                finally:
                    _open_locks.discard(self)
                    disk.close(fd)


@contextlib.contextmanager
def locked(path: str, timeout: float) -> Iterator[None]:
    with contextlib.closing(FileLock(path)) as lock:
        lock.lock(timeout)
        yield


def _let_go_in_child() -> None:
    global _no_fork
    _no_fork = new_lock()
    for lock in list(_open_locks):
        lock.close()


process.on_fork(_let_go_in_child)
os.register_at_fork(before=lambda: _no_fork.acquire(), after_in_parent=lambda: _no_fork.release())
