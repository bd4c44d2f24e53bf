"""Keeps a store's open logs current, at a cost that does not follow their number.

Once a second it asks the catalog what has changed. Lanes are kept current by the server's notices.
As those can be lost, a few lanes are also asked each second, in turn, and all after a reconnection.
"""

import asyncio
import collections
import contextlib
from collections.abc import Iterator
from typing import Protocol

from kvlog_store.clock import steady
from kvlog_store.diagnostics import nats_logger as logger
from kvlog_store.errors import KvlogError
from kvlog_store.nats.catalog import Catalog
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.lane import Lane, refresh_all

_INTERVAL_SECONDS = 1.0
_LANE_SECONDS = 5.0
_LANES_AT_A_TIME = 4


class OpenLog(Protocol):
    @property
    def catalog_subject(self) -> str: ...

    async def reload(self) -> None:
        """Read its entry again."""


class Refresher:
    def __init__(self, connection: Connection, catalog: Catalog) -> None:
        self._connection = connection
        self._catalog = catalog
        self._logs: set[OpenLog] = set()
        self._stale_logs: set[OpenLog] = set()
        self._lanes: collections.OrderedDict[Lane, float] = collections.OrderedDict()
        """With the time at which each is next asked, the earliest first."""
        self._task: asyncio.Task[None] | None = None

    def add(self, log: OpenLog) -> None:
        self._logs.add(log)
        self._stale_logs.add(log)
        if self._task is None or self._task.done():
            self._task = self._connection.thread.spawn(self._run())

    def follow(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            self._lanes.setdefault(lane, steady() + _LANE_SECONDS)

    def remove(self, log: OpenLog, lanes: list[Lane]) -> None:
        self._logs.discard(log)
        self._stale_logs.discard(log)
        for lane in lanes:
            self._lanes.pop(lane, None)

    async def _run(self) -> None:
        connections = self._connection.connections
        while self._logs:
            await asyncio.sleep(_INTERVAL_SECONDS)
            with _noting_failure():
                await self._reload_logs()
            if connections != self._connection.connections:
                connections = self._connection.connections
                self._stale_logs |= self._logs
                lanes = list(self._lanes)
            else:
                first = zip(self._lanes.items(), range(_LANES_AT_A_TIME), strict=False)
                lanes = [lane for (lane, due), _ in first if due <= steady()]
            for lane in lanes:
                self._lanes[lane] = steady() + _LANE_SECONDS
                self._lanes.move_to_end(lane)
            with _noting_failure():
                await refresh_all(lanes, self._connection.budget(_INTERVAL_SECONDS))

    async def _reload_logs(self) -> None:
        changed = await self._catalog.changes(self._connection.budget(0))
        if changed is None or changed:
            self._stale_logs.update(
                log for log in self._logs if changed is None or log.catalog_subject in changed
            )
        for log in tuple(self._stale_logs):
            await log.reload()
            self._stale_logs.discard(log)


@contextlib.contextmanager
def _noting_failure() -> Iterator[None]:
    try:
        yield
    except KvlogError as error:
        # Callers meet the same fault in their own calls.
        logger.debug("could not refresh the open logs: %s", error)
