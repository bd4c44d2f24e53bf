"""Who has a log open for writing. The caller holds the location's lock.

An opening shows itself with a shared `flock` on the log's folder, which takes a descriptor. So
where the system allows it, only a process's first few do that. The rest each lock one byte of the
location's folder, and have one descriptor between them.
"""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator

import xxhash

from kvlog_store.closing import closing
from kvlog_store.errors import ConfigError
from kvlog_store.folder import layout
from kvlog_store.fs import descriptors, disk
from kvlog_store.fs.locks import ByteLock, FileLock, is_byte_locked, locked

_FEW_LOCKS = 16
_MAY_LOCK_BYTES = sys.platform == "linux"  # on macOS they would conflict with the location's lock


def too_many_locks(what: str, log_folder: str) -> ConfigError:
    return ConfigError(
        f"{log_folder} takes a descriptor for each {what}, and this process is near its limit of "
        f"{descriptors.limit()}; raise that with `ulimit -n`"
    )


def enter(log_folder: str) -> FileLock | ByteLock:
    """Be present until the result is closed. The caller has mapped the `live` file."""
    if _MAY_LOCK_BYTES and len(descriptors.locks) >= _FEW_LOCKS:
        place = _byte_of(log_folder)
        byte = ByteLock(*place, os.O_RDONLY)
        if is_byte_locked(*place) is not None and byte.try_lock():
            return byte
    if not descriptors.room_for_lock():
        raise too_many_locks("opening", log_folder)
    lock = FileLock(log_folder)
    try:
        lock.lock(0, fcntl.LOCK_SH)
    except BaseException:
        lock.close()
        raise
    return lock


def is_anyone_present(log_folder: str) -> bool:
    with closing(FileLock(log_folder)) as lock:
        if not lock.try_lock():
            return True
    try:
        return _MAY_LOCK_BYTES and bool(is_byte_locked(*_byte_of(log_folder)))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def alone_with(log_folder: str, timeout: float) -> Iterator[None]:
    """Take the location's lock, and make sure that nobody has a log open for writing."""
    with (
        locked(os.path.dirname(log_folder), timeout),
        closing(FileLock(log_folder)) as own,
    ):
        if is_anyone_present(log_folder) or not own.try_lock():
            raise ConfigError(f"the log in {log_folder} is open elsewhere; close it there first")
        yield


def _byte_of(log_folder: str) -> tuple[str, int]:
    """The inode tells a log from a removed one of its name, which someone may still have open."""
    location, entry = os.path.split(os.path.realpath(log_folder))
    _, inode = disk.identity(os.path.join(log_folder, layout.LIVE))
    return location, xxhash.xxh3_64_intdigest(os.fsencode(entry), inode) >> 2
