"""A lane's index, which names the frames that may hold a term. Whoever asks brings it up to date.

Rules:

- It is derived data. It may name too many frames, never too few, and its users read those that it
  names. So hashes that collide, and messages that have gone since, cost only time.
- It covers only confirmed messages, and runs cover only settled frames.
- Stored runs count only if they belong to the lane as it is now: see `Anchor` and `Extent.stamp`.
- Nobody waits for another process. One that cannot change the stored runs keeps its own in memory.
"""

import array
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import xxhash

from kvlog.keys.index_state import IndexState
from kvlog.keys.runs import Location, RunName, UnreadableRunError
from kvlog.keys.strays import Strays
from kvlog.keys.terms import IDEMPOTENCY, KEYS, STRAY, TermKind
from kvlog_store.clock import Deadline, steady
from kvlog_store.errors import KvlogError
from kvlog_store.protocol import Cache, LogStore
from kvlog_store.records import LaneInfo, StoredOptions
from kvlog_store.threads import new_lock

SHORT_TAIL = 2048
"""The cost of the frames that a reader leaves for the next to index: under a millisecond."""
_LONGEST_TAIL = 200_000
_TRIES = 4
_CACHE_PAUSE_SECONDS = 30.0
_REBUILD_PAUSE_FACTOR = 4
"""While a lane is rewritten file by file, rebuilding takes at most a fifth of the time."""

_T = TypeVar("_T")


class LaneIndex:
    def __init__(self, store: LogStore, lane: int, kind: TermKind) -> None:
        self.store = store
        self.lane = lane
        self.kind = kind
        self._cache = _cache_of(store, kind, lane)
        self._lock = new_lock()
        self._state: IndexState | None = None
        """None while it is in use, so that an interrupt cannot leave it half changed."""
        self.is_behind = False
        """Set by whoever finds that loose messages have settled, and so have better locations."""
        self._distrusted: set[RunName] = set()
        self._cache_pause = self._rebuild_pause = Deadline(0)

    @property
    def settled(self) -> int:
        """The frames that end by this are known to keep their bounds."""
        return state.end if (state := self._state) else 0

    @property
    def outlasts_process(self) -> bool:
        return self._cache is not None

    def update(self, end: int, tail: int = SHORT_TAIL) -> None:
        """Cover the lane up to `end`. Once the frames after the last run cost `tail`, add a run."""
        self._ask(bool, end, tail)

    def newest(self, probes: Sequence[int], end: int, tail: int) -> dict[int, Location]:
        """The last frame that may have each term. It may lie past `end`."""
        return self._ask(lambda state: state.newest(probes), end, tail)

    def locate(
        self, probe: int, span: range, most: int | None, end: int, tail: int = SHORT_TAIL
    ) -> "array.array[int]":
        """The position and place of the newest few frames that may have the term in `span`."""

        def locate(state: IndexState) -> "array.array[int]":
            found = array.array("Q")
            earlier = itertools.dropwhile(lambda at: at[0] >= span.stop, state.locations(probe))
            for location in itertools.islice(earlier, most):
                found.extend(location)
                if location[0] <= span.start:
                    break
            return found

        return self._ask(locate, end, tail)

    def _ask(self, question: Callable[[IndexState], _T], end: int, tail: int) -> _T:
        with self._lock:
            for tries in itertools.count(1):
                state, self._state = self._state, None
                try:
                    revision = self.store.revision(self.lane)
                    if not (state and state.reach >= end and state.revision == revision) or (
                        state.tail_cost >= tail or self.is_behind
                    ):
                        state = self._updated(state, revision, end, tail)
                    answer = question(state)
                except UnreadableRunError as error:
                    self._distrusted.add(error.args[0])
                    if tries >= _TRIES:
                        self._cache_pause = Deadline(_CACHE_PAUSE_SECONDS)
                    continue
                self._state = state
                break
            return answer

    def _updated(self, state: IndexState | None, revision: int, end: int, tail: int) -> IndexState:
        self.is_behind = False
        try:
            info, began = self.store.lane_info(self.lane, end), steady()
            stamp = _stamp(info, self.store.options())
            if fresh := not (state and self._still_holds(state, info, stamp, revision)):
                state = self._loaded(info, stamp)
            assert state is not None
            state.runs = list(run for run in state.runs if run.name.end > info.start)
            state.scan(info.settled, tail)
            if state.tail_cost >= tail:
                state = self._with_runs(state, info, tail, current=state.stamp == stamp != 0)
            if state.revision != revision:
                state.drop_loose()
            if state.reach < (end := min(end, info.end)):
                state.scan_loose(end)
        except KvlogError:
            if not self._cache:  # all the work so far would be lost
                self._state = state
            raise
        if fresh:
            self._rebuild_pause = Deadline(_REBUILD_PAUSE_FACTOR * (steady() - began))
        state.revision = revision
        return state

    def _still_holds(self, state: IndexState, info: LaneInfo, stamp: int, revision: int) -> bool:
        if state.end > info.end:
            return False
        if state.stamp != stamp:  # messages have only gone, so it is right but out of date
            return not (stamp and self._rebuild_pause.passed())
        return state.revision == revision or state.is_anchored(info.start)

    def _loaded(self, info: LaneInfo, stamp: int) -> IndexState:
        state = IndexState(self.store, self.lane, self.kind, info.start, stamp)
        if stamp and (cache := self._usable_cache()):
            state.load(cache, info.settled, self._distrusted)
        return state

    def _with_runs(
        self, state: IndexState, info: LaneInfo, tail: int, *, current: bool
    ) -> IndexState:
        cache = self._usable_cache() if current else None
        with cache.try_lock() if cache else contextlib.nullcontext(False) as locked:
            if cache and locked:
                if {str(run.name) for run in state.runs} != set(cache.names()):
                    info = self.store.lane_info(self.lane)  # others may have come further
                    state = self._loaded(info, state.stamp)
                    state.scan(info.settled, tail)
                    _remove_others(cache, state)
                    self._distrusted.clear()
            else:
                cache = None
            while state.tail_cost >= tail:
                state.scan(info.settled, _LONGEST_TAIL)
                if not state.flush(cache, info.start):
                    cache, self._cache_pause = None, Deadline(_CACHE_PAUSE_SECONDS)
                elif cache:
                    _remove_others(cache, state)
                state.scan(info.settled, tail)
                continue  # for signals: see threads.py
        return state

    def _usable_cache(self) -> Cache | None:
        return self._cache if self._cache_pause.passed() else None


def _stamp(info: LaneInfo, shape: StoredOptions) -> int:
    """0 while a rewrite is unfinished: a power cut could bring its messages back."""
    if info.rewrite_id is None:
        return 0
    facts = info.rewrite_id, info.gaps, shape.partitions, shape.partitioner
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(facts)) | 1


def _cache_of(store: LogStore, kind: TermKind, lane: int) -> Cache | None:
    return store.cache(f"{kind.name}-{lane}")


def remove_stored_runs(store: LogStore, lane: int) -> None:
    """After a rewrite, which has made them void."""
    for kind in (KEYS, IDEMPOTENCY):
        cache = _cache_of(store, kind, lane)
        if cache and cache.names():
            with cache.try_lock() as locked:
                for name in cache.names() if locked else ():
                    cache.remove(name)


def _remove_others(cache: Cache, state: IndexState) -> None:
    for name in set(cache.names()) - {str(run.name) for run in state.runs}:
        cache.remove(name)


class Indexes:
    """Those of one opening of a log. Each is made at its first use."""

    def __init__(self, store: LogStore) -> None:
        self._store = store
        self._made: dict[tuple[str, int], LaneIndex] = {}
        self.strays = Strays(store, self._has_stray)

    def of(self, kind: TermKind, lane: int) -> LaneIndex:
        return self._made.get((kind.name, lane)) or self._made.setdefault(
            (kind.name, lane), LaneIndex(self._store, lane, kind)
        )

    def _has_stray(self, lane: int) -> bool:
        end = self._store.lane_info(lane).end
        return bool(end and self.of(KEYS, lane).newest([STRAY], end, SHORT_TAIL))
