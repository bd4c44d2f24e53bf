"""The values that cross the Store protocol."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

import attrs
import msgspec

from kvlog_store.schemas import analysed

FORMAT_VERSION = 3
"""The only one that this kvlog writes, and the highest that it reads."""

INTERNAL_SUFFIX = " (kvlog receipts)"
"""Ends the name of a log that kvlog keeps for itself."""

_NO_LIMIT = 2**62
_LEAST_KEPT_SHARE = 256 * 1024

Compression = Literal["zstd"]
Partitioner = Literal["xxh3", "murmur2", "crc32"]
Order = Literal["lane", "key", "none"]
WhenFull = Literal["refuse", "block", "drop_oldest"]


@attrs.frozen(kw_only=True)
class StoredOptions:
    """The options that are saved with a log. Durations are in seconds."""

    partitions: int = 1
    buckets: int = 1
    timeslice: float = 3600.0
    durable: bool = True
    ttl: float | None = None
    max_bytes: int | None = None
    when_full: WhenFull = "refuse"
    delete_when_read: bool = False
    partitioner: Partitioner = "xxh3"
    compression: Compression | None = None
    compact: bool = False
    tombstone_ttl: float = 86_400.0
    keep_bytes: int | None = None

    @property
    def lanes(self) -> int:
        """Lanes are numbered from 0, as `partition * buckets + bucket`."""
        return self.partitions * self.buckets

    def other_buckets(self, lane: int) -> list[int]:
        """The other lanes of its partition."""
        first = lane - lane % self.buckets
        return list(other for other in range(first, first + self.buckets) if other != lane)

    @property
    def segment_bytes(self) -> int:
        """An eighth of what a limit on size leaves each lane, so that it is kept in small steps."""
        share = _NO_LIMIT if self.max_bytes is None else self.max_bytes // self.lanes
        return min(share, max(self.keep_bytes or _NO_LIMIT, _LEAST_KEPT_SHARE)) // 8

    @property
    def ttl_step_us(self) -> int:
        """The span of time whose messages expire together, or 0 without a `ttl`."""
        return round(max(self.ttl / 16, 0.5) * 1e6) if self.ttl else 0


SHAPE = ("partitions", "buckets", "timeslice", "partitioner")


@attrs.frozen(kw_only=True)
class Provisional(StoredOptions):
    """The options of a log whose shape nobody has named. It has one lane, and no message yet."""

    configured: bool = False
    """Whether anyone has named one of the other options."""


def fixed(options: StoredOptions) -> StoredOptions:
    """The same options, with their shape for good."""
    return StoredOptions(**{f.name: getattr(options, f.name) for f in attrs.fields(StoredOptions)})


class Branch(NamedTuple):
    """Where a standby took its first message of its own. From there on its source has others."""

    id: str
    ends: tuple[int, ...]
    """Each lane's, at that moment."""

    @classmethod
    def new(cls, ends: Iterable[int]) -> "Branch":
        return cls(os.urandom(8).hex(), tuple(ends))

    @classmethod
    def parse(cls, text: str) -> "Branch":
        id, *ends = text.split()
        return cls(id, tuple(map(int, ends)))

    def __str__(self) -> str:
        return " ".join(map(str, (self.id, *self.ends)))


BRANCH_PATTERN = "[0-9a-f]{16}(?: [0-9]{1,19})+"
BranchText = Annotated[str, msgspec.Meta(pattern=f"^{BRANCH_PATTERN}$")]


def branch_at(branches: Sequence[Branch], offsets: Sequence[int]) -> Branch | None:
    """The last one that a reader has passed. Two logs that give the same agree up to there."""
    passed = (each for each in reversed(branches) if any(map(int.__gt__, offsets, each.ends)))
    return next(passed, None)


@attrs.frozen(kw_only=True)
class LogIdentity:
    """What tells a log from another of its name, and from its copies."""

    format: int = 1
    id: str | None = None
    """32 random hexadecimal digits. A log of format 1 has none."""
    upgraded: bool = False
    """Whether it was once of format 1, so that cursors without an id may be its own."""
    branches: tuple[Branch, ...] = ()
    """Oldest first."""
    standby: bool = False
    """Whether it is a copy to which nothing else has added."""
    mirrored: str | None = None
    """In a standby, how far it has followed the source's removals. None before it has a start."""
    has_strays: bool = False
    """Whether some key may have messages outside the partition that the partitioner gives it."""

    @classmethod
    def new(cls, *, upgraded: bool = False) -> "LogIdentity":
        return cls(format=FORMAT_VERSION, id=os.urandom(16).hex(), upgraded=upgraded)

    def current(self) -> "LogIdentity":
        """What an upgrade makes of it. One without an id gets another at each call."""
        new = self.new(upgraded=True) if self.id is None else self
        return attrs.evolve(new, format=FORMAT_VERSION, has_strays=self.may_have_strays)

    @property
    def may_have_strays(self) -> bool:
        """Older formats do not say."""
        return self.has_strays or self.format < FORMAT_VERSION


def lane_name(lane: int, buckets: int) -> str:
    return "partition {}, bucket {}".format(*divmod(lane, buckets))


@attrs.frozen(kw_only=True)
class Timeouts:
    """How many seconds a store waits out a fault that may pass."""

    write: float = 10.0
    read: float = 4.0


class SparseSpan(NamedTuple):
    """Frames from which compaction or erasing has removed messages. That is no loss."""

    start: int
    end: int
    holes: int
    """How many of its positions they have emptied."""


class Purged(NamedTuple):
    """The tombstones that compaction has removed from a lane while they were their keys' newest."""

    end: int = 0
    """All of them were before this position."""
    epoch: int = 0
    """Their keys' other messages had gone by this `scan.epoch`."""
    latest: int = 0
    """How many went the last time."""

    def then(self, more: "Purged") -> "Purged":
        if not more.latest:
            return self
        return Purged(max(self.end, more.end), max(self.epoch, more.epoch), more.latest)


NONE_PURGED = Purged()


class Erasure(msgspec.Struct, frozen=True, array_like=True):
    """For copies, which may still have messages of the key that retention had taken here."""

    digest: bytes
    """Of the key."""
    ends: tuple[int, ...]
    """Each lane's. The key may have new messages from there on."""


@attrs.frozen(kw_only=True)
class LaneInfo:
    start: int = 0
    """The position of the oldest message that is kept; `end` if there is none."""
    end: int = 0
    """The position after the newest message that may be delivered."""
    unsettled: int = 0
    """How many of its last positions lie in frames that may still be merged."""
    bytes: int = 0
    newest_us: int = 0
    """The latest timestamp that the lane has had."""
    disorder_us: int = 0
    """No frame is older than a frame before it by more than this."""
    gaps: tuple[tuple[int, int], ...] = ()
    """Spans (start, end) of positions whose messages were lost."""
    sparse: tuple[SparseSpan, ...] = ()
    rewrite_id: int | None = 0
    """Changes with each `rewrite`. None while a power cut could still undo the last one."""
    rewrites: int = 0
    """How many are finished."""
    purged: Purged = NONE_PURGED

    @property
    def settled(self) -> int:
        """The position before which frames keep their bounds and places."""
        return self.end - self.unsettled

    def lost_from(self, position: int) -> int:
        """How many positions from there on have gone by retention, or lie in a gap."""
        first = min(max(position, self.start), self.end)
        in_gaps = sum(max(0, min(end, self.end) - max(start, first)) for start, end in self.gaps)
        return max(0, first - position) + in_gaps

    def count_from(self, position: int) -> int:
        """How many messages are kept at or after `position`.

        Inside a sparse span this is an upper bound, and `scan.count_from` is exact.
        """
        first = min(max(position, self.start), self.end)
        holes = sum(span.holes for span in self.sparse if span.start >= first)
        return max(0, self.end - first - self.lost_from(first) - holes)


@attrs.frozen(kw_only=True)
class Segment:
    """The run of frames that a store removes as one."""

    end: int
    newest_us: int
    bytes: int


MAX_ERROR_BYTES = 240


class Stuck(NamedTuple):
    """The message that holds a lane up. Its key is not kept, since that may be erased."""

    offset: int
    since_us: int


class RowLog(NamedTuple):
    """Names the bytes that hold a lane's rows. A generation of them is only appended to."""

    generation: int
    size: int
    checksum: int


class Progress(msgspec.Struct, frozen=True, kw_only=True, array_like=True):
    """How far a marker has come in one lane.

    Of the messages from `position` to `unread`, those are unfinished that have a row (`rows.py`).
    Whoever ignores the rows and goes on from `position` may repeat messages, but skips none.
    """

    position: int = 0
    """That of the oldest unfinished message."""
    ahead: int = 0
    missed: int = 0
    """A counter of the messages that were removed before they were finished."""
    handled: int = 0
    """A counter of the others that the marker has passed."""
    error: str | None = None
    """One that belongs to no message. At most `MAX_ERROR_BYTES` of UTF-8."""
    stuck: Stuck | None = None
    recovering: bool = False
    """Whether the lane's jobs are those among which an earlier owner died."""
    uncommitted: bool = False
    """Whether this is a lane in which a Kafka group has no offset yet."""
    order: Order = "lane"
    """That of the subscription which made the rows."""
    row_log: RowLog | None = None
    recent_rows: bytes = b""
    """The changes that `row_log` lacks."""
    copied: bool = False
    """Whether a copy put it here, and nothing else has moved it since."""

    @property
    def unread(self) -> int:
        return self.position + self.ahead

    def moved_to(self, position: int) -> "Progress":
        """With no rows, and the same counters."""
        return Progress(position=position, missed=self.missed, handled=self.handled)

    def at_most(self, end: int) -> "Progress":
        """Moved back if it is past `end`, as after a power cut or damage."""
        return self if self.unread <= end else self.moved_to(min(self.position, end))


@analysed
class MarkerRecord(msgspec.Struct, frozen=True, kw_only=True, array_like=True):
    progress: Progress = Progress()
    owner: str | None = None
    """The member that claimed the lane and has not released it. It may be dead."""
    epoch: int = 0
    """Rises with each claim."""


@attrs.frozen(kw_only=True)
class Member:
    """One reader of a named marker."""

    id: str
    """Unique; 1 to 80 of the characters `A-Za-z0-9_-`."""
    partitions: frozenset[int]
    """Those of which it will take a share."""
    skips: tuple[int, int] | None = None
    """The lane and offset of a message that it asks that lane's owner to give up."""
