"""What actors do to the logs, each step with its entry in the ledger.

| Entry | Says |
|---|---|
| offered | These messages are about to be added, in this order. |
| returned | Their call has returned, and used no buffer. No death of a process may lose them. |
| confirmed | kvlog has said that they are stored. |
| seen | A confirmed add, or a reader, showed these messages. |
| marker | This marker exists now. |
| caught_up | The marker has passed all that was stored at the entry `catching_up` of that id. |
| keyed | This offered message has this key, and may be a tombstone, a count or a repeat. |
| refused | Its condition has kept this message out. |
| resolved | An add with this idempotency key gave this message. |
| looked_up | A lookup, or a reader's table, that began at the entry `beginning` gave these. |
| erasing, erased | An erase of this key is about to begin; the one of that id has returned. |
| job | The job that began at the entry `beginning` of that id has run, with `order="key"`. |
| scheduled | These offered messages may reach a marker from this time on. |
| attempt | A marker's reader has begun this attempt at a job of the log `timed`, at this time. |
| put_off | That attempt is about to ask for the next, for no earlier than this time. |
| over | Every actor has ended. |
| did | Something happened that the report counts. |
| failed | Something happened that must not. |

A message's content starts with its name, which no other message has. A tombstone's is in a header.
A message that is repeated word for word is offered again under the same name.
"""

import contextlib
import datetime
import itertools
import os
import random
import threading
import time
import traceback

import kvlog
from tests.support.logs import named
from tests.support.waiting import wait_for

SHARED = {
    "kept": {"partitions": 2, "buckets": 2, "timeslice": 0.5},
    "queue": {"partitions": 2, "delete_when_read": True, "timeslice": 0.05},
    "refusing": {"delete_when_read": True, "max_bytes": 64_000},
    "blocking": {"delete_when_read": True, "max_bytes": 256_000, "when_full": "block"},
    "dropping": {"partitions": 2, "max_bytes": 128_000, "when_full": "drop_oldest"},
}
KEYED = {
    "conditional": {"partitions": 2, "timeslice": 0.5, "compression": "zstd"},
    "compacted": {
        "partitions": 2,
        "timeslice": 0.3,
        "compression": "zstd",
        "compact": True,
        "tombstone_ttl": 0.2,
    },
    "expiring": {"partitions": 2, "compact": True, "tombstone_ttl": 0.1, "ttl": 1},
}
TIMED = "timed"
"""The log with scheduled messages."""
LOGS = {
    **SHARED,
    **KEYED,
    "quiet": {"delete_when_read": True},
    TIMED: {"partitions": 2, "delete_when_read": True, "timeslice": 0.2},
}
"""An actor opens the shared logs with `open_all`, and one of the others by its name."""
GROUP = "group"
"""A marker that each log has from the start."""
JOBS = {
    "jobs by key": ("kept", "key"),
    "jobs in any order": ("queue", "none"),
    "timed jobs by key": (TIMED, "key"),
    "timed jobs in any order": (TIMED, "none"),
}
"""Further markers that are there from the start, each with its log and order."""
PATIENCE = 60
"""Seconds after which something counts as stuck, even on a busy machine."""
LONG_TIMEOUTS = {"max_write_time": PATIENCE, "max_read_time": PATIENCE}
SENDING = [{}] * 4 + [{"send_delay": delay} for delay in (0, 0.001, 0.005, 0.05)]
"""The options of which a writer picks one."""
SIZES = {0: 200, 100: 200, 5000: 10}
"""The sizes that contents are padded to, each with its weight."""
LARGE_SIZES = {70_000: 6, 300_000: 2}
"""Further ones, for logs that have no `max_bytes`."""
KEYS = [f"key-{number}" for number in range(16)]
"""Those of the compacted log."""
EXPIRING_KEYS = [f"expiring-{number}" for number in range(16)]

_numbers = itertools.count()


def unique():
    return f"{os.getpid()}.{next(_numbers)}"


def name_of(message):
    return message.headers["name"] if message.deleted else message.content.rstrip().decode()


class User:
    """One process's use of the logs. `name` is the same for an actor and its replacements."""

    def __init__(self, location, ledger, name, seed):
        self.name = name
        self.random = random.Random(seed)
        self.record = ledger.record
        self.location = location
        self.in_folder = "://" not in location
        self.stopping = self.interrupted = False
        self._parent = os.getppid()
        self._unwaited = []
        self._buffered = set()
        self.manager = kvlog.LogManager(location)

    def open(self, name, **options):
        stored = LOGS[name] if self.in_folder else LOGS[name] | {"compact": False}
        if options.get("send_delay"):
            self._buffered.add(name)
        return self.manager.open_log(name, **stored, **LONG_TIMEOUTS, **options)

    def open_all(self, **options):
        return [self.open(name, **options) for name in SHARED]

    def sending(self):
        return self.random.choice(SENDING)

    def did(self, what):
        self.record("did", what=what)

    def steps(self, longest_pause):
        """Yields after short pauses, until the process is told to stop or the soak is gone."""
        while not self.stopping and os.getppid() == self._parent:
            yield
            self.pause(longest_pause)

    def pause(self, longest):
        time.sleep(self.random.uniform(0, longest))

    @contextlib.contextmanager
    def reporting(self):
        try:
            yield
        except Exception:
            self.record(
                "failed", why=f"{self.name}, process {os.getpid()}: {traceback.format_exc()}"
            )

    def in_thread(self, function, *arguments):
        def run():
            with self.reporting():
                try:
                    function(*arguments)
                except kvlog.LogClosedError:
                    if not self.stopping:
                        raise

        threading.Thread(target=run).start()

    def after_fork(self, seed):
        self.random, self._parent, self._unwaited = random.Random(seed), os.getppid(), []

    def close(self):
        """Close while other threads still add. What was accepted must be settled by then."""
        self.stopping = True
        # An interrupt may have kept a conflict from being seen, and closing then raises it.
        unseen = [kvlog.ConflictError] if self.interrupted else []
        with contextlib.suppress(kvlog.LogFullError, *unseen):
            self.manager.close()
        for log, names, future in list(self._unwaited):
            with self._refusable(log):
                future.result(0)
                self.record("confirmed", names=names)

    # Writing

    def offer(self, log, count=1, *, atomic=False, name=None):
        """The names and contents of new messages."""
        names = [name or unique() for _ in range(count)]
        self.record("offered", log=log.name, names=names, atomic=atomic)
        weights = SIZES if "max_bytes" in LOGS[log.name] else SIZES | LARGE_SIZES
        sizes = self.random.choices(list(weights), list(weights.values()), k=count)
        if max(sizes) in LARGE_SIZES:
            self.did("calls with a message over 64 KiB")
        return names, [name.encode().ljust(size) for name, size in zip(names, sizes, strict=True)]

    def key(self):
        return self.random.choice([None, "a", "b", "c", "d"])

    def returned(self, log, names, future):
        if log.name not in self._buffered:
            self.record("returned", names=names)
        return future

    def add(self, log):
        names, [content] = self.offer(log)
        with self._refusable(log):
            message = self.returned(log, names, log.add(content, self.key())).result()
            self.record("confirmed", names=names)
            self.saw(log, [message])

    def add_and_go_on(self, log):
        names, [content] = self.offer(log)
        with self._refusable(log):
            future = self.returned(log, names, log.add(content, self.key()))
            self._unwaited.append((log, names, future))

    def add_in_a_handler(self, log):
        """It is not owed on return: the write that its signal has interrupted must end first."""
        names, [content] = self.offer(log)
        self._unwaited.append((log, names, log.add(content, self.key())))

    def add_many_and_go_on(self, log):
        names, contents = self.offer(log, self.random.randint(1, 10))
        with self._refusable(log):
            future = log.add_many(self.random.choice([list, iter])(contents), self.key())
            self._unwaited.append((log, names, self.returned(log, names, future)))

    def add_and_flush(self, log):
        names, contents = self.offer(log, self.random.randint(1, 5))
        with self._refusable(log):
            for name, content in zip(names, contents, strict=True):
                self.returned(log, [name], log.add(content, self.key()))
            log.flush()
            self.record("confirmed", names=names)

    def add_many(self, log):
        names, contents = self.offer(log, self.random.randint(1, 40))
        with self._refusable(log):
            self.returned(log, names, log.add_many(contents, self.key())).result()
            self.record("confirmed", names=names)

    def transact(self, log):
        names, contents = self.offer(log, self.random.randint(2, 5), atomic=True)
        with self._refusable(log):
            with log.transaction(self.key()) as transaction:
                for content in contents:
                    transaction.add(content)
            self.record("confirmed", names=names)

    def write(self, log):
        ways = [self.add, self.add_and_go_on, self.add_and_flush, self.add_many, self.transact]
        self.random.choice(ways)(log)

    def schedule(self, log, count, seconds):
        """With 0 seconds they are ordinary messages, which the scheduled ones must not hold up."""
        names = [unique() for _ in range(count)]
        self.record("offered", log=log.name, names=names, atomic=False)
        at = None
        if seconds:
            at = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
            self.record("scheduled", names=names, due=at.timestamp())
        key = self.random.choice([None, *(f"timed-{number}" for number in range(8))])
        future = log.add_many([name.encode() for name in names], key, deliver_at=at)
        self.returned(log, names, future).result()
        self.record("confirmed", names=names)

    @contextlib.contextmanager
    def _refusable(self, log):
        try:
            yield
        except kvlog.LogFullError:
            when_full = LOGS[log.name].get("when_full", "refuse")
            gives_up = when_full == "refuse" or (when_full == "block" and self.stopping)
            if not ("max_bytes" in LOGS[log.name] and gives_up):
                raise
            self.did("adds refused by a full log")

    # Keys

    def put(self, log, key, *, deleted=False, count=None, name=None, **conditions):
        """Add a message or a tombstone under a key, and return it if it is stored now."""
        [name], [content] = self.offer(log, name=name)
        text = conditions.get("idempotency_key")
        details = {"deleted": deleted, "count": count, "idempotency_key": text}
        self.record("keyed", name=name, key=key, time=time.time(), **details)
        headers = {"name": name, "count": str(count)}
        try:
            if deleted:
                future = log.delete(key, headers=headers, **conditions)
            else:
                future = log.add(content, key, headers=headers, **conditions)
            if not text:  # a repeat returns too, and stores nothing
                self.returned(log, [name], future)
            message = future.result()
        except kvlog.ConflictError:
            self.record("refused", name=name)
            return None
        self.saw(log, [message])
        self.record("confirmed", names=[name_of(message)])
        if text:
            self.record("resolved", idempotency_key=text, name=name_of(message))
        if name_of(message) == name:
            return message
        self.record("refused", name=name)
        return None

    def get(self, log, key):
        found = self._look_up(log, key, "get", lambda: filter(None, [log.get(key)]))
        return found[0] if found else None

    def read_key(self, log, key):
        with contextlib.suppress(kvlog.MissedDeletionsError):
            self._look_up(log, key, "read", lambda: log.read(key=key))

    def update_table(self, log, keys, table, cursor):
        """Read on from a cursor, slowly, and return the next. Its table must then be current."""
        self.record("beginning", id=(attempt := unique()))
        try:
            for message in log.read(after=cursor):
                self.saw(log, [message])
                table[message.key.decode()], cursor = message, cursor.after(message)
                self.pause(0.002)
        except kvlog.MissedDeletionsError:
            self.did("tables dropped for missed deletions")
            table.clear()
            return log.cursor("start")
        for key in keys:
            self._found(attempt, log, key, "table", [table[key]] if key in table else [])
        self.did("tables checked")
        return cursor

    def _look_up(self, log, key, how, call):
        self.record("beginning", id=(attempt := unique()))
        messages = list(call())
        self.saw(log, messages)
        self._found(attempt, log, key, how, messages)
        self.did("lookups")
        return messages

    def _found(self, attempt, log, key, how, messages):
        found = {"names": list(map(name_of, messages)), "time": time.time()}
        self.record("looked_up", id=attempt, log=log.name, key=key, how=how, **found)

    def erase(self, log, key):
        self.record("erasing", id=(attempt := unique()), key=key)
        if log.erase(key):
            self.did("erases that removed messages")
        self.record("erased", id=attempt)

    # Reading

    def saw(self, log, messages, marker=None):
        rows = [[name_of(m), m.sender_id, m.id, m.lane, m.offset] for m in messages]
        self.record("seen", log=log.name, marker=marker, rows=rows, time=time.time())

    def reader(self, log, marker):
        saw = self.saw

        class Reader:
            def read_batch(self, messages):
                saw(log, messages, marker)

        return Reader()

    @contextlib.contextmanager
    def job(self, log, marker, message):
        """Gives the seconds for which the job should wait. Some jobs then fail."""
        self.record("beginning", id=(attempt := unique()))
        which = {"marker": marker, "name": name_of(message), "attempt": message.attempt}
        if log.name == TIMED:
            self.record("attempt", **which, time=time.time())
        [seconds] = self.random.choices([0, 0.005, 0.1, 2.5], [2000, 2000, 20, 1])
        yield seconds
        if log.name == TIMED and self.random.random() < 0.1:
            pause = self.random.choice([0.01, 0.2, 1])
            self.record("put_off", **which, due=time.time() + pause)
            raise kvlog.Retry(pause) from ValueError("a long text " * 20)
        if log.name != TIMED and self.random.random() < 0.02:
            self.did("jobs retried")
            raise kvlog.Retry(self.random.choice([None, 0.05]))
        if message.key and JOBS[marker][1] == "key" and not message.deliver_at:
            # On a cluster, a paused worker loses its lanes while its jobs run.
            scope = None if self.in_folder else os.getpid()
            where = {"lane": message.lane, "key": message.key.decode(), "offset": message.offset}
            self.record("job", id=attempt, scope=scope, **where)
        self.saw(log, [message], marker)
        self.did("jobs done")

    def job_options(self, marker):
        """With `max_attempts`, a kill has the next owner look for a message to blame.

        That counts as an attempt, which would hide a retry that comes early.
        """
        limits = [None] if JOBS[marker][0] == TIMED else [None, 1000]
        return {
            "order": JOBS[marker][1],
            "concurrency": self.random.choice([1, 4, 30]),
            "max_attempts": self.random.choice(limits),
            "backoff": (0.001, 0.1),
        }

    def create_marker(self, log, marker):
        self.catch_up(log, marker)
        self.record("marker", log=log.name, marker=marker)

    def catch_up(self, log, marker):
        with self.catching_up(log, marker):
            log.drain(named(marker), self.reader(log, marker))
            if log.name == TIMED:
                wait_for(lambda: self._has_drained(log, marker), PATIENCE)

    def _has_drained(self, log, marker):
        log.drain(named(marker), self.reader(log, marker))
        status = log.status().markers[marker]
        return not (status.lag or status.waiting)

    @contextlib.contextmanager
    def catching_up(self, log, marker):
        attempt = unique()
        self.record("catching_up", id=attempt)
        yield
        self.record("caught_up", id=attempt, log=log.name, marker=marker)
