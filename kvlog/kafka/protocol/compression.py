"""Unpacks Kafka's four compressions, and never more than a given size."""

import struct

import cramjam

from kvlog.kafka.protocol.errors import Code, KafkaError

_SNAPPY = 2
_STREAMS = {1: cramjam.gzip, 3: cramjam.lz4, 4: cramjam.zstd}
_XERIAL_MAGIC = b"\x82SNAPPY\0"
"""Java's snappy library writes this, two versions, and then blocks that each have a length."""
_XERIAL_HEADER_BYTES = 16
_LEAST_BLOCK_BYTES, _SPARE_BYTES = 256, 4096
"""Clients' blocks have 1 KiB or more. Millions of empty ones would take seconds."""
_LENGTH = struct.Struct(">I")


def decompress(codec: int, data: memoryview, most_bytes: int) -> bytes:
    try:
        if codec == _SNAPPY:
            return _unsnappy(data, most_bytes)
        if codec not in _STREAMS:
            raise KafkaError(Code.UNSUPPORTED_COMPRESSION_TYPE, f"there is no compression {codec}")
        return bytes(_STREAMS[codec].decompress(data, max_output_size=most_bytes))
    except cramjam.OutputLimitExceededError:
        raise KafkaError(Code.MESSAGE_TOO_LARGE, "the request is too large when unpacked") from None
    except (cramjam.DecompressionError, struct.error):
        raise KafkaError(Code.INVALID_RECORD, "the batch cannot be decompressed") from None


def _unsnappy(data: memoryview, most_bytes: int) -> bytes:
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return bytes(cramjam.snappy.decompress_raw(data, max_output_size=most_bytes))
    unpacked, at, blocks = bytearray(), _XERIAL_HEADER_BYTES, 0
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        blocks += 1
        if blocks * _LEAST_BLOCK_BYTES > len(unpacked) + _SPARE_BYTES:
            raise KafkaError(Code.INVALID_RECORD, "the batch's snappy blocks are too small")
        room = most_bytes - len(unpacked)
        unpacked += memoryview(cramjam.snappy.decompress_raw(data[start:at], max_output_size=room))
    return bytes(unpacked)
