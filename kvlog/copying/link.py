"""One log's two openings, and the messages on their way from one to the other.

After any error it is closed. The next step then opens both again, and compares them.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import attrs

from kvlog.copying import destination as destinations
from kvlog.copying.comparison import compare
from kvlog.copying.lane import LaneCopy
from kvlog.copying.report import CopyProgress
from kvlog.keys.receipts import Receipts
from kvlog.keys.strays import inherit_strays
from kvlog_store.clock import now_us
from kvlog_store.errors import CorruptionError, LogNotFoundError, UnexpectedEndError
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import LaneInfo, Provisional
from kvlog_store.scan import count_from, first_us


class Locations(NamedTuple):
    origin: Store
    """Read-only."""
    target: Store
    untouched: Store
    """The target again, read-only."""


class GoneError(LogNotFoundError):
    """The source has no such log."""


def opened(store: Store, name: str) -> contextlib.closing[LogStore]:
    return contextlib.closing(store.open_log(name, None, store.timeouts))


class Link:
    destination: LogStore
    """Once it is connected."""
    _basis: tuple[object, bool]
    """What was true of the two when they were compared."""

    def __init__(self, locations: Locations, name: str, new_name: str, began_us: int) -> None:
        self.locations, self.name, self.new_name = locations, name, new_name
        self.where = destinations.describe(locations.target, new_name)
        self.ends: list[int] = []
        """The destination's, as far as they are known. They are on disk."""
        self.messages, self.keeps_cursors = 0, True
        self.missed: list[int] = []
        self.notes: dict[str, None] = {}
        self.other_options: list[str] = []
        self._options: object = None
        self.closing = contextlib.ExitStack()
        """What ends with the source's opening."""
        self._connection = contextlib.ExitStack()
        self._began_us, self._receipts_taken = began_us, 0
        self._reset()

    def _reset(self) -> None:
        self._source: LogStore | None = None
        self.is_checked = self.is_connected = False
        self.lacks_receipts = True
        self._goals: dict[int, LaneInfo] = {}
        self._lacking: dict[int, int] = {}
        self._oldest: dict[int, tuple[int, float]] = {}
        """For a lane, a position and the time of its message."""

    def disconnect(self) -> None:
        self.is_connected = False
        self._connection.close()

    def close(self) -> None:
        with self.closing, self._connection:
            self._reset()

    # The source.

    @property
    def source(self) -> LogStore:
        if self._source is None:
            try:
                self._source = self.closing.enter_context(opened(self.locations.origin, self.name))
            except LogNotFoundError as error:
                raise GoneError(str(error)) from None
        return self._source

    def infos(self) -> list[LaneInfo]:
        return [self.source.lane_info(lane) for lane in range(len(self.ends))]

    def aim(self, lanes: Iterable[int] | None = None) -> None:
        """Take the source's present ends for its goals: by default, with all that is written."""
        source = self.source
        if lanes is None:
            source.await_writers()
            lanes = range(source.latest_options().lanes)
        for lane in lanes:
            self._goals[lane] = source.lane_info(lane)
            self._lacking.pop(lane, None)

    def aim_until(self, timestamp_us: int) -> None:
        """Also at all that was stored before then, and so at whatever a message has come of."""
        self.source.await_writers()
        for lane, goal in self._goals.items():
            if (end := self.source.seek_time(lane, timestamp_us)) > goal.end:
                settled = (info := self.source.lane_info(lane)).settled
                self._goals[lane] = attrs.evolve(info, end=end, unsettled=max(0, end - settled))
                self._lacking.pop(lane, None)

    @property
    def goals(self) -> dict[int, int]:
        return {lane: goal.end for lane, goal in self._goals.items()}

    def has_reached(self, goals: dict[int, int]) -> bool:
        return self.is_connected and all(end <= self._end_of(lane) for lane, end in goals.items())

    @property
    def is_at_goals(self) -> bool:
        goals = self._goals.items()
        return self.is_connected and all(goal.end == self._end_of(n) for n, goal in goals)

    def _end_of(self, lane: int) -> int:
        return self.ends[lane] if lane < len(self.ends) else 0

    def progress(self) -> CopyProgress:
        now = now_us()
        lacking, oldest_us = 0, float(now)
        for lane, goal in self._goals.items():
            if (end := self._end_of(lane)) < goal.end:
                if lane not in self._lacking:
                    self._lacking[lane] = count_from(self.source, lane, goal, end)
                if self._oldest.get(lane, (-1, 0))[0] != end:
                    self._oldest[lane] = end, first_us(self.source, lane, end, now)
                lacking += max(0, self._lacking[lane])
                oldest_us = min(oldest_us, self._oldest[lane][1])
        done, lag = self.messages, (now - oldest_us) / 1e6
        return CopyProgress(log=self.name, done=done, total=done + lacking, lag=lag)

    # The destination.

    def check(self, names: Callable[[], Collection[str]]) -> None:
        """Raise what `connect` would, without a change. `names` lists the destination's logs."""
        source = self.source
        if self.new_name in names():
            with opened(self.locations.untouched, self.new_name) as destination:
                compare(source, destination, self.where)
        self.is_checked = True

    def connect(self) -> None:
        """Open the destination, unless it is open and was compared with the source as that is."""
        source, target = self.source, self.locations.target
        if self.is_connected:
            if (self._basis_now(), self.destination.identity.standby) != self._basis:
                raise UnexpectedEndError(f"{self.where}, or its source, has changed meanwhile")
            return
        basis = self._basis_now()
        self.keeps_cursors = destinations.prepare(source, target, self.new_name, self.notes)
        log = self.destination = self._connection.enter_context(opened(target, self.new_name))
        ends = compare(source, log, self.where)
        if basis != self._basis_now():
            raise UnexpectedEndError(f"the source of {self.where} has changed meanwhile")
        self._basis = basis, (is_standby := destinations.make_standby(source, log, ends))
        self._lanes = [LaneCopy(source, log, lane, end) for lane, end in enumerate(ends)]
        self.missed += [0] * (len(ends) - len(self.missed))
        if is_standby and log.identity.mirrored is None:
            destinations.begin(source, log, self._lanes, self._began_us)
        for lane, each in enumerate(self._lanes):
            log.sync_through(lane, each.end)
        self.ends, self._lacking, self.is_connected = [each.end for each in self._lanes], {}, True
        self.notes |= dict.fromkeys(destinations.losses(source, log))
        self._compare_options()

    def _compare_options(self) -> None:
        inherit_strays(self.source, self.destination)
        if (options := (self.source.options(), self.destination.options())) != self._options:
            self.other_options = list(destinations.other_options(self.source, self.destination))
            self._options = options

    def _basis_now(self) -> object:
        options, identity = self.source.options(), self.source.identity
        return isinstance(options, Provisional) and options, identity.id, identity.branches

    def keep_up(self) -> None:
        """It also notices a destination that has gone or been taken into use, without a message."""
        self.connect()
        self.destination.lane_info(0)
        self._compare_options()
        self.source.tidy()
        if work := self.destination.tidy():
            work()

    def copy_messages(self) -> Iterator[None]:
        """Reach the goals, yielding after each append. Damage in one lane stops no other."""
        self.connect()
        errors = []
        for lane, goal in list(self._goals.items()):
            try:
                yield from self.copy_lane(lane, goal)
            except CorruptionError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def copy_lane(self, lane: int, goal: LaneInfo) -> Iterator[None]:
        copy = self._lanes[lane]
        if goal.end < copy.end and self.source.lane_info(lane, copy.end).end < copy.end:
            raise UnexpectedEndError("the source has lost messages that were copied")
        if goal.end <= copy.end:
            return
        self.source.sync_through(lane, goal.end)  # or a power cut could give their offsets away
        try:
            for count in copy.copy(goal):
                self.messages += count
                if lane in self._lacking:
                    self._lacking[lane] -= count
                self.destination.sync_through(lane, copy.end)
                self.ends[lane] = copy.end
                yield
        finally:
            self.missed[lane] += copy.missed
            self.lacks_receipts |= copy.has_passed_over
            copy.missed, copy.has_passed_over = 0, False

    def take_receipts(self, *, surely: bool = False) -> None:
        """A destination needs them only for the messages that it does not have."""
        log, (origin, target, _) = self.destination, self.locations
        infos = map(log.lane_info, range(len(self.ends)))
        is_partial = (each.start or each.gaps or each.sparse for each in infos)
        if surely or (self.lacks_receipts and any(is_partial)):
            theirs = Receipts(origin, self.name, self.source, origin.timeouts)
            ours = Receipts(target, self.new_name, log, target.timeouts)
            with contextlib.closing(theirs), contextlib.closing(ours):
                self._receipts_taken = ours.take_from(theirs, self._receipts_taken)
        self.lacks_receipts = False
