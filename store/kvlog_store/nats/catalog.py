"""The list of logs, and the making and removing of their streams.

A log's entry goes from "creating" to "ready" to "deleting" to "deleted". The entry changes first
and the streams follow, so whoever finds a step unfinished can finish it.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

from msgspec.structs import replace

from kvlog_store.errors import KvlogError, StoreBusyError
from kvlog_store.nats.layout import FORMAT_VERSION, CatalogLayout, LogLayout
from kvlog_store.nats.retry import Effort, NoStream
from kvlog_store.nats.streams import Streams, TooFewServers
from kvlog_store.nats.table import Row, Table, Versioned
from kvlog_store.records import StoredOptions

_DEFAULT_REPLICAS = 3
_STREAMS_AT_ONCE = 16

State = Literal["creating", "ready", "deleting", "deleted"]


class Entry(Versioned, frozen=True, kw_only=True):
    name: str
    id: str
    state: State
    options: StoredOptions


class Catalog:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._address = streams.link.address
        self._layout = CatalogLayout(self._address.prefix)
        self._table = Table(streams, self._layout.stream, Entry)

    def layout_of(self, entry: Entry) -> LogLayout:
        return LogLayout(self._address.prefix, entry.id)

    async def names(self, effort: Effort) -> list[str]:
        if not await self._exists(effort):
            return []
        entries = await self._table.scan(self._layout.all_logs, effort)
        return sorted(entry.name for entry in entries if entry.state == "ready")

    async def find(self, name: str, effort: Effort) -> Entry | None:
        """In any state."""

        async def step() -> Entry | None:
            try:
                row = await self._table.read_once(self._layout.log(name), effort)
            except NoStream:
                return None
            return None if row is None else row.value

        return await effort.retry(step)

    async def create(self, name: str, options: StoredOptions, effort: Effort) -> Entry:
        """Returns the ready log of that name, whoever made it."""
        if not await self._exists(effort):
            await self._create_own_stream(effort)

        def begin(row: Row[Entry] | None) -> Entry | None:
            if row is not None and row.value.state != "deleted":
                return None
            id = secrets.token_hex(8)
            return Entry(format=FORMAT_VERSION, name=name, id=id, state="creating", options=options)

        while True:
            row = await self._table.update(self._layout.log(name), begin, effort)
            assert row is not None
            entry = row.value
            if entry.state == "ready":
                return entry
            if entry.state == "creating":
                await self._finish_creating(entry, effort)
            else:
                await self.delete(entry, effort)

    async def configure(
        self, entry: Entry, change: Callable[[StoredOptions], StoredOptions], effort: Effort
    ) -> Entry:
        return await self._change(
            entry, ["ready"], lambda now: replace(now, options=change(now.options)), effort
        )

    async def delete(self, entry: Entry, effort: Effort) -> None:
        await self._move(entry, ["creating", "ready"], "deleting", effort)
        await self._delete_streams(entry, effort)

    async def _delete_streams(self, entry: Entry, effort: Effort) -> None:
        configs = self.layout_of(entry).configs(entry.name, entry.options.lanes)
        delete = self._streams.delete
        await _run_all(
            [functools.partial(delete, config["name"], effort) for config in configs], effort
        )
        await self._move(entry, ["deleting"], "deleted", effort)

    async def _finish_creating(self, entry: Entry, effort: Effort) -> None:
        configs = self.layout_of(entry).configs(entry.name, entry.options.lanes)
        try:
            steps = [functools.partial(self._create_stream, config, effort) for config in configs]
            await _run_all(steps, effort)
        except StoreBusyError:
            raise
        except KvlogError:
            # The cluster will not hold this log. Leave the name free for one that it will.
            with contextlib.suppress(KvlogError):
                await self._abandon(entry, effort)
            raise
        now = await self._move(entry, ["creating"], "ready", effort)
        if now.id != entry.id or now.state != "ready":
            await self._delete_streams(entry, effort)

    async def _abandon(self, entry: Entry, effort: Effort) -> None:
        now = await self._move(entry, ["creating"], "deleting", effort)
        if now.id != entry.id or now.state != "ready":
            await self._delete_streams(entry, effort)

    async def _create_stream(self, config: dict[str, object], effort: Effort) -> None:
        try:
            await self._streams.create(config, self._address.replicas or _DEFAULT_REPLICAS, effort)
        except TooFewServers as error:
            if self._address.replicas is not None or error.clustered:
                raise
            await self._streams.create(config, 1, effort)

    async def _create_own_stream(self, effort: Effort) -> None:
        """Every log needs this stream, so a first log with few replicas does not weaken it."""
        config = self._layout.config()
        replicas = max(self._address.replicas or 0, _DEFAULT_REPLICAS)
        try:
            await effort.retry(lambda: self._streams.create(config, replicas, effort))
        except TooFewServers:
            await effort.retry(lambda: self._create_stream(config, effort))
        effort.progressed()

    async def _exists(self, effort: Effort) -> bool:
        async def step() -> bool:
            try:
                await self._streams.last_seq(self._layout.stream, effort)
            except NoStream:
                return False
            return True

        return await effort.retry(step)

    async def _move(self, entry: Entry, old: list[State], new: State, effort: Effort) -> Entry:
        return await self._change(entry, old, lambda now: replace(now, state=new), effort)

    async def _change(
        self, entry: Entry, states: list[State], change: Callable[[Entry], Entry], effort: Effort
    ) -> Entry:
        """Change the entry if it is still this log's and in one of `states`. Returns it."""

        def apply(row: Row[Entry] | None) -> Entry | None:
            if row is None or row.value.id != entry.id or row.value.state not in states:
                return None
            return change(row.value)

        row = await self._table.update(self._layout.log(entry.name), apply, effort)
        return replace(entry, state="deleted") if row is None else row.value


async def _run_all(steps: Iterable[Callable[[], Awaitable[None]]], effort: Effort) -> None:
    """Retry each step, several at a time. Nothing is still running when this raises."""
    slots = asyncio.Semaphore(_STREAMS_AT_ONCE)
    errors: list[KvlogError] = []

    async def run(step: Callable[[], Awaitable[None]]) -> None:
        async with slots:
            try:
                if not errors:
                    await effort.retry(step)
                    effort.progressed()
            except KvlogError as error:
                errors.append(error)

    await asyncio.gather(*map(run, steps))
    if errors:
        raise errors[0]
