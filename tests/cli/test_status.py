import datetime
import json
import re
import signal

import freezegun
import pytest

from kvlog import LogManager
from kvlog.cli.tables import duration
from tests.cli.verbs import fill, finish, snapshot, stop
from tests.support.logs import drained, named, numbered
from tests.support.waiting import wait_for


def rows(outcome):
    return [re.split(r"\s{2,}", line.strip()) for line in outcome.text.splitlines()]


def refuse(message):
    raise ValueError("[red]no\x1b[2J")


@pytest.fixture
def behind(folder):
    """Two logs, and a marker that is 1,200 messages and two hours behind."""
    fill(folder, [], "empty", ttl=86400, max_bytes=10**9)
    two_hours_ago = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=2)
    with freezegun.freeze_time(two_hours_ago), LogManager(folder) as manager:
        log = manager.open_log("log", buckets=2)
        log.add_many(numbered(2))
        drained(log)
        log.add_many(numbered(1200))
    return folder


def test_the_table_of_a_location(cli, behind):
    before = snapshot(behind)
    heading, empty, log, _, marker_heading, marker = rows(cli("status", behind))
    assert heading == ["Log", "Messages", "Size", "Partitions", "Buckets", "Retention"]
    assert empty == ["empty", "0", "0 bytes", "1", "1", "ttl 1d; 1.0 GB, then refuse"]
    assert log[:2] + log[3:] == ["log", "1,202", "1", "2", "keep all"]
    assert marker_heading == ["Log", "Marker", "Lag", "Oldest", "Missed", "Owners"]
    assert marker == ["log", "m", "1,200", "2h", "0", "-"]
    assert snapshot(behind) == before


def test_the_table_of_one_log_has_its_lanes(cli, behind):
    *_, heading, first, second = rows(cli("status", behind, "log"))
    assert heading == ["Partition", "Bucket", "Messages", "Size", "Lag of m"]
    assert [row[:3] + row[4:] for row in (first, second)] == [
        ["0", "0", "601", "600"],
        ["0", "1", "601", "600"],
    ]


def test_the_json_format(cli, behind):
    [report] = cli("status", behind, "log", "--json").records
    [log] = report.pop("logs")
    assert report == {"errors": {}}
    marker = log.pop("markers")["m"]
    lanes = log.pop("lanes")
    assert log.pop("bytes") == sum(lane.pop("bytes") for lane in lanes) > 0
    assert lanes == [{"partition": 0, "bucket": bucket, "messages": 601} for bucket in (0, 1)]
    assert log == {
        "name": "log",
        "messages": 1202,
        "appended": 1202,
        "standby": False,
        "options": {
            "partitions": 1,
            "buckets": 2,
            "timeslice": 3600,
            "durable": True,
            "ttl": None,
            "max_bytes": None,
            "when_full": "refuse",
            "delete_when_read": False,
            "partitioner": "xxh3",
            "compression": None,
            "compact": False,
            "tombstone_ttl": 86_400,
            "keep_bytes": None,
        },
    }
    assert 7200 <= marker.pop("oldest_unread_age") < 7400
    lane = marker.pop("lanes")[1]
    calm = {"waiting": 0, "missed": 0, "attempts": 0, "last_error": None}
    assert marker == {"name": "m", "lag": 1200, "owners": [], **calm}
    assert datetime.datetime.fromisoformat(lane.pop("oldest_unread")).tzinfo == datetime.UTC
    assert (lane.pop("stuck"), lane.pop("failing")) == (None, None)
    assert lane == {"partition": 0, "bucket": 1, "lag": 600, "handled": 1, "owner": None, **calm}


def test_owners_and_errors_are_shown_as_text(cli, manager, location):
    log = manager.open_log("[b]log :smile:\x1b")
    log.add(b"a")
    log.register_reader(named("[i]m\n"), refuse)
    wait_for(lambda: log.status().markers["[i]m\n"].last_error)
    [owner] = log.status().markers["[i]m\n"].owners
    for command in ["status"], ["markers", "list"]:
        *_, marker, _, [error] = rows(cli(*command, location))
        assert marker[:3] + marker[-1:] == [r"[b]log :smile:\x1b", r"[i]m\n", "1", owner]
        assert error.endswith(r"ValueError: [red]no\x1b[2J")


@pytest.mark.parametrize(
    ("key", "shown", "field"),
    [
        ("[b]é\x1b", r', key "[b]é\x1b"', {"key": "[b]é\x1b"}),
        (b"\xff", r', key "\xff"', {"key_base64": "/w=="}),
        (None, "", {"key": None}),
    ],
)
def test_a_stuck_message_is_named(cli, folder, key, shown, field):
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2)
        log.add(b"first", partition=1)
        drained(log)
        log.add(b"second", key, partition=1)
        log.register_reader(named(), refuse)
        since = wait_for(lambda: log.status().markers["m"].lanes[1].stuck).since
    assert (
        f"Stuck message of m in log: lane 1, offset 1{shown}, since " in cli("status", folder).text
    )
    [report] = cli("status", folder, "--json").records
    stuck = report["logs"][0]["markers"]["m"]["lanes"][1]["stuck"]
    assert datetime.datetime.fromisoformat(stuck.pop("since")) == since
    assert stuck == {"offset": 1, **field}


def test_a_damaged_log_does_not_hide_the_others(cli, behind):
    [folder] = behind.glob("empty*")
    for path in filter(lambda path: path.is_file(), folder.iterdir()):
        path.write_bytes(b"junk")
    done = cli("status", behind, "--json", status=1)
    [report] = done.records
    assert [log["name"] for log in report["logs"]] == ["log"]
    assert done.complaint == f"log 'empty': {report['errors']['empty']}"


def test_a_folder_without_logs(cli, tmp_path):
    assert cli("status", tmp_path).text == "There are no logs.\n"
    assert cli("markers", "list", tmp_path).text == "There are no markers.\n"


def test_watching_gives_rates_and_outlasts_its_log(spawn, behind):
    process = spawn("status", behind, "log", "--watch", "--json", "--interval", 0.05)

    def newest(key):
        return json.loads(process.stdout.readline())[key]

    assert newest("logs")[0]["rate"] is None
    assert newest("logs")[0]["rate"] == 0
    with LogManager(behind) as manager:
        log = manager.open_log("log")
        log.add(b"more")
        wait_for(lambda: newest("logs")[0]["rate"])
        drained(log)
        wait_for(lambda: newest("logs")[0]["markers"]["m"]["rate"])
        manager.delete_log("log")
    assert "there is no log 'log'" in wait_for(lambda: newest("errors"))["log"]
    stop(process, signal.SIGTERM)


def test_watching_on_a_terminal_gives_the_cursor_back(spawn, behind, terminal):
    process = spawn("status", behind, "--watch", "--interval", 0.05, stdout=terminal.device)
    assert b"Added/s" in terminal.wait_for(b"Read/s")
    fill(behind, [b"more"])
    terminal.wait_for(b"1,203")
    process.send_signal(signal.SIGINT)
    wait_for(lambda: terminal.shown() and process.poll() is not None)
    assert finish(process, 130).err == ""
    terminal.wait_for(b"\x1b[?25h")


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0.25, "0.2s"), (59.7, "1m"), (3661, "1h1m"), (86430, "1d")]
)
def test_durations(seconds, shown):
    assert duration(seconds) == shown
