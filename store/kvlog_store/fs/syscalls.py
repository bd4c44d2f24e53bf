"""The system calls of a commit and of a checkpoint, which keep the interpreter's lock.

Python's own give it up. Beside a busy thread each then takes 5 ms, for which every other process
would wait on the write lock. A call that fails is repeated through `os`, which raises its error.
"""

# ruff: noqa: F821 - the names of C's functions are in the .pxd
import fcntl
import os
import threading
from typing import Any

from kvlog_store.build import COMPILED
from kvlog_store.clock import steady
from kvlog_store.fs import libc

_IN_C = COMPILED
_c_flock: Any
_c_pwrite: Any
_c_lseek: Any
_c_access: Any
_c_stat: Any
_c_open: Any
_c_close: Any
_c_pread: Any
_c_clock_gettime: Any
_c_futex: Any
_C_MONOTONIC: Any
_LARGEST_BYTES = 1024 * 1024

hurried: set[int] = set()
"""The threads in a checkpoint. Only they keep the lock for any file, which need not be cached."""


def flock(fd: int, operation: int) -> int:
    """0, or -1 after any error. The operation must not block."""
    if _IN_C:
        return _c_flock(fd, operation)  # type: ignore[no-any-return]
    try:
        fcntl.flock(fd, operation)
    except (BlockingIOError, ValueError):
        return -1
    return 0


def pwrite(fd: int, data: bytes, offset: int) -> int:
    done = -1
    if _IN_C:
        done = _c_pwrite(fd, data, len(data), offset)
    elif libc.holding:
        done = libc.holding.pwrite(fd, data, len(data), offset)
    return done if done >= 0 else os.pwrite(fd, data, offset)


def _is_hurried() -> bool:
    return bool(_IN_C and hurried and threading.get_ident() in hurried)


def open_existing(path: str, flags: int) -> int:
    fd = -1
    if _is_hurried():
        encoded = os.fsencode(path)
        fd = _c_open(encoded, flags | os.O_CLOEXEC)
    return fd if fd >= 0 else os.open(path, flags)


def close(fd: int) -> None:
    if _is_hurried():
        _c_close(fd)
    else:
        os.close(fd)


def read(fd: int, size: int, offset: int) -> bytes:
    if _is_hurried() and size <= _LARGEST_BYTES:
        room = bytearray(size)
        if (done := _c_pread(fd, room, len(room), offset)) >= 0:
            return bytes(room[:done])
    return os.pread(fd, size, offset)


def write(fd: int, data: bytes | bytearray | memoryview, offset: int) -> int:
    if _is_hurried() and len(data) <= _LARGEST_BYTES:
        return pwrite(fd, bytes(data), offset)
    return os.pwrite(fd, data, offset)


def size(fd: int) -> int:
    # Not fstat: on Linux 6.13 and later, reading a file's times makes its next write update them.
    found = _c_lseek(fd, 0, os.SEEK_END) if _IN_C else -1
    return found if found >= 0 else os.lseek(fd, 0, os.SEEK_END)


def has_entry(path: bytes) -> bool:
    return bool(_c_access(path, os.F_OK) == 0) if _IN_C else os.access(path, os.F_OK)


def identity(path: bytes) -> tuple[int, int]:
    status: Any
    if _IN_C and _c_stat(path, status) == 0:
        return status[0].st_dev, status[0].st_ino
    found = os.stat(path)
    return found.st_dev, found.st_ino


def futex(address: int, wake: bool, number: int, seconds: float) -> int:
    """Wake so many, or sleep while the word is `number`. Only that lets other threads run.

    Returns 0 or an error's number.
    """
    return (
        _c_futex(address, wake, number, seconds)
        if _IN_C
        else libc.futex(address, wake, number, seconds)
    )


def seconds() -> float:
    """`steady`, which compiled code has for a fifth of the cost."""
    now: Any
    if not _IN_C:
        return steady()
    _c_clock_gettime(_C_MONOTONIC, now)
    return now[0].tv_sec + now[0].tv_nsec * 1e-9  # type: ignore[no-any-return]


if libc.holding and not _IN_C:
    globals()["flock"] = libc.holding.flock  # no signal handler can run before a call into C
