"""What the two older releases stored opens whole, and the first writer upgrades it."""

import contextlib
import errno
import json
import queue
from unittest import mock

import pytest

import kvlog
from kvlog import ConfigError, Cursor, DiskQueue, LogManager, LogNotFoundError, ReadMarker
from kvlog_store.folder import tail
from kvlog_store.folder.lane_files import LaneFiles
from kvlog_store.format.frames import Body, encode_frame
from kvlog_store.fs import disk
from tests.support.damage import at, flip, snapshot
from tests.support.formats import identity_of, open_in_older_release, unpack
from tests.support.journal import hear, say
from tests.support.logs import contents, named, numbered
from tests.support.processes import run, running, start_together

DEAD = "orders.billing.dead"
CURSORS = {1: "lAHO4lkilMCSAAHK9H3D", 2: "lAHO4lkilMQIf5tP-SYeCaGSAAFfeqT9"}
"""Just after the first message of "orders", as the second release gave them."""


@pytest.fixture(params=[1, 2])
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    yield unpack(f"release-{release}", tmp_path)
    assert kvlog.verify(tmp_path / "data").damage == ()


@pytest.fixture
def expected(stored):
    return json.loads(stored.with_name("expected.json").read_text())


def describe(log):
    messages = [
        [m.partition, m.timestamp.isoformat(), m.sender_id, m.id, repr(fields)]
        for m in log.read()
        for fields in [(m.key, m.content, dict(m.headers))]
    ]
    markers = {name: [m.lag, m.attempts, m.last_error] for name, m in log.status().markers.items()}
    return {"messages": messages, "markers": markers}


def everything(location, **options):
    with LogManager(location, **options) as manager:
        return {name: describe(manager.open_log(name)) for name in manager.log_names()}


def after_the_cursor(location, release, **options):
    with LogManager(location, **options) as manager:
        return len(list(manager.open_log("orders").read(after=Cursor.parse(CURSORS[release]))))


def formats(location, *names):
    return [identity_of(location, name).format for name in names]


def test_the_crash_has_left_messages_only_in_the_journal(tmp_path):
    files = snapshot(unpack("release-2", tmp_path))
    assert [p.name for p, data in files.items() if b"journaled" in (data or b"")] == ["journal"]
    assert (tmp_path / "expected.json").read_text().count("journaled") == 6


def lanes_of(location, name, **options):
    with LogManager(location, **options) as manager:
        messages = list(manager.open_log(name).read())
    return [[(m.offset, int(m.content)) for m in messages if m.partition == n] for n in range(4)]


@pytest.mark.parametrize("name", ["log", "lax"])
def test_whatever_a_crash_has_left_of_a_lane_is_read_and_then_upgraded(tmp_path, name):
    code = """
        def show(log):
            print(sorted((m.partition, m.offset, int(m.content)) for m in log.read()), flush=True)

        show(LogManager(sys.argv[1], read_only=True).open_log(sys.argv[2]))
        input()
        log = LogManager(sys.argv[1]).open_log(sys.argv[2])
        for lane in range(4):
            log.add(b"6", partition=lane).result()
        show(log)
        os._exit(0)
    """
    before = snapshot(location := unpack("crash-2", tmp_path))
    with running(code, location, name) as process:
        for count in (6, 7):
            assert hear(process) == str([(lane, n, n) for lane in range(4) for n in range(count)])
            if count == 6:
                assert snapshot(location) == before
                say(process)
    assert (formats(location, name), kvlog.verify(location).damage) == ([3], ())
    assert lanes_of(location, name) == [[(n, n) for n in range(7)]] * 4


@pytest.mark.parametrize("hurt", ["journal", "1-0/000000000001.dq"])
def test_a_repair_upgrades_a_crashed_log_that_is_also_damaged(tmp_path, hurt):
    location = unpack("crash-2", tmp_path)
    flip(location / "log.kvlog" / hurt, 9 if hurt == "journal" else at(1, 100))
    with pytest.raises(kvlog.CorruptionError):
        lanes_of(location, "log")
    assert kvlog.repair(location, "log").lost == (hurt != "journal")
    expected = [[(n, n) for n in range(6)] for _ in range(4)]
    del expected[1][: hurt != "journal"]
    assert (formats(location, "log"), lanes_of(location, "log")) == ([3], expected)


def test_reading_verifying_and_copying_find_everything_and_change_nothing(stored, expected):
    before = snapshot(stored)
    assert everything(stored, read_only=True) == expected
    counts = {log.name: log.messages for log in kvlog.verify(stored).logs}
    assert counts == {name: len(log["messages"]) for name, log in expected.items()}
    kvlog.copy(stored, backup := stored.with_name("backup"))
    assert everything(backup, read_only=True) == expected
    assert set(formats(backup, *expected)) == {3}
    assert snapshot(stored) == before


def test_a_writer_upgrades_it_and_goes_on(stored, expected, release):
    old, count = identity_of(stored, "orders"), len(expected["orders"]["messages"])
    assert everything(stored) == expected
    new = identity_of(stored, "orders")
    assert (old.format, new.format, new.upgraded) == (release, 3, release == 1)
    assert new.id == old.id if release == 2 else len(new.id) == 32
    code = """
        with LogManager(sys.argv[1]) as manager:
            log, got = manager.open_log("orders"), []
            log.add(b"new", key="k", idempotency_key="i").result()
            print(log.redrive("billing"))
            log.drain(ReadMarker.from_identifier_or_start("billing"), got.append)
            print(sorted(m.content for m in got if b"journaled" not in m.content), len(got))
    """
    assert run(code, stored).stdout == f"1\n[b'new', b'order 3'] {count - 6}\n"
    assert after_the_cursor(stored, release) == count
    assert identity_of(stored, "orders") == new


def test_a_compacted_log_has_its_keys(tmp_path):
    with LogManager(unpack("release-2", tmp_path)) as manager:
        prices = manager.open_log("prices", compact=True, compression="zstd")
        assert (prices.get("0"), prices.get("1").content) == (None, b"19 " * 50)
        prices.add(b"new", key="1")
        assert prices.compact().messages == 1
    assert kvlog.verify(tmp_path / "data").ok


def test_a_queue_goes_on(stored):
    with DiskQueue(stored.with_name("queue")) as records:
        assert records.dequeue_many(99) == [bytes([n]) * (n * 40) for n in range(5, 20)]


def test_processes_that_open_it_at_once_all_succeed(stored, expected):
    code = """
        with LogManager(sys.argv[1]) as manager:
            print(flush=True)
            input()
            log = manager.open_log("orders")
            print(log.cursor("start"))
            log.add(b"new").result()
    """
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running(code, stored)) for _ in range(3)]
        start_together(processes)
        assert len({process.stdout.read() for process in processes}) == 1
        assert [process.wait() for process in processes] == [0] * 3
    found = everything(stored)["orders"]["messages"]
    assert len(found) == len(expected["orders"]["messages"]) + 3


@pytest.mark.parametrize("lock", ["flock", "byte"])
def test_it_is_refused_while_an_older_release_has_the_log_open(stored, expected, lock):
    before = snapshot(stored / "orders.kvlog")
    with open_in_older_release(stored / "orders.kvlog", lock), LogManager(stored) as manager:
        for use in (manager.open_log, manager.upgrade_log):
            with pytest.raises(ConfigError, match=r"'orders'.*older kvlog release"):
                use("orders")
        with LogManager(stored, read_only=True) as reader:
            assert len(list(reader.open_log("orders").read())) >= 8
    assert snapshot(stored / "orders.kvlog") == before
    assert everything(stored) == expected


def test_a_read_only_manager_goes_on_when_it_is_upgraded(stored, expected):
    old, got = len(expected["orders"]["messages"]), queue.Queue()
    with LogManager(stored, read_only=True) as reader, LogManager(stored) as writer:
        seen = reader.open_log("orders")
        start = seen.cursor("start")
        seen.register_reader(ReadMarker.from_now(), got.put).wait_until_caught_up(30)
        log = writer.open_log("orders")
        end = log.cursor("end")
        for content in numbered(3):
            log.add(content, key="k").result()
            assert seen.get("k").content == content
        assert contents(got.get(timeout=30) for _ in range(3)) == numbered(3)
        assert contents(seen.read(after=end)) == numbered(3)
        assert len(list(seen.read(after=start))) == len(list(log.read(after=start))) == old + 3
        log.erase("k")
        assert (seen.get("k"), seen.status().messages) == (None, old)


@pytest.mark.parametrize("operation", ["pwrite", "write_file", "mkdir"])
def test_a_disk_too_full_to_go_on_leaves_it_readable(stored, expected, operation):
    full = OSError(errno.ENOSPC, "full")
    with mock.patch.object(disk, operation, side_effect=full), pytest.raises(kvlog.StoreError):
        everything(stored)
    assert everything(stored, read_only=True) == everything(stored) == expected


def test_upgrade_log_takes_the_dead_letters_along_and_happens_once(stored, release):
    with LogManager(stored, read_only=True) as reader, pytest.raises(ConfigError):
        reader.upgrade_log("orders")
    assert formats(stored, "orders", DEAD) == [release] * 2
    with LogManager(stored) as manager:
        with pytest.raises(LogNotFoundError, match="'orders'"):
            manager.upgrade_log("odors")
        assert manager.upgrade_log("orders") is True
        assert formats(stored, "orders", DEAD) == [3, 3]
        manager.open_log("orders")
        assert manager.upgrade_log("orders") is False


@pytest.mark.parametrize("damaged", [False, True])
def test_a_repair_upgrades_it(stored, expected, release, damaged):
    if damaged:
        flip(stored / "orders.kvlog/log.json", 40)
    assert kvlog.repair(stored).lost == 0
    assert set(formats(stored, *expected)) == {3}
    assert everything(stored, read_only=True) == expected
    assert after_the_cursor(stored, release) == len(expected["orders"]["messages"]) - 1


def test_a_copy_keeps_cursors_and_dead_letters_before_and_after_the_upgrade(stored, release):
    backup, count = stored.with_name("backup"), after_the_cursor(stored, release, read_only=True)
    kvlog.copy(stored, backup)
    first = identity_of(backup, "orders")
    again = kvlog.copy(stored, backup)
    assert {(log.messages, log.notes, log.keeps_cursors) for log in again.logs} == {(0, (), True)}
    assert (identity_of(backup, "orders"), after_the_cursor(backup, release)) == (first, count)
    with LogManager(stored) as manager:
        manager.open_log("orders").add(b"new")
    assert kvlog.copy(stored, backup).messages == 1
    assert identity_of(backup, "orders").id == identity_of(stored, "orders").id
    assert after_the_cursor(backup, release) == count + 1
    with LogManager(backup) as manager:
        assert manager.open_log("orders").redrive("billing") == 1


def test_a_refused_copy_does_not_upgrade_its_destination(stored, tmp_path):
    with LogManager(tmp_path / "other") as manager:
        manager.open_log("orders", partitions=2).add(b"other")
    before = snapshot(stored)
    with pytest.raises(ConfigError, match="other messages"):
        kvlog.copy(tmp_path / "other", stored)
    assert snapshot(stored) == before


def test_a_later_log_of_its_name_takes_neither_its_cursors_nor_its_dead_letters(stored, release):
    with LogManager(stored) as manager:
        (stored / "orders.kvlog").rename(stored.with_name("gone"))
        log = manager.open_log("orders", partitions=2)
        log.add_many(numbered(9))
        log.drain(named("billing"), id)
        assert log.redrive("billing") == 0
    with pytest.raises(ConfigError, match="another log"):
        after_the_cursor(stored, release)


def test_it_is_read_to_its_end_while_its_own_release_appends(tmp_path, release):
    folder = unpack(f"format-{release}", tmp_path)
    [log_folder] = folder.glob("*.kvlog")
    with open_in_older_release(log_folder), LogManager(folder, read_only=True) as reader:
        seen = reader.open_log(*reader.log_names())
        end, files = seen.cursor("end"), LaneFiles(str(log_folder), 0, 1)
        for count in (1, 2):
            frame = encode_frame(Body("s", 0, numbered(1, count - 1)), 0)
            tail.append(files.newest()[1], [frame], None)
            assert contents(seen.read(after=end)) == numbered(count)
