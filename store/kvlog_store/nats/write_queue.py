"""Lets the writers of one lane take turns. This is for fairness only: order and safety rest on
compare-and-set, so any of these hints may be lost.

Left to race, the writer nearest to the leader would win every time. So one that has lost, or that
sees others waiting, announces a ticket, and everybody waits for lower tickets. A ticket is the
lane's sequence when the writer arrived, so nobody who comes later can stay ahead of it.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

import msgspec

from kvlog_store.clock import steady
from kvlog_store.nats.lane import Lane
from kvlog_store.nats.retry import RetryBudget, Unavailable

_REPEAT_SECONDS = 0.25
# What the others lose, once, when a writer dies in the queue.
_EXPIRY_SECONDS = 1.0
_RECHECK_SECONDS = 0.05
_HOLD_SECONDS = 5.0

# A token, and its ticket or None for leaving.
_decode = msgspec.json.Decoder(tuple[str, int | None]).decode


class WriteQueue:
    def __init__(self, lane: Lane, subject: str) -> None:
        self._lane = lane
        self._connection = lane.streams.connection
        self._subject = subject
        self._tickets: dict[str, tuple[int, float]] = {}
        """By token, with the time at which each expires."""
        self._held: dict[str, tuple[int, asyncio.TimerHandle]] = {}
        """The tickets that outlast `joined`, each with the timer that ends that."""
        self._announcers: dict[str, asyncio.Task[None]] = {}
        self._someone_left = asyncio.Event()

    def hear(self, payload: bytes) -> None:
        try:
            token, ticket = _decode(payload)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return
        if ticket is None:
            self._leave(token)
        else:
            self._tickets[token] = ticket, steady() + _EXPIRY_SECONDS

    @contextlib.asynccontextmanager
    async def joined(self, token: str) -> AsyncIterator[int]:
        ticket = self._held[token][0] if token in self._held else self._lane.head.seq
        self._tickets[token] = ticket, math.inf
        try:
            yield ticket
        finally:
            if token not in self._held:
                await self.release(token)

    def hold(self, token: str, ticket: int) -> None:
        """Keep a place after `joined` has ended: until `release`, or for a few seconds."""
        if token in self._held:
            self._held[token][1].cancel()
        timer = asyncio.get_running_loop().call_later(
            _HOLD_SECONDS, lambda: self._connection.thread.spawn(self.release(token))
        )
        self._held[token] = ticket, timer

    async def release(self, token: str) -> None:
        if held := self._held.pop(token, None):
            held[1].cancel()
        self._leave(token)
        if (announcer := self._announcers.pop(token, None)) is not None:
            announcer.cancel()
            await self._connection.hint(self._subject, msgspec.json.encode((token, None)))

    def announce(self, token: str, ticket: int) -> None:
        async def repeat() -> None:
            while token in self._announcers:
                await self._connection.hint(self._subject, msgspec.json.encode((token, ticket)))
                await asyncio.sleep(_REPEAT_SECONDS)

        if token not in self._announcers:
            self._announcers[token] = self._connection.thread.spawn(repeat())

    async def wait(self, token: str, ticket: int, budget: RetryBudget) -> None:
        """The budget runs only while the lane stands still."""
        seq = self._lane.head.seq
        began = steady()
        while self._is_behind(token, ticket):
            self.announce(token, ticket)
            if self._lane.head.seq > seq:
                seq, began = self._lane.head.seq, steady()
                budget.progressed()
            if steady() - began > _EXPIRY_SECONDS + _REPEAT_SECONDS:
                budget.check(Unavailable(f"earlier writes to stream {self._lane.stream} are stuck"))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await self._someone_left.wait()

    def _is_behind(self, token: str, ticket: int) -> bool:
        now = steady()
        head = self._lane.head
        being_written = head.unfinished and now < self._lane.head_seen_at + _EXPIRY_SECONDS
        if being_written:
            return head.token != token
        self._tickets = {other: held for other, held in self._tickets.items() if held[1] > now}
        return any((held[0], other) < (ticket, token) for other, held in self._tickets.items())

    def _leave(self, token: str) -> None:
        self._tickets.pop(token, None)
        self._someone_left.set()
        self._someone_left = asyncio.Event()
