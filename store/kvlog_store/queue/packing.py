"""Records to record pages and back. Pure functions, with the work for each record done in C."""

import bisect
import io
import itertools
import struct

from kvlog_store.errors import CorruptionError
from kvlog_store.format.pages import COUNT, COUNT_OFFSET, EMPTY_PAGE, MAGIC, SLOT, slot_offset


def count_records(page: bytes) -> int:
    """The record count of a finished page."""
    if len(page) < len(EMPTY_PAGE):
        raise CorruptionError("the file ends before this page does")
    count: int = COUNT.unpack_from(page, COUNT_OFFSET)[0]
    if page[0] != MAGIC or count == 0:
        raise CorruptionError("this is not a record page")
    return count


def _sizes(page: bytes, count: int) -> tuple[int, ...]:
    """The sizes of the first `count` records, once their slots have proved to tile the page."""
    lowest = slot_offset(count - 1)
    if len(page) < len(EMPTY_PAGE) or page[0] != MAGIC or lowest < 1:
        raise CorruptionError("this is not a record page")
    numbers = struct.unpack_from(f"<{2 * count}H", page, lowest)
    sizes = numbers[::-2]
    offsets = tuple(itertools.accumulate(sizes, initial=1))
    if offsets[:-1] != numbers[-2::-2] or offsets[-1] > lowest:
        raise CorruptionError("its slots do not match its records")
    return sizes


def unpack(page: bytes, count: int) -> list[bytes]:
    """The first `count` records."""
    stream = io.BytesIO(page)
    stream.seek(1)
    return list(map(stream.read, _sizes(page, count)))


def rewind(page: bytes, count: int) -> tuple[bytes, int]:
    """The page as it was when it held `count` records, and the offset at which they end."""
    used = 1 + sum(_sizes(page, count))
    lowest = slot_offset(count - 1)
    return page[:used].ljust(lowest, b"\0") + page[lowest:COUNT_OFFSET] + COUNT.pack(count), used


def pack(
    tail: bytes, count: int, used: int, records: list[bytes]
) -> tuple[list[bytearray], int, int]:
    """Add records to `tail`, which holds `count` records up to offset `used`, and to new pages.

    Returns the pages, `tail`'s successor first, with the count and `used` of the last one.
    """
    pages = [page := bytearray(tail)]
    sizes = list(map(len, records))
    start = 0
    while start < len(sizes):
        # A guess at how many fit, so that few offsets are summed in vain.
        guess = (slot_offset(count - 1) - used) // (sizes[start] + SLOT.size)
        if not guess:
            pages.append(page := bytearray(EMPTY_PAGE))
            count, used = 0, 1
            continue
        offsets = list(itertools.accumulate(sizes[start : start + guess], initial=used))
        fitting = _fitting(offsets, slot_offset(count - 1))
        numbers = [0] * (2 * fitting)
        numbers[::-2], numbers[-2::-2] = sizes[start : start + fitting], offsets[:fitting]
        page[used : offsets[fitting]] = b"".join(records[start : start + fitting])
        start, count, used = start + fitting, count + fitting, offsets[fitting]
        struct.pack_into(f"<{len(numbers)}H", page, slot_offset(count - 1), *numbers)
        COUNT.pack_into(page, COUNT_OFFSET, count)
    return pages, count, used


def _fitting(offsets: list[int], limit: int) -> int:
    """How many of the records between `offsets` fit below `limit`, with a slot each."""
    return bisect.bisect(range(len(offsets)), limit, key=lambda n: offsets[n] + SLOT.size * n) - 1
