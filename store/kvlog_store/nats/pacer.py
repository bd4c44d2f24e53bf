"""Slows a producer as it nears its account's limit in a cluster.

Each server learns what the others store up to 1.5 s late, and takes writes meanwhile. At full speed
a producer would end so far past the limit that deleting the reserve made no room.
"""

import asyncio
import math

from kvlog_store.clock import Deadline
from kvlog_store.errors import KvlogError
from kvlog_store.nats.retry import Unavailable
from kvlog_store.nats.streams import Streams

_PERIOD_SECONDS = 1.0
_UNLIMITED_SECONDS = 10.0
# Of the room that is left, what a period may take. Several producers each take their own.
_SHARE = 0.25
_LEAST_BYTES = 256 * 1024


class Pacer:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._admitting = asyncio.Lock()
        self._period = Deadline(0)
        self._allowed_bytes = 0.0

    async def admit(self, size: int) -> None:
        async with self._admitting:
            if self._allowed_bytes <= 0:
                await asyncio.sleep(self._period.left_up_to(_PERIOD_SECONDS))
            if self._allowed_bytes <= 0 or self._period.passed():
                await self._begin_period()
            self._allowed_bytes -= size

    async def _begin_period(self) -> None:
        try:
            room = (await self._streams.allowance(self._connection.budget(0))).unused
        except (Unavailable, KvlogError):
            room = math.inf
        self._allowed_bytes = max(_LEAST_BYTES, room * _SHARE)
        self._period = Deadline(_UNLIMITED_SECONDS if room == math.inf else _PERIOD_SECONDS)
