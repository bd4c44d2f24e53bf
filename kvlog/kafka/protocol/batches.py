"""Record batches of Kafka's message format 2."""

import struct
from typing import Any

import attrs
import google_crc32c

from kvlog.kafka.protocol.compression import decompress
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.records import ITEM_BYTES, RecordReader, RecordWriter
from kvlog_readers.messages import Batch, origins_of
from kvlog_store.format.frames import ExtendedBody

_FRONT = struct.Struct(">qiibI")  # base offset, length, leader epoch, magic, checksum of the rest
_REST = struct.Struct(">hiqqqhii")
"""Attributes, last offset delta, base and latest time, producer id, epoch, sequence and count."""
_HEADER_BYTES = _FRONT.size + _REST.size
_BEFORE_LENGTH_BYTES = 12
_MAGIC_AT, _MAGIC = 16, 2
_CODEC_BITS, _TRANSACTION_BITS, _CONTROL_BIT = 0x07, 0x30, 0x20
_MOST_DELTA = 2**31 - 1
_COMMIT_MARKER = bytes([32, 0, 0, 0, 8, 0, 0, 0, 1, 12, 0, 0, 0, 0, 0, 0, 0])
"""A record whose key says that a transaction is committed, and whose value is all zeros."""

OLD_FORMATS = "kvlog lacks the message formats before Kafka 0.11; set the client's version to 2.4"
NO_TRANSACTIONS = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, "kvlog has no Kafka transactions"
"""Clients try again after most other errors."""


@attrs.frozen(kw_only=True)
class ProducedBatch:
    producer_id: int
    """Negative unless the producer is idempotent."""
    epoch: int
    sequence: int
    body: ExtendedBody
    size: int
    """Unpacked, and with `ITEM_BYTES` for each record and header."""


@attrs.define
class Allowance:
    """How many more bytes a request may unpack. Batches that are refused use it up too."""

    left: int


def decode_batch(data: bytes, allowance: Allowance) -> ProducedBatch:
    """The one batch that a request has for a partition. Raises `KafkaError`."""
    if len(data) > _MAGIC_AT and data[_MAGIC_AT] != _MAGIC:
        raise KafkaError(Code.UNSUPPORTED_FOR_MESSAGE_FORMAT, OLD_FORMATS)
    if len(data) < _HEADER_BYTES:
        raise KafkaError(Code.INVALID_RECORD, "the batch is cut short")
    _, length, _, _, checksum = _FRONT.unpack_from(data)
    if length != len(data) - _BEFORE_LENGTH_BYTES:
        raise KafkaError(Code.INVALID_RECORD, "a partition's records must be exactly one batch")
    if checksum != google_crc32c.value(data[_FRONT.size :]):
        raise KafkaError(Code.CORRUPT_MESSAGE, "the batch's checksum is wrong")
    attributes, last, base_ms, _, producer_id, epoch, sequence, count = _REST.unpack_from(
        data, _FRONT.size
    )
    if attributes & _TRANSACTION_BITS:
        raise KafkaError(*NO_TRANSACTIONS)
    if last != count - 1 or (producer_id >= 0 and min(epoch, sequence) < 0):
        raise KafkaError(Code.INVALID_RECORD, "the batch's header is invalid")
    start, most_bytes = _HEADER_BYTES, max(0, allowance.left)
    if codec := attributes & _CODEC_BITS:
        try:
            data, start = decompress(codec, memoryview(data)[start:], most_bytes), 0
        except KafkaError:
            allowance.left = 0  # nothing tells how far it came
            raise
    most_items = (most_bytes - len(data)) // ITEM_BYTES
    reader = RecordReader(data, start, most_items)
    try:
        body = reader.read(count, base_ms)
    finally:
        size = len(data) + (most_items - reader.items_left) * ITEM_BYTES
        allowance.left -= size
    return ProducedBatch(
        producer_id=producer_id, epoch=epoch, sequence=sequence, body=body, size=size
    )


def encode_batch(messages: Batch[Any], room: int) -> tuple[bytes, int]:
    """A batch of the first messages, and their count. It passes `room` only if it has just one."""
    writer, offsets = RecordWriter(), messages.offsets
    count = writer.write(messages.contents, origins_of(messages), offsets, room - _HEADER_BYTES)
    last = offsets[count - 1] - offsets[0]
    rest = _REST.pack(0, last, writer.base_ms, writer.latest_ms, -1, -1, -1, count)
    return _sealed(offsets[0], rest + writer.data), count


def control_batch(first: int, last: int, *, marker_at_end: bool) -> bytes:
    """One that moves a consumer past these offsets, as the end of a transaction would."""
    base = last if marker_at_end else first - 1
    span = min(last - base, _MOST_DELTA)
    return _sealed(base, _REST.pack(_CONTROL_BIT, span, -1, -1, -1, -1, -1, 1) + _COMMIT_MARKER)


def _sealed(base_offset: int, rest: bytes) -> bytes:
    length = _FRONT.size + len(rest) - _BEFORE_LENGTH_BYTES
    return _FRONT.pack(base_offset, length, -1, _MAGIC, google_crc32c.value(rest)) + rest
