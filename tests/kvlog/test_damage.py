"""Damage is reported with its file and page. It is never delivered, and never skipped."""

import itertools
import json
import os
import random
import shutil
import tracemalloc

import pytest

import kvlog
from kvlog import ConfigError, CorruptionError, DiskQueue, LogManager
from kvlog_store.folder.settings import read_settings
from kvlog_store.fs import disk
from tests.support.damage import (
    PAGE,
    PER_FILE,
    PER_FRAME,
    Victim,
    at,
    cut,
    flip,
    injuries,
    overwrite,
    restore,
    snapshot,
    zero,
)
from tests.support.logs import drained, named

FLIPS = int(os.environ.get("KVLOG_TEST_FLIPS", "3"))
"""For each page of each file."""
FILES = [
    "0-0/000000000001.dq",
    "0-0/000000000002.dq",
    "0-0/000000000003.dq",
    "1-0/000000000001.dq",
    "journal",
    "lanes",
    "live",
    "log.json",
    "markers/m/positions",
]


def unread(victim):
    with LogManager(victim.location) as manager:
        return drained(manager.open_log("log", create=False))


def test_the_sweep_covers_every_file(victim):
    stored = [path for path in snapshot(victim.folder) if path.is_file() and path.stat().st_size]
    assert [str(path.relative_to(victim.folder)) for path in stored] == FILES


@pytest.mark.parametrize(("name", "merged"), [*((name, False) for name in FILES), (FILES[2], True)])
def test_any_injury_gives_the_right_data_or_an_error_and_can_be_repaired(
    folder, name, merged, monkeypatch
):
    victim = Victim(folder, merged=merged)
    monkeypatch.setattr(disk, "_flush", lambda fd, folder: None)  # no power is cut here
    path, sound = victim.folder / name, snapshot(victim.folder)
    for injury, inflict in injuries(path, random.Random(name), FLIPS):
        print(injury)
        restore(victim.folder, sound)
        inflict()
        hurt = snapshot(victim.folder)
        found = victim.verify()
        if hurt != sound and name != "live":
            assert {finding.file for finding in found.damage + found.notes} == {str(path)}
        try:
            assert victim.read() == victim.messages
            assert set(unread(victim)) >= set(victim.messages[PER_FRAME:])
        except CorruptionError as error:
            stopped = error
        else:
            stopped = None
        if stopped:
            assert stopped.file == str(path)
            assert stopped.page is not None or name in ("log.json", "journal")
            assert not found.ok
        restore(victim.folder, hurt)
        report = victim.repair()
        if all(loss.messages for loss in report.losses):
            assert report.messages + report.lost == len(victim.messages)
        assert stopped or not report.losses
        victim.takes_appends()


@pytest.mark.parametrize(
    ("hurt", "page", "problem"),
    [
        (lambda path: flip(path, at(1, 60)), 1, "wrong checksum"),
        (lambda path: flip(path, at(2, 2000)), 1, "runs on to page 3"),
        (lambda path: zero(path, at(2)), 2, "not a record page"),
        (lambda path: cut(path, at(3, 100)), 3, "cut short"),
        (lambda path: path.unlink(), 0, "missing"),
        (lambda path: path.write_text("Dear diary\n" * 5000), 0, "not a log's page file"),
        (lambda path: shutil.copy(path.with_stem("0" * 11 + "1"), path), 0, "belongs elsewhere"),
    ],
)
def test_a_reader_gets_what_lies_before_the_damage_and_stays_there(victim, hurt, page, problem):
    hurt(victim.file(2))
    got = []
    with LogManager(victim.location) as manager:
        log = manager.open_log("log")
        for _ in range(2):
            with pytest.raises(CorruptionError, match=problem) as caught:
                log.drain(named("new"), lambda message: got.append(message.content))
    assert (caught.value.file, caught.value.page) == (str(victim.file(2)), page)
    assert str(caught.value).startswith(f"{victim.file(2)}, page {page}: ")
    assert len(got) >= PER_FILE
    assert got == victim.messages[: len(got)]


def test_damage_stops_a_subscription_with_the_error(victim):
    zero(victim.file(2), at(2))
    with LogManager(victim.location) as manager:
        subscription = manager.open_log("log").register_reader(named(), lambda message: None)
        with pytest.raises(CorruptionError, match="page 2"):
            subscription.wait(timeout=30)


def test_a_huge_file_of_nothing_costs_little_memory(victim):
    cut(victim.file(2), at(1))
    cut(victim.file(2), 32 * 1024 * 1024)
    tracemalloc.start()
    try:
        assert victim.error().page == 1
        assert victim.repair().lost < PER_FILE
        assert tracemalloc.get_traced_memory()[1] < 4 * 1024 * 1024
    finally:
        tracemalloc.stop()


def test_half_created_files_never_stop_an_open(victim):
    half = victim.file(3).read_bytes()[: PAGE + 7]
    for folder in (victim.location, victim.folder / "markers"):
        (folder / ".kvlog-tmp-1").mkdir()
        (folder / ".kvlog-tmp-1" / "log.json").write_text("{")
    (victim.folder / ".kvlog-tmp-2").write_text("{")
    (victim.folder / "0-0" / ".kvlog-tmp-3").write_bytes(half)
    (victim.folder / "1-0" / ".kvlog-tmp-4").touch()
    victim.file(4).touch()
    assert victim.verify().damage == ()
    assert unread(victim) == victim.messages[PER_FRAME:]
    victim.takes_appends()


@pytest.mark.parametrize("lost", ["locks", "locks/write.lock"])
def test_a_closed_log_gets_its_lost_locks_again(victim, lost):
    disk.remove_tree(str(victim.folder / lost))
    assert victim.verify().damage == ()
    victim.takes_appends()


def test_every_flipped_bit_in_the_settings_is_damage(victim):
    path = victim.folder / "log.json"
    sound = path.read_bytes()
    for offset, bit in itertools.product(range(len(sound)), range(8)):
        flip(path, offset, bit)
        with pytest.raises(CorruptionError):
            read_settings(str(victim.folder))
        overwrite(path, 0, sound)


def test_a_marker_survives_damage_to_one_copy(victim):
    flip(victim.folder / "markers/m/positions", 20)
    assert unread(victim) == victim.messages[PER_FRAME:]


def test_a_destroyed_marker_means_repeats(victim, caplog):
    zero(victim.folder / "markers/m/positions", 0, 1024)
    assert unread(victim) == victim.messages
    assert "the saved position was damaged" in caplog.text


@pytest.mark.parametrize(
    "use",
    [
        Victim.read,
        Victim.verify,
        Victim.repair,
        lambda victim: kvlog.copy(victim.location, "memory://"),
    ],
)
def test_a_newer_format_is_refused_by_name(victim, use):
    path = victim.folder / "log.json"
    path.write_text(json.dumps({"format": 7, "anything": "else"}))
    before = snapshot(victim.folder)
    with pytest.raises(ConfigError, match=r"format version 7.*up to version 3"):
        use(victim)
    assert snapshot(victim.folder) == before


@pytest.mark.parametrize("repaired", [False, True])
def test_each_file_is_a_disk_queue_of_fragments(victim, tmp_path, repaired):
    if repaired:
        flip(victim.file(2), at(1, 60))
        victim.repair()
    stored = b""
    for index, path in enumerate(victim.page_files()):
        with DiskQueue(shutil.copy(path, tmp_path / f"{index}.dq")) as queue:
            records = queue.dequeue_many(1000)
            assert len(records) == queue.num_items
        stored += b"".join(record[41 if record[0] <= 2 else 1 :] for record in records)
    assert all(content in stored for content in victim.read())
