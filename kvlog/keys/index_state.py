"""What one process knows of one lane's index. It has three parts, one after the other:

- A chain of runs.
- The *tail*: settled frames, which will make the next run.
- The *loose* part: messages whose frames may still be merged. It knows them only by their offsets,
  and is thrown away when more frames settle.
"""

import array
import bisect
import itertools
from collections.abc import Collection, Container, Iterator, Sequence

import msgspec

from kvlog.keys.runs import (
    FRAME_MASK,
    Anchor,
    Extent,
    Location,
    Run,
    RunName,
    UnreadableRunError,
    encode_run,
    frames_of,
    merge_sorted,
)
from kvlog.keys.terms import KEYS, STRAY, Term, TermKind, has_stray
from kvlog_store.format.frames import Frame, decode_body
from kvlog_store.protocol import Cache, FrameReader, LogStore
from kvlog_store.scan import frames_between

FRAME_COST = 16
"""Indexing a frame takes about as long as indexing this many of its messages."""
_COSTLY_BYTES = 512
"""And so does reading this many bytes, for one."""
_LARGEST_MERGE = 4_000_000
_FEW = 16


def cost_of(frame: Frame, kind: TermKind) -> int:
    cost = FRAME_COST + len(frame.body) // _COSTLY_BYTES
    return cost + frame.count if kind.occurs_in(frame) else cost


class IndexState:
    """It has one user at a time. After anything but a `KvlogError`, it is of no further use."""

    def __init__(self, store: LogStore, lane: int, kind: TermKind, start: int, stamp: int) -> None:
        self.runs: list[Run] = []
        self.stamp = stamp
        self.revision: int | None = None
        self.end = start
        """Of the tail."""
        self._store = store
        self._lane = lane
        self._kind = kind
        self._anchor: Anchor | None = None
        self._cursor: FrameReader | None = None
        self._start_tail(start)
        self.drop_loose()

    def drop_loose(self) -> None:
        self.reach = self.end
        """All messages before this are indexed."""
        self._loose: dict[int, list[int]] = {}

    def _start_tail(self, start: int) -> None:
        self.tail_cost = 0
        """What the frames after the last run would cost a process that is new to the lane."""
        self._tail_start = start
        self._previous = self._anchor.identity if self._anchor else None
        self._entries: list[int] = []
        self._frames = array.array("Q")

    # Stored runs.

    def load(self, cache: Cache, settled: int, distrusted: Container[RunName]) -> None:
        """Take the longest chain of stored runs that belongs to the lane as it is now."""
        names = filter(None, map(RunName.parse, cache.names()))
        for name in sorted(names, key=lambda name: (name.start, -name.end)):
            last = self.runs[-1].extent.anchor if self.runs else None
            fits = name.start == last.end if last else name.start <= self.end < name.end
            if fits and name.end <= settled and name not in distrusted:
                try:
                    run = Run.in_cache(cache, name)
                except UnreadableRunError:
                    continue
                follows = last is None or run.extent.previous == last.identity
                if follows and run.extent.stamp == self.stamp:
                    self.runs.append(run)
        while self.runs and not self._has(self.runs[-1].extent.anchor):
            self.runs.pop()
        if self.runs:
            self._anchor = self.runs[-1].extent.anchor
            self.end = self._anchor.end
            self._start_tail(self.end)
            self.drop_loose()

    def is_anchored(self, lane_start: int) -> bool:
        return self._anchor is None or self._anchor.end <= lane_start or self._has(self._anchor)

    def _has(self, anchor: Anchor) -> bool:
        """If so, the next scan need not search for the place after it."""
        cursor = self._store.cursor(self._lane, anchor.position, anchor.place)
        frames = cursor.read()
        cursor.close()
        found = frames and (frames[0].position, frames[0].identity())
        same = found == (anchor.position, anchor.identity)
        self._cursor = cursor if same and len(frames) == 1 else None
        return same

    # Growing.

    def scan(self, settled: int, most_cost: int) -> None:
        """Add frames to the tail, until `settled` or until it costs that much."""
        if self.end >= settled:
            return
        cursor = self._cursor or self._store.cursor(self._lane, self.end, 0)
        self._cursor = None
        try:
            fresh: list[int] = []
            while self.end < settled and self.tail_cost < most_cost:
                frames = list(frame for frame in cursor.read() if frame.position < settled)
                if not frames:
                    self.end = max(self.end, min(cursor.position, settled))
                    break
                fresh += self._entries_of(frames)
                last = frames[-1]
                self._anchor = Anchor(last.position, last.end, last.place, last.identity())
                self.end = last.end
                continue  # for signals: see threads.py
            self._cursor = cursor if cursor.position == self.end else None
        finally:
            cursor.close()
            self._insert(fresh)
            self.drop_loose()

    def scan_loose(self, end: int) -> None:
        """The tail must have come as far as it can."""
        rows = [
            row
            for frame in frames_between(self._store, self._lane, self.reach, end)
            for row in self._kind.offsets_in(frame)
            if row[0] is not None and self.reach <= row[1] < end
        ]
        probes = self._probes([term for term, _ in rows])
        for probe, (_, offset) in zip(probes, rows + rows[-1:], strict=False):
            self._loose.setdefault(probe, []).append(offset)
        self.reach = end

    def _probes(self, terms: Collection[Term]) -> list[int]:
        """One for each, and perhaps `STRAY` after them."""
        probes = self._kind.probes(terms)
        if self._kind is KEYS and has_stray(terms, self._store.latest_options(), self._lane):
            probes.append(STRAY)
        return probes

    def _entries_of(self, frames: list[Frame]) -> list[int]:
        kind, entries, locations, cost = self._kind, [], [], 0
        number = len(self._frames) // 2
        for frame in frames:
            cost += cost_of(frame, kind)
            if kind.occurs_in(frame):
                terms = set(kind.of_body(decode_body(frame)))
                terms.discard(None)
                if terms:
                    below = FRAME_MASK - number
                    entries += [probe - below for probe in self._probes(terms)]
                    locations += [frame.position, frame.place]
                    number += 1
        self._frames.extend(locations)
        self.tail_cost += cost
        return entries

    def _insert(self, fresh: list[int]) -> None:
        if len(fresh) > _FEW:
            self._entries += fresh
            self._entries.sort()
        else:
            for entry in fresh:
                bisect.insort(self._entries, entry)

    def flush(self, cache: Cache | None, lane_start: int) -> bool:
        """Make the tail a run, together with the last runs unless those are much larger.

        It goes into `cache`, or into memory. False if the cache did not take it.
        """
        if self._anchor is None:
            return True
        kept, entries, frames = len(self.runs), len(self._entries), len(self._frames) // 2
        for run in reversed(self.runs):
            size = run.extent.entries
            if (
                size > 2 * entries
                or size + entries > _LARGEST_MERGE
                or run.stored != bool(cache)
                or (size and run.extent.start < lane_start)  # it is on its way out
            ):
                break
            kept, entries, frames = kept - 1, entries + size, frames + run.extent.frames
        merged = self.runs[kept:]
        extent = Extent(self._tail_start, self._previous, self._anchor, self.stamp, entries, frames)
        if merged:
            first = merged[0].extent
            extent = msgspec.structs.replace(extent, start=first.start, previous=first.previous)
        name = RunName.new(extent)
        chunks = encode_run(name, extent, self._merged_entries(merged), self._merged_frames(merged))
        if cache and not cache.write(str(name), chunks):
            return False
        run = Run.in_cache(cache, name) if cache else Run.in_memory(name, b"".join(chunks))
        self.runs[kept:] = [run]
        self._start_tail(self._anchor.end)
        return True

    def _merged_entries(self, runs: list[Run]) -> Iterator[Sequence[int]]:
        def renumbered(chunks: Iterator[Sequence[int]], first: int) -> Iterator[Sequence[int]]:
            return (list(map(first.__add__, chunk)) for chunk in chunks) if first else chunks

        firsts = itertools.accumulate((run.extent.frames for run in runs), initial=0)
        sources: list[Iterator[Sequence[int]]] = [run.entry_chunks() for run in runs]
        steps = range(0, len(self._entries), 16_384)
        sources.append(self._entries[at : at + steps.step] for at in steps)
        return merge_sorted(map(renumbered, sources, firsts))

    def _merged_frames(self, runs: list[Run]) -> Iterator[Sequence[int]]:
        for run in runs:
            yield from run.frame_chunks()
        yield self._frames

    # Asking.

    def newest(self, probes: Sequence[int]) -> dict[int, Location]:
        entries, after, found = self._entries, bisect.bisect, {}
        for probe in probes if entries else ():
            if (entry := entries[after(entries, probe) - 1]) ^ probe <= FRAME_MASK:
                at = 2 * (entry & FRAME_MASK)
                found[probe] = self._frames[at], self._frames[at + 1]
        if loose := self._loose:
            found |= {probe: (loose[probe][-1], 0) for probe in probes if probe in loose}
        for run in reversed(self.runs):
            if found and not (probes := [probe for probe in probes if probe not in found]):
                break
            found |= run.newest(probes)
        return found

    def locations(self, probe: int) -> Iterator[Location]:
        """Newest first."""
        yield from zip(reversed(self._loose.get(probe, ())), itertools.repeat(0))
        for frame in frames_of(self._entries, probe):
            yield self._frames[2 * frame], self._frames[2 * frame + 1]
        for run in reversed(self.runs):
            yield from run.locations(probe)
