"""The kinds of reader that users may register, behind one shape."""

import inspect
import types
from collections.abc import Callable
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


def may_pass(error: BaseException) -> bool:
    """`SystemExit` and its kind stop the subscription."""
    return isinstance(error, Exception) and not isinstance(error, UnawaitedError)


def describe(error: BaseException) -> str:
    """A callback's error, as text that may be stored."""
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        text = type(error).__name__
    return storable(text)


def storable(text: str) -> str:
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
    """Makes calls somewhere else than on a reader's threads: on an event loop."""

    def start(self, call: Any, finish: Callable[[Any], None]) -> None:
        """Does not wait for the `Call`, and gives it to `finish` when it is over."""

    def stack(self, call: Any) -> str: ...

    def check(self, *, stopping: bool, abandoned: bool) -> None:
        """Called now and then. It ends the calls that can no longer return, or are `abandoned`."""


@attrs.frozen(eq=False)
class Callback:
    reader: object
    call: Callable[[Any], object]
    batched: bool
    update_state: Callable[[], object] | None
    executor: Executor | None = None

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
        if (callback := cls.of(reader)).is_async:
            raise TypeError(ASYNC_REFUSAL)
        return callback

    @property
    def is_async(self) -> bool:
        parts = self.call, type(self.call).__call__, self.update_state
        return any(map(inspect.iscoroutinefunction, parts))

    def is_for(self, reader: object) -> bool:
        # Each mention of `items.append` makes a new object, equal to the others.
        return self.reader is reader or (inspect.isroutine(reader) and self.reader == reader)
