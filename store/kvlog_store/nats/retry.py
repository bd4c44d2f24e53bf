"""How long one call keeps trying."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline, steady
from kvlog_store.errors import StoreBusyError, StoreError

T = TypeVar("T")

_FIRST_TIMEOUT_SECONDS = 1.5
_LONGEST_TIMEOUT_SECONDS = 8.0
# However little time is left, a healthy cluster gets this long to answer.
_LEAST_TIMEOUT_SECONDS = 0.5


class Unavailable(Exception):
    """A request failed in a way that may pass. A write may still have taken effect."""


class NoStream(Unavailable):
    """A server that is starting may say this too, so it is believed only when it lasts."""


class NoResponders(Unavailable):
    """Nobody listens to the subject."""


class ServerOffline(Unavailable):
    """Too few servers are up to place a new stream."""


class Deferred(Unavailable):
    """The server dropped a publish without storing it or judging its condition."""


class RetryBudget:
    """How long one call may retry. Progress renews it, so it bounds a fault and not the work."""

    def __init__(
        self, seconds: float, location: str, before_retry: Callable[[float], None] = lambda _: None
    ) -> None:
        """`before_retry` gets the seconds since the last progress, and may raise."""
        self._before_retry = before_retry
        self._seconds = seconds
        self._location = location
        self.progressed()

    def progressed(self) -> None:
        self._deadline = Deadline(self._seconds)
        self._since = steady()
        self._only_no_stream = True
        self._backoff = Backoff(0.01, 0.25)

    def extend(self, seconds: float) -> None:
        """Leave out time that was spent behind other requests which succeeded."""
        self._since = min(steady(), self._since + seconds)
        self._deadline = Deadline(self._since + self._seconds - steady())

    def timeout(self) -> float:
        """For the next request. Silence is a dead leader or a slow link, so it grows slowly.

        It grows with time and not with failures, since concurrent requests share a budget.
        """
        grown = min(_FIRST_TIMEOUT_SECONDS + (steady() - self._since) / 4, _LONGEST_TIMEOUT_SECONDS)
        return max(_LEAST_TIMEOUT_SECONDS, self._deadline.left_up_to(grown))

    def check(self, fault: Unavailable) -> None:
        """Raise if the budget has run out."""
        self._before_retry(steady() - self._since)
        self._only_no_stream &= isinstance(fault, NoStream)
        if not self._deadline.passed():
            return
        kind = StoreError if self._only_no_stream else StoreBusyError
        raise kind(f"gave up on {self._location} after {self._seconds:g} s: {fault}") from fault

    async def pause(self, fault: Unavailable) -> None:
        """Wait before another try, or raise if there is to be none."""
        await asyncio.sleep(self._deadline.left_up_to(self._backoff.next()))
        self.check(fault)

    async def retry(self, step: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await step()
            except Unavailable as fault:
                await self.pause(fault)
