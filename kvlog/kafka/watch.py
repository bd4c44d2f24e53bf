"""Knows which of a topic's lanes have nothing new, so that an idle fetch reads no file."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from kvlog.aio.threads import tell
from kvlog_readers.source import Source
from kvlog_store.clock import steady
from kvlog_store.closing import Closable
from kvlog_store.threads import new_lock


class Extent(NamedTuple):
    start: int
    end: int
    changes: int
    """The lane's count of appends before it was looked at."""
    expires: float


class LaneWatch:
    def __init__(self, source: Source, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters: list[set[Callable[[], None]]] = [set() for _ in source.all_lanes]
        """By lane. Each is called on the loop after an append."""
        self._source = source
        self._loop = loop
        self._changes = [0] * len(source.all_lanes)
        self._extents: dict[int, Extent] = {}
        self._starting = new_lock()
        self._watch: Closable | None = None

    def look(self, lane: int, reaching: int) -> Extent:
        """In a thread."""
        store = self._source.store
        with self._starting:
            self._watch = self._watch or store.watch(self.notice, self._source.read_interval)
        changes = self._changes[lane]
        info = store.lane_info(lane, reaching)
        extent = Extent(info.start, info.end, changes, steady() + store.recheck_seconds)
        self._extents[lane] = extent
        return extent

    def quiet_at(self, lane: int, offset: int) -> Extent | None:
        """The lane's extent, if it is known to end at `offset` still."""
        known = self._extents.get(lane)
        unchanged = known and known.end == offset and known.changes == self._changes[lane]
        return known if known and unchanged and steady() < known.expires else None

    def notice(self, lane: int) -> None:
        """From any thread."""
        self._changes[lane] += 1
        if self.waiters[lane]:
            tell(self._loop, self._wake, lane)

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        for lane in self._source.all_lanes:
            self.notice(lane)

    def _wake(self, lane: int) -> None:
        for wake in self.waiters[lane]:
            wake()
