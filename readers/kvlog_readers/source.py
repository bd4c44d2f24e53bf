"""An open log as its readers see it, and the places at which they can start."""

import copy
import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from kvlog_readers.cursors import Cursor, branch_id, epoch_of, is_in_history, log_tag, tag_of
from kvlog_readers.markers import Start, check_start
from kvlog_readers.messages import Codec, LaneContext
from kvlog_store.clock import steady, to_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError, KvlogError, MissedDeletionsError
from kvlog_store.protocol import LogStore
from kvlog_store.records import (
    Branch,
    LaneInfo,
    LogIdentity,
    Progress,
    Provisional,
    StoredOptions,
    branch_at,
    lane_name,
)
from kvlog_store.rows import Rows, rows_or_repeats
from kvlog_store.scan import epoch

_MOST_EXTENSIONS = 8


class Source:
    def __init__(
        self,
        name: str,
        store: LogStore,
        *,
        label: str,
        read_interval: float,
        read_batch_size: int,
        read_lag_time: float = 0.0,
        partitions: frozenset[int] | None = None,
        codec: Codec[Any] | None = None,
    ) -> None:
        self.name = name
        self.store = store
        self.label = label
        self.codec = codec
        self.read_interval = read_interval
        self.read_batch_size = read_batch_size
        self.read_lag_time = read_lag_time
        self._seen_ends: dict[int, tuple[float, int]] = {}
        self._wanted = partitions
        self._take_shape(store.options())
        self.first_tag = self.tag
        """That of the messages in the first lane, for a reader that began before the log grew."""

    def _take_shape(self, shape: StoredOptions) -> None:
        every = frozenset(range(shape.partitions))
        self.tag = log_tag(self.name, shape, self.store.identity)
        self.buckets = shape.buckets
        self.all_lanes = range(shape.lanes)
        self.partitions = every if self._wanted is None else self._wanted & every
        self.lanes = [lane for lane in self.all_lanes if lane // shape.buckets in self.partitions]
        """Those that may be read."""
        self.shape = shape

    @property
    def is_provisional(self) -> bool:
        return isinstance(self.shape, Provisional)

    def follow(self, *, surely: bool = True) -> None:
        """Take the shape that a provisional log has been given. Only `surely` may ask a server."""
        if self.is_provisional:
            shape = self.store.latest_options() if surely else self.store.options()
            if not isinstance(shape, Provisional):
                self._take_shape(shape)

    def check_partitions(self) -> None:
        if not self.lanes:
            last = self.shape.partitions - 1
            raise ConfigError(f"read_partitions names none of log {self.name!r}'s 0 to {last}")

    def whole(self) -> "Source":
        """The same without `read_partitions`."""
        source = copy.copy(self)
        source.lanes = list(self.all_lanes)
        return source

    def context(self, lane: int) -> LaneContext:
        partition, bucket = divmod(lane, self.buckets)
        return LaneContext(self.tag, lane, partition, bucket, self.codec, self.store.branches)

    def describe(self, lane: int) -> str:
        return f"log {self.name!r}, {lane_name(lane, self.buckets)}"

    def infos(self) -> dict[int, LaneInfo]:
        return {lane: self.store.lane_info(lane) for lane in self.lanes}

    def overtaken(self, lane: int, old: LaneInfo) -> LaneInfo | None:
        """The lane now, if compaction may have removed messages of `old` in favour of later ones.

        Whoever has read up to the old end since then may lack some keys altogether.
        """
        if not self.store.options().compact:
            return None
        new = self.store.lane_info(lane)
        unchanged = new.rewrite_id == old.rewrite_id is not None
        return None if unchanged or new.end <= old.end else new

    def extensions(self, lane: int, info: LaneInfo) -> Iterator[int]:
        """The further ends that a reader has to reach. They are few, since it may be adding too."""
        for _ in range(_MOST_EXTENSIONS):
            if (new := self.overtaken(lane, info)) is None:
                return
            yield (info := new).end

    def epoch_at(self, start: object) -> int:
        """For a reader that starts there now: it has had no message that went before this."""
        if isinstance(start, Cursor) and any(start.offsets):
            return epoch_of(start)
        return epoch(self.store) if self.store.options().compact else 0

    def cursor_at(self, place: Start | Mapping[int, int]) -> Cursor:
        since = self.epoch_at(place)
        return self.cursor(self.offsets_at(place), since)

    def cursor(self, offsets: Iterable[int], epoch: int) -> Cursor:
        place = tuple(offsets)
        return Cursor(self.tag, place, epoch, branch_id(self._identity().branches, place))

    def _identity(self) -> LogIdentity:
        if self.store.identity.standby:
            self.store.reread_options()
        return self.store.identity

    def missed_deletions(self, reader: str) -> MissedDeletionsError:
        return MissedDeletionsError(
            f"compaction has removed tombstones of log {self.name!r} that {reader} had not come "
            "to, so keys that it has passed may be deleted; read again from the start, and raise "
            "tombstone_ttl if readers fall this far behind"
        )

    def report_loss(self, lane: int, count: int, marker: str | None) -> None:
        what = "%s: %d messages were removed before %s read them"
        logger.warning(what, self.describe(lane), count, reader_name(marker))

    def may_have(self, lane: int, offset: int, max_age: float) -> bool:
        """Whether the lane reaches past `offset`, by one look that all its idle readers share."""
        seen_at, end = self._seen_ends.get(lane, (-max_age, 0))
        if steady() - seen_at >= max_age:
            try:
                end = self.store.lane_info(lane).end
            except KvlogError:
                return True  # the read then reports it
            self._seen_ends[lane] = steady(), end
        return end > offset

    def offsets_at(self, start: Start | Mapping[int, int]) -> list[int]:
        """Each lane's offset there. Raises `ConfigError` for a place that this log never had."""
        if not isinstance(start, Mapping):
            start = check_start(start)
        if isinstance(start, Cursor):
            start = self._offsets_of(start)
        store, lanes = self.store, self.all_lanes
        if isinstance(start, datetime.datetime):
            return [store.seek_time(lane, to_us(start)) for lane in lanes]
        if start == "start":
            return [store.lane_info(lane).start for lane in lanes]
        given = {} if isinstance(start, str) else start
        offsets = [store.lane_info(lane, given.get(lane, 0)).end for lane in lanes]
        for lane, offset in given.items():
            if lane not in lanes:
                raise ConfigError(
                    f"log {self.name!r} has the lanes 0 to {lanes[-1]}, and no lane {lane}"
                )
            if offset > offsets[lane]:
                raise ConfigError(
                    f"offset {offset} is past the end of lane {lane} of log {self.name!r}, "
                    f"which is at {offsets[lane]}"
                )
            offsets[lane] = offset
        return offsets

    def progress_at(self, start: Start) -> list[Progress]:
        return [Progress(position=offset) for offset in self.offsets_at(start)]

    def reset_to(self, marker: str, start: Start) -> list[Progress]:
        """A marker's progress there. Its counters go on."""
        lanes, records = self.progress_at(start), self.store.markers.load(marker) or ()
        for lane, (new, record) in enumerate(zip(lanes, records, strict=False)):
            old = record.progress
            _, rows = rows_or_repeats(self.store.markers, marker, lane, old)
            lost = lost_by(self.store.lane_info(lane), old, rows)
            lanes[lane] = replace(old.moved_to(new.position), missed=old.missed + lost)
        return lanes

    def _offsets_of(self, cursor: Cursor) -> dict[int, int]:
        tag = tag_of(cursor)
        identity = self._identity()  # a read-only opening's may have got an id since
        before_growing = tag.id is not None and tag == log_tag(self.name, Provisional(), identity)
        lacking = len(self.all_lanes) - len(cursor.offsets)
        if lacking < 0 or not (tag.shape == self.tag.shape or before_growing):
            raise ConfigError(f"the cursor is of another log than {self.name!r}")
        offsets = cursor.offsets + (0,) * lacking
        own = log_tag(self.name, self.store.options(), identity).id
        if tag.id != own and not (tag.id is None and identity.upgraded):
            raise ConfigError(
                f"the cursor is of another log named {self.name!r}: "
                "one that was deleted, or is in another location"
            )
        if not is_in_history(cursor, identity.branches):
            raise self._other_history(branch_at(identity.branches, offsets), offsets)
        for lane, offset in enumerate(offsets) if self.store.options().compact else ():
            purged, others = self.store.lane_info(lane).purged, self.shape.other_buckets(lane)
            has_begun = offset or any(map(offsets.__getitem__, others))
            if has_begun and offset < purged.end and epoch_of(cursor) < purged.epoch:
                raise self.missed_deletions("the cursor")
        return dict(enumerate(offsets))

    def _other_history(self, branch: Branch | None, offsets: tuple[int, ...]) -> ConfigError:
        if branch is None:
            return ConfigError(
                f"the cursor is of a copy of log {self.name!r} that has branched from this one, so "
                "it has passed other messages"
            )
        return ConfigError(
            f"the cursor has passed messages that log {self.name!r} never had: the log is a copy "
            "that has branched from the cursor's. To go on from the last place that both share, "
            f"use log.cursor({dict(enumerate(map(min, offsets, branch.ends)))})"
        )


def valid_progress(store: LogStore, lane: int, saved: Progress) -> Progress:
    """Where a marker goes on from. Call it after reading `saved`.

    A marker can only be past its lane's end if the lane was restored from an older state. Nothing
    tells which of the messages there it has had, so it starts again from the oldest.
    """
    if not saved.unread:
        return saved
    info = store.lane_info(lane, saved.unread)
    return saved if saved.unread <= info.end else saved.moved_to(info.start)


def valid_rows(store: LogStore, name: str, lane: int, saved: Progress) -> tuple[Progress, Rows]:
    """`valid_progress`, with its rows."""
    return rows_or_repeats(store.markers, name, lane, valid_progress(store, lane, saved))


def lost_by(info: LaneInfo, saved: Progress, rows: Rows) -> int:
    """How many messages the marker will find gone, beyond those that it has counted."""
    return info.lost_from(saved.unread) + len(rows.between(0, info.start))


def reader_name(marker: str | None) -> str:
    return "a reader" if marker is None else f"marker {marker!r}"
