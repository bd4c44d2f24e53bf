"""One opening of a log on NATS.

The server repeats each stored message's head to whoever listens. That wakes readers, keeps
`size()` current and spares writers a read. The `Refresher` makes up for notices that are lost.
"""

import asyncio
import contextlib
import copy
import functools
from collections.abc import Awaitable, Callable, Sequence

from nats.aio.msg import Msg

from kvlog_store.closing import Closable
from kvlog_store.errors import (
    CorruptionError,
    KvlogError,
    LogNotFoundError,
    UnsupportedFormatError,
)
from kvlog_store.nats import chain
from kvlog_store.nats.catalog import Catalog
from kvlog_store.nats.commit import Commit
from kvlog_store.nats.connection import Listener
from kvlog_store.nats.cursor import NatsCursor
from kvlog_store.nats.entry import Entry
from kvlog_store.nats.lane import Lane, refresh_all
from kvlog_store.nats.markers import NatsMarkers
from kvlog_store.nats.refresher import Refresher
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.search import LaneSearch
from kvlog_store.nats.streams import Streams
from kvlog_store.nats.syncing import not_durable
from kvlog_store.nats.writer import Writer
from kvlog_store.protocol import AppendRequest, AppendResult, ConfirmingAtOnce
from kvlog_store.records import LaneInfo, LogIdentity, Provisional, Segment, StoredOptions, Timeouts

_SEGMENT_BYTES = 64 * 1024 * 1024


class NatsLog(ConfirmingAtOnce):
    recheck_seconds = 5.0

    def __init__(
        self,
        streams: Streams,
        reserve: Reserve,
        catalog: Catalog,
        refresher: Refresher,
        entry: Entry,
        timeouts: Timeouts,
    ) -> None:
        self._connection = streams.connection
        self._run = streams.connection.thread.run
        self._syncing = streams.syncing
        self._catalog = catalog
        self._refresher = refresher
        self.catalog_subject = catalog.subject_of(entry.name)
        self._entry = entry
        self._options = entry.options
        self.identity, self.branches = entry.identity, list(entry.identity.branches)
        self._configured = self._identity_seen_at = 0
        self._failure: KvlogError | None = None
        """Why the log cannot be used: it has been deleted, or its entry cannot be read."""
        self._timeouts = timeouts
        self._layout = layout = catalog.layout_of(entry)
        self._streams, self._reserve = streams, reserve
        self._lanes: list[Lane] = []
        self._searches: list[LaneSearch] = []
        self._writers: list[Writer] = []
        self.lane_tasks: set[asyncio.Task[None]] = set()
        self._committed_bytes = 0
        """The log's size, as far as it was known when the latest commit began."""
        self._watchers: list[Callable[[int], None]] = []
        self._listeners: dict[str, Listener | None] = {}
        self._followed = self._sized = False
        self.markers = NatsMarkers(
            streams, reserve, layout, self._lanes, self._reading, self._writing
        )
        self._take_shape(self._options)

    def _take_shape(self, shape: StoredOptions) -> None:
        self._slice_us = max(1, round(shape.timeslice * 1e6))
        for number in range(len(self._lanes), shape.lanes):
            lane = Lane(self._streams, self._layout, number, self._wake)
            turn = self._layout.subject("turn", number)
            self._searches.append(LaneSearch(lane))
            self._writers.append(Writer(lane, turn, self._reserve, lambda: self._committed_bytes))
            self._lanes.append(lane)
            self._sized = False
        if self._followed:
            self._refresher.follow(self._lanes)

    async def start(self, *, read_only: bool) -> None:
        async def confirm(message: Msg) -> None:
            if message.reply:
                await self._connection.hint(message.reply, b"")

        if not read_only:
            self._listeners["open"] = await self._connection.listen(
                self._layout.subject("open"), confirm
            )
            await self._connection.flush()
        self._refresher.add(self)

    async def reload(self) -> None:
        try:
            await self._reread_entry(self._connection.budget(0))
        except (UnsupportedFormatError, CorruptionError) as error:
            self._fail(error)

    async def _reread_entry(self, budget: RetryBudget) -> None:
        configured = self._configured
        entry = await self._catalog.read(self._entry.name, budget)
        if configured == self._configured:
            self._adopt(entry)

    def options(self) -> StoredOptions:
        return self._options

    def latest_options(self) -> StoredOptions:
        if isinstance(self._options, Provisional):
            self.reread_options()
        return self._options

    def reread_options(self) -> StoredOptions:
        self._run(self._reread_entry(self._reading()))
        self._check_usable()
        return self._options

    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        self._change(functools.partial(self._catalog.configure, self._entry, change))

    def amend(self, change: Callable[[LogIdentity], LogIdentity]) -> None:
        self._change(functools.partial(self._catalog.change_identity, self._entry, change))

    def _change(self, change: Callable[[RetryBudget], Awaitable[Entry]]) -> None:
        async def work(budget: RetryBudget) -> None:
            entry = await change(budget)
            self._configured += 1
            self._adopt(entry)

        self._run(work(self._writing()))
        self._check_usable()

    def check_append(self) -> None:
        if self._options.durable:
            self._syncing.check_stated(self._entry.name)

    def short_way(self) -> None:
        return None

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        return Commit(self._connection.thread, self, requests).store()

    def begin_commit(self) -> None:
        self._committed_bytes = self._known_bytes()

    async def take_turn(self, lane: int, token: str, *, announce: bool) -> int:
        await self._listen_to_writers()
        return await self._writers[lane].take_turn(token, self._writing(), announce=announce)

    async def end_turn(self, lane: int, token: str) -> None:
        await self._writers[lane].write_queue.release(token)

    async def write_lane(self, request: AppendRequest, offsets: list[int], token: str) -> None:
        budget = self._writing()
        await self._listen_to_writers()
        if request.frames and self._options.durable:
            await self._check_syncs(self._lanes[request.lane], budget)
        await self._writers[request.lane].append(
            request, offsets, self._segment_bytes(), self._slice_us, budget, token
        )

    def skip_to(self, lane: int, position: int) -> None:
        self.check_append()
        self._run(self._writers[lane].skip_to(position, self._writing()))

    def cursor(
        self, lane: int, position: int, place: int | None = None, *, unconfirmed: bool = False
    ) -> NatsCursor:
        return NatsCursor(self._lanes[lane], position, self._reading, self._before_fetching)

    async def _before_fetching(self, budget: RetryBudget) -> None:
        """A standby branches before it takes a message, so `branches` is then as new as that."""
        if self.identity.standby and (seen := self._known_total()) != self._identity_seen_at:
            await self._reread_entry(budget)
            self._identity_seen_at = seen

    def _known_total(self) -> int:
        return sum(lane.head.end for lane in self._lanes)

    def revision(self, lane: int) -> int:
        return self._lanes[lane].head.start

    def cache(self, name: str) -> None:
        return None

    def watch(self, wake: Callable[[int], None], interval: float) -> Closable:
        if not self._followed:
            self._run(self._follow())
        self._watchers.append(wake)
        watching = contextlib.ExitStack()
        watching.callback(self._watchers.remove, wake)
        return watching

    def lane_info(self, lane: int, reaching: int = 0) -> LaneInfo:
        async def work(budget: RetryBudget) -> chain.Head:
            self._lanes[lane].expect(reaching)
            return await self._lanes[lane].refresh(budget)

        head = self._run(work(self._reading()))
        return LaneInfo(
            start=head.start,
            end=head.end,
            bytes=head.bytes - head.start_bytes,
            newest_us=head.newest_us or 0,
            disorder_us=head.disorder_us,
            gaps=head.gaps,
            sparse=(head.sparse,) if head.sparse else (),
        )

    def seek_time(self, lane: int, timestamp_us: int) -> int:
        return self._run(self._searches[lane].seek_time(timestamp_us, self._reading()))

    def removed_us(self, lane: int) -> int | None:
        return self._run(self._searches[lane].removed_us(self._reading()))

    def known_ends(self) -> list[int]:
        self._load_heads()
        return [lane.head.end for lane in self._lanes]

    def size(self) -> int:
        self._load_heads()
        return self._known_bytes()

    def oldest_segment(self, lane: int) -> Segment | None:
        limit_bytes, budget = self._segment_bytes(), self._reading()
        return self._run(self._searches[lane].oldest_segment(limit_bytes, self._slice_us, budget))

    def drop_before(self, lane: int, position: int) -> None:
        self._run(self._writers[lane].drop_before(position, self._writing()))

    def tidy(self) -> None:
        """This process holds nothing that another could have removed."""

    def close(self) -> None:
        async def work() -> None:
            self._refresher.remove(self, self._lanes)
            await self.markers.leave_all()
            for listener in filter(None, list(self._listeners.values())):
                await self._connection.ignore(listener)
            await self._connection.flush()

        if self._connection.thread.running:
            self._run(work())

    def _reading(self) -> RetryBudget:
        self._check_usable()
        return self._connection.budget(self._timeouts.read, self._check_usable)

    def _writing(self) -> RetryBudget:
        self._check_usable()
        return self._connection.budget(self._timeouts.write, self._check_usable)

    def _check_usable(self) -> None:
        if self._failure is not None:
            raise copy.copy(self._failure)

    async def _check_syncs(self, lane: Lane, budget: RetryBudget) -> None:
        await self._syncing.check(self._entry.name)
        if not lane.loaded:
            await lane.refresh(budget)
        if lane.never_syncs:
            raise not_durable(
                self._entry.name,
                f"its stream {lane.stream} has `persist_mode: async` or `storage: memory`",
                "copy the log to new streams",
            )

    def _known_bytes(self) -> int:
        return sum(lane.head.bytes - lane.head.start_bytes for lane in self._lanes)

    def _load_heads(self) -> None:
        async def work(budget: RetryBudget) -> None:
            await self._follow()
            await refresh_all(self._lanes, budget)
            self._sized = True

        if not self._sized:
            self._run(work(self._reading()))

    async def _follow(self) -> None:
        """Keep every lane's head current from now on."""
        if not self._followed:
            await self._listen("stored", self._on_stored)
            await self._connection.flush()
            self._refresher.follow(self._lanes)
            self._followed = True

    def _segment_bytes(self) -> int:
        return max(1, min(_SEGMENT_BYTES, self._options.segment_bytes))

    def _adopt(self, entry: Entry | None) -> None:
        if entry is not None and entry.id == self._entry.id and entry.state == "ready":
            options, had = entry.options, len(self._lanes)
            if isinstance(self._options, Provisional):
                self._take_shape(options)
            elif isinstance(options, Provisional):
                return  # a late answer
            identity = entry.identity
            self.branches[:] = identity.branches
            self._entry, self.identity, self._options = entry, identity, options
            self._failure = None
            for lane in range(had, options.lanes):
                self._wake(lane)
        else:
            name, location = self._entry.name, self._connection.address.location
            self._fail(LogNotFoundError(f"log {name!r} has been deleted from {location}"))
            self._refresher.remove(self, self._lanes)

    def _fail(self, failure: KvlogError) -> None:
        self._failure = failure
        for lane in range(len(self._lanes)):
            self._wake(lane)

    def _wake(self, lane: int) -> None:
        for wake in tuple(self._watchers):
            wake(lane)

    async def _listen_to_writers(self) -> None:
        await self._listen("stored", self._on_stored)
        await self._listen("turn", self._on_turn)

    async def _listen(self, topic: str, handle: Callable[[int, Msg], None]) -> None:
        """Start to hear a topic's subjects, of which each lane has one."""

        async def route(message: Msg) -> None:
            lane = message.subject.rpartition(".")[2]
            if lane != "0" and isinstance(self._options, Provisional):
                with contextlib.suppress(KvlogError):  # the refresher makes up for it
                    await self.reload()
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
            if str(head.seq) == headers.get("Nats-Sequence"):
                self._lanes[lane].observe_notice(head)
        except KvlogError:
            # Whoever reads the lane will report it.
            self._wake(lane)

    def _on_turn(self, lane: int, message: Msg) -> None:
        self._writers[lane].write_queue.hear(message.data)
