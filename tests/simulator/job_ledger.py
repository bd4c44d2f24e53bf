"""What a marker has promised of its jobs: when each may run, as which attempt, and until when."""

import dataclasses
import math
from typing import NamedTuple

from tests.simulator.key_ledger import KeyedEntry, KeyLedger
from tests.simulator.ledger import require


class State(NamedTuple):
    due: float = 0
    attempts: int = 0


FINISHED = State(math.inf, -1)


@dataclasses.dataclass(eq=False)
class Job(KeyedEntry):
    first: State = dataclasses.field(default_factory=State)
    states: set = dataclasses.field(default_factory=lambda: {State()})
    """Those that the marker may have on disk: the last one that was saved, and any since."""
    has_run: bool = False
    """Whether a callback has ever returned from it."""
    may_have_left: bool = False
    """Whether retention may have taken it before a reset."""


class JobLedger(KeyLedger):
    """The log has one marker, which exists before its first message."""

    Entry = Job

    def __init__(self, options):
        super().__init__(options)
        self.order = self._strictest = "lane"
        self.is_torn = False
        self.is_moving = self.has_moved = False
        self._keeps_order = True
        self._unsaved = {}
        self._met_a_full_disk = False

    def struck(self, a_sync_failed):
        super().struck(a_sync_failed)
        self._met_a_full_disk = self.may_be_full

    def scheduled(self, numbers, due):
        for job in (self.entries[number] for number in numbers):
            job.first = State(due)
            job.states = {job.first}

    def working(self, order):
        """Without an `order`, it is one that an earlier reader has had."""
        self.order, self._unsaved, self._met_a_full_disk = order or self.order, {}, False
        self._strictest = order or "lane"
        self._keeps_order &= order != "none"

    def ran(self, lane, content, attempt, pause):
        """It has finished, unless there is a `pause` before its next attempt."""
        [job] = self._identify(lane, [content])
        self._stored(job)
        states = {self._unsaved[job]} if job in self._unsaved else job.states
        require(states != {FINISHED}, f"job {job.number} came again after its save")
        dues = [state.due for state in states if state.attempts == attempt - 1]
        require(dues, f"job {job.number} came as attempt {attempt}, after {states}")
        require(min(dues) <= self.now, f"job {job.number} came at {self.now}, not at {min(dues)}")
        if self._keeps_order and not job.first.due:
            for other in filter(self._must_run, self.entries[: job.number]):
                is_ahead = (other.key, other.lane) == (job.key, job.lane) and not other.first.due
                is_over = other.has_run or FINISHED in other.states
                require(is_over or not is_ahead, f"job {job.number} passed {other.number}")
        self._unsaved[job] = FINISHED if pause is None else State(self.now + pause, attempt)
        job.states.add(self._unsaved[job])
        job.has_run |= pause is None

    def saved(self):
        for job, state in self._unsaved.items():
            job.states = {state}
        self._make_safe(self._unsaved)
        self._unsaved = {}

    def worked(self, missed, waiting):
        """A reader has had all that is due, unless it means to try a full disk again."""
        self.saved()
        require(not missed, f"{missed} jobs were removed before they were finished")
        stored = [job for job in self.entries if not job.dropped]
        pausing = [job for job in stored if any(s.attempts for s in self._waits(job))]
        held = set(map(self._group_of, pausing)) if self._strictest != "none" else ()
        owed = [] if self._met_a_full_disk else list(filter(self._must_run, stored))
        for job in owed:
            excused = self._group_of(job) in held or any(s.due > self.now for s in job.states)
            require(excused, f"job {job.number} was left out, with {job.states}")
        least = sum(self._waits(job) == job.states for job in owed) * (not held)
        most = sum(bool(self._waits(job)) for job in stored)
        require(least <= waiting <= most, f"{waiting} jobs wait, and not {least} to {most}")
        self._due.clear()

    def skipping(self, number):
        self.entries[number].states.add(FINISHED)

    def given_up(self, number):
        self.entries[number].states = {FINISHED}

    def all_over(self, dead_letters):
        for job in self.entries:
            if self._is_owed(job) and not (job.dropped or job.may_go):
                require(job.has_run or job.content in dead_letters, f"job {job.number} is lost")

    def resetting(self):
        self._apply_retention()
        for job in self.entries:
            job.states.add(job.first)
            job.may_have_left = job.removable

    def was_reset(self):
        for job in self.entries:
            job.states = {job.first}

    def tearing(self):
        """With damaged rows, jobs may start over. None is lost, or comes before its first time."""
        self.is_torn = True
        self.resetting()

    def repaired(self):
        self.is_torn = False

    def moving(self):
        self.is_moving = True

    def moved(self):
        self.is_moving, self.has_moved = False, True

    def _waits(self, job):
        return {state for state in job.states if self.now < state.due < math.inf}

    def _group_of(self, job):
        return job.lane, job.key if self._strictest == "key" else None

    def _must_run(self, job):
        may_be_gone = job.dropped or job.may_go or job.may_have_left
        return self._is_owed(job) and not may_be_gone

    def _apply_retention(self):
        for job in self.entries if self.options.get("delete_when_read") else ():
            job.removable |= FINISHED in job.states
