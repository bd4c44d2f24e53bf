import sys
import threading
import time

import pytest

import kvlog
from kvlog import LogManager, ReadMarker
from kvlog_store.records import Progress
from tests.support.logs import contents, drained, named, numbered
from tests.support.stores import store_of
from tests.support.waiting import wait_for


class Collector:
    def __init__(self):
        self.got, self.saved = [], []

    def read(self, message):
        self.got.append(message.content)

    def update_state(self):
        self.saved.append(len(self.got))


class BatchCollector(Collector):
    def read_batch(self, messages):
        assert contents(messages) == messages.contents
        self.got += messages.contents


def failing_once_at(content, got):
    failures = []

    def read(message):
        got.append(message.content)
        if message.content == content and not failures:
            failures.append(content)
            raise ValueError("once")

    return read


def test_every_reader_gets_thousands_of_messages_in_order(manager):
    log = manager.open_log("log", send_delay=0.005)
    plain, readers = [], [Collector(), BatchCollector()]
    together = log.register_readers(named(), [plain.append, *readers])
    apart = log.register_reader(ReadMarker.from_start(), (alone := Collector()))
    for content in numbered(5000):
        log.add(content)
    together.wait_until_caught_up(30)
    apart.wait_until_caught_up(30)
    assert contents(plain) == readers[0].got == readers[1].got == alone.got == numbered(5000)


def test_one_reader_on_several_logs(manager):
    got = []
    for name in "abc":
        log = manager.open_log(name)
        log.add(name.encode() * 4096)
        log.register_reader(named(), got.append).wait_until_caught_up(30)
    assert contents(got) == [b"a" * 4096, b"b" * 4096, b"c" * 4096]


def test_now_is_after_what_is_still_buffered(manager):
    log = manager.open_log("log", send_delay=600)
    for marker in (ReadMarker.from_now(), ReadMarker.from_identifier_or_now("m")):
        log.add(b"old")
        with log.register_reader(marker, (reader := Collector())) as subscription:
            log.add(b"new")
            subscription.wait_until_caught_up(30)
        assert reader.got == [b"new"]
    log.add(b"while away")
    log.drain(marker, reader)
    assert reader.got == [b"new", b"while away"]


def test_a_clean_close_inside_a_frame_repeats_nothing(location):
    readers = [Collector(), Collector(), BatchCollector()]
    for stop_at in (b"3", b"4", b"70", b"99"):
        with LogManager(location) as manager:
            log = manager.open_log("log")
            if stop_at == b"3":
                log.add_many(numbered(100)).result()

            def stop(message, stop_at=stop_at):
                if message.content == stop_at:
                    manager.close()

            log.register_reader(named(), stop, *readers).wait(30)
        assert [reader.got for reader in readers] == [numbered(int(stop_at) + 1)] * 3


def test_update_state_comes_before_each_save(manager):
    log = manager.open_log("log", read_batch_size=10)
    log.add_many(numbered(35)).result()
    lags = []

    class Reader(Collector):
        def update_state(self):
            lags.append(len(self.got) - (35 - log.status().markers["m"].lag))

    log.register_reader(named(), Reader()).wait_until_caught_up(30)
    assert sum(lags) == 35
    assert all(0 < unsaved <= 10 for unsaved in lags)


def test_a_failing_update_state_holds_the_marker(log):
    mended = threading.Event()

    class Reader(Collector):
        def update_state(self):
            assert mended.is_set(), "cannot commit"

    log.add(b"a")
    subscription = log.register_reader(named(), (reader := Reader()))
    wait_for(lambda: "cannot commit" in (log.status().markers["m"].last_error or ""))
    assert log.status().markers["m"].lag == 1
    mended.set()
    subscription.wait_until_caught_up(30)
    assert (reader.got, log.status().markers["m"].last_error) == ([b"a"], None)


def test_only_the_reader_that_failed_gets_the_message_again(log, caplog):
    before, flaky, after, batches = Collector(), [], Collector(), BatchCollector()
    log.add_many(numbered(5))
    readers = [before, failing_once_at(b"2", flaky), after, batches]
    log.register_readers(named(), readers).wait_until_caught_up(30)
    assert flaky == [b"0", b"1", b"2", b"2", b"3", b"4"]
    assert before.got == after.got == batches.got == numbered(5)
    assert "ValueError: once" in caplog.text


def test_a_failing_message_holds_its_lane_and_shows_in_status(manager):
    log, got = manager.open_log("log", buckets=2), []

    def read(message):
        if message.content == b"2":
            raise ValueError("é" * 500)
        got.append(message)

    log.add_many(numbered(6))
    with log.register_reader(named(), read) as subscription:
        wait_for(lambda: log.status().markers["m"].attempts >= 3 and len(got) == 4)
        with pytest.raises(TimeoutError):
            subscription.wait_until_caught_up(0.05)
    marker = log.status().markers["m"]
    assert (marker.lag + marker.waiting, marker.owners, marker.last_error[:14]) == (
        2,
        (),
        "ValueError: éé",
    )
    assert drained(log) == [b"2", b"4"]
    assert log.status().markers["m"].last_error is None


@pytest.mark.parametrize("concurrency", [1, 3])
def test_concurrency_is_reached_and_not_passed(manager, concurrency):
    log = manager.open_log("log", buckets=6)
    running, seen, together = [], [], threading.Barrier(concurrency, timeout=30)

    def read(message):
        running.append(message.bucket)
        seen.append(list(running))
        together.wait()
        running.remove(message.bucket)

    log.add_many(numbered(6))
    log.register_reader(named(), read, concurrency=concurrency).wait_until_caught_up(60)
    assert max(map(len, seen)) == concurrency


def test_a_long_backlog_does_not_starve_other_lanes(manager):
    log, buckets = manager.open_log("log", buckets=2), set()
    log.add_many(numbered(100_000))
    log.register_reader(named(), lambda m: (buckets.add(m.bucket), time.sleep(0.01)))
    wait_for(lambda: len(buckets) == 2 and log.status().markers["m"].lag < 100_000)


def test_unregistering(log):
    first, second = [], Collector()
    subscription = log.register_reader(named(), first.append, second)
    log.add(b"a")
    subscription.wait_until_caught_up(30)
    assert log.unregister_reader(first.append)
    assert not log.unregister_reader(first.append)
    log.add(b"b")
    subscription.wait_until_caught_up(30)
    assert log.unregister_reader(second)
    subscription.wait(0)
    log.add(b"c")
    assert (contents(first), second.got, drained(log)) == ([b"a"], [b"a", b"b"], [b"c"])


def test_a_reader_may_unregister_itself(log):
    def once(message):
        log.unregister_reader(once)

    log.add_many(numbered(3))
    log.register_reader(named(), once).wait(30)
    assert drained(log) == [b"1", b"2"]


def test_an_identifier_that_runs_is_joined(log, caplog):
    log.add(b"a")
    first = log.register_reader(named(), id)
    first.wait_until_caught_up(30)
    with pytest.raises(kvlog.IncompatibleMarkerError):
        log.register_reader(named(), print, concurrency=2)
    with pytest.raises(kvlog.IncompatibleMarkerError):
        drained(log)
    log.register_reader(named(), (late := Collector()))
    log.add(b"b")
    first.wait_until_caught_up(30)
    assert late.got == [b"b"]
    assert "already runs" in caplog.text


def test_readers_that_would_never_run_are_refused(log):
    async def coroutine(message): ...

    def generator(message):
        yield

    class AsyncReader:
        async def __call__(self, message): ...

    for reader in (coroutine, AsyncReader(), generator, Collector, 5):
        with pytest.raises(TypeError):
            log.register_reader(named(), reader)
    log.add(b"a")
    with pytest.raises(TypeError, match="aio"):
        log.register_reader(named(), lambda message: coroutine(message)).wait(30)
    assert drained(log) == [b"a"]


def test_an_error_that_stops_a_subscription_reaches_close(log):
    def leave(message):
        raise SystemExit(3)

    log.add(b"a")
    subscription = log.register_reader(named(), leave)
    wait_for(lambda: log.status().markers["m"].last_error)
    with pytest.raises(SystemExit):
        subscription.close()
    with pytest.raises(SystemExit):
        subscription.wait_until_caught_up()
    subscription.close()


def test_a_callback_cannot_wait_for_itself(log):
    errors, subscriptions = [], []

    def read(message):
        with pytest.raises(kvlog.ConfigError) as caught:
            subscriptions[0].wait_until_caught_up()
        errors.append(caught.value)

    subscriptions.append(log.register_reader(named(), read))
    log.add(b"a")
    subscriptions[0].wait_until_caught_up(30)
    assert len(errors) == 1


def test_close_reports_a_stuck_callback(manager):
    log, stuck, free = manager.open_log("log"), threading.Event(), threading.Event()
    log.add(b"a")
    log.register_reader(named(), lambda m: (stuck.set(), free.wait()))
    stuck.wait()
    log.add(b"b")
    with pytest.raises(TimeoutError, match="stuck in log 'log', partition 0"):
        log.close(timeout=0.1)
    log.close()
    free.set()
    assert drained(manager.open_log("log")) == [b"b"]


def test_close_from_many_threads_waits_for_callbacks(manager):
    log, other = manager.open_log("log"), manager.open_log("other")
    started = threading.Event()

    def forward(message):
        started.set()
        wait_for(lambda: "closed" in repr(manager))
        forwarded.append(other.add(message.content).result())

    forwarded = []
    log.add(b"a")
    log.register_reader(named(), forward)
    started.wait()
    closers = [threading.Thread(target=manager.close) for _ in range(3)]
    for closer in closers:
        closer.start()
    manager.close()
    assert contents(forwarded) == [b"a"]
    for closer in closers:
        closer.join()


def test_read_partitions_limit_every_kind_of_reading(manager, location):
    log = manager.open_log("log", partitions=3, buckets=2)
    log.add_many(numbered(300)).result()
    with LogManager(location, read_partitions=[0, 2]) as limited:
        part, got = limited.open_log("log"), []
        part.register_reader(named(), got.append).wait_until_caught_up(30)
        assert set(got) == set(part.read()) == {m for m in log.read() if m.partition != 1}
    assert len(drained(log)) == 100
    with LogManager(location, read_partitions=[3]) as wrong, pytest.raises(kvlog.ConfigError):
        wrong.open_log("log").read()


def test_what_came_before_a_stuck_message_does_not_come_again(manager):
    log, stuck, free = manager.open_log("log"), threading.Event(), threading.Event()
    log.add_many(numbered(100))
    log.register_reader(named(), lambda m: m.content == b"50" and (stuck.set(), free.wait()))
    stuck.wait()
    with pytest.raises(TimeoutError, match="stuck"):
        log.close(timeout=0.05)
    assert manager.open_log("log").status().markers["m"].lag == 50
    free.set()


def test_a_stuck_reader_with_state_keeps_its_marker_at_its_last_save(manager):
    log, stuck, free = manager.open_log("log"), threading.Event(), threading.Event()

    class Reader(Collector):
        def read(self, message):
            super().read(message)
            if message.content == b"50":
                stuck.set()
                free.wait()

    log.add_many(numbered(100))
    log.register_reader(named(), (reader := Reader()))
    stuck.wait()
    with pytest.raises(TimeoutError, match="stuck"):
        log.close(timeout=0.05)
    free.set()
    assert len(drained(manager.open_log("log"))) == 100 - max(reader.saved, default=0)


@pytest.mark.parametrize("count", [1, 3])
def test_each_delivery_gets_a_fresh_value(manager, count):
    log, seen = manager.open_log("log", codec=kvlog.JsonCodec()), []

    class Changing:
        failed = False

        def read(self, message):
            seen.append(list(message.value))
            message.value.append("changed")
            assert message.value == ["changed"]
            if not self.failed:
                self.failed = True
                raise ValueError("once")

    class ChangingBatches(Changing):
        def read_batch(self, messages):
            self.read(*messages)

    log.add([])
    readers = [ChangingBatches(), Changing(), Changing()][-count:]
    log.register_readers(named(), readers).wait_until_caught_up(30)
    assert seen == [[]] * 2 * count


def test_a_stopped_subscription_shows_in_status(log, monkeypatch):
    def broken(name):
        raise RuntimeError("no members")

    log.add(b"a")
    subscriptions = [
        log.register_reader(named(), id),
        log.register_reader(ReadMarker.from_start(), lambda message: sys.exit("gone")),
    ]
    subscriptions[0].wait_until_caught_up(30)
    with monkeypatch.context() as patch:
        patch.setattr(store_of(log).markers, "members", broken)
        for subscription in subscriptions:
            with pytest.raises((RuntimeError, SystemExit)):
                subscription.wait(30)
    assert log.status().stopped == ("RuntimeError: no members", "SystemExit: gone")
    assert store_of(log).markers.load("m")[0].progress.error == "RuntimeError: no members"


def test_a_marker_past_the_end_starts_again_with_a_warning(caplog):
    with LogManager("memory://") as manager:
        log, got = manager.open_log("log", delete_when_read=True), []
        store_of(log).markers.create("m", [Progress(position=100)])
        log.add_many(numbered(10)).result()
        assert (log.trim().messages, log.status().markers["m"].lag) == (0, 10)
        log.register_reader(named(), got.append).wait_until_caught_up(30)
    assert contents(got) == numbered(10)
    assert "past the lane's end" in caplog.text
