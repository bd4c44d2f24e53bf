import os
import socket
import subprocess

import pytest

from tests.cli.verbs import fill, finish
from tests.support.logs import numbered
from tests.support.waiting import wait_for


@pytest.fixture
def piped(spawn, folder):
    """Runs `read --marker m | reader`, and returns the lines that the reader shows."""

    def piped(reader, *options, sockets=False):
        ends = [end.detach() for end in socket.socketpair()] if sockets else os.pipe()
        process = spawn("read", folder, "log", "--marker", "m", *options, stdout=ends[1])
        os.close(ends[1])
        with subprocess.Popen(reader.split(), stdin=ends[0], stdout=subprocess.PIPE) as shown:
            os.close(ends[0])
            lines = shown.communicate(timeout=60)[0].splitlines()
        assert finish(process).err == ""
        return lines

    return piped


@pytest.fixture
def unread(cli, folder):
    return lambda: cli("read", folder, "log", "--marker", "m", "--peek").lines


@pytest.mark.parametrize(
    ("count", "shown", "options", "sockets"),
    [
        (2, 1, [], False),
        (1000, 1, [], False),
        (1000, 999, [], False),
        (1000, 1, ["--follow"], False),
        (3, 2, ["--json"], False),
        (3, 1, [], True),
        (30_000, 25_000, [], False),
    ],
)
def test_the_marker_passes_no_line_that_head_did_not_show(
    piped, unread, folder, count, shown, options, sockets
):
    fill(folder, numbered(count))
    assert len(piped(f"head -n {shown}", *options, sockets=sockets)) == shown
    left = unread()
    assert len(left) >= count - shown
    assert left == numbered(count)[-len(left) :]


@pytest.mark.parametrize("sockets", [False, True])
def test_the_marker_passes_all_that_cat_shows(piped, unread, folder, sockets):
    fill(folder, numbered(30_000), partitions=3)
    assert sorted(piped("cat", sockets=sockets), key=int) == numbered(30_000)
    assert unread() == []


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="others forget what a closed pipe held")
def test_a_reader_may_leave_after_the_last_line(piped, unread, folder):
    fill(folder, numbered(5))
    assert piped("head -n 3", "--limit", 3) == numbered(3)
    assert unread() == numbered(5)[3:]


def test_a_followers_marker_moves_when_its_slow_reader_has_read(spawn, unread, folder):
    fill(folder, [b"a", b"b"])
    process = spawn("read", folder, "log", "--marker", "m", "--follow")
    assert process.stdout.readline() == b"a\n"
    assert unread() == [b"a", b"b"]
    assert process.stdout.readline() == b"b\n"
    wait_for(lambda: unread() == [])
