"""What a request's handler knows of its connection."""

import asyncio
from typing import Any, TypeVar

import attrs

_T = TypeVar("_T")


class ClientGone(Exception):
    """Nobody is waiting for the answer."""


@attrs.define(eq=False)
class Client:
    host: str
    server_address: tuple[str, int]
    """Where this client is told to find the broker."""
    gone: bool = False
    steps: dict[tuple[str, int], int] = attrs.Factory(dict)
    """By topic and lane, where it fetches next if it passes only one of the holes there."""
    _awaited: asyncio.Future[Any] | None = None

    async def wait(self, future: asyncio.Future[_T]) -> _T:
        """The only place at which a handler is interrupted. `future` is then cancelled."""
        if self.gone:
            future.cancel()
        self._awaited = future
        try:
            return await future
        except asyncio.CancelledError:
            raise ClientGone from None

    def leave(self) -> None:
        self.gone = True
        if self._awaited:
            self._awaited.cancel()
