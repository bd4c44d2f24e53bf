"""The thread that reads one lane of a subscription: rounds, pauses and saves.

A lane fetches only while it has one of the subscription's slots, and keeps the rest of a large
frame only while it has one of its large slots. So memory follows `concurrency`, not the lanes.
"""

import contextlib
from collections.abc import Callable

import attrs

from kvlog_readers.callbacks import Callback, ReaderGone, describe
from kvlog_readers.consumer import LaneConsumer
from kvlog_readers.dispatcher import SAVE_INTERVAL, Dispatcher, Exhausted, Failure
from kvlog_readers.hangs import STUCK_SECONDS, HangDetector
from kvlog_readers.notes import DIED, Note, Stuck
from kvlog_readers.options import DEFAULT_BACKOFF, ReaderOptions
from kvlog_readers.pool import Pool
from kvlog_readers.retries import Retries, SetAside, may_pass
from kvlog_readers.threads import KeyLocks, Slots
from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline, now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, LaneLostError, StoreBusyError
from kvlog_store.records import Progress
from kvlog_store.threads import Wakeup, new_thread

_REMOVAL_CHECK_SECONDS = 1.0


@attrs.define(kw_only=True)
class Shared:
    """What a subscription shares with its workers."""

    marker: str | None
    callbacks: tuple[Callback, ...]
    options: ReaderOptions
    slots: Slots
    large_slots: Slots
    pool: Pool
    set_aside: SetAside | None
    on_saved: Callable[[int, int], None]
    on_error: Callable[[BaseException], None]
    keys: KeyLocks = attrs.Factory(KeyLocks)
    hangs: HangDetector = attrs.Factory(HangDetector)
    goals: dict[int, int] = attrs.Factory(dict)
    """For each lane, a position that someone is waiting to see saved."""
    stopped_by: str | None = None
    """An error that belongs to no lane, which each therefore records."""
    poison_found_at: float | None = None
    """When a message that killed its process was last set aside, on the steady clock."""


class Worker:
    """It calls the readers itself, with the lane's messages in order."""

    def __init__(self, shared: Shared, lane: LaneConsumer) -> None:
        source = self.source = lane.source
        self._shared = shared
        self._lane = lane
        self._where = source.describe(lane.lane)
        if shared.marker:
            self._where += f", marker {shared.marker!r}"
        self.wakeup = Wakeup()
        self._found = Note.parse(lane.start.failure)
        attempts, limit = lane.start.attempts, shared.options.max_attempts
        if limit and self._found.error != DIED:
            # An earlier reader may have counted a whole batch's failures against this message.
            attempts = min(attempts, limit - 1)
        self.dispatcher = self._new_dispatcher(attempts)
        self._retries = Retries(self.dispatcher, shared.options, shared.set_aside, self._where)
        self._backoff = Backoff(*DEFAULT_BACKOFF)
        self._suspects_until = 0
        if limit and self._follows_a_death():
            # The last owner died, perhaps of one of the messages that it had not saved.
            end = source.store.lane_info(lane.lane).end
            self._suspects_until = min(end, lane.position + source.read_batch_size)
        self._stopping = self._leaving = self._calling = False
        self._has_large_slot = self._needs_large_slot = False
        self._asked = self._heard = self._answered = 0
        self._removal_check = Deadline(_REMOVAL_CHECK_SECONDS)
        self._watched: tuple[Stuck, Deadline] | None = None
        self.idle = False
        """Whether it has saved all that its lane had, and waits for more."""
        self.thread = new_thread(f"kvlog-lane-{lane.lane}", self._run)

    def _new_dispatcher(self, attempts: int) -> Dispatcher:
        return Dispatcher(self._lane, attempts)

    def _follows_a_death(self) -> bool:
        return self._lane.owner_died

    # From other threads.

    def stop(self) -> None:
        self._stopping = True
        self.dispatcher.interrupt(for_good=True)
        self.wakeup.set()

    def leave(self) -> None:
        """Stop for another member, who must not wait for a stuck callback of another lane."""
        self._leaving = True
        self.stop()

    def is_calling(self) -> bool:
        return self._calling

    def is_movable(self) -> bool:
        """Whether another member could have the lane now, and would cut no pause short."""
        return not (self.is_calling() or self.dispatcher.has_pauses())

    def watch(self) -> None:
        """Called a few times a second. It saves which message the lane is stuck on."""
        if (offset := self.dispatcher.in_hand()) is None:
            self._watched = None
        elif self._watched is None or self._watched[0].offset != offset:
            self._watched = Stuck(offset, now_us()), Deadline(STUCK_SECONDS)
        elif self._watched[1].passed():
            with contextlib.suppress(KvlogError):  # the lane's own save reports it
                self._lane.save_stuck(self._watched[0])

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
        """Returns a test of whether former readers are out of use and a save has been tried."""
        ticket = self._asked = self._asked + 1
        self.dispatcher.interrupt()
        self.wakeup.set()
        return lambda: self._answered >= ticket or not self.thread.is_alive()

    # On its own thread.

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
            self._shared.on_error(error)
            self._await_calls()
            if not isinstance(error, ReaderGone):
                self.dispatcher.note(self.dispatcher.position, describe(error), attempt=False)
            with contextlib.suppress(BaseException):
                self._save()
        finally:
            self._await_calls()
            self._lane.close()
            self._limit_memory()

    def _step(self) -> None:
        process.check_fork()
        dispatcher = self.dispatcher
        if not self._lane.held():
            raise LaneLostError("the lease ran out")
        self._collect()
        if self._heard != (asked := self._asked):  # the reader that failed may have left
            self._heard = asked
            dispatcher.end_pauses()
        if dispatcher.is_waiting() and self._removal_check.passed():
            self._removal_check = Deadline(_REMOVAL_CHECK_SECONDS)
            dispatcher.forget_removed()
        if self._save_is_due() and not self._save():
            self._back_off()
            return
        try:
            busy = not dispatcher.is_paused() and self._round()
        finally:
            self._limit_memory()
        self._backoff.reset()
        if not (busy or self._save_is_due()):
            self._wait()

    def _collect(self) -> None:
        """Deal with the calls that have ended on other threads, if it has any."""

    def _await_calls(self) -> None:
        """Wait for those calls. Until then, the lane must not get another owner."""

    def _wait(self) -> None:
        lane, source, dispatcher = self._lane, self.source, self.dispatcher
        if dispatcher.position != lane.saved.position:
            seconds = min(source.read_interval, SAVE_INTERVAL)
        elif lane.fetcher.holding:
            seconds = source.read_interval
        else:
            seconds = source.store.recheck_seconds
            self.idle = not dispatcher.is_waiting()
        if dispatcher.is_waiting():
            self._drop_large()
            seconds = self._removal_check.left_up_to(min(seconds, dispatcher.pause_left()))
        self.wakeup.wait(seconds)
        self.idle = False

    def _back_off(self) -> None:
        self._drop_large()
        deadline = Deadline(self._backoff.next())
        while not (self._stopping or self._asked != self._heard or deadline.passed()):
            self.wakeup.wait(deadline.left())
            self._collect()

    def _finish(self) -> None:
        """Bring the readers level, so that a clean close repeats nothing, and save."""
        dispatcher, shared, lane = self.dispatcher, self._shared, self._lane
        if dispatcher.is_waiting():
            with contextlib.suppress(KvlogError):
                dispatcher.forget_removed()
        if not dispatcher.is_level(shared.callbacks):
            with shared.slots.holding(self._cannot_wait) as got:
                while got and not (lane.released or dispatcher.is_level(shared.callbacks)):
                    if self._deliver(self.source.read_batch_size) is not True:
                        break
        if shared.stopped_by and not Note.parse(dispatcher.progress().last_error).error:
            dispatcher.note(dispatcher.position, shared.stopped_by, attempt=False)
        self._save()

    def _cannot_wait(self) -> bool:
        return self._lane.released or (self._leaving and self._shared.hangs.is_hung)

    # Rounds.

    def _round(self) -> bool:
        """False if there is no message."""
        dispatcher, shared = self.dispatcher, self._shared
        if not self._may_fetch():
            return True
        alone, updated = self._runs_alone(), None
        # A suspect runs alone, so that a death is blamed on the right message.
        with shared.slots.holding(self._has_other_work, shared.slots.count if alone else 1) as got:
            if not got or self._stopping:
                return True
            try:
                self._calling = True
                outcome = self._deliver_next(alone)
                if outcome is True and dispatcher.save_is_due() and self._has_state_hooks():
                    updated = self._update_states()  # now, since the next lane may keep the slot
            finally:
                self._calling = False
        if isinstance(outcome, Failure):
            self._handle(outcome)
        elif updated:
            self._store(dispatcher.progress())
        elif updated is not None:
            self._back_off()
        return bool(outcome)

    def _runs_alone(self) -> bool:
        return self._lane.position < self._suspects_until

    def _deliver_next(self, alone: bool) -> Failure | bool:
        dispatcher, shared, lane = self.dispatcher, self._shared, self._lane
        # First, so that a reader who came before these messages is among the callbacks.
        if (head := lane.peek(1)) is None:
            return False
        if (limit := shared.options.max_attempts) is None:
            return self._deliver(dispatcher.room())
        progress = dispatcher.progress()
        note = Note.parse(progress.last_error)
        if progress.attempts >= limit:
            return Exhausted(shared.callbacks[0], head, Exception(note.error or DIED))
        if not alone:
            singly = lane.position < self._retries.singly_until
            return self._deliver(1 if singly else dispatcher.room())
        if not self._update_states():
            return True
        text = Note(DIED, note.stuck).text()
        self._store(attrs.evolve(progress, attempts=progress.attempts + 1, last_error=text))
        outcome = self._deliver(1)
        if outcome is True and self._update_states():
            self._store(dispatcher.progress())
        return outcome

    def _deliver(self, limit: int) -> Failure | bool:
        outcome = self.dispatcher.deliver(self._shared.callbacks, limit)
        if isinstance(outcome, Failure) and not may_pass(outcome.error):
            raise outcome.error
        return outcome

    def _handle(self, failure: Failure) -> None:
        self._retries.handle(failure, self._shared.callbacks)
        if isinstance(failure, Exhausted) and str(failure.error) == DIED:
            self._shared.poison_found_at = steady()

    def _has_other_work(self) -> bool:
        return self._stopping or self._save_is_due()

    # Memory.

    def _may_fetch(self) -> bool:
        if self._needs_large_slot:
            slots = self._shared.large_slots
            self._has_large_slot = slots.acquire(self._has_other_work, wakeup=self.wakeup)
            self._needs_large_slot = not self._has_large_slot
        return not self._needs_large_slot

    def _limit_memory(self) -> None:
        large_slots, lane = self._shared.large_slots, self._lane
        if not lane.holds_large:
            large_slots.release(self._has_large_slot)
            self._has_large_slot = False
        elif not self._has_large_slot:
            self._has_large_slot = large_slots.try_acquire()
            if not self._has_large_slot:
                self._needs_large_slot = True
                lane.seek(lane.position)

    def _drop_large(self) -> None:
        """Other lanes must not wait for its large slot during a pause."""
        if self._lane.holds_large:
            self._lane.seek(self._lane.position)
            self._limit_memory()

    # Saving.

    def _save_is_due(self) -> bool:
        lane, dispatcher = self._lane, self.dispatcher
        awaited = lane.saved.position < self._shared.goals.get(lane.lane, 0) <= dispatcher.position
        asked = self._asked != self._answered and self._may_answer()
        return awaited or asked or dispatcher.has_news or dispatcher.save_is_due()

    def _may_answer(self) -> bool:
        """Whether no former reader is still being called."""
        return True

    def _save(self) -> bool:
        """False if a reader's `update_state` failed."""
        dispatcher, lane, asked = self.dispatcher, self._lane, self._asked
        asked = asked if self._may_answer() else self._answered
        try:
            needless = dispatcher.progress() == lane.saved or lane.released
            saved = needless or not self._has_state_hooks() or self._update_states_in_turn()
            if saved and not needless:
                self._store(dispatcher.progress())
            dispatcher.has_news = False
            return saved
        finally:
            self._answered = asked

    def _has_state_hooks(self) -> bool:
        return bool(self.dispatcher.state_hooks(self._shared.callbacks))

    def _update_states_in_turn(self) -> bool:
        with self._shared.slots.holding(self._cannot_wait) as got:
            return got and self._update_states()

    def _update_states(self) -> bool:
        try:
            self.dispatcher.update_states(self._shared.callbacks)
        except Exception as error:
            logger.error("%s: update_state failed; the marker stays", self._where, exc_info=error)
            text = self.dispatcher.text_of(Note(f"update_state: {describe(error)}"))
            self._store(attrs.evolve(self._lane.saved, last_error=text))
            return False
        return True

    def _store(self, progress: Progress) -> None:
        self._lane.save(progress)
        self._shared.on_saved(self._lane.lane, progress.position)
