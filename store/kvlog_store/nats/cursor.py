"""Reads a lane in order. Each batch must begin where the one before it ended."""

import asyncio
import collections
from collections.abc import Callable

from kvlog_store.errors import CorruptionError, KvlogError
from kvlog_store.format.frames import Frame
from kvlog_store.nats import chain
from kvlog_store.nats.chain import Head
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.streams import Stored

_READ_BYTES = 1024 * 1024
_FETCH_BYTES = 2 * 1024 * 1024
_MOST_FETCHES = 32


class NatsCursor:
    def __init__(self, lane: Lane, position: int, new_budget: Callable[[], RetryBudget]) -> None:
        self.position = position
        self._lane = lane
        self._connection = lane.streams.connection
        self._new_effort = new_budget
        self._next_seq: int | None = None
        """The message to fetch next; None until `position` has been looked up."""
        self._fetches = 2
        self._fetched: collections.deque[Stored] = collections.deque()
        self._parts: list[bytes] = []

    def read(self) -> list[Frame]:
        frames: list[Frame] = []
        size = 0
        while size < _READ_BYTES:
            if not self._fetched and (frames or not self._connection.thread.run(self._fetch())):
                break
            stored = self._fetched[0]
            try:
                head = self._lane.head_of(stored)
                self._lane.check_payload(head, stored)
                batch = self._take(head, stored.data)
            except KvlogError:
                if frames:
                    break
                raise
            if batch is None:
                if frames:
                    break
                self._connection.thread.run(self._pass_retention(head))
                continue
            self._fetched.popleft()
            frames += batch
            size += sum(len(frame.body) for frame in batch)
        return frames

    def close(self) -> None:
        self._fetched.clear()
        self._parts = []

    def _take(self, head: Head, payload: bytes) -> list[Frame] | None:
        """The frames that this message completes, or None if something before it is missing."""
        if head.position > self.position:
            return None
        parts = [*self._parts, payload] if head.part else [payload]
        if head.unfinished or head.end <= self.position:
            self._parts = parts if head.unfinished else []
            return []
        if len(parts) != head.parts:
            return None
        where = self._lane.where(head.seq)
        batch = chain.decode_batch(head, b"".join(parts), where) if payload else []
        frames = [frame for frame in batch if frame.end > self.position]
        self.position, self._parts = head.end, []
        return frames

    async def _fetch(self) -> bool:
        """False at the lane's end."""
        lane = self._lane
        budget = self._new_effort()
        if self._next_seq is None or self._next_seq > lane.head.seq:
            await lane.refresh(budget)
        top = lane.head
        if self._next_seq is None or self.position < top.start:
            self._next_seq = await self._locate(top, budget)
        seqs = range(self._next_seq, min(self._next_seq + self._fetches, top.seq + 1))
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
        self._fetches = max(1, min(self._fetches * 2, _FETCH_BYTES // largest, _MOST_FETCHES))
        return bool(self._fetched)

    async def _locate(self, top: Head, budget: RetryBudget) -> int:
        self._parts = []
        if self.position <= top.start:
            self.position = top.start
            return top.start_seq
        holder = await self._lane.holder(top, self.position, budget)
        return top.resume_seq if holder is None else holder.first_part_seq

    async def _pass_retention(self, after_hole: Head) -> None:
        top = await self._lane.refresh(self._new_effort())
        if top.start <= self.position:
            resumes = after_hole.position if after_hole.position > self.position else after_hole.end
            raise CorruptionError(
                f"positions {self.position} to {resumes - 1} are gone, but not by retention",
                self._lane.where(after_hole.seq),
            )
        self._fetched.clear()
        self._next_seq = None
