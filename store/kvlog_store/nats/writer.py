"""Adds messages to a lane's chain.

Each message is published for one sequence, by compare-and-set, so no number of retries can store
it twice. When the answer is lost, or is a refusal, the message at that sequence tells who won.
Only once another has won is the batch tried at a later sequence.

`Nats-Msg-Id` is not used. The server notes an id before its compare-and-set, and then acknowledges
the retry of a refused message as a duplicate, without having stored it.
"""

import contextlib
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from kvlog_store.errors import CorruptionError, StoreError, unexpected_end
from kvlog_store.nats import chain
from kvlog_store.nats.answers import ServerFullError
from kvlog_store.nats.chain import Head
from kvlog_store.nats.lane import Lane, Start
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import Deferred, RetryBudget, Unavailable
from kvlog_store.nats.search import LaneSearch
from kvlog_store.nats.write_queue import WriteQueue
from kvlog_store.protocol import AppendRequest

_PART_BYTES = 512 * 1024

# Makes the head to store from one that changes nothing, or None if there is nothing to do.
Plan = Callable[[Head], Head | None]


def new_token() -> str:
    return secrets.token_hex(8)


class Writer:
    def __init__(
        self, lane: Lane, turn_subject: str, reserve: Reserve, log_bytes: Callable[[], int]
    ) -> None:
        self._lane = lane
        self._reserve = reserve
        self._log_bytes = log_bytes
        self._streams = lane.streams
        self.write_queue = WriteQueue(lane, turn_subject)

    async def append(
        self,
        request: AppendRequest,
        offsets: list[int],
        segment_bytes: int,
        slice_us: int,
        budget: RetryBudget,
        token: str | None = None,
    ) -> None:
        """Adds each frame's position to `offsets` once it is confirmed.

        `token` is that of a `take_turn` before it.
        """
        frames, expected_end, position = request.frames, request.expected_end, 0

        def check_end(head: Head) -> None:
            if expected_end not in (None, head.end):
                raise unexpected_end("the lane", head.end, expected_end)

        def plan(head: Head) -> Head:
            nonlocal position
            check_end(head)
            position = head.end
            return chain.with_frames(head, batch)

        self._lane.check_intact()
        if not frames:
            await self._settle(budget)
        if not self._lane.loaded or expected_end not in (None, self._lane.head.end):
            check_end(await self._lane.refresh(budget))
        part_bytes = min(
            _PART_BYTES, self._streams.connection.max_payload - chain.HEADER_ROOM_BYTES
        )
        for batch in chain.batches(frames, min(part_bytes, segment_bytes), slice_us):
            await self._commit(plan, chain.encode_batch(batch, part_bytes), budget, token)
            for frame in batch:
                offsets.append(position)
                position += frame.span
            if expected_end is not None:
                expected_end = position

    async def take_turn(self, token: str, budget: RetryBudget, *, announce: bool) -> int:
        """Wait for the writers that came earlier, hold up later ones, and return the lane's end."""
        queue = self.write_queue
        async with queue.joined(token) as ticket:
            if announce:
                queue.announce(token, ticket)
            await queue.wait(token, ticket, budget)
            end = (await self._lane.refresh(budget)).end
            queue.hold(token, ticket)
            return end

    async def restate(self, budget: RetryBudget) -> None:
        """Store a head that changes nothing."""
        await self._lane.refresh(budget)
        await self._commit(lambda head: head, [b""], budget)

    async def skip_to(self, position: int, budget: RetryBudget) -> None:
        def plan(head: Head) -> Head | None:
            return chain.with_gap(head, position) if position > head.end else None

        await self._lane.refresh(budget)
        await self._commit(plan, [b""], budget)

    async def drop_before(self, position: int, budget: RetryBudget) -> None:
        """The new start is stored before the purge, so readers can tell retention from loss."""
        lane = self._lane
        start = await self._start_for(position, budget)
        if start[0] <= lane.stored_head.start:
            return

        def plan(head: Head) -> Head | None:
            return chain.with_start(head, *start) if start[0] > lane.stored_head.start else None

        try:
            await self._commit(plan, [b""], budget)
        except ServerFullError:
            await lane.annotate_start(start, budget)
            await self._purge(budget)
            # An update of the metadata can be undone by another, so a head follows if it can.
            with contextlib.suppress(ServerFullError):
                await self._commit(plan, [b""], budget)
        await self._purge(budget)

    async def _start_for(self, position: int, budget: RetryBudget) -> Start:
        """The latest start that keeps `position`, and is not before the present one."""
        top = await self._lane.refresh(budget)
        start = present = top.start, top.start_bytes, top.start_seq
        if position > top.start:
            kept = await LaneSearch(self._lane).holder(top, position, budget)
            if kept is None:
                start = top.end, top.bytes, top.resume_seq
            else:
                start = kept.position, kept.bytes_before, kept.first_part_seq
        return start if top.start < start[0] <= position else present

    async def _purge(self, budget: RetryBudget) -> None:
        seq = min(self._lane.head.start_seq, self._lane.head.seq)
        await budget.retry(lambda: self._streams.purge_before(self._lane.stream, seq, budget))
        self._reserve.note_freed()

    async def _settle(self, budget: RetryBudget) -> None:
        """Take the sequence of a message that may still be on its way, so that it cannot land.

        That is this writer's last, or the next one, which a process may have sent before it died.
        """
        seq = max(self._lane.sent_seq, (await self._lane.refresh(budget)).seq + 1)
        await self._commit(lambda head: head if head.seq <= seq else None, [b""], budget)

    async def _commit(
        self, plan: Plan, parts: list[bytes], budget: RetryBudget, token: str | None = None
    ) -> None:
        token = token or new_token()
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
                        await self._remove(range(base.first_part_seq, base.seq + 1))
                else:
                    return
                self.write_queue.announce(token, ticket)
                await self._lane.refresh(budget)

    async def _publish(self, head: Head, payload: bytes, budget: RetryBudget) -> bool:
        """True if the message is stored, and False if it never will be."""
        lane = self._lane
        headers = {chain.HEADER: chain.encode_head(head)}
        in_doubt = False
        earlier_seq, lane.sent_seq = lane.sent_seq, max(lane.sent_seq, head.seq)
        while True:
            try:
                seq = await self._send(head, payload, headers, budget)
            except Unavailable as fault:
                in_doubt |= not isinstance(fault, Deferred)
                await budget.pause(fault)
                continue
            except ServerFullError as full:
                # In a cluster, other replicas may have had the room that the leader lacked.
                refused = not (in_doubt or full.stops_leaders)
                if refused and lane.sent_seq == head.seq:
                    lane.sent_seq = earlier_seq
                if (refused or head.unfinished) and not full.stops_leaders:
                    # The batch will never be whole. The lane's last message has to stay.
                    await self._remove(range(head.first_part_seq, head.seq - 1))
                raise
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

    async def _send(
        self, head: Head, payload: bytes, headers: dict[str, str], budget: RetryBudget
    ) -> int | None:
        request = self._lane.subject, payload, head.seq - 1, budget, headers
        if payload:
            return await self._reserve.publish_messages(*request, self._log_bytes())
        return await self._reserve.publish_record(*request)

    async def _remove(self, orphans: range) -> None:
        """Remove parts of a batch that was cut short. Retention gets any that stay."""
        budget = self._streams.connection.budget(0)
        with contextlib.suppress(Unavailable, StoreError):
            for seq in orphans:
                await self._streams.remove(self._lane.stream, seq, budget)
