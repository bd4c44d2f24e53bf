"""One key's messages, for `read(key=...)` and `get`."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from kvlog.keys.index import Indexes
from kvlog.keys.search import LaneSearch
from kvlog.keys.terms import KEYS
from kvlog_readers.messages import Message, Origin, sort_key, timestamp_us_of
from kvlog_readers.replay import Bounds, Snapshot
from kvlog_readers.source import Source
from kvlog_store.format.frames import Frame, decode_body, offsets_of
from kvlog_store.records import LaneInfo
from kvlog_store.scan import is_hole

NEWEST = Bounds(None, None, None, 1)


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
        self._snapshot = Snapshot(indexes.strays.narrowed(source, key), bounds, current)

    def merged(self) -> Iterator[Message[Any]]:
        """In the order of `read`."""
        snapshot = self._snapshot
        if self._bounds.reach_the_end:
            return heapq.merge(*map(self._to_the_end, snapshot.infos), key=sort_key)
        if self._bounds.last is None and not snapshot.is_compacted:
            return self._until()
        return iter(snapshot.undisturbed(self._within_bounds))

    def newest(self) -> Message[Any] | None:
        """None if retention may have taken a newer one from another bucket. It goes oldest first,
        so this one is then about to go too."""
        source, message = self._source, next(self.merged(), None)
        if message and source.buckets > 1:
            removed = map(source.store.removed_us, source.shape.other_buckets(message.lane))
            if max(filter(None, removed), default=0) >= timestamp_us_of(message):
                return None
        return message

    def _spans(self) -> list[tuple[int, range]]:
        starts = self._snapshot.starts
        return [(n, range(starts[n], info.end)) for n, info in self._snapshot.infos.items()]

    def _until(self) -> Iterator[Message[Any]]:
        return heapq.merge(*itertools.starmap(self._forwards, self._spans()), key=sort_key)

    def _within_bounds(self) -> list[Message[Any]]:
        if (count := self._bounds.last) is None:
            return list(self._until())
        lasts = (self._last(lane, span, count) for lane, span in self._spans() if count)
        return list(heapq.merge(*lasts, key=sort_key))[-count:]

    def _to_the_end(self, lane: int) -> Iterator[Message[Any]]:
        """If compaction overtakes it, it goes on until it has given a newer message."""
        source, first = self._source, self._snapshot.infos[lane]
        start, message = self._snapshot.starts[lane], None
        info: LaneInfo | None = first
        while info:
            for message in self._forwards(lane, range(start, info.end)):
                yield message
            if message and (message.offset or 0) >= first.end:
                break
            start, info = max(start, info.end), source.overtaken(lane, info)
        if message and not message.deleted and self._snapshot.is_compacted:
            self._check_not_purged(message)

    def _check_not_purged(self, last: Message[Any]) -> None:
        store, infos = self._source.store, self._snapshot.infos
        purged = any(store.lane_info(n).purged != old.purged for n, old in infos.items())
        if purged and is_hole(store, last.lane, last.offset or 0):
            now = KeyLookup(self._source, self._indexes, self._key, NEWEST, lambda: self._source)
            if next(now.merged(), None) is None:
                raise self._source.missed_deletions("a reader")

    def _forwards(self, lane: int, span: range) -> Iterator[Message[Any]]:
        for frame, part in self._search(lane, span).frames(self._key, span) if span else ():
            yield from self._messages(lane, frame, part)

    def _last(self, lane: int, span: range, count: int) -> list[Message[Any]]:
        found: list[Message[Any]] = []
        for frame, part in self._search(lane, span).frames_backwards(self._key, span):
            found += reversed(self._messages(lane, frame, part))
            if len(found) >= count:
                break
        return found[count - 1 :: -1]

    def _search(self, lane: int, span: range) -> LaneSearch:
        self._snapshot.check(self._source)
        return LaneSearch(self._indexes.of(KEYS, lane), span.stop)

    def _messages(self, lane: int, frame: Frame, span: range) -> list[Message[Any]]:
        self._snapshot.check(self._source)
        bounds, key = self._bounds, self._key
        is_timed = bounds.since_us is not None or bounds.until_us is not None
        if is_timed and not _may_admit(bounds, frame):
            return []
        body = decode_body(frame)
        contents, offsets = body.contents, offsets_of(frame, body)
        keys, at = KEYS.of_body(body), -1
        body.contents, body.keys = [], key  # so that its messages do not keep the others
        origin = Origin(body, frame.timestamp_us, frame.position, self._source.context(lane))
        found: list[Message[Any]] = []
        try:
            while True:
                if offsets[at := keys.index(key, at + 1)] in span:
                    found.append(Message(contents[at], origin, offsets[at]))
        except ValueError:
            return [m for m in found if bounds.admits(timestamp_us_of(m))] if is_timed else found


def _may_admit(bounds: Bounds, frame: Frame) -> bool:
    since_us, until_us = bounds.since_us, bounds.until_us
    return (since_us is None or frame.timestamp_us >= since_us) and (
        until_us is None or frame.earliest_us < until_us
    )
