"""One key's messages, for `read(key=...)` and `get`."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any

from kvlog.keys.index import Indexes
from kvlog.keys.search import LaneSearch
from kvlog.keys.terms import KEYS
from kvlog_readers.messages import Message, Origin, origin_of
from kvlog_readers.replay import Bounds, Snapshot
from kvlog_readers.source import Source
from kvlog_store.format.frames import Frame, decode_body, offsets_of


class KeyLookup:
    """The messages that a key has now, within some bounds."""

    def __init__(
        self,
        source: Source,
        indexes: Indexes,
        key: bytes,
        bounds: Bounds,
        current: Callable[[], Source],
    ) -> None:
        self._source = source
        self._indexes = indexes
        self._key = key
        self._bounds = bounds
        self._snapshot = Snapshot(source, bounds, current)

    def merged(self) -> Iterator[Message[Any]]:
        """In the order of `read`."""
        lanes, count = self._snapshot.infos, self._bounds.last
        if count is None:
            yield from heapq.merge(*map(self._forwards, lanes), key=_order)
        elif count:
            found = list(heapq.merge(*(self._last(lane, count) for lane in lanes), key=_order))
            yield from found[-count:]

    def _forwards(self, lane: int) -> Iterator[Message[Any]]:
        start = self._snapshot.starts[lane]
        while True:
            span = range(start, self._snapshot.infos[lane].end)
            for frame in self._search(lane, span).frames(self._key, span) if span else ():
                yield from self._messages(lane, frame, span)
            if not self._snapshot.extend(lane):
                return
            start = max(start, span.stop)

    def _last(self, lane: int, count: int) -> list[Message[Any]]:
        while True:
            span = range(self._snapshot.starts[lane], self._snapshot.infos[lane].end)
            found: list[Message[Any]] = []
            for frame in self._search(lane, span).frames_backwards(self._key, span):
                found += reversed(self._messages(lane, frame, span))
                if len(found) >= count:
                    return found[count - 1 :: -1]
            if not self._snapshot.extend(lane):
                return found[::-1]

    def _search(self, lane: int, span: range) -> LaneSearch:
        self._snapshot.check(self._source)
        return LaneSearch(self._indexes.of(KEYS, lane), span.stop)

    def _messages(self, lane: int, frame: Frame, span: range) -> list[Message[Any]]:
        self._snapshot.check(self._source)
        if not self._bounds.admits(frame.timestamp_us):
            return []
        body = decode_body(frame)
        contents, offsets = body.contents, offsets_of(frame, body)
        keys, at = KEYS.of_body(body), -1
        indexes = [at := keys.index(self._key, at + 1) for _ in range(keys.count(self._key))]
        body.contents = []
        origin = Origin(body, frame.timestamp_us, frame.position, self._source.context(lane))
        return [Message(contents[n], origin, offsets[n]) for n in indexes if offsets[n] in span]


def _order(message: Message[Any]) -> tuple[int, str, int]:
    return origin_of(message).timestamp_us, message.sender_id, message.id
