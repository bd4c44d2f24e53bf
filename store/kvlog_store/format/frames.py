"""Frames: messages that are stored together in one lane. Pure functions, no I/O.

A store treats a frame's body as opaque bytes, and adds a position and a checksum of its own.

A plain body is a MessagePack array. Any other starts with a byte that MessagePack never uses, and
with flags that name what it needs. So no reader can mistake it.

The messages of an ordinary frame have one sender and one time. Those of a merged frame have their
own, and the frame's time is the highest of these. A lane's messages may be seen in other frames
from one read to the next, so only positions say which are the same.
"""

import bisect
import contextlib
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import xxhash

from kvlog_store.build import COMPILED
from kvlog_store.errors import CorruptionError, KvlogError, unsupported
from kvlog_store.format import compression, packed
from kvlog_store.schemas import analysed

# Every store takes a body of this size: a full send buffer plus the largest message.
MAX_BODY_BYTES = 128 * 1024 * 1024
_FRAME_OVERHEAD_BYTES = 64
_SMALL_BYTES = 512
_SMALL_LIMIT = _SMALL_BYTES  # a C variable, which an annotation could not name

FLAGGED = _MARK = 0xC1  # the second is a C variable
_PREFIX = struct.Struct("<BII")  # the byte above, flags, and the number of messages
_PREFIX_BYTES = _PREFIX.size
_COMPRESSED = 32
_MERGED = 64
_TIMES = struct.Struct("<qqQ")  # follows if merged: the first time, the lowest, and the disorder
_UNPACKED = struct.Struct("<I")  # follows these in a compressed body
HEAD_BYTES = _PREFIX_BYTES + _TIMES.size
"""So much of a body tells its times."""
_NEVER_SHRINKS_BYTES = 32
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
    """A body with further columns. Each that is present has a flag in `_COLUMN_FLAGS`."""

    raw_headers: list[RawHeaders | None] | None = None
    """Headers that a mapping cannot hold: they repeat a name, or have a value that is not text."""
    event_times: list[int | None] | None = None
    """In microseconds."""
    tombstones: list[bool] | None = None
    offsets: list[int] | None = None
    """Each message's distance from the frame's position, if the frame's span has holes."""
    idempotency_keys: list[str | None] | None = None
    delivery_times: list[int | None] | None = None
    """In microseconds: no reader that keeps its progress gets the message earlier."""

    def flags(self) -> int:
        columns = msgspec.structs.astuple(self)[_PLAIN_COLUMNS:_EXTENDED_COLUMNS]
        pairs = zip(_COLUMN_FLAGS, columns, strict=True)
        return sum(flag for flag, column in pairs if column is not None)


class MergedBody(ExtendedBody, gc=False):
    """A body whose messages have their own senders and times. `sender` is the first one's."""

    ages: bytes | None = None
    """Packed: by how many microseconds each message is older than the frame."""
    sender_numbers: bytes | None = None
    """Packed: 0 for `sender`, and from 1 on for `other_senders`."""
    other_senders: tuple[str, ...] = ()


_PLAIN_COLUMNS, _EXTENDED_COLUMNS = len(Body.__struct_fields__), len(ExtendedBody.__struct_fields__)
_TOMBSTONES, _IDEMPOTENT, _SCHEDULED = 4, 16, 128
_COLUMN_FLAGS = 1, 2, _TOMBSTONES, 8, _IDEMPOTENT, _SCHEDULED
_KNOWN_FLAGS = sum(_COLUMN_FLAGS) | _COMPRESSED | _MERGED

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
        """No message of it is later. Those that were removed from it still count."""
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
        return _low_flags(self) >= 0

    @property
    def count(self) -> int:
        """How many messages it holds."""
        return _PREFIX.unpack_from(self.body)[2] if _low_flags(self) >= 0 else self.span

    @property
    def has_idempotency_keys(self) -> bool:
        return self._has(_IDEMPOTENT)

    @property
    def has_tombstones(self) -> bool:
        return self._has(_TOMBSTONES)

    @property
    def is_compressed(self) -> bool:
        return self._has(_COMPRESSED)

    @property
    def is_merged(self) -> bool:
        return _head_bytes(self) > _PREFIX_BYTES

    def _has(self, flag: int) -> bool:
        return max(0, _low_flags(self)) & flag != 0

    @property
    def first_us(self) -> int:
        """The time of its first message."""
        return self._times()[0]

    @property
    def earliest_us(self) -> int:
        """The lowest of its messages' times."""
        return self._times()[1]

    def disorder_after(self, newest_us: int) -> int:
        """The most by which a message of it is older than an earlier one, or than `newest_us`."""
        _, earliest_us, disorder_us = self._times()
        return max(disorder_us, newest_us - earliest_us)

    def _times(self) -> tuple[int, int, int]:
        if _head_bytes(self) > _PREFIX_BYTES:
            return _TIMES.unpack_from(self.body, _PREFIX_BYTES)
        return self.timestamp_us, self.timestamp_us, 0

    @property
    def unpacked_bytes(self) -> int:
        """The size of its body without compression."""
        if self._has(_COMPRESSED) and len(self.body) >= (at := _head_bytes(self)) + _UNPACKED.size:
            return int(_UNPACKED.unpack_from(self.body, at)[0])
        return len(self.body)

    @property
    def weight(self) -> int:
        """About how many bytes it takes in a store."""
        return len(self.body) + _FRAME_OVERHEAD_BYTES

    def identity(self) -> str:
        """The same for a frame and its retry, until it is merged. Different for any other."""
        return xxhash.xxh3_128_hexdigest(self.body, self.timestamp_us % 2**64)


def _low_flags(frame: Frame) -> int:
    """The first byte of its flags, or -1 for a plain body."""
    if type(frame.body) is bytes:  # compiled, this is read without a call
        data = frame.body
        return data[1] if len(data) > _PREFIX_BYTES and data[0] == _MARK else -1
    return frame.body[1] if len(frame.body) > _PREFIX_BYTES and frame.body[0] == _MARK else -1


def _head_bytes(frame: Frame) -> int:
    """Of a body with flags: where its prefix and times end."""
    merged = max(0, _low_flags(frame)) & _MERGED and len(frame.body) >= HEAD_BYTES
    return HEAD_BYTES if merged else _PREFIX_BYTES


@analysed
class _Small(msgspec.Struct, array_like=True, gc=False):
    """`convert` remembers how to check a Struct, but would study a bare list's type each time."""

    contents: list[Annotated[bytes, msgspec.Meta(max_length=_SMALL_BYTES)]]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Body).decode
_decode_extended = msgspec.msgpack.Decoder(ExtendedBody).decode
_decode_merged = msgspec.msgpack.Decoder(MergedBody).decode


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


def encode_merged(
    body: ExtendedBody, senders: list[str], times: list[int], timestamp_us: int | None = None
) -> tuple[bytes, int]:
    """A merged frame's body and its time, which by default is the highest of `times`."""
    earliest_us = newest_us = times[0]
    disorder_us = 0
    for time_us in times:
        earliest_us, newest_us = min(earliest_us, time_us), max(newest_us, time_us)
        disorder_us = max(disorder_us, newest_us - time_us)
    if timestamp_us is not None:
        newest_us = timestamp_us
    columns: tuple[Any, ...] = msgspec.structs.astuple(body)
    made = MergedBody(senders[0], *columns[1:_EXTENDED_COLUMNS])
    made.ages = packed.pack([newest_us - time_us for time_us in times], newest_us - earliest_us)
    if senders[0] != senders[-1] or senders.count(senders[0]) < len(senders):
        numbers: dict[str, int] = {}
        column = [numbers.setdefault(sender, len(numbers)) for sender in senders]
        made.sender_numbers = packed.pack(column, len(numbers) - 1)
        made.other_senders = tuple(numbers)[1:]
    head = _PREFIX.pack(FLAGGED, made.flags() | _MERGED, len(times))
    return head + _TIMES.pack(times[0], earliest_us, disorder_us) + _encode(made), newest_us


def compressed(frame: Frame) -> Frame:
    """The same messages in a compressed body, or the frame itself if that would be no smaller."""
    data, flags, times = memoryview(frame.body), 0, b""
    if frame.has_flags:
        flags, at = _PREFIX.unpack_from(data)[1], _head_bytes(frame)
        data, times = data[at:], bytes(data[_PREFIX_BYTES:at])
    if len(data) <= _NEVER_SHRINKS_BYTES:
        return frame
    head = _PREFIX.pack(FLAGGED, flags | _COMPRESSED, frame.count) + times
    body = head + _UNPACKED.pack(len(data)) + compression.compress(data)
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
    return _part(frame, body, indexes, range(frame.position, frame.end), frame.timestamp_us)


def from_position(frame: Frame, position: int) -> Frame:
    """The frame without its positions before `position`, which is before its end."""
    if position <= frame.position:
        return frame
    if not frame.body:
        return Frame(frame.end - position, frame.timestamp_us, b"", position)
    body = decode_body(frame)
    first = bisect.bisect_left(offsets_of(frame, body), position)
    times, timestamp_us = times_of(frame.timestamp_us, body), frame.timestamp_us
    if len(times) - first == frame.end - position and timestamp_us in times[:first]:
        timestamp_us = max(times[first:])  # a hole's time is not known, and may be the highest
    return _part(frame, body, range(first, len(times)), range(position, frame.end), timestamp_us)


def before_position(frame: Frame, position: int) -> Frame:
    """The frame without its positions from `position` on, which is after its start."""
    if position >= frame.end:
        return frame
    if not frame.body:
        return Frame(position - frame.position, frame.timestamp_us, b"", frame.position)
    body = decode_body(frame)
    count = bisect.bisect_left(offsets_of(frame, body), position)
    timestamp_us = max(times_of(frame.timestamp_us, body)[:count], default=frame.earliest_us)
    return _part(frame, body, range(count), range(frame.position, position), timestamp_us)


def _part(
    frame: Frame, body: Body, indexes: Sequence[int], span: range, timestamp_us: int
) -> Frame:
    """A frame that has these of its messages, and holes in the rest of `span`."""
    if not indexes:
        return empty_frame(span.start, len(span), timestamp_us)

    def pick(column: Sequence[Any]) -> list[Any]:
        return [column[index] for index in indexes]

    columns: tuple[Any, ...] = msgspec.structs.astuple(body)[:_EXTENDED_COLUMNS]
    kept = ExtendedBody(*[pick(each) if type(each) is list else each for each in columns])  # type: ignore[arg-type]
    kept.ids, kept.id_step = pick(ids_of(body)), 1
    distances = [offset - span.start for offset in pick(offsets_of(frame, body))]
    kept.offsets = distances if len(indexes) < len(span) else None
    kept.tombstones = kept.tombstones if any(kept.tombstones or ()) else None
    if frame.is_merged:
        senders, times = pick(senders_of(body)), pick(times_of(frame.timestamp_us, body))
        data: bytes | memoryview = encode_merged(kept, senders, times, timestamp_us)[0]
    else:
        plain = msgspec.structs.astuple(kept)[:_PLAIN_COLUMNS]
        data = encode_frame(kept if kept.flags() else Body(*plain), 0).body
    made = Frame(len(span), timestamp_us, data, span.start)
    return compressed(made) if frame.is_compressed else made


def first_reaching(frame: Frame, timestamp_us: int) -> int:
    """The position from which a seek to that time reads the frame.

    In a merged frame it is that of the first message at or after the time, or else the frame's end.
    """
    if not frame.is_merged or frame.first_us >= timestamp_us:
        return frame.position
    body = decode_body(frame)
    rows = zip(offsets_of(frame, body), times_of(frame.timestamp_us, body), strict=True)
    return next((offset for offset, time_us in rows if time_us >= timestamp_us), frame.end)


def only(body: Body, index: int) -> Body:
    """The body of one of its messages alone. Its time still counts from the frame's."""
    columns: list[Any] = [
        column[index : index + 1] if type(column) is list else column
        for column in msgspec.structs.astuple(body)
    ]
    alone = type(body)(*columns)
    alone.sender, alone.ids = sender_of(body, index), id_of(body, index)
    if isinstance(alone, ExtendedBody):
        alone.offsets = None
    if isinstance(alone, MergedBody):
        age_us = -time_of(0, body, index)
        alone.ages = packed.pack([age_us], age_us)
        alone.sender_numbers, alone.other_senders = None, ()
    return alone


def offsets_of(frame: Frame, body: Body) -> Sequence[int]:
    if isinstance(body, ExtendedBody) and body.offsets is not None:
        return [frame.position + distance for distance in body.offsets]
    return range(frame.position, frame.position + frame.span)


def keys_of(body: Body) -> Sequence[bytes | None]:
    return body.keys if isinstance(body.keys, list) else [body.keys] * len(body.contents)


def id_of(body: Body, index: int) -> int:
    return body.ids[index] if isinstance(body.ids, list) else body.ids + index * body.id_step


def ids_of(body: Body) -> Sequence[int]:
    first, step, count = body.ids, body.id_step, len(body.contents)
    if isinstance(first, list):
        return first
    return range(first, first + count * step, step) if step else [first] * count


def time_of(frame_timestamp_us: int, body: Body, index: int) -> int:
    if type(body) is MergedBody and body.ages:
        return frame_timestamp_us - packed.number_at(body.ages, index)
    return frame_timestamp_us


def times_of(frame_timestamp_us: int, body: Body) -> list[int]:
    if type(body) is MergedBody and body.ages:
        return [frame_timestamp_us - age_us for age_us in packed.unpack(body.ages)]
    return [frame_timestamp_us] * len(body.contents)


def event_times_of(frame_timestamp_us: int, body: Body) -> list[int]:
    times = times_of(frame_timestamp_us, body)
    if isinstance(body, ExtendedBody) and body.event_times:
        pairs = zip(body.event_times, times, strict=True)
        return [time_us if given is None else given for given, time_us in pairs]
    return times


def sender_of(body: Body, index: int) -> str:
    if type(body) is MergedBody and body.sender_numbers:
        number = packed.number_at(body.sender_numbers, index)
        return body.other_senders[number - 1] if number else body.sender
    return body.sender


def senders_of(body: Body) -> list[str]:
    if type(body) is MergedBody and body.sender_numbers:
        table = body.sender, *body.other_senders
        return [table[number] for number in packed.unpack(body.sender_numbers)]
    return [body.sender] * len(body.contents)


def decode_body(frame: Frame) -> Body:
    """Raises `CorruptionError`, or `UnsupportedFormatError` for a sound frame of a newer kind."""
    data, count = frame.body, frame.span
    if _low_flags(frame) >= 0:
        return _decode_flagged(frame)
    try:
        body = _decode(data)
    except _UNDECODABLE as error:
        raise _refusal(frame, data, Body) from error
    for column in (body.contents, body.ids, body.keys, body.headers):
        if type(column) is list and len(column) != count:
            raise CorruptionError(f"{_name(frame)} has a wrong count")
    return body


def _decode_flagged(frame: Frame) -> Body:
    _, flags, count = _PREFIX.unpack_from(frame.body)
    if unknown := flags & ~_KNOWN_FLAGS:
        raise unsupported(_name(frame), f"the flags {unknown:#x}")
    data: bytes | memoryview = memoryview(frame.body)[_head_bytes(frame) :]
    if flags & _COMPRESSED:
        data, flags = _decompressed(frame, data), flags & ~_COMPRESSED
        if not flags and count == frame.span and data[0] != FLAGGED:
            return decode_body(Frame(count, 0, data, frame.position))
    merged = frame.is_merged
    try:
        body = _decode_merged(data) if merged else _decode_extended(data)
    except _UNDECODABLE as error:
        raise _refusal(frame, data, MergedBody if merged else ExtendedBody) from error
    if flags != body.flags() | _MERGED * merged or not _fills_span(body.offsets, count, frame.span):
        raise CorruptionError(f"{_name(frame)} is invalid")
    for column in msgspec.structs.astuple(body):
        if type(column) is list and len(column) != count:
            raise CorruptionError(f"{_name(frame)} has a wrong count")
    if isinstance(body, MergedBody) and not _has_sound_origins(body, count):
        raise CorruptionError(f"{_name(frame)} has invalid senders or times")
    return body


def _has_sound_origins(body: MergedBody, count: int) -> bool:
    ages, numbers = body.ages, body.sender_numbers
    if not count or not (ages is None or packed.has_length(ages, count)):
        return False
    return numbers is None or (
        packed.has_length(numbers, count) and max(packed.unpack(numbers)) <= len(body.other_senders)
    )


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
