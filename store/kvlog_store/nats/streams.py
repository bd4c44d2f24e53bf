"""The JetStream requests that kvlog makes. Each is sent once; callers decide on retries.

Reads go to the stream's leader. Consumers are not used: they stall long after a failover, and pass
over purged messages in silence. Direct gets are not used: any replica may answer, however stale.

The server says "no message found" also when it fails to read one. So a message counts as missing
only if the stream's state agrees.
"""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from kvlog_store.clock import steady, to_us
from kvlog_store.errors import ConfigError, StoreError
from kvlog_store.nats.answers import (
    NAME_IN_USE,
    NO_JETSTREAM,
    NO_MESSAGE,
    NO_PEERS,
    NO_STREAM,
    NOT_CLUSTERED,
    NOT_REMOVED,
    WRONG_LAST_SEQUENCE,
    Account,
    Allowance,
    Answer,
    ServerFullError,
    Stored,
    StreamInfo,
    decode_answer,
    exception_for,
)
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.retry import RetryBudget, ServerOffline, Unavailable
from kvlog_store.nats.syncing import Syncing

# Bounds the answers that wait for this client, which the server cuts off at 64 MiB.
_CONCURRENT_READS = 32
# These bound what waits in the socket before a ping or a lease's renewal, to about 3 MiB.
_LARGE_WRITE_BYTES = 2 * 1024 * 1024
_CONCURRENT_SMALL_WRITES = 64
_SMALL_BYTES = 16 * 1024
_MORE_THAN_ANY_STREAM_HOLDS = 2**53


class TooFewServers(ConfigError):
    """The cluster cannot hold that many replicas."""

    clustered = True


class _Slots:
    """Bounds the requests in flight. Waiting costs budget only while none of them is answered."""

    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()
        self._releases = 0
        self._answered_at = 0.0

    @contextlib.asynccontextmanager
    async def taken(self, budget: RetryBudget, count: int = 1) -> AsyncIterator[None]:
        """In the order of arrival, so that small requests cannot starve a large one."""
        count, began = min(count, self._count), steady()
        releases = self._releases
        async with self._first_in_line:
            while self._free < count:
                self._freed.clear()
                await self._freed.wait()
            self._free -= count
        try:
            waited = self._releases != releases
            if waited and self._answered_at > began:
                budget.extend(self._answered_at - began)
            elif waited:
                budget.check(Unavailable("earlier requests have had no answer"))
            yield
            self._answered_at = steady()
        finally:
            self._free += count
            self._releases += 1
            self._freed.set()


class Streams:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.syncing = Syncing(connection)
        self._has_worked = False
        self.lane_reads = _Slots(_CONCURRENT_READS)
        self._large_writes = _Slots(_LARGE_WRITE_BYTES)
        self._small_writes = _Slots(_CONCURRENT_SMALL_WRITES)

    async def create(self, config: dict[str, Any], replicas: int, budget: RetryBudget) -> None:
        """Does nothing if a stream of that name exists."""
        name = config["name"]
        config = {**config, "storage": "file", "num_replicas": replicas}
        expected = (NAME_IN_USE, NOT_CLUSTERED, NO_PEERS)
        error = (await self._call("CREATE", name, config, budget, *expected)).error
        if error is None or error.err_code == NAME_IN_USE:
            return
        problem = f"cannot place {replicas} replicas of stream {name}: {error.description}"
        if "offline" in error.description:
            raise ServerOffline(problem)
        if "max_bytes" in config and "insufficient storage" in error.description:
            raise ServerFullError(f"{self.connection.address.location} is full: {problem}")
        refusal = TooFewServers(f"{problem}; replicas= in the URL sets their number")
        refusal.clustered = error.err_code != NOT_CLUSTERED
        raise refusal

    async def delete(self, stream: str, budget: RetryBudget) -> bool:
        """Whether there was such a stream."""
        return (await self._call("DELETE", stream, None, budget, NO_STREAM)).error is None

    async def allowance(self, budget: RetryBudget) -> Allowance:
        """For the streams that this process creates."""
        raw = await self.connection.request("$JS.API.INFO", b"", budget.timeout())
        try:
            account = msgspec.json.decode(raw, type=Account)
        except msgspec.DecodeError as error:
            raise Unavailable("the account's limits cannot be read") from error
        if account.error is not None:
            raise Unavailable(account.error.description)
        return account.allowance(self.connection.replicas)

    async def names(self, subjects: str, budget: RetryBudget) -> list[str]:
        """Of the streams that take any of these subjects. No stream's leader is needed."""
        names: list[str] = []
        while True:
            request = {"subject": subjects, "offset": len(names)}
            answer = await self._call("NAMES", "", request, budget)
            names += answer.streams or []
            if not answer.streams or len(names) >= answer.total:
                return names

    async def info(
        self, stream: str, budget: RetryBudget, *, stale: bool = False, **details: object
    ) -> Answer:
        answer = await self._call("INFO", stream, details or None, budget)
        # While there is no leader, any replica answers this request.
        if answer.cluster is not None and not answer.cluster.leader and not stale:
            raise Unavailable(f"stream {stream} has no leader")
        return answer

    async def annotate(self, old: StreamInfo, key: str, value: str, budget: RetryBudget) -> None:
        """Set an item of the stream's metadata. That needs no room, but has no compare-and-set."""
        config = {**old.config, "metadata": {**old.metadata, key: value}}
        await self._call("UPDATE", config["name"], config, budget)

    async def catch_up(self, stream: str, budget: RetryBudget) -> None:
        """Return once the leader has a quorum, and has applied all that was confirmed before.

        A purge that keeps everything goes through the stream's Raft log, and needs no room.
        """
        if self.connection.clustered:
            request = {"keep": _MORE_THAN_ANY_STREAM_HOLDS}
            await budget.retry(lambda: self._call("PURGE", stream, request, budget))

    async def now_us(self, stream: str, budget: RetryBudget) -> int:
        """By the clock that stamps the stream's messages."""
        return to_us(datetime.datetime.fromisoformat((await self.info(stream, budget)).ts))

    async def subjects(self, stream: str, wanted: str, budget: RetryBudget) -> list[str]:
        """Those that match `wanted` and have a message."""
        found: list[str] = []
        while True:
            answer = await self.info(stream, budget, subjects_filter=wanted, offset=len(found))
            found += answer.state.subjects
            if not answer.state.subjects or len(found) >= answer.total:
                return found

    async def last(self, stream: str, subject: str, budget: RetryBudget) -> Stored | None:
        stored = await self._get(stream, budget, last_by_subj=subject)
        if stored is None and await self.subjects(stream, subject, budget):
            return await self._get_listed(stream, budget, last_by_subj=subject)
        return stored

    async def first_from(self, stream: str, seq: int, budget: RetryBudget) -> Stored | None:
        """The first message at or after `seq`, in a stream from whose middle few are deleted."""
        if (stored := await self._get(stream, budget, seq=seq)) is not None:
            return stored
        listed = (await self.info(stream, budget, deleted_details=True)).state.first_from(seq)
        return None if listed is None else await self._get_listed(stream, budget, seq=listed)

    async def search(self, stream: str, seq: int, budget: RetryBudget) -> Stored | None:
        """As `first_from`, in any stream, but None may be a failure to read.

        Unless the stream begins before `seq`, the server may also pass over a file that fails.
        """
        return await self._get(stream, budget, seq=seq, next_by_subj=">")

    async def publish(
        self,
        subject: str,
        payload: bytes,
        after: int,
        budget: RetryBudget,
        headers: dict[str, str] | None = None,
    ) -> int | None:
        """Store a message if the subject's last sequence is `after`, and return its own."""
        headers = {"Nats-Expected-Last-Subject-Sequence": str(after), **(headers or {})}
        large = len(payload) > _SMALL_BYTES
        slots, count = (self._large_writes, len(payload)) if large else (self._small_writes, 1)
        async with slots.taken(budget, count):
            raw = await self.connection.request(subject, payload, budget.timeout(), headers)
        answer = self._checked(raw, subject, (WRONG_LAST_SEQUENCE,))
        return None if answer.error else answer.seq

    async def purge_before(self, stream: str, seq: int, budget: RetryBudget) -> None:
        # The server takes a sequence of 0 or 1 to mean everything.
        if seq > 1:
            await self._call("PURGE", stream, {"seq": seq}, budget)

    async def purge_subject(
        self, stream: str, subject: str, seq: int | None, budget: RetryBudget
    ) -> None:
        """Remove the subject's messages up to `seq`, or all."""
        bound = {} if seq is None else {"seq": seq + 1}
        await self._call("PURGE", stream, {"filter": subject, **bound}, budget)

    async def remove(self, stream: str, seq: int, budget: RetryBudget) -> None:
        await self._call("MSG.DELETE", stream, {"seq": seq, "no_erase": True}, budget, *NOT_REMOVED)

    async def _get(self, stream: str, budget: RetryBudget, **request: object) -> Stored | None:
        return (await self._call("MSG.GET", stream, request, budget, NO_MESSAGE)).message

    async def _get_listed(self, stream: str, budget: RetryBudget, **request: object) -> Stored:
        if (stored := await self._get(stream, budget, **request)) is None:
            raise Unavailable(f"the server cannot read a message that stream {stream} has")
        return stored

    async def _call(
        self, verb: str, stream: str, request: object, budget: RetryBudget, *expected: int
    ) -> Answer:
        payload = b"" if request is None else msgspec.json.encode(request)
        subject = f"$JS.API.STREAM.{verb}.{stream}".removesuffix(".")
        raw = await self.connection.request(subject, payload, budget.timeout())
        return self._checked(raw, f"stream {stream}", expected)

    def _checked(self, raw: bytes, about: str, expected: tuple[int, ...]) -> Answer:
        location = self.connection.address.location
        try:
            answer = decode_answer(raw)
        except msgspec.DecodeError as error:
            raise StoreError(f"{location}, {about}: the answer is not JetStream's") from error
        failure = answer.error
        if failure is None or failure.err_code in expected:
            self._has_worked = True
            return answer
        # A server that is shutting down says this too.
        if failure.err_code == NO_JETSTREAM and not self._has_worked:
            raise ConfigError(f"{location}: {failure.description}")
        raise exception_for(failure, location, about, clustered=self.connection.clustered)
