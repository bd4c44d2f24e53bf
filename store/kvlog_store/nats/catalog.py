"""The list of logs, and the making and removing of their streams.

A log's entry goes from "creating" to "ready" to "deleting" to "deleted". The entry changes first
and the streams follow, so whoever finds a step unfinished can finish it.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import ClassVar, Literal

from msgspec.structs import replace

from kvlog_store.errors import KvlogError, StoreBusyError
from kvlog_store.nats.layout import CatalogLayout, LogLayout
from kvlog_store.nats.retry import NoStream, RetryBudget
from kvlog_store.nats.streams import Streams, TooFewServers
from kvlog_store.nats.table import Row, Table, Versioned
from kvlog_store.records import FORMAT_VERSION, LogIdentity, StoredOptions

_DEFAULT_REPLICAS = 3
_STREAMS_AT_ONCE = 16

State = Literal["creating", "ready", "deleting", "deleted"]


class Entry(Versioned, frozen=True, kw_only=True):
    newest: ClassVar[int] = FORMAT_VERSION
    name: str
    id: str
    """Names its streams. A copy has another."""
    state: State
    options: StoredOptions
    log_id: str | None = None
    upgraded: bool = False

    @property
    def identity(self) -> LogIdentity:
        return LogIdentity(format=self.format, id=self.log_id, upgraded=self.upgraded)

    def with_identity(self, identity: LogIdentity) -> "Entry":
        return replace(self, format=identity.format, log_id=identity.id, upgraded=identity.upgraded)


class Catalog:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._address = streams.connection.address
        self._layout = CatalogLayout(self._address.prefix)
        self._table = Table(streams, self._layout.stream, Entry)

    def layout_of(self, entry: Entry) -> LogLayout:
        return LogLayout(self._address.prefix, entry.id)

    async def names(self, budget: RetryBudget) -> list[str]:
        if not await self._exists(budget):
            return []
        entries = await self._table.scan(self._layout.all_logs, budget)
        return sorted(entry.name for entry in entries if entry.state == "ready")

    async def find(self, name: str, budget: RetryBudget) -> Entry | None:
        """In any state."""

        async def step() -> Entry | None:
            try:
                row = await self._table.read_once(self._layout.log(name), budget)
            except NoStream:
                return None
            return None if row is None else row.value

        return await budget.retry(step)

    async def create(
        self, name: str, options: StoredOptions, identity: LogIdentity, budget: RetryBudget
    ) -> Entry:
        """Returns the ready log of that name, whoever made it."""
        if not await self._exists(budget):
            await self._create_own_stream(budget)

        def begin(row: Row[Entry] | None) -> Entry | None:
            if row is not None and row.value.state != "deleted":
                return None
            id = secrets.token_hex(8)
            entry = Entry(format=0, name=name, id=id, state="creating", options=options)
            return entry.with_identity(identity)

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
        return await self._change(
            entry, ["ready"], lambda now: replace(now, options=change(now.options)), budget
        )

    async def change_identity(
        self, entry: Entry, change: Callable[[LogIdentity], LogIdentity], budget: RetryBudget
    ) -> None:
        await self._change(
            entry, ["ready"], lambda now: now.with_identity(change(now.identity)), budget
        )

    async def delete(self, entry: Entry, budget: RetryBudget) -> None:
        await self._move(entry, ["creating", "ready"], "deleting", budget)
        await self._delete_streams(entry, budget)

    async def _delete_streams(self, entry: Entry, budget: RetryBudget) -> None:
        configs = self.layout_of(entry).configs(entry.name, entry.options.lanes)
        delete = self._streams.delete
        await _run_all(
            [functools.partial(delete, config["name"], budget) for config in configs], budget
        )
        await self._move(entry, ["deleting"], "deleted", budget)

    async def _finish_creating(self, entry: Entry, budget: RetryBudget) -> None:
        configs = self.layout_of(entry).configs(entry.name, entry.options.lanes)
        try:
            steps = [functools.partial(self._create_stream, config, budget) for config in configs]
            await _run_all(steps, budget)
        except StoreBusyError:
            raise
        except KvlogError:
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

    async def _create_stream(self, config: dict[str, object], budget: RetryBudget) -> None:
        try:
            await self._streams.create(config, self._address.replicas or _DEFAULT_REPLICAS, budget)
        except TooFewServers as error:
            if self._address.replicas is not None or error.clustered:
                raise
            await self._streams.create(config, 1, budget)

    async def _create_own_stream(self, budget: RetryBudget) -> None:
        """Every log needs this stream, so a first log with few replicas does not weaken it."""
        config = self._layout.config()
        replicas = max(self._address.replicas or 0, _DEFAULT_REPLICAS)
        try:
            await budget.retry(lambda: self._streams.create(config, replicas, budget))
        except TooFewServers:
            await budget.retry(lambda: self._create_stream(config, budget))
        budget.progressed()

    async def _exists(self, budget: RetryBudget) -> bool:
        async def step() -> bool:
            try:
                await self._streams.last_seq(self._layout.stream, budget)
            except NoStream:
                return False
            return True

        return await budget.retry(step)

    async def _move(self, entry: Entry, old: list[State], new: State, budget: RetryBudget) -> Entry:
        return await self._change(entry, old, lambda now: replace(now, state=new), budget)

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
        return replace(entry, state="deleted") if row is None else row.value


async def _run_all(steps: Iterable[Callable[[], Awaitable[None]]], budget: RetryBudget) -> None:
    """Retry each step, several at a time. Nothing is still running when this raises."""
    slots = asyncio.Semaphore(_STREAMS_AT_ONCE)
    errors: list[KvlogError] = []

    async def run(step: Callable[[], Awaitable[None]]) -> None:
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
