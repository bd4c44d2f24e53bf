"""Keeps a lane's consumer between two fetches, so that the next need not seek or decode again."""

import collections
from typing import NamedTuple

from kvlog.kafka.limits import KIB, MIB
from kvlog.kafka.topics import Topic
from kvlog_readers.lane import Lane, Style
from kvlog_store.clock import steady
from kvlog_store.records import Progress
from kvlog_store.threads import new_lock

_MOST_BYTES = 48 * MIB
_READ_AHEAD_BYTES = 512 * KIB
_KEPT_SECONDS = 2.0
_IN_LOG_ORDER = Style("lane", schedules=False)


class _Kept(NamedTuple):
    consumer: Lane
    revision: int
    weight: int
    expires: float


class ReaderCache:
    """Safe from any thread. A consumer without a marker holds only memory, so it can be dropped."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._kept = collections.OrderedDict[tuple[Topic, int, int], _Kept]()
        self._weight = 0

    def take(self, topic: Topic, lane: int, offset: int, revision: int) -> Lane:
        """With another `revision`, what a kept one has fetched may have been erased."""
        with self._lock:
            kept = self._remove((topic, lane, offset))
        if kept and kept.revision == revision:
            return kept.consumer
        return Lane(topic.source, lane, Progress(position=offset), _IN_LOG_ORDER)

    def keep(self, topic: Topic, consumer: Lane, revision: int) -> None:
        key = topic, consumer.number, consumer.progress.unread
        weight = 2 * consumer.fetcher.batch_bytes + _READ_AHEAD_BYTES
        with self._lock:
            self._remove(key)
            self._kept[key] = _Kept(consumer, revision, weight, steady() + _KEPT_SECONDS)
            self._weight += weight
        self.trim()

    def trim(self) -> None:
        with self._lock:
            while self._kept:
                key, oldest = next(iter(self._kept.items()))
                # One stays whatever it weighs, or each fetch would decode a huge frame again.
                fits = self._weight <= _MOST_BYTES or len(self._kept) == 1
                if fits and steady() < oldest.expires:
                    break
                self._remove(key)

    def _remove(self, key: tuple[Topic, int, int]) -> _Kept | None:
        if kept := self._kept.pop(key, None):
            self._weight -= kept.weight
        return kept
