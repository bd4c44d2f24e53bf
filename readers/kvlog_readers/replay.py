"""Reading what is stored now, with no thread and no marker."""

import bisect
import contextlib
import datetime
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from kvlog_readers.cursors import Cursor, check_cursor
from kvlog_readers.fetcher import Fetcher
from kvlog_readers.messages import Batch, Message, sort_keys
from kvlog_readers.source import Source
from kvlog_readers.validation import check_count, check_time
from kvlog_store.clock import to_us
from kvlog_store.errors import LogClosedError
from kvlog_store.format.frames import Frame

_KEPT_BYTES = 64 * 1024
_MOST_EXTENSIONS = 8

_Entry = tuple[int, str, int, int, Message[Any] | None]


@attrs.frozen
class Bounds:
    since_us: int | None
    until_us: int | None
    after: Cursor | None
    last: int | None

    @classmethod
    def checked(
        cls,
        since: datetime.datetime | None,
        until: datetime.datetime | None,
        after: Cursor | None,
        last: int | None,
    ) -> "Bounds":
        return cls(
            None if since is None else to_us(check_time(since)),
            None if until is None else to_us(check_time(until)),
            None if after is None else check_cursor(after),
            None if last is None else check_count(last, "last", least=0, most=2**62),
        )

    def admits(self, timestamp_us: int) -> bool:
        return (self.since_us is None or timestamp_us >= self.since_us) and (
            self.until_us is None or timestamp_us < self.until_us
        )


class Snapshot:
    """The part of each lane that a read covers."""

    def __init__(self, source: Source, bounds: Bounds, current: Callable[[], Source]) -> None:
        """`current` raises once the log is closed, and gives another source in a forked child."""
        self.current = current
        self._store = store = source.store
        offsets = None if bounds.after is None else source.offsets_at(bounds.after)
        self.infos = {lane: store.lane_info(lane) for lane in source.lanes}
        self.starts = {
            lane: offsets[lane] if offsets else info.start for lane, info in self.infos.items()
        }
        self._extensions: dict[int, int] = {}

    def check(self, source: Source) -> None:
        if self.current() is not source:
            raise LogClosedError("this iterator was started before a fork; call read again")

    def extend(self, lane: int) -> bool:
        """Move a lane's end on, if compaction may have removed messages in favour of later ones.

        Otherwise a key could seem to have none. A reader that also adds must still come to an end.
        """
        old, count = self.infos[lane], self._extensions.get(lane, 0)
        if not self._store.options().compact or count == _MOST_EXTENSIONS:
            return False
        new = self._store.lane_info(lane)
        if new.end <= old.end or new.rewrite_id == old.rewrite_id is not None:
            return False
        self.infos[lane], self._extensions[lane] = new, count + 1
        return True


class Replay:
    """The messages that a log holds now, within some bounds."""

    def __init__(
        self,
        source: Source,
        bounds: Bounds,
        current: Callable[[], Source],
        marker: str | None = None,
    ) -> None:
        """With a `marker`, it includes the dead letters that were handed back to that one."""
        self.source = source
        self._marker = marker
        self._current = current
        self._since_us, self._until_us, self._last = bounds.since_us, bounds.until_us, bounds.last
        self._snapshot = Snapshot(source, bounds, current)
        self._infos, self._starts = self._snapshot.infos, self._snapshot.starts

    def batches(self) -> Iterator[Batch[Any]]:
        for lane in self._infos:
            yield from self._batches(self._fetcher(lane, self._start(lane)))

    def merged(self) -> Iterator[Message[Any]]:
        """By time, then sender and id. Each lane keeps its order."""
        return itertools.chain.from_iterable(map(self._select, [self._last]))  # at the first `next`

    def _merge(
        self, lanes: list[tuple[Fetcher, list[Batch[Any]] | None]]
    ) -> Iterator[Message[Any]]:
        """Each lane has a fetcher, and its batches if they have been read already."""
        chain = itertools.chain.from_iterable
        if len(lanes) == 1:
            [(fetcher, kept)] = lanes
            return chain(kept or self._batches(fetcher))
        streams = (
            chain(
                map(_entries, kept, itertools.repeat(rank)) if kept else self._runs(fetcher, rank)
            )
            for rank, (fetcher, kept) in enumerate(lanes)
        )
        return filter(None, map(operator.itemgetter(-1), heapq.merge(*streams)))

    def _select(self, count: int | None) -> Iterator[Message[Any]]:
        if count is None:
            starts = [(lane, self._start(lane)) for lane in self._infos]
            unread = [(lane, start) for lane, start in starts if start < self._infos[lane].end]
            return self._merge([(self._fetcher(*place), None) for place in unread])
        lanes, found = [], 0
        for lane in self._infos:
            start, had, kept = self._tail(lane, count)
            found += had
            if had:
                lanes.append((self._fetcher(lane, start), kept))
        return itertools.islice(self._merge(lanes), max(0, found - count), None)

    def _tail(self, lane: int, count: int) -> tuple[int, int, list[Batch[Any]] | None]:
        """An offset after which the lane has `count` messages if it can, how many it has, and
        those messages, unless they are more than the lane's share of memory."""
        info, floor = self._infos[lane], self._start(lane)
        start = info.end
        if self._until_us is not None:
            too_late = self._until_us + info.disorder_us
            start = min(start, self._current().store.seek_time(lane, too_late))
        found, size, step = 0, 0, count
        kept: list[Batch[Any]] | None = []
        while found < count and start > floor:  # further back, where some were not wanted
            end, start, step = start, max(floor, start - step), step * 2
            fetcher, window = self._fetcher(lane, start), []
            fetcher.end = end
            for batch in self._batches(fetcher):
                found += (wanted := bisect.bisect_left(batch.offsets, end))
                if (size := size + fetcher.batch_bytes) > fetcher.share_bytes:
                    kept = None
                elif wanted:
                    window.append(batch[:wanted])
            kept = None if kept is None else window + kept
        return start, found, kept

    def _start(self, lane: int) -> int:
        if self._since_us is None:
            return self._starts[lane]
        return max(self._starts[lane], self._current().store.seek_time(lane, self._since_us))

    def _fetcher(self, lane: int, start: int) -> Fetcher:
        info, since_us, until_us = self._infos[lane], self._since_us, self._until_us

        def wanted(frame: Frame) -> bool:
            if until_us is not None and frame.timestamp_us >= until_us:
                if frame.timestamp_us - info.disorder_us >= until_us:
                    fetcher.end = frame.position  # no later frame is old enough
                return False
            return since_us is None or frame.timestamp_us >= since_us

        bounded = since_us is not None or until_us is not None
        fetcher = Fetcher(
            self._current(),
            lane,
            start,
            marker=self._marker,
            end=info.end,
            wanted=wanted if bounded else None,
        )
        return fetcher

    def _batches(self, fetcher: Fetcher) -> Iterator[Batch[Any]]:
        with contextlib.closing(fetcher):
            yield from iter(lambda: self._next(fetcher), None)

    def _next(self, fetcher: Fetcher) -> Batch[Any] | None:
        self._snapshot.check(fetcher.source)
        while (batch := fetcher.next()) is None:
            # With `last` or `until`, later messages are not asked for.
            whole = self._last is None and self._until_us is None
            if not (whole and self._snapshot.extend(fetcher.lane)):
                break
            fetcher.end = self._infos[fetcher.lane].end
        return batch

    def _runs(self, fetcher: Fetcher, rank: int) -> Iterator[Iterable[_Entry]]:
        """A lane's messages behind their sort keys.

        A batch that is larger than the lane's share of memory waits as its first key alone, and is
        read again when its turn comes.
        """
        waited, share_bytes = False, max(fetcher.share_bytes, _KEPT_BYTES)
        with contextlib.closing(fetcher):
            while batch := self._next(fetcher):
                run: list[Iterator[Any]] = [_entries(batch, rank)]
                if waited := not waited and fetcher.batch_bytes > share_bytes:
                    fetcher.seek(batch.offsets[0])
                    run = [iter([(*next(run[0])[:-1], None)])]
                del batch
                yield run.pop()  # so that this frame does not keep the batch
                continue  # for signals: see threads.py


def _entries(batch: Batch[Any], rank: int) -> Iterator[_Entry]:
    return zip(*sort_keys(batch), itertools.repeat(rank), batch)
