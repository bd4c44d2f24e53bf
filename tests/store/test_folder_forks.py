"""A forked child leaves alone what is its parent's, with or without Python's hooks."""

import fcntl
import os

import pytest

from kvlog import DiskQueue, IncompatibleMarkerError, LogManager
from kvlog_store.folder.store import FolderStore
from kvlog_store.records import StoredOptions, Timeouts
from tests.support.logs import contents
from tests.support.processes import run, running

FORKS = pytest.mark.parametrize("hooks", [True, False], ids=["hooks", "no hooks"])

# A signal handler forks inside the next call of one file operation, and the child exits from there.
FORK_INSIDE = """
        from kvlog_store.fs import disk

        def fork_inside(name):
            real = getattr(disk, name)

            def forking(*arguments):
                setattr(disk, name, real)
                if (pid := os.fork()) == 0:
                    sys.exit()
                print(os.waitpid(pid, 0)[1], flush=True)
                input()
                return real(*arguments)

            setattr(disk, name, forking)
"""


def is_locked(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def finish(process):
    print(file=process.stdin, flush=True)
    assert process.wait(60) == 0


@FORKS
def test_children_share_an_inherited_queue(tmp_path, hooks):
    code = """
        queue, children = DiskQueue(sys.argv[1]), []
        queue.enqueue(b"first")
        for sender in range(3):
            if (pid := os.fork()) == 0:
                for n in range(20_000):
                    queue.enqueue(b"%d %d" % (sender, n))
                queue.close()
                os._exit(0)
            children.append(pid)
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    """
    run(code, tmp_path / "q", fork_hooks=hooks)
    with DiskQueue(tmp_path / "q") as queue:
        records = queue.dequeue_many(99_999)
    assert len(records) == len(set(records)) == 60_001


@FORKS
def test_a_child_that_exits_from_a_queues_call_leaves_it_locked(tmp_path, hooks):
    code = """
        queue = DiskQueue(sys.argv[1])
        queue.enqueue(b"a")
        fork_inside("sync")
        queue.sync()
    """
    with running(FORK_INSIDE + code, tmp_path / "q", fork_hooks=hooks) as parent:
        assert parent.stdout.readline() == "0\n"
        assert is_locked(tmp_path / "q")
        finish(parent)


@FORKS
@pytest.mark.parametrize(
    ("operation", "lock"),
    [("pwrite_small", "write"), ("sync", "sync"), ("rename", "checkpoint")],
    ids=["appending", "syncing the journal", "making a file"],
)
def test_a_child_that_exits_from_an_append_leaves_the_lane_alone(folder, hooks, operation, lock):
    code = f"""
        from kvlog_store.folder.store import FolderStore
        from kvlog_store.format.frames import Body, encode_frame
        from kvlog_store.protocol import AppendRequest
        from kvlog_store.records import StoredOptions, Timeouts

        store = FolderStore(sys.argv[1], read_only=False)
        log = store.open_log("log", StoredOptions(), Timeouts())

        def append(content):
            log.append([AppendRequest(0, [encode_frame(Body("s", 0, [content]), 0)])])

        try:
            append(b"a")
            fork_inside({operation!r})
            append(b"b")
            log.lanes.change(log.lanes.checkpointer.checkpoint)
        finally:
            log.close()
    """
    with running(FORK_INSIDE + code, folder, fork_hooks=hooks) as parent:
        assert parent.stdout.readline() == "0\n"
        assert all(is_locked(folder / f"log.kvlog/locks/{name}.lock") for name in (lock, "present"))
        finish(parent)
    with LogManager(folder) as manager:
        assert contents(manager.open_log("log").read()) == [b"a", b"b"]


@FORKS
def test_a_child_that_exits_from_a_callback_leaves_the_marker_alone(folder, hooks):
    code = """
        def reader(message):
            if message.content == b"b":
                if (pid := os.fork()) == 0:
                    sys.exit()
                print(os.waitpid(pid, 0)[1], flush=True)
                input()

        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log")
            log.add_many([b"a", b"b"]).result()
            assert log.drain(ReadMarker.from_identifier_or_start("m"), reader) == 2
    """
    log = FolderStore(str(folder), read_only=False).open_log("log", StoredOptions(), Timeouts())
    with running(code, folder, fork_hooks=hooks) as parent:
        assert parent.stdout.readline() == "0\n"
        [member], [record] = log.markers.members("m"), log.markers.load("m")
        assert (record.owner, record.progress.position) == (member.id, 0)
        assert log.markers.claim("m", 0, "rival") is None
        with pytest.raises(IncompatibleMarkerError):
            log.markers.delete("m")
        finish(parent)
    log.close()


@pytest.mark.parametrize("operation", ["pwrite_small", "sync"])
def test_a_signal_handler_cannot_enter_the_writer_that_it_interrupted(folder, operation):
    """The journal's sync is outside the write lock, so there the handler makes its own."""
    code = """
        from kvlog_store.folder.store import FolderStore
        from kvlog_store.format.frames import Body, encode_frame
        from kvlog_store.fs import disk
        from kvlog_store.protocol import AppendRequest
        from kvlog_store.records import StoredOptions, Timeouts

        store = FolderStore(sys.argv[1], read_only=False)
        log = store.open_log("log", StoredOptions(), Timeouts())

        def append(content):
            return log.append([AppendRequest(0, [encode_frame(Body("s", 0, [content]), 0)])])[0]

        append(b"a")
        signal.signal(signal.SIGUSR1, lambda *_: (log.tidy(), print(append(b"handler").error)))
        real = getattr(disk, sys.argv[2])

        def interrupted(*arguments):
            setattr(disk, sys.argv[2], real)
            signal.raise_signal(signal.SIGUSR1)
            return real(*arguments)

        setattr(disk, sys.argv[2], interrupted)
        assert append(b"b").confirmed() == [1]
    """
    refused = "a signal handler interrupted" in run(code, folder, operation).stdout
    assert refused == (operation == "pwrite_small")
    with LogManager(folder) as manager:
        stored = contents(manager.open_log("log").read())
    assert stored == ([b"a", b"b"] if refused else [b"a", b"b", b"handler"])
