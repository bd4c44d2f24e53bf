"""The methods of the asyncio `Log` that read."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Generic

import kvlog.log
from kvlog.aio import subscription
from kvlog.aio.consumer import Consumer
from kvlog.aio.readers import LoopReaders, current_readers
from kvlog.aio.replay import Replay
from kvlog.aio.subscription import Subscription
from kvlog.aio.threads import ThreadPool
from kvlog.aio.writing import Writer
from kvlog.reading import Place
from kvlog.runtime.open_log import BLOCKED_POLL
from kvlog.validation import Key, check_followed, check_key, require_key
from kvlog_readers.callbacks import Reader
from kvlog_readers.cursors import Cursor
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Message, T
from kvlog_readers.options import Pauses
from kvlog_readers.replay import Bounds
from kvlog_readers.subscription import Registration
from kvlog_readers.validation import Time
from kvlog_store.clock import NEVER
from kvlog_store.records import Order

if TYPE_CHECKING:
    import pyarrow

_THREADS = 8
_MESSAGE_BYTES = 256
"""What a message weighs in a replay's chunk, beyond its content."""


class Reading(Generic[T]):
    def __init__(self, log: kvlog.log.Log[T]) -> None:
        self._log = log
        self._handle = kvlog.log.handle_of(log)
        self._writer = Writer(self._handle)
        self._pool = ThreadPool(_THREADS)
        # Apart, so that calls which wait for a full log cannot hold up the ones that make room.
        self._flushes = ThreadPool(1)

    async def register_reader(
        self,
        marker: ReadMarker,
        *readers: Reader[T],
        concurrency: int = 1,
        max_attempts: int | None = None,
        order: Order = "lane",
        backoff: Pauses | None = None,
    ) -> Subscription:
        """Have `readers` called, on this event loop, with every message from `marker` on.

        At most `concurrency` callbacks run at once. By `order`, never two of one "lane", never two
        of one "key", or any with "none". `backoff` is the first and the longest pause after a
        failure.
        """
        return await self.register_readers(
            marker,
            readers,
            concurrency=concurrency,
            max_attempts=max_attempts,
            order=order,
            backoff=backoff,
        )

    async def register_readers(
        self,
        marker: ReadMarker,
        readers: Iterable[Reader[T]],
        *,
        concurrency: int = 1,
        max_attempts: int | None = None,
        order: Order = "lane",
        backoff: Pauses | None = None,
    ) -> Subscription:
        """`register_reader`, with the readers in an iterable."""
        on_loop = LoopReaders(readers, self._handle)

        def start() -> Registration:
            options = concurrency, max_attempts, order, backoff
            return self._handle.use().subscribe(marker, on_loop.callbacks, *options)

        await self._flush_for_reading()
        return Subscription(await subscription.subscribe(self._pool, on_loop, start), self._handle)

    async def unregister_reader(self, reader: Reader[T]) -> bool:
        """Stop calling `reader`, and say whether it was registered. Its marker stays."""
        patient = not ((caller := current_readers()) and caller.log is self._handle)
        # A thread of its own, since it waits for callbacks that may need the others.
        return await ThreadPool(1).run(
            lambda: self._handle.use().readers.unsubscribe(reader, patient=patient)
        )

    def consumer(self, marker: ReadMarker, *, key: Key | None = None) -> Consumer[T]:
        """Read from `marker` on by `poll` and `commit`. Use it with `async with`, or await it."""
        checked = check_followed(marker, key)
        return Consumer(
            self._pool, self._flush_for_reading, lambda: self._handle.use().poller(marker, checked)
        )

    async def cursor(self, at: Place) -> Cursor:
        """The place at "start", "end", a time, or the given offsets of some lanes."""
        await self._flush_for_reading()
        return await self._pool.run(self._log.cursor, at)

    async def drain(
        self,
        marker: ReadMarker,
        reader: Reader[T],
        *,
        until: Time | None = None,
        limit: int | None = None,
    ) -> int:
        """Give `reader` what is stored and due now, save the marker, and return how many."""
        on_loop, bounds = LoopReaders([reader], self._handle), Bounds.of_drain(until, limit)
        await self._flush_for_reading()
        return await subscription.drain(on_loop, marker, bounds)

    def peek(
        self,
        marker: ReadMarker,
        until: Time | None = None,
        *,
        last: int | None = None,
        key: Key | None = None,
    ) -> AsyncIterator[Message[T]]:
        """`read`, for the messages that are due for `marker` now. The marker stays where it is."""
        Bounds.checked(None, until, None, last)
        checked = check_key(key)
        return self._each(lambda: self._log.peek(marker, until, last=last, key=checked))

    def read(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        after: Cursor | None = None,
        last: int | None = None,
        key: Key | None = None,
    ) -> AsyncIterator[Message[T]]:
        """What is stored when the iteration starts, with the lanes merged by time."""
        Bounds.checked(since, until, after, last)
        checked = check_key(key)
        return self._each(lambda: self._log.read(since, until, after=after, last=last, key=checked))

    def _each(self, start: Callable[[], Iterator[Message[T]]]) -> AsyncIterator[Message[T]]:
        return Replay(
            self._pool, self._flush_for_reading, start, lambda m: len(m.content) + _MESSAGE_BYTES
        )

    async def get(self, key: Key) -> Message[T] | None:
        """The key's newest message, or None if it has none or that is a tombstone."""
        checked = require_key(key, "get")
        await self._flush_for_reading()
        return await self._pool.run(self._log.get, checked)

    def read_batches(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        after: Cursor | None = None,
    ) -> AsyncIterator[Batch[T]]:
        """`read`, in batches, and in any order across lanes."""
        Bounds.checked(since, until, after, None)
        return Replay(
            self._pool,
            self._flush_for_reading,
            lambda: self._log.read_batches(since, until, after=after),
            lambda batch: sum(map(len, batch.contents)) + _MESSAGE_BYTES * len(batch),
        )

    def to_arrow(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        after: Cursor | None = None,
    ) -> AsyncIterator["pyarrow.RecordBatch"]:
        """`read_batches`, as Arrow's columns. There is at least one batch, which may be empty."""
        Bounds.checked(since, until, after, None)
        return Replay(
            self._pool,
            self._flush_for_reading,
            lambda: self._log.to_arrow(since, until, after=after),
            lambda batch: batch.get_total_buffer_size(),
        )

    async def _flush(self) -> None:
        await self._writer.accepted()
        await self._flushes.run(lambda: self._handle.use().sender.flush(NEVER))

    async def _flush_for_reading(self) -> None:
        """`_flush`, unless that waits for the room that a reader will make."""
        flushing = asyncio.ensure_future(self._flush())
        try:
            while not (await asyncio.wait([flushing], timeout=BLOCKED_POLL))[0]:
                if (opened := self._handle.opened) and opened.retention.blocked:
                    return
            flushing.result()
        finally:
            flushing.cancel()
