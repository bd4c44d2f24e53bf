"""Sleeping until another process changes a word of a shared mapping. Only Linux has this."""

import errno
import threading
import time
import types

from kvlog_store.fs import libc, syscalls

_EVERYONE = 2**31 - 1
_SHORT_SLEEP = 0.0001
_ORDINARY = 0, errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT


def can_block() -> bool:
    """Whether a thread may wait here for long. One of gevent's would stop all the others."""
    return libc.HAS_FUTEX and isinstance(threading.get_ident, types.BuiltinFunctionType)


class Futex:
    """The low half of one of `words`. A mapping that is read-only will do for waiting."""

    def __init__(self, words: memoryview, index: int) -> None:
        self._words = words  # keeps the mapping
        self._address = libc.address_of(words) + index * words.itemsize if libc.HAS_FUTEX else 0

    def wait(self, seen: int, timeout: float) -> None:
        """Sleep if the word is still `seen`. It may return early, as it does off Linux."""
        address = self._address
        if (
            not address
            or syscalls.futex(address, False, seen & 0xFFFFFFFF, timeout) not in _ORDINARY
        ):
            time.sleep(min(timeout, _SHORT_SLEEP))

    def wake(self) -> None:
        if self._address:
            syscalls.futex(self._address, True, _EVERYONE, 0)
