"""The lock by which the relays of a SQLite table and a log take turns.

Rules:

- The lock is a POSIX record lock on a file beside the database, because no forked child inherits
  one. It belongs to a whole process, so threads exclude each other first.
- The database file is never opened here: closing it would drop this process's SQLite locks.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator

import xxhash

from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.errors import ConfigError, StoreError
from kvlog_store.threads import Lock, new_lock

_thread_locks: dict[str, Lock] = {}
process.on_fork(_thread_locks.clear)


@contextlib.contextmanager
def relay_lock(database: str, table: str, log: str) -> Iterator[None]:
    """`database` is a file's path, or empty for a database in memory."""
    process.check_fork()
    path = f"{database}-kvlog-{xxhash.xxh3_64_hexdigest(f'{table}/{log}'.encode())}-relay"
    with _thread_locks.setdefault(path, new_lock()), contextlib.ExitStack() as held:
        if database:
            try:
                _lock_file(database, path, held)
            except OSError as error:
                lasting = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
                raise (ConfigError if lasting else StoreError)(
                    f"cannot use the relay's lock file {error.filename or path}: {error.strerror}"
                ) from error
        yield


def _lock_file(database: str, path: str, held: contextlib.ExitStack) -> None:
    _create_like(database, path)
    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    held.callback(os.close, fd)
    # Not a blocking call: the kernel takes waiting threads of two processes for a deadlock.
    backoff = Backoff(0.0005, 0.02)
    while not _try_lock(fd):
        time.sleep(backoff.next())


def _try_lock(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # POSIX allows either
        return False
    return True


def _create_like(database: str, path: str) -> None:
    """Create `path` if it is missing, for the same users as the database file."""
    if os.path.lexists(path):
        return
    like = os.stat(database)
    with contextlib.suppress(FileExistsError), open(path, "xb") as file:
        with contextlib.suppress(OSError):  # not every user or file system may
            os.fchown(file.fileno(), like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
        with contextlib.suppress(OSError):
            os.fchmod(file.fileno(), like.st_mode & 0o666)
