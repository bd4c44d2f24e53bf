"""Bounds the large requests and unsent responses of all connections together.

A large request waits for room before it is read, and one of many items before it is decoded for
good. A response cannot wait, so fetches shrink as unsent ones pile up. Past the limit, the
connections that have been blocked longest are closed.
"""

import asyncio
import collections
from typing import Protocol

from kvlog.kafka import limits
from kvlog.kafka.client import Client, ClientGone

_SHARE_OF_ROOM = 16


class RequestMemory:
    def __init__(self, total: int) -> None:
        self._free = total
        self._waiting: collections.deque[tuple[int, asyncio.Future[None]]] = collections.deque()

    @property
    def is_short(self) -> bool:
        return bool(self._waiting) or self._free <= 0

    def try_reserve(self, size: int) -> bool:
        """A small request always gets its bytes. Give them back with `release`."""
        if size > limits.SMALL_BYTES and self.is_short:
            return False
        self._free -= size
        return True

    async def wait_to_reserve(self, size: int, client: Client) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        try:
            await client.wait(granted)
        except ClientGone:
            self.release(0 if granted.cancelled() else size)
            raise

    def release(self, size: int) -> None:
        self._free += size
        while self._waiting and (self._free > 0 or self._waiting[0][1].cancelled()):
            wanted, granted = self._waiting.popleft()
            if not granted.cancelled():
                self._free -= wanted
                granted.set_result(None)


class Sending(Protocol):
    def unsent_bytes(self) -> int: ...

    def abort(self, reason: str) -> None:
        """It calls `drained`."""


class ResponseMemory:
    def __init__(self) -> None:
        self._blocked: dict[Sending, None] = {}
        """Oldest first."""
        self._unsent = 0

    def fetch_room(self) -> int:
        return (limits.ALL_RESPONSES_BYTES - self._unsent) // _SHARE_OF_ROOM

    def blocked(self, connection: Sending) -> None:
        self._blocked[connection] = None
        self.check()

    def drained(self, connection: Sending) -> None:
        if connection in self._blocked:
            del self._blocked[connection]
            self._unsent = self._unsent if self._blocked else 0

    def check(self) -> None:
        sizes = {connection: connection.unsent_bytes() for connection in self._blocked}
        self._unsent = sum(sizes.values())
        for connection in list(sizes)[:-1]:
            if self._unsent <= limits.ALL_RESPONSES_BYTES:
                break
            connection.abort("it does not read its responses, and the server needs their memory")
            self._unsent -= sizes[connection]
