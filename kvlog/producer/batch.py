"""The messages that a sender accepts between two commits."""

import bisect
import operator
from typing import TYPE_CHECKING, Any

from kvlog.validation import Details
from kvlog_readers.messages import Message
from kvlog_store.errors import KvlogError
from kvlog_store.protocol import AppendRequest, AppendResult
from kvlog_store.threads import Flag

MESSAGE_OVERHEAD_BYTES = 48
"""What a message costs in a batch beyond its content, so that empty ones fill it too."""
MIXED = "mixed"
"""A batch's `key` once its messages have different ones. It equals no real key."""

Indexes = range | list[int]
Refusal = KvlogError | Message[Any] | int
"""Why a message is not stored. A repeat has the first message, or its index in the same batch."""


class Request:
    """One call that adds many messages, perhaps over several batches.

    Once one of them has failed, those in later batches are not stored. So each lane holds a prefix.
    """

    __slots__ = (
        "accepted",
        "atomic",
        "counted_to",
        "counts",
        "error",
        "failed_in",
        "first",
        "last",
        "stored",
        "thread",
    )

    def __init__(self, thread: int, *, atomic: bool = False, counts: bool = True) -> None:
        self.thread = thread
        self.atomic = atomic
        """Whether its messages must share one frame."""
        self.counts = counts
        """Whether its error says how many were stored."""
        self.accepted = 0
        self.first = 0
        """Where in its batch the messages start that were last accepted together."""
        self.last: PendingBatch | None = None
        """The batch of the last message that was accepted, until the call returns."""
        self.stored = 0
        """How many of its first messages are confirmed."""
        self.counted_to = -1
        """The id of the last run of messages in that count, so that none is counted twice."""
        self.error: KvlogError | None = None
        self.failed_in: PendingBatch | None = None

    def count(self, first_id: int, confirmed: int) -> None:
        if first_id > self.counted_to:
            self.stored, self.counted_to = self.stored + confirmed, first_id


Caller = int | Request
"""Who added a message: a thread, or a request that names its thread."""


class PendingBatch:
    """It is open, then in flight, then written if it needs a sync, and then done."""

    __slots__ = (
        "caller",
        "callers",
        "contents",
        "count",
        "details",
        "done",
        "due",
        "encoded",
        "error",
        "finished",
        "first_id",
        "followers",
        "framed",
        "has_requests",
        "is_written",
        "key",
        "keys",
        "leader",
        "places",
        "refused",
        "requests",
        "results",
        "sender",
        "size",
        "timestamp_us",
        "unseen",
    )  # fmt: skip

    def __init__(self, sender: Any, key: bytes | None, caller: Caller) -> None:
        self.sender = sender
        self.key: bytes | str | None = key
        self.caller = caller
        """That of the last message."""
        self.callers = [(0, caller)]
        """The index at which each run of one caller's messages begins."""
        self.has_requests = type(caller) is Request
        self.contents: list[bytes] = []
        self.count = self.size = 0
        self.encoded: tuple[int, bytes] | None = None
        """A count, and that many of the first contents as `encode_small` gave them."""
        self.keys: list[bytes | None] | None = None
        self.details: dict[int, Details] | None = None
        self.due = 0.0
        self.leader: int | None = None
        """The waiting thread that will see to storing it."""
        self.finished: Flag | None = None
        self.followers: list[Any] | None = None
        """Its futures that have callbacks or waiters."""
        self.requests: list[AppendRequest] | None = None
        self.results: list[AppendResult] | None = None
        self.places: dict[int, tuple[int, int]] | None = None
        self.refused: dict[int, Refusal] | None = None
        """The messages that their conditions kept out. None if no message has a condition."""
        self.first_id = self.timestamp_us = 0
        self.framed: list[list[Indexes]] = []
        """For each of `requests`, the messages in each of its frames."""
        self.unseen: dict[int, Any] | None = None
        """It is set together with `error`."""
        self.is_written = self.done = False
        self.error: KvlogError | None = None
        """The first, if any message failed. A conflict is no such failure."""

    def mix_keys(self) -> list[bytes | None]:
        if self.keys is None:
            self.keys, self.key = [self.key] * self.count, MIXED  # type: ignore[list-item]
        return self.keys

    def fail(self, error: KvlogError) -> None:
        """None of its messages is confirmed, whatever has been written."""
        self.results, self.places, self.refused, self.error = [], None, None, error

    def key_of(self, index: int) -> bytes | None:
        return self.key if self.keys is None else self.keys[index]  # type: ignore[return-value]

    def runs(self) -> list[tuple[Caller, range]]:
        runs, end = [], self.count
        for start, caller in reversed(self.callers):
            if start < end:
                runs.append((caller, range(start, end)))
            end = start
        return runs[::-1]

    def caller_of(self, index: int) -> Caller:
        return self.callers[bisect.bisect(self.callers, index, key=operator.itemgetter(0)) - 1][1]

    def place_of(self, index: int) -> tuple[int, int] | None:
        """Once it is done: a message's lane and offset, or None if the message failed."""
        requests, results = self.requests, self.results
        if not (requests and results):
            return None
        if self.error is None and not self.refused and len(self.framed[0][0]) == self.count:
            return requests[0].lane, results[0].offsets[0] + index
        if self.places is None:
            places = {}
            for request, frames, result in zip(requests, self.framed, results, strict=True):
                for indexes, first in zip(frames, result.offsets, strict=False):
                    for offset, at in enumerate(indexes, first):
                        places[at] = request.lane, offset
            self.places = places
        return self.places.get(index)

    def has_failed(self, index: int) -> bool:
        return not (self.place_of(index) or (self.refused and index in self.refused))

    def error_of(self, index: int) -> KvlogError | None:
        if self.refused and (refusal := self.refused.get(index)) is not None:
            return refusal if isinstance(refusal, KvlogError) else None
        if self.error is None or self.place_of(index):
            return None
        for number, result in enumerate(self.results or ()):
            if result.error and any(index in indexes for indexes in self.framed[number]):
                return result.error
        return self.error


class BatchPointer:
    """A place in a batch. Compiled code can reach the fields of a future through this base."""

    __slots__ = ("batch", "index", "message")
    if TYPE_CHECKING:
        batch: PendingBatch
        index: int
        message: Message[Any] | None


def thread_of(caller: Caller) -> int:
    return caller if isinstance(caller, int) else caller.thread
