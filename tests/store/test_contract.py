"""What every back end does alike."""

import concurrent.futures
import contextlib
import itertools
import random
import threading
import time

import attrs
import pytest

from kvlog_store.errors import (
    ConfigError,
    IncompatibleMarkerError,
    LogNotFoundError,
    StoreError,
)
from kvlog_store.format.frames import Frame
from kvlog_store.locations import open_store
from kvlog_store.protocol import AppendRequest, Save
from kvlog_store.records import MAX_ERROR_BYTES, LogIdentity, Member, Progress, StoredOptions
from kvlog_store.rows import Rows, RowWriter, read_rows
from tests.support.stores import append_to, checkpoint, saves
from tests.support.waiting import wait_for

SHAPE = StoredOptions(partitions=2, buckets=2, timeslice=1.0)
SECOND = 1_000_000
NAMES = ["a b", "a.b", "A.b", "..", "../up", "*", ">", "заказы", "é", "e\u0301", "x" * 250, "a\nb"]


@pytest.fixture
def store(location):
    store = open_store(location, read_only=False)
    yield store
    store.close()


@pytest.fixture
def opening(store):
    logs = []

    def open_log(name="log", options=SHAPE):
        logs.append(store.open_log(name, options, store.timeouts))
        return logs[-1]

    yield open_log
    for log in logs:
        log.close()


@pytest.fixture
def log(opening):
    return opening()


def frame(body, count=1, at=0):
    return Frame(count, at, body)


def read(log, lane=0, position=0):
    cursor = log.cursor(lane, position)
    found = []
    while frames := cursor.read():
        found += [(f.position, f.span, f.timestamp_us, bytes(f.body)) for f in frames]
    assert cursor.position == log.lane_info(lane).end
    cursor.close()
    return found


def bodies(log, lane=0, position=0):
    return [body for *_, body in read(log, lane, position)]


def member(name, *partitions):
    return Member(id=name, partitions=frozenset(partitions))


def test_frames_come_back_with_counted_positions(log):
    append_to(log, 1, [frame(b"a", 3, at=5), frame(b"b", 1, at=6)])
    append_to(log, 1, [frame(b"c", 2, at=-7)])
    assert read(log, 1) == [(0, 3, 5, b"a"), (3, 1, 6, b"b"), (4, 2, -7, b"c")]
    assert read(log, 0) == []
    info = log.lane_info(1)
    assert (info.start, info.end, info.count_from(1), info.disorder_us) == (0, 6, 5, 13)


def test_bodies_of_every_size(log):
    rng = random.Random(1)
    sizes = [1, *range(4030, 4100, 3), *range(8110, 8190, 3), 1_100_000, 1, 5_000_000]
    sent = [rng.randbytes(size) for size in sizes]
    for body in sent:
        append_to(log, 0, [frame(body)])
    assert bodies(log) == sent


def test_a_cursor_starts_at_the_frame_that_holds_its_position(log):
    sent = [frame(b"%d" % n * (n % 7 * 300 + 1), 3, at=n * SECOND // 20) for n in range(60)]
    append_to(log, 0, sent)
    for position in range(0, 181, 4):
        assert bodies(log, 0, position) == [f.body for f in sent[position // 3 :]]


def test_a_cursor_sees_what_another_opening_appends_later(log, opening):
    cursor, other = log.cursor(0, 0), opening()
    for n in range(4):
        assert cursor.read() == []
        append_to(other, 0, [frame(b"%d" % n, at=n * SECOND // 2)])
        assert [bytes(f.body) for f in cursor.read()] == [b"%d" % n]
    cursor.close()


MIXED_SIZES = [10, 4000, 70, 9000, 20, 1_200_000, 4040, 4041, 30, 600_000, 600_000, 5]


def test_a_closed_cursor_goes_on_from_its_position(log):
    sent = [frame(bytes([n]) * size, 2, at=n * SECOND // 4) for n, size in enumerate(MIXED_SIZES)]
    cursor, found = log.cursor(0, 0), []
    for part in (sent[:7], sent[7:]):
        cursor.close()
        for each in part:
            append_to(log, 0, [each])
        while frames := cursor.read():
            found += [bytes(f.body) for f in frames]
            cursor.close()
            assert cursor.position == frames[-1].end
    assert found == [f.body for f in sent]


def test_a_closed_cursor_passes_what_was_dropped_meanwhile(log):
    for n in range(4):
        append_to(log, 0, [frame(bytes(1_100_000), at=n * SECOND)])
    cursor = log.cursor(0, 0)
    assert [f.position for f in cursor.read()] == [0]
    cursor.close()
    log.drop_before(0, 3)
    assert [f.position for f in cursor.read()] == [3]
    cursor.close()


def test_a_peek_tells_the_next_frame_and_takes_nothing(log):
    assert log.cursor(0, 0).peek() is None
    for n, size in enumerate(MIXED_SIZES):
        append_to(log, 0, [frame(bytes(size), 2, at=n * SECOND // 4 - n % 3)])
        log.skip_to(0, log.lane_info(0).end + (n % 5 == 1))
    stored = [(position, at) for position, _, at, _ in read(log)]
    for start in range(log.lane_info(0).end + 1):
        cursor, found = log.cursor(0, start), []
        while head := cursor.peek():
            assert cursor.peek() == head
            frames = [(f.position, f.timestamp_us) for f in cursor.read()]
            assert frames[0] == head
            found += frames
        assert found == [(position, at) for position, at in stored if position + 2 > start]
        cursor.close()


def test_a_lanes_end_is_told_even_if_it_is_below_the_expected_one(log):
    append_to(log, 0, [frame(b"a", 2)])
    assert [log.lane_info(0, reaching).end for reaching in (1, 2, 50)] == [2, 2, 2]


def test_openings_append_side_by_side(opening):
    logs = [opening() for _ in range(4)]

    def produce(sender):
        for n in range(40):
            append_to(logs[sender], 0, [frame(b"%d %d" % (sender, n), at=n * SECOND // 10)])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(produce, range(4)))
    found = [tuple(map(int, body.split())) for body in bodies(logs[0])]
    for sender in range(4):
        assert [n for who, n in found if who == sender] == list(range(40))


def test_an_append_can_require_the_end(log):
    append_to(log, 0, [frame(b"a", 2)], 0)
    with pytest.raises(StoreError):
        append_to(log, 0, [frame(b"b")], 0)
    append_to(log, 0, [frame(b"c")], 2)
    assert bodies(log) == [b"a", b"c"]


def test_a_commit_gives_each_request_the_offsets_of_its_frames(log):
    append_to(log, 2, [frame(b"before", 5)])
    requests = [
        AppendRequest(2, [frame(b"a", 2), frame(b"b", 3, at=5 * SECOND), frame(b"c")]),
        AppendRequest(0, [frame(b"d")]),
        AppendRequest(3, []),
    ]
    results = log.append(requests)
    assert [(r.offsets, r.error) for r in results] == [([5, 7, 10], None), ([0], None), ([], None)]
    assert [position for position, *_ in read(log, 2)] == [0, 5, 7, 10]
    assert (bodies(log, 0), bodies(log, 3), log.append([])) == ([b"d"], [], [])


def test_a_request_that_fails_its_condition_fails_alone(log):
    results = log.append([AppendRequest(lane, [frame(b"a")], lane % 2) for lane in range(4)])
    assert [result.offsets for result in results] == [[0], [], [0], []]
    assert [isinstance(result.error, StoreError) for result in results] == [False, True] * 2
    assert [bodies(log, lane) for lane in range(4)] == [[b"a"], [], [b"a"], []]


def test_offsets_are_right_and_one_condition_holds_when_openings_race(opening):
    logs, barrier = [opening() for _ in range(3)], threading.Barrier(3)

    def produce(sender):
        barrier.wait()
        [first] = logs[sender].append([AppendRequest(3, [frame(b"%d" % sender)], 0)])
        placed = []
        for n in range(15):
            body = b"%d %d" % (sender, n)
            results = logs[sender].append([AppendRequest(k, [frame(body, 2)]) for k in range(2)])
            placed += [(lane, *result.confirmed(), body) for lane, result in enumerate(results)]
        return first.offsets, placed

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        firsts, placed = zip(*pool.map(produce, range(3)), strict=True)
    assert sorted(firsts) == [[], [], [0]]
    assert bodies(logs[0], 3) == [b"%d" % firsts.index([0])]
    stored = [(lane, at, body) for lane in range(2) for at, *_, body in read(logs[0], lane)]
    assert sorted(itertools.chain(*placed)) == stored


def test_skipping_leaves_a_gap(log):
    log.skip_to(0, 10)
    append_to(log, 0, [frame(b"a", 2)])
    log.skip_to(0, 5)
    log.skip_to(0, 20)
    assert read(log) == [(10, 2, 0, b"a")]
    append_to(log, 0, [frame(b"b")])
    assert read(log, 0, 15) == [(20, 1, 0, b"b")]
    assert log.lane_info(0).count_from(0) == 3


def test_seeking_follows_the_running_maximum(log):
    assert log.seek_time(0, 0) == 0
    times = [10, 20, 15, 20, 3 * SECOND, 5, 400 * SECOND]
    append_to(log, 0, [frame(b"x%d" % n * 1000, 2, at=at) for n, at in enumerate(times)])
    goals = [-5, 10, 11, 16, 21, 3 * SECOND + 1, 400 * SECOND + 1]
    assert [log.seek_time(0, goal) for goal in goals] == [0, 0, 2, 2, 8, 12, 14]


def test_dropping_keeps_positions(log):
    append_to(log, 0, [frame(b"%d" % n * 100, 2, at=n * SECOND) for n in range(4)])
    checkpoint(log)  # until then, what a journal has is one segment
    full, behind = log.size(), log.cursor(0, 0)
    assert full == log.lane_info(0).bytes > 0
    log.drop_before(0, 5)
    assert [position for position, *_ in read(log)] == [4, 6]
    assert (log.lane_info(0).start, log.seek_time(0, 0)) == (4, 4)
    assert behind.read()[0].position == 4
    behind.close()
    assert 0 < log.size() < full


def test_a_lane_can_be_emptied_and_used_again(log):
    append_to(log, 0, [frame(b"%d" % n, 2, at=n * SECOND) for n in range(3)])
    while segment := log.oldest_segment(0):
        log.drop_before(0, segment.end)
    info = log.lane_info(0)
    assert (info.start, info.end, info.bytes, log.size(), read(log)) == (6, 6, 0, 0, [])
    append_to(log, 0, [frame(b"again")])
    assert read(log) == [(6, 1, 0, b"again")]


def test_a_watcher_hears_of_other_openings(log, opening):
    woken = set()
    watching = log.watch(woken.add, 0.01)
    append_to(opening(), 3, [frame(b"a")])
    wait_for(lambda: 3 in woken)
    watching.close()


def test_known_ends_follow_other_openings(log, opening):
    before = log.known_ends()
    assert len(before) == SHAPE.lanes
    append_to(opening(), 3, [frame(b"a", 2)])
    wait_for(lambda: log.known_ends()[3] != before[3])
    assert log.known_ends()[:3] == before[:3]


def identity_of(store, name="log", create=None, identity=None):
    with contextlib.closing(store.open_log(name, create, store.timeouts, identity)) as log:
        return log.identity


def test_each_new_log_has_an_id_of_its_own(store):
    first = identity_of(store, create=SHAPE)
    assert (first.format, len(first.id), first.upgraded) == (3, 32, False)
    assert identity_of(store) == first
    store.delete_log("log")
    assert identity_of(store, create=SHAPE).id != first.id


def test_the_first_creator_fixes_the_identity(store):
    given = LogIdentity.new(upgraded=True)
    assert identity_of(store, create=SHAPE, identity=given) == given
    assert identity_of(store, create=SHAPE, identity=LogIdentity.new()) == given


def test_an_identity_changes_only_while_the_log_is_closed(store):
    old, new = LogIdentity.new(), LogIdentity.new(upgraded=True)
    with contextlib.closing(store.open_log("log", SHAPE, store.timeouts, old)) as log:
        append_to(log, 0, [frame(b"a")])
        log.markers.create("m", [Progress(position=1), *[Progress()] * 3])
        store.change_identity("log", lambda same: same)
        with pytest.raises(ConfigError, match="open elsewhere"):
            store.change_identity("log", lambda _: new)
    assert identity_of(store) == old
    store.change_identity("log", lambda _: new)
    with contextlib.closing(store.open_log("log", None, store.timeouts)) as log:
        assert (log.options(), bodies(log)) == (SHAPE, [b"a"])
        assert log.markers.load("m")[0].progress.position == 1
        log.configure(lambda options: attrs.evolve(options, ttl=5.0))
    assert identity_of(store) == new
    with pytest.raises(LogNotFoundError):
        store.change_identity("nope", lambda _: new)


def test_the_partitioner_is_stored(opening):
    opening("log", StoredOptions(partitioner="murmur2"))
    assert opening("log", None).options().partitioner == "murmur2"


def test_the_first_creator_fixes_the_options(opening):
    barrier = threading.Barrier(4)

    def create(partitions):
        barrier.wait()
        return opening("raced", StoredOptions(partitions=partitions)).options()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(create, range(1, 5)))) == 1


def test_other_openings_see_new_options(log, opening):
    other = opening()
    log.configure(lambda options: attrs.evolve(options, ttl=5.0))
    assert log.options().ttl == 5
    wait_for(lambda: other.options().ttl == 5)


def test_a_missing_log_lists_the_others(store, log):
    with pytest.raises(LogNotFoundError, match=r"'nope'.*'log'"):
        store.open_log("nope", None, store.timeouts)
    with pytest.raises(LogNotFoundError):
        store.delete_log("nope")


def test_a_deleted_log_leaves_nothing(store, opening):
    log = store.open_log("log", SHAPE, store.timeouts)
    append_to(log, 0, [frame(b"a")])
    log.markers.create("m", [Progress()] * 4)
    log.close()
    store.delete_log("log")
    assert store.log_names() == []
    log = opening()
    assert (read(log), log.markers.names()) == ([], [])


def test_any_name_is_its_own(store, opening):
    logs = [opening(name, StoredOptions()) for name in NAMES]
    for name, log in zip(NAMES, logs, strict=True):
        append_to(log, 0, [frame(name.encode())])
        logs[0].markers.create(name, [Progress(missed=NAMES.index(name))])
    assert store.log_names() == logs[0].markers.names() == sorted(NAMES)
    assert [bodies(log) for log in logs] == [[name.encode()] for name in NAMES]
    missed = [logs[0].markers.load(name)[0].progress.missed for name in NAMES]
    assert missed == list(range(len(NAMES)))


def test_a_marker_is_created_once(log):
    append_to(log, 0, [frame(b"a", 5)])
    assert log.markers.load("m") is None
    log.markers.create("m", [Progress(position=2), *[Progress()] * 3])
    log.markers.create("m", [Progress()] * 4)
    assert [record.progress.position for record in log.markers.load("m")] == [2, 0, 0, 0]


def test_markers_are_created_and_frames_dropped_inside_an_exclusive_block(log):
    append_to(log, 0, [frame(b"a")])
    with log.markers.exclusive():
        log.markers.create("m", [Progress()] * 4)
        log.markers.reset("m", [Progress(position=1), *[Progress()] * 3])
        log.drop_before(0, log.markers.load("m")[0].progress.position)
    assert log.lane_info(0).start == 1


@pytest.mark.parametrize("location", ["folder", "memory"], indirect=True)  # a cluster has no lock
def test_exclusive_blocks_do_not_overlap(opening):
    logs, inside = [opening(), opening()], []

    def enter(log):
        for _ in range(20):
            with log.markers.exclusive():
                inside.append(log)
                time.sleep(0.0005)  # gives the others their chance
                assert len(inside) == 1
                inside.pop()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, logs * 2))


def test_a_lane_has_one_owner(log, opening):
    other = opening()
    append_to(log, 1, [frame(b"a", 5)])
    log.markers.create("m", [Progress()] * 4)
    long_id = "b" * 80
    joined = [log.markers.join("m", member("a", 0, 1)), other.markers.join("m", member(long_id))]
    wait_for(lambda: log.markers.members("m") == [member("a", 0, 1), member(long_id)])

    first = log.markers.claim("m", 1, "a")
    assert first.held()
    assert other.markers.claim("m", 1, long_id) is None
    progress = Progress(position=3, ahead=2, error="e" * MAX_ERROR_BYTES, missed=2**62)
    assert saves(log.markers, first, progress)
    assert other.markers.load("m")[1].owner == "a"
    first.close()

    second = other.markers.claim("m", 1, long_id)
    assert (second.found.progress, second.found.owner) == (progress, None)
    assert not saves(log.markers, first, Progress(position=5))
    record = log.markers.load("m")[1]
    assert (record.progress, record.epoch) == (progress, second.found.epoch + 1)
    second.close()
    for membership in joined:
        membership.close()
    wait_for(lambda: log.markers.members("m") == [])


def test_rows_are_saved_for_several_lanes_at_once_and_leave_no_old_row_log(log, opening):
    other, rows, saved = opening(), [Rows(), Rows()], []
    log.markers.create("m", [Progress()] * 4)
    for lane in 0, 1:
        append_to(log, lane, [frame(b"a", 100_000)])
    with contextlib.closing(log.markers.join("m", member("a"))):
        leases = [log.markers.claim("m", lane, "a") for lane in (0, 1)]
        writers = [RowWriter(1, log.markers.inline_bytes) for _ in leases]
        for offsets in range(5), range(40_000), range(40_000, 42_000), range(42_000), range(0):
            for offset in offsets:
                for each in rows:
                    each.remove(offset) if offset in each else each.put(offset, 2**50, 1, "e")
            plans = [w.plan(Progress(ahead=50_000), r) for w, r in zip(writers, rows, strict=True)]
            assert not log.markers.save([Save(a, *b) for a, b in zip(leases, plans, strict=True)])
            for lane, record in enumerate(other.markers.load("m")[:2]):
                writers[lane].saved()
                found = read_rows(other.markers, "m", lane, record.progress)[1]
                assert list(found.items()) == list(rows[lane].items())
            saved.append(record.progress.row_log)
        for lease in leases:
            lease.close()
    assert (saved[0], saved[1].generation, saved[3]) == (None, saved[2].generation, None)
    assert other.markers.row_log("m", 1, saved[2]) == b""


def test_a_listener_hears_of_another_openings_append(log, opening):
    with contextlib.closing(log.listen(0.01)) as listener:
        listener.wake()
        listener.wait(3600)
        append_to(opening(), 2, [frame(b"a")])
        wait_for(lambda: 2 in listener.wait(1))


def test_a_member_changes_its_partitions_and_keeps_its_lane(log, opening):
    other = opening()
    log.markers.create("m", [Progress()] * 4)
    membership = log.markers.join("m", member("a", 0, 1))
    lease = log.markers.claim("m", 1, "a")
    with contextlib.closing(other.markers.join("m", member("b"))):
        for partitions in (), (0, 1):
            membership.set_partitions(frozenset(partitions))
            assert other.markers.members("m") == [member("a", *partitions), member("b")]
            assert lease.held()
            assert other.markers.claim("m", 1, "b") is None
    membership.set_partitions(frozenset())
    lease.close()
    membership.close()
    assert other.markers.members("m") == []


def test_a_marker_in_use_is_neither_reset_nor_deleted(log):
    append_to(log, 0, [frame(b"a", 5)])
    markers, moved = log.markers, [Progress(position=4), *[Progress()] * 3]
    markers.create("m", [Progress()] * 4)
    membership = markers.join("m", member("worker-1", 0))
    for change in (lambda: markers.reset("m", moved), lambda: markers.delete("m")):
        with pytest.raises(IncompatibleMarkerError, match="worker-1"):
            change()
    membership.close()
    markers.reset("m", moved)
    assert [record.progress for record in markers.load("m")] == moved
    markers.delete("m")
    assert (markers.load("m"), markers.names()) == (None, [])
    with pytest.raises(ConfigError, match="no marker 'm'"):
        markers.delete("m")
    with pytest.raises(ConfigError, match="no marker 'm'"):
        markers.join("m", member("late"))
