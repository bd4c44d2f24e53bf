import json
import signal

import pytest

from kvlog import LogManager, ReadMarker
from tests.cli.verbs import fill, finish, messages_in, snapshot, stop
from tests.support.logs import numbered

KEYS = [b"ann", b"bob", b"carl", b"di", b"eve"]
ALL = numbered(30)


def keyed(location, contents=ALL):
    """Three partitions, each of which has its messages in one frame."""
    with LogManager(location) as manager:
        log = manager.open_log("log", partitions=3, send_delay=60)
        for number, content in enumerate(contents):
            log.add(content, KEYS[number % 5])
    return location


@pytest.fixture
def read(cli, folder):
    keyed(folder)
    return lambda options, **outcome: cli("read", folder, "log", *options.split(), **outcome)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--key bob", ALL[1::5]),
        ("--key nobody", []),
        ("--last 4", ALL[-4:]),
        ("--last 0", []),
        ("--last 1,000", ALL),
        ("--limit 4", ALL[:4]),
        ("--limit 0", []),
        ("--last 10 --limit 2", ALL[20:22]),
        ("--key bob --last 2", ALL[1::5][-2:]),
        ("--key bob --limit 2", ALL[1::5][:2]),
        ("--follow --limit 4", ALL[:4]),
    ],
)
def test_choosing_messages(read, options, expected):
    assert read(options).lines == expected


def test_partitions(read, folder):
    def of(*partitions):
        return [m.content for m in messages_in(folder) if m.partition in partitions]

    assert all(map(of, range(3)))
    assert read("--partition 0 --partition 2").lines == of(0, 2)
    assert read("--partition 1 --last 2").lines == of(1)[-2:]
    assert read("--partition 1 --marker m --until 2200-01-01").lines == of(1)
    assert read("--marker m --peek").lines == of(0, 2)
    assert "partitions 0 to 2, and no 3" in read("--partition 0 --partition 3", status=1).complaint


@pytest.mark.parametrize("partitions", [1, 3])
def test_paging_with_cursors_gives_each_message_once(cli, shared_location, partitions):
    fill(shared_location, numbered(100), partitions=partitions)
    read, got, after = ("read", shared_location, "log"), [], []
    while page := cli(*read, "--limit", 30, "--show-cursor", *after).records:
        got += [record["content"].encode() for record in page]
        after = ["--after", page[-1]["cursor"]]
        assert cli(*read, *after).lines == numbered(100)[len(got) :]
    assert got == numbered(100)


def test_a_cursor_from_the_last_messages_leads_to_no_older_one(read):
    for number, record in enumerate(read("--last 2 --show-cursor").records):
        assert read(f"--after {record['cursor']}").lines == ALL[29 + number :]


def test_a_marker_starts_at_a_cursor_and_is_reset_to_one(cli, read, folder):
    cursor = read("--limit 27 --show-cursor").records[-1]["cursor"]
    assert sorted(read(f"--marker m --after {cursor}").lines) == ALL[27:]
    assert read(f"--marker m --after {cursor}").lines == []
    cli("markers", "reset", folder, "log", "m", "--to", cursor)
    assert read("--marker m --peek").lines == ALL[27:]


@pytest.mark.parametrize("options", ["", "--marker m", "--follow", "--show-cursor"])
def test_a_cursor_of_another_log_is_refused(cli, read, folder, options):
    fill(folder, [b"a"], "other", partitions=3)
    [record] = cli("read", folder, "other", "--show-cursor").records
    assert "of another log" in read(f"--after {record['cursor']} {options}", status=1).complaint


def test_a_limit_moves_a_marker_past_just_what_a_peek_showed(cli, shared_location):
    read = "read", keyed(shared_location), "log", "--marker", "m", "--limit", 7
    for start in range(0, 42, 7):
        assert cli(*read, "--peek").lines == ALL[start : start + 7]
        assert sorted(cli(*read).lines, key=int) == ALL[start : start + 7]


def test_a_limit_counts_messages_and_not_the_holes_between_them(cli, folder):
    with LogManager(keyed(folder)) as manager:
        manager.open_log("log").erase("ann")
    left = [content for content in ALL if int(content) % 5]
    for start in range(0, 30, 5):
        got = cli("read", folder, "log", "--marker", "m", "--limit", 5).lines
        assert sorted(got, key=int) == left[start : start + 5]


def test_a_peek_changes_nothing_also_beside_the_markers_readers(read, folder):
    read("--marker m --limit 20")
    with LogManager(folder) as manager:
        manager.open_log("log").consumer(ReadMarker.from_identifier_or_start("m"))
        before = snapshot(folder)
        assert read("--marker m --peek").lines == ALL[20:]
        assert read("--marker m --peek --key ann --last 1").lines == [ALL[25]]
        new = read("--marker typo --peek")
        assert snapshot(folder) == before
    assert new.lines == ALL
    assert "no marker 'typo'; the markers are 'm'" in new.complaint


def test_a_peek_shows_dead_letters_that_were_handed_back(cli, folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"bad", "k")
        marker = ReadMarker.from_identifier_or_start("m")
        with log.register_reader(marker, lambda m: int(m.content), max_attempts=1) as reading:
            reading.wait_until_caught_up(60)
        log.redrive("m")
    for options in ["--peek"], ["--peek", "--key", "k"], ["--limit", 1]:
        assert cli("read", folder, "log", "--marker", "m", *options).lines == [b"bad"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--peek", "needs --marker"),
        ("--marker m --key ann", "add --peek"),
        ("--marker m --last 1", "add --peek"),
        ("--marker m --show-cursor", "add --peek"),
        ("--after 17", "not a cursor"),
        ("--last -1", "not a count"),
        ("--partition 512", "from 0 to 511"),
    ],
)
def test_options_that_make_no_sense_create_no_marker(read, folder, options, cause):
    before = snapshot(folder)
    assert cause in read(options, status=2).complaint
    assert snapshot(folder) == before


def test_following_one_key_from_its_last_messages(cli, spawn, folder):
    options = "--key", "ann", "--last", 2, "--follow", "--show-cursor"
    process = spawn("read", keyed(folder), "log", *options)
    got = [json.loads(process.stdout.readline()) for _ in range(2)]
    keyed(folder, [b"new", b"bob's"])
    got.append(json.loads(process.stdout.readline()))
    assert [record["content"] for record in got] == ["20", "25", "new"]
    assert stop(process, signal.SIGINT).out == b""
    assert cli("read", folder, "log", "--key", "ann", "--after", got[1]["cursor"]).lines == [b"new"]


def test_a_follower_ends_at_its_limit_and_its_marker_stays_there(cli, spawn, shared_location):
    fill(shared_location, [b"a"])
    process = spawn("read", shared_location, "log", "--marker", "m", "--follow", "--limit", 2)
    assert process.stdout.readline() == b"a\n"
    fill(shared_location, [b"b", b"c"])
    assert finish(process).lines == [b"b"]
    assert cli("read", shared_location, "log", "--marker", "m").lines == [b"c"]
