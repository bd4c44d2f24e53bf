"""Sends a tombstone or a conditional message to its key, if that is not in its own partition.

Rules:

- The log's identity says `has_strays` before the first stray is stored. Until then nothing is
  searched, so a log whose keys all follow its partitioner pays nothing.
- It concerns only the messages whose sender has named no partition.
- An offset names no lane. So a condition is refused for a key that is in several partitions.
"""

import itertools
import operator
from collections.abc import Callable, Iterator

from kvlog.keys.recent import Recent
from kvlog.keys.strays import admit_strays
from kvlog.keys.terms import Term, has_stray
from kvlog.producer.batch import Indexes, PendingBatch
from kvlog.producer.routing import Route
from kvlog.validation import NO_DETAILS, Details
from kvlog_store.errors import ConfigError, ConflictError, KvlogError
from kvlog_store.format.partitioners import HASHES
from kvlog_store.protocol import LogStore
from kvlog_store.records import StoredOptions

_placing_of = operator.attrgetter("partition", "deleted", "expected_offset")
_PLAIN = _placing_of(NO_DETAILS)


def needs_placing(store: LogStore, shape: StoredOptions, key: bytes, details: Details) -> bool:
    """Whether a single message must go through `seekers`."""
    if shape.partitions == 1 or not (details.deleted or details.partition is not None):
        return False
    return _seeks(key, details) if store.identity.has_strays else _may_stray(key, details, shape)


def seekers(store: LogStore, batch: PendingBatch) -> set[int]:
    """The messages whose keys must be looked for. It admits the batch's own strays first."""
    shape, every = store.options(), batch.details or {}
    if shape.partitions == 1:
        return set()
    is_odd = map(_PLAIN.__ne__, map(_placing_of, every.values()))
    details = dict(itertools.compress(every.items(), is_odd))
    keys = list(map(batch.key_of, details))
    seeking = set(itertools.compress(details, map(_seeks, keys, details.values())))
    if not store.identity.has_strays:
        if any(map(_may_stray, keys, details.values(), itertools.repeat(shape))):
            admit_strays(store)
        elif seeking:
            store.reread_options()  # another host may have admitted some just now
    return seeking if store.identity.has_strays else set()


def _may_stray(key: bytes | None, details: Details, shape: StoredOptions) -> bool:
    if details.body is not None:  # hashing each of a Kafka client's keys would cost too much
        return details.body.keys is not None
    if key is None or details.partition is None or details.audience is not None:
        return False
    return has_stray([key], shape, details.partition * shape.buckets)


def _seeks(key: bytes | None, details: Details) -> bool:
    is_free = key is not None and details.partition is None and details.audience is None
    return is_free and (details.deleted or details.expected_offset is not None)


class Placement:
    """One batch's. Its caller holds the commit lock."""

    def __init__(
        self,
        store: LogStore,
        recent: Callable[[int], Recent],
        batch: PendingBatch,
        seeking: set[int],
        *,
        knows_ends: bool,
    ) -> None:
        self._store = store
        self._shape = store.options()
        self._recent = list(map(recent, range(self._shape.lanes)))
        self._knows_ends = knows_ends
        self._batch = batch
        self._seeking = seeking
        self._keys: set[Term] = set(map(batch.key_of, seeking))
        self._older: list[dict[Term, int]] = []
        self._earlier: dict[int, set[int]] = {}
        """The lanes that a message's key has, with those that the batch has given it by then."""
        self.catch_up()

    def catch_up(self) -> None:
        shape, self._older = self._shape, []
        own: dict[int, list[Term]] = {}
        for key in self._keys:
            own.setdefault(HASHES[shape.partitioner](key) % shape.partitions, []).append(key)
        for lane, recent in enumerate(self._recent):
            if not self._knows_ends:
                self._store.lane_info(lane)  # which asks the cluster
            recent.catch_up()
            keys = self._keys if recent.has_older_strays() else own.get(lane // shape.buckets)
            self._older.append(recent.older_offsets(keys) if keys else {})

    def advance(self, tries: int) -> None:
        """In the writer's turn, which in a folder keeps out those of the other lanes too."""
        for lane, recent in enumerate(self._recent):
            recent.advance(max(recent.end, self._store.written_end(lane)), tries)

    def rerouted(self, routes: list[Route]) -> list[Route]:
        lanes_of = {key: set(self._offsets_of(key)) for key in self._keys}
        by_lane: dict[int, list[Route]] = {}
        for _, routed, indexes, atomic in sorted(_units(routes)):
            last, lanes = indexes[-1], [routed]
            details = (self._batch.details or {}).get(last, NO_DETAILS)
            known = lanes_of.get(self._batch.key_of(last))
            if known is not None and details.audience is None:
                if last in self._seeking:
                    self._earlier[last] = known.copy()
                    lanes = self._lanes_for(details, routed, known)
                known.update(lanes)
            for lane in lanes:
                own = by_lane.setdefault(lane, [])
                if atomic or not own or own[-1][2]:
                    own.append((lane, list(indexes), atomic))
                else:
                    own[-1][1].append(last)  # type: ignore[union-attr]
        return [route for own in by_lane.values() for route in own]

    def _lanes_for(self, details: Details, routed: int, known: set[int]) -> list[int]:
        others = sorted(known.difference([routed], self._shape.other_buckets(routed)))
        is_only_elsewhere = 0 < len(others) == len(known)
        if details.expected_offset is not None:
            return others if is_only_elsewhere and len(others) == 1 else [routed]
        # A repeat is known by its lane, so that must not depend on where the key is by then.
        return others if is_only_elsewhere and not details.idempotency_key else [*others, routed]

    def refusal(self, index: int, lane: int, expected: int) -> KvlogError | None:
        """For a conditional message whose key is not in that lane alone."""
        if index not in self._seeking:
            return None
        key = self._batch.key_of(index)
        offsets = self._offsets_of(key)
        if (lanes := offsets.keys() | self._earlier[index]) <= {lane}:
            return None
        if offsets and (expected == -1 or len(lanes) == 1):
            return ConflictError(key or b"", expected, max(offsets.values()))
        return ConfigError(
            f"the key has messages in the partitions {', '.join(map(str, sorted(lanes)))}, so "
            "expected_offset could mean any of them; give partition, or erase the key"
        )

    def _offsets_of(self, key: Term) -> dict[int, int]:
        """Its newest message's, in each lane that has one."""
        pairs = enumerate(zip(self._recent, self._older, strict=True))
        found = ((lane, new.offsets.get(key, old.get(key, -1))) for lane, (new, old) in pairs)
        return dict(pair for pair in found if pair[1] >= 0)


def _units(routes: list[Route]) -> Iterator[tuple[int, int, Indexes, bool]]:
    """Each transaction and each other message, after the index of its first message."""
    for lane, indexes, atomic in routes:
        for unit in [indexes] if atomic else ([index] for index in indexes):
            yield unit[0], lane, unit, atomic
