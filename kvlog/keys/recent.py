"""What a writer knows of a lane's last messages, so that it needs no index in its turn.

Rules:

- It has every term from `start` up to `end`, confirmed or not. The index answers for those before.
- Whatever may be slow is in `catch_up`. In the turn, `advance` only reads what is new since then.
- Each time that `advance` sends a writer back, it takes on more the next time, so none starves.
  In the end it also overlooks a removal: what `catch_up` found was true during the writer's call.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Set
from typing import NoReturn, TypeVar

from kvlog.keys.index import SHORT_TAIL, LaneIndex
from kvlog.keys.index_state import cost_of
from kvlog.keys.search import FrameTables, LaneSearch
from kvlog.keys.terms import STRAY, Term
from kvlog_store.errors import DecideAgainError, KvlogError
from kvlog_store.format.frames import Frame
from kvlog_store.scan import frames_between

_TABLE_BYTES_A_COST = 256
_TRIES_BESIDE_REMOVALS = 3

_V = TypeVar("_V")


class Recent:
    """It has one user at a time."""

    def __init__(self, index: LaneIndex, tail: int) -> None:
        """It hands messages over to the index once they cost `tail`."""
        self.offsets: dict[Term, int] = {}
        """Each term's newest."""
        self.start = self.end = 0
        self._index = index
        self._store, self._lane, self._kind = index.store, index.lane, index.kind
        self._tail = tail
        self._cost = 0
        self._revision: int | None = None
        """None while it is void."""
        self._tables = self._new_tables()
        self._has_older_strays: bool | None = None

    # Before the turn.

    def catch_up(self) -> None:
        revision, end = self._store.revision(self._lane), self._store.written_end(self._lane)
        if revision != self._revision or self._cost + end - self.end >= self._tail:
            self._hand_over(revision)
        if end > self.end:
            for frame in self._frames(self.end, end):
                self._fold(frame)
                continue  # for signals: see threads.py

    def _hand_over(self, revision: int) -> None:
        is_void, self._revision, self._has_older_strays = revision != self._revision, None, None
        info = self._store.lane_info(self._lane)
        settled = max(info.start, info.settled)
        self._index.update(settled, self._tail)
        if is_void:
            self._tables = self._new_tables()
        if is_void or not self.start <= settled < self.end:
            self.offsets, self.end = {}, settled
        elif settled > self.start:
            self.offsets = {term: at for term, at in self.offsets.items() if at >= settled}
        self.start, self._cost, self._revision = settled, 0, revision

    def _new_tables(self) -> FrameTables[int]:
        offsets_in = self._kind.offsets_in
        return FrameTables(lambda frame: dict(offsets_in(frame)), _TABLE_BYTES_A_COST * self._tail)

    def has_older_strays(self) -> bool:
        """Whether any key before `start` may be outside its own partition."""
        if self._has_older_strays is None:
            found = self.start and self._index.newest([STRAY], self.start, self._tail)
            self._has_older_strays = bool(found)
        return self._has_older_strays

    def older_offsets(self, terms: Iterable[Term]) -> dict[Term, int]:
        """For those of the terms that `offsets` lacks."""
        return self.older([term for term in terms if term not in self.offsets], self._tables)

    def older(self, terms: Collection[Term], tables: FrameTables[_V]) -> dict[Term, _V]:
        """Among the messages before `start`."""
        if not (terms and self.start):
            return {}
        return LaneSearch(self._index, self.start, self._tail).newest(terms, tables)

    # In the turn.

    def advance(self, end: int, tries: int) -> None:
        """Come up to the lane's end, or raise `DecideAgainError`, as `tries` calls have done."""
        revision = self._revision
        if revision != self._store.revision(self._lane) and (
            revision is None or tries < _TRIES_BESIDE_REMOVALS
        ):
            raise DecideAgainError("messages have been removed")
        if end == self.end:
            return
        most = self._cost + (SHORT_TAIL << 2 * tries)
        for frame in self._frames(self.end, end) if self._cost + end - self.end <= most else ():
            if frame.position > self.end or frame.count < frame.span:
                self.send_back()  # only the receipts know what was there
            self._fold(frame)
            if self._cost > most:
                break
        if end < self.end:
            self.send_back()
        if end > self.end:
            self._cost = self._tail  # `written_end` may not tell how much there is
            raise DecideAgainError("other writers have appended much")

    def send_back(self) -> NoReturn:
        self._revision = None
        raise DecideAgainError("messages have been removed")

    def read(self, terms: Set[Term], tabulate: Callable[[Frame], dict[Term, _V]]) -> dict[Term, _V]:
        """What the frames say that `offsets` names for any of these terms."""
        found: dict[Term, _V] = {}
        done = 0
        for offset in sorted(map(self.offsets.__getitem__, self.offsets.keys() & terms)):
            for frame in self._frames(offset, offset + 1) if offset >= done else ():
                found |= tabulate(frame)
                done = frame.end
        return found

    def _frames(self, start: int, end: int) -> Iterable[Frame]:
        return frames_between(self._store, self._lane, start, end, unconfirmed=True)

    def _fold(self, frame: Frame) -> None:
        self.offsets.update(self._kind.offsets_in(frame))
        self._cost += cost_of(frame, self._kind)
        self.end = frame.end

    # After the turn.

    def extend(self, offsets: dict[Term, int], position: int, frames: Iterable[Frame]) -> None:
        """With the writer's own frames, which spares reading them back."""
        if position == self.end:
            self.offsets |= offsets
            for frame in frames:
                self._cost += cost_of(frame, self._kind)
                position += frame.span
            self.end = position

    def close(self) -> None:
        """Leave the next process little to do."""
        if self._index.outlasts_process and self._revision is not None:
            with contextlib.suppress(KvlogError):
                self._index.update(self._store.lane_info(self._lane).settled)
