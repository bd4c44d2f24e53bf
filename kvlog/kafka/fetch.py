"""Fetch. There are no fetch sessions, so each request names all its partitions.

A consumer passes the holes at a partition's end by a control batch. Most take their next offset
from its record, which then stands at the last hole. But kafka-go would deliver that record, and
takes its next offset from the batch's header. So a client of its versions gets a record that stands
before the holes, unless it shows that it would then pass only one hole with each fetch.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable

from kvlog.aio.threads import wake
from kvlog.kafka import limits
from kvlog.kafka.client import Client
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.batches import OLD_FORMATS, control_batch, encode_batch
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Decoded, Values
from kvlog.kafka.reader_cache import ReaderCache
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.topics import Found, Topic, Topics
from kvlog.kafka.watch import Extent
from kvlog_store.errors import CorruptionError, KvlogError, UnsupportedFormatError

FIRST_FETCH_VERSION = 4
"""Earlier ones are for the old message formats."""
_FIRST_TO_HIDE_MARKERS = 11
_LONGEST_WAIT_SECONDS = 30.0
_MOST_AWAITED_BYTES = 256 * limits.KIB
"""A higher `min_bytes` counts as this, since what has been read is held while waiting."""
_LEAST_RECORD_BYTES = 7
_TICK_SHARE = 5
_READS_AT_ONCE = 4
"""Or the threads would run ahead of the loop, which counts a response only when it sends it."""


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
    """One that has found nothing serves again if the same request comes, as it does when idle."""

    __slots__ = (
        "answer",
        "asked",
        "over",
        "readable",
        "request",
        "room",
        "size",
        "steps",
        "waiters",
    )

    def __init__(self, request: Request, found: Found, client: Client) -> None:
        self.request = request
        self.steps = client.steps
        self.room = self.size = 0
        self.over = False
        """Whether waiting would be of no use, because of an error or for lack of room."""
        self.answer: Values | None = None
        wanted: dict[str, dict[int, Decoded]] = {}  # so that a partition is read only once
        for t in request.body.topics:
            wanted.setdefault(t.topic, {}).update((p.partition, p) for p in t.partitions)
        self.asked = [(name, list(map(_Partition, ps.values()))) for name, ps in wanted.items()]
        self.readable: dict[Topic, list[_Partition]] = {}
        for name, partitions in self.asked:
            for each in partitions:
                try:
                    self.readable.setdefault(found.topic(name, each.lane), []).append(each)
                except KafkaError as error:
                    each.error, self.over = error.code, True
        self.waiters = [t.watch.waiters[p.lane] for t, each in self.readable.items() for p in each]

    def changed(self) -> dict[Topic, list[_Partition]]:
        """The partitions that must be read. The others get their extents."""
        changed: dict[Topic, list[_Partition]] = {}
        for topic, partitions in self.readable.items():
            for partition in partitions:
                if not (extent := topic.watch.quiet_at(partition.lane, partition.offset)):
                    changed.setdefault(topic, []).append(partition)
                elif extent is not partition.extent:
                    partition.extent, self.answer = extent, None
        return changed


class FetchApi:
    def __init__(self, topics: Topics, runtime: Runtime, response_room: Callable[[], int]) -> None:
        self.readers = ReaderCache()
        self._topics = topics
        self._response_room = response_room
        self._loop, self._warn = runtime.loop, runtime.warn
        self._idle = weakref.WeakKeyDictionary[Client, _Fetch]()
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._in_line = 0
        self._timers: dict[float, set[Callable[[], None]]] = {}

    async def fetch(self, request: Request, client: Client) -> Values:
        body, fetch = request.body, self._idle.get(client)
        if body.session_id and body.session_epoch > 0:
            raise KafkaError(Code.FETCH_SESSION_ID_NOT_FOUND)
        if not fetch or fetch.request is not request or any(t.gone for t in fetch.readable):
            found = await self._find(request)
            fetch = self._idle[client] = _Fetch(request, found, client)
        enough = min(body.min_bytes, _MOST_AWAITED_BYTES)
        if body.max_wait_ms > 0 and enough > 0:
            deadline, changed = self._deadline(body.max_wait_ms), fetch.changed()
        else:  # it cannot rely on hints, which take a moment
            deadline, changed = 0.0, fetch.readable
        while True:
            for topic, partitions in changed.items():
                await self._read_topic(topic, partitions, fetch)
            if fetch.over or fetch.size >= enough or self._loop.time() >= deadline:
                break
            changed = await self._wait(fetch, deadline, client)
        if fetch.over or fetch.size or not request.is_small:
            del self._idle[client]
        if fetch.answer is None:
            topics = [{"topic": t, "partitions": [p.answer() for p in ps]} for t, ps in fetch.asked]
            fetch.answer = {"responses": topics}
        return fetch.answer

    async def _find(self, request: Request) -> Found:
        names = [each.topic for each in request.body.topics]
        if request.version >= FIRST_FETCH_VERSION:
            return await self._topics.find(names)
        self._warn(f"refused a consumer: {OLD_FORMATS}")
        return Found(dict.fromkeys(names, KafkaError(Code.UNSUPPORTED_VERSION)))

    def _deadline(self, max_wait_ms: int) -> float:
        """Up to a fifth early, on a tick that others share: one wake-up then answers them all."""
        seconds = min(max_wait_ms / 1000, _LONGEST_WAIT_SECONDS)
        tick = seconds / _TICK_SHARE
        return (self._loop.time() + seconds) // tick * tick

    async def _wait(
        self, fetch: _Fetch, deadline: float, client: Client
    ) -> dict[Topic, list[_Partition]]:
        """Until the deadline or an append. Returns the partitions that must be read."""
        if (timer := self._timers.get(deadline)) is None:
            timer = self._timers[deadline] = set()
            self._loop.call_at(deadline, self._ring, deadline)
        waiter = self._loop.create_future()
        end = functools.partial(wake, waiter)
        lists = [timer, *fetch.waiters]
        for waiters in lists:
            waiters.add(end)
        try:
            if changed := fetch.changed():  # before it was on the lists
                return changed
            await client.wait(waiter)
        finally:
            for waiters in lists:
                waiters.discard(end)
        return fetch.changed() if deadline in self._timers else {}

    def _ring(self, deadline: float) -> None:
        for end in self._timers.pop(deadline):
            end()

    async def _read_topic(self, topic: Topic, partitions: list[_Partition], fetch: _Fetch) -> None:
        """The more fetches are in line, the less each reads, so that the line keeps moving."""
        fetch.answer = None
        self._in_line += 1
        try:
            async with self._reading:
                share = limits.FETCH_BYTES * _READS_AT_ONCE // self._in_line
                room = max(
                    limits.SMALL_BYTES, min(limits.FETCH_BYTES, share, self._response_room())
                )
                fetch.room = min(fetch.request.body.max_bytes, room)
                await topic.run(self._read_each, topic, partitions, fetch)
        except KafkaError as error:
            fetch.over = True
            for partition in partitions:
                partition.error = error.code
        finally:
            self._in_line -= 1

    # In a thread.

    def _read_each(self, topic: Topic, partitions: list[_Partition], fetch: _Fetch) -> None:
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
            (progress := consumer.progress).has_more = True
            if messages := consumer.take(max(1, room // _LEAST_RECORD_BYTES)):
                batch, count = encode_batch(messages, room)
                if len(batch) > room and fetch.size:  # only the first record may be too large
                    progress.done(messages, 0)
                    fetch.over = True
                    break
                progress.done(messages, count)
                following = messages.offsets[count - 1] + 1
            elif not (batch := _past_holes(topic, partition, fetch, following := progress.unread)):
                fetch.over = True
                break
            partition.batches.append(batch)
            partition.offset = following
            partition.room -= len(batch)
            fetch.size += len(batch)
            if not messages or count < len(messages):
                fetch.over = True
                break
        if consumer and consumer.progress.unread == partition.offset:
            self.readers.keep(topic, consumer, revision)


def _past_holes(topic: Topic, partition: _Partition, fetch: _Fetch, end: int) -> bytes:
    """Empty if the lane has been cut back, or if this must wait for the client's next fetch."""
    first, place = partition.offset, (topic.name, partition.lane)
    if end <= first:
        return b""
    if fetch.request.version >= _FIRST_TO_HIDE_MARKERS or fetch.steps.pop(place, None) == first:
        return control_batch(first, end - 1, marker_at_end=True)
    if partition.batches:
        return b""
    if first + 1 < end:
        fetch.steps[place] = first + 1
    return control_batch(first, end - 1, marker_at_end=False)
