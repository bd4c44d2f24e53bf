"""Storing a message inside a transaction of the caller's own."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from kvlog.producer.sender import Sender
from kvlog.runtime.log_handle import LogHandle
from kvlog.validation import Details
from kvlog_readers.messages import Message, single_message
from kvlog_store.clock import now_us
from kvlog_store.errors import ConfigError
from kvlog_store.format.partitioners import HASHES

_staging = contextvars.ContextVar[tuple[str, str | None] | None]("kvlog_staging", default=None)


class ExternalPersistor(Protocol):
    """What `Log.add(..., persistor=...)` hands a message to, in place of the log."""

    def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str]
    ) -> tuple[str, int]:
        """Keep the message for the log of that name, and return its (sender_id, id).

        It is called in the thread that called `add`, and its exception passes through `add`.
        """


@contextlib.contextmanager
def staging_for(log: LogHandle) -> Iterator[None]:
    """Surrounds `stage`, which gets only a name, and may be a user's wrapper of an outbox."""
    token = _staging.set((log.name, log.use().store.identity.id))
    try:
        yield
    finally:
        _staging.reset(token)


def staging_id(log: str) -> str | None:
    """The id of the log of that name, if its `add` is the caller."""
    name, log_id = _staging.get() or (None, None)
    return log_id if name == log else None


def check_stageable(persistor: object, details: Details | None, *, awaited: bool) -> dict[str, str]:
    """The headers for `stage`."""
    stage = getattr(persistor, "stage", None)
    if not callable(stage):
        raise TypeError(f"a persistor has a stage method; {type(persistor).__name__} has none")
    if inspect.iscoroutinefunction(stage) and not awaited:
        raise TypeError("an async persistor would never be awaited here; use kvlog.aio")
    if details and (
        details.is_extended or (details.partition, details.expected_offset) != (None, None)
    ):
        raise ConfigError(
            "a persistor keeps a message's content, key and text headers; "
            "it cannot take event_time, deliver_at, partition, expected_offset, idempotency_key, "
            "or repeated or binary headers"
        )
    return (details and details.headers) or {}


def staged_message(
    sender: Sender,
    content: bytes,
    key: bytes | None,
    headers: dict[str, str],
    identity: tuple[str, int],
) -> Message[Any]:
    shape = sender.shape
    partition = 0 if key is None else HASHES[shape.partitioner](key) % shape.partitions
    lane = partition * shape.buckets
    return single_message(
        content, key, headers, *identity, now_us(), partition, 0, sender.codec, lane
    )
