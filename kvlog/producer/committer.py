"""Routes, encodes and writes a message or a batch. An interrupted batch can be taken up again."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from kvlog.keys.index import Indexes
from kvlog.keys.tombstones import order_of
from kvlog.producer import encoding
from kvlog.producer.batch import Indexes as Messages
from kvlog.producer.batch import PendingBatch
from kvlog.producer.conditions import ConditionalAppend, Conditions
from kvlog.producer.placement import Placement, needs_placing, seekers
from kvlog.producer.routing import Route, Router
from kvlog.producer.stamps import Stamps
from kvlog.retention import Retention
from kvlog.standby import end_standby
from kvlog.validation import NO_DETAILS, Details
from kvlog_readers import messages
from kvlog_readers.messages import Message
from kvlog_readers.source import Source
from kvlog_store.clock import now_us
from kvlog_store.errors import ConfigError, DecideAgainError, KvlogError, StoreError
from kvlog_store.format import frames as framing
from kvlog_store.format.compression import zstd
from kvlog_store.format.frames import Body, Frame, compressed, decode_body, offsets_of
from kvlog_store.protocol import AppendRequest, AppendResult
from kvlog_store.records import Provisional, StoredOptions, fixed
from kvlog_store.scan import frames_between

_conditions_of = operator.attrgetter("expected_offset", "idempotency_key")
_UNCONDITIONAL = None, None
_COMPRESSED_ALONE_BYTES = 1024
"""Smaller messages gain little, until a checkpoint has merged them."""


class Committer:
    """Its caller holds the sender's commit lock."""

    def __init__(
        self, sender_id: str, source: Source, retention: Retention, indexes: Indexes
    ) -> None:
        self._sender_id = sender_id
        self._source = source
        self._store = source.store
        self.context = functools.cache(source.context)
        self._retention = retention
        self._indexes = indexes
        self._conditional: dict[int, ConditionalAppend] = {}
        """By lane, for the batch in flight."""
        self._take_shape()

    def _take_shape(self) -> None:
        shape = self._source.shape
        self._router = Router(shape)
        self.way: Any = self._store.short_way()
        self._conditions = Conditions(self._store, self._indexes, self._retention.receipts)
        self._stamps = Stamps(self._store) if shape.buckets > 1 else None
        self._provisional = isinstance(shape, Provisional)
        options = self._store.options()
        self._own_options: Any = None if self._store.identity.standby else options
        """The last that came with an identity which was not a standby's."""

    def is_ready(self) -> bool:
        """Whether `way` is the log's for good."""
        return self.way is not None and not self._provisional

    def _fix_shape(self, batch: PendingBatch) -> None:
        """Before the first message. If another has named a shape first, the batch goes by that."""
        if isinstance(self._store.options(), Provisional):
            self._store.configure(fixed)
        self._source.follow()
        if any(each.expected_offset is not None for each in (batch.details or {}).values()):
            check_one_bucket(self._source.name, self._source.shape)
        self._take_shape()

    def put(
        self, content: bytes, key: bytes | None, details: Details | None, number: int
    ) -> Message[Any] | None:
        """Write one message at once. None if it needs what only a batch gets."""
        if self._provisional or (details is not None and _conditions_of(details) != _UNCONDITIONAL):
            return None
        options = self.way.options()
        if options is not self._own_options or (key is None and options.compact):
            return None
        if (
            key is not None
            and details is not None
            and needs_placing(self._store, options, key, details)
        ):
            return None
        body = Body(self._sender_id, number, [content], key)
        if details is not None:
            body = encoding.with_details(body, [details])
        timestamp_us = (
            now_us() if key is None else self._stamp(() if details is None else (details,))
        )
        frame = framing.encode_frame(body, timestamp_us)
        if options.compression:
            zstd()  # or the checkpoint would fail
            frame = compressed(frame) if len(content) > _COMPRESSED_ALONE_BYTES else frame
        if options.max_bytes is not None and not self._retention.fits(frame.weight):
            return None
        if options.ttl is not None:
            self._retention.has_appended = True
        lane = self._router.lane_of(key, details or NO_DETAILS, None)
        offset = frame.position = self.way.put(lane, frame)
        if self._stamps is not None:
            self._stamps.stored(lane, offset, frame)
        return Message(content, messages.origin_of_frame(frame, body, self.context(lane)), offset)

    def commit(self, batch: PendingBatch) -> KvlogError | None:
        """Write it, set its results, and return its first error."""
        if batch.requests is None:
            requests = batch.requests = self._prepare(batch)
            batch.results = self._decided(requests, self._store.write(requests))
        elif batch.results is None:
            batch.results = self._decided(batch.requests, list(map(self._resume, batch.requests)))
        if self._stamps is not None:
            for request, result in zip(batch.requests, batch.results, strict=False):
                for offset, frame in zip(result.offsets, request.frames, strict=False):
                    self._stamps.stored(request.lane, offset, frame)
        if batch.refused is not None:
            self._finish_conditions(batch)
        for result in batch.results:
            if result.error:
                return result.error
        return batch.error

    def _decided(
        self, requests: list[AppendRequest], results: list[AppendResult]
    ) -> list[AppendResult]:
        for index, request in enumerate(requests) if self._conditional else ():
            while isinstance(results[index].error, DecideAgainError):
                try:
                    if (part := self._conditional[request.lane]).placement:
                        part.placement.catch_up()
                    part.catch_up()
                    results[index] = self._go_on(request, results[index].offsets)
                except KvlogError as error:
                    results[index].error = error
        return results

    def close(self) -> None:
        self._conditions.close()

    def _prepare(self, batch: PendingBatch) -> list[AppendRequest]:
        """The batch's frames, once the log has room for them."""
        if self._provisional:
            self._fix_shape(batch)
        if (options := self._store.options()) is not self._own_options:
            end_standby(self._source.name, self._store)
            self._own_options = options
        if batch.details and any(
            map(_UNCONDITIONAL.__ne__, map(_conditions_of, batch.details.values()))
        ):
            batch.refused = {}
        routes = self._router.route(batch)
        placement = None
        if batch.details and (seeking := seekers(self._store, batch)):
            recent, knows_ends = self._conditions.recent_anywhere, self._indexes.strays.knows_ends
            placement = Placement(self._store, recent, batch, seeking, knows_ends=knows_ends)
            routes, self._stamps = placement.rerouted(routes), self._stamps or Stamps(self._store)
        batch.timestamp_us = self._stamp_of(batch)
        requests, batch.framed = encoding.encode_batch(batch, routes, self._sender_id)
        options = self._store.options()
        if options.compression:
            for request in requests:
                request.frames = list(map(compressed, request.frames))
        if options.ttl is not None:
            self._retention.has_appended = True
        frames = () if options.max_bytes is None else _frames_of(requests)
        if batch.refused is not None:
            self._add_conditions(batch, routes, requests, placement)
        if options.max_bytes is not None and self._admit(batch, requests):
            batch.timestamp_us = self._stamp_of(batch)  # it had to wait
            for frame in frames:
                frame.timestamp_us = batch.timestamp_us
        return requests

    def _stamp(self, details: Iterable[Details]) -> int:
        """For messages with keys."""
        if self._stamps is None and details and len(self._source.all_lanes) > 1:
            self._stamps = Stamps(self._store) if _has_placed(details) else None
        return now_us() if self._stamps is None else self._stamps.next()

    def _stamp_of(self, batch: PendingBatch) -> int:
        return now_us() if batch.key is None else self._stamp((batch.details or {}).values())

    def _admit(self, batch: PendingBatch, requests: list[AppendRequest]) -> bool:
        """True if it had to wait. Repeats and conflicts need no room."""
        if self._retention.fits(sum(frame.weight for frame in _frames_of(requests))):
            return False
        for request in requests:
            if request.decide:
                self._conditional[request.lane].foresee(self._store.lane_info(request.lane).end)
        weight = sum(frame.weight for frame in _frames_of(requests))
        deletes = sum(details.deleted for details in (batch.details or {}).values())
        return bool(weight) and self._retention.admit(weight, deletes / batch.count)

    def _add_conditions(
        self,
        batch: PendingBatch,
        routes: list[Route],
        requests: list[AppendRequest],
        placement: Placement | None,
    ) -> None:
        def encode(routes: list[Route]) -> tuple[Sequence[Frame], list[Messages]]:
            if not routes:
                return [], []
            [request], [framed] = encoding.encode_batch(batch, routes, self._sender_id)
            packing = self._store.options().compression
            return list(map(compressed, request.frames)) if packing else request.frames, framed

        by_lane: dict[int, list[Route]] = {}
        for route in routes:
            by_lane.setdefault(route[0], []).append(route)
        self._conditional = {}
        for request, framed in zip(requests, batch.framed, strict=True):
            lane, context = request.lane, self._source.context(request.lane)
            part = ConditionalAppend(
                self._conditions, batch, by_lane[lane], request, framed, encode, context, placement
            )
            if part.has_conditions:
                self._conditional[lane], request.decide = part, part.decide
                part.catch_up()

    def _finish_conditions(self, batch: PendingBatch) -> None:
        refused = dict(batch.refused or {})
        for request, result in zip(batch.requests or (), batch.results or (), strict=True):
            if part := self._conditional.get(request.lane):
                refused |= part.finish(result)
            request.decide = None  # or it and the batch would keep each other until a collection
        batch.refused, self._conditional = refused, {}

    def _resume(self, request: AppendRequest) -> AppendResult:
        """Find the frames that an interrupted write has stored, and write the rest."""
        try:
            self._store.append([AppendRequest(request.lane, [])])[0].confirmed()
            offsets = self._find(request.lane, request.frames) if request.frames else []
        except KvlogError as error:
            return AppendResult([], error)
        return self._go_on(request, offsets)

    def _go_on(self, request: AppendRequest, offsets: list[int]) -> AppendResult:
        rest = AppendRequest(request.lane, request.frames[len(offsets) :])
        if decide := request.decide:
            rest.decide = lambda end, stored: decide(end, len(offsets) + stored)
        [result] = self._store.write([rest])
        return AppendResult(offsets + result.offsets, result.error)

    def _find(self, lane: int, frames: Sequence[Frame]) -> list[int]:
        """The positions of those that are stored. They may have been merged since."""
        store, timestamp_us = self._store, frames[0].timestamp_us
        firsts = [order_of(frame, decode_body(frame), 0) for frame in frames]
        found, rewritten = {}, False
        start, end = store.seek_time(lane, timestamp_us), store.lane_info(lane).end
        for frame in frames_between(store, lane, start, end):
            body = decode_body(frame)
            for index, offset in enumerate(offsets_of(frame, body)):
                if (order := order_of(frame, body, index))[0] == timestamp_us:
                    found[order] = offset
            rewritten |= frame.count < frame.span and frame.timestamp_us >= timestamp_us
        offsets = [found[first] for first in firsts if first in found]
        if rewritten and len(offsets) < len(frames):
            raise StoreError(
                "cannot tell whether an interrupted append was stored: compaction or erasing has "
                "since removed messages from its place"
            )
        return offsets


def check_one_bucket(log: str, shape: StoredOptions) -> None:
    if shape.buckets > 1:
        raise ConfigError(
            f"expected_offset needs buckets=1, and log {log!r} spreads each key over "
            f"{shape.buckets} buckets"
        )


def _has_placed(details: Iterable[Details]) -> bool:
    """Whether a user chose a partition. A Kafka client's partitions stand by themselves."""
    for each in details:
        if each.partition is not None and each.body is None and each.audience is None:
            return True
    return False


def _frames_of(requests: list[AppendRequest]) -> list[Frame]:
    return [frame for request in requests for frame in request.frames]
