"""Claiming lanes, fetching from them and saving a marker. Every kind of reader stands on this.

Rules:

- Looking at messages consumes nothing. Only the caller moves a lane's `position`, once it has
  handed them over, so an error or an interrupt can never make a reader skip.
- No threads, waits or retries here: the caller decides on those.
"""

import bisect
import collections
import contextlib
from collections.abc import Callable, Container, Iterable
from typing import Any

import attrs

from kvlog_readers.fetcher import Fetcher
from kvlog_readers.group import new_member, share_lanes
from kvlog_readers.markers import ReadMarker, start_of
from kvlog_readers.messages import Batch
from kvlog_readers.notes import Note, Stuck
from kvlog_readers.source import Source, valid_progress
from kvlog_store.clock import steady
from kvlog_store.closing import Holder
from kvlog_store.diagnostics import logger
from kvlog_store.errors import LaneLostError
from kvlog_store.protocol import Lease, Membership
from kvlog_store.records import Member, Progress
from kvlog_store.scan import is_hole
from kvlog_store.threads import new_lock

REBALANCE_INTERVAL = 0.2
LARGE_BYTES = 1024 * 1024
"""Only a few lanes at a time may keep the rest of a batch that is larger than this."""


class LaneConsumer:
    """One lane, while a reader owns it. It has one user at a time, but anyone may `release` it."""

    def __init__(
        self, source: Source, marker: str | None, lane: int, start: Progress, lease: Lease | None
    ) -> None:
        self.source = source
        self.lane = lane
        self.position = start.position
        """The offset of the next message to hand over."""
        self.saved = lease.found.progress if lease else start
        self.saved_at = steady()
        self.start = start
        self.owner_died = bool(lease and lease.found.owner)
        """Whether the owner before this one ended without releasing the lane."""
        self.released = False
        self.fetcher = Fetcher(
            source, lane, start.position, marker=marker, lag=source.read_lag_time
        )
        self._lease = lease
        self._lease_lock = new_lock()
        self._missed = start.missed
        self._batches: collections.deque[Batch[Any]] = collections.deque()
        self._fetched_to: int | None = start.position
        """None while a fetch is under way, and so after one that was interrupted."""

    def peek(self, limit: int, start: int | None = None) -> Batch[Any] | None:
        """Up to `limit` messages from `position`, or from a later `start`. None if there are none.

        `position` moves over offsets that have no message for this reader.
        """
        self.forget_passed()
        first = self.position if start is None else start
        batches = self._batches
        if not batches or batches[-1].offsets[-1] < first:
            batch = self._fetch(first)
        else:
            batch = batches[bisect.bisect_left(batches, first, key=lambda b: b.offsets[-1])]
        at = bisect.bisect_left(batch.offsets, first) if batch else 0
        if first == self.position:
            self.position = batch.offsets[at] if batch else max(first, self.fetcher.position)
        if batch and (end := self.fetcher.end) is not None:  # it may lie inside a frame
            limit = min(limit, bisect.bisect_left(batch.offsets, end) - at)
        return batch[at : at + limit] if batch and limit > 0 else None  # a reader's own copy

    @property
    def holds_large(self) -> bool:
        self.forget_passed()
        return bool(self._batches) and self.fetcher.batch_bytes > LARGE_BYTES

    def forget_passed(self) -> None:
        batches = self._batches
        while batches and batches[0].offsets[-1] < self.position:
            batches.popleft()

    def seek(self, position: int) -> None:
        """Also frees what has been fetched."""
        self._missed = self.missed(self.position)
        self.position, self._fetched_to = position, None
        self.fetcher.losses.clear()
        self._batches.clear()
        self.fetcher.seek(position)
        self._fetched_to = position

    def drop_if_removed(self) -> None:
        """Let go of the next message if it has been erased or superseded since it was fetched."""
        if self._batches and is_hole(self.source.store, self.lane, self.position):
            self.seek(self.position)

    def missed(self, position: int) -> int:
        """How many messages before `position` were gone when the marker came to them."""
        return self._missed + sum(
            len(gone) for gone in self.fetcher.losses if gone.stop <= position
        )

    def held(self) -> bool:
        return not self.released and (self._lease is None or self._lease.held())

    def save(self, progress: Progress) -> None:
        """Raises `LaneLostError` if the lane has, or may have, another owner."""
        with self._lease_lock:
            if self.released:
                raise LaneLostError("the lane is no longer this reader's")
            if self._lease:
                self._lease.save(progress)
            self.saved, self.saved_at = progress, steady()

    def save_stuck(self, stuck: Stuck) -> None:
        """From any thread: add this to what is saved, unless that has or has passed its message."""
        with self._lease_lock:
            note = Note.parse(self.saved.failure)
            if self.saved.position <= stuck.offset and not note.stuck_at(stuck.offset):
                text = attrs.evolve(note, stuck=stuck).text()
                self.save(attrs.evolve(self.saved, last_error=text))

    def release(self) -> None:
        with self._lease_lock:
            self.released = True
            if self._lease:
                self._lease.close()

    def close(self) -> None:
        self.release()
        self._batches.clear()
        self.fetcher.close()

    def _fetch(self, first: int) -> Batch[Any] | None:
        fetcher = self.fetcher
        if self._fetched_to is None:
            fetcher.losses[:] = [gone for gone in fetcher.losses if gone.stop <= first]
            fetcher.seek(first)
        while fetcher.losses and fetcher.losses[0].stop <= min(self.saved.position, self.position):
            self._missed += len(fetcher.losses.pop(0))
        self._fetched_to = None
        if batch := fetcher.next():
            self._batches.append(batch)
        self._fetched_to = fetcher.position
        return batch


class GroupConsumer:
    """A reader's membership of its marker's group. Without a name, it is a group of one."""

    def __init__(
        self, source: Source, marker: ReadMarker, wake: Callable[[int], None] | None
    ) -> None:
        """With `wake`, which hears of appends, it takes a share of the lanes. Without, it takes
        only what it finds free. It holds nothing until `join`."""
        self.source = source
        self.name = marker.identifier
        self.members: list[Member] = []
        self._shape = source.shape
        self._share = frozenset(() if self.name else source.lanes)
        self._member = new_member(source.label, source.partitions if wake else frozenset())
        self.epoch = source.epoch_at(None if self.name else start_of(marker))
        self._start = collections.defaultdict(Progress, enumerate(self._starting_progress(marker)))
        self._membership: Membership | None = None
        self._offered: frozenset[int] | None = self._member.partitions
        self._wake = wake
        self._joined, self._watch = Holder(), Holder()
        self._claims: dict[int, Holder] = {}

    def join(self) -> None:
        """Call `close` also if this raises."""
        store = self.source.store
        if self.name:
            self._membership = store.markers.join(self.name, self._member, self._joined.keep)
        if self._wake:
            self._watch.keep(store.watch(self._wake, self.source.read_interval))

    def close(self) -> None:
        """Release every lane, and leave. After an interrupt, another call does what was left."""
        with contextlib.ExitStack() as steps:
            steps.callback(self._joined.close)
            steps.callback(self._watch.close)
            self.release_all_but(())

    def release_all_but(self, lanes: Container[int]) -> None:
        """That includes a lane whose `claim` was interrupted, which the caller never got."""
        for lane in tuple(self._claims):
            if lane not in lanes:
                self._claims[lane].close()
                del self._claims[lane]
            continue  # for signals: see threads.py

    @property
    def is_outgrown(self) -> bool:
        """Whether its share is still that of the log's provisional shape."""
        self.source.follow(surely=False)
        return self._shape is not self.source.shape

    def share(self) -> frozenset[int]:
        """The lanes that this member should own now."""
        source = self.source
        if self.is_outgrown:
            source.check_partitions()
            self.withdraw(False)
            self._share = frozenset(() if self.name else source.lanes)
            self.members, self._shape = [], source.shape
        if self.name and (members := source.store.markers.members(self.name)) != self.members:
            owners = share_lanes(members, self._shape).items()
            self._share = frozenset(lane for lane, owner in owners if owner == self._member.id)
            self.members = members
        return self._share

    @property
    def withdrawn(self) -> bool:
        return self._offered != self.source.partitions

    def withdraw(self, withdrawn: bool) -> None:
        """Take no share of the partitions that another member will take, or take it again."""
        wanted = self.source.partitions
        if withdrawn:
            others = (member for member in self.members if member.id != self._member.id)
            wanted = wanted.difference(*(member.partitions for member in others))
        if self._membership and wanted != self._offered:
            self._offered = None  # a change that raises may take effect all the same
            self._membership.set_partitions(wanted)
            self._offered = wanted

    def claim(self, lane: int) -> LaneConsumer | None:
        """None while the lane has another owner."""
        source = self.source
        if self.name is None:
            consumer = LaneConsumer(source, None, lane, self._start[lane], None)
            consumer.fetcher.watch_purges(self.epoch)
            return consumer
        keep = self._claims.setdefault(lane, Holder()).keep
        if (lease := source.store.markers.claim(self.name, lane, self._member.id, keep)) is None:
            return None
        try:
            saved = lease.found.progress
            start = valid_progress(source.store, lane, saved)
            consumer = LaneConsumer(source, self.name, lane, start, lease)
            consumer.fetcher.watch_purges(self.epoch)
            consumer.fetcher.counts_purged = True
            if start != saved:
                logger.warning(
                    "%s: marker %r is at %d, past the lane's end, as after a restore; "
                    "it starts again from the oldest message",
                    source.describe(lane),
                    self.name,
                    saved.position,
                )
                consumer.save(start)  # before the lane grows past it again
        except BaseException:
            lease.close()
            raise
        return consumer

    def positions(self, lanes: Iterable[int]) -> dict[int, int]:
        """Where the marker stands in these lanes, whoever owns them."""
        store = self.source.store
        if self.name and (records := store.markers.load(self.name)):
            return {n: valid_progress(store, n, records[n].progress).position for n in lanes}
        return {lane: self._start[lane].position for lane in lanes}

    def lags_outside(self, own: Container[int]) -> bool:
        """Whether the marker is behind in another member's lane. That member may have died."""
        source = self.source
        others = [lane for lane in source.lanes if lane not in own]
        positions = self.positions(others) if others else {}
        return any(at < source.store.lane_info(lane).end for lane, at in positions.items())

    def _starting_progress(self, marker: ReadMarker) -> list[Progress]:
        source, markers = self.source, self.source.store.markers
        if self.name is None:
            return source.progress_at(start_of(marker))
        while (records := markers.load(self.name)) is None:
            with markers.exclusive():
                markers.create(self.name, source.progress_at(start_of(marker)))
        return [record.progress for record in records]
