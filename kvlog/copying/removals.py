"""Finds the messages of a standby's lane that erasing or compaction has taken from the source.

Rules:

- A hole counts only while the destination has all that the source had when it was made. Otherwise
  the newer message, for whose sake it was made, might exist on neither side.
- No message goes that the source still has.
- Superseded messages stay in a destination that is not compacted. Only whole keys go from there.
- What the source has lost by retention or damage stays, unless its key is erased. But once
  tombstones have expired, nobody knows which keys they deleted. So the keyed messages before the
  source's start then go too.
"""

import bisect
import functools
from collections.abc import Collection, Generator, Sequence

import msgspec
import xxhash

from kvlog.keys.erasure import digest_of
from kvlog_store.format.frames import Frame, decode_body, keeping, keys_of, offsets_of
from kvlog_store.format.holes import holes_in
from kvlog_store.protocol import LogStore, RewritableLog
from kvlog_store.records import Erasure, LaneInfo
from kvlog_store.scan import frames_between

_REMEMBERED_KEYS = 1024


class OvertakenError(Exception):
    """The source was rewritten again, in favour of messages that the destination lacks.

    It also ends a removal that is cancelled.
    """


def erasures_of(log: LogStore) -> list[Erasure]:
    return log.erasures() if isinstance(log, RewritableLog) else []


def keeps_superseded(source: LogStore, destination: LogStore) -> bool:
    return source.options().compact and not destination.options().compact


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value))


def removals_of(
    source: LogStore, destination: LogStore, infos: Sequence[LaneInfo], erasures: list[Erasure]
) -> str:
    """A standby's `mirrored`: a hash of the rewrites, and the erasures' count and hash."""
    state: object = source.identity.mirrored, [info.rewrite_id for info in infos]
    is_costly = source.options().compact and not isinstance(destination, RewritableLog)
    if is_costly or keeps_superseded(source, destination):
        state = source.identity.mirrored, [info.purged.end for info in infos]
    return f"{_hash(state)} {len(erasures)} {_hash(erasures)}"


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
        *,
        whole_keys: bool,
    ) -> None:
        """The destination ends at `held`, which is not before the lane's end in `infos`."""
        self.info = infos[lane]
        self._source, self._lane, self._held = source, lane, held
        erased, log_id = (
            dict(sorted((e.digest, e.ends[lane]) for e in erasures)),
            source.identity.id,
        )
        self._end_of = functools.lru_cache(_REMEMBERED_KEYS)(
            lambda key: erased.get(digest_of(log_id, key), 0)
        )
        self._erased_end = max(erased.values(), default=0)
        self.is_cancelled = False
        partition = lane, *source.options().other_buckets(lane)
        self._has_purged = any(infos[each].purged.end for each in partition)
        self._keyed_end = self.info.start * self._has_purged
        self._sparse = self.info.sparse if self._has_purged or not whole_keys else ()
        self._whole_keys = whole_keys
        self._revision: int | None = None
        self._originals: Generator[Frame, None, None] | None = None
        self._original: Frame | None = None
        self._position = -1

    def finds_in(self, log: LogStore, span: range) -> bool:
        parts = [range(by_key := max(self._erased_end, self._keyed_end))]
        parts += [range(max(s.start, by_key), s.end) for s in self._sparse if s.holes]
        return any(
            self.change(frame) is not frame
            for part in parts
            if (start := max(part.start, span.start)) < (end := min(part.stop, span.stop))
            for frame in frames_between(log, self._lane, start, end)
        )

    def change(self, frame: Frame) -> Frame:
        """The frame itself if nothing of it goes."""
        if self.is_cancelled:
            raise OvertakenError
        is_sparse = any(s.start < frame.end and frame.position < s.end for s in self._sparse)
        by_key = frame.position < max(self._erased_end, self._keyed_end)
        if not (frame.count and (is_sparse or by_key)):
            return frame
        body = decode_body(frame)
        offsets, keys = offsets_of(frame, body), keys_of(body)
        erased = self._erased_among(offsets, keys) if frame.position < self._erased_end else set()
        originals, gone = self._overlapping(frame) if is_sparse or erased else [], set[int]()
        for each in filter(holes_in, originals if is_sparse else ()):
            first, stop = (bisect.bisect_left(offsets, at) for at in (each.position, each.end))
            gone.update(offsets[first:stop])
        rows = zip(offsets, keys, strict=True)
        if frame.position < (end := self._keyed_end):
            gone.update(n for n, key in rows if n < end and key is not None)
        if gone and self._whole_keys:
            rows = zip(offsets, keys, strict=True)
            gone -= {n for n, key in rows if hash(key) in self._living}
        gone |= erased
        for each in originals:
            gone.difference_update(offsets_of(each, decode_body(each)))
        if not gone:
            return frame
        return keeping(frame, body, [index for index, n in enumerate(offsets) if n not in gone])

    def _erased_among(self, offsets: Sequence[int], keys: Sequence[bytes | None]) -> set[int]:
        ends = {key: end for key in set(keys) if key is not None and (end := self._end_of(key))}
        rows = zip(offsets, keys, strict=True) if ends else ()
        return {n for n, key in rows if key is not None and n < ends.get(key, 0)}

    def _overlapping(self, frame: Frame) -> list[Frame]:
        """The source's frames, as far as it still has them."""
        if frame.position != self._position or self._originals is None:
            self._originals = frames_between(self._source, self._lane, frame.position, self._held)
            self._original = next(self._originals, None)
        self._position, found = frame.end, []
        while (original := self._original) and original.position < frame.end:
            found.append(original)
            if original.end > frame.end:
                break
            self._original = next(self._originals, None)
        self._check_source()
        return found

    @functools.cached_property
    def _living(self) -> set[int]:
        """The hashes of the keys that the source has."""
        frames = frames_between(self._source, self._lane, 0, self._held)
        hashes = {hash(key) for frame in frames for key in keys_of(decode_body(frame))}
        self._check_source()
        return hashes

    def _check_source(self) -> None:
        if (revision := self._source.revision(self._lane)) != self._revision:
            now = self._source.lane_info(self._lane)
            if now.end > self._held and not now.rewrite_id == self.info.rewrite_id is not None:
                raise OvertakenError
            self._revision, self._keyed_end = revision, now.start * self._has_purged
