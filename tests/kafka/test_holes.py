"""A partition that ends in holes. `tests/kafka/clients` has the clients of other languages."""

import asyncio

import aiokafka
import confluent_kafka
import kafka
import pytest

from kvlog import Retry
from tests.kafka.consuming import consumer, take
from tests.kafka.wire import batch, batches_in, record
from tests.support.logs import named, numbered
from tests.support.waiting import wait_for


@pytest.fixture
def log(wire, embedded):
    """Its first lane has three records, and then five holes."""
    wire.produce(batch(*numbered(3), *[record(key=b"gone")] * 5))
    log = embedded.open_log("t")
    log.erase("gone")
    return log


def markers(answer):
    """Of each control batch: its record's offset, and the next offset that its header names."""
    batches = batches_in(answer.records)
    return [(next(iter(b)).offset, b.next_offset) for b in batches if b.is_control_batch]


def test_the_marker_stands_where_the_client_needs_it(log, wire):
    assert [markers(wire.fetch(at)) for at in (0, 3, 7, 8)] == [[(7, 8)]] * 3 + [[]]
    offsets = 0, 3, 3, 4, 7
    expected = [], [(2, 8)], [(2, 8)], [(7, 8)], [(6, 8)]
    assert tuple(markers(wire.fetch(at, version=10)) for at in offsets) == expected
    log.add(b"after", partition=0).result()
    assert (markers(wire.fetch(0)), wire.values(4)) == ([], [b"after"])


def test_librdkafka_reaches_the_high_watermark(log, broker):
    with consumer(broker) as reader:
        reader.assign([place := confluent_kafka.TopicPartition("t", 0, 0)])
        assert [each.value() for each in take(reader, 3)] == numbered(3)
        end = reader.get_watermark_offsets(place)[1]
        wait_for(lambda: reader.poll(0.01) is None and reader.position([place])[0].offset == end)
        log.add(b"after", partition=0).result()
        assert [(each.offset(), each.value()) for each in take(reader, 1)] == [(8, b"after")]


@pytest.mark.parametrize("version", [None, (2, 1)])
@pytest.mark.parametrize("level", ["read_committed", "read_uncommitted"])
def test_kafka_python_reaches_it(log, broker, version, level):
    options = {"api_version": version, "isolation_level": level, "fetch_max_wait_ms": 20}
    with kafka.KafkaConsumer(bootstrap_servers=broker.bootstrap_servers, **options) as reader:
        reader.assign([place := kafka.TopicPartition("t", 0)])
        reader.seek(place, 0)
        got = []
        wait_for(lambda: got.extend(reader.poll(20).get(place, ())) or reader.position(place) == 8)
    assert [each.value for each in got] == numbered(3)


def test_aiokafka_reaches_it(log, broker):
    async def main():
        options = {"bootstrap_servers": broker.bootstrap_servers, "fetch_max_wait_ms": 20}
        async with aiokafka.AIOKafkaConsumer(**options) as reader:
            reader.assign([place := aiokafka.TopicPartition("t", 0)])
            reader.seek(place, 0)
            got = []
            while await reader.position(place) < 8:
                got += (await reader.getmany(timeout_ms=20)).get(place, ())
            return [each.value for each in got]

    assert asyncio.run(main()) == numbered(3)


def test_an_expired_tombstone_and_a_redriven_message_are_holes_too(wire, embedded):
    log = embedded.open_log("state", compact=True, tombstone_ttl=0)
    log.add(b"bad", "a")
    log.delete("b").result()

    def refuse(message):
        if not message.deleted:
            raise Retry

    with log.register_reader(named(), refuse, max_attempts=1) as reader:
        reader.wait_until_caught_up(30)
    assert (log.compact().messages, markers(wire.fetch(1, "state"))) == (1, [(1, 2)])
    assert (log.redrive("m"), markers(wire.fetch(0, "state"))) == (1, [(2, 3)])
