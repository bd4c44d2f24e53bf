"""A NATS location: the logs under one prefix in one account."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from kvlog_store.errors import (
    ConfigError,
    StoreBusyError,
    StoreError,
    log_not_found,
    open_in_older_release,
)
from kvlog_store.nats.address import parse_address
from kvlog_store.nats.catalog import Catalog
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.entry import Entry
from kvlog_store.nats.layout import LogLayout
from kvlog_store.nats.log import NatsLog
from kvlog_store.nats.refresher import Refresher
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import NoResponders, RetryBudget, Unavailable
from kvlog_store.nats.streams import Streams
from kvlog_store.nats.upgrade import upgrade
from kvlog_store.protocol import LogStore
from kvlog_store.records import FORMAT_VERSION, LogIdentity, StoredOptions, Timeouts

_OPENINGS_SECONDS = 0.5
_OPENINGS_TRIES = 3
_DESCRIPTION_SECONDS = 5.0

# A forked child keeps its parent's connections for ever, so that no finalizer of theirs runs.
_inherited: list[Connection] = []


class NatsStore:
    """It connects when it is first used."""

    # Enough for two elections of the longest kind, and the requests that were lost to them.
    timeouts = Timeouts(write=30.0, read=30.0)
    can_rewrite = False

    def __init__(
        self, url: str, *, read_only: bool = False, stopping: Callable[[], bool] | None = None
    ) -> None:
        address = parse_address(url)
        self.location = address.location
        self._read_only = read_only
        self._use(Connection(address, stopping=stopping))

    def open_log(
        self,
        name: str,
        create: StoredOptions | None,
        timeouts: Timeouts,
        identity: LogIdentity | None = None,
    ) -> NatsLog:
        async def work() -> NatsLog | None:
            seconds = timeouts.read if create is None else timeouts.write
            budget = self._connection.budget(seconds)
            entry = await self._catalog.find(name, budget)
            if entry is None or entry.state != "ready":
                if create is None:
                    return None
                # Each new stream holds an election, however short the caller's timeout is.
                budget = self._connection.budget(max(seconds, self.timeouts.write))
                entry = await self._catalog.create(
                    name, create, identity or LogIdentity.new(), budget
                )
            if entry.format < FORMAT_VERSION and not self._read_only:
                if (upgraded := await self._upgrade(entry)) is None:
                    return await work()
                entry = upgraded
            if (entry.former or (entry.spare and not entry.standby)) and not self._read_only:
                await self._catalog.drop_spare(entry, budget)
                return await work()
            log = self._log_of(entry, timeouts)
            await log.start(read_only=self._read_only)
            return log

        if (log := self._connection.thread.run(work())) is None:
            raise log_not_found(name, self.location, self.log_names())
        return log

    def _log_of(self, entry: Entry, timeouts: Timeouts) -> NatsLog:
        parts = self._streams, self._reserve, self._catalog, self._refresher
        return NatsLog(*parts, entry, timeouts)

    def rebuild(self, name: str, fill: Callable[[LogStore], None]) -> None:
        run, catalog = self._connection.thread.run, self._catalog
        entry = run(catalog.find(name, self._writing()))
        if entry is None or entry.state != "ready":
            raise log_not_found(name, self.location, self.log_names())
        run(self._check_closed(name, layout := catalog.layout_of(entry), or_paused=True))
        if (entry := run(catalog.add_spare(entry, self._writing()))).spare:
            spare = replace(entry, id=entry.spare, standby=False)
            with contextlib.closing(self._log_of(spare, self.timeouts)) as log:
                fill(log)
            if run(self._is_open(layout, or_paused=True)):
                entry = run(catalog.drop_spare(entry, self._writing()))
        if not (entry.spare and run(catalog.swap(entry, self._writing()))):
            raise ConfigError(f"log {name!r} was opened elsewhere; close it there first")

    def log_names(self) -> list[str]:
        return self._connection.thread.run(
            self._catalog.names(self._connection.budget(self.timeouts.read))
        )

    def delete_log(self, name: str) -> None:
        async def delete() -> bool:
            entry = await self._catalog.find(name, self._writing())
            if entry is None or entry.state == "deleted":
                return False
            await self._check_closed(name, self._catalog.layout_of(entry))
            await self._catalog.delete(entry, self._writing())
            return True

        async def work() -> bool:
            try:
                return await delete()
            except StoreBusyError:
                if not await self._delete_without_catalog(name):
                    raise
            await delete()
            return True

        if not self._connection.thread.run(work()):
            raise log_not_found(name, self.location, self.log_names())

    def change_identity(self, name: str, change: Callable[[LogIdentity], LogIdentity]) -> None:
        async def work() -> bool:
            entry = await self._catalog.find(name, self._writing())
            if entry is None or entry.state != "ready":
                return False
            if change(entry.identity) == entry.identity:
                return True
            await self._check_closed(name, self._catalog.layout_of(entry), or_paused=True)
            now = await self._catalog.change_identity(entry, change, self._writing())
            return now.id == entry.id and now.state == "ready"

        if not self._connection.thread.run(work()):
            raise log_not_found(name, self.location, self.log_names())

    def after_fork(self) -> None:
        parents = self._connection
        parents.thread.abandon()
        _inherited.append(parents)
        self._use(Connection(parents.address, answered_before=parents.answered))

    def close(self) -> None:
        thread = self._connection.thread
        try:
            if thread.running:
                thread.run(self._connection.close())
        finally:
            thread.stop()

    def _use(self, connection: Connection) -> None:
        self._connection = connection
        self._streams = Streams(connection)
        self._reserve = Reserve(self._streams)
        self._catalog = Catalog(self._streams, self._reserve)
        self._refresher = Refresher(connection, self._catalog)
        if not self._read_only:
            connection.on_stall = self._reserve.rescue

    def _writing(self) -> RetryBudget:
        return self._connection.budget(self.timeouts.write)

    async def _upgrade(self, entry: Entry) -> Entry | None:
        """None if another process has upgraded, changed or deleted the log meanwhile."""
        if await self._is_open(self._catalog.layout_of(entry), or_paused=True):
            if await self._catalog.find(entry.name, self._writing()) != entry:
                return None
            raise open_in_older_release(entry.name, self.location)
        now = await upgrade(self._streams, self._reserve, self._catalog, entry, self._writing())
        return now if now.id == entry.id and now.state == "ready" else None

    async def _delete_without_catalog(self, name: str) -> bool:
        """Whether a log's streams were deleted, to bring a full cluster back."""
        if not self._connection.clustered:
            return False
        try:
            budget = self._connection.budget(_DESCRIPTION_SECONDS)
            layouts = await self._catalog.layouts_by_description(name, budget)
        except StoreError:
            return False
        for layout in layouts:
            await self._check_closed(name, layout)
            await self._catalog.delete_by_layout(layout, self._writing())
        return bool(layouts)

    async def _check_closed(self, name: str, layout: LogLayout, *, or_paused: bool = False) -> None:
        if await self._is_open(layout, or_paused=or_paused):
            raise ConfigError(f"log {name!r} is open elsewhere; close it there first")

    async def _is_open(self, layout: LogLayout, *, or_paused: bool) -> bool:
        """For writing. A silent listener is a paused process, unless it listens to everything."""
        for _ in range(_OPENINGS_TRIES if or_paused else 1):
            if (answered := await self._knock(layout.subject("open"))) is not None:
                return answered
        return or_paused and await self._knock(layout.subject("unused")) is False

    async def _knock(self, subject: str) -> bool | None:
        """True for an answer, False if nobody listens, and None for silence."""
        try:
            await self._connection.request(subject, b"", _OPENINGS_SECONDS)
        except NoResponders:
            return False
        except Unavailable:
            return None
        return True
