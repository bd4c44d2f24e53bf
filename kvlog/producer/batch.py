"""The messages that a sender accepts between two commits."""

import bisect
import operator
from typing import Any

import msgspec

from kvlog.validation import Details
from kvlog_store.errors import KvlogError
from kvlog_store.records import AppendRequest, AppendResult
from kvlog_store.threads import Flag

MESSAGE_OVERHEAD_BYTES = 48
"""What a message costs in a batch beyond its content, so that empty ones fill it too."""
MIXED = "mixed"
"""A batch's `key` once its messages have different ones. It equals no real key."""

Indexes = range | list[int]


class Request(msgspec.Struct, eq=False):
    """One call that adds many messages, perhaps over several batches.

    Once one of them has failed, those in later batches are not stored. So each lane holds a prefix.
    """

    thread: int
    atomic: bool = False
    """Whether its messages must share one frame."""
    counts: bool = True
    """Whether its error says how many were stored."""
    stored: int = 0
    """How many of its first messages are confirmed."""
    counted_to: int = -1
    """The id of the last run of messages in that count, so that none is counted twice."""
    error: KvlogError | None = None
    failed_in: "PendingBatch | None" = None

    def count(self, first_id: int, confirmed: int) -> None:
        if first_id > self.counted_to:
            self.stored, self.counted_to = self.stored + confirmed, first_id


Caller = int | Request
"""Who added a message: a thread, or a request that names its thread."""


class PendingBatch(msgspec.Struct, eq=False):
    """It is open, then in flight, then done. A Struct, since that is the fastest object to make."""

    sender: Any
    key: bytes | str | None
    caller: Caller | None = None
    """That of the last message."""
    callers: list[tuple[int, Caller]] = []
    """The index at which each run of one caller's messages begins."""
    contents: list[bytes] = []
    count: int = 0
    size: int = 0
    encoded: tuple[int, bytes] | None = None
    """A count, and that many of the first contents as `encode_small` gave them."""
    keys: list[bytes | None] | None = None
    details: dict[int, Details] | None = None
    has_requests: bool = False
    due: float = 0.0
    leader: int | None = None
    """The waiting thread that will see to storing it."""
    finished: Flag | None = None
    followers: list[Any] | None = None
    """Its futures that have callbacks or waiters."""
    abandoned: list[Any] | None = None
    """Its futures that nobody will look at."""

    first_id: int = 0
    timestamp_us: int = 0
    framed: list[list[Indexes]] | None = None
    """For each request to the store, the messages in each of its frames."""
    requests: list[AppendRequest] | None = None
    results: list[AppendResult] | None = None

    done: bool = False
    error: KvlogError | None = None
    """The first, if any message failed."""
    places: dict[int, tuple[int, int]] | None = None
    unseen: dict[int, Any] | None = None

    def mix_keys(self) -> list[bytes | None]:
        if self.keys is None:
            self.keys, self.key = [self.key] * self.count, MIXED  # type: ignore[list-item]
        return self.keys

    def key_of(self, index: int) -> bytes | None:
        return self.key if self.keys is None else self.keys[index]  # type: ignore[return-value]

    def runs(self) -> list[tuple[Caller, range]]:
        ends = [start for start, _ in self.callers[1:]] + [self.count]
        pairs = zip(self.callers, ends, strict=False)
        return [(caller, range(start, end)) for (start, caller), end in pairs]

    def caller_of(self, index: int) -> Caller:
        return self.callers[bisect.bisect(self.callers, index, key=operator.itemgetter(0)) - 1][1]

    def place_of(self, index: int) -> tuple[int, int] | None:
        """Once it is done: a message's lane and offset, or None if the message failed."""
        if self.places is None:
            framed, results = self.framed or [], self.results or []
            if self.error is None and len(framed) == 1 and framed[0] == [range(self.count)]:
                return self.requests[0].lane, results[0].offsets[0] + index  # type: ignore[index]
            places = {}
            for request, frames, result in zip(self.requests or (), framed, results, strict=False):
                for indexes, first in zip(frames, result.offsets, strict=False):
                    places.update({at: (request.lane, first + n) for n, at in enumerate(indexes)})
            self.places = places
        return self.places.get(index)

    def error_of(self, index: int) -> KvlogError | None:
        if self.error is None or self.place_of(index):
            return None
        for frames, result in zip(self.framed or (), self.results or (), strict=False):
            if result.error and any(index in indexes for indexes in frames):
                return result.error
        return self.error


def thread_of(caller: Caller) -> int:
    return caller if isinstance(caller, int) else caller.thread
