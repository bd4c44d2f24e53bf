"""The one seam between the log and its back ends. `tests/store/test_contract.py` holds it.

Rules for every back end:

- A lane's frames take up its positions from 0, each as many as its span. Positions only hold no
  frame where retention, `skip_to` or a repair has left a gap. A frame may have holes, down to no
  message at all.
- A frame is *written* once the death of its process cannot lose it, and *confirmed* once a power
  cut cannot either, or at once without `durable`. Readers get only what is confirmed.
- A store may merge a lane's frames after `LaneInfo.settled`. Their messages stay as they are.
- No saved marker is ever past messages that a crash could still take away.
- A log with `Provisional` options is not appended to. When `configure` fixes its shape, it may gain
  lanes. Every marker is at 0 in those, and all that any opening holds stays valid.
- Every method is safe to call from any thread. A cursor or a lease has one user at a time.
- Failures are `KvlogError`s. A fault that may pass is waited out for the log's `Timeouts`, and
  then raised as `StoreBusyError`.
- A membership and a lease follow the rules of `kvlog_store.closing`.
- Names are any non-empty Unicode text, compared exactly. Arguments are checked by the caller.
- A store that was opened read-only changes nothing by itself. It is asked to change only the marker
  that a following copy holds, with `create`, `reset` and `delete`. It reads logs of older formats
  whole, also while they are upgraded. No other store writes them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec

from kvlog_store.closing import Closable, Keep, keep_nothing
from kvlog_store.errors import KvlogError
from kvlog_store.findings import RepairedLog, VerifiedLog
from kvlog_store.format.frames import Frame
from kvlog_store.listening import WatchingListener
from kvlog_store.records import (
    NONE_PURGED,
    Branch,
    Erasure,
    LaneInfo,
    LogIdentity,
    MarkerRecord,
    Member,
    Progress,
    Purged,
    RowLog,
    Segment,
    StoredOptions,
    Timeouts,
)


class AppendRequest(msgspec.Struct, gc=False):
    """Non-empty frames for one lane."""

    lane: int
    frames: Sequence[Frame]
    expected_end: int | None = None
    """A condition: the request fails unless the lane ends here. Frames with holes need one."""
    decide: Callable[[int, int], Sequence[Frame]] | None = None
    """Gives the frames to store in place of `frames`, once it is this writer's turn in the lane.

    It gets the lane's end, and how many frames of its earlier answers are stored. Its frames go to
    exactly that end, or else it is asked again. It runs in the caller's thread, and may read the
    log. Other writers wait meanwhile, so that they cannot starve it, and so it must be quick.
    """


class AppendResult(msgspec.Struct):
    offsets: list[int]
    """The position of each leading frame that is stored: without an error, of all."""
    error: KvlogError | None = None
    """Any leading part of the remaining frames may be stored all the same."""

    def confirmed(self) -> list[int]:
        if self.error:
            raise self.error
        return self.offsets


class FrameReader(Protocol):
    """Reads one lane in order. It keeps no large frame that it has returned."""

    @property
    def position(self) -> int:
        """Where the next read starts. It jumps over gaps, also in a read that returns nothing."""

    def read(self) -> list[Frame]:
        """The next frames, about a megabyte at most, or one larger frame. Never waits for more.

        The first may start before `position`. The list is empty only at the lane's end: every
        frame confirmed before the call is returned first. Frames before damage are returned, and
        the call that would return the damaged one raises `CorruptionError`.
        """

    def read_at_hand(self) -> list[Frame]:
        """`read`, if the frames are in this process's memory. Otherwise it gives none."""

    def peek(self) -> tuple[int, int] | None:
        """The position and timestamp of the next read's first frame, or None at the lane's end.

        It holds no large body. It may jump over gaps and raise as `read` does, but may also leave
        damage for the read to find.
        """

    def close(self) -> None:
        """Drop all that it holds. It stays usable, and goes on from `position`."""


class Lease(Protocol):
    """The ownership of one lane of one marker. It ends with `close` or the owner's death."""

    @property
    def found(self) -> MarkerRecord:
        """The record as it was before the claim. An `owner` there died without closing."""

    def held(self) -> bool:
        """False once another member may own the lane. Cheap: it does no I/O."""

    def close(self) -> None:
        """Clear the record's owner and free the lane. Raises no `KvlogError`."""


class Save(NamedTuple):
    lease: Lease
    progress: Progress
    appended: bytes = b""
    """The last bytes of `progress.row_log`, which the store does not have yet."""


class Membership(Protocol):
    """A reader's place in a marker's group. It ends with `close` or the reader's death."""

    def set_partitions(self, partitions: frozenset[int], /) -> None:
        """Change those of which the member will take a share. Its leases stay."""

    def close(self) -> None: ...


class Markers(Protocol):
    """A log's named markers, and their groups. A marker is in use while it has members."""

    @property
    def inline_bytes(self) -> int:
        """How much a record takes of `error` and `recent_rows` together."""

    def names(self) -> list[str]:
        """Sorted."""

    def load(self, name: str) -> list[MarkerRecord] | None:
        """One record a lane, or None if there is no such marker."""

    def row_log(self, name: str, lane: int, log: RowLog) -> bytes:
        """As much of it as there is. The caller checks that."""

    def save(self, saves: Sequence[Save]) -> list[Lease]:
        """Store some lanes of one marker durably, and remove the row logs that they had before.

        Returns the leases whose lanes have a new owner. An error may leave any of the lanes saved.
        """

    def exclusive(self) -> AbstractContextManager[object]:
        """A block that no other thread or process is in, as far as the back end can see to that.

        Whoever removes what the markers have passed decides and removes inside one. Whoever
        creates or resets a marker finds its positions and stores them inside one.
        """

    def create(self, name: str, lanes: Sequence[Progress]) -> None:
        """Create the marker durably, whole or not at all, with no row log. Unless it exists."""

    def reset(
        self, name: str, lanes: Sequence[Progress], row_logs: Mapping[int, bytes] | None = None
    ) -> None:
        """Raises `marker_not_found` or `marker_in_use`.

        A lane may name the row log that it has, or one of a `spare_generation` in `row_logs`.
        """

    def delete(self, name: str) -> None:
        """Raises `marker_not_found` or `marker_in_use`."""

    def join(self, name: str, member: Member, keep: Keep = keep_nothing) -> Membership:
        """Be a member until the result is closed or the process dies. Raises `marker_not_found`."""

    def members(self, name: str) -> list[Member]:
        """The living members, sorted by id. Each subscription calls this five times a second."""

    def claim(
        self, name: str, lane: int, member_id: str, keep: Keep = keep_nothing
    ) -> Lease | None:
        """Take a lane for a member that has joined, or return None if it has a living owner."""


class Listener(Protocol):
    """Lets one thread at a time sleep until the log grows."""

    def wait(self, timeout: float) -> dict[int, int]:
        """The lanes that may have grown since the last call, each with its end or else -1.

        These are hints, as those of `LogStore.watch` are. It may return early, with none.
        """

    def wake(self) -> None:
        """From any thread or signal handler: end the present wait, or else the next."""

    def close(self) -> None: ...


class Cache(Protocol):
    """Files of derived data, which outlast the process. Any may vanish or be damaged at any time.

    No method raises, and none syncs.
    """

    def names(self) -> list[str]: ...

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Less than `size`, if that is all that can be read."""

    def try_lock(self) -> AbstractContextManager[bool]:
        """The right to change it. False if another has that, or if it cannot be changed."""

    def write(self, name: str, chunks: Iterable[bytes]) -> bool:
        """Create or replace a file in one step. False if that failed."""

    def remove(self, name: str) -> None: ...


class ShortWay(Protocol):
    """What a single `add` needs of a `LogStore`."""

    def options(self) -> StoredOptions: ...

    def put(self, lane: int, frame: Frame, /) -> int:
        """`write` for one frame, which gives its position or raises."""

    def unconfirmed(self) -> int: ...

    def confirm(self, mark: int | None, /) -> None: ...

    def is_locked_here(self) -> bool: ...


class LogStore(Protocol):
    """One opening of one log."""

    @property
    def markers(self) -> Markers: ...

    @property
    def identity(self) -> LogIdentity:
        """A read-only opening of a log without an id shows the one that an upgrade gives it."""

    @property
    def branches(self) -> list[Branch]:
        """Those of `identity`, in one list that is never older than a frame from a cursor."""

    def amend(self, change: Callable[[LogIdentity], LogIdentity]) -> None:
        """`configure` for the identity, which keeps its format and its id."""

    @property
    def recheck_seconds(self) -> float:
        """How often a reader should read a quiet lane, in case `watch` has missed an append."""

    def options(self) -> StoredOptions:
        """The stored options, with other openings' changes. Cheap: each append calls it.

        It is another object after each change, also of the identity.
        """

    def latest_options(self) -> StoredOptions:
        """`options`, with a shape that was fixed before the call. Cheap once that is known."""

    def reread_options(self) -> StoredOptions:
        """`options`, with every earlier change to them or the identity. It may ask a server."""

    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        """Replace the stored options atomically. `change` may run twice.

        It keeps the shape, unless it turns `Provisional` options into fixed ones.
        """

    def check_append(self) -> None:
        """Raise `ConfigError` if `append` would refuse every frame. Cheap: each batch calls it."""

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        """Store one commit, which has at most one request for each lane, and say how each ended.

        A request's frames are stored in order, each whole or not at all, and each at most once.
        One that fails does not stop the others, and its `KvlogError` is returned and not raised.
        A request with no frames waits until the outcome of an interrupted append is known, also
        if a process that has died began it.
        """

    def write(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        """`append`, which need not wait until the frames are confirmed."""

    def short_way(self) -> ShortWay | None:
        """For a log whose shape is fixed. None where a write is so slow that threads share one."""

    def unconfirmed(self) -> int:
        """What `confirm` must get for this opening's last write, or 0 if that is not needed."""

    def confirm(self, mark: int | None = None) -> None:
        """Wait until the writes up to there are confirmed, or else all that anyone has made."""

    def await_writers(self) -> None:
        """`confirm`, which a read-only opening can call too."""

    def sync_through(self, lane: int, position: int) -> None:
        """Make the lane as durable up to there as it can be. A read-only opening can too."""

    def written_end(self, lane: int) -> int:
        """The lane's end with the frames that are not confirmed yet. A cheap hint."""

    def is_locked_here(self) -> bool:
        """Whether a write would wait for its own thread, as in a signal handler."""

    def skip_to(self, lane: int, position: int) -> None:
        """Move the lane's end forward to `position`, leaving a gap. Does nothing if it is past."""

    def cursor(
        self, lane: int, position: int, place: int | None = None, *, unconfirmed: bool = False
    ) -> FrameReader:
        """`position` is at most the lane's end. With `unconfirmed`, it gives all that is written.

        With a `place`, its frames have theirs. It is that of the frame that starts at `position`,
        which spares a search, or 0. One that is out of date only costs time.
        """

    def revision(self, lane: int) -> int:
        """Changes before and after each removal from the lane, or loss of written frames. Cheap."""

    def cache(self, name: str) -> Cache | None:
        """None if the back end has no place for one. `name` is fit for a file."""

    def watch(self, wake: Callable[[int], None], interval: float) -> Closable:
        """Call `wake(lane)`, from any thread, within about `interval` seconds of each append.

        This is a hint: a call may be missed or needless. `wake` does not block.
        """

    def listen(self, interval: float) -> Listener:
        """`watch`, for a thread that has nothing else to wait for."""

    def known_ends(self) -> list[int]:
        """Each lane's end as `watch` would know it. Cheap: idle work starts with this.

        This is a hint too. Its values may be wrong, but change soon after each append. In a
        `RewritableLog` of the present format, they change as soon as that is confirmed.
        """

    def lane_info(self, lane: int, reaching: int = 0) -> LaneInfo:
        """`reaching` is an end that the caller expects. A lower one is returned only if it is
        not stale, as the answer of a cluster's new leader can be."""

    def seek_time(self, lane: int, timestamp_us: int) -> int:
        """The position of the first kept frame at which the running maximum of the lane's
        timestamps reaches `timestamp_us`, or the lane's end."""

    def size(self) -> int:
        """The bytes of all lanes. Cheap: with `max_bytes`, each append calls it."""

    def oldest_segment(self, lane: int) -> Segment | None:
        """What must go next to free space in the lane, or None if it is empty.

        A segment ends once it has about `StoredOptions.segment_bytes`.
        """

    def drop_before(self, lane: int, position: int) -> None:
        """Remove at least the segments that end at or before `position`, and nothing after it.

        Inside `Markers.exclusive` it may raise `StoreBusyError` at once, and not wait for a writer.
        """

    def removed_us(self, lane: int) -> int | None:
        """The newest timestamp among the frames before the lane's start, if it has had any."""

    def tidy(self) -> Callable[[], None] | None:
        """Let go of what is idle, and return any slow work that is due. Called once a second."""

    def close(self) -> None:
        """Make everything appended here durable, and free the resources."""


@runtime_checkable
class RewritableLog(LogStore, Protocol):
    """A log of a store that `can_rewrite`."""

    def segments(self, lane: int) -> list[range]:
        """The positions of each run of frames that `rewrite` replaces as one, oldest first."""

    def cut_before(self, lane: int, position: int) -> None:
        """`drop_before`, and also every other message before then. That may need space."""

    def rewrite(
        self, lane: int, span: range, change: Callable[[Frame], Frame], purged: Purged = NONE_PURGED
    ) -> None:
        """Put every frame of the segments that overlap `span` through `change`, oldest first.

        `change` only removes messages. Each segment is replaced whole and durably, beside writers
        and readers. Several that start the lane may become one. `purged` is added to
        `LaneInfo.purged` before any message goes.
        """

    def remove_remnants(self) -> None:
        """Durably remove every copy of messages that is not part of a lane."""

    def erasures(self) -> list[Erasure]:
        """Oldest first."""

    def add_erasures(self, erasures: Sequence[Erasure], /) -> None:
        """Durably. It changes every lane's `revision`."""


class Store(Protocol):
    """A location that holds logs."""

    @property
    def can_rewrite(self) -> bool:
        """Whether its logs are `RewritableLog`s."""

    @property
    def location(self) -> str:
        """For messages to people. It holds no secret."""

    @property
    def timeouts(self) -> Timeouts:
        """The defaults that suit this back end."""

    def open_log(
        self,
        name: str,
        create: StoredOptions | None,
        timeouts: Timeouts,
        identity: LogIdentity | None = None,
    ) -> LogStore:
        """Open a log. A missing one is created with `create`, or raises `log_not_found`.

        It gets `identity`, which is of the present format, or else a new one. When several callers
        create it at once, one wins and all open that one.

        Unless the store is read-only, a log of an older format first gets `identity.current()`,
        durably and in one step, or the call raises `open_in_older_release`. Here too one wins.
        """

    def log_names(self) -> list[str]:
        """Sorted."""

    def delete_log(self, name: str) -> None:
        """Remove a log and its markers. Raises `log_not_found`, or `ConfigError` if the store
        can tell that it is open."""

    def change_identity(self, name: str, change: Callable[[LogIdentity], LogIdentity]) -> None:
        """Replace a log's identity atomically, for a copy. `change` may run twice.

        Raises as `delete_log` does, unless `change` changes nothing.
        """

    def after_fork(self) -> None:
        """Called in a forked child, where no other thread exists. Must not block.

        The child never uses or closes the `LogStore`s, cursors or leases that it inherited. The
        store lets go of them without disturbing the parent, and can open logs again.
        """

    def close(self) -> None:
        """Called after its logs are closed."""


@runtime_checkable
class RebuildableStore(Store, Protocol):
    """A store that cannot rewrite a log, but can put another in its place."""

    def rebuild(self, name: str, fill: Callable[[LogStore], None]) -> None:
        """Replace a log in one step by one with its options and identity, which `fill` gets empty.

        Raises `ConfigError`, and keeps the old one, if that is open or is changed meanwhile.
        """


@runtime_checkable
class RepairableStore(Store, Protocol):
    """A store that can look at its own bytes. Any other is verified by reading its logs through.

    Each method takes one log's name, and may raise `log_not_found`; or None for every log.
    """

    def verify(self, name: str | None) -> list[VerifiedLog]:
        """Report damage without raising. It changes nothing, and is safe beside the log's users."""

    def repair(self, name: str | None) -> list[RepairedLog]:
        """Raises `ConfigError`, before any change, if one of the logs is open."""


class ConfirmingAtOnce:
    """The base of a `LogStore` whose every write is confirmed when it returns."""

    def unconfirmed(self) -> int:
        return 0

    def write(self: LogStore, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        return self.append(requests)

    def confirm(self, mark: int | None = None) -> None:
        """There is nothing to wait for."""

    await_writers = confirm

    def sync_through(self, lane: int, position: int) -> None:
        """Nothing here makes it more durable than its confirmation has."""

    def written_end(self: LogStore, lane: int) -> int:
        return self.known_ends()[lane]

    def is_locked_here(self) -> bool:
        return False

    def listen(self: LogStore, interval: float) -> Listener:
        return WatchingListener(self.watch, interval)
