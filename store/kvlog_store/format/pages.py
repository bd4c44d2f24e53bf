"""The page layout of disk-queue 0.1.1. Pure functions, no I/O.

file:         | metadata page | write page (page N) | page 1 | ... | page N-1 |
record page:  | magic | records, upward ... slots (offset, size), downward | record count |
"""

import struct

PAGE_BYTES = 4096
MAGIC = 0xD7
WRITE_PAGE_OFFSET = PAGE_BYTES
MAPPED_BYTES = 2 * PAGE_BYTES

METADATA = struct.Struct("<BQQQHQH")
"""Magic, N, items ever enqueued, read cursor (page, slot), write cursor (page, slot)."""
SLOT = struct.Struct("<HH")
COUNT = struct.Struct("<H")
COUNT_OFFSET = PAGE_BYTES - COUNT.size
MAX_RECORD_BYTES = COUNT_OFFSET - SLOT.size - 1
EMPTY_PAGE = bytes([MAGIC]).ljust(PAGE_BYTES, b"\0")


def page_offset(page: int) -> int:
    """Where a finished page starts in the file."""
    return (page + 1) * PAGE_BYTES


def slot_offset(slot: int) -> int:
    return COUNT_OFFSET - SLOT.size * (slot + 1)
