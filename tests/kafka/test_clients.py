"""Unchanged clients: confluent-kafka, kafka-python, aiokafka and kcat."""

import asyncio
import datetime

import aiokafka
import confluent_kafka
import kafka
import pytest
from confluent_kafka import admin

from kvlog import LogManager
from tests.kafka.consuming import consumer, take
from tests.kafka.wire import librdkafka
from tests.support.logs import contents, named, numbered
from tests.support.waiting import wait_for

COMPRESSIONS = ["gzip", "snappy", "lz4", "zstd"]
RECORDS = [
    (b"key", b"value" * 50, [("a", b"1"), ("a", b"\xff"), ("b", None)], 1_000),
    (b"key", None, [], 1_700_000_000_123),
    (None, None, [("", b"")], 999),
    (b"", b"", [], 4_000_000_000_000),
]


def test_confluent_kafka_on_each_back_end(location, start):
    broker = start(location)
    for compression in COMPRESSIONS:
        settings = {"enable.idempotence": True, "compression.type": compression}
        producer = confluent_kafka.Producer(librdkafka(broker) | settings)
        producer.list_topics("t")
        for key, value, headers, timestamp in RECORDS:
            producer.produce("t", value, key, headers=headers, timestamp=timestamp)
        assert producer.flush(30) == 0
    with consumer(broker) as reader:
        reader.subscribe(["t"])
        got = take(reader, 16)
    assert [(m.key(), m.value(), m.headers() or [], m.timestamp()[1]) for m in got] == RECORDS * 4
    with LogManager(location) as manager:
        log = manager.open_log("t", create=False)
        stored = [(m.key, m.value, m.raw_headers, m.event_time) for m in log.read()]
        assert log.status().markers["g"].lag == 0
    epoch, ms = datetime.datetime.fromtimestamp(0, datetime.UTC), datetime.timedelta(milliseconds=1)
    assert stored == [(*rest, epoch + time * ms) for *rest, time in RECORDS] * 4


def test_kafka_python(start, embedded):
    address = {"bootstrap_servers": start(partitions=4).bootstrap_servers}
    for compression in COMPRESSIONS:
        with kafka.KafkaProducer(compression_type=compression, **address) as producer:
            sent = [producer.send("t", b"x" * 500, b"%d" % n) for n in range(10)]
            partitions = [each.get(30).partition for each in sent]
    log = embedded.open_log("t", create=False)
    assert [log.add(b"embedded", str(n)).result().partition for n in range(10)] == partitions
    options = {"group_id": "g", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
    with kafka.KafkaConsumer("t", **address, **options) as reader:
        got = [next(reader) for _ in range(50)]
    assert {(m.partition, m.offset, m.key, m.value) for m in got} == {
        (m.lane, m.offset, m.key, m.content) for m in log.read()
    }
    assert log.status().markers["g"].lag == 0


def test_aiokafka(broker):
    async def main():
        address = {"bootstrap_servers": broker.bootstrap_servers}
        for compression in COMPRESSIONS:
            options = {"compression_type": compression, "enable_idempotence": True}
            async with aiokafka.AIOKafkaProducer(**address, **options) as producer:
                await producer.send_and_wait("t", compression.encode() * 99, headers=[("h", b"1")])
        options = {"group_id": "g", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
        async with aiokafka.AIOKafkaConsumer("t", **address, **options) as reader:
            got = [await reader.getone() for _ in COMPRESSIONS]
            await reader.commit()
            assert await reader.committed(aiokafka.TopicPartition("t", 0)) == 4
        return [(each.value, each.headers) for each in got]

    assert asyncio.run(main()) == [(name.encode() * 99, (("h", b"1"),)) for name in COMPRESSIONS]


def test_kcat(broker, kcat):
    for compression in COMPRESSIONS:
        kcat(
            broker, "-P", "-t", "t", "-K:", "-z", compression, input=f"{compression}:{'x' * 200}\n"
        )
    quick = "-X", "fetch.wait.max.ms=20"
    read = kcat(broker, "-G", "g", "-o", "beginning", "-e", "-f", "%o %k %S,", *quick, "t")
    assert read == "0 gzip 200,1 snappy 200,2 lz4 200,3 zstd 200,"
    assert 'topic "t" with 1 partitions' in kcat(broker, "-L")
    assert kcat(broker, "-Q", "-t", "t:0:1") == "t [0] offset 0\n"


def test_every_client_reaches_the_end_past_holes(broker, embedded, kcat):
    log = embedded.open_log("t")
    for key in "abacaa":
        log.add(key.encode(), key)
    log.erase("a")
    assert kcat(broker, "-C", "-t", "t", "-e", "-f", "%o%s", "-X", "fetch.wait.max.ms=20") == "1b3c"
    options = {"bootstrap_servers": broker.bootstrap_servers, "auto_offset_reset": "earliest"}
    options["fetch_max_wait_ms"] = 20
    with kafka.KafkaConsumer("t", **options) as reader:
        assert [next(reader).offset for _ in "bc"] == [1, 3]
        wait_for(lambda: not reader.poll(20) and reader.position(kafka.TopicPartition("t", 0)) == 6)

    async def with_aiokafka():
        async with aiokafka.AIOKafkaConsumer("t", **options) as reader:
            assert [(await reader.getone()).offset for _ in "bc"] == [1, 3]
            while await reader.position(aiokafka.TopicPartition("t", 0)) != 6:
                assert not await reader.getmany(timeout_ms=20)

    asyncio.run(asyncio.wait_for(with_aiokafka(), 30))


@pytest.mark.parametrize("assignor", ["range", "cooperative-sticky"])
def test_members_share_the_partitions(start, embedded, assignor):
    broker, revoked = start(), []
    embedded.open_log("t", partitions=4)

    def shares(*members):
        assert not any(member.poll(0.01) for member in members)
        return [len(member.assignment()) for member in members]

    with consumer(broker, partition_assignment_strategy=assignor) as first:
        first.subscribe(["t"], on_revoke=lambda _, partitions: revoked.append(len(partitions)))
        wait_for(lambda: shares(first) == [4])
        with consumer(broker, partition_assignment_strategy=assignor) as second:
            second.subscribe(["t"])
            wait_for(lambda: shares(first, second) == [2, 2])
            assert revoked == [4 if assignor == "range" else 2]
        wait_for(lambda: shares(first) == [4])


def test_a_group_moves_between_kafka_clients_and_embedded_readers(broker, embedded):
    log = embedded.open_log("t")
    log.add_many(numbered(30)).result()
    with consumer(broker, enable_auto_commit=False) as client:
        client.subscribe(["t"])
        take(client, 10)
        client.commit(asynchronous=False)
        reader = log.consumer(named("g"))
        assert reader.poll(timeout=0) == []
        assert log.status().markers["g"].lag == 20
    assert contents(reader.poll(10, min_messages=10, timeout=30)) == numbered(10, 10)
    with consumer(broker) as client:
        client.subscribe(["t"])
        assert client.poll(0.3) is None
        reader.commit()
        reader.close()
        assert [each.value() for each in take(client, 10)] == numbered(10, 20)


def test_the_admin_client(broker, embedded):
    client = admin.AdminClient(librdkafka(broker))
    new = admin.NewTopic("t", 3, config={"retention.ms": "60000"})
    client.create_topics([new])["t"].result()
    assert len(client.list_topics().topics["t"].partitions) == 3
    change = admin.ConfigEntry(
        "compression.type", "lz4", incremental_operation=admin.AlterConfigOpType.SET
    )
    resource = admin.ConfigResource("topic", "t", incremental_configs=[change])
    client.incremental_alter_configs([resource])[resource].result()
    configs = client.describe_configs([resource])[resource].result()
    assert (configs["retention.ms"].value, configs["compression.type"].value) == ("60000", "zstd")
    with consumer(broker) as member:
        member.subscribe(["t"])
        wait_for(lambda: member.poll(0.01) or member.assignment())
        [described] = client.describe_consumer_groups(["g"])["g"].result().members
        assert len(described.assignment.topic_partitions) == 3
        member.commit(offsets=[confluent_kafka.TopicPartition("t", 0, 0)], asynchronous=False)
    assert [each.group_id for each in client.list_consumer_groups().result().valid] == ["g"]
    client.delete_consumer_groups(["g"])["g"].result()
    assert client.list_consumer_groups().result().valid == []
    client.delete_topics(["t"])["t"].result()
    assert embedded.log_names() == []


def test_what_is_lacking_fails_with_an_error_and_not_a_timeout(broker):
    address = librdkafka(broker)
    with pytest.raises(
        confluent_kafka.KafkaException, match="TRANSACTIONAL_ID_AUTHORIZATION_FAILED"
    ):
        confluent_kafka.Producer(address | {"transactional.id": "x"}).init_transactions(30)
    client = admin.AdminClient(address)
    with pytest.raises(confluent_kafka.KafkaException, match="cannot add partitions"):
        client.create_partitions([admin.NewPartitions("t", 2)])["t"].result()
    acl = admin.AclBinding("topic", "t", "literal", "User:a", "*", "read", "allow")
    with pytest.raises(confluent_kafka.KafkaException, match="SECURITY_DISABLED"):
        client.create_acls([acl])[acl].result()
    with (
        kafka.KafkaProducer(
            bootstrap_servers=broker.bootstrap_servers, transactional_id="x"
        ) as old,
        pytest.raises(kafka.errors.TransactionalIdAuthorizationFailedError),
    ):
        old.init_transactions()

    async def with_aiokafka():
        options = {"bootstrap_servers": broker.bootstrap_servers, "transactional_id": "x"}
        producer = aiokafka.AIOKafkaProducer(**options)
        with pytest.raises(aiokafka.errors.TransactionalIdAuthorizationFailed):
            await asyncio.wait_for(producer.start(), 30)
        await producer.stop()

    asyncio.run(with_aiokafka())
