"""A parcel is the messages that a sender accepts between two commits."""

import threading
from typing import TYPE_CHECKING

from kvlog_store.errors import KvlogError
from kvlog_store.frames import Frame

if TYPE_CHECKING:
    from kvlog.sending.receipts import Receipt
    from kvlog.sending.sender import Sender

MESSAGE_OVERHEAD_BYTES = 48
"""What a message costs in a parcel beyond its content, so that empty ones fill it too."""
MIXED = "mixed"
"""A parcel's `key` once its messages have different ones. It equals no real key."""

Indexes = range | list[int]
Route = tuple[int, Indexes, bool]
"""A lane, the messages that go there, and whether they must share one frame."""


class Parcel:
    """It is open, then flying, then done. The defaults below keep making one cheap."""

    count = 0
    size = 0
    keys: list[bytes | None] | None = None
    headers: dict[int, dict[str, str]] | None = None
    transactions: list[range] | None = None
    due = 0.0
    captain: int | None = None
    """The waiting thread that will see to storing it."""
    followers: "list[Receipt[object]] | None" = None

    ids: int | list[int] = 0
    timestamp_us = 0
    routes: list[Route]
    lanes: list[int] | None = None
    unsent: list[tuple[int, list[Frame]]] | None = None

    done = False
    error: KvlogError | None = None
    error_seen = False

    def __init__(self, sender: "Sender", key: bytes | None) -> None:
        self.sender = sender
        self.key: bytes | str | None = key
        self.contents: list[bytes] = []
        self.gate = threading.Lock()
        """Held until the parcel is done."""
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
