"""Several processes on one log: their rate together, and the delay from one to another."""

import contextlib
import gc
import math
import random
import statistics
import struct
import threading
import time

from benchmarks.data import check, check_interleaved, messages
from benchmarks.harness import child, start_together
from benchmarks.results import percentiles
from benchmarks.stores import KvlogPartitioned
from kvlog import ReadMarker

STAMPED = struct.Struct("d92x")
INTERVAL = 0.001
FIRST = "median ms"
MEAN, LONGEST, OTHERS_MEAN = "mean ms", "longest ms", "other process's mean ms"


def producers(number, opener, count, *, durable=False, batch=None, seconds=None):
    """`count` messages in all, timed from the common start to the last one's end.

    With `seconds`, all stop then. Otherwise a store that serves one process after another would be
    charged for the pauses in which the last ones still sleep.
    """

    def contender(run):
        share, limit = run.scaled(count // number), seconds and run.shortened(seconds)
        opener(run.path, durable).close()
        with contextlib.ExitStack() as stack:
            arguments = _produce, opener, run.path, durable, batch, share, limit
            pipes = [stack.enter_context(child(*arguments, seed)) for seed in range(number)]
            start = start_together(run, pipes)
            counts, ends = zip(*(pipe.recv() for pipe in pipes), strict=True)
            for pipe in pipes:
                pipe.send("close")
        with opener(run.path, durable) as store:
            written = [messages(share, seed=seed)[:done] for seed, done in enumerate(counts)]
            check_interleaved(store.scan(), [s for each in written for s in store.sequences(each)])
        return sum(counts) / (max(ends) - start)

    return contender


def _produce(pipe, opener, path, durable, batch, count, seconds, seed):
    contents = messages(count, seed=seed)

    def until(end, items):
        nonlocal count
        for done, item in enumerate(items):
            if time.monotonic() >= end:
                count = done * (batch or 1)
                return
            yield item

    with opener(path, durable) as store:
        work = store.prepare_batches(contents, batch) if batch else store.prepare_each(contents)
        pipe.send("ready")
        start = pipe.recv()
        write = store.write_batches if batch else store.write_each
        write(until(start + seconds, work) if seconds else work)
        pipe.send((count, time.monotonic()))
        pipe.recv()


def waits(opener, count, *, durable, seconds=math.inf, busy=False, beside=False):
    """How long each `add` takes in a loop, with 256 keys on 16 lanes.

    With `busy`, a thread of the same process computes all the time. With `beside`, another process
    adds a message every millisecond.
    """

    def contender(run):
        limit, most = run.shortened(seconds), run.scaled(count)
        roles = {"": (0, busy)} | ({"other process's ": (INTERVAL, False)} if beside else {})
        KvlogPartitioned(run.path, durable).close()
        with contextlib.ExitStack() as stack:
            arguments = _time_adds, opener, run.path, durable, most, limit
            pipes = [
                stack.enter_context(child(*arguments, seed, *role))
                for seed, role in enumerate(roles.values())
            ]
            start_together(run, pipes)
            times = [pipe.recv() for pipe in pipes]
        figures, written = {}, []
        with KvlogPartitioned(run.path, durable) as store:
            for seed, (name, each) in enumerate(zip(roles, times, strict=True)):
                written += store.sequences(messages(most, seed=seed)[: len(each)])
                figures[name + MEAN] = 1000 * statistics.fmean(each)
                figures[name + LONGEST] = 1000 * max(each)
            check_interleaved(store.scan(), written)
        return figures

    return contender


def _time_adds(pipe, opener, path, durable, count, seconds, seed, pause, busy):
    contents, times, done = messages(count, seed=seed), [], False

    def compute():
        while not done:
            pass

    with opener(path, durable) as store:
        add = store.log.add
        gc.freeze()
        pipe.send("ready")
        end = pipe.recv() + seconds
        if busy:
            threading.Thread(target=compute, daemon=True).start()
        for content in contents:
            start = time.monotonic()
            add(content, content[:1])
            times.append(time.monotonic() - start)
            if start >= end:
                break
            if pause:
                time.sleep(pause)
        done = True
    pipe.send(times)


def delivery(opener, count, *, durable):
    """From when a message was due, so that a stalled `add` counts against those behind it too."""
    return lambda run: percentiles(_delays(run, opener, durable, _pace, run.scaled(count)))


def first_message(opener, count, *, durable):
    """Each follows a quiet second. A message before them, which makes the files, does not count."""

    def contender(run):
        delays = _delays(run, opener, durable, _pause, run.scaled(count), run.shortened(1))[1:]
        return {FIRST: 1000 * statistics.median(delays), "slowest ms": 1000 * max(delays)}

    return contender


def _delays(run, opener, durable, send, *arguments):
    arrivals = []

    def note(message):
        arrivals.append((time.monotonic(), message.content))

    with opener(run.path, durable) as store:
        marker = ReadMarker.from_identifier_or_start("bench")
        subscription = store.log.register_reader(marker, note)
        with child(_send, opener, run.path, durable, send, *arguments) as pipe:
            start_together(run, [pipe])
            sent = pipe.recv()
            subscription.wait_until_caught_up(timeout=120)
    check((content for _, content in arrivals), sent)
    return [at - STAMPED.unpack(content)[0] for at, content in arrivals]


def _send(pipe, opener, path, durable, send, *arguments):
    with opener(path, durable) as store:
        pipe.send("ready")
        pipe.recv()
        sent = list(send(store.log, *arguments))
        store.log.flush()
        time.sleep(0.1)  # the answer makes the reader look, which must not help the last message
        pipe.send(sent)


def _pace(log, count):
    start = time.monotonic()
    for index in range(count):
        due = start + index * INTERVAL
        time.sleep(max(0, due - time.monotonic()))
        log.add(content := STAMPED.pack(due))
        yield content


def _pause(log, count, seconds):
    for index in range(1 + count):
        if index:
            time.sleep(seconds * random.uniform(1, 1.1))  # out of step with a reader that polls
        log.add(content := STAMPED.pack(time.monotonic())).result()
        yield content
