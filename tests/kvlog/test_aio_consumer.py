"""Consumers, cursors and the record fields under asyncio."""

import asyncio
import datetime

import pytest

from kvlog import ConfigError, LogClosedError, LogFullError, ReadMarker, aio
from tests.support.aio import Gate, in_loop, new_threads, until
from tests.support.logs import contents, named, numbered

THEN = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC)


@in_loop
async def test_a_tour(location):
    async with aio.LogManager(location) as manager:
        log = await manager.open_log("a", partitions=2)
        start = await log.cursor("start")
        first = await log.add(b"0", headers=[("h", None)], event_time=THEN, partition=1)
        await log.add_many([b"1"], headers={"h": "v"}, partition=1)
        await log.add_many(iter([b"2"]), event_time=THEN, partition=1)
        async with log.transaction(partition=1) as transaction:
            transaction.add(b"3", headers={"h": "v"})
        tombstone = await log.delete("k", partition=1)
        await log.flush(timeout=30)
        assert (first.lane, first.offset, first.raw_headers) == (1, 0, [("h", None)])
        assert [m async for m in log.read(last=1)] == [tombstone]
        rest = [m async for m in log.read(after=start.after(first))]
        assert [(bool(m.headers), m.event_time == THEN) for m in rest[:3]] == [
            (True, False),
            (False, True),
            (True, False),
        ]
        async with log.consumer(named()) as consumer:
            assert await consumer.poll(min_messages=5) == [first, *rest]
            await consumer.commit(first)
            assert (await log.status()).markers["m"].lag == 4
            await consumer.seek(start)
            async for message in consumer:
                if message.offset == 2:
                    break
            await consumer.commit()
            assert ((await consumer.cursor).offsets, consumer.missed) == ((0, 3), 0)
        assert (await log.status()).markers["m"].lag == 2
        with pytest.raises(LogClosedError):
            await consumer.poll()
        with pytest.raises(ConfigError, match="partitions 0 to 1"):
            await log.add(b"x", partition=2)


@in_loop
async def test_cancelled_polls_take_nothing(tmp_path):
    async with aio.LogManager(tmp_path) as manager:
        log, got = await manager.open_log("a", durable=False), []
        consumer = await log.consumer(named())
        messages = aiter(consumer)
        for n in range(200):
            await log.add(b"%d" % n)
            task = asyncio.ensure_future(consumer.poll(1) if n % 2 else anext(messages))
            await asyncio.wait([task], timeout=n % 5 * 0.0002)
            if not task.cancel():
                got += task.result() if n % 2 else [task.result()]
            await asyncio.wait([task])
        got += await consumer.poll(timeout=0)
        assert contents(got) == numbered(200)


@in_loop
async def test_waiting_consumers_hold_no_thread_and_end_when_they_are_closed(tmp_path):
    async def collect(consumer):
        async for message in consumer:
            got.append(message)

    async with aio.LogManager(tmp_path) as manager:
        log, got, threads = await manager.open_log("a"), [], new_threads()
        consumers = [await log.consumer(ReadMarker.from_now()) for _ in range(50)]
        tasks = [asyncio.create_task(collect(consumer)) for consumer in consumers]
        await log.add(b"a")
        await until(lambda: len(got) == 50 and len(threads()) <= 3)
        await consumers[0].close()
        await tasks[0]
    await asyncio.gather(*tasks)


@in_loop
async def test_a_flush_raises_for_a_cancelled_add_whose_neighbour_saw_the_error(tmp_path):
    async with aio.LogManager(tmp_path) as manager:
        log = await manager.open_log("a")
        with Gate(log, LogFullError("full")) as gate:
            cancelled, awaited = (asyncio.create_task(log.add(b"a")) for _ in range(2))
            await until(lambda: gate.appends)
            cancelled.cancel()
            await asyncio.wait([cancelled])
            with pytest.raises(TimeoutError):
                await log.flush(timeout=0.01)
        with pytest.raises(LogFullError):
            await awaited
        with pytest.raises(LogFullError):
            await log.flush()
