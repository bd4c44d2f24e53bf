"""JetStream's answers, and what its errors mean for kvlog. Pure functions, no I/O."""

import datetime
import math
from typing import Any

import msgspec

from kvlog_store.clock import to_us
from kvlog_store.errors import ConfigError, StoreError, StoreFullError
from kvlog_store.nats.retry import Deferred, NoStream, Unavailable

# The server's error codes, from its errors.json.
NO_PEERS = 10005
NO_MESSAGE = 10037
"""Also the answer to every failure to read one."""
NAME_IN_USE = 10058
NO_STREAM = 10059
WRONG_LAST_SEQUENCE = 10071
NOT_CLUSTERED = 10074
NO_JETSTREAM = 10039
NOT_REMOVED = (10043, 10057)
_STORE_FAILED = 10077
_SERVER_FULL = 10023
_MAX_BYTES_REQUIRED = 10113
# The account's limit, the server's, and no memory or storage for a new stream.
_NO_ROOM = (10002, _SERVER_FULL, 10028, 10047)
# Another publish to the subject is being replicated (two codes), or the stream's queue is full.
_DEFERRED = (10163, 10164, 10167)
# Not assigned to this server, not its leader, a Raft failure, and offline (two codes). Every
# error with the status 503 or 429 may pass too.
_MAY_PASS = (10007, 10009, 10041, 10118, 10194)
# The server's store has failed in creating, deleting, any use of, updating or purging a stream.
_STORE_FAULTS = (10049, 10050, 10051, 10069, 10110)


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
    """It is in the server's memory, so it is right even while files cannot be read."""

    first_seq: int = 0
    last_seq: int = 0
    messages: int = 0
    bytes: int = 0
    subjects: dict[str, int] = {}
    deleted: frozenset[int] = frozenset()
    """This and `subjects` are told only on request."""

    def first_from(self, seq: int) -> int | None:
        """The sequence of the first message at or after `seq`."""
        seq = max(seq, self.first_seq)
        while seq in self.deleted:
            seq += 1
        # `deleted` may leave out those after the last message.
        earlier = seq - self.first_seq - sum(self.first_seq <= gone < seq for gone in self.deleted)
        return seq if earlier < self.messages else None


class _Cluster(msgspec.Struct):
    leader: str = ""


class StreamInfo(msgspec.Struct):
    state: _State = msgspec.field(default_factory=_State)
    config: dict[str, Any] = {}
    cluster: _Cluster | None = None
    created: str = ""
    ts: str = ""

    @property
    def metadata(self) -> dict[str, str]:
        return self.config.get("metadata") or {}

    @property
    def never_syncs(self) -> bool:
        """Whether the stream's own settings overrule the server's `sync_interval`."""
        return self.config.get("persist_mode") == "async" or self.config.get("storage") == "memory"


class _Limits(msgspec.Struct):
    max_storage: int = -1
    storage_max_stream_bytes: int = -1


class _Tier(msgspec.Struct):
    storage: int = 0
    reserved_storage: int = 0
    limits: _Limits = msgspec.field(default_factory=_Limits)


class Allowance(msgspec.Struct):
    """An account's limits, in bytes of one replica."""

    unused: float
    unreserved: float
    of_a_stream: float


class Account(_Tier):
    error: _Error | None = None
    tiers: dict[str, _Tier] = {}

    def allowance(self, replicas: int) -> Allowance:
        # Use counts every replica, and a reservation one. An account's limit counts every replica,
        # and a tier's one.
        tier = self.tiers.get(f"R{replicas}", self)
        limit = _or_unlimited(tier.limits.max_storage) / (replicas if tier is self else 1)
        # nats-server 2.10 adds up the -1 of unlimited streams, without a sign.
        reserved = tier.reserved_storage if tier.reserved_storage < 2**63 else 0
        return Allowance(
            unused=limit - tier.storage / replicas,
            unreserved=limit - reserved,
            of_a_stream=_or_unlimited(tier.limits.storage_max_stream_bytes),
        )


def _or_unlimited(limit: int) -> float:
    return limit if limit > 0 else math.inf


class Answer(StreamInfo):
    error: _Error | None = None
    message: Stored | None = None
    seq: int = 0
    streams: list[str] | None = None
    total: int = 0


class ServerFullError(StoreFullError):
    """The server or the account has no room. It is raised without a wait."""

    stops_leaders = False
    """Whether a cluster's server is past its own limit. It leads no stream until it has room."""
    of_one_stream = False
    """Whether it is only the stream's own `max_bytes` that has been reached."""


class MaxBytesRequired(ConfigError):
    """The account takes no stream without a size."""


decode_answer = msgspec.json.Decoder(Answer).decode


def exception_for(failure: _Error, location: str, about: str, *, clustered: bool) -> Exception:
    problem = f"{about}: {failure.description} (NATS error {failure.err_code})"
    if failure.err_code == NO_STREAM:
        return NoStream(problem)
    if failure.err_code == _MAX_BYTES_REQUIRED:
        return MaxBytesRequired(f"{location}, {problem}")
    if failure.err_code == _STORE_FAILED and failure.description.startswith("maximum "):
        remedy = "remove messages, or raise the stream's max_bytes in NATS"
        full = ServerFullError(f"{location} is full: {problem}; {remedy}")
        full.of_one_stream = True
        return full
    if failure.err_code in _NO_ROOM:
        full = ServerFullError(f"{location} is full: {problem}")
        full.stops_leaders = clustered and failure.err_code == _SERVER_FULL
        return full
    if failure.err_code in _DEFERRED:
        return Deferred(problem)
    if failure.err_code in _MAY_PASS + _STORE_FAULTS or failure.code in (429, 503):
        return Unavailable(problem)
    return StoreError(f"{location}, {problem}")
