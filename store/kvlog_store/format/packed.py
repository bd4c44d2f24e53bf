"""Columns of unsigned numbers that cost nothing until one is read. Pure functions, no I/O.

A column is one byte that gives the numbers' width, and then the numbers.
"""

import struct
from collections.abc import Sequence

_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


def pack(numbers: Sequence[int], highest: int) -> bytes | None:
    """None if all are 0."""
    if not highest:
        return None
    width = next(width for width in _CODES if not highest >> 8 * width)
    return bytes([width]) + struct.pack(f"<{len(numbers)}{_CODES[width]}", *numbers)


def has_length(column: bytes, count: int) -> bool:
    return bool(column) and column[0] in _CODES and len(column) == 1 + column[0] * count


def number_at(column: bytes, index: int) -> int:
    start = 1 + column[0] * index
    return int.from_bytes(column[start : start + column[0]], "little")


def unpack(column: bytes) -> Sequence[int]:
    return struct.unpack_from(f"<{(len(column) - 1) // column[0]}{_CODES[column[0]]}", column, 1)
