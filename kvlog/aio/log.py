"""`Log` for asyncio."""

import asyncio
import datetime
from collections.abc import AsyncIterable, Iterable
from typing import Any, NamedTuple, Self, Unpack, overload

import kvlog.log
from kvlog.aio.closing import Closer
from kvlog.aio.reading import Reading
from kvlog.aio.writing import Transaction, Writer
from kvlog.options import ChangeableOptions
from kvlog.persistor import AsyncPersistor, ExternalPersistor, Staging
from kvlog.retention import Trimmed
from kvlog.runtime.log_handle import LogHandle
from kvlog.status import LogStatus
from kvlog.validation import (
    BytesLike,
    DeliveryTime,
    Details,
    Headers,
    Key,
    check_details,
    check_key,
    check_tombstone,
    encode_content,
    require_key,
    with_conditions,
)
from kvlog_readers.markers import Start
from kvlog_readers.messages import Message, T
from kvlog_readers.validation import Duration, check_timeout
from kvlog_store.clock import Deadline


class Log(Reading[T]):
    """An open log. Get one from `LogManager.open_log`. Its methods are those of `kvlog.Log`."""

    def __init__(self, log: kvlog.log.Log[T]) -> None:
        super().__init__(log)
        self._codec = self._handle.options.codec
        self._closer = Closer(
            self._handle.begin_closing, self._finish_closing, lambda other: other is self._handle
        )

    @property
    def name(self) -> str:
        return self._log.name

    # Writing.

    @overload
    async def add(
        self: "Log[bytes]",
        content: BytesLike,
        key: Key | None = None,
        *,
        headers: Headers | None = None,
        persistor: ExternalPersistor | AsyncPersistor | None = None,
        event_time: datetime.datetime | None = None,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> Message[bytes]: ...

    @overload
    async def add(
        self,
        content: T,
        key: Key | None = None,
        *,
        headers: Headers | None = None,
        persistor: ExternalPersistor | AsyncPersistor | None = None,
        event_time: datetime.datetime | None = None,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> Message[T]: ...

    async def add(
        self,
        content: Any,
        key: Any = None,
        *,
        headers: Any = None,
        persistor: Any = None,
        event_time: Any = None,
        partition: Any = None,
        expected_offset: Any = None,
        idempotency_key: Any = None,
        deliver_at: Any = None,
    ) -> Message[Any]:
        """Append a message, and return it once it is confirmed. Cancelling ends only the wait."""
        content, key = encode_content(content, self._codec), check_key(key)
        details = check_details(headers, event_time, partition, deliver_at)
        if expected_offset is not None or idempotency_key is not None:
            details = with_conditions(details, key, expected_offset, idempotency_key)
        return await self._append(content, key, details, persistor)

    async def delete(
        self,
        key: Key,
        *,
        headers: Headers | None = None,
        persistor: ExternalPersistor | AsyncPersistor | None = None,
        event_time: datetime.datetime | None = None,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
    ) -> Message[T]:
        """Append a tombstone, which tells readers that `key` is gone. It removes nothing."""
        checked, details = check_tombstone(
            key, check_details(headers, event_time, partition), expected_offset, idempotency_key
        )
        return await self._append(b"", checked, details, persistor)

    async def _append(
        self, content: bytes, key: bytes | None, details: Details | None, persistor: object
    ) -> Message[Any]:
        writer = self._writer
        if persistor is None:
            return await writer.result(await writer.accept(content, key, details))
        staging = Staging(self._handle, await writer.sender(), content, key, details)
        return await staging.stage_awaited(persistor)

    async def add_many(
        self,
        contents: Iterable[T] | AsyncIterable[T],
        key: Key | None = None,
        *,
        headers: Headers | None = None,
        event_time: datetime.datetime | None = None,
        partition: int | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> int:
        """Append each of `contents`, in order but not atomically, and return their count."""
        details = check_details(headers, event_time, partition, deliver_at)
        return await self._writer.add_many(contents, check_key(key), details)

    def transaction(
        self,
        key: Key | None = None,
        *,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
    ) -> Transaction[T]:
        """An `async with` block whose messages go to one lane, all or none."""
        checked, whole = check_key(key), check_details(None, None, partition)
        whole = with_conditions(whole, checked, expected_offset, idempotency_key)
        return Transaction(self._writer, self._codec, checked, whole)

    async def flush(self, timeout: Duration | None = None) -> None:
        """Wait until all that was added is done, and raise an error that no `add` has shown."""
        try:
            async with asyncio.timeout(check_timeout(timeout)):
                await self._flush()
        except TimeoutError:
            raise TimeoutError(f"log {self.name!r} is still storing what it has accepted") from None
        self._handle.use().sender.raise_unseen()  # here, where a cancellation cannot swallow it

    # Looking after it.

    async def status(self) -> LogStatus:
        """A snapshot of the log's size, and of its markers."""
        return await self._pool.run(self._log.status)

    async def configure(self, **options: Unpack[ChangeableOptions]) -> None:
        """Change `durable`, `compression`, retention or compaction, for every user of the log."""
        await self._pool.run(self._log.configure, **options)

    async def trim(self) -> Trimmed:
        """Apply the retention options now."""
        return await self._pool.run(self._log.trim)

    async def compact(self) -> Trimmed:
        """Remove every superseded message and expired tombstone now. It needs `compact=True`."""
        await self._flush_for_reading()
        return await self._pool.run(self._log.compact)

    async def erase(self, key: Key) -> int:
        """Remove a key's messages from the disk now, and its dead letters too. Returns how many."""
        checked = require_key(key, "erase")
        await self._flush_for_reading()
        return await self._pool.run(self._log.erase, checked)

    async def marker_names(self) -> list[str]:
        return await self._pool.run(self._log.marker_names)

    async def reset_marker(self, name: str, to: Start) -> None:
        """Move a marker. Raises `IncompatibleMarkerError` while it has readers."""
        await self._flush_for_reading()
        await self._pool.run(self._log.reset_marker, name, to)

    async def delete_marker(self, name: str) -> None:
        """Forget a marker. Raises `IncompatibleMarkerError` while it has readers."""
        await self._pool.run(self._log.delete_marker, name)

    async def skip(self, marker: str, lane: int, offset: int) -> None:
        """Make one failing message a dead letter of that marker. Its readers may be running."""
        await self._pool.run(self._log.skip, marker, lane, offset)

    async def redrive(self, marker: str) -> int:
        """Hand a marker's dead letters back to its readers alone, and return how many."""
        return await self._pool.run(self._log.redrive, marker)

    # Closing.

    async def close(self, timeout: Duration | None = None) -> None:
        """Stop the readers, save their markers and store what was added.

        It goes on if it is cancelled. From a callback it only asks for all that. After `timeout`,
        it cancels a stuck callback, whose message comes again, and raises `TimeoutError`.
        """
        await self._closer.close(timeout)

    def _finish_closing(self, deadline: Deadline) -> None:
        parts_of(self).empty_line(deadline)
        self._handle.finish_closing(deadline)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._log).replace("<", "<aio.", 1)


class Parts(NamedTuple):
    """What the manager and the outbox need of a `Log`."""

    handle: LogHandle
    writer: Writer
    closer: Closer

    def empty_line(self, deadline: Deadline) -> None:
        self.writer.join(self.handle.time_to_store(deadline.left()))


def parts_of(log: Log[Any]) -> Parts:
    return Parts(log._handle, log._writer, log._closer)  # noqa: SLF001
