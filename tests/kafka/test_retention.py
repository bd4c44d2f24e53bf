"""Topics that are full, limited in size, or shortened by a client."""

import confluent_kafka
import kafka
import pytest

from kvlog import LogManager
from kvlog.kafka import producers
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from tests.kafka.wire import batch, librdkafka, record
from tests.support.logs import contents, numbered
from tests.support.waiting import wait_for

LARGE = bytes(20_000)


def delete_before(wire, offset, topic="t", lane=0):
    topics = [{"name": topic, "partitions": [{"partition_index": lane, "offset": offset}]}]
    [answer] = wire.ask(apis.DELETE_RECORDS, topics=topics).topics[0].partitions
    return Code(answer.error_code).name if answer.error_code else answer.low_watermark


def full_log(embedded, name="full", **options):
    log = embedded.open_log(name, max_bytes=32_768, **options)
    log.add(LARGE).result()
    return log


def test_retention_bytes_only_removes_old_records_of_each_partition(location, start, connect):
    broker, errors = start(location), set()
    wire = connect(broker)
    wire.create("t", 2, {"retention.bytes": "100000"})
    wire.produce(batch(b"quiet"), lane=1)
    producer = confluent_kafka.Producer(librdkafka(broker))
    for value in (sent := [value.ljust(100) for value in numbered(30_000)]):
        producer.produce("t", value, partition=0, on_delivery=lambda error, _: errors.add(error))
    assert (producer.flush(30), errors) == (0, {None})
    first = wait_for(lambda: wire.offset_at(-2).offset)
    with LogManager(location) as manager:
        log = manager.open_log("t")
        log.trim()
        kept = contents(each for each in log.read() if each.lane == 0)
    assert 800 < len(kept) <= 30_000 - first
    assert (kept, wire.values(lane=1)) == (sent[-len(kept) :], [b"quiet"])


def test_records_are_deleted_up_to_an_offset(location, start, connect):
    wire = connect(start(location))
    wire.create("t", 2)
    for lane, first in (0, 0), (0, 5), (1, 0):
        wire.produce(batch(*numbered(5, first)), lane=lane)
    assert wire.values(0) == numbered(10)
    low = 5 if location.startswith("nats") else 7
    assert [delete_before(wire, offset) for offset in (0, 7, 2)] == [0, low, low]
    assert (wire.values(low), wire.fetch(4).error_code) == (numbered(10)[low:], 1)
    assert {delete_before(wire, offset) for offset in (11, -2)} == {"OFFSET_OUT_OF_RANGE"}
    assert delete_before(wire, 0, lane=2) == "UNKNOWN_TOPIC_OR_PARTITION"
    assert (delete_before(wire, -1), wire.produce(batch(b"next"))) == (10, 10)
    assert (wire.values(10), wire.values(lane=1)) == ([b"next"], numbered(5))


def test_a_topic_that_is_only_compacted_keeps_its_records(wire):
    wire.create("state", 1, {"cleanup.policy": "compact"})
    wire.produce(batch(record(key=b"k")), "state")
    assert (delete_before(wire, 1, "state"), wire.values(0, "state")) == (
        "POLICY_VIOLATION",
        [b"v"],
    )


def test_a_request_waits_for_room_and_holds_up_no_other_topic(broker, wire, connect, embedded):
    logs = [full_log(embedded, f"full{n}", when_full="block") for n in range(10)]
    waiting = [connect(broker) for _ in logs]
    for log, each in zip(logs, waiting, strict=True):
        each.send_batches({(log.name, 0): batch(LARGE)}, timeout_ms=60_000)
    assert wire.produce(batch(b"v")) == 0
    wire.send_batches({("t", 0): batch(b"v")}, timeout_ms=60_000)
    assert (wire.produced(), all(each.is_silent() for each in waiting)) == ([1], True)
    assert delete_before(wire, -1, "full0") == 1
    assert waiting[0].produced() == [1]
    broker.close()
    assert [each.produced() for each in waiting[1:]] == [["REQUEST_TIMED_OUT"]] * 9
    assert [len(list(log.read())) for log in logs] == [1] * 10


def test_a_request_whose_client_has_gone_waits_no_longer(broker, wire, connect, embedded):
    log, hasty = full_log(embedded, when_full="block"), connect(broker)
    hasty.send_batches({("full", 0): batch(LARGE)}, timeout_ms=600_000)
    hasty.close()
    wire.send_batches({("full", 0): batch(LARGE)}, timeout_ms=200)
    assert wire.produced() == ["REQUEST_TIMED_OUT"]
    log.configure(max_bytes=None)
    assert wire.produce(batch(b"next"), "full") == 1


def test_kafka_python_goes_on_once_there_is_room(broker, embedded, caplog):
    log, sent = full_log(embedded), [value.ljust(10_000) for value in numbered(8)]
    options = {"bootstrap_servers": broker.bootstrap_servers, "retry_backoff_ms": 20}
    with kafka.KafkaProducer(**options) as producer:
        futures = [producer.send("full", value) for value in sent]
        wait_for(lambda: "and is full" in caplog.text)
        log.configure(max_bytes=None)
        assert [each.get(30).offset for each in futures] == list(range(1, 9))
    assert contents(log.read()) == [LARGE, *sent]


def test_kafka_python_goes_on_after_it_has_given_a_record_up(broker, embedded, monkeypatch):
    monkeypatch.setattr(producers, "_IN_FLIGHT_SECONDS", 0.3)
    log, options = full_log(embedded), {"delivery_timeout_ms": 1000, "request_timeout_ms": 900}
    with kafka.KafkaProducer(bootstrap_servers=broker.bootstrap_servers, **options) as producer:
        with pytest.raises(kafka.errors.KafkaError):
            producer.send("full", LARGE).get(30)
        log.configure(max_bytes=None)
        assert producer.send("full", b"next").get(30).offset == 1
