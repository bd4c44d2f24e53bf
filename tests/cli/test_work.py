"""`kvlog work`, and the commands for scheduled and failing messages."""

import datetime
import signal

import pytest

from kvlog import LogManager
from tests.cli.verbs import fill, messages_in
from tests.support.jobs import dead
from tests.support.logs import contents, drained, named, numbered
from tests.support.waiting import wait_for

TASKS = """
import asyncio, os, sys, time

def say(message):
    os.write(1, b"%r\\n" % message.value)

def plain(message):
    say(message)
    sys.stdin.readline()

async def coroutine(message):
    say(message)
    await asyncio.to_thread(sys.stdin.readline)

def fail(message):
    raise KeyError("broken")

def leave(message):
    sys.exit(7)

async def leave_later(message):
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "broken.py").write_text("import missing_library")


@pytest.mark.parametrize("function", ["plain", "coroutine"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_call_finish_and_saves(spawn, folder, function, number):
    fill(folder, numbered(1))
    worker = spawn("work", folder, "log", f"tasks:{function}", "--marker", "m", "--codec", "json")
    assert worker.stdout.readline() == b"0\n"
    assert b"works under the marker 'm'" in worker.stderr.readline()
    worker.send_signal(number)
    with pytest.raises(Exception, match="timed out"):
        worker.wait(0.3)
    assert (worker.communicate(b"\n", 30), worker.returncode) == ((b"", b""), 0)
    with LogManager(folder) as manager:
        assert drained(manager.open_log("log")) == []


def test_the_options_reach_the_subscription_and_failures_standard_error(spawn, shared_location):
    fill(shared_location, numbered(2))
    options = "--order", "none", "--concurrency", 2, "--max-attempts", 2, "--backoff", "10ms", "1s"
    worker = spawn("work", shared_location, "log", "tasks.py:fail", "--marker", "m", *options)
    with LogManager(shared_location) as manager:
        wait_for(lambda: len(manager.log_names()) > 1 and len(dead(manager)) == 2)
    worker.terminate()
    said = worker.communicate(timeout=30)[1].decode()
    assert (worker.returncode, said.count("KeyError: 'broken'")) == (0, 4)


@pytest.mark.parametrize("function", ["leave", "leave_later"])
def test_a_callbacks_exit_is_the_commands(spawn, folder, function):
    fill(folder, numbered(1))
    assert spawn("work", folder, "log", f"tasks:{function}", "--marker", "m").wait(30) == 7


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["log", "tasks"], 2, "is not MODULE:FUNCTION"),
        (["log", "nowhere:f"], 1, "there is no module 'nowhere'"),
        (["log", "broken:f"], 1, "No module named 'missing_library'"),
        (["log", "tasks:typo"], 1, "has no attribute 'typo'"),
        (["log", "tasks:sys"], 1, "a reader is a callable"),
        (["log", "tasks:plain", "--order", "fifo"], 2, "order is one of"),
        (["typo", "tasks:plain"], 1, "no log"),
    ],
)
def test_a_mistake_is_named_and_makes_no_marker(spawn, folder, arguments, status, text):
    fill(folder, numbered(1))
    worker = spawn("work", folder, *arguments, "--marker", "m")
    assert (text in worker.communicate(timeout=30)[1].decode(), worker.returncode) == (True, status)
    with LogManager(folder) as manager:
        assert (manager.log_names(), manager.open_log("log").marker_names()) == (["log"], [])


@pytest.mark.parametrize("more", [[], ["--ack"], ["--key-field", "id"]])
def test_append_schedules_and_status_counts_what_waits(cli, folder, file_of, more):
    cli("append", folder, "log", file_of(b'{"id": 1}\n{"id": 2}\n'), "--deliver-at", "10m", *more)
    delays = (m.deliver_at - datetime.datetime.now(datetime.UTC) for m in messages_in(folder))
    assert [round(delay.total_seconds() / 60) for delay in delays] == [10, 10]
    assert cli("read", folder, "log", "--marker", "m", "--peek").out == b""
    assert cli("read", folder, "log", "--marker", "m").out == b""
    heading, row = cli("markers", "list", folder).text.splitlines()
    assert dict(zip(heading.split(), row.split(), strict=True))["Waiting"] == "2"
    cli("append", folder, "again", file_of(cli("read", folder, "log", "--json").out), "--json")
    times = ([m.deliver_at for m in messages_in(folder, name)] for name in ("log", "again"))
    assert next(times) == next(times)


def test_a_time_of_day_that_has_passed_is_refused(cli, folder, file_of):
    outcome = cli("append", folder, "log", file_of(b"a"), "--deliver-at", "0:00", status=2)
    assert "write 'tomorrow 0:00'" in outcome.complaint
    cli("append", folder, "log", file_of(b"a"), "--deliver-at", "tomorrow 0:00")
    assert messages_in(folder)[0].deliver_at > datetime.datetime.now(datetime.UTC)


def test_check_fails_until_the_stuck_message_is_skipped(cli, folder):
    fill(folder, [b"bad", b"1"])
    cli("status", folder, "--check")
    with LogManager(folder) as manager:
        with pytest.raises(ValueError, match="bad"):
            manager.open_log("log").drain(named(), lambda message: int(message.content))
        assert "lane 0, offset 0" in cli("status", folder, "--check", status=1).text
        assert "not failing" in cli("markers", "skip", folder, "log", "m", 0, 1, status=1).complaint
        cli("markers", "skip", folder, "log", "m", 0, 0)
        cli("status", folder, "--check")
        assert contents(dead(manager)) == [b"bad"]
