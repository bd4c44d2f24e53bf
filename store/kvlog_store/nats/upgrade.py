"""Brings a log of an older format to the present one.

An older process that is out of sight, such as one without a connection, may never look at the log's
entry again. So each lane first gets a head of the present version, which that process must read
before it can write, and cannot. The entry changes last, so the next opening finishes an upgrade
that was cut short.
"""

import asyncio
import contextlib

from kvlog_store.errors import CorruptionError
from kvlog_store.nats.catalog import Catalog
from kvlog_store.nats.entry import Entry
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.reserve import Reserve
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.nats.streams import Streams
from kvlog_store.nats.writer import Writer
from kvlog_store.records import LogIdentity


async def upgrade(
    streams: Streams, reserve: Reserve, catalog: Catalog, entry: Entry, budget: RetryBudget
) -> Entry:
    layout = catalog.layout_of(entry)

    async def fence(number: int) -> None:
        lane = Lane(streams, layout, number, lambda _: None)
        with contextlib.suppress(CorruptionError):  # which stops every writer of this lane
            await Writer(lane, layout.subject("turn", number), reserve, lambda: 0).restate(budget)

    lanes = range(entry.options.lanes)
    for failure in await asyncio.gather(*map(fence, lanes), return_exceptions=True):
        if failure is not None:
            raise failure
    return await catalog.change_identity(entry, LogIdentity.current, budget)
