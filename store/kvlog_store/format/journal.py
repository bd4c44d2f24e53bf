"""The journal's bytes: a header, and a ring with an entry for each frame. Pure functions, no I/O.

A *mark* is a place in the journal's history. Marks only rise, and each entry states its own, which
tells it from what earlier laps have left. Its checksum binds it to a random salt and to its offset,
so no message can pass for an entry.
"""

import struct

import msgspec
import xxhash

from kvlog_store.format import binary
from kvlog_store.format.frames import Frame

_SIGNATURE = b"kvlogjn3"
_HEADER = struct.Struct("<8sIIQQI")  # signature; the ring; the first mark, and its least epoch
_START = struct.Struct("<IQ")  # salt, checksum of the rest
# The entry's mark, how far behind that the syncs were, and its epoch. Then the frame's lane,
# position, span and time, and the size of its body.
_FIELDS = struct.Struct("<QIIHQIqI")
HEADER_BYTES = _HEADER.size + 8
"""So few that the release of format 2 takes a header alone for an empty journal of its own."""
ENTRY_BYTES = _START.size + _FIELDS.size
LARGEST_RING_BYTES = 16 * 1024 * 1024
_LARGEST_NUMBER = 2**62

_hash = xxhash.xxh3_64_intdigest
_pack_start, _pack_fields = _START.pack, _FIELDS.pack
_unpack_entry = struct.Struct(_START.format + _FIELDS.format[1:]).unpack_from


class Ring:
    """Where marks lie in the file. An entry that reaches the end of a lap hangs over it."""

    __slots__ = ("origin", "salt", "size")

    def __init__(self, salt: int, size: int, origin: int) -> None:
        self.salt, self.size, self.origin = salt, size, origin

    def offset(self, mark: int) -> int:
        return HEADER_BYTES + (mark - self.origin) % self.size

    def after(self, mark: int, size: int) -> int:
        """The mark that follows an entry of that size."""
        left = self.size - (mark - self.origin) % self.size
        return mark + (size if size < left else left)


class Entry:
    __slots__ = ("epoch", "frame", "lane", "mark", "size", "synced")

    def __init__(
        self, mark: int, synced: int, size: int, epoch: int, lane: int, frame: Frame
    ) -> None:
        self.mark, self.synced, self.size, self.epoch = mark, synced, size, epoch
        self.lane, self.frame = lane, frame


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


def encode_header(ring: Ring, start: int, epoch: int) -> bytes:
    fields = _HEADER.pack(_SIGNATURE, ring.salt, ring.size, ring.origin, start, epoch)
    return fields + xxhash.xxh3_64_digest(fields)


def decode_header(data: bytes) -> tuple[Ring, int, int] | None:
    _, salt, size, origin, start, epoch = _HEADER.unpack_from(data.ljust(HEADER_BYTES))
    if not (0 < size <= LARGEST_RING_BYTES and origin <= start < _LARGEST_NUMBER):
        return None
    ring = Ring(salt, size, origin)
    return (ring, start, epoch) if data.startswith(encode_header(ring, start, epoch)) else None


def encode_entry(
    ring: Ring, mark: int, synced: int, epoch: int, lane: int, position: int, frame: Frame
) -> bytes:
    body = frame.body
    fields = mark, mark - synced, epoch, lane, position, frame.span, frame.timestamp_us, len(body)
    rest = _pack_fields(*fields) + body
    return _pack_start(ring.salt, _hash(rest, ring.salt ^ ring.offset(mark))) + rest


def decode_entry(data: bytes, at: int, salt: int, offset: int) -> Entry | None:
    """The one at `at` in `data`, which is `offset` in the file, if that is intact."""
    if at + ENTRY_BYTES > len(data):
        return None
    found, checksum, mark, lag, epoch, lane, position, span, time_us, size = _unpack_entry(data, at)
    end = at + ENTRY_BYTES + size
    if found != salt or end > len(data) or max(mark, position, abs(time_us)) > _LARGEST_NUMBER:
        return None
    if _hash(binary.cut(data, at + 12, end), salt ^ offset) != checksum:
        return None
    frame = Frame(span, time_us, binary.cut(data, at + ENTRY_BYTES, end), position)
    return Entry(mark, mark - lag, end - at, epoch, lane, frame)


def decode(data: bytes) -> Contents:
    """Unsynced entries land in any order, so a missing one ends the journal, unless a later one
    says that it was synced. What lay after such an end has a lower epoch than what replaced it."""
    ring, start, epoch = decode_header(data) or (None, 0, 0)
    salt = ring.salt if ring else int.from_bytes(data[HEADER_BYTES : HEADER_BYTES + 4], "little")
    entries, at = [], HEADER_BYTES
    while salt and (at := data.find(salt.to_bytes(4, "little"), at)) >= 0:
        if (entry := decode_entry(data, at, salt, at)) and entry.mark >= start:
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
    contents.epoch = max([entry.epoch for entry in entries] + [epoch])
    return contents


def _mark_of(entry: Entry) -> int:
    return entry.mark
