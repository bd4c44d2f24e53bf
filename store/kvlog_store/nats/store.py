"""A NATS location: the logs under one prefix in one account."""

import contextlib
from collections.abc import Callable

from kvlog_store.errors import ConfigError, log_not_found
from kvlog_store.nats.address import parse_address
from kvlog_store.nats.catalog import Catalog, Entry
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.log import NatsLog
from kvlog_store.nats.retry import Unavailable
from kvlog_store.nats.streams import Streams
from kvlog_store.records import LogIdentity, StoredOptions, Timeouts

_OPENINGS_ANSWER_SECONDS = 0.5

# A forked child keeps its parent's links for ever, so that no finalizer of theirs runs.
_inherited: list[Connection] = []


class NatsStore:
    """It connects when it is first used."""

    # Enough for two elections of the longest kind, and the requests that were lost to them.
    timeouts = Timeouts(write=30.0, read=30.0)

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        address = parse_address(url)
        self.location = address.location
        self._read_only = read_only
        self._use(Connection(address))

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
            log = NatsLog(self._streams, self._catalog, entry, timeouts)
            await log.start(read_only=self._read_only)
            return log

        if (log := self._connection.thread.run(work())) is None:
            raise log_not_found(name, self.location, self.log_names())
        return log

    def log_names(self) -> list[str]:
        return self._connection.thread.run(
            self._catalog.names(self._connection.budget(self.timeouts.read))
        )

    def delete_log(self, name: str) -> None:
        async def work() -> bool:
            budget = self._connection.budget(self.timeouts.write)
            entry = await self._catalog.find(name, budget)
            if entry is None or entry.state == "deleted":
                return False
            if await self._is_open(entry):
                raise ConfigError(f"log {name!r} is open elsewhere; close it there first")
            await self._catalog.delete(entry, budget)
            return True

        if not self._connection.thread.run(work()):
            raise log_not_found(name, self.location, self.log_names())

    def change_identity(self, name: str, change: Callable[[LogIdentity], LogIdentity]) -> None:
        async def work() -> bool:
            budget = self._connection.budget(self.timeouts.write)
            entry = await self._catalog.find(name, budget)
            if entry is None or entry.state != "ready":
                return False
            if change(entry.identity) != entry.identity:
                if await self._is_open(entry):
                    raise ConfigError(f"log {name!r} is open elsewhere; close it there first")
                await self._catalog.change_identity(entry, change, budget)
            return True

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
        self._catalog = Catalog(self._streams)

    async def _is_open(self, entry: Entry) -> bool:
        subject = self._catalog.layout_of(entry).subject("open")
        with contextlib.suppress(Unavailable):
            await self._connection.request(subject, b"", _OPENINGS_ANSWER_SECONDS)
            return True
        return False
