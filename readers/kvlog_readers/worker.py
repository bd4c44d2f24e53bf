"""The thread that reads one lane of a subscription: rounds, retries, dead letters and saves.

A lane fetches only while it has one of the subscription's slots, and keeps the rest of a large
frame only while it has one of its large slots. So memory follows `concurrency`, not the lanes.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs

from kvlog_readers.callbacks import Callback, ReaderGone, UnawaitedError
from kvlog_readers.consumer import LaneConsumer
from kvlog_readers.dispatcher import SAVE_INTERVAL, Dispatcher, Failure, describe, shortened
from kvlog_readers.messages import Message
from kvlog_readers.threads import Slots
from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, LaneLostError, StoreBusyError
from kvlog_store.records import Progress
from kvlog_store.threads import Wakeup, new_thread

DIED = "the process ended while it was handling this message"

SetAside = Callable[[Message[Any], int, str], None]
"""Stores a dead letter, given its attempts and its error, and returns once that is confirmed."""


@attrs.define(kw_only=True)
class Shared:
    """What a subscription shares with its workers."""

    marker: str | None
    callbacks: tuple[Callback, ...]
    slots: Slots
    large_slots: Slots
    max_attempts: int | None
    set_aside: SetAside | None
    on_saved: Callable[[int, int], None]
    on_error: Callable[[BaseException], None]
    goals: dict[int, int] = attrs.Factory(dict)
    """For each lane, a position that someone is waiting to see saved."""
    stopped_by: str | None = None
    """An error that belongs to no lane, which each therefore records."""


class Worker:
    def __init__(self, shared: Shared, lane: LaneConsumer) -> None:
        source = self.source = lane.source
        self._shared = shared
        self._lane = lane
        self._where = source.describe(lane.lane)
        if shared.marker:
            self._where += f", marker {shared.marker!r}"
        attempts = lane.start.attempts
        if shared.max_attempts and lane.start.last_error != DIED:
            # An earlier reader may have counted a whole batch's failures against this message.
            attempts = min(attempts, shared.max_attempts - 1)
        self.dispatcher = Dispatcher(lane, attempts)
        self._backoff = Backoff(0.02, 5.0)
        self._singly_until = self._warily_until = 0
        self._set_aside_at = -1
        if lane.owner_died and shared.max_attempts:
            # The last owner died, perhaps of one of the messages that it had not saved.
            end = source.store.lane_info(lane.lane).end
            self._warily_until = min(end, lane.position + source.read_batch_size)
        self._stopping = self._has_large_slot = self._needs_large_slot = False
        self._asked = self._answered = 0
        self.idle = False
        """Whether it has saved all that its lane had, and waits for more."""
        self.wakeup = Wakeup()
        self.thread = new_thread(f"kvlog-lane-{lane.lane}", self._run)

    def stop(self) -> None:
        self._stopping = True
        self.dispatcher.interrupt(for_good=True)
        self.wakeup.set()

    def after_fork(self) -> None:
        """Its thread lives on in a child of gevent, or of a fork in its callback."""
        self._lane.released = True
        self.stop()

    def revoke(self) -> None:
        """Give up the lane under a stuck callback, and save what came before its message.

        That is left out if a reader has `update_state`, which must not run beside its callback.
        """
        callbacks = self._shared.callbacks
        try:
            with contextlib.suppress(KvlogError):  # those messages then come again
                if not self.dispatcher.state_hooks(callbacks):
                    self._lane.save(self.dispatcher.finished_so_far(callbacks))
        finally:
            self._lane.release()

    def ask_to_save(self) -> Callable[[], bool]:
        """Returns a test of whether the round in hand has ended and a save has been tried."""
        ticket = self._asked = self._asked + 1
        self.dispatcher.interrupt()
        self.wakeup.set()
        return lambda: self._answered >= ticket or not self.thread.is_alive()

    def _run(self) -> None:
        try:
            while not self._stopping:
                try:
                    self._step()
                except StoreBusyError as error:
                    logger.warning("%s: %s; trying again", self._where, error)
                    self._back_off()
            self._finish()
        except LaneLostError:
            if not self._lane.released:
                logger.warning(
                    "%s: the lane was taken over; unsaved messages come again", self._where
                )
        except BaseException as error:
            if not isinstance(error, ReaderGone):
                self.dispatcher.note(self._lane.position, describe(error), attempt=False)
            with contextlib.suppress(BaseException):
                self._save()
            self._shared.on_error(error)
        finally:
            self._lane.close()
            self._limit_memory()

    def _step(self) -> None:
        process.check_fork()
        lane, source = self._lane, self.source
        if not lane.held():
            raise LaneLostError("the lease ran out")
        if self._save_is_due() and not self._save():
            self._back_off()
            return
        try:
            outcome = self._round()
        finally:
            self._limit_memory()
        if isinstance(outcome, Failure):
            may_go_on = self._handle(outcome)
            del outcome  # its message may be large, and the pause long
            if not (self._save() and may_go_on):
                self._back_off()
        elif outcome or self._save_is_due():
            pass
        elif lane.position != lane.saved.position:
            self.wakeup.wait(min(source.read_interval, SAVE_INTERVAL))
        elif lane.fetcher.holding:
            self.wakeup.wait(source.read_interval)
        else:
            self.idle = True
            self.wakeup.wait(source.store.recheck_seconds)
            self.idle = False

    def _round(self) -> Failure | bool:
        """False if there is no message."""
        dispatcher, shared, lane = self.dispatcher, self._shared, self._lane
        if self._needs_large_slot:
            self._has_large_slot = shared.large_slots.acquire(self._has_other_work)
            if not self._has_large_slot:
                return True
            self._needs_large_slot = False
        wary = lane.position < self._warily_until
        # A wary round runs alone, so that a death is blamed on the right lane.
        with shared.slots.holding(self._has_other_work, shared.slots.count if wary else 1) as got:
            if not got or self._stopping:
                return True
            # First, so that a reader who came before these messages is among the callbacks.
            if (head := lane.peek(1)) is None:
                return False
            if shared.max_attempts is None:
                return self._deliver(dispatcher.room())
            progress = dispatcher.progress()
            if progress.attempts >= shared.max_attempts:
                return _Exhausted(shared.callbacks[0], head, Exception(progress.last_error or DIED))
            if not wary:
                return self._deliver(1 if lane.position < self._singly_until else dispatcher.room())
            if not self._update_states():
                return True
            self._store(attrs.evolve(progress, attempts=progress.attempts + 1, last_error=DIED))
            outcome = self._deliver(1)
            if outcome is True and self._update_states():
                self._store(dispatcher.progress())
            return outcome

    def _has_other_work(self) -> bool:
        return self._stopping or self._save_is_due()

    def _limit_memory(self) -> None:
        large_slots, lane = self._shared.large_slots, self._lane
        if not lane.holds_large:
            large_slots.release(self._has_large_slot)
            self._has_large_slot = False
        elif not self._has_large_slot:
            self._has_large_slot = large_slots.acquire(lambda: True)
            if not self._has_large_slot:
                self._needs_large_slot = True
                lane.seek(lane.position)

    def _deliver(self, limit: int) -> Failure | bool:
        before = self.dispatcher.delivered
        outcome = self.dispatcher.deliver(self._shared.callbacks, limit)
        if self.dispatcher.delivered > before:
            self._backoff.reset()
        if isinstance(outcome, Failure) and not _may_pass(outcome.error):
            raise outcome.error
        return outcome

    def _handle(self, failure: Failure) -> bool:
        """Whether the next round may start at once."""
        offsets, limit = failure.messages.offsets, self._shared.max_attempts
        if isinstance(failure, _Exhausted):
            return self._give_up_on(
                failure, self.dispatcher.progress().attempts, str(failure.error)
            )
        if limit and len(offsets) > 1:
            logger.error(
                "%s: a batch failed; trying its messages one by one",
                self._where,
                exc_info=failure.error,
            )
            self._singly_until = offsets[-1] + 1
            return True
        error = describe(failure.error)
        attempts = self.dispatcher.note(offsets[0], error, attempt=True)
        logger.error(
            "%s: message (%s, %d) failed, attempt %d",
            self._where,
            failure.messages[0].sender_id,
            failure.messages[0].id,
            attempts,
            exc_info=failure.error,
        )
        return (
            limit is not None and attempts >= limit and self._give_up_on(failure, attempts, error)
        )

    def _give_up_on(self, failure: Failure, attempts: int, error: str) -> bool:
        shared, offset = self._shared, failure.messages.offsets[0]
        assert shared.set_aside is not None
        if self._set_aside_at != offset:  # a second reader may fail on it too
            try:
                shared.set_aside(failure.messages[0], attempts, error)
            except KvlogError as problem:
                logger.error("%s: cannot store a dead letter: %s", self._where, problem)
                return False
            self._set_aside_at = offset
        excused = shared.callbacks if isinstance(failure, _Exhausted) else [failure.callback]
        self.dispatcher.excuse(excused, offset, shared.callbacks)
        self._backoff.reset()
        return True

    def _back_off(self) -> None:
        if self._lane.holds_large:  # other lanes must not wait for its slot in the meantime
            self._lane.seek(self._lane.position)
            self._limit_memory()
        deadline = Deadline(self._backoff.next())
        while not (self._stopping or self._asked != self._answered or deadline.passed()):
            self.wakeup.wait(deadline.left())

    def _finish(self) -> None:
        """Bring the readers level, so that a clean close repeats nothing, and save."""
        dispatcher, shared, lane = self.dispatcher, self._shared, self._lane
        if not dispatcher.is_level(shared.callbacks):
            with shared.slots.holding(lambda: lane.released):
                while not (lane.released or dispatcher.is_level(shared.callbacks)):
                    if self._deliver(self.source.read_batch_size) is not True:
                        break
        if shared.stopped_by and not dispatcher.progress().last_error:
            dispatcher.note(lane.position, shared.stopped_by, attempt=False)
        self._save()

    def _save_is_due(self) -> bool:
        lane = self._lane
        awaited = lane.saved.position < self._shared.goals.get(lane.lane, 0) <= lane.position
        return awaited or self._asked != self._answered or self.dispatcher.save_is_due()

    def _save(self) -> bool:
        """False if a reader's `update_state` failed."""
        asked, lane = self._asked, self._lane
        try:
            if self.dispatcher.progress() == lane.saved or lane.released:
                return True
            if self.dispatcher.state_hooks(self._shared.callbacks):
                with self._shared.slots.holding(lambda: lane.released) as got:
                    if not got or not self._update_states():
                        return False
            self._store(self.dispatcher.progress())
            return True
        finally:
            self._answered = asked

    def _update_states(self) -> bool:
        try:
            self.dispatcher.update_states(self._shared.callbacks)
        except Exception as error:
            logger.error("%s: update_state failed; the marker stays", self._where, exc_info=error)
            text = shortened(f"update_state: {describe(error)}")
            self._store(attrs.evolve(self._lane.saved, last_error=text))
            return False
        return True

    def _store(self, progress: Progress) -> None:
        self._lane.save(progress)
        self._shared.on_saved(self._lane.lane, progress.position)


class _Exhausted(Failure):
    """The message had used up its attempts before this round, for all readers."""


def _may_pass(error: BaseException) -> bool:
    """`SystemExit` and its kind stop the subscription."""
    return isinstance(error, Exception) and not isinstance(error, UnawaitedError)
