"""The JetStream requests that kvlog makes. Each is sent once; callers decide on retries.

Reads go to the stream's leader. Consumers are not used: they stall long after a failover, and pass
over purged messages in silence. Direct gets are not used: any replica may answer, however stale.
"""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from kvlog_store.clock import to_us
from kvlog_store.errors import ConfigError, StoreError
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.retry import NoStream, RetryBudget, Unavailable

# The server's error codes, from its errors.json.
_NO_PEERS = 10005
_NO_MESSAGE = 10037
_NAME_IN_USE = 10058
_NO_STREAM = 10059
_WRONG_LAST_SEQUENCE = 10071
_NOT_CLUSTERED = 10074
_NOT_LEADER = 10009
_OFFLINE = 10118
_NO_JETSTREAM = 10039
_NO_ROOM = (10002, 10023, 10028, 10047)

# Bounds the answers that wait for this client, which the server cuts off at 64 MiB.
_CONCURRENT_READS = 32


class Stored(msgspec.Struct, gc=False):
    """A message in a stream."""

    subject: str
    seq: int
    time: str
    hdrs: bytes = b""
    data: bytes = b""

    @property
    def time_us(self) -> int:
        return to_us(datetime.datetime.fromisoformat(self.time))


class _Error(msgspec.Struct):
    code: int = 0
    err_code: int = 0
    description: str = ""


class _State(msgspec.Struct):
    last_seq: int = 0


class _Cluster(msgspec.Struct):
    leader: str = ""


class _Answer(msgspec.Struct):
    error: _Error | None = None
    message: Stored | None = None
    seq: int = 0
    state: _State = msgspec.field(default_factory=_State)
    cluster: _Cluster | None = None
    ts: str = ""


class TooFewServers(ConfigError):
    """The cluster cannot hold that many replicas."""

    clustered = True


_decode = msgspec.json.Decoder(_Answer).decode


class Streams:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._has_worked = False
        self._read_slots = asyncio.Semaphore(_CONCURRENT_READS)

    @contextlib.asynccontextmanager
    async def large_read(self, budget: RetryBudget) -> AsyncIterator[None]:
        """Surrounds a request whose answer may be large."""
        try:
            async with asyncio.timeout(budget.timeout()):
                await self._read_slots.acquire()
        except TimeoutError:
            raise Unavailable("earlier reads have had no answer") from None
        try:
            yield
        finally:
            self._read_slots.release()

    async def create(self, config: dict[str, Any], replicas: int, budget: RetryBudget) -> None:
        """Does nothing if a stream of that name exists."""
        name = config["name"]
        config = {**config, "storage": "file", "num_replicas": replicas}
        expected = (_NAME_IN_USE, _NOT_CLUSTERED, _NO_PEERS)
        error = (await self._call("CREATE", name, config, budget, *expected)).error
        if error is None or error.err_code == _NAME_IN_USE:
            return
        problem = f"cannot place {replicas} replicas of stream {name}: {error.description}"
        if "offline" in error.description:
            raise Unavailable(problem)
        refusal = TooFewServers(f"{problem}; replicas= in the URL sets their number")
        refusal.clustered = error.err_code != _NOT_CLUSTERED
        raise refusal

    async def delete(self, stream: str, budget: RetryBudget) -> None:
        await self._call("DELETE", stream, None, budget, _NO_STREAM)

    async def last_seq(self, stream: str, budget: RetryBudget) -> int:
        return (await self._info(stream, budget)).state.last_seq

    async def now_us(self, stream: str, budget: RetryBudget) -> int:
        """By the clock that stamps the stream's messages."""
        return to_us(datetime.datetime.fromisoformat((await self._info(stream, budget)).ts))

    async def last(self, stream: str, subject: str, budget: RetryBudget) -> Stored | None:
        request = {"last_by_subj": subject}
        return (await self._call("MSG.GET", stream, request, budget, _NO_MESSAGE)).message

    async def next(self, stream: str, subject: str, seq: int, budget: RetryBudget) -> Stored | None:
        """The first message at or after `seq`."""
        request = {"next_by_subj": subject, "seq": seq}
        return (await self._call("MSG.GET", stream, request, budget, _NO_MESSAGE)).message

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
        raw = await self.connection.request(subject, payload, budget.timeout(), headers)
        answer = self._checked(raw, subject, (_WRONG_LAST_SEQUENCE,))
        return None if answer.error else answer.seq

    async def purge_before(self, stream: str, seq: int, budget: RetryBudget) -> None:
        # The server takes a sequence of 0 or 1 to mean everything.
        if seq > 1:
            await self._call("PURGE", stream, {"seq": seq}, budget)

    async def remove(self, stream: str, seq: int, budget: RetryBudget) -> None:
        await self._call("MSG.DELETE", stream, {"seq": seq, "no_erase": True}, budget)

    async def _info(self, stream: str, budget: RetryBudget) -> _Answer:
        answer = await self._call("INFO", stream, None, budget)
        # While there is no leader, any replica answers this request.
        if answer.cluster is not None and not answer.cluster.leader:
            raise Unavailable(f"stream {stream} has no leader")
        return answer

    async def _call(
        self, verb: str, stream: str, request: object, budget: RetryBudget, *expected: int
    ) -> _Answer:
        payload = b"" if request is None else msgspec.json.encode(request)
        raw = await self.connection.request(
            f"$JS.API.STREAM.{verb}.{stream}", payload, budget.timeout()
        )
        return self._checked(raw, f"stream {stream}", expected)

    def _checked(self, raw: bytes, about: str, expected: tuple[int, ...]) -> _Answer:
        location = self.connection.address.location
        try:
            answer = _decode(raw)
        except msgspec.DecodeError as error:
            raise StoreError(f"{location}, {about}: the answer is not JetStream's") from error
        failure = answer.error
        if failure is None or failure.err_code in expected:
            self._has_worked = True
            return answer
        problem = f"{about}: {failure.description} (NATS error {failure.err_code})"
        if failure.err_code == _NO_STREAM:
            raise NoStream(problem)
        # A server that is shutting down says this too.
        if failure.err_code == _NO_JETSTREAM and not self._has_worked:
            raise ConfigError(f"{location}: {failure.description}")
        if failure.err_code in (_NOT_LEADER, _OFFLINE) or (
            failure.code == 503 and failure.err_code not in _NO_ROOM
        ):
            raise Unavailable(problem)
        raise StoreError(f"{location}, {problem}")
