"""Finds the messages of a standby's lane that erasing or compaction has taken from the source.

Rules:

- A hole counts only while the destination has all that the source had when it was made. Otherwise
  the newer message, for whose sake it was made, might exist on neither side.
- What the source has lost by retention or damage stays, unless its key is erased. But once
  tombstones have expired, nobody knows which keys they deleted. So the keyed messages before the
  source's start then go too.
"""

import functools
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from kvlog.keys.erasure import digest_of
from kvlog_store.format.frames import Frame, decode_body, keeping, keys_of, offsets_of
from kvlog_store.format.holes import holes_in
from kvlog_store.protocol import LogStore, RewritableLog
from kvlog_store.records import Erasure, LaneInfo
from kvlog_store.scan import frames_between


class OvertakenError(Exception):
    """The source was rewritten again, in favour of messages that the destination lacks."""


def erasures_of(log: LogStore) -> list[Erasure]:
    return log.erasures() if isinstance(log, RewritableLog) else []


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value))


class Mirrored(NamedTuple):
    """The removals that a standby has followed."""

    rewrites: str
    """A hash that changes with each one that it has to follow."""
    erasures: int
    erasures_hash: str

    @classmethod
    def of(
        cls,
        source: LogStore,
        destination: LogStore,
        infos: Sequence[LaneInfo],
        erasures: list[Erasure],
    ) -> "Mirrored":
        state: object = source.identity.mirrored, [info.rewrite_id for info in infos]
        if source.options().compact and not isinstance(destination, RewritableLog):
            state = source.identity.mirrored, [info.purged.end for info in infos]
        return cls(_hash(state), len(erasures), _hash(erasures))

    def __str__(self) -> str:
        return " ".join(map(str, self))


def unfollowed(erasures: list[Erasure], mirrored: str | None) -> list[Erasure]:
    _, count, hashed = (mirrored or "- 0 -").split()
    return erasures[int(count) :] if _hash(erasures[: int(count)]) == hashed else erasures


class LaneRemoval:
    """What goes from one lane. Frames that follow each other take one pass over the source."""

    def __init__(
        self,
        source: LogStore,
        lane: int,
        infos: Sequence[LaneInfo],
        erasures: Collection[Erasure],
        held: int,
    ) -> None:
        """The destination ends at `held`, which is not before the lane's end in `infos`."""
        self.info = info = infos[lane]
        self._source, self._lane, self._held = source, lane, held
        self._digest_of = functools.partial(digest_of, source.identity.id)
        self._erased = dict(sorted((each.digest, each.ends[lane]) for each in erasures))
        lost_end = max([info.start, *(end for _, end in info.gaps)])  # after it, holes tell all
        self._erased_end = min(lost_end, max(self._erased.values(), default=0))
        partition = lane, *source.options().other_buckets(lane)
        self._keyed_end = info.start * any(infos[each].purged.end for each in partition)
        self._revision: int | None = None
        self._originals: Generator[Frame, None, None] | None = None
        self._original: Frame | None = None
        self._position = -1

    def finds_in(self, log: LogStore, span: range) -> bool:
        parts = [range(max(self._erased_end, self._keyed_end))]
        parts += [range(each.start, each.end) for each in self.info.sparse if each.holes]
        return any(
            self.change(frame) is not frame
            for part in parts
            if (start := max(part.start, span.start)) < (end := min(part.stop, span.stop))
            for frame in frames_between(log, self._lane, start, end)
        )

    def change(self, frame: Frame) -> Frame:
        """The frame itself if nothing of it goes."""
        originals = list(self._with_holes(frame)) if frame.count else []
        by_key = frame.count and frame.position < max(self._erased_end, self._keyed_end)
        if not (originals or by_key):
            return frame
        body = decode_body(frame)
        offsets, gone = offsets_of(frame, body), set[int]()
        for original in originals:
            kept = set(offsets_of(original, decode_body(original)))
            gone.update(
                n for n in offsets if original.position <= n < original.end and n not in kept
            )
        for key, offset in zip(keys_of(body), offsets, strict=True) if by_key else ():
            if key is not None and (
                offset < self._keyed_end
                or offset < min(self._erased_end, self._erased.get(self._digest_of(key), 0))
            ):
                gone.add(offset)
        return keeping(frame, body, [at for at, n in enumerate(offsets) if n not in gone])

    def _with_holes(self, frame: Frame) -> Iterator[Frame]:
        """The source's frames that overlap this one, and may lack something of it."""
        if not any(s.start < frame.end and frame.position < s.end for s in self.info.sparse):
            return
        if frame.position != self._position or self._originals is None:
            self._originals = frames_between(self._source, self._lane, frame.position, self._held)
            self._original = next(self._originals, None)
        self._position = frame.end
        while (original := self._original) and original.position < frame.end:
            if holes_in(original) and (original.position, original.body) != (
                frame.position,
                frame.body,
            ):
                self._check_not_overtaken()
                yield original
            if original.end > frame.end:
                return
            self._original = next(self._originals, None)

    def _check_not_overtaken(self) -> None:
        if (revision := self._source.revision(self._lane)) != self._revision:
            now = self._source.lane_info(self._lane)
            if now.end > self._held and not now.rewrite_id == self.info.rewrite_id is not None:
                raise OvertakenError
            self._revision = revision
