"""Past a limit, or on nonsense, one connection suffers and the others go on."""

import random
import socket
import struct

import pytest

from kvlog.kafka import limits
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog.kafka.protocol.schema import Input, Schema
from tests.kafka.wire import batch, encode, records_in, subscription
from tests.support.waiting import wait_for

MIB = 2**20


def sized(data, size=None):
    return struct.pack(">i", len(data) if size is None else size) + data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "not Kafka's protocol"),
        (b"\x16\x03\x01\x02\x00\x01", "it speaks TLS"),
        (sized(b"", -1), "not Kafka's protocol"),
        (sized(b"", 16 * MIB + 1), "8 to 16777216 bytes"),
        (sized(encode(apis.METADATA, 1), MIB + 1), "only Produce"),
        (sized(encode(apis.METADATA, 1)[:-2]), "cut short"),
        (sized(struct.pack(">hhih", 26, 0, 0, -1)), "API 26, which kvlog lacks"),
    ],
)
def test_nonsense_closes_the_connection_without_waiting_for_more(
    broker, wire, connect, caplog, data, cause
):
    odd = connect(broker)
    odd.socket.sendall(data)
    assert odd.read() is None
    assert cause in caplog.text
    assert wire.produce(batch(b"v")) == 0


def test_api_versions_that_is_too_new_gets_the_oldest_answer(wire):
    wire.write(struct.pack(">hhih", apis.API_VERSIONS.key, 99, 7, -1) + b"whatever follows")
    answer = apis.API_VERSIONS.response.decode(0, Input(wire.read(), 4))
    assert (answer.error_code, len(answer.api_keys)) == (Code.UNSUPPORTED_VERSION, len(apis.APIS))
    assert wire.ask(apis.API_VERSIONS).error_code == 0


def test_a_request_may_come_a_byte_at_a_time(wire):
    for byte in sized(encode(apis.API_VERSIONS, 0, 77)):
        wire.socket.sendall(bytes([byte]))
    assert wire.read()[:6] == struct.pack(">ih", 77, 0)


def test_the_largest_request_fits_and_a_bomb_does_not(wire):
    value = bytes(16 * MIB - 200)
    assert wire.produce(batch(value)) == 0
    assert wire.values() == [value]
    bomb = batch(bytes(limits.UNPACKED_BYTES * 2 // 3), codec=4)
    wire.send_batches({("t", 1): bomb, ("t", 0): bomb})
    assert wire.produced() == [0, "MESSAGE_TOO_LARGE"]


def test_connections(start, connect):
    broker = start(max_connections=2)
    first, second, third = (connect(broker) for _ in range(3))
    assert third.read() is None
    first.send_fetch({}, wait=30_000)
    assert second.ask(apis.API_VERSIONS).error_code == 0
    first.close()

    def is_served():
        later = connect(broker)
        later.send(apis.API_VERSIONS)
        return later.read()

    wait_for(is_served, 10)


def test_an_idle_connection_is_closed_and_a_waiting_one_is_not(start, connect):
    broker = start(idle_timeout=0.2)
    waiting = connect(broker)
    waiting.create()
    waiting.send_fetch({("t", 0): 0}, wait=20_000)
    silent, halfway = connect(broker), connect(broker)
    halfway.socket.sendall(sized(b"", 100))
    assert (silent.read(), halfway.read()) == (None, None)
    connect(broker).produce(batch(b"v"))
    assert waiting.fetched()[0].records


def test_topics_and_partitions(start, connect, monkeypatch):
    monkeypatch.setattr(limits, "PARTITIONS", 5)
    wire = connect(start(max_topics=2))
    assert [wire.create(name, 3).error_code for name in "ab"] == [Code.NONE, Code.POLICY_VIOLATION]
    codes = [topic.error_code for topic in wire.metadata(*"abc").values()]
    assert codes == [Code.NONE, Code.NONE, Code.POLICY_VIOLATION]
    wire.ask(apis.DELETE_TOPICS, topic_names=["a"])
    assert wire.create("c").error_code == Code.NONE


def test_groups_and_members(start, connect, monkeypatch):
    def refused(group, **more):
        wire.send_join(group, **more)
        return wire.receive().error_code == Code.GROUP_MAX_SIZE_REACHED

    wire = connect(start(max_groups=2))
    wire.create()
    codes = [wire.commit(0, group=name) for name in "abc"]
    assert codes == [Code.NONE, Code.NONE, Code.POLICY_VIOLATION]
    assert [refused(name) for name in "cab"] == [True, False, False]
    assert refused("d", topics=[])
    monkeypatch.setattr(limits, "ALL_MEMBERS_BYTES", 10_000)
    assert refused("a", topics=[f"topic-{number}" for number in range(100)])
    monkeypatch.setattr(limits, "MEMBERS", 2)
    assert refused("a")


def test_a_client_that_never_reads_gets_one_response_at_a_time(broker, wire, connect):
    wire.produce(batch(bytes(12 * MIB)))
    deaf = connect(broker)
    deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    deaf.send_fetch({("t", 0): 0})
    deaf.send_batches({("t", 1): batch(b"behind the fetch")})
    wait_for(lambda: not deaf.is_silent())
    assert wire.fetch(lane=1, wait=100).records == b""
    assert len(records_in(deaf.fetched()[0].records)) == 1
    assert deaf.produced() == [0]


@pytest.mark.parametrize("encrypted", [False, True])
def test_many_that_never_read_are_closed(
    start, connect, monkeypatch, caplog, files, tls, encrypted
):
    monkeypatch.setattr(limits, "ALL_RESPONSES_BYTES", 10 * MIB)
    broker = start(tls_cert=files / "cert.pem", tls_key=files / "key.pem") if encrypted else start()
    wire, *deaf = (connect(broker, tls=encrypted and tls) for _ in range(4))
    wire.create()
    wire.produce(batch(bytes(12 * MIB)))
    for each in deaf:
        each.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        each.send_fetch({("t", 0): 0})
        assert each.socket.recv(4)
    assert len(wire.values()) == 1
    assert deaf[0].bytes_until_closed() < 12 * MIB
    assert "it does not read its responses" in caplog.text


def test_an_unfinished_request_gives_its_memory_up_to_others(start, connect, monkeypatch):
    monkeypatch.setattr(limits, "ALL_REQUESTS_BYTES", MIB)
    monkeypatch.setattr(limits, "STALLED_SECONDS", 0.2)
    broker = start()
    wire, stalled = connect(broker), connect(broker)
    stalled.socket.sendall(sized(encode(apis.PRODUCE, 8, acks=1), 2 * MIB))
    wire.create()
    assert wire.produce(batch(bytes(100_000))) == 0
    assert stalled.read() is None


def test_a_waiting_fetch_of_many_partitions_does_the_same(start, connect, monkeypatch):
    monkeypatch.setattr(limits, "ALL_DECODED_BYTES", 100 * limits.DECODED_ITEM_BYTES)
    monkeypatch.setattr(limits, "STALLED_SECONDS", 0.2)
    broker = start()
    wire, waiting = connect(broker), connect(broker)
    wire.create(partitions=60)
    waiting.send_fetch({("t", lane): 0 for lane in range(60)}, wait=20_000)
    wire.fetch()
    wire.send_fetch({("t", lane): 0 for lane in range(60)})
    assert (len(wire.fetched()), waiting.read()) == (60, None)


def test_odd_values_in_any_request_cause_no_fault(start, connect):
    """The fixture fails the test if the server logs a fault of its own."""
    broker, chance = start("memory://", partitions=2, max_topics=20), random.Random(0)
    choices = {"string": ["t", "t", "u", "", "consumer", "retention.ms", "\0", "é" * 16_000]}
    choices |= {"bytes": [b"", batch(b"v"), subscription("t"), b"\xff" * 70], "bool": [0, 1]}
    choices["uuid"] = [bytes(16), b"\xff" * 16]

    def values(schema):
        def value(field):
            if isinstance(field.kind, Schema):
                return values(field.kind)
            if field.name.endswith("_ms"):
                return chance.choice([-(2**31), -1, 0, 1, 100 * (field.name[0] == "s")])
            if field.kind in choices:
                return chance.choice(choices[field.kind])
            top = 2 ** (int(field.kind[3:]) - 1)
            return chance.choice([0, 0, 1, 1, 2, -1, -1, -2, top - 1, -top])

        def one(field):
            if field.nullable and chance.random() < 0.6:
                return None
            if field.is_array:
                return [value(field) for _ in range(chance.choice([0, 1, 1, 2]))]
            return value(field)

        return {field.name: one(field) for field in schema.fields}

    signing_in = {apis.SASL_HANDSHAKE, apis.SASL_AUTHENTICATE}
    others = [api for api in apis.APIS.values() if api not in signing_in]
    wire = connect(broker)
    for _ in range(2000):
        api = chance.choice(others)
        request = values(api.request) | {"acks": chance.choice([-1, 1, 7])}
        wire.ask(api, chance.choice(api.versions), **request)
