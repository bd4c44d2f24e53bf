"""The codec, against kafka-python's and against Kafka's own schemas, which that package ships."""

import importlib.resources
import json
import re
import struct

import cramjam
import google_crc32c
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka.codec import snappy_encode
from kafka.errors import kafka_errors
from kafka.protocol.broker_version_data import BROKER_API_VERSIONS

from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.batches import Allowance, decode_batch, encode_batch
from kvlog.kafka.protocol.errors import Code, KafkaError, ProtocolError
from kvlog.kafka.protocol.schema import MAX_ARRAY_ITEMS
from kvlog_readers.messages import Batch, LaneContext, Origin
from tests.kafka.wire import batch, encode, record, records_in


def kafkas_schema(name):
    path = importlib.resources.files("kafka.protocol.schemas.resources") / f"{name}.json"
    return json.loads(re.sub(r"(?m)^\s*//.*$", "", path.read_text()))


def covers(versions, version):
    first, _, last = versions.removesuffix("+").partition("-")
    if versions == "none":
        return False
    return int(first) <= version and (versions.endswith("+") or version <= int(last or first))


def their_layout(fields, version):
    return [
        (
            field["name"].lower(),
            their_layout(field["fields"], version)
            if "fields" in field
            else field["type"].replace("records", "bytes"),
        )
        for field in fields
        if covers(field["versions"], version) and "tag" not in field
    ]


def our_layout(schema, version):
    return [
        (
            field.name.replace("_", ""),
            "[]" * field.is_array + field.kind
            if isinstance(field.kind, str)
            else our_layout(field.kind, version),
        )
        for field in schema.fields
        if version in field.versions
    ]


ONLY_REFUSED = {apis.CONSUMER_GROUP_HEARTBEAT, apis.SHARE_GROUP_HEARTBEAT}
SERVED = [api for api in apis.APIS.values() if api not in ONLY_REFUSED]


@pytest.mark.parametrize("api", SERVED, ids=lambda api: api.name)
def test_it_has_every_version_of_kafka_2_4(api):
    first, last = BROKER_API_VERSIONS[2, 4][api.key]
    assert set(range(first, last + 1)) <= set(api.versions)


@pytest.mark.parametrize("api", SERVED, ids=lambda api: api.name)
def test_each_version_has_kafkas_fields(api):
    for kind, ours in ("Request", api.request), ("Response", api.response):
        theirs = kafkas_schema(api.name + kind)
        assert theirs["apiKey"] == api.key
        for version in api.versions:
            assert (version >= ours.flexible_from) == covers(theirs["flexibleVersions"], version)
            assert our_layout(ours, version) == their_layout(theirs["fields"], version)


def test_the_error_codes_are_kafkas():
    other_names = {
        "NONE": "NO_ERROR",
        "INVALID_TOPIC_EXCEPTION": "INVALID_TOPIC",
        "INVALID_REPLICA_ASSIGNMENT": "INVALID_REPLICATION_ASSIGNMENT",
        "MESSAGE_TOO_LARGE": "MESSAGE_SIZE_TOO_LARGE",
    }
    for code in Code:
        assert kafka_errors[code].message in (code.name, other_names.get(code.name))


FLEXIBLE = struct.pack(">hhihb", apis.METADATA.key, 9, 0, -1, 0)


def test_tagged_fields_are_passed_over_wherever_they_stand():
    tags = b"\2\0\1a\x80\1\0"
    request = apis.decode_request(FLEXIBLE[:-1] + tags + b"\3\2a" + tags + b"\2b\0\0\0\1" + tags)
    assert [each.name for each in request.body.topics] == ["a", "b"]
    assert request.body.include_topic_authorized_operations


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode(apis.METADATA, 8, topics=[{"name": "t"}])[:-1], "cut short"),
        (encode(apis.METADATA, 1)[:-4] + struct.pack(">i", MAX_ARRAY_ITEMS + 1), "items"),
        (encode(apis.METADATA, 1)[:-4] + struct.pack(">ih", 1, 9), "out of range"),
        (encode(apis.METADATA, 1)[:-4] + struct.pack(">ih", 1, -1), "out of range"),
        (encode(apis.METADATA, 1)[:-4] + b"\0\0\0\1\0\1\xff", "not UTF-8"),
        (encode(apis.METADATA, 10), "version 10 of API Metadata .* version to 2.4"),
        (FLEXIBLE + b"\xff" * 5, "too long"),
        (FLEXIBLE + b"\xff\xff\x03", "items"),
        (FLEXIBLE + b"\2\x81\x80\x02" + bytes(40_000), "over 32767 bytes"),
        (FLEXIBLE + b"\1\0\0\0\1\7\2a", "out of range"),
        (FLEXIBLE + b"\1\0\0\0\xff\xff\x03" + bytes(140_000), "items"),
        (struct.pack(">hhi", 999, 0, 0), "API 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_refused(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        apis.decode_request(data)


blobs = st.none() | st.binary(max_size=200)
records = st.builds(
    record,
    blobs,
    blobs,
    st.lists(st.tuples(st.text(max_size=3), blobs), max_size=3),
    st.sampled_from([-1, 0, 1, 64, 1_700_000_000_000, 253_402_300_799_999]),
)


def messages_of(body, position=0):
    origin = Origin(body, 0, position, LaneContext(None, 0, 0, 0, None))
    count = len(body.contents)
    return Batch(body.contents, [origin] * count, range(position, position + count))


@given(st.lists(records, min_size=1, max_size=80), st.integers(0, 4), st.integers(0, 2000))
def test_records_come_back_exactly_and_within_their_room(sent, codec, room):
    body = decode_batch(batch(*sent, codec=codec), Allowance(2**20)).body
    messages, got = messages_of(body, 2**40), []
    while messages:
        data, count = encode_batch(messages, room)
        assert len(data) <= room or count == 1
        assert count == len(messages) or len(encode_batch(messages[: count + 1], 2**20)[0]) > room
        got, messages = got + records_in(data), messages[count:]
    assert [record(r.value, r.key, r.headers, r.timestamp) for r in got] == sent
    assert [each.offset for each in got] == list(range(2**40, 2**40 + len(sent)))


def resealed(data, payload=None, codec=0, count=None):
    rest = bytearray(data[21:] if payload is None else data[21:61] + payload)
    rest[1] |= codec
    if count is not None:
        rest[2:6], rest[36:40] = struct.pack(">i", count - 1), struct.pack(">i", count)
    return struct.pack(">qiibI", 0, len(rest) + 9, 0, 2, google_crc32c.value(bytes(rest))) + rest


ONE = batch(b"value")
TWO = batch(b"a", b"b")
SNAPPY = snappy_encode(ONE[61:])


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", Code.INVALID_RECORD),
        (ONE + ONE, Code.INVALID_RECORD),
        (ONE[:-1] + b"\1", Code.CORRUPT_MESSAGE),
        (ONE[:16] + b"\1" + ONE[17:], Code.UNSUPPORTED_FOR_MESSAGE_FORMAT),
        (resealed(ONE, count=2), Code.INVALID_RECORD),
        (resealed(ONE, count=2**31 - 1), Code.INVALID_RECORD),
        (resealed(ONE, b"", count=0), Code.INVALID_RECORD),
        (resealed(TWO, count=1), Code.INVALID_RECORD),
        (resealed(TWO, ONE[61:] * 2), Code.INVALID_RECORD),
        (resealed(ONE, b"\xff" * 20), Code.INVALID_RECORD),
        (resealed(ONE, SNAPPY[:16] + b"\0\0\0\1\0" * 99 + SNAPPY[16:], 2), Code.INVALID_RECORD),
        (resealed(ONE, codec=5), Code.UNSUPPORTED_COMPRESSION_TYPE),
        *((resealed(ONE, codec=codec), Code.INVALID_RECORD) for codec in (1, 2, 3, 4)),
        (batch(record(timestamp=2**62)), Code.INVALID_TIMESTAMP),
        (batch(b"v", producer=1, transactional=True), Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_bad_batch_gets_its_error(data, code):
    with pytest.raises(KafkaError) as raised:
        decode_batch(data, Allowance(2**20))
    assert raised.value.code == code


@pytest.mark.parametrize("codec", range(5))
@pytest.mark.parametrize("values", [[bytes(100_000)], [b""] * 2000], ids=["bytes", "records"])
def test_a_request_unpacks_no_more_than_its_allowance(codec, values):
    data, allowance = batch(*values, codec=codec), Allowance(180_000)
    assert decode_batch(data, allowance).body.contents == values
    with pytest.raises(KafkaError, match="too large when unpacked"):
        decode_batch(data, allowance)


def test_snappy_without_javas_framing():
    data = resealed(ONE, bytes(cramjam.snappy.compress_raw(ONE[61:])), codec=2)
    assert decode_batch(data, Allowance(2**20)).body.contents == [b"value"]
