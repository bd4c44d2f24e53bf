"""The kinds of reader that users may register, behind one shape."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from kvlog_readers.messages import Batch, Message, T

ASYNC_REFUSAL = "an async reader would never be awaited here; register it with kvlog.aio"


class MessageReader(Protocol[T]):
    """A reader with state. If it has `update_state()`, that is called before each marker save."""

    def read(self, message: Message[T], /) -> object: ...


class BatchReader(Protocol[T]):
    """A reader of whole batches. It too may have `update_state()`."""

    def read_batch(self, messages: Batch[T], /) -> object: ...


Reader = Callable[[Message[T]], object] | MessageReader[T] | BatchReader[T]
CallEach = Callable[[Batch[Any], Callable[[], bool]], tuple[int, BaseException | None]]
"""Calls a reader with each message, until one fails or the test says to stop after one.
Returns how many calls returned, and the error."""


class ReaderGone(BaseException):
    """A reader can no longer be called. Its subscription stops, and that is not a failure."""


@attrs.frozen(eq=False)
class Callback:
    reader: object
    call: Callable[[Any], object]
    batched: bool
    update_state: Callable[[], object] | None
    call_each: CallEach | None = None
    """For a reader on another thread, where a trip for each message would be slow."""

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
