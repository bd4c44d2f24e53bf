"""The record of one lane of one marker, and its ownership."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from typing import ClassVar

from msgspec.structs import replace

from kvlog_store.diagnostics import nats_logger as logger
from kvlog_store.errors import KvlogError, LaneLostError, StoreBusyError
from kvlog_store.nats.group import Marker, Membership
from kvlog_store.nats.lane import Anchor, Lane
from kvlog_store.nats.layout import MARKER_VERSION
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.row_logs import RowLogs
from kvlog_store.nats.table import Row, Table, Versioned
from kvlog_store.records import MarkerRecord, Progress
from kvlog_store.released_markers import StoredRecord, current
from kvlog_store.rows import first_generation

# How long closing waits for a cluster in trouble.
PARTING_SECONDS = 1.0
_RETRY_SECONDS = 0.25


class LaneRecord(Versioned, frozen=True, kw_only=True, omit_defaults=True):
    newest: ClassVar[int] = MARKER_VERSION
    generation: str
    claim: str
    """Random for each claim, and empty once that is released."""
    record: StoredRecord
    anchor: Anchor | None = None
    """If the lane lacks this message, it is not the lane in which the progress was made."""


def record_of(marker: Marker, lane: int, row: Row[LaneRecord] | None) -> MarkerRecord:
    if row is None or row.value.generation != marker.generation:
        is_new = lane >= len(marker.lanes)  # the log grew
        return MarkerRecord() if is_new else current(marker.lanes[lane])
    return current(row.value.record)


def _anchor_of(marker: Marker, row: Row[LaneRecord] | None) -> Anchor | None:
    return row.value.anchor if row and row.value.generation == marker.generation else None


async def is_void(
    marker: Marker, row: Row[LaneRecord] | None, lane: Lane, budget: RetryBudget
) -> bool:
    """Whether the progress was made in messages that the lane has lost, as in a restore."""
    if row is None or (anchor := _anchor_of(marker, row)) is None:
        return False
    return not await lane.holds(anchor, current(row.value.record).progress.unread, budget)


class NatsLease:
    def __init__(
        self,
        lane: Lane,
        table: Table[LaneRecord],
        subject: str,
        row_logs: RowLogs,
        membership: Membership,
        generation_now: Callable[[RetryBudget], Awaitable[str | None]],
    ) -> None:
        self.found = MarkerRecord()
        self._lane = lane
        self._connection = lane.streams.connection
        self._table = table
        self._subject = subject
        self._membership = membership
        self._generation_now = generation_now
        self._row_logs = row_logs
        self._number = 0
        self._may_have_leftovers = False
        self._term = membership.term
        self._claim = secrets.token_hex(8)
        self._row: Row[LaneRecord] | None = None
        self._lost = False
        self._closed = False

    def held(self) -> bool:
        if not self._membership.trusted() or self._membership.term != self._term:
            self._lost = True
        return not self._lost

    def close(self) -> None:
        if not self._closed:
            self._lost = True
            with contextlib.suppress(KvlogError):
                self._connection.thread.run(self._release())
            self._closed = True

    async def take(
        self, marker: Marker, lane: int, seen: Row[LaneRecord] | None, budget: RetryBudget
    ) -> bool:
        """Claim the lane, unless its record has changed since it was `seen` to be free."""
        self.found = record_of(marker, lane, seen)
        self._number = lane
        self._may_have_leftovers = bool(self.found.owner or self.found.progress.row_log)
        anchor = _anchor_of(marker, seen)
        if await is_void(marker, seen, self._lane, budget):
            anchor = None
            await self._start_again(marker.name, budget)
        self._lane.expect(self.found.progress.unread)
        mine = LaneRecord(
            format=MARKER_VERSION,
            generation=marker.generation,
            claim=self._claim,
            anchor=anchor,
            record=replace(
                self.found, owner=self._membership.member.id, epoch=self.found.epoch + 1
            ),
        )

        def is_unchanged(row: Row[LaneRecord] | None) -> bool:
            return (row and row.seq) == (seen and seen.seq)

        def undo(row: Row[LaneRecord] | None) -> LaneRecord | None:
            # Writing over the unchanged record too stops a claim that is still on its way.
            if is_unchanged(row) or self._is_mine(row):
                return replace(mine, claim="", record=self.found)
            return None

        try:
            self._row = await self._table.update(
                self._subject, lambda row: mine if is_unchanged(row) else None, budget, seen
            )
        except BaseException:
            self._connection.thread.spawn(self._keep_trying(undo))
            raise
        return self._is_mine(self._row)

    async def _start_again(self, marker: str, budget: RetryBudget) -> None:
        start = (await self._lane.refresh(budget)).start
        logger.warning(
            "stream %s no longer has what marker %r had read, as after a restore from a backup; "
            "the marker starts again from the oldest message",
            self._lane.stream,
            marker,
        )
        progress = self.found.progress.moved_to(start)
        self.found = replace(self.found, progress=progress)

    def _is_mine(self, row: Row[LaneRecord] | None) -> bool:
        return row is not None and row.value.claim == self._claim

    async def save(self, progress: Progress, appended: bytes, budget: RetryBudget) -> None:
        """Raises `LaneLostError`."""

        def change(row: Row[LaneRecord] | None) -> LaneRecord:
            if row is None or not self._is_mine(row):
                self._lost = True
                raise LaneLostError("the lane is no longer this reader's")
            record, anchor = current(row.value.record), row.value.anchor
            if anchor is None or progress.unread != record.progress.unread:
                anchor = self._lane.anchor(progress.unread)
            return replace(row.value, record=replace(record, progress=progress), anchor=anchor)

        # Past its lease an owner may still save what it has done, if nobody has come after it.
        assert self._row is not None
        if not self.held() and await self._generation_now(budget) != self._row.value.generation:
            raise LaneLostError("the marker was reset or deleted while this reader was away")
        old, new = current(self._row.value.record).progress.row_log, progress.row_log
        self._may_have_leftovers |= (old and old.generation) != (new and new.generation)
        if new and appended:
            await self._row_logs.append(self._number, new, appended, budget)
        self._row = await self._table.update(self._subject, change, budget, self._row)
        if self._may_have_leftovers:
            self._may_have_leftovers = False
            before = new.generation if new else first_generation(self.found.epoch + 2)
            await self._row_logs.remove(self._number, before, budget)

    async def _release(self) -> None:
        def change(row: Row[LaneRecord] | None) -> LaneRecord | None:
            if row is None or not self._is_mine(row):
                return None
            return replace(
                row.value, claim="", record=replace(current(row.value.record), owner=None)
            )

        try:
            budget = self._connection.budget(PARTING_SECONDS)
            await self._table.update(self._subject, change, budget, self._row)
        except StoreBusyError:
            self._connection.thread.spawn(self._keep_trying(change))

    async def _keep_trying(
        self, change: Callable[[Row[LaneRecord] | None], LaneRecord | None]
    ) -> None:
        """While its member lives, a lane that stayed claimed would never be read again."""
        with contextlib.suppress(KvlogError):
            while not self._membership.left:
                with contextlib.suppress(StoreBusyError):
                    budget = self._connection.budget(PARTING_SECONDS)
                    await self._table.update(self._subject, change, budget)
                    return
                await asyncio.sleep(_RETRY_SECONDS)
