"""Lookups, conditions, the index and compaction, beside SQLite with an index on the key.

Each case starts from stores that hold `count` events, 32 for each key. They are made once in a
run, and copied for each round that writes. The events of one key are scattered evenly through them.
"""

import contextlib
import itertools
import random
import shutil
import sqlite3
import time
from typing import ClassVar

from benchmarks.data import batched, check, messages
from benchmarks.harness import child, peak_megabytes
from benchmarks.results import RATE
from benchmarks.stores import BUFFERED, KvlogBuffered
from kvlog import LogManager

EVENTS_A_KEY = 32
BATCH = 4096
"""kvlog's `send_batch_size`, and so the rows in each of SQLite's transactions."""
ONE_AT_A_TIME = 1000
CONTENTS = 1000


def _key(number):
    return f"order-{number:07}"


def _request_ids(count, seed):
    """As random as UUIDs."""
    randbytes = random.Random(seed).randbytes
    return [randbytes(16).hex() for _ in range(count)]


def _events(count, ids):
    """Each event's key, version, idempotency key and content."""
    keys, contents = count // EVENTS_A_KEY, messages(CONTENTS)
    texts = _request_ids(count, 0) if ids else [None] * count
    return ((_key(n % keys), n // keys, texts[n], contents[n % CONTENTS]) for n in range(count))


class KvlogEvents:
    bulk = BUFFERED
    """The options for `fill` and `add_all`."""

    def __init__(self, path, **options):
        self.db = LogManager(path)
        self.log = self.db.open_log("bench", **options)

    def prepare(self, events):
        return events

    def fill(self, events):
        self.add_all(events)
        self.log.add(b"", "warm-up", expected_offset=-1, idempotency_key="warm-up").result()
        self.log.get("warm-up")

    def add_all(self, events):
        add = self.log.add
        for key, _, text, content in events:
            add(content, key, idempotency_key=text)
        self.log.flush()

    def add_each(self, events, newest):
        for key, _, text, content in events:
            expected = None if text else newest[key]
            added = self.log.add(content, key, expected_offset=expected, idempotency_key=text)
            newest[key] = added.result().offset

    def contents_of(self, key):
        return [message.content for message in self.log.read(key=key)]

    def count(self):
        return self.log.status().messages - len(self.contents_of("warm-up"))

    def close(self):
        self.db.close()


class SqliteEvents:
    INSERT = "INSERT OR IGNORE INTO events (key, version, request, content) VALUES (?, ?, ?, ?)"
    bulk: ClassVar = {}

    def __init__(self, path):
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.executescript(f"""
            PRAGMA synchronous = FULL;
            PRAGMA cache_size = -200000;  -- in KiB, and enough for the index
            PRAGMA mmap_size = {1 << 30};
        """)

    def create(self, ids):
        """One index, on what the case needs to be unique."""
        self.db.executescript(f"""
            PRAGMA journal_mode = WAL;
            CREATE TABLE events (id INTEGER PRIMARY KEY, key, version, request, content);
            CREATE UNIQUE INDEX once ON events ({"request" if ids else "key, version"});
        """)

    def prepare(self, events):
        """sqlite3 binds a bytearray at once, but looks for an adapter for each bytes and None."""
        return [(key, version, text or 0, bytearray(data)) for key, version, text, data in events]

    def fill(self, events):
        """A bulk insert, in one transaction. Returns its seconds, less those of making the rows."""
        seconds = 0.0
        self.db.execute("BEGIN")
        while rows := self.prepare(itertools.islice(events, BATCH)):
            seconds += self._timed(self.db.executemany, self.INSERT, rows)
        return seconds + self._timed(self.db.execute, "COMMIT")

    @staticmethod
    def _timed(call, *arguments):
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    def add_all(self, events):
        for rows in batched(events, BATCH):
            self.db.execute("BEGIN")
            self.db.executemany(self.INSERT, rows)
            self.db.execute("COMMIT")

    def add_each(self, events, newest):
        self.db.executemany(self.INSERT, events)  # outside a transaction, each row is a commit

    def contents_of(self, key):
        rows = self.db.execute("SELECT content FROM events WHERE key = ? ORDER BY version", [key])
        return [content for (content,) in rows]

    def count(self):
        return self.db.execute("SELECT count(*) FROM events").fetchone()[0]

    def close(self):
        self.db.close()


def _prepared(run, opener, count, *, ids=False, **options):
    """The folder of a store of `count` events."""
    folder = run.shared / f"events-{opener.__name__}-{count}-{ids}-{options}"
    if not folder.exists():
        folder.mkdir()
        with contextlib.closing(opener(folder / "data", **opener.bulk, **options)) as store:
            if opener is SqliteEvents:
                store.create(ids)
            store.fill(_events(count, ids))
    return folder


def _filled(run, opener, count, *, ids):
    """Put a store of `count` events at `run.path`."""
    shutil.copytree(_prepared(run, opener, count, ids=ids), run.folder, dirs_exist_ok=True)


def lookup(opener, count, **options):
    def contender(run):
        total = run.scaled(count) // EVENTS_A_KEY * EVENTS_A_KEY
        path = _prepared(run, opener, total, **options) / "data"
        number = random.randrange(keys := total // EVENTS_A_KEY)
        with child(_look_up, run, opener, path, _key(number)) as pipe:
            figures, found = pipe.recv()
        check(found, [messages(CONTENTS)[n % CONTENTS] for n in range(number, total, keys)])
        return figures

    return contender


def _look_up(pipe, run, opener, path, key):
    with run.timed():
        store = opener(path)
        start = time.perf_counter()
        found = store.contents_of(key)
        reading = time.perf_counter() - start
    store.close()
    pipe.send(({"lookup ms": 1000 * reading, "with opening ms": 1000 * run.seconds}, found))


def gets(lanes, count):
    """`count` of 5,000 keys with a message each. A first pass builds their lanes' indexes."""

    def contender(run):
        pairs = [(_key(n), content) for n, content in enumerate(messages(run.scaled(5000)))]
        keys, contents = zip(*pairs[: run.scaled(count)], strict=True)
        with KvlogBuffered(run.path, False, partitions=lanes) as store:
            store.write_pairs(pairs)
        with KvlogBuffered(run.path, False) as store:
            for _ in range(2):
                with run.timed():
                    found = list(map(store.log.get, keys))
                check([message.content for message in found], contents)
        return {"ms": 1000 * run.seconds / len(keys)}

    return contender


def one_at_a_time(opener, count, *, ids):
    """Durable appends to random keys, each with its `expected_offset` or idempotency key."""

    def contender(run):
        total, added = run.scaled(count) // EVENTS_A_KEY * EVENTS_A_KEY, run.scaled(ONE_AT_A_TIME)
        _filled(run, opener, total, ids=ids)
        keys = total // EVENTS_A_KEY
        newest = {_key(number): total - keys + number for number in range(keys)}
        chosen = random.Random(1).choices(list(newest), k=added)
        texts = _request_ids(added, 1) if ids else [None] * added
        events = list(zip(chosen, range(total, total + added), texts, messages(added), strict=True))
        with contextlib.closing(opener(run.path)) as store:
            events = store.prepare(events)
            with run.timed():
                store.add_each(events, newest)
            check([store.count()], [total + added])
        return added / run.seconds

    return contender


def in_a_loop(opener, count, added):
    """Durable idempotent adds with no wait between them. One in a hundred is a repeat."""

    def contender(run):
        total, fresh = run.scaled(count) // EVENTS_A_KEY * EVENTS_A_KEY, run.scaled(added)
        _filled(run, opener, total, ids=True)
        texts, contents = _request_ids(fresh, 1), messages(CONTENTS)
        events = [(_key(n % 5000), n, text, contents[n % CONTENTS]) for n, text in enumerate(texts)]
        for at in range(99, fresh, 100):
            events[at] = events[at - 50]
        with contextlib.closing(opener(run.path, **opener.bulk)) as store:
            events = store.prepare(events)
            with run.timed():
                store.add_all(events)
            check([store.count()], [total + fresh - fresh // 100])
        return fresh / run.seconds

    return contender


def _with_updates(count):
    """That many keys, of which every second one then gets a newer message."""
    contents = messages(CONTENTS)
    for version, step in enumerate((1, 2)):
        yield from ((_key(n), version, None, contents[n % CONTENTS]) for n in range(0, count, step))


def upkeep(job, count):
    """`job` is "index" or "compact". It runs in a new process, whose peak of memory is its own."""

    def contender(run):
        keys = run.scaled(count)
        with contextlib.closing(KvlogEvents(run.path, **BUFFERED)) as store:
            store.add_all(_with_updates(keys))
        with child(_upkeep, run, job, keys) as pipe:
            return pipe.recv()

    return contender


def _upkeep(pipe, run, job, keys):
    with contextlib.closing(KvlogEvents(run.path)) as store:
        log, total = store.log, store.log.status().messages
        with run.timed():
            if job == "index":
                log.get(_key(0))
            else:
                log.configure(compact=True)
                log.compact()
        figures = {RATE: total / run.seconds, "peak MB": peak_megabytes()}
        check([len(store.contents_of(_key(keys - 2)))], [2 if job == "index" else 1])
        check([log.status().messages], [total if job == "index" else keys])
    pipe.send(figures)


def bulk_insert(count):
    def contender(run):
        with child(_bulk_insert, run, run.scaled(count)) as pipe:
            return pipe.recv()

    return contender


def _bulk_insert(pipe, run, keys):
    with contextlib.closing(SqliteEvents(run.path)) as store:
        store.create(ids=False)
        run.settle()
        seconds = store.fill(_with_updates(keys))
        total = keys + len(range(0, keys, 2))
        check([store.count(), len(store.contents_of(_key(keys - 2)))], [total, 2])
        pipe.send({RATE: total / seconds, "peak MB": peak_megabytes()})
