"""Logs in this process's memory. `memory://` is private to its manager; `memory://NAME` is shared
by the managers of that name, and lasts as long as the process."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Sequence

import attrs

from kvlog_store.closing import Closable
from kvlog_store.errors import ConfigError, KvlogError, log_not_found, unexpected_end
from kvlog_store.format.frames import Frame, before_position, first_reaching, from_position
from kvlog_store.format.holes import holes_in, joining_empty, widened
from kvlog_store.memory.markers import MemoryMarkers
from kvlog_store.protocol import AppendRequest, AppendResult, ConfirmingAtOnce
from kvlog_store.records import (
    NONE_PURGED,
    Erasure,
    LaneInfo,
    LogIdentity,
    Purged,
    Segment,
    StoredOptions,
    Timeouts,
)
from kvlog_store.threads import new_lock

_READ_BYTES = 1024 * 1024


@attrs.define
class _Lane:
    frames: list[Frame] = attrs.Factory(list)
    newest_us: list[int] = attrs.Factory(list)
    """The running maximum of timestamps, for each frame."""
    info: LaneInfo = attrs.Factory(LaneInfo)
    revision: int = 0
    removed_us: int | None = None

    def index_of(self, position: int) -> int:
        """That of the first frame that ends after `position`."""
        return bisect.bisect_right(self.frames, position, key=lambda frame: frame.end)

    def append(self, request: AppendRequest, frames: Sequence[Frame]) -> AppendResult:
        if request.expected_end not in (None, self.info.end):
            return AppendResult([], unexpected_end("the lane", self.info.end, request.expected_end))
        offsets = []
        for frame in frames:
            info = self.info
            before_us = self.newest_us[-1] if self.newest_us else frame.earliest_us
            newest_us = max(before_us, frame.timestamp_us)
            stored = Frame(frame.span, frame.timestamp_us, bytes(frame.body), info.end)
            grown = attrs.evolve(
                info,
                end=stored.end,
                bytes=info.bytes + len(frame.body),
                newest_us=newest_us,
                disorder_us=max(info.disorder_us, frame.disorder_after(before_us)),
            )
            if request.expected_end is not None and holes_in(frame):
                grown = _with_holes(grown, [stored])
            # No call comes between these three, so no signal handler does.
            self.newest_us += (newest_us,)
            self.frames += (stored,)
            self.info = grown
            offsets.append(stored.position)
        return AppendResult(offsets)

    def cut(self, first: Frame, position: int) -> "_Lane":
        """Without the positions of its first frame that are before `position`."""
        gone_us, rest = (
            before_position(first, position).timestamp_us,
            from_position(first, position),
        )
        size = self.info.bytes - len(first.body) + len(rest.body)
        return attrs.evolve(
            self,
            frames=[rest, *self.frames[1:]],
            info=attrs.evolve(self.info, start=position, bytes=size),
            revision=self.revision + 1,
            removed_us=gone_us if self.removed_us is None else max(self.removed_us, gone_us),
        )

    def rewritten(self, span: range, change: Callable[[Frame], Frame], purged: Purged) -> "_Lane":
        first, stop = self.index_of(span.start), self.index_of(span.stop - 1) + 1
        old = self.frames[first:stop]
        new = list(joining_empty(map(change, old)))
        newest_us = [self.newest_us[self.index_of(frame.end - 1)] for frame in new]
        frames = [*self.frames[:first], *new, *self.frames[stop:]]
        info = attrs.evolve(
            self.info,
            bytes=sum(len(frame.body) for frame in frames),
            sparse=(),
            rewrite_id=self.revision + 1,
            purged=self.info.purged.then(purged),
            rewrites=self.info.rewrites + 1,
        )
        newest_us = [*self.newest_us[:first], *newest_us, *self.newest_us[stop:]]
        info = _with_holes(info, frames)
        return _Lane(frames, newest_us, info, self.revision + 1, self.removed_us)


def _with_holes(info: LaneInfo, frames: list[Frame]) -> LaneInfo:
    """One sparse span covers all of a lane's holes."""
    span = info.sparse[0] if info.sparse else None
    for frame in filter(holes_in, frames):
        span = widened(span, frame.position, [frame])
    return attrs.evolve(info, sparse=(span,) if span else ())


class MemoryLog(ConfirmingAtOnce):
    """A log. Every opening is this same object."""

    recheck_seconds = 60.0

    def __init__(self, options: StoredOptions, identity: LogIdentity) -> None:
        self.identity, self.branches = identity, list(identity.branches)
        self._options = options
        self._erasures: list[Erasure] = []
        self._lanes = [_Lane() for _ in range(options.lanes)]
        self.markers = MemoryMarkers(options.lanes)
        self.forget_users()

    def forget_users(self) -> None:
        self.openings = 0
        self._lock = new_lock()
        self._turn = new_lock()
        """Taken before `_lock` by whoever changes a lane. Readers go on while a writer decides."""
        self._watchers: list[Callable[[int], None]] = []
        self.markers.forget_users()

    def open(self) -> "MemoryLog":
        with self._lock:
            self.openings += 1
        return self

    def options(self) -> StoredOptions:
        return self._options

    latest_options = reread_options = options

    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        with self.markers.exclusive(), self._lock:
            options = change(self._options)
            added = range(self._options.lanes, options.lanes)
            self._lanes[options.lanes :] = []  # what an interrupt has left
            self._lanes += [_Lane() for _ in range(len(self._lanes), options.lanes)]
            self.markers.resize(options.lanes)
            self._options = options
        for wake, lane in itertools.product(self._watchers, added):
            wake(lane)

    def amend(self, change: Callable[[LogIdentity], LogIdentity]) -> None:
        with self._lock:
            identity, options = change(self.identity), attrs.evolve(self._options)
            self.branches[:], self.identity, self._options = identity.branches, identity, options

    def check_append(self) -> None:
        """Every log that is open for writing takes frames."""

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        with self._turn:
            results = list(map(self._append, requests))
        for wake, request in itertools.product(self._watchers, requests):
            wake(request.lane)
        return results

    def short_way(self) -> "MemoryLog":
        return self

    def put(self, lane: int, frame: Frame) -> int:
        return self.append([AppendRequest(lane, [frame])])[0].confirmed()[0]

    def _append(self, request: AppendRequest) -> AppendResult:
        lane = self._lanes[request.lane]
        try:
            frames = request.decide(lane.info.end, 0) if request.decide else request.frames
        except KvlogError as error:
            return AppendResult([], error)
        with self._lock:
            return lane.append(request, frames)

    def skip_to(self, lane: int, position: int) -> None:
        with self._turn, self._lock:
            state = self._lanes[lane]
            info = state.info
            if position <= info.end:
                return
            if state.frames:
                gaps = (*info.gaps, (info.end, position))
                state.info = attrs.evolve(info, end=position, gaps=gaps)
            else:
                state.info = attrs.evolve(info, start=position, end=position)

    def cursor(
        self, lane: int, position: int, place: int | None = None, *, unconfirmed: bool = False
    ) -> "_Cursor":
        return _Cursor(self, lane, position)

    def revision(self, lane: int) -> int:
        return self._lanes[lane].revision + len(self._erasures)

    def cache(self, name: str) -> None:
        return None

    def read(self, lane: int, position: int) -> tuple[list[Frame], int]:
        with self._lock:
            state = self._lanes[lane]
            frames: list[Frame] = []
            size = 0
            for index in range(state.index_of(position), len(state.frames)):
                frames.append(state.frames[index])
                size += len(frames[-1].body)
                if size >= _READ_BYTES:
                    break
                continue  # for signals: see threads.py
            return frames, frames[-1].end if frames else state.info.end

    def watch(self, wake: Callable[[int], None], interval: float) -> Closable:
        self._watchers.append(wake)
        watching = contextlib.ExitStack()
        watching.callback(self._watchers.remove, wake)
        return watching

    def known_ends(self) -> list[int]:
        return [lane.info.end for lane in self._lanes]

    def lane_info(self, lane: int, reaching: int = 0) -> LaneInfo:
        return self._lanes[lane].info

    def seek_time(self, lane: int, timestamp_us: int) -> int:
        with self._lock:
            state = self._lanes[lane]
            index = bisect.bisect_left(state.newest_us, timestamp_us)
            if index == len(state.frames):
                return state.info.end
            if state.removed_us is not None and state.removed_us >= timestamp_us and not index:
                return state.frames[0].position
            return first_reaching(state.frames[index], timestamp_us)

    def size(self) -> int:
        return sum(lane.info.bytes for lane in self._lanes)

    def oldest_segment(self, lane: int) -> Segment | None:
        with self._lock:
            state = self._lanes[lane]
            if not state.frames:
                return None
            first = state.frames[0]
            return Segment(end=first.end, newest_us=state.newest_us[0], bytes=len(first.body))

    def drop_before(self, lane: int, position: int) -> None:
        with self._turn, self._lock:
            state = self._lanes[lane]
            count = state.index_of(position)
            if not count:
                return
            state.revision, state.removed_us = state.revision + 1, state.newest_us[count - 1]
            freed = sum(len(frame.body) for frame in state.frames[:count])
            del state.frames[:count], state.newest_us[:count]
            start = state.frames[0].position if state.frames else state.info.end
            state.info = attrs.evolve(state.info, start=start, bytes=state.info.bytes - freed)

    def cut_before(self, lane: int, position: int) -> None:
        self.drop_before(lane, position)
        with self._turn, self._lock:
            state = self._lanes[lane]
            if state.frames and (first := state.frames[0]).position < position:
                self._lanes[lane] = state.cut(first, position)

    def removed_us(self, lane: int) -> int | None:
        return self._lanes[lane].removed_us

    def segments(self, lane: int) -> list[range]:
        info = self._lanes[lane].info
        return [range(info.start, info.end)]

    def rewrite(
        self, lane: int, span: range, change: Callable[[Frame], Frame], purged: Purged = NONE_PURGED
    ) -> None:
        with self._turn:
            self._lanes[lane] = self._lanes[lane].rewritten(span, change, purged)

    def remove_remnants(self) -> None:
        """There are none."""

    def erasures(self) -> list[Erasure]:
        return self._erasures.copy()

    def add_erasures(self, erasures: Sequence[Erasure]) -> None:
        self._erasures += erasures

    def tidy(self) -> None:
        """Dropped frames are freed at once, so nothing is left to do."""

    def close(self) -> None:
        with self._lock:
            self.openings -= 1


class _Cursor:
    def __init__(self, log: MemoryLog, lane: int, position: int) -> None:
        self._log = log
        self._lane = lane
        self.position = position

    def read(self) -> list[Frame]:
        frames, self.position = self._log.read(self._lane, self.position)
        return frames

    def read_at_hand(self) -> list[Frame]:
        return []

    def peek(self) -> tuple[int, int] | None:
        frames, _ = self._log.read(self._lane, self.position)
        return (frames[0].position, frames[0].first_us) if frames else None

    def close(self) -> None:
        """It holds nothing."""


_shared: dict[str, dict[str, MemoryLog]] = {}


class MemoryStore:
    timeouts = Timeouts()
    can_rewrite = True

    def __init__(self, name: str) -> None:
        self.location = f"memory://{name}"
        self._logs = _shared.setdefault(name, {}) if name else {}

    def open_log(
        self,
        name: str,
        create: StoredOptions | None,
        timeouts: Timeouts,
        identity: LogIdentity | None = None,
    ) -> MemoryLog:
        if create is not None:
            self._logs.setdefault(name, MemoryLog(create, identity or LogIdentity.new()))
        return self._find(name).open()

    def log_names(self) -> list[str]:
        return sorted(self._logs)

    def delete_log(self, name: str) -> None:
        self._check_closed(name)
        self._logs.pop(name, None)

    def change_identity(self, name: str, change: Callable[[LogIdentity], LogIdentity]) -> None:
        log = self._find(name)
        if (identity := change(log.identity)) != log.identity:
            self._check_closed(name)
            log.amend(lambda _: identity)

    def after_fork(self) -> None:
        for log in self._logs.values():
            log.forget_users()

    def close(self) -> None:
        """The logs last as long as something refers to them."""

    def _check_closed(self, name: str) -> None:
        if self._find(name).openings:
            raise ConfigError(f"log {name!r} is open elsewhere; close it there first")

    def _find(self, name: str) -> MemoryLog:
        try:
            return self._logs[name]
        except KeyError:
            raise log_not_found(name, self.location, self.log_names()) from None
