"""Keys that Kafka clients and embedded writers put in different partitions."""

import confluent_kafka
import pytest

from kvlog import ConflictError, LogManager
from tests.kafka.wire import batch, librdkafka, record


def test_python_finds_the_keys_that_librdkafka_has_placed(location, start, connect, cleanup):
    broker, keys = start(location), [f"key {n}" for n in range(40)]
    connect(broker).create("t", 5)
    log = cleanup.enter_context(LogManager(location)).open_log("t")
    producer = confluent_kafka.Producer(librdkafka(broker))
    for key in keys:
        producer.produce("t", b"first", key)
    assert producer.flush(30) == 0
    for key in keys:
        with pytest.raises(ConflictError):
            log.add(b"again", key, expected_offset=-1).result()
        first = log.get(key)
        assert log.add(b"second", key, expected_offset=first.offset).result().lane == first.lane
        assert log.delete(key).result().lane == first.lane
    newest = {(message.lane, message.key): message for message in log.read()}
    assert (len(newest), {each.deleted for each in newest.values()}) == (40, {True})


@pytest.mark.parametrize("shape", [{"partitions": 2}, {"buckets": 2}], ids=str)
@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("lane", [0, 1])
def test_a_tombstone_leaves_another_partitions_record(wire, embedded, shape, idempotent, lane):
    log = embedded.open_log("state", compact=True, tombstone_ttl=0, **shape)
    producer = wire.producer_id() if idempotent else -1
    wire.produce(batch(record(b"live", b"k")), "state", 1 - lane)
    wire.produce(batch(record(b"old", b"k"), record(None, b"k"), producer=producer), "state", lane)
    assert (log.compact().messages, log.get("k")) == (1, None)
    assert wire.values(0, "state", 1 - lane) == [b"live"]
    wire.produce(batch(record(None, b"k")), "state", 1 - lane)
    log.compact()
    assert list(log.read()) == []


def test_pythons_tombstone_in_another_partition_leaves_it_too(wire, embedded):
    log = embedded.open_log("state", compact=True, tombstone_ttl=0, partitions=2)
    wire.produce(batch(record(b"live", b"k")), "state", 0)
    log.delete("k", partition=1).result()
    assert (log.compact().messages, wire.values(0, "state", 0)) == (0, [b"live"])
    log.delete("k").result()
    log.compact()
    assert list(log.read()) == []
