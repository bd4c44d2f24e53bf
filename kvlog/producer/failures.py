"""Makes sure that someone learns of each failed batch, and keeps the records of them few.

A thread has seen a batch's error once a future of one of its messages there has shown it, or its
`flush` has raised. Until then its `flush` raises. While nobody has seen it, so does anyone's.

A conflict concerns one request. Unseen, it is raised by its own thread's `flush`, or by `close`.
"""

import collections
import copy
import itertools
from typing import Any

import attrs

from kvlog.producer.batch import PendingBatch, Request, thread_of
from kvlog.producer.futures import BatchFuture
from kvlog.validation import NO_DETAILS
from kvlog_store.clock import steady
from kvlog_store.diagnostics import RAISED, logger
from kvlog_store.errors import KvlogError

ANYONE = 0
"""The caller of a message whose error is no thread's in particular."""
_QUIET_SECONDS = 1.0
_MOST_RECORDS = 10_000


@attrs.define(eq=False)
class _Tally:
    error: KvlogError
    batches: int = 0


class Failures:
    """Its caller holds the sender's lock, except in `log`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._unseen: dict[int, _Tally] = {}
        self._conflicts: dict[int, tuple[int, KvlogError]] = {}
        """Those that are unseen, by message id, each with its thread."""
        self._abandoned: collections.deque[BatchFuture[Any]] = collections.deque()
        self._logged_at = -_QUIET_SECONDS
        self.unlogged: KvlogError | None = None
        self._failed = 0

    def record(self, batch: PendingBatch, error: KvlogError | None) -> None:
        """Give a finished batch and its requests their outcomes.

        After an interrupt it is called again, which at worst reports an error once too often.
        """
        if batch.refused:
            self._record_conflicts(batch)
        [(_, only), *others] = batch.callers
        if not (error or others) and isinstance(only, Request) and not only.error:
            only.count(batch.first_id, batch.count)  # the same as below, for the usual case
            return
        runs = batch.runs()
        for caller, _ in runs:
            if error is None and isinstance(caller, Request):
                error = caller.error
        batch.unseen, batch.error, self.unlogged = {}, error, self.unlogged or error
        for caller, span in runs:
            failed = list(filter(batch.has_failed, span)) if error else None
            self._failed += len(failed or ())
            if isinstance(caller, Request):
                if caller.error:
                    continue  # its first failure stands for these
                caller.count(
                    batch.first_id + span.start, (failed[0] if failed else span.stop) - span.start
                )
            if failed and (cause := batch.error_of(failed[0])):
                self._tally(batch, thread_of(caller), cause)
                self._tally(batch, ANYONE, cause)
                if isinstance(caller, Request):
                    caller.error, caller.failed_in = _own_copy(cause, caller), batch

    def _record_conflicts(self, batch: PendingBatch) -> None:
        for index, refusal in (batch.refused or {}).items():
            details = (batch.details or {}).get(index, NO_DETAILS)
            unwatched = details.expected_offset is not None and not details.awaited
            if unwatched and isinstance(refusal, KvlogError):
                self._conflicts[batch.first_id + index] = thread_of(batch.caller_of(index)), refusal
        _limit(self._conflicts)

    def conflict_seen(self, message_id: int) -> None:
        self._conflicts.pop(message_id, None)

    def _tally(self, batch: PendingBatch, who: int, error: KvlogError) -> None:
        if batch.unseen is not None and who not in batch.unseen:
            tally = self._unseen.setdefault(who, _Tally(error))
            tally.batches += 1
            batch.unseen[who] = tally
            _limit(self._unseen)  # their threads may have ended

    def seen(self, batch: PendingBatch, thread: int) -> None:
        for who in (thread, ANYONE):
            if batch.unseen and (tally := batch.unseen.pop(who, None)):
                tally.batches -= 1
                if not tally.batches and self._unseen.get(who) is tally:
                    del self._unseen[who]

    def abandon(self, future: BatchFuture[Any]) -> None:
        """Whoever would have seen this future's error has stopped waiting."""
        self._abandoned.append(future)
        self._check_abandoned()

    def _check_abandoned(self) -> None:
        while self._abandoned and self._abandoned[0].batch.done:
            if error := self._abandoned.popleft().error():
                self._unseen.setdefault(ANYONE, _Tally(error)).batches += 1

    def take(self, thread: int, *, closing: bool) -> KvlogError | None:
        """What this thread's `flush` or `close` must raise."""
        for _ in range(len(self._abandoned)):  # they need not be in the order of their batches
            self._check_abandoned()
            self._abandoned.rotate()
        own, anyones = self._unseen.pop(thread, None), self._unseen.pop(ANYONE, None)
        tally = own or anyones
        if tally:
            return tally.error
        due = [at for at, (who, _) in self._conflicts.items() if closing or who == thread]
        conflicts = [self._conflicts.pop(at)[1] for at in due]
        return conflicts[0] if conflicts else None

    def log(self) -> None:
        """At most once a second: a logging handler may be adding these records to this log."""
        error, self.unlogged = self.unlogged, None
        if error and steady() - self._logged_at >= _QUIET_SECONDS:
            count, self._failed, self._logged_at = self._failed, 0, steady()
            text = "log %r: %d of its messages failed: %s"
            logger.error(text, self._name, count, error, extra={RAISED: True})
            self._logged_at = steady()


def _limit(records: dict[int, Any]) -> None:
    for oldest in list(itertools.islice(records, max(0, len(records) - _MOST_RECORDS))):
        del records[oldest]


def say_accepted(error: BaseException, count: int) -> None:
    said = f"add_many had accepted {count} messages"
    if isinstance(error, KvlogError | TypeError) and len(error.args) == 1:
        error.args = (f"{error.args[0]} ({said})",)
    else:
        error.add_note(said)
    vars(error)["accepted"] = count


def _own_copy(error: KvlogError, request: Request) -> KvlogError:
    """Other calls share the batch's error, and each has its own count of what is stored."""
    if not request.counts:
        return error
    own = copy.copy(error)
    own.__cause__ = error.__cause__
    say_accepted(own, request.stored)
    return own
