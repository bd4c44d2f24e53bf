"""The orders "key" and "none", on an event loop."""

import asyncio
import contextvars

import pytest

import kvlog
from kvlog import ConfigError, LogManager, Retry, aio, dead_letter_log
from tests.support.aio import in_loop, new_threads, replayed, until
from tests.support.logs import drained, named, numbered


def unread(path):
    with LogManager(path) as manager:
        return drained(manager.open_log("log"))


async def filled(manager, *names):
    """Each message's key is the first letter of its content."""
    log = await manager.open_log("log")
    await asyncio.gather(*(log.add(name, name[:1]) for name in names))
    return log


@in_loop
async def test_a_thousand_run_at_once_in_one_lane_with_no_thread_for_any(location):
    request = contextvars.ContextVar("request")
    request.set("mine")
    together, seen, threads = asyncio.Barrier(1000), set(), new_threads()

    async def read(message):
        if await together.wait() == 0:
            seen.add((request.get(), len(threads()) < 20))

    async with aio.LogManager(location) as manager:
        log = await manager.open_log("log")
        await log.add_many(numbered(2000), "same")
        subscription = await log.register_reader(named(), read, order="none", concurrency=1000)
        await subscription.wait_until_caught_up(30)
    assert seen == {("mine", True)}


@in_loop
async def test_keys_retries_and_dead_letters(tmp_path):
    started, go_on = [], asyncio.Event()

    async def read(message):
        started.append(message.content)
        if message.content == b"a1":
            await go_on.wait()
        elif message.content == b"b1":
            raise Retry(after=0)
        elif message.content == b"c1":
            raise Retry(after=3600)

    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager, b"a1", b"a2", b"b1", b"b2", b"c1", b"c2")
        await log.register_reader(named(), read, order="key", concurrency=2, max_attempts=2)
        await until(lambda: {b"b2", b"c1"} <= set(started))
        assert sorted(started) == [b"a1", b"b1", b"b1", b"b2", b"c1"]
        assert await replayed(await manager.open_log(dead_letter_log("log", "m"))) == [b"b1"]
        go_on.set()
        await until(lambda: b"a2" in started)
    with kvlog.LogManager(tmp_path) as manager:
        marker = manager.open_log("log").status().markers["m"]
    assert (marker.waiting, marker.lag) == (1, 1)


@in_loop
async def test_a_job_may_close_its_log_but_not_wait_for_its_subscription(tmp_path):
    registered = asyncio.Event()

    async def read(message):
        await registered.wait()
        with pytest.raises(ConfigError, match="its own subscription"):
            await subscription.wait()
        await manager.close()

    async with aio.LogManager(tmp_path) as manager:
        log = await filled(manager, b"a", b"b")
        subscription = await log.register_reader(named(), read, order="none")
        registered.set()
        await subscription.wait(30)
    assert unread(tmp_path) == [b"b"]


@pytest.mark.parametrize("ending", ["close times out", "loop ends"])
def test_unfinished_jobs_are_cancelled_and_come_again(tmp_path, caplog, ending):
    manager, hanging, threads = aio.LogManager(tmp_path), set(), new_threads()

    async def read(message):
        if message.content in (b"b", b"d"):
            hanging.add(message)
            try:
                await asyncio.Event().wait()
            finally:
                hanging.remove(message)

    async def main():
        log = await filled(manager, b"a", b"b", b"c", b"d", b"e")
        await log.register_reader(named(), read, order="key", concurrency=2, max_attempts=1)
        await until(lambda: len(hanging) == 2)
        if ending == "close times out":
            with pytest.raises(TimeoutError, match="stuck"):
                await manager.close(0.05)
            await until(lambda: not hanging and not threads())

    asyncio.run(main())
    assert (unread(tmp_path), caplog.text) == ([b"b", b"d", b"e"], "")
    asyncio.run(manager.close())
