"""Timeslices, seeking and clocks that jump."""

import datetime

import freezegun
import pytest

from kvlog import LogManager, ReadMarker
from tests.support.logs import contents, drained, named
from tests.support.processes import run
from tests.support.stores import checkpoint

NOON = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)
TICK = datetime.timedelta(microseconds=1)
HOUR = datetime.timedelta(hours=1)
YEAR = datetime.timedelta(days=365)


@pytest.fixture
def clock():
    with freezegun.freeze_time(NOON) as clock:
        yield clock


def add_at(log, clock, *moments):
    for n, moment in enumerate(moments):
        clock.move_to(moment)
        assert log.add(b"%d" % n).result().timestamp == moment


def numbers(messages):
    return [int(message.content) for message in messages]


def test_each_lane_and_timeslice_has_its_file(folder, clock):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        add_at(log, clock, NOON - TICK, NOON, NOON + HOUR - TICK, NOON + HOUR, NOON + YEAR)
        checkpoint(log)
        assert len(list(folder.rglob("*.dq"))) == 4
        assert drained(log) == [b"0", b"1", b"2", b"3", b"4"]


def test_since_is_inclusive_and_until_exclusive(log, clock):
    add_at(log, clock, NOON - TICK, NOON, NOON + TICK, NOON + HOUR, NOON + YEAR)
    assert numbers(log.read(since=NOON)) == [1, 2, 3, 4]
    assert numbers(log.read(until=NOON)) == [0]
    assert numbers(log.read(NOON + TICK, NOON + YEAR)) == [2, 3]
    assert numbers(log.read(since=NOON + 2 * YEAR)) == []
    assert len(numbers(log.read(datetime.datetime.min, datetime.datetime.max))) == 5
    assert [c for batch in log.read_batches(NOON, NOON + HOUR) for c in batch.contents] == [
        b"1",
        b"2",
    ]


def test_a_jumping_clock_loses_and_reorders_nothing(log, clock):
    got = []
    subscription = log.register_reader(named(), got.append)
    add_at(log, clock, NOON, NOON + YEAR, NOON - YEAR, NOON + TICK, NOON + 2 * YEAR)
    subscription.wait_until_caught_up(30)
    assert numbers(got) == numbers(log.read()) == [0, 1, 2, 3, 4]
    assert numbers(log.read(since=NOON + TICK)) == [1, 3, 4]
    assert numbers(log.read(until=NOON + HOUR)) == [0, 2, 3]


def test_a_time_only_chooses_where_to_start(log, clock):
    add_at(log, clock, NOON, NOON + HOUR, NOON - HOUR)
    for marker in (
        ReadMarker.from_time(NOON + TICK),
        ReadMarker.from_identifier_or_time("m", NOON + TICK),
    ):
        got = []
        log.drain(marker, got.append)
        assert numbers(got) == [1, 2]
    assert log.drain(ReadMarker.from_identifier_or_time("m", NOON - YEAR), print) == 0


def test_waits_end_under_a_frozen_clock(log, clock):
    got = []
    subscription = log.register_reader(named(), got.append)
    log.add(b"a").add_done_callback(lambda _: log.add(b"b"))
    with pytest.raises(TimeoutError):
        subscription.wait(0.05)
    while len(got) < 2:
        subscription.wait_until_caught_up(30)
    assert [message.timestamp for message in got] == [NOON, NOON]


def test_read_lag_time_holds_young_messages_back(manager, clock):
    log, got = manager.open_log("log", read_lag_time=HOUR, read_interval=0.01), []
    add_at(log, clock, NOON - HOUR, NOON)
    subscription = log.register_reader(named(), got.append)
    with pytest.raises(TimeoutError):
        subscription.wait_until_caught_up(0.3)
    assert b"1" not in contents(got)
    clock.move_to(NOON + HOUR)
    subscription.wait_until_caught_up(30)
    assert numbers(got) == [0, 1]


def test_a_message_from_the_future_waits_only_for_the_lag(manager, clock):
    log = manager.open_log("log", read_lag_time=0.05)
    add_at(log, clock, NOON + YEAR, NOON)
    assert drained(log) == [b"0", b"1"]


def test_a_naive_time_is_local():
    code = """
        import datetime
        os.environ["TZ"] = "AAA-9"
        time.tzset()
        log = LogManager("memory://").open_log("log")
        log.add(b"a").result()
        now, minute = datetime.datetime.now(), datetime.timedelta(minutes=1)
        print(len(list(log.read(now - minute, now + minute))))
    """
    assert run(code).stdout == "1\n"
