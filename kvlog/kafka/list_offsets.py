"""ListOffsets. A record's timestamp is its event time, by which a log is not ordered."""

import bisect
import weakref

from kvlog.kafka.client import Client
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Decoded, Values
from kvlog.kafka.topics import Found, Topic, Topics
from kvlog_store.format.frames import ExtendedBody, Frame, decode_body, offsets_of
from kvlog_store.protocol import LogStore
from kvlog_store.scan import frames_between
from kvlog_store.threads import new_lock

_LATEST, _EARLIEST = -1, -2
_STRIDE_BYTES = 1024 * 1024


class TimeIndex:
    """The latest event time before each of some offsets, as far as searches have read the lane."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._offsets = [0]
        self._latest_us = [-(2**63)]

    def first_from(self, store: LogStore, lane: int, time_us: int) -> tuple[int, int] | None:
        """The offset and time of the first message whose event time is at least `time_us`."""
        with self._lock:
            info = store.lane_info(lane)
            if self._offsets[-1] > info.end:  # it was restored to an older state
                del self._offsets[1:], self._latest_us[1:]
            at = bisect.bisect_left(self._latest_us, time_us) - 1
            latest_us, size = self._latest_us[at], 0
            for frame in frames_between(store, lane, max(info.start, self._offsets[at]), info.end):
                if (times := _event_times(frame)) and (newest_us := max(times)) > latest_us:
                    if newest_us >= time_us:
                        rows = zip(offsets_of(frame, decode_body(frame)), times, strict=True)
                        return next(row for row in rows if row[1] >= time_us)
                    latest_us = newest_us
                size += frame.weight
                if size >= _STRIDE_BYTES and frame.end > self._offsets[-1]:
                    self._offsets.append(frame.end)
                    self._latest_us.append(max(latest_us, self._latest_us[-1]))
                    size = 0
            return None


def _event_times(frame: Frame) -> list[int]:
    body = decode_body(frame)
    if body.audience is not None:
        return []
    if isinstance(body, ExtendedBody) and body.event_times:
        return [frame.timestamp_us if given is None else given for given in body.event_times]
    return [frame.timestamp_us] * len(body.contents)


class ListOffsetsApi:
    def __init__(self, topics: Topics) -> None:
        self._topics = topics
        self._indexes = weakref.WeakKeyDictionary[Topic, dict[int, TimeIndex]]()

    async def list_offsets(self, request: Request, _: Client) -> Values:
        found = await self._topics.find(each.name for each in request.body.topics)
        topics = []
        for each in request.body.topics:
            partitions = [await self._answer(found, each.name, p) for p in each.partitions]
            topics.append({"name": each.name, "partitions": partitions})
        return {"topics": topics}

    async def _answer(self, found: Found, name: str, wanted: Decoded) -> Values:
        lane, answer = wanted.partition_index, {"partition_index": wanted.partition_index}
        try:
            topic = found.topic(name, lane)
            if wanted.timestamp in (_LATEST, _EARLIEST):
                info = await topic.run(topic.store.lane_info, lane)
                return answer | {"offset": info.end if wanted.timestamp == _LATEST else info.start}
            if wanted.timestamp < 0:
                raise KafkaError(Code.UNSUPPORTED_VERSION)
            index = self._indexes.setdefault(topic, {}).setdefault(lane, TimeIndex())
            first = await topic.run(index.first_from, topic.store, lane, wanted.timestamp * 1000)
        except KafkaError as error:
            return answer | error.fields()
        return answer | ({"offset": first[0], "timestamp": first[1] // 1000} if first else {})
