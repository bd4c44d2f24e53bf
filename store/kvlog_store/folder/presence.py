"""Who has a log open for writing, and the *door*: the lock under which that changes.

Rules:

- Every lock that anyone waits for is on a file that only those who may write the log can open.
- An opening holds a shared lock on `present`. For those who may only read, it also shows a lock on
  the byte of `live` that its generation names. Neither takes a descriptor where that can be helped.
- Releases of formats 1 and 2 lock the location's folder to open a log, and then the log's folder
  or a byte of the location's.
"""

import contextlib
import fcntl
import glob
import os
import sys
import weakref
from collections.abc import Iterator

import xxhash

from kvlog_store.closing import closing
from kvlog_store.errors import ConfigError, CorruptionError
from kvlog_store.folder import layout, reserve
from kvlog_store.fs import descriptors, disk, permissions
from kvlog_store.fs.faults import ignoring
from kvlog_store.fs.locks import CREATING, FileLock, is_byte_locked, locked


def too_many_locks(what: str, log_folder: str) -> ConfigError:
    return ConfigError(
        f"{log_folder} takes a descriptor for each {what}, and this process is near its limit of "
        f"{descriptors.limit()}; raise that with `ulimit -n`"
    )


class Presence:
    """It lasts until it is closed, or nothing refers to it."""

    def __init__(self, log_folder: str, generation: int) -> None:
        if not descriptors.room_for_lock():
            raise too_many_locks("opening", log_folder)
        self._locks: list[FileLock] = []
        weakref.finalize(self, _close_all, self._locks).atexit = False
        present = layout.lock_file(log_folder, "present")
        self._locks += [
            FileLock(present, os.O_RDWR if os.access(present, os.R_OK) else os.O_WRONLY)
        ]
        self._locks[0].lock(0, fcntl.LOCK_SH)
        self._locks[0].pin()
        self._locks += [FileLock(os.path.join(log_folder, layout.LIVE))]
        self._locks[1].share_byte(generation)
        self._locks[1].pin()

    def close(self) -> None:
        _close_all(self._locks)


def _close_all(locks: list[FileLock]) -> None:
    for lock in locks:
        lock.close()


def is_anyone_present(log_folder: str) -> bool:
    with closing(FileLock(layout.lock_file(log_folder, "present"), os.O_WRONLY)) as lock:
        return not lock.try_lock()


@contextlib.contextmanager
def door(log_folder: str, timeout: float) -> Iterator[None]:
    """Raises `FileNotFoundError` if the log is not there."""
    path = layout.lock_file(log_folder, "door")
    while True:
        _check_locks(log_folder)
        with locked(path, timeout) as lock:
            if disk.is_at(path, disk.identity(lock.fd)):  # or the log was deleted meanwhile
                yield
                return
        continue  # for signals: see threads.py


def _check_locks(log_folder: str) -> None:
    """A copy of the folder may lack them."""
    try:
        paths = [layout.lock_file(log_folder, name) for name in layout.LOCK_NAMES]
        if sum(map(permissions.keep_from_readers, paths)):  # that `chmod -R` hit the others too
            _mend_locks(log_folder)
    except FileNotFoundError as error:
        with contextlib.suppress(FileNotFoundError):
            live = os.path.join(log_folder, layout.LIVE)
            if is_byte_locked(
                live, int.from_bytes(disk.read_at(live, 8, 0), sys.byteorder) % 2**63
            ):
                problem = "the file is missing; close the log everywhere, and it is made again"
                raise CorruptionError(problem, error.filename) from None
        reserve.drawing(os.path.dirname(log_folder), lambda: make_locks(log_folder))


def _mend_locks(log_folder: str) -> None:
    location = glob.escape(os.path.dirname(log_folder))
    for pattern in (
        f"{location}/.*.lock",
        f"{location}/{layout.RESERVE}/.*.lock",
        f"{glob.escape(log_folder)}/**/*.lock",
    ):
        for path in glob.glob(pattern, recursive=True, include_hidden=True):
            with ignoring():
                permissions.keep_from_readers(path)


def make_locks(log_folder: str, like: str | None = None) -> None:
    """`like` is a log whose permissions they get."""
    with contextlib.suppress(FileExistsError):
        disk.mkdir(os.path.join(log_folder, layout.LOCKS), like)
    for name in layout.LOCK_NAMES:
        model = os.path.join(like or log_folder, layout.LANES)
        disk.close(disk.open_file(layout.lock_file(log_folder, name), CREATING, model))


@contextlib.contextmanager
def older_releases(log_folder: str, timeout: float) -> Iterator[bool]:
    """Keeps them from opening the log, and says whether one has it open for writing."""
    with locked(os.path.dirname(log_folder), timeout, os.O_RDONLY):
        with closing(FileLock(log_folder)) as own:
            present = not own.try_lock()
        with contextlib.suppress(FileNotFoundError):
            location, entry = os.path.split(os.path.realpath(log_folder))
            _, inode = disk.identity(os.path.join(log_folder, layout.LIVE))
            byte = xxhash.xxh3_64_intdigest(os.fsencode(entry), inode) >> 2
            present |= sys.platform == "linux" and bool(is_byte_locked(location, byte))
        yield present
