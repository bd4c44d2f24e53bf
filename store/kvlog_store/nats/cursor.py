"""Reads a lane in order. Each batch must continue the one before it.

Between calls it keeps its place and no payload. What was fetched and not returned is fetched again.
"""

import asyncio
import collections
from collections.abc import Awaitable, Callable

from kvlog_store.errors import CorruptionError, KvlogError
from kvlog_store.format.frames import Frame
from kvlog_store.nats import chain
from kvlog_store.nats.answers import Stored
from kvlog_store.nats.chain import Head
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.search import LaneSearch

_READ_BYTES = 1024 * 1024
_MOST_FETCHES = 32
_PARTS_AT_ONCE = 4


class NatsCursor:
    def __init__(
        self,
        lane: Lane,
        position: int,
        new_budget: Callable[[], RetryBudget],
        before_fetching: Callable[[RetryBudget], Awaitable[None]],
    ) -> None:
        self.position = position
        self._before_fetching = before_fetching
        self._lane = lane
        self._run = lane.streams.connection.thread.run
        self._new_budget = new_budget
        self._passed: Head | None = None
        """The last batch's, if `position` is its end or later."""
        self._resume_seq: int | None = None
        """Where the next call begins to fetch; None until `position` has been looked up."""
        self._next_seq: int | None = None
        self._fetches = 2
        self._fetched: collections.deque[Stored] = collections.deque()

    def read(self) -> list[Frame]:
        frames: list[Frame] = []
        try:
            size = 0
            while size < _READ_BYTES and (batch := self._batch(0 if frames else self._fetches)):
                head, more = batch
                size += head.bytes - head.bytes_before
                frames += more
                self._pass(head)
                continue  # for signals: see threads.py
        except KvlogError:
            if not frames:
                raise
        finally:
            self.close()
        return frames

    def read_at_hand(self) -> list[Frame]:
        return []

    def peek(self) -> tuple[int, int] | None:
        try:
            batch = self._batch(1, bodies=False)
        finally:
            self.close()
        return None if batch is None else (batch[1][0].position, batch[1][0].first_us)

    def close(self) -> None:
        self._fetched.clear()
        self._next_seq = self._resume_seq

    def _batch(self, fetches: int, *, bodies: bool = True) -> tuple[Head, list[Frame]] | None:
        """The next frames, fetching that many messages at a time. It passes what has none."""
        lane, may_fetch = self._lane, fetches > 0
        parts: list[bytes] = []
        while self._fetched or (may_fetch and self._run(self._fetch(fetches))):
            stored = self._fetched.popleft()
            head = lane.head_of(stored)
            lane.check_payload(head, stored)
            if self._passed and head.position <= self._passed.end:
                lane.check_continues(head, self._passed)
            parts = [*parts, stored.data] if head.part else [stored.data]
            wanted = head.end > self.position and not head.unfinished
            if head.position > self.position or (wanted and len(parts) != head.parts):
                if not may_fetch:
                    break
                self._run(self._pass_retention(head))
            elif head.unfinished:
                if not bodies and (outline := self._outline(head, stored)):
                    return outline
                fetches = min(_PARTS_AT_ONCE, head.parts - head.part - 1)
            elif wanted and stored.data:
                frames = chain.decode_batch(head, b"".join(parts), lane.where(head.seq))
                return head, [frame for frame in frames if frame.end > self.position]
            else:
                self._pass(head)
        return None

    def _outline(self, first: Head, stored: Stored) -> tuple[Head, list[Frame]] | None:
        """A large frame without its body, if the head of its last part tells its time."""
        if first.part or not chain.holds_one_frame(stored.data):
            return None
        last = self._run(self._lane.head_from(first.seq + first.parts - 1, self._new_budget()))
        if last is None or last.token != first.token or last.unfinished or last.may_be_merged:
            return None
        if last.end <= self.position or last.newest_us in (None, last.newest_before_us):
            return None
        return last, [Frame(last.end - last.position, last.newest_us or 0, b"", last.position)]

    def _pass(self, head: Head) -> None:
        self.position = max(self.position, head.end)
        self._passed, self._resume_seq = head, head.seq + 1

    async def _fetch(self, fetches: int) -> bool:
        """False at the lane's end. A batch that is still being written is left alone."""
        lane = self._lane
        budget = self._new_budget()
        lane.check_intact()
        if self._next_seq is None or self._next_seq >= lane.head.resume_seq:
            await lane.refresh(budget)
        top = lane.head
        await self._before_fetching(budget)
        if self._next_seq is None or self.position < top.start:
            self._next_seq = self._resume_seq = await self._locate(top, budget)
        seqs = range(self._next_seq, min(self._next_seq + fetches, top.resume_seq))
        answers = await asyncio.gather(
            *(lane.fetch(seq, budget) for seq in seqs), return_exceptions=True
        )
        largest = 1
        for answer in answers:
            if isinstance(answer, BaseException):
                if not self._fetched:
                    raise answer
                break
            # Where a message has been removed, the next one answers in its place.
            if answer is not None and answer.seq >= self._next_seq:
                self._fetched.append(answer)
                self._next_seq = answer.seq + 1
                largest = max(largest, len(answer.data))
        self._fetches = max(1, min(self._fetches * 2, _READ_BYTES // largest, _MOST_FETCHES))
        return bool(self._fetched)

    async def _locate(self, top: Head, budget: RetryBudget) -> int:
        self._passed = None
        if self.position <= top.start:
            self.position = top.start
            return top.start_seq
        holder = await LaneSearch(self._lane).holder(top, self.position, budget)
        if holder is None and not top.unfinished:
            self._passed = top
        return top.resume_seq if holder is None else holder.first_part_seq

    async def _pass_retention(self, after_hole: Head) -> None:
        top = await self._lane.refresh(self._new_budget())
        if top.start <= self.position:
            resumes = after_hole.position if after_hole.position > self.position else after_hole.end
            raise CorruptionError(
                f"positions {self.position} to {resumes - 1} are gone, but not by retention",
                self._lane.where(after_hole.seq),
            )
        self._fetched.clear()
        self._next_seq = self._resume_seq = None
