"""Jobs in one lane: how near they come to the ideal rate, and the memory behind a stuck one."""

import asyncio
import concurrent.futures
import threading
import time

import kvlog
from benchmarks.data import check, messages
from benchmarks.harness import Case, child, peak_megabytes
from benchmarks.results import BARE, Target
from benchmarks.stores import BUFFERED
from kvlog import LogManager, ReadMarker

COUNT, SECONDS, KEYS = 5000, 0.2, 2500
THREADS, TASKS = 50, 1000
PEAK = "peak MB"
MARKER = "workers"


def _fill(run):
    contents = messages(run.scaled(COUNT))
    with LogManager(run.path) as manager:
        log = manager.open_log("bench", **BUFFERED)
        for number, content in enumerate(contents):
            log.add(content, key=str(number % KEYS))
    return contents


def on_threads(run):
    """From registering the reader until its durable marker has passed the last job."""
    contents, done = _fill(run), {}

    def job(message):
        time.sleep(SECONDS)
        done[message.offset] = message.content

    with LogManager(run.path) as manager:
        log, marker = manager.open_log("bench"), ReadMarker.from_identifier_or_start(MARKER)
        with run.timed():
            log.register_reader(
                marker, job, order="key", concurrency=THREADS
            ).wait_until_caught_up()
    check([done[offset] for offset in sorted(done)], contents)
    return len(contents) / run.seconds


def bare_threads(run):
    count = run.scaled(COUNT) // 5
    with run.timed(), concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        pool.map(time.sleep, [SECONDS] * count)
    return count / run.seconds


def on_a_loop(run):
    contents, done = _fill(run), {}

    async def job(message):
        await asyncio.sleep(SECONDS)
        done[message.offset] = message.content

    async def main():
        async with kvlog.aio.LogManager(run.path) as manager:
            log, marker = (
                await manager.open_log("bench"),
                ReadMarker.from_identifier_or_start(MARKER),
            )
            with run.timed():
                workers = await log.register_reader(marker, job, order="key", concurrency=TASKS)
                await workers.wait_until_caught_up()

    asyncio.run(main())
    check([done[offset] for offset in sorted(done)], contents)
    return len(contents) / run.seconds


def bare_loop(run):
    count = run.scaled(COUNT)

    async def main():
        slots = asyncio.Semaphore(TASKS)

        async def job():
            async with slots:
                await asyncio.sleep(SECONDS)

        with run.timed():
            await asyncio.gather(*(job() for _ in range(count)))

    asyncio.run(main())
    return count / run.seconds


def behind_a_stuck_job(count, size):
    """In a new process. Every other message has the key of the first, whose job does not end."""

    def contender(run):
        with LogManager(run.path) as manager:
            log, content = manager.open_log("bench", durable=False, **BUFFERED), bytes(size)
            for number in range(run.scaled(count)):
                log.add(content, key=str(number) if number % 2 else "stuck")
        with child(_get_stuck, run.path) as pipe:
            peak, done = pipe.recv()
        check(done, range(1, 2 * len(done), 2))  # those of the other keys, as far as it went
        return {PEAK: peak}

    return contender


def _get_stuck(pipe, path):
    free, done = threading.Event(), []

    def job(message):
        if message.offset == 0:
            free.wait()
        done.append(message.offset)

    with LogManager(path) as manager:
        log, marker = manager.open_log("bench"), ReadMarker.from_identifier_or_start(MARKER)
        log.register_reader(marker, job, order="key", concurrency=THREADS)
        before = None
        while not done or len(done) != before:  # until it has gone as far as it will
            before = len(done)
            time.sleep(0.5)
        pipe.send((peak_megabytes(), sorted(done)))
        free.set()


CASES = [
    Case(
        "jobs",
        f"5,000 jobs of 200 ms in one lane, {THREADS} at once on threads",
        {"kvlog": on_threads, BARE: bare_threads},
        [Target(0.9 * THREADS / SECONDS)],
        most_rounds=1,
    ),
    Case(
        "jobs-asyncio",
        f"5,000 jobs of 200 ms in one lane, {TASKS:,} at once with asyncio",
        {"kvlog": on_a_loop, BARE: bare_loop},
        [Target(0.8 * TASKS / SECONDS)],
    ),
    Case(
        "jobs-stuck",
        "Memory behind one stuck job",
        {
            "kvlog, 20,000 of 1 kB": behind_a_stuck_job(20_000, 1000),
            "kvlog, 400,000 of 1 kB": behind_a_stuck_job(400_000, 1000),
            "kvlog, 2,000 of 100 kB": behind_a_stuck_job(2000, 100_000),
            "kvlog, 8,000 of 100 kB": behind_a_stuck_job(8000, 100_000),
        },
        [
            Target(1.1, ("kvlog, 20,000 of 1 kB",), "kvlog, 400,000 of 1 kB", PEAK, under=True),
            Target(1.1, ("kvlog, 2,000 of 100 kB",), "kvlog, 8,000 of 100 kB", PEAK, under=True),
        ],
        most_rounds=1,
    ),
]
