"""A job queue from end to end: one process enqueues durably, and another runs the jobs."""

import contextlib
import threading

import huey

from benchmarks.data import check, messages
from benchmarks.harness import child
from kvlog import LogManager, ReadMarker

THREADS = 4
PATIENCE_SECONDS = 120


class KvlogJobs:
    def __init__(self, path, job):
        self.db, self.job = LogManager(path), job
        self.log = self.db.open_log("jobs")

    def enqueue(self, content):
        self.log.add(content).result()

    @contextlib.contextmanager
    def working(self):
        """The block's end waits until the marker is saved."""
        marker = ReadMarker.from_identifier_or_start("workers")
        subscription = self.log.register_reader(
            marker, lambda message: self.job(message.content), order="none", concurrency=THREADS
        )
        yield
        subscription.wait_until_caught_up(timeout=PATIENCE_SECONDS)

    def unfinished(self):
        return self.log.status().markers["workers"].lag

    def close(self):
        self.db.close()


class HueyJobs:
    POLL_SECONDS = 0.01

    def __init__(self, path, job):
        self.db = huey.SqliteHuey(
            filename=path, fsync=True, results=False, timeout=PATIENCE_SECONDS
        )
        self.enqueue = self.db.task(name="job")(lambda content: job(content))

    @contextlib.contextmanager
    def working(self):
        """A job is deleted before it runs, so nothing is left to save at the end."""
        pauses = {"initial_delay": self.POLL_SECONDS, "max_delay": self.POLL_SECONDS, "backoff": 1}
        self.consumer = self.db.create_consumer(workers=THREADS, periodic=False, **pauses)
        self.consumer.start()
        yield

    def unfinished(self):
        return self.db.pending_count()

    def close(self):
        if hasattr(self, "consumer"):
            self.consumer.stop(graceful=True)
        self.db.storage.close()


def durable_jobs(opener, count):
    """From the first enqueueing until the last job has run, and the disk knows it."""

    def contender(run):
        contents = messages(run.scaled(count))
        with (
            contextlib.closing(opener(run.path, None)) as queue,
            child(_work, opener, run.path, len(contents)) as pipe,
        ):
            pipe.recv()
            with run.timed():
                for content in contents:
                    queue.enqueue(content)
                pipe.recv()
            check(sorted(pipe.recv()), sorted(contents))
            check([queue.unfinished()], [0])
        return len(contents) / run.seconds

    return contender


def _work(pipe, opener, path, count):
    done, finished = [], threading.Event()

    def job(content):
        done.append(content)
        if len(done) >= count:
            finished.set()

    with contextlib.closing(opener(path, job)) as queue:
        with queue.working():
            pipe.send("ready")
            finished.wait(PATIENCE_SECONDS)
        pipe.send("done")
    pipe.send(done)
