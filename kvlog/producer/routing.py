"""Chooses each message's lane."""

import os
from collections.abc import Iterator

from kvlog.producer.batch import Caller, Indexes, PendingBatch, Request
from kvlog.validation import NO_DETAILS, Details
from kvlog_store.format.partitioners import HASHES, hash_key
from kvlog_store.records import StoredOptions

_SHORTEST_RUN = 32
"""Keyless messages stay on one partition for this many, since each lane costs a sync."""

Route = tuple[int, Indexes, bool]
"""A lane, the messages that go there, and whether they must share one frame."""


class Router:
    def __init__(self, shape: StoredOptions) -> None:
        self._partitions = shape.partitions
        self._buckets = shape.buckets
        self._one_lane = shape.lanes == 1
        self._hash = HASHES[shape.partitioner]
        # Random, so that senders of one message each spread evenly too.
        self._keyless = int.from_bytes(os.urandom(4)) % shape.partitions
        self._next_bucket = [0] * shape.partitions

    def route(self, batch: PendingBatch) -> list[Route]:
        """It leaves out the messages of requests that have failed in an earlier batch."""
        routes: list[Route] = []
        done = 0
        if batch.has_requests and any(map(_stands_apart, batch.callers)):
            for caller, span in batch.runs():
                if isinstance(caller, Request) and (caller.atomic or caller.error):
                    routes += self._spread(batch, range(done, span.start))
                    if not caller.error:
                        routes.append((self._lane_of(batch, span[-1]), span, True))
                    done = span.stop
        elif self._one_lane and batch.count:
            return [(0, range(batch.count), False)]
        elif batch.count == 1:
            return [(self._lane_of(batch, 0), range(1), False)]
        routes += self._spread(batch, range(done, batch.count))
        return routes

    def _partition_of(self, key: bytes | None) -> int:
        if key is not None:
            return self._hash(key) % self._partitions
        self._keyless = (self._keyless + 1) % self._partitions
        return self._keyless

    def _lane_of(self, batch: PendingBatch, index: int, keyless: int | None = None) -> int:
        details = batch.details.get(index, NO_DETAILS) if batch.details else NO_DETAILS
        return self.lane_of(batch.key_of(index), details, keyless)

    def lane_of(self, key: bytes | None, details: Details, keyless: int | None) -> int:
        if self._one_lane:
            return 0
        bucket, partition = details.bucket, details.partition
        if details.idempotency_key is not None:  # a repeat must come to the same lane
            rest, number = divmod(hash_key(details.idempotency_key.encode()), self._partitions)
            keyless, bucket = number, rest % self._buckets if bucket is None else bucket
        if partition is None:
            partition = self._partition_of(key) if key is not None or keyless is None else keyless
        if bucket is None:
            bucket = self._next_bucket[partition] % self._buckets
            self._next_bucket[partition] += 1
        return partition * self._buckets + bucket

    def _spread(self, batch: PendingBatch, span: range) -> Iterator[Route]:
        if not span:
            return
        if batch.details and self._needs_details(batch, batch.details):
            lanes: dict[int, list[int]] = {}
            keyless = self._partition_of(None)
            for index in span:
                lanes.setdefault(self._lane_of(batch, index, keyless), []).append(index)
            yield from ((lane, indexes, False) for lane, indexes in lanes.items())
            return
        buckets = self._buckets
        for partition, indexes in self._by_partition(batch, span):
            first = self._next_bucket[partition]
            for step in range(min(buckets, len(indexes))):
                yield partition * buckets + (first + step) % buckets, indexes[step::buckets], False
            self._next_bucket[partition] += len(indexes)

    def _needs_details(self, batch: PendingBatch, details: dict[int, Details]) -> bool:
        if any(each.partition is not None for each in details.values()):
            return True
        keys_decide = self._buckets == 1 and None not in (batch.keys or [batch.key_of(0)])
        return batch.refused is not None and not (keys_decide or self._one_lane)

    def _by_partition(self, batch: PendingBatch, span: range) -> list[tuple[int, Indexes]]:
        count, hash_of = self._partitions, self._hash
        if count == 1 or (batch.keys is None and batch.key is not None):
            return [(self._partition_of(batch.key_of(span.start)), span)]
        if batch.keys is None:
            run = max(_SHORTEST_RUN, -(-len(span) // count))
            return [
                (self._partition_of(None), span[at : at + run]) for at in range(0, len(span), run)
            ]
        keyless = self._partition_of(None)
        groups: list[list[int]] = [[] for _ in range(count)]
        for index, key in enumerate(batch.keys[span.start : span.stop], span.start):
            groups[keyless if key is None else hash_of(key) % count].append(index)
        return [(partition, group) for partition, group in enumerate(groups) if group]


def _stands_apart(run: tuple[int, Caller]) -> bool:
    caller = run[1]
    return isinstance(caller, Request) and (caller.atomic or caller.error is not None)
