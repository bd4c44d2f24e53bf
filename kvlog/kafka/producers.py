"""Keeps an idempotent producer's batches from being stored twice, or out of order.

Rules:

- The log is the only record. A batch's sender names the producer, its epoch and the lane, and its
  message ids are the sequence numbers, counted on past their wrap.
- A batch is stored whole, in one frame. A merged frame does not say where its batches end, so any
  one of a batch's messages there shows that the batch was stored.
- Memory only spares reading that. A producer that is not remembered, or whose last append may have
  failed halfway, is looked for backwards from the lane's end.
- Batches behind one that has failed are sent again too, until the producer has given that one up.
- Producer ids count up from a random number. So none has to be saved, and the server knows which
  ones cannot be in any log yet.
- One thread at a time works on a topic.
"""

import collections
import itertools
import operator
import secrets
from collections.abc import Iterator

import attrs

from kvlog.kafka.protocol.batches import ProducedBatch
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.topics import Topic
from kvlog.kafka_traces import IDEMPOTENT_SENDER
from kvlog_store.clock import now_us, steady
from kvlog_store.errors import KvlogError
from kvlog_store.format.frames import (
    Frame,
    before_position,
    decode_body,
    ids_of,
    offsets_of,
    senders_of,
)
from kvlog_store.protocol import AppendRequest
from kvlog_store.scan import frames_between
from kvlog_store.threads import new_lock

_SEQUENCES = 2**31
_IN_FLIGHT = 5
"""How many batches a producer may have unanswered for a partition."""
_EXPIRY_US = 24 * 3600 * 10**6
"""As in Kafka, a producer that has stored nothing for this long counts as new."""
_LEAST_SEARCHED = 65_536
"""So many of a lane's last offsets are searched whatever the clock says."""
_FIRST_STEP = 256
_REMEMBERED = 50_000
_IN_FLIGHT_SECONDS = 2.0
"""A batch that arrives this long after an earlier one has failed was sent in its place."""

_Key = tuple[Topic, int, int]
"""A topic, a lane and a producer id."""


@attrs.define(eq=False)
class Append:
    """One batch. It has an offset or an error once its commit is over."""

    first_id: int
    count: int
    offset: int | None = None
    error: KafkaError | None = None
    room: range = range(0)
    """If it stands for several batches in a merged frame: the offsets that those may have had."""

    def repeated_by(self, sequence: int, count: int) -> "Append | None":
        distance = (sequence - self.first_id + _SEQUENCES // 2) % _SEQUENCES - _SEQUENCES // 2
        if (distance, count) == (0, self.count):
            return self
        offset = (self.offset or 0) + distance
        if -count < distance < self.count and self.room.start <= offset <= self.room.stop - count:
            return Append(self.first_id + distance, count, offset)
        return None


@attrs.define(eq=False)
class _Producer:
    epoch: int
    recent: list[Append] = attrs.Factory(list)
    next_id: int = 0
    may_skip: bool = False
    """Whether later batches of it may have been removed from the log."""
    is_partial: bool = False
    """Whether the log may have batches that belong before those in `recent`."""
    in_doubt_since_us: int | None = None
    failed_at: float | None = None
    """While it has batches to send again: when the first last failed, or became the first."""
    failed_id: int = -1
    """The `first_id` of the last of them."""

    def find(self, batch: ProducedBatch) -> Append | None:
        found = (each.repeated_by(batch.sequence, len(batch.body.contents)) for each in self.recent)
        return next(filter(None, found), None)


class Producers:
    def __init__(self) -> None:
        self._next_id = self._unused_from = secrets.randbits(62)
        """No log has a batch of an id from `_unused_from` on that is not remembered."""
        self._lock = new_lock()
        self._known: collections.OrderedDict[_Key, _Producer] = collections.OrderedDict()
        self._in_lane: dict[tuple[Topic, int], set[int]] = {}
        """After a search that found nothing: the only forgotten producers that a lane has."""

    def new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def admit(
        self, topic: Topic, lane: int, batch: ProducedBatch, arrived: float
    ) -> tuple[Append, bool]:
        """The batch's append, and whether that is a new one. It then names the batch's messages."""
        key, count = (topic, lane, batch.producer_id), len(batch.body.contents)
        producer = self._current(key, batch)
        ahead = (batch.sequence - producer.next_id) % _SEQUENCES
        if ahead >= _SEQUENCES // 2 and producer.is_partial and not producer.find(batch):
            _complete(key, producer)
        if repeated := producer.find(batch):
            return repeated, False
        if 0 < ahead < _SEQUENCES // 2 and producer.failed_at is not None:
            if arrived < producer.failed_at + _IN_FLIGHT_SECONDS:
                producer.failed_id = max(producer.failed_id, producer.next_id + ahead)
                raise KafkaError(Code.KAFKA_STORAGE_ERROR, "an earlier batch has failed")
        elif ahead and not (producer.may_skip and (ahead < _SEQUENCES // 2 or not producer.recent)):
            problem = f"the next sequence is {producer.next_id % _SEQUENCES}, not {batch.sequence}"
            raise KafkaError(Code.OUT_OF_ORDER_SEQUENCE_NUMBER, problem)
        append = Append(producer.next_id + ahead, count)
        producer.recent = [*producer.recent[1 - _IN_FLIGHT :], append]
        producer.next_id, producer.may_skip = append.first_id + count, False
        producer.failed_at = steady() if producer.next_id <= producer.failed_id else None
        batch.body.sender = f"kafka-{batch.producer_id:x}-{batch.epoch}-{lane}"
        batch.body.ids = append.first_id
        return append, True

    def failed(self, topic: Topic, lane: int, producer_id: int, append: Append, at_us: int) -> None:
        """The append began after `at_us`, and may be stored all the same."""
        with self._lock:
            producer = self._known.get((topic, lane, producer_id))
        if producer:
            producer.failed_id = max(producer.failed_id, append.first_id)
            if append in producer.recent:
                del producer.recent[producer.recent.index(append) :]
                producer.next_id, producer.failed_at = append.first_id, steady()
            producer.in_doubt_since_us = producer.in_doubt_since_us or at_us

    def forget_topic(self, topic: Topic) -> None:
        with self._lock:
            self._unused_from = self._next_id
            for key in [key for key in self._known if key[0] is topic]:
                del self._known[key]
            for lane in topic.lanes:
                self._in_lane.pop((topic, lane), None)

    def _current(self, key: _Key, batch: ProducedBatch) -> _Producer:
        with self._lock:
            producer = self._known.get(key)
            if producer is None and self._unused_from <= batch.producer_id < self._next_id:
                producer = _Producer(batch.epoch)
        if producer is None:
            producer = self._recover(key, batch) or _Producer(batch.epoch, may_skip=True)
        elif producer.in_doubt_since_us is not None:
            found = _search(key, producer.in_doubt_since_us, 1, set())
            if found and (found.epoch, found.next_id) > (producer.epoch, producer.next_id):
                producer = found
            producer.in_doubt_since_us = None
        if batch.epoch > producer.epoch:
            producer = _Producer(batch.epoch, may_skip=producer.may_skip)
        self._remember(key, producer)
        if batch.epoch < producer.epoch:
            raise KafkaError(Code.INVALID_PRODUCER_EPOCH, "the producer has a newer epoch")
        return producer

    def _recover(self, key: _Key, batch: ProducedBatch) -> _Producer | None:
        place = key[:2]
        if batch.producer_id not in self._in_lane.get(place, (batch.producer_id,)):
            return None
        met, since_us = set[int](), now_us() - _EXPIRY_US
        try:
            found = _search(key, since_us, 1, met)
        except KvlogError:  # its later batches must not pass for its first
            doubted = _Producer(batch.epoch, [], batch.sequence, in_doubt_since_us=since_us)
            self._remember(key, doubted)
            raise
        with self._lock:
            if found is None and len(met) + sum(map(len, self._in_lane.values())) < _REMEMBERED:
                self._in_lane[place] = met
        return found

    def _remember(self, key: _Key, producer: _Producer) -> None:
        with self._lock:
            self._known[key] = producer
            self._known.move_to_end(key)
            if len(self._known) > _REMEMBERED:
                (topic, lane, producer_id), _ = self._known.popitem(last=False)
                self._in_lane.pop((topic, lane), None)
                if self._unused_from <= producer_id < self._next_id:
                    self._unused_from = producer_id + 1


def _complete(key: _Key, producer: _Producer) -> None:
    found = _search(key, now_us() - _EXPIRY_US, _IN_FLIGHT, set())
    if found and found.epoch == producer.epoch:
        first_id = producer.recent[0].first_id if producer.recent else producer.next_id
        producer.recent[:0] = [append for append in found.recent if append.first_id < first_id]
    producer.is_partial = False


def _search(key: _Key, since_us: int, most: int, met: set[int]) -> _Producer | None:
    """The producer with its last few batches. The ids of all that it meets are added to `met`."""
    topic, lane, _ = key
    store = topic.store
    store.append([AppendRequest(lane, [])])[0].confirmed()  # shows what a killed server has left
    info = store.lane_info(lane)
    start = max(info.start, min(store.seek_time(lane, since_us), info.end - _LEAST_SEARCHED))
    producer = None
    for epoch, append in _backwards(key, range(start, info.end), met):
        if producer is None:
            removed = itertools.chain(info.gaps, info.sparse)
            may_skip = any(span[1] > (append.offset or 0) + append.count for span in removed)
            producer = _Producer(
                epoch, [], append.first_id + append.count, may_skip, is_partial=True
            )
        if epoch != producer.epoch:
            break
        producer.recent.insert(0, append)
        if len(producer.recent) == most or append.first_id == 0:
            break
    return producer


def _backwards(key: _Key, span: range, met: set[int]) -> Iterator[tuple[int, Append]]:
    """The producer's batches with their epochs, newest first."""
    topic, lane, producer_id = key
    end, step = span.stop, _FIRST_STEP
    while end > span.start:
        start = max(span.start, end - step)
        found: collections.deque[tuple[int, Append]] = collections.deque(maxlen=_IN_FLIGHT)
        for frame in frames_between(topic.store, lane, start, end):
            start = min(start, frame.position)
            for (met_id, epoch), append in _appends_in(before_position(frame, end), lane):
                if len(met) < _REMEMBERED:
                    met.add(met_id)
                if met_id == producer_id:
                    found.append((epoch, append))
        yield from reversed(found)
        end, step = start, step * 2


def _appends_in(frame: Frame, lane: int) -> Iterator[tuple[tuple[int, int], Append]]:
    """Each with its producer's id and epoch. Compaction may have taken any of their messages."""
    if not frame.has_flags or not frame.count or (body := decode_body(frame)).audience is not None:
        return
    offsets, ids = offsets_of(frame, body), ids_of(body)
    if not frame.is_merged:
        if named := _producer_of(body.sender, lane):
            yield named, Append(ids[0] - (offsets[0] - frame.position), frame.span, frame.position)
        return
    shifts = zip(senders_of(body), map(operator.sub, ids, offsets), strict=True)
    edges, stop = [frame.position - 1, *offsets, frame.end], 0
    for (sender, _), run in itertools.groupby(shifts):
        first, stop = stop, stop + len(list(run))
        if named := _producer_of(sender, lane):
            count, room = ids[stop - 1] + 1 - ids[first], range(edges[first] + 1, edges[stop + 1])
            yield named, Append(ids[first], count, offsets[first], room=room)


def _producer_of(sender: str, lane: int) -> tuple[int, int] | None:
    match = IDEMPOTENT_SENDER.fullmatch(sender)
    return (int(match[1], 16), int(match[2])) if match and int(match[3]) == lane else None
