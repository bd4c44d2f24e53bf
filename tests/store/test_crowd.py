"""When a sync waits for the writers that the one before has released."""

import random
import time

import pytest

from kvlog import LogManager
from kvlog_store.folder import live as words
from kvlog_store.folder.journal.crowd import Crowd
from tests.support.stores import store_of

LONGEST = 0.002
HINTS = range(words.TURNS, words.STREAK + 1)


@pytest.fixture
def live(folder):
    with LogManager(folder) as manager:
        yield store_of(manager.open_log("log")).live


def arrive(live, writers):
    live.store(words.TURNS, live.word(words.TURNS) + writers)


def sync(live, writers, meanwhile=0):
    crowd = Crowd(live)
    arrive(live, writers)
    crowd.before_sync()
    arrive(live, meanwhile)
    crowd.after_sync()


def pauses(live, seconds_left=0.001):
    """Those of two waiters. They are asked again if this thread was held up in between."""
    while True:
        live.store(words.TIMED_GOAL, 0)
        streak = live.word(words.STREAK)
        live.store(words.GOAL_UNTIL, int((until := time.monotonic() + seconds_left) * 1e6))
        found = [Crowd(live).pause(LONGEST) for _ in range(2)]
        if seconds_left < 0 or time.monotonic() < until:
            return found
        live.store(words.STREAK, streak)


@pytest.mark.parametrize("crowds", [[1] * 20, [2] * 20, [8] * 7, [8, 8, 8, 1] * 5 + [8]])
def test_no_sync_waits_without_a_streak_of_crowds(live, crowds):
    for writers in crowds:
        sync(live, writers)
    assert pauses(live) == [0, 0]


def test_a_sync_waits_until_the_released_writers_are_back(live):
    for _ in range(8):
        sync(live, 0, meanwhile=4)
    arrive(live, 3)
    first, second = pauses(live)
    assert 0 < first <= 0.001 < second == LONGEST
    arrive(live, 1)
    assert pauses(live) == [0, 0]


@pytest.mark.parametrize(("returned", "waits_again"), [(3, False), (7, True)])
def test_writers_that_stay_away_end_the_streak(live, returned, waits_again):
    for _ in range(8):
        sync(live, 8)
    arrive(live, returned)
    assert pauses(live, seconds_left=-0.001) == [0, 0]
    sync(live, 0)
    assert all(pauses(live)) == waits_again


def test_each_commit_that_is_waited_for_is_one_turn(folder):
    with LogManager(folder) as one, LogManager(folder) as other:
        logs = one.open_log("log"), other.open_log("log")
        live = store_of(logs[0]).live
        for number in 0, 0, 1, 1, 0:
            logs[number].add(b"").result()
        assert live.word(words.TURNS) == 5
        logs[0].add_many([b"a"] * 10).result()
        assert live.word(words.TURNS) == 6


def test_no_hint_holds_up_an_add(folder):
    chance = random.Random(0)
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        for offset in range(50):
            for word in HINTS:
                value = chance.choice([0, 5, 2**60, int(time.monotonic() * 1e6) + 10**9])
                store_of(log).live.store(word, value)
            assert log.add(b"").result().offset == offset
