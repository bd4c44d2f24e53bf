"""Finds a term's messages in a lane: asks the index, and reads the frames that it names."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from kvlog.keys.index import SHORT_TAIL, LaneIndex
from kvlog.keys.runs import Location
from kvlog.keys.terms import Term
from kvlog_readers.messages import LaneContext, Message, Origin
from kvlog_store.format.frames import Body, Frame, decode_body, only
from kvlog_store.protocol import FrameReader

_DECODED_FRAMES = 4


class Hit(NamedTuple):
    frame: Frame
    body: Body
    at: int
    """Which of the frame's messages it is."""

    @property
    def offset(self) -> int:
        distances = getattr(self.body, "offsets", None)
        return self.frame.position + (distances[self.at] if distances else self.at)

    def message(self, context: LaneContext) -> Message[Any]:
        """It keeps nothing of the frame's other messages."""
        body = only(self.body, self.at)
        origin = Origin(body, self.frame.timestamp_us, self.offset, context)
        return Message(body.contents.pop(), origin, self.offset)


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

    def newest(self, terms: Collection[Term], span: range) -> Iterator[tuple[Term, Hit]]:
        """The newest message of each of the terms that has one."""
        kind = self._index.kind
        probes = kind.probes(terms)
        present = self._index.present(probes, self._end, self._tail) if len(probes) > 1 else probes
        if not present:
            return

        def decoded(position: int, place: int) -> tuple[Frame, Body, dict[Term, int]] | None:
            if (frame := self._frame_at(position, place)) is None:
                return None
            found = kind.of_body(body := decode_body(frame))
            return frame, body, dict(zip(found, range(len(found)), strict=True))

        recall: Callable[[int, int], tuple[Frame, Body, dict[Term, int]] | None] = decoded
        if len(present) > 1:
            recall = functools.lru_cache(_DECODED_FRAMES)(decoded)
        for term, probe in zip(terms, probes, strict=True):
            if probe in present:
                for location in self._backwards(probe, span):
                    if (seen := recall(*location)) and term in seen[2]:
                        yield term, Hit(seen[0], seen[1], seen[2][term])
                        break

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
