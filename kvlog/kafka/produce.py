"""Produce and InitProducerId.

Rules:

- A request joins its topics' queues at once, so a connection's batches keep their order.
- A topic has one commit under way. What comes meanwhile, from any connection, shares the next.
- A commit is over before the next one's sequence numbers are checked. Within it a lane's frames are
  stored in order. So nothing is ever stored after a batch that has failed.
- A write that fails may be stored all the same. Only a timeout tells a client that.
"""

import asyncio
import collections
import weakref
from collections.abc import Callable

import attrs

from kvlog.kafka import limits
from kvlog.kafka.client import Client
from kvlog.kafka.producers import Append, Producers
from kvlog.kafka.protocol.apis import Request
from kvlog.kafka.protocol.batches import NO_TRANSACTIONS, Allowance, ProducedBatch, decode_batch
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.protocol.schema import Values
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.topics import Topic, Topics
from kvlog.producer.batch import PendingBatch
from kvlog.producer.batch import Request as SenderRequest
from kvlog.validation import Details
from kvlog_store.clock import Deadline, now_us, steady
from kvlog_store.errors import ConfigError, KvlogError, LogFullError, StoreError
from kvlog_store.format.frames import keys_of

_MOST_BLAMED = 100


@attrs.frozen(eq=False)
class _Call:
    """What a request's parts share."""

    client: Client | None
    """None without acks, since its records count also after it has gone."""
    deadline: Deadline
    arrived: float = attrs.Factory(steady)
    allowance: Allowance = attrs.Factory(lambda: Allowance(limits.UNPACKED_BYTES))

    @property
    def is_over(self) -> bool:
        return self.deadline.passed() or bool(self.client and self.client.gone)


class _Patience(Deadline):
    """How long a commit waits for room in a log with `when_full="block"`."""

    def __init__(self, calls: list[_Call], must_end: Callable[[], bool]) -> None:
        super().__init__(0)
        self._calls, self._must_end = calls, must_end

    def passed(self) -> bool:
        return self._must_end() or any(call.is_over for call in self._calls)


@attrs.define(eq=False)
class _Part:
    """What a request has for one partition."""

    lane: int
    data: bytes
    call: _Call
    append: Append = attrs.Factory(lambda: Append(0, 0))

    def answer(self) -> Values:
        if error := self.append.error:
            each = {"batch_index_error_message": error.message}
            records = [{"batch_index": index, **each} for index in error.records]
            return {"index": self.lane, "record_errors": records, **error.fields()}
        return {"index": self.lane, "base_offset": self.append.offset}


@attrs.frozen(eq=False)
class _Queue:
    parts: list[_Part]
    stored: asyncio.Future[None]


class ProduceApi:
    def __init__(self, topics: Topics, runtime: Runtime, lacks_memory: Callable[[], bool]) -> None:
        self._topics = topics
        self._lacks_memory = lacks_memory
        self._runtime = runtime
        self._producers = Producers()
        self._queues: dict[Topic, _Queue] = {}
        self._writing: set[Topic] = set()
        self._next_ids: weakref.WeakKeyDictionary[Topic, int] = weakref.WeakKeyDictionary()
        topics.on_close.append(self._producers.forget_topic)

    async def init_producer_id(self, request: Request, _: Client) -> Values:
        if request.body.transactional_id is not None:
            raise KafkaError(*NO_TRANSACTIONS)
        return {"producer_id": self._producers.new_id(), "producer_epoch": 0}

    async def produce(self, request: Request, client: Client) -> asyncio.Task[Values]:
        """Returns once the batches are queued. The task gives the answer."""
        body = request.body
        seconds = min(body.timeout_ms / 1000, limits.BLOCKED_SECONDS)
        call = _Call(client if body.acks else None, Deadline(seconds))
        found = await self._topics.find(each.name for each in body.topic_data)
        parts: list[tuple[str, list[_Part]]] = []
        commits = set()
        for each in body.topic_data:
            given = [_Part(p.index, p.records or b"", call) for p in each.partition_data]
            parts.append((each.name, given))
            for part in given:
                try:
                    if body.acks not in (-1, 0, 1):
                        raise KafkaError(Code.INVALID_REQUIRED_ACKS, "acks is 0, 1 or -1")
                    if body.transactional_id is not None:
                        raise KafkaError(*NO_TRANSACTIONS)
                    commits.add(self._enqueue(found.topic(each.name, part.lane), part))
                except KafkaError as error:
                    part.append.error = error
        return self._runtime.spawn(_answer(parts, commits))

    def _enqueue(self, topic: Topic, part: _Part) -> asyncio.Future[None]:
        if (queue := self._queues.get(topic)) is None:
            queue = self._queues[topic] = _Queue([], self._runtime.loop.create_future())
        queue.parts.append(part)
        if topic not in self._writing:
            self._writing.add(topic)
            self._runtime.spawn(self._write(topic))
        return queue.stored

    async def _write(self, topic: Topic) -> None:
        while queue := self._queues.pop(topic, None):
            try:
                waits = topic.blocks
                await topic.run(self._store, topic, queue.parts, waits, writes=True, waits=waits)
            except Exception as error:
                failure = _unsure(topic, error)
                self._producers.forget_topic(topic)
                for part in queue.parts:
                    if part.append.offset is None:
                        part.append.error = part.append.error or failure
            queue.stored.set_result(None)
        self._writing.discard(topic)

    # In a thread.

    def _store(self, topic: Topic, parts: list[_Part], waits: bool) -> None:
        room, topic.blocks = topic.opened.sender.room, topic.store.options().when_full == "block"
        together: collections.deque[tuple[_Part, ProducedBatch]] = collections.deque()
        size = 0
        for part in parts:
            try:
                batch = self._decode(topic, part)
            except KafkaError as error:
                part.append.error = error
                self._runtime.warn(f"topic {topic.name!r}: refused a batch: {error.message}")
                continue
            together.append((part, batch))
            if (size := size + batch.size) >= room:
                size = 0
                while together:
                    self._commit(topic, together, waits)
        while together:
            self._commit(topic, together, waits)

    def _decode(self, topic: Topic, part: _Part) -> ProducedBatch:
        batch, options = decode_batch(part.data, part.call.allowance), topic.store.options()
        if options.compact and None in (keys := keys_of(batch.body)):
            keyless = [index for index, key in enumerate(keys) if key is None][:_MOST_BLAMED]
            raise KafkaError(Code.INVALID_RECORD, "a compacted topic's records need keys", keyless)
        if options.max_bytes is not None and len(part.data) > options.max_bytes:
            raise KafkaError(Code.MESSAGE_TOO_LARGE, "the batch is larger than the topic may be")
        try:
            topic.store.check_append()
        except ConfigError as error:
            raise KafkaError(Code.POLICY_VIOLATION, str(error)) from None
        return batch

    def _commit(
        self, topic: Topic, waiting: collections.deque[tuple[_Part, ProducedBatch]], waits: bool
    ) -> None:
        """Store as many as one of the sender's batches has room for."""
        sender, thread, began_us = topic.opened.sender, topic.opened.sender.caller(), now_us()
        accepted: list[tuple[_Part, int, PendingBatch, int]] = []
        calls: list[_Call] = []
        topic.opened.retention.give_up = _Patience(
            calls, lambda: not waits or self._must_end(topic)
        )
        with sender.lock:  # or the scheduler could send the first ones by themselves
            while waiting and (not accepted or sender.has_room(waiting[0][1].size)):
                part, batch = waiting.popleft()
                if self._is_new(topic, part, batch):
                    partition, bucket = divmod(part.lane, topic.source.buckets)
                    details = Details(partition=partition, bucket=bucket, body=batch.body)
                    request = SenderRequest(thread, atomic=True, counts=False)
                    pending = sender.accept_many([b""], b"", {0: details}, batch.size, request)
                    calls.append(part.call)
                    accepted.append((part, batch.producer_id, pending, request.first))
        for part, producer_id, pending, index in accepted:
            if not pending.done:
                sender.wait(pending, None)
            sender.mark_seen(pending, thread)
            topic.watch.notice(part.lane)
            if error := pending.error_of(index):
                part.append.error = _refusal(topic, error, is_idempotent=producer_id >= 0)
                self._producers.failed(topic, part.lane, producer_id, part.append, began_us)
            elif place := pending.place_of(index):
                part.append.offset = place[1]

    def _must_end(self, topic: Topic) -> bool:
        return topic.gone or self._runtime.is_stopping or self._lacks_memory()

    def _is_new(self, topic: Topic, part: _Part, batch: ProducedBatch) -> bool:
        """It also gives the messages their identity."""
        if batch.producer_id < 0:
            first = batch.body.ids = self._next_ids.get(topic, 0)
            batch.body.sender = topic.opened.sender.id
            self._next_ids[topic] = first + len(batch.body.contents)
            return True
        try:
            part.append, is_new = self._producers.admit(topic, part.lane, batch, part.call.arrived)
        except KafkaError as error:
            part.append.error = error
        except KvlogError as error:
            part.append.error = topic.failure(error)
        else:
            return is_new
        return False


async def _answer(
    parts: list[tuple[str, list[_Part]]], commits: set[asyncio.Future[None]]
) -> Values:
    for commit in commits:
        await commit
    topics = [
        {"name": name, "partition_responses": [part.answer() for part in given]}
        for name, given in parts
    ]
    return {"responses": topics}


def has_failed(answer: Values) -> bool:
    parts = (part for topic in answer["responses"] for part in topic["partition_responses"])
    return any("error_code" in part for part in parts)


def _refusal(topic: Topic, error: KvlogError, *, is_idempotent: bool) -> KafkaError:
    """An idempotent producer may end for good at an error after which it cannot try again."""
    code = Code.POLICY_VIOLATION if isinstance(error, ConfigError) else Code.REQUEST_TIMED_OUT
    if isinstance(error, LogFullError):
        code = {
            "refuse": Code.KAFKA_STORAGE_ERROR if is_idempotent else Code.POLICY_VIOLATION,
            "block": Code.REQUEST_TIMED_OUT,
            "drop_oldest": Code.MESSAGE_TOO_LARGE,
        }[topic.store.options().when_full]
    return topic.failure(error, code)


def _unsure(topic: Topic, error: Exception) -> KafkaError:
    if not isinstance(error, KafkaError):
        return topic.failure(StoreError(f"storing failed: {error!r}"), Code.REQUEST_TIMED_OUT)
    is_storage = error.code == Code.KAFKA_STORAGE_ERROR
    return KafkaError(Code.REQUEST_TIMED_OUT, error.message) if is_storage else error
