"""`backoff` and `Retry`, in every order."""

import datetime
import logging
import pickle

import pytest

from kvlog import ConfigError, LogManager, Retry
from kvlog_readers.retries import Retries
from kvlog_store.clock import steady
from tests.support.aio import new_threads
from tests.support.jobs import Jobs, add_keyed, dead, lanes
from tests.support.logs import drained, named, numbered
from tests.support.waiting import wait_for

HOUR = 3600


@pytest.fixture
def location(folder):
    return str(folder)


@pytest.fixture(params=["lane", "key", "none"])
def order(request):
    return request.param


def test_pauses_double_up_to_the_longest_unless_retry_names_one(log, order, monkeypatch):
    pauses, judge = [], Retries.judge

    def skip(*arguments):
        pauses.append((verdict := judge(*arguments)).pause)
        return verdict._replace(pause=0)

    monkeypatch.setattr(Retries, "judge", skip)
    jobs = Jobs()
    jobs.errors[b"a1"] = [OSError(), Retry(), Retry(after=77), OSError(), OSError()]
    jobs.errors[b"b1"] = [OSError()]
    backoff = 10, datetime.timedelta(minutes=1)
    subscription = log.register_reader(named(), jobs, order=order, backoff=backoff)
    for name in b"a1", b"b1":
        add_keyed(log, name)
        subscription.wait_until_caught_up(30)
    assert pauses == [10, 20, 77, 60, 60, 10]


def test_a_pause_is_not_cut_short_by_new_messages(log, order):
    times = []

    def read(message):
        if message.content == b"first":
            times.append(steady())
            if len(times) == 1:
                raise Retry(after=0.15)

    log.add(b"first")
    log.register_reader(named(), read, order=order)
    wait_for(lambda: log.add(b"more").result() and len(times) == 2)
    assert times[1] - times[0] >= 0.15


def test_retry_counts_as_an_attempt_and_is_no_error(manager, log, order, caplog):
    def read(message):
        raise Retry(after=0) from ConnectionError("refused")

    log.add(b"a")
    log.register_reader(named(), read, order=order, max_attempts=3).wait_until_caught_up(30)
    [letter] = dead(manager)
    assert letter.headers["kvlog.attempts"] == "3"
    assert letter.headers["kvlog.error"] == "Retry: after 0 s, because of ConnectionError: refused"
    errors = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert ["dead letter" in record.getMessage() for record in errors] == [True]


@pytest.mark.parametrize("order", ["key", "none"])
def test_waiting_retries_hold_no_thread_and_no_slot(log, order):
    jobs, threads = Jobs(), new_threads()
    for content in numbered(200):
        jobs.errors[content] = [Retry(after=HOUR)]
    log.add_many([*numbered(200), b"healthy"])
    with log.register_reader(named(), jobs, order=order):
        jobs.wait_until_finished(b"healthy")
        assert [thread.name for thread in threads()].count("kvlog-reader") == 1
    assert (len(jobs.started), drained(log)) == (201, [])


def test_a_waiting_lane_holds_no_slot(manager):
    log, jobs = manager.open_log("log", partitions=2), Jobs()
    jobs.errors[b"a1"] = [Retry(after=HOUR)]
    add_keyed(log, b"a1", b"b1", partition=0)
    with log.register_reader(named(), jobs):
        wait_for(lambda: lanes(log)[0].attempts)
        add_keyed(log, b"c1", partition=1)
        jobs.wait_until_finished(b"c1")
    assert jobs.started == [b"a1", b"c1"]


def test_a_waiting_retry_holds_up_its_key(log):
    (jobs := Jobs()).errors[b"a1"] = [Retry(after=HOUR)]
    add_keyed(log, b"a1", b"a2", b"b1")
    with log.register_reader(named(), jobs, order="key", concurrency=3):
        wait_for(lambda: jobs.finished and lanes(log)[0].attempts)
    assert sorted(jobs.started) == [b"a1", b"b1"]


def test_a_pause_ends_when_its_reader_leaves(log, order):
    (jobs := Jobs()).errors[b"a"] = [Retry(after=HOUR)]
    log.add(b"a")
    subscription = log.register_reader(named(), jobs, (other := Jobs()), order=order)
    wait_for(lambda: lanes(log)[0].attempts)
    log.unregister_reader(jobs)
    subscription.wait_until_caught_up(30)
    assert (jobs.started, other.finished) == ([b"a"], [b"a"])


def test_attempts_count_while_a_batch_reader_lags(manager, log):
    class Batches:
        def read_batch(self, messages):
            pass

    (jobs := Jobs()).errors[b"2"] = [Retry(after=0)] * 5
    log.add_many(numbered(4))
    log.register_reader(named(), jobs, Batches(), max_attempts=2).wait_until_caught_up(30)
    assert (jobs.started.count(b"2"), len(dead(manager))) == (2, 1)


def test_a_batch_that_raises_retry_waits_before_it_is_split(folder):
    sizes = []

    class Reader:
        def read_batch(self, messages):
            sizes.append(len(messages))
            raise Retry(after=HOUR)

    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add_many(numbered(3))
        with log.register_reader(named(), Reader(), max_attempts=1):
            wait_for(lambda: lanes(log)[0].last_error)
    assert sizes == [3]


def test_retry_checks_its_pause_and_can_be_pickled():
    retry = pickle.loads(pickle.dumps(Retry(after=datetime.timedelta(minutes=1))))
    assert (retry.after, str(retry), Retry().after) == (60, "after 60 s", None)
    with pytest.raises(ConfigError, match="after must be from 0"):
        Retry(after=-1)
    with pytest.raises(ConfigError, match="'busy' is not a duration"):
        Retry("busy")
