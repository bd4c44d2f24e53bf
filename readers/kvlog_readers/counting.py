"""The two loops that `columns` runs for every row. Each gives native 64-bit numbers."""

from typing import Any


def ends_of(values: list[Any], end: int) -> bytearray:
    """Where each value ends, if they are laid out in a row from `end`."""
    made = bytearray(8 * len(values))
    numbers = memoryview(made).cast("q")
    for index, value in enumerate(values):
        end += len(value)
        numbers[index] = end
    return made


def rising(start: int, count: int) -> bytearray:
    made = bytearray(8 * count)
    numbers = memoryview(made).cast("q")
    for index in range(count):
        numbers[index] = start + index
    return made
