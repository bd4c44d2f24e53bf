"""A NATS location: the logs under one prefix in one account."""

import contextlib

from kvlog_store.errors import ConfigError, log_not_found
from kvlog_store.nats.address import parse_address
from kvlog_store.nats.catalog import Catalog, Entry
from kvlog_store.nats.connection import Link
from kvlog_store.nats.log import NatsLog
from kvlog_store.nats.retry import Unavailable
from kvlog_store.nats.streams import Streams
from kvlog_store.records import Patience, StoredOptions

_OPENINGS_ANSWER_SECONDS = 0.5

# A forked child keeps its parent's links for ever, so that no finalizer of theirs runs.
_inherited: list[Link] = []


class NatsStore:
    """It connects when it is first used."""

    # Enough for two elections of the longest kind, and the requests that were lost to them.
    patience = Patience(write=30.0, read=30.0)

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        address = parse_address(url)
        self.location = address.location
        self._read_only = read_only
        self._use(Link(address))

    def open_log(self, name: str, create: StoredOptions | None, patience: Patience) -> NatsLog:
        async def work() -> NatsLog | None:
            seconds = patience.read if create is None else patience.write
            effort = self._link.effort(seconds)
            entry = await self._catalog.find(name, effort)
            if entry is None or entry.state != "ready":
                if create is None:
                    return None
                # Each new stream holds an election, however little patience the caller has.
                effort = self._link.effort(max(seconds, self.patience.write))
                entry = await self._catalog.create(name, create, effort)
            log = NatsLog(self._streams, self._catalog, entry, patience)
            await log.start(read_only=self._read_only)
            return log

        if (log := self._link.thread.run(work())) is None:
            raise log_not_found(name, self.location, self.log_names())
        return log

    def log_names(self) -> list[str]:
        return self._link.thread.run(self._catalog.names(self._link.effort(self.patience.read)))

    def delete_log(self, name: str) -> None:
        async def work() -> bool:
            effort = self._link.effort(self.patience.write)
            entry = await self._catalog.find(name, effort)
            if entry is None or entry.state == "deleted":
                return False
            if await self._is_open(entry):
                raise ConfigError(f"log {name!r} is open elsewhere; close it there first")
            await self._catalog.delete(entry, effort)
            return True

        if not self._link.thread.run(work()):
            raise log_not_found(name, self.location, self.log_names())

    def after_fork(self) -> None:
        parents = self._link
        parents.thread.abandon()
        _inherited.append(parents)
        self._use(Link(parents.address, answered_before=parents.answered))

    def close(self) -> None:
        thread = self._link.thread
        try:
            if thread.running:
                thread.run(self._link.close())
        finally:
            thread.stop()

    def _use(self, link: Link) -> None:
        self._link = link
        self._streams = Streams(link)
        self._catalog = Catalog(self._streams)

    async def _is_open(self, entry: Entry) -> bool:
        subject = self._catalog.layout_of(entry).subject("open")
        with contextlib.suppress(Unavailable):
            await self._link.request(subject, b"", _OPENINGS_ANSWER_SECONDS)
            return True
        return False
