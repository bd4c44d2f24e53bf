"""What a log adds to a page file's metadata page. Pure functions, no I/O.

It all lies in the first sector, after the bytes that disk-queue uses, so a power cut leaves one
version of it. The state is stored twice, one copy after the other, so one is always whole.
"""

import struct
from typing import NamedTuple

import xxhash

from kvlog_store.errors import CorruptionError, unsupported
from kvlog_store.format import pages

PAGE_FILE_VERSION = 1
"""Page files are the same in logs of every format."""

NEVER_US = -(2**62)
"""Earlier than any timestamp."""


class Watermark(NamedTuple):
    """The end of a file's frames, or what was once its end."""

    page: int
    slots: int
    """Fragments in that page."""
    used: int
    """The offset of that page's first free byte."""
    items: int
    """Fragments in the file."""
    position: int
    newest_us: int
    """The running maximum of the lane's timestamps."""
    disorder_us: int

    @property
    def file_bytes(self) -> int:
        return pages.page_offset(self.page + 1)


class Header(NamedTuple):
    """What never changes in a file."""

    lane: int
    number: int
    slice_end_us: int
    position: int
    """That of the first message. This and the fields below describe the lane before the file."""
    newest_us: int
    disorder_us: int
    bytes_before: int

    @property
    def start(self) -> Watermark:
        return Watermark(1, 0, 1, 0, self.position, self.newest_us, self.disorder_us)


class State(NamedTuple):
    watermark: Watermark
    synced: Watermark
    """A bad frame before this mark is damage, and one after it is a torn tail."""
    generation: int
    """The generation (see `live`) in which `watermark` was last known to match the data."""
    sealed: bool


_SIGNATURE = b"kvlog\0"
_HEADER = struct.Struct("<6sHIQqQqQQ")
_STATE = struct.Struct("<" + "IHHQQqQ" * 2 + "Q?")
_CHECKSUM_BYTES = 8
_checksum = xxhash.xxh3_64_digest
_new = tuple.__new__  # half the cost of calling the class, which contending writers pay often
_pack_state, _pack_queue_metadata = _STATE.pack, pages.METADATA.pack

HEADER_AT = 64
UNSURE_AT = 190
"""Set before a sync outside the checkpoint lock, and cleared once that is known to have worked."""
SYNCING_AT = 191
"""The same for a sync under that lock."""
STATE_BYTES = _STATE.size + _CHECKSUM_BYTES
STATE_AT = SYNCING_AT + 1
SPARE_STATE_AT = STATE_AT + STATE_BYTES
METADATA_BYTES = SPARE_STATE_AT + STATE_BYTES


def encode_state(watermark: Watermark, synced: Watermark, generation: int, sealed: bool) -> bytes:
    fields = _pack_state(*(watermark + synced + (generation, sealed)))
    return fields + _checksum(fields)


def encode_queue_metadata(watermark: Watermark) -> bytes:
    """What a disk-queue reader needs in order to see every fragment as an unread record."""
    page = watermark.page
    return _pack_queue_metadata(pages.MAGIC, page, watermark.items, 1, 0, page, watermark.slots)


def encode_metadata_page(header: Header, state: State) -> bytes:
    fields = _HEADER.pack(_SIGNATURE, PAGE_FILE_VERSION, *header)
    page = (
        encode_queue_metadata(state.watermark).ljust(HEADER_AT, b"\0") + fields + _checksum(fields)
    )
    return (page.ljust(STATE_AT, b"\0") + encode_state(*state) * 2).ljust(pages.PAGE_BYTES, b"\0")


def _checked(data: bytes, offset: int, size: int) -> bytes | None:
    fields = data[offset : offset + size]
    checksum = data[offset + size : offset + size + _CHECKSUM_BYTES]
    return fields if checksum == _checksum(fields) else None


def has_signature(data: bytes) -> bool:
    return data.startswith(_SIGNATURE, HEADER_AT)


def decode_header(data: bytes, path: str) -> Header:
    if not has_signature(data):
        raise CorruptionError("not a log's page file", path, 0)
    fields = _checked(data, HEADER_AT, _HEADER.size)
    if fields is None:
        raise CorruptionError("the header's checksum is wrong", path, 0)
    _, version, *values = _HEADER.unpack(fields)
    if version != PAGE_FILE_VERSION:
        raise unsupported(path, f"page file version {version}")
    return Header(*values)


def decode_state_copy(data: bytes, offset: int) -> State | None:
    fields = _checked(data, offset, _STATE.size)
    if fields is None:
        return None
    values = _STATE.unpack(fields)
    watermarks = _new(Watermark, values[:7]), _new(Watermark, values[7:14])
    return _new(State, watermarks + values[14:])


def decode_state(data: bytes, path: str) -> State:
    state = decode_state_copy(data, STATE_AT) or decode_state_copy(data, SPARE_STATE_AT)
    if state is None:
        raise CorruptionError("both copies of the file's state are damaged", path, 0)
    return state
