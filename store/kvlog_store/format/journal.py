"""The journal's bytes: a header, and a ring with an entry for each frame. Pure functions, no I/O.

A *mark* is a place in the journal's history. Marks only rise, and each entry states its own, which
tells it from what earlier laps have left. Its checksum binds it to a random salt and to its offset,
so no message can pass for an entry.
"""

import struct
from typing import TYPE_CHECKING

import msgspec
import xxhash

from kvlog_store.format import binary
from kvlog_store.format.frames import Frame

_SIGNATURE = b"kvlogjn3"
_HEADER = struct.Struct("<8sIIQQI")  # signature; the ring; the first mark, and its least epoch
_RING_AT = HEADER_BYTES = _HEADER.size + 8
"""So few that the release of format 2 takes a header alone for an empty journal of its own."""
_FIELDS_AT = 12  # after the salt and the checksum
_BODY_AT = ENTRY_BYTES = _FIELDS_AT + 40
LARGEST_RING_BYTES = 16 * 1024 * 1024
_LARGEST_NUMBER = 2**62
_LOW_HALF = 2**32 - 1

_hash = xxhash.xxh3_64_digest


class Ring:
    """Where marks lie in the file. An entry that reaches the end of a lap hangs over it."""

    __slots__ = ("origin", "salt", "size", "tag")

    def __init__(self, salt: int, size: int, origin: int) -> None:
        self.salt, self.size, self.origin = salt, size, origin
        self.tag = salt.to_bytes(4, "little")

    def offset(self, mark: int) -> int:
        return _RING_AT + (mark - self.origin) % self.size

    def after(self, mark: int, size: int) -> int:
        """The mark that follows an entry of that size."""
        left = self.size - (mark - self.origin) % self.size
        return mark + (size if size < left else left)


class Entry:
    __slots__ = ("epoch", "frame", "lane", "mark", "size", "synced")
    if TYPE_CHECKING:
        mark: int
        synced: int
        size: int
        epoch: int
        lane: int
        frame: Frame


class Contents(msgspec.Struct):
    """What a journal holds after a crash."""

    frames: dict[int, list[Frame]]
    """By lane, in order. Those after any damage are here too."""
    damaged_at: int | None = None
    """The first bad byte that cannot be an unfinished write."""
    ring: Ring | None = None
    start: int = 0
    end: int = 0
    epoch: int = 0
    """The highest that any entry has."""
    synced: int = 0
    """The entries before this mark are known to be on disk."""


def encode_header(ring: Ring, start: int, epoch: int) -> bytes:
    fields = _HEADER.pack(_SIGNATURE, ring.salt, ring.size, ring.origin, start, epoch)
    return fields + _hash(fields)


def decode_header(data: bytes) -> tuple[Ring, int, int] | None:
    _, salt, size, origin, start, epoch = _HEADER.unpack_from(data.ljust(HEADER_BYTES))
    if not (0 < size <= LARGEST_RING_BYTES and origin <= start < _LARGEST_NUMBER):
        return None
    ring = Ring(salt, size, origin)
    return (ring, start, epoch) if data.startswith(encode_header(ring, start, epoch)) else None


def encode_entry(
    ring: Ring, mark: int, synced: int, epoch: int, lane: int, position: int, frame: Frame
) -> bytes:
    extent = len(frame.body) | lane << 20 | frame.span << 32
    fields = binary.envelope(
        mark, position, extent, frame.timestamp_us, mark - synced | epoch << 32
    )
    rest = fields + frame.body
    return ring.tag + _hash(rest, ring.salt ^ ring.offset(mark)) + rest


def decode_entry(data: bytes, at: int, ring: Ring, offset: int) -> Entry | None:
    """The one at `at` in `data`, which is `offset` in the file, if that is intact."""
    if at + _BODY_AT > len(data):
        return None
    mark, position, extent, timestamp_us, history = binary.envelope_at(data, at + _FIELDS_AT)
    end = at + _BODY_AT + (extent & 0xFFFFF)
    if end > len(data) or mark > _LARGEST_NUMBER or position > _LARGEST_NUMBER:
        return None
    checksum = _hash(binary.cut(data, at + _FIELDS_AT, end), ring.salt ^ offset)
    if not (data.startswith(ring.tag, at) and data.startswith(checksum, at + 4)):
        return None
    entry, frame = Entry.__new__(Entry), Frame.__new__(Frame)  # compiled, no Python integers
    frame.span, frame.timestamp_us, frame.position = extent >> 32, timestamp_us, position
    frame.body, frame.place = binary.cut(data, at + _BODY_AT, end), 0
    entry.mark, entry.size, entry.lane, entry.frame = mark, end - at, extent >> 20 & 0xFFF, frame
    entry.synced, entry.epoch = entry.mark - (history & _LOW_HALF), history >> 32
    return entry


def decode(data: bytes) -> Contents:
    """Unsynced entries land in any order, so a missing one ends the journal, unless a later one
    says that it was synced. What lay after such an end has a lower epoch than what replaced it."""
    ring, start, epoch = decode_header(data) or (None, 0, 0)
    salted = ring or Ring(int.from_bytes(data[HEADER_BYTES : HEADER_BYTES + 4], "little"), 1, 0)
    entries, at = [], HEADER_BYTES
    while salted.salt and (at := data.find(salted.tag, at)) >= 0:
        if (entry := decode_entry(data, at, salted, at)) and entry.mark >= start:
            entries.append(entry)
        at += entry.size if entry else 1
    contents = Contents({}, None if ring else 0, ring, start, start, epoch)
    synced = max([entry.synced for entry in entries], default=0)
    for entry in sorted(entries, key=_mark_of):
        if entry.epoch < contents.epoch:
            continue
        if ring and entry.mark != contents.end:
            if contents.end >= synced:
                break
            contents.damaged_at = contents.damaged_at or ring.offset(contents.end)
        contents.frames.setdefault(entry.lane, []).append(entry.frame)
        contents.end, contents.epoch = (
            ring.after(entry.mark, entry.size) if ring else 0,
            entry.epoch,
        )
    contents.synced = max(start, min(synced, contents.end))
    contents.epoch = max([entry.epoch for entry in entries] + [epoch])
    return contents


def _mark_of(entry: Entry) -> int:
    return entry.mark
