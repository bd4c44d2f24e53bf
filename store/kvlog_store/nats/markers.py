"""The markers of a log on NATS: one record for each marker, and one for each lane of it."""

import asyncio
import contextlib
import functools
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
from msgspec.structs import replace

from kvlog_store.closing import Keep, keep_nothing
from kvlog_store.errors import (
    KvlogError,
    LaneLostError,
    StoreError,
    marker_in_use,
    marker_not_found,
)
from kvlog_store.nats.group import Marker, MarkerGone, Membership, Seat, living
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.layout import MARKER_VERSION, LogLayout
from kvlog_store.nats.lease import PARTING_SECONDS, LaneRecord, NatsLease, is_void, record_of
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.row_logs import RowLogs
from kvlog_store.nats.streams import Streams
from kvlog_store.nats.table import Row, Table
from kvlog_store.protocol import Lease, Save
from kvlog_store.records import MarkerRecord, Member, Progress, RowLog
from kvlog_store.released_markers import StoredRecord
from kvlog_store.rows import first_generation


@attrs.frozen
class _Joined:
    """A membership, for callers outside the connection's thread."""

    set_partitions: Callable[[frozenset[int]], None]
    close: Callable[[], None]


class NatsMarkers:
    inline_bytes = 8 * 1024

    def __init__(
        self,
        streams: Streams,
        reserve: Reserve,
        layout: LogLayout,
        lanes: list[Lane],
        reading: Callable[[], RetryBudget],
        writing: Callable[[], RetryBudget],
    ) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._run = streams.connection.thread.run
        self._layout = layout
        self._lanes = lanes
        self._reading = reading
        self._writing = writing
        self._markers = Table(streams, reserve, layout.marker_stream, Marker)
        self._records = Table(streams, reserve, layout.marker_stream, LaneRecord)
        self._row_logs = functools.partial(RowLogs, streams, reserve, layout)
        self._memberships: dict[tuple[str, str], Membership] = {}
        self._listed_after = 0
        self._deciding: list[None] = []
        """An item for each thread that is inside `exclusive`."""

    def names(self) -> list[str]:
        """With every marker that is older than a message which this opening has seen."""

        async def work(budget: RetryBudget) -> list[Marker]:
            seen = sum(lane.head.end for lane in self._lanes)
            if seen != self._listed_after:
                await self._streams.catch_up(self._layout.marker_stream, budget)
            markers = await self._markers.scan(self._layout.subject("marker", "*"), budget)
            self._listed_after = seen
            return markers

        markers = self._run(work(self._reading()))
        return sorted(marker.name for marker in markers if not marker.deleted)

    def load(self, name: str) -> list[MarkerRecord] | None:
        return self._run(self._load(name, self._reading()))

    def row_log(self, name: str, lane: int, log: RowLog) -> bytes:
        return self._run(self._row_logs(name).read(lane, log, self._reading()))

    def save(self, saves: Sequence[Save]) -> list[Lease]:
        async def one(lease: Lease, progress: Progress, appended: bytes) -> None:
            assert isinstance(lease, NatsLease)
            await lease.save(progress, appended, self._writing())

        async def every() -> list[BaseException | None]:
            return await asyncio.gather(*(one(*save) for save in saves), return_exceptions=True)

        errors = self._run(every())
        for error in errors:
            if error and not isinstance(error, LaneLostError):
                raise error
        return list(save.lease for save, error in zip(saves, errors, strict=True) if error)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """It excludes nobody: a cluster has no lock that a paused holder would respect.

        Removals are decided here, so `load` takes the trouble to leave out void progress.
        """
        self._deciding.append(None)
        try:
            yield
        finally:
            self._deciding.pop()

    def create(self, name: str, lanes: Sequence[Progress]) -> None:
        marker = Marker(
            format=MARKER_VERSION,
            name=name,
            generation=secrets.token_hex(8),
            lanes=[MarkerRecord(progress=progress) for progress in lanes],
        )

        def change(row: Row[Marker] | None) -> Marker | None:
            return marker if row is None or row.value.deleted else None

        self._run(self._markers.update(self._layout.marker(name), change, self._writing()))

    def reset(
        self, name: str, lanes: Sequence[Progress], row_logs: Mapping[int, bytes] | None = None
    ) -> None:
        old = self.load(name)
        if old is None:
            raise marker_not_found(name, self.names())
        records: list[StoredRecord] = [
            MarkerRecord(progress=progress, epoch=record.epoch)
            for progress, record in zip(lanes, old, strict=False)
        ]
        named = {lane: each.row_log for lane, each in enumerate(lanes) if each.row_log}
        logs = self._row_logs(name)
        for lane, data in (row_logs or {}).items():
            self._run(logs.append(lane, named[lane], data, self._writing()))
        self._replace_unused(name, lambda marker: replace(marker, lanes=records))
        for lane, record in enumerate(old):
            if record.progress.row_log != named.get(lane):
                before = first_generation(record.epoch + 1)
                self._run(logs.remove(lane, before, self._writing(), named.get(lane)))

    def delete(self, name: str) -> None:
        self._replace_unused(name, lambda marker: replace(marker, lanes=[], deleted=True))
        self._run(self._row_logs(name).remove(None, math.inf, self._writing()))

    def join(self, name: str, member: Member, keep: Keep = keep_nothing) -> _Joined:
        label = f"reader {member.id} of marker {name!r}"
        membership = Membership(
            self._connection, self._markers, self._layout.marker(name), member, label
        )

        async def enter() -> None:
            self._memberships[name, member.id] = membership
            await membership.join(self._writing())

        def set_partitions(partitions: frozenset[int]) -> None:
            with contextlib.suppress(MarkerGone):  # `members` reports that
                self._run(membership.set_partitions(partitions, self._writing()))

        def leave() -> None:
            with contextlib.suppress(KvlogError):
                self._run(self._leave(name, member.id))

        keep(joined := _Joined(set_partitions, leave))
        try:
            self._run(enter())
        except MarkerGone:
            raise marker_not_found(name, self.names()) from None
        return joined

    def members(self, name: str) -> list[Member]:
        try:
            seats = self._run(self._seats(name, self._reading()))
        except MarkerGone:
            raise marker_not_found(name, self.names()) from None
        return [
            Member(id=id, partitions=frozenset(seat.partitions), skips=seat.skips)
            for id, seat in sorted(seats.items())
        ]

    def claim(
        self, name: str, lane: int, member_id: str, keep: Keep = keep_nothing
    ) -> NatsLease | None:
        try:
            return self._run(self._claim(name, lane, member_id, keep, self._writing()))
        except MarkerGone:
            raise marker_not_found(name, self.names()) from None

    async def leave_all(self) -> None:
        await asyncio.gather(*(self._leave(*key) for key in self._memberships))

    async def _find(self, name: str, budget: RetryBudget) -> Row[Marker] | None:
        row = await self._markers.read(self._layout.marker(name), budget)
        return None if row is None or row.value.deleted else row

    async def _load(self, name: str, budget: RetryBudget) -> list[MarkerRecord] | None:
        if (found := await self._find(name, budget)) is None:
            return None
        lanes = range(len(self._lanes))
        rows = await asyncio.gather(
            *(self._records.read(self._layout.progress(name, lane), budget) for lane in lanes)
        )
        records = [record_of(found.value, lane, rows[lane]) for lane in lanes]
        for number, lane in zip(lanes, self._lanes, strict=False):
            if self._deciding and await is_void(found.value, rows[number], lane, budget):
                records[number] = replace(records[number], progress=Progress())
            lane.expect(records[number].progress.unread)
        return records

    async def _now_us(self, budget: RetryBudget) -> int:
        return await budget.retry(lambda: self._streams.now_us(self._layout.marker_stream, budget))

    async def _seats(self, name: str, budget: RetryBudget) -> dict[str, Seat]:
        row = await self._find(name, budget)
        own = [membership for key, membership in self._memberships.items() if key[0] == name]
        if row is None and own:
            raise MarkerGone  # or its reader would wait for a lane for ever
        if row is None or not row.value.seats:
            return {}
        # A member's own renewals keep the record's time close to the present.
        if any(membership.trusted() for membership in own):
            return living(row, row.time_us)
        return living(row, await self._now_us(budget))

    async def _leave(self, name: str, member_id: str) -> None:
        if (membership := self._memberships.get((name, member_id))) is not None:
            await membership.leave(self._connection.budget(PARTING_SECONDS))
            self._memberships.pop((name, member_id), None)  # last, since it may be cancelled

    async def _claim(
        self, name: str, lane: int, member_id: str, keep: Keep, budget: RetryBudget
    ) -> NatsLease | None:
        async def generation_now(budget: RetryBudget) -> str | None:
            row = await self._find(name, budget)
            return None if row is None else row.value.generation

        subject = self._layout.progress(name, lane)
        # In this order: an owner has its seat before it has the lane.
        seen = await self._records.read(subject, budget)
        if (marker := await self._find(name, budget)) is None:
            raise MarkerGone
        if (membership := self._memberships.get((name, member_id))) is None:
            raise StoreError(f"{member_id} has not joined marker {name!r}")
        seats = living(marker, marker.time_us)
        if record_of(marker.value, lane, seen).owner in seats:
            return None
        if member_id not in seats or not membership.trusted():
            return None
        lease = NatsLease(
            self._lanes[lane],
            self._records,
            subject,
            self._row_logs(name),
            membership,
            generation_now,
        )
        keep(lease)
        return lease if await lease.take(marker.value, lane, seen, budget) else None

    def _replace_unused(self, name: str, edit: Callable[[Marker], Marker]) -> None:
        budget = self._writing()
        generation = secrets.token_hex(8)
        now_us = self._run(self._now_us(budget))

        def change(row: Row[Marker] | None) -> Marker | None:
            if row is not None and row.value.generation == generation:
                return None
            if row is None or row.value.deleted:
                raise MarkerGone
            if seats := living(row, now_us):
                raise marker_in_use(name, sorted(seats))
            return edit(replace(row.value, format=MARKER_VERSION, generation=generation, seats={}))

        try:
            self._run(self._markers.update(self._layout.marker(name), change, budget))
        except MarkerGone:
            raise marker_not_found(name, self.names()) from None
