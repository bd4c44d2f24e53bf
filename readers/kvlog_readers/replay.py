"""Reading what is stored now, with no thread and no marker."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from kvlog_readers.fetcher import Fetcher, Source
from kvlog_readers.messages import Batch, Message
from kvlog_store.format.frames import Frame
from kvlog_store.protocol import LogStore
from kvlog_store.records import LaneInfo


def frames_between(log: LogStore, lane: int, start: int, end: int) -> Generator[Frame, None, None]:
    """Those that have a position from `start` and before `end`."""
    with contextlib.closing(log.cursor(lane, start)) as cursor:
        while cursor.position < end and (frames := cursor.read()):
            yield from (frame for frame in frames if frame.position < end)


def lane_batches(
    source: Source, since_us: int | None, until_us: int | None, check_open: Callable[[], object]
) -> list[Iterator[Batch[Any]]]:
    """An iterator for each lane, which ends where the lane ends at this call."""

    def batches(lane: int, info: LaneInfo) -> Iterator[Batch[Any]]:
        def wanted(frame: Frame) -> bool:
            if until_us is not None and frame.timestamp_us >= until_us:
                if frame.timestamp_us - info.disorder_us >= until_us:
                    fetcher.end = frame.position  # no later frame is old enough
                return False
            return since_us is None or frame.timestamp_us >= since_us

        check_open()
        start = info.start if since_us is None else source.store.seek_time(lane, since_us)
        bounded = since_us is not None or until_us is not None
        fetcher = Fetcher(source, lane, start, end=info.end, wanted=wanted if bounded else None)
        with contextlib.closing(fetcher):
            while batch := fetcher.next():
                yield batch
                check_open()

    return [batches(lane, source.store.lane_info(lane)) for lane in source.lanes()]


def merged(lanes: list[Iterator[Batch[Any]]]) -> Iterator[Message[Any]]:
    streams = [itertools.chain.from_iterable(batches) for batches in lanes]
    return streams[0] if len(streams) == 1 else heapq.merge(*streams, key=_order)


def _order(message: Message[Any]) -> tuple[int, str, int]:
    origin = message._origin
    return origin.timestamp_us, origin.sender, message.id
