"""`Consumer`: reading by `poll` and `commit`, in the caller's thread.

Rules:

- A poll gathers messages in steps that never wait, so threads and event loops share them. What it
  has gathered counts as returned only in `hand_over`, its last act.
- Lanes change hands only in a step, and a poll then gives up what it had gathered from them.
- An idle consumer does almost nothing: it looks at its group less and less often, until a message
  comes or another member falls behind.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self

from kvlog_readers.consumer import REBALANCE_INTERVAL, GroupConsumer, LaneConsumer
from kvlog_readers.cursors import Cursor, check_cursor
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Message, T, origin_of
from kvlog_readers.source import Source
from kvlog_readers.validation import Duration, check_count, check_timeout
from kvlog_store import process
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    ConfigError,
    KvlogError,
    LaneLostError,
    LogClosedError,
    StoreBusyError,
)
from kvlog_store.records import Progress
from kvlog_store.threads import Flag, Wakeup, is_held_here, new_lock

DEFAULT_MAX_MESSAGES = 1000
_ENOUGH_BYTES = 16 * 1024 * 1024
"""With this much, and its `min_messages`, a poll returns."""
_MANY_MESSAGES = 256
_MOST_LANES_A_ROUND = 16
_IDLE_INTERVAL = 10.0
"""How often a quiet group is looked at, and a quiet lane in case a hint was lost."""


class Poll:
    """One call's arguments, and what it has gathered."""

    def __init__(self, max_messages: int, min_messages: int, timeout: Duration | None) -> None:
        self.most = check_count(max_messages, "max_messages", most=2**31)
        self.least = check_count(min_messages, "min_messages", least=0, most=max_messages)
        self.deadline = Deadline(check_timeout(timeout))
        self.thorough = self.deadline.passed() or not self.least
        """A poll that does not wait cannot rely on hints, which take a moment."""
        self.abandoned = False
        self.pause = 0.0
        """The longest wait before the next step."""
        self.restart(-1)

    def restart(self, version: int) -> None:
        self.version = version
        self.parts: list[tuple[LaneConsumer, Batch[Any]]] = []
        self.ahead: dict[LaneConsumer, int] = {}
        self.count = self.bytes = 0

    @property
    def full(self) -> bool:
        return self.count >= self.most or (self.bytes >= _ENOUGH_BYTES and self.count >= self.least)


class Poller:
    def __init__(self, source: Source, marker: ReadMarker) -> None:
        self.source = source
        self.name = marker.identifier
        self.closing = False
        self.ended = Flag()
        self.listeners: set[Callable[[], None]] = set()
        """Called, from any thread, when a waiting poll should take another step."""
        self._lock = new_lock()
        self._lanes: dict[int, LaneConsumer] = {}
        self._ready: collections.OrderedDict[int, None] = collections.OrderedDict()
        """The lanes that may have messages, in the order in which they will be served."""
        self._appended: set[int] = set()
        self._known_ends: list[int] = []
        self._touched: list[LaneConsumer] = []
        self._returned: dict[int, list[range]] = {}
        """For each lane that it owns, the offsets that earlier seeks left behind it."""
        self._since: dict[int, int] = {}
        self._rewound: set[int] = set()
        self._seeks: dict[int, tuple[int, int]] = {}
        """For a lane that it does not own yet: the offset, and where the marker stood."""
        self._had: set[int] = set()
        self._missed = 0
        self._version = 0
        self._active_at = steady()
        self._rebalanced_at = self._scanned_at = steady()
        self._backoff = Backoff(0.02, 2.0)
        self._group = GroupConsumer(source, marker, self._wake)

    def start(self) -> None:
        """Call `close` also if this raises."""
        self._group.join()
        with contextlib.suppress(StoreBusyError):  # the first poll tries again
            self._rebalance(0)

    # Polling.

    def step(self, poll: Poll) -> bool:
        """Gather what is there now, and say whether the poll is over."""
        with self._using(closing_is_over=True):
            if self.closing or poll.abandoned:
                poll.restart(-1)
                return True
            for lane in self._touched:
                lane.forget_passed()
            try:
                self.source.follow(surely=poll.thorough)
                self._rebalance(REBALANCE_INTERVAL if poll.thorough else self._rebalance_interval())
                self._gather(poll)
            except StoreBusyError as error:
                logger.warning("log %r: %s; trying again", self.source.name, error)
                poll.pause = self._backoff.next()
            else:
                self._backoff.reset()
                poll.pause = self._pause()
            poll.pause = poll.deadline.left_up_to(poll.pause)
            return poll.count >= poll.least or poll.deadline.passed()

    def hand_over(self, poll: Poll) -> list[Message[Any]] | None:
        """None if another call has come in between, and the poll must go on."""
        if self.closing:
            return []
        if poll.parts and poll.version != self._version:
            poll.pause = 0.0
            return None
        messages: list[Message[Any]] = []
        for _, batch in poll.parts:
            messages += batch
        self._version += bool(messages)
        self._touched = list(poll.ahead)
        for lane, position in poll.ahead.items():
            lane.position = position
        return messages

    def hand_over_each(self, poll: Poll) -> Iterator[Message[Any]]:
        """One at a time, so that a commit in between passes no more than the caller has had."""
        if poll.version != self._version:
            return
        version = self._version = self._version + 1
        self._touched = list(poll.ahead)
        rebalance_at = steady() + REBALANCE_INTERVAL
        for lane, batch in poll.parts:
            for offset, message in zip(batch.offsets, batch, strict=True):
                if self.closing or version != self._version:
                    return
                lane.position = offset + 1
                yield message
                if steady() > rebalance_at:
                    return

    def wait(self, poll: Poll, finish: Callable[[Poll], Any]) -> Any:
        """Take steps in this thread until `finish` makes something of the poll."""
        wakeup = Wakeup()
        self.listeners.add(wakeup.set)
        try:
            while True:
                with self._lock:
                    if self.step(poll) and (outcome := finish(poll)) is not None:
                        return outcome
                wakeup.wait(poll.pause)
        finally:
            self.listeners.discard(wakeup.set)
            if self.closing:
                self.close()

    def _gather(self, poll: Poll) -> None:
        if poll.version != self._version:
            poll.restart(self._version)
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

    def _gather_from(self, lane: LaneConsumer, share: int, poll: Poll) -> bool:
        """Whether the lane may have more. A large frame is finished first, whatever the share, so
        that only one lane at a time keeps one."""
        while True:
            room = poll.most - poll.count
            batch = lane.peek(min(room, share), poll.ahead.get(lane))
            if batch is None:
                if not (lane.fetcher.holding or lane in poll.ahead):
                    del self._ready[lane.lane]
                return False
            poll.parts.append((lane, batch))
            poll.ahead[lane] = batch.offsets[-1] + 1
            poll.count += len(batch)
            # Many messages from small frames are not worth measuring one by one.
            whole = len(batch) >= _MANY_MESSAGES and not lane.holds_large
            poll.bytes += lane.fetcher.batch_bytes if whole else sum(map(len, batch.contents))
            large = lane.holds_large and lane.fetcher.position > poll.ahead[lane]
            self._ready.move_to_end(lane.lane, last=not large)
            if poll.full or not large:
                return True

    def _find_ready(self, poll: Poll) -> None:
        ends = self.source.store.known_ends()
        if ends != self._known_ends:
            pairs = zip(ends, self._known_ends, strict=False)
            self._appended.update(lane for lane, (new, old) in enumerate(pairs) if new != old)
            self._known_ends = ends
        if poll.thorough:
            self._appended.update(self._lanes)
        elif steady() - self._scanned_at >= _IDLE_INTERVAL:
            self._scanned_at = steady()
            self._appended.update(
                number
                for number, lane in self._lanes.items()
                if self.source.may_have(number, lane.fetcher.position, _IDLE_INTERVAL)
            )
        for lane in self._appended.copy():
            self._appended.discard(lane)  # before the read, which then sees what the hint was for
            if lane in self._lanes:
                self._ready[lane] = None

    def _wake(self, lane: int) -> None:
        self._appended.add(lane)
        self._active_at = steady()
        for listener in self.listeners.copy():
            listener()

    def _pause(self) -> float:
        due = self._scanned_at + _IDLE_INTERVAL
        if self.name:  # its lanes are then read in the same step as its group
            due = self._rebalanced_at + self._rebalance_interval()
        if any(self._lanes[lane].fetcher.holding for lane in self._ready):
            due = min(due, steady() + self.source.read_interval)
        return due - steady()

    # The group.

    def _rebalance_interval(self) -> float:
        quiet = self._rebalanced_at - self._active_at
        return min(_IDLE_INTERVAL, max(REBALANCE_INTERVAL, quiet / 2))

    def _rebalance(self, interval: float) -> None:
        for lane in [lane for lane in self._lanes.values() if self.name and not lane.held()]:
            self._give_up(lane)
        now = steady()
        if now - self._rebalanced_at < interval and not self._group.is_outgrown:
            return
        group, members = self._group, self._group.members
        share = group.share()
        for number in self._lanes.keys() - share:
            self._give_up(self._lanes[number])
        group.release_all_but(self._lanes)
        for number in sorted(share - self._lanes.keys()):
            if claimed := group.claim(number):
                self._take_on(claimed)
        if group.members != members or len(self._lanes) < len(share) or self._others_lag():
            self._active_at = now
        self._rebalanced_at = now

    def _others_lag(self) -> bool:
        """Their owner may have died, and no append need come to wake this member."""
        quiet = steady() - self._active_at >= 2 * REBALANCE_INTERVAL
        return quiet and self._group.lags_outside(self._lanes)

    def _take_on(self, lane: LaneConsumer) -> None:
        number, lane.fetcher.counts_purged = lane.lane, True
        self._returned[number], self._since[number] = [], lane.position
        offset, stood_at = self._seeks.get(number, (0, None))
        if stood_at == lane.position:  # or another member has moved it since the seek
            self._seek_lane(lane, offset)
        # No call comes between these, so no signal handler does.
        self._lanes[number], self._ready[number] = lane, None
        if stood_at is not None:
            del self._seeks[number]

    def _give_up(self, lane: LaneConsumer) -> None:
        self._version += 1
        lane.close()  # first: if the rest is interrupted, the next poll finds that it is not held
        self._had.add(lane.lane)
        self._rewound.discard(lane.lane)
        self._ready.pop(lane.lane, None)
        self._missed += lane.missed(lane.position) - lane.start.missed
        del self._lanes[lane.lane]

    # The marker and the cursor.

    def commit(self, message: Message[Any] | None) -> None:
        if message is not None and not isinstance(message, Message):
            raise TypeError(f"commit takes a Message or nothing, not {type(message).__name__}")
        with self._using():
            if message is None:
                goals = {lane: lane.position for lane in self._lanes.values()}
            else:
                lane, offset = self._find(message)
                if offset < lane.saved.position and lane.lane not in self._rewound:
                    return
                goals = {lane: offset + 1}
            # A lane that may be lost goes first, so that its error leaves the others unmoved.
            for lane in sorted(goals, key=LaneConsumer.held):
                if (position := goals[lane]) != lane.saved.position:
                    try:
                        lane.save(Progress(position=position, missed=lane.missed(position)))
                    except LaneLostError:
                        self._give_up(lane)
                        raise self._lost(lane.lane) from None
                    self._rewound.discard(lane.lane)
                continue  # for signals: see threads.py

    def _find(self, message: Message[Any]) -> tuple[LaneConsumer, int]:
        number, offset = message.lane, message.offset
        tags = self.source.tag, self.source.first_tag
        if offset is not None and origin_of(message).context.log in tags:
            if lane := self._lanes.get(number):
                spans = [*self._returned[number], range(self._since[number], lane.position)]
                if any(offset in span for span in spans):
                    return lane, offset
            if number in self._had:
                raise self._lost(number)
        raise ConfigError(
            f"this consumer has not returned the message {message.sender_id, message.id}"
        )

    def _lost(self, lane: int) -> LaneLostError:
        return LaneLostError(
            f"{self.source.describe(lane)} has passed to another member of marker {self.name!r}; "
            "nothing was committed, and the lane's uncommitted messages come again"
        )

    def cursor(self) -> Cursor:
        with self._using():
            self.source.follow()
            every = self.source.all_lanes
            others = list(lane for lane in every if lane not in self._lanes)
            offsets = self._group.positions(others) if others else {}
            for number, (offset, stood_at) in self._seeks.items():
                if offsets[number] == stood_at:
                    offsets[number] = offset
                continue  # for signals: see threads.py
            offsets.update((number, lane.position) for number, lane in self._lanes.items())
            told = [lane.fetcher.epoch or 0 for lane in self._lanes.values()] if self.missed else []
            epoch = max([self._group.epoch, *told])
            return Cursor(self.source.tag, tuple(offsets[n] for n in every), epoch)

    def seek(self, cursor: Cursor) -> None:
        check_cursor(cursor)
        with self._using():
            self.source.follow()
            offsets = self.source.offsets_at(cursor)
            others = self._group.positions(set(range(len(offsets))) - self._lanes.keys())
            self._version += 1
            self._group.epoch = self.source.epoch_at(cursor)
            self._seeks = {lane: (offsets[lane], stood_at) for lane, stood_at in others.items()}
            for number, lane in self._lanes.items():
                self._ready[number] = None
                lane.fetcher.watch_purges(self._group.epoch)
                self._seek_lane(lane, offsets[number])
        self._wake(0)

    def _seek_lane(self, lane: LaneConsumer, offset: int) -> None:
        number = lane.lane
        span = range(self._since[number], lane.position)
        if span:
            earlier = self._returned[number]
            earlier[:] = [*(s for s in earlier if not (s.start in span and s[-1] in span)), span]
        if offset < lane.saved.position:
            self._rewound.add(number)
        self._since[number] = offset
        lane.seek(offset)

    @property
    def missed(self) -> int:
        lanes = list(self._lanes.values())
        return self._missed + sum(lane.missed(lane.position) - lane.start.missed for lane in lanes)

    # Closing.

    @property
    def in_call_here(self) -> bool:
        return is_held_here(self._lock)

    def check_open(self) -> None:
        process.check_fork()
        if self.closing:
            raise LogClosedError("the consumer is closed")

    @contextlib.contextmanager
    def _using(self, *, closing_is_over: bool = False) -> Iterator[None]:
        process.check_fork()
        try:
            with self._lock:
                if not closing_is_over:
                    self.check_open()
                yield
        finally:
            if self.closing:
                self.close()

    def stop(self) -> None:
        """Takes no lock, so it is safe anywhere."""
        self.closing = True
        for listener in self.listeners.copy():
            listener()

    def close(self) -> None:
        """If this thread is inside a call, as a signal handler may be, that call finishes it."""
        process.check_fork()
        self.stop()
        if not self.in_call_here:
            with self._lock:
                try:
                    self._leave()
                except BaseException:
                    self._leave()  # what an interrupt has left
                    raise
                finally:
                    self.ended.set()

    def _leave(self) -> None:
        if not self.ended.is_set:
            with contextlib.closing(self._group):
                for lane in list(self._lanes.values()):
                    self._give_up(lane)

    def after_fork(self) -> None:
        """Its lanes stay with the parent; in the child this is a closed consumer."""
        self.closing = self.ended.is_set = True
        self._lock = new_lock()
        self.listeners.clear()


class Consumer(Generic[T]):
    """Reads a log when it is asked to, and starts no thread. `Log.consumer` returns it."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller

    def poll(
        self,
        max_messages: int = DEFAULT_MAX_MESSAGES,
        *,
        min_messages: int = 1,
        timeout: Duration | None = None,
    ) -> list[Message[T]]:
        """Wait for `min_messages`, or until `timeout`, and return up to `max_messages`."""
        poll = Poll(max_messages, min_messages, timeout)
        self._poller.check_open()
        messages: list[Message[T]] = self._poller.wait(poll, self._poller.hand_over)
        return messages

    def commit(self, message: Message[T] | None = None) -> None:
        """Save the marker past all that was returned, or past `message` in its lane."""
        self._poller.commit(message)

    @property
    def cursor(self) -> Cursor:
        """Where the next poll starts."""
        return self._poller.cursor()

    def seek(self, cursor: Cursor) -> None:
        """Have the next poll start at `cursor`. The marker stays until the next commit."""
        self._poller.seek(cursor)

    @property
    def missed(self) -> int:
        """How many messages were gone, through retention or a repair, when it came to them."""
        return self._poller.missed

    def close(self) -> None:
        """Leave the group, without committing. A waiting poll returns nothing."""
        self._poller.close()

    def __iter__(self) -> Iterator[Message[T]]:
        """Each message as it comes, until the consumer is closed."""
        poller = self._poller
        poller.check_open()
        while not poller.closing:
            yield from poller.wait(Poll(DEFAULT_MAX_MESSAGES, 1, None), poller.hand_over_each)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
