"""Reads the journal of a log of format 2. Pure functions, no I/O.

It was overwritten in place, round after round. Each round has a random *salt*, which tells its
entries from what earlier rounds have left. An entry's checksum also binds it to its offset.
"""

import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec
import xxhash

from kvlog_store.format.frames import Frame
from kvlog_store.format.journal import Contents

_SIGNATURE = b"kvlogjnl"
_HEADER = struct.Struct("<8sQQ")  # signature, salt, checksum
_ENTRY = struct.Struct("<QQ")  # salt, checksum of the rest
_EXTENT = struct.Struct("<II")  # the size of the runs, and how far the file was known to be synced
HEADER_BYTES = _HEADER.size
_RUNS_AT = _ENTRY.size + _EXTENT.size

Run = tuple[int, int, Sequence[tuple[int, int, bytes | memoryview]]]
"""A lane, a position, and the span, timestamp and body of each frame that follows from there."""

_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
_decode = msgspec.msgpack.Decoder(
    list[tuple[_Natural, _Natural, list[tuple[_Natural, _Time, bytes]]]]
).decode
_hash = xxhash.xxh3_64_intdigest


def decode(data: bytes) -> Contents:
    """Unsynced entries land in any order, so a bad one ends the journal, unless a later one says
    that it was synced. A header is synced before any entry follows it."""
    if len(data) < HEADER_BYTES + _RUNS_AT:
        return Contents({})
    salt, damaged_at = _HEADER.unpack_from(data)[1], None
    if not data.startswith(_HEADER.pack(_SIGNATURE, salt, _hash(_SIGNATURE, salt))):
        salt, damaged_at = _ENTRY.unpack_from(data, HEADER_BYTES)[0], 0
    entries, start = [], salt.to_bytes(8, "little")
    at = HEADER_BYTES
    while salt and (at := data.find(start, at)) >= 0:
        if entry := _decode_entry(data, salt, at):
            entries.append(entry)
        at = entry.end if entry else at + 1
    synced = max((entry.synced for entry in entries), default=0)
    contents, expected = Contents({}, damaged_at), HEADER_BYTES
    for entry in entries:
        if entry.start != expected:
            if expected >= synced:
                break
            if contents.damaged_at is None:
                contents.damaged_at = expected
        for lane, position, frames in entry.runs:
            for span, timestamp_us, body in frames:
                frame = Frame(span, timestamp_us, body, position)
                contents.frames.setdefault(lane, []).append(frame)
                position += span
        expected = entry.end
    return contents


class _Entry(msgspec.Struct, gc=False):
    start: int
    end: int
    synced: int
    runs: Sequence[Run]


def _decode_entry(data: bytes, salt: int, at: int) -> _Entry | None:
    if at + _RUNS_AT > len(data):
        return None
    size, synced = _EXTENT.unpack_from(data, at + _ENTRY.size)
    end, view = at + _RUNS_AT + size, memoryview(data)
    if end > len(data) or synced > at:
        return None
    if _hash(view[at + _ENTRY.size : end], salt ^ at) != _ENTRY.unpack_from(data, at)[1]:
        return None
    try:
        return _Entry(at, end, synced, _decode(view[at + _RUNS_AT : end]))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
