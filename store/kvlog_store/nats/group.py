"""A marker's own record, with the seats of its group's members.

Members renew their seats in this one record, so joining, resetting and deleting exclude each other.
A seat expires by the server's clock, and its member stops trusting it earlier, by its own. Clocks
only decide when a lane changes hands. Whether a save counts is decided by compare-and-set.
"""

import asyncio
import random
from collections.abc import Callable
from typing import ClassVar

import attrs
import msgspec
from msgspec.structs import replace

from kvlog_store.clock import steady
from kvlog_store.diagnostics import nats_logger as logger
from kvlog_store.errors import KvlogError
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.layout import MARKER_VERSION
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.table import Row, Table, Versioned
from kvlog_store.records import Member
from kvlog_store.released_markers import StoredRecord

# The share of its lease for which a member trusts its seat. The rest allows for clocks' errors.
_TRUSTED_SHARE = 0.9


class Seat(msgspec.Struct, frozen=True, kw_only=True):
    partitions: list[int]
    lease_us: int
    renewed_us: int | None = None
    """None stands for the time of the record that holds it, which its writer cannot know."""
    skips: tuple[int, int] | None = None


class Marker(Versioned, frozen=True, kw_only=True):
    newest: ClassVar[int] = MARKER_VERSION
    name: str
    generation: str
    """New with each creation and reset. A lane's record of another generation is void."""
    lanes: list[StoredRecord]
    """Where this generation starts."""
    seats: dict[str, Seat] = {}  # noqa: RUF012 - msgspec copies it
    deleted: bool = False


def living(row: Row[Marker], now_us: int) -> dict[str, Seat]:
    seats = {}
    for member_id, seat in row.value.seats.items():
        renewed_us = row.time_us if seat.renewed_us is None else seat.renewed_us
        if renewed_us + seat.lease_us > now_us:
            seats[member_id] = replace(seat, renewed_us=renewed_us)
    return seats


class MarkerGone(Exception):
    """There is no marker to have a seat in."""


class Membership:
    def __init__(
        self, connection: Connection, table: Table[Marker], subject: str, member: Member, label: str
    ) -> None:
        self.member = member
        self.term = 0
        """Rises whenever the seat had expired, and others may have taken this member's lanes."""
        self._connection = connection
        self._table = table
        self._subject = subject
        self._label = label
        self._lease = connection.address.lease
        self._trusted_until = 0.0
        self._renewing: asyncio.Task[None] | None = None
        self._alone_in: Row[Marker] | None = None
        """The record as this member wrote it, if no other has a seat. It spares a read."""
        self.left = False

    def trusted(self) -> bool:
        return not self.left and steady() < self._trusted_until

    async def join(self, budget: RetryBudget) -> None:
        await self._renew(budget)
        self._renewing = self._connection.thread.spawn(self._keep_renewing())

    async def leave(self, budget: RetryBudget) -> None:
        self.left = True
        if self._renewing is not None:
            self._renewing.cancel()

        def vacate(seats: dict[str, Seat]) -> None:
            seats.pop(self.member.id, None)

        try:
            await self._change_seats(vacate, budget)
        except (KvlogError, MarkerGone) as error:
            logger.debug("%s is left to expire: %s", self._label, error)

    async def set_partitions(self, partitions: frozenset[int], budget: RetryBudget) -> None:
        self.member = attrs.evolve(self.member, partitions=partitions)
        await self._renew(budget)

    async def _renew(self, budget: RetryBudget) -> None:
        sent_at = 0.0

        def sit(seats: dict[str, Seat]) -> None:
            nonlocal sent_at
            if self.left:
                raise MarkerGone
            if self.member.id not in seats:
                self._trusted_until = 0.0
                self.term += 1
            seats[self.member.id] = Seat(
                partitions=sorted(self.member.partitions),
                lease_us=round(self._lease * 1e6),
                skips=self.member.skips,
            )
            sent_at = steady()

        await self._change_seats(sit, budget)
        self._trusted_until = sent_at + self._lease * _TRUSTED_SHARE

    async def _keep_renewing(self) -> None:
        interval = min(2.0, self._lease / 8)
        warned = False
        while not self.left:
            # The jitter keeps members that started together from colliding for ever.
            await asyncio.sleep(interval * random.uniform(0.75, 1.25))
            try:
                await self._renew(self._connection.budget(self._lease / 4))
                warned = False
            except (KvlogError, MarkerGone) as error:
                if not (warned or self.trusted() or self.left):
                    reason = str(error) or "the marker was deleted"
                    logger.warning("%s could not renew its lease: %s", self._label, reason)
                    warned = True

    async def _change_seats(
        self, edit: Callable[[dict[str, Seat]], None], budget: RetryBudget
    ) -> None:
        def change(row: Row[Marker] | None) -> Marker:
            if row is None or row.value.deleted:
                raise MarkerGone
            seats = living(row, row.time_us)
            edit(seats)
            return replace(row.value, seats=seats)

        known, self._alone_in = self._alone_in, None
        row = await self._table.update(self._subject, change, budget, known)
        if row is not None and row.value.seats.keys() == {self.member.id}:
            self._alone_in = row
