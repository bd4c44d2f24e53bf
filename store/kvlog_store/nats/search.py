"""Finds positions and times in a lane, by bisecting the heads of its messages."""

from collections.abc import Callable

from kvlog_store.format.frames import first_reaching
from kvlog_store.nats import chain
from kvlog_store.nats.chain import Head
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.records import Segment


class LaneSearch:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._oldest = Head()
        self._closed_segment: tuple[tuple[int, int], Segment] | None = None

    async def _search(
        self, top: Head, test: Callable[[Head], bool], budget: RetryBudget
    ) -> Head | None:
        """The first kept head up to `top` that passes `test`, which all later ones pass too."""
        if not test(top):
            return None
        found, low, high = top, top.start_seq, top.seq
        # The oldest message is a common answer, so it is tried first.
        middle = low
        while low < high:
            head = await self._lane.head_from(middle, budget)
            assert head is not None
            budget.progressed()
            if test(head):
                found, high = head, middle
            else:
                low = head.seq + 1
            middle = (low + high) // 2
        return found

    async def holder(self, top: Head, position: int, budget: RetryBudget) -> Head | None:
        """The head that took the lane's end past `position`."""
        return await self._search(top, lambda head: head.end > position, budget)

    async def removed_us(self, budget: RetryBudget) -> int | None:
        top = await self._lane.refresh(budget)
        if top.start == 0:
            return None
        first = await self.holder(top, top.start, budget)
        return top.newest_us if first is None else first.newest_before_us

    async def seek_time(self, timestamp_us: int, budget: RetryBudget) -> int:
        top = await self._lane.refresh(budget)
        found = await self._search(
            top, lambda head: head.end > top.start and head.reaches(timestamp_us), budget
        )
        if found is None:
            return top.end
        before_us = found.newest_before_us
        if before_us is not None and before_us >= timestamp_us:
            return found.position
        if found.parts > 1 and not found.may_be_merged:
            return found.position
        payload = b""
        for seq in range(found.first_part_seq, found.seq + 1):
            stored = await self._lane.fetch(seq, budget)
            if stored is None or stored.seq != seq:
                # It has just been removed. A cursor finds out whether retention did that.
                return found.position
            self._lane.check_payload(self._lane.head_of(stored), stored)
            payload += stored.data
        frames = chain.decode_batch(found, payload, self._lane.where(found.seq))
        frame = next(frame for frame in frames if frame.timestamp_us >= timestamp_us)
        return first_reaching(frame, timestamp_us)

    async def oldest_segment(
        self, limit_bytes: int, slice_us: int, budget: RetryBudget
    ) -> Segment | None:
        """The oldest batches, up to the limit or the end of their timeslice."""
        top = await self._lane.refresh(budget)
        if top.start == top.end:
            return None
        key = (top.start, limit_bytes)
        if self._closed_segment is not None and self._closed_segment[0] == key:
            return self._closed_segment[1]
        if self._oldest.end <= top.start:
            self._oldest = await self.holder(top, top.start, budget) or top
        oldest = self._oldest
        assert oldest.newest_us is not None
        next_slice_us = (oldest.newest_us // slice_us + 1) * slice_us

        def is_beyond(head: Head) -> bool:
            full = head.bytes_before - oldest.bytes_before >= limit_bytes
            return full or head.reaches(next_slice_us)

        beyond = await self._search(top, is_beyond, budget)
        if beyond is None:
            return Segment(
                end=top.end, newest_us=top.newest_us or 0, bytes=top.bytes - top.start_bytes
            )
        size = beyond.bytes_before - top.start_bytes
        segment = Segment(end=beyond.position, newest_us=beyond.newest_before_us or 0, bytes=size)
        self._closed_segment = key, segment
        return segment
