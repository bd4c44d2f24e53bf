import asyncio
import contextlib
import pickle
import threading

import pytest

import kvlog
from kvlog import ConfigError, ConflictError, LogFullError, MessageTooLargeError, StoreError
from kvlog.keys.index import LaneIndex
from kvlog.keys.receipts import Receipts
from kvlog.producer.conditions import ConditionalAppend
from kvlog_store.errors import unexpected_end
from kvlog_store.format.frames import Body, ExtendedBody, encode_frame
from kvlog_store.nats.writer import Writer
from kvlog_store.protocol import AppendRequest, AppendResult
from tests.keys.verbs import fill, frozen, numbers, open_log
from tests.support.aio import in_loop
from tests.support.logs import contents, named
from tests.support.stores import store_of
from tests.support.waiting import wait_for


@pytest.fixture
def log(manager):
    """Its batches wait for a flush."""
    return manager.open_log("log", send_delay=3600)


def outcome(future):
    error = future.exception()
    return ("conflict", error.actual_offset) if error else future.result().offset


def attempt(log, key, **conditions):
    try:
        return outcome(log.add(b"", key, **conditions))
    except ConflictError as error:
        return "conflict", error.actual_offset


def test_an_append_is_stored_only_after_the_expected_message(log):
    assert outcome(log.add(b"", "a", expected_offset=0)) == ("conflict", -1)
    assert outcome(log.add(b"1", "a", expected_offset=-1)) == 0
    log.add(b"other", "b").result()
    assert outcome(log.add(b"", "a", expected_offset=-1)) == ("conflict", 0)
    assert outcome(log.add(b"", "a", expected_offset=1)) == ("conflict", 0)
    assert outcome(log.delete("a", expected_offset=0)) == 2
    assert outcome(log.add(b"2", "a", expected_offset=2)) == 3
    assert contents(log.read()) == [b"1", b"other", b"", b"2"]


def test_a_conflict_says_what_it_found_also_in_another_process():
    error = pickle.loads(pickle.dumps(ConflictError(b"a", 3, 7)))
    assert (error.key, error.expected_offset, error.actual_offset) == (b"a", 3, 7)
    assert str(error) == "key b'a' has its newest message at offset 7, and expected_offset is 3"
    assert "has no message" in str(ConflictError(b"a", 3, -1))


def test_the_requests_of_one_batch_see_each_other_and_fail_alone(log, caplog):
    futures = [
        log.add(b"0", "a", expected_offset=-1),
        log.add(b"x", "a", expected_offset=-1),
        log.add(b"1", "b"),
        log.add(b"x", "b", expected_offset=-1),
        log.add(b"2", "a", expected_offset=0, idempotency_key="i"),
        log.add(b"x", "a", expected_offset=0, idempotency_key="i"),
        log.add(b"3"),
    ]
    many = log.add_many([b"4", b"5"], "a")
    futures.append(log.add(b"6", "a", expected_offset=5))
    assert list(map(outcome, futures)) == [0, ("conflict", 0), 1, ("conflict", 1), 2, 2, 3, 6]
    assert (many.result(), futures[5].result()) == (2, futures[4].result())
    log.flush()
    assert numbers(log.read()) == list(range(7))
    assert [futures[n].result() for n in (0, 7)] == [next(log.read()), log.get("a")]
    assert not caplog.records


def test_a_transaction_is_judged_as_one(log):
    def store(*contents, **conditions):
        with log.transaction("a", **conditions) as transaction:
            for content in contents:
                transaction.add(content, headers={"h": "1"})
        return transaction.last_offset

    assert store(b"0", b"1", expected_offset=-1, idempotency_key="first") == 1
    assert store(b"x", expected_offset=-1, idempotency_key="first") == 1
    waiting = log.add(b"2", "b")
    with pytest.raises(ConflictError) as caught:
        store(b"x", b"x", expected_offset=0)
    assert (caught.value.actual_offset, waiting.result().offset) == (1, 2)
    assert store(b"3", expected_offset=1) == 3
    log.flush()
    assert numbers(log.read()) == [0, 1, 2, 3]


def test_a_conflict_that_nobody_saw_is_raised_to_its_own_thread_or_at_the_close(log):
    log.add(b"", "a", expected_offset=5)
    other = threading.Thread(target=lambda: errors.append(log.flush()))
    errors = []
    other.start(), other.join()
    assert errors == [None]
    with pytest.raises(ConflictError):
        log.flush()
    log.flush()
    other = threading.Thread(target=lambda: log.add(b"", "a", expected_offset=6))
    other.start(), other.join()
    log.flush()
    with pytest.raises(ConflictError, match="is 6"):
        log.close()


@pytest.mark.parametrize("send_delay", [None, 0])
def test_without_a_buffer_add_raises_the_conflict(manager, send_delay):
    log = manager.open_log("log", send_delay=send_delay)
    with pytest.raises(ConflictError):
        log.add(b"", "a", expected_offset=0)
    log.flush()


def test_two_openings_see_each_others_appends(location):
    with open_log(location) as one, open_log(location) as two:
        for n in range(6):
            writer, loser = (one, two) if n % 3 else (two, one)
            stored = writer.add(b"", "a", expected_offset=n - 1, idempotency_key=str(n)).result()
            assert attempt(loser, "a", expected_offset=n - 1) == ("conflict", n)
            assert loser.add(b"again", "a", idempotency_key=str(n)).result() == stored


@pytest.mark.parametrize("key", [None, "k"])
def test_a_repeat_finds_the_first_whatever_the_logs_shape(location, key):
    with open_log(location, partitions=3, buckets=2) as log:
        firsts = [log.add(b"%d" % n, key, idempotency_key=f"é{n}") for n in range(40)]
        with log.transaction(key, idempotency_key="whole") as transaction:
            transaction.add(b"40")
    assert len({first.result().lane for first in firsts}) == (2 if key else 6)
    with open_log(location) as log:
        repeats = [log.add(b"x", key, idempotency_key=f"é{n}") for n in reversed(range(40))]
        assert [f.result() for f in reversed(repeats)] == [f.result() for f in firsts]
        assert log.add(b"x", key, idempotency_key="whole").result().content == b"40"
        assert log.status().messages == 41


def test_another_key_makes_it_another_message(log):
    keys = ["a", "ab", None, "", "a"]
    futures = [log.add(b"", key, idempotency_key="bc"[len(key or "") > 1 :]) for key in keys]
    assert list(map(outcome, futures)) == [0, 1, 2, 3, 0]


def test_only_an_expected_offset_forgets_what_retention_has_removed(location):
    with frozen() as clock, open_log(location, ttl=60) as log, open_log(location) as other:
        log.add(b"", "a", expected_offset=-1, idempotency_key="i").result()
        clock.tick(7200)
        other.trim()
        assert attempt(log, "a", expected_offset=0) == ("conflict", -1)
        assert outcome(log.add(b"", "a", expected_offset=-1, idempotency_key="i")) == 0
        assert outcome(log.add(b"", "a", expected_offset=-1, idempotency_key="j")) == 1


def test_only_an_expected_offset_forgets_what_another_opening_has_erased(local):
    with open_log(local) as log, open_log(local) as other:
        log.add(b"", "a", expected_offset=-1, idempotency_key="i").result()
        other.erase("a")
        assert attempt(log, "a", expected_offset=0) == ("conflict", -1)
        assert outcome(log.add(b"", "a", expected_offset=-1, idempotency_key="i")) == 0
        assert outcome(log.add(b"", "a", expected_offset=-1, idempotency_key="j")) == 1


def test_a_repeat_needs_no_room(manager):
    log = manager.open_log("log", max_bytes=64 * 1024)
    first = log.add(bytes(40_000), idempotency_key="i").result()
    assert log.add(bytes(40_000), idempotency_key="i").result() == first
    with pytest.raises(LogFullError):
        log.add(bytes(40_000), idempotency_key="j").result()


def test_a_failed_append_makes_no_conflict_and_no_repeat(log, monkeypatch):
    def fail(requests):
        requests[0].decide(0, 0)
        return [AppendResult([], StoreError("no"))]

    with monkeypatch.context() as patch:
        patch.setattr(store_of(log), "write", fail)
        futures = [log.add(b"", "a", expected_offset=-1, idempotency_key=text) for text in "iij"]
        assert [type(future.exception()) for future in futures] == [StoreError] * 3
    assert outcome(log.add(b"", "a", expected_offset=-1, idempotency_key="i")) == 0


@pytest.mark.parametrize("stored", [False, True])
def test_an_interrupted_append_does_not_conflict_with_itself(log, monkeypatch, stored):
    store, append = store_of(log), store_of(log).write

    def interrupted(requests):
        monkeypatch.setattr(store, "write", append)
        append(requests) if stored else requests[0].decide(0, 0)
        raise KeyboardInterrupt

    monkeypatch.setattr(store, "write", interrupted)
    futures = [log.add(b"%d" % n, "a", expected_offset=e) for n, e in enumerate((-1, -1, 0))]
    with pytest.raises(KeyboardInterrupt):
        log.flush()
    assert list(map(outcome, futures)) == [0, ("conflict", 0), 1]
    assert numbers(log.read()) == [0, 2]


def test_a_batch_that_is_overtaken_midway_on_nats_goes_on_from_there(nats_location, monkeypatch):
    with open_log(nats_location, send_delay=3600) as log, open_log(nats_location) as other:
        append, calls = Writer.append, []

        async def half(self, request, offsets, *rest):
            if request.expected_end is not None and not calls:
                calls.append(request)
                request.frames = request.frames[:2]
                await append(self, request, offsets, *rest)
                raise unexpected_end("the lane", 0, 0)
            await append(self, request, offsets, *rest)

        monkeypatch.setattr(Writer, "append", half)
        expected = [("a", -1), ("a", -1), ("b", -1), ("a", 0), ("b", -1), ("b", 1)]
        futures = [log.add(bytes(60_000), key, expected_offset=e) for key, e in expected]
        assert list(map(outcome, futures)) == [0, ("conflict", 0), 1, 2, ("conflict", 1), 3]
        assert [message.key for message in other.read()] == [b"a", b"b", b"a", b"b"]


def test_a_busy_lane_does_not_starve_a_condition(location):
    with open_log(location, durable=False) as log, open_log(location) as busy:
        done = threading.Event()

        def flood():
            while not done.is_set():
                busy.add(b"", "noise").result()

        thread = threading.Thread(target=flood)
        thread.start()
        try:
            wait_for(lambda: busy.get("noise"))
            offset = -1
            for _ in range(30):
                offset = log.add(b"", "a", expected_offset=offset).result(timeout=30).offset
        finally:
            done.set()
            thread.join()
        assert len(list(log.read(key="a"))) == 30


@pytest.mark.parametrize(
    ("options", "arguments", "error", "words"),
    [
        ({}, {"expected_offset": 0}, ConfigError, "needs a key"),
        ({"buckets": 2}, {"key": "a", "expected_offset": -1}, ConfigError, "needs buckets=1"),
        ({}, {"key": "a", "expected_offset": -2}, ConfigError, "from -1"),
        ({}, {"key": "a", "expected_offset": True}, TypeError, "an int"),
        ({}, {"idempotency_key": ""}, ConfigError, "is empty"),
        ({}, {"idempotency_key": "x" * 1025}, MessageTooLargeError, "1024 bytes"),
        ({}, {"idempotency_key": "é" * 513}, MessageTooLargeError, "1024 bytes"),
        ({}, {"idempotency_key": "\ud800"}, ConfigError, "Unicode"),
        ({}, {"idempotency_key": 7}, TypeError, "a str"),
        ({"compact": True}, {}, ConfigError, "needs a key"),
    ],
)
def test_bad_input_is_refused_by_name(options, arguments, error, words):
    with open_log("memory://", **options) as log:
        with pytest.raises(error, match=words):
            log.add(b"", **arguments)
        with pytest.raises(error, match=words):
            log.transaction(**arguments)
        log.flush()
        assert log.status().appended == 0


@pytest.mark.parametrize("condition", [{"expected_offset": -1}, {"idempotency_key": "i"}])
def test_conditions_take_no_persistor(condition):
    class Persistor:
        stage = print

    with open_log("memory://") as log, pytest.raises(ConfigError, match="a persistor"):
        log.add(b"", "a", persistor=Persistor(), **condition)


def make_dead_letters(log):
    def fail(message):
        raise ValueError

    with log.register_reader(named(), fail, max_attempts=1):
        wait_for(lambda: log.status().markers["m"].lag == 0)


def test_a_letter_is_stored_once_until_it_has_been_handed_back(manager, log):
    fill(log, 2)
    make_dead_letters(log)
    log.reset_marker("m", "start")  # as if a crash had come before the marker was saved
    make_dead_letters(log)
    letters = manager.open_log(kvlog.dead_letter_log("log", "m"))
    assert numbers(letters.read()) == [0, 1]
    assert log.redrive("m") == 2
    log.reset_marker("m", "start")
    make_dead_letters(log)
    assert numbers(letters.read()) == [0, 1] * 3


def test_a_redrive_is_repeated_only_for_a_marker_that_has_had_it(manager, log):
    fill(log, 2)
    make_dead_letters(log)
    letters = manager.open_log(kvlog.dead_letter_log("log", "m"))
    for _ in range(2):
        assert log.redrive("m") == 2
        letters.reset_marker("redrive", "start")
    assert log.drain(named(), bool) == 2
    assert (log.redrive("m"), log.drain(named(), bool)) == (2, 2)


def test_a_redrive_names_a_letter_without_a_key_that_compaction_keeps_out(folder):
    with open_log(folder) as log:
        log.add(b"0", "a")
        log.add(b"1").result()
        make_dead_letters(log)
        log.configure(compact=True)
        with pytest.raises(ConfigError, match=r"offset 1 of log 'log\.m\.dead'.*compact=False"):
            log.redrive("m")
        log.configure(compact=False)
        log.redrive("m")
        assert log.drain(named(), bool) == 2


@in_loop
async def test_asyncio_has_it_all(local):
    async with kvlog.aio.LogManager(local) as manager:
        log = await manager.open_log("log", compact=True)
        adds = [log.add(b"0", "a", expected_offset=-1) for _ in range(3)]
        first, *lost, flushed = await asyncio.gather(*adds, log.flush(), return_exceptions=True)
        assert ([error.actual_offset for error in lost], flushed) == ([0, 0], None)
        async with log.transaction("a", expected_offset=0, idempotency_key="i") as transaction:
            transaction.add(b"1")
        repeat = await log.add(b"x", "a", idempotency_key="i")
        assert repeat == await log.get("a")
        assert transaction.last_offset == repeat.offset == 1
        assert [m async for m in log.read(key="a")] == [first, repeat]
        with pytest.raises(ConflictError):
            await log.delete("a", expected_offset=0)
        with pytest.raises(ConfigError, match="needs a key"):
            await log.add(b"")
        assert ((await log.compact()).messages, await log.erase("a")) == (1, 1)
        assert await log.get("a") is None


def before_each_turn(log, monkeypatch, action):
    """Run `action` between a writer's catching up and its turn. Returns the list of those times."""
    catch_up, times = ConditionalAppend.catch_up, []

    def then_act(self):
        catch_up(self)
        if self._batch.sender is log._handle.use().sender:
            times.append(len(times))
            action(times[-1])

    monkeypatch.setattr(ConditionalAppend, "catch_up", then_act)
    return times


@pytest.fixture
def quick_turns(monkeypatch):
    """It fails the test if a writer uses an index or the receipts in its turn."""
    deciding, slow = [], []

    def watch(owner, name, enter):
        method = getattr(owner, name)

        def watched(*arguments):
            with enter(name):
                return method(*arguments)

        monkeypatch.setattr(owner, name, watched)

    @contextlib.contextmanager
    def turn(name):
        deciding.append(name)
        try:
            yield
        finally:
            deciding.pop()

    def note(name):
        slow.extend([name] if deciding else [])
        return contextlib.nullcontext()

    watch(ConditionalAppend, "decide", turn)
    for owner, name in ((LaneIndex, "_ask"), (Receipts, "find"), (Receipts, "catch_up")):
        watch(owner, name, note)
    yield
    assert slow == []


@pytest.mark.usefixtures("quick_turns", "small_runs")
@pytest.mark.parametrize("when", ["earlier", "just before the turn"])
def test_nothing_is_indexed_in_the_turn_after_an_erase(local, monkeypatch, when):
    with open_log(local) as log, open_log(local) as other:
        fill(log, 70)
        log.add(b"", "k1", expected_offset=64, idempotency_key="first").result()
        if when == "earlier":
            other.erase("k1")
        else:
            before_each_turn(log, monkeypatch, lambda n: n or other.erase("k1"))
        assert outcome(log.add(b"", "k1", expected_offset=-1, idempotency_key="second")) == 71
        assert outcome(log.add(b"", "k1", idempotency_key="first")) == 70
        assert outcome(log.add(b"", "k2", expected_offset=65)) == 72


@pytest.mark.usefixtures("quick_turns")
@pytest.mark.parametrize(("count", "turns"), [(3, 1), (5000, 2)])
def test_a_condition_sees_what_came_just_before_its_turn(location, monkeypatch, count, turns):
    def overtake(time):
        if not time:
            other.add_many([b""] * count, "a")
            other.add(b"first", "b", idempotency_key="i").result()

    with open_log(location, send_delay=3600) as log, open_log(location) as other:
        times = before_each_turn(log, monkeypatch, overtake)
        futures = [log.add(b"", "a", expected_offset=-1), log.add(b"", "b", idempotency_key="i")]
        assert list(map(outcome, futures)) == [("conflict", count - 1), count]
        assert (futures[1].result().content, len(times)) == (b"first", turns)


@pytest.mark.usefixtures("quick_turns")
@pytest.mark.parametrize("removing", [False, True])
def test_a_condition_that_is_always_overtaken_gets_its_turn(local, monkeypatch, removing):
    def overtake(time):
        assert time < 10
        other.erase("old") if removing else None
        other.add_many([b""] * (1 if removing else 10_000), "old").result()

    with open_log(local) as log, open_log(local) as other:
        log.add(b"", "a")
        log.add(b"", "old").result()
        before_each_turn(log, monkeypatch, overtake)
        assert log.add(b"new", "a", expected_offset=0).result() == log.get("a")


def test_a_condition_sees_what_another_opening_has_not_confirmed(folder, monkeypatch):
    def write(body):
        store_of(other).write([AppendRequest(0, [encode_frame(body, 1)])])[0].confirmed()

    with open_log(folder) as log, open_log(folder) as other:
        log.add(b"", "a").result()
        turns = before_each_turn(log, monkeypatch, bool)
        body = ExtendedBody("other", 7, [b"first"], b"a", idempotency_keys=["i"])
        write(body)
        assert log.add(b"", "a", idempotency_key="i").result().content == b"first"
        assert store_of(log).lane_info(0).end == 2  # a repeat's future waits for the first
        write(Body("other", 8, [b""], b"a"))
        assert attempt(log, "a", expected_offset=1) == ("conflict", 2)
        assert len(turns) == 2


def test_a_repeat_is_known_if_its_first_came_and_went_just_before_the_turn(local, monkeypatch):
    def overtake(time):
        other.add(b"", "a", idempotency_key=str(time)).result()
        other.erase("a")

    with open_log(local) as log, open_log(local) as other:
        before_each_turn(log, monkeypatch, lambda time: time > 3 or overtake(time))
        assert outcome(log.add(b"", "a", idempotency_key="3")) == 3
        assert list(log.read()) == []
