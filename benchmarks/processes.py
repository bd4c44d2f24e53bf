"""Several processes on one log: their rate together, and the delay from one to another."""

import contextlib
import statistics
import struct
import time

from benchmarks.data import check, check_interleaved, messages
from benchmarks.harness import child
from kvlog import ReadMarker

STAMPED = struct.Struct("d92x")
INTERVAL = 0.001


def producers(number, opener, count, *, durable=False, batch=None):
    """`count` messages in all, timed from the first one's start to the last one's end."""

    def contender(run):
        share = run.scaled(count // number)
        with contextlib.ExitStack() as stack:
            pipes = [
                stack.enter_context(child(_produce, opener, run.path, durable, batch, share, seed))
                for seed in range(number)
            ]
            for pipe in pipes:
                pipe.recv()
            run.settle()
            for pipe in pipes:
                pipe.send("start")
            starts, ends = zip(*(pipe.recv() for pipe in pipes), strict=True)
            for pipe in pipes:
                pipe.send("close")
        with opener(run.path, durable) as store:
            check_interleaved(store.scan(), [messages(share, seed=seed) for seed in range(number)])
        return share * number / (max(ends) - min(starts))

    return contender


def _produce(pipe, opener, path, durable, batch, count, seed):
    contents = messages(count, seed=seed)
    with opener(path, durable) as store:
        work = store.prepare_batches(contents, batch) if batch else contents
        pipe.send("ready")
        pipe.recv()
        start = time.monotonic()  # one clock for all processes
        (store.write_batches if batch else store.write_each)(work)
        pipe.send((start, time.monotonic()))
        pipe.recv()


def delivery(opener, count, *, durable):
    """From when a message was due, so that a stalled `add` counts against those behind it too."""

    def contender(run):
        arrivals = []

        def note(message):
            arrivals.append((time.monotonic(), message.content))

        with opener(run.path, durable) as store:
            marker = ReadMarker.from_identifier_or_start("bench")
            subscription = store.log.register_reader(marker, note)
            with child(_pace, opener, run.path, durable, run.scaled(count)) as pipe:
                pipe.recv()
                run.settle()
                pipe.send("start")
                sent = pipe.recv()
                subscription.wait_until_caught_up(timeout=120)
        check((content for _, content in arrivals), sent)
        delays = [1000 * (at - STAMPED.unpack(content)[0]) for at, content in arrivals]
        percentiles = statistics.quantiles(delays, n=100, method="inclusive")
        return {"p50 ms": percentiles[49], "p99 ms": percentiles[98], "first ms": delays[0]}

    return contender


def _pace(pipe, opener, path, durable, count):
    sent = []
    with opener(path, durable) as store:
        pipe.send("ready")
        pipe.recv()
        start = time.monotonic()
        for index in range(count):
            due = start + index * INTERVAL
            time.sleep(max(0, due - time.monotonic()))
            sent.append(STAMPED.pack(due))
            store.log.add(sent[-1])
        store.log.flush()
        pipe.send(sent)
