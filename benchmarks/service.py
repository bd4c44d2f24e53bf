"""A whole service: processes that each confirm one event at a time, and workers that share them.

The producers run for a fixed time, flat out or paced. An event carries the time when it was due.
"""

import contextlib
import itertools
import json
import queue
import random
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection

from benchmarks import slow_disk
from benchmarks.data import ReadBackError, check_interleaved
from benchmarks.harness import Contender, Figures, Run, child, start_together
from benchmarks.results import percentiles
from kvlog import LogManager, ReadMarker

PRODUCERS, WORKERS, PARTITIONS, KEYS = 8, 2, 16, 1000
PATIENCE_SECONDS = 120
WARM_UP = 0.25
"""The share of a run that is not measured, in which both stores still make their files."""

Handler = Callable[[bytes, str, Mapping[str, str]], None]
Event = tuple[bytes, str, tuple[tuple[str, str], ...]]
"""Its content, key and headers."""


class KvlogService:
    """Every option but `partitions` has its default."""

    def __init__(self, path: str) -> None:
        self.db = LogManager(path)
        self.log = self.db.open_log("events", partitions=PARTITIONS)

    def add(self, content: bytes, key: str, headers: dict[str, str]) -> None:
        self.log.add(content, key, headers=headers).result()

    def work(self, number: int, handle: Handler) -> None:
        """Returns once the lanes have been dealt out evenly."""
        marker = ReadMarker.from_identifier_or_start("workers")
        self.subscription = self.log.register_reader(
            marker, lambda message: handle(message.content, message.key.decode(), message.headers)
        )
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._is_shared_evenly():
            if time.monotonic() > deadline:
                raise TimeoutError("the workers have not shared the lanes")
            time.sleep(0.05)

    def _is_shared_evenly(self) -> bool:
        [marker] = self.log.status().markers.values()
        owners = [lane.owner for lane in marker.lanes]
        return all(owner and owners.count(owner) == PARTITIONS // WORKERS for owner in owners)

    def finish(self) -> None:
        self.subscription.wait_until_caught_up(timeout=PATIENCE_SECONDS)

    def unhandled(self) -> int:
        [marker] = self.log.status().markers.values()
        return marker.lag

    def close(self) -> None:
        self.db.close()


class SqliteService:
    """A worker's position is in a database of its own, so that no producer holds up a save."""

    INSERT = "INSERT INTO events (partition, key, headers, content) VALUES (?, ?, ?, ?)"
    NEWER = "SELECT id, content, key, headers FROM events WHERE id > ? AND partition % ? = ?"
    POLL_SECONDS = 0.001
    SAVE_SECONDS = 0.2
    """As often as a subscription saves."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.db = self._connect(
            path, "events (id INTEGER PRIMARY KEY, partition, key, headers, content)"
        )

    @staticmethod
    def _connect(path: str, table: str) -> sqlite3.Connection:
        db = sqlite3.connect(path, PATIENCE_SECONDS, isolation_level=None, check_same_thread=False)
        db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            CREATE TABLE IF NOT EXISTS {table};
        """)
        return db

    def _position_of(self, number: int) -> "contextlib.closing[sqlite3.Connection]":
        db = self._connect(f"{self.path}-worker{number}", "position (id INTEGER PRIMARY KEY, last)")
        return contextlib.closing(db)

    def add(self, content: bytes, key: str, headers: dict[str, str]) -> None:
        partition = zlib.crc32(key.encode()) % PARTITIONS
        self.db.execute(self.INSERT, (partition, key, json.dumps(headers), content))

    def work(self, number: int, handle: Handler) -> None:
        self._finishing, self._outcome = False, queue.SimpleQueue()

        def run() -> None:
            try:
                with self._position_of(number) as position:
                    self._outcome.put(self._follow(number, handle, position))
            except Exception as error:
                self._outcome.put(error)

        threading.Thread(target=run, daemon=True).start()

    def _follow(self, number: int, handle: Handler, position: sqlite3.Connection) -> None:
        last = saved = due = 0
        while True:
            finishing = self._finishing
            rows = self.db.execute(f"{self.NEWER} ORDER BY id", (last, WORKERS, number)).fetchall()
            for id_, content, key, headers in rows:
                handle(content, key, json.loads(headers))
                last = id_
            if last > saved and (finishing or time.monotonic() >= due):
                position.execute("REPLACE INTO position VALUES (0, ?)", [last])
                saved, due = last, time.monotonic() + self.SAVE_SECONDS
            if finishing:
                return
            if not rows:
                time.sleep(self.POLL_SECONDS)

    def finish(self) -> None:
        self._finishing = True
        if error := self._outcome.get(timeout=PATIENCE_SECONDS):
            raise error

    def unhandled(self) -> int:
        count = 0
        for number in range(WORKERS):
            with self._position_of(number) as position:
                [(last,)] = position.execute("SELECT coalesce(max(last), 0) FROM position")
            count += len(self.db.execute(self.NEWER, (last, WORKERS, number)).fetchall())
        return count

    def close(self) -> None:
        self.db.close()


Opener = type[KvlogService | SqliteService]


def service(
    opener: Opener, seconds: float, rate: float | None = None, forked: bool = False
) -> Contender:
    """Flat out it gives the rate. With `rate` events a second in all, it gives the delays."""

    def contender(run: Run) -> Figures:
        length = run.shortened(seconds)
        opener(run.path).close()
        with slow_disk.preloaded(run.server), contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(child(_work, opener, run.path, n, forked=forked))
                for n in range(WORKERS)
            ]
            producers = [
                stack.enter_context(
                    child(_produce, opener, run.path, n, length, rate, forked=forked)
                )
                for n in range(PRODUCERS)
            ]
            for pipe in workers:
                pipe.recv()
            start = start_together(run, producers)
            for pipe in producers:
                pipe.recv()
            for pipe in workers:
                pipe.send("finish")
            handled = [pipe.recv() for pipe in workers]
            for pipe in producers + workers:
                pipe.send("close")
            sent, confirmed = zip(*(pipe.recv() for pipe in producers), strict=True)
        check_delivery(sent, [[event for _, _, event in each] for each in handled])
        with contextlib.closing(opener(run.path)) as store:
            if count := store.unhandled():
                raise ReadBackError(f"the saved positions leave {count} events unhandled")
        warm, end = start + WARM_UP * length, start + length
        if not rate:
            return sum(warm <= at < end for _, at, _ in itertools.chain(*handled)) / (end - warm)
        waits = [at - due for due, at in itertools.chain(*confirmed) if due >= warm]
        delays = [at - due for due, at, _ in itertools.chain(*handled) if due >= warm]
        return percentiles(waits, "confirmation ") | percentiles(delays, "delivery ")

    return contender


def check_delivery(sent: Sequence[list[Event]], handled: list[list[Event]]) -> None:
    """`sent` has each producer's events, and `handled` each worker's.

    Each event came once, a key's events to one worker, and in the order of each producer.
    """
    keys = [{key for _, key, _ in events} for events in handled]
    if sum(map(len, keys)) != len(set().union(*keys)):
        raise ReadBackError("two workers have handled one key")
    sequences = {}
    for producer, events in enumerate(sent):
        for event in events:
            sequences.setdefault((producer, event[1]), []).append(event)
    check_interleaved(itertools.chain(*handled), list(sequences.values()))


def _arrivals(start: float, rate: float, chance: random.Random) -> Iterator[float]:
    """A Poisson process. It gives each time once that has come, and is not put off by a delay."""
    due = start
    while True:
        due += chance.expovariate(rate)
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        yield due


def _produce(
    pipe: Connection, opener: Opener, path: str, number: int, seconds: float, rate: float | None
) -> None:
    chance, sent, confirmed = random.Random(number), [], []
    with contextlib.closing(opener(path)) as store:
        pipe.send("ready")
        start = pipe.recv()
        times = _arrivals(start, rate / PRODUCERS, chance) if rate else iter(time.monotonic, None)
        for due in itertools.takewhile(lambda due: due < start + seconds, times):
            key = f"order-{chance.randrange(KEYS):04}"
            event = {"order": key, "cents": chance.randrange(10**5), "currency": "EUR"}
            content = json.dumps(event | {"state": "paid", "at": due}).encode()
            headers = {"type": "payment", "request": f"{number}-{len(sent)}"}
            store.add(content, key, headers)
            confirmed.append((due, time.monotonic()))
            sent.append((content, key, tuple(headers.items())))
        pipe.send("done")
        pipe.recv()
    pipe.send((sent, confirmed))


def _work(pipe: Connection, opener: Opener, path: str, number: int) -> None:
    handled = []

    def handle(content: bytes, key: str, headers: Mapping[str, str]) -> None:
        due, now = json.loads(content)["at"], time.monotonic()
        handled.append((due, now, (content, key, tuple(headers.items()))))

    with contextlib.closing(opener(path)) as store:
        store.work(number, handle)
        pipe.send("ready")
        pipe.recv()
        store.finish()
        pipe.send(handled)
        pipe.recv()
