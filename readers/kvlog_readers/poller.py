"""The consumer of a whole log, alone or in a group.

Rules:

- Lanes change hands only in a step, and what was gathered from them is then given up.
- An idle consumer does almost nothing: it looks at its group less and less often, until a message
  comes or another member falls behind.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvlog_readers.consumer import Poll, Polling
from kvlog_readers.cursors import Cursor, check_cursor
from kvlog_readers.group import REBALANCE_INTERVAL, Group
from kvlog_readers.lane import LARGE_BYTES, Lane, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Message, origin_of, undecoded
from kvlog_readers.source import Source
from kvlog_store.clock import steady
from kvlog_store.closing import Holder
from kvlog_store.errors import ConfigError, KvlogError, LaneLostError, StoreBusyError

_MANY_MESSAGES = 256
_MOST_LANES_A_ROUND = 16
_IDLE_INTERVAL = 10.0
"""How often a quiet group is looked at, and a quiet lane in case a hint was lost."""
_CLOCK_INTERVAL = 1.0
"""How often it looks at the clock, which may jump, while a message waits."""


class _Held:
    """What the consumer knows of a lane that it owns."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.taken: dict[int, int] = {}
        """The rows that are out and not committed, each with what was unread at that time."""
        self.since = lane.start.position
        self.returned: list[range] = []
        """The offsets that earlier seeks have left behind it."""
        self.is_rewound = False


class _Part(NamedTuple):
    held: _Held
    batch: Batch[Any]
    is_row: bool
    size: int


class Poller(Polling):
    def __init__(self, source: Source, marker: ReadMarker) -> None:
        super().__init__(source, marker.identifier)
        self._group = Group(source, marker, Style(None, bool(self.name), ranges_only=True))
        self._lanes: dict[int, _Held] = {}
        self._ready: collections.OrderedDict[int, None] = collections.OrderedDict()
        """The lanes that may have messages, in the order in which they will be served."""
        self._parts: list[_Part] = []
        self._first = self._handed = 0
        """The next message to hand over: its part, and its index there."""
        self._version = 0
        self._torn: tuple[_Held, int] | None = None
        """Set during a take, and so after an interrupted one: the lane, and what was unread."""
        self._appended: set[int] = set()
        self._known_ends: list[int] = []
        self._seeks: dict[int, tuple[int, int]] = {}
        """For a lane that it does not own yet: the offset, and where the marker stood."""
        self._had: set[int] = set()
        self._missed = 0
        self._scanned_at = steady()
        self._watch = Holder()

    def start(self) -> None:
        self._group.join(shares=True)
        self._watch.keep(self.source.store.watch(self._on_append, self.source.read_interval))
        with contextlib.suppress(StoreBusyError):  # the first poll tries again
            self._rebalance(0)

    # Polling.

    def _gather(self, poll: Poll) -> float:
        self._mend()
        self._rebalance(
            REBALANCE_INTERVAL if poll.thorough else self._group.interval(_IDLE_INTERVAL)
        )
        if poll.version != self._version:
            self._replace_parts(self._unreturned())
            poll.count = sum(len(part.batch) for part in self._parts)
            poll.bytes, poll.version = sum(part.size for part in self._parts), self._version
        self._find_ready(poll)
        errors: dict[int, KvlogError] = {}
        unfinished = list(self._ready)
        while unfinished and not poll.full:
            share = -(-(poll.most - poll.count) // min(len(unfinished), _MOST_LANES_A_ROUND))
            lanes, unfinished = unfinished, []
            for number in lanes:
                try:
                    if poll.full or self._gather_from(self._lanes[number], share, poll):
                        unfinished.append(number)
                except KvlogError as problem:  # the other lanes' messages go out first
                    errors[number] = problem
        error = next(iter(errors.values()), None)
        if error and (not poll.count or isinstance(error, StoreBusyError)):
            raise error
        if error:
            poll.least = 0
        return self._pause()

    def _gather_from(self, held: _Held, share: int, poll: Poll) -> bool:
        """Whether the lane may have more. A large frame is finished first, whatever the share, so
        that only one lane at a time keeps one."""
        lane, progress = held.lane, held.lane.progress
        while True:
            self._torn = held, progress.unread
            if (batch := lane.take_fetched(min(poll.most - poll.count, share))) is None:
                self._torn = None
                if progress.wanted >= 0:
                    lane.fetch_wanted()
                    continue
                if not (lane.fetcher.holding or lane.rows):
                    del self._ready[lane.number]
                return False
            large, is_row = progress.unread_bytes() > LARGE_BYTES, not progress.is_out
            # Many messages from small frames are not worth measuring one by one.
            whole = len(batch) >= _MANY_MESSAGES and not large
            size = progress.unread_bytes() if whole else sum(map(len, batch.contents))
            if is_row:
                row = lane.rows.get(offset := batch.offsets[0])
                batch = undecoded(batch, row.attempts + 1 if row else 1)
                progress.let_go(offset)
            else:
                progress.done(batch, len(batch))
            part, taken = _Part(held, batch, is_row, size), {batch.offsets[0]: progress.unread}
            # No call comes between these, so no signal handler does.
            self._parts += (part,)
            held.taken |= taken if is_row else {}
            poll.version = self._version = self._version + 1
            self._torn = None
            poll.count, poll.bytes = poll.count + len(batch), poll.bytes + size
            large = progress.unread_bytes() > LARGE_BYTES
            self._ready.move_to_end(lane.number, last=not large)
            if poll.full or not large:
                return True

    def _mend(self) -> None:
        if self._torn:
            held, unread = self._torn
            held.lane.restart(unread, held.taken)
            self._torn = None

    def _unreturned(self) -> list[_Part]:
        parts = self._parts[self._first :]
        if self._handed and parts:
            parts[0] = parts[0]._replace(batch=parts[0].batch[self._handed :])
        return list(part for part in parts if part.batch)

    def _replace_parts(self, parts: list[_Part]) -> None:
        self._parts, self._first, self._handed, self._version = parts, 0, 0, self._version + 1

    def hand_over(self, poll: Poll) -> list[Message[Any]] | None:
        if self.closing or not poll.count:
            return []
        if poll.version != self._version:
            poll.pause = 0.0
            return None
        messages: list[Message[Any]] = []
        rest = []
        for part in self._parts:
            if len(part.batch) <= (room := poll.most - len(messages)):
                messages += part.batch
            else:  # a poll that was cancelled has asked for more
                messages += part.batch[:room]
                rest.append(part._replace(batch=part.batch[room:]))
        self._parts, self._version = rest, self._version + 1
        return messages

    def hand_over_each(self, poll: Poll) -> Iterator[Message[Any]]:
        if poll.version != self._version:
            return
        version = self._version = self._version + 1
        rebalance_at = steady() + REBALANCE_INTERVAL
        for first, part in enumerate(self._parts):
            for handed, message in enumerate(part.batch, 1):
                if self.closing or version != self._version:
                    return
                self._first, self._handed = first, handed
                yield message
                if steady() > rebalance_at:
                    return

    def _find_ready(self, poll: Poll) -> None:
        ends = self.source.store.known_ends()
        if ends != self._known_ends:
            pairs = zip(ends, self._known_ends, strict=False)
            self._appended.update(lane for lane, (new, old) in enumerate(pairs) if new != old)
            self._known_ends = ends
        self._appended.update(n for n in self._ready if self._lanes[n].lane.fetcher.holding)
        if poll.thorough:
            self._appended.update(self._lanes)
        elif steady() - self._scanned_at >= _IDLE_INTERVAL:
            self._scanned_at = steady()
            self._appended.update(
                number
                for number, held in self._lanes.items()
                if self.source.may_have(number, held.lane.fetcher.position, _IDLE_INTERVAL)
            )
        for number in self._appended.copy():
            self._appended.discard(number)  # before the read, which then sees what the hint was for
            if held := self._lanes.get(number):
                held.lane.progress.has_more, self._ready[number] = True, None

    def _on_append(self, lane: int) -> None:
        self._appended.add(lane)
        self._group.active_at = steady()
        self.wake()

    def _pause(self) -> float:
        due = self._scanned_at + _IDLE_INTERVAL
        if self.name:  # its lanes are then read in the same step as its group
            due = self._group.rebalanced_at + self._group.interval(_IDLE_INTERVAL)
        pauses = [due - steady()]
        for lane in (self._lanes[number].lane for number in self._ready):
            if lane.fetcher.holding:
                pauses.append(self.source.read_interval)
            if (wait_us := lane.wait_us()) is not None:
                pauses.append(min(_CLOCK_INTERVAL, wait_us / 1e6))
        return min(pauses)

    # The group.

    def _rebalance(self, interval: float) -> None:
        group = self._group
        for lane in list(lane for lane in group.lanes.values() if self.name and not lane.held()):
            self._give_up(lane)
        if steady() - group.rebalanced_at < interval and not group.is_outgrown:
            return
        for number in group.lanes.keys() - self._lanes.keys():  # after an interrupt
            group.release(number)
        for held in self._lanes.values():
            self._forget_removed(held)
        group.rebalance(self._give_up, self._take_on)

    def _forget_removed(self, held: _Held) -> None:
        """No commit may follow, so this saves the lane where it stands."""
        lane, changes = held.lane, held.lane.progress.changes
        with contextlib.suppress(KvlogError):  # whoever fetches from the lane reports it
            lane.forget_removed(self._lock, held.taken.keys)
            if lane.progress.changes != changes and lane.saved.ahead:
                self._group.save([lane.plan(lane.saved.unread)])

    def _take_on(self, lane: Lane) -> None:
        number, held = lane.number, _Held(lane)
        offset, stood_at = self._seeks.get(number, (0, None))
        if stood_at == lane.start.position:  # or another member has moved it since the seek
            self._seek_lane(held, offset, lane.start.unread)
        # No call comes between these, so no signal handler does.
        self._lanes[number], self._ready[number] = held, None
        if stood_at is not None:
            del self._seeks[number]

    def _give_up(self, lane: Lane) -> None:
        lane.released = True  # first: if the rest is interrupted, the next poll finds it not held
        self._had.add(lane.number)
        self._ready.pop(lane.number, None)
        missed = self._missed_in(self._positions(), lane)
        self._replace_parts(list(part for part in self._unreturned() if part.held.lane is not lane))
        self._missed += missed if self._lanes.pop(lane.number, None) else 0
        self._group.release(lane.number)

    # The marker and the cursor.

    def _positions(self) -> dict[int, int]:
        """In each lane that it owns, the first offset that is neither returned nor a row."""
        positions = {number: held.lane.progress.unread for number, held in self._lanes.items()}
        if torn := self._torn:
            positions[torn[0].lane.number] = torn[1]
        for part in reversed(self._unreturned()):
            if not part.is_row:
                positions[part.held.lane.number] = part.batch.offsets[0]
        return positions

    def offsets(self) -> tuple[int, ...]:
        """`_positions`, with 0 for the other lanes."""
        positions = self._positions()
        return tuple(positions.get(number, 0) for number in self.source.all_lanes)

    def _returned_rows(self, held: _Held) -> list[int]:
        """Those that are not committed, in the order of their returning."""
        parts = self._unreturned() if held.taken else ()
        gathered = {part.batch.offsets[0] for part in parts if part.is_row and part.held is held}
        return list(offset for offset in held.taken if offset not in gathered)

    def commit(self, message: Message[Any] | None) -> None:
        with self._using():
            self._mend()
            positions = self._positions()
            if message is None:
                goals = {h: (positions[n], self._returned_rows(h)) for n, h in self._lanes.items()}
            else:
                goals = self._goal_after(message, positions)
            # A lane that may be lost goes first, so that its error leaves the others unmoved.
            self._save(dict(goal for goal in goals.items() if not goal[0].lane.held()))
            self._save(dict(goal for goal in goals.items() if goal[0].lane.held()))

    def _goal_after(
        self, message: Message[Any], positions: dict[int, int]
    ) -> dict[_Held, tuple[int, list[int]]]:
        number, offset = message.lane, message.offset
        tags = self.source.tag, self.source.first_tag
        if offset is not None and origin_of(message).context.log in tags:
            if held := self._lanes.get(number):
                rows, saved = self._returned_rows(held), held.lane.saved.unread
                floor = 0 if held.is_rewound else saved
                if offset in rows:
                    return {held: (max(floor, held.taken[offset]), rows[: rows.index(offset) + 1])}
                if any(offset in s for s in (*held.returned, range(held.since, positions[number]))):
                    earlier = list(row for row in rows if held.taken[row] <= offset)
                    return {held: (offset + 1, earlier)} if offset >= floor else {}
            if number in self._had:
                raise self._lost(number)
        raise ConfigError(
            f"this consumer has not returned the message {message.sender_id, message.id}"
        )

    def _save(self, goals: dict[_Held, tuple[int, list[int]]]) -> None:
        plans = []
        for held, (unread, rows) in goals.items():
            lane = held.lane
            for offset in rows:
                lane.progress.remove(offset)
                del held.taken[offset]
            if unread != lane.saved.unread or lane.saved.ahead:
                plans.append(lane.changed_plan(unread))
        for lane in (lost := self._group.save(list(filter(None, plans)))):
            self._give_up(lane)
        if lost:
            raise self._lost(lost[0].number)
        for held in goals:
            held.is_rewound = False

    def _lost(self, lane: int) -> LaneLostError:
        return LaneLostError(
            f"{self.source.describe(lane)} has passed to another member of marker {self.name!r}; "
            "nothing was committed, and the lane's uncommitted messages come again"
        )

    def _marker_in(self, lanes: set[int]) -> dict[int, int]:
        saved = self._group.saved(lanes) if lanes else {}
        return {number: progress.position for number, progress in saved.items()}

    def cursor(self) -> Cursor:
        with self._using():
            self.source.follow()
            every, own = self.source.all_lanes, self._positions()
            offsets = self._marker_in(set(every) - own.keys())
            offsets.update(
                (number, offset)
                for number, (offset, stood_at) in self._seeks.items()
                if offsets[number] == stood_at
            )
            for number, held in self._lanes.items():
                returned = set(self._returned_rows(held))
                waiting = (offset for offset in held.lane.rows if offset not in returned)
                offsets[number] = min(own[number], next(waiting, own[number]))
            told = [held.lane.fetcher.epoch or 0 for held in self._lanes.values()]
            epoch = max([self._group.epoch, *told * bool(self.missed())])
            return self.source.cursor((offsets[n] for n in every), epoch)

    def seek(self, cursor: Cursor) -> None:
        check_cursor(cursor)
        with self._using():
            self.source.follow()
            offsets, positions = self.source.offsets_at(cursor), self._positions()
            others = self._marker_in(set(range(len(offsets))) - positions.keys())
            returned = {held: self._returned_rows(held) for held in self._lanes.values()}
            self._group.epoch = self.source.epoch_at(cursor)
            self._seeks = {lane: (offsets[lane], stood_at) for lane, stood_at in others.items()}
            for number, held in self._lanes.items():
                at = offsets[number]
                self._torn, self._ready[number] = (held, at), None
                self._replace_parts(list(p for p in self._unreturned() if p.held is not held))
                held.taken = dict((r, min(held.taken[r], at)) for r in returned[held] if r < at)
                held.lane.fetcher.watch_purges(self._group.epoch)
                self._seek_lane(held, at, positions[number])
                self._torn = None
        self.wake()

    def _seek_lane(self, held: _Held, offset: int, position: int) -> None:
        if span := range(held.since, position):
            others = (s for s in held.returned if not (s.start in span and s[-1] in span))
            held.returned = [*others, span]
        held.is_rewound |= offset < held.lane.saved.unread
        held.since = offset
        held.lane.seek(offset, position, held.taken)

    def missed(self) -> int:
        positions = self._positions()
        lanes = (held.lane for held in self._lanes.copy().values())
        return self._missed + sum(self._missed_in(positions, lane) for lane in lanes)

    def _missed_in(self, positions: dict[int, int], lane: Lane) -> int:
        return lane.missed(positions.get(lane.number, 0)) - lane.start.missed

    def _leave(self) -> None:
        with contextlib.closing(self._group), contextlib.closing(self._watch):
            self._missed, lanes, self._lanes = self.missed(), self._lanes, {}
            self._replace_parts([])
            for held in lanes.values():
                self._forget_removed(held)
