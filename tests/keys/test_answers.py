"""Compaction and retention never change an answer."""

import contextlib
import datetime
import errno
import functools
import itertools
import random
import threading

import pytest

import kvlog
from kvlog import Cursor, LogFullError, MissedDeletionsError, ReadMarker
from kvlog.keys.search import LaneSearch
from kvlog_readers.source import Source
from kvlog_store.folder.lane_files import LaneFiles
from kvlog_store.fs import disk
from tests.keys.test_compaction import after, background_pass
from tests.keys.test_conditions import make_dead_letters
from tests.keys.verbs import START, fill, frozen, open_log, page_files
from tests.support.damage import at, flip
from tests.support.logs import contents, drained, named
from tests.support.processes import run
from tests.support.stores import checkpoint
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("no_background")
DAY = 86_400
LATER = START + datetime.timedelta(seconds=1)


def add_each(log, keys, size=0):
    for key in keys:
        log.add(bytes(size), key).result()


def cold(count=40):
    """Enough that a reader does not have them all at its first fetch."""
    return [b"cold-%d" % n for n in range(count)]


def table(messages):
    return {m.key: m.content for m in {m.key: m for m in messages}.values() if not m.deleted}


# Lookups and reads.


def test_get_gives_no_old_value_beside_a_compaction(folder, monkeypatch):
    search = LaneSearch.frames_backwards

    def compact_first(*arguments):
        monkeypatch.setattr(LaneSearch, "frames_backwards", search)
        log.add(b"v3", "k").result()
        background_pass(log)  # which leaves the first file
        return search(*arguments)

    with frozen() as clock, open_log(folder, compact=True, ttl=1e9) as log:
        log.add(b"v1", "k")
        add_each(log, cold(), 1000)
        clock.tick(3600)
        log.add(b"v2".ljust(50_000), "k").result()
        clock.tick(3600)
        monkeypatch.setattr(LaneSearch, "frames_backwards", compact_first)
        assert log.get("k").content == b"v3"
        assert contents(log.read(key="k")) == [b"v1", b"v3"]


@pytest.mark.parametrize("bounds", [{}, {"until": LATER}, {"last": 5}])
@pytest.mark.parametrize("batches", [False, True])
def test_a_read_misses_no_key_however_often_it_is_overtaken(local, bounds, batches):
    keys = [b"a", b"b", b"c", b"d", b"k"]
    with frozen() as clock, open_log(local, compact=True, durable=False) as log:
        add_each(log, keys, 1_100_000)
        if batches and "last" not in bounds:
            messages = itertools.chain.from_iterable(log.read_batches(**bounds))
        else:
            messages = log.read(**bounds)
        clock.tick(2)
        seen = []
        for message in itertools.islice(messages, 30):
            seen.append(message.key)
            add_each(log, [b"new-%d" % len(seen), b"k"], 1_100_000)
            log.compact()
    assert set(seen) >= set(keys)
    assert len(seen) < 30
    assert not bounds or seen == keys


@pytest.mark.parametrize("bounds", [{"until": LATER}, {"last": 1}])
@pytest.mark.parametrize("key", [None, "k"])
def test_a_bounded_read_keeps_a_key_that_goes_before_its_first_step(local, bounds, key):
    with frozen() as clock, open_log(local, compact=True) as log:
        log.add(b"old", "k")
        messages = log.read(key=key, **bounds)
        clock.tick(2)
        log.add(b"new", "k")
        log.compact()
        assert [message.key for message in messages] == [b"k"]


def overtake(log):
    add_each(log, cold(3), 1_100_000)
    log.add(b"new", "k")
    log.compact()


def test_a_drain_gives_every_key(local):
    seen = []
    with open_log(local, compact=True, durable=False) as log:
        add_each(log, [b"first", b"second", b"k"], 1_100_000)
        log.drain(ReadMarker.from_start(), lambda m: seen.append(m.key if seen else overtake(log)))
        assert b"k" in seen


def test_a_subscription_has_not_caught_up_while_it_lacks_a_key(local, monkeypatch):
    compacted, may_go_on = threading.Event(), threading.Event()

    def reader(message):
        (may_go_on if message.key == b"k" else compacted).wait()

    with open_log(local, compact=True, durable=False) as log:
        add_each(log, [b"first", b"second", b"k"], 1_100_000)
        subscription = log.register_reader(ReadMarker.from_start(), reader)
        after(monkeypatch, Source, "infos", lambda: (overtake(log), compacted.set()))
        try:
            with pytest.raises(TimeoutError):
                subscription.wait_until_caught_up(0.5)
        finally:
            may_go_on.set()
        subscription.wait_until_caught_up(60)


# Clocks.


@pytest.mark.parametrize("reopened", [False, True])
def test_the_clock_does_not_decide_between_buckets(location, reopened):
    with frozen() as clock, contextlib.ExitStack() as opened:
        log = opened.enter_context(open_log(location, buckets=2))
        log.add(b"keyless").result()
        log.add(b"old", "k").result()
        clock.tick(-1)
        if reopened:
            log = opened.enter_context(open_log(location))
        assert log.add(b"new", "k").result().bucket == 0
        assert log.get("k").content == b"new"
        assert contents(log.read())[1:] == [b"old", b"new"]


def test_the_clock_does_not_decide_between_chosen_partitions(location):
    with frozen() as clock, open_log(location, partitions=2) as log:
        log.add(b"old", "k", partition=1).result()
        clock.tick(-1)
        log.add(b"new", "k", partition=0).result()
        assert log.get("k").content == b"new"


def test_a_delete_is_not_compacted_away_when_the_clock_goes_back(local):
    with frozen() as clock, open_log(local, buckets=2, compact=True, tombstone_ttl=0) as log:
        log.add(b"old", "k").result()
        clock.tick(-1)
        log.delete("k").result()
        clock.tick(5)
        log.compact()
        assert list(log.read()) == []


def test_retention_in_one_bucket_does_not_bring_back_a_deleted_key(location):
    with frozen() as clock, open_log(location, buckets=2, ttl=1600) as log:
        log.add(b"old", "k").result()
        log.delete("k").result()
        clock.tick(50)
        log.add(b"beside the old", "other").result()
        clock.tick(1551)
        log.trim()
        assert log.get("k") is None
        assert log.get("other")


def test_delete_when_read_in_one_bucket_does_not_bring_back_an_old_value(location):
    with open_log(location, buckets=2, delete_when_read=True) as log:
        old, new = (log.add(content, "k").result() for content in (b"old", b"new"))
        log.consumer(named()).close()
        log.reset_marker("m", log.cursor({old.lane: 0}))
        log.trim()
        assert log.get("k") == new
        drained(log)
        log.trim()
        assert log.status().messages == 0


def test_dropping_the_oldest_of_several_buckets_keeps_deleted_keys_deleted(local):
    options = {"max_bytes": 262_144, "when_full": "drop_oldest", "durable": False}
    chance, latest = random.Random(0), {}
    with open_log(local, compact=True, buckets=2, send_delay=0, **options) as log:
        for number in range(1500):
            key = b"%d" % chance.randrange(600)
            if chance.random() < 0.2:
                log.delete(key)
                latest.pop(key, None)
            else:
                latest[key] = (b"%d" % number).ljust(1000)
                log.add(latest[key], key)
        found = table(log.read())
        assert len(found) > 50
        assert found.items() <= latest.items()
        assert {key: log.get(key).content for key in found} == found


# Idempotency keys.


def removers():
    def read(log, clock):
        log.configure(delete_when_read=True)
        drained(log)
        log.trim()

    def expire(log, clock):
        log.configure(ttl=60)
        clock.tick(100)
        log.trim()

    def overflow(log, clock):
        log.configure(max_bytes=32_768, when_full="drop_oldest")
        add_each(log, cold(20), 5000)

    return [read, expire, overflow]


@pytest.mark.parametrize("remove", removers())
def test_an_idempotency_key_is_remembered_for_a_day_after_retention(location, remove):
    with frozen() as clock, open_log(location) as log, open_log(location) as other:
        first = other.add(b"job", "k", headers={"a": "b"}, idempotency_key="once").result()
        keyless = other.add(b"job", idempotency_key="once").result()
        remove(log, clock)
        assert log.get("k") is None
        appended = log.status().appended
        for sender in (log, other):
            again = sender.add(b"job", "k", headers={"a": "b"}, idempotency_key="once")
            assert again.result() == first
            assert sender.add(b"job", idempotency_key="once").result() == keyless
        assert log.status().appended == appended
        assert log.add(b"job", "l", idempotency_key="once").result().offset == appended
        clock.tick(DAY + 1)
        assert log.add(b"job", "k", idempotency_key="once").result().offset == appended + 1


def test_a_late_repeat_does_not_bring_back_what_was_compacted_or_erased(local):
    with open_log(local, compact=True) as log:
        old = log.add(b"old", "k", idempotency_key="1").result()
        log.add(b"new", "k", idempotency_key="2").result()
        assert log.compact().messages == 1
        assert log.add(b"old", "k", idempotency_key="1").result() == old
        assert log.get("k").content == b"new"
        log.erase("k")
        with log.transaction("k", idempotency_key="2") as transaction:
            transaction.add(b"new")
        assert (transaction.last_offset, list(log.read())) == (1, [])


def test_receipts_are_unseen_and_go_with_their_log_and_its_copies(location, tmp_path):
    with kvlog.LogManager(location) as manager:
        log = manager.open_log("log", delete_when_read=True)
        first = log.add(b"job", idempotency_key="once").result()
        drained(log)
        log.trim()
        assert manager.log_names() == ["log"]
        for _ in range(2):
            assert [each.name for each in kvlog.copy(location, tmp_path / "copy").logs] == ["log"]
        assert kvlog.verify(location).logs == (kvlog.VerifiedLog(name="log", messages=0),)
        with open_log(tmp_path / "copy") as copy:
            assert copy.add(b"job", idempotency_key="once").result() == first
        manager.delete_log("log")
        with pytest.raises(kvlog.LogNotFoundError, match="no logs"):
            kvlog.verify(location)


def test_receipts_go_after_their_day(folder):
    with frozen() as clock, open_log(folder) as log:
        log.add(b"", "k", idempotency_key="once")
        log.erase("k")
        assert list(folder.glob("*receipts*/0-0/*.dq"))
        clock.tick(DAY + 1)
        log.trim()
        assert not list(folder.glob("*receipts*/0-0/*.dq"))


def test_a_repeat_is_known_if_it_was_prepared_amid_the_removal(folder, monkeypatch):
    with open_log(folder, delete_when_read=True) as log, open_log(folder) as other:
        first = other.add(b"job", idempotency_key="once").result()
        drained(log)
        save_ends, receipts = LaneFiles.save_ends, other._handle.use().retention.receipts

        def prepare_first(files, ends, why):
            if ends.position:
                receipts.catch_up(0)
            save_ends(files, ends, why)

        monkeypatch.setattr(LaneFiles, "save_ends", prepare_first)
        assert log.trim().messages == 1
        assert other.add(b"job", idempotency_key="once").result() == first


def test_a_full_disk_lets_the_messages_go_before_their_receipts(folder, monkeypatch):
    mkdir, refused = disk.mkdir, []

    def full_until_trimmed(*arguments):
        if page_files(folder):
            refused.append(arguments)
            raise OSError(errno.ENOSPC, "No space left on device")
        mkdir(*arguments)

    with open_log(folder, delete_when_read=True) as log:
        first = log.add(b"job", idempotency_key="once").result()
        drained(log)
        checkpoint(log)
        monkeypatch.setattr(disk, "mkdir", full_until_trimmed)
        assert log.trim().messages == 1
        assert refused
        assert log.add(b"job", idempotency_key="once").result() == first


def test_damaged_receipts_are_reported_and_repaired_with_their_log(folder):
    with open_log(folder) as log:
        log.add(b"", "k", idempotency_key="once")
        log.erase("k")
    flip(next(folder.glob("*receipts*/0-0/*.dq")), at(1, 60))
    with open_log(folder, send_delay=0) as log, pytest.raises(kvlog.CorruptionError):
        log.add(b"", "k", idempotency_key="once")
    assert not kvlog.verify(folder, "log").ok
    assert kvlog.repair(folder, "log").logs[0].actions
    with open_log(folder) as log:
        assert log.add(b"", "k", idempotency_key="once").result().offset == 1


def test_a_job_runs_once_beside_a_worker_that_keeps_up(folder):
    run(
        """
        jobs, done = LogManager(sys.argv[1]).open_log("log", delete_when_read=True), []
        jobs.register_reader(ReadMarker.from_identifier_or_start("workers"), done.append)
        while not (done and jobs.status().messages == 0):
            jobs.add(b"job", idempotency_key="once").result()
        if os.fork() == 0:
            os._exit(jobs.add(b"job", idempotency_key="once").result().offset)
        assert os.wait()[1] == 0
        assert (jobs.status().appended, len(done)) == (1, 1)
        """,
        folder,
    )


# Tombstones.


@contextlib.contextmanager
def about_to_delete(location, **options):
    """Gives the log, whose first message is that of "k", and a function that purges that key."""

    def purge():
        log.delete("k").result()
        clock.tick(DAY + 1)
        log.compact()

    with frozen() as clock, open_log(location, compact=True, durable=False, **options) as log:
        add_each(log, [b"k", *cold(2)], 1_100_000)
        yield log, purge


def test_a_tombstone_waits_for_each_marker(local):
    with about_to_delete(local) as (log, purge):
        with log.consumer(named()) as consumer:
            consumer.commit(consumer.poll(1)[0])
        purge()
        got = []
        log.drain(named(), got.append)
        assert (got[-1].key, got[-1].deleted) == (b"k", True)
        log.compact()
        assert list(log.read(key="k")) == []
        assert log.status().markers["m"].missed == 0


@pytest.mark.parametrize("buckets", [1, 2])
def test_a_consumer_counts_a_purged_tombstone_as_missed(local, buckets):
    with about_to_delete(local, buckets=buckets) as (log, purge):
        with log.consumer(ReadMarker.from_start()) as consumer:
            assert consumer.poll(1)[0].key == b"k"
            purge()
            assert set(table(consumer.poll(timeout=0))) == set(cold(2))
            assert consumer.missed == 1
            assert list(log.read(after=consumer.cursor)) == []
        with log.consumer(ReadMarker.from_start()) as newcomer:
            newcomer.poll(1)
            cursor = Cursor.parse(str(newcomer.cursor))
            newcomer.poll(timeout=0)
            assert (newcomer.missed, len(list(log.read(after=cursor)))) == (0, 1)


@pytest.mark.parametrize("key", [None, "k"])
def test_a_read_fails_if_a_tombstone_is_purged_ahead_of_it(local, key):
    with about_to_delete(local) as (log, purge):
        messages = log.read(key=key)
        assert next(messages).key == b"k"
        purge()
        with pytest.raises(MissedDeletionsError, match="read again from the start"):
            list(messages)
        assert set(table(log.read())) == set(cold(2))


def test_so_does_a_drain_without_a_name(local):
    with about_to_delete(local) as (log, purge), pytest.raises(MissedDeletionsError):
        log.drain(ReadMarker.from_start(), lambda message: message.key == b"k" and purge())


def test_a_cursor_before_a_purged_tombstone_is_refused(local):
    with about_to_delete(local) as (log, purge):
        start = log.cursor("start")
        text = str(start.after(next(log.read())))
        purge()
        assert len(list(log.read(after=start))) == 2
    with open_log(local, read_only=True) as log:
        for use in (lambda c: log.read(after=c), lambda c: log.consumer(ReadMarker.from_cursor(c))):
            with pytest.raises(MissedDeletionsError):
                use(Cursor.parse(text))


@pytest.mark.parametrize("value_is_gone", [False, True])
def test_the_background_takes_no_tombstone_that_a_running_read_needs(local, value_is_gone):
    with frozen() as clock, open_log(local, compact=True, durable=False) as log:
        add_each(log, [b"k", *cold(3)], 1_100_000)
        log.delete("k")
        if value_is_gone:
            log.compact()
        compactor = log._handle.use().retention._compactor
        for _ in range(3):
            log.flush()
            clock.tick(DAY + 1)
            messages = log.read()
            first = next(messages)
            compactor._run_if_due()
            assert set(table([first, *messages])) == set(cold(3))
        assert list(log.read(key="k")) == []


def test_a_cursor_that_has_had_each_tombstone_goes_on(local):
    with open_log(local, compact=True, partitions=2, tombstone_ttl=0) as log:
        cursor = log.cursor("start")
        for partition in (0, 1):
            log.add(b"", f"stays-{partition}", partition=partition)
            log.add(b"", f"goes-{partition}", partition=partition)
            log.delete(f"goes-{partition}", partition=partition)
            if not partition:
                log.compact()
            cursor = functools.reduce(Cursor.after, log.read(after=cursor), cursor)
        log.compact()
        assert list(log.read(after=cursor)) == []


# Dead letters.


@pytest.mark.parametrize("buckets", [1, 2])
def test_a_redrive_skips_what_has_been_updated_or_deleted(local, buckets, caplog):
    with open_log(local, compact=True, tombstone_ttl=0, buckets=buckets) as log:
        for key in ("updated", "deleted", "purged", "same"):
            log.add(b"old", key)
        make_dead_letters(log)
        log.delete("purged")
        drained(log)
        log.compact()
        log.add(b"new", "updated")
        log.delete("deleted")
        drained(log)
        assert log.redrive("m") == 1
        got = []
        log.drain(named(), got.append)
        assert [message.key for message in got] == [b"same"]
    assert "3 dead letters in log 'log.m.dead' are no longer their keys" in caplog.text


def test_delete_when_read_keeps_what_a_redrive_must_know(local):
    with open_log(local, compact=True, delete_when_read=True) as log:
        log.add(b"old", "updated")
        log.add(b"job", "same")
        make_dead_letters(log)
        log.add(b"new", "updated")
        drained(log)
        log.trim()
        assert (log.redrive("m"), drained(log)) == (1, [b"job"])
        log.trim()
        assert log.status().messages == 0


def test_a_redrive_skips_a_letter_whose_key_has_been_dropped(local):
    with open_log(local, compact=True, max_bytes=65_536, when_full="drop_oldest") as log:
        log.add(b"old", "k")
        make_dead_letters(log)
        log.add(b"new", "k")
        add_each(log, cold(30), 5000)
        assert (log.get("k"), log.redrive("m")) == (None, 0)


def test_a_message_that_fails_again_gets_a_letter_again_after_the_first_was_removed(manager, log):
    log.add(b"job")
    make_dead_letters(log)
    letters = manager.open_log("log.m.dead")
    letters.configure(delete_when_read=True)
    drained(letters)
    letters.trim()
    log.reset_marker("m", "start")
    make_dead_letters(log)
    assert drained(letters) == [b"job"]


def test_deleting_a_log_that_is_not_there_deletes_nothing(manager):
    manager.open_log("orders.eu.dead")
    with pytest.raises(kvlog.LogNotFoundError):
        manager.delete_log("orders")
    assert manager.log_names() == ["orders.eu.dead"]


def test_dead_letters_have_their_logs_ttl_and_go_with_it(location):
    with frozen() as clock, kvlog.LogManager(location) as manager:
        log = manager.open_log("log", ttl=600)
        log.add(b"job")
        make_dead_letters(log)
        log.configure(ttl=300)
        clock.tick(301)
        log.trim()
        with kvlog.LogManager(location, read_only=True) as reader:
            status = reader.open_log("log.m.dead").status()
        assert (status.options.ttl, status.appended, status.messages) == (300, 1, 0)
        manager.open_log("log.m.dead").configure(ttl=None)
        log.configure(ttl=900)
        assert manager.open_log("log.m.dead").status().options.ttl is None
        manager.delete_log("log")
        assert manager.log_names() == []


# Full logs.


def fill_up(log, prefix, size):
    keys = []
    with contextlib.suppress(LogFullError):
        for number in itertools.count():
            log.add(bytes(size), key := f"{prefix}{number}").result()
            keys.append(key)
    return keys


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_deleting_makes_room(local, size, one_by_one):
    with open_log(local, compact=True, max_bytes=65_536, durable=False) as log:
        first = fill_up(log, "a", size)
        for key in first:
            future = log.delete(key)
            if one_by_one:
                future.result()
        log.add(b"in the same batch", "other")
        log.flush()
        second = fill_up(log, "b", size)
        assert len(second) > len(first) / 2
        assert set(table(log.read())) == {b"other", *map(str.encode, second)}
        assert log.status().bytes <= 65_536 + 16_384


def test_deleting_makes_room_for_a_blocked_add_that_came_first(local):
    with open_log(local, compact=True, max_bytes=65_536, durable=False, send_delay=0.005) as log:
        keys = fill_up(log, "a", 1000)
        log.configure(when_full="block")
        added = log.add(bytes(1000), "blocked")
        wait_for(lambda: log._handle.use().retention.blocked)
        for key in keys:
            log.delete(key)
        log.flush(60)
        assert list(table(log.read()).items()) == [(b"blocked", added.result().content)]


def test_deleting_works_far_above_a_limit_that_was_lowered(local):
    with open_log(local, compact=True, durable=False) as log:
        add_each(log, cold(300), 1000)
        log.configure(max_bytes=65_536)
        for key in cold(300):
            log.delete(key).result()
        log.add(b"fits", "k").result()


def test_a_full_log_keeps_tombstones_for_a_marker_and_no_longer(local):
    with open_log(local, compact=True, max_bytes=65_536, durable=False) as log:
        drained(log)
        with pytest.raises(LogFullError):  # noqa: PT012
            for number in itertools.count():
                log.delete(b"%d" % number + bytes(500)).result()
        with pytest.raises(LogFullError):
            log.add(b"", "k").result()
        assert len(drained(log)) == number
        log.add(b"", "k").result()


@pytest.mark.parametrize(
    "retention", [{"ttl": DAY}, {"delete_when_read": True}, {"when_full": "drop_oldest"}]
)
@pytest.mark.parametrize("cold_keys", [0, 100])
def test_a_log_whose_keys_fit_is_never_full(folder, retention, cold_keys):
    with open_log(folder, compact=True, max_bytes=262_144, durable=False, **retention) as log:
        add_each(log, cold(cold_keys), 1000)
        fill(log, 1000, keys=6, size=1000, batch=1)
        assert len(table(log.read())) == 6 + cold_keys


def test_dropping_takes_only_a_part_of_a_merged_file(folder):
    options = {"max_bytes": 262_144, "when_full": "drop_oldest", "durable": False}
    with open_log(folder, compact=True, **options) as log:
        for key in cold(400):
            log.add(bytes(1000), key).result()
            assert log.status().messages > min(100, log.status().appended - 1)
        assert list(table(log.read())) == cold(400)[-log.status().messages :]
    assert kvlog.verify(folder).logs[0].notes == ()


def test_a_lower_limit_takes_only_a_part_of_a_large_file(folder):
    with open_log(folder, durable=False) as log:
        add_each(log, cold(1000), 1000)
        log.configure(max_bytes=500_000, when_full="drop_oldest")
        log.trim()
        assert 300_000 < log.status().bytes <= 500_000


# Expiry.


@pytest.mark.parametrize(("ttl", "size"), [(1, 10), (80, 10), (80, 20_000)])
def test_a_message_goes_within_an_eighth_of_its_ttl_or_a_second(location, ttl, size):
    with frozen() as clock, open_log(location, ttl=ttl) as log:
        for _ in range(45):
            now = log.add(bytes(size)).result().timestamp
            log.trim()
            age = (now - next(log.read()).timestamp).total_seconds()
            assert min(ttl * 0.9, (now - START).total_seconds()) <= age <= ttl + max(ttl / 8, 1)
            clock.tick(ttl / 15)


def test_a_ttl_that_comes_later_cuts_the_files_that_are_there(folder):
    with frozen() as clock, open_log(folder) as log:
        drained(log)
        for minute in range(50):
            log.add(b"minute %02d" % minute, "k").result()
            clock.tick(60)
        log.configure(ttl=600)
        log.trim()
        assert contents(log.read(key="k")) == [b"minute %02d" % n for n in range(40, 50)]
        assert log.status().markers["m"].missed == 40
        assert log.status().bytes == sum(path.stat().st_size for path in page_files(folder))
        assert not any(b"minute 39" in path.read_bytes() for path in page_files(folder))
    assert kvlog.verify(folder).logs[0] == kvlog.VerifiedLog(name="log", messages=10)


def test_the_background_expires_messages_and_dead_letters_while_adds_go_on(folder):
    run(
        """
        log = LogManager(sys.argv[1]).open_log("log", ttl=1)
        log.add(b"first")
        marker = ReadMarker.from_identifier_or_start("m")
        with log.register_reader(marker, lambda message: 1 / 0, max_attempts=1) as subscription:
            subscription.wait_until_caught_up()
        letters = LogManager(sys.argv[1], read_only=True).open_log("log.m.dead")
        while next(log.read(), None).offset == 0 or letters.status().messages:
            log.add(b"more").result()
            time.sleep(0.01)
        """,
        folder,
    )


def test_a_script_that_only_adds_and_ends_applies_the_ttl(folder):
    with kvlog.LogManager(folder) as manager, frozen() as clock:
        clock.move_to("2020-01-01")
        manager.open_log("log", ttl=60).add(b"old").result()
        manager.close()
    run("LogManager(sys.argv[1]).open_log('log').add(b'new')", folder)
    with open_log(folder, read_only=True) as log:
        assert contents(log.read()) == [b"new"]
