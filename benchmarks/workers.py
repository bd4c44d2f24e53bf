"""What a worker process costs with many lanes, many waiting messages, or large messages."""

import array
import datetime
import random
import time

import attrs
from xxhash import xxh3_64_intdigest as digest

from benchmarks.data import check, check_interleaved, messages
from benchmarks.harness import MIB, Case, child, peak_megabytes
from benchmarks.jobs import MARKER, PEAK
from benchmarks.results import RATE, Target
from benchmarks.stores import Kvlog, KvlogBuffered
from kvlog import ReadMarker

KEYS = 10_000
BY_KEY = {"order": "key", "concurrency": 4}
CPU, RESTART = "CPU µs", "restart ms"


@attrs.frozen
class Shift:
    """A new process's work, from opening the log until its marker is saved at the end of it."""

    digests: array.array
    """Of each job's content. The contents themselves would count as the worker's memory."""
    first_job_at: float | None
    ended_at: float
    cpu_seconds: float
    peak_megabytes: float


def _shift(path, **options):
    with child(_work, path, options) as pipe:
        return pipe.recv()


def _work(pipe, path, options):
    digests, first = array.array("Q"), None

    def job(message):
        nonlocal first
        first = first or time.monotonic()
        digests.append(digest(message.content))

    before = time.process_time()
    with Kvlog(path, True) as store:
        marker = ReadMarker.from_identifier_or_start(MARKER)
        store.log.register_reader(marker, job, **options).wait_until_caught_up(timeout=120)
        ended, used = time.monotonic(), time.process_time() - before
    pipe.send(Shift(digests, first, ended, used, peak_megabytes()))


def _add_jobs(run, count, **options):
    """Returns the digests of each key's jobs."""
    contents = messages(run.scaled(count))
    with KvlogBuffered(run.path, True, **options) as store:
        store.write_pairs((str(n % KEYS), content) for n, content in enumerate(contents))
    run.settle()
    return [list(map(digest, contents[key::KEYS])) for key in range(KEYS)]


def empty_jobs(lanes, count):
    def contender(run):
        written = _add_jobs(run, count, partitions=lanes)
        shift = _shift(run.path, **BY_KEY)
        check_interleaved(shift.digests, written)
        return {CPU: 1e6 * shift.cpu_seconds / len(shift.digests)}

    return contender


def beside_waiting(waiting, count):
    """One worker comes upon the waiting messages. The next finds `count` jobs behind them."""

    def contender(run):
        later, chance = waiting and run.scaled(waiting), random.Random(0)
        with KvlogBuffered(run.path, True) as store:
            for number in range(later):
                delay = datetime.timedelta(days=chance.uniform(1, 30))
                store.log.add(b"%100d" % number, f"later-{number}", deliver_at=delay)
        before = _shift(run.path, **BY_KEY)
        check(before.digests, [])
        written = _add_jobs(run, count)
        start = time.monotonic()
        shift = _shift(run.path, **BY_KEY)
        check_interleaved(shift.digests, written)
        with Kvlog(run.path, True) as store:
            check([store.log.status().markers[MARKER].waiting], [later])
        return {
            RATE: len(shift.digests) / (shift.ended_at - shift.first_job_at),
            RESTART: 1000 * (shift.first_job_at - start),
            PEAK: max(before.peak_megabytes, shift.peak_megabytes),
        }

    return contender


def large_messages(lanes, each, size):
    def contender(run):
        written, chance = [[] for _ in range(lanes)], random.Random(0)
        with Kvlog(run.path, True, partitions=lanes) as store:
            for lane in list(range(lanes)) * each:
                content = chance.randbytes(run.scaled(size))
                store.log.add(content, partition=lane).result()
                written[lane].append(digest(content))
        shift = _shift(run.path)
        check_interleaved(shift.digests, written)
        return {PEAK: shift.peak_megabytes}

    return contender


CASES = [
    Case(
        "jobs-lanes",
        '200,000 empty jobs with `order="key"`',
        {"kvlog, 1 lane": empty_jobs(1, 200_000), "kvlog, 512 lanes": empty_jobs(512, 200_000)},
        [Target(2, ("kvlog, 1 lane",), "kvlog, 512 lanes", CPU, under=True)],
    ),
    Case(
        "jobs-waiting",
        "Empty jobs beside 1,000,000 scheduled messages",
        {
            "kvlog": beside_waiting(1_000_000, 200_000),
            "kvlog, none waiting": beside_waiting(0, 200_000),
        },
        [
            Target(200, measure=PEAK, under=True),
            Target(5000, measure=RESTART, under=True),
            Target(0.5, ("kvlog, none waiting",)),
        ],
        least_rounds=2,
    ),
    Case(
        "large-lanes",
        "Memory of a subscription over 24 lanes of 8 MiB messages",
        {"kvlog": large_messages(24, 3, 8 * MIB)},
        [Target(80, measure=PEAK, under=True)],
        most_rounds=1,
    ),
]
