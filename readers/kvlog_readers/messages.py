"""Messages and batches: thin views on the frames that they came from."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

import msgspec

from kvlog_store.clock import from_us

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


class Origin(msgspec.Struct, gc=False):
    """What a frame's messages share. It leaves out their contents, so one message that is kept
    does not keep the others."""

    sender: str
    ids: int | list[int]
    id_step: int
    keys: bytes | list[bytes | None] | None
    headers: list[dict[str, str] | None] | None
    timestamp_us: int
    partition: int
    bucket: int
    position: int
    codec: Codec[Any] | None
    values: dict[int, Any] | None = None


class Message(msgspec.Struct, Generic[T], frozen=True, eq=False, gc=False):
    """One message of a log. Read-only, and equal by value."""

    content: bytes
    _origin: Origin
    _position: int

    @property
    def value(self) -> T:
        """The content as the log's codec decodes it; with no codec, the content itself."""
        origin = self._origin
        if origin.codec is None:
            return self.content  # type: ignore[return-value]
        if origin.values is None:
            origin.values = {}
        if self._position not in origin.values:
            origin.values[self._position] = origin.codec.decode(self.content)
        value: T = origin.values[self._position]
        return value

    @property
    def key(self) -> bytes | None:
        keys = self._origin.keys
        return keys[self._position - self._origin.position] if isinstance(keys, list) else keys

    @property
    def headers(self) -> Mapping[str, str]:
        headers = self._origin.headers
        return dict((headers and headers[self._position - self._origin.position]) or {})

    @property
    def timestamp(self) -> datetime.datetime:
        """When it was stored, in UTC."""
        return from_us(self._origin.timestamp_us)

    @property
    def sender_id(self) -> str:
        return self._origin.sender

    @property
    def id(self) -> int:
        """With `sender_id`, this names the message for good."""
        origin = self._origin
        index = self._position - origin.position
        ids = origin.ids
        return ids[index] if isinstance(ids, list) else ids + index * origin.id_step

    @property
    def partition(self) -> int:
        return self._origin.partition

    @property
    def bucket(self) -> int:
        return self._origin.bucket

    def _fields(self) -> tuple[Any, ...]:
        origin = self._origin
        where = origin.timestamp_us, origin.partition, origin.bucket
        return self.content, self.key, self.headers, origin.sender, self.id, *where

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return self._fields() == other._fields()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.sender_id, self.id))

    def __reduce__(self) -> tuple[Any, ...]:
        return single_message, (*self._fields(), self._origin.codec)

    def __repr__(self) -> str:
        more = f"... ({len(self.content)} bytes)" if len(self.content) > _SHOWN_BYTES else ""
        headers = f", headers={self.headers!r}" if self.headers else ""
        return (
            f"Message({self.content[:_SHOWN_BYTES]!r}{more}, key={self.key!r}{headers}, "
            f"timestamp={self.timestamp.isoformat()}, sender_id={self.sender_id!r}, "
            f"id={self.id}, partition={self.partition}, bucket={self.bucket})"
        )

    __rich_repr__ = None  # type: ignore[assignment]  # a Struct's would show the private fields


def single_message(
    content: bytes,
    key: bytes | None,
    headers: dict[str, str] | None,
    sender: str,
    message_id: int,
    timestamp_us: int,
    partition: int,
    bucket: int,
    codec: Codec[Any] | None,
) -> Message[Any]:
    origin = Origin(
        sender, message_id, 1, key, [headers], timestamp_us, partition, bucket, 0, codec
    )
    return Message(content, origin, 0)


class Batch(Sequence[Message[T]]):
    """Messages that follow each other in one lane."""

    __slots__ = ("_origins", "_positions", "contents")

    def __init__(self, contents: list[bytes], origins: list[Origin], positions: range) -> None:
        self.contents = contents
        """The messages' contents. Using only this builds no `Message`."""
        self._origins = origins
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Message[T]]:
        return map(Message, self.contents, self._origins, self._positions)

    @overload
    def __getitem__(self, index: int) -> Message[T]: ...

    @overload
    def __getitem__(self, index: slice) -> "Batch[T]": ...

    def __getitem__(self, index: int | slice) -> "Message[T] | Batch[T]":
        if isinstance(index, slice):
            return Batch(self.contents[index], self._origins[index], self._positions[index])
        return Message(self.contents[index], self._origins[index], self._positions[index])

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} messages>"
