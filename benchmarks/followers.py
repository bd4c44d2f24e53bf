"""Consumers on an event loop that each follow one key of a busy log, as browsers' streams do."""

import asyncio
import contextlib
import time

import kvlog
from benchmarks.data import check, messages
from benchmarks.harness import child, start_together
from benchmarks.stores import KvlogPartitioned

CORE = "% of a core"
DELIVERED = 200
"""Messages a second to all the consumers together, whatever their number and the traffic."""
OTHER_KEYS = 10_000


def following(consumers, rate, seconds):
    """The CPU time of the consumers' process, while this one adds `rate` messages a second."""

    def contender(run):
        contents, step = messages(int(rate * run.shortened(seconds))), rate // DELIVERED
        wanted = {f"followed-{n}": [] for n in range(run.scaled(consumers))}
        keys = [f"other-{n % OTHER_KEYS}" for n in range(len(contents))]
        for turn, at in enumerate(range(step - 1, len(contents), step)):
            keys[at] = f"followed-{turn % len(wanted)}"
            wanted[keys[at]].append(contents[at])
        with (
            KvlogPartitioned(run.path, True) as store,
            child(_follow, run.path, list(wanted), len(contents) // step) as pipe,
        ):
            start = start_together(run, [pipe])
            for number, (key, content) in enumerate(zip(keys, contents, strict=True)):
                if (early := start + number / rate - time.monotonic()) > 0:
                    time.sleep(early)
                store.log.add(content, key)
            got, used = pipe.recv()
        check(got, wanted.values())
        return {CORE: 100 * used / run.shortened(seconds)}

    return contender


def _follow(pipe, path, keys, count):
    asyncio.run(_streams(pipe, path, keys, count))


async def _streams(pipe, path, keys, count):
    got, finished = [[] for _ in keys], asyncio.Event()

    async def stream(consumer, contents):
        nonlocal count
        async for message in consumer:
            contents.append(message.content)
            if not (count := count - 1):
                finished.set()

    async with kvlog.aio.LogManager(path) as manager, asyncio.TaskGroup() as group:
        log = await manager.open_log("bench")
        marker = kvlog.ReadMarker.from_cursor(await log.cursor("start"))
        consumers = [await log.consumer(marker, key=key) for key in keys]
        for consumer in consumers:  # so that looking for stored messages is not timed
            check(await consumer.poll(timeout=0), [])
        tasks = [group.create_task(stream(*pair)) for pair in zip(consumers, got, strict=True)]
        await asyncio.sleep(0.2)
        pipe.send("ready")
        await asyncio.to_thread(pipe.recv)
        before = time.process_time()
        with contextlib.suppress(TimeoutError):  # the check names what is missing
            await asyncio.wait_for(finished.wait(), 60)
        pipe.send((got, time.process_time() - before))
        for task in tasks:
            task.cancel()
