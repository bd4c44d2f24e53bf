"""A folder that is restored, removed or replaced: before a program starts, or under it."""

import contextlib
import os
import shutil
import signal

import pytest

import kvlog
from kvlog import LogManager, LogNotFoundError
from tests.support.damage import snapshot
from tests.support.logs import contents, drained, numbered
from tests.support.processes import run, running
from tests.support.stores import checkpoint


def add(folder, messages):
    with LogManager(folder) as manager:
        (log := manager.open_log("log")).add_many(messages).result()
        checkpoint(log)


def restore_data(backup, log_folder):
    shutil.rmtree(log_folder / "0-0")
    shutil.copytree(backup / "0-0", log_folder / "0-0")
    shutil.copy(backup / "lanes", log_folder / "lanes")


@pytest.mark.parametrize("kept", [0, 40])
@pytest.mark.parametrize("count", [10, 150])
@pytest.mark.parametrize("reader_first", [True, False])
@pytest.mark.parametrize("open_elsewhere", [False, True])
def test_a_marker_past_restored_data_misses_nothing(
    tmp_path, folder, kept, count, reader_first, open_elsewhere
):
    code = """
        count, reader_first, got = int(sys.argv[2]), sys.argv[3] == "True", []
        marker = ReadMarker.from_identifier_or_start("m")
        with LogManager(sys.argv[1]) as manager, LogManager(sys.argv[1]) as producer:
            log = manager.open_log("log")
            if reader_first:
                subscription = log.register_reader(marker, got.append)
                subscription.wait_until_caught_up(30)
            producer.open_log("log").add_many(b"new %d" % n for n in range(count)).result()
            if not reader_first:
                subscription = log.register_reader(marker, got.append)
            subscription.wait_until_caught_up(30)
        assert [m.content for m in got] == [b"new %d" % n for n in range(count)], len(got)
    """
    with LogManager(folder) as bystander:
        if open_elsewhere:
            bystander.open_log("log")
        add(folder, numbered(kept))
        shutil.copytree(folder / "log.kvlog", tmp_path / "backup")
        add(folder, numbered(100 - kept, kept))
        with LogManager(folder) as manager:
            assert len(drained(manager.open_log("log"))) == 100
        restore_data(tmp_path / "backup", folder / "log.kvlog")
        warnings = run(code, folder, count, reader_first).stderr
    assert f"was at 100 in lane 0, which now ends at {kept}" in warnings
    assert kvlog.verify(folder).ok


def test_a_reader_that_meets_the_recovery_of_a_restored_lane_repeats_nothing(tmp_path, folder):
    code = """
        from kvlog_store.fs import locks

        def meeting(self, timeout, *rest, real=locks.FileLock.lock):
            if self.path.endswith("checkpoint.lock") and timeout:
                held.close()
            real(self, timeout, *rest)

        log = LogManager(sys.argv[1]).open_log("log")
        (held := locks.FileLock(sys.argv[1] + "/log.kvlog/locks/checkpoint.lock")).lock(30)
        locks.FileLock.lock = meeting
        print(log.drain(ReadMarker.from_identifier_or_start("m"), id))
        held.close()
    """
    add(folder, numbered(4))
    shutil.copytree(folder / "log.kvlog", tmp_path / "backup")
    add(folder, numbered(4))
    with LogManager(folder) as manager:
        drained(manager.open_log("log"))
    restore_data(tmp_path / "backup", folder / "log.kvlog")
    assert run(code, folder).stdout == "0\n"


def test_a_marker_that_no_writer_has_moved_starts_again(tmp_path, folder, caplog):
    add(tmp_path / "other", numbered(100))
    with LogManager(tmp_path / "other") as manager:
        drained(manager.open_log("log"))
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add_many(numbered(10)).result()
        os.rename(tmp_path / "other/log.kvlog/markers/m", folder / "log.kvlog/markers/m")
        assert drained(log) == numbered(10)
    assert "which now ends at 10, so it goes on from 0" in caplog.text


def test_a_reader_that_runs_through_a_restore_stops_and_then_misses_nothing(tmp_path, folder):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), id)
        subscription.wait_until_caught_up(30)
        print("caught up", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            subscription.wait()
        except LogNotFoundError as error:
            print(error)
    """
    add(folder, [])
    shutil.copytree(folder / "log.kvlog", tmp_path / "backup")
    add(folder, numbered(100))
    with LogManager(folder) as manager:
        drained(manager.open_log("log"))
    with running(code, folder) as reader:
        os.waitpid(reader.pid, os.WUNTRACED)
        restore_data(tmp_path / "backup", folder / "log.kvlog")
        add(folder, numbered(150, 1000))
        reader.send_signal(signal.SIGCONT)
        assert "replaced by an older state" in reader.communicate(timeout=60)[0]
    with LogManager(folder) as manager:
        assert drained(manager.open_log("log")) == numbered(150, 1000)


CHANGES = {
    "location removed": "shutil.rmtree(data)",
    "location restored": "shutil.rmtree(data); shutil.copytree(backup, data)",
    "log removed": "shutil.rmtree(data / LOG)",
    "log moved away": "os.rename(data / LOG, backup / 'moved')",
    "log restored": "shutil.rmtree(data / LOG); shutil.copytree(backup / LOG, data / LOG)",
    "log overwritten": "shutil.copytree(backup, data, dirs_exist_ok=True)",
    "lane restored": "shutil.rmtree(data / LANE); shutil.copytree(backup / LANE, data / LANE)",
    "file removed": "os.unlink(data / FILE)",
    "file restored": "os.rename(backup / FILE, data / FILE)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_producer_notices(tmp_path, change):
    code = f"""
        import contextlib, pathlib, shutil
        from tests.support.stores import checkpoint
        LOG, LANE, FILE = "log.kvlog", "log.kvlog/0-0", "log.kvlog/0-0/000000000001.dq"
        data, backup = pathlib.Path(sys.argv[1], "data"), pathlib.Path(sys.argv[1], "backup")
        log = LogManager(data).open_log("log", send_delay=0, durable=False)
        log.add(b"old").result(), checkpoint(log)
        shutil.copytree(data, backup)
        log.add(b"lost").result(), checkpoint(log)
        {CHANGES[change]}
        with contextlib.suppress(KvlogError):
            while True:
                log.add(b"unlinked").result()
                time.sleep(0.02)  # so that it is no full journal that makes it look
        try:
            log.add(b"again").result()
        except KvlogError as error:
            print(error, flush=True)
        os._exit(0)
    """
    error = run(code, tmp_path).stdout
    is_whole = change.startswith("lo")
    assert ("replaced" if is_whole else "is missing") in error
    if "restored" in change or "overwritten" in change:
        # A journal that has stayed keeps what was confirmed into it, after a gap.
        assert kvlog.repair(tmp_path / "data").lost == (not is_whole)
        with LogManager(tmp_path / "data") as manager:
            first, *later = contents(manager.open_log("log").read())
        assert (first, set(later)) == (b"old", set() if is_whole else {b"unlinked"})


def test_a_checkpoint_leaves_alone_the_log_that_has_replaced_its_own(tmp_path, folder):
    add(folder, [b"old"])
    shutil.copytree(folder, tmp_path / "backup")
    with contextlib.suppress(LogNotFoundError), LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"newer").result()
        folder.rename(tmp_path / "moved"), (tmp_path / "backup").rename(folder)
        before = snapshot(folder)
        checkpoint(log)
    assert snapshot(folder) == before


FOLLOWERS = {
    "subscription": """
        subscription = log.register_reader(ReadMarker.from_start(), got.append)
        subscription.wait_until_caught_up(30)
        follow = subscription.wait
    """,
    "iterator": """
        messages = log.read()
        got.append(next(messages))
        follow = lambda: got.extend(messages)
    """,
    "status": """
        follow = log.status
    """,
}


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize("again", [True, False], ids=["created again", "only deleted"])
def test_a_read_only_follower_of_a_deleted_log_gets_an_error(folder, follower, again):
    code = f"""
        log, got = LogManager(sys.argv[1], read_only=True).open_log("log"), []
        {FOLLOWERS[follower]}
        print("following", flush=True)
        input()
        try:
            follow()
        except LogNotFoundError as error:
            print(error)
        assert all(message.content.startswith(b"old") for message in got)
    """

    def fill(word, count):
        with LogManager(folder) as manager:
            log = manager.open_log("log", send_delay=0)
            for _ in range(count):
                log.add(word.ljust(50_000))

    fill(b"old", 30)
    with running(code, folder) as process, contextlib.closing(LogManager(folder)) as manager:
        process.stdout.readline()
        manager.delete_log("log")
        if again:
            fill(b"new", 40)
        assert "was deleted or replaced" in process.communicate("\n", timeout=60)[0]
        assert process.returncode == 0


@pytest.mark.parametrize("swapped", [False, True])
def test_nothing_is_confirmed_in_a_folder_that_is_gone(tmp_path, folder, swapped):
    code = """
        import shutil
        folder, old = sys.argv[1:3]
        log = LogManager(folder).open_log("log")
        log.add(b"before").result()
        os.rename(folder, old)
        if sys.argv[3] == "True":
            shutil.copytree(old, folder)
        try:
            log.add(b"after").result()
        except LogNotFoundError as error:
            print(error)
    """
    assert "was deleted or replaced" in run(code, folder, tmp_path / "old", swapped).stdout


@pytest.mark.parametrize("damaged", [False, True])
def test_the_loss_of_the_last_commit_before_a_crash_is_reported(folder, damaged, caplog):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        for content in b"first", b"second":
            log.add(content).result()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run(code, folder, status=-signal.SIGKILL)
    journal = folder / "log.kvlog" / "journal"
    if damaged:
        journal.write_bytes(journal.read_bytes().replace(b"second", b"secont"))
    assert ("confirmed messages are lost" in repr(kvlog.verify(folder))) == damaged
    with LogManager(folder) as manager:
        assert contents(manager.open_log("log").read()) == [b"first", b"second"][: 2 - damaged]
    assert ("confirmed messages are lost" in caplog.text) == damaged
