"""A commit wakes other processes' readers. Their `read_interval` is far too long to help."""

import contextlib
import pathlib
import sys

import pytest

from kvlog import LogManager
from kvlog_store.fs import libc
from tests.support.processes import running
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere readers poll")

# No look by the clock may come to the rescue either.
READER = """
        from kvlog_store.folder import log, watcher
        watcher._CHECK_SECONDS = log.FolderLog.recheck_seconds = 3600

        def show(message):
            print(message.content.decode(), flush=True)

        manager = LogManager(sys.argv[1], read_only=sys.argv[2] == "True")
        log = manager.open_log("log", read_interval=3600)
        log.register_reader(ReadMarker.from_start(), show)
        input()
"""


def is_asleep(process):
    """Whether one of its threads waits on a futex that processes share."""
    for path in pathlib.Path(f"/proc/{process.pid}/task").glob("*/syscall"):
        with contextlib.suppress(OSError, ValueError):  # the thread has ended, or is running
            number, _, operation, *_ = path.read_text().split()
            if (int(number), operation) == (libc.SYS_FUTEX, "0x0"):
                return True
    return False


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("size", [1, 100_000], ids=["small", "past the journal"])
def test_a_sleeping_reader_is_woken(folder, read_only, durable, size):
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2, durable=durable)
        with running(READER, folder, read_only) as reader:
            for letter in "abc":
                wait_for(lambda: is_asleep(reader))
                log.add(letter.encode() * size).result()
                assert reader.stdout.readline() == letter * size + "\n"


def test_the_last_message_of_a_burst_is_never_left_waiting(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", durable=False, send_delay=0)
        with running(READER, folder, False) as reader:
            for burst in range(300):
                for _ in range(burst % 20):
                    log.add(b"more")
                log.add(b"last")
                while reader.stdout.readline() != "last\n":
                    pass
        assert log.status().messages == sum(burst % 20 + 1 for burst in range(300))
