"""Real workers are killed, or replaced one by one, amid jobs that wait for a time or a retry."""

import collections
import contextlib
import datetime
import itertools
import json
import random
import signal
from typing import NamedTuple

import pytest

import kvlog
from tests.support.processes import running
from tests.support.waiting import wait_for

ORDERS = ("key", "none")
PARTITIONS = 4
NEVER_DUE = 30
"""In each lane: enough for a row log."""

WORKER = """
    import functools, json

    events = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)

    def run(order, message):
        def note(kind, seconds):
            event = [kind, order, job["number"], message.attempt, os.getpid(), seconds]
            os.write(events, b"\\n" + json.dumps(event).encode())

        job = json.loads(message.content)
        note("began", time.time())
        time.sleep(job["seconds"])
        if message.attempt <= job["failures"]:
            note("put off", time.time() + job["pause"])
            raise Retry(job["pause"])
        note("done", time.time())

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with LogManager(sys.argv[1]) as manager:
        log = manager.open_log("log")
        for order in ("key", "none"):
            marker = ReadMarker.from_identifier_or_start(order)
            log.register_reader(marker, functools.partial(run, order), order=order, concurrency=4)
        print(flush=True)
        signal.sigwait([signal.SIGTERM])
"""


class Job(NamedTuple):
    key: str
    failures: int
    due: float


class Event(NamedTuple):
    kind: str
    order: str
    number: int
    attempt: int
    pid: int
    time: float
    """For "put off", the earliest of the next attempt."""


class Service:
    def __init__(self, log, path, seed):
        self.jobs, self.events = [], []
        self._log, self._path, self._read = log, path, 0
        self._chance = random.Random(seed)
        self._done = set()

    def add_job(self):
        chance = self._chance
        key, failures = f"key {chance.randrange(40)}", chance.choice([0, 0, 0, 0, 1, 2])
        content = {
            "number": len(self.jobs),
            "failures": failures,
            "pause": chance.choice([0.01, 0.1, 0.6]),
            "seconds": chance.choice([0, 0.002, 0.02]),
        }
        at = None
        if chance.random() < 0.3:
            at = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=chance.random())
        self._log.add(json.dumps(content).encode(), key, deliver_at=at)
        self.jobs.append(Job(key, failures, at.timestamp() if at else 0))

    def keep_busy(self, worker):
        """Add jobs until it has had some more, and is likely to be amid others."""
        first, count = len(self.new_events()), self._chance.randint(5, 40)

        def has_worked():
            if len(self.jobs) - len(self._done) / len(ORDERS) < 150:
                self.add_job()
            assert worker.poll() is None
            return sum(event.pid == worker.pid for event in self.new_events()[first:]) >= count

        wait_for(has_worked)

    def new_events(self):
        """All of them. A worker that is killed may leave half a line, which does not count."""
        with open(self._path, "rb") as file:
            file.seek(self._read)
            data = file.read()
        data = data[: data.rfind(b"]") + 1]
        self._read += len(data)
        for line in data.split(b"\n"):
            with contextlib.suppress(ValueError):
                self.events.append(event := Event(*json.loads(line)))
                if event.kind == "done":
                    self._done.add((event.order, event.number))
        return self.events

    def is_idle(self):
        markers = self._log.status().markers.values()
        return all((m.lag, m.waiting) == (0, PARTITIONS * NEVER_DUE) for m in markers)


def restart_workers(folder, path, how, restarts):
    """Two workers share the lanes. The older one goes, once a third has started."""
    path.touch()
    with kvlog.LogManager(folder) as manager, contextlib.ExitStack() as stack:

        def start():
            worker = stack.enter_context(running(WORKER, folder, path))
            assert worker.stdout.readline()
            return worker

        def stop(worker, how):
            worker.send_signal(how)
            assert worker.wait(60) == (0 if how == signal.SIGTERM else -how)

        log = manager.open_log("log", partitions=PARTITIONS)
        for partition in range(PARTITIONS):
            content = json.dumps({"number": -1, "failures": 0, "seconds": 0}).encode()
            tomorrow = datetime.timedelta(days=1)
            log.add_many([content] * NEVER_DUE, partition=partition, deliver_at=tomorrow)
        service, workers = Service(log, path, seed=restarts), [start(), start()]
        for _ in range(restarts):
            workers.append(start())
            service.keep_busy(workers[0])
            stop(workers.pop(0), how)
        log.flush()
        wait_for(service.is_idle)
        for worker in workers:
            stop(worker, signal.SIGTERM)
    assert not kvlog.verify(folder).damage
    return service.jobs, service.new_events()


def check_none_is_lost(jobs, events):
    assert {event.number for event in events if event.kind == "done"} == set(range(len(jobs)))


def check_none_runs_early(jobs, events):
    """A kill may lose an attempt, which then comes again under its number."""
    dues = {(number, 1): job.due for number, job in enumerate(jobs)}
    for event in events:
        if event.kind == "put off":
            dues.setdefault((event.number, event.attempt + 1), event.time)
        elif event.kind == "began":
            assert event.time >= dues[event.number, event.attempt] - 1e-5, event


def check_keys_keep_their_order(jobs, events):
    """A scheduled job takes its place in the line when it is due."""
    lines = collections.defaultdict(collections.deque)
    for number, job in enumerate(jobs):
        if not job.due:
            lines[job.key].append(number)
    latest = {}
    for event in events:
        line = lines[key := jobs[event.number].key]
        assert event.number not in itertools.islice(line, 1, None), f"{event} passed {line[0]}"
        if event.kind == "began":
            latest[key] = event
        else:
            assert latest[key][2:5] == event[2:5], f"{latest[key]} ran beside {event}"
        if event.kind == "done" and event.number in line:
            line.popleft()


def check_none_is_repeated(jobs, events):
    attempts = collections.defaultdict(list)
    for event in events:
        if event.kind == "began":
            attempts[event.number].append(event.attempt)
    assert attempts == {n: list(range(1, job.failures + 2)) for n, job in enumerate(jobs)}


@pytest.mark.parametrize("restarts", [3, pytest.param(50, marks=pytest.mark.long)])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_restarts_lose_no_job_and_run_none_early(folder, tmp_path, how, restarts):
    jobs, all_events = restart_workers(folder, tmp_path / "events", how, restarts)
    for order in ORDERS:
        events = [event for event in all_events if event.order == order]
        check_none_is_lost(jobs, events)
        check_none_runs_early(jobs, events)
        if order == "key":
            check_keys_keep_their_order(jobs, events)
        if how == signal.SIGTERM:
            check_none_is_repeated(jobs, events)
