"""The orders "key" and "none", with threads."""

import collections
import random
import threading
import time

import freezegun
import pytest

import kvlog
from kvlog import ConfigError, LogManager, ReadMarker, Retry
from kvlog_readers import dispatcher, hangs
from tests.support.aio import new_threads
from tests.support.jobs import Jobs, add_keyed, dead, lanes
from tests.support.logs import contents, drained, named, numbered
from tests.support.stores import store_of
from tests.support.waiting import wait_for


@pytest.fixture
def local(folder):
    """A manager, for what does not depend on the back end."""
    with LogManager(folder) as manager:
        yield manager


def test_a_slow_job_holds_up_only_its_key(log):
    add_keyed(log, b"a1", b"b1", b"b2", b"a2", b"c1")
    log.add(b"keyless")
    with Jobs(b"b1") as jobs:
        subscription = log.register_reader(named(), jobs, order="key", concurrency=2)
        jobs.wait_until_finished(b"a1", b"a2", b"c1", b"keyless")
        wait_for(lambda: lanes(log)[0].lag == 2)
        assert b"b2" not in jobs.started
    subscription.wait_until_caught_up(30)
    assert jobs.finished[-2:] == [b"b1", b"b2"]
    assert len(jobs.started) == 6


@pytest.mark.parametrize(("order", "key"), [("none", "same"), ("key", None)])
def test_concurrency_is_reached_and_not_passed(local, order, key):
    log, threads = local.open_log("log", buckets=2), new_threads()
    running, counts, together = [], [], threading.Barrier(5, timeout=30)

    def read(message):
        running.append(message)
        counts.append(len(running))
        together.wait()
        running.remove(message)

    log.add_many(numbered(40), key)
    with log.register_reader(named(), read, order=order, concurrency=5) as subscription:
        subscription.wait_until_caught_up(60)
    assert (max(counts), len(counts)) == (5, 40)
    assert "kvlog-reader" not in [thread.name for thread in threads()]


def test_a_key_in_several_lanes_runs_once_at_a_time(local):
    log = local.open_log("log", partitions=2)
    add_keyed(log, b"a1", partition=0)
    with Jobs(b"a1") as jobs:
        subscription = log.register_reader(named(), jobs, order="key", concurrency=4)
        wait_for(lambda: jobs.started)
        add_keyed(log, b"a2", b"b1", partition=1)
        jobs.wait_until_finished(b"b1")
        assert jobs.started == [b"a1", b"b1"]
    subscription.wait_until_caught_up(30)
    assert jobs.finished == [b"b1", b"a1", b"a2"]


def test_each_key_keeps_its_order_through_failures_and_rebalances(manager, location):
    log, choices = manager.open_log("log", partitions=3), random.Random(0)
    running, done, clashes = set(), collections.defaultdict(list), []

    def read(message):
        if message.key in running:
            clashes.append(message)
        running.add(message.key)
        time.sleep(choices.random() / 500)
        running.discard(message.key)
        if choices.random() < 0.1:
            raise Retry()
        done[message.key].append(int(message.content))

    options = {"order": "key", "concurrency": 8, "backoff": (0.001, 0.01)}
    subscription = log.register_reader(named(), read, **options)
    sent = collections.defaultdict(int)

    def add_some():
        for key in choices.choices([b"%d" % n for n in range(12)], k=20):
            log.add(b"%d" % sent[key], key)
            sent[key] += 1
        log.flush()
        return len(log.status().markers["m"].owners)

    with LogManager(location) as other:
        add_some()
        other.open_log("log").register_reader(named(), read, **options)
        wait_for(lambda: add_some() == 2)
    subscription.wait_until_caught_up(60)
    assert clashes == []
    for key, numbers in done.items():  # it may go back, and never skips
        assert all(new <= old + 1 for old, new in zip([-1, *numbers], numbers, strict=False))
        assert numbers[-1] == sent[key] - 1
    assert done.keys() == sent.keys()


def test_at_most_read_batch_size_wait_behind_a_job_of_their_key_until_that_hangs(
    local, monkeypatch
):
    monkeypatch.setattr(hangs, "STUCK_SECONDS", 1000)
    log = local.open_log("log", read_batch_size=10)
    log.add_many(numbered(9), "key")
    log.add(b"before")
    log.add_many(numbered(9, 9), "key")
    log.add(b"after")
    with Jobs(b"0") as jobs:
        subscription = log.register_reader(named(), jobs, order="key", concurrency=4)
        jobs.wait_until_finished(b"before")
        with pytest.raises(TimeoutError):
            subscription.wait_until_caught_up(0.1)
        assert b"after" not in jobs.started
        monkeypatch.setattr(hangs, "STUCK_SECONDS", 0.1)
        jobs.wait_until_finished(b"after")
    subscription.wait_until_caught_up(30)
    assert [each for each in jobs.finished if each.isdigit()] == numbered(18)


def test_waiting_jobs_take_only_so_many_bytes(local, monkeypatch):
    monkeypatch.setattr(dispatcher, "_KEPT_BYTES", 4000)
    monkeypatch.setattr(hangs, "STUCK_SECONDS", 1000)
    log, big = local.open_log("log"), b"a" * 1000
    add_keyed(log, b"a1", big, big, b"b1", big, big, b"c1")
    with Jobs(b"a1") as jobs:
        subscription = log.register_reader(named(), jobs, order="key", concurrency=4)
        jobs.wait_until_finished(b"b1")
        with pytest.raises(TimeoutError):
            subscription.wait_until_caught_up(0.1)
        assert b"c1" not in jobs.started
    subscription.wait_until_caught_up(30)
    assert len(jobs.finished) == 7


def test_a_close_waits_for_running_jobs_and_starts_no_other(log):
    log.add_many(numbered(10))
    with Jobs(*numbered(10)) as jobs:
        subscription = log.register_reader(named(), jobs, order="none", concurrency=3)
        wait_for(lambda: len(jobs.running) == 3)
        closer = threading.Thread(target=subscription.close)
        closer.start()
        wait_for(lambda: subscription._coordinator.stopping)
    closer.join()
    assert (sorted(jobs.finished), drained(log)) == (numbered(3), numbered(7, 3))


def test_a_close_that_times_out_keeps_every_unfinished_job(manager):
    log = manager.open_log("log")
    add_keyed(log, b"a1", b"b1", b"b2", b"c1")
    with Jobs(b"b1") as jobs:
        log.register_reader(named(), jobs, order="key", concurrency=2)
        jobs.wait_until_finished(b"a1", b"c1")
        with pytest.raises(TimeoutError, match="stuck"):
            log.close(0.05)
        log = manager.open_log("log")
        assert lanes(log)[0].lag == 2
    assert drained(log) == [b"b2"]
    assert b"b2" not in jobs.started


def test_a_dead_letter_frees_its_key_beside_a_slow_job(manager, log):
    add_keyed(log, b"a1", b"b1", b"b2")
    with Jobs(b"a1") as jobs:
        jobs.errors[b"b1"] = [ValueError("first"), Retry(after=0)]
        subscription = log.register_reader(
            named(), jobs, order="key", concurrency=2, max_attempts=2
        )
        jobs.wait_until_finished(b"b2")
        [letter] = dead(manager)
    assert (letter.content, letter.headers["kvlog.attempts"]) == (b"b1", "2")
    subscription.wait_until_caught_up(30)
    assert jobs.finished == [b"b2", b"a1"]


def test_the_marker_waits_for_a_jobs_dead_letter(local, caplog):
    log, letters = local.open_log("log"), local.open_log("log.m.dead", max_bytes=32 * 1024)
    log.add_many([big := b"x" * 40_000, b"next"])
    (jobs := Jobs()).errors[big] = [ValueError()]
    subscription = log.register_reader(named(), jobs, order="none", max_attempts=1)
    wait_for(lambda: "cannot store a dead letter" in caplog.text and jobs.finished)
    wait_for(lambda: lanes(log)[0].lag == 1)
    letters.configure(max_bytes=None)
    subscription.wait_until_caught_up(30)
    assert (contents(dead(local)), jobs.finished) == ([big], [b"next"])


def test_every_kind_of_reader_gets_a_fresh_value_and_only_one_that_failed_gets_it_again(local):
    with local.open_log("log") as raw:
        raw.add_many([b"[1]", b"{", b"[2]"])
    log, batches, flaky = local.open_log("log", codec=kvlog.JsonCodec()), [], Jobs()
    flaky.errors[b"[2]"] = [ValueError()]

    class Batches:
        def read_batch(self, messages):
            batches.append([message.value.pop() for message in messages])

    readers = Batches(), flaky, Batches()
    options = {"order": "none", "concurrency": 3, "max_attempts": 2, "backoff": (0, 0)}
    log.register_readers(named(), readers, **options).wait_until_caught_up(30)
    assert sorted(batches) == [[1], [1], [2], [2]]
    assert sorted(flaky.started) == [b"[1]", b"[2]", b"[2]"]
    assert contents(dead(local)) == [b"{"]


def test_a_save_passes_only_what_update_state_has_seen(local):
    log = local.open_log("log", read_batch_size=10)
    log.add_many(numbered(100))

    class Reader(Jobs):
        saved = frozenset()

        def update_state(self):
            checks.append(100 - lanes(log)[0].lag <= len(self.saved))
            self.saved = set(self.finished)

    checks, reader = [], Reader()
    log.register_reader(named(), reader, order="none", concurrency=4).wait_until_caught_up(30)
    assert (len(reader.saved), len(checks) >= 7, all(checks)) == (100, True, True)


def test_unregistering_waits_for_that_readers_jobs(local):
    log, other = local.open_log("log"), []
    log.add_many(numbered(2))
    with Jobs(b"0") as jobs:
        subscription = log.register_reader(named(), jobs, other.append, order="none", concurrency=2)
        wait_for(lambda: other)
        leaving = threading.Thread(target=log.unregister_reader, args=[jobs])
        leaving.start()
        leaving.join(0.1)
        assert leaving.is_alive()
    leaving.join()
    log.add(b"2")
    subscription.wait_until_caught_up(30)
    assert (jobs.finished, contents(other)) == ([b"1", b"0"], [b"1", b"0", b"2"])


def test_a_job_may_close_its_log_but_not_wait_for_its_subscription(folder):
    subscriptions = []

    def read(message):
        with pytest.raises(ConfigError, match="its own subscription"):
            subscriptions[0].wait()
        manager.close()

    with LogManager(folder) as manager:
        log = manager.open_log("log")
        subscriptions.append(log.register_reader(named(), read, order="none"))
        log.add_many(numbered(3))
        subscriptions[0].wait(30)
    with LogManager(folder) as manager:
        assert drained(manager.open_log("log")) == [b"1", b"2"]


def test_system_exit_stops_the_subscription_once_the_other_jobs_have_returned(local):
    log = local.open_log("log")
    log.add_many(numbered(4))
    with Jobs(b"0") as jobs:
        jobs.errors[b"1"] = [SystemExit(3)]
        subscription = log.register_reader(named(), jobs, order="none", concurrency=2)
        wait_for(lambda: log.status().stopped)
        assert lanes(log)[0].owner
    with pytest.raises(SystemExit):
        subscription.wait(30)
    assert (lanes(log)[0].last_error, drained(log)) == ("SystemExit: 3", numbered(3, 1))


def test_retention_keeps_a_slow_job_and_counts_each_loss_once(local):
    log = local.open_log("log", ttl=60, delete_when_read=True)
    drained(log)
    with freezegun.freeze_time("2020-01-01"):
        log.add_many(numbered(3)).result()
    log.trim()
    add_keyed(log, b"a1", b"b1")
    with Jobs(b"a1") as jobs:
        subscription = log.register_reader(named(), jobs, order="key", concurrency=2)
        wait_for(lambda: jobs.finished and store_of(log).markers.load("m")[0].progress.position)
        assert (log.trim().messages, lanes(log)[0].missed) == (0, 3)
    subscription.wait_until_caught_up(30)
    assert (log.trim().messages, lanes(log)[0].missed) == (2, 3)


def test_jobs_wait_for_a_thread_that_cannot_start(local, monkeypatch, caplog):
    log, start = local.open_log("log"), threading.Thread.start

    def refuse(thread):
        if thread.name == "kvlog-reader":
            raise RuntimeError("can't start new thread")
        start(thread)

    log.add_many(numbered(3))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    subscription = log.register_reader(named(), (jobs := Jobs()), order="none", concurrency=2)
    wait_for(lambda: "callbacks wait for a thread" in caplog.text)
    monkeypatch.undo()
    subscription.wait_until_caught_up(30)
    assert sorted(jobs.finished) == numbered(3)


def test_large_frames_in_more_lanes_than_slots(local):
    log, got = local.open_log("log", partitions=3), []
    for partition in range(3):
        with log.transaction(partition=partition) as transaction:
            for _ in range(4):
                transaction.add(b"x" * 400_000)
    start = ReadMarker.from_start()
    log.register_reader(start, got.append, order="key").wait_until_caught_up(30)
    assert sorted((m.lane, m.offset) for m in got) == [divmod(n, 4) for n in range(12)]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"order": "fifo"}, ConfigError, "'lane', 'key', 'none', not 'fifo'"),
        ({"order": None}, TypeError, "order is a str"),
        ({"backoff": 5}, TypeError, "a pair"),
        ({"backoff": (1, 2, 3)}, TypeError, "a pair"),
        ({"backoff": (5, 1)}, ConfigError, "longest pause must be from 5"),
        ({"backoff": (0, 1)}, ConfigError, "first pause must be above 0"),
        ({"backoff": (float("nan"), 1)}, ConfigError, "first pause"),
    ],
)
def test_bad_options_are_refused_before_the_marker_exists(local, options, error, text):
    log = local.open_log("log")
    with pytest.raises(error, match=text):
        log.register_reader(named(), print, **options)
    assert log.marker_names() == []


@pytest.mark.parametrize("options", [{"order": "none"}, {"order": "key", "backoff": (1, 2)}])
def test_a_marker_that_runs_keeps_its_options(local, options):
    log = local.open_log("log")
    log.register_reader(named(), id, order="key")
    with pytest.raises(kvlog.IncompatibleMarkerError, match="order='key'"):
        log.register_reader(named(), print, **options)
