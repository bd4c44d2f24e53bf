"""One lane of a copy: whether the destination continues into the source, and the rest of it."""

import contextlib
import itertools
from collections.abc import Iterator

from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Frame, decode_body, from_position
from kvlog_store.format.holes import holes_in, is_empty
from kvlog_store.protocol import AppendRequest, LogStore
from kvlog_store.records import lane_name
from kvlog_store.scan import count_from, first_frame, frames_between

_APPEND_BYTES = 1024 * 1024
_MOST_ROUNDS = 8


def _messages(frame: Frame) -> dict[int, tuple[int, str, int, bytes]]:
    """For each offset: the time, the sender, the id and the content."""
    body = decode_body(frame)
    times, senders = framing.times_of(frame.timestamp_us, body), framing.senders_of(body)
    rows = zip(times, senders, framing.ids_of(body), body.contents, strict=True)
    return dict(zip(framing.offsets_of(frame, body), rows, strict=True))


def _same_origin(original: Frame, copy: Frame) -> bool | None:
    """Whether two frames once had the same messages where they overlap. None if nothing tells.

    Either may have lost messages since, or have been merged with others.
    """
    if is_empty(copy):
        return None
    if (original.position, original.identity()) == (copy.position, copy.identity()):
        return True
    originals, copies = _messages(original), _messages(copy)
    times = (row[0] for at, row in copies.items() if original.position <= at < original.end)
    if any(time_us > original.timestamp_us for time_us in times):  # this also tells in a hole
        return False
    if shared := originals.keys() & copies.keys():
        return all(originals[offset] == copies[offset] for offset in shared)
    if originals and not (original.is_merged or copy.is_merged):
        time_and_sender = {row[:2] for row in (*originals.values(), *copies.values())}
        return original.end == copy.end and len(time_and_sender) == 1
    return None


class LaneCopy:
    def __init__(self, source: LogStore, destination: LogStore, lane: int) -> None:
        self._source = source
        self._destination = destination
        self._lane = lane
        self.name = lane_name(lane, source.options().buckets)
        # In this order, a log that is reached by two addresses never seems to be behind itself.
        self._goal = source.lane_info(lane)
        self._held = destination.lane_info(lane)
        self.behind = self._held.end < self._goal.end
        self.wanted = count_from(source, lane, self._goal, self._held.end)
        self.empty = self._held.end == 0
        self.shares_a_frame = False
        """Whether `diverges` has found one on both sides."""
        self._copied = 0

    def diverges(self) -> bool:
        """Whether the destination holds what the source never held.

        A message gets to the same position of another log only by a copy, which has made this
        check. So the last message that both still have vouches for those before it.
        """
        end, floor = self._held.end, max(self._goal.start, self._held.start)
        if end > self._goal.end:
            return True
        start, step = end, 1
        while start > floor:  # further and further back, until it is past any gaps
            stop, start, step = start, max(floor, start - step), step * 2
            if verdicts := set(self._compare(start, stop)) - {None}:
                self.shares_a_frame = all(verdicts)
                return not self.shares_a_frame
        # Retention has left them nothing in common. At least the times must be in order.
        if (following := first_frame(self._source, self._lane, end, self._goal.end)) is None:
            return False
        if following.position < end and not (following.is_merged or is_empty(following)):
            return True
        if (
            last := first_frame(self._destination, self._lane, end - 1, end) if end else None
        ) is None:
            return False
        following = from_position(following, end)
        next_us = following.timestamp_us if holes_in(following) else following.first_us
        return last.timestamp_us - next_us > self._goal.disorder_us

    def _compare(self, start: int, end: int) -> Iterator[bool | None]:
        """`_same_origin` for every two frames that overlap."""
        with (
            contextlib.closing(frames_between(self._source, self._lane, start, end)) as originals,
            contextlib.closing(frames_between(self._destination, self._lane, start, end)) as copies,
        ):
            original, copy = next(originals, None), next(copies, None)
            while original and copy:
                if original.position < copy.end and copy.position < original.end:
                    yield _same_origin(original, copy)
                if original.end <= copy.end:
                    original = next(originals, None)
                else:
                    copy = next(copies, None)
                continue  # for signals: see threads.py

    def copy(self) -> Iterator[int]:
        """Bring the destination to the source's end, yielding the messages in each append."""
        end = self._held.end
        for run in self._runs():
            if run[0].position > end:
                self._destination.skip_to(self._lane, run[0].position)
            [result] = self._destination.append([AppendRequest(self._lane, run, run[0].position)])
            result.confirmed()
            end = run[-1].end
            self._copied += end - run[0].position
            yield sum(frame.count for frame in run)
        if end < self._goal.end:
            self._destination.skip_to(self._lane, self._goal.end)

    def _runs(self) -> Iterator[list[Frame]]:
        """The missing frames, in runs that have no gap and are well within a segment's size."""
        options = self._source.options()
        limit = _APPEND_BYTES
        if options.max_bytes is not None:
            limit = min(limit, options.max_bytes // options.lanes // 16)
        run: list[Frame] = []
        size = 0
        for frame in self._frames():
            if run and (size >= limit or frame.position != run[-1].end):
                yield run
                run, size = [], 0
            run.append(frame)
            size += frame.weight
        if run:
            yield run

    def _frames(self) -> Iterator[Frame]:
        source, lane, end = self._source, self._lane, self._held.end
        for rounds in itertools.count(1):
            for frame in frames_between(source, lane, end, self._goal.end):
                yield from_position(frame, end)
                end = frame.end
            if not source.options().compact or rounds == _MOST_ROUNDS:
                return
            if (now := source.lane_info(lane)).rewrite_id == self._goal.rewrite_id is not None:
                return
            self._goal = now  # or the copy would lack what has superseded a removed message

    def notes(self) -> Iterator[str]:
        goal, held = self._goal, self._held
        offered = max(0, goal.end - held.end) - goal.lost_from(held.end)
        gone = offered - self._copied + (max(0, goal.start - held.end) if held.end else 0)
        if gone > 0:
            yield f"{self.name}: {gone} messages left the source before they could be copied"
        lacking = held.lost_from(goal.start) - (
            goal.lost_from(goal.start) - goal.lost_from(max(goal.start, held.end))
        )
        if lacking > 0:
            yield f"{self.name}: the destination has removed or lost {lacking} earlier messages"
