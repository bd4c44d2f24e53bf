"""Keeps room in a full server for the small writes that lead out of it: a marker's, a new start of
a lane, a change of options. Every publish of a record or of messages goes through here.

Rules:

- The reserve is a stream of padding. Whoever finds the server full deletes it, which needs no room
  and no stream's leader.
- Messages are published only while the reserve is whole, so they do not take the room that it left.
- It follows the size of the logs, so a small log has none. Other programs can take its room too. So
  retention and the deletion of a log do not depend on it.
"""

import asyncio
import contextlib

from nats.aio.msg import Msg

from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import nats_logger as logger
from kvlog_store.errors import KvlogError, StoreBusyError, StoreError
from kvlog_store.nats.answers import ServerFullError
from kvlog_store.nats.chain import HEADER_ROOM_BYTES
from kvlog_store.nats.layout import ReserveLayout
from kvlog_store.nats.pacer import Pacer
from kvlog_store.nats.retry import NoStream, RetryBudget, ServerOffline, Unavailable
from kvlog_store.nats.streams import Streams

_MIB = 1024 * 1024
_STEP_BYTES = _MIB // 4
_CHECK_SECONDS = 5.0
# How long messages wait for a reserve that cannot be checked, and then go without one.
_PATIENCE_SECONDS = 2.0
_WITHOUT_SECONDS = 30.0
# How long messages are refused without another try. A try at a cluster's limit costs elections.
_REFUSE_SECONDS = 1.0
_REFUSE_SECONDS_IN_CLUSTER = 15.0
# For this long after the server was full, a reserve that cannot be checked stops messages.
_STRICT_SECONDS = 60.0
# The servers of a cluster take this long to tell each other what an account has freed.
_ACCOUNTING_SECONDS = 3.0
_RETRY_SECONDS = 0.25


def _size_for(log_bytes: int) -> int:
    """It must exceed what can be in flight when the limit is reached."""
    size = min(log_bytes // 4, max(3 * _MIB, log_bytes // 64), 64 * _MIB)
    return size - size % _STEP_BYTES


class Reserve:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._layout = ReserveLayout(streams.connection.address.prefix)
        self._pacer = Pacer(streams)
        self._filling = asyncio.Lock()
        self._listening = False
        self._checked_bytes = 0
        self._check_due = self._refusing = self._strict = self._accounting = Deadline(0)
        self._next_rescue = self._without = Deadline(0)

    async def publish_record(
        self,
        subject: str,
        payload: bytes,
        after: int,
        budget: RetryBudget,
        headers: dict[str, str] | None = None,
    ) -> int | None:
        """As `Streams.publish`, for a write that may use the reserve's room."""
        released = False
        while True:
            try:
                return await self._streams.publish(subject, payload, after, budget, headers)
            except ServerFullError as full:
                if full.of_one_stream:
                    raise
                if not released:
                    released = True
                    await self._release(full, budget)
                elif self._accounting.passed():
                    raise
                else:
                    await asyncio.sleep(_RETRY_SECONDS)

    async def publish_messages(
        self,
        subject: str,
        payload: bytes,
        after: int,
        budget: RetryBudget,
        headers: dict[str, str],
        log_bytes: int,
    ) -> int | None:
        """As `Streams.publish`, for a write that must leave the reserve's room alone."""
        size = _size_for(log_bytes)
        if size and not self._refusing.passed():
            raise self._refusal()
        try:
            if size and self._is_unchecked(size):
                await self._check(size, budget)
            await self._admit(payload, budget)
            if size and not self._refusing.passed():
                raise self._refusal()
            return await self._streams.publish(subject, payload, after, budget, headers)
        except ServerFullError as full:
            if self._refusing.passed() and not full.of_one_stream:
                await self._release(full, budget)
            raise

    def note_freed(self) -> None:
        """This process has removed something, so there may be room again."""
        self._refusing = Deadline(0)
        self._await_accounting()

    def rescue(self) -> None:
        """For a cluster that has long had no leader for a stream. A full one does not say why."""
        if self._connection.clustered and self._next_rescue.passed():
            self._next_rescue = Deadline(_CHECK_SECONDS)
            self._refuse(0)
            self._connection.thread.spawn(self._delete(self._connection.budget(_CHECK_SECONDS)))

    def _is_unchecked(self, size: int) -> bool:
        due = size > self._checked_bytes or self._check_due.passed()
        return due and self._without.passed()

    async def _admit(self, payload: bytes, budget: RetryBudget) -> None:
        if self._connection.clustered:
            began = steady()
            await self._pacer.admit(len(payload))
            budget.extend(steady() - began)

    async def _check(self, size: int, budget: RetryBudget) -> None:
        async with self._filling:
            if not self._refusing.passed():
                raise self._refusal()
            if not self._is_unchecked(size):
                return
            if not self._listening:
                self._listening = True
                await self._connection.listen(self._layout.subject("released"), self._on_released)
            strict = not self._strict.passed()
            own = budget if strict else self._connection.budget(_PATIENCE_SECONDS)
            try:
                await own.retry(lambda: self._fill(size, own))
            except ServerFullError as full:
                await self._release(full, budget)
                raise
            except KvlogError as error:
                if strict and isinstance(error, StoreBusyError):
                    raise
                logger.debug("writing without a reserve: %s", error)
                self._without = Deadline(_WITHOUT_SECONDS)
            self._checked_bytes, self._check_due = size, Deadline(_CHECK_SECONDS)

    async def _fill(self, size: int, budget: RetryBudget) -> None:
        streams, layout = self._streams, self._layout
        padding = bytes(min(_STEP_BYTES, self._connection.max_payload - HEADER_ROOM_BYTES))
        try:
            state = (await streams.info(layout.stream, budget)).state
        except NoStream:
            try:
                await streams.create(layout.config(), self._connection.replicas, budget)
            except ServerOffline as error:
                raise StoreError(str(error)) from error  # lanes work with a server down
            state = (await streams.info(layout.stream, budget)).state
        seq = state.last_seq
        for _ in range(state.bytes, size, len(padding)):
            await self._admit(padding, budget)
            if not await streams.publish(layout.subject("padding"), padding, seq, budget):
                raise Unavailable("another producer is filling the reserve")
            seq += 1
            budget.progressed()

    async def _release(self, full: ServerFullError, budget: RetryBudget) -> None:
        seconds = _REFUSE_SECONDS_IN_CLUSTER if full.stops_leaders else _REFUSE_SECONDS
        self._refuse(seconds)
        await self._connection.hint(self._layout.subject("released"), b"%d" % seconds)
        await self._delete(budget)

    async def _delete(self, budget: RetryBudget) -> None:
        self._checked_bytes = 0
        with contextlib.suppress(KvlogError):
            if await budget.retry(lambda: self._streams.delete(self._layout.stream, budget)):
                self._await_accounting()

    async def _on_released(self, message: Msg) -> None:
        if message.data.isdigit():
            self._refuse(min(int(message.data[:9]), _REFUSE_SECONDS_IN_CLUSTER))
            self._await_accounting()

    def _refuse(self, seconds: float) -> None:
        self._checked_bytes = 0
        self._without = Deadline(0)
        self._refusing, self._strict = Deadline(seconds), Deadline(_STRICT_SECONDS)

    def _await_accounting(self) -> None:
        if self._connection.clustered:
            self._accounting = Deadline(_ACCOUNTING_SECONDS)

    def _refusal(self) -> ServerFullError:
        location = self._connection.address.location
        return ServerFullError(f"{location} is full: it had insufficient resources a moment ago")
