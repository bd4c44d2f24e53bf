"""Callbacks that hang or keep failing: what `status` says, and who gets the other lanes."""

import datetime
import threading

import pytest

from kvlog import LogManager, Retry
from kvlog_readers import hangs
from kvlog_readers.calls import Call
from tests.keys.verbs import files_with
from tests.support.jobs import Jobs, add_keyed, lanes
from tests.support.logs import drained, named
from tests.support.processes import running
from tests.support.waiting import wait_for

in_a_folder = pytest.mark.parametrize("location", ["folder"], indirect=True)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(hangs, "STUCK_SECONDS", 0.05)


class JobsWithState(Jobs):
    def update_state(self):
        pass


class Batches(Jobs):
    def read_batch(self, messages):
        for message in messages:
            self.read(message)


def now():
    return datetime.datetime.now(datetime.UTC)


def owners(log):
    return [lane.owner for lane in lanes(log)]


def test_callbacks_that_are_always_slow_hang_only_at_twice_their_time():
    detector = hangs.HangDetector()

    def hung_after(seconds, now):
        detector.hung([call := Call(())], now - seconds)
        hung = detector.hung([call], now)
        detector.hung([], now)
        return bool(hung)

    stalls = [(0.01, 0), (30, 30), (20, 50), (30, 80), (59, 140), (120, 260), (1, 9000)]
    expected = [False, True, True, False, False, True, True]
    assert [hung_after(*stall) for stall in stalls] == expected


@pytest.mark.parametrize(
    ("location", "order", "kind", "offset"),
    [
        ("folder", "lane", JobsWithState, 1),
        ("folder", "lane", Batches, 0),
        ("memory", "none", Jobs, 1),
        ("nats", "key", Jobs, 1),
    ],
    indirect=["location"],
)
def test_status_names_a_message_whose_callback_hangs(log, order, kind, offset):
    add_keyed(log, b"a1", b"b1", b"c1")
    before = now() - datetime.timedelta(milliseconds=1)
    with kind(b"b1") as jobs:
        subscription = log.register_reader(named(), jobs, order=order, concurrency=2)
        wait_for(lambda: b"b1" in jobs.running)
        wait_for(lambda: (stuck := lanes(log)[0].stuck) and stuck.offset == offset)
        [lane] = lanes(log)
        assert (lane.stuck.key, lane.last_error, lane.attempts) == ([b"a", b"b"][offset], None, 0)
        assert before <= lane.stuck.since <= now()
    subscription.wait_until_caught_up(30)
    assert lanes(log)[0].stuck is None


@in_a_folder
def test_a_hung_job_stays_named_while_others_fail(log):
    add_keyed(log, b"a1", b"b1")
    with Jobs(b"a1") as jobs:
        jobs.errors[b"b1"] = [Retry(after=0.001)] * 100_000
        log.register_reader(named(), jobs, order="key", concurrency=2)
        stuck = wait_for(lambda: lanes(log)[0].stuck)
        seen, attempts = set(), len(jobs.started)
        wait_for(lambda: seen.add(lanes(log)[0].stuck) or len(jobs.started) > attempts + 20)
    assert seen == {stuck}


@in_a_folder
@pytest.mark.parametrize("order", ["lane", "key"])
def test_a_failing_message_is_stuck_since_its_first_failure(log, order):
    (jobs := Jobs()).errors[b"b1"] = [ValueError("no")] * 100
    add_keyed(log, b"a1", b"b1", b"b2")
    seen = []
    for _ in range(2):
        attempts = len(jobs.started)
        with log.register_reader(named(), jobs, order=order):
            wait_for(lambda attempts=attempts: lanes(log)[0].attempts > attempts + 1)
        seen += lanes(log)
    assert seen[0].stuck == seen[1].stuck
    assert (seen[1].stuck.offset, seen[1].stuck.key, seen[1].last_error) == (
        1,
        b"b",
        "ValueError: no",
    )


@in_a_folder
@pytest.mark.parametrize("order", ["lane", "key"])
@pytest.mark.parametrize("closed", [False, True])
def test_an_erased_key_leaves_no_waiting_job_and_is_in_no_file(log, folder, order, closed):
    key, got = b"private-key", []

    def read(message):
        got.append(message.content)
        if message.key == key:
            raise Retry(after=3600) from KeyError(key)

    for content, its_key in [(b"1", key), (b"2", key), (b"3", "other")]:
        log.add(content, its_key)
    subscription = log.register_reader(named(), read, order=order)
    wait_for(lambda: "private-key" in (lanes(log)[0].last_error or ""))
    log.erase(key)
    subscription.close() if closed else subscription.wait_until_caught_up(30)
    assert (lanes(log)[0].waiting, files_with(folder, key)) == (0, [])
    assert b"2" not in got


@pytest.mark.parametrize(
    ("location", "order", "kind"),
    [("folder", "lane", JobsWithState), ("memory", "key", Jobs), ("nats", "lane", Jobs)],
    indirect=["location"],
)
def test_a_hung_worker_gives_up_its_other_lanes_and_gets_them_back(manager, location, order, kind):
    log, healthy = manager.open_log("log", partitions=4), Jobs()
    with LogManager(location) as other, kind(b"h") as hung:
        log.register_reader(named(), hung, order=order)
        add_keyed(log, b"a", partition=1)
        hung.wait_until_finished(b"a")
        add_keyed(log, b"h", partition=0)
        wait_for(lambda: lanes(log)[0].stuck)
        [first] = set(owners(log))  # it keeps them while nobody else would take them
        subscription = other.open_log("log").register_reader(named(), healthy, order=order)
        for partition in range(4):
            add_keyed(log, b"%d" % partition, partition=partition)
        healthy.wait_until_finished(b"1", b"2", b"3")
        assert owners(log).count(first) == 1
        assert b"0" not in hung.started + healthy.started
        hung.let_go()
        subscription.wait_until_caught_up(30)
        wait_for(lambda: owners(log).count(first) == 2 and None not in owners(log))
    assert (hung.started + healthy.started).count(b"h") == 1


@in_a_folder
def test_a_worker_with_a_free_slot_keeps_its_lanes(manager, location):
    log = manager.open_log("log", partitions=4)
    with LogManager(location) as other, Jobs(b"h") as jobs:
        for each in log, other.open_log("log"):
            each.register_reader(named(), jobs, order="key", concurrency=2)
        wait_for(
            lambda: None not in (now := owners(log)) and len(set(now)) == 2 == now.count(now[0])
        )
        before = owners(log)
        add_keyed(log, b"h", partition=0)
        wait_for(lambda: lanes(log)[0].stuck)
        for partition in range(4):
            add_keyed(log, b"%d" % partition, partition=partition)
        wait_for(lambda: [lane.lag for lane in lanes(log)] == [1, 0, 0, 0])
        assert owners(log) == before


@in_a_folder
def test_a_hung_worker_gives_up_a_lane_that_waits_for_a_retry_with_its_pause(manager, location):
    log = manager.open_log("log", partitions=6)
    with LogManager(location) as other, Jobs(b"h") as jobs:
        jobs.errors[b"r"] = [Retry(after=3600)]
        for each in log, other.open_log("log"):
            each.register_reader(named(), jobs)
        wait_for(lambda: None not in (now := owners(log)) and now.count(now[0]) == 3)
        first, second = owners(log)[:2]
        add_keyed(log, b"r", partition=2)
        wait_for(lambda: lanes(log)[2].attempts)
        add_keyed(log, b"h", partition=0)
        wait_for(lambda: owners(log) == [first, *[second] * 5])
        assert (lanes(log)[2].waiting, jobs.started) == (1, [b"r", b"h"])


@in_a_folder
def test_a_close_that_waits_for_a_hung_callback_gives_up_the_other_lanes(manager, location):
    log, healthy = manager.open_log("log", partitions=4), Jobs()
    add_keyed(log, b"h", partition=0)
    with LogManager(location) as other, Jobs(b"h") as hung:
        closer = threading.Thread(target=log.register_reader(named(), hung, concurrency=2).close)
        wait_for(lambda: hung.running)
        closer.start()
        other.open_log("log").register_reader(named(), healthy)
        wait_for(
            lambda: len(set(owners(log)[1:]) - {None, owners(log)[0]}) == 1 and all(owners(log))
        )
        assert closer.is_alive()
    closer.join()
    assert drained(log) == []


def test_all_of_it_between_processes(folder):
    code = """
        def read(message):
            print(message.content.decode(), flush=True)
            if message.content == b"h":
                time.sleep(3600)

        log = LogManager(sys.argv[1]).open_log("log")
        log.register_reader(ReadMarker.from_identifier_or_start("m"), read).wait()
    """
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=4)
        add_keyed(log, b"h", partition=0)
        with running(code, folder) as hung:
            assert hung.stdout.readline() == "h\n"
            with running(code, folder) as healthy:
                for partition in range(4):
                    add_keyed(log, b"%d" % partition, partition=partition)
                assert sorted(healthy.stdout.readline() for _ in "123") == ["1\n", "2\n", "3\n"]
                assert wait_for(lambda: lanes(log)[0].stuck).key == b"h"
