"""What this process knows of one lane, and the requests that keep it current.

Rules:

- What is known never goes back, even if a stale leader answers. A stream that really has gone back,
  as after a restore, makes every later use of this `Lane` an error.
- A full server takes no head with a new start. The start is then in the stream's metadata, and
  `head` includes it.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError, StoreError
from kvlog_store.nats import chain
from kvlog_store.nats.answers import Stored, StreamInfo
from kvlog_store.nats.chain import Head
from kvlog_store.nats.layout import LogLayout
from kvlog_store.nats.retry import RetryBudget, Unavailable
from kvlog_store.nats.streams import Streams

_REMEMBERED_HEADS = 128
_START_KEY = "kvlog_start"

Start = tuple[int, int, int]
"""A head's `start`, `start_bytes` and `start_seq`."""
Anchor = tuple[int, str]
"""A message's sequence and token. While it is stored, so is the history that led to it."""


class Lane:
    def __init__(
        self, streams: Streams, layout: LogLayout, number: int, on_change: Callable[[int], None]
    ) -> None:
        self.streams = streams
        self.stream = layout.lane_stream(number)
        self.subject = layout.subject("lane", number)
        self.stored_head = Head()
        """The newest one seen."""
        self.head = self.stored_head
        self.head_seen_at = 0.0
        self.loaded = False
        self.never_syncs = False
        self.sent_seq = 0
        """The highest that this process has written for. Whose head won it is not forgotten."""
        self._number = number
        self._on_change = on_change
        self._heads: dict[int, Head] = {}
        self._annotated: Start = (0, 0, 1)
        self._expected_end = 0
        self._went_back = False

    def where(self, seq: int) -> str:
        return f"stream {self.stream}, message {seq}"

    def observe(self, head: Head) -> None:
        """Take note of a head that is known to be stored."""
        if self._heads.get(head.seq, head) != head:
            self._note_gone_back()
        if before := self._heads.get(head.seq - 1):
            self.check_continues(head, before)
        self.check_intact()
        self._heads[head.seq] = head
        if len(self._heads) > _REMEMBERED_HEADS:
            kept = self.sent_seq, self.head.seq
            del self._heads[next(seq for seq in self._heads if seq not in kept)]
        if head.seq > self.head.seq:
            grew = head.end > self.head.end
            self.stored_head, self.head_seen_at = head, steady()
            self._update_head()
            if grew:
                self._on_change(self._number)

    def observe_notice(self, head: Head) -> None:
        """One that is not news has come late, or from a stream that has gone back."""
        if head.seq < self.head.seq and head.seq not in self._heads:
            self._on_change(self._number)
        else:
            self.observe(head)

    def expect(self, position: int) -> None:
        """Somebody has seen this end. The next refresh makes sure before it reports a lower one."""
        self._expected_end = max(self._expected_end, position)

    def check_continues(self, head: Head, before: Head) -> None:
        if not head.continues(before):
            self._note_gone_back()
        self.check_intact()

    def check_intact(self) -> None:
        if self._went_back:
            raise StoreError(
                f"stream {self.stream} no longer has messages that it had, as after a restore from "
                "a backup; close the log and open it again"
            )

    def anchor(self, position: int) -> Anchor | None:
        """The earliest known message by which the lane had reached `position`."""
        heads = (head for head in self._heads.values() if not head.unfinished)
        return min(((h.seq, h.token) for h in heads if h.end >= position > 0), default=None)

    async def holds(self, anchor: Anchor, position: int, budget: RetryBudget) -> bool:
        """Whether the lane still has the history in which that message reached `position`."""
        if (known := self._heads.get(anchor[0])) is not None:
            return known.token == anchor[1]
        return await self._stores(anchor, position, budget)

    async def _stores(self, anchor: Anchor, position: int, budget: RetryBudget) -> bool:
        seq, token = anchor
        stored = await budget.retry(lambda: self._next(seq, budget))
        if stored is None:
            await self.streams.catch_up(self.stream, budget)
            stored = await budget.retry(lambda: self._next(seq, budget))
        if stored is None:
            return False
        try:
            head = self.head_of(stored)
        except CorruptionError:
            return True  # whoever reads the message will report it
        self.observe(head)
        # A later message answers for one that retention has removed.
        return head.token == token if head.seq == seq else head.position >= position

    def head_of(self, stored: Stored) -> Head:
        return chain.head_in(stored.hdrs, stored.seq, self.where(stored.seq))

    def check_payload(self, head: Head, stored: Stored) -> None:
        if chain.checksum(stored.data) != head.checksum:
            raise CorruptionError("its checksum does not match", self.where(stored.seq))

    async def refresh(self, budget: RetryBudget) -> Head:
        """The lane's last head."""
        self.check_intact()
        expected_end = self._expected_end
        await self._load(budget)
        if self.head.end < expected_end:
            await self.streams.catch_up(self.stream, budget)
            await self._load(budget)
        if self._expected_end == expected_end:
            self._expected_end = 0
        return self.head

    async def inspect(self, budget: RetryBudget) -> StreamInfo:
        """Learn a start from the stream's metadata, and check that the stream has not gone back."""

        async def step() -> StreamInfo:
            async with self.streams.lane_reads.taken(budget):
                return await self.streams.info(self.stream, budget)

        known = self.head
        info = await budget.retry(step)
        behind = info.state.last_seq < known.seq
        if behind and not await self._stores((known.seq, known.token), known.end, budget):
            self._note_gone_back()
        self.check_intact()
        self.never_syncs = info.never_syncs
        self._annotated = max(self._annotated, self._start_in(info))
        self._update_head()
        return info

    async def annotate_start(self, start: Start, budget: RetryBudget) -> None:
        """Move the lane's start without a publish."""

        async def step() -> None:
            if self._start_in(info := await self.inspect(budget)) < start:
                text = msgspec.json.encode(start).decode()
                await self.streams.annotate(info, _START_KEY, text, budget)

        await budget.retry(step)
        self._annotated = max(self._annotated, start)
        self._update_head()

    async def fetch(self, seq: int, budget: RetryBudget) -> Stored | None:
        """The first message at or after `seq`. None only past the known head."""
        known_seq = self.head.seq

        async def step() -> Stored | None:
            stored = await self._next(seq, budget)
            if stored is None and seq <= known_seq:
                if (await self.inspect(budget)).state.last_seq < known_seq:
                    raise Unavailable(f"the leader of stream {self.stream} is behind")
                if (stored := await self._next(seq, budget)) is None:
                    raise self.removed(seq)
            return stored

        return await budget.retry(step)

    async def head_from(self, seq: int, budget: RetryBudget) -> Head | None:
        if seq in self._heads:
            return self._heads[seq]
        stored = await self.fetch(seq, budget)
        if stored is None:
            return None
        head = self.head_of(stored)
        self.observe(head)
        return head

    async def check_not_emptied(self, budget: RetryBudget) -> None:
        if last_seq := (await self.inspect(budget)).state.last_seq:
            await self._last(last_seq, budget)

    def removed(self, seq: int) -> CorruptionError:
        return CorruptionError("it is gone, and kvlog did not remove it", self.where(seq))

    def _start_in(self, info: StreamInfo) -> Start:
        try:
            return msgspec.json.decode(info.metadata.get(_START_KEY, "[0,0,1]"), type=Start)
        except msgspec.DecodeError as error:
            raise CorruptionError(
                f"its {_START_KEY} is damaged", f"stream {self.stream}"
            ) from error

    def _update_head(self) -> None:
        head = self.stored_head
        moved = head.start < self._annotated[0] <= head.end
        self.head = chain.with_start(head, *self._annotated) if moved else head

    def _note_gone_back(self) -> None:
        self._went_back = True
        self._on_change(self._number)

    async def _load(self, budget: RetryBudget) -> None:
        last_seq = (await self.inspect(budget)).state.last_seq
        behind = last_seq > self.head.seq
        if behind and self.loaded and (successor := await self.fetch(self.head.seq + 1, budget)):
            with contextlib.suppress(CorruptionError):  # the last head may be sound all the same
                self.observe(self.head_of(successor))
        if last_seq > self.head.seq:
            self.observe(self.head_of(await self._last(last_seq, budget)))
        self.loaded = True

    async def _next(self, seq: int, budget: RetryBudget) -> Stored | None:
        async with self.streams.lane_reads.taken(budget):
            return await self.streams.first_from(self.stream, seq, budget)

    async def _last(self, last_seq: int, budget: RetryBudget) -> Stored:
        """Of a stream that has had messages. An emptied one must not pass for a new lane."""

        async def step() -> Stored | None:
            async with self.streams.lane_reads.taken(budget):
                return await self.streams.last(self.stream, self.subject, budget)

        if (stored := await budget.retry(step)) is None:
            await self.streams.catch_up(self.stream, budget)
            stored = await budget.retry(step)
        if stored is None:
            raise self.removed(last_seq)
        return stored


async def refresh_all(lanes: list[Lane], budget: RetryBudget) -> None:
    results = await asyncio.gather(
        *(lane.refresh(budget) for lane in lanes), return_exceptions=True
    )
    for result in results:
        if isinstance(result, BaseException):
            raise result
