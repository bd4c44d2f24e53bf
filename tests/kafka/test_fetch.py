import datetime

import pytest

from kvlog import LogManager
from kvlog.kafka import list_offsets
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog_store.folder.log import FolderLog
from tests.kafka.wire import batch, batches_in, record, records_in
from tests.support.damage import Victim, at, flip
from tests.support.logs import numbered
from tests.support.processes import run

LONG = 20_000
"""A wait that would end before the socket's timeout, with no records."""


def test_embedded_messages_come_with_all_they_have(wire, embedded):
    log, moment = embedded.open_log("t"), datetime.datetime.fromtimestamp(1.2345, datetime.UTC)
    log.add(b"plain", partition=0).result()
    log.add(b"text", "key", headers={"a": "é"}, partition=0)
    log.add(b"raw", headers=[("a", None)], event_time=moment, partition=0)
    log.delete("key", partition=0)
    times = [int(m.event_time.timestamp() * 1e6 + 0.5) // 1000 for m in log.read()]
    found = records_in(wire.fetch().records)
    assert [(r.offset, r.key, r.value, r.headers) for r in found] == [
        (0, None, b"plain", []),
        (1, b"key", b"text", [("a", "é".encode())]),
        (2, None, b"raw", [("a", None)]),
        (3, b"key", None, []),
    ]
    assert [each.timestamp for each in found] == times
    assert times[2] == 1234


def test_a_waiting_fetch_is_woken_by_each_kind_of_producer(location, start, connect):
    broker = start(location)
    wire, producer = connect(broker), connect(broker)
    wire.create()

    def embedded():
        with LogManager(location) as manager:
            manager.open_log("t").add(b"v")

    def other_process():
        run("LogManager(sys.argv[1]).open_log('t').add(b'v')", location)

    ways = [lambda: producer.produce(batch(b"v")), embedded, other_process]
    for offset, produce in enumerate(ways[: 2 if location.startswith("memory") else 3]):
        wire.send_fetch({("t", 0): offset}, wait=LONG)
        producer.fetch(offset)
        assert wire.is_silent()
        produce()
        assert [each.offset for each in records_in(wire.fetched()[0].records)] == [offset]


def test_a_fetch_waits_for_its_minimum(broker, wire, connect):
    producer = connect(broker)
    wire.send_fetch({("t", 0): 0, ("t", 1): 0}, wait=LONG, least=1000)
    for lane in 0, 0, 1:
        assert wire.is_silent()
        producer.produce(batch(bytes(300)), lane=lane)
    assert [len(records_in(each.records)) for each in wire.fetched()] == [2, 1]


def test_an_idle_fetch_ends_empty_and_reads_nothing(wire, monkeypatch):
    wire.fetch()
    monkeypatch.delattr(FolderLog, "lane_info")
    answer = wire.fetch(wait=20)
    assert (answer.error_code, answer.records, answer.high_watermark) == (0, b"", 0)


@pytest.mark.parametrize("limit", ["most", "each"])
def test_only_the_first_record_may_pass_the_limit(wire, limit):
    for lane in 0, 1:
        wire.produce(batch(*[bytes(1000)] * 10), lane=lane)
    for size, counts in (1, [1, 0]), (3500, [3, 0 if limit == "most" else 3]):
        wire.send_fetch({("t", 0): 2, ("t", 1): 0}, **{limit: size})
        assert [len(records_in(each.records)) for each in wire.fetched()] == counts


def test_small_fetches_walk_through_large_frames(wire):
    for first in 0, 500:
        wire.produce(batch(*numbered(500, first)))
    got = []
    while len(got) < 1000:
        got += [each.value for each in records_in(wire.fetch(len(got), each=700).records)]
    assert got == numbered(1000)


def test_an_erased_record_is_not_served_from_memory(wire, embedded):
    wire.produce(batch(record(b"kept", b"a"), record(b"secret", b"b")))
    wire.fetch(most=1)
    embedded.open_log("t").erase("b")
    [marker] = batches_in(data := wire.fetch(1).records)
    assert (marker.is_control_batch, marker.next_offset, b"secret" in data) == (True, 2, False)


def test_an_offset_outside_the_lane_is_out_of_range(wire, embedded):
    log = embedded.open_log("small", max_bytes=65_536, when_full="drop_oldest")
    for _ in range(20):
        log.add(bytes(8000)).result()
    start, end = (wire.offset_at(place, "small").offset for place in (-2, -1))
    assert (0 < start < 20, end) == (True, 20)
    codes = [wire.fetch(at, "small", wait=LONG).error_code for at in (-1, start - 1, start, 21)]
    assert codes == [Code.OFFSET_OUT_OF_RANGE] * 2 + [Code.NONE, Code.OFFSET_OUT_OF_RANGE]
    assert wire.fetch(0, "t", 2, wait=LONG).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION


def test_damage_stops_one_partition_at_that_place(folder, start, connect, caplog):
    victim = Victim(folder)
    flip(victim.file(2), at(2, 100))
    (folder / "damaged on purpose").touch()
    wire = connect(start())
    sound = wire.values(0, "log")
    assert len(sound) > 18
    assert sound == victim.lanes[0][: len(sound)]
    wire.send_fetch({("log", 0): len(sound), ("log", 1): 0})
    damaged, other = wire.fetched()
    assert (damaged.error_code, len(records_in(other.records))) == (Code.CORRUPT_MESSAGE, 2)
    assert victim.file(2).name in caplog.text


def test_offsets_by_time_go_by_the_records_own_timestamps(wire, monkeypatch):
    monkeypatch.setattr(list_offsets, "_STRIDE_BYTES", 200)
    times = [50, 10, 30, 70, 20, 20, 90, 60, 80, 95, 5, 40]
    for first in range(0, len(times), 2):
        wire.produce(batch(*(record(bytes(50), timestamp=t) for t in times[first : first + 2])))
    for wanted in [60, 96, *range(0, 100, 5)]:
        found = wire.offset_at(wanted)
        expected = next(((n, time) for n, time in enumerate(times) if time >= wanted), (-1, -1))
        assert (found.offset, found.timestamp) == expected


def test_a_partition_that_is_named_twice_is_read_once(wire):
    wire.produce(batch(b"v"))
    topic = {"topic": "t", "partitions": [{"partition": 0, "partition_max_bytes": 1000}] * 2}
    wire.send(apis.FETCH, max_bytes=1000, topics=[topic] * 2)
    assert len(wire.fetched()) == 1


@pytest.mark.parametrize("version", range(4))
def test_a_fetch_for_the_old_message_formats_is_refused(wire, version, caplog):
    wire.produce(batch(b"v"))
    answer = wire.fetch(version=version)
    assert (answer.error_code, answer.records) == (Code.UNSUPPORTED_VERSION, b"")
    assert "set the client's version to 2.4" in caplog.text


def test_the_first_version_of_list_offsets_gives_lists(wire):
    wire.produce(batch(record(timestamp=10), record(timestamp=20)))
    partitions = [{"timestamp": time} for time in (-2, -1, 15, 99)]
    partitions += [{"timestamp": -1, "max_num_offsets": 0}, {"partition_index": 9}]
    [topic] = wire.ask(
        apis.LIST_OFFSETS, 0, topics=[{"name": "t", "partitions": partitions}]
    ).topics
    assert [each.old_style_offsets for each in topic.partitions] == [[0], [2], [1], [2], [], []]
