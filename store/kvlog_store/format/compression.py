"""zstd, from the standard library or its backport. Pure functions, no I/O."""

import functools
import sys
from typing import Any

_LEVEL = 1


@functools.cache
def zstd() -> Any:
    """The module. It is loaded on first use, to keep `import kvlog` short."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd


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
