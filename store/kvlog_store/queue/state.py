"""What a queue keeps in its metadata page while it is being changed. No I/O.

      0  the state: the crate's 37 bytes, then `used`, `life`, `chain` and `digest`
     63  the phase
     64  the next state, while it is being copied into place
    128  the checkpoint: the state at the last sync

All of it is in one sector, which a power cut does not tear. `close` leaves only the crate's part.
"""

import mmap
import struct
from typing import Final, NamedTuple

import xxhash

from kvlog_store.errors import CorruptionError
from kvlog_store.format.pages import EMPTY_PAGE, MAGIC, METADATA, PAGE_BYTES

STATE = struct.Struct(METADATA.format + "HIQQ")
CURRENT = slice(0, STATE.size)
PHASE = 63
NEXT = slice(64, 64 + STATE.size)
CHECKPOINT = slice(128, 128 + STATE.size)
EXTRAS = slice(METADATA.size, CHECKPOINT.stop)

# A change names its phase first, so that whoever finds it half done knows what to trust.
CLOSED: Final = 0  # only the crate's bytes count
READY: Final = 1
EDITING: Final = 2  # the write page may not match the state
COMMITTING: Final = 3  # the state may be torn; the next state is whole
SYNCING: Final = 4  # a sync may have failed, and the kernel may have dropped what it was to write
SYNCED: Final = 5  # the checkpoint may be torn; the state is on disk

hash_page = xxhash.xxh3_64_intdigest


class State(NamedTuple):
    magic: int
    pages: int
    """N, the number of the write page."""
    items: int
    read_page: int
    read_slot: int
    write_page: int
    write_slot: int
    used: int
    """Where the write page's records end."""
    life: int
    """Changes whenever a page number may come to stand for other records."""
    chain: int
    """The hashes of the pages finished in this life, each seeded with the one before."""
    digest: int
    """The hash of the write page, seeded with `chain`."""


def decode_state(data: bytes) -> State:
    state = State(*STATE.unpack(data))
    read, write = (state.read_page, state.read_slot), (state.write_page, state.write_slot)
    if not (
        state.magic == MAGIC
        and (1, 0) <= read <= write
        and state.write_page == state.pages
        and state.write_slot + state.pages - 1 <= state.items <= state.pages * PAGE_BYTES
    ):
        raise CorruptionError("its metadata is not that of a page file")
    return state


def commit(mapped: mmap.mmap, state: bytes, written_through: bool) -> None:
    if written_through:  # in one write, so that a call which fails has had no effect
        mapped[: PHASE + 1] = state.ljust(PHASE, b"\0") + bytes([READY])
        return
    # SIGKILL can stop a copy halfway, so one of the two copies is whole at any time.
    mapped[NEXT] = state
    mapped[PHASE] = COMMITTING
    mapped[CURRENT] = state
    mapped[PHASE] = READY


NEW_FILE = METADATA.pack(MAGIC, 1, 0, 1, 0, 1, 0).ljust(PAGE_BYTES, b"\0") + EMPTY_PAGE
