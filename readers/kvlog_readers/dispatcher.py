"""Hands one lane's messages to its readers, and knows how far they have all come.

Rules:

- `position` passes a message only when every reader has returned from it, or it is a dead letter.
- A reader that has returned from a message does not get it again from this object.
- No threads, waits or saves here: the caller decides on those between rounds.
"""

import types
from collections.abc import Sequence
from typing import Any

import attrs

from kvlog_readers.callbacks import ASYNC_REFUSAL, Callback
from kvlog_readers.fetcher import Fetcher
from kvlog_readers.messages import Batch, Message
from kvlog_store.records import MAX_ERROR_BYTES, Progress


@attrs.frozen
class Failure:
    callback: Callback
    messages: Batch[Any]
    """What the reader was given: one message, unless it takes batches."""
    error: BaseException


class UnawaitedError(TypeError):
    """A reader returned a coroutine. Trying again cannot help."""


def describe(error: BaseException) -> str:
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        text = type(error).__name__
    return text.encode(errors="backslashreplace").decode()


def refuse_coroutine(result: object) -> None:
    if isinstance(result, types.CoroutineType):
        result.close()
        raise UnawaitedError(ASYNC_REFUSAL)


class Dispatcher:
    def __init__(self, fetcher: Fetcher, progress: Progress, *, decode: bool) -> None:
        self.fetcher = fetcher
        self.position = progress.position
        self.interrupt = False
        """Set from any thread, to end the round after the message in hand."""
        self._decode = decode
        self._missed_before = progress.missed
        self._batch: Batch[Any] | None = None
        self._ahead: dict[Callback, int] = {}
        self._failed_at = progress.position
        self._attempts = progress.attempts
        self._last_error = progress.last_error

    def progress(self) -> Progress:
        failing = self._failed_at == self.position
        return Progress(
            position=self.position,
            attempts=self._attempts if failing else 0,
            last_error=self._last_error if failing else None,
            missed=self._missed_before + self.fetcher.missed,
        )

    def fetch(self) -> bool:
        """Whether there is a message to deliver."""
        if not self._batch or self.position >= self._batch._positions.stop:
            self._batch = self.fetcher.next()
            self.position = self._batch._positions.start if self._batch else self.fetcher.position
        return self._batch is not None

    def head(self) -> Message[Any]:
        return self._span(1)[0]

    def is_level(self, callbacks: Sequence[Callback]) -> bool:
        return all(self._done(callback) == self.position for callback in callbacks)

    def deliver(self, callbacks: Sequence[Callback], limit: int) -> Failure | None:
        """One round of at most `limit` messages, after `fetch` has said yes."""
        self._advance(callbacks)
        lead = max(map(self._done, callbacks))
        if lead > self.position:
            turn = [min(callbacks, key=self._done)]
            limit = min(limit, lead - self.position)
        else:
            # Readers of single messages set the pace, since they can be interrupted.
            turn = [callback for callback in callbacks if not callback.batched] or [callbacks[0]]
        messages = self._span(limit)
        failure = None
        if self._decode:
            messages, failure = _decodable(messages, turn[0])
        if messages:
            failure = (self._give_batch if turn[0].batched else self._give_each)(turn, messages)
        self._advance(callbacks)
        return failure

    def note(self, position: int, error: str, *, attempt: bool) -> int:
        """Record an error at a message, and return how often that message has failed."""
        if position != self._failed_at:
            self._failed_at, self._attempts = position, 0
        self._attempts += attempt
        self._last_error = error.encode()[:MAX_ERROR_BYTES].decode(errors="ignore")
        return self._attempts

    def excuse(
        self, excused: Sequence[Callback], position: int, callbacks: Sequence[Callback]
    ) -> None:
        """Let some readers pass the message at `position`, which is now a dead letter."""
        self._ahead.update(dict.fromkeys(excused, position + 1))
        self._attempts = 0
        self._advance(callbacks)

    def _done(self, callback: Callback) -> int:
        return max(self._ahead.get(callback, 0), self.position)

    def _advance(self, callbacks: Sequence[Callback]) -> None:
        self.position = min(map(self._done, callbacks))
        self._ahead = {key: done for key, done in self._ahead.items() if done > self.position}

    def _span(self, limit: int) -> Batch[Any]:
        assert self._batch is not None
        first = self.position - self._batch._positions.start
        return self._batch[first : first + limit]  # a copy, which a reader may change

    def _give_batch(self, turn: list[Callback], messages: Batch[Any]) -> Failure | None:
        try:
            refuse_coroutine(turn[0].call(messages))
        except BaseException as error:
            return Failure(turn[0], self._span(len(messages)), error)
        self._ahead[turn[0]] = messages._positions.stop
        return None

    def _give_each(self, turn: list[Callback], messages: Batch[Any]) -> Failure | None:
        message = messages[0]
        callback = turn[0]
        if callback.call_each and len(turn) == 1:
            done, problem = callback.call_each(messages, lambda: self.interrupt)
            self._ahead[callback] = message._position + done
            if problem is None:
                return None
            return Failure(callback, messages[done : done + 1], problem)
        try:
            if len(turn) == 1:  # the usual case, and twice as fast without the inner loop
                call = callback.call
                for message in messages:
                    if (result := call(message)) is not None:
                        refuse_coroutine(result)
                    if self.interrupt:
                        break
            else:
                for message in messages:
                    callback = turn[0]
                    for callback in turn:
                        refuse_coroutine(callback.call(message))
                    if self.interrupt:
                        break
        except BaseException as error:
            self._ahead.update(dict.fromkeys(turn, message._position))
            self._ahead.update(dict.fromkeys(turn[: turn.index(callback)], message._position + 1))
            index = message._position - messages._positions.start
            return Failure(callback, messages[index : index + 1], error)
        self._ahead.update(dict.fromkeys(turn, message._position + 1))
        return None


def _decodable(messages: Batch[Any], callback: Callback) -> tuple[Batch[Any], Failure | None]:
    """The messages before the first that the codec refuses, and that refusal."""
    for index, message in enumerate(messages):
        try:
            message.value  # noqa: B018 - decodes it, and keeps the value
        except Exception as error:
            return messages[:index], Failure(callback, messages[index : index + 1], error)
    return messages, None
