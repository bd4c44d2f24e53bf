"""Turns a lane's frames into batches.

Frames are merged while they are read, so a fetcher's position and its end may lie inside one.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from kvlog_readers import messages
from kvlog_readers.messages import Batch, Origin
from kvlog_readers.source import Source, reader_name
from kvlog_store.clock import now_us, steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError
from kvlog_store.format import frames as framing
from kvlog_store.format import merging
from kvlog_store.format.frames import MAX_POSITION, Body, ExtendedBody, Frame, decode_body

_JOINED_MESSAGES = 512
_JOINED_BYTES = 256 * 1024
"""Smaller frames are joined into one batch. Joining larger ones would only cost a copy."""
_MERGED_SINGLES = 16
"""So many frames of one message each cost less to merge than to decode one by one."""
_READ_AHEAD_BYTES = 32 * 1024 * 1024
"""What one reader's fetchers keep between calls, for all lanes together."""
_NO_CONTENTS: list[bytes] = []


class Period(NamedTuple):
    """The times of the messages that a reader wants."""

    since_us: int
    until_us: int
    disorder_us: int
    """The lane's."""


def _has_delivery_times(body: Body) -> bool:
    if type(body) is Body:
        return False
    return isinstance(body, ExtendedBody) and body.delivery_times is not None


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
        period: Period | None = None,
    ) -> None:
        """It passes over messages that are outside `period`, or are meant for another marker."""
        self.source = source
        self.position = position
        """After the last batch, and after whatever has been passed over since."""
        self.losses: list[range] = []
        """The offsets before `position` whose messages were gone."""
        self.batch_bytes = 0
        """Of the frames that the last batch came from."""
        self.share_bytes = _READ_AHEAD_BYTES // len(source.lanes)
        self.end = end
        self.holding = False
        """Whether `next` has just held a message back because it is too young."""
        self.has_delivery_times = False
        """Whether some message of the last batch may be scheduled."""
        self.reports_losses = True
        self.epoch: int | None = None
        self.counts_purged = False
        """Whether those go into `losses`. Otherwise they raise `MissedDeletionsError`."""
        self._revision: int | None = None
        self.lane = lane
        self._context = source.context(lane)
        self._marker = marker
        self._lag = lag
        self._period = period
        self._reader = source.store.cursor(lane, position)
        self._frames: list[Frame] = []
        """Those that were read ahead. The next one is the last."""
        self._too_many = False
        self._aged_end = 0
        self._aging: tuple[float, int] | None = None

    def next(self) -> Batch[Any] | None:
        """The next messages, or None if there are none for now."""
        self.batch_bytes, self.holding = 0, False
        try:
            return self._join_frames()
        finally:
            if self._too_many:
                self._limit_read_ahead()

    def refill_at_hand(self) -> bool:
        """Whether `next` has frames that it can give with no I/O."""
        if not (self._frames or self._lag or self.source.store.options().compact):
            self._keep(self._reader.read_at_hand())
        return bool(self._frames) and not self._lag

    def watch_purges(self, epoch: int) -> None:
        """Be told of purged tombstones. `epoch` is `Source.epoch_at` the reader's start."""
        self.epoch, self._context = epoch, msgspec.structs.replace(self._context, epoch=epoch)

    def seek(self, position: int) -> None:
        """Let go of all that was read, and go on from `position`."""
        self._frames.clear()
        self._reopen(position)
        self.position = position

    def close(self) -> None:
        self._frames.clear()
        self._reader.close()

    def _join_frames(self) -> Batch[Any] | None:
        if (taken := self._take()) is None:
            return None
        contents, origin, offsets = taken
        origins = [origin] * len(contents)
        if not isinstance(offsets, range):
            return Batch(contents, origins, offsets)
        frames, position, size = self._frames, self.position, self.batch_bytes
        filtered = bool(self._lag or self._period)
        end = MAX_POSITION if self.end is None else min(self.end, MAX_POSITION)
        try:
            while frames and len(contents) < _JOINED_MESSAGES:
                frame = frames[-1]
                if frame.position != position or frame.span > end - position:
                    break
                if filtered and not (self._is_old(frame) and self._is_all_wanted(frame)):
                    break
                if (size := size + frame.unpacked_bytes) > _JOINED_BYTES:
                    break
                body = decode_body(frame)
                if body.audience is not None or len(body.contents) != frame.span:
                    break
                self.has_delivery_times |= _has_delivery_times(body)
                contents += body.contents
                body.contents = _NO_CONTENTS
                origins += [messages.origin_of_frame(frame, body, self._context)] * frame.span
                frames.pop()
                position, self.batch_bytes = position + frame.span, size
        except KvlogError:
            pass  # what came before the fault goes out first, and the next call meets it again
        self.position = position
        return Batch(contents, origins, range(offsets.start, position))

    def _take(self) -> tuple[list[bytes], Origin, Sequence[int]] | None:
        """The messages of the next frame that has any for this reader."""
        frames = self._frames
        while self.end is None or self.position < self.end:
            if not frames and not self._refill():
                return None
            frame, start = frames[-1], self.position
            if frame.position > start:
                self._lose(frame.position)
                continue
            stop = frame.position + frame.span
            if self.end is not None:
                stop = min(stop, self.end)
            if not self._is_old(frame) and (stop := min(stop, self._young_from(frame))) == start:
                self.holding = True
                return None
            body = decode_body(frame) if self._may_be_wanted(frame) else None
            if stop == frame.position + frame.span:
                frames.pop()
            self.position = stop
            if body is None or body.audience not in (None, self._marker):
                continue
            contents, offsets = self._select(frame, body, start, stop)
            if contents:
                body.contents, self.batch_bytes = _NO_CONTENTS, frame.unpacked_bytes
                self.has_delivery_times = _has_delivery_times(body)
                return contents, messages.origin_of_frame(frame, body, self._context), offsets
        return None

    def _select(
        self, frame: Frame, body: Body, start: int, stop: int
    ) -> tuple[list[bytes], Sequence[int]]:
        """The contents and offsets of the wanted messages between two positions."""
        contents, whole = body.contents, self._is_all_wanted(frame)
        if whole and len(contents) == frame.span == stop - start:
            return contents, range(start, stop)
        offsets = framing.offsets_of(frame, body)
        part = slice(bisect.bisect_left(offsets, start), bisect.bisect_left(offsets, stop))
        if whole or (period := self._period) is None:
            return contents[part], offsets[part]
        times = framing.times_of(frame.timestamp_us, body)[part]
        wanted = [period.since_us <= time_us < period.until_us for time_us in times]
        compress = itertools.compress
        return list(compress(contents[part], wanted)), list(compress(offsets[part], wanted))

    def _is_all_wanted(self, frame: Frame) -> bool:
        period = self._period
        return period is None or (
            period.since_us <= frame.earliest_us and frame.timestamp_us < period.until_us
        )

    def _may_be_wanted(self, frame: Frame) -> bool:
        """It brings the end forward if no later frame can be old enough."""
        if (period := self._period) is None:
            return True
        if frame.timestamp_us - period.disorder_us >= period.until_us and self.end is not None:
            self.end = min(self.end, frame.end)
        return period.since_us <= frame.timestamp_us and frame.earliest_us < period.until_us

    def _refill(self) -> bool:
        frames = self._reader.read()
        if self.epoch is not None and self.source.store.options().compact:
            self._check_purged(self.epoch)
        if not frames and self._reader.position > self.position:
            self._lose(self._reader.position)
        self._keep(frames)
        return bool(frames)

    def _keep(self, frames: list[Frame]) -> None:
        if len(frames) >= _MERGED_SINGLES and frames[-1].end - frames[0].position == len(frames):
            frames = merging.merged(frames, False)
        self._frames += frames[::-1]
        if len(frames) > 1:
            self._too_many = self._bytes_ahead() > self.share_bytes

    def _check_purged(self, epoch: int) -> None:
        """After a read, so that it sees whatever that has lacked."""
        source, position = self.source, self.position
        if (revision := source.store.revision(self.lane)) == self._revision:
            return
        try:
            info = source.store.lane_info(self.lane)
            if position < info.purged.end and epoch < info.purged.epoch:
                if position > info.start or source.buckets > 1:
                    error = source.missed_deletions(reader_name(self._marker))
                    if not self.counts_purged:
                        raise error
                    logger.warning("%s", error)
                    self.losses.append(range(position - info.purged.latest, position))
                self.epoch = info.purged.epoch
        except KvlogError:
            self._reopen(position)  # the frames that were read are dropped
            raise
        self._revision = revision

    def _limit_read_ahead(self) -> None:
        self._too_many = False
        excess = self._bytes_ahead() - self.share_bytes
        if excess > 0:
            while excess > 0:
                excess -= len(self._frames.pop(0).body)
            self._reopen(self._frames[0].end if self._frames else self.position)

    def _bytes_ahead(self) -> int:
        size = 0
        for frame in self._frames:
            size += len(frame.body)
        return size

    def _reopen(self, position: int) -> None:
        self._reader.close()
        self._reader = self.source.store.cursor(self.lane, position)

    def _lose(self, position: int) -> None:
        if self.reports_losses:
            self.source.report_loss(self.lane, position - self.position, self._marker)
        self.losses.append(range(self.position, position))
        self.position = position

    def _is_old(self, frame: Frame) -> bool:
        return (
            not self._lag
            or frame.end <= self._aged_end
            or now_us() - frame.timestamp_us >= self._lag * 1e6
        )

    def _young_from(self, frame: Frame) -> int:
        """The position of the next message that is too young, in a frame that is not all old."""
        start = max(self.position, self._aged_end)
        if frame.is_merged:
            body, limit_us = decode_body(frame), now_us() - self._lag * 1e6
            times = framing.times_of(frame.timestamp_us, body)
            rows = zip(framing.offsets_of(frame, body), times, strict=True)
            start = min([at for at, us in rows if at >= start and us > limit_us], default=frame.end)
        if start > self.position:
            return start
        # The wall clock may have jumped back. What was there `lag` ago is old enough all the same.
        if self._aging is None or self._aging[1] <= start:
            self._aging = steady(), self.source.store.lane_info(self.lane).end
        if steady() - self._aging[0] < self._lag:
            return start
        self._aged_end = self._aging[1]
        return self._aged_end
