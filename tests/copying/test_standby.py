"""A copy is a standby until something else adds to it, and has branched from then on."""

import asyncio
import datetime
import pickle
import re
import shutil

import pytest
from freezegun import freeze_time

import kvlog
from kvlog import ConfigError, Cursor, LogManager, ReadMarker
from kvlog.log import handle_of
from tests.copying.verbs import add, kept, lags, notes, open_log, read, status, stored
from tests.support.damage import snapshot
from tests.support.logs import contents, numbered
from tests.support.processes import run
from tests.support.waiting import wait_for

RULES = {
    "ttl": {"ttl": 3600},
    "read": {"delete_when_read": True},
    "full": {"max_bytes": 100_000, "when_full": "drop_oldest"},
    "compact": {"compact": True},
}


def let_retention_look(log):
    retention = handle_of(log).use().retention
    for _ in range(3):
        retention.look()
        retention._run()
        if compactor := retention._compactor:
            compactor._run_if_due()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("ending", ["add", "ask"])
def test_a_standby_removes_nothing_by_itself(source, location, rule, ending):
    if rule == "compact" and "nats" in location:
        pytest.skip("it cannot rewrite")
    with freeze_time(datetime.datetime.now() - datetime.timedelta(days=2)):
        add(source, [b"aa" + bytes(20_000)] * 10)
    read(source)
    add(location, [], partitions=1, **RULES[rule])
    kvlog.copy(source, location)
    with open_log(location) as log:
        let_retention_look(log)
        assert (log.status().messages, log.status().standby) == (10, True)
        if ending == "ask":
            assert (log.compact if rule == "compact" else log.trim)().messages
            assert log.status().standby
        else:
            log.add(b"own", b"aa").result()
            assert not log.status().standby
            wait_for(lambda: let_retention_look(log) or log.status().messages < 10)


def test_an_ordinary_program_leaves_an_old_backup_whole(source, backup):
    add(source, numbered(3), ttl=3600)
    kvlog.copy(source, backup)
    add(backup, [b"witness"], "witness")
    done = run(
        """
        with LogManager(sys.argv[1]) as manager:
            log, witness = manager.open_log("log"), manager.open_log("witness")
            log.configure(ttl=0.001)
            witness.configure(ttl=0.001)
            while witness.status().messages:
                time.sleep(0.01)
        with LogManager(sys.argv[1]) as manager:
            print(manager.open_log("log").status().messages)
        """,
        backup,
    )
    assert done.stdout == "3\n"


def test_the_options_are_set_once_and_then_belong_to_the_copy(source, location):
    add(source, numbered(3), ttl=3600, max_bytes=10**7)
    kvlog.copy(source, location)
    assert status(location).options == status(source).options
    with open_log(location) as log:
        log.configure(ttl="30d", max_bytes=None)
    with open_log(source) as log:
        log.configure(delete_when_read=True)
    own = status(location).options
    add(source, [b"more"])
    report = kvlog.copy(source, location)
    assert (report.ok, status(location).options, status(location).standby) == (True, own, True)
    assert "delete_when_read is False in the destination, and True in the source" in notes(report)


def add_from_asyncio(location):
    async def main():
        async with kvlog.aio.LogManager(location) as manager:
            await (await manager.open_log("log")).add(b"own")

    asyncio.run(main())


def in_a_transaction(log):
    with log.transaction() as transaction:
        transaction.add(b"own")


@pytest.mark.parametrize(
    "write",
    [
        lambda log: log.add(b"own"),
        lambda log: log.add_many([b"own"]),
        lambda log: log.add(b"own", "key", idempotency_key="1"),
        lambda log: log.delete("key"),
        in_a_transaction,
    ],
)
@pytest.mark.parametrize("opened_first", [False, True])
def test_any_first_write_is_a_branch(source, backup, write, opened_first):
    add(source, [], partitions=1)
    kvlog.copy(source, backup)
    add(source, numbered(3))
    if not opened_first:
        kvlog.copy(source, backup)
    with open_log(backup) as log:
        kvlog.copy(source, backup)
        write(log)
    with pytest.raises(ConfigError, match="branched at offset 3 of partition 0"):
        kvlog.copy(source, backup)


def test_an_original_that_is_open_becomes_a_standby_and_branches_again(source, backup):
    with open_log(source) as log:
        log.add(b"first").result()
        kvlog.copy(source, backup)
        add_from_asyncio(backup)
        assert kvlog.copy(backup, source).messages == 1
        assert log.status().standby
        log.add(b"back").result()
    assert kvlog.copy(source, backup).messages == 1
    assert (kept(backup), status(backup).standby) == ([b"first", b"own", b"back"], True)


def test_a_copy_in_the_wrong_direction_leaves_the_original_as_it_is(source, location):
    add(source, numbered(3))
    kvlog.copy(source, location)
    assert kvlog.copy(location, source).messages == 0
    assert not status(source).standby
    add(source, [b"more"])
    with pytest.raises(ConfigError, match=r"it is ahead.* ends at 4 and the source at 3"):
        kvlog.copy(location, source)


def test_after_a_failover_a_copy_in_either_direction_changes_nothing(source, location):
    for name in "abc":
        add(source, numbered(5), name)
    read(source, name="a")
    kvlog.copy(source, location)
    for name in "abc":
        add(source, numbered(2, 5), name)
    read(source, name="a")
    add(source, [b"new"], "d")
    add(location, numbered(3, 10), "b")
    before = snapshot(source), [(stored(location, n), lags(location, n)) for n in "abc"]
    with pytest.raises(
        ConfigError, match=r"offset 5 of partition 0.*: 2 in the source, and 3 there"
    ):
        kvlog.copy(source, location)
    with pytest.raises(
        ConfigError, match=r"offset 5 of partition 0.*: 3 in the source, and 2 there"
    ):
        kvlog.copy(location, source)
    assert before == (snapshot(source), [(stored(location, n), lags(location, n)) for n in "abc"])
    assert kept(location, "d") is None


def test_a_branch_is_known_when_no_message_of_before_it_is_left(source, backup):
    add(source, numbered(3), delete_when_read=True)
    kvlog.copy(source, backup)
    for place, count in (source, 9), (backup, 2):
        add(place, numbered(count))
        read(place)
        with open_log(place) as log:
            log.trim()
    for pair in (source, backup), (backup, source):
        with pytest.raises(ConfigError, match="branched at offset 3"):
            kvlog.copy(*pair)


def cursor_after(log, count):
    cursor = log.cursor("start")
    for message in list(log.read())[:count]:
        cursor = cursor.after(message)
    return Cursor.parse(str(cursor))


@pytest.mark.parametrize("restore", [kvlog.copy, shutil.copytree])
def test_a_cursor_of_the_old_history_is_never_taken_for_the_new(source, backup, restore):
    add(source, numbered(5))
    kvlog.copy(source, backup)
    add(source, numbered(5, 5))
    with open_log(source) as log:
        early, at_the_branch, late = (cursor_after(log, count) for count in (3, 5, 10))
    shutil.rmtree(source)
    restore(backup, source)
    add(source, numbered(10, 100))
    with open_log(source) as log:
        assert contents(log.read(after=early)) == numbered(2, 3) + numbered(10, 100)
        assert contents(log.read(after=at_the_branch)) == numbered(10, 100)
        for use in (
            lambda: log.read(after=late),
            lambda: log.consumer(ReadMarker.from_cursor(late)),
            lambda: log.register_reader(ReadMarker.from_identifier_or_cursor("m", late), print),
            lambda: log.read(after=late.after(list(log.read())[-1])),
        ):
            with pytest.raises(ConfigError, match=re.escape("use log.cursor({0: 5})")):
                use()
        assert contents(log.read(after=log.cursor({0: 5}))) == numbered(10, 100)


def test_cursors_from_a_reader_that_began_before_the_branch_are_of_the_new_history(source, shared):
    add(source, numbered(2))
    kvlog.copy(source, shared)
    add(source, numbered(5, 2))
    with LogManager(shared, read_only=True) as manager:
        log = manager.open_log("log")
        with log.consumer(ReadMarker.from_start()) as consumer:
            cursor, messages = consumer.cursor, consumer.poll(timeout=30)
            run('LogManager(sys.argv[1]).open_log("log").add_many([b"x", b"y"]).result()', shared)
            messages += consumer.poll(timeout=30)
            cursors = [consumer.cursor, log.cursor("end")]
    for each in (messages, pickle.loads(pickle.dumps(messages))):
        cursors.append(cursor.after(each[-1]))
    assert len(set(map(str, cursors))) == 1
    add(shared, [b"z"])
    kvlog.copy(shared, again := source.with_name("again"))
    add(again, [b"last"])
    with open_log(shared) as new, open_log(again) as newer, open_log(source) as old:
        assert contents(new.read(after=cursors[0])) == [b"z"]
        assert contents(newer.read(after=cursors[0])) == [b"z", b"last"]
        assert contents(old.read(after=cursor.after(messages[1]))) == numbered(5, 2)
        with pytest.raises(ConfigError, match="has branched from this one"):
            old.read(after=cursors[0])


def test_a_repair_that_rebuilds_the_settings_keeps_the_branches(source, backup):
    add(source, numbered(2))
    kvlog.copy(source, backup)
    add(backup, [b"own"])
    kvlog.copy(backup, again := source.with_name("again"))
    path = again / "log.kvlog" / "log.json"
    path.write_bytes(path.read_bytes().replace(b"checksum", b"########"))
    kvlog.repair(again)
    with open_log(backup) as old, open_log(again) as new:
        assert (list(new.read(after=old.cursor("end"))), new.status().standby) == ([], True)
