"""The kinds of reader that users may register, behind one shape."""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs

from kvlog_readers.messages import Batch, Message, T
from kvlog_readers.validation import Duration, check_duration
from kvlog_store.redaction import masked

ASYNC_REFUSAL = "an async reader would never be awaited here; register it with kvlog.aio"


class MessageReader(Protocol[T]):
    """A reader with state. If it has `update_state()`, that is called before each marker save."""

    def read(self, message: Message[T], /) -> object: ...


class BatchReader(Protocol[T]):
    """A reader of whole batches. It too may have `update_state()`."""

    def read_batch(self, messages: Batch[T], /) -> object: ...


Reader = Callable[[Message[T]], object] | MessageReader[T] | BatchReader[T]


class Retry(Exception):
    """A callback raises this to get its message again after a pause. It counts as an attempt.

    Without `after`, the subscription's `backoff` gives the pause.
    """

    after: float | None = None

    def __init__(self, after: Duration | None = None) -> None:
        self.after = None if after is None else check_duration(after, "after")
        super().__init__(self.after)

    def __str__(self) -> str:
        parts = [] if self.after is None else [f"after {self.after:g} s"]
        if self.__cause__:
            parts.append(f"because of {describe(self.__cause__)}")
        return ", ".join(parts)


def describe(error: BaseException) -> str:
    """The only way in which a callback's error becomes text that is stored."""
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        text = type(error).__name__
    return masked(text).encode(errors="backslashreplace").decode()


class UnawaitedError(TypeError):
    """A reader returned a coroutine. Trying again cannot help."""


def refuse_coroutine(result: object) -> None:
    if isinstance(result, types.CoroutineType):
        result.close()
        raise UnawaitedError(ASYNC_REFUSAL)


class ReaderGone(BaseException):
    """A reader can no longer be called. Its subscription stops, and that is not a failure."""


class Executor(Protocol):
    """Makes calls side by side: on threads, or on an event loop."""

    def start(self, calls: "Sequence[Call]") -> None:
        """Does not wait for them."""

    def check(self) -> None:
        """Called now and then while calls run. It finishes those that can no longer return."""


@attrs.frozen(eq=False)
class Callback:
    reader: object
    call: Callable[[Any], object]
    batched: bool
    update_state: Callable[[], object] | None
    call_each: "Callable[[Round, Batch[Any]], None] | None" = None
    """For a reader on another thread, where a trip for each message would be slow."""
    executor: Executor | None = None
    """Where its jobs run, if not on the subscription's threads."""

    @classmethod
    def of(cls, reader: object) -> "Callback":
        """The parts of `reader`, whether they are async or not."""
        if isinstance(reader, type) and (hasattr(reader, "read") or hasattr(reader, "read_batch")):
            raise TypeError(f"register an instance of {reader.__name__}, not the class")
        batched = hasattr(reader, "read_batch")
        call = getattr(reader, "read_batch" if batched else "read", reader)
        if not callable(call):
            raise TypeError(
                "a reader is a callable, or has read(message) or read_batch(messages); "
                f"{type(reader).__name__} is neither"
            )
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise TypeError("a reader cannot be a generator, whose body would never run")
        return cls(reader, call, batched, getattr(reader, "update_state", None))

    @classmethod
    def threaded(cls, reader: object) -> "Callback":
        callback = cls.of(reader)
        parts = callback.call, type(callback.call).__call__, callback.update_state
        if any(map(inspect.iscoroutinefunction, parts)):
            raise TypeError(ASYNC_REFUSAL)
        return callback

    def is_for(self, reader: object) -> bool:
        # Each mention of `items.append` makes a new object, equal to the others.
        return self.reader is reader or (inspect.isroutine(reader) and self.reader == reader)


@attrs.define(eq=False)
class Call:
    """Gives one message to one reader, on an executor."""

    callback: Callback
    messages: Batch[Any]
    decode: bool
    on_finished: "Callable[[Call, BaseException | None], None]"

    def argument(self) -> object:
        message = self.messages[0]
        if self.decode:
            message.value  # noqa: B018 - a refusal is a failure, and the reader is spared it
        return self.messages if self.callback.batched else message

    def finish(self, error: BaseException | None) -> None:
        """From any thread. Only the first time counts."""
        self.on_finished(self, error)


class Round:
    """Gives a run of messages to readers of single messages, until it is interrupted."""

    __slots__ = ("decode", "interrupted", "message", "readers", "turn")

    def __init__(self, readers: Sequence[Callback], decode: bool) -> None:
        self.readers = readers
        self.decode = decode
        self.interrupted = False
        self.message: Message[Any] | None = None
        """The one in hand. Every reader has returned from those before it."""
        self.turn = 0
        """The index of the reader that has it."""

    @property
    def offset(self) -> int | None:
        message = self.message
        return None if message is None else message.offset

    def run(self, batches: list[Batch[Any]]) -> BaseException | None:
        """Each reader has a batch of its own. Returns the error that ended the round."""
        first = self.readers[0]
        try:
            if len(batches) > 1 or (self.decode and not first.call_each):
                self._give_in_turn(batches)
            elif first.call_each:
                first.call_each(self, batches[0])
            else:  # the usual case, and twice as fast without the inner loop
                call = first.call
                for message in batches[0]:
                    self.message = message
                    if (result := call(message)) is not None:
                        refuse_coroutine(result)
                    if self.interrupted:
                        break
                    continue  # for signals: see threads.py
        except BaseException as error:
            return error
        return None

    def _give_in_turn(self, batches: list[Batch[Any]]) -> None:
        calls = [reader.call for reader in self.readers]
        for copies in zip(*batches, strict=True):
            self.turn, self.message = 0, copies[0]
            for self.turn, message in enumerate(copies):
                if self.decode:
                    message.value  # noqa: B018 - a refusal is a failure, and the reader is spared it
                if (result := calls[self.turn](message)) is not None:
                    refuse_coroutine(result)
            if self.interrupted:
                break
