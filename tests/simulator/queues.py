"""Workloads on a `DiskQueue`, and what it has promised."""

import random

from kvlog_store.queue import DiskQueue
from tests.simulator.ledger import require


class QueueLedger:
    """A state is (all records ever enqueued, how many were dequeued). Several may be possible."""

    def __init__(self, options):
        self.count = 0
        self._states = self._before = {((), 0)}
        self._since_sync = set(self._states)
        self._exists = False

    def _begin(self, after):
        self._before, self._after = self._states, after
        self._states = self._states | set(after.values())
        self._since_sync |= self._states

    def opening(self, exists):
        require(exists or not self._exists, "lost the file")

    def enqueuing(self, records):
        self.count += len(records)
        self._begin({state: (state[0] + records, state[1]) for state in self._states})

    def enqueued(self):
        self._settle(set(self._after.values()))

    def dequeuing(self, n):
        self._begin({state: (state[0], min(state[1] + n, len(state[0]))) for state in self._states})

    def dequeued(self, records):
        fits = {new for old, new in self._after.items() if old[0][old[1] : new[1]] == records}
        self._settle(fits, "dequeued records that were not next")

    def saw(self, num_items, unread, first):
        def view(records, read):
            return len(records), len(records) - read, next(iter(records[read:]), None)

        fits = {state for state in self._states if view(*state) == (num_items, unread, first)}
        self._settle(fits, f"lost or invented records: {unread} unread of {num_items}")

    def synced(self):
        self._exists = True
        self._since_sync = set(self._states)

    def failed(self):
        self._states = self._before

    def struck(self, a_sync_failed=False):
        """That excuses nothing here."""

    filling = struck

    def died(self):
        self._before = self._states

    def power_cut(self):
        self._settle(set(self._since_sync))

    def _settle(self, states, problem=""):
        require(states, problem)
        self._states = self._before = states


class QueueUser:
    Ledger = QueueLedger

    def __init__(self, folder, ledger, tell):
        self._path = folder / "queues" / "jobs.dq"
        self._ledger = ledger
        self._tell = tell
        self._queue = None

    def _opened(self):
        if self._queue is None:
            self._tell("opening", self._path.exists())
            self._queue = DiskQueue(self._path)
        return self._queue

    def send(self, *sizes):
        queue, chance = self._opened(), random.Random(self._ledger.count)
        records = tuple(chance.randbytes(int(size)) for size in sizes)
        self._tell("enqueuing", records)
        queue.enqueue(*records) if len(records) == 1 else queue.enqueue_many(records)
        self._tell("enqueued")

    def take(self, n):
        queue = self._opened()
        self._tell("dequeuing", int(n))
        records = [queue.dequeue()] if n == "1" else queue.dequeue_many(int(n))
        self._tell("dequeued", tuple(record for record in records if record is not None))

    def look(self):
        queue = self._opened()
        self._tell("saw", queue.num_items, len(queue), queue.peek())

    def sync(self):
        self._opened().sync()
        self._tell("synced")

    def close(self):
        queue, self._queue = self._queue, None
        if queue is not None:
            queue.close()
            self._tell("synced")

    @staticmethod
    def random_options(chance):
        return {}

    @staticmethod
    def random_step(chance, options):
        sizes = [str(chance.choice([0, 7, 300, 900, 2500, 4089])) for _ in range(6)]
        steps = {
            f"send {sizes[0]}": 5,
            f"send {' '.join(sizes)}": 2,
            "take 1": 2,
            "take 5": 2,
            "sync": 3,
            "close": 1,
            "switch": 1,
        }
        return chance.choices(list(steps), list(steps.values()))[0]

    @staticmethod
    def check_steps(chance, ledger):
        first = chance.choice(["look", "look", "send 700"])
        return [first, "send 2100 2100", "close", "look", "take 1000", "close"]
