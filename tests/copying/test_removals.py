"""What erasing and compaction take from a source goes from its standby too."""

import datetime
import random
import threading

import pytest

import kvlog
from kvlog import ConfigError, LogManager, MissedDeletionsError, dead_letter_log
from kvlog.copying.removals import LaneRemoval
from kvlog_store.nats.catalog import Catalog
from tests.copying.verbs import add, following, kept, lags, open_log, read, status, stored
from tests.nats.verbs import Operator
from tests.support.damage import flip, snapshot
from tests.support.logs import contents, named, numbered
from tests.support.waiting import wait_for

SECRET = b"zz top secret"


def erase(location, key=b"zz"):
    with open_log(location) as log:
        return log.erase(key)


def trim_what_is_read(location):
    read(location)
    with open_log(location) as log:
        log.configure(delete_when_read=True)
        log.trim()


def state(location):
    with LogManager(location, read_only=True) as manager:
        newest = {message.key: message for message in manager.open_log("log").read()}
    return {key: message.content for key, message in newest.items() if not message.deleted}


@pytest.mark.parametrize("trimmed", ["never", "before", "after"])
def test_an_erased_key_goes_from_the_copy(source, location, trimmed):
    add(source, [b"aa", SECRET, b"bb", SECRET], partitions=2)
    add(source, [SECRET, b"cc"], letters := dead_letter_log("log", "m"))
    kvlog.copy(source, location)
    read(location, "own")
    if trimmed == "before":
        trim_what_is_read(source)
    erase(source)
    if trimmed == "after":
        trim_what_is_read(source)
    add(source, [b"zz again"])
    assert kvlog.copy(source, location).ok
    assert (kept(location), kept(location, letters)) == ([b"aa", b"bb", b"zz again"], [b"cc"])
    assert (lags(location)["own"], status(location).standby) == (1, True)
    assert kvlog.verify(location).ok
    if "://" not in location:
        assert not any(
            SECRET in data for data in snapshot(source.with_name("data")).values() if data
        )
    elif "nats" in location:
        assert len(Operator(location).stream_names()) == 1 + 3 + 2


@pytest.mark.parametrize("compact", [False, True])
def test_a_key_goes_though_retention_takes_its_holes_meanwhile(
    source, backup, monkeypatch, compact
):
    def change(removal, frame, change=LaneRemoval.change):
        trim_what_is_read(source)
        return change(removal, frame)

    add(source, [b"aa", SECRET], compact=compact, tombstone_ttl=0)
    kvlog.copy(source, backup)
    with open_log(source) as log:
        log.delete("zz").result()
        log.compact() if compact else log.erase("zz")
    monkeypatch.setattr(LaneRemoval, "change", change)
    kvlog.copy(source, backup)
    assert SECRET not in kept(backup)


def test_an_erase_reaches_the_copy_of_a_copy(source, location, backup):
    add(source, [b"aa", SECRET])
    kvlog.copy(source, location)
    kvlog.copy(location, backup)
    trim_what_is_read(source)
    erase(source)
    kvlog.copy(source, location)
    kvlog.copy(location, backup)
    assert kept(backup) == [b"aa"]


def test_a_key_that_an_earlier_release_has_erased_goes_too(source, location):
    add(source, [b"aa", SECRET, b"bb"])
    kvlog.copy(source, location)
    erase(source)
    (source / "log.kvlog" / "erasures").unlink()
    kvlog.copy(source, location)
    assert kept(location) == [b"aa", b"bb"]


def test_a_late_repeat_does_not_bring_an_erased_message_back(source, location):
    with open_log(source) as log:
        log.add(SECRET, "zz", idempotency_key="1").result()
    kvlog.copy(source, location)
    erase(source)
    kvlog.copy(source, location)
    with open_log(location) as log:
        assert log.add(SECRET, "zz", idempotency_key="1").result().offset == 0
    assert kept(location) == []


def test_a_damaged_list_of_erasures_is_reported_and_stops_no_message(source, backup):
    add(source, [SECRET, b"aa"])
    erase(source)
    flip(source / "log.kvlog" / "erasures", 20)
    report = kvlog.copy(source, backup)
    assert (report.ok, kept(backup)) == (False, [b"aa"])
    assert "erased keys is damaged" in report.logs[0].error
    with pytest.raises(kvlog.CorruptionError):
        erase(source, b"aa")
    assert (kept(source), kvlog.verify(source).ok) == ([b"aa"], False)
    kvlog.repair(source)
    assert (erase(source, b"aa"), kvlog.copy(source, backup).ok, kept(backup)) == (1, True, [])


@pytest.mark.parametrize("copied", [False, True], ids=["missed", "copied"])
@pytest.mark.parametrize("trimmed", [False, True], ids=["whole", "trimmed"])
def test_a_deleted_key_goes_when_its_tombstone_expires(source, location, copied, trimmed):
    add(source, [SECRET], compact=True, tombstone_ttl=0)
    kvlog.copy(source, location)
    if trimmed:
        trim_what_is_read(source)
    with open_log(source) as log:
        log.configure(delete_when_read=False)
        log.add(b"aa", "aa")
        log.delete("zz").result()
    if copied:
        kvlog.copy(source, location)
    read(source)
    with open_log(source) as log:
        log.compact()
    assert kvlog.copy(source, location).ok
    assert [message[:2] for message in stored(location)] == [(b"aa", b"aa")]


def test_a_cursor_in_a_standby_learns_that_it_has_missed_a_deletion(source, backup):
    add(source, [SECRET, b"aa"], compact=True, tombstone_ttl=0)
    kvlog.copy(source, backup)
    with open_log(backup) as standby, open_log(source) as log:
        cursor = standby.cursor("end")
        log.delete("zz").result()
        log.compact()
        kvlog.copy(source, backup)
        with pytest.raises(MissedDeletionsError):
            list(standby.read(after=cursor))
        assert contents(standby.read()) == [b"aa"]


def test_a_copy_that_is_not_compacted_loses_only_whole_keys(source, location):
    add(source, [b"aa1", b"bb1", b"cc1", b"aa2", b"bb2"], compact=True, tombstone_ttl=0)
    add(location, [], partitions=1)
    kvlog.copy(source, location)
    for step, left in (
        (lambda log: None, [b"aa1", b"bb1", b"cc1", b"aa2", b"bb2"]),
        (lambda log: log.erase("cc"), [b"aa1", b"bb1", b"aa2", b"bb2"]),
        (lambda log: log.delete("bb"), [b"aa1", b"aa2"]),
    ):
        with open_log(source) as log:
            step(log)
            log.compact()
        assert kvlog.copy(source, location).ok
        assert kept(location) == left


def test_what_the_source_has_lost_stays(source, backup):
    add(source, numbered(3, 10), compact=True)
    kvlog.copy(source, backup)
    trim_what_is_read(source)
    add(source, [b"aa1", b"aa2"])
    kvlog.copy(source, backup)
    with open_log(source) as log:
        log.compact()
    kvlog.copy(source, backup)
    assert kept(backup) == [*numbered(3, 10), b"aa2"]


def test_a_key_never_goes_in_favour_of_a_message_that_the_copy_lacks(source, backup, monkeypatch):
    def change(removal, frame, change=LaneRemoval.change):
        assert state(backup).keys() == {b"aa", b"bb"}
        if later:
            add(source, [later.pop()])
            with open_log(source) as log:
                log.compact()
        return change(removal, frame)

    add(source, [b"aa1", b"bb1"], compact=True)
    kvlog.copy(source, backup)
    add(source, [b"aa2"])
    with open_log(source) as log:
        log.compact()
    later = [b"bb2"]
    monkeypatch.setattr(LaneRemoval, "change", change)
    assert kvlog.copy(source, backup).ok
    assert kept(backup) == [b"aa2", b"bb2"]


@pytest.mark.parametrize("seed", range(3))
def test_a_standby_has_its_sources_state_and_as_few_files(source, backup, seed):
    chance, keys = random.Random(seed), numbered(30)
    with open_log(
        source, compact=True, tombstone_ttl=0, buckets=1 + seed % 2, durable=False
    ) as log:
        for round_ in range(12):
            for key in chance.choices(keys, k=40):
                log.add(b"%3000d" % round_, key) if chance.random() < 0.8 else log.delete(key)
            log.flush()
            for step in chance.sample([log.compact, lambda: log.erase(chance.choice(keys))], 2):
                if chance.random() < 0.6:
                    assert kvlog.copy(source, backup).ok
                    assert state(backup) == state(source)
                step()
    kvlog.copy(source, backup)
    assert stored(backup) == stored(source)
    assert len(list(backup.glob("*/*/*.dq"))) <= 2 * len(list(source.glob("*/*/*.dq")))
    assert kvlog.verify(backup).ok


def test_a_follower_erases_too(source, shared):
    add(source, [b"aa", SECRET])
    with following(source, shared):
        wait_for(lambda: kept(shared) == [b"aa", SECRET])
        erase(source)
        add(source, [b"bb"])
        wait_for(lambda: kept(shared) == [b"aa", b"bb"])


def test_a_followers_messages_keep_flowing_while_it_erases(source, backup, monkeypatch):
    def change(removal, frame, change=LaneRemoval.change):
        has_begun.set()
        assert may_go_on.wait(30)
        return change(removal, frame)

    has_begun, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(LaneRemoval, "change", change)
    add(source, [b"aa", SECRET])
    with following(source, backup):
        wait_for(lambda: kept(backup) == [b"aa", SECRET])
        erase(source)
        assert has_begun.wait(30)
        add(source, [b"zz again"])
        wait_for(lambda: kept(backup) == [b"aa", SECRET, b"zz again"])
        may_go_on.set()
    assert kept(backup) == [b"aa", b"zz again"]


class TestOnNats:
    def test_an_open_log_is_reported_and_loses_the_key_once_it_is_closed(
        self, source, nats_location
    ):
        add(source, [SECRET, b"aa"])
        kvlog.copy(source, nats_location)
        erase(source)
        add(source, [b"bb"])
        read(source)
        with open_log(nats_location) as log:
            report = kvlog.copy(source, nats_location)
            assert (report.ok, report.messages, report.logs[0].markers) == (False, 1, ("m",))
            assert "keeps keys that the source has erased" in report.logs[0].error
            assert contents(log.read()) == [SECRET, b"aa", b"bb"]
        assert kvlog.copy(source, nats_location).ok
        assert kept(nats_location) == [b"aa", b"bb"]

    def test_superseded_messages_are_no_reason_to_build_it_anew(self, source, nats_location):
        add(source, [b"aa1", b"aa2"], compact=True)
        kvlog.copy(source, nats_location)
        with open_log(source) as log, open_log(nats_location):
            log.compact()
            assert kvlog.copy(source, nats_location).ok

    @pytest.mark.parametrize("step", ["_create_streams", "swap", "delete_by_layout"])
    def test_an_interrupted_rebuild_leaves_a_whole_log_and_in_the_end_no_stream(
        self, source, nats_location, monkeypatch, step
    ):
        async def interrupt(*arguments):
            raise ZeroDivisionError

        add(source, [SECRET, b"aa"])
        with open_log(source) as log:
            log.add(b"later", deliver_at=datetime.timedelta(hours=1))
            with log.consumer(named()) as consumer:
                consumer.poll(timeout=30)
                consumer.commit()
        kvlog.copy(source, nats_location)
        erase(source)
        with monkeypatch.context() as patch:
            patch.setattr(Catalog, step, interrupt)
            with pytest.raises(ZeroDivisionError):
                kvlog.copy(source, nats_location)
        assert kept(nats_location)[-2:] == [b"aa", b"later"]
        assert status(nats_location).markers["m"].waiting == 1
        assert kvlog.copy(source, nats_location).ok
        assert kept(nats_location) == [b"aa", b"later"]
        assert len(Operator(nats_location).stream_names()) == 1 + 2

    def test_a_first_add_during_a_rebuild_wins(self, source, nats_location, monkeypatch):
        def change(removal, frame, change=LaneRemoval.change):
            if next(calls) == 1:
                add(nats_location, [b"own"])
            return change(removal, frame)

        add(source, [SECRET, b"aa"])
        kvlog.copy(source, nats_location)
        erase(source)
        calls = iter(range(100))
        monkeypatch.setattr(LaneRemoval, "change", change)
        with pytest.raises(ConfigError, match="branched at offset 2"):
            kvlog.copy(source, nats_location)
        assert kept(nats_location) == [SECRET, b"aa", b"own"]
        assert len(Operator(nats_location).stream_names()) == 1 + 2
