"""`Log` for asyncio."""

import asyncio
import datetime
import inspect
import types
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable, Mapping
from typing import Any, Generic, Literal, Protocol, Self, Unpack, overload

import kvlog.log
from kvlog.aio import subscription
from kvlog.aio.closing import Closer
from kvlog.aio.readers import LoopReader, current_reader
from kvlog.aio.replay import Replay
from kvlog.aio.subscription import Subscription
from kvlog.aio.threads import ThreadPool
from kvlog.aio.writing import Transaction, Writer
from kvlog.options import ChangeableOptions
from kvlog.persistor import ExternalPersistor
from kvlog.retention import Trimmed
from kvlog.runtime.open_log import BLOCKED_POLL, NEVER
from kvlog.status import LogStatus
from kvlog.validation import BytesLike, Key, check_headers, check_key
from kvlog_readers.callbacks import Callback, Reader
from kvlog_readers.durations import Duration
from kvlog_readers.markers import ReadMarker, check_time
from kvlog_readers.messages import Batch, Message, T
from kvlog_readers.subscription import Engine
from kvlog_store.clock import Deadline

_THREADS = 8
_MESSAGE_BYTES = 256
"""What a message weighs in a replay's chunk, beyond its content."""


class AsyncPersistor(Protocol):
    def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str]
    ) -> Awaitable[tuple[str, int]]: ...


class Log(Generic[T]):
    """An open log. Get one from `LogManager.open_log`. Its methods are those of `kvlog.Log`."""

    def __init__(self, log: kvlog.log.Log[T]) -> None:
        self._log = log
        self._writer = Writer(log)
        self._pool = ThreadPool(_THREADS)
        # Apart, so that calls which wait for a full log cannot hold up the ones that make room.
        self._flushes = ThreadPool(1)
        self._closer = Closer(log._begin_closing, self._finish_closing)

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
        headers: Mapping[str, str] | None = None,
        persistor: ExternalPersistor | AsyncPersistor | None = None,
    ) -> Message[bytes]: ...

    @overload
    async def add(
        self,
        content: T,
        key: Key | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        persistor: ExternalPersistor | AsyncPersistor | None = None,
    ) -> Message[T]: ...

    async def add(
        self, content: Any, key: Any = None, *, headers: Any = None, persistor: Any = None
    ) -> Message[Any]:
        """Append a message, and return it once it is confirmed. Cancelling ends only the wait."""
        content, key = self._log._encode(content), check_key(key)
        headers, size = check_headers(headers)
        if persistor is not None:
            return await self._stage(persistor, content, key, headers)
        size += len(content) + len(key or b"")
        receipt = await self._writer.accept(content, key, headers, size)
        await self._writer.stored(receipt)
        return receipt.result()

    async def _stage(
        self, persistor: Any, content: bytes, key: bytes | None, headers: dict[str, str] | None
    ) -> Message[Any]:
        if self._log._sender is None:
            await self._pool.run(self._log._writable)
        if inspect.iscoroutinefunction(getattr(persistor, "stage", None)):
            identity = await persistor.stage(self.name, content, key, headers or {})
            persistor = types.SimpleNamespace(stage=lambda *message: identity)
        return self._log._stage(persistor, content, key, headers).result()

    async def add_many(
        self, contents: Iterable[T] | AsyncIterable[T], key: Key | None = None
    ) -> int:
        """Append each of `contents`, in order but not atomically, and return their count."""
        return await self._writer.add_many(contents, check_key(key))

    def transaction(self, key: Key | None = None) -> Transaction[T]:
        """An `async with` block whose messages go to one lane, all or none."""
        return Transaction(self._log, self._writer, check_key(key))

    async def flush(self) -> None:
        """Wait until all that was added is done, and raise an error that no `add` has shown."""
        await self._settle()
        self._log._use().sender.raise_unseen()  # here, where a cancellation cannot swallow it

    async def _settle(self) -> None:
        await self._writer.accepted()
        await self._flushes.run(lambda: self._log._use().sender.settle(NEVER))

    async def _settle_for_reading(self) -> None:
        """`_settle`, unless that waits for the room that a reader will make."""
        settling = asyncio.ensure_future(self._settle())
        try:
            while not (await asyncio.wait([settling], timeout=BLOCKED_POLL))[0]:
                if (opening := self._log._opening) and opening.retention.blocked:
                    return
            settling.result()
        finally:
            settling.cancel()

    # Reading.

    async def register_reader(
        self,
        marker: ReadMarker,
        *readers: Reader[T],
        concurrency: int = 1,
        max_attempts: int | None = None,
    ) -> Subscription:
        """Have `readers` called, on this event loop, with every message from `marker` on."""
        return await self.register_readers(
            marker, readers, concurrency=concurrency, max_attempts=max_attempts
        )

    async def register_readers(
        self,
        marker: ReadMarker,
        readers: Iterable[Reader[T]],
        *,
        concurrency: int = 1,
        max_attempts: int | None = None,
    ) -> Subscription:
        """`register_reader`, with the readers in an iterable."""

        def start(callbacks: list[Callback]) -> Engine:
            return self._log._subscribe(marker, callbacks, concurrency, max_attempts)._engine

        on_loop = [LoopReader(reader) for reader in readers]
        await self._settle_for_reading()
        return Subscription(await subscription.subscribe(self._pool, on_loop, start))

    async def unregister_reader(self, reader: Reader[T]) -> bool:
        """Stop calling `reader`, and say whether it was registered. Its marker stays."""
        patient = current_reader() is None
        # A thread of its own, since it waits for callbacks that may need the others.
        return await ThreadPool(1).run(
            lambda: self._log._use().unsubscribe(reader, patient=patient)
        )

    async def drain(self, marker: ReadMarker, reader: Reader[T]) -> int:
        """Give `reader` what is stored now, save the marker, and return how many messages."""
        on_loop = LoopReader(reader)
        await self._settle_for_reading()
        return await subscription.drain(
            on_loop, lambda callback, on_start: self._log._use().drain(marker, callback, on_start)
        )

    def read(
        self, since: datetime.datetime | None = None, until: datetime.datetime | None = None
    ) -> AsyncIterator[Message[T]]:
        """What is stored when the iteration starts, with the lanes merged by time."""
        _check_times(since, until)
        return Replay(
            self._pool,
            self._settle_for_reading,
            lambda: self._log.read(since, until),
            lambda message: len(message.content) + _MESSAGE_BYTES,
        )

    def read_batches(
        self, since: datetime.datetime | None = None, until: datetime.datetime | None = None
    ) -> AsyncIterator[Batch[T]]:
        """`read`, in batches, and in any order across lanes."""
        _check_times(since, until)
        return Replay(
            self._pool,
            self._settle_for_reading,
            lambda: self._log.read_batches(since, until),
            lambda batch: sum(map(len, batch.contents)) + _MESSAGE_BYTES * len(batch),
        )

    # Looking after it.

    async def status(self) -> LogStatus:
        """A snapshot of the log's size, and of its markers."""
        return await self._pool.run(self._log.status)

    async def configure(self, **options: Unpack[ChangeableOptions]) -> None:
        """Change `durable` or the retention options, for every user of the log."""
        await self._pool.run(self._log.configure, **options)

    async def trim(self) -> Trimmed:
        """Apply the retention options now."""
        return await self._pool.run(self._log.trim)

    async def marker_names(self) -> list[str]:
        return await self._pool.run(self._log.marker_names)

    async def reset_marker(
        self, name: str, to: Literal["start", "end"] | datetime.datetime
    ) -> None:
        """Move a marker. Raises `IncompatibleMarkerError` while it has readers."""
        await self._settle_for_reading()
        await self._pool.run(self._log.reset_marker, name, to)

    async def delete_marker(self, name: str) -> None:
        """Forget a marker. Raises `IncompatibleMarkerError` while it has readers."""
        await self._pool.run(self._log.delete_marker, name)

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
        self._empty_line(deadline)
        self._log._close(deadline)

    def _empty_line(self, deadline: Deadline) -> None:
        self._writer.join(self._log._time_to_store(deadline.left()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._log).replace("<", "<aio.", 1)


def _check_times(*times: datetime.datetime | None) -> None:
    for moment in times:
        if moment is not None:
            check_time(moment)
