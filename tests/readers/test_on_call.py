"""What whoever is on call sees of a failing message, and `skip`."""

import asyncio
import contextvars
import logging
import threading

import pytest

import kvlog
from kvlog import ConfigError, LogManager, Retry, aio
from kvlog_readers import hangs
from tests.support.aio import in_loop, until
from tests.support.jobs import Jobs, add_keyed, dead, lanes
from tests.support.logs import contents, drained, named
from tests.support.processes import run
from tests.support.waiting import wait_for

in_a_folder = pytest.mark.parametrize("location", ["folder"], indirect=True)


def failing_at(content):
    (jobs := Jobs()).errors[content] = [ValueError("no [recovering]")] * 1000
    return jobs


@pytest.mark.parametrize("order", ["lane", "key"])
@pytest.mark.parametrize("running", [True, False])
def test_skip_frees_what_a_failing_message_holds_up(manager, location, log, order, running):
    add_keyed(log, b"a1", b"b1", b"b2")
    with LogManager(location) as other:
        subscription = other.open_log("log").register_reader(
            named(), (jobs := failing_at(b"b1")), order=order, backoff=(0.01, 3600)
        )
        stuck = wait_for(lambda: lanes(log)[0].stuck)
        assert (lanes(log)[0].failing, lanes(log)[0].last_error) == (
            1,
            "ValueError: no [recovering]",
        )
        if not running:
            subscription.close()
        log.skip("m", 0, stuck.offset)
        [letter] = dead(manager)
        assert (letter.content, letter.headers["kvlog.offset"]) == (b"b1", "1")
        assert ("kvlog.traceback" in letter.headers, lanes(log)[0].stuck) == (running, None)
        if running:
            subscription.wait_until_caught_up(30)
    assert jobs.finished + drained(log) == [b"a1", b"b2"]
    assert (log.redrive("m"), drained(log)) == (1, [b"b1"])


@in_a_folder
def test_skip_takes_only_a_failing_message(log):
    add_keyed(log, b"a1", b"b1", b"c1")
    with pytest.raises(ValueError, match="no"):
        log.drain(named(), failing_at(b"b1"))
    refusals = {
        ("m", 0, 0): "has finished offset 0",
        ("m", 0, 2): "is not failing at offset 2",
        ("m", 0, 9): "past the end",
        ("m", 1, 1): "no lane 1",
        ("m", 0, -1): "offset must be",
        ("typo", 0, 1): "no marker",
    }
    for arguments, text in refusals.items():
        with pytest.raises(ConfigError, match=text):
            log.skip(*arguments)
    assert (log.marker_names(), drained(log)) == (["m"], [b"b1", b"c1"])


def test_a_message_that_hangs_can_be_skipped_once_its_worker_is_gone(folder):
    code = """
        import kvlog_readers.hangs
        kvlog_readers.hangs.STUCK_SECONDS = 0.05

        class Reader:
            def read(self, message):
                if message.content == b"h":
                    time.sleep(3600)

            def update_state(self): ...

        log = LogManager(sys.argv[1]).open_log("log", max_write_time=0.3)
        log.register_reader(ReadMarker.from_identifier_or_start("m"), Reader())
        while not log.status().markers["m"].lanes[0].stuck:
            time.sleep(0.01)
        try:
            log.skip("m", 0, 1)
        except IncompatibleMarkerError as error:
            print(error, flush=True)
        os._exit(0)
    """
    with LogManager(folder) as manager:
        add_keyed(log := manager.open_log("log"), b"a", b"h", b"b")
        assert "its callback is still running" in run(code, folder).stdout
        log.skip("m", 0, 1)
        assert (contents(dead(manager)), drained(log)[-1:]) == ([b"h"], [b"b"])
        assert log.status().markers["m"].lag == 0


@in_a_folder
def test_a_job_that_holds_up_nothing_is_named_but_not_stuck(log, caplog):
    add_keyed(log, b"a1", b"b1")
    with log.register_reader(named(), failing_at(b"b1"), order="none", backoff=(3600, 3600)):
        wait_for(lambda: lanes(log)[0].waiting)
    assert (lanes(log)[0].stuck, lanes(log)[0].failing) == (None, 1)
    assert "the message at lane 0, offset 1, key 'b' failed, attempt 1" in caplog.text


@in_a_folder
def test_a_callback_that_hangs_is_logged_once_with_its_stack(log, caplog, monkeypatch):
    monkeypatch.setattr(hangs, "STUCK_SECONDS", 0.05)
    add_keyed(log, b"a1")
    with Jobs(b"a1") as jobs:
        subscription = log.register_reader(named(), jobs)
        wait_for(lambda: lanes(log)[0].stuck)
        with pytest.raises(TimeoutError):
            subscription.wait_until_caught_up(0.5)
    [record] = caplog.records
    assert (record.levelno, "offset 0, key 'a' has run" in record.message) == (
        logging.WARNING,
        True,
    )
    assert "self._gates[content].wait" in record.stack_info


@in_loop
async def test_a_coroutine_that_hangs_is_logged_with_its_stack(folder, caplog, monkeypatch):
    monkeypatch.setattr(hangs, "STUCK_SECONDS", 0.05)
    free = asyncio.Event()

    async def inner():
        await free.wait()

    async with aio.LogManager(folder) as manager:
        log = await manager.open_log("log")
        await log.add(b"a")
        await log.register_reader(named(), lambda message: inner())
        await until(lambda: caplog.records)
        free.set()
    assert "await free.wait()" in caplog.records[0].stack_info


@pytest.mark.parametrize("order", ["lane", "key"])
@pytest.mark.parametrize("closed", ["subscription", "manager"])
def test_after_a_close_that_timed_out_nobody_runs_beside_the_callback(log, location, order, closed):
    add_keyed(log, b"a1", b"a2")
    first, heir = LogManager(location), Jobs()
    with Jobs(b"a1") as jobs:
        subscription = first.open_log("log").register_reader(named(), jobs, order=order)
        wait_for(lambda: jobs.running)
        with pytest.raises(TimeoutError):
            (first if closed == "manager" else subscription).close(0.05)
        next_one = log.register_reader(named(), heir, order=order)
        with pytest.raises(TimeoutError):
            next_one.wait_until_caught_up(0.7)
        assert heir.started == []
    next_one.wait_until_caught_up(30)
    assert (jobs.finished, heir.finished) == ([b"a1"], [b"a2"])
    first.close()


def test_closing_one_of_two_registrations_leaves_the_other(log):
    first, second = [], []
    one, two = (log.register_reader(named(), got.append) for got in (first, second))
    log.add(b"both")
    two.wait_until_caught_up(30)
    two.close()
    two.wait(0)
    log.add(b"one")
    one.wait_until_caught_up(30)
    assert (contents(first), contents(second)) == ([b"both", b"one"], [b"both"])
    with pytest.raises(kvlog.LogClosedError):
        two.wait_until_caught_up(30)


@in_a_folder
def test_a_registration_that_leaves_cuts_no_other_readers_pause_short(log):
    (jobs := Jobs()).errors[b"a"] = [Retry(after=3600)]
    log.register_reader(named(), jobs, order="none")
    with log.register_reader(named(), id, order="none"):
        log.add(b"a")
        wait_for(lambda: lanes(log)[0].waiting)
    log.add(b"b")
    jobs.wait_until_finished(b"b")
    assert jobs.started == [b"a", b"b"]


@in_loop
async def test_each_registration_on_a_loop_keeps_its_own_context(folder):
    name, got, subscriptions = contextvars.ContextVar("name"), [], []
    async with aio.LogManager(folder) as manager:
        log = await manager.open_log("log")
        for value in "ab":
            name.set(value)
            subscriptions.append(
                await log.register_reader(named(), lambda m: got.append(name.get()))
            )
        for subscription in subscriptions:
            await log.add(b"x")
            await subscription.wait_until_caught_up(30)
            await subscription.close()
    assert got == ["a", "b", "b"]


@in_a_folder
@pytest.mark.parametrize("order", ["lane", "key"])
def test_callbacks_run_on_concurrency_threads_however_many_lanes(manager, order):
    log, threads = manager.open_log("log", partitions=128), set()
    for partition in range(128):
        log.add(b"a", partition=partition)
    with log.register_reader(
        named(), lambda m: threads.add(threading.current_thread()), order=order
    ) as running:
        running.wait_until_caught_up(30)
    assert len(threads) == 1


def test_many_logs_with_named_readers_work_or_are_refused_under_a_low_limit(folder):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        marker, got = ReadMarker.from_identifier_or_start("m"), []
        with LogManager(sys.argv[1]) as manager:
            running = []
            try:
                for number in range(250):
                    log = manager.open_log(f"log{number}", durable=False)
                    subscription = log.register_reader(marker, got.append)
                    log.add(b"first")
                    subscription.wait_until_caught_up(30)
                    running.append((log, subscription))
            except ConfigError as error:
                assert "ulimit -n" in str(error), error
            for log, subscription in running:
                log.add(b"second").result()
                subscription.wait_until_caught_up(30)
        assert 150 <= len(running) < 250 and len(got) == 2 * len(running), (len(running), len(got))
    """
    run(code, folder)
