"""Steps with messages that wait: for their time, or for a retry.

`work` is a subscription without its threads: a drain that has a subscription's order, and goes on
after a failure. So a plan has the same operations each time.
"""

import contextlib
import datetime
import os
from unittest import mock

import kvlog
from kvlog import ReadMarker, Retry
from kvlog_readers import drain, saving
from kvlog_readers.dispatcher import Dispatcher
from kvlog_readers.lane import Style
from kvlog_readers.options import ReaderOptions
from kvlog_store.errors import StoreError
from kvlog_store.fs import disk
from tests.simulator.job_ledger import FINISHED, JobLedger
from tests.simulator.key_ledger import name_of
from tests.simulator.key_user import KEYS, LETTERS, TOMBSTONE_TTL, KeyUser

_NAME = "jobs"
_MARKER = ReadMarker.from_identifier_or_start(_NAME)
_PAUSE = 1500
"""A running reader times a pause by the real clock. So plans stay far from the end of one."""


@contextlib.contextmanager
def _subscribing(order):
    """A save that meets a full disk is tried once more, and at once."""

    def dispatcher(group, callbacks, _, *rest):
        made = Dispatcher(group, callbacks, ReaderOptions(1, None, order, (0, 0)), *rest)

        def save(plans):
            try:
                return type(group).save(group, plans)
            except StoreError:
                made.saver.is_patient &= made.saver.error is None
                raise

        group.save = save
        return made

    with (
        mock.patch.multiple(drain, Dispatcher=dispatcher, Style=lambda: Style(order)),
        mock.patch.object(saving, "DEFAULT_BACKOFF", (0, 0)),
    ):
        yield


class _Reader:
    def __init__(self, tell, failing):
        self._tell, self._failing = tell, failing
        self._has_saved = False

    def drain(self, log):
        try:
            log.drain(_MARKER, self)
        except SystemExit as stop:
            raise stop.__cause__ from None

    def read(self, message):
        try:
            if self._has_saved:  # in one thread, the save has returned by now
                self._tell("saved")
            self._has_saved = False
            pause = _PAUSE if LETTERS[message.key] in self._failing else None
            self._tell("ran", message.lane, message.content, message.attempt, pause)
        except Exception as error:
            raise SystemExit from error  # or it would pass for the job's failure, and be retried
        if pause:
            raise Retry(pause) from ValueError(message.key, name_of(message.content))

    def update_state(self):
        self._has_saved = True


class JobUser(KeyUser):
    Ledger = JobLedger
    _READ_BATCH_SIZE = 5  # so that one owner of a lane saves several times

    @property
    def location(self):
        return str(self._home / ("copy" if self.ledger.has_moved else "data"))

    def _later(self):
        if not self.ledger.entries:
            self.drain()  # creates the marker
        return super()._later()

    def plan(self, seconds, *messages):
        """Schedule them for so much later. `a*9` is nine of that key."""
        log, delay = self._later(), datetime.timedelta(seconds=int(seconds))
        for letter, _, count in (message.partition("*") for message in messages):
            offers = [self._offer(letter, [0]) for _ in range(int(count or 1))]
            numbers = [number for [number], _ in offers]
            self.tell("scheduled", numbers, self.ledger.now + int(seconds))
            contents = [content for _, [content] in offers]
            log.add_many(contents, KEYS[letter], deliver_at=delay).result()
            self._sent += numbers
            self.tell("confirmed", numbers)

    # Reading.

    def work(self, order, failing=""):
        """The jobs of the `failing` keys ask for a retry, with an error that quotes them."""
        with _subscribing(order), self._working(order) as log:
            _Reader(self.tell, failing).drain(log)

    def drain(self):
        with self._working(None) as log:
            _Reader(self.tell, "").drain(log)

    def poll(self):
        with self._working(None) as log, log.consumer(_MARKER) as consumer:
            while messages := consumer.poll(5, timeout=0):
                for message in messages:
                    self.tell("ran", message.lane, message.content, message.attempt, None)
                consumer.commit()
                self.tell("saved")
            consumer.commit()

    @contextlib.contextmanager
    def _working(self, order):
        log = self.api
        self.tell("working", order)
        self.tell("asking_for_all")
        yield log
        self.tell("saved")
        status = log.status().markers[_NAME]
        self.tell("worked", status.missed, status.waiting)

    def finish(self):
        """Once every job is due, each must have run or be a dead letter."""
        self.wait(10_000)
        self.drain()
        manager, name, letters = self.log.manager, kvlog.dead_letter_log("log", _NAME), []
        if name in manager.log_names():
            letters = [letter.content for letter in manager.open_log(name).read()]
        self.tell("all_over", letters)

    # An operator's steps.

    def skip(self, letter):
        """The key's first job that is sure to be failing."""
        for job in self.ledger.entries:
            is_failing = all(state.attempts and state != FINISHED for state in job.states)
            if job.key == KEYS[letter] and is_failing and job.row and not job.may_go:
                log = self.api
                self.tell("skipping", job.number)
                log.skip(_NAME, job.lane, job.row.offset)
                self.tell("given_up", job.number)
                return

    def reset(self):
        if self.ledger.entries:
            log = self.api
            self.tell("resetting")
            log.reset_marker(_NAME, "start")
            self.tell("was_reset")

    def copy(self):
        kvlog.copy(self.location, self._home / "copy")

    def move(self):
        """Copy a log that nobody has open, and go on with the copy."""
        if not self.ledger.has_moved:
            self.tell("moving")
            self.copy()
            self.tell("moved")

    def tear(self):
        """Change a byte of the row log."""
        [path] = self._folder.glob("markers/*/*.rows")
        self.tell("tearing")
        with disk.opened(str(path), os.O_WRONLY) as fd:
            disk.pwrite(fd, bytes([path.read_bytes()[9] ^ 0x40]), 9)
            disk.sync(fd, "by the plan")

    def repair(self):
        super().repair()
        self.tell("repaired")

    def verify(self):
        if not self.ledger.is_torn:
            super().verify()

    @staticmethod
    def random_options(chance):
        retention = chance.choice([{}, {"delete_when_read": True}, {"compact": True}])
        options = {"compact": False, "tombstone_ttl": TOMBSTONE_TTL}
        return options | {"durable": chance.random() < 0.7, **retention}

    @classmethod
    def random_step(cls, chance, options):
        def letters(count):
            return chance.choices("aabbcsd", k=count)

        order = chance.choice(["none", "none", "none", "key", "key", "lane"])
        delay, letter = chance.choice([1000, 2000]), chance.choice("abd")
        steps = {
            f"put {' '.join(letters(chance.choice([2, 5, 7])))}": 5,
            f"write {letter}:{chance.choice([30, 5000])}": 1,
            f"plan {delay} {letter}*{chance.choice([1, 3, 25])}": 3,
            f"work {order} {''.join(letters(5))}": 6,
            "drain": 1,
            f"wait {chance.choice([1000, 2000])}": 3,
            f"erase {letter}": 1.5,
            f"skip {letter}": 1,
            "compact": 2 * options["compact"],
            "trim": 2 * ("delete_when_read" in options),
            "reset": 0.5,
            "tidy 2": 0.5,
            "close": 1,
            "switch": 2,
        }
        return chance.choices(list(steps), list(steps.values()))[0]

    @staticmethod
    def check_steps(chance, ledger):
        """What was cut short is run again. Jobs then run now, a little later, and at last."""
        again = ["repair"] * ledger.is_torn + ["move"] * ledger.is_moving
        again = ["close", "switch", "close", *again] if again else []
        erases = [f"erase {LETTERS[key]}" for key in ledger.unfinished_erasures]
        work = f"work {ledger.order}"
        first = chance.choice([[], [], ["look"], ["inspect"], ["trim"], ["put y z"], ["erase b"]])
        later = chance.choice([[], ["wait 1000", f"{work} ab"]])
        steps = ["search", "verify", *again, *first, work, *erases, *later, "finish", "close"]
        return [*steps, "search", *chance.choice([[], ["verify"], ["drain", "close"]])]
