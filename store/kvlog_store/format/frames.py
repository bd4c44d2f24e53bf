"""Frames: messages of one sender, stored together in one lane. Pure functions, no I/O.

A store treats a frame's body as opaque bytes, and adds a position and a checksum of its own.

A plain body is a MessagePack array. Any other starts with a byte that MessagePack never uses, and
with flags that name what it needs. So no reader can mistake it.
"""

import contextlib
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import xxhash

from kvlog_store.build import COMPILED
from kvlog_store.errors import CorruptionError, KvlogError, unsupported
from kvlog_store.format import binary, compression
from kvlog_store.schemas import analysed

# Every store takes a body of this size: a full send buffer plus the largest message.
MAX_BODY_BYTES = 128 * 1024 * 1024
_FRAME_OVERHEAD_BYTES = 64
_SMALL_BYTES = 512
_SMALL_LIMIT = _SMALL_BYTES  # a C variable, which an annotation could not name

FLAGGED = 0xC1
_PREFIX = struct.Struct("<BII")  # the byte above, flags, and the number of messages
_COMPRESSED = 32
_UNPACKED = struct.Struct("<I")  # follows the prefix of a compressed body
_NEVER_SHRINKS_BYTES = 32
_LONE_BYTES = 4096
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

RawHeaders = list[tuple[str, bytes | None]]


class Body(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """The messages of a frame, column by column."""

    sender: str
    ids: int | list[int]
    """Each message's id, or the first one when they rise by `id_step`."""
    contents: list[bytes]
    keys: bytes | list[bytes | None] | None = None
    """Each message's key, or the one that all share."""
    id_step: int = 1
    headers: list[dict[str, str] | None] | None = None
    audience: str | None = None
    """The only marker that gets these messages. Redriven dead letters have one."""


class ExtendedBody(Body, gc=False):
    """A body with further columns. Each that is present has a flag: 1, 2, 4 and so on."""

    raw_headers: list[RawHeaders | None] | None = None
    """Headers that a mapping cannot hold: they repeat a name, or have a value that is not text."""
    event_times: list[int | None] | None = None
    """In microseconds."""
    tombstones: list[bool] | None = None
    offsets: list[int] | None = None
    """Each message's distance from the frame's position, if the frame's span has holes."""
    idempotency_keys: list[str | None] | None = None

    def flags(self) -> int:
        columns = msgspec.structs.astuple(self)[len(Body.__struct_fields__) :]
        return sum(1 << bit for bit, column in enumerate(columns) if column is not None)


_KNOWN_FLAGS = 0b11111 | _COMPRESSED
_IDEMPOTENT, _TOMBSTONES = 16, 4

MAX_POSITION = 2**63 - 1
"""No frame ends past this, so that compiled code can hold positions in 64 bits."""


class Frame:
    """Equal by value."""

    __slots__ = ("body", "place", "position", "span", "timestamp_us")

    def __init__(
        self,
        span: int,
        timestamp_us: int,
        body: bytes | memoryview,
        position: int = 0,
        place: int = 0,
    ) -> None:
        self.span = span
        """How many positions it takes: one for each message, and any holes."""
        self.timestamp_us = timestamp_us
        self.body = body
        self.position = position
        """That of the first message. A store sets it when reading, and ignores it in an append."""
        self.place = place
        """Where the store has it, if a cursor was asked for that. It means nothing to others."""

    def _fields(self) -> tuple[int, int, bytes | memoryview, int, int]:
        return self.span, self.timestamp_us, self.body, self.position, self.place

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and self._fields() == other._fields()

    def __reduce__(self) -> tuple[Any, ...]:
        return Frame, self._fields()

    def __repr__(self) -> str:
        return f"Frame{self._fields()!r}"

    @property
    def end(self) -> int:
        return self.position + self.span

    @property
    def has_flags(self) -> bool:
        return len(self.body) > _PREFIX.size and self.body[0] == FLAGGED

    @property
    def count(self) -> int:
        """How many messages it holds."""
        return _PREFIX.unpack_from(self.body)[2] if self.has_flags else self.span

    @property
    def has_idempotency_keys(self) -> bool:
        return self._has(_IDEMPOTENT)

    @property
    def has_tombstones(self) -> bool:
        return self._has(_TOMBSTONES)

    @property
    def is_compressed(self) -> bool:
        return self._has(_COMPRESSED)

    def _has(self, flag: int) -> bool:
        return self.has_flags and bool(self.body[1] & flag)

    @property
    def unpacked_bytes(self) -> int:
        """The size of its body without compression."""
        if self.is_compressed and len(self.body) >= _PREFIX.size + _UNPACKED.size:
            return int(_UNPACKED.unpack_from(self.body, _PREFIX.size)[0])
        return len(self.body)

    @property
    def weight(self) -> int:
        """About how many bytes it takes in a store."""
        return len(self.body) + _FRAME_OVERHEAD_BYTES

    def identity(self) -> str:
        """The same for a frame and its retry or copy, and different for any other frame."""
        return xxhash.xxh3_128_hexdigest(self.body, self.timestamp_us % 2**64)


@analysed
class _Small(msgspec.Struct, array_like=True, gc=False):
    """`convert` remembers how to check a Struct, but would study a bare list's type each time."""

    contents: list[Annotated[bytes, msgspec.Meta(max_length=_SMALL_BYTES)]]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Body).decode
_decode_extended = msgspec.msgpack.Decoder(ExtendedBody).decode


def encode_small(contents: Sequence[object]) -> tuple[list[bytes], bytes] | None:
    """A private copy of `contents` and its encoding, or None unless all are small and bytes-like.

    Their encoding measures them, which spares the interpreter a call of `len` for each.
    """
    checked: list[Any] = list(contents) if COMPILED else []
    if not (checked and _are_small(checked)):
        try:
            checked = msgspec.convert((contents,), _Small, builtin_types=(bytes,)).contents
        except (msgspec.ValidationError, ValueError, BufferError):
            return None
    return checked, _encode(checked)


def _are_small(contents: list[Any]) -> bool:
    for content in contents:
        if type(content) is not bytes:
            return False
        exact = content
        if len(exact) > _SMALL_LIMIT:
            return False
    return True


def encode_frame(body: Body, timestamp_us: int, contents: bytes | None = None) -> Frame:
    """Give `contents` if `encode_small` has encoded them. The body is then of no further use."""
    count = len(body.contents)
    if contents:
        body.contents = msgspec.Raw(contents)  # type: ignore[assignment]
    if type(body) is not ExtendedBody:
        return Frame(count, timestamp_us, _encode(body))
    span = body.offsets[-1] + 1 if body.offsets else count
    return Frame(span, timestamp_us, _PREFIX.pack(FLAGGED, body.flags(), count) + _encode(body))


def compressed(frame: Frame) -> Frame:
    """The same messages in a compressed body, or the frame itself if that would be no smaller."""
    data, flags = memoryview(frame.body), 0
    if frame.has_flags:
        data, flags = data[_PREFIX.size :], _PREFIX.unpack_from(data)[1]
    if len(data) <= _NEVER_SHRINKS_BYTES:
        return frame
    prefix = _PREFIX.pack(FLAGGED, flags | _COMPRESSED, frame.count) + _UNPACKED.pack(len(data))
    body = prefix + compression.compress(data)
    if len(body) >= len(frame.body):
        return frame
    return Frame(frame.span, frame.timestamp_us, body, frame.position)


def empty_frame(position: int, span: int, timestamp_us: int) -> Frame:
    """One that is all holes. Unlike a gap, it does not stand for a loss."""
    return Frame(span, timestamp_us, _EMPTY_BODY, position)


_EMPTY_BODY = encode_frame(ExtendedBody("", 0, [], offsets=[]), 0).body


def keeping(frame: Frame, body: Body, indexes: Sequence[int]) -> Frame:
    """The frame with holes in place of all but these of its messages. `body` is its own."""
    if len(indexes) == len(body.contents):
        return frame
    if not indexes:
        return empty_frame(frame.position, frame.span, frame.timestamp_us)
    columns: list[Any] = [
        [column[index] for index in indexes] if type(column) is list else column
        for column in msgspec.structs.astuple(body)
    ]
    kept = ExtendedBody(*columns)
    kept.ids, kept.id_step = [id_of(body, index) for index in indexes], 1
    kept.offsets = kept.offsets or list(indexes)
    kept.tombstones = kept.tombstones if any(kept.tombstones or ()) else None
    made = Frame(frame.span, frame.timestamp_us, encode_frame(kept, 0).body, frame.position)
    return compressed(made) if frame.is_compressed else made


def only(body: Body, index: int) -> Body:
    """The body of one of its messages alone."""
    columns: list[Any] = [
        column[index : index + 1] if type(column) is list else column
        for column in msgspec.structs.astuple(body)
    ]
    alone = type(body)(*columns)
    alone.ids = id_of(body, index)
    if isinstance(alone, ExtendedBody):
        alone.offsets = None
    return alone


def offsets_of(frame: Frame, body: Body) -> Sequence[int]:
    if isinstance(body, ExtendedBody) and body.offsets is not None:
        return [frame.position + distance for distance in body.offsets]
    return range(frame.position, frame.position + frame.span)


def keys_of(body: Body) -> Sequence[bytes | None]:
    return body.keys if isinstance(body.keys, list) else [body.keys] * len(body.contents)


def id_of(body: Body, index: int) -> int:
    return body.ids[index] if isinstance(body.ids, list) else body.ids + index * body.id_step


def decode_body(frame: Frame) -> Body:
    """Raises `CorruptionError`, or `UnsupportedFormatError` for a sound frame of a newer kind."""
    data, count = frame.body, frame.span
    if len(data) > _PREFIX.size and data[0] == FLAGGED:
        return _decode_flagged(frame)
    try:
        body = _decode(data)
    except _UNDECODABLE as error:
        raise _refusal(frame, data, Body) from error
    for column in (body.contents, body.ids, body.keys, body.headers):
        if type(column) is list and len(column) != count:
            raise CorruptionError(f"{_name(frame)} has a wrong count")
    return body


def lone_content(data: bytes) -> bytes | None:
    """The content of a small body that has one message, at most a key, and nothing else.

    `decode_body` is sure to accept such a body, so it can wait until someone needs the rest. For
    any other body, sound or not, the answer is None.
    """
    end = len(data) - 3  # the last three bytes say: an id step of 1, no headers and no audience
    if not 6 <= end <= _LONE_BYTES or data[0] != 0x97 or not data.endswith(b"\x01\xc0\xc0"):
        return None
    if 0xA0 <= data[1] <= 0xBF:  # the sender
        start, at = 2, 2 + data[1] - 0xA0
    elif data[1] == 0xD9:
        start, at = 3, 3 + data[2]
    else:
        return None
    if at >= end or not binary.is_ascii(data, start, at):
        return None
    if data[at] < 0x80:  # the id
        at += 1
    elif 0xCC <= data[at] <= 0xCF:
        at += 1 + (1 << data[at] - 0xCC)
    else:
        return None
    if at >= end or data[at] != 0x91:  # a list of one content
        return None
    if data[at + 1] == 0xC4:
        start = at + 3
        at = start + data[at + 2]
    elif data[at + 1] == 0xC5:
        start = at + 4
        at = start + (data[at + 2] << 8 | data[at + 3])
    else:
        return None
    if at >= end:
        return None
    if data[at] == 0xC4 and at + 2 + data[at + 1] == end:  # the key
        return binary.cut(data, start, at)
    return binary.cut(data, start, at) if data[at] == 0xC0 and at + 1 == end else None


def _decode_flagged(frame: Frame) -> Body:
    _, flags, count = _PREFIX.unpack_from(frame.body)
    if unknown := flags & ~_KNOWN_FLAGS:
        raise unsupported(_name(frame), f"the flags {unknown:#x}")
    data: bytes | memoryview = memoryview(frame.body)[_PREFIX.size :]
    if flags & _COMPRESSED:
        data, flags = _decompressed(frame, data), flags & ~_COMPRESSED
        if not flags and count == frame.span and data[0] != FLAGGED:
            return decode_body(Frame(count, 0, data, frame.position))
    try:
        body = _decode_extended(data)
    except _UNDECODABLE as error:
        raise _refusal(frame, data, ExtendedBody) from error
    if flags != body.flags() or not _fills_span(body.offsets, count, frame.span):
        raise CorruptionError(f"{_name(frame)} is invalid")
    for column in msgspec.structs.astuple(body):
        if type(column) is list and len(column) != count:
            raise CorruptionError(f"{_name(frame)} has a wrong count")
    return body


def _decompressed(frame: Frame, data: bytes | memoryview) -> bytes:
    if (size := frame.unpacked_bytes) > MAX_BODY_BYTES:
        raise CorruptionError(f"{_name(frame)} unpacks to more than {MAX_BODY_BYTES} bytes")
    if not (unpacked := compression.decompress(data[_UNPACKED.size :], size)):
        raise CorruptionError(f"{_name(frame)} does not unpack to the {size} bytes that it states")
    return unpacked


def _refusal(frame: Frame, data: bytes | memoryview, kind: type[Body]) -> KvlogError:
    with contextlib.suppress(*_UNDECODABLE):
        columns = len(msgspec.msgpack.decode(data, type=list[msgspec.Raw]))
        if columns > len(kind.__struct_fields__):
            return unsupported(_name(frame), f"{columns} columns")
    return CorruptionError(f"{_name(frame)} is invalid")


def _fills_span(offsets: list[int] | None, count: int, span: int) -> bool:
    if offsets is None:
        return count == span
    return all(map(int.__lt__, [-1, *offsets], [*offsets, span]))


def _name(frame: Frame) -> str:
    return f"the frame at position {frame.position}"
