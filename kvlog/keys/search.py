"""Finds a term's messages in a lane: asks the index, and reads the frames that it names.

Since a location was noted, its frame may have been merged with others, cut short or removed. So a
search takes whichever frame is there now, and says which part of it is new to its caller.
"""

import collections
from collections.abc import Callable, Collection, Iterator
from typing import Generic, TypeVar

from kvlog.keys.index import SHORT_TAIL, LaneIndex
from kvlog.keys.runs import Location
from kvlog.keys.terms import Term
from kvlog_store.format.frames import Frame
from kvlog_store.protocol import FrameReader

_V = TypeVar("_V")


class FrameTables(Generic[_V]):
    """What some settled frames say of each of their terms. A removal makes it void."""

    def __init__(self, tabulate: Callable[[Frame], dict[Term, _V]], most_bytes: int) -> None:
        """It covers frames of that many bytes in all, and at least one."""
        self.tabulate = tabulate
        self._room = most_bytes
        self._tables: dict[int, tuple[dict[Term, _V], int]] = {}

    def get(self, position: int) -> dict[Term, _V] | None:
        return found[0] if (found := self._tables.get(position)) else None

    def keep(self, frame: Frame, table: dict[Term, _V]) -> None:
        if frame.position not in self._tables:
            self._room -= (size := frame.unpacked_bytes + 256 + 64 * frame.count)
            while self._room < 0 and self._tables:
                self._room += self._tables.pop(next(iter(self._tables)))[1]
            self._tables[frame.position] = table, size


class LaneSearch:
    """One question to an index that must cover the lane up to `end`."""

    def __init__(self, index: LaneIndex, end: int, tail: int = SHORT_TAIL) -> None:
        self._index = index
        self._end = end
        self._tail = tail
        self._cursor: FrameReader | None = None
        self._ahead: collections.deque[Frame] = collections.deque()

    def frames(self, term: Term, span: range) -> Iterator[tuple[Frame, range]]:
        """Those that may have it in `span`, oldest first, each with its own part of `span`."""
        [probe] = self._index.kind.probes([term])
        words = self._index.locate(probe, span, None, self._end, self._tail)
        done = 0
        for position, place in zip(words[-2::-2], words[::-2], strict=True):
            if position >= done and (frame := self._frame_at(position, place)):
                yield frame, range(max(span.start, done), span.stop)
                done = frame.end

    def frames_backwards(self, term: Term, span: range) -> Iterator[tuple[Frame, range]]:
        [probe] = self._index.kind.probes([term])
        stop = span.stop
        for position, place in self._backwards(probe, span):
            if position < stop and (frame := self._frame_at(position, place)):
                yield frame, range(span.start, stop)
                stop = min(stop, frame.position)

    def newest(self, terms: Collection[Term], tables: FrameTables[_V]) -> dict[Term, _V]:
        """For each term that has a message, what the newest frame with one says of it."""
        probes = self._index.kind.probes(terms)
        if not (candidates := self._index.newest(probes, self._end, self._tail)):
            return {}
        found: dict[Term, _V] = {}
        settled, last = self._index.settled, (range(0), found)

        def settles(term: Term, position: int, place: int) -> bool:
            nonlocal last
            table = last[1] if position in last[0] else tables.get(position)
            if table is None and (frame := self._frame_at(position, place)):
                table = tables.tabulate(frame)
                last = range(position, frame.end), table
                if frame.end <= settled:
                    tables.keep(frame, table)
            if table and term in table:
                found[term] = table[term]
            return term in found

        rows = (row for row in zip(probes, terms, strict=True) if row[0] in candidates)
        for probe, term in sorted(rows, key=lambda row: candidates[row[0]]):
            position, place = candidates[probe]
            if not (position < self._end and settles(term, position, place)):
                older = self._backwards(probe, range(min(position, self._end)))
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

    def _frame_at(self, position: int, place: int) -> Frame | None:
        """The one there, or else the next. A frame that follows the last needs no new search."""
        ahead, cursor = self._ahead, self._cursor
        while ahead and ahead[0].end <= position:
            ahead.popleft()
        if not (ahead and ahead[0].position <= position):
            if ahead or cursor is None or cursor.position != position:
                cursor = self._cursor = self._index.store.cursor(self._index.lane, position, place)
            ahead = self._ahead = collections.deque(cursor.read())
        if not ahead or ahead[0].position >= self._end:
            return None
        if ahead[0].place and not place:
            self._index.is_behind = True
        return ahead.popleft()
