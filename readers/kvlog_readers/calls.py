"""Calls of users' code: a run of messages for the readers, or their `update_state`.

Rules:

- A message is finished when every reader has returned from it. One that has returned does not get
  it again from this subscription.
- Each delivery to each reader decodes the value anew, so none sees what another did to it.
- `steps` has the logic, so that a thread and a coroutine can both make the calls.
"""

import bisect
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvlog_readers.callbacks import Callback, may_pass, refuse_coroutine
from kvlog_readers.messages import Batch, Message, undecoded
from kvlog_store.rows import Row

Step = tuple[Callback, Callable[[], object]]
Served = dict[Callback, set[int]]
"""The unfinished messages that each reader has returned from."""
_FIRST_TRY = Row()


class Chore:
    """Work that may block, and what follows it under the dispatcher's lock."""

    def __init__(self, work: Callable[[], object], then: "Callable[[Chore], None]") -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._work, self.then = work, then

    def perform(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error


class Call:
    """It takes one of a subscription's slots."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks, self.thread = callbacks, 0
        self.error: BaseException | None = None
        """Whoever makes the steps sets this to what one has raised, and goes on with the next."""
        self.message: Message[Any] | None = None
        """The one in hand."""
        self.interrupted = self.is_reported = False

    @property
    def in_hand(self) -> int | None:
        message = self.message
        return None if message is None else message.offset

    def steps(self) -> Iterator[Step]:
        raise NotImplementedError

    def perform(self) -> None:
        self.thread = threading.get_ident()
        for _, step in self.steps():
            try:
                refuse_coroutine(step())
            except BaseException as error:
                self.error = error


class StateUpdate(Call):
    def steps(self) -> Iterator[Step]:
        for callback in self.callbacks:
            if callback.update_state and self.error is None:
                yield callback, callback.update_state


class Run(Call):
    def __init__(
        self, messages: Batch[Any], callbacks: Sequence[Callback], served: Served, decode: bool
    ) -> None:
        self.messages, self.offsets, self.callbacks = messages, messages.offsets, callbacks
        self.thread, self.error, self.message = 0, None, None
        self.interrupted = self.is_reported = self.is_accused = False
        self.row = _FIRST_TRY
        """That of its first message."""
        self.culprit: Callback | None = None
        """The reader that has raised. It was given `size` messages."""
        self.size, self._count = 1, 0
        self.key: bytes | None = None
        """One that no other run may have meanwhile."""
        self._served, self._decode = served, decode
        self._is_plain = len(callbacks) == 1 and not callbacks[0].batched

    def is_simple(self) -> bool:
        """Whether it is enough to give the one reader each message of `own_copy`."""
        return self._is_plain and not (self._decode or self._served.get(self.callbacks[0]))

    def own_copy(self, messages: Batch[Any]) -> Batch[Any]:
        if self._decode or self.row is not _FIRST_TRY:
            return undecoded(messages, self.row.attempts + 1)
        return messages

    def perform(self) -> None:
        if not self.is_simple():
            Call.perform(self)
            return
        self.thread, call = threading.get_ident(), self.callbacks[0].call
        try:
            for message in self.own_copy(self.messages):
                self.message = message
                if (result := call(message)) is not None:
                    refuse_coroutine(result)
                if self.interrupted:
                    break
                continue  # for signals: see threads.py
        except BaseException as error:
            self.error = error

    def finished(self, is_over: bool) -> int:
        """From any thread: how many of its first messages are."""
        for callback in () if self._is_plain else self.callbacks:
            if callback.batched:
                return self._count
        return self._passed(is_over)

    def _passed(self, is_over: bool) -> int:
        if (message := self.message) is None:
            return 0
        offset, offsets = message.offset or 0, self.offsets
        at = len(offsets) - 1 if offset == offsets[-1] else bisect.bisect_left(offsets, offset)
        return at + (is_over and self.error is None)

    def steps(self) -> Iterator[Step]:
        """Readers of single messages go first and set the pace, since they can be interrupted."""
        count = len(self.messages)
        if singles := [callback for callback in self.callbacks if not callback.batched]:
            yield from self._give_each(singles)
            count = self._passed(True)
        failure = self.error, self.culprit, 1
        for callback in self.callbacks:
            if self.error is not None and not may_pass(self.error):
                return
            served, offsets = self._served.get(callback, ()), self.offsets
            start = next((at for at in range(count) if offsets[at] not in served), count)
            if callback.batched and start < count:
                self.error, self.message = None, self.messages[start]
                given = self.own_copy(self.messages[start:count])
                yield callback, functools.partial(self._give_batch, callback, given)
                if self.error is not None:
                    count, failure = start, (self.error, callback, self.size)
                    continue
                self._mark(callback, offsets[start : start + self.size])
                if start + self.size < count:
                    count, failure = start + self.size, (None, None, 1)
        self.error, self.culprit, self.size = failure
        self._count = count

    def _give_each(self, readers: list[Callback]) -> Iterator[Step]:
        def give() -> object:
            if self._decode:
                message.value  # noqa: B018 - a refusal is a failure, and the reader is spared it
            return callback.call(message)

        for copies in zip(*(self.own_copy(self.messages) for _ in readers), strict=True):
            self.message, offset = copies[0], copies[0].offset or 0
            for callback, message in zip(readers, copies, strict=True):  # noqa: B007
                if offset not in self._served.get(callback, ()):
                    yield callback, give
                    if self.error is not None:
                        self.culprit = callback
                        return
                    self._mark(callback, (offset,))
            if self.interrupted:
                return

    def _give_batch(self, callback: Callback, messages: Batch[Any]) -> object:
        """Up to a message that cannot be decoded. That one fails when it comes first."""
        self.size = len(messages)
        for index, message in enumerate(messages) if self._decode else ():
            try:
                message.value  # noqa: B018 - decodes it, and keeps the value
            except Exception:
                self.size = max(index, 1)
                if not index:
                    raise
                break
        return callback.call(messages[: self.size])

    def _mark(self, callback: Callback, offsets: Sequence[int]) -> None:
        if len(self.callbacks) > 1:
            self._served.setdefault(callback, set()).update(offsets)
