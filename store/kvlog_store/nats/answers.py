"""JetStream's answers, and what its errors mean for kvlog. Pure functions, no I/O."""

import datetime
from typing import Any

import msgspec

from kvlog_store.clock import to_us
from kvlog_store.errors import StoreBusyError, StoreError
from kvlog_store.nats.retry import Deferred, NoStream, Unavailable

# The server's error codes, from its errors.json.
NO_PEERS = 10005
NO_MESSAGE = 10037
NAME_IN_USE = 10058
NO_STREAM = 10059
WRONG_LAST_SEQUENCE = 10071
NOT_CLUSTERED = 10074
NO_JETSTREAM = 10039
NOT_REMOVED = (10043, 10057)
_STORE_FAILED = 10077
_SERVER_FULL = 10023
# The account's limit, the server's, and no memory or storage for a new stream.
_NO_ROOM = (10002, _SERVER_FULL, 10028, 10047)
# Another publish to the subject is being replicated (two codes), or the stream's queue is full.
_DEFERRED = (10163, 10164, 10167)
# Not assigned to this server, not its leader, a Raft failure, and offline (two codes). Every
# error with the status 503 or 429 may pass too.
_MAY_PASS = (10007, 10009, 10041, 10118, 10194)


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
    bytes: int = 0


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


class _Tier(msgspec.Struct):
    storage: int = 0
    limits: _Limits = msgspec.field(default_factory=_Limits)


class Account(_Tier):
    error: _Error | None = None
    tiers: dict[str, _Tier] = {}


class Answer(StreamInfo):
    error: _Error | None = None
    message: Stored | None = None
    seq: int = 0
    streams: list[str] | None = None
    total: int = 0


class ServerFullError(StoreBusyError):
    """The server or the account has no room. It is raised without a wait."""

    stops_leaders = False
    """Whether a cluster's server is past its own limit. It leads no stream until it has room."""


decode_answer = msgspec.json.Decoder(Answer).decode


def exception_for(failure: _Error, location: str, about: str, *, clustered: bool) -> Exception:
    problem = f"{about}: {failure.description} (NATS error {failure.err_code})"
    if failure.err_code == NO_STREAM:
        return NoStream(problem)
    if failure.err_code in _NO_ROOM or (
        failure.err_code == _STORE_FAILED and failure.description.startswith("maximum ")
    ):
        full = ServerFullError(f"{location} is full: {problem}")
        full.stops_leaders = clustered and failure.err_code == _SERVER_FULL
        return full
    if failure.err_code in _DEFERRED:
        return Deferred(problem)
    if failure.err_code in _MAY_PASS or failure.code in (429, 503):
        return Unavailable(problem)
    return StoreError(f"{location}, {problem}")
