"""ListOffsets. A record's timestamp is its event time, by which a log is not ordered."""

import bisect
import weakref
from collections.abc import Iterator

from kvlog.kafka.client import Client, ClientGone
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Decoded, Values
from kvlog.kafka.topics import Found, Topic, Topics
from kvlog_store.format.frames import decode_body, event_times_of, offsets_of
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

    def search(self, store: LogStore, lane: int, time_us: int) -> Iterator[Values | None]:
        """Looks for the first message whose event time is at least `time_us`.

        It gives None after each stride, so that a long search can share its thread.
        """
        info = store.lane_info(lane)
        with self._lock:
            if self._offsets[-1] > info.end:  # it was restored to an older state
                del self._offsets[1:], self._latest_us[1:]
            at = bisect.bisect_left(self._latest_us, time_us) - 1
            start, latest_us, size = max(info.start, self._offsets[at]), self._latest_us[at], 0
        for frame in frames_between(store, lane, start, info.end):
            body = decode_body(frame)
            times = event_times_of(frame.timestamp_us, body) if body.audience is None else []
            if (latest_us := max([latest_us, *times])) >= time_us:
                index = next(index for index, each in enumerate(times) if each >= time_us)
                yield {"offset": offsets_of(frame, body)[index], "timestamp": times[index] // 1000}
                return
            if (size := size + frame.weight) >= _STRIDE_BYTES:
                self._note(frame.end, latest_us)
                size = 0
                yield None
        yield {"end": info.end}

    def _note(self, offset: int, latest_us: int) -> None:
        with self._lock:
            if offset > self._offsets[-1]:
                self._offsets.append(offset)
                self._latest_us.append(max(latest_us, self._latest_us[-1]))


class ListOffsetsApi:
    def __init__(self, topics: Topics) -> None:
        self._topics = topics
        self._indexes = weakref.WeakKeyDictionary[Topic, dict[int, TimeIndex]]()

    async def list_offsets(self, request: Request, client: Client) -> Values:
        found = await self._topics.find(each.name for each in request.body.topics)
        topics = []
        for each in request.body.topics:
            partitions = [await self._answer(found, each.name, p, client) for p in each.partitions]
            if request.version == 0:
                partitions = list(map(_as_list, each.partitions, partitions))
            topics.append({"name": each.name, "partitions": partitions})
        return {"topics": topics}

    async def _answer(self, found: Found, name: str, wanted: Decoded, client: Client) -> Values:
        lane, answer = wanted.partition_index, {"partition_index": wanted.partition_index}
        try:
            topic = found.topic(name, lane)
            if wanted.timestamp in (_LATEST, _EARLIEST):
                info = await topic.run(topic.store.lane_info, lane)
                return answer | {"offset": info.end if wanted.timestamp == _LATEST else info.start}
            if wanted.timestamp < 0:
                raise KafkaError(Code.UNSUPPORTED_VERSION)
            index = self._indexes.setdefault(topic, {}).setdefault(lane, TimeIndex())
            search = index.search(topic.store, lane, wanted.timestamp * 1000)
            while (first := await topic.run(search.__next__)) is None:
                if client.gone:
                    raise ClientGone
        except KafkaError as error:
            return answer | error.fields()
        return {**answer, **first}


def _as_list(wanted: Decoded, answer: Values) -> Values:
    """The first version names where to read from, so it has an offset after the last time too."""
    offsets = [answer[name] for name in ("offset", "end") if name in answer]
    return {**answer, "old_style_offsets": offsets[: max(0, wanted.max_num_offsets)]}
