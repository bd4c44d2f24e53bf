"""Sleeping until another process changes a word of a shared mapping. Only Linux has this."""

import errno
import os
import struct
import sys
import threading
import time
import types
from typing import Any

_WAIT, _WAKE = 0, 1
_EVERYONE = 2**31 - 1
_TIMESPEC = struct.Struct("qq")
_BUFFER_WORDS = 16  # more than a `Py_buffer` has; its first is the address
_SYSTEM_CALL = {"x86_64": 202, "aarch64": 98, "riscv64": 98}.get(os.uname().machine)
_SHORT_SLEEP = 0.0001
_ORDINARY = errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT

_wait: Any = None
_wake: Any = None
if sys.platform == "linux" and sys.maxsize > 2**32 and _SYSTEM_CALL:
    try:
        import ctypes
    except ImportError:
        pass
    else:
        _wait = ctypes.CDLL(None, use_errno=True).syscall
        _wake = ctypes.PyDLL(None).syscall  # keeps the interpreter's lock, as it never blocks
        _wait.argtypes = [*[ctypes.c_long] * 4, ctypes.c_char_p]


def can_block() -> bool:
    """Whether a thread may wait here for long. One of gevent's would stop all the others."""
    return _wait is not None and isinstance(threading.get_ident, types.BuiltinFunctionType)


class Futex:
    """The low half of one of `words`. A mapping that is read-only will do for waiting."""

    def __init__(self, words: memoryview, index: int) -> None:
        self._words = words  # keeps the mapping
        if _wait is not None:
            buffer = (ctypes.c_size_t * _BUFFER_WORDS)()
            ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(words), buffer, 0)
            self._address = buffer[0] + index * words.itemsize
            ctypes.pythonapi.PyBuffer_Release(buffer)
            self._waking = tuple(
                map(ctypes.c_long, (_SYSTEM_CALL or 0, self._address, _WAKE, _EVERYONE))
            )

    def wait(self, seen: int, timeout: float) -> None:
        """Sleep if the word is still `seen`. It may return early, as it does off Linux."""
        if _wait is not None:
            timespec = _TIMESPEC.pack(*divmod(int(timeout * 1e9), 10**9))
            if (
                _wait(_SYSTEM_CALL, self._address, _WAIT, seen & 0xFFFFFFFF, timespec) == 0
                or ctypes.get_errno() in _ORDINARY
            ):
                return
        time.sleep(min(timeout, _SHORT_SLEEP))

    def wake(self) -> None:
        if _wake is not None:
            _wake(*self._waking)
