"""What a read of a compacted lane owes its caller, whatever is compacted while it runs."""

import array
import bisect
import contextlib
from collections.abc import Iterator
from typing import Any

from kvlog_readers.fetcher import Fetcher
from kvlog_readers.messages import Batch, Message
from kvlog_readers.source import Source
from kvlog_store.format.frames import MAX_POSITION
from kvlog_store.records import LaneInfo


class Census:
    """The offset and the key's hash of each message that the read is to give.

    If one has gone when the read comes to it, the read ends with that key's next message instead.
    """

    def __init__(self, source: Source, lane: int) -> None:
        self.offsets = array.array("q")
        self._hashes = array.array("q")
        self._source = source
        self._lane = lane
        self._owed: dict[int, int] = {}
        self._successors: Iterator[Batch[Any]] | None = None

    def add(self, message: Message[Any]) -> None:
        self.offsets.append(message.offset or 0)
        self._hashes.append(hash(message.key))

    def next(self, fetcher: Fetcher) -> Batch[Any] | None:
        start, batch = fetcher.position, fetcher.next()
        if batch:
            self._compare(range(start, fetcher.position), batch)
            return batch
        if self._successors is None:
            self._compare(range(start, MAX_POSITION), ())
            self._owed.pop(hash(None), None)
            self._successors = self._find_successors()
        return next(self._successors, None)

    def _compare(self, span: range, batch: Batch[Any] | tuple[()]) -> None:
        offsets, owed = self.offsets, self._owed
        listed = range(*(bisect.bisect_left(offsets, at) for at in (span.start, span.stop)))
        if owed or len(listed) != len(batch):
            given = {message.offset for message in batch}
            for index in listed:
                if offsets[index] in given:
                    owed.pop(self._hashes[index], None)
                else:
                    owed[self._hashes[index]] = offsets[index]

    def _find_successors(self) -> Iterator[Batch[Any]]:
        source, lane, owed = self._source, self._lane, self._owed
        start = min(owed.values(), default=0)
        info: LaneInfo | None = source.store.lane_info(lane) if owed else None
        while info and owed:
            with contextlib.closing(Fetcher(source, lane, start, end=info.end)) as fetcher:
                while owed and (batch := fetcher.next()):
                    for index, message in enumerate(batch):
                        if owed.get(key := hash(message.key), MAX_POSITION) < batch.offsets[index]:
                            del owed[key]
                            yield batch[index : index + 1]
                        continue  # for signals: see threads.py
                    continue
            start, info = info.end, source.overtaken(lane, info)
