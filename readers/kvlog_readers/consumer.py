"""`Consumer`: reading by `poll` and `commit`, in the caller's thread.

A poll gathers messages in steps that never wait, so threads and event loops share them. What it has
gathered counts as returned only in `hand_over`, its last act. Until then the next poll may have it.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self

from kvlog_readers.cursors import Cursor
from kvlog_readers.messages import Message, T
from kvlog_readers.source import Source
from kvlog_readers.validation import Duration, check_count, check_timeout
from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import LogClosedError, StoreBusyError
from kvlog_store.threads import Flag, Wakeup, is_held_here, new_lock

DEFAULT_MAX_MESSAGES = 1000
_ENOUGH_BYTES = 16 * 1024 * 1024
"""With this much, and its `min_messages`, a poll returns."""


class Poll:
    """One call's arguments, and how much is gathered for it."""

    def __init__(self, max_messages: int, min_messages: int, timeout: Duration | None) -> None:
        self.most = check_count(max_messages, "max_messages", most=2**31)
        self.least = check_count(min_messages, "min_messages", least=0, most=max_messages)
        self.deadline = Deadline(check_timeout(timeout))
        self.thorough = self.deadline.passed() or not self.least
        """A poll that does not wait cannot rely on hints, which take a moment."""
        self.abandoned = False
        self.pause = 0.0
        """The longest wait before the next step."""
        self.count = self.bytes = 0
        self.version = -1
        """That of what it has counted."""

    @property
    def full(self) -> bool:
        return self.count >= self.most or (self.bytes >= _ENOUGH_BYTES and self.count >= self.least)


class Polling(abc.ABC):
    """What stands behind a `Consumer`. It holds nothing until `start`."""

    def __init__(self, source: Source, name: str | None) -> None:
        self.source, self.name = source, name
        self.closing = False
        self.ended = Flag()
        self.listeners: set[Callable[[], None]] = set()
        """Called, from any thread, when a waiting poll should take another step."""
        self._lock = new_lock()
        self._backoff = Backoff(0.02, 2.0)

    @abc.abstractmethod
    def start(self) -> None:
        """Call `close` also if this raises."""

    @abc.abstractmethod
    def _gather(self, poll: Poll) -> float:
        """Returns the longest pause before the next step."""

    @abc.abstractmethod
    def hand_over(self, poll: Poll) -> list[Message[Any]] | None:
        """None if another call has come in between, and the poll must go on."""

    @abc.abstractmethod
    def hand_over_each(self, poll: Poll) -> Iterator[Message[Any]]:
        """One at a time, so that a commit in between passes no more than the caller has had."""

    @abc.abstractmethod
    def commit(self, message: Message[Any] | None) -> None: ...

    @abc.abstractmethod
    def cursor(self) -> Cursor: ...

    @abc.abstractmethod
    def seek(self, cursor: Cursor) -> None: ...

    @abc.abstractmethod
    def missed(self) -> int: ...

    @abc.abstractmethod
    def _leave(self) -> None:
        """It may be repeated."""

    def step(self, poll: Poll) -> bool:
        """Gather what is there now, and say whether the poll is over."""
        with self._using(closing_is_over=True):
            if self.closing or poll.abandoned:
                return True
            try:
                self.source.follow(surely=poll.thorough)
                poll.pause = self._gather(poll)
                self._backoff.reset()
            except StoreBusyError as error:
                logger.warning("log %r: %s; trying again", self.source.name, error)
                poll.pause = self._backoff.next()
            poll.pause = poll.deadline.left_up_to(poll.pause)
            return poll.count >= poll.least or poll.deadline.passed()

    def step_at_hand(self, poll: Poll) -> bool | None:
        """`step`, or None if that might block."""
        return None

    def wait(self, poll: Poll, finish: Callable[[Poll], Any]) -> Any:
        """Take steps in this thread until `finish` makes something of the poll."""
        wakeup = Wakeup()
        self.listeners.add(wakeup.set)
        try:
            while True:
                with self._lock:
                    if self.step(poll) and (outcome := finish(poll)) is not None:
                        return outcome
                wakeup.wait(poll.pause)
        finally:
            self.listeners.discard(wakeup.set)
            if self.closing:
                self.close()

    def wake(self) -> None:
        for listener in self.listeners.copy():
            listener()

    @property
    def in_call_here(self) -> bool:
        return is_held_here(self._lock)

    def check_open(self) -> None:
        process.check_fork()
        if self.closing:
            raise LogClosedError("the consumer is closed")

    @contextlib.contextmanager
    def _using(self, *, closing_is_over: bool = False) -> Iterator[None]:
        process.check_fork()
        try:
            with self._lock:
                if not closing_is_over:
                    self.check_open()
                yield
        finally:
            if self.closing:
                self.close()

    def stop(self) -> None:
        """Takes no lock, so it is safe anywhere."""
        self.closing = True
        self.wake()

    def close(self) -> None:
        """If this thread is inside a call, as a signal handler may be, that call finishes it."""
        process.check_fork()
        self.stop()
        if not (self.in_call_here or self.ended.is_set):
            with self._lock:
                try:
                    self._leave()
                except BaseException:
                    self._leave()  # what an interrupt has left
                    raise
                finally:
                    self.ended.set()

    def after_fork(self) -> None:
        """Its lanes stay with the parent; in the child this is a closed consumer."""
        self.closing = self.ended.is_set = True
        self._lock = new_lock()
        self.listeners.clear()


class Consumer(Generic[T]):
    """Reads a log when it is asked to, and starts no thread. `Log.consumer` returns it."""

    def __init__(self, poller: Polling) -> None:
        self._poller = poller

    def poll(
        self,
        max_messages: int = DEFAULT_MAX_MESSAGES,
        *,
        min_messages: int = 1,
        timeout: Duration | None = None,
    ) -> list[Message[T]]:
        """Wait for `min_messages`, or until `timeout`, and return up to `max_messages`."""
        poll = Poll(max_messages, min_messages, timeout)
        self._poller.check_open()
        messages: list[Message[T]] = self._poller.wait(poll, self._poller.hand_over)
        return messages

    def commit(self, message: Message[T] | None = None) -> None:
        """Save the marker past all that was returned, or past `message` in its lane."""
        self._poller.commit(check_committed(message))

    @property
    def cursor(self) -> Cursor:
        """Where the next poll starts."""
        return self._poller.cursor()

    def seek(self, cursor: Cursor) -> None:
        """Have the next poll start at `cursor`. The marker stays until the next commit."""
        self._poller.seek(cursor)

    @property
    def missed(self) -> int:
        """How many messages were gone, through retention or a repair, when it came to them."""
        return self._poller.missed()

    def close(self) -> None:
        """Leave the group, without committing. A waiting poll returns nothing."""
        self._poller.close()

    def __iter__(self) -> Iterator[Message[T]]:
        """Each message as it comes, until the consumer is closed."""
        poller = self._poller
        poller.check_open()
        while not poller.closing:
            yield from poller.wait(Poll(DEFAULT_MAX_MESSAGES, 1, None), poller.hand_over_each)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def check_committed(message: Message[T] | None) -> Message[T] | None:
    if message is not None and not isinstance(message, Message):
        raise TypeError(f"commit takes a Message or nothing, not {type(message).__name__}")
    return message
