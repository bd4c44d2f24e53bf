"""A lane's thread for the orders "key" and "none": it starts jobs, and waits for none of them.

A death among jobs that ran side by side cannot be blamed on any one, and is seldom a message's
fault. So the next owner only notes that it is *recovering*, and goes on at full speed. If it dies
among the same jobs, the owner after it gives the first of them alone, as any `Worker` does.
"""

import contextlib
import os

from kvlog_readers.consumer import LaneConsumer
from kvlog_readers.jobs import JobDispatcher
from kvlog_readers.notes import DIED
from kvlog_readers.worker import Shared, Worker
from kvlog_store.clock import NEVER, Deadline, steady
from kvlog_store.errors import StoreBusyError

_MOST_A_ROUND = 256
_CHECK_SECONDS = 0.25
_SUSPECTS_A_SLOT = 2
"""The marker follows closely in a recovery, so a poison message is seldom further from it."""
_CLAIMING_SECONDS = 5.0
"""Lanes that are claimed within this time of each other were left by the same death."""


class JobWorker(Worker):
    dispatcher: JobDispatcher

    def __init__(self, shared: Shared, lane: LaneConsumer) -> None:
        super().__init__(shared, lane)
        self._pid = os.getpid()
        self._claimed_at = steady()
        self._next_check = NEVER
        if lane.position < self._suspects_until:
            self.dispatcher.recovering = self.dispatcher.has_news = True
        self._searching = (lane.owner_died and self._found.recovering) or self._found.error == DIED

    def _new_dispatcher(self, attempts: int) -> JobDispatcher:
        shared = self._shared
        return JobDispatcher(
            self._lane,
            attempts,
            shared.options,
            slots=shared.slots,
            keys=shared.keys,
            pool=shared.pool,
            wake=self.wakeup.set,
        )

    def _follows_a_death(self) -> bool:
        return self._lane.owner_died or self._found.recovering or self._found.error == DIED

    def is_calling(self) -> bool:
        return bool(self.dispatcher.running) or super().is_calling()

    def _runs_alone(self) -> bool:
        shared, lane = self._shared, self._lane
        if self._searching:
            found_at = shared.poison_found_at
            found = found_at is not None and found_at > self._claimed_at - _CLAIMING_SECONDS
            accused = self._found.error == DIED and lane.position == lane.start.position
            few = self.dispatcher.delivered < _SUSPECTS_A_SLOT * shared.options.concurrency
            self._searching = super()._runs_alone() and (accused or (few and not found))
        return self._searching

    def _round(self) -> bool:
        jobs, slots = self.dispatcher, self._shared.slots
        if jobs.recovering and jobs.has_tried(self._suspects_until):
            jobs.recovering, jobs.has_news = False, True
        if self._runs_alone():
            return super()._round()
        if not jobs.may_start():
            return False
        self._next_check = Deadline(_CHECK_SECONDS)
        if not (self._may_fetch() and slots.acquire(self._has_other_work, wakeup=self.wakeup)):
            return True
        has_slot = True
        try:
            for _ in range(_MOST_A_ROUND):
                if self._stopping or not has_slot:
                    break
                if jobs.take(self._shared.callbacks):
                    has_slot = slots.try_acquire()
                elif not jobs.admit():
                    return jobs.has_events
        finally:
            slots.release(has_slot)
            jobs.start()
        return True

    def _has_other_work(self) -> bool:
        jobs = self.dispatcher
        must_check = bool(jobs.running) and self._next_check.passed()  # on their executors
        return jobs.has_events or must_check or super()._has_other_work()

    def _collect(self) -> None:
        jobs = self.dispatcher
        jobs.collect(self._shared.callbacks)
        while jobs.failures:
            self._handle(jobs.failures.popleft())

    def _finish(self) -> None:
        jobs = self.dispatcher
        while jobs.running and self._lane.held():
            self.wakeup.wait(_CHECK_SECONDS)
            self._collect()
            if self._save_is_due():
                with contextlib.suppress(StoreBusyError):
                    self._save()
        self._await_calls()
        super()._finish()

    def _await_calls(self) -> None:
        jobs = self.dispatcher
        while jobs.running and os.getpid() == self._pid:
            self.wakeup.wait(_CHECK_SECONDS)
            jobs.collect(self._shared.callbacks, go_on=False)

    def _drop_large(self) -> None:
        if not self.dispatcher.running:
            super()._drop_large()

    def _may_answer(self) -> bool:
        return self.dispatcher.calls_only(self._shared.callbacks)

    def _update_states_in_turn(self) -> bool:
        """It runs beside other jobs in any case, so it need not wait for a slot."""
        return self._update_states()
