import collections
import contextlib
import types

import hypothesis
from hypothesis import strategies as st

from kvlog import LogManager
from kvlog_readers.group import share_lanes
from kvlog_store.records import Member, StoredOptions
from tests.support.logs import contents, drained, named, numbered
from tests.support.processes import running
from tests.support.waiting import wait_for

WORKER = """
    log = LogManager(sys.argv[1]).open_log("log", create=False, read_batch_size=50)
    out = open(sys.argv[2], "ab", buffering=0)
    marker = ReadMarker.from_identifier_or_start("m")
    with log.register_reader(marker, lambda message: out.write(message.content + b"\\n")):
        sys.stdin.read()
"""


def shares(log):
    marker = log.status().markers.get("m")
    owners = collections.Counter(lane.owner for lane in marker.lanes) if marker else {None: 0}
    return None if None in owners else sorted(owners.values())


@hypothesis.given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 12))
def test_equal_members_get_even_shares(partitions, buckets, count):
    members = [Member(id=str(n), partitions=frozenset(range(partitions))) for n in range(count)]
    owners = list(
        share_lanes(members, StoredOptions(partitions=partitions, buckets=buckets)).values()
    )
    loads = [owners.count(member.id) for member in members]
    assert sum(loads) == partitions * buckets
    assert max(loads) - min(loads) <= 1


def test_members_get_only_their_partitions():
    members = [
        Member(id="a", partitions=frozenset({0, 1})),
        Member(id="b", partitions=frozenset({0})),
    ]
    assert share_lanes(members, StoredOptions(partitions=3)) == {0: "b", 1: "a"}


def test_joining_and_leaving_under_load_repeats_nothing(manager, location):
    log, got, sent = manager.open_log("log", partitions=3, buckets=2), [], []

    def busy_until(expected):
        def step():
            sent.extend(batch := numbered(120, len(sent)))
            log.add_many(batch).result()
            return shares(log) == expected

        wait_for(step)

    first = log.register_reader(named(), got.append)
    busy_until([6])
    with LogManager(location) as second, LogManager(location) as third:
        second.open_log("log").register_reader(named(), got.append)
        busy_until([3, 3])
        third.open_log("log").register_reader(named(), got.append)
        busy_until([2, 2, 2])
        first.wait_until_caught_up(30)
        assert len(got) == len(sent)
    busy_until([6])
    first.wait_until_caught_up(30)
    assert sorted(contents(got), key=int) == sent


def test_an_idle_member_looks_at_its_group_when_a_message_comes(manager, location):
    log, got, pauses = manager.open_log("log", partitions=2), [], []
    dispatcher = log.register_reader(named(), got.append)._coordinator._dispatcher
    wakeup = dispatcher.attention

    def wait(timeout):
        pauses.append(dispatcher.dozing and timeout > 0.2)
        return wakeup.wait(3600 if pauses[-1] else timeout)

    dispatcher.attention = types.SimpleNamespace(set=wakeup.set, wait=wait)
    wait_for(lambda: pauses[-1:] == [True])
    with LogManager(location) as second:
        second.open_log("log").register_reader(named(), got.append)
        assert max(shares(log)) == 2
        log.add(b"a").result()
        wait_for(lambda: shares(log) == [1, 1])
    wait_for(lambda: contents(got) == [b"a"])


def test_a_killed_workers_lanes_are_taken_over(folder, tmp_path):
    out = tmp_path / "out"
    with LogManager(folder) as manager, contextlib.ExitStack() as stack:
        log = manager.open_log("log", partitions=4)
        workers = [stack.enter_context(running(WORKER, folder, out)) for _ in range(2)]
        wait_for(lambda: shares(log) == [2, 2])
        log.add_many(numbered(40_000)).result()
        wait_for(lambda: out.stat().st_size)
        workers[0].kill()
        wait_for(lambda: shares(log) == [4] and not log.status().markers["m"].lag)
    lines = out.read_bytes().split()
    assert set(lines) == set(numbered(40_000))
    assert len(lines) <= 40_000 + 2 * 50


def test_with_one_lane_the_second_reader_stands_by(log, location):
    got = {"first": [], "second": []}
    with LogManager(location) as other:
        subscriptions = [
            each.register_reader(named(), got[name].append)
            for name, each in (("first", log), ("second", other.open_log("log")))
        ]
        log.add(b"a").result()
        for subscription in subscriptions:
            subscription.wait_until_caught_up(30)
        subscriptions[0].close()
        log.add(b"b").result()
        subscriptions[1].wait_until_caught_up(30)
    assert contents(got["first"] + got["second"]) == [b"a", b"b"]
    assert got["second"][-1].content == b"b"


def test_drain_leaves_owned_lanes_to_their_owner(log, location):
    got = []
    with LogManager(location) as other:
        other.open_log("log").register_reader(named(), got.append)
        wait_for(lambda: shares(log))
        log.add(b"a")
        assert (drained(log), contents(got)) == ([], [b"a"])
