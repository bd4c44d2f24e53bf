"""`poll`, `commit` and `seek`, alone and in groups."""

import concurrent.futures
import contextlib
import threading

import hypothesis
import pytest
from hypothesis import strategies as st

import kvlog
from kvlog import ConfigError, LaneLostError, LogClosedError, LogManager, ReadMarker
from kvlog_readers import fetcher
from tests.support.logs import contents, drained, named, numbered
from tests.support.processes import run
from tests.support.waiting import wait_for


def lag(log):
    return log.status().markers["m"].lag


def fill(log, each):
    for partition in range(log.status().options.partitions):
        log.add_many(numbered(each), partition=partition)
    log.flush()


def owners(log):
    return [lane.owner for lane in log.status().markers["m"].lanes]


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        yield pool


def test_only_a_commit_moves_the_marker(log):
    log.add_many(numbered(10))
    with log.consumer(named()) as consumer:
        assert contents(consumer.poll(4)) == numbered(4)
        assert lag(log) == 10
        consumer.commit()
        assert contents(consumer.poll(3)) == numbered(3, 4)
    assert drained(log) == numbered(6, 4)


def test_a_commit_of_one_message_moves_its_lane_alone_and_never_back(manager):
    log = manager.open_log("log", partitions=2)
    fill(log, 5)
    with log.consumer(named()) as consumer:
        first_lane = [m for m in consumer.poll(min_messages=10) if m.lane == 0]
        consumer.commit(first_lane[2])
        consumer.commit(first_lane[0])
    assert [lane.lag for lane in log.status().markers["m"].lanes] == [2, 5]


def test_a_poll_waits_for_its_minimum_or_its_timeout(log, pool):
    with log.consumer(ReadMarker.from_start()) as consumer:
        assert consumer.poll(timeout=0) == consumer.poll(min_messages=0) == []
        waiting = pool.submit(consumer.poll, 5, min_messages=5)
        for content in numbered(7):
            log.add(content).result()
        assert contents(waiting.result(30)) == numbered(5)
        assert contents(consumer.poll(5, min_messages=5, timeout=0.05)) == [b"5", b"6"]


def test_a_poll_that_does_not_wait_sees_another_managers_message(log, location):
    with log.consumer(named()) as consumer, LogManager(location) as other:
        for content in numbered(5):
            other.open_log("log").add(content).result()
            assert contents(consumer.poll(timeout=0)) == [content]


def test_polls_are_fair_between_lanes(manager):
    log = manager.open_log("log", partitions=4)
    fill(log, 1000)
    with log.consumer(named()) as consumer:
        assert sorted(m.lane for m in consumer.poll(8)) == [0, 0, 1, 1, 2, 2, 3, 3]
        assert sorted(consumer.poll(1)[0].lane for _ in range(4)) == [0, 1, 2, 3]


def test_a_commit_inside_a_loop_passes_only_what_the_loop_has_had(log):
    log.add_many(numbered(10))
    with log.consumer(named()) as consumer:
        for message in consumer:
            if message.content == b"2":
                break
        consumer.commit()
        assert lag(log) == 7
        assert contents(consumer.poll(2)) == [b"3", b"4"]


def test_closing_ends_a_poll_and_a_loop_in_other_threads(log, pool):
    log.add(b"a")
    polled, looped, got = log.consumer(ReadMarker.from_now()), log.consumer(named()), []
    waits = pool.submit(polled.poll), pool.submit(got.extend, looped)
    wait_for(lambda: got and polled._poller.listeners)
    polled.close()
    log.close()
    assert [wait.result(30) for wait in waits] == [[], None]
    for use in (polled.poll, looped.commit, lambda: looped.cursor, lambda: next(iter(polled))):
        with pytest.raises(LogClosedError):
            use()


def test_seeking_back_and_forth(log):
    log.add_many(numbered(10))
    with log.consumer(named()) as consumer:
        consumer.seek(log.cursor({0: 6}))
        assert consumer.cursor.offsets == (6,)
        late = consumer.poll()
        consumer.commit()
        consumer.seek(log.cursor({0: 1}))
        assert lag(log) == 0
        early = consumer.poll(2)
        assert contents(late + early) == [b"6", b"7", b"8", b"9", b"1", b"2"]
        consumer.commit(early[0])
        assert lag(log) == 8
        with pytest.raises(ConfigError, match="has not returned"):
            consumer.commit(list(log.read())[4])
        consumer.commit(late[0])
        assert lag(log) == 3


def test_bad_input_moves_nothing(manager, log):
    other = manager.open_log("other")
    foreign, *_ = other.add(b"x").result(), log.add(b"a")
    unpolled = log.add(b"b").result()
    with log.consumer(named()) as consumer:
        consumer.poll(1)
        refused = [
            (ConfigError, lambda: consumer.commit(unpolled)),
            (ConfigError, lambda: consumer.commit(foreign)),
            (ConfigError, lambda: consumer.seek(other.cursor("start"))),
            (ConfigError, lambda: consumer.poll(0)),
            (ConfigError, lambda: consumer.poll(5, min_messages=6)),
            (ConfigError, lambda: consumer.poll(timeout=-1)),
            (TypeError, lambda: consumer.commit([unpolled])),
            (TypeError, lambda: consumer.seek(str(consumer.cursor))),
            (TypeError, lambda: log.consumer("m")),
            (kvlog.IncompatibleMarkerError, lambda: drained(log)),
            (kvlog.IncompatibleMarkerError, lambda: log.reset_marker("m", "end")),
        ]
        for error, call in refused:
            with pytest.raises(error):
                call()
        assert (consumer.cursor.offsets, lag(log)) == ((1,), 2)


def test_lanes_change_hands_inside_poll_and_uncommitted_messages_come_again(manager):
    log, again = manager.open_log("log", partitions=2), []
    fill(log, 3)
    with log.consumer(named()) as first:
        polled = first.poll(min_messages=6)
        with log.consumer(named()) as second:
            assert second.poll(timeout=0) == []
            wait_for(
                lambda: (first.poll(timeout=0), again.extend(second.poll(timeout=0)), again)[2]
            )
            assert again == [m for m in polled if m.lane == again[0].lane]
            with pytest.raises(LaneLostError, match="another member"):
                first.commit(again[0])
            assert lag(log) == 6
            first.commit()
            assert lag(log) == 3
        assert first.poll(min_messages=3, timeout=30) == again


def test_a_waiting_poll_gives_up_what_it_gathered_from_a_lane_that_it_loses(manager, pool):
    log, got = manager.open_log("log", partitions=2), []
    fill(log, 3)
    with log.consumer(named()) as consumer:
        waiting = pool.submit(consumer.poll, 7, min_messages=7)
        wait_for(lambda: all(owners(log)))
        log.register_reader(named(), got.append)
        wait_for(lambda: len(got) == 3)
        kept = 1 - got[0].lane
        log.add_many(numbered(4, 3), partition=kept)
        assert [(m.lane, m.offset) for m in waiting.result(30)] == [(kept, n) for n in range(7)]


def test_an_idle_consumer_takes_over_a_dead_members_backlog(folder, pool):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        consumer = log.consumer(ReadMarker.from_identifier_or_start("m"))
        while len({lane.owner for lane in log.status().markers["m"].lanes} - {None}) < 2:
            consumer.poll(timeout=0.01)
        for partition in range(2):
            log.add(b"a", partition=partition).result()
        consumer.poll()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with LogManager(folder) as manager:
        consumer = manager.open_log("log", partitions=2).consumer(named())
        waiting = pool.submit(consumer.poll, 2, min_messages=2, timeout=60)
        run(code, folder, status=-9)
        assert sorted(m.lane for m in waiting.result()) == [0, 1]


def test_retention_ahead_of_a_consumer_is_reported(manager, caplog):
    log = manager.open_log("log", delete_when_read=True)
    start = log.cursor("start")
    log.add_many(numbered(3))
    drained(log, "other")
    log.trim()
    log.add(b"kept")
    with log.consumer(ReadMarker.from_identifier_or_cursor("m", start)) as consumer:
        assert (contents(consumer.poll()), consumer.missed) == ([b"kept"], 3)
        consumer.commit()
    assert log.status().markers["m"].missed == 3
    assert "3 messages were removed before marker 'm'" in caplog.text


@pytest.mark.parametrize("fault", [KeyboardInterrupt, kvlog.CorruptionError])
def test_a_poll_that_raises_has_taken_nothing(manager, monkeypatch, fault):
    log = manager.open_log("log", partitions=2)
    for n in range(6):
        log.add(b"%d" % n, partition=n % 2, headers={"decoded": "at once"}).result()
    decode, faults, got = fetcher.decode_body, [fault("x")] * 3, []

    def faulty(frame):
        if frame.position == 2 and faults:
            raise faults.pop()
        return decode(frame)

    monkeypatch.setattr(fetcher, "decode_body", faulty)
    with log.consumer(named()) as consumer:
        for _ in range(8):
            with contextlib.suppress(fault):
                got += consumer.poll(timeout=0)
            consumer.commit()
            assert lag(log) == 6 - len(got)
    assert (sorted(contents(got)), faults) == (numbered(6), [])


def test_a_consumer_starts_no_thread_of_its_own(manager):
    log = manager.open_log("log", partitions=4)
    log.consumer(ReadMarker.from_now()).poll(timeout=0)
    before = threading.active_count()
    for n in range(20):
        log.consumer(named(f"m{n}")).poll(timeout=0)
    assert threading.active_count() <= before + 2  # the shared background threads come and go


def test_interrupts_and_a_fork_make_a_consumer_skip_nothing(folder):
    code = """
        import random
        random.seed(1)
        log = LogManager(sys.argv[1]).open_log("log", partitions=3, durable=False, send_delay=0)
        for n in range(3000):
            log.add(bytes(n % 5 * 300), str(n))
        consumer = log.consumer(ReadMarker.from_identifier_or_start("m"))
        got = consumer.poll(5)
        if (pid := os.fork()) == 0:
            try:
                consumer.commit()
            except LogClosedError:
                consumer.close()
                sys.exit(0)
            sys.exit(1)
        assert os.waitpid(pid, 0)[1] == 0

        def interrupt(number, frame):
            # Once poll has counted its messages as returned, they are the caller's to keep.
            while frame and frame.f_code.co_name != "step":
                frame = frame.f_back
            if frame:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        interrupts = 0
        while len(got) < 3000:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.0006))
                got += consumer.poll(7, timeout=20)
            except KeyboardInterrupt:
                interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert interrupts and len(got) == len(set(got))
        for lane in range(3):
            assert [m for m in got if m.lane == lane] == [m for m in log.read() if m.lane == lane]
    """
    run(code, folder)


STEPS = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 2), st.integers(1, 5)),
    st.tuples(st.just("poll"), st.integers(1, 7)),
    st.tuples(st.just("seek"), st.integers(0, 2), st.integers(0, 20)),
    st.tuples(st.sampled_from(["commit", "reopen"])),
)


@hypothesis.given(st.lists(STEPS, max_size=30))
def test_it_agrees_with_a_model(steps):
    ends, at, saved = [0] * 3, [0] * 3, [0] * 3
    with LogManager("memory://") as manager:
        log = manager.open_log("log", partitions=3, send_delay=0)
        consumer = log.consumer(named())
        for step in steps:
            match step:
                case "add", lane, count:
                    log.add_many(numbered(count, ends[lane]), partition=lane)
                    ends[lane] += count
                case "poll", most:
                    messages = consumer.poll(most, timeout=0)
                    assert len(messages) == min(most, sum(ends) - sum(at))
                    for message in messages:
                        assert message.offset == int(message.content) == at[message.lane]
                        at[message.lane] += 1
                case "seek", lane, offset:
                    at[lane] = min(offset, ends[lane])
                    consumer.seek(log.cursor(dict(enumerate(at))))
                case ("commit",):
                    consumer.commit()
                    saved = list(at)
                case _:
                    consumer.close()
                    consumer, at = log.consumer(named()), list(saved)
            assert list(consumer.cursor.offsets) == at
            assert lag(log) == sum(ends) - sum(saved)
