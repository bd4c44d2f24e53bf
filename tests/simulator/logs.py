"""Workloads on a log. Each public method is a step; a subclass makes the calls."""

import abc
import fcntl
import random

import kvlog
from kvlog_store.folder import layout
from tests.simulator.ledger import DamageReported, LogLedger

TIMESLICE = 60
LANES = 2
MARKERS = ("a", "Bé")  # a name that is not plain is stored in a file of its own


class LogUser(abc.ABC):
    Ledger = LogLedger

    def __init__(self, folder, ledger, tell):
        self._home = folder / "app"
        self.ledger = ledger
        self.tell = tell
        self._log = None
        self._sent = []
        self._unconfirmed = []

    @abc.abstractmethod
    def _open(self, *, create=False, read_only=False):
        """An opening of the log, with a `close` method, or None if it is missing."""

    @abc.abstractmethod
    def _append(self, lane, frames): ...

    @abc.abstractmethod
    def _write(self, lane, frames):
        """Do not wait for a sync. Returns what `_confirm` needs."""

    @abc.abstractmethod
    def _confirm(self, pending):
        """False if it had already failed."""

    @property
    @abc.abstractmethod
    def store(self): ...

    @abc.abstractmethod
    def _look(self, log, read_only):
        """Tell the ledger all that the log holds."""

    @abc.abstractmethod
    def _drain(self, name, limit):
        """Hand up to `limit` messages to the ledger, and return the marker's `missed`."""

    @abc.abstractmethod
    def _reset(self, name): ...

    @abc.abstractmethod
    def _configure(self, durable): ...

    @abc.abstractmethod
    def trim(self): ...

    @property
    def location(self):
        return str(self._home / "data")

    @property
    def log(self):
        if self._log is None:
            self.tell("changing", "log", True)
            self._log = self._open(create=self.ledger.settings["log"] != {True})
            self.tell("found", "log", self._log is not None)
            self.tell("changed", "log", True)
        return self._log

    def send(self, lane, *frames):
        """Each frame is the sizes of its messages, joined by +."""
        numbers, batches = self._offer_frames(lane, frames)
        self._append(int(lane), batches)
        self._sent += numbers
        self.tell("confirmed", numbers)

    def write(self, lane, *frames):
        numbers, batches = self._offer_frames(lane, frames)
        self._wrote(numbers, self._write(int(lane), batches))

    def _wrote(self, numbers, pending):
        self._sent += numbers
        self._unconfirmed.append((numbers, pending))
        self.tell("written", numbers)

    def confirm(self):
        while self._unconfirmed:
            numbers, pending = self._unconfirmed.pop()
            if self._confirm(pending):
                self.tell("confirmed", numbers)

    def tidy(self, times="1"):
        """What an opening does each second. The second time, it finds the log quiet."""
        for _ in range(int(times)):
            if work := self.store.tidy():
                work()

    def _offer_frames(self, lane, frames):
        assert self.log
        first, batches = len(self.ledger.entries), []
        for frame in frames:
            number = len(self.ledger.entries)
            chance = random.Random(f"{number} {self.ledger.now}")
            sizes = enumerate(map(int, frame.split("+")), number)
            batches.append([b"%d:%s" % (index, chance.randbytes(size)) for index, size in sizes])
            self.tell("offered", int(lane), batches[-1])
        return range(first, len(self.ledger.entries)), batches

    def wait(self, seconds):
        self.tell("time_is", self.ledger.now + int(seconds))

    def look(self):
        assert self.log
        self.tell("asking_for_all")
        self._look(self.log, read_only=False)

    def inspect(self):
        """Look through an opening that is read-only."""
        log = self._open(read_only=True)
        self.tell("found", "log", log is not None)
        if log:
            try:
                if not self._has_writers():  # or else confirming is left to them
                    self.tell("asking_for_all")
                self._look(log, read_only=True)
            finally:
                log.close()

    def _has_writers(self):
        try:
            with open(layout.lock_file(layout.log_folder(self.location, "log"), "present")) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def verify(self):
        """Nothing that a crash leaves may pass for damage."""
        if self.ledger.settings["log"] == {True}:
            damage = kvlog.verify(self.location).damage
            if damage:
                raise DamageReported(f"verify found {damage}")

    def drain(self, name, limit=None):
        assert self.log
        self.tell("draining", name)
        missed = self._drain(name, limit and int(limit))
        self.tell("drained", name, limit is None, missed)

    def reset(self, name):
        if self.log and name in self.ledger.markers:
            self.tell("unsettling", name)
            self._reset(name)
            self.tell("reset", name)

    def durable(self, answer):
        assert self.log
        self.tell("changing", "durable", answer == "yes")
        self._configure(answer == "yes")
        self.tell("changed", "durable", answer == "yes")

    def close(self):
        log, self._log = self._log, None
        sent, self._sent, self._unconfirmed = self._sent, [], []
        if log:
            log.close()
            self.tell("closed", sent)

    @staticmethod
    def random_options(chance):
        retention = [
            {},
            {"ttl": 100},
            {"delete_when_read": True},
            {"max_bytes": 160 * 1024, "when_full": "drop_oldest"},
        ]
        return {"durable": chance.random() < 0.5, **chance.choice(retention)}

    @classmethod
    def random_step(cls, chance, options):
        steps = cls._weighted_steps(chance)
        return chance.choices(list(steps), list(steps.values()))[0]

    @classmethod
    def _weighted_steps(cls, chance):
        def frame():
            sizes = chance.choices([0, 30, 400, 1500, 3990, 9000], k=chance.choice([1, 1, 3]))
            return "+".join(map(str, sizes))

        lane, name = chance.choice([0, 0, 1]), chance.choice(MARKERS)
        return {
            f"send {lane} {frame()}": 6,
            f"send {lane} {frame()} {frame()}": 2,
            f"write {lane} {frame()}": 4,
            f"write {lane} {frame()} {frame()}": 2,
            "confirm": 1,
            f"tidy {chance.choice([1, 2, 2])}": 2,
            f"drain {name}": 4,
            f"drain {name} 2": 1,
            f"wait {chance.choice([-70, 5, 70, 70, 130])}": 4,
            "trim": 3,
            "close": 1,
            "switch": 2,
            f"reset {name}": 0.4,
            "look": 0.5,
            "inspect": 0.5,
            f"durable {chance.choice(['yes', 'no'])}": 0.5,
        }

    @staticmethod
    def check_steps(chance, ledger):
        """Any kind of call may be the first after a power cut."""
        drains = [f"drain {name}" for name in ledger.markers]
        sends = [f"send {lane} {chance.choice([20, 20, 4500, 7000])}" for lane in range(LANES)]
        first = chance.choice([["inspect"], ["look"], ["look"], ["trim"], ["tidy 2"], drains, []])
        steps = [*first, *sends, "close", "look", *drains, "close"]
        if chance.random() < 0.3:
            steps.insert(chance.choice([0, len(steps)]), "verify")
        return steps
