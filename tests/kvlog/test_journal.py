"""The journal, with real processes and files. The simulator has the power cuts."""

import contextlib
import os
import shutil
import signal

import pytest

import kvlog
from kvlog import CorruptionError, DiskQueue, LogManager
from kvlog_store.format.journal import HEADER_BYTES
from tests.support.damage import snapshot, zero
from tests.support.journal import LANES, NO_UPKEEP, OPEN, VERBS, commits, hear, say, stored
from tests.support.logs import contents, drained
from tests.support.processes import run, running
from tests.support.waiting import wait_for

HELD_IN_SYNC = """
        commit(b"a")
        before("sync", pause)
        commit(b"b")
        print("confirmed", flush=True)
        input()
"""
SHOW_SYNCS = """
        commit(b"a")
        before("sync", lambda name, why: print(name))
"""


@pytest.fixture
def journal(folder):
    return folder / "log.kvlog" / "journal"


@pytest.fixture
def cut(folder):
    """A log that a crash has left with commit a in its lanes, and b, c and d in its journal."""
    code = """
        commit(b"a"), log.close()
        log = open_log(send_delay=60)
        commit(b"b"), commit(b"c"), commit(b"d"), leave()
    """
    run(OPEN + code, folder)
    return folder


def holders(folder, content):
    return {path.name for path, data in snapshot(folder).items() if content in (data or b"")}


def test_a_commit_to_many_lanes_takes_one_sync_and_touches_no_lane(folder):
    code = "        commit(b'second'), commit(b'third'), leave()"
    assert run(OPEN + SHOW_SYNCS + code, folder).stdout.split() == ["journal", "journal"]
    assert holders(folder, b"third") == {"journal"}


def test_a_large_commit_is_written_only_to_its_lane(folder):
    code = "        log.add(b'large' * 100_000, partition=1).result(), leave()"
    assert set(run(OPEN + SHOW_SYNCS + code, folder).stdout.split()) >= {"000000000001.dq"}
    assert holders(folder, b"large") == {"000000000001.dq"}
    assert stored(folder) == [*commits("a"), b"large" * 100_000]


def test_processes_that_wait_share_the_next_sync(folder, journal):
    waiter = """
        from kvlog_store.folder.journal import sync
        sync.PATIENCE_SECONDS = 60
        before("sync", lambda name, why: print(name))
        commit(sys.argv[2].encode()), leave()
    """
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(running(OPEN + HELD_IN_SYNC, folder))
        assert hear(first) == "paused"
        others = [stack.enter_context(running(OPEN + waiter, folder, name)) for name in "xyz"]
        wait_for(lambda: all(b"\xc4\2%c3" % name in journal.read_bytes() for name in b"xyz"))
        say(first)
        assert "".join(other.stdout.read() for other in others).split() == ["journal"]
        assert stored(folder, read_only=True) == commits(*"abxyz")


def test_a_read_only_reader_gets_nothing_before_the_sync(folder):
    with running(OPEN + HELD_IN_SYNC, folder) as writer:
        assert hear(writer) == "paused"
        with LogManager(folder, read_only=True) as manager:
            log = manager.open_log("log")
            assert sorted(contents(log.read())) == commits("a")
            assert log.status().messages == LANES
            assert list(log.read(after=log.cursor("end"))) == []
            say(writer)
            assert hear(writer) == "confirmed"
            assert sorted(contents(log.read())) == commits("a", "b")


def test_another_reader_gets_nothing_before_a_sync_of_its_own(folder):
    reader = """
        before("sync", lambda name, why: print(name))
        print(len(list(open_log().read()))), leave()
    """
    with running(OPEN + HELD_IN_SYNC, folder) as writer:
        assert hear(writer) == "paused"
        assert run(VERBS + reader, folder).stdout.split() == ["journal", str(2 * LANES)]


def test_after_a_failed_sync_the_entries_are_written_again_before_the_next(folder):
    code = """
        commit(b"a")
        steps = []

        def fail_once(name, why):
            steps.append("sync")
            if steps.count("sync") == 1:
                raise OSError(5, "Input/output error")

        before("sync", fail_once)
        before("pwrite", lambda name, data, at: b"lost3" in data and steps.append("again"))
        try:
            commit(b"lost")
        except StoreError as error:
            print(error)
        commit(b"c")
        assert steps[:3] == ["sync", "again", "sync"], steps
        leave()
    """
    assert "Input/output error" in run(OPEN + code, folder).stdout
    assert stored(folder) == commits("a", "c", "lost")


@pytest.mark.parametrize("durable", [True, False])
def test_the_last_close_leaves_a_header_and_complete_disk_queue_files(folder, journal, durable):
    code = f"""
        first, log = open_log(durable={durable}), open_log()
        commit(b"early"), log.close()
        log = first
        commit(b"late"), log.close()
    """
    run(VERBS + code, folder)
    assert journal.stat().st_size == HEADER_BYTES
    for lane in range(LANES):
        [path] = journal.parent.glob(f"{lane}-0/*.dq")
        with DiskQueue(shutil.copy(path, folder / f"{lane}.dq")) as queue:
            records = b"".join(queue.dequeue_many(99))
        assert records.index(b"early%d" % lane) < records.index(b"late%d" % lane)


def test_a_log_that_falls_quiet_gets_a_checkpoint(folder):
    with running(VERBS + "        log = open_log(); commit(b'quiet'), pause()", folder) as writer:
        assert hear(writer) == "paused"
        wait_for(lambda: "000000000001.dq" in holders(folder, b"quiet3"))


@pytest.mark.parametrize(("max_bytes", "limit"), [(None, 2**21), (2**20, 2**16)])
def test_it_stays_small(folder, journal, max_bytes, limit):
    with LogManager(folder) as manager:
        log = manager.open_log("log", max_bytes=max_bytes, when_full="drop_oldest")
        sizes = set()
        for _ in range(limit // 10_000 * 2):
            log.add(bytes(10_000))
            sizes.add(journal.stat().st_size)
    assert limit * 0.8 < max(sizes) <= limit + 3 * 4096  # the last entry of a lap hangs over


@pytest.mark.parametrize(
    ("count", "read_only"), [(20, False), (100, True)], ids=["a checkpoint", "three laps"]
)
def test_a_reader_that_is_overtaken_gets_every_message_once(folder, read_only, count):
    """That happens between two of its calls, and then again as it is about to read entries."""
    reader = f"""
        log = LogManager(sys.argv[1], read_only={read_only}).open_log("log")
        consumer, stops = log.consumer(ReadMarker.from_start()), [signal.SIGSTOP] * 2
        got = list(consumer.poll(max_messages=1, timeout=30))
        stop = lambda: stops and os.kill(os.getpid(), stops.pop())
        before("pread", lambda name, *_: name == "journal" and stop())
        stop()
        while len(got) < 5 + 2 * {count}:
            got += consumer.poll(timeout=30)
        print([int(message.content) for message in got] == list(range(len(got))))
    """
    writer = """
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=2**22)  # a ring of 256 KiB
        while count := int(input()):
            first = log.status().messages
            for n in range(first, first + count):
                log.add(b"%8000d" % n).result()
            print("added", flush=True)
    """
    with running(VERBS + NO_UPKEEP + writer, folder) as writing:
        say(writing, 5), hear(writing)
        with running(VERBS + NO_UPKEEP + reader, folder) as reading:
            for _ in range(2):
                assert os.WIFSTOPPED(os.waitpid(reading.pid, os.WUNTRACED)[1])
                say(writing, count)
                assert hear(writing) == "added"
                reading.send_signal(signal.SIGCONT)
            assert hear(reading) == "True"


def test_erasing_empties_it_beside_another_writer(folder):
    code = """
        log.add(b"confidential", key="who").result()
        print("added", flush=True)
        input()
        commit(b"a")
        print("added", flush=True)
        input()
    """

    with running(OPEN + code, folder) as writer, LogManager(folder) as manager:
        assert hear(writer) == "added"
        assert "journal" in holders(folder, b"confidential")
        assert manager.open_log("log").erase("who") == 1
        say(writer)
        assert hear(writer) == "added"
        assert not holders(folder, b"confidential")
    assert stored(folder) == commits("a")


def test_a_forked_child_and_its_parent_commit_side_by_side(folder):
    code = """
        commit(b"a")
        pid = os.fork()
        for n in range(50):
            commit(b"%c%d-" % (b"cp"[bool(pid)], n))
        if pid:
            assert os.waitpid(pid, 0)[1] == 0
            commit(b"z")
    """
    run(OPEN + code, folder)
    assert stored(folder) == commits("a", "z", *(f"{who}{n}-" for who in "cp" for n in range(50)))


def test_a_writer_replays_it(cut, journal):
    with LogManager(cut) as manager:
        assert sorted(drained(manager.open_log("log"))) == commits(*"abcd")
    assert journal.stat().st_size == HEADER_BYTES
    assert stored(cut, read_only=True) == commits(*"abcd")


def test_a_lane_that_nobody_uses_gets_its_entries_before_they_are_overwritten(cut):
    code = """
        for _ in range(50):
            log.add(bytes(60_000), partition=0).result()
        leave()
    """
    run(OPEN + code, cut)
    assert holders(cut, b"\xc4\2d3") == {"000000000001.dq"}
    assert stored(cut) == [bytes(60_000)] * 50 + commits(*"abcd")


def test_read_only_users_copy_and_verify_see_it_and_change_nothing(cut, tmp_path):
    before = snapshot(cut)
    assert stored(cut, read_only=True) == commits(*"abcd")
    assert kvlog.verify(cut).logs == (kvlog.VerifiedLog(name="log", messages=4 * LANES),)
    kvlog.copy(cut, tmp_path / "copy")
    assert stored(tmp_path / "copy") == commits(*"abcd")
    assert snapshot(cut) == before


def test_a_last_entry_that_is_torn_is_dropped(cut, journal):
    journal.write_bytes(journal.read_bytes().replace(b"\xc4\2d3", bytes(4)))
    assert kvlog.verify(cut).damage == ()
    assert stored(cut) == commits(*"abcd")[:-1]


@pytest.mark.parametrize("spoilt", [b"\xc4\2c2", b"kvlogjn3"], ids=["entry", "header"])
def test_damage_is_reported_and_a_repair_keeps_what_is_intact(cut, journal, spoilt):
    journal.write_bytes(journal.read_bytes().replace(spoilt, bytes(len(spoilt))))
    for read_only in (True, False):
        with pytest.raises(CorruptionError, match="journal is damaged"):
            stored(cut, read_only=read_only)
    assert kvlog.verify(cut).damage[0].file == str(journal)
    kvlog.repair(cut)
    assert kvlog.verify(cut).damage == ()
    with LogManager(cut) as manager:
        offsets = {m.content: m.offset for m in manager.open_log("log").read()}
    kept = [content for content in commits(*"abcd") if content not in spoilt]
    assert offsets == {content: content[0] - ord("a") for content in kept}


def test_a_repair_takes_from_it_what_a_lane_has_lost(cut):
    (cut / "log.kvlog" / "1-0" / "000000000001.dq").unlink()
    kvlog.repair(cut)
    assert stored(cut) == [content for content in commits(*"abcd") if content != b"a1"]


def check_that_a_repair_mends_its_loss(folder, journal):
    [finding] = kvlog.verify(folder).damage
    assert (finding.file, finding.problem) == (str(journal), "the file is missing")
    [report] = kvlog.repair(folder).logs
    assert [(loss.partition, loss.messages) for loss in report.losses] == [
        (lane, None) for lane in range(LANES)
    ]
    assert kvlog.verify(folder).ok
    run(OPEN + "        commit(b'z'), leave()", folder)
    assert stored(folder) == commits("a", "z")


def test_deleting_it_after_a_crash_is_damage(cut, journal):
    journal.unlink()
    for read_only in (True, False):
        with pytest.raises(CorruptionError, match=r"journal.*is missing"):
            stored(cut, read_only=read_only)
    check_that_a_repair_mends_its_loss(cut, journal)


@pytest.mark.parametrize("durable", [True, False])
def test_a_writer_stops_confirming_once_it_is_deleted(folder, journal, durable):
    code = f"""
        log = open_log(durable={durable})
        commit(b"a"), log.close()
        log = open_log()
        commit(b"b"), pause()
        for _ in range(3):
            try:
                commit(b"c")
                while not {durable}:  # with no sync, it looks only now and then
                    commit(b"c"), time.sleep(0.01)
            except CorruptionError as error:
                print(error.file, flush=True)
        input()
        try:
            log.close()
        except CorruptionError:
            pass
    """
    with running(VERBS + NO_UPKEEP + code, folder) as writer:
        assert hear(writer) == "paused"
        journal.unlink()
        say(writer)
        assert [hear(writer) for _ in range(3)] == [str(journal)] * 3
        assert not kvlog.verify(folder).ok
        say(writer)
        assert writer.wait() == 0
    check_that_a_repair_mends_its_loss(folder, journal)


@pytest.mark.parametrize("when", ["before the open", "under the writer"])
def test_a_damaged_lane_stops_no_other_even_when_the_ring_fills(cut, when):
    code = f"""
        if {when == "under the writer"}:
            commit(b"e")
        pause()
        for n in range(100):
            log.add(bytes(60_000), partition=n % 2 * 2).result()
        try:
            log.add(b"refused", partition=1).result()
        except CorruptionError as error:
            print(error.file, flush=True)
        log.close()
    """
    path = cut / "log.kvlog" / "1-0" / "000000000001.dq"
    if when == "before the open":
        zero(path, 0)
    with running(OPEN + code, cut) as writer:
        assert hear(writer) == "paused"
        zero(path, 0)
        say(writer)
        assert (hear(writer), writer.wait()) == (str(path), 0)
    assert kvlog.repair(cut).lost == 0
    names = "abcd" if when == "before the open" else "abcde"
    assert stored(cut) == [bytes(60_000)] * 100 + commits(*names)
