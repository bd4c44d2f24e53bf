"""Finds the tombstones that are old enough to go.

One may go only when no older message of its key is left, or that message would be the key's newest
again. Within a lane, files are rewritten oldest first, which sees to that. Older messages in other
lanes go in one pass, and their tombstone in the next. It also stays until each marker has had it.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kvlog_store.format.frames import (
    Body,
    ExtendedBody,
    Frame,
    decode_body,
    id_of,
    keys_of,
    offsets_of,
)

_MOST_KEYS = 100_000
_MOST_KEY_BYTES = 16 * 1024 * 1024

Order = tuple[int, str, int]
_Frames = Callable[[int, int | None], Iterable[Frame]]


class _Tombstone(NamedTuple):
    order: Order
    lane: int
    offset: int


class ExpiredTombstones:
    def __init__(self, read_to: Sequence[int]) -> None:
        """`read_to` has each lane's slowest marker."""
        self._read_to = read_to
        self.own: dict[int, set[int]] = collections.defaultdict(set)
        """Their offsets in each lane."""
        self.keys: set[bytes] = set()
        self.doomed: dict[int, set[int]] = collections.defaultdict(set)
        """The offsets in each lane that go now, even if they are their key's newest there."""
        self.unfinished = False
        """Whether some are left for another pass."""

    def find(self, lanes: range, cutoff_us: int | None, frames: _Frames) -> None:
        """`frames(lane, before_us)` gives a lane's frames, or only those before a time."""
        newest, doomed = self._newest(lanes, cutoff_us, frames), collections.defaultdict(set)
        waiting: set[bytes | None] = set()
        for lane in lanes if newest and len(lanes) > 1 else ():
            for frame in frames(lane, None):
                body = decode_body(frame)
                if body.audience is not None or newest.keys().isdisjoint(keys := keys_of(body)):
                    continue
                for index, offset in enumerate(offsets_of(frame, body)):
                    found = newest.get(keys[index])
                    if found and found.lane != lane and order_of(frame, body, index) < found.order:
                        doomed[lane].add(offset)
                        waiting.add(keys[index])
        for key, tombstone in newest.items():
            if key not in waiting:
                doomed[tombstone.lane].add(tombstone.offset)
                self.own[tombstone.lane].add(tombstone.offset)
        self.keys, self.doomed = {key for key in newest if key is not None}, doomed
        self.unfinished |= bool(waiting)

    def _newest(
        self, lanes: range, cutoff_us: int | None, frames: _Frames
    ) -> dict[bytes | None, _Tombstone]:
        newest: dict[bytes | None, _Tombstone] = {}
        key_bytes = 0
        for lane in lanes:
            for frame in frames(lane, cutoff_us):
                body = decode_body(frame) if frame.has_tombstones else None
                if not isinstance(body, ExtendedBody) or body.audience is not None:
                    continue
                rows = zip(
                    body.tombstones or (), keys_of(body), offsets_of(frame, body), strict=True
                )
                for index, (deleted, key, offset) in enumerate(rows):
                    if not deleted or key is None or offset >= self._read_to[lane]:
                        continue
                    found = _Tombstone(order_of(frame, body, index), lane, offset)
                    if (known := newest.get(key)) is None:
                        if len(newest) >= _MOST_KEYS or key_bytes >= _MOST_KEY_BYTES:
                            self.unfinished = True
                            continue
                        key_bytes += len(key)
                    if known is None or known.lane == lane or known < found:
                        newest[key] = found
                    self.unfinished |= known is not None and known.lane != lane
        return newest


def order_of(frame: Frame, body: Body, index: int) -> Order:
    """Where `read` puts a message among those of other lanes."""
    return frame.timestamp_us, body.sender, id_of(body, index)
