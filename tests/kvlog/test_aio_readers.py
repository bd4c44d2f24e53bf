import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvlog
from kvlog import ConfigError, aio, dead_letter_log
from tests.support.aio import in_loop, new_threads, replayed, until
from tests.support.logs import contents, drained, named, numbered
from tests.support.processes import run


class Reader:
    """Keeps what it has finished. It waits at the message `stall` until `go_on` is set."""

    def __init__(self, stall=None):
        self.got, self.saved, self.stall = [], [], stall
        self.stalled, self.go_on, self.cancelled = asyncio.Event(), asyncio.Event(), False

    async def read(self, message):
        if message.content == self.stall:
            self.stalled.set()
            try:
                await self.go_on.wait()
            except asyncio.CancelledError:
                self.cancelled = True
                raise
        self.got.append(message.content)

    async def update_state(self):
        await asyncio.sleep(0)
        self.saved = list(self.got)


class BatchReader(Reader):
    async def read_batch(self, messages):
        for message in messages:
            await self.read(message)


async def filled(manager, count=5, **options):
    log = await manager.open_log("a", **options)
    await log.add_many(numbered(count))
    return log


def unread(path):
    with kvlog.LogManager(path) as manager:
        return drained(manager.open_log("a"))


@in_loop
async def test_every_kind_of_reader_runs_on_the_loop_in_the_registering_context(location):
    request = contextvars.ContextVar("request")
    request.set("mine")
    single, batched, queue, places = Reader(), BatchReader(), asyncio.Queue(), set()

    async def note(message):
        places.add((threading.get_ident(), request.get()))

    async with aio.LogManager(location) as manager:
        log = await filled(manager)
        readers = single, batched, queue.put_nowait, lambda message: note(message)
        async with await log.register_reader(named(), *readers) as subscription:
            await log.add(b"5")
            await subscription.wait_until_caught_up(30)
        assert single.saved == batched.saved == numbered(6)
        assert (queue.qsize(), places) == (6, {(threading.get_ident(), "mine")})
        assert await log.drain(named(), note) == 0


@in_loop
async def test_concurrency_runs_lanes_side_by_side(tmp_path):
    meeting = asyncio.Barrier(3)
    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager, 6, buckets=3)
        subscription = await log.register_reader(named(), lambda _: meeting.wait(), concurrency=3)
        await subscription.wait_until_caught_up(30)


@in_loop
async def test_a_callback_that_never_suspends_lets_other_tasks_run(tmp_path):
    def spin(message):
        if not got:
            asyncio.get_running_loop().call_soon(lambda: turns.append(len(got)))
        got.append(sum(range(1000)))

    got, turns = [], []
    async with aio.LogManager(tmp_path) as manager:
        await (await filled(manager, 4000)).drain(named(), spin)
    assert turns[0] < len(got) == 4000


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, StopAsyncIteration])
@in_loop
async def test_a_failure_is_retried_then_buried_and_can_be_redriven(tmp_path, error):
    got, broken = [], True

    async def read(message):
        got.append(message.content)
        if message.content == b"1" and broken:
            raise error

    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager, 3)
        subscription = await log.register_reader(named(), read, max_attempts=2)
        await subscription.wait_until_caught_up(30)
        assert await replayed(await manager.open_log(dead_letter_log("a", "m"))) == [b"1"]
        broken = False
        assert await log.redrive("m") == 1
        await subscription.wait_until_caught_up(30)
    assert got == [b"0", b"1", b"1", b"2", b"1"]


@in_loop
async def test_system_exit_stops_the_subscription_and_reaches_its_waiter(tmp_path):
    async def read(message):
        raise SystemExit(3)

    async with aio.LogManager(tmp_path) as manager:
        subscription = await (await filled(manager)).register_reader(named(), read)
        with pytest.raises(SystemExit):
            await subscription.wait(30)
    assert unread(tmp_path) == numbered(5)


@pytest.mark.parametrize("what", ["subscription", "log", "manager", "reader"])
@pytest.mark.parametrize("in_child_task", [False, True])
@in_loop
async def test_closing_from_a_callback(tmp_path, what, in_child_task):
    got, registered = [], asyncio.Event()

    async def read(message):
        await registered.wait()
        if message.content == b"1":
            closable = {"subscription": subscription, "log": log, "manager": manager}.get(what)
            closing = closable.close() if closable else log.unregister_reader(read)
            await (asyncio.create_task(closing) if in_child_task else closing)
        got.append(message.content)

    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager)
        subscription = await log.register_reader(named(), read)
        registered.set()
        await subscription.wait(30)
    assert (got, unread(tmp_path)) == (numbered(2), numbered(3, 2))


@in_loop
async def test_a_callback_may_add_while_closing_but_not_wait_for_itself(tmp_path):
    entered, closing = asyncio.Event(), asyncio.Event()

    async def read(message):
        entered.set()
        await closing.wait()
        for wait in subscription.wait, subscription.wait_until_caught_up:
            with pytest.raises(ConfigError, match="its own subscription"):
                await wait()
        await log.add(b"echo")

    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager, 1)
        subscription = await log.register_reader(named(), read)
        await entered.wait()
        closing.set()
    assert unread(tmp_path) == [b"echo"]


@in_loop
async def test_a_cancelled_close_lets_the_callback_finish(tmp_path):
    reader = Reader(stall=b"2")
    threads = new_threads()
    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager)
        await log.register_reader(named(), reader)
        await reader.stalled.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(log.close(), 0.05)
        with pytest.raises(TimeoutError, match="earlier close"):
            await log.close(0.01)
        reader.go_on.set()
    await until(lambda: not threads())
    assert (reader.saved, unread(tmp_path)) == (numbered(3), numbered(2, 3))


@in_loop
async def test_a_close_that_times_out_cancels_the_callback_and_keeps_its_message(tmp_path):
    reader = Reader(stall=b"0")
    threads = new_threads()
    manager = aio.LogManager(tmp_path)
    await (await filled(manager)).register_reader(named(), reader)
    await reader.stalled.wait()
    with pytest.raises(TimeoutError, match="stuck"):
        await manager.close(0.05)
    await until(lambda: reader.cancelled and not threads())
    assert unread(tmp_path) == numbered(5)


@in_loop
async def test_waits_use_no_executor_and_leave_no_thread(tmp_path):
    executor = ThreadPoolExecutor(1)
    executor.shutdown()  # any use of it would raise
    asyncio.get_running_loop().set_default_executor(executor)
    reader = Reader(stall=b"0")
    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager)
        subscription = await log.register_reader(named(), reader)
        await reader.stalled.wait()
        threads = new_threads()
        with pytest.raises(TimeoutError, match="5 messages behind"):
            await subscription.wait_until_caught_up(0.01)
        with pytest.raises(TimeoutError, match="still running"):
            await subscription.wait(0.01)
        kinds = [subscription.wait, subscription.wait_until_caught_up] * 200
        waits = [asyncio.create_task(wait()) for wait in kinds]
        assert (await asyncio.create_task(log.status())).messages == 5
        assert len(threads()) < 20
        for wait in waits:
            wait.cancel()
        await until(lambda: {thread.name for thread in threads()} <= {"kvlog-reader"})
        reader.go_on.set()
        await subscription.wait_until_caught_up(30)


@in_loop
async def test_a_cancelled_registration_leaves_no_reader(tmp_path):
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        opened = log._handle.use()
        entered, go_on, subscribe = threading.Event(), threading.Event(), opened.subscribe
        opened.subscribe = lambda *args: (entered.set(), go_on.wait(), subscribe(*args))[2]
        threads = new_threads()
        registering = asyncio.create_task(log.register_reader(named(), print))
        await until(entered.is_set)
        registering.cancel()
        go_on.set()
        await until(lambda: not threads() and len(asyncio.all_tasks()) == 1)
        assert not await log.unregister_reader(print)


@in_loop
async def test_drain_lets_errors_and_cancellation_through_and_saves_what_was_done(tmp_path):
    async def fail(message):
        if message.content == b"1":
            raise KeyError("mine")

    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager)
        with pytest.raises(KeyError, match="mine"):
            await log.drain(named(), fail)
        reader = Reader(stall=b"3")
        draining = asyncio.create_task(log.drain(named(), reader))
        await reader.stalled.wait()
        draining.cancel()
        await asyncio.wait([draining])
        assert (draining.cancelled(), reader.cancelled, reader.saved) == (True, True, [b"1", b"2"])
        rest = []
        assert await log.drain(named(), rest.append) == 2
        assert contents(rest) == [b"3", b"4"]


@pytest.mark.parametrize(("kind", "done"), [(Reader, 2), (BatchReader, 0)])
def test_a_loop_that_ends_stops_its_readers_before_the_unfinished_message(
    tmp_path, caplog, kind, done
):
    manager = aio.LogManager(tmp_path)

    async def main():
        reader = kind(stall=b"2")
        await (await filled(manager)).register_reader(named(), reader, max_attempts=1)
        await reader.stalled.wait()

    asyncio.run(main())
    assert unread(tmp_path) == numbered(5)[done:]
    assert (asyncio.run(manager.log_names()), caplog.text) == (["a"], "")
    asyncio.run(manager.close())


@pytest.mark.parametrize("ending", ["pass", "loop.close()"])
@pytest.mark.parametrize("order", ["lane", "none"])
def test_a_loop_that_just_stops_does_not_hold_up_the_exit(tmp_path, ending, order):
    code = f"""
        import asyncio, kvlog, kvlog.runtime.manager_handle
        kvlog.runtime.manager_handle.EXIT_WAIT = 1000
        async def main():
            log = await kvlog.aio.LogManager(sys.argv[1]).open_log("a")
            await log.add_many([b"0", b"1", b"2"])
            stalled = asyncio.Event()
            async def read(message):
                if message.content == b"1":
                    stalled.set()
                    await asyncio.Event().wait()
            marker = ReadMarker.from_identifier_or_start("m")
            await log.register_reader(marker, read, order="{order}")
            await stalled.wait()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        {ending}
    """
    run(code, tmp_path)
    assert unread(tmp_path) == [b"1", b"2"]


def test_ctrl_c_closes_in_order(tmp_path):
    code = """
        import asyncio, kvlog
        async def read(message):
            if message.content == b"1":
                os.kill(os.getpid(), signal.SIGINT)
                await asyncio.sleep(0.2)
        async def main():
            async with kvlog.aio.LogManager(sys.argv[1]) as manager:
                log = await manager.open_log("a")
                await log.add_many([b"0", b"1", b"2"])
                worker = await log.register_reader(ReadMarker.from_identifier_or_start("m"), read)
                await worker.wait()
        asyncio.run(main())
    """
    run(code, tmp_path, status=-2)
    assert unread(tmp_path) == [b"2"]
