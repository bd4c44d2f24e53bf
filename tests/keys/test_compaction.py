import contextlib
import errno
import itertools
import random
import shutil
import threading

import pytest

import kvlog
from kvlog import ConfigError, CorruptionError, LogFullError, StoreError
from kvlog.keys import newest, tombstones
from kvlog.keys.compaction import CompactionPass, Effort, Sweep
from kvlog.keys.survey import LaneSurvey
from kvlog_store.folder import rewriter
from kvlog_store.folder.damage.check_file import FileChecker
from kvlog_store.folder.damage.check_lane import header_of
from kvlog_store.fs import disk
from tests.keys.test_conditions import make_dead_letters
from tests.keys.verbs import (
    START,
    check_lookups,
    check_status,
    fill,
    fill_files,
    frozen,
    index_files,
    numbers,
    open_log,
    page_files,
)
from tests.support.damage import at, flip
from tests.support.logs import contents, drained, named
from tests.support.stores import checkpoint, store_of
from tests.support.waiting import wait_for

DAY = 86_400


@pytest.fixture(autouse=True)
def _only_when_asked(request):
    if "background" not in request.node.name:
        request.getfixturevalue("no_background")


def newest_of_each(messages):
    last = {(message.lane, message.key): message for message in messages}
    return [message for message in messages if last[message.lane, message.key] is message]


def test_only_each_keys_newest_is_left_and_it_is_unchanged(local):
    with frozen() as clock, open_log(local, compact=True, partitions=2) as log:
        log.add(b"0", "raw", headers=[("a", b"\xff")], event_time=START)
        fill_files(log, clock, 3, 50, keys=60)
        before = list(log.read())
        assert log.compact().messages == 90
        assert check_lookups(log) == newest_of_each(before)
        assert list(log.read(last=25)) == newest_of_each(before)[-25:]
        assert log.compact() == kvlog.Trimmed(messages=0, bytes=0)
        assert check_status(log).appended == 151
        assert log.add(b"", "raw").result().offset == sum(m.lane == before[0].lane for m in before)


def test_keys_beyond_the_exact_ones_are_known_by_their_hashes(local, monkeypatch):
    monkeypatch.setattr(newest, "_EXACT_KEYS", 3)
    with open_log(local, durable=False) as log:
        log.add(b"keyless")
        fill(log, 400, keys=150)
        log.configure(compact=True)
        log.compact()
        assert contents(log.read()) == [b"keyless", *(b"%d" % n for n in range(250, 400))]


def test_markers_and_cursors_go_on_and_miss_nothing(local, caplog):
    with frozen() as clock, open_log(local, compact=True) as log:
        fill_files(log, clock, 3, 20, keys=25)
        places = {f"at-{offset}": offset for offset in (0, 13, 37, 40, 59, 60)}
        for name, offset in places.items():
            drained(log, name)
            log.reset_marker(name, log.cursor({0: offset}))
        log.add(b"60", "k14").result()
        log.compact()
        kept = [n for n in range(35, 61) if n != 39]
        for name, offset in places.items():
            marker, unread = log.status().markers[name], [n for n in kept if n >= offset]
            assert (marker.lag, marker.missed) == (len(unread), 0)
            assert marker.lanes[0].oldest_unread == next(log.read(last=len(unread))).timestamp
            assert numbers(log.read(after=log.cursor({0: offset}))) == unread
            assert list(map(int, drained(log, name))) == unread
            assert log.status().markers[name].missed == 0
        assert numbers(log.read(since=START.replace(hour=2))) == kept[4:]
    assert not caplog.records


def test_a_reader_goes_on_in_a_file_that_was_replaced_under_it(folder):
    with frozen() as clock, open_log(folder, compact=True, read_batch_size=1) as log:
        fill_files(log, clock, 3, 200, keys=250, size=1000)
        with log.consumer(named()) as consumer, open_log(folder, read_only=True) as other:
            iterator = other.read()
            got = [numbers(consumer.poll(1)), numbers([next(iterator)])]
            log.compact()
            while batch := consumer.poll(timeout=0):
                got[0] += numbers(batch)
            got[1] += numbers(iterator)
            assert consumer.missed == 0
    for found in got:
        assert found == sorted(set(found))
        assert found[-250:] == list(range(350, 600))
        assert len(found) < 400


@pytest.mark.parametrize("key", [None, "last"])
def test_a_read_does_not_lose_a_key_that_is_replaced_meanwhile(local, key):
    with open_log(local, compact=True) as log:
        log.add(b"0", "last")
        iterator = log.read(key=key)
        log.add(b"1", "last")
        log.compact()
        assert numbers(iterator) == [1]


@pytest.mark.parametrize("buckets", [1, 3])
def test_a_tombstone_goes_after_its_ttl_and_the_key_stays_gone(local, buckets, monkeypatch):
    monkeypatch.setattr(tombstones, "_MOST_KEYS", 2)
    with frozen() as clock, open_log(local, compact=True, buckets=buckets) as log:
        fill(log, 30, keys=5)
        log.add(b"elsewhere", "back").result()
        clock.tick(3600)
        for key in ("k0", "k1", "k2", "k3", "k0", "back"):
            log.delete(key).result()
        clock.tick(DAY - 1)
        log.add(b"again", "back").result()
        log.compact()
        assert {m.key for m in log.read() if m.deleted} >= {b"k0", b"k1", b"k2", b"k3"}
        clock.tick(2)
        log.compact()
        left = check_lookups(log)
        assert {m.key for m in left} == {b"k4", b"back"}
        assert [m.content for m in left if m.key == b"back"] == [b"again"]


def background_pass(log):
    opened = log._handle.use()
    CompactionPass(opened.store, opened.retention.receipts, Effort.WHAT_PAYS, bool, Sweep()).run()


def test_a_file_is_rewritten_unasked_only_if_that_pays_or_a_tombstone_needs_it(folder):
    with frozen() as clock, open_log(folder, compact=True) as log:
        fill(log, 100, keys=1000, size=1000)
        clock.tick(3600)
        fill(log, 100, keys=2, size=1000, start=100)
        checkpoint(log)
        first, second = [path.stat().st_ino for path in page_files(folder)]
        log.configure(ttl=1e9)  # which keeps files apart
        background_pass(log)
        assert [path.stat().st_ino == first for path in page_files(folder)] == [True, False]
        assert page_files(folder)[1].stat().st_ino != second
        assert numbers(log.read(key="k1")) == [1, 199]
        log.delete("k1").result()
        clock.tick(DAY + 1)
        background_pass(log)
        assert [message.deleted for message in log.read(key="k1")] == [True]
        background_pass(log)
        assert list(log.read(key="k1")) == []
        assert check_status(log).bytes == sum(p.stat().st_size for p in page_files(folder))


def test_emptied_files_do_not_pile_up(folder):
    with frozen() as clock, open_log(folder, compact=True, durable=False) as log:
        log.add(b"0", "cold")
        for round_ in range(6):
            fill(log, 50, keys=3, size=500, start=1 + 50 * round_)
            clock.tick(3600)
            background_pass(log)
            assert len(page_files(folder)) <= 2
        assert numbers(check_lookups(log)) == [0, 298, 299, 300]
        assert check_status(log).bytes == sum(p.stat().st_size for p in page_files(folder))
    assert kvlog.verify(folder).logs[0] == kvlog.VerifiedLog(name="log", messages=4)


def test_the_background_compacts_and_later_removes_tombstones(local):
    with open_log(local, compact=True, tombstone_ttl=0.5) as log:
        log.add(b"", "gone")
        log.delete("gone")
        fill(log, 300, keys=3, size=200, batch=300)
        wait_for(lambda: log.status().messages == 3)
        assert numbers(log.read()) == [297, 298, 299]


def test_the_background_does_not_read_a_clean_log_again(folder, monkeypatch):
    with open_log(folder, compact=True) as log:
        fill(log, 300, keys=100, size=200, batch=300)
        wait_for((folder / "log.kvlog/index/compaction/checkpoint").exists)
    passes = []
    monkeypatch.setattr(CompactionPass, "run", lambda self: passes.append(self))
    with open_log(folder) as log:
        compactor = log._handle.use().retention._compactor
        fill(log, 20, size=200)
        compactor._run_if_due()
        assert not passes
        fill(log, 80, size=200)
        wait_for(lambda: passes)


def test_a_full_log_compacts_before_it_refuses(local):
    with open_log(local, compact=True, max_bytes=128 * 1024, durable=False) as log:
        fill(log, 1500, keys=5, size=1000)
        assert log.status().bytes <= 150 * 1024
        with pytest.raises(LogFullError):
            fill(log, 300, keys=1000, size=1000)


def test_a_full_log_that_may_drop_is_not_compacted_for_each_append(monkeypatch):
    passes, run = [], CompactionPass.run
    monkeypatch.setattr(CompactionPass, "run", lambda self: (passes.append(1), run(self)))
    options = {"compact": True, "max_bytes": 128 * 1024, "when_full": "drop_oldest"}
    with open_log("memory://", **options) as log:
        keys = 0
        while log.status().bytes < 127 * 1024:
            log.add(bytes(400), b"k%d" % keys).result()
            keys += 1
        for _ in range(100):
            log.add(bytes(400), b"k%d" % (keys - 1)).result()
    assert 0 < len(passes) < 20


def test_retention_and_compaction_keep_the_counts_together(local):
    with frozen() as clock, open_log(local, compact=True, ttl=1e9) as log:
        for hour in range(3):
            for n in range(40):
                log.add(bytes(500), f"{hour}-{n % 10}")
            log.flush()
            clock.tick(3600)
        log.compact()
        log.configure(ttl=9000)
        assert log.trim().messages in (0, 10)  # the background may be first
        status = check_status(log)
        assert status.messages == 20
    if "://" not in local:
        assert status.bytes == sum(path.stat().st_size for path in page_files(local))


def after(monkeypatch, owner, name, action):
    """Have `action` follow the next call of that function."""
    real = getattr(owner, name)

    def call(*arguments):
        monkeypatch.setattr(owner, name, real)
        result = real(*arguments)
        action()
        return result

    monkeypatch.setattr(owner, name, call)


def test_what_is_added_during_a_pass_stays(local, monkeypatch):
    with open_log(local, compact=True) as log:
        fill(log, 14)
        after(monkeypatch, LaneSurvey, "run", lambda: fill(log, 14, start=14))
        assert log.compact().messages == 7
        assert numbers(check_lookups(log)) == list(range(7, 28))


def test_a_message_that_waits_for_its_sync_during_a_pass_stays(folder, monkeypatch):
    syncing, may_go_on, sync = threading.Event(), threading.Event(), disk.sync

    def slow_sync(fd, why):
        if threading.current_thread() is adder:
            syncing.set()
            may_go_on.wait()
        sync(fd, why)

    with open_log(folder, compact=True) as log, open_log(folder, send_delay=0) as other:
        fill(log, 14)
        adder = threading.Thread(target=other.add, args=(b"14", "late"))
        monkeypatch.setattr(disk, "sync", slow_sync)
        with contextlib.ExitStack() as busy:
            adder.start()
            busy.callback(adder.join)
            busy.callback(may_go_on.set)
            syncing.wait()
            after(monkeypatch, LaneSurvey, "run", busy.close)
            log.compact()
        assert numbers(log.read()) == list(range(7, 15))


def test_a_merge_does_not_bring_back_what_retention_takes_meanwhile(folder, monkeypatch):
    with frozen() as clock, open_log(folder, compact=True) as log:
        log.add(b"-1", "expired")
        fill_files(log, clock, 3, 21, size=500)
        after(monkeypatch, rewriter, "write_sealed", lambda: (log.configure(ttl=9000), log.trim()))
        log.compact()
        assert numbers(check_lookups(log, [b"expired", b"k0"])) == list(range(56, 63))
        check_status(log)
    assert kvlog.verify(folder).logs[0] == kvlog.VerifiedLog(name="log", messages=7)


@pytest.mark.parametrize("shrinks", range(3))
@pytest.mark.parametrize("merges", range(2, 6))
def test_verify_sees_no_damage_in_rewrites_between_its_files(folder, monkeypatch, shrinks, merges):
    check_file, steps = FileChecker.run, itertools.count()

    def rewrite():
        step = next(steps)
        if step == shrinks:
            log.erase("k0")
        if step == merges:
            log.compact()

    def between_rewrites(*arguments, **options):
        rewrite()  # the file is open by now
        found = check_file(*arguments, **options)
        rewrite()
        return found

    with frozen() as clock, open_log(folder, compact=True, durable=False) as log:
        fill_files(log, clock, 3, 140, size=500)
        monkeypatch.setattr(FileChecker, "run", between_rewrites)
        assert kvlog.verify(folder).damage == ()
        assert len(page_files(folder)) == 1


def test_a_merged_file_has_the_timeslice_of_its_last_part(folder):
    with frozen() as clock, open_log(folder, compact=True) as log:
        fill_files(log, clock, 3, 21, size=500)
        last = header_of(str(page_files(folder)[-1]))
        log.compact()
        [merged] = page_files(folder)
        assert header_of(str(merged)).slice_end_us == last.slice_end_us


def test_a_rewritten_file_is_a_disk_queue_of_fragments(folder, tmp_path):
    with frozen() as clock, open_log(folder, compact=True) as log:
        fill_files(log, clock, 3, 21, size=5000)
        log.compact()
        kept = contents(log.read())
    [merged] = page_files(folder)
    with kvlog.DiskQueue(shutil.copy(merged, tmp_path / "copy.dq")) as queue:
        records = queue.dequeue_many(1000)
        assert len(records) == queue.num_items
    stored = b"".join(record[41 if record[0] <= 2 else 1 :] for record in records)
    assert [content in stored for content in kept] == [True] * 7


@pytest.mark.parametrize(
    "retention", [{"ttl": 1e9}, {"delete_when_read": True}, {"when_full": "drop_oldest"}]
)
def test_files_stay_apart_for_retention(folder, retention):
    with frozen() as clock, open_log(folder, compact=True, **retention) as log:
        fill_files(log, clock, 3, 21, size=500)
        assert (log.compact().messages, len(page_files(folder))) == (56, 3)


def test_the_background_stops_when_compaction_is_turned_off(local, monkeypatch):
    ended, run = threading.Event(), CompactionPass.run

    def run_and_tell(self):
        try:
            run(self)
        finally:
            ended.set()

    with open_log(local) as log:
        fill(log, 100, size=1000)
        monkeypatch.setattr(CompactionPass, "run", run_and_tell)
        after(monkeypatch, LaneSurvey, "run", lambda: log.configure(compact=False))
        log.configure(compact=True)
        wait_for(ended.is_set)
        assert log.status().messages == 100


def test_a_redriven_message_stays_until_its_marker_has_had_it(local):
    with open_log(local, compact=True) as log:
        log.add(b"old", "a")
        make_dead_letters(log)
        log.redrive("m")
        log.add(b"new", "a").result()
        log.compact()
        assert drained(log) == [b"old", b"new"]
        log.compact()
        assert (contents(log.read()), log.status().messages) == ([b"new"], 1)


def test_damage_stops_only_its_own_lane_and_a_repair_keeps_the_holes(folder):
    with frozen() as clock, open_log(folder, compact=True, partitions=2, ttl=1e9) as log:
        fill_files(log, clock, 3, 80, keys=100, size=1000, filed=True)
        log.compact()
        fill(log, 10, keys=100, start=240)
    flip(page_files(folder)[2], at(3, 2000))
    with open_log(folder) as log:
        before = log.status().lanes[1].messages
        with pytest.raises(CorruptionError):
            log.compact()
        assert log.status().lanes[1].messages < before
    assert 0 < kvlog.repair(folder).lost < 10
    with open_log(folder) as log:
        check_lookups(log, [b"k50", b"k99"])
        assert check_status(log).bytes == sum(p.stat().st_size for p in page_files(folder))
    assert kvlog.verify(folder).logs[0].notes == ()


@pytest.mark.parametrize("hurt", [lambda path: path.unlink(), lambda path: flip(path, 14)])
def test_a_repair_renews_the_list_of_holes(folder, hurt):
    with frozen() as clock, open_log(folder, compact=True, ttl=1e9) as log:
        fill_files(log, clock, 3, 40, keys=50, size=1000)
        log.compact()
    hurt(folder / "log.kvlog/0-0/holes")
    assert kvlog.repair(folder).lost == 0
    with open_log(folder) as log:
        assert check_status(log).bytes == sum(p.stat().st_size for p in page_files(folder))
    assert kvlog.verify(folder).logs[0] == kvlog.VerifiedLog(name="log", messages=50)


def test_without_room_for_a_file_nothing_changes(folder, monkeypatch):
    def full(path, *_):
        disk.write_file(path, b"part", "part")
        raise OSError(errno.ENOSPC, "No space left on device")

    with open_log(folder, compact=True) as log:
        fill(log, 30)
        monkeypatch.setattr(rewriter, "write_sealed", full)
        with pytest.raises(StoreError, match="No space"):
            log.compact()
        assert len(list(log.read())) == 30
    assert not list(folder.rglob("*.tmp"))


@pytest.mark.usefixtures("small_runs")
def test_the_index_of_removed_messages_goes_with_them(folder):
    with open_log(folder, compact=True) as log:
        fill(log, 100, filed=True)
        assert (log.get("k1").content, len(index_files(folder))) == (b"99", 1)
        log.compact()
        assert not index_files(folder)
        check_lookups(log)


def test_a_compacted_log_takes_nothing_without_a_key():
    with open_log("memory://", compact=True, send_delay=3600) as log:
        for _ in range(2):
            for add in (
                lambda: log.add(b""),
                lambda: log.add_many([b""]),
                lambda: log.add_many(iter([b""])),
            ):
                with pytest.raises(ConfigError, match="each message needs a key"):
                    add()
            log.add(b"kept", "a")
        assert contents(log.read()) == [b"kept"] * 2


def test_compaction_is_refused_where_it_cannot_work(nats_location, folder):
    with kvlog.LogManager(nats_location) as manager:
        with pytest.raises(ConfigError, match="compaction needs a folder"):
            manager.open_log("log", compact=True)
        assert manager.log_names() == []
        log = manager.open_log("log")
        log.add(b"kept", "a")
        for call in (lambda: log.configure(compact=True), log.compact, lambda: log.erase("a")):
            with pytest.raises(ConfigError, match="needs a folder or memory://"):
                call()
        assert (log.get("a").content, log.status().options.compact) == (b"kept", False)
    with open_log("memory://") as log, pytest.raises(ConfigError, match="configure"):
        log.compact()
    with open_log(folder):
        pass
    with open_log(folder, read_only=True) as log:
        for call in (log.compact, lambda: log.erase("a")):
            with pytest.raises(ConfigError, match="read-only"):
                call()


def test_a_copy_carries_any_number_of_holes_and_can_go_on_after_more(location, tmp_path):
    source, chance = tmp_path / "source", random.Random(1)
    with open_log(source, compact=True, durable=False, compression="zstd") as log:
        for round_ in range(3):
            for n in range(1300 if round_ == 0 else 50):
                log.add(bytes(80), f"cold-{round_}-{n}" if n % 2 else "hot")
                if round_ == 0 or chance.random() < 0.3:
                    log.flush()
            drained(log)
            log.reset_marker("m", log.cursor({0: 600}))
            log.compact()
            log.add(b"replaced", "hot").result()
            [copied] = kvlog.copy(source, location).logs
            assert copied.notes == ()
            with open_log(location, compact=True) as copy:
                messages = list(copy.read())
                assert newest_of_each(messages) == newest_of_each(list(log.read()))
                status = copy.status()
                lag = sum(message.offset >= 600 for message in messages)
                assert (status.messages, status.markers["m"].lag) == (len(messages), lag)
                assert (status.markers["m"].missed, copy.get("hot")) == (0, log.get("hot"))
        assert kvlog.verify(location).logs[0] == kvlog.VerifiedLog(
            name="log", messages=len(messages)
        )


@pytest.mark.parametrize("files_after", [0, 1])
def test_a_deleted_key_is_not_seen_again_amid_a_merge(folder, monkeypatch, files_after):
    rename, seen = disk.rename, []

    def rename_and_look(old, new):
        rename(old, new)
        if new.endswith(".dq"):
            with open_log(folder, read_only=True) as reader:
                seen.append(reader.get("k0"))

    with frozen() as clock, open_log(folder, compact=True, tombstone_ttl=60) as log:
        fill_files(log, clock, files=2, count=20, size=1000)
        log.delete("k0")
        for _ in range(files_after + 1):
            log.add(b"other", "k1").result()
            clock.tick(3600)
        monkeypatch.setattr(disk, "rename", rename_and_look)
        log.compact()
        assert list(log.read(key="k0")) == []
    assert set(seen) == {None}


@pytest.mark.parametrize("files", range(2, 9))
def test_all_ways_to_read_agree_while_a_merge_is_unfinished(folder, monkeypatch, files):
    def fail(*_):
        raise OSError(errno.EIO, "the merged file is in place, and no more")

    with frozen() as clock, open_log(folder, compact=True) as log:
        fill_files(log, clock, files=files, count=20, size=1000)
        before = list(log.read())
        monkeypatch.setattr(rewriter, "settle", fail)
        with pytest.raises(StoreError):
            log.compact()
        with open_log(folder, read_only=True) as reader:
            everything = list(reader.read())
            assert everything[: 20 * (files - 1)] == before[:-20]
            for message in reversed(everything):
                later = [other for other in everything if other.timestamp >= message.timestamp]
                assert list(reader.read(since=message.timestamp)) == later
            assert list(reader.read()) == everything
            check_lookups(reader)
        monkeypatch.undo()
        log.compact()
        assert list(log.read()) == newest_of_each(before)


def test_a_pass_spares_what_comes_after_compaction_is_turned_off(local, monkeypatch):
    with kvlog.LogManager(local) as manager:
        log = manager.open_log("log", compact=True, partitions=1)
        segments = store_of(log).segments

        def turn_off_first(lane):
            if store_of(log).options().compact:
                log.configure(compact=False)
                log.add_many([b"1", b"2"], "key").result()
            return segments(lane)

        monkeypatch.setattr(store_of(log), "segments", turn_off_first)
        assert log.compact().messages == 0
        assert contents(log.read()) == [b"1", b"2"]
