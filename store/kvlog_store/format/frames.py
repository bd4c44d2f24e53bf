"""Frames: messages of one sender, stored together in one lane. Pure functions, no I/O.

A store treats a frame's body as opaque bytes, and adds a position and a checksum of its own.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import xxhash

from kvlog_store.errors import CorruptionError

FORMAT_VERSION = 1
# Every store takes a body of this size: a full send buffer plus the largest message.
MAX_BODY_BYTES = 128 * 1024 * 1024
_FRAME_OVERHEAD_BYTES = 64
_SMALL_BYTES = 512


class Body(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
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


class Frame(msgspec.Struct, gc=False):
    span: int
    timestamp_us: int
    body: bytes | memoryview
    position: int = 0
    """That of the first message. A store sets it when reading, and ignores it when appending."""

    @property
    def end(self) -> int:
        return self.position + self.span

    @property
    def weight(self) -> int:
        """About how many bytes it takes in a store."""
        return len(self.body) + _FRAME_OVERHEAD_BYTES

    def identity(self) -> str:
        """The same for a frame and its retry or copy, and different for any other frame."""
        return xxhash.xxh3_128_hexdigest(self.body, self.timestamp_us % 2**64)


class _Small(msgspec.Struct, array_like=True, gc=False):
    """`convert` remembers how to check a Struct, but would study a bare list's type each time."""

    contents: list[Annotated[bytes, msgspec.Meta(max_length=_SMALL_BYTES)]]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Body).decode


def encode_small(contents: Sequence[object]) -> tuple[list[bytes], bytes] | None:
    """A private copy of `contents` and its encoding, or None unless all are small and bytes-like.

    Checking, measuring and encoding them this way takes half the time of `type` and `len`.
    """
    try:
        checked = msgspec.convert((contents,), _Small, builtin_types=(bytes,)).contents
    except (msgspec.ValidationError, ValueError, BufferError):
        return None
    return checked, _encode(checked)


def encode_frame(body: Body, timestamp_us: int, contents: bytes | None = None) -> Frame:
    """Give `contents` if `encode_small` has encoded them. The body is then of no further use."""
    count = len(body.contents)
    if contents:
        body.contents = msgspec.Raw(contents)  # type: ignore[assignment]
    return Frame(count, timestamp_us, _encode(body))


def decode_body(frame: Frame) -> Body:
    try:
        body = _decode(frame.body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptionError(f"the frame at position {frame.position} is invalid") from error
    for column in (body.contents, body.ids, body.keys, body.headers):
        if type(column) is list and len(column) != frame.span:
            raise CorruptionError(f"the frame at position {frame.position} has a wrong count")
    return body


# A key's partition is this hash modulo the number of partitions. Stored logs depend on it.
hash_key = xxhash.xxh3_64_intdigest
