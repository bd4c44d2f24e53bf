"""Consumers and cursors: what they cost when idle, how fast they poll, and how fast they seek."""

import threading
import time

from benchmarks.data import batched, check, messages
from benchmarks.harness import child
from benchmarks.stores import Kvlog
from kvlog import LogManager, ReadMarker

SEEKS = ("last=20 ms", "offset ms")
IDLE_CORE, THREADS = "% of a core", "threads"


def polls(count):
    """Until the durable marker is saved, as often as a subscription would save it."""

    def consume(log, name, handle):
        with log.consumer(ReadMarker.from_identifier_or_start(name)) as consumer:
            unsaved = 0
            while batch := consumer.poll(timeout=0):
                handle(batch)
                if (unsaved := unsaved + len(batch)) >= 10_000:
                    consumer.commit()
                    unsaved = 0
            consumer.commit()

    def contender(run):
        contents, seen, last = messages(run.scaled(count)), [], None

        def keep_last(batch):
            nonlocal last
            for message in batch:
                last = message.content

        with Kvlog(run.path, True) as store:
            store.write_batches(batched(contents, 1000))
        with Kvlog(run.path, True) as store:
            consume(store.log, "checked", lambda batch: seen.extend(m.content for m in batch))
            check(seen, contents)
            with run.timed():
                consume(store.log, "timed", keep_last)
        check([last], contents[-1:])
        return len(contents) / run.seconds

    return contender


def seeks(batches):
    """Each is the first read of a newly opened log of 4 lanes, and includes the opening."""

    def contender(run):
        rest, count = messages(999), max(4, run.scaled(batches))
        path = run.shared / f"seeks-{count}"
        if not path.exists():
            with Kvlog(path, False, partitions=4) as store:
                for index in range(count):
                    store.log.add_many([b"%100d" % index, *rest], partition=index % 4).result()
        middle = count // 8

        def at_offset(log):
            with log.consumer(ReadMarker.from_cursor(log.cursor({0: middle * 1000}))) as consumer:
                return consumer.poll(1)

        steps = [
            (lambda log: list(log.read(last=20)), rest[-20:]),
            (at_offset, [b"%100d" % (4 * middle)]),
        ]
        figures = {}
        for measure, (step, expected) in zip(SEEKS, steps, strict=True):
            with run.timed():
                store = Kvlog(path, False)
                found = step(store.log)
            store.close()
            check([message.content for message in found], expected)
            figures[measure] = 1000 * run.seconds
        return figures

    return contender


def idle(arrange, count):
    """In a new process. `arrange` returns how many threads are the program's own, and a check."""

    def contender(run):
        with child(_stay_idle, run, arrange, run.scaled(count)) as pipe:
            return pipe.recv()

    return contender


def _stay_idle(pipe, run, arrange, count):
    with LogManager(run.path) as manager:
        own_threads, check_alive = arrange(manager, count)
        time.sleep(0.1 if run.quick else 10)  # idle readers look around less and less often
        with run.timed():
            before = time.process_time()
            time.sleep(0.3 if run.quick else 10)
            used = time.process_time() - before
        threads = threading.active_count() - 1 - own_threads
        check_alive()
    pipe.send({IDLE_CORE: 100 * used / run.seconds, THREADS: threads})


def waiting_consumers(manager, count):
    """Each has a saved marker of its own, and waits in `poll` on a thread of the program's."""
    log, got = manager.open_log("bench", partitions=4), []
    consumers = [log.consumer(ReadMarker.from_identifier_or_now(f"m{n}")) for n in range(count)]
    threads = [threading.Thread(target=lambda c=c: got.extend(c.poll())) for c in consumers]
    for thread in threads:
        thread.start()

    def check_alive():
        log.add(b"awake").result()
        for thread in threads:
            thread.join()
        check([message.content for message in got], [b"awake"] * count)

    return count, check_alive


def written_logs(manager, count):
    logs = [manager.open_log(f"log{n}", ttl=3600) for n in range(count)]
    for log in logs:
        log.add(b"a")
    return 0, lambda: check([next(log.read()).content for log in logs], [b"a"] * count)


def unread_markers(manager, count):
    log = manager.open_log("bench", delete_when_read=True)
    for n in range(count):
        log.consumer(ReadMarker.from_identifier_or_now(f"m{n}")).close()
    log.add(b"unread")
    return 0, lambda: check([message.content for message in log.read()], [b"unread"])
