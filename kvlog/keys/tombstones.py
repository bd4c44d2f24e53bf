"""Finds the tombstones that are old enough to go.

One may go only when no older message of its key is left, or that message would be the key's newest
again. So those go in one pass, and the tombstone in a later one, once each marker has had it. A
reader that began after the first of the two passes loses nothing by the second.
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
    sender_of,
    time_of,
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
        self.keys: set[bytes] = set()
        self.doomed: dict[int, set[int]] = collections.defaultdict(set)
        """The offsets in each lane that go now, even if they are their key's newest there."""
        self.own: dict[int, set[int]] = collections.defaultdict(set)
        """Those of them that are these tombstones."""
        self.waiting: set[bytes | None] = set()
        """The keys that still have older messages."""
        self.unfinished = False
        """Whether there were more than one pass takes."""
        self.held = False
        """Whether some were passed over for a marker."""

    def find(self, lanes: range, cutoff_us: int | None, ripe_us: float, frames: _Frames) -> None:
        """Those before `cutoff_us` lose their older messages, and those before `ripe_us` may go.

        `frames(lane, before_us)` gives a lane's frames, or only those before a time.
        """
        newest, doomed = self._newest(lanes, cutoff_us, frames), collections.defaultdict(set)
        for lane in lanes if newest else ():
            for frame in frames(lane, None if len(lanes) > 1 else cutoff_us):
                body = decode_body(frame)
                if body.audience is not None or newest.keys().isdisjoint(keys := keys_of(body)):
                    continue
                for index, offset in enumerate(offsets_of(frame, body)):
                    if (found := newest.get(keys[index])) is None:
                        continue
                    if found.lane != lane and order_of(frame, body, index) < found.order:
                        doomed[lane].add(offset)
                        self.waiting.add(keys[index])
                    elif found.lane == lane and offset < found.offset:
                        self.waiting.add(keys[index])
        for key, tombstone in newest.items():
            if key not in self.waiting and tombstone.order[0] < ripe_us:
                doomed[tombstone.lane].add(tombstone.offset)
                self.own[tombstone.lane].add(tombstone.offset)
        self.keys, self.doomed = {key for key in newest if key is not None}, doomed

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
                    if not deleted or key is None:
                        continue
                    if offset >= self._read_to[lane]:
                        self.held = True
                        continue
                    found = _Tombstone(order_of(frame, body, index), lane, offset)
                    if (known := newest.get(key)) is None:
                        if len(newest) >= _MOST_KEYS or key_bytes >= _MOST_KEY_BYTES:
                            self.unfinished = True
                            continue
                        key_bytes += len(key)
                    if known is None or known.lane == lane or known < found:
                        newest[key] = found
        return newest


def order_of(frame: Frame, body: Body, index: int) -> Order:
    """Where `read` puts a message among those of other lanes."""
    return time_of(frame.timestamp_us, body, index), sender_of(body, index), id_of(body, index)
