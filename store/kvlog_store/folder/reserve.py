"""A little space that a location sets aside, so that a full disk has a way out.

It is kept only on a disk that is nearly full, or where even overwriting a file takes space. Nothing
in it is ever read or synced.

Rules:

- It goes to what frees space or lets a reader go on, a piece at a time, and is then taken back.
- Whoever draws on it holds a shared lock on its folder, and whoever fills it an exclusive one.
- A producer that has met a full disk waits until it is whole again, or it would use up the pieces.
"""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvlog_store.backoff import Backoff
from kvlog_store.clock import steady
from kvlog_store.closing import closing
from kvlog_store.errors import StoreError
from kvlog_store.folder import layout
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring, is_fault, is_full
from kvlog_store.fs.locks import folder_lock

PIECES = 32
"""Each is a file, since inodes run out too."""
PIECE_BYTES = 32 * 1024
NEARLY_FULL_BYTES = 2**30
NEARLY_FULL_INODES = 10_000
_LOOK_SECONDS = 0.9
_LOCK_SECONDS = 10.0
_LAST_TRIES = 3

_R = TypeVar("_R")
_look_at: dict[str, float] = {}
_thread = threading.local()


def serves(log_name: str) -> bool:
    """Whether a log may grow into the reserve. A reader may wait for room for a dead letter."""
    return log_name.endswith(".dead")


def prepare(location: str) -> None:
    """Set it aside if the time has come. However many logs ask, this looks once a second."""
    if (now := steady()) < _look_at.get(location, 0):
        return
    if len(_look_at) > 1000:
        _look_at.clear()
    _look_at[location] = now + _LOOK_SECONDS
    with ignoring():
        if PIECES and _is_needed(location, room := disk.room(location)):
            if _is_affordable(room):
                with contextlib.suppress(FileExistsError):
                    disk.mkdir(os.path.join(location, layout.RESERVE))
            refill(location)


def _piece_bytes(room: os.statvfs_result) -> int:
    return min(PIECE_BYTES, room.f_blocks * room.f_frsize // 16 // PIECES)


def _is_affordable(room: os.statvfs_result) -> bool:
    """A new reserve takes at most a quarter of what is free."""
    has_inodes = room.f_favail >= min(room.f_files, 4 * PIECES)
    return has_inodes and room.f_bavail * room.f_frsize >= 4 * PIECES * _piece_bytes(room)


def _is_needed(location: str, room: os.statvfs_result) -> bool:
    with disk.opened(location) as fd:
        return (
            room.f_bavail * room.f_frsize < NEARLY_FULL_BYTES
            or room.f_favail < min(room.f_files, NEARLY_FULL_INODES)
            or disk.copies_on_write(fd)
        )


def refill(location: str) -> None:
    """Make it whole, if there is one. Raises `OSError` only while the disk is too full for that."""
    folder = os.path.join(location, layout.RESERVE)
    try:
        with closing(folder_lock(folder)) as lock:
            if not lock.try_lock():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            size = _piece_bytes(disk.room(location))
            for piece in range(PIECES):
                with disk.opened(os.path.join(folder, str(piece)), os.O_WRONLY | os.O_CREAT) as fd:
                    if (have := disk.size(fd)) < size:
                        disk.write_all(fd, os.urandom(size - have), have)  # zeros would compress
    except OSError as error:
        if is_full(error) or not is_fault(error):
            raise


def drawing(location: str, operation: Callable[[], _R]) -> _R:
    """Call `operation`, and again with ever more of the reserve for as long as the disk is full."""
    try:
        return operation()
    except (OSError, StoreError) as error:
        if not is_full(error) or getattr(_thread, "drawing", False):
            raise
        failure = error
    folder = os.path.join(location, layout.RESERVE)
    lock = None
    with ignoring():
        lock = folder_lock(folder)
    if lock is None:
        raise failure from failure.__cause__
    try:
        _thread.drawing = True
        lock.lock(_LOCK_SECONDS, fcntl.LOCK_SH)
        backoff = Backoff(0.02, 0.2)
        for piece in reversed(range(-_LAST_TRIES, PIECES)):
            if piece < 0:  # XFS frees the inodes of the pieces, and of failed tries, a little later
                time.sleep(backoff.next())
            if (piece >= 0 and _release(os.path.join(folder, str(piece)))) or piece <= 0:
                try:
                    return operation()
                except (OSError, StoreError) as error:
                    if not is_full(error):
                        raise
            continue  # for signals: see threads.py
        raise failure
    finally:
        _thread.drawing = False
        own = lock.is_open()
        lock.close()
        with ignoring():
            if own:
                refill(location)


def _release(path: str) -> bool:
    with ignoring():
        with disk.opened(path, os.O_WRONLY | os.O_NOFOLLOW) as fd:
            disk.truncate(fd, 0)  # XFS and btrfs free an unlinked file's blocks only later
        disk.unlink(path)
        return True
    return False
