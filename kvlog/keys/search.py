"""Finds a term's messages in a lane: asks the index, and reads the frames that it names."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, TypeVar

from kvlog.keys.index import SHORT_TAIL, LaneIndex
from kvlog.keys.runs import Location
from kvlog.keys.terms import Term
from kvlog_store.format.frames import Frame
from kvlog_store.protocol import FrameReader

_V = TypeVar("_V")


class FrameTables(Generic[_V]):
    """What the frames that were last read say of each of their terms. A removal makes it void."""

    def __init__(self, tabulate: Callable[[Frame], dict[Term, _V]], most_bytes: int) -> None:
        """It covers frames of that many bytes in all, and at least one."""
        self._tabulate = tabulate
        self._room = most_bytes
        self._tables: dict[int, tuple[dict[Term, _V], int]] = {}

    def get(self, position: int) -> dict[Term, _V] | None:
        return found[0] if (found := self._tables.get(position)) else None

    def add(self, frame: Frame) -> dict[Term, _V]:
        table, size = self._tabulate(frame), frame.unpacked_bytes + 256 + 64 * frame.count
        self._room -= size
        while self._room < 0 and self._tables:
            self._room += self._tables.pop(next(iter(self._tables)))[1]
        self._tables[frame.position] = table, size
        return table


class LaneSearch:
    """One question to an index that must cover the lane up to `end`."""

    def __init__(self, index: LaneIndex, end: int, tail: int = SHORT_TAIL) -> None:
        self._index = index
        self._end = end
        self._tail = tail
        self._cursor: FrameReader | None = None
        self._ahead: collections.deque[Frame] = collections.deque()

    def frames(self, term: Term, span: range) -> Iterator[Frame]:
        """Those that may have it in `span`, oldest first."""
        [probe] = self._index.kind.probes([term])
        words = self._index.locate(probe, span, None, self._end, self._tail)
        return self._read(zip(words[-2::-2], words[::-2], strict=True))

    def frames_backwards(self, term: Term, span: range) -> Iterator[Frame]:
        [probe] = self._index.kind.probes([term])
        return self._read(self._backwards(probe, span))

    def newest(self, terms: Collection[Term], tables: FrameTables[_V]) -> dict[Term, _V]:
        """For each term that has a message, what the newest frame with one says of it."""
        probes, found = self._index.kind.probes(terms), {}
        if not (candidates := self._index.newest(probes, self._end, self._tail)):
            return {}

        def settles(term: Term, position: int, place: int) -> bool:
            table = tables.get(position)
            if table is None and (frame := self._frame_at(position, place)):
                table = tables.add(frame)
            if table and term in table:
                found[term] = table[term]
            return term in found

        for term, probe in zip(terms, probes, strict=True):
            location = candidates.get(probe)
            if location and not (location[0] < self._end and settles(term, *location)):
                older = self._backwards(probe, range(min(location[0], self._end)))
                any(settles(term, *other) for other in older)
        return found

    def _backwards(self, probe: int, span: range) -> Iterator[Location]:
        """The index is asked for ever more, so a term of many frames costs what is taken."""
        most = 1
        while span:
            words = self._index.locate(probe, span, most, self._end, self._tail)
            yield from zip(words[::2], words[1::2], strict=True)
            span = range(span.start, words[-2] if len(words) == 2 * most else 0)
            most *= 4

    def _read(self, locations: Iterable[Location]) -> Iterator[Frame]:
        last = None
        for position, place in locations:
            # Two terms of one frame may share a hash.
            if position != last and (frame := self._frame_at(last := position, place)):
                yield frame

    def _frame_at(self, position: int, place: int) -> Frame | None:
        """None if it has gone. A frame that follows the last one needs no new search."""
        ahead, cursor = self._ahead, self._cursor
        while ahead and ahead[0].position < position:
            ahead.popleft()
        if not (ahead and ahead[0].position == position):
            if ahead or cursor is None or cursor.position != position:
                cursor = self._cursor = self._index.store.cursor(self._index.lane, position, place)
            ahead = self._ahead = collections.deque(cursor.read())
        return ahead.popleft() if ahead and ahead[0].position == position else None
