"""The system calls that Python's library lacks. Without `ctypes`, kvlog does without them."""

import functools
import mmap
import os
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_libc: Any = None
holding: Any = None
"""The same library, whose calls keep the interpreter's lock."""
try:
    import ctypes
except ImportError:
    pass
else:
    if sys.maxsize > 2**32:  # the sizes below are those of 64-bit systems
        _libc = ctypes.CDLL(None, use_errno=True)
        _libc.mmap.restype = ctypes.c_ssize_t
        _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        holding = ctypes.PyDLL(None)
        holding.pwrite.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long]

SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98}.get(os.uname().machine, 0)
HAS_FUTEX = _libc is not None and sys.platform == "linux" and SYS_FUTEX > 0
_TIMESPEC = struct.Struct("qq")
_BUFFER_WORDS = 16  # more than a `Py_buffer` has; its first is the address
_MAP_FIXED = 0x10
_MADV_DONTFORK = 10
_STATFS_BYTES = 4096
_DARWIN_TYPE_NAME = slice(72, 88)
_LINUX_TYPES = {
    0x9123683E: "btrfs",
    0x2FC12FC1: "zfs",
    0xCA451A4E: "bcachefs",
    0x58465342: "xfs",
    0x6969: "nfs",
    0x517B: "smbfs",
    0xFF534D42: "cifs",
    0xFE534D42: "smb3",
    0x65735546: "fuse",  # and virtiofs
    0x01021997: "9p",
    0x786F4256: "vboxsf",
    0x00C36400: "ceph",
    0x01161970: "gfs2",
    0x7461636F: "ocfs2",
}

_M = TypeVar("_M", bound=mmap.mmap)


def file_system(fd: int) -> str | None:
    """The name of a file's file system, at least if kvlog treats that one specially."""
    if _libc is None:
        return None
    statfs = ctypes.create_string_buffer(_STATFS_BYTES)
    name = None
    if sys.platform == "darwin":
        call = getattr(_libc, "fstatfs$INODE64", None) or _libc.fstatfs  # Intel has an older twin
        if call(fd, statfs) == 0:
            name = statfs.raw[_DARWIN_TYPE_NAME].partition(b"\0")[0].decode()
    elif sys.platform == "linux" and _libc.fstatfs(fd, statfs) == 0:
        name = _LINUX_TYPES.get(ctypes.c_uint32.from_buffer(statfs).value)
    return name


def map_shared(kind: type[_M], fd: int, length: int, *, writable: bool) -> _M:
    """Map the start of a file, without the copy of `fd` that `mmap.mmap` would keep open."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if sys.version_info >= (3, 13):
        return kind(fd, length, prot=protection, trackfd=False)
    if _libc is None:
        return kind(fd, length, prot=protection)
    # An anonymous mapping has no descriptor, and the file takes its place.
    mapping = kind(-1, length, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    if _libc.mmap(address, length, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == -1:
        number = ctypes.get_errno()
        mapping.close()
        raise OSError(number, os.strerror(number))
    return mapping


def address_of(view: memoryview) -> int:
    buffer = (ctypes.c_size_t * _BUFFER_WORDS)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), buffer, 0)
    address: int = buffer[0]
    ctypes.pythonapi.PyBuffer_Release(buffer)
    return address


def futex(address: int, wake: bool, number: int, seconds: float) -> int:
    """As `syscalls.futex`."""
    numbers = map(ctypes.c_long, (SYS_FUTEX, address, wake, number))
    if wake:
        holding.syscall(*numbers)
        return 0
    limit = _TIMESPEC.pack(*divmod(int(seconds * 1e9), 10**9))
    return ctypes.get_errno() if _libc.syscall(*numbers, limit) else 0


def pin(fd: int) -> Callable[[], object] | None:
    """Keep a file open, with its locks, after `fd` is closed. No forked child inherits that.

    Returns what ends it, for one call in this process. None if the system cannot do it.
    """
    if _libc is None or sys.platform != "linux":
        return None
    if (address := _libc.mmap(None, 1, 0, mmap.MAP_PRIVATE, fd, 0)) == -1:
        return None
    page = ctypes.c_void_p(address), ctypes.c_size_t(1)
    _libc.madvise(*page, _MADV_DONTFORK)
    return functools.partial(_libc.munmap, *page)
