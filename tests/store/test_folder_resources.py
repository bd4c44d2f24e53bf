"""Threads, descriptors and idle work do not follow the number of watchers, lanes or logs."""

import contextlib
import os
import shutil
import sys
import threading

import pytest

from kvlog import ConfigError, LogManager
from kvlog_store.folder import watcher
from kvlog_store.folder.store import FolderStore
from kvlog_store.format.frames import Body, encode_frame
from kvlog_store.fs import descriptors, disk, locks
from kvlog_store.records import Progress, StoredOptions, Timeouts
from tests.support.processes import run, running
from tests.support.stores import append_to
from tests.support.waiting import wait_for

FRAME = encode_frame(Body("s", 0, [b"a"]), 0)

LIMITED = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.fsync = os.fdatasync = id  # thousands of syncs would only slow this down

        def open_files(count):
            for fd in [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]:
                os.close(fd)
"""


@pytest.fixture
def opening(folder):
    with contextlib.ExitStack() as stack:

        def open_log(name="log", *, read_only=False, **options):
            store = FolderStore(str(folder), read_only=read_only)
            log = store.open_log(name, StoredOptions(**options), Timeouts())
            return stack.enter_context(contextlib.closing(log))

        yield open_log


def watcher_threads():
    return [thread for thread in threading.enumerate() if thread.name == "kvlog-watcher"]


def test_a_few_threads_serve_every_watch_of_every_log(opening):
    woken = set()
    logs = {name: opening(name, partitions=2) for name in "abcdefgh"}
    watches = [
        log.watch(lambda lane, key=(name, n): woken.add((*key, lane)), 0.01)
        for name, log in logs.items()
        for n in range(20)
    ]
    assert len(watcher_threads()) == watcher.MOST_WOKEN_LOGS + 1
    watches[20].close()
    append_to(opening("b"), 1, [FRAME])
    append_to(opening("h"), 1, [FRAME])
    expected = {(name, n, 1) for name in "bh" for n in range(20)} - {("b", 0, 1)}
    wait_for(lambda: woken == expected)
    for watch in watches:
        watch.close()
    wait_for(lambda: not watcher_threads())
    with contextlib.closing(logs["a"].watch(woken.add, 0.01)):
        append_to(opening("a"), 0, [FRAME])
        wait_for(lambda: 0 in woken)


def test_a_log_is_polled_once_however_many_watch_it(opening, monkeypatch):
    polls = []
    crowded, lonely = opening("crowded"), opening("lonely")
    monkeypatch.setattr(watcher, "MOST_WOKEN_LOGS", 0)
    with contextlib.ExitStack() as stack:
        for log in [crowded] * 200 + [lonely]:
            stack.callback(log.watch(id, 0.005).close)
        monkeypatch.setattr(watcher._WatchedLog, "poll", lambda self: polls.append(self.live))
        wait_for(lambda: polls.count(lonely.live) >= 10)
        seen = polls.copy()
    assert seen.count(crowded.live) <= seen.count(lonely.live) + 2


def test_a_wake_that_raises_stops_no_other(opening, caplog):
    log, woken = opening(), []
    with (
        contextlib.closing(log.watch(lambda _: 1 / 0, 0.01)),
        contextlib.closing(log.watch(woken.append, 0.01)),
    ):
        append_to(opening(), 0, [FRAME])
        wait_for(lambda: woken)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("has_live", [True, False])
def test_a_read_only_opening_knows_of_appends_and_new_generations(folder, opening, has_live):
    opening().close()
    if not has_live:
        (folder / "log.kvlog" / "live").unlink()
    follower = opening(read_only=True)
    for change in (opening, lambda: append_to(opening(), 0, [FRAME])):
        before = follower.known_ends()
        change()
        wait_for(lambda before=before: follower.known_ends() != before)


def test_idle_calls_touch_no_file(opening, monkeypatch):
    log = opening(partitions=8, max_bytes=10**8)
    append_to(log, 0, [FRAME])
    assert log.size()
    log.tidy()
    for name in ("open_file", "identity", "listdir"):
        monkeypatch.delattr(disk, name)
    log.tidy()
    assert log.known_ends() == [1, 0, 0, 0, 0, 0, 0, 0]
    monkeypatch.undo()


@pytest.mark.parametrize("change", ["none", "append", "replace"])
def test_a_writer_without_room_for_descriptors_sees_what_others_did(
    folder, opening, monkeypatch, change
):
    monkeypatch.setattr(descriptors, "keep", lambda holder: False)
    log, other = opening(), opening()
    before = len(os.listdir("/dev/fd"))
    append_to(log, 0, [FRAME])
    assert len(os.listdir("/dev/fd")) <= before
    if change == "append":
        append_to(other, 0, [FRAME])
    elif change == "replace":
        [path] = folder.rglob("journal")
        os.rename(shutil.copy(path, folder / "copy"), path)
    end = 2 if change == "append" else 1
    assert append_to(log, 0, [FRAME]) == [end]
    assert other.lane_info(0).end == end + 1


def test_512_lanes_under_a_limit_of_256(folder):
    code = """
        import threading
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log", partitions=64, buckets=8)
            for future in [log.add(b"%d" % n, str(n)) for n in range(8000)]:
                future.result()
            assert all(lane.messages for lane in log.status().lanes)
            open_files(150)
            got = []
            subscription = log.register_reader(ReadMarker.from_identifier_or_start("a"), got.append)
            subscription.wait_until_caught_up(90)
            open_files(100)
            assert log.drain(ReadMarker.from_identifier_or_start("b"), id) == 8000
            assert len(got) == len(list(log.read())) == 8000
    """
    assert run(LIMITED + code, folder).stderr == ""


def test_markers_that_wait_for_a_slow_disk_leave_descriptors_free(folder):
    code = """
        import threading
        log = LogManager(sys.argv[1]).open_log("log", partitions=256, durable=False)
        for n in range(256):
            log.add(b"a", partition=n)
        log.flush()
        everyone, counts = threading.Barrier(256), []

        def slow_sync(fd):
            time.sleep(0.02)
            counts.append(len(os.listdir("/dev/fd")))

        os.fdatasync = slow_sync
        marker = ReadMarker.from_identifier_or_start("m")
        subscription = log.register_reader(marker, lambda _: everyone.wait(), concurrency=256)
        subscription.wait_until_caught_up(90)
        subscription.close()
        print(max(counts), flush=True)
        os._exit(0)
    """
    done = run(LIMITED + code, folder)
    assert (int(done.stdout) <= 160, done.stderr) == (True, "")


@pytest.mark.parametrize("lanes", [128, 512])
def test_without_byte_locks_it_refuses_before_it_runs_out(folder, opening, lanes):
    code = """
        sys.modules["kvlog_store.folder.markers"].is_byte_locked = lambda *_: None
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"a").result()
        assert log.drain(ReadMarker.from_identifier_or_start("m"), id) == 1
        try:
            with log.consumer(ReadMarker.from_identifier_or_start("m")) as consumer:
                consumer.poll(timeout=0)
        except ConfigError as error:
            open_files(50)
            print(error)
    """
    opening(partitions=lanes)
    advice = run(LIMITED + code, folder).stdout
    assert ("limit of 256" in advice) == (lanes == 512)


def test_a_system_without_byte_locks_gets_files_instead(folder, opening, monkeypatch):
    monkeypatch.setattr(locks, "_OFD_GETLK", 9999)  # which the kernel refuses as unknown
    monkeypatch.setattr(locks, "_OFD_SETLK", 9999)
    first, *_, last = [opening() for _ in range(20)]
    first.markers.create("m", [Progress()])
    with contextlib.closing(first.markers.claim("m", 0, "first")):
        assert last.markers.claim("m", 0, "last") is None
    assert (folder / "log.kvlog/markers/m/0.lock").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each open log takes a descriptor")
def test_300_written_logs_under_a_limit_of_256(folder):
    code = """
        manager = LogManager(sys.argv[1])
        for n in range(300):
            manager.open_log(f"log-{n}").add(b"a").result()
        open_files(150)
        while len(os.listdir("/proc/self/fd")) > 30:
            time.sleep(0.05)
        manager.open_log("log-298").close()
        print("idle", flush=True)
        input()
    """
    with running(LIMITED + code, folder) as process, LogManager(folder) as manager:
        assert process.stdout.readline() == "idle\n"
        manager.delete_log("log-298")
        for name in ("log-0", "log-297", "log-299"):
            with pytest.raises(ConfigError, match="open elsewhere"):
                manager.delete_log(name)
        shutil.rmtree(folder / "log-299.kvlog")
        manager.open_log("log-299")
        manager.delete_log("log-299")  # the new log is not the one that is open over there
        process.kill()
        process.wait()
        manager.delete_log("log-297")
    assert len([entry for entry in os.listdir(folder) if entry.startswith("log")]) == 297
