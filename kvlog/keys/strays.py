"""Spares a lookup the lanes that cannot have its key.

A *stray* is a message whose sender chose another partition than its key's own. A key can only be in
its own partition, or in a lane that has strays.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import attrs

from kvlog_readers.source import Source
from kvlog_store.format.partitioners import HASHES
from kvlog_store.protocol import LogStore, RewritableLog
from kvlog_store.records import FORMAT_VERSION


def admit_strays(store: LogStore) -> None:
    """Before the first is stored."""
    if not store.identity.has_strays:
        store.amend(functools.partial(attrs.evolve, has_strays=True))


def inherit_strays(source: LogStore, copy: LogStore) -> None:
    if source.identity.may_have_strays:
        admit_strays(copy)


class _Known(NamedTuple):
    among: list[int]
    """The `Source.lanes` that it is for."""
    ends: list[int]
    """`known_ends`, from before the lanes were looked at."""
    with_strays: set[int]


class Strays:
    def __init__(self, store: LogStore, has_stray: Callable[[int], bool]) -> None:
        """`has_stray(lane)` may also be true of a lane that has none."""
        self._store = store
        self._has_stray = has_stray
        self.knows_ends = (
            isinstance(store, RewritableLog) and store.identity.format == FORMAT_VERSION
        )
        """`known_ends` may lack the appends of a cluster's other hosts, or of an older release."""
        self._known = _Known([], [], set())
        """It is replaced whole, so that threads need no lock."""

    def narrowed(self, source: Source, key: bytes) -> Source:
        """The same, with only the lanes that may have the key."""
        shape = source.shape
        if shape.partitions == 1 or not self.knows_ends:
            return source
        partition = HASHES[shape.partitioner](key) % shape.partitions
        first = partition * shape.buckets
        own = range(first, first + shape.buckets) if partition in source.partitions else ()
        narrow = copy.copy(source)
        narrow.lanes = sorted(self._lanes_among(source.lanes).union(own))
        return narrow

    def _lanes_among(self, lanes: list[int]) -> set[int]:
        known, ends = self._known, self._store.known_ends()
        if known.among is not lanes:
            changed = set(lanes)
        elif known.ends != ends:
            grown = itertools.compress(itertools.count(), map(operator.ne, known.ends, ends))
            changed = set(grown).intersection(lanes)
        else:
            return known.with_strays
        found = set(filter(self._has_stray, changed))
        if known.among is lanes:
            found |= known.with_strays - changed
        self._known = _Known(lanes, ends, found)
        return found
