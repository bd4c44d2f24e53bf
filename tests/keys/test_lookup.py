import datetime
import itertools
import random
import shutil
from unittest import mock

import pytest

import kvlog
from kvlog import CorruptionError, JsonCodec, LogClosedError
from kvlog.keys import lookup, runs
from kvlog.keys.index import LaneIndex
from kvlog.keys.search import FrameTables, LaneSearch
from kvlog.keys.terms import KEYS
from kvlog_store.folder.lane_files import LaneFiles
from kvlog_store.folder.reader import LaneCursor
from tests.keys.verbs import (
    START,
    check_lookups,
    fill,
    fill_files,
    frozen,
    index_files,
    numbers,
    open_log,
    page_files,
)
from tests.support.damage import at, cut, flip, snapshot, zero
from tests.support.logs import named
from tests.support.stores import store_of
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("small_runs")


def settle(log):
    """Have a checkpoint merge all that is in the journal."""
    store = store_of(log)
    for lane in range(store.options().lanes):
        store.segments(lane)
        assert not store.lane_info(lane).unsettled


def fill_settled(log, *arguments, **options):
    """`fill`, into the page files and with no frames merged."""
    with mock.patch("kvlog_store.folder.writer.merged", lambda frames, _: frames):
        fill(log, *arguments, **options)
        settle(log)


def test_a_key_is_found_in_whichever_lanes_it_is(manager):
    log = manager.open_log("log", partitions=2, buckets=2)
    fill(log, 60)
    log.add(b"60", "k1", partition=0).result()
    log.add(b"61", "k1", partition=1)  # not flushed
    log.add(b"62")
    assert numbers(log.read(key="k1")) == [*range(1, 60, 7), 60, 61]
    check_lookups(log, [b"k1", b"k2", b"", b"absent"])


@pytest.mark.parametrize("partitioner", ["xxh3", "murmur2"])
def test_a_lookup_looks_only_at_its_own_lane_and_those_with_strays(local, monkeypatch, partitioner):
    def lanes_for_get(log, key):
        log.get(key)
        store, lanes = store_of(log), set()
        with monkeypatch.context() as patch:
            info = store.lane_info
            patch.setattr(store, "lane_info", lambda lane, *rest: lanes.add(lane) or info(lane))
            log.get(key)
        return lanes

    with open_log(local, partitions=8, partitioner=partitioner) as log, open_log(local) as other:
        fill(log, 400, keys=40)
        own = log.get("k1").lane
        assert lanes_for_get(log, "k1") == {own}
        stray = other.add(b"400", "k1", partition=(own + 1) % 8).result()
        assert log.get("k1") == stray
        fill(log, 400, keys=1000, start=500)
        assert lanes_for_get(log, "k1") == {own, stray.lane}
    with open_log(local, read_only=True) as log:
        assert (log.get("k1"), lanes_for_get(log, "k1")) == (stray, {own, stray.lane})
    with open_log(local) as log:
        log.erase("k1")
        check_lookups(log, [b"k1", b"k2"])


@pytest.mark.parametrize("closed", [False, True])
def test_a_read_only_user_finds_a_stray_of_a_later_writer_at_once(folder, closed):
    with open_log(folder, partitions=4) as log:
        own = log.add(b"", "a").result().partition
    with open_log(folder, read_only=True) as reader:
        for partition in set(range(4)) - {own}:
            reader.get("a")
            with open_log(folder) as log:
                stray = log.add(b"", "a", partition=partition).result()
                log.close() if closed else None
                assert reader.get("a") == stray


def add_singly(log, count, start=0):
    fill(log, count, keys=3, batch=1, start=start)


@pytest.mark.parametrize("read_first", [0, 1, 900])
def test_a_lookup_gives_each_message_once_if_its_frames_merge_meanwhile(folder, read_first):
    with open_log(folder, durable=False) as log:
        fill(log, 4000, keys=3, size=100)  # more than a cursor reads ahead
        found = log.read(key="k1")
        first = list(itertools.islice(found, read_first))
        settle(log)
        assert numbers([*first, *found]) == list(range(1, 4000, 3))


def test_the_last_messages_come_once_if_their_frames_merge_meanwhile(folder, monkeypatch):
    with open_log(folder) as log:
        add_singly(log, 12)
        decode = lookup.decode_body
        monkeypatch.setattr(lookup, "decode_body", lambda frame: settle(log) or decode(frame))
        assert numbers(log.read(key="k1", last=9)) == [1, 4, 7, 10]


def test_merged_messages_keep_their_times_and_senders(folder):
    with frozen() as clock, open_log(folder, buckets=2) as log, open_log(folder) as other:
        for n in range(18):
            add_singly(other if n % 4 else log, 1, n)
            clock.tick(1)
        before = check_lookups(log)
        settle(log)
        assert check_lookups(log) == before
        since, until = before[4].timestamp, before[13].timestamp
        assert numbers(log.read(since, until, key="k1")) == [4, 7, 10]
        assert numbers(log.read(until=until, key="k1", last=2)) == [7, 10]


def test_the_index_takes_the_places_of_frames_once_they_have_settled(folder, monkeypatch):
    with open_log(folder) as log:
        add_singly(log, 30)
        check_lookups(log)
        assert not index_files(folder)
        settle(log)
        log.get("k1")
        log.get("k1")
        monkeypatch.setattr("kvlog_store.folder.reader.LaneReader.find_place", None)
        assert numbers(log.read(key="k1")) == list(range(1, 30, 3))


def test_what_a_small_frame_said_is_not_taken_for_the_merged_one(folder):
    tables = FrameTables(lambda frame: dict(KEYS.offsets_in(frame)), 10**6)
    with open_log(folder) as log:
        add_singly(log, 1)
        index = LaneIndex(store_of(log), 0, KEYS)
        assert LaneSearch(index, 1).newest([b"k0"], tables) == {b"k0": 0}
        add_singly(log, 3, 1)
        settle(log)
        assert LaneSearch(index, 4).newest([b"k0", b"k1"], tables) == {b"k0": 3, b"k1": 1}


@pytest.mark.parametrize("seed", range(3))
def test_lookups_and_conditions_agree_with_the_log_through_checkpoints(folder, seed):
    chance, newest, firsts = random.Random(seed), {}, {}
    with open_log(folder) as one, open_log(folder) as two:
        for step in range(300):
            log, key = chance.choice([one, two]), b"k%d" % chance.randrange(9)
            text = str(chance.randrange(12))
            added = log.add(b"", key, expected_offset=newest.get(key, -1), idempotency_key=text)
            assert firsts.setdefault((key, text), added.result()) == added.result()
            newest[key] = max(newest.get(key, -1), added.result().offset)
            if chance.random() < 0.1:
                settle(log)
            if step % 7 == 0:
                assert check_lookups(chance.choice([one, two])) == list(firsts.values())


def test_get_gives_the_newest_value_and_nothing_after_a_tombstone(manager):
    log = manager.open_log("log", codec=JsonCodec())
    assert log.get("a") is None
    log.add({"v": 1}, "a")
    second = log.add(None, "a", headers={"h": "1"})
    assert log.get("a") == second.result()
    log.delete("a")
    assert log.get("a") is None
    assert [m.deleted for m in log.read(key="a")] == [False, False, True]
    with pytest.raises(TypeError, match="get needs a key"):
        log.get(None)
    with pytest.raises(TypeError, match="str or bytes"):
        log.read(key=7)


def test_a_key_combines_with_the_other_bounds(manager):
    log = manager.open_log("log", buckets=2)
    with frozen() as clock:
        fill_files(log, clock, 3, 14, batch=5)
    hour = datetime.timedelta(hours=1)
    middle = log.cursor({0: 9, 1: 12})
    for bounds in (
        {"since": START + hour},
        {"until": START + hour},
        {"since": START + hour, "until": START + 2 * hour},
        {"after": middle},
    ):
        expected = [message for message in log.read(**bounds) if message.key == b"k3"]
        assert 1 < len(expected) < 6
        assert list(log.read(key="k3", **bounds)) == expected
        for last in (0, 1, 2, 100):
            assert list(log.read(key="k3", last=last, **bounds)) == expected[::-1][:last][::-1]


@pytest.mark.usefixtures("colliding")
def test_keys_that_share_a_hash_are_told_apart(log):
    fill(log, 70, batch=3)
    check_lookups(log)
    assert log.add(b"", "k1", expected_offset=64).result().offset == 70
    assert log.add(b"", "new", expected_offset=-1).result().offset == 71
    offsets = [log.add(b"", "k1", idempotency_key=text).result().offset for text in "acaec"]
    assert offsets == [72, 73, 72, 74, 73]


def test_one_key_may_fill_many_blocks_of_the_index(folder, monkeypatch):
    monkeypatch.setattr(runs, "_CACHED_BLOCKS", 1)
    with open_log(folder, durable=False) as log:
        fill_settled(log, 2400, keys=2, batch=2)
        assert numbers(log.read(key="k0")) == list(range(0, 2400, 2))
        assert numbers(log.read(key="k1", last=700)) == list(range(1001, 2400, 2))


def test_a_later_process_reads_only_the_keys_own_frames(folder, monkeypatch):
    with open_log(folder) as log:
        fill_settled(log, 2000, keys=500, batch=20)
        log.get("k0")
    read, frames = LaneCursor.read, []
    monkeypatch.setattr(LaneCursor, "read", lambda self: frames.extend(got := read(self)) or got)
    monkeypatch.setattr("kvlog_store.folder.reader.LaneReader.find_place", None)
    with open_log(folder, read_only=True) as log:
        assert numbers(log.read(key="k77")) == [77, 577, 1077, 1577]
    assert len(frames) == 5  # and the one that ties the index to the lane


def test_a_lookup_does_not_read_its_files_header_for_each_frame(folder, monkeypatch):
    with open_log(folder, durable=False) as log:
        fill_settled(log, 400, keys=20, batch=5)
        log.get("k0")
        look, looks = LaneFiles.look, []
        monkeypatch.setattr(LaneFiles, "look", lambda *call: looks.append(1) or look(*call))
        assert numbers(log.read(key="k0")) == list(range(0, 400, 20))
        assert len(looks) < 5


def test_the_index_has_few_files_however_it_grew(folder):
    with open_log(folder, durable=False) as log:
        for start in range(0, 1500, 15):
            fill_settled(log, 15, keys=10_000, batch=5, start=start)
            assert numbers(log.read(key=b"k%d" % (start // 2))) == [start // 2]
    assert 1 <= len(index_files(folder)) <= 7


def test_a_log_that_is_not_asked_for_keys_has_no_index(folder):
    with open_log(folder) as log:
        fill_settled(log, 100)
        assert len(list(log.read())) == 100
    assert not (folder / "log.kvlog/index").exists()


def test_a_read_only_user_writes_nothing(folder):
    with open_log(folder) as log:
        fill_settled(log, 100)
    before = snapshot(folder)
    with open_log(folder, read_only=True) as log:
        check_lookups(log)
    assert snapshot(folder) == before


def indexed(folder, keys=700, **options):
    with open_log(folder, **options) as log:
        for start, count in ((0, 1400), (1400, 200), (1600, 60)):
            fill_settled(log, count, keys=keys, batch=20, start=start)
            log.get("k0")
    assert len(index_files(folder)) == 3


SOME = [b"k%d" % number for number in range(0, 700, 41)]


@pytest.mark.parametrize("still_open", [False, True])
def test_damage_to_the_index_never_changes_an_answer(folder, still_open, monkeypatch):
    monkeypatch.setattr(runs, "_CACHED_BLOCKS", 0)
    indexed(folder, durable=False)
    saved, chance = {path: path.read_bytes() for path in index_files(folder)}, random.Random(1)
    for path, data in saved.items():
        for hurt in (
            lambda path, size: path.unlink(),
            lambda path, size: cut(path, chance.randrange(size)),
            lambda path, size: zero(path, 0, size),
            lambda path, size: zero(path, chance.randrange(size) // 512 * 512, 512),
            lambda path, size: flip(path, chance.randrange(size)),
            lambda path, size: path.write_bytes(max(saved.values(), key=len)[::-1]),
            lambda path, size: shutil.rmtree(path.parent.parent),
        ):
            shutil.rmtree(path.parent, ignore_errors=True)
            path.parent.mkdir(parents=True)
            for other, content in saved.items():
                other.write_bytes(content)
            with open_log(folder) as log:
                if still_open:
                    log.get("k0")
                hurt(path, len(data))
                for key in SOME:
                    assert numbers(log.read(key=key)) == list(range(int(key[1:]), 1660, 700))


def first_run(folder):
    [path] = (path for path in index_files(folder) if path.name.startswith("0-"))
    return path


def test_a_sound_block_of_the_index_in_the_wrong_place_is_not_believed(folder):
    indexed(folder, durable=False)
    data, size = first_run(folder).read_bytes(), runs._BLOCK_BYTES
    first_run(folder).write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])
    with open_log(folder) as log:
        check_lookups(log, SOME)


def test_runs_of_two_histories_do_not_make_a_chain(folder, tmp_path):
    indexed(folder, durable=False)
    indexed(tmp_path / "other", keys=699, durable=False)
    own, foreign = first_run(folder), first_run(tmp_path / "other")
    assert own.name.split("-")[:2] == foreign.name.split("-")[:2]
    own.unlink()
    shutil.copy(foreign, own.parent)
    with open_log(folder) as log:
        check_lookups(log, SOME)


def test_an_index_that_cannot_be_written_lives_in_memory(folder):
    with open_log(folder) as log:
        (folder / "log.kvlog/index").write_text("in the way")
        fill_settled(log, 100)
        check_lookups(log)


@pytest.mark.parametrize("regrown", [0, 200, 400])
def test_the_index_of_another_history_is_not_believed(folder, tmp_path, regrown):
    with open_log(folder) as log:
        fill_settled(log, 100)
    backup = shutil.copytree(folder / "log.kvlog/0-0", tmp_path / "backup")
    with open_log(folder) as log:
        fill_settled(log, 200, start=100)
        log.get("k0")
    shutil.rmtree(folder / "log.kvlog/0-0")
    shutil.copytree(backup, folder / "log.kvlog/0-0")
    with open_log(folder) as log:
        fill_settled(log, regrown, keys=11, start=1000)
        assert len(check_lookups(log)) == 100 + regrown


def test_a_read_only_user_does_not_keep_the_index_of_another_history(folder, tmp_path):
    with open_log(folder) as log:
        fill_settled(log, 100)
    backup = shutil.copytree(folder / "log.kvlog/0-0", tmp_path / "backup")
    with open_log(folder) as log:
        fill_settled(log, 100, start=100)
    with open_log(folder, read_only=True) as reader:
        reader.get("k0")
        shutil.rmtree(folder / "log.kvlog/0-0")
        shutil.copytree(backup, folder / "log.kvlog/0-0")
        with open_log(folder) as log:
            fill_settled(log, 200, keys=11, start=1000)
        assert len(check_lookups(reader)) == 300


def test_an_index_from_after_a_repair_does_not_hide_restored_messages(folder, tmp_path):
    with open_log(folder) as log:
        fill_settled(log, 100, size=400)
    backup = shutil.copytree(folder / "log.kvlog/0-0", tmp_path / "backup")
    flip(page_files(folder)[0], at(4, 2000))
    assert kvlog.repair(folder).lost == 1
    with open_log(folder) as log:
        log.get("k0")
    shutil.rmtree(folder / "log.kvlog/0-0")
    shutil.copytree(backup, folder / "log.kvlog/0-0")
    with open_log(folder) as log:
        assert len(check_lookups(log)) == 100


def test_an_index_from_after_a_compaction_does_not_hide_restored_messages(folder, tmp_path):
    with frozen() as clock, open_log(folder) as log:
        fill_settled(log, 100)
        clock.tick(3600)
        fill_settled(log, 70, keys=70, start=100)
    backup = shutil.copytree(folder / "log.kvlog/0-0", tmp_path / "backup")
    with open_log(folder) as log:
        log.configure(compact=True, ttl=1e9)
        log.compact()
        log.configure(compact=False)
        log.get("k0")
    shutil.rmtree(folder / "log.kvlog/0-0")
    shutil.copytree(backup, folder / "log.kvlog/0-0")
    with open_log(folder) as log:
        assert len(check_lookups(log, [b"k0", b"k3"])) == 170


def test_the_index_follows_retention(location):
    with frozen() as clock, open_log(location) as log:
        fill_files(log, clock, 3, 40)
        assert numbers(log.read(key="k0"))[0] == 0
        log.configure(ttl=5400)
        log.trim()
        assert numbers(check_lookups(log)) == list(range(80, 120))


def test_damage_to_the_log_is_an_error_until_a_repair(folder):
    with open_log(folder) as log:
        fill_settled(log, 100, size=400)
    flip(page_files(folder)[0], at(4, 2000))
    with open_log(folder) as log, pytest.raises(CorruptionError):
        log.get("k1")
    assert kvlog.repair(folder).lost == 1
    with open_log(folder) as log:
        assert len(check_lookups(log)) == 99


def test_a_redriven_message_is_not_its_keys_newest(log):
    def fail(message):
        raise ValueError

    log.add(b"old", "a")
    with log.register_reader(named(), fail, max_attempts=1):
        wait_for(lambda: log.status().markers["m"].lag == 0)
    new = log.add(b"new", "a").result()
    assert log.redrive("m") == 1
    assert log.get("a") == new
    assert log.add(b"next", "a", expected_offset=new.offset).result().offset == 3


def test_a_lookup_ends_with_its_log(log):
    fill(log, 30)
    found = log.read(key="k1")
    log.close()
    with pytest.raises(LogClosedError):
        next(found)
