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


class Replay:
    """The messages that a log holds now, within some bounds."""

    def __init__(self, source: Source, bounds: Bounds, current: Callable[[], Source]) -> None:
        """`current` raises once the log is closed, and gives another source in a forked child."""
        self._current = current
        self._since_us, self._until_us, self._last = bounds.since_us, bounds.until_us, bounds.last
        offsets = None if bounds.after is None else source.offsets_at(bounds.after)
        self._infos = {lane: source.store.lane_info(lane) for lane in source.lanes}
        self._starts = {
            lane: offsets[lane] if offsets else info.start for lane, info in self._infos.items()
        }

    def batches(self) -> Iterator[Batch[Any]]:
        for lane in self._infos:
            yield from self._batches(self._fetcher(lane, self._start(lane)))

    def merged(self) -> Iterator[Message[Any]]:
        """By time, then sender and id. Each lane keeps its order."""
        return itertools.chain.from_iterable(map(self._select, [self._last]))  # at the first `next`

    def _merge(self, starts: dict[int, int]) -> Iterator[Message[Any]]:
        fetchers = [
            self._fetcher(lane, at) for lane, at in starts.items() if at < self._infos[lane].end
        ]
        if len(fetchers) == 1:
            return itertools.chain.from_iterable(self._batches(fetchers[0]))
        entries = heapq.merge(*map(self._entries, fetchers, itertools.count()))
        return filter(None, map(operator.itemgetter(-1), entries))

    def _select(self, count: int | None) -> Iterator[Message[Any]]:
        if count is None:
            return self._merge({lane: self._start(lane) for lane in self._infos})
        tails = {lane: self._tail(lane, count) for lane in self._infos}
        surplus = max(0, sum(found for _, found in tails.values()) - count)
        starts = {lane: start for lane, (start, found) in tails.items() if found}
        return itertools.islice(self._merge(starts), surplus, None)

    def _tail(self, lane: int, count: int) -> tuple[int, int]:
        """An offset after which the lane has `count` messages if it can, and how many it has."""
        info, floor = self._infos[lane], self._start(lane)
        start = info.end
        if self._until_us is not None:
            start = min(
                start, self._current().store.seek_time(lane, self._until_us + info.disorder_us)
            )
        found, step = 0, count
        while found < count and start > floor:  # further back, where some were not wanted
            end, start, step = start, max(floor, start - step), step * 2
            fetcher = self._fetcher(lane, start)
            fetcher.end = end
            found += sum(bisect.bisect_left(batch.offsets, end) for batch in self._batches(fetcher))
        return start, found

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
            self._current(), lane, start, end=info.end, wanted=wanted if bounded else None
        )
        return fetcher

    def _batches(self, fetcher: Fetcher) -> Iterator[Batch[Any]]:
        with contextlib.closing(fetcher):
            yield from iter(lambda: self._next(fetcher), None)

    def _next(self, fetcher: Fetcher) -> Batch[Any] | None:
        if self._current() is not fetcher.source:
            raise LogClosedError("this iterator was started before a fork; call read again")
        return fetcher.next()

    def _entries(self, fetcher: Fetcher, rank: int) -> Iterator[_Entry]:
        """A lane's messages behind their sort keys.

        A batch that is larger than the lane's share of memory waits as its first key alone, and is
        read again when its turn comes.
        """
        return itertools.chain.from_iterable(self._runs(fetcher, rank))

    def _runs(self, fetcher: Fetcher, rank: int) -> Iterator[Iterable[_Entry]]:
        waited, share_bytes = False, max(fetcher.share_bytes, _KEPT_BYTES)
        with contextlib.closing(fetcher):
            while batch := self._next(fetcher):
                run: list[Iterator[Any]] = [zip(*sort_keys(batch), itertools.repeat(rank), batch)]
                if waited := not waited and fetcher.batch_bytes > share_bytes:
                    fetcher.seek(batch.offsets[0])
                    run = [iter([(*next(run[0])[:-1], None)])]
                del batch
                yield run.pop()  # so that this frame does not keep the batch
