"""The list of logs, and the making and removing of their streams.

A log's entry goes from "creating" to "ready" to "deleting" to "deleted". The entry changes first
and the streams follow, so whoever finds a step unfinished can finish it. Only in a full server do
a log's streams go first; if that is interrupted, deleting the log again finishes it.

A rebuild fills *spare* streams, and then swaps them in. Streams that it leaves behind become
*former* ones before they are deleted, and no former stream is ever swapped in.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from kvlog_store.errors import KvlogError, StoreBusyError
from kvlog_store.nats import quota
from kvlog_store.nats.answers import MaxBytesRequired, ServerFullError
from kvlog_store.nats.entry import Entry, Listing, State
from kvlog_store.nats.layout import (
    DEFAULT_REPLICAS,
    DESCRIBED_CHARACTERS,
    CatalogLayout,
    LogLayout,
    marker_stream_description,
)
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import NoStream, RetryBudget
from kvlog_store.nats.streams import Streams, TooFewServers
from kvlog_store.nats.table import Row, Table
from kvlog_store.records import LogIdentity, Provisional, StoredOptions

T = TypeVar("T")

_STREAMS_AT_ONCE = 16


class _LacksStreams(Exception):
    """For the number of lanes that is its argument."""


class Catalog:
    def __init__(self, streams: Streams, reserve: Reserve) -> None:
        self._streams = streams
        self._reserve = reserve
        self._address = streams.connection.address
        self._layout = CatalogLayout(self._address.prefix)
        self._every_marker = LogLayout(self._address.prefix, "*").subject("marker", "*")
        self._table = Table(streams, reserve, self._layout.stream, Entry)
        self._listings = Table(streams, reserve, self._layout.stream, Listing)
        self._seen: tuple[str, int] | None = None
        """When the stream was created, and its last sequence, as `changes` last found them."""

    def subject_of(self, name: str) -> str:
        return self._layout.log(name)

    def layout_of(self, entry: Entry) -> LogLayout:
        return LogLayout(self._address.prefix, entry.id)

    async def names(self, budget: RetryBudget) -> list[str]:
        if not await self._exists(budget):
            return []
        entries = await self._listings.scan(self._layout.all_logs, budget)
        return sorted(entry.name for entry in entries if entry.state == "ready")

    async def changes(self, budget: RetryBudget) -> set[str] | None:
        """The subjects of the entries that have changed since the last call, or None for any."""
        info = await budget.retry(lambda: self._streams.info(self._layout.stream, budget))
        seen, state = self._seen, info.state
        changed = None
        if seen is not None and seen[0] == info.created and seen[1] <= state.last_seq:
            changed = await self._changed_after(seen[1], state.first_seq, state.last_seq, budget)
        self._seen = info.created, state.last_seq
        return changed

    async def find(self, name: str, budget: RetryBudget) -> Entry | None:
        """In any state."""
        subject = self._layout.log(name)
        row = await self._if_there(lambda: self._table.read_once(subject, budget), budget)
        return None if row is None else row.value

    async def read(self, name: str, budget: RetryBudget) -> Entry | None:
        """As `find`, for a log that was there. So a missing catalog is an error."""
        row = await self._table.read(self._layout.log(name), budget)
        return None if row is None else row.value

    async def create(
        self, name: str, options: StoredOptions, identity: LogIdentity, budget: RetryBudget
    ) -> Entry:
        """Returns the ready log of that name, whoever made it."""
        if not await self._exists(budget):
            # Every log needs this stream, so a first log with few replicas does not weaken it.
            replicas = max(self._address.replicas or 0, DEFAULT_REPLICAS)
            await self._create_streams([self._layout.config()], budget, replicas)

        def begin(row: Row[Entry] | None) -> Entry | None:
            if row is not None and row.value.state != "deleted":
                return None
            return Entry.new(name, secrets.token_hex(8), options, identity)

        while True:
            row = await self._table.update(self._layout.log(name), begin, budget)
            assert row is not None
            entry = row.value
            if entry.state == "ready":
                return entry
            if entry.state == "creating":
                await self._finish_creating(entry, budget)
            else:
                await self.delete(entry, budget)

    async def configure(
        self, entry: Entry, change: Callable[[StoredOptions], StoredOptions], budget: RetryBudget
    ) -> Entry:
        """A log that grows gets its streams first. Only its entry says which of them are lanes."""
        provisional = isinstance(entry.options, Provisional)
        lanes = entry.options.lanes

        def apply(now: Entry) -> Entry:
            wanted = change(now.options)
            if wanted.lanes > max(lanes, now.options.lanes):
                raise _LacksStreams(wanted.lanes)
            return now.changed(wanted, now.identity)

        while True:
            try:
                now = await self._change(entry, ["ready"], apply, budget)
                break
            except _LacksStreams as lack:
                [lanes] = lack.args
                configs = self.layout_of(entry).configs(entry.name, lanes)
                await self._create_streams(configs[2:], budget, lanes=lanes)
        if now.id != entry.id or now.state != "ready":
            if lanes > entry.options.lanes:
                await self._delete_lanes(entry, 0, budget)
        elif provisional and not isinstance(now.options, Provisional):
            with contextlib.suppress(KvlogError):  # they are empty, and go with the log
                await self._delete_lanes(entry, now.options.lanes, budget)
        return now

    async def _delete_lanes(self, entry: Entry, first: int, budget: RetryBudget) -> None:
        """With the streams of shapes that were named and did not come about."""
        layout = self.layout_of(entry)
        names = set(await self._stream_names(layout.subject("lane", "*"), budget))
        if names := names.difference(map(layout.lane_stream, range(first))):
            await self._delete_all(sorted(names), budget)

    async def change_identity(
        self, entry: Entry, change: Callable[[LogIdentity], LogIdentity], budget: RetryBudget
    ) -> Entry:
        return await self._change(
            entry, ["ready"], lambda now: now.changed(now.options, change(now.identity)), budget
        )

    async def add_spare(self, entry: Entry, budget: RetryBudget) -> Entry:
        """The entry with new spare streams, or without if another has changed it."""
        entry = await self.drop_spare(entry, budget)
        wanted = replace(entry, spare=secrets.token_hex(8))
        if await self._replace(entry, wanted, budget) != wanted:
            return replace(entry, spare=None)
        layout = LogLayout(self._address.prefix, wanted.spare or "")
        await self._create_streams(layout.configs(entry.name, entry.options.lanes), budget)
        return wanted

    async def swap(self, entry: Entry, budget: RetryBudget) -> bool:
        """Make the spare streams the log's. False if another has changed the entry."""
        swapped = replace(entry, id=entry.spare, spare=None, former=entry.id)
        now = await self._replace(entry, swapped, budget)
        await self.drop_spare(now, budget)
        return now.id == entry.spare

    async def drop_spare(self, entry: Entry, budget: RetryBudget) -> Entry:
        """And the former streams."""
        while entry.state == "ready" and (entry.spare or entry.former):
            if entry.former:
                await self.delete_by_layout(LogLayout(self._address.prefix, entry.former), budget)
            wanted = replace(entry, spare=None, former=entry.spare)
            entry = await self._replace(entry, wanted, budget)
        return entry

    async def _replace(self, old: Entry, new: Entry, budget: RetryBudget) -> Entry:
        """Unless the entry is no longer `old`. Returns it as it is then."""
        row = await self._table.update(
            self._layout.log(old.name),
            lambda now: new if now and now.value == old else None,
            budget,
        )
        return old.in_state("deleted") if row is None else row.value

    async def delete(self, entry: Entry, budget: RetryBudget) -> None:
        with contextlib.suppress(ServerFullError):
            await self._move(entry, ["creating", "ready"], "deleting", budget)
        await self._delete_streams(entry, budget)

    async def layouts_by_description(self, name: str, budget: RetryBudget) -> list[LogLayout]:
        """Find a log in a cluster so full that no stream has a leader, not even the catalog."""
        prefix, layouts = self._address.prefix, []
        if len(name) >= DESCRIBED_CHARACTERS:
            return []
        for stream in await self._stream_names(self._every_marker, budget):
            ask = functools.partial(self._streams.info, stream, budget, stale=True)
            if (await budget.retry(ask)).config.get("description") == marker_stream_description(
                name
            ):
                layouts.append(LogLayout(prefix, stream.split("_")[1]))
            budget.progressed()
        return layouts

    async def delete_by_layout(self, layout: LogLayout, budget: RetryBudget) -> None:
        """The marker stream goes last, since the log is found by it."""
        names = await self._stream_names(layout.subject("lane", "*"), budget)
        await self._delete_all(names, budget)
        await self._delete_all([layout.marker_stream], budget)

    async def _stream_names(self, subjects: str, budget: RetryBudget) -> list[str]:
        return await budget.retry(lambda: self._streams.names(subjects, budget))

    async def _delete_all(self, names: list[str], budget: RetryBudget) -> None:
        delete = self._streams.delete
        await _run_all([functools.partial(delete, name, budget) for name in names], budget)
        self._reserve.note_freed()

    async def _delete_streams(self, entry: Entry, budget: RetryBudget) -> None:
        for other in filter(None, (entry.spare, entry.former)):
            await self.delete_by_layout(LogLayout(self._address.prefix, other), budget)
        configs = self.layout_of(entry).configs(entry.name, entry.options.lanes)
        await self._delete_all([config["name"] for config in configs], budget)
        with contextlib.suppress(KvlogError):
            await self._delete_lanes(entry, 0, budget)
        try:
            await self._move(entry, ["creating", "ready", "deleting"], "deleted", budget)
        except ServerFullError:
            await self._erase(entry, budget)

    async def _erase(self, entry: Entry, budget: RetryBudget) -> None:
        """Remove the entry, for a server that is too full even to mark it as deleted."""
        stream, subject = self._layout.stream, self._layout.log(entry.name)
        row = await self._table.read(subject, budget)
        if row is not None and row.value.id == entry.id:
            seq = row.seq
            await budget.retry(lambda: self._streams.purge_subject(stream, subject, seq, budget))

    async def _finish_creating(self, entry: Entry, budget: RetryBudget) -> None:
        configs = self.layout_of(entry).configs(entry.name, entry.options.lanes)
        try:
            await self._create_streams(configs, budget)
        except KvlogError as error:
            if isinstance(error, StoreBusyError) and not isinstance(error, ServerFullError):
                raise
            # The cluster will not hold this log. Leave the name free for one that it will.
            with contextlib.suppress(KvlogError):
                await self._abandon(entry, budget)
            raise
        now = await self._move(entry, ["creating"], "ready", budget)
        if now.id != entry.id or now.state != "ready":
            await self._delete_streams(entry, budget)

    async def _abandon(self, entry: Entry, budget: RetryBudget) -> None:
        now = await self._move(entry, ["creating"], "deleting", budget)
        if now.id != entry.id or now.state != "ready":
            await self._delete_streams(entry, budget)

    async def _create_streams(
        self,
        configs: list[dict[str, Any]],
        budget: RetryBudget,
        replicas: int | None = None,
        lanes: int | None = None,
    ) -> None:
        async def create_all(configs: Iterable[dict[str, Any]]) -> None:
            steps = (functools.partial(self._create_stream, c, replicas, budget) for c in configs)
            await _run_all(steps, budget)

        with contextlib.suppress(MaxBytesRequired):
            return await create_all(configs)
        allowance = await budget.retry(lambda: self._streams.allowance(budget))
        room, lanes = quota.room_in(allowance), lanes or len(configs) - 1
        while True:
            *others, last = (quota.sized(config, room, lanes, allowance) for config in configs)
            try:
                await create_all([last])
                return await create_all(others)
            except ServerFullError:
                # The server has less room than the account, and does not say how much.
                if last["max_bytes"] <= quota.LEAST_BYTES:
                    raise
                room = last["max_bytes"] // 8

    async def _create_stream(
        self, config: dict[str, Any], replicas: int | None, budget: RetryBudget
    ) -> None:
        """With that many replicas if it can be, and otherwise with the URL's number."""
        if replicas is not None:
            with contextlib.suppress(TooFewServers):
                return await self._streams.create(config, replicas, budget)
        try:
            await self._streams.create(config, self._address.replicas or DEFAULT_REPLICAS, budget)
        except TooFewServers as error:
            if self._address.replicas is not None or error.clustered:
                raise
            await self._streams.create(config, 1, budget)

    async def _exists(self, budget: RetryBudget) -> bool:
        ask = functools.partial(self._streams.info, self._layout.stream, budget)
        return await self._if_there(ask, budget) is not None

    async def _if_there(self, ask: Callable[[], Awaitable[T]], budget: RetryBudget) -> T | None:
        """None if the location is unused, and not if a server fails to find just this stream."""

        async def step() -> T | None:
            try:
                return await ask()
            except NoStream:
                if await self._streams.names(self._every_marker, budget):
                    problem = f"stream {self._layout.stream} is missing, and logs' streams are not"
                    raise NoStream(problem) from None
                return None

        return await budget.retry(step)

    async def _changed_after(
        self, seq: int, first_seq: int, last_seq: int, budget: RetryBudget
    ) -> set[str] | None:
        changed = set()
        while seq < last_seq:
            search = functools.partial(self._streams.search, self._layout.stream, seq + 1, budget)
            if seq < first_seq or (stored := await budget.retry(search)) is None:
                return None
            changed.add(stored.subject)
            seq = stored.seq
            budget.progressed()
        return changed

    async def _move(self, entry: Entry, old: list[State], new: State, budget: RetryBudget) -> Entry:
        return await self._change(entry, old, lambda now: now.in_state(new), budget)

    async def _change(
        self,
        entry: Entry,
        states: list[State],
        change: Callable[[Entry], Entry],
        budget: RetryBudget,
    ) -> Entry:
        """Change the entry if it is still this log's and in one of `states`. Returns it."""

        def apply(row: Row[Entry] | None) -> Entry | None:
            if row is None or row.value.id != entry.id or row.value.state not in states:
                return None
            return change(row.value)

        row = await self._table.update(self._layout.log(entry.name), apply, budget)
        return entry.in_state("deleted") if row is None else row.value


async def _run_all(steps: Iterable[Callable[[], Awaitable[object]]], budget: RetryBudget) -> None:
    """Retry each step, several at a time. Nothing is still running when this raises."""
    slots = asyncio.Semaphore(_STREAMS_AT_ONCE)
    errors: list[KvlogError] = []

    async def run(step: Callable[[], Awaitable[object]]) -> None:
        async with slots:
            try:
                if not errors:
                    await budget.retry(step)
                    budget.progressed()
            except KvlogError as error:
                errors.append(error)

    await asyncio.gather(*map(run, steps))
    if errors:
        raise errors[0]
