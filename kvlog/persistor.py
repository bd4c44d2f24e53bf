"""Storing a message inside a transaction of the caller's own."""

import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, Protocol

from kvlog.producer.encoding import with_details
from kvlog.producer.sender import Sender
from kvlog.runtime.log_handle import LogHandle
from kvlog.validation import NO_DETAILS, Details
from kvlog_readers.messages import LaneContext, Message, Origin
from kvlog_store.clock import from_us, now_us
from kvlog_store.errors import ConfigError
from kvlog_store.format.frames import Body, RawHeaders
from kvlog_store.format.partitioners import HASHES

_staging = contextvars.ContextVar[tuple[str, str | None] | None]("kvlog_staging", default=None)


class ExternalPersistor(Protocol):
    """What `Log.add(..., persistor=...)` hands a message to, in place of the log."""

    def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str], /
    ) -> tuple[str, int]:
        """Keep the message for the log of that name, and return its (sender_id, id).

        It is called in the thread that called `add`, and its exception passes through `add`.
        """


class AsyncPersistor(Protocol):
    def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str], /
    ) -> Awaitable[tuple[str, int]]: ...


class KeepsOptions:
    """A persistor whose `stage` also takes what `options_of` gives."""


def options_of(details: Details | None) -> tuple[dict[str, str] | RawHeaders, dict[str, Any]]:
    """The headers, and the other arguments of an outbox's `stage` that are not its defaults."""
    if details is None:
        return {}, {}
    times = {"event_time": details.event_time_us, "deliver_at": details.deliver_at_us}
    options = {
        **{name: from_us(time_us) for name, time_us in times.items() if time_us is not None},
        "partition": details.partition,
        "idempotency_key": details.idempotency_key,
        "deleted": details.deleted or None,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return details.raw_headers or details.headers or {}, given


def staging_id(log: str) -> str | None:
    """The id of the log of that name, if its `add` is the caller."""
    name, log_id = _staging.get() or (None, None)
    return log_id if name == log else None


class Staging:
    """A message on its way from `add` or `delete` to a persistor."""

    def __init__(
        self,
        log: LogHandle,
        sender: Sender,
        content: bytes,
        key: bytes | None,
        details: Details | None,
    ) -> None:
        if key is None:
            sender.check_keyless()
        self._log, self._sender = log, sender
        self._content, self._key, self._details = content, key, sender.checked(details)

    def stage(self, persistor: Any) -> Message[Any]:
        if inspect.iscoroutinefunction(getattr(persistor, "stage", None)):
            raise TypeError("an async persistor would never be awaited here; use kvlog.aio")
        with self._calling(persistor) as identity:
            return self._message(*identity)

    async def stage_awaited(self, persistor: Any) -> Message[Any]:
        with self._calling(persistor) as identity:
            return self._message(*(await identity if inspect.isawaitable(identity) else identity))

    @contextlib.contextmanager
    def _calling(self, persistor: Any) -> Iterator[Any]:
        """`stage` gets only the log's name, and may be a user's wrapper of an outbox."""
        if not callable(getattr(persistor, "stage", None)):
            raise TypeError(f"a persistor has a stage method; {type(persistor).__name__} has none")
        if self._details and self._details.expected_offset is not None:
            raise ConfigError("a persistor stores later, so it cannot check an expected_offset")
        headers, options = options_of(self._details)
        lost = [*options, *["repeated or binary headers"] * isinstance(headers, list)]
        if lost and not isinstance(persistor, KeepsOptions):
            raise ConfigError(
                "a persistor other than an Outbox keeps only a message's content, key and text "
                f"headers, so it cannot take {', '.join(lost)}"
            )
        token = _staging.set((self._log.name, self._log.use().store.identity.id))
        try:
            yield persistor.stage(self._log.name, self._content, self._key, headers, **options)
        finally:
            _staging.reset(token)

    def _message(self, sender_id: str, number: int) -> Message[Any]:
        """Its time and lane are provisional, and it has no offset."""
        shape, details, key = self._sender.shape, self._details or NO_DETAILS, self._key
        if (partition := details.partition) is None:
            partition = 0 if key is None else HASHES[shape.partitioner](key) % shape.partitions
        body = with_details(Body(sender_id, number, [], key), [details])
        context = LaneContext(None, partition * shape.buckets, partition, 0, self._sender.codec)
        return Message(self._content, Origin(body, now_us(), 0, context), None)
