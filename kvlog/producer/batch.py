"""A batch is the messages that a sender accepts between two commits."""

import threading
from typing import TYPE_CHECKING

from kvlog_store.errors import KvlogError
from kvlog_store.format.frames import Frame

if TYPE_CHECKING:
    from kvlog.producer.futures import Receipt
    from kvlog.producer.sender import Sender

MESSAGE_OVERHEAD_BYTES = 48
"""What a message costs in a batch beyond its content, so that empty ones fill it too."""
MIXED = "mixed"
"""A batch's `key` once its messages have different ones. It equals no real key."""

Indexes = range | list[int]
Route = tuple[int, Indexes, bool]
"""A lane, the messages that go there, and whether they must share one frame."""


class PendingBatch:
    """It is open, then flying, then done."""

    # Slots, and no defaults on the class: with those, CPython does not speed up the accesses.
    __slots__ = (
        "contents",
        "count",
        "done",
        "due",
        "encoded",
        "error",
        "error_seen",
        "followers",
        "gate",
        "headers",
        "ids",
        "key",
        "keys",
        "lanes",
        "leader",
        "routes",
        "sender",
        "size",
        "timestamp_us",
        "transactions",
        "unsent",
    )  # fmt: skip

    def __init__(self, sender: "Sender", key: bytes | None) -> None:
        self.sender = sender
        self.count = self.size = 0
        self.contents: list[bytes] = []
        self.encoded: tuple[int, bytes] | None = None
        """A count, and that many of the first contents as `encode_small` gave them."""
        self.key: bytes | str | None = key
        self.keys: list[bytes | None] | None = None
        self.headers: dict[int, dict[str, str]] | None = None
        self.transactions: list[range] | None = None
        self.due = 0.0
        self.leader: int | None = None
        """The waiting thread that will see to storing it."""
        self.followers: list[Receipt[object]] | None = None

        self.ids: int | list[int] = 0
        self.timestamp_us = 0
        self.routes: list[Route] = []
        self.lanes: list[int] | None = None
        self.unsent: list[tuple[int, list[Frame]]] | None = None

        self.done = self.error_seen = False
        self.error: KvlogError | None = None
        self.gate = threading.Lock()
        """Held until the batch is done."""
        self.gate.acquire()

    def mix_keys(self) -> list[bytes | None]:
        if self.keys is None:
            self.keys, self.key = [self.key] * self.count, MIXED  # type: ignore[list-item]
        return self.keys

    def key_of(self, index: int) -> bytes | None:
        return self.key if self.keys is None else self.keys[index]  # type: ignore[return-value]

    def lane_of(self, index: int) -> int:
        if len(self.routes) == 1:
            return self.routes[0][0]
        if self.lanes is None:
            lanes = [0] * self.count
            for lane, indexes, _ in self.routes:
                for routed in indexes:
                    lanes[routed] = lane
            self.lanes = lanes
        return self.lanes[index]
