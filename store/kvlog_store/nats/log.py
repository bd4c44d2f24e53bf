"""One opening of a log on NATS.

The server repeats each stored message's head to whoever listens. That wakes readers, keeps
`size()` current and spares writers a read. Notices can be missed, so `options()` is at most about
`_OPTIONS_SECONDS` old and `size()` `_HEADS_SECONDS`, for as long as the cluster answers.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from nats.aio.msg import Msg

from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import nats_logger as logger
from kvlog_store.errors import KvlogError, LogNotFoundError
from kvlog_store.nats import chain
from kvlog_store.nats.catalog import Catalog, Entry
from kvlog_store.nats.connection import Listener
from kvlog_store.nats.cursor import NatsCursor
from kvlog_store.nats.lane import Lane, refresh_all
from kvlog_store.nats.markers import NatsMarkers
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.streams import Streams
from kvlog_store.nats.writer import Writer
from kvlog_store.protocol import Closable
from kvlog_store.records import (
    AppendRequest,
    AppendResult,
    LaneInfo,
    Segment,
    StoredOptions,
    Timeouts,
)

_OPTIONS_SECONDS = 1.0
_HEADS_SECONDS = 5.0
_SEGMENT_BYTES = 64 * 1024 * 1024


class NatsLog:
    def __init__(
        self, streams: Streams, catalog: Catalog, entry: Entry, timeouts: Timeouts
    ) -> None:
        self._connection = streams.connection
        self._run = streams.connection.thread.run
        self._catalog = catalog
        self._entry = entry
        self.identity = entry.identity
        self._configured = 0
        self._deleted = False
        self._timeouts = timeouts
        self._layout = layout = catalog.layout_of(entry)
        self._slice_us = max(1, round(entry.options.timeslice * 1e6))
        numbers = range(entry.options.lanes)
        self._lanes = [Lane(streams, layout, number, self._wake) for number in numbers]
        self._writers = [Writer(self._lanes[n], layout.subject("turn", n)) for n in numbers]
        self._watchers: list[Callable[[int], None]] = []
        self._listeners: dict[str, Listener | None] = {}
        self._sized = False
        self._upkeep: asyncio.Task[None] | None = None
        self.markers = NatsMarkers(streams, layout, timeouts)

    async def start(self, *, read_only: bool) -> None:
        async def confirm(message: Msg) -> None:
            if message.reply:
                await self._connection.hint(message.reply, b"")

        if not read_only:
            self._listeners["open"] = await self._connection.listen(
                self._layout.subject("open"), confirm
            )
            await self._connection.flush()
        self._upkeep = self._connection.thread.spawn(self._keep_fresh())

    def options(self) -> StoredOptions:
        return self._entry.options

    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        async def work(budget: RetryBudget) -> None:
            entry = await self._catalog.configure(self._entry, change, budget)
            self._configured += 1
            self._adopt(entry)

        self._run(work(self._writing()))
        self._check_exists()

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        results = [AppendResult([]) for _ in requests]

        async def store(request: AppendRequest, result: AppendResult) -> None:
            writer, limit_bytes = self._writers[request.lane], self._segment_bytes()
            try:
                budget = self._writing()
                await writer.append(request, result.offsets, limit_bytes, self._slice_us, budget)
            except KvlogError as error:
                result.error = error

        async def work() -> None:
            await self._listen("stored", self._on_stored)
            await self._listen("turn", self._on_turn)
            await asyncio.gather(*map(store, requests, results))

        try:
            self._run(work())
        except KvlogError as error:
            for result in results:
                result.error = error
        return results

    def skip_to(self, lane: int, position: int) -> None:
        self._run(self._writers[lane].skip_to(position, self._writing()))

    def cursor(self, lane: int, position: int) -> NatsCursor:
        return NatsCursor(self._lanes[lane], position, self._reading)

    def watch(self, wake: Callable[[int], None], interval: float) -> Closable:
        async def work() -> None:
            await self._listen("stored", self._on_stored)
            await self._connection.flush()

        self._run(work())
        self._watchers.append(wake)
        watching = contextlib.ExitStack()
        watching.callback(self._watchers.remove, wake)
        return watching

    def lane_info(self, lane: int) -> LaneInfo:
        head = self._run(self._lanes[lane].refresh(self._reading()))
        return LaneInfo(
            start=head.start,
            end=head.end,
            bytes=head.bytes - head.start_bytes,
            disorder_us=head.disorder_us,
            gaps=head.gaps,
        )

    def seek_time(self, lane: int, timestamp_us: int) -> int:
        return self._run(self._lanes[lane].seek_time(timestamp_us, self._reading()))

    def known_ends(self) -> list[int]:
        return [head.end for head in self._heads()]

    def size(self) -> int:
        return sum(head.bytes - head.start_bytes for head in self._heads())

    def _heads(self) -> list[chain.Head]:
        async def load(budget: RetryBudget) -> None:
            await self._listen("stored", self._on_stored)
            await refresh_all(self._lanes, budget)
            self._sized = True

        if not self._sized:
            self._run(load(self._reading()))
        return [lane.head for lane in self._lanes]

    def oldest_segment(self, lane: int) -> Segment | None:
        limit_bytes, budget = self._segment_bytes(), self._reading()
        return self._run(self._lanes[lane].oldest_segment(limit_bytes, self._slice_us, budget))

    def drop_before(self, lane: int, position: int) -> None:
        self._run(self._writers[lane].drop_before(position, self._writing()))

    def tidy(self) -> None:
        """This process holds nothing that another could have removed."""

    def close(self) -> None:
        async def work() -> None:
            if self._upkeep is not None:
                self._upkeep.cancel()
                self._upkeep = None
            await self.markers.leave_all()
            for listener in filter(None, list(self._listeners.values())):
                await self._connection.ignore(listener)
            await self._connection.flush()

        if self._connection.thread.running:
            self._run(work())

    def _reading(self) -> RetryBudget:
        self._check_exists()
        return self._connection.budget(self._timeouts.read)

    def _writing(self) -> RetryBudget:
        self._check_exists()
        return self._connection.budget(self._timeouts.write)

    def _check_exists(self) -> None:
        if self._deleted:
            location = self._connection.address.location
            raise LogNotFoundError(f"log {self._entry.name!r} has been deleted from {location}")

    def _segment_bytes(self) -> int:
        options = self._entry.options
        if options.max_bytes is None:
            return _SEGMENT_BYTES
        return max(1, min(_SEGMENT_BYTES, options.max_bytes // options.lanes // 8))

    def _adopt(self, entry: Entry) -> None:
        if entry.id == self._entry.id and entry.state == "ready":
            self._entry = entry
        else:
            self._deleted = True

    def _wake(self, lane: int) -> None:
        for wake in tuple(self._watchers):
            wake(lane)

    async def _listen(self, topic: str, handle: Callable[[int, Msg], None]) -> None:
        """Start to hear a topic's subjects, of which each lane has one."""

        async def route(message: Msg) -> None:
            lane = message.subject.rpartition(".")[2]
            if lane.isdecimal() and int(lane) < len(self._lanes):
                handle(int(lane), message)

        if topic not in self._listeners:
            self._listeners[topic] = None
            self._listeners[topic] = await self._connection.listen(
                self._layout.subject(topic, "*"), route
            )

    def _on_stored(self, lane: int, notice: Msg) -> None:
        headers = notice.headers or {}
        try:
            head = chain.decode_head(headers.get(chain.HEADER, "").encode(), notice.subject)
        except KvlogError:
            # Whoever reads the message will report it.
            self._wake(lane)
            return
        if str(head.seq) == headers.get("Nats-Sequence"):
            self._lanes[lane].observe(head)

    def _on_turn(self, lane: int, message: Msg) -> None:
        self._writers[lane].write_queue.hear(message.data)

    async def _keep_fresh(self) -> None:
        connections = self._connection.connections
        heads_due = Deadline(_HEADS_SECONDS)
        while not self._deleted:
            await asyncio.sleep(_OPTIONS_SECONDS)
            if self._upkeep is None:
                return
            try:
                configured = self._configured
                entry = await self._catalog.find(self._entry.name, self._connection.budget(0))
                if entry is not None and configured == self._configured:
                    self._adopt(entry)
                missed_some = heads_due.passed() or connections != self._connection.connections
                if missed_some and (self._sized or self._watchers):
                    connections = self._connection.connections
                    await refresh_all(self._lanes, self._connection.budget(_OPTIONS_SECONDS))
                    heads_due = Deadline(_HEADS_SECONDS)
            except KvlogError as error:
                # Callers meet the same fault in their own calls.
                logger.debug("could not refresh log %r: %s", self._entry.name, error)
