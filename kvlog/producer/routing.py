"""Chooses each message's lane, and packs a batch into frames."""

import os
from collections.abc import Iterator
from typing import Any, TypeVar

from kvlog.producer.batch import Indexes, PendingBatch, Route
from kvlog_store.format.frames import Body, Frame, encode_frame, hash_key
from kvlog_store.records import StoredOptions

_FRAME_BYTES = 256 * 1024
_FRAME_MESSAGES = 4096
_SHORTEST_RUN = 32
"""Keyless messages stay on one partition for this many, since each lane costs a sync."""

_T = TypeVar("_T")


class Router:
    def __init__(self, shape: StoredOptions) -> None:
        self._partitions = shape.partitions
        self._buckets = shape.buckets
        self._one_lane = shape.lanes == 1
        # Random, so that senders of one message each spread evenly too.
        self._keyless = int.from_bytes(os.urandom(4)) % shape.partitions
        self._next_bucket = [0] * shape.partitions

    def route(self, batch: PendingBatch) -> list[Route]:
        if self._one_lane and not batch.transactions:
            return [(0, range(batch.count), False)]
        routes: list[Route] = []
        done = 0
        for transaction in batch.transactions or ():
            routes += self._spread(batch, range(done, transaction.start))
            routes.append((self.route_one(batch.key_of(transaction.start)), transaction, True))
            done = transaction.stop
        routes += self._spread(batch, range(done, batch.count))
        return routes

    def only_lane(self, batch: PendingBatch) -> int | None:
        """Routes a batch that is plainly one frame, or else gives None."""
        if batch.count == 1:
            return self.route_one(batch.key_of(0))
        small = batch.size <= _FRAME_BYTES and batch.count <= _FRAME_MESSAGES
        return 0 if self._one_lane and small and not batch.headers else None

    def route_one(self, key: bytes | None) -> int:
        """The lane for one message or transaction."""
        if self._one_lane:
            return 0
        partition = self._partition(key)
        self._next_bucket[partition] += 1
        return self._lane(partition, -1)

    def _lane(self, partition: int, turn: int) -> int:
        return partition * self._buckets + (self._next_bucket[partition] + turn) % self._buckets

    def _partition(self, key: bytes | None) -> int:
        if key is not None:
            return hash_key(key) % self._partitions
        self._keyless = (self._keyless + 1) % self._partitions
        return self._keyless

    def _spread(self, batch: PendingBatch, span: range) -> Iterator[Route]:
        for partition, indexes in self._by_partition(batch, span) if span else ():
            for turn in range(min(self._buckets, len(indexes))):
                yield self._lane(partition, turn), indexes[turn :: self._buckets], False
            self._next_bucket[partition] += len(indexes)

    def _by_partition(self, batch: PendingBatch, span: range) -> list[tuple[int, Indexes]]:
        count = self._partitions
        if count == 1 or (batch.keys is None and batch.key is not None):
            return [(self._partition(batch.key_of(span.start)), span)]
        if batch.keys is None:
            run = max(_SHORTEST_RUN, -(-len(span) // count))
            return [(self._partition(None), span[at : at + run]) for at in range(0, len(span), run)]
        keyless = self._partition(None)
        groups: list[list[int]] = [[] for _ in range(count)]
        for index, key in enumerate(batch.keys[span.start : span.stop], span.start):
            groups[keyless if key is None else hash_key(key) % count].append(index)
        return [(partition, group) for partition, group in enumerate(groups) if group]


def pack_whole(batch: PendingBatch, sender_id: str) -> Frame:
    """The one frame of a batch that has an `only_lane`."""
    keys: Any = batch.key if batch.keys is None else batch.keys
    body = Body(sender_id, batch.ids, batch.contents, keys)
    if batch.headers:
        body.headers = [batch.headers[0]]
    count, encoded = batch.encoded or (0, None)
    return encode_frame(body, batch.timestamp_us, encoded if count == batch.count else None)


def pack_frames(
    lanes: dict[int, list[Frame]], batch: PendingBatch, sender_id: str, audience: str | None
) -> None:
    """Add a routed batch's frames to those of their lanes."""
    fitting = max(1, min(_FRAME_MESSAGES, _FRAME_BYTES * batch.count // batch.size))
    for lane, indexes, whole in batch.routes:
        frames = lanes.setdefault(lane, [])
        step = len(indexes) if whole else fitting
        for at in range(0, len(indexes), step):
            body = _body(batch, indexes[at : at + step], sender_id, whole)
            body.audience = audience
            frames.append(encode_frame(body, batch.timestamp_us))


def _body(batch: PendingBatch, indexes: Indexes, sender_id: str, one_key: bool) -> Body:
    body = Body(sender_id, 0, _pick(batch.contents, indexes))
    first = batch.ids
    if isinstance(first, list):
        body.ids = _pick(first, indexes)
    elif isinstance(indexes, range):
        body.ids, body.id_step = first + indexes.start, indexes.step
    else:
        body.ids = [first + index for index in indexes]
    if batch.keys is None or one_key:
        body.keys = batch.key_of(indexes[0])
    else:
        body.keys = _pick(batch.keys, indexes)
    if batch.headers:
        body.headers = list(map(batch.headers.get, indexes))
    return body


def _pick(column: list[_T], indexes: Indexes) -> list[_T]:
    if len(indexes) == len(column):
        return column
    if isinstance(indexes, range):
        return column[indexes.start : indexes.stop : indexes.step]
    return [column[index] for index in indexes]
