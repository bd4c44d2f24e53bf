"""Locks between processes, on `flock`.

The kernel frees such a lock when its holder dies, and never before. But a forked child shares it,
and would keep a dead parent's lock alive: so a child closes every lock's descriptor at once, and a
descriptor that carries a lock is never mapped. Only the process that opened it ever unlocks it.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator

from kvlog_store.clock import Deadline
from kvlog_store.errors import StoreBusyError
from kvlog_store.fs import disk

_FIRST_PAUSE = 0.00005
_LONGEST_PAUSE = 0.002

_open_locks: set["FileLock"] = set()
_no_fork = threading.RLock()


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
        pause = _FIRST_PAUSE
        while not self.try_lock(kind):
            if deadline.passed():
                raise StoreBusyError(
                    f"{self.path} stayed locked for {timeout:g} s; "
                    "the process that holds it may be stopped"
                )
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def close(self) -> None:
        with _no_fork:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                try:
                    # A child that is being spawned has the descriptor too, until its exec.
                    if self._pid == os.getpid():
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
    for lock in _open_locks:
        fd, lock.fd = lock.fd, -1
        if fd >= 0:
            os.close(fd)
    _open_locks.clear()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_let_go_in_child
)
