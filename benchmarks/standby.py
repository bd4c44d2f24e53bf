"""`copy` as a follower: its lag, its cost to the source's producers, and its cost when idle."""

import contextlib
import statistics
import threading
import time
import uuid

import kvlog
from benchmarks import cluster
from benchmarks.consumers import IDLE_CORE
from benchmarks.data import check, messages
from benchmarks.harness import Case, child, peak_megabytes, start_together
from benchmarks.jobs import PEAK
from benchmarks.processes import producers
from benchmarks.results import RATE, Target
from benchmarks.stores import Kvlog, KvlogUnwaited

MEDIAN_LAG, LONGEST_LAG = "median lag ms", "longest lag ms"
PLACES = {"kvlog, to a folder": False, "kvlog, to NATS": True}
ALONE = "kvlog, no follower"
_LOOK_SECONDS = 0.02


def _destination(run, on_nats):
    return f"{run.server}&prefix={uuid.uuid4().hex}" if on_nats else str(run.folder / "standby")


@contextlib.contextmanager
def _following(source, destination):
    """Gives a function that returns the follower's processor time and peak memory so far."""

    def ask():
        pipe.send("usage")
        return pipe.recv()

    with child(_follow, source, destination) as pipe:
        pipe.recv()
        yield ask
        pipe.send("stop")
        check([pipe.recv()], [True])
    with kvlog.LogManager(source) as theirs, kvlog.LogManager(destination) as ours:
        for name in theirs.log_names():
            check(*(_contents(manager.open_log(name)) for manager in (ours, theirs)))
            ours.delete_log(name)


def _contents(log):
    return sorted(content for batch in log.read_batches() for content in batch.contents)


def _follow(pipe, source, destination):
    stop, has_caught_up = threading.Event(), False

    def answer():
        while pipe.recv() == "usage":
            pipe.send((time.process_time(), peak_megabytes()))
        stop.set()

    def progress(now):
        nonlocal has_caught_up
        if now.done == now.total and not has_caught_up:
            has_caught_up = True
            pipe.send("ready")
            threading.Thread(target=answer).start()

    pipe.send(kvlog.copy(source, destination, progress=progress, stop=stop).ok)


def lag(on_nats, rate, seconds):
    """The age of the oldest message that the standby lacks, as another process sees that."""

    def contender(run):
        count, destination = round(rate * run.shortened(seconds)), _destination(run, on_nats)
        Kvlog(run.path, True, partitions=4).close()
        with (
            _following(run.path, destination),
            child(_add_evenly, run.path, count, rate) as producer,
            kvlog.LogManager(destination, read_only=True) as manager,
        ):
            log, lags, held = manager.open_log("bench"), [], 0
            start = start_together(run, [producer])
            while held < count:
                time.sleep(_LOOK_SECONDS)
                held = sum(log.cursor("end").offsets)
                lags.append(max(0.0, time.monotonic() - start - held / rate))
            achieved = count / (producer.recv() - start)
        lags.pop()
        return {
            RATE: achieved,
            MEDIAN_LAG: 1000 * statistics.median(lags),
            LONGEST_LAG: 1000 * max(lags),
        }

    return contender


def _add_evenly(pipe, path, count, rate):
    contents = messages(count)
    with kvlog.LogManager(path) as manager:
        log = manager.open_log("bench")
        log.register_reader(kvlog.ReadMarker.from_identifier_or_start("m"), lambda message: None)
        pipe.send("ready")
        start = pipe.recv()
        for number, content in enumerate(contents):
            if (early := start + number / rate - time.monotonic()) > 0:
                time.sleep(early)
            log.add(content, str(number % 1000))
        log.flush()
        pipe.send(time.monotonic())


def beside(on_nats, contender):
    def with_follower(run):
        Kvlog(run.path, True).close()
        with _following(run.path, _destination(run, on_nats)):
            return contender(run)

    return with_follower


def idle(on_nats, seconds):
    def contender(run):
        with kvlog.LogManager(run.path) as manager:
            for name in ("orders", "invoices", "audit"):
                log = manager.open_log(name, partitions=4)
                log.add_many(messages(100)).result()
                log.drain(kvlog.ReadMarker.from_identifier_or_start("m"), lambda message: None)
            with _following(run.path, _destination(run, on_nats)) as usage:
                time.sleep(run.shortened(5))  # until it takes them for quiet
                before = usage()[0]
                time.sleep(limit := run.shortened(seconds))
                return {IDLE_CORE: 100 * (usage()[0] - before) / limit}

    return contender


def catching_up(count):
    def contender(run):
        batch = messages(1000)
        with Kvlog(run.path, True, partitions=4) as store:
            store.write_batches([batch] * (batches := run.scaled(count // 1000)))
        run.settle()
        start = time.monotonic()
        with _following(run.path, _destination(run, False)) as usage:
            return {RATE: 1000 * batches / (time.monotonic() - start), PEAK: usage()[1]}

    return contender


def _cost(name, title, contender):
    contenders = {ALONE: contender} | {n: beside(nats, contender) for n, nats in PLACES.items()}
    targets = [Target(0.8, (ALONE,), name) for name in PLACES]
    return Case(name, title, contenders, targets, server=cluster.one_node)


CASES = [
    Case(
        "standby",
        "A standby's lag at 5,000 messages a second",
        {name: lag(on_nats, 5000, 4) for name, on_nats in PLACES.items()},
        [Target(1000, (), name, LONGEST_LAG, under=True) for name in PLACES],
        most_rounds=3,
        server=cluster.one_node,
    ),
    _cost(
        "standby-durable",
        "`add(…).result()`, durable, beside a follower",
        producers(1, Kvlog, 80_000, durable=True, seconds=2),
    ),
    _cost(
        "standby-default",
        "`add` in a loop, default options, beside a follower",
        producers(1, KvlogUnwaited, 400_000, durable=True),
    ),
    Case(
        "standby-idle",
        "An idle follower of three logs",
        {name: idle(on_nats, 10) for name, on_nats in PLACES.items()},
        [Target(1, (), name, IDLE_CORE, under=True) for name in PLACES],
        least_rounds=1,
        most_rounds=1,
        server=cluster.one_node,
    ),
    Case(
        "standby-size",
        "A follower that starts with an empty standby",
        {"kvlog, 300,000": catching_up(300_000), "kvlog, 3 million": catching_up(3_000_000)},
        [Target(1.25, ("kvlog, 300,000",), "kvlog, 3 million", PEAK, under=True)],
        least_rounds=1,
        most_rounds=3,
    ),
]
