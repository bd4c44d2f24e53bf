"""Rates in one process. Each function returns a contender: a function of a `Run`."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.data import batched, check, check_interleaved, last_of, messages
from benchmarks.results import READS, WRITES
from benchmarks.stores import Kvlog, KvlogBuffered
from kvlog import ReadMarker, aio


def _write(run, opener, contents, durable, batch, *, timed=True):
    with opener(run.path, durable) as store:
        work = store.prepare_batches(contents, batch) if batch else store.prepare_each(contents)
        write = store.write_batches if batch else store.write_each
        if not timed:
            return write(work)
        with run.timed():
            write(work)
    return len(contents) / run.seconds


def _scan(run, opener, contents, durable):
    """The first pass compares every message, and the second is timed."""
    with opener(run.path, durable) as store:
        check(store.scan(), contents)
        with run.timed():
            last = last_of(store.scan())
    check(last, contents[-1:])
    return len(contents) / run.seconds


def write(opener, count, *, durable=False, batch=None, size=100):
    def contender(run):
        contents = messages(run.scaled(count), size)
        rate = _write(run, opener, contents, durable, batch)
        with opener(run.path, durable) as store:
            check(store.scan(), contents)
        return rate

    return contender


def scan(opener, count, *, batch=1000):
    def contender(run):
        contents = messages(run.scaled(count))
        _write(run, opener, contents, False, batch, timed=False)
        return _scan(run, opener, contents, False)

    return contender


def scan_with_keys(opener, count):
    """Each message has a key of its own, of 8 bytes."""

    def contender(run):
        contents = messages(run.scaled(count))
        pairs = [(index.to_bytes(8, "big"), content) for index, content in enumerate(contents)]
        with opener(run.path, False) as store:
            store.write_pairs(pairs)
        with opener(run.path, False) as store:
            check(store.scan_pairs(), pairs)
            with run.timed():
                last = store.visit_pairs()
        check([last], pairs[-1:])
        return len(pairs) / run.seconds

    return contender


def write_and_scan(opener, count, *, batch, size):
    def contender(run):
        contents = messages(run.scaled(count), size)
        written = _write(run, opener, contents, True, batch)
        return {WRITES: written, READS: _scan(run, opener, contents, True)}

    return contender


def write_and_take(opener, count, *, durable=False, batch=None, size=100):
    """For queues, which can be read only once: the timed pass keeps what it takes."""

    def contender(run):
        contents = messages(run.scaled(count), size)
        written = _write(run, opener, contents, durable, batch)
        with opener(run.path, durable) as store, run.timed():
            taken = list(store.scan())
        check(taken, contents)
        return {WRITES: written, READS: len(contents) / run.seconds}

    return contender


def only(measure, contender):
    return lambda run: contender(run)[measure]


def callbacks(count):
    """Until the durable marker is saved. As in a scan, a first pass compares every message."""

    def deliver(log, name, callback):
        marker = ReadMarker.from_identifier_or_start(name)
        with log.register_reader(marker, callback) as subscription:
            subscription.wait_until_caught_up(timeout=120)

    def contender(run):
        contents = messages(run.scaled(count))
        _write(run, Kvlog, contents, True, 1000, timed=False)
        seen, last = [], None

        def keep_last(message):
            nonlocal last
            last = message.content

        with Kvlog(run.path, True) as store:
            deliver(store.log, "checked", lambda message: seen.append(message.content))
            check(seen, contents)
            with run.timed():
                deliver(store.log, "timed", keep_last)
        check([last], contents[-1:])
        return len(contents) / run.seconds

    return contender


def threads(number, count):
    """Durable `add(…).result()` from each of `number` threads."""

    def contender(run):
        contents = messages(max(number, run.scaled(count)))
        shares = [contents[index::number] for index in range(number)]
        start = threading.Barrier(number + 1, timeout=120)

        def produce(share):
            start.wait()
            store.write_each(share)

        with Kvlog(run.path, True) as store, ThreadPoolExecutor(number) as pool:
            producers = [pool.submit(produce, share) for share in shares]
            with run.timed():
                start.wait()
                for producer in producers:
                    producer.result()
        with Kvlog(run.path, True) as store:
            check_interleaved(store.scan(), shares)
        return len(contents) / run.seconds

    return contender


def tasks(number, count):
    """Durable `await log.add` from each of `number` tasks."""

    async def produce(log, share):
        for content in share:
            await log.add(content)

    async def main(run, shares):
        async with aio.LogManager(run.path) as manager:
            log = await manager.open_log("bench")
            with run.timed():
                await asyncio.gather(*(produce(log, share) for share in shares))

    def contender(run):
        contents = messages(max(number, run.scaled(count)))
        shares = [contents[index::number] for index in range(number)]
        asyncio.run(main(run, shares))
        with Kvlog(run.path, True) as store:
            check_interleaved(store.scan(), shares)
        return len(contents) / run.seconds

    return contender


def append_command(count):
    """`kvlog append` of a file, from the start of its interpreter to the end."""

    def contender(run):
        lines = [content.hex().encode() for content in messages(run.scaled(count), 50)]
        (source := run.folder / "lines").write_bytes(b"\n".join(lines))
        command = [sys.executable, "-P", "-m", "kvlog", "append", run.path, "bench", source]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # which chooses the tree
        with run.timed():
            subprocess.run(command, env=variables, check=True, capture_output=True)
        with Kvlog(run.path, True) as store:
            check(store.scan(), lines)
        return len(lines) / run.seconds

    return contender


def keyed(lanes, count, *, flush_every=None, keys=10_000):
    """Buffered `add` in a loop, and a `flush` at the end. On the server, if any."""

    def contender(run):
        contents = messages(run.scaled(count))
        pairs = [(content, f"key-{index % keys}") for index, content in enumerate(contents)]
        commits = batched(pairs, flush_every or len(pairs))
        firsts = [[b"%d" % n] for n in range(20 * lanes)]  # enough keys to reach every lane
        location, durable = run.server or run.path, not run.server  # the servers sync seldom
        with KvlogBuffered(location, durable, partitions=lanes) as store:
            for [content] in firsts:  # closing makes the lanes' files, at the latest
                store.log.add(content, content)
        with KvlogBuffered(location, durable) as store:
            add, flush = store.log.add, store.log.flush
            for [content] in firsts:
                add(content, content)
            flush()
            with run.timed():
                for commit in commits:
                    for content, key in commit:
                        add(content, key)
                    flush()
        with Kvlog(location, durable) as store:
            timed = [contents[at::keys] for at in range(keys)]
            check_interleaved(store.scan(), [2 * first for first in firsts] + timed)
            if run.server:
                store.db.delete_log(store.log.name)
        return len(contents) / run.seconds

    return contender
