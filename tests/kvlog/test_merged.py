"""Nothing that a user can see depends on how a lane's messages are merged into frames.

Each test compares a log of merged frames with one in memory that has the small frames.
"""

import contextlib
import datetime
import itertools
import pickle
import uuid
from random import Random

import pytest
from freezegun import freeze_time

import kvlog
from kvlog import ConfigError, LogManager, ReadMarker
from kvlog.keys.receipts import Receipts
from kvlog.status import _time_at
from kvlog_store.clock import from_us
from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Body, encode_frame
from kvlog_store.format.merging import merged
from kvlog_store.memory.store import MemoryLog
from kvlog_store.records import Timeouts
from kvlog_store.scan import frames_between
from tests.support.logs import named
from tests.support.merging import KEYS, START_US, merged_at_random, placed, rows, small_frames
from tests.support.stores import append_to, store_of

SECOND_US = 10**6


@pytest.fixture(params=range(3))
def random(request):
    return Random(request.param)


@pytest.fixture(params=["folder", "checkpointed", "memory", "nats", "shifting"])
def location(request, tmp_path, monkeypatch):
    """A checkpointed folder merges for itself. In a shifting one each read has other boundaries."""
    if request.param == "shifting":
        read, random = MemoryLog.read, Random(0)

        def read_merged(log, lane, position):
            if not hasattr(log, "shifts"):
                return read(log, lane, position)
            frames, _ = read(log, lane, max(0, position - random.randrange(30)))
            frames = merged(frames[:40], False) + frames[40:] if random.random() < 0.7 else frames
            frames = [frame for frame in frames if frame.end > position][: random.randint(1, 4)]
            return (frames, frames[-1].end) if frames else read(log, lane, position)

        monkeypatch.setattr(MemoryLog, "read", read_merged)
        return f"memory://shifting-{uuid.uuid4().hex}"
    if request.param == "nats":
        return request.getfixturevalue("nats_location")
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}"
    return str(tmp_path / request.param)


@pytest.fixture
def twins(manager, location, random):
    """Opens the two logs, and stores these lanes in them."""
    with LogManager(f"memory://{uuid.uuid4().hex}") as reference:

        def twins(*lanes, **options):
            logs = [m.open_log("log", buckets=len(lanes), **options) for m in (reference, manager)]
            for lane, frames in enumerate(lanes):
                append_to(store_of(logs[0]), lane, frames)
                if "shifting" in location:
                    store_of(logs[1]).shifts = True
                elif location.endswith("checkpointed"):
                    cut = len(frames) * 3 // 4
                    append_to(store_of(logs[1]), lane, frames[:cut])
                    logs[1].close()
                    logs[1], frames = manager.open_log("log", **options), frames[cut:]
                    assert any(f.is_merged for f in frames_between(store_of(logs[1]), lane, 0, cut))
                else:
                    frames = merged_at_random(random, frames)
                append_to(store_of(logs[1]), lane, frames)
            return logs

        yield twins


@pytest.fixture
def rewritable(location):
    if location.startswith("nats"):
        pytest.skip("it cannot rewrite")


def two_lanes(random):
    return small_frames(random, 150), small_frames(random, 150)


def some_times(random, lanes, count):
    times = [row[1] for lane in lanes for row in rows(lane)]
    return [time_us + random.choice([0, 1]) for time_us in random.sample(times, count)]


def seen(messages):
    return [(each, repr(each), each.raw_headers, each.value) for each in messages]


def singles(times, position=0, sender="s"):
    frames = [
        encode_frame(Body(sender, n, [b"%d" % n]), us) for n, us in enumerate(times, position)
    ]
    return placed(frames, position)


def test_reads_with_any_bounds(twins, random):
    plain, log = twins(*(lanes := two_lanes(random)))
    assert seen(log.read()) == seen(plain.read())
    assert seen(pickle.loads(pickle.dumps(list(log.read())))) == seen(plain.read())
    for _ in range(12):
        since, until = map(from_us, sorted(some_times(random, lanes, 2)))
        bounds = {"since": since, "until": until, "last": random.choice([1, 7, 90])}
        bounds = dict(random.sample(sorted(bounds.items()), random.randint(1, 3)))
        assert list(log.read(**bounds)) == list(plain.read(**bounds))
        bounds.pop("last", None)
        batches = [itertools.chain(*each.read_batches(**bounds)) for each in (log, plain)]
        assert list(batches[0]) == list(batches[1])


def test_lookups_by_key(twins, random, location):
    if "shifting" in location:
        pytest.skip("the index relies on settled frames keeping their bounds")
    plain, log = twins(*(lanes := two_lanes(random)))
    for key in KEYS:
        since, until = map(from_us, sorted(some_times(random, lanes, 2)))
        assert log.get(key) == plain.get(key)
        for bounds in ({}, {"last": 3}, {"since": since, "until": until}):
            assert list(log.read(key=key, **bounds)) == list(plain.read(key=key, **bounds))


def test_seeks_peeks_and_disorder(twins, random):
    plain, log = map(store_of, twins(lane := small_frames(random, 200)))
    info = plain.lane_info(0)
    assert (log.lane_info(0).newest_us, log.lane_info(0).disorder_us) == (
        info.newest_us,
        info.disorder_us,
    )
    for time_us in some_times(random, [lane], 30):
        assert log.seek_time(0, time_us) == plain.seek_time(0, time_us)
    for offset, time_us, *_ in rows(lane)[::9]:
        assert _time_at(log, 0, info, offset) == from_us(time_us)
    with contextlib.closing(log.cursor(0, 0)) as cursor:
        assert cursor.peek() == (0, lane[0].timestamp_us)


def test_a_cursor_and_a_marker_resume_inside_a_frame(twins, random):
    plain, log = twins(small_frames(random, 150))
    expected, got, cursor = list(plain.read()), [], None
    while len(got) < len(expected):
        start = ReadMarker.from_start() if cursor is None else ReadMarker.from_cursor(cursor)
        with log.consumer(start) as consumer:
            got += consumer.poll(max_messages=random.randint(1, 60), timeout=5)
            cursor = consumer.cursor
        assert list(log.read(after=cursor)) == expected[len(got) :]
    assert got == expected
    moment, drained = expected[len(expected) // 2].timestamp, ([], [])
    for each, found in zip((plain, log), drained, strict=True):
        each.drain(ReadMarker.from_identifier_or_time("m", moment), found.append)
    assert drained[0] == drained[1] != []


def test_a_lagging_reader_gets_each_message_when_that_is_old_enough(twins):
    times = [START_US + n * SECOND_US for n in range(40)]
    _, log = twins(singles(times), read_lag_time=1000)
    with log.consumer(named()) as consumer:
        for count in (3, 4, 25, 40):
            with freeze_time(from_us(times[count - 1] + 1000 * SECOND_US)):
                polls = iter(lambda: consumer.poll(timeout=0), [])
                assert [each.offset for poll in polls for each in poll][-1] == count - 1


@pytest.mark.usefixtures("rewritable")
def test_compaction_and_erasing(twins, random, manager):
    lanes = two_lanes(random)
    [cutoff_us] = some_times(random, lanes, 1)
    with freeze_time(from_us(cutoff_us + 3600 * SECOND_US)):
        plain, log = twins(*lanes)
        assert log.erase(KEYS[0]) == plain.erase(KEYS[0]) > 0
        assert seen(log.read()) == seen(before := list(plain.read()))
        for each in (plain, log):
            each.configure(compact=True, tombstone_ttl=3600)
            each.compact()
        assert seen(log.read()) == seen(after := list(plain.read()))
        assert log.status().messages == plain.status().messages
        assert len(after) < len(before)
        for since in map(from_us, some_times(random, lanes, 5)):
            assert list(log.read(since=since)) == list(plain.read(since=since))
            assert list(log.read(until=since, last=9)) == list(plain.read(until=since, last=9))


def test_receipts_have_each_messages_own_sender_and_time(twins, random, manager):
    _, log = twins(lane := small_frames(random, 200))
    end = lane[150].position
    expected = [
        (*row[2:4], *row[:2]) for row in rows(lane) if row[-1] and row[0] < end and not row[6]
    ]
    location = log._handle.use().location
    with (
        freeze_time(from_us(START_US)),
        contextlib.closing(Receipts(location, "log", store_of(log), Timeouts())) as receipts,
    ):
        receipts.keep_before(0, end)
        found = [receipt for table in receipts.tables() for receipt in table.values()]
    assert sorted(found) == sorted(expected) != []


@pytest.mark.usefixtures("rewritable")
def test_ttl_cuts_inside_a_frame(twins):
    times = [START_US + n * SECOND_US for n in range(100)]
    with freeze_time(from_us(times[-1])):
        _, log = twins(singles(times))
        log.configure(ttl=datetime.timedelta(seconds=49.5))
        log.trim()
        assert [each.timestamp for each in log.read()] == list(map(from_us, times[50:]))
        assert store_of(log).removed_us(0) == times[49]


class TestCopy:
    @pytest.fixture
    def target(self, tmp_path):
        return str(tmp_path / "target")

    def store(self, location, frames):
        with LogManager(location) as manager:
            append_to(store_of(manager.open_log("log")), 0, frames, frames[0].position)

    def read(self, location):
        with LogManager(location) as manager:
            return list(manager.open_log("log").read())

    def test_a_destination_that_ends_inside_a_frame_gets_the_rest(
        self, twins, random, location, target
    ):
        plain, _ = twins(lane := small_frames(random, 200))
        self.store(target, merged_at_random(random, lane[:77]))
        assert kvlog.copy(location, target).messages == lane[-1].end - lane[77].position
        assert kvlog.copy(location, target).messages == 0
        assert kvlog.copy(target, location).messages == 0
        assert self.read(target) == list(plain.read())
        assert kvlog.verify(target).damage == ()

    @pytest.mark.parametrize("change", [{"sender": "other"}, {"times": [START_US + 21]}])
    def test_one_other_message_is_a_divergence(self, twins, location, target, change):
        twins(lane := singles(range(START_US, START_US + 50)))
        own = singles(**{"times": [START_US + 20], "position": 20} | change)
        self.store(target, merged(lane[:20] + own, False))
        with pytest.raises(ConfigError, match="other messages"):
            kvlog.copy(location, target)

    @pytest.mark.parametrize("diverged", [False, True])
    def test_holes_at_the_destinations_end(self, manager, location, target, diverged):
        [whole] = merged(lane := singles(range(START_US, START_US + 50)), False)
        sparse = framing.keeping(whole, framing.decode_body(whole), [3, 4, 40])
        append_to(store_of(manager.open_log("log")), 0, [sparse], 0)
        last = singles([START_US + 99], 20) if diverged else lane[20:21]
        self.store(target, merged(lane[:20] + last, False))
        with (
            pytest.raises(ConfigError, match="other messages")
            if diverged
            else contextlib.nullcontext()
        ):
            kvlog.copy(location, target)
            assert [each.offset for each in self.read(target)] == [3, 4, 40]
