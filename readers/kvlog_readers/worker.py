"""The thread that reads one lane of a subscription: rounds, retries, dead letters and saves."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import attrs

from kvlog_readers.callbacks import Callback, ReaderGone
from kvlog_readers.dispatcher import Dispatcher, Failure, UnawaitedError, describe, refuse_coroutine
from kvlog_readers.fetcher import Fetcher, Source
from kvlog_readers.messages import Message
from kvlog_readers.threads import Slots, Wakeup
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, LaneLostError, StoreBusyError
from kvlog_store.protocol import Lease
from kvlog_store.records import Progress

SAVE_INTERVAL = 0.2
_POLL_INTERVAL = 5.0
"""In case a watcher's hint is lost."""
_FIRST_BACKOFF = 0.02
_LONGEST_BACKOFF = 5.0
DIED = "the process ended while it was handling this message"


Bury = Callable[[Message[Any], int, str], None]
"""Stores a dead letter, given its attempts and its error, and returns once that is confirmed."""


@attrs.define(kw_only=True)
class Team:
    """What a subscription shares with its workers."""

    source: Source
    marker: str | None
    callbacks: tuple[Callback, ...]
    slots: Slots
    max_attempts: int | None
    bury: Bury | None
    on_saved: Callable[[int, int], None]
    on_error: Callable[[BaseException], None]
    goals: dict[int, int] = attrs.Factory(dict)
    """For each lane, a position that someone is waiting to see saved."""


class Worker:
    def __init__(self, team: Team, lane: int, progress: Progress, lease: Lease | None) -> None:
        source = team.source
        self._team = team
        self._lane = lane
        self._where = source.describe(lane) + (f", marker {team.marker!r}" if team.marker else "")
        fetcher = Fetcher(
            source, lane, progress.position, marker=team.marker, lag=source.read_lag_time
        )
        if team.max_attempts and progress.last_error != DIED:
            # An earlier reader may have counted a whole batch's failures against this message.
            attempts = min(progress.attempts, team.max_attempts - 1)
            progress = attrs.evolve(progress, attempts=attempts)
        self.dispatcher = Dispatcher(fetcher, progress, decode=source.codec is not None)
        self._lease = lease
        self._lease_in_use = threading.Lock()
        self._saved = progress
        self._saved_at = steady()
        self._served: set[Callback] = set()
        self._setbacks = 0
        self._singly_until = self._warily_until = 0
        self._buried = -1
        if lease and lease.found.owner and team.max_attempts:
            # The last owner died, perhaps of one of the messages that it had not saved.
            end = source.store.lane_info(lane).end
            self._warily_until = min(end, progress.position + source.read_batch_size)
        self.stopping = False
        self._revoked = False
        self._asked = self._answered = 0
        self.wakeup = Wakeup()
        self.thread = threading.Thread(target=self._run, name=f"kvlog-lane-{lane}", daemon=True)

    def stop(self) -> None:
        self.stopping = self.dispatcher.interrupt = True
        self.wakeup.set()

    def revoke(self) -> None:
        """Give up the lane under a stuck callback. Nothing is saved from here on."""
        self._revoked = True
        self._release()

    def ask_to_save(self) -> Callable[[], bool]:
        """Returns a test of whether the round in hand has ended and a save has been tried."""
        ticket = self._asked = self._asked + 1
        self.dispatcher.interrupt = True
        self.wakeup.set()
        return lambda: self._answered >= ticket or not self.thread.is_alive()

    def _run(self) -> None:
        try:
            while not self.stopping:
                try:
                    self._step()
                except StoreBusyError as error:
                    logger.warning("%s: %s; trying again", self._where, error)
                    self._back_off()
            self._finish()
        except LaneLostError:
            logger.warning("%s: the lane was taken over; unsaved messages come again", self._where)
        except BaseException as error:
            if not isinstance(error, ReaderGone):
                self.dispatcher.note(self.dispatcher.position, describe(error), attempt=False)
            with contextlib.suppress(BaseException):
                self._save()
            self._team.on_error(error)
        finally:
            self._release()
            self.dispatcher.fetcher.close()

    def _release(self) -> None:
        with self._lease_in_use:
            if self._lease:
                self._lease.close()

    def _step(self) -> None:
        dispatcher, source = self.dispatcher, self._team.source
        dispatcher.interrupt = False
        if self._lease and not self._lease.held():
            raise LaneLostError("the lease ran out")
        if self._save_is_due() and not self._save():
            self._back_off()
        elif dispatcher.fetch():
            if failure := self._round():
                self._handle(failure)
        elif dispatcher.progress() != self._saved:
            if not self._save_is_due():
                self.wakeup.wait(min(source.read_interval, SAVE_INTERVAL))
        else:
            self.wakeup.wait(source.read_interval if dispatcher.fetcher.holding else _POLL_INTERVAL)

    def _round(self) -> Failure | None:
        dispatcher, team = self.dispatcher, self._team
        progress = dispatcher.progress()
        if team.max_attempts and progress.attempts >= team.max_attempts:
            self._bury(dispatcher.head(), progress.attempts, progress.last_error or DIED, None)
            return None
        wary = progress.position < self._warily_until
        unsaved = progress.position - self._saved.position
        limit = max(1, team.source.read_batch_size - unsaved)
        if wary or progress.position < self._singly_until:
            limit = 1
        # A wary round runs alone, so that a death is blamed on the right lane.
        with team.slots.holding(lambda: self.stopping, every=wary) as got:
            if not got or self.stopping:
                return None
            if wary:
                if not self._update_states():
                    return None
                self._store(attrs.evolve(progress, attempts=progress.attempts + 1, last_error=DIED))
            failure = self._deliver(limit)
            if wary and not failure and self._update_states():
                self._store(dispatcher.progress())
            return failure

    def _deliver(self, limit: int) -> Failure | None:
        callbacks = self._team.callbacks
        self._served.update(callbacks)
        before = self.dispatcher.position
        failure = self.dispatcher.deliver(callbacks, limit)
        if self.dispatcher.position > before:
            self._setbacks = 0
        if failure and not _may_pass(failure.error):
            raise failure.error
        return failure

    def _handle(self, failure: Failure) -> None:
        message, limit = failure.messages[0], self._team.max_attempts
        error = describe(failure.error)
        if limit and len(failure.messages) > 1:
            logger.error(
                "%s: a batch failed; trying its messages one by one",
                self._where,
                exc_info=failure.error,
            )
            self._singly_until = failure.messages[-1]._position + 1
            return
        attempts = self.dispatcher.note(message._position, error, attempt=True)
        logger.error(
            "%s: message (%s, %d) failed, attempt %d",
            self._where,
            message.sender_id,
            message.id,
            attempts,
            exc_info=failure.error,
        )
        if limit and attempts >= limit:
            self._bury(message, attempts, error, failure.callback)
        else:
            self._save()
            self._back_off()

    def _bury(self, message: Message[Any], attempts: int, error: str, by: Callback | None) -> None:
        team = self._team
        assert team.bury is not None
        if self._buried != message._position:  # a second reader may fail on it too
            try:
                team.bury(message, attempts, error)
            except KvlogError as problem:
                logger.error("%s: cannot store a dead letter: %s", self._where, problem)
                self._save()
                self._back_off()
                return
            self._buried = message._position
        self.dispatcher.excuse([by] if by else team.callbacks, message._position, team.callbacks)
        self._setbacks = 0
        self._save()

    def _back_off(self) -> None:
        deadline = Deadline(min(_FIRST_BACKOFF * 2 ** min(self._setbacks, 16), _LONGEST_BACKOFF))
        self._setbacks += 1
        while not (self.stopping or self._asked != self._answered or deadline.passed()):
            self.wakeup.wait(deadline.left())

    def _finish(self) -> None:
        """Bring the readers level, so that a clean close repeats nothing, and save."""
        if not self.dispatcher.is_level(self._team.callbacks):
            with self._team.slots.holding(lambda: self._revoked):
                while not (self._revoked or self.dispatcher.is_level(self._team.callbacks)):
                    if self._deliver(self._team.source.read_batch_size):
                        break
        self._save()

    def _save_is_due(self) -> bool:
        position, saved = self.dispatcher.position, self._saved.position
        return self._asked != self._answered or (
            position > saved
            and (
                position - saved >= self._team.source.read_batch_size
                or saved < self._team.goals.get(self._lane, 0) <= position
                or steady() - self._saved_at >= SAVE_INTERVAL
            )
        )

    def _save(self) -> bool:
        """False if a reader's `update_state` failed."""
        asked = self._asked
        try:
            if self.dispatcher.progress() == self._saved or self._revoked:
                return True
            if self._state_hooks():
                with self._team.slots.holding(lambda: self._revoked) as got:
                    if not got or not self._update_states():
                        return False
            self._store(self.dispatcher.progress())
            return True
        finally:
            self._answered = asked

    def _state_hooks(self) -> list[Callable[[], object]]:
        # Also those of readers that have left since they were served.
        callbacks = dict.fromkeys((*self._team.callbacks, *self._served))
        return [callback.update_state for callback in callbacks if callback.update_state]

    def _update_states(self) -> bool:
        try:
            for update_state in self._state_hooks():
                refuse_coroutine(update_state())
        except Exception as error:
            logger.error("%s: update_state failed; the marker stays", self._where, exc_info=error)
            text = describe(error).encode()[:200].decode(errors="ignore")
            self._store(attrs.evolve(self._saved, last_error=f"update_state: {text}"))
            return False
        return True

    def _store(self, progress: Progress) -> None:
        with self._lease_in_use:
            if self._lease:
                self._lease.save(progress)
        if progress.position == self.dispatcher.position:
            self._served.clear()
        self._saved, self._saved_at = progress, steady()
        self._team.on_saved(self._lane, progress.position)


def _may_pass(error: BaseException) -> bool:
    """`SystemExit` and its kind stop the subscription."""
    return isinstance(error, Exception) and not isinstance(error, UnawaitedError)
