"""Runs two steps at once, in an order that a seed decides and can repeat.

Each step has a thread, and only one of them runs at a time. The other may take over before and
after each read or change of a file, and always does when the first has to wait.
"""

import concurrent.futures
import contextlib
import threading
import types
from unittest import mock

from kvlog_store.folder.journal import sync
from kvlog_store.fs import futex, locks
from tests.simulator.faults import CHANGES

_STUCK_SECONDS = 60


class _Deadline:
    """It counts a wait's turns, since the clock would not repeat an order."""

    def __init__(self, timeout):
        self._turns = timeout * 500

    def passed(self):
        self._turns -= 1
        return self._turns < 0


class _Scheduler:
    def __init__(self, chance):
        self._chance = chance
        self._eagerness = chance.choice([0, 0.03, 0.1, 0.4])
        self._at_a_sync = chance.choice([0.5, 0.5, self._eagerness])
        self._turns = [threading.Semaphore(1), threading.Semaphore(0)]
        self._finished = False
        self._own = threading.local()

    def run(self, number, step):
        self._own.number = number
        self._wait(number)
        try:
            return step()
        finally:
            self._finished = True
            self._turns[1 - number].release()

    def maybe_switch(self, operation):
        odds = self._at_a_sync if operation == "sync" else self._eagerness
        if (operation in CHANGES or operation == "pread") and self._chance.random() < odds:
            self.switch()

    def switch(self, *_):
        number = getattr(self._own, "number", None)
        if number is not None and not self._finished:
            self._turns[1 - number].release()
            self._wait(number)

    def _wait(self, number):
        assert self._turns[number].acquire(timeout=_STUCK_SECONDS), "the other step is stuck"


def interleave(recorder, chance, steps):
    """Return both steps' results."""
    scheduler = _Scheduler(chance)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(recorder, "around", scheduler.maybe_switch))
        time = types.SimpleNamespace(sleep=scheduler.switch)
        stack.enter_context(mock.patch.multiple(locks, time=time, Deadline=_Deadline))
        if chance.random() < 0.3:
            # A user that finds the other in its sync takes it for paused, and syncs beside it. That
            # assumes that both are told of a failure, as they are on Linux.
            stack.enter_context(mock.patch.object(sync, "PATIENCE_SECONDS", 0))
            stack.enter_context(mock.patch.object(recorder, "failed_syncs", {}))
        stack.enter_context(mock.patch.object(futex.Futex, "wait", scheduler.switch))
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2))
        return list(threads.map(scheduler.run, range(2), steps))
