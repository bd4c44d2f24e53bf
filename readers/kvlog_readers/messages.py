"""Messages and batches: thin views on the frames that they came from."""

import bisect
import datetime
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

import msgspec

from kvlog_store.clock import from_us
from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Body, ExtendedBody, Frame, RawHeaders
from kvlog_store.records import Branch

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=bytes)
else:
    T = TypeVar("T")

_SHOWN_BYTES = 60


class Codec(Protocol[T]):
    """Turns a log's values into contents and back."""

    def encode(self, value: T, /) -> bytes: ...

    def decode(self, content: bytes, /) -> T: ...


class LogTag(msgspec.Struct, frozen=True, gc=False):
    """Says which log a message or cursor belongs to."""

    shape: int
    """A hash of the log's name, partitions and buckets."""
    id: bytes | None
    """The start of the log's id. A log of format 1 has none."""


class LaneContext(msgspec.Struct, frozen=True, gc=False):
    """What a lane's messages share."""

    log: LogTag | None
    lane: int
    partition: int
    bucket: int
    codec: Codec[Any] | None
    branches: Sequence[Branch] = ()
    """The log's own list, since a standby may branch while it is read."""
    epoch: int = 0
    """That at which their reader began, for a cursor."""


class Origin:
    """What a frame's messages share."""

    __slots__ = ("attempt", "body", "context", "keys", "position", "timestamp_us", "values")

    def __init__(
        self,
        body: Body,
        timestamp_us: int,
        position: int,
        context: LaneContext,
        values: dict[int | None, Any] | None = None,
        attempt: int = 1,
    ) -> None:
        self.attempt = attempt
        self.body = body
        """Without its contents, so that one message that is kept does not keep the others."""
        self.keys: list[bytes | None] | None = None
        """A short cut to the body's keys, once it is known to have one for each offset."""
        self.timestamp_us = timestamp_us
        """The frame's. `timestamp_us_of` gives a message's."""
        self.position = position
        self.context = context
        self.values = values

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.body, self.timestamp_us, self.position, self.context, self.values
        return Origin, (*fields, self.attempt)


def origin_of_frame(frame: Frame, body: Body, context: LaneContext) -> Origin:
    origin = Origin.__new__(Origin)  # compiled, this makes no Python integers
    origin.body, origin.context, origin.keys, origin.values = body, context, None, None
    origin.timestamp_us, origin.position, origin.attempt = frame.timestamp_us, frame.position, 1
    return origin


def _key_of(message: "Message[Any]") -> bytes | None:
    origin = message._origin  # noqa: SLF001
    if origin.keys is not None:
        offset = message.offset or 0
        return origin.keys[offset - origin.position]
    body = origin.body
    if not isinstance(keys := body.keys, list):
        return keys
    if not (isinstance(body, ExtendedBody) and body.offsets):
        origin.keys = keys
    return keys[_index_of(message, origin)]


class Message(msgspec.Struct, Generic[T], frozen=True, eq=False, gc=False):
    """One message of a log. Read-only, and equal by value."""

    content: bytes
    _origin: Origin
    offset: int | None
    """Its place in its lane, or None for a message that is only staged in an outbox."""

    @property
    def value(self) -> T:
        """The content as the log's codec decodes it, or else itself. None for a tombstone."""
        origin = self._origin
        if type(origin.body) is not Body and self.deleted:
            return None  # type: ignore[return-value]
        if (codec := origin.context.codec) is None:
            return self.content  # type: ignore[return-value]
        if origin.values is None:
            origin.values = {}
        if self.offset not in origin.values:
            origin.values[self.offset] = codec.decode(self.content)
        value: T = origin.values[self.offset]
        return value

    if TYPE_CHECKING:

        @property
        def key(self) -> bytes | None: ...

    else:
        key = property(_key_of)  # a method could have no C types

    @property
    def headers(self) -> Mapping[str, str]:
        """Of raw headers: each name's last value as UTF-8, and nothing for a value of None."""
        if (pairs := self._extra("raw_headers")) is not None:
            return text_headers(pairs)
        column = self._origin.body.headers
        return dict((column and column[self._index()]) or {})

    @property
    def raw_headers(self) -> RawHeaders:
        """The headers in order, with repeats, and their values as bytes or None."""
        if (pairs := self._extra("raw_headers")) is not None:
            return list(pairs)
        return [(name, value.encode()) for name, value in self.headers.items()]

    @property
    def timestamp(self) -> datetime.datetime:
        """When it was stored, in UTC."""
        return from_us(timestamp_us_of(self))

    @property
    def event_time(self) -> datetime.datetime:
        """The time that its sender gave it, or else `timestamp`."""
        given = self._extra("event_times")
        return from_us(timestamp_us_of(self) if given is None else given)

    @property
    def deliver_at(self) -> datetime.datetime | None:
        """The time for which its sender has scheduled it, in UTC."""
        given = self._extra("delivery_times")
        return None if given is None else from_us(given)

    @property
    def attempt(self) -> int:
        """1, plus the number of times that its marker's readers have failed on it."""
        return self._origin.attempt

    @property
    def deleted(self) -> bool:
        """Whether it is a tombstone, which says that its key is gone."""
        return bool(self._extra("tombstones"))

    @property
    def sender_id(self) -> str:
        return _sender_of(self, self._origin)

    @property
    def id(self) -> int:
        """With `sender_id`, this names the message for good."""
        return _id_of(self, self._origin)

    @property
    def lane(self) -> int:
        """`partition * buckets + bucket`."""
        return self._origin.context.lane

    @property
    def partition(self) -> int:
        return self._origin.context.partition

    @property
    def bucket(self) -> int:
        return self._origin.context.bucket

    def _index(self) -> int:
        return _index_of(self, self._origin)

    def _extra(self, column: str) -> Any:
        values = getattr(self._origin.body, column, None)
        return None if values is None else values[self._index()]

    def _fields(self) -> tuple[Any, ...]:
        identity = self.sender_id, self.id, timestamp_us_of(self), self.lane, self.offset
        headers = self._extra("raw_headers") or self.headers
        times = self.event_time, self.deliver_at
        return self.content, self.key, headers, *times, self.deleted, *identity

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return self._fields() == other._fields()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.sender_id, self.id))

    def __reduce__(self) -> tuple[Any, ...]:
        origin = self._origin
        body = framing.only(origin.body, self._index())
        alone = Origin(
            body, origin.timestamp_us, self.offset or 0, origin.context, None, origin.attempt
        )
        return Message, (self.content, alone, self.offset)

    def __repr__(self) -> str:
        more = f"... ({len(self.content)} bytes)" if len(self.content) > _SHOWN_BYTES else ""
        extras = f", headers={self.headers!r}" if self.headers else ""
        extras += ", deleted=True" if self.deleted else ""
        return (
            f"Message({self.content[:_SHOWN_BYTES]!r}{more}, key={self.key!r}{extras}, "
            f"timestamp={self.timestamp.isoformat()}, sender_id={self.sender_id!r}, "
            f"id={self.id}, partition={self.partition}, bucket={self.bucket}, offset={self.offset})"
        )

    __rich_repr__ = None  # type: ignore[assignment]  # a Struct's would show the private fields


# These stand outside the class so that a .pxd can give them types.


def _index_of(message: Message[Any], origin: Origin) -> int:
    body, offset = origin.body, message.offset or 0
    distance = offset - origin.position
    if type(body) is not Body and isinstance(body, ExtendedBody) and body.offsets:
        return bisect.bisect_left(body.offsets, distance)
    return distance


def _id_of(message: Message[Any], origin: Origin) -> int:
    return framing.id_of(origin.body, _index_of(message, origin))


def _timestamp_of(message: Message[Any], origin: Origin) -> int:
    if type(origin.body) is Body:
        return origin.timestamp_us
    return framing.time_of(origin.timestamp_us, origin.body, _index_of(message, origin))


def _sender_of(message: Message[Any], origin: Origin) -> str:
    if type(origin.body) is Body:
        return origin.body.sender
    return framing.sender_of(origin.body, _index_of(message, origin))


class Batch(Sequence[Message[T]]):
    """Messages that follow each other in one lane."""

    __slots__ = ("_origins", "contents", "offsets")

    def __init__(
        self, contents: list[bytes], origins: list[Origin], offsets: Sequence[int]
    ) -> None:
        self.contents = contents
        """The messages' contents. Using only this builds no `Message`."""
        self.offsets = offsets
        self._origins = origins

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Message[T]]:
        return map(Message, self.contents, self._origins, self.offsets)

    @overload
    def __getitem__(self, index: int) -> Message[T]: ...

    @overload
    def __getitem__(self, index: slice) -> "Batch[T]": ...

    def __getitem__(self, index: int | slice) -> "Message[T] | Batch[T]":
        if isinstance(index, slice):
            return Batch(self.contents[index], self._origins[index], self.offsets[index])
        return Message(self.contents[index], self._origins[index], self.offsets[index])

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} messages>"


# For kvlog's other modules. Methods for these would be public.


def origin_of(message: Message[Any]) -> Origin:
    return message._origin  # noqa: SLF001


def origins_of(batch: Batch[Any]) -> list[Origin]:
    return batch._origins  # noqa: SLF001


def index_at(origin: Origin, offset: int) -> int:
    """Where the message at that offset is in its frame's columns."""
    return _index_of(Message(b"", origin, offset), origin)


def text_headers(pairs: RawHeaders) -> dict[str, str]:
    last = dict(pairs).items()
    return {name: raw.decode(errors="replace") for name, raw in last if raw is not None}


def given_event_time_us(message: Message[Any]) -> int | None:
    return message._extra("event_times")  # type: ignore[no-any-return]  # noqa: SLF001


def delivery_us_of(message: Message[Any]) -> int:
    """0 unless it is scheduled."""
    return message._extra("delivery_times") or 0  # noqa: SLF001


def timestamp_us_of(message: Message[Any]) -> int:
    return _timestamp_of(message, message._origin)  # noqa: SLF001


def sort_key(message: Message[Any]) -> tuple[int, str, int]:
    """Where `read` puts a message among those of other lanes."""
    origin = message._origin  # noqa: SLF001
    return _timestamp_of(message, origin), _sender_of(message, origin), _id_of(message, origin)


def ranked(message: Message[Any], rank: int) -> tuple[int, str, int, int, Message[Any]]:
    """The message behind its `sort_key` and a number that settles ties."""
    time_us, sender, number = sort_key(message)
    return time_us, sender, number, rank, message


def undecoded_message(message: Message[Any]) -> Message[Any]:
    if (origin := message._origin).context.codec is None:  # noqa: SLF001
        return message
    return undecoded(Batch([message.content], [origin], [message.offset or 0]), origin.attempt)[0]


def undecoded(batch: Batch[Any], attempt: int) -> Batch[Any]:
    """The same messages, whose values will be decoded anew."""
    origins: list[Origin] = []
    for _, run in itertools.groupby(batch._origins, id):  # noqa: SLF001
        same = list(run)
        old = same[0]
        new = Origin(old.body, old.timestamp_us, old.position, old.context, None, attempt)
        origins += [new] * len(same)
    return Batch(batch.contents[:], origins, batch.offsets)
