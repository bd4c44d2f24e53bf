"""The commit journal, with real processes and files. The simulator has the power cuts."""

import contextlib
import shutil
import signal

import pytest

import kvlog
from kvlog import CorruptionError, LogManager
from tests.support.logs import contents, drained
from tests.support.processes import run, running
from tests.support.waiting import wait_for

LANES = 4
OPEN = f"""
        log = LogManager(sys.argv[1]).open_log("log", partitions={LANES}, send_delay=60)

        def commit(name):
            futures = [log.add(b"%s%d" % (name, n), partition=n) for n in range({LANES})]
            for future in futures:
                future.result()

        def before_syncs(action):
            sync = os.fdatasync

            def watched(fd):
                action(os.path.basename(os.readlink(f"/proc/self/fd/{{fd}}")))
                sync(fd)

            os.fdatasync = watched
"""
HELD_IN_SYNC = """
        commit(b"a")

        def hold(name):
            print(name, flush=True)
            input()

        before_syncs(hold)
        commit(b"b")
        print("confirmed", flush=True)
        input()
"""


def commits(*names):
    return sorted(b"%s%d" % (name.encode(), lane) for name in names for lane in range(LANES))


def stored(folder, **options):
    with LogManager(folder, **options) as manager:
        return sorted(contents(manager.open_log("log").read()))


def say(process):
    print(file=process.stdin, flush=True)


def hear(process):
    return process.stdout.readline().strip()


@pytest.fixture
def journal(folder):
    return folder / "log.kvlog" / "journal"


@pytest.fixture
def cut(folder, tmp_path):
    """A log whose lanes have lost commits b, c and d, as a power cut can leave it."""
    run(OPEN + "        commit(b'a'), log.close()", folder)
    synced = shutil.copytree(folder, tmp_path / "synced")
    code = """
        for name in (b"b", b"c", b"d"):
            commit(name)
        os._exit(0)
    """
    run(OPEN + code, folder)
    for path in synced.rglob("*.dq"):
        shutil.copy(path, folder / path.relative_to(synced))
    return folder


def test_a_commit_to_many_lanes_takes_one_sync(folder):
    code = """
        commit(b"a")
        before_syncs(print)
        commit(b"b")
        commit(b"c")
        sys.stdout.flush()
        os._exit(0)
    """
    assert run(OPEN + code, folder).stdout.split() == ["journal", "journal"]


def test_a_large_commit_is_written_only_to_its_lane(folder, journal):
    code = """
        commit(b"a")
        before_syncs(print)
        log.add(b"large" * 100_000, partition=1).result()
        sys.stdout.flush()
        os._exit(0)
    """
    assert run(OPEN + code, folder).stdout.split() == ["000000000001.dq"]
    assert b"large" not in journal.read_bytes()


def test_processes_that_wait_share_the_next_sync(folder, journal):
    code = """
        from kvlog_store.folder import journal
        journal._PATIENCE_SECONDS = 60
    """
    waiter = """
        before_syncs(print)
        commit(sys.argv[2].encode())
        sys.stdout.flush()
        os._exit(0)
    """
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(running(OPEN + HELD_IN_SYNC, folder))
        assert hear(first) == "journal"
        others = [stack.enter_context(running(code + OPEN + waiter, folder, n)) for n in "xyz"]
        wait_for(lambda: all(b"\xc4\2%c3" % name in journal.read_bytes() for name in b"xyz"))
        say(first)
        assert "".join(other.stdout.read() for other in others).split() == ["journal"]
        assert stored(folder, read_only=True) == commits(*"abxyz")


@pytest.mark.parametrize("read_only", [False, True])
def test_readers_get_nothing_before_the_sync(folder, read_only):
    with running(OPEN + HELD_IN_SYNC, folder) as writer:
        assert hear(writer) == "journal"
        with LogManager(folder, read_only=read_only) as manager:
            log = manager.open_log("log")
            assert sorted(contents(log.read())) == commits("a")
            assert log.status().messages == LANES
            assert list(log.read(after=log.cursor("end"))) == []
            say(writer)
            assert hear(writer) == "confirmed"
            assert sorted(contents(log.read())) == commits("a", "b")


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.parametrize("where", ["fdatasync", "pwrite"])
def test_a_process_that_halts_in_the_journal_blocks_nobody(folder, fate, where):
    halting = f"""
        commit(b"a")
        real = os.{where}
        from kvlog_store.fs import disk

        def halt(fd, *rest):
            if os.readlink(f"/proc/self/fd/{{fd}}").endswith("journal"):
                print("halting", flush=True)
                os.kill(os.getpid(), {fate})
            return real(fd, *rest)

        os.{where} = disk.{where} = halt
        commit(b"b")
    """
    with running(OPEN + halting, folder) as halted:
        assert hear(halted) == "halting"
        run(OPEN + "        commit(b'c'), commit(b'd'), log.close()", folder)
        assert stored(folder) == commits(*"abcd")
    assert kvlog.verify(folder).damage == ()


def test_after_a_failed_sync_the_lanes_are_synced_and_the_file_is_replaced(folder, journal):
    code = """
        commit(b"a")
        failed = open(sys.argv[2], "rb")
        synced = []

        def fail_once(name):
            synced.append(name)
            if len(synced) == 1:
                raise OSError(5, "Input/output error")

        before_syncs(fail_once)
        commit(b"b")
        assert synced == ["journal"] + ["000000000001.dq"] * 4, synced
        commit(b"c")
        assert synced[-1] == "journal"
        assert os.fstat(failed.fileno()).st_nlink == 0
    """
    assert "cannot sync" in run(OPEN + code, folder, journal).stderr
    assert stored(folder) == commits(*"abc")


def test_a_closed_log_has_no_journal(folder, journal):
    code = """
        commit(b"a")
        assert os.path.exists(sys.argv[2])
        log.close()
    """
    run(OPEN + code, folder, journal)
    assert not journal.exists()
    assert stored(folder) == commits("a")


def test_a_log_that_is_not_durable_has_none(folder):
    with LogManager(folder) as manager:
        manager.open_log("lax", durable=False).add(b"a").result()
        assert not list(folder.rglob("journal"))


@pytest.mark.parametrize(("max_bytes", "limit"), [(None, 2**20), (2**20, 2**16)])
def test_it_stays_small(folder, journal, max_bytes, limit):
    with LogManager(folder) as manager:
        log = manager.open_log("log", max_bytes=max_bytes, when_full="drop_oldest")
        sizes = set()
        for _ in range(300):
            log.add(bytes(10_000)).result()
            sizes.add(journal.stat().st_size)
    assert limit * 0.8 < max(sizes) <= limit


def test_erasing_empties_it_beside_another_writer(folder):
    code = """
        log.add(b"confidential", key="who").result()
        print("added", flush=True)
        input()
        commit(b"a")
        print("added", flush=True)
        input()
    """

    def holders():
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return {path.name for path in paths if b"confidential" in path.read_bytes()}

    with running(OPEN + code, folder) as writer, LogManager(folder) as manager:
        assert hear(writer) == "added"
        assert "journal" in holders()
        assert manager.open_log("log").erase("who") == 1
        say(writer)
        assert hear(writer) == "added"
        assert not holders()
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
    assert not journal.exists()
    assert stored(cut, read_only=True) == commits(*"abcd")


def test_a_lane_that_nobody_has_used_is_replayed_before_the_journal_is_overwritten(cut):
    run(OPEN + "        log.add(b'e', partition=0).result(), os._exit(0)", cut)
    assert stored(cut) == [*commits(*"abcd"), b"e"]


def test_read_only_users_copy_and_verify_see_it_and_change_nothing(cut, tmp_path):
    def files():
        return {path: path.read_bytes() for path in cut.rglob("*") if path.is_file()}

    before = files()
    assert stored(cut, read_only=True) == commits(*"abcd")
    report = kvlog.verify(cut)
    assert report.damage == ()
    assert "3 messages are only in the journal" in str(report)
    kvlog.copy(cut, tmp_path / "copy")
    assert stored(tmp_path / "copy") == commits(*"abcd")
    assert files() == before


def test_a_last_entry_that_is_torn_is_dropped(cut, journal):
    journal.write_bytes(journal.read_bytes().replace(b"\xc4\2d2", bytes(4)))
    assert kvlog.verify(cut).damage == ()
    assert stored(cut) == commits(*"abc")


@pytest.mark.parametrize(
    ("spoilt", "kept"), [(b"\xc4\2c2", "abd"), (b"kvlogjnl", "abcd")], ids=["entry", "header"]
)
def test_damage_is_reported_and_a_repair_keeps_what_is_intact(cut, journal, spoilt, kept):
    journal.write_bytes(journal.read_bytes().replace(spoilt, bytes(len(spoilt))))
    for read_only in (True, False):
        with pytest.raises(CorruptionError, match="journal is damaged"):
            stored(cut, read_only=read_only)
    assert kvlog.verify(cut).damage[0].file == str(journal)
    kvlog.repair(cut)
    assert kvlog.verify(cut).damage == ()
    with LogManager(cut) as manager:
        offsets = {m.content: m.offset for m in manager.open_log("log").read()}
    assert offsets == {content: content[0] - ord("a") for content in commits(*kept)}


def test_a_repair_takes_from_it_what_a_lane_has_lost(cut):
    (cut / "log.kvlog" / "1-0" / "000000000001.dq").unlink()
    kvlog.repair(cut)
    assert stored(cut) == [content for content in commits(*"abcd") if content != b"a1"]
