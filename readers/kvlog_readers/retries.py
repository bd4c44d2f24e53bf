"""What becomes of a message that has failed: a pause and another attempt, or a dead letter."""

import enum
import logging
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from kvlog_readers.callbacks import ReaderGone, Retry, UnawaitedError, describe, may_pass, storable
from kvlog_readers.calls import Run
from kvlog_readers.lane import Lane
from kvlog_readers.messages import Message
from kvlog_readers.options import DEFAULT_BACKOFF, ReaderOptions
from kvlog_store.backoff import Backoff
from kvlog_store.clock import now_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError
from kvlog_store.rows import Row, shortened

DIED = "the process ended while it was handling this message"
HUNG = "its callback did not return"
_SHOWN_KEY_BYTES = 100
_KEPT_TRACEBACKS = 64

SetAside = Callable[[Message[Any], int, str, str | None], None]
"""Stores a dead letter, with its attempts, error and traceback. It is confirmed when this ends."""


class Fate(enum.Enum):
    AGAIN = enum.auto()
    """It goes out again as it was, and this does not count."""
    RETRY = enum.auto()
    EXCUSED = enum.auto()
    """It is a dead letter, but other readers than the one that has failed still get it."""
    DOOMED = enum.auto()
    """Its dead letter could not be stored. That is tried again, and the readers are not."""
    GONE = enum.auto()


class Verdict(NamedTuple):
    fate: Fate
    row: Row = Row()
    pause: float = 0.0
    singly: bool = False
    """Whether the batch that has failed now comes one message at a time."""


def name_of(message: Message[Any]) -> str:
    """For log records."""
    key = message.key and message.key[:_SHOWN_KEY_BYTES].decode(errors="backslashreplace")
    return f"lane {message.lane}, offset {message.offset}" + (
        "" if key is None else f", key {key!r}"
    )


class Retries:
    """Its methods may block, and change nothing in a lane."""

    def __init__(self, options: ReaderOptions, set_aside: SetAside | None) -> None:
        self._options = options
        self._set_aside = set_aside
        self._letter_backoff = Backoff(*DEFAULT_BACKOFF)
        self._details: dict[tuple[int, int | None], tuple[str, str]] = {}
        """The whole error and the traceback of the latest failures."""

    def judge(self, lane: Lane, run: Run, message: Message[Any], row: Row) -> Verdict:
        error, options = run.error, self._options
        assert error is not None
        if isinstance(error, ReaderGone | UnawaitedError | KeyboardInterrupt) or not (
            options.retries or isinstance(error, Exception)
        ):
            return Verdict(Fate.AGAIN)
        if lane.is_erased(message.offset or 0):
            return Verdict(Fate.GONE)
        text, limit = describe(error), options.max_attempts
        if limit and run.size > 1:
            self._log(lane, error, "the batch from %s failed; trying it singly", name_of(message))
            is_asked = isinstance(error, Retry)
            verdict = self._retry(error, row.attempts, text) if is_asked else Verdict(Fate.AGAIN)
            return verdict._replace(singly=True)
        attempts = row.attempts + 1
        self._log(lane, error, "the message at %s failed, attempt %d", name_of(message), attempts)
        if options.retries and (attempts == limit or not isinstance(error, Retry)):
            self._keep(message, text, error)
        if limit and attempts >= limit:
            return self.give_up(lane, message, Row(0, attempts, shortened(text)), Fate.EXCUSED)
        return self._retry(error, attempts, text)

    def give_up(
        self, lane: Lane, message: Message[Any], row: Row, fate: Fate = Fate.GONE
    ) -> Verdict:
        assert self._set_aside is not None
        text, trace = self._details.get((message.lane, message.offset), ("", None))
        if shortened(text) != row.error:
            text, trace = row.error or HUNG, None
        try:
            self._set_aside(message, row.attempts, text, trace)
        except KvlogError as problem:
            logger.error("%s: cannot store a dead letter: %s", lane.describe(), problem)
            return Verdict(Fate.DOOMED, row._replace(due_us=0), self._letter_backoff.next())
        self._letter_backoff.reset()
        return Verdict(fate)

    def _retry(self, error: BaseException, attempts: int, text: str) -> Verdict:
        first, longest = self._options.backoff
        pause = min(longest, first * 2 ** min(max(attempts - 1, 0), 64)) if may_pass(error) else 0.0
        if isinstance(error, Retry) and error.after is not None:
            pause = error.after
        due_us = now_us() + round(pause * 1e6) if pause else 0
        return Verdict(Fate.RETRY, Row(due_us, attempts, shortened(text)), pause)

    def _keep(self, message: Message[Any], text: str, error: BaseException) -> None:
        place, trace = (message.lane, message.offset), "".join(traceback.format_exception(error))
        others = [item for item in self._details.items() if item[0] != place]
        self._details = dict([*others[-_KEPT_TRACEBACKS:], (place, (text, storable(trace)))])

    def _log(self, lane: Lane, error: BaseException, what: str, *arguments: object) -> None:
        if isinstance(error, Retry):  # the callback has dealt with it
            if self._options.retries and logger.isEnabledFor(logging.INFO):
                logger.info(f"%s: {what}: %s", lane.describe(), *arguments, describe(error))
        elif self._options.retries:
            logger.error(f"%s: {what}", lane.describe(), *arguments, exc_info=error)
