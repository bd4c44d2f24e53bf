"""Appends the frames that one lane of a copy lacks."""

import itertools
from collections.abc import Callable, Iterator

from kvlog.keys.strays import inherit_strays
from kvlog_store.errors import UnexpectedEndError
from kvlog_store.format.frames import Frame, before_position, from_position
from kvlog_store.format.holes import holes_in
from kvlog_store.format.merging import merged
from kvlog_store.protocol import AppendRequest, LogStore
from kvlog_store.records import LaneInfo
from kvlog_store.scan import frames_between

_APPEND_BYTES = 1024 * 1024
_MOST_ROUNDS = 8


class LaneCopy:
    def __init__(self, source: LogStore, destination: LogStore, lane: int, end: int) -> None:
        self.end = end
        """The destination's."""
        self.missed = 0
        self.has_passed_over = False
        """Whether it has met a gap or a hole."""
        self._source = source
        self._destination = destination
        self._lane = lane
        self._is_standby = destination.identity.standby

    def copy(self, goal: LaneInfo, change: Callable[[Frame], Frame] | None = None) -> Iterator[int]:
        """Bring the destination to the goal's end, yielding the messages of each step."""
        compress = self._source.options().compression is not None
        for run in self._runs(goal, change):
            self.skip_to(run[0].position)
            self._check_standby()
            inherit_strays(self._source, self._destination)
            # What the source has not merged yet would stay in small frames.
            frames = merged(run, compress) if run[-1].end > goal.settled else run
            request = AppendRequest(self._lane, frames, run[0].position)
            self._destination.append([request])[0].confirmed()
            self.end = run[-1].end
            self.has_passed_over |= any(map(holes_in, run))
            yield sum(frame.count for frame in run)
        if self.end < goal.end:
            self.skip_to(goal.end)
            yield 0

    def skip_to(self, position: int) -> None:
        """No condition guards this, so it looks for another's message before and after."""
        if position > self.end:
            start = self._source.lane_info(self._lane).start
            self._check_standby()
            self._destination.skip_to(self._lane, position)
            self.missed += max(0, min(position, start) - self.end)
            self.end, self.has_passed_over = position, True
            self._destination.reread_options()
            self._check_standby()

    def _check_standby(self) -> None:
        if self._is_standby and not self._destination.identity.standby:
            raise UnexpectedEndError("something else has added to the destination")

    def _runs(
        self, goal: LaneInfo, change: Callable[[Frame], Frame] | None
    ) -> Iterator[list[Frame]]:
        """The missing frames, in runs that have no gap and are well within a segment's size."""
        limit = min(_APPEND_BYTES, self._destination.options().segment_bytes // 2)
        run: list[Frame] = []
        size = 0
        for frame in map(change, self._frames(goal)) if change else self._frames(goal):
            if run and (size >= limit or frame.position != run[-1].end):
                yield run
                run, size = [], 0
            run.append(frame)
            size += frame.weight
        if run:
            yield run

    def _frames(self, goal: LaneInfo) -> Iterator[Frame]:
        source, lane, end = self._source, self._lane, self.end
        for rounds in itertools.count(1):
            for frame in frames_between(source, lane, end, goal.end):
                part = from_position(frame, end)
                yield (part := before_position(part, goal.end) if part.is_merged else part)
                end = part.end
            if not source.options().compact or rounds == _MOST_ROUNDS:
                return
            if (now := source.lane_info(lane)).rewrite_id == goal.rewrite_id is not None:
                return
            goal = now  # or the copy would lack what has superseded a removed message
