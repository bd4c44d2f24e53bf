"""Finds the tombstones that are old enough to go.

One may go only when no older message of its key is left, or that message would be the key's newest
again. So those go in one pass, and the tombstone in a later one, once each marker has had it. A
reader that began after the first of the two passes loses nothing by the second.

A Kafka client's partitions stand by themselves: its tombstone takes no message of another lane, and
no tombstone takes its message in another partition. Those then stay, and so the tombstone does too.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kvlog.kafka_traces import is_kafka_sender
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
from kvlog_store.records import StoredOptions

_MOST_KEYS = 100_000
_MOST_KEY_BYTES = 16 * 1024 * 1024

Order = tuple[int, str, int]
_Frames = Callable[[int, int | None], Iterable[Frame]]


class _Tombstone(NamedTuple):
    order: Order
    lane: int
    offset: int
    has_event_time: bool
    """So it may be a Kafka client's, even if its sender does not say so: format 2's did not."""


class ExpiredTombstones:
    def __init__(self, shape: StoredOptions, read_to: Sequence[int]) -> None:
        """`read_to` has each lane's slowest marker."""
        self._shape = shape
        self._read_to = read_to
        self.keys: set[bytes] = set()
        self.doomed: dict[int, set[int]] = collections.defaultdict(set)
        """The offsets in each lane that go now, even if they are their key's newest there."""
        self.own: dict[int, set[int]] = collections.defaultdict(set)
        """Those of them that are these tombstones."""
        self.waiting: set[bytes | None] = set()
        """The keys that still have older messages which can go."""
        self.unfinished = False
        """Whether there were more than one pass takes."""
        self.held = False
        """Whether some were passed over for a marker, or for a message that they cannot take."""

    def find(self, cutoff_us: int | None, ripe_us: float, frames: _Frames) -> None:
        """Those before `cutoff_us` lose their older messages, and those before `ripe_us` may go.

        `frames(lane, before_us)` gives a lane's frames, or only those before a time.
        """
        lanes = range(self._shape.lanes)
        newest, doomed = self._newest(lanes, cutoff_us, frames), collections.defaultdict(set)
        staying: set[_Tombstone] = set()
        for lane in lanes if newest else ():
            for frame in frames(lane, None if len(lanes) > 1 else cutoff_us):
                body = decode_body(frame)
                if body.audience is not None or newest.keys().isdisjoint(keys := keys_of(body)):
                    continue
                for index, offset in enumerate(offsets_of(frame, body)):
                    for found in newest.get(keys[index], ()):
                        if found.lane == lane:
                            if offset < found.offset:
                                self.waiting.add(keys[index])
                        elif (order := order_of(frame, body, index)) >= found.order:
                            continue
                        elif self._takes(found, lane, order[1]):
                            doomed[lane].add(offset)
                            self.waiting.add(keys[index])
                        elif not _is_tombstone(body, index):
                            staying.add(found)
        for key, tombstones in newest.items():
            for each in () if key in self.waiting else tombstones:
                if each.order[0] < ripe_us and each not in staying:
                    doomed[each.lane].add(each.offset)
                    self.own[each.lane].add(each.offset)
        self.keys, self.doomed = {key for key in newest if key is not None}, doomed
        self.held |= bool(staying)

    def _takes(self, tombstone: _Tombstone, lane: int, sender: str) -> bool:
        """An older message of that sender, in another lane."""
        if is_kafka_sender(tombstone.order[1]):
            return False
        is_bucket = lane // self._shape.buckets == tombstone.lane // self._shape.buckets
        return is_bucket or not (tombstone.has_event_time or is_kafka_sender(sender))

    def _newest(
        self, lanes: range, cutoff_us: int | None, frames: _Frames
    ) -> dict[bytes | None, list[_Tombstone]]:
        """Each key's newest in each lane."""
        newest: dict[bytes | None, list[_Tombstone]] = {}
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
                    if (known := newest.get(key)) is None:
                        if len(newest) >= _MOST_KEYS or key_bytes >= _MOST_KEY_BYTES:
                            self.unfinished = True
                            continue
                        known, key_bytes = newest.setdefault(key, []), key_bytes + len(key)
                    elif known[-1].lane == lane:
                        known.pop()
                    is_timed = bool(body.event_times and body.event_times[index] is not None)
                    known.append(_Tombstone(order_of(frame, body, index), lane, offset, is_timed))
        return newest


def _is_tombstone(body: Body, index: int) -> bool:
    return isinstance(body, ExtendedBody) and bool(body.tombstones and body.tombstones[index])


def order_of(frame: Frame, body: Body, index: int) -> Order:
    """Where `read` puts a message among those of other lanes."""
    return time_of(frame.timestamp_us, body, index), sender_of(body, index), id_of(body, index)
