"""What a marker's readers would get now. The marker is not touched."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from kvlog_readers.markers import ReadMarker, start_of
from kvlog_readers.messages import Message, delivery_us_of
from kvlog_readers.replay import Bounds, Replay
from kvlog_readers.source import Source, valid_rows
from kvlog_store.clock import now_us


class Peek:
    def __init__(self, source: Source, marker: ReadMarker, current: Callable[[], Source]) -> None:
        """`current` is as for a `Replay`."""
        self._source, self._name, self._current = source, marker.identifier, current
        markers, name, self._now_us = source.store.markers, marker.identifier, now_us()
        self._lanes = {
            lane: valid_rows(source.store, name, lane, record.progress)
            for lane, record in enumerate((markers.load(name) or ()) if name else ())
            if name
        }
        positions = {lane: saved.position for lane, (saved, _) in self._lanes.items()}
        self.start = source.cursor_at(positions or start_of(marker))

    def messages(
        self, until_us: int | None, last: int | None = None, key: bytes | None = None
    ) -> Iterator[Message[Any]]:
        """With the lanes merged by time."""
        if last is not None and key is None:
            tail = list(self._stored(until_us, last))
            if all(map(self._is_due, tail)):
                return iter(tail)
        found = filter(self._is_due, self._stored(until_us, None))
        wanted = found if key is None else (message for message in found if message.key == key)
        return wanted if last is None else iter(collections.deque(wanted, last))

    def ends(self, until_us: int | None, limit: int | None) -> dict[int, int]:
        """How far a drain may go in each lane.

        A limit takes the oldest messages. Lane by lane, a busy lane would starve the others.
        """
        store, lanes = self._source.store, self._source.lanes
        ends = {
            n: store.lane_info(n).end if until_us is None else store.seek_time(n, until_us)
            for n in lanes
        }
        if limit is None:
            return ends
        oldest = itertools.islice(self.messages(until_us), limit)
        return {m.lane: min((m.offset or 0) + 1, ends[m.lane]) for m in oldest}

    def _stored(self, until_us: int | None, last: int | None) -> Iterator[Message[Any]]:
        bounds = Bounds(None, until_us, self.start, last)
        return Replay(self._source, bounds, self._current, self._name).merged()

    def _is_due(self, message: Message[Any]) -> bool:
        if (lane := self._lanes.get(message.lane)) and (at := message.offset or 0) < lane[0].unread:
            return (row := lane[1].get(at)) is not None and row.due_us <= self._now_us
        return delivery_us_of(message) <= self._now_us
