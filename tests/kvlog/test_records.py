"""Event times, raw headers, tombstones, chosen partitions and partitioners."""

import datetime
import pickle
import sqlite3
import types
import zlib

import pytest

import kvlog
from kvlog import ConfigError, JsonCodec, Outbox, dead_letter_log
from kvlog_store.format.partitioners import murmur2
from tests.support.logs import contents, named, numbered

THEN = datetime.datetime(1969, 7, 20, 20, 17, 40, 5, tzinfo=datetime.UTC)
RAW = [("a", b"\xff"), ("b", None), ("c", b"1"), ("c", b"2"), ("", b"")]


def essence(message):
    return message.content, message.key, message.raw_headers, message.deleted


def test_they_come_back_exactly_in_one_batch_with_plain_messages(manager):
    log = manager.open_log("log", send_delay=600)
    futures = [
        log.add(b"plain"),
        log.add(b"timed", event_time=THEN, headers={"h": "é"}),
        log.add(b"raw", headers=[*RAW[:2], ("c", "1"), ["c", bytearray(b"2")], RAW[4]]),
        log.delete("gone"),
        log.add(b"epoch", event_time=THEN.fromtimestamp(0, datetime.UTC)),
    ]
    plain, timed, raw, tombstone, epoch = sent = [future.result() for future in futures]
    assert list(log.read()) == sent == pickle.loads(pickle.dumps(list(log.read())))
    assert (plain.event_time, plain.raw_headers, plain.deleted) == (plain.timestamp, [], False)
    assert (timed.event_time, timed.raw_headers) == (THEN, [("h", "é".encode())])
    assert (raw.raw_headers, raw.headers) == (RAW, {"a": "\ufffd", "c": "2", "": ""})
    assert (*essence(tombstone), tombstone.value) == (b"", b"gone", [], True, None)
    assert epoch.event_time.year == 1970
    assert list(log.read(since=plain.timestamp)) == sent


def test_transactions_and_add_many_take_them(manager):
    log = manager.open_log("log", partitions=3, send_delay=600)
    log.add(b"first", partition=2)
    for many in ([b"list"] * 2, iter([b"iterator"])):
        log.add_many(many, "k", headers=RAW, event_time=THEN, partition=2)
    with log.transaction("k", partition=2) as transaction:
        transaction.add(b"bare")
        transaction.add(b"whole", headers=RAW, event_time=THEN)
    found = [
        (m.content, m.partition, m.raw_headers == RAW, m.event_time == THEN) for m in log.read()
    ]
    names = [b"first", b"list", b"list", b"iterator", b"bare", b"whole"]
    assert found == [(name, 2, *[name not in (b"first", b"bare")] * 2) for name in names]


def test_a_chosen_partition_wins_over_the_key_and_spares_its_neighbours(manager):
    log = manager.open_log("log", partitions=4, buckets=2, send_delay=600)
    home = log.add(b"", "k").result().partition
    futures = [log.add(b"", "k", partition=n % 4 if n % 2 else None) for n in range(8)]
    assert [future.result().partition for future in futures] == [home, 1, home, 3] * 2
    for use in (log.add_many, lambda _, partition: log.transaction(partition=partition)):
        with pytest.raises(ConfigError, match="partitions 0 to 3"):
            use([b"x"], partition=4)


def test_a_codec_is_not_asked_about_a_tombstone(manager):
    log, got = manager.open_log("log", codec=JsonCodec()), []
    log.add(None, "k")
    log.delete("k")
    log.drain(named(), got.append)
    assert [(m.value, m.deleted) for m in got] == [(None, False), (None, True)]
    with pytest.raises(TypeError, match="needs a key"):
        log.delete(None)


def test_an_event_time_that_could_not_be_read_is_refused(log):
    too_early = datetime.datetime.min.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=1)))
    with pytest.raises(ConfigError, match="outside"):
        log.add(b"a", event_time=too_early)
    latest = datetime.datetime.max.replace(tzinfo=datetime.UTC)
    assert log.add(b"a", event_time=latest).result().event_time == latest


def test_dead_letters_and_redrives_keep_them(manager, log):
    sent = [log.add(b"a", headers=RAW, event_time=THEN).result(), log.delete("k").result()]
    with log.register_reader(named(), lambda m: 1 / 0, max_attempts=1) as subscription:
        subscription.wait_until_caught_up(30)
    assert len(list(manager.open_log(dead_letter_log("log", "m")).read())) == log.redrive("m") == 2
    got = []
    log.drain(named(), got.append)
    assert list(map(essence, got)) == list(map(essence, sent))
    assert (got[0].event_time, got[1].event_time) == (THEN, got[1].timestamp)


def test_a_persistor_refuses_what_it_would_drop(manager):
    log, outbox = (
        manager.open_log("log", partitions=5, partitioner="crc32"),
        Outbox(sqlite3.connect(":memory:")),
    )
    other = types.SimpleNamespace(stage=lambda *arguments, **ignored: ("other", 1))
    for extra in ({"event_time": THEN}, {"partition": 0}, {"headers": RAW}):
        with pytest.raises(ConfigError, match="persistor"):
            log.add(b"a", persistor=other, **extra)
    with pytest.raises(ConfigError, match="cannot take deleted"):
        log.delete("key", persistor=other)
    staged = log.add(b"a", "key", persistor=outbox).result()
    assert (staged.offset, staged.lane) == (None, zlib.crc32(b"key") % 5)
    with pytest.raises(ConfigError, match="staged"):
        log.cursor("end").after(staged)


def test_murmur2_gives_the_values_of_kafkas_own_tests():
    signed = {
        b"21": -973932308,
        b"foobar": -790332482,
        b"a-little-bit-long-string": -985981536,
        b"a-little-bit-longer-string": -1486304829,
        b"lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
        b"abc": 479470107,
    }
    assert {key: murmur2(key) for key in signed} == {k: v & 0x7FFFFFFF for k, v in signed.items()}


@pytest.mark.parametrize(("name", "hash_of"), [("murmur2", murmur2), ("crc32", zlib.crc32)])
def test_a_partitioner_is_stored_and_fixed(manager, name, hash_of):
    manager.open_log("log", partitions=7, partitioner=name).close()
    log = manager.open_log("log")
    for key in numbered(40):
        log.add(key, key)
    log.flush()
    log.add(b"alone", b"alone").result()
    assert len(contents(log.read())) == 41
    assert all(m.partition == hash_of(m.key) % 7 for m in log.read())
    for refused in (
        lambda: log.configure(partitioner="xxh3"),
        lambda: manager.open_log("log", partitioner="xxh3"),
        lambda: manager.open_log("new", partitioner="md5"),
    ):
        with pytest.raises(kvlog.ConfigError, match="partitioner"):
            refused()
