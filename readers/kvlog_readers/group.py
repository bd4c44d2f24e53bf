"""A reader's membership of its marker's group: claiming lanes, sharing them out, and saving.

Every kind of reader stands on this. It has no threads, waits or retries.
"""

import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from kvlog_readers.lane import Lane, Plan, Style, needing_no_space, save_of
from kvlog_readers.markers import ReadMarker, start_of
from kvlog_readers.source import Source, valid_progress, valid_rows
from kvlog_store.clock import steady
from kvlog_store.closing import Holder
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, StoreFullError
from kvlog_store.protocol import Membership
from kvlog_store.records import Member, Progress, StoredOptions
from kvlog_store.rows import is_kafkas, rows_or_repeats

REBALANCE_INTERVAL = 0.2


def new_member_id(label: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", label)[:48]
    return f"{readable}-{os.getpid()}-{os.urandom(6).hex()}"


def share_lanes(members: Sequence[Member], shape: StoredOptions) -> dict[int, str]:
    """The member that should own each lane. Each works this out alone, with the same result."""
    willing = {
        lane: [member.id for member in members if lane // shape.buckets in member.partitions]
        for lane in range(shape.lanes)
    }
    load: collections.Counter[str] = collections.Counter()
    owners = {}
    # Lanes with the least choice go first, so that the others can even out the load.
    for lane in sorted(willing, key=lambda lane: len(willing[lane])):
        if willing[lane]:
            owners[lane] = min(willing[lane], key=lambda member: (load[member], member))
            load[owners[lane]] += 1
    return owners


class Group:
    """Without a name, it is a group of one. It holds nothing until `join`."""

    def __init__(self, source: Source, marker: ReadMarker, style: Style) -> None:
        self.source, self.name = source, marker.identifier
        self.lanes: dict[int, Lane] = {}
        self.members: list[Member] = []
        self.epoch = source.epoch_at(None if self.name else start_of(marker))
        self.active_at = self.rebalanced_at = steady()
        """When the log or the group last changed, and when this member last looked at the group."""
        self._style = style
        self._shape = source.shape
        self.own_share = frozenset(() if self.name else source.lanes)
        self._id = new_member_id(source.label)
        self.seen = collections.defaultdict(Progress, enumerate(self._starting_progress(marker)))
        """Where the marker has stood in each lane."""
        self._membership: Membership | None = None
        self._offered: frozenset[int] | None = None
        self._joined = Holder()
        self._claims: dict[int, Holder] = {}

    def join(self, *, shares: bool, skips: tuple[int, int] | None = None) -> None:
        """Unless it `shares`, it takes only what is free. Call `close` also if this raises."""
        self._offered = self.source.partitions if shares else frozenset()
        if self.name:
            member = Member(id=self._id, partitions=self._offered, skips=skips)
            self._membership = self.source.store.markers.join(self.name, member, self._joined.keep)

    def close(self) -> None:
        """Release every lane, and leave. After an interrupt, another call does what was left."""
        try:
            for number in {*self._claims, *self.lanes}:
                self.release(number)
        finally:
            self._joined.close()

    # Lanes.

    def claim(self, number: int, end: int | None = None) -> Lane | None:
        """None while the lane has another owner. It is read up to `end`."""
        source, name, lease, rows = self.source, self.name, None, None
        start = self.seen[number]
        try:
            if name is not None:
                keep = self._claims.setdefault(number, Holder()).keep
                if (lease := source.store.markers.claim(name, number, self._id, keep)) is None:
                    return None
                start, rows = valid_rows(source.store, name, number, lease.found.progress)
            lane = Lane(source, number, start, self._style, name, lease, rows, end)
            lane.fetcher.watch_purges(self.epoch)
            lane.fetcher.counts_purged = name is not None or self._style.ranges_only
            if lease and start != lease.found.progress:
                past = f"it is at {lease.found.progress.unread}, past the lane's end"
                what = "%s: %s, so it goes on from %d"
                logger.warning(what, lane.describe(), start.error or past, start.position)
                self.save([Plan(lane, start)])  # before the lane grows past it again
            if self._style.takes_over and is_kafkas(start, lane.rows):
                self.save([lane.plan(start.unread)])
            self.lanes[number] = lane
        except BaseException:
            self.release(number)
            raise
        return lane

    def release(self, number: int) -> None:
        """Also a lane whose `claim` was interrupted. It may be repeated."""
        if lane := self.lanes.get(number):
            lane.released, self.seen[number] = True, lane.saved
        if number in self._claims:
            self._claims[number].close()
            del self._claims[number]
        self.lanes.pop(number, None)

    def save(self, plans: Sequence[Plan]) -> list[Lane]:
        """With one sync. Returns the lanes that have, or may have, another owner."""
        lost = list(plan.lane for plan in plans if plan.lane.released)
        if plans := list(plan for plan in plans if not plan.lane.released):
            try:
                lost += self._store(plans)
            except StoreFullError:
                if any(plan.appended for plan in plans):
                    self._store(list(map(needing_no_space, plans)))
                raise
        return lost

    def _store(self, plans: list[Plan]) -> list[Lane]:
        gone = self.source.store.markers.save(list(map(save_of, plans))) if self.name else []
        for plan in plans:
            if plan.lane.lease not in gone:
                plan.lane.on_saved(plan)
        return list(plan.lane for plan in plans if plan.lane.lease in gone)

    # Sharing.

    def rebalance(self, give_up: Callable[[Lane], None], take_on: Callable[[Lane], None]) -> None:
        """`give_up` gets each lane that this member should not own, until that is released."""
        now, members, share = steady(), self.members, self.share()
        for number in self._claims.keys() - self.lanes.keys():
            self.release(number)
        for number in self.lanes.keys() - share:
            give_up(self.lanes[number])
        for number in sorted(share - self.lanes.keys()):
            if lane := self.claim(number):
                take_on(lane)
        if self.members != members or self.lanes.keys() != share or self._others_lag():
            self.active_at = now
        self.rebalanced_at = now

    def interval(self, longest: float) -> float:
        """The time from the last look at the group to the next. It grows while all is quiet."""
        return min(longest, max(REBALANCE_INTERVAL, (self.rebalanced_at - self.active_at) / 2))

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
            self.own_share = frozenset(() if self.name else source.lanes)
            self.members, self._shape = [], source.shape
        if self.name and (members := source.store.markers.members(self.name)) != self.members:
            owners = share_lanes(members, self._shape).items()
            self.own_share = frozenset(lane for lane, owner in owners if owner == self._id)
            self.members = members
        return self.own_share

    @property
    def withdrawn(self) -> bool:
        return self.name is not None and self._offered != self.source.partitions

    def withdraw(self, withdrawn: bool) -> None:
        """Take no share of the partitions that another member will take, or take it again."""
        wanted = self.source.partitions
        if withdrawn:
            others = (member for member in self.members if member.id != self._id)
            wanted = wanted.difference(*(member.partitions for member in others))
        if self._membership and wanted != self._offered:
            self._offered = None  # a change that raises may take effect all the same
            self._membership.set_partitions(wanted)
            self._offered = wanted

    def _others_lag(self) -> bool:
        """Their owner may have died, and no append need come to wake this member."""
        others = list(lane for lane in self.source.lanes if lane not in self.lanes)
        if not others or steady() - self.active_at < 2 * REBALANCE_INTERVAL:
            return False
        with contextlib.suppress(KvlogError):  # that lane's owner reports it
            info, saved = self.source.store.lane_info, self.saved(others)
            return any(saved[lane].unread < info(lane).end for lane in others)
        return True

    # The marker, whoever owns its lanes.

    def saved(self, lanes: Iterable[int]) -> dict[int, Progress]:
        store = self.source.store
        if self.name and (records := store.markers.load(self.name)):
            self.seen.update(
                saved := {n: valid_progress(store, n, records[n].progress) for n in lanes}
            )
            return saved
        return {lane: self.seen[lane] for lane in lanes}

    def known_behind(self, ends: Mapping[int, int]) -> dict[int, int]:
        """Those of the ends that this member has not seen the marker pass."""
        return dict(item for item in ends.items() if self.seen[item[0]].position < item[1])

    def behind(self, ends: Mapping[int, int], now_us: int) -> dict[int, int]:
        """Those before which a message is unfinished, unless it is scheduled for after `now_us`."""

        def is_behind(lane: int, progress: Progress) -> bool:
            if self.name and progress.position < ends[lane] <= progress.unread:
                saved, rows = rows_or_repeats(self.source.store.markers, self.name, lane, progress)
                return saved.unread < ends[lane] or not rows.are_scheduled(ends[lane], now_us)
            return progress.position < ends[lane]

        saved = self.saved(ends) if ends else {}
        return dict((lane, ends[lane]) for lane in saved if is_behind(lane, saved[lane]))

    def _starting_progress(self, marker: ReadMarker) -> list[Progress]:
        source, markers = self.source, self.source.store.markers
        if self.name is None:
            return source.progress_at(start_of(marker))
        while markers.load(self.name) is None:
            with markers.exclusive():
                markers.create(self.name, source.progress_at(start_of(marker)))
        return []
