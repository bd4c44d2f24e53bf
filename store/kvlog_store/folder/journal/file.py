"""The journal as a whole file: making one, and what a crash has left in it."""

import os
import struct

from kvlog_store.errors import CorruptionError
from kvlog_store.folder import layout
from kvlog_store.folder.live import RESYNCED, SALT, SYNCED
from kvlog_store.format import journal, journal2
from kvlog_store.format.journal import LARGEST_RING_BYTES, Contents, Ring
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
from kvlog_store.records import StoredOptions

DAMAGED = "the journal is damaged"
CUT_SHORT = (
    "the journal's last confirmed messages are lost: the disk has damaged them, "
    "or this is a copy of a folder in use"
)
BYTES_A_LANE = 128 * 1024
LEAST_RING_BYTES = 2 * 1024 * 1024
_SHARE_OF_MAX_BYTES = 16
_WORDS = struct.Struct(f"{max(SALT, SYNCED, RESYNCED) + 1}Q")


def ring_bytes(options: StoredOptions) -> int:
    """A checkpoint takes a sync for each lane, so with more lanes it must come less often."""
    size = min(max(LEAST_RING_BYTES, options.lanes * BYTES_A_LANE), LARGEST_RING_BYTES)
    return min(size, (options.max_bytes or 2**62) // _SHARE_OF_MAX_BYTES)


def new_ring(options: StoredOptions, origin: int) -> Ring:
    return Ring(int.from_bytes(os.urandom(4)) | 1, ring_bytes(options), origin)


def empty(options: StoredOptions) -> bytes:
    return journal.encode_header(new_ring(options, 0), 0, 0)


def create(log_folder: str, options: StoredOptions) -> None:
    disk.replace_file(layout.journal(log_folder), empty(options), "upgraded journal")


def read(log_folder: str, *, older: bool) -> tuple[Contents, CorruptionError | None]:
    """What it holds, and its damage. `older` is for a log of format 1 or 2, which may have none.

    Beside a writer, an entry can seem bad. So damage must show twice at one place.
    """
    path, before = layout.journal(log_folder), None
    while True:
        if (data := disk.read_or_none(path, 2 * LARGEST_RING_BYTES)) is None:
            return Contents({}), None if older else CorruptionError("the file is missing", path)
        is_older = older and not journal.decode_header(data)
        contents = journal2.decode(data) if is_older else journal.decode(data)
        if contents.damaged_at is None:
            return contents, None
        if (seen := (data[: journal.HEADER_BYTES], contents.damaged_at)) == before:
            return contents, CorruptionError(DAMAGED, path, contents.damaged_at // PAGE_BYTES)
        before = seen


def last_synced(log_folder: str) -> tuple[int, int]:
    """A ring's salt, and a mark that its writers had synced. A power cut may leave an older one."""
    data = b""
    with ignoring():
        data = disk.read_at(os.path.join(log_folder, layout.LIVE), _WORDS.size, 0)
    words = _WORDS.unpack(data.ljust(_WORDS.size, b"\0"))
    return words[SALT], max(words[SYNCED], words[RESYNCED])


def is_cut_short(contents: Contents, synced: tuple[int, int]) -> bool:
    """`synced` was read first. Without it, a bad last entry looks like an unfinished one."""
    return (
        contents.ring is not None and contents.ring.salt == synced[0] and contents.end < synced[1]
    )


def read_sound(log_folder: str, *, older: bool) -> Contents:
    contents, damage = read(log_folder, older=older)
    if damage:
        raise damage
    return contents
