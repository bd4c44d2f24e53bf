"""Reading what is stored now, with no thread and no marker."""

import contextlib
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import attrs

from kvlog_readers.census import Census
from kvlog_readers.cursors import Cursor, check_cursor
from kvlog_readers.fetcher import Fetcher, Period
from kvlog_readers.messages import Batch, Message, ranked
from kvlog_readers.source import Source
from kvlog_readers.validation import Time, check_count, check_time
from kvlog_store.clock import to_us
from kvlog_store.errors import LogClosedError
from kvlog_store.records import LaneInfo

_KEPT_BYTES = 64 * 1024
_FOREVER_US = 2**64

_T = TypeVar("_T")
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
        since: Time | None,
        until: Time | None,
        after: Cursor | None,
        last: int | None,
    ) -> "Bounds":
        return cls(
            None if since is None else to_us(check_time(since)),
            None if until is None else to_us(check_time(until)),
            None if after is None else check_cursor(after),
            None if last is None else check_count(last, "last", least=0, most=2**62),
        )

    @classmethod
    def of_drain(cls, until: Time | None, limit: int | None) -> "Bounds":
        most = None if limit is None else check_count(limit, "limit", least=0, most=2**62)
        return cls.checked(None, until, None, most)

    @property
    def reach_the_end(self) -> bool:
        return self.until_us is None and self.last is None

    def admits(self, timestamp_us: int) -> bool:
        return (self.since_us is None or timestamp_us >= self.since_us) and (
            self.until_us is None or timestamp_us < self.until_us
        )


class Snapshot:
    """The part of each lane that a read covers."""

    def __init__(self, source: Source, bounds: Bounds, current: Callable[[], Source]) -> None:
        """`current` raises once the log is closed, and gives another source in a forked child."""
        self.is_compacted = source.store.options().compact
        self._source = source
        self._after = bounds.after
        self._current = current
        self._take()

    def _take(self) -> None:
        source = self._source
        offsets = None if self._after is None else source.offsets_at(self._after)
        self._revisions = self._revisions_now()
        self.infos = source.infos()
        self.starts = {
            lane: offsets[lane] if offsets else info.start for lane, info in self.infos.items()
        }

    def _revisions_now(self) -> list[int]:
        source = self._source
        return list(map(source.store.revision, source.lanes)) if self.is_compacted else []

    def check(self, source: Source) -> None:
        if self._current() is not source:
            raise LogClosedError("this iterator was started before a fork; call read again")

    def undisturbed(self, read: Callable[[], _T]) -> _T:
        """Call `read`, and again with a new snapshot if compaction may have changed its result."""
        while True:
            result = read()
            if not (self.is_compacted and self._is_disturbed()):
                return result
            self._take()

    def _is_disturbed(self) -> bool:
        source, infos = self._source, self.infos
        settled = None not in (info.rewrite_id for info in infos.values())
        return not (settled and self._revisions_now() == self._revisions) and any(
            source.store.lane_info(lane).rewrite_id != info.rewrite_id
            or source.overtaken(lane, info)
            for lane, info in infos.items()
        )


class Replay:
    """The messages that a log holds now, within some bounds.

    Compaction may remove some before their turn, in favour of messages that are out of bounds. So a
    read that stops short of the lanes' ends takes a `Census` at once. Any other lane is extended
    once if need be, with a census of what is new.
    """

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
        self._extends = self._is_delivering = bounds.reach_the_end
        self._censuses: dict[int, Census] = {}
        self._epoch = source.epoch_at(bounds.after)
        self._snapshot = snapshot = Snapshot(source, bounds, current)
        if snapshot.is_compacted and not self._extends:
            self._censuses, self._last = snapshot.undisturbed(self._take_censuses), None
            for lane, census in self._censuses.items():
                snapshot.starts[lane] = min(census.offsets[:1], default=self._infos[lane].end)
            self._is_delivering = True

    @property
    def _infos(self) -> dict[int, LaneInfo]:
        return self._snapshot.infos

    def _take_censuses(self) -> dict[int, Census]:
        censuses = {lane: Census(self.source, lane) for lane in self._infos}
        chain = itertools.chain.from_iterable
        for message in chain(self.batches()) if self._last is None else self.merged():
            censuses[message.lane].add(message)
        return censuses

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
                found += len(batch)
                if (size := size + fetcher.batch_bytes) > fetcher.share_bytes:
                    kept = None
                else:
                    window.append(batch)
            kept = None if kept is None else window + kept
        return start, found, kept

    def _start(self, lane: int) -> int:
        start = self._snapshot.starts[lane]
        if self._since_us is None:
            return start
        return max(start, self._current().store.seek_time(lane, self._since_us))

    def _fetcher(self, lane: int, start: int) -> Fetcher:
        info, since_us, until_us = self._infos[lane], self._since_us, self._until_us
        period = None
        if since_us is not None or until_us is not None:
            since_us = -_FOREVER_US if since_us is None else since_us
            period = Period(
                since_us, _FOREVER_US if until_us is None else until_us, info.disorder_us
            )
        fetcher = Fetcher(
            self._current(), lane, start, marker=self._marker, end=info.end, period=period
        )
        if self._is_delivering:
            fetcher.watch_purges(self._epoch)
        return fetcher

    def _batches(self, fetcher: Fetcher) -> Iterator[Batch[Any]]:
        with contextlib.closing(fetcher):
            yield from iter(lambda: self._next(fetcher), None)

    def _next(self, fetcher: Fetcher) -> Batch[Any] | None:
        self._snapshot.check(fetcher.source)
        if census := self._censuses.get(fetcher.lane):
            return census.next(fetcher)
        if (batch := fetcher.next()) is None and self._extends and self._extend(fetcher):
            return self._next(fetcher)
        return batch

    def _extend(self, fetcher: Fetcher) -> bool:
        source, lane = self.source, fetcher.lane
        census, info = Census(source, lane), self._infos[lane]
        while later := source.overtaken(lane, info):
            more = Fetcher(source, lane, info.end, marker=self._marker, end=later.end)
            with contextlib.closing(more):
                for message in itertools.chain.from_iterable(iter(more.next, None)):
                    census.add(message)
                    continue  # for signals: see threads.py
            info, fetcher.end, self._censuses[lane] = later, later.end, census
        return lane in self._censuses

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
    return map(ranked, batch, itertools.repeat(rank))
