"""What kvlog costs besides the time to move messages, and how that changes as a log grows."""

import datetime
import itertools
import queue
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.data import batched, check, last_of, messages
from benchmarks.harness import child, peak_megabytes
from benchmarks.stores import Kvlog
from kvlog import ReadMarker

PER_MESSAGE = ("write ns", "read ns")
PAUSES = ("open ms", "resume ms", "seek ms", "status ms")
SHORTEST_TIMESLICE = 0.001


def idle(run):
    contents, seen = messages(65), []
    with Kvlog(run.path, True, buckets=64) as store:
        store.write_batches([contents[:64]])  # one in each lane
    with Kvlog(run.path, True) as store:  # so that their checkpoint is not timed
        marker = ReadMarker.from_identifier_or_start("bench")
        subscription = store.log.register_reader(marker, lambda m: seen.append(m.content))
        subscription.wait_until_caught_up(timeout=120)
        with run.timed():
            before = time.process_time()
            time.sleep(0.3 if run.quick else 3)
            used = time.process_time() - before
        store.write_each(contents[64:])  # it was idle, and not dead
        subscription.wait_until_caught_up(timeout=120)
    check(sorted(seen), sorted(contents))
    return {"% of a core": 100 * used / run.seconds}


def bytes_on_disk(folder):
    """Blocks in use, folders and settings too."""
    return sum(512 * path.stat().st_blocks for path in Path(folder).rglob("*"))


def disk(run):
    contents = messages(run.scaled(500_000))
    with Kvlog(run.path, True) as store:
        store.write_batches(batched(contents, 1000))
    used = bytes_on_disk(run.path)
    with Kvlog(run.path, True) as store:
        check(store.scan(), contents)
    return {"extra bytes": (used - sum(map(len, contents))) / len(contents)}


def importing(run):
    """With bytecode, as after an install, even where the environment turns its caching off."""
    code = (
        f"import sys, time; sys.path[:] = {sys.path!r}; "  # which chooses the tree
        "t = time.perf_counter(); import kvlog; print(time.perf_counter() - t)"
    )
    command = [sys.executable, "-E", "-X", f"pycache_prefix={run.path}", "-c", code]
    subprocess.check_output(command)
    run.settle()
    return {"ms": 1000 * float(subprocess.check_output(command))}


def growth(batches, size, *, file_each=False):
    """`batches` of `size` messages, in a new process so that the peak of memory is kvlog's."""

    def contender(run):
        with child(_grow, run, run.scaled(batches), size, file_each) as pipe:
            return pipe.recv()

    return contender


def _grow(pipe, run, batches, size, file_each):
    count, rest = batches * size, messages(size - 1)

    def batch(index):
        return [b"%100d" % index, *rest]

    options = {"timeslice": SHORTEST_TIMESLICE} if file_each else {}
    writing = 0
    with Kvlog(run.path, False, **options) as store:
        run.settle()
        for index in range(batches):
            if index == batches // 2:
                middle = datetime.datetime.now(datetime.UTC)
            contents = batch(index)
            start = time.perf_counter()
            store.log.add_many(contents).result()
            writing += time.perf_counter() - start
            if file_each:
                time.sleep(SHORTEST_TIMESLICE)
        start = time.perf_counter()
    # With the closing sync. A large log syncs its full files as it goes, and a small one only here.
    writing += time.perf_counter() - start
    with Kvlog(run.path, False) as store:
        store.log.drain(ReadMarker.from_identifier_or_now("bench"), print)  # makes the marker
        store.log.reset_marker("bench", middle)
    files = sum(1 for _ in Path(run.path).rglob("*.dq"))
    with Kvlog(run.path, False) as store:
        check(store.scan(), itertools.chain.from_iterable(map(batch, range(batches))))
        with run.timed():
            last = last_of(store.scan())
    check(last, rest[-1:])
    figures = {"files": files, "write ns": 1e9 * writing / count}
    figures["read ns"] = 1e9 * run.seconds / count
    figures |= _pauses(run, middle, batch(batches // 2)[0], count)
    pipe.send(figures | {"peak MB": peak_megabytes()})


def _pauses(run, middle, middle_content, count):
    """Each includes opening the log, so that no work hides in a lazy open or an earlier step."""

    def resume(log):
        arrived = queue.SimpleQueue()
        marker = ReadMarker.from_identifier_or_start("bench")
        log.register_reader(marker, lambda message: arrived.put(message.content))
        return arrived.get(timeout=120)

    steps = {
        "status ms": (lambda log: log.status().messages, count),
        "seek ms": (lambda log: next(log.read(since=middle)).content, middle_content),
        "resume ms": (resume, middle_content),
        "open ms": (lambda log: log.add(b"one more").result().content, b"one more"),
    }
    figures = {}
    for measure, (step, expected) in steps.items():
        with run.timed():
            store = Kvlog(run.path, False)
            answer = step(store.log)
        store.close()
        check([answer], [expected])
        figures[measure] = 1000 * run.seconds
    return figures
