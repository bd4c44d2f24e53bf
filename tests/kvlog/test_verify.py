import os
import shutil
from unittest import mock

import pytest

import kvlog
from kvlog import ConfigError, LogManager, LogNotFoundError
from kvlog_store.folder import tables
from kvlog_store.folder.lane_files import Ends
from kvlog_store.format import metadata
from kvlog_store.format.frames import Frame
from kvlog_store.fs import disk
from kvlog_store.locations import open_store
from kvlog_store.records import MarkerRecord, Progress
from tests.support.damage import PAGE, at, flip, overwrite, snapshot, zero
from tests.support.logs import drained, numbered
from tests.support.processes import running
from tests.support.stores import append_to, append_to_files


def places(findings):
    return [(finding.file, finding.page) for finding in findings]


def test_sound_logs_are_counted(location):
    with LogManager(location) as manager:
        orders = manager.open_log("Orders/EU", partitions=2, buckets=2)
        orders.add_many(numbered(1000)).result()
        drained(orders, "Billing")
        manager.open_log("empty")
        report = kvlog.verify(location)
    assert report.ok
    assert [(log.name, log.messages, log.notes) for log in report.logs] == [
        ("Orders/EU", 1000, ()),
        ("empty", 0, ()),
    ]
    assert kvlog.verify(location, "Orders/EU").logs == report.logs[:1]


def test_a_wrong_location_or_name_does_not_pass_for_sound(location):
    with pytest.raises(LogNotFoundError, match="no logs"):
        kvlog.verify(location)
    assert not os.path.exists(location)
    with LogManager(location) as manager:
        manager.open_log("orders")
    with pytest.raises(LogNotFoundError, match="'orders'"):
        kvlog.verify(location, "order")
    with pytest.raises(ConfigError):
        kvlog.verify(location, "")
    with pytest.raises(TypeError):
        kvlog.verify(location, 7)


def test_a_body_that_is_no_messages_is_damage_on_any_store(location):
    with LogManager(location) as manager:
        manager.open_log("log").add_many(numbered(3))
    store = open_store(location, read_only=False)
    log = store.open_log("log", None, store.timeouts)
    append_to(log, 0, [Frame(1, 0, b"\xc1")])
    log.close()
    store.close()
    (found,) = kvlog.verify(location).logs
    assert (found.messages, found.ok) == (3, False)
    assert [finding.problem for finding in found.damage] == ["the frame at position 3 is invalid"]


def test_it_finds_all_the_damage_and_changes_nothing(victim):
    flip(victim.file(1), at(1, 60))
    victim.file(2).unlink()
    flip(victim.folder / "log.json", 30)
    flip(victim.folder / "lanes", 1600)
    before = snapshot(victim.location)
    found = victim.verify()
    assert places(found.damage) == [
        (str(victim.folder / "log.json"), None),
        (str(victim.folder / "lanes"), 0),
        (str(victim.file(1)), 1),
        (str(victim.file(2)), 0),
    ]
    assert found.messages == len(victim.messages) - 2 - 18
    assert snapshot(victim.location) == before


@pytest.mark.parametrize(
    "offset",
    [9, metadata.STATE_AT + 3, metadata.SPARE_STATE_AT + 3, at(0, 100), at(4, 3000), at(4, 4094)],
    ids=["queue metadata", "state", "spare state", "write page", "after the frames", "count"],
)
def test_what_a_crash_may_leave_stale_is_damage_only_before_the_newest_file(victim, offset):
    flip(victim.file(2), offset)
    flip(victim.file(3), offset)
    found = victim.verify()
    assert [finding.file for finding in found.damage] == [str(victim.file(2))]
    assert [finding.file for finding in found.notes] == [str(victim.file(3))]
    assert victim.read() == victim.messages


@pytest.mark.parametrize(
    "offset", [40, 150, metadata.UNSURE_AT, metadata.SYNCING_AT, 500, PAGE - 1]
)
def test_unused_bytes_are_checked(victim, offset):
    flip(victim.file(3), offset, 7)
    assert places(victim.verify().damage) == [(str(victim.file(3)), 0)]


def test_a_torn_tail_is_only_a_note(victim):
    synced = victim.file(1, lane=1).read_bytes()[: 2 * PAGE]
    store = open_store(victim.location, read_only=False)
    log = store.open_log("log", None, store.timeouts)
    append_to_files(log, 1, [Frame(1, 0, bytes(range(256)) * 40)])
    log.close()
    overwrite(victim.file(1, lane=1), 0, synced)
    zero(victim.file(1, lane=1), at(2), 512)
    found = victim.verify()
    assert (found.damage, found.messages) == ((), len(victim.messages))
    assert places(found.notes) == [(str(victim.file(1, lane=1)), 1)]
    assert victim.repair().actions == ()


def test_a_file_from_another_log_breaks_the_chain(victim, tmp_path):
    with LogManager(tmp_path / "other") as manager:
        manager.open_log("log").add(b"stranger")
    shutil.copy(tmp_path / "other/log.kvlog/0-0" / victim.file(1).name, victim.file(1))
    problems = [finding.problem for finding in victim.verify().damage]
    assert "the file does not continue the one before it" in problems


def test_a_table_that_lags_by_a_crash_is_sound(victim):
    overwrite(victim.folder / "lanes", 0, tables.encode_row(Ends(oldest=1, newest=2)))
    found = victim.verify()
    assert (found.damage, found.messages) == ((), len(victim.messages))


def test_a_marker_past_the_end_is_damage(victim):
    path = victim.folder / "markers/m/positions"
    overwrite(path, 0, tables.encode_row(MarkerRecord(progress=Progress(position=1000))))
    assert places(victim.verify().damage) == [(str(path), None)]
    assert "moved back" in victim.repair().actions[0]


def test_a_page_that_the_disk_cannot_read_is_damage(victim, monkeypatch):
    bad = victim.file(2).stat().st_ino

    def pread(fd, size, offset):
        if os.fstat(fd).st_ino == bad and offset <= at(2) < offset + size:
            raise OSError(5, "Input/output error")
        return os.pread(fd, size, offset)

    monkeypatch.setattr(disk, "pread", pread)
    assert places(victim.verify().damage) == [(str(victim.file(2)), 2)]
    assert victim.repair().lost == 2


BUSY = """
with LogManager(sys.argv[1]) as manager:
    log = manager.open_log(
        "log", buckets=2, timeslice=0.02, durable=False, max_bytes=400_000,
        when_full="drop_oldest", delete_when_read=True, send_delay=0, read_batch_size=5,
    )
    log.register_reader(ReadMarker.from_identifier_or_start("Reader"), lambda message: None)
    log.add(b"first")
    print(flush=True)
    for n in range(10**9):
        log.add(bytes(n * 37 % 6000))
        if n % 100 == 0:
            log.trim()
"""


def test_it_is_safe_beside_writers_readers_and_retention_and_after_their_death(tmp_path):
    with running(BUSY, tmp_path) as process:
        process.stdout.readline()
        seen = set()
        while len(seen) < int(os.environ.get("KVLOG_TEST_ROUNDS", "60")):
            assert kvlog.verify(tmp_path).damage == ()
            assert process.poll() is None
            seen.add(min(os.listdir(tmp_path / "log.kvlog/0-0"), default=None))
    assert kvlog.verify(tmp_path).damage == ()


def test_an_interrupted_repair_is_noted_until_one_finishes(victim, monkeypatch):
    victim.file(2).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(disk, "link", mock.Mock(side_effect=KeyboardInterrupt))
        (victim.folder / "lanes").write_bytes(b"")
        with pytest.raises(KeyboardInterrupt):
            kvlog.repair(victim.location)
    assert "did not finish" in victim.verify().notes[0].problem
    victim.repair()
    assert victim.verify().notes == ()
