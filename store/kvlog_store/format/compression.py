"""zstd, from the standard library or its backport. Pure functions, no I/O."""

import contextlib
import functools
import sys
from typing import Any

from kvlog_store.errors import StoreError

_LEVEL = 1


@functools.cache
def zstd() -> Any:
    """The module. A Python that was built without it fails only where it is needed."""
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError as error:
        raise StoreError(f"this Python lacks zstd: {error}") from error
    return zstd


with contextlib.suppress(StoreError):
    zstd()  # now, since an open log must not import: see threads.py


def compress(data: bytes | memoryview) -> bytes:
    packed: bytes = zstd().compress(data, _LEVEL)
    return packed


def decompress(data: bytes | memoryview, size: int) -> bytes | None:
    """None unless it is one zstd frame of exactly `size` bytes. No more than that is unpacked."""
    decompressor = zstd().ZstdDecompressor()
    try:
        unpacked: bytes = decompressor.decompress(data, size + 1)
    except zstd().ZstdError:
        return None
    whole = decompressor.eof and not decompressor.unused_data
    return unpacked if whole and len(unpacked) == size else None
