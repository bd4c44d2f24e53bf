import confluent_kafka
import pytest

from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog_store.folder.log import FolderLog
from tests.kafka.wire import batch, librdkafka, record
from tests.support.logs import contents, numbered
from tests.support.waiting import wait_for

LONG = b"x" * 70_000


def test_overlapping_requests_keep_their_order_and_their_identities(wire, embedded):
    for value in numbered(100):
        wire.send_batches({("t", 0): batch(value, value), ("t", 1): batch(value)})
    wire.send_fetch({("t", 1): 99})
    assert [wire.produced() for _ in range(100)] == [[2 * n, n] for n in range(100)]
    assert wire.fetched()[0].high_watermark == 100
    messages = list(embedded.open_log("t").read())
    assert contents(m for m in messages if m.lane == 1) == numbered(100)
    assert len({(m.sender_id, m.id) for m in messages}) == 300


def test_connections_share_a_commit_and_wait_for_it(broker, wire, connect, monkeypatch):
    commits, go_on, append = [], [], FolderLog.write

    def held_append(log, requests):
        commits.append(sum(len(request.frames) for request in requests))
        wait_for(lambda: go_on)
        return append(log, requests)

    monkeypatch.setattr(FolderLog, "write", held_append)
    wire.send_batches({("t", 0): batch(b"first")}, acks=1)
    wait_for(lambda: commits)
    others = [connect(broker) for _ in range(10)]
    for other in others:
        other.metadata("t")
    for other in others:
        other.send_batches({("t", 0): batch(b"later")})
    assert connect(broker).fetch().high_watermark == 0
    assert wire.is_silent()
    go_on.append(True)
    assert sorted(each.produced()[0] for each in [wire, *others]) == list(range(11))
    assert commits == [1, 10]


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("size", [1, 2000])
def test_what_was_sent_without_acks_is_stored_after_the_client_has_gone(
    start, connect, embedded, files, tls, encrypted, size
):
    keys = {"tls_cert": files / "cert.pem", "tls_key": files / "key.pem"} if encrypted else {}
    hasty = connect(start(**keys), tls=tls if encrypted else None)
    hasty.create()
    sent = [value * size for value in numbered(200)]
    for value in sent:
        hasty.send_batches({("t", 0): batch(value)}, acks=0)
    hasty.close()
    wait_for(lambda: contents(embedded.open_log("t").read()) == sent)


def test_librdkafka_without_acks_over_tls(start, embedded, files):
    broker = start(tls_cert=files / "cert.pem", tls_key=files / "key.pem")
    settings = {"security.protocol": "ssl", "ssl.ca.location": str(files / "ca.pem"), "acks": 0}
    settings |= {"batch.num.messages": 1}
    producer = confluent_kafka.Producer(librdkafka(broker) | settings)
    producer.list_topics("t")
    for value in (sent := [value.ljust(1000) for value in numbered(200)]):
        producer.produce("t", value)
    assert producer.flush(30) == 0
    del producer
    wait_for(lambda: contents(embedded.open_log("t").read()) == sent)


def test_a_long_header_or_key_fails_no_record(broker, embedded):
    producer, errors = confluent_kafka.Producer(librdkafka(broker) | {"linger.ms": 200}), []
    producer.list_topics("t")
    odd = {500: {"headers": [("trace", LONG)]}, 600: {"key": LONG}}
    for n, value in enumerate(numbered(1000)):
        producer.produce("t", value, on_delivery=lambda e, _: errors.append(e), **odd.get(n, {}))
    assert (producer.flush(30), errors) == (0, [None] * 1000)
    log = embedded.open_log("t")
    stored = list(log.read())
    assert (contents(stored), stored[500].raw_headers) == (numbered(1000), [("trace", LONG)])
    assert log.get(LONG) == stored[600]
    assert (log.delete(LONG).result().offset, log.get(LONG), log.erase(LONG)) == (1000, None, 2)


def test_a_refused_batch_names_the_record_to_blame(wire):
    assert wire.produce(batch(b"a", record(timestamp=2**60), b"c")) == "INVALID_TIMESTAMP"
    assert [each.batch_index for each in wire.answers[0].record_errors] == [1]


def test_a_failure_without_acks_closes_the_connection(wire):
    wire.send_batches({("missing", 0): batch(b"v")}, acks=0)
    assert wire.read() is None


def test_each_partition_has_its_own_error(wire, embedded):
    embedded.open_log("full", max_bytes=32_768).add(bytes(20_000)).result()
    embedded.open_log("blocks", max_bytes=32_768, when_full="block").add(bytes(20_000)).result()
    embedded.open_log("compact", compact=True)
    good, large = batch(b"v"), batch(bytes(20_000))
    sent = {
        ("full", 0): (large, "POLICY_VIOLATION"),
        ("blocks", 0): (large, "REQUEST_TIMED_OUT"),
        ("compact", 0): (batch(record(key=b"k"), b"no key"), "INVALID_RECORD"),
        ("missing", 0): (good, "UNKNOWN_TOPIC_OR_PARTITION"),
        ("t", 2): (good, "UNKNOWN_TOPIC_OR_PARTITION"),
        ("t", 0): (good[:-1] + b"!", "CORRUPT_MESSAGE"),
        ("t", 1): (good, 0),
    }
    wire.send_batches({place: data for place, (data, _) in sent.items()})
    assert wire.produced() == [outcome for _, outcome in sent.values()]
    assert "max_bytes=32768, and is full" in wire.answers[0].error_message
    assert [each.batch_index for each in wire.answers[2].record_errors] == [1]
    assert [len(wire.values(topic=name)) for name in ("full", "compact", "t")] == [1, 0, 0]


def test_a_partition_is_a_lane(wire, embedded):
    log = embedded.open_log("buckets", partitions=2, buckets=3)
    assert len(wire.metadata("buckets")["buckets"].partitions) == 6
    assert wire.produce(batch(b"v"), "buckets", 4) == 0
    assert [(m.partition, m.bucket) for m in log.read()] == [(1, 1)]


def test_a_null_value_without_a_key_outlasts_compaction(wire, embedded):
    wire.produce(batch(record(None), record(b"old", b"k"), record(None, b"k"), record(b"", b"e")))
    log = embedded.open_log("t")
    log.configure(compact=True, tombstone_ttl=0)
    log.compact()
    assert wire.values() == [None, b""]


@pytest.mark.parametrize("version", range(3))
def test_an_old_message_format_is_refused(wire, version, caplog):
    partitions = [{"index": 0, "records": bytes(16) + b"\1" + bytes(20)}]
    answer = wire.ask(
        apis.PRODUCE, version, acks=1, topic_data=[{"name": "t", "partition_data": partitions}]
    )
    [partition] = answer.responses[0].partition_responses
    assert partition.error_code == Code.UNSUPPORTED_FOR_MESSAGE_FORMAT
    assert "set the client's version to 2.4" in caplog.text
