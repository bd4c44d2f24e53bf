"""Fetch. There are no fetch sessions, so each request names all its partitions."""

import asyncio
import functools
from collections.abc import Callable

from kvlog.aio.threads import wake
from kvlog.kafka import limits
from kvlog.kafka.client import Client
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.batches import empty_batch, encode_batch
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Decoded, Values
from kvlog.kafka.reader_cache import ReaderCache
from kvlog.kafka.topics import Topic, Topics
from kvlog.kafka.watch import Extent
from kvlog_store.errors import CorruptionError, KvlogError, UnsupportedFormatError

_LONGEST_WAIT_SECONDS = 30.0
_MOST_AWAITED_BYTES = 256 * limits.KIB
"""A higher `min_bytes` counts as this, since what has been read is held while waiting."""
_LEAST_RECORD_BYTES = 7
_TICK_SHARE = 10


class _Partition:
    __slots__ = ("batches", "error", "extent", "lane", "offset", "room")

    def __init__(self, wanted: Decoded) -> None:
        self.lane: int = wanted.partition
        self.offset: int = wanted.fetch_offset
        """After what has been read."""
        self.room: int = wanted.partition_max_bytes
        self.batches: list[bytes] = []
        self.extent: Extent | None = None
        self.error = Code.NONE

    def answer(self) -> Values:
        if self.error or self.extent is None:
            return {"partition_index": self.lane, "error_code": self.error}
        end = max(self.extent.end, self.offset)
        return {
            "partition_index": self.lane,
            "high_watermark": end,
            "last_stable_offset": end,
            "log_start_offset": self.extent.start,
            "records": b"".join(self.batches),
        }


class _Fetch:
    __slots__ = ("over", "room", "size")

    def __init__(self, room: int) -> None:
        self.room = room
        self.size = 0
        self.over = False
        """Whether waiting would be of no use, because of an error or for lack of room."""


class FetchApi:
    def __init__(self, topics: Topics, response_room: Callable[[], int]) -> None:
        self.readers = ReaderCache()
        self._topics = topics
        self._response_room = response_room
        self._loop = asyncio.get_running_loop()

    async def fetch(self, request: Request, client: Client) -> Values:
        body = request.body
        if body.session_id and body.session_epoch > 0:
            raise KafkaError(Code.FETCH_SESSION_ID_NOT_FOUND)
        found = await self._topics.find([each.topic for each in body.topics])
        fetch = _Fetch(body.max_bytes)
        asked = [(each.topic, list(map(_Partition, each.partitions))) for each in body.topics]
        readable: dict[Topic, list[_Partition]] = {}
        for name, partitions in asked:
            for partition in partitions:
                try:
                    readable.setdefault(found.topic(name, partition.lane), []).append(partition)
                except KafkaError as error:
                    partition.error, fetch.over = error.code, True
        deadline = self._deadline(body.max_wait_ms)
        enough = min(body.min_bytes, _MOST_AWAITED_BYTES)
        waits = body.max_wait_ms > 0 and enough > 0
        while True:
            for topic, partitions in readable.items():
                # A fetch that does not wait cannot rely on hints, which take a moment.
                if changed := _changed(topic, partitions) if waits else partitions:
                    await self._read_topic(topic, changed, fetch)
            if fetch.over or fetch.size >= enough or self._loop.time() >= deadline:
                break
            if not await self._wait(readable, deadline, client):
                break
        topics = [{"topic": name, "partitions": [p.answer() for p in each]} for name, each in asked]
        return {"responses": topics}

    def _deadline(self, max_wait_ms: int) -> float:
        """Up to a tenth early, on a tick that others share: one wake-up then answers them all."""
        seconds = min(max(max_wait_ms, 0) / 1000, _LONGEST_WAIT_SECONDS)
        latest = self._loop.time() + seconds
        return latest - latest % (seconds / _TICK_SHARE) if seconds else latest

    async def _wait(
        self, readable: dict[Topic, list[_Partition]], deadline: float, client: Client
    ) -> bool:
        """Whether one of the partitions may have changed."""
        waiter = self._loop.create_future()
        end = functools.partial(wake, waiter)
        lists = [topic.watch.waiters[p.lane] for topic, each in readable.items() for p in each]
        for waiters in lists:
            waiters.add(end)
        timer = self._loop.call_at(deadline, end)
        try:
            if not any(map(_changed, readable, readable.values())):  # before it was on the lists
                await client.wait(waiter)
        finally:
            timer.cancel()
            for waiters in lists:
                waiters.discard(end)
        return any(map(_changed, readable, readable.values()))

    async def _read_topic(self, topic: Topic, partitions: list[_Partition], fetch: _Fetch) -> None:
        try:
            await topic.run(self._read_each, topic, partitions, fetch)
        except KafkaError as error:
            fetch.over = True
            for partition in partitions:
                partition.error = error.code

    # In a thread.

    def _read_each(self, topic: Topic, partitions: list[_Partition], fetch: _Fetch) -> None:
        fetch.room = min(fetch.room, self._response_room())
        for partition in partitions:
            try:
                self._read(topic, partition, fetch)
            except KvlogError as error:
                fetch.over = True
                if not partition.batches:  # those go out first, and the next fetch meets it again
                    damaged = isinstance(error, CorruptionError | UnsupportedFormatError)
                    code = Code.CORRUPT_MESSAGE if damaged else Code.KAFKA_STORAGE_ERROR
                    partition.error = topic.failure(error, code).code

    def _read(self, topic: Topic, partition: _Partition, fetch: _Fetch) -> None:
        lane = partition.lane
        extent = partition.extent = topic.watch.look(lane, max(0, partition.offset))
        if not extent.start <= partition.offset <= extent.end:
            partition.error, fetch.over = Code.OFFSET_OUT_OF_RANGE, True
            return
        revision, consumer = topic.store.revision(lane), None
        while partition.offset < extent.end:
            room = min(partition.room, fetch.room - fetch.size)
            if room <= 0 and fetch.size:
                fetch.over = True
                break
            consumer = consumer or self.readers.take(topic, lane, partition.offset, revision)
            if messages := consumer.peek(max(1, room // _LEAST_RECORD_BYTES)):
                batch, count = encode_batch(messages, room)
                if len(batch) > room and fetch.size:  # only the first record may be too large
                    fetch.over = True
                    break
                consumer.position = messages.offsets[count - 1] + 1
            elif consumer.position > partition.offset:
                batch, count = empty_batch(consumer.position - 1), 0
            else:
                fetch.over = True  # the lane has been cut back
                break
            partition.batches.append(batch)
            partition.offset = consumer.position
            partition.room -= len(batch)
            fetch.size += len(batch)
            if messages and count < len(messages):
                fetch.over = True
                break
        if consumer and consumer.position == partition.offset:
            self.readers.keep(topic, consumer, revision)


def _changed(topic: Topic, partitions: list[_Partition]) -> list[_Partition]:
    """Those that must be read. The others get their extents."""
    changed = []
    for partition in partitions:
        if extent := topic.watch.quiet_at(partition.lane, partition.offset):
            partition.extent = extent
        else:
            changed.append(partition)
    return changed
