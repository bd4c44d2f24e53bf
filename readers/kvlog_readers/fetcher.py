"""Turns a lane's frames into batches."""

import collections
from collections.abc import Callable
from typing import Any

import attrs

from kvlog_readers.messages import Batch, Codec, Origin
from kvlog_store.clock import now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError
from kvlog_store.format.frames import Frame, decode_body
from kvlog_store.protocol import LogStore
from kvlog_store.records import lane_name

_ENOUGH_MESSAGES = 512
"""Smaller frames are joined into one batch. Joining larger ones would only cost a copy."""


@attrs.frozen(kw_only=True)
class Source:
    """An open log, as its readers see it."""

    name: str
    store: LogStore
    partitions: frozenset[int]
    """Those that may be read."""
    codec: Codec[Any] | None
    read_interval: float
    read_batch_size: int
    read_lag_time: float

    @property
    def buckets(self) -> int:
        return self.store.options().buckets

    def lanes(self) -> list[int]:
        lanes = range(self.store.options().lanes)
        return [lane for lane in lanes if lane // self.buckets in self.partitions]

    def ends(self) -> dict[int, int]:
        return {lane: self.store.lane_info(lane).end for lane in self.lanes()}

    def describe(self, lane: int) -> str:
        return f"log {self.name!r}, {lane_name(lane, self.buckets)}"


class Fetcher:
    def __init__(
        self,
        source: Source,
        lane: int,
        position: int,
        *,
        marker: str | None = None,
        end: int | None = None,
        lag: float = 0,
        wanted: Callable[[Frame], bool] | None = None,
    ) -> None:
        """It passes over frames that are not `wanted`, or that are meant for another marker."""
        self.position = position
        """After the last batch, and after whatever has been passed over since."""
        self.missed = 0
        """Messages before `position` that were gone."""
        self.end = end
        self._source = source
        self._lane = lane
        self._partition, self._bucket = divmod(lane, source.buckets)
        self._marker = marker
        self._lag = lag
        self._wanted = wanted
        self._cursor = source.store.cursor(lane, position)
        self._frames: collections.deque[Frame] = collections.deque()
        self._aged_end = 0
        self._aging: tuple[float, int] | None = None

    @property
    def holding(self) -> bool:
        """Whether `next` has just held a message back because it is too young."""
        return bool(self._frames)

    def next(self) -> Batch[Any] | None:
        """The next messages, or None if there are none for now."""
        contents: list[bytes] = []
        origins: list[Origin] = []
        while len(contents) < _ENOUGH_MESSAGES:
            try:
                taken = self._take(joining=bool(contents))
            except KvlogError:
                if not contents:
                    raise
                break  # what came before the fault goes out first
            if taken is None:
                break
            more, origin = taken
            if contents:
                contents += more
                origins += [origin] * len(more)
            else:
                contents, origins = more, [origin] * len(more)
        if not contents:
            return None
        return Batch(contents, origins, range(self.position - len(contents), self.position))

    def _take(self, *, joining: bool) -> tuple[list[bytes], Origin] | None:
        """The next frame's messages. When `joining`, only if they follow directly."""
        frames = self._frames
        while self.end is None or self.position < self.end:
            if not frames and (joining or not self._refill()):
                return None
            frame = frames[0]
            if frame.position > self.position:
                if joining:
                    return None
                self._miss(frame.position)
                continue
            if self._lag and self._too_young(frame):
                return None
            body = decode_body(frame) if not self._wanted or self._wanted(frame) else None
            if body is not None and body.audience not in (None, self._marker):
                body = None
            if body is None and joining:
                return None
            frames.popleft()
            seen, self.position = self.position - frame.position, frame.position + frame.span
            if body is not None:
                del body.contents[:seen]
                return body.contents, Origin(
                    body.sender,
                    body.ids,
                    body.id_step,
                    body.keys,
                    body.headers,
                    frame.timestamp_us,
                    self._partition,
                    self._bucket,
                    frame.position,
                    self._source.codec,
                )
        return None

    def close(self) -> None:
        self._cursor.close()

    def _refill(self) -> bool:
        self._frames.extend(self._cursor.read())
        if not self._frames and self._cursor.position > self.position:
            self._miss(self._cursor.position)
        return bool(self._frames)

    def _miss(self, position: int) -> None:
        logger.warning(
            "%s: %d messages were removed before %s read them",
            self._source.describe(self._lane),
            position - self.position,
            "a reader" if self._marker is None else f"marker {self._marker!r}",
        )
        self.missed += position - self.position
        self.position = position

    def _too_young(self, frame: Frame) -> bool:
        if frame.position < self._aged_end or now_us() - frame.timestamp_us >= self._lag * 1e6:
            return False
        # The wall clock may have jumped back. What was there `lag` ago is old enough all the same.
        if self._aging is None or self._aging[1] <= frame.position:
            self._aging = steady(), self._source.store.lane_info(self._lane).end
        if steady() - self._aging[0] < self._lag:
            return True
        self._aged_end = self._aging[1]
        return False
