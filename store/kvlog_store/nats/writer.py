"""Adds messages to a lane's chain.

Each message is published for one sequence, by compare-and-set, so no number of retries can store
it twice. When the answer is lost, or is a refusal, the message at that sequence tells who won.
Only once another has won is the batch tried at a later sequence.

`Nats-Msg-Id` is not used. The server notes an id before its compare-and-set, and then acknowledges
the retry of a refused message as a duplicate, without having stored it.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from kvlog_store.errors import CorruptionError, StoreError
from kvlog_store.nats import chain
from kvlog_store.nats.chain import Head
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.retry import RetryBudget, Unavailable
from kvlog_store.nats.write_queue import WriteQueue
from kvlog_store.records import AppendRequest

_PART_BYTES = 512 * 1024

# Makes the head to store from one that changes nothing, or None if there is nothing to do.
Plan = Callable[[Head], Head | None]


class Writer:
    def __init__(self, lane: Lane, turn_subject: str) -> None:
        self._lane = lane
        self._streams = lane.streams
        self.write_queue = WriteQueue(lane, turn_subject)
        self._appending: set[asyncio.Task[object]] = set()

    async def append(
        self,
        request: AppendRequest,
        offsets: list[int],
        segment_bytes: int,
        slice_us: int,
        budget: RetryBudget,
    ) -> None:
        """Adds each frame's position to `offsets` once it is confirmed."""
        frames, expected_end, position = request.frames, request.expected_end, 0

        def check_end(head: Head) -> None:
            if expected_end not in (None, head.end):
                raise StoreError(f"the lane ends at {head.end}, not at {expected_end}")

        def plan(head: Head) -> Head:
            nonlocal position
            check_end(head)
            position = head.end
            return chain.with_frames(head, batch)

        if not frames:
            await self._settle(budget)
        elif (task := asyncio.current_task()) is not None:
            self._appending.add(task)
            task.add_done_callback(self._appending.discard)
        if not self._lane.loaded or expected_end not in (None, self._lane.head.end):
            check_end(await self._lane.refresh(budget))
        part_bytes = min(
            _PART_BYTES, self._streams.connection.max_payload - chain.HEADER_ROOM_BYTES
        )
        for batch in chain.batches(frames, min(part_bytes, segment_bytes), slice_us):
            await self._commit(plan, chain.encode_batch(batch, part_bytes), budget)
            for frame in batch:
                offsets.append(position)
                position += frame.span
            if expected_end is not None:
                expected_end = position

    async def skip_to(self, position: int, budget: RetryBudget) -> None:
        def plan(head: Head) -> Head | None:
            return chain.with_gap(head, position) if position > head.end else None

        await self._lane.refresh(budget)
        await self._commit(plan, [b""], budget)

    async def drop_before(self, position: int, budget: RetryBudget) -> None:
        """The new start is stored before the purge, so readers can tell retention from loss."""
        top = await self._lane.refresh(budget)
        if position <= top.start:
            return
        kept = await self._lane.holder(top, position, budget)
        if kept is None:
            start = top.end, top.bytes, top.resume_seq
        else:
            start = kept.position, kept.bytes_before, kept.first_part_seq
        if not top.start < start[0] <= position:
            return

        def plan(head: Head) -> Head | None:
            return chain.with_start(head, *start) if start[0] > head.start else None

        await self._commit(plan, [b""], budget)
        seq = self._lane.head.start_seq
        await budget.retry(lambda: self._streams.purge_before(self._lane.stream, seq, budget))

    async def _settle(self, budget: RetryBudget) -> None:
        """Take the sequence of a message that may still be on its way, so that it cannot land."""
        if self._appending:
            await asyncio.wait(self._appending)
        seq = self._lane.sent_seq
        await self._commit(lambda head: head if head.seq <= seq else None, [b""], budget)

    async def _commit(self, plan: Plan, parts: list[bytes], budget: RetryBudget) -> None:
        token = secrets.token_hex(8)
        async with self.write_queue.joined(token) as ticket:
            while True:
                await self.write_queue.wait(token, ticket, budget)
                base = self._lane.head
                unchanged = chain.follow(base)
                if (changed := plan(unchanged)) is None:
                    return
                for index, payload in enumerate(parts):
                    head = replace(
                        changed if index == len(parts) - 1 else unchanged,
                        seq=base.seq + 1 + index,
                        token=token,
                        part=index,
                        parts=len(parts),
                        checksum=chain.checksum(payload),
                    )
                    won = await self._publish(head, payload, budget)
                    budget.progressed()
                    if not won:
                        break
                    if index == 0 and base.unfinished:
                        await self._remove_orphans(base)
                else:
                    return
                self.write_queue.announce(token, ticket)
                await self._lane.refresh(budget)

    async def _publish(self, head: Head, payload: bytes, budget: RetryBudget) -> bool:
        """True if the message is stored, and False if it never will be."""
        lane = self._lane
        headers = {chain.HEADER: chain.encode_head(head)}
        in_doubt = False
        lane.sent_seq = max(lane.sent_seq, head.seq)
        while True:
            try:
                seq = await self._streams.publish(
                    lane.subject, payload, head.seq - 1, budget, headers
                )
            except Unavailable as fault:
                in_doubt = True
                await budget.pause(fault)
                continue
            if seq == head.seq:
                lane.observe(head)
                return True
            if seq is not None:
                raise CorruptionError(f"it was written as message {head.seq}", lane.where(seq))
            winner = await lane.head_from(head.seq, budget)
            if winner is None:
                await lane.check_not_emptied(budget)
                await budget.pause(Unavailable(f"the leader of stream {lane.stream} is behind"))
                continue
            removed = winner.seq > head.seq
            if removed and in_doubt and winner.position >= head.end > head.position:
                raise StoreError(
                    f"cannot tell whether a write to stream {lane.stream} was stored: "
                    "its answer was lost, and retention has since removed its place"
                )
            return winner == head

    async def _remove_orphans(self, last: Head) -> None:
        """Remove the parts that this writer has just cut short. Retention gets any that stay."""
        budget = self._streams.connection.budget(0)
        with contextlib.suppress(Unavailable, StoreError):
            for seq in range(last.first_part_seq, last.seq + 1):
                await self._streams.remove(self._lane.stream, seq, budget)
