"""Little-endian numbers in bytes, and slices of those.

These are the only steps of the codecs that differ with the build. Compiled, byte arithmetic
through a pointer is fastest; the interpreter is fastest when it leaves the work to `struct`. Each
function checks its bounds before it uses a pointer. No other module has one, so Cython checks every
index there.
"""

# ruff: noqa: F821 - an array is declared in the .pxd
import struct
from typing import Any

from kvlog_store.build import COMPILED

_IN_C = COMPILED
_unpack_pair = struct.Struct("<HH").unpack_from
_ENVELOPE = struct.Struct("<QQQqq")
_pack_envelope, _unpack_envelope = _ENVELOPE.pack, _ENVELOPE.unpack_from


def cut(data: bytes, start: int, stop: int) -> bytes:
    """`data[start:stop]`, which must lie inside `data`."""
    if not _IN_C:
        return data[start:stop]
    if not 0 <= start <= stop <= len(data):
        raise IndexError("a slice is out of range")
    pointer = data
    return pointer[start:stop]


def is_ascii(data: bytes, start: int, stop: int) -> bool:
    if not _IN_C:
        return data[start:stop].isascii()
    if not 0 <= start <= stop <= len(data):
        raise IndexError("a slice is out of range")
    pointer, bits = data, 0
    for at in range(start, stop):
        bits |= pointer[at]
    return bits < 0x80


def pair_at(data: bytes, at: int) -> tuple[int, int]:
    """Two unsigned numbers of 16 bits."""
    if not _IN_C:
        return _unpack_pair(data, at)
    if not 0 <= at <= len(data) - 4:
        raise IndexError("a number is out of range")
    pointer = data
    return pointer[at] | pointer[at + 1] << 8, pointer[at + 2] | pointer[at + 3] << 8


def envelope_at(data: bytes, at: int) -> tuple[int, int, int, int, int]:
    """Three unsigned and two signed numbers of 64 bits."""
    if not _IN_C:
        return _unpack_envelope(data, at)
    if not 0 <= at <= len(data) - 40:
        raise IndexError("a number is out of range")
    pointer = data
    return (
        _unsigned(pointer, at),
        _unsigned(pointer, at + 8),
        _unsigned(pointer, at + 16),
        _unsigned(pointer, at + 24),  # the C type of these two makes them signed
        _unsigned(pointer, at + 32),
    )


def envelope(first: int, second: int, third: int, fourth: int, fifth: int) -> bytes:
    """What `envelope_at` reads."""
    if not _IN_C:
        return _pack_envelope(first, second, third, fourth, fifth)
    room: Any
    for at in range(8):
        room[at] = first >> 8 * at & 0xFF
        room[at + 8] = second >> 8 * at & 0xFF
        room[at + 16] = third >> 8 * at & 0xFF
        room[at + 24] = fourth >> 8 * at & 0xFF
        room[at + 32] = fifth >> 8 * at & 0xFF
    return room[:40]  # type: ignore[no-any-return]


def _unsigned(pointer: bytes, at: int) -> int:
    low = pointer[at] | pointer[at + 1] << 8 | pointer[at + 2] << 16
    middle = pointer[at + 3] | pointer[at + 4] << 8 | pointer[at + 5] << 16
    high = pointer[at + 6] | pointer[at + 7] << 8
    return low | middle << 24 | high << 48
