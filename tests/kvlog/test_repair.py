import datetime
import errno
import itertools
import re
import shutil
from pathlib import Path

import attrs
import pytest

import kvlog
from kvlog import ConfigError, LogManager, Loss, ReadMarker, StoreError
from kvlog.options import ChangeableOptions
from kvlog_store.clock import from_us
from kvlog_store.fs import disk
from tests.support.damage import (
    MINUTE_US,
    PAGE,
    PER_FILE,
    PER_FRAME,
    START_US,
    Victim,
    at,
    cut,
    flip,
    restore,
    snapshot,
    zero,
)
from tests.support.formats import identity_of, opened
from tests.support.logs import contents, drained, numbered

SECOND_US = START_US + MINUTE_US


def without(victim, start, count):
    return victim.messages[:start] + victim.messages[start + count :]


def counts(report):
    return [loss.messages for loss in report.losses]


def status(victim):
    with LogManager(victim.location) as manager:
        return manager.open_log(victim.name).status()


def test_a_sound_log_is_left_alone(victim):
    before = snapshot(victim.location)
    (report,) = kvlog.repair(victim.location).logs
    assert report == kvlog.RepairedLog(name="log", messages=len(victim.messages))
    assert snapshot(victim.location) == before


def test_only_the_damaged_frame_is_lost_and_the_original_is_kept(victim):
    flip(victim.file(2), at(1, 200))
    original = victim.file(2).read_bytes()
    report = victim.repair()
    assert victim.read() == without(victim, PER_FILE + PER_FRAME, PER_FRAME)
    after, before = from_us(SECOND_US), from_us(SECOND_US + 2)
    assert report.losses == (Loss(partition=0, bucket=0, messages=2, after=after, before=before),)
    assert [(found.file, found.page) for found in report.damage] == [(str(victim.file(2)), 1)]
    assert Path(report.originals, "0-0/000000000002.dq.damaged").read_bytes() == original
    assert victim.repair().actions == ()


def test_markers_keep_their_place_and_count_what_they_miss(victim):
    with LogManager(victim.location) as manager:
        drained(manager.open_log("log"), "done")
    zero(victim.file(2), at(2))
    victim.repair()
    with LogManager(victim.location) as manager:
        log = manager.open_log("log")
        assert log.status().markers["m"].lag == len(victim.messages) - 2 * PER_FRAME
        assert drained(log) == without(victim, PER_FILE + 6, PER_FRAME)[PER_FRAME:]
        assert drained(log, "done") == []
        markers = log.status().markers
        assert (markers["m"].missed, markers["done"].missed) == (PER_FRAME, 0)
        since = from_us(SECOND_US + 4)
        assert contents(log.read(since=since)) == victim.lanes[0][PER_FILE + 8 :]


@pytest.mark.parametrize("page", [1, 2, 3, 4])
def test_damage_to_a_pages_structure_loses_nothing(victim, page, monkeypatch):
    monkeypatch.setattr(disk, "_flush", lambda fd, folder: None)
    zero(victim.file(2), at(0))  # or the write page would cover for the last one
    sound = snapshot(victim.folder)
    slots = victim.file(2).read_bytes()[at(page, 4094)]
    for offset in (0, 1, *range(4094 - 4 * slots, PAGE)):
        restore(victim.folder, sound)
        flip(victim.file(2), at(page, offset), offset % 3)
        assert kvlog.repair(victim.location).lost == 0, offset
        assert victim.read() == victim.messages


@pytest.mark.parametrize("number", [2, 3])
@pytest.mark.parametrize(
    "hurt",
    [
        lambda path: zero(path, at(4)),
        lambda path: cut(path, at(4)),
        lambda path: zero(path, 0),
    ],
    ids=["last page zeroed", "last page cut off", "metadata zeroed"],
)
def test_the_write_page_saves_the_last_page_and_shows_the_end(victim, number, hurt):
    hurt(victim.file(number))
    assert victim.repair().losses == ()
    assert victim.read() == victim.messages


def test_a_message_that_holds_a_page_file_is_not_taken_for_frames(tmp_path, victim):
    with LogManager(tmp_path / "outer") as manager:
        log = manager.open_log("log", send_delay=0)
        for content in (b"before", victim.file(1).read_bytes(), b"after"):
            log.add(content)
    flip(tmp_path / "outer/log.kvlog/0-0/000000000001.dq", at(1, 500))
    assert kvlog.repair(tmp_path / "outer").lost == 1
    with LogManager(tmp_path / "outer") as manager:
        assert contents(manager.open_log("log").read()) == [b"before", b"after"]


@pytest.mark.parametrize("numbers", [[1], [2], [1, 2]])
def test_missing_files_become_one_gap(victim, numbers):
    for number in numbers:
        victim.file(number).unlink()
    assert counts(victim.repair()) == [PER_FILE * len(numbers)]
    assert victim.read() == without(victim, PER_FILE * (numbers[0] - 1), PER_FILE * len(numbers))
    victim.takes_appends()


def test_positions_of_a_lost_newest_file_are_not_used_again_under_a_marker(victim):
    with LogManager(victim.location) as manager:
        drained(manager.open_log("log"))
    victim.file(3).unlink()
    (victim.folder / "live").unlink()
    assert counts(victim.repair()) == [PER_FILE, None]
    victim.takes_appends()
    with LogManager(victim.location) as manager:
        assert sorted(drained(manager.open_log("log"))) == [b"new-%d" % n for n in range(4)]


@pytest.mark.parametrize("table_too", [False, True])
def test_a_missing_lane_folder(victim, table_too):
    shutil.rmtree(victim.folder / "0-0")
    if table_too:
        (victim.folder / "lanes").unlink()
    assert counts(victim.repair())[-1] is None
    assert victim.read() == victim.lanes[1]
    assert status(victim).markers["m"].missed == 3 * PER_FILE - PER_FRAME
    victim.takes_appends()


def test_a_lost_table_is_rebuilt_after_retention(victim):
    with LogManager(victim.location) as manager:
        log = manager.open_log("log")
        log.reset_marker("m", from_us(SECOND_US))
        log.configure(delete_when_read=True)
        log.trim()
        log.configure(delete_when_read=False)
    kept = victim.read()
    (victim.folder / "lanes").unlink()
    (victim.folder / "0-0/999999999999.dq").write_text("stray")
    assert victim.repair().losses == ()
    assert victim.read() == kept == victim.lanes[0][PER_FILE:]


def test_retention_goes_on_over_repaired_files(victim):
    victim.file(1).unlink()
    victim.file(2).unlink()
    victim.repair()
    with LogManager(victim.location) as manager:
        log = manager.open_log("log")
        log.configure(ttl=datetime.timedelta(seconds=1))
        log.trim()
        assert (log.status().messages, log.status().bytes) == (0, 0)
    assert victim.verify().damage == ()


def test_a_second_repair_reports_only_the_new_loss(victim):
    flip(victim.file(2), at(1, 200))
    first = victim.repair()
    flip(victim.file(2), at(1, 60))
    second = victim.repair()
    assert (first.lost, second.lost, second.messages) == (2, 2, len(victim.messages) - 4)
    assert first.originals != second.originals
    flip(victim.folder / "0-0/gaps", 13)
    assert victim.repair().losses == ()


def test_settings_with_a_flipped_bit_come_back_exactly(tmp_path):
    victim = Victim(tmp_path, "Orders/EU", max_bytes=10**6, durable=False)
    path = victim.folder / "log.json"
    sound = path.read_bytes()
    flip(path, sound.index(b"1000000"), 1)
    assert victim.repair().actions == ("log.json was restored exactly",)
    assert path.read_bytes() == sound


def test_lost_settings_are_inferred_and_retention_is_reset(tmp_path):
    victim = Victim(tmp_path, max_bytes=10**6)
    (victim.folder / "log.json").unlink()
    action, _ = victim.repair().actions
    assert "partitions=2, buckets=1 and timeslice=60" in action
    assert "retention" in action
    options = status(victim).options
    assert (options.partitions, options.timeslice, options.max_bytes) == (2, 60, None)


def test_a_repair_names_each_option_that_it_resets(tmp_path):
    victim = Victim(tmp_path, compact=True, compression="zstd")
    (victim.folder / "log.json").unlink()
    words = re.findall(r"\w+", victim.repair().actions[0])
    assert ChangeableOptions.__annotations__.keys() <= set(words)
    options = status(victim).options
    assert (options.compact, options.compression) == (False, None)


def test_remains_of_the_settings_keep_the_id_and_the_partitioner(tmp_path):
    victim = Victim(tmp_path, partitioner="crc32")
    identity, path = identity_of(tmp_path), victim.folder / "log.json"
    cut(path, path.read_bytes().index(b"checksum"))
    assert f"keeps the id {identity.id}" in victim.repair().actions[1]
    identity = attrs.evolve(identity, has_strays=True)
    assert (identity_of(tmp_path), status(victim).options.partitioner) == (identity, "crc32")


@pytest.mark.parametrize(
    ("partitioner", "keys", "found"),
    [
        ("xxh3", 30, "xxh3"),
        ("murmur2", 30, "murmur2"),
        ("crc32", 30, "crc32"),
        ("crc32", 2, "xxh3"),
    ],
)
def test_enough_keys_show_the_partitioner_of_a_log_without_settings(
    folder, partitioner, keys, found
):
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=3, buckets=2, partitioner=partitioner)
        for key in numbered(keys):
            log.add(b"", key=key)
    (folder / "log.kvlog/log.json").unlink()
    assert f"partitions by {found}" in kvlog.repair(folder).logs[0].actions[0]
    with opened(folder) as log:
        assert log.options().partitioner == found


def test_a_lost_id_is_replaced_and_reported(victim):
    old, path = identity_of(victim.location), victim.folder / "log.json"
    zero(path, path.read_bytes().index(old.id.encode()), 8)
    assert "a new id" in victim.repair().actions[1]
    new = identity_of(victim.location)
    assert (new.format, new.upgraded, new.id == old.id) == (3, False, False)


def test_a_log_without_settings_takes_cursors_without_an_id(victim):
    (victim.folder / "log.json").unlink()
    assert "a new id" in kvlog.repair(victim.location).logs[0].actions[1]
    assert identity_of(victim.location).upgraded


def test_a_timeslice_written_by_hand_is_taken_if_the_files_agree(victim):
    for written, taken in ((30, 30), (7, 60)):
        (victim.folder / "log.json").write_text(f'{{"timeslice": {written}}}')
        victim.repair()
        assert status(victim).options.timeslice == taken


def test_a_logs_lost_name_is_restored_by_naming_it(tmp_path):
    victim = Victim(tmp_path, "Orders/EU")
    (victim.folder / "log.json").unlink()
    assert "name is lost" in victim.repair().actions[-1]
    assert "name is lost" in victim.verify().notes[0].problem
    kvlog.repair(tmp_path, "Orders/EU")
    with LogManager(tmp_path) as manager:
        assert manager.log_names() == ["Orders/EU"]


def test_a_destroyed_marker_starts_again_only_in_that_lane(victim):
    with LogManager(victim.location) as manager:
        drained(manager.open_log("log"))
    zero(victim.folder / "markers/m/positions", 1024, 1024)
    assert victim.repair().actions == (
        "marker 'm' was reset to the oldest message of partition 1, bucket 0",
    )
    with LogManager(victim.location) as manager:
        assert drained(manager.open_log("log")) == victim.lanes[1]


@pytest.mark.parametrize("hurt", [lambda path: flip(path, 15), Path.unlink])
def test_a_marker_that_lost_its_name_keeps_its_place(victim, hurt):
    with LogManager(victim.location) as manager:
        log = manager.open_log("log")
        drained(log, "Billing")
        victim.messages.append(log.add(b"unread", key="1").result().content)
    hurt(next(victim.folder.glob("markers/*/name")))
    assert kvlog.repair(victim.location).logs[0].damage
    assert victim.verify().ok
    with LogManager(victim.location) as manager:
        log, got = manager.open_log("log"), []
        log.drain(ReadMarker.from_identifier_or_now("Billing"), got.append)
        assert (contents(got), log.marker_names()) == ([b"unread"], ["Billing", "m"])


def test_the_markers_folder_is_put_in_order(victim):
    (victim.folder / "markers/notes.txt").write_text("mine")
    assert Path(victim.repair().originals, "markers/notes.txt.damaged").read_text() == "mine"
    shutil.rmtree(victim.folder / "markers")
    assert "all markers are lost" in victim.repair().actions[0]


def test_it_refuses_an_open_log_before_it_changes_any(victim):
    victim.file(2).unlink()
    with LogManager(victim.location) as manager:
        manager.open_log("other").add_many(numbered(3)).result()
        before = snapshot(victim.folder)
        with pytest.raises(ConfigError, match=r"other\.kvlog is open elsewhere"):
            kvlog.repair(victim.location)
        assert snapshot(victim.folder) == before
        assert kvlog.repair(victim.location, "log").lost == PER_FILE


def test_it_refuses_other_stores():
    with pytest.raises(ConfigError, match="repair works on folders"):
        kvlog.repair("memory://")


def test_it_can_be_stopped_at_every_step(victim, monkeypatch):
    monkeypatch.setattr(disk, "_flush", lambda fd, folder: None)
    zero(victim.file(1), at(2))
    victim.file(2).unlink()
    flip(victim.folder / "log.json", 30)
    (victim.folder / "lanes").unlink()
    zero(victim.folder / "markers/m/positions", 0, 1024)
    hurt, original = snapshot(victim.folder), victim.file(1).read_bytes()
    whole = victim.repair()
    kept = victim.read()

    def failing(operation):
        def step(*arguments):
            if next(steps) >= last:  # as after a kill, nothing is cleared up either
                raise OSError(errno.ENOSPC, "No space left on device")
            return operation(*arguments)

        return step

    for last in itertools.count():  # noqa: B007
        restore(victim.folder, hurt)
        steps = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("pwrite", "rename", "link", "unlink", "mkdir"):
                patch.setattr(disk, name, failing(getattr(disk, name)))
            try:
                kvlog.repair(victim.location)
                break
            except StoreError:
                pass
        assert victim.repair().losses == whole.losses
        assert victim.read() == kept
        assert original in snapshot(victim.folder / "damaged").values()
    assert last > 15
