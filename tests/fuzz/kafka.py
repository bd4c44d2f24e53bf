"""Targets for the Kafka server's decoders."""

import contextlib
import functools
import struct

import cramjam
import google_crc32c

from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.batches import Allowance, decode_batch, encode_batch
from kvlog.kafka.protocol.errors import KafkaError, ProtocolError
from kvlog.kafka.protocol.schema import Input, Schema
from kvlog_readers.messages import Batch, LaneContext, Origin
from kvlog_store.format.frames import ExtendedBody, decode_body, encode_frame
from tests.fuzz.registry import target

ALLOWED_BYTES = 2**20
TAGS = b"\2\0\1a\x80\1\0"
BODY = ExtendedBody(
    "",
    0,
    [b"value" * 30, b"", b""],
    [b"key", None, b""],
    raw_headers=[None, [("a", b"1"), ("a", None)], None],
    event_times=[1_700_000_000_000_000, -1000, 0],
    tombstones=[False, True, False],
)


def batch_of(body):
    count, origin = len(body.contents), Origin(body, 0, 0, LaneContext(None, 0, 0, 0, None))
    return encode_batch(Batch(body.contents, [origin] * count, range(count)), 2**30)[0]


def batch_seeds():
    """Each lacks the front, which has the length and the checksum."""
    head, records = batch_of(BODY)[21:61], batch_of(BODY)[61:]
    snappy = bytes(cramjam.snappy.compress_raw(records))
    packed = [
        (0, records),
        (1, cramjam.gzip.compress(records)),
        (2, snappy),
        (2, b"\x82SNAPPY\0" + struct.pack(">iii", 1, 1, len(snappy)) + snappy),
        (3, cramjam.lz4.compress(records)),
        (4, cramjam.zstd.compress(records)),
    ]
    return [bytes([0, codec]) + head[2:] + bytes(data) for codec, data in packed]


def sealed(data):
    return struct.pack(">qiibI", 0, len(data) + 9, 0, 2, google_crc32c.value(data)) + data


@target(batch_seeds)
def kafka_batches(data):
    """What is accepted can be stored, and comes back the same."""
    for candidate in data, sealed(data):
        with contextlib.suppress(KafkaError):
            batch = decode_batch(candidate, Allowance(ALLOWED_BYTES))
            assert batch.size <= ALLOWED_BYTES
            stored = decode_body(encode_frame(batch.body, 0))
            try:
                assert decode_batch(batch_of(stored), Allowance(2**30)).body == batch.body
            except KafkaError as error:
                raise AssertionError from error


def sample(schema):
    def value(field):
        if isinstance(field.kind, Schema):
            return sample(field.kind)
        return {"string": "t", "bytes": batch_of(BODY), "uuid": bytes(16)}.get(field.kind, 1)

    return {f.name: [value(f)] if f.is_array else value(f) for f in schema.fields}


@functools.cache
def request_seeds():
    """A flexible one also comes with tagged fields, in its header and at its end."""
    seeds = []
    for api in apis.APIS.values():
        for version in api.versions[0], api.versions[-1]:
            header = struct.pack(">hhih", api.key, version, 0, -1)
            body = api.request.encode(version, sample(api.request))
            if version >= api.request.flexible_from:
                seeds += header + b"\0" + body, header + TAGS + body[:-1] + TAGS
            else:
                seeds.append(header + body)
    return seeds


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    return {k: plain(v) for k, v in vars(value).items()} if hasattr(value, "__dict__") else value


@target(request_seeds)
def kafka_requests(data):
    """What is accepted is encoded to the same again."""
    try:
        request = apis.decode_request(data)
    except ProtocolError:
        return
    schema, version = request.api.request, request.version
    again = schema.encode(version, plain(request.body))
    assert schema.decode(version, Input(again)) == request.body
    assert len(again) <= len(data)
