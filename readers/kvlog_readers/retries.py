"""What becomes of a message that has failed: a pause and another attempt, or a dead letter."""

from collections.abc import Callable, Sequence
from typing import Any

from kvlog_readers.callbacks import Callback, Retry, UnawaitedError, describe
from kvlog_readers.dispatcher import Attempts, Dispatcher, Exhausted, Failure
from kvlog_readers.messages import Message
from kvlog_readers.options import DEFAULT_BACKOFF, ReaderOptions
from kvlog_store.backoff import Backoff
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError

SetAside = Callable[[Message[Any], int, str], None]
"""Stores a dead letter, given its attempts and its error, and returns once that is confirmed."""


def may_pass(error: BaseException) -> bool:
    """`SystemExit` and its kind stop the subscription."""
    return isinstance(error, Exception) and not isinstance(error, UnawaitedError)


class Retries:
    def __init__(
        self, dispatcher: Dispatcher, options: ReaderOptions, set_aside: SetAside | None, where: str
    ) -> None:
        self.singly_until = 0
        """The end of a batch that has failed, whose messages now come one at a time."""
        self._dispatcher = dispatcher
        self._options = options
        self._set_aside = set_aside
        self._where = where
        self._letter_backoff = Backoff(*DEFAULT_BACKOFF)

    def handle(self, failure: Failure, callbacks: Sequence[Callback]) -> None:
        """Raises the failure's error if trying again cannot help."""
        dispatcher, error, limit = self._dispatcher, failure.error, self._options.max_attempts
        offsets = failure.messages.offsets
        if not may_pass(error):
            raise error
        if isinstance(failure, Exhausted):
            self._give_up(failure, dispatcher.attempts_at(offsets[0]), str(error), callbacks)
        elif limit and len(offsets) > 1:
            self._log(error, "a batch failed; trying its messages one by one")
            self.singly_until = offsets[-1] + 1
            if isinstance(error, Retry):
                self._pause(dispatcher.note(offsets[0], describe(error), attempt=False), error)
        else:
            attempts = dispatcher.note(offsets[0], text := describe(error), attempt=True)
            message = failure.messages[0]
            what = "message (%s, %d) failed, attempt %d"
            self._log(error, what, message.sender_id, message.id, attempts.count)
            if limit and attempts.count >= limit:
                self._give_up(failure, attempts, text, callbacks)
            else:
                self._pause(attempts, error)

    def _log(self, error: BaseException, what: str, *arguments: object) -> None:
        if isinstance(error, Retry):  # the callback has dealt with it
            logger.info(f"%s: {what}: %s", self._where, *arguments, describe(error))
        else:
            logger.error(f"%s: {what}", self._where, *arguments, exc_info=error)

    def _pause(self, attempts: Attempts, error: BaseException) -> None:
        if isinstance(error, Retry) and error.after is not None:
            seconds = error.after
        else:
            attempts.backoff = attempts.backoff or Backoff(*self._options.backoff)
            seconds = attempts.backoff.next()
        self._dispatcher.pause(attempts.offset, seconds)

    def _give_up(
        self, failure: Failure, attempts: Attempts, error: str, callbacks: Sequence[Callback]
    ) -> None:
        assert self._set_aside is not None
        if not attempts.is_dead_letter:  # a second reader may fail on it too
            try:
                self._set_aside(failure.messages[0], attempts.count, error)
            except KvlogError as problem:
                logger.error("%s: cannot store a dead letter: %s", self._where, problem)
                self._dispatcher.pause(attempts.offset, self._letter_backoff.next())
                return
            self._letter_backoff.reset()
        attempts.is_dead_letter, attempts.count, attempts.backoff = True, 0, None
        excused = callbacks if isinstance(failure, Exhausted) else [failure.callback]
        self._dispatcher.excuse(excused, attempts.offset, callbacks)
