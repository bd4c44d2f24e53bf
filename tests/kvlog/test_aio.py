"""Writing, replaying and closing from asyncio. Readers are in test_aio_readers.py."""

import asyncio
import dataclasses
import datetime
import gc
import inspect
import sqlite3
import threading

import psycopg
import pytest

import kvlog
from kvlog import ConfigError, JsonCodec, LogClosedError, LogNotFoundError, StoreError, aio
from kvlog.aio import writing
from tests.support.aio import Gate, in_loop, new_threads, replayed, until
from tests.support.logs import contents, named, numbered
from tests.support.postgres import postgres  # noqa: F401
from tests.support.processes import run
from tests.support.stores import store_of

MIB = bytes(2**20)
both_modes = pytest.mark.parametrize("delay", [0, 3600])


@dataclasses.dataclass
class Order:
    cents: int


def start(coroutines):
    return [asyncio.create_task(coroutine) for coroutine in coroutines]


def stored(path):
    with kvlog.LogManager(path) as manager:
        return contents(manager.open_log("a").read())


@pytest.mark.parametrize(
    "name", ["LogManager", "Log", "Consumer", "Subscription", "Transaction", "Outbox"]
)
def test_it_mirrors_the_threaded_api(name):
    def shape(kind):
        return {
            name: list(inspect.signature(member).parameters) if callable(member) else None
            for name, member in inspect.getmembers(kind)
            if not name.startswith("_")
        }

    assert shape(getattr(aio, name)) == shape(getattr(kvlog, name))


def test_it_loads_on_first_use():
    run("import kvlog\nassert 'asyncio' not in sys.modules\nkvlog.aio.LogManager")


@in_loop
async def test_a_tour(location):
    async with aio.LogManager(location, sender_id="shop") as manager:
        log = await manager.open_log("a", codec=JsonCodec(Order), partitions=2)
        assert log is await manager.open_log("a")
        first = await log.add(Order(1), "k", headers={"h": "v"})
        assert (first.value, first.key, first.headers) == (Order(1), b"k", {"h": "v"})
        assert await log.add_many([Order(2), Order(3)], "k") == 2
        async with log.transaction("k") as transaction:
            transaction.add(Order(4))
        await log.flush()
        messages = [message async for message in log.read()]
        assert (messages[0], [m.value.cents for m in messages]) == (first, [1, 2, 3, 4])
        assert [m async for batch in log.read_batches() for m in batch] == messages
        assert [m async for m in log.read(until=first.timestamp)] == []
        assert await log.drain(named(), lambda message: None) == 4
        await log.reset_marker("m", "start")
        assert (await log.status()).markers["m"].lag == 4
        await log.delete_marker("m")
        assert await log.marker_names() == []
        await log.configure(ttl=datetime.timedelta(days=1))
        assert (await log.trim()).messages == 0
        assert await manager.log_names() == ["a"]
        await manager.delete_log("a")
        with pytest.raises(LogNotFoundError):
            await manager.open_log("a", create=False)
        with pytest.raises(LogClosedError):
            await log.add(Order(5))
    with pytest.raises(LogClosedError):
        await manager.log_names()


@in_loop
async def test_the_store_is_never_touched_on_the_loop(location, monkeypatch):
    touched = []

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: (touched.append(threading.get_ident()), real(*a, **k))[1]
        )

    spy(kvlog.manager, "open_store")
    async with aio.LogManager(location) as manager:
        log = await manager.open_log("a", send_delay=0)
        for name in "write", "confirm", "cursor", "lane_info", "close":
            spy(store_of(log), name)
        await log.add(b"a")
        await log.add_many(iter([b"b"]))
        await replayed(log)
        await (await log.register_reader(named(), id)).wait_until_caught_up()
    assert len(touched) > 5
    assert threading.get_ident() not in touched


@both_modes
@in_loop
async def test_concurrent_adds_share_a_commit_and_keep_their_order(tmp_path, delay):
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a", send_delay=delay)
        with Gate(log) as gate:
            gate.open()
            messages = await asyncio.gather(*map(log.add, numbered(500)))
        assert contents(messages) == await replayed(log) == numbered(500)
        assert gate.appends == 1


@both_modes
@in_loop
async def test_a_full_buffer_stops_neither_the_loop_nor_the_order(tmp_path, delay):
    items = [item + MIB * (n % 2) for n, item in enumerate(numbered(50))]

    async def transact():
        async with log.transaction() as transaction:
            transaction.add(b"whole")

    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a", send_delay=delay)
        with Gate(log) as gate:
            tasks = start([*map(log.add, items), transact(), log.add_many([b"m"]), log.add(b"z")])
            flush = asyncio.create_task(log.flush())
            await until(lambda: gate.appends)
            assert (await log.status()).messages == 0
            assert not any(task.done() for task in [*tasks, flush])
        await flush
        assert (await log.status()).messages == 53
        await asyncio.gather(*tasks)
        assert await replayed(log) == [*items, b"whole", b"m", b"z"]


@both_modes
@in_loop
async def test_cancelled_adds_and_a_cancelled_close_lose_nothing(tmp_path, delay):
    items = [item + MIB for item in numbered(20)]
    threads = new_threads()
    manager = aio.LogManager(tmp_path)
    log = await manager.open_log("a", send_delay=delay)
    with Gate(log) as gate:
        tasks = start([*map(log.add, items), manager.close()])
        await until(lambda: gate.appends)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    await until(lambda: not threads())
    assert stored(tmp_path) == items


@in_loop
async def test_cancelled_adds_cannot_pile_up_without_bound(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writing, "MAX_ABANDONED_BYTES", 2 * 2**20)
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        with Gate(log):
            tasks = start(log.add(MIB) for _ in range(30))
            await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        refused = caplog.text.count("a cancelled add failed")
        assert refused >= 10
        assert len(await replayed(log)) == 30 - refused


def test_the_exit_stores_adds_that_the_ending_loop_cancelled(tmp_path):
    code = """
        import asyncio, kvlog
        async def main():
            log = await kvlog.aio.LogManager(sys.argv[1]).open_log("a", send_delay=3600)
            main.tasks = [asyncio.create_task(log.add(bytes(2**20))) for _ in range(30)]
            await asyncio.sleep(0)
        asyncio.run(main())
    """
    assert run(code, tmp_path).stderr == ""
    assert len(stored(tmp_path)) == 30


@in_loop
async def test_an_error_reaches_the_add_or_else_the_next_flush_or_close(tmp_path):
    manager = aio.LogManager(tmp_path)
    log = await manager.open_log("a")
    with Gate(log, error=StoreError("no disk")) as gate:
        gate.open()
        for failing in log.add(b"a"), log.add_many([b"a"]), log.add_many(iter([b"a"])):
            with pytest.raises(StoreError, match="no disk"):
                await failing
        await log.flush()
        for report in log.flush, manager.close:
            cancelled = start([log.add(b"b"), log.flush() if report == log.flush else log.close()])
            await asyncio.sleep(0)
            for task in cancelled:
                task.cancel()
            with pytest.raises(StoreError, match="no disk"):
                await report()


@both_modes
@in_loop
async def test_add_many_stores_each_item_of_a_slow_source_as_it_comes(tmp_path, delay):
    async def source():
        for n, item in enumerate(numbered(3), 1):
            yield item
            await until(lambda n=n: log._log.status().messages == n)
        raise OSError("the source broke")

    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a", send_delay=delay)
        with pytest.raises(OSError, match="had accepted 3"):
            await log.add_many(source())
        assert await log.add_many(item for item in numbered(20_000, 3)) == 20_000
        assert [await log.add_many(nothing) for nothing in ([], iter([]))] == [0, 0]
        assert await replayed(log) == numbered(20_003)


@in_loop
async def test_a_transaction_that_raises_stores_nothing(tmp_path):
    async def fail():
        async with log.transaction() as transaction:
            transaction.add(b"a")
            raise KeyError

    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        with pytest.raises(KeyError):
            await fail()
        assert await replayed(log) == []


@in_loop
async def test_a_cancelled_step_of_a_replay_skips_nothing(tmp_path):
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        await log.add_many(numbered(10_000))
        replay, got, cancelled = log.read(), [], 0
        while len(got) < 10_000:
            try:
                async with asyncio.timeout(0 if cancelled < 5 and got else None):
                    got.append(await anext(replay))
            except TimeoutError:
                cancelled += 1
                got.append(await anext(replay))
        assert cancelled
        assert (contents(got), await anext(replay, None)) == (numbered(10_000), None)


@in_loop
async def test_bad_input(tmp_path):
    with pytest.raises(ConfigError, match="unknown kind"):
        await aio.LogManager("ftp://x").log_names()
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        for bad in log.add("text"), log.add_many(b"ab"), log.add_many(3), log.add(b"", key=3):
            with pytest.raises(TypeError):
                await bad
        with pytest.raises(TypeError):
            log.read(object())
    async with aio.LogManager(tmp_path, read_only=True) as manager:
        log = await manager.open_log("a")
        with pytest.raises(ConfigError, match="read-only"):
            await log.add(b"a")


@in_loop
async def test_a_cancelled_opening_leaves_nothing_open(location):
    async def use():
        async with aio.LogManager(location):
            await asyncio.Event().wait()

    gc.collect()
    threads = new_threads()
    [task] = start([use()])
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: not threads())


def test_one_manager_serves_several_loops_and_a_forked_child(tmp_path):
    code = """
        import asyncio, kvlog
        manager = kvlog.aio.LogManager(sys.argv[1])
        log = asyncio.run(manager.open_log("a"))
        asyncio.run(log.add(b"parent"))
        child = os.fork()
        child and os.wait()
        asyncio.run(log.add(b"again" if child else b"child"))
        asyncio.run(manager.close())
    """
    run(code, tmp_path)
    assert stored(tmp_path) == [b"parent", b"child", b"again"]


@in_loop
async def test_a_plain_persistor_is_called_in_the_loops_thread(tmp_path):
    db = sqlite3.connect(":memory:")
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        staged = await log.add(b"a", persistor=kvlog.Outbox(db))
        assert db.execute("SELECT id, content FROM kvlog_outbox").fetchall() == [(staged.id, b"a")]
        with pytest.raises(TypeError, match="AsyncConnection"):
            aio.Outbox(db)
    db.close()


@in_loop
async def test_the_outbox_on_an_async_connection(tmp_path, postgres):  # noqa: F811
    connecting = psycopg.AsyncConnection.connect(postgres.new_url())
    async with await connecting as db, aio.LogManager(tmp_path) as manager:
        log, outbox = await manager.open_log("a"), aio.Outbox(db)
        assert await outbox.relay(log) == 0
        async with db.transaction(force_rollback=True):
            await log.add(b"never", persistor=outbox)
        staged = await log.add(b"a", "k", headers={"h": "v"}, persistor=outbox)
        with pytest.raises(ConfigError, match="has one open"):
            await outbox.relay(log)
        await db.commit()
        with Gate(log, error=StoreError("no disk")) as gate:
            gate.open()
            with pytest.raises(StoreError):
                await outbox.relay(log)
        assert (await outbox.relay(log), await outbox.relay(log)) == (1, 0)
        [got] = [message async for message in log.read()]
        assert (got.content, got.key, got.headers) == (b"a", b"k", {"h": "v"})
        assert (got.sender_id, got.id) == (staged.sender_id, staged.id)
        with pytest.raises(TypeError, match=r"kvlog\.aio\.Outbox"):
            kvlog.Outbox(db)
