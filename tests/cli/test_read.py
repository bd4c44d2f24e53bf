import base64
import datetime
import json
import os
import select
import signal

import freezegun
import pytest

from kvlog import LogManager
from tests.cli.verbs import fill, finish, flip, messages_in, snapshot, stop
from tests.support.logs import numbered

MORE_THAN_A_PIPE_HOLDS = numbered(200_000)
NASTY = "\x1b]0;title\x07\x1b[2J\r\n\x7f\u009b\u202e\té".encode()


def fill_by_day(location, **shape):
    for day in 1, 2, 3:
        with freezegun.freeze_time(f"2026-03-0{day}T12:00Z"):
            fill(location, [b"%da" % day, b"%db" % day], **shape)


def test_one_message_a_line_byte_for_byte(cli, location):
    with LogManager(location):
        fill(location, [b"a", b"", b"\xff\x1b\r"])
        assert cli("read", location, "log").out == b"a\n\n\xff\x1b\r\n"


def test_lanes_are_merged_in_order_and_nothing_changes(cli, folder):
    fill(folder, numbered(10_000), partitions=4, buckets=2)
    before = snapshot(folder)
    assert cli("read", folder, "log").lines == numbered(10_000)
    assert snapshot(folder) == before


def test_a_message_of_several_lines_brings_one_warning(cli, folder):
    fill(folder, [b"a\nb"] * 10_000)
    assert "--json" in cli("read", folder, "log").complaint
    assert len(cli("read", folder, "log", "--json").lines) == 10_000


@pytest.mark.parametrize("buckets", [1, 2])
def test_json_has_every_field(cli, folder, buckets):
    with LogManager(folder) as manager:
        log = manager.open_log("log", buckets=buckets)
        log.add("é\n".encode(), "k", headers={"h": "v"})
        log.add(b"\xff\x00", b"\xfe")
        log.add(b"")
    text, binary, empty = cli("read", folder, "log", "--json").records
    message = messages_in(folder)[0]
    assert datetime.datetime.fromisoformat(text.pop("timestamp")) == message.timestamp
    assert datetime.datetime.fromisoformat(text.pop("event_time")) == message.timestamp
    assert text == {
        "content": "é\n",
        "key": "k",
        "headers": {"h": "v"},
        "sender_id": message.sender_id,
        "id": 0,
        "partition": 0,
        "bucket": 0,
        "lane": 0,
        "offset": 0,
        "deleted": False,
    }
    assert base64.b64decode(binary["content_base64"]) == b"\xff\x00"
    assert base64.b64decode(binary["key_base64"]) == b"\xfe"
    assert not binary.keys() & {"content", "key"}
    assert (empty["content"], empty["key"]) == ("", None)


def test_json_has_tombstones_event_times_and_raw_headers(cli, folder):
    then = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC)
    with LogManager(folder) as manager:
        headers = [("a", "1"), ("a", b"\xff"), ("b", None)]
        manager.open_log("log").delete("k", headers=headers, event_time=then)
    [record] = cli("read", folder, "log", "--json").records
    assert (record["deleted"], record["event_time"]) == (True, "2001-02-03T00:00:00Z")
    assert record["raw_headers"] == [
        {"name": "a", "value": "1"},
        {"name": "a", "value_base64": "/w=="},
        {"name": "b", "value": None},
    ]


@pytest.mark.parametrize("buckets", [1, 2])
def test_since_is_inclusive_and_until_is_not(cli, folder, buckets):
    fill_by_day(folder, buckets=buckets)
    span = "--since", "2026-03-02T13:00+01:00", "--until", "2026-03-03T12:00Z"
    assert cli("read", folder, "log", *span).lines == [b"2a", b"2b"]


def test_a_marker_prints_only_what_is_new(cli, shared_location):
    fill(shared_location, numbered(3))
    assert cli("read", shared_location, "log", "--marker", "m").lines == numbered(3)
    assert cli("read", shared_location, "log", "--marker", "m").lines == []
    fill(shared_location, [b"new"])
    assert cli("read", shared_location, "log", "--marker", "m").lines == [b"new"]
    assert len(cli("read", shared_location, "log", "--marker", "other").lines) == 4


def test_a_marker_starts_at_since_once_and_stops_at_until(cli, folder):
    fill_by_day(folder, buckets=2)
    command = "read", folder, "log", "--marker", "m", "--since", "2026-03-02T00:00Z"
    assert cli(*command, "--until", "2026-03-03T00:00Z").lines == [b"2a", b"2b"]
    assert cli(*command).lines == [b"3a", b"3b"]


def test_an_output_file_is_synced_before_the_marker_moves(cli, folder, monkeypatch):
    def fail_on_the_output(descriptor, fsync=os.fsync):
        if descriptor == 1:
            raise OSError(5, "Input/output error")
        fsync(descriptor)

    fill(folder, [b"a"])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_the_output)
        said = cli("read", folder, "log", "--marker", "m", status=1).complaint
    assert said == "cannot write the output: Input/output error"
    assert cli("read", folder, "log", "--marker", "m").lines == [b"a"]


@pytest.mark.parametrize("options", [["--follow", "--until", "1h"], ["--since=1h", "--until=2h"]])
def test_senseless_options(cli, folder, options):
    assert "--until" in cli("read", folder, "log", *options, status=2).complaint


@pytest.mark.parametrize("options", [[], ["--marker", "m"], ["--marker", "m", "--follow"]])
def test_a_closed_pipe_ends_it_quietly_and_loses_nothing(cli, spawn, folder, options):
    fill(folder, numbered(10))
    gone, output = os.pipe()
    os.close(gone)
    process = spawn("read", folder, "log", *options, stdout=output)
    os.close(output)
    assert finish(process).err == ""
    assert cli("read", folder, "log", "--marker", "m").lines == numbered(10)


def test_a_follower_notices_a_closed_pipe_while_it_is_idle(spawn, folder):
    fill(folder, [b"a"])
    process = spawn("read", folder, "log", "--follow")
    assert process.stdout.readline() == b"a\n"
    process.stdout.close()
    assert process.wait(60) == 0
    assert process.stderr.read() == b""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("options", [[], ["--follow"]])
def test_a_full_output_is_an_error_and_the_marker_stays(cli, spawn, folder, options):
    fill(folder, [b"a"])
    with open("/dev/full", "wb") as full:
        done = finish(spawn("read", folder, "log", "--marker", "m", *options, stdout=full), 1)
    assert done.complaint == "cannot write the output: No space left on device"
    assert cli("read", folder, "log", "--marker", "m").lines == [b"a"]


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGINT, []), (signal.SIGTERM, ["--follow"])]
)
def test_a_signal_ends_a_blocked_write_and_skips_no_line(cli, spawn, folder, number, options):
    fill(folder, MORE_THAN_A_PIPE_HOLDS)
    process = spawn("read", folder, "log", "--marker", "m", *options)
    select.select([process.stdout], [], [])
    first = stop(process, number)
    assert first.err == ""
    assert first.lines == MORE_THAN_A_PIPE_HOLDS[: len(first.lines)]
    rest = cli("read", folder, "log", "--marker", "m").lines
    assert rest == MORE_THAN_A_PIPE_HOLDS[-len(rest) :]
    assert len(first.lines) + len(rest) >= len(MORE_THAN_A_PIPE_HOLDS)


def test_ctrl_c_finishes_the_batch_so_nothing_is_repeated(cli, spawn, folder):
    fill(folder, MORE_THAN_A_PIPE_HOLDS)
    process = spawn("read", folder, "log", "--marker", "m")
    select.select([process.stdout], [], [])
    process.send_signal(signal.SIGINT)
    first = finish(process, 130)
    rest = cli("read", folder, "log", "--marker", "m")
    assert rest.lines
    assert first.lines + rest.lines == MORE_THAN_A_PIPE_HOLDS


def test_following_until_ctrl_c(cli, spawn, shared_location):
    fill(shared_location, [b"old"])
    process = spawn("read", shared_location, "log", "--follow", "--marker", "m")
    assert process.stdout.readline() == b"old\n"
    fill(shared_location, [b"new"])
    assert process.stdout.readline() == b"new\n"
    assert stop(process, signal.SIGINT).err == ""
    assert cli("read", shared_location, "log", "--marker", "m").lines == []


def test_following_from_a_time(spawn, folder):
    fill_by_day(folder)
    process = spawn("read", folder, "log", "-f", "--json", "--since", "2026-03-03T00:00Z")
    assert json.loads(process.stdout.readline())["content"] == "3a"


def test_control_characters_do_not_reach_a_terminal(spawn, folder, terminal):
    fill(folder, [NASTY + b"\xff"])
    finish(spawn("read", folder, "log", stdout=terminal.device))
    escaped = "\\x1b]0;title\\x07\\x1b[2J\\r\\n\\x7f\\x9b\\u202e\té\\xff\r\n"
    assert terminal.wait_for(b"\n").decode() == escaped


def test_json_on_a_terminal_is_safe_and_means_the_same(spawn, folder, terminal):
    fill(folder, [NASTY])
    finish(spawn("read", folder, "log", "--json", stdout=terminal.device))
    line = terminal.wait_for(b"\n").decode().removesuffix("\r\n")
    assert line.isprintable()
    assert json.loads(line)["content"].encode() == NASTY


@pytest.mark.parametrize("buckets", [1, 2])
def test_damage_ends_it_after_the_lines_before(cli, folder, buckets):
    for day, word in enumerate([b"good", b"harmed", b"later"], 1):
        with freezegun.freeze_time(f"2026-03-0{day}"):
            fill(folder, [word, b"other"], buckets=buckets)
    path = flip(folder, b"harmed")
    done = cli("read", folder, "log", status=1)
    assert done.lines[0] == b"good"
    assert not {b"HARMED", b"later"} & set(done.lines)
    assert f"{path}, page " in done.complaint
