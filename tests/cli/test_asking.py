"""No command removes or skips messages unasked, and the count that it gives is what then goes."""

import datetime
import re

import freezegun
import pytest

from kvlog import LogManager, ReadMarker, dead_letter_log
from tests.cli.verbs import fill, finish, flip, snapshot, stored


def days_ago(days):
    return freezegun.freeze_time(datetime.datetime.now(datetime.UTC) - datetime.timedelta(days))


def read(location, marker, count):
    with LogManager(location) as manager:
        log = manager.open_log("log")
        log.drain(ReadMarker.from_identifier_or_start(marker), id)
        log.reset_marker(marker, log.cursor({0: count}))


@pytest.fixture
def aged(folder):
    for days in 30, 20, 10:
        with days_ago(days):
            fill(folder, [b"a", b"b"])
    return folder


def test_a_lower_ttl(cli, aged):
    read(aged, "slow", 1), read(aged, "quick", 6)
    before = snapshot(aged)
    said = cli("configure", aged, "log", "--ttl", "15d", status=2).complaint
    assert re.search(r"removes 4 messages \(3 unread\).*add --yes", said)
    assert snapshot(aged) == before
    cli("configure", aged, "log", "--ttl", "15d", "--yes"), cli("trim", aged)
    assert len(stored(aged)) == 2


def test_a_lower_ttl_counts_the_dead_letters(cli, folder):
    with days_ago(10):
        fill(folder, []), fill(folder, [b"a"], dead_letter_log("log", "m"))
    said = cli("configure", folder, "log", "--ttl", "1d", status=2).complaint
    assert "removes 1 dead letter in 'log.m.dead'" in said


def test_a_lower_ttl_counts_the_scheduled_messages_that_would_expire_first(cli, folder):
    with LogManager(folder) as manager:
        for days in 1, 3, 5:
            manager.open_log("log").add(b"a", deliver_at=datetime.timedelta(days))
    said = cli("configure", folder, "log", "--ttl", "2d", status=2).complaint
    assert "removes 2 scheduled messages before delivery" in said
    cli("configure", folder, "log", "--ttl", "6d")


@pytest.mark.parametrize(
    "options",
    [
        "--ttl 31d",
        "--max-bytes 32KiB",
        "--max-bytes 1MB --when-full drop-oldest",
        "--delete-when-read",
        "--compact --tombstone-ttl 0s",
    ],
)
def test_a_change_that_removes_nothing_needs_no_answer(cli, aged, options):
    cli("configure", aged, "log", *options.split()), cli("trim", aged)
    assert len(stored(aged)) == 6


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("--when-full drop-oldest", "--max-bytes 250kB"),
        ("--max-bytes 250kB", "--when-full drop-oldest"),
    ],
)
def test_dropping_the_oldest_of_an_overfull_log(cli, shared_location, first, then):
    for days in 4, 3, 2, 1:
        with days_ago(days):
            fill(shared_location, [bytes(1000)] * 100)
    cli("configure", shared_location, "log", *first.split())
    said = cli("configure", shared_location, "log", *then.split(), status=2).complaint
    assert "removes about 200 messages (200 unread)" in said
    cli("configure", shared_location, "log", *then.split(), "-y"), cli("trim", shared_location)
    assert len(stored(shared_location)) == 200


def test_delete_when_read_and_the_marker_that_holds_it_back(cli, aged):
    read(aged, "slow", 2), read(aged, "quick", 4), read(aged, "done", 6)
    said = cli("configure", aged, "log", "--delete-when-read", status=2).complaint
    assert "removes 2 messages (0 unread)" in said
    cli("configure", aged, "log", "--delete-when-read", "--yes")
    cli("markers", "delete", aged, "log", "done")
    assert "removes 2 unread" in cli("markers", "delete", aged, "log", "slow", status=2).complaint
    cli("markers", "delete", aged, "log", "slow", "--yes")
    cli("trim", aged)
    cli("markers", "delete", aged, "log", "quick")  # without a marker, nothing counts as read
    cli("trim", aged)
    assert len(stored(aged)) == 2


def test_compaction_and_a_lower_tombstone_ttl(cli, folder):
    for days, key in (30, "old"), (10, "new"):
        with days_ago(days), LogManager(folder) as manager:
            log = manager.open_log("log")
            log.add_many([b"1", b"2"], key), log.delete(key), log.add(b"3", "kept")
    for options, going, left in (
        ("--compact --tombstone-ttl 20d", 6, 2),
        ("--tombstone-ttl 1d", 1, 1),
    ):
        said = cli("configure", folder, "log", *options.split(), status=2).complaint
        assert f"removes {going} message" in said
        cli("configure", folder, "log", *options.split(), "--yes"), cli("compact", folder)
        assert len(stored(folder)) == left


def test_a_reset_asks_only_when_it_skips(cli, shared_location):
    fill(shared_location, [b"a"] * 5)
    read(shared_location, "m", 2)
    reset = "markers", "reset", shared_location, "log", "m", "--to"
    assert "skips 3 unread messages" in cli(*reset, "latest", status=2).complaint
    assert "has 5 messages" in cli(*reset, "1h").text
    assert "has 0 messages" in cli(*reset, "latest", "--yes").text
    assert "has 0 messages" in cli(*reset, "end").text
    assert "has 5 messages" in cli(*reset, "earliest").text


def test_a_reset_skips_no_more_than_it_said(spawn, terminal, aged):
    read(aged, "m", 2)
    reset = "markers", "reset", aged, "log", "m", "--to", "end"
    process = spawn(*reset, stdin=terminal.device, stderr=terminal.device)
    terminal.wait_for(b"skips 4 unread messages. [y/N] ")
    fill(aged, [b"meanwhile"])
    terminal.type(b"y\n")
    assert finish(process).text == "Marker 'm' now has 1 message to read.\n"


def test_what_damage_hides_is_asked_about(cli, folder):
    fill(folder, [b"content"])
    flip(folder, b"content")
    assert "Damage hides" in cli("configure", folder, "log", "--compact", status=2).complaint
    cli("configure", folder, "log", "--no-durable")
