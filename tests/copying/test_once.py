import os
import tracemalloc

import pytest

import kvlog
from kvlog import ConfigError, CorruptionError, LogManager, LogNotFoundError, dead_letter_log
from kvlog_store.format.partitioners import hash_key
from kvlog_store.records import StoredOptions
from tests.copying.verbs import add, notes, read, status, stored
from tests.support.damage import PER_FILE, Victim, at, flip, snapshot, zero
from tests.support.formats import identity_of, opened, unpack
from tests.support.logs import drained, named, numbered
from tests.support.processes import run, running


def test_there_and_back_keeps_messages_options_and_markers(source, location, backup):
    add(source, numbered(30), partitions=2, buckets=2, timeslice=60, ttl=3600, max_bytes=10**7)
    read(source, "Billing")
    add(source, numbered(10, 30))
    add(source, [], "empty")
    before = snapshot(source)
    report = kvlog.copy(source, location)
    assert report.logs == (
        kvlog.CopiedLog(name="empty", messages=0),
        kvlog.CopiedLog(name="log", messages=40, markers=("Billing",)),
    )
    assert snapshot(source) == before
    assert kvlog.copy(location, backup) == report
    for copy in (location, backup):
        assert stored(copy) == stored(source)
        assert status(copy).options == status(source).options
        assert sorted(read(copy, "Billing")) == numbered(10, 30)
        assert kvlog.verify(copy).ok


def test_a_marker_inside_a_frame_resumes_at_the_same_message(source, location):
    def stop_at_seven(message):
        if message.content == b"7":
            raise KeyError

    with LogManager(source) as manager:
        log = manager.open_log("log")
        log.add_many(numbered(10)).result()
        with pytest.raises(KeyError):
            log.drain(named(), stop_at_seven)
    kvlog.copy(source, location)
    assert read(location) == numbered(3, 7)


def test_a_second_run_copies_only_what_is_new(source, location):
    add(source, numbered(5), partitions=2)
    read(source)
    kvlog.copy(source, location)
    assert kvlog.copy(source, location).messages == 0
    add(source, numbered(5, 5))
    read(source)
    add(source, [b"last"])
    seen = []
    report = kvlog.copy(source, location, progress=seen.append)
    assert (report.messages, notes(report)) == (6, "")
    assert [(p.log, p.done, p.total) for p in (seen[0], seen[-1])] == [("log", 0, 6), ("log", 6, 6)]
    assert stored(location) == stored(source)
    assert read(location) == [b"last"]


def test_gaps_at_the_start_middle_and_end_keep_their_positions(source, location):
    victim = Victim(source)
    victim.file(1).unlink()
    flip(victim.file(2), at(1, 200))
    zero(victim.file(3), at(0))
    zero(victim.file(3), at(4))
    lost = victim.repair().lost
    assert lost > PER_FILE + 2
    kvlog.copy(source, location)
    assert kvlog.copy(source, location).messages == 0
    assert stored(location) == stored(source)
    assert status(location).markers["m"].missed == status(source).markers["m"].missed == lost - 2
    assert status(location).appended == status(source).appended


def test_a_backup_that_fell_behind_retention_goes_on_and_says_so(source, location, backup):
    add(source, numbered(3), delete_when_read=True)
    kvlog.copy(source, location)
    add(source, numbered(4, 3))
    with LogManager(source) as manager:
        drained(log := manager.open_log("log"))
        log.trim()
    add(source, [b"kept"])
    report = kvlog.copy(source, location)
    assert (report.ok, report.logs[0].missed) == (False, 4)
    assert "4 messages left the source" in notes(report)
    assert [message[0] for message in stored(location)] == [*numbered(3), b"kept"]
    assert kvlog.verify(location).ok
    assert notes(kvlog.copy(source, backup)) == ""
    assert (read(backup), status(backup).markers["m"].missed) == ([b"kept"], 0)


def test_a_marker_is_not_moved_back_nor_under_its_readers(source, location):
    add(source, numbered(3))
    read(source, "busy")
    read(source, "ahead")
    add(source, numbered(3, 3))
    kvlog.copy(source, location)
    assert read(location, "ahead") == numbered(3, 3)
    read(source, "busy")
    with LogManager(location) as manager:
        log = manager.open_log("log", read_lag_time=3600)
        with log.register_reader(named("busy"), print):
            report = kvlog.copy(source, location)
    assert "'ahead' is further on" in notes(report)
    assert "'busy' is in use" in notes(report)
    assert report.logs[0].markers == ()
    assert (read(location, "ahead"), read(location, "busy")) == ([], numbered(3, 3))


def test_a_marker_that_lost_its_name_is_not_left_out_in_silence(source, backup):
    add(source, numbered(3))
    read(source, "Billing")
    next(source.glob("*/markers/*/name")).unlink()
    kvlog.repair(source)
    assert "has lost its name" in notes(kvlog.copy(source, backup))


def test_dead_letters_come_along(source, backup):
    def fail(message):
        raise KeyError

    with LogManager(source) as manager:
        log = manager.open_log("a.b")
        log.add(b"poison").result()
        log.register_reader(named(), fail, max_attempts=1).wait_until_caught_up(30)
        for other in ("a", dead_letter_log("a", "b"), dead_letter_log("a.bc", "m")):
            manager.open_log(other)
    report = kvlog.copy(source, backup, "a.b")
    assert [log.name for log in report.logs] == [dead_letter_log("a.b", "m"), "a.b"]
    with LogManager(backup) as manager:
        log = manager.open_log("a.b")
        assert log.redrive("m") == 1
        assert drained(log) == [b"poison"]


@pytest.mark.parametrize("count", [1, 3, 5])
def test_other_messages_are_refused_before_any_change(source, location, count):
    add(source, numbered(3))
    add(location, numbered(count))
    before = stored(location)
    with pytest.raises(ConfigError, match="holds other messages"):
        kvlog.copy(source, location)
    assert (stored(location), status(location).standby) == (before, False)


def test_a_copy_that_has_taken_its_own_messages_is_refused(source, backup):
    add(source, numbered(3))
    kvlog.copy(source, backup)
    add(backup, [b"own"])
    add(source, numbered(3, 3))
    with pytest.raises(ConfigError, match="holds other messages"):
        kvlog.copy(source, backup)


def test_other_messages_are_refused_even_where_the_source_has_none_left(source, backup):
    victim = Victim(source)
    victim.file(1).unlink()
    victim.repair()
    with LogManager(backup) as manager:
        log = manager.open_log("log", partitions=2, timeslice=60)
        key = next(key for key in numbered(9) if hash_key(key) % 2 == 0)
        log.add(b"own", key=key)
    with pytest.raises(ConfigError, match="holds other messages"):
        kvlog.copy(source, backup)


@pytest.mark.parametrize("shape", [{"partitions": 2}, {"buckets": 2}, {"timeslice": 5}])
def test_another_shape_is_refused(source, backup, shape):
    add(source, numbered(3))
    add(backup, [], **shape)
    with pytest.raises(ConfigError, match=f"has {next(iter(shape))}="):
        kvlog.copy(source, backup)


@pytest.mark.parametrize("empty", [False, True], ids=["missing", "empty"])
@pytest.mark.parametrize("release", [1, 2])
def test_a_missing_or_empty_copy_takes_older_cursors(tmp_path, location, release, empty):
    source = unpack(f"release-{release}", tmp_path / "source")
    if empty:
        add(location, [], "orders", partitions=2)
    for _ in range(2):
        assert kvlog.copy(source, location, "orders").logs[0].keeps_cursors
    with LogManager(source, read_only=True) as old, LogManager(location) as new:
        cursor = old.open_log("orders").cursor("start")
        assert len(list(new.open_log("orders").read(after=cursor))) == {1: 8, 2: 14}[release]


def test_an_open_destination_gets_the_id_at_a_later_run(source, location):
    add(source, numbered(3))
    with opened(location, create=StoredOptions()):
        (copied,) = kvlog.copy(source, location).logs
    assert (copied.messages, copied.keeps_cursors) == (3, False)
    assert kvlog.copy(source, location).logs[0].keeps_cursors
    assert identity_of(location).id == identity_of(source).id


def test_an_earlier_log_of_the_name_is_refused_though_no_frame_can_tell(source, backup):
    add(backup, numbered(3))
    with opened(source, create=StoredOptions()) as log:
        log.skip_to(0, 10)
    add(source, [b"new"])
    with pytest.raises(ConfigError, match="another log of that name"):
        kvlog.copy(source, backup)


def test_the_partitioner_comes_along_and_is_part_of_the_shape(source, location, backup):
    with opened(source, create=StoredOptions(partitioner="murmur2")):
        pass
    kvlog.copy(source, location)
    assert status(location).options.partitioner == "murmur2"
    add(backup, [], partitioner="xxh3")
    with pytest.raises(ConfigError, match="partitioner='xxh3', and the source has 'murmur2'"):
        kvlog.copy(source, backup)


def test_a_location_is_not_copied_onto_itself(location, tmp_path):
    add(location, numbered(3))
    alias = location
    if os.path.isdir(location):
        (alias := tmp_path / "alias").symlink_to(location)
    with pytest.raises(ConfigError, match="both"):
        kvlog.copy(location, alias)


def test_a_missing_source_creates_nothing(source, backup):
    with pytest.raises(LogNotFoundError, match="no logs"):
        kvlog.copy(source, backup)
    add(source, [])
    with pytest.raises(LogNotFoundError, match="'log'"):
        kvlog.copy(source, backup, "lag")
    with pytest.raises(TypeError, match="progress"):
        kvlog.copy(source, backup, progress=True)
    assert not backup.exists()


def test_damage_in_the_source_stops_it(source, backup):
    flip(Victim(source).file(2), at(1, 200))
    with pytest.raises(CorruptionError, match="page 1"):
        kvlog.copy(source, backup)
    assert status(backup).markers == {}


def test_a_bounded_log_arrives_in_segments_that_can_be_dropped(source, backup):
    add(source, [bytes(1000)] * 150, max_bytes=400_000, when_full="drop_oldest", durable=False)
    kvlog.copy(source, backup)
    sizes = [path.stat().st_size for path in backup.glob("*/*/*.dq")]
    assert len(sizes) > 1
    assert max(sizes) < 400_000 / 4


KILLED = """
def progress(now):
    if now.done > int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
copy(sys.argv[1], sys.argv[2], progress=progress)
"""


def test_it_resumes_after_a_kill(source, shared):
    add(source, [b"%d" % n + bytes(100_000) for n in range(60)], partitions=2, ttl=3600)
    read(source)
    for _ in range(2):
        run(KILLED, source, shared, 0, status=-9)
        assert (status(shared).markers, status(shared).options.ttl) == ({}, 3600)
    assert 0 < kvlog.copy(source, shared).messages < 60
    assert stored(shared) == stored(source)
    assert (status(shared).options.ttl, status(shared).markers["m"].lag) == (3600, 0)


BUSY = """
with LogManager(sys.argv[1]) as manager:
    log = manager.open_log("log", buckets=2, timeslice=0.05, durable=False)
    log.register_reader(ReadMarker.from_identifier_or_start("m"), lambda message: None)
    print(flush=True)
    for n in range(10**9):
        log.add(b"%d" % n).result()
        time.sleep(0.001)
"""


def test_it_backs_up_a_live_log(source, backup):
    with running(BUSY, source) as process:
        process.stdout.readline()
        runs = 0
        while runs < 15:
            assert process.poll() is None
            runs += kvlog.copy(source, backup).messages > 0
            assert kvlog.verify(backup).ok
    kvlog.copy(source, backup)
    assert stored(backup) == stored(source)
    assert read(backup) == read(source)


def test_memory_stays_bounded(source, backup):
    add(source, [bytes(100_000)] * 300, durable=False)
    tracemalloc.start()
    try:
        assert kvlog.copy(source, backup).messages == 300
        assert kvlog.verify(backup).ok
        assert tracemalloc.get_traced_memory()[1] < 10 * 1024 * 1024
    finally:
        tracemalloc.stop()
