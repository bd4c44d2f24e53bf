"""Conditions and tombstones for a key whose messages are outside its own partition."""

import pytest

import kvlog
from kvlog import ConfigError, ConflictError, LogManager
from kvlog.keys.index import LaneIndex
from kvlog.producer.placement import Placement
from kvlog_store.format.partitioners import hash_key
from tests.support.formats import edit_settings
from tests.support.processes import run
from tests.support.stores import store_of

OWN = hash_key(b"k") % 4
FIRST, SECOND = (OWN + 1) % 4, (OWN + 2) % 4


@pytest.fixture(params=[None, 3600], ids=["at once", "in one batch"])
def log(request, manager):
    return manager.open_log("log", partitions=4, send_delay=request.param)


def newest(log):
    """In each partition, whether the key's newest message there is a tombstone."""
    log.flush()
    return {message.partition: message.deleted for message in log.read(key="k")}


def test_a_condition_follows_the_key(log):
    log.add(b"other", "other", partition=FIRST)
    log.add(b"placed", "k", partition=FIRST)
    paid = log.add(b"paid", "k", expected_offset=1)
    with log.transaction(key="k", expected_offset=2) as transaction:
        transaction.add(b"packed")
        transaction.add(b"sent")
    assert (paid.result().partition, log.get("k").offset) == (FIRST, 4)
    for stale in -1, 1:
        with pytest.raises(ConflictError) as conflict:
            log.add(b"late", "k", expected_offset=stale).result()
        assert conflict.value.actual_offset == 4
    assert log.delete("k", expected_offset=4).result().partition == FIRST
    assert newest(log) == {FIRST: True}


def test_keys_are_found_long_after_they_were_placed(location):
    with LogManager(location) as manager:
        log = manager.open_log("log", partitions=4, send_delay=1)
        log.add(b"stray", "k", partition=FIRST)
        at_home = log.add(b"at home", "other")
        for partition in range(4):
            log.add_many([b""] * 20_000, partition=partition)
    with LogManager(location) as manager:
        log = manager.open_log("log")
        assert log.delete("k", expected_offset=0).result().partition == FIRST
        log.add(b"moved", "other", partition=(at_home.result().partition + 1) % 4)
        log.delete("other").result()
        assert [each.deleted for each in log.read(key="other")] == [False, False, True, True]


@pytest.mark.parametrize("second", [OWN, SECOND])
def test_a_condition_on_a_key_in_several_partitions_is_refused(log, second):
    log.add(b"a", "k", partition=FIRST)
    log.add(b"b", "k", partition=second)
    with pytest.raises(ConfigError, match="the key has messages in the partitions"):
        log.add(b"c", "k", expected_offset=0).result()
    with pytest.raises(ConflictError):
        log.add(b"c", "k", expected_offset=-1).result()
    assert log.add(b"c", "k", expected_offset=0, partition=FIRST).result().offset == 1
    assert [message.content for message in log.read()] == [b"a", b"b", b"c"]


@pytest.mark.parametrize("partitions", [[FIRST], [FIRST, SECOND], [OWN, FIRST], []], ids=str)
def test_delete_reaches_each_partition_that_has_the_key(log, partitions):
    for partition in partitions:
        log.add(b"v", "k", partition=partition)
    gone = log.delete("k")
    assert newest(log) == dict.fromkeys(partitions or [OWN], True)
    assert (gone.result() in log.read(key="k"), log.get("k")) == (True, None)


def test_an_add_after_a_delete_stays_the_newest(log):
    log.add(b"old", "k", partition=FIRST)
    log.add(b"old", "k", partition=SECOND)
    log.delete("k")
    log.add(b"new", "k", partition=FIRST)
    assert (newest(log), log.get("k").content) == ({FIRST: False, SECOND: True}, b"new")


def test_a_repeated_delete_is_known_wherever_the_key_is_by_then(log):
    log.add(b"old", "k", partition=FIRST)
    log.delete("k", idempotency_key="once")
    log.add(b"new", "k")
    log.delete("k", idempotency_key="once")
    assert (newest(log), log.get("k").content) == ({FIRST: True, OWN: False}, b"new")


def test_a_message_that_comes_between_the_search_and_the_write_counts(folder, monkeypatch):
    rerouted = Placement.rerouted

    def overtaken(placement, routes):
        other.add(b"first", "k", partition=FIRST).result()
        return rerouted(placement, routes)

    with LogManager(folder) as one, LogManager(folder) as two:
        log, other = one.open_log("log", partitions=4), two.open_log("log")
        other.add(b"", "other", partition=(hash_key(b"other") + 1) % 4).result()
        monkeypatch.setattr(Placement, "rerouted", overtaken)
        with pytest.raises(ConflictError):
            log.add(b"second", "k", expected_offset=-1).result()


def test_a_log_without_strays_is_not_searched(log, monkeypatch):
    monkeypatch.delattr(LaneIndex, "_ask")
    log.add(b"v", "k", partition=OWN)
    log.add(b"keyless", partition=FIRST)
    assert log.delete("k").result().partition == OWN
    assert not store_of(log).identity.has_strays


def test_another_process_and_a_copy_know_of_strays(folder, tmp_path):
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=4)
        kvlog.copy(folder, tmp_path / "copy")
        log.add(b"v", "k", partition=FIRST).result()
    kvlog.copy(folder, tmp_path / "copy")
    script = """
        import sys, kvlog
        print(kvlog.LogManager(sys.argv[1]).open_log("log").delete("k").result().partition)
    """
    assert [int(run(script, each).stdout) for each in (folder, tmp_path / "copy")] == [FIRST] * 2


@pytest.mark.parametrize("event", ["upgrade", "repair"])
def test_a_log_that_cannot_know_takes_it_that_it_has_strays(folder, event):
    with LogManager(folder) as manager:
        manager.open_log("log", partitions=4).add(b"v", "k", partition=FIRST).result()
    if event == "upgrade":
        edit_settings(folder / "log.kvlog", format=2, has_strays=False)
    else:
        (folder / "log.kvlog" / "log.json").write_bytes(b"")
        kvlog.repair(folder)
    with LogManager(folder) as manager:
        assert store_of(manager.open_log("log")).identity.has_strays


@pytest.mark.parametrize("location", ["folder", "memory"], indirect=True)
def test_compaction_takes_a_deleted_key_from_every_partition(log):
    log.configure(compact=True, tombstone_ttl=0)
    for partition in OWN, FIRST, SECOND:
        log.add(b"v", "k", partition=partition)
    log.delete("k", partition=FIRST, event_time="2026-01-01").result()  # as format 2 had Kafka's
    log.compact()
    assert (newest(log), log.get("k")) == ({OWN: False, FIRST: True, SECOND: False}, None)
    log.delete("k").result()
    log.compact()
    assert newest(log) == {}
