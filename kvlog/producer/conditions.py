"""Decides which messages their `expected_offset` or `idempotency_key` keeps out of a lane.

Rules:

- The decision is made in the writer's turn, for the lane's end at that moment: see
  `AppendRequest.decide`. The log and its receipts are the truth, so no index has to survive.
- A batch's messages are judged in order, and each sees those before it. A transaction is one.
- A repeat is known first, so that a retried conditional append does not conflict with itself.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from kvlog.keys.index import SHORT_TAIL, Indexes, LaneIndex
from kvlog.keys.index_state import FRAME_COST
from kvlog.keys.receipts import Receipt, Receipts
from kvlog.keys.search import FrameTables, LaneSearch
from kvlog.keys.terms import IDEMPOTENCY, KEYS, Term, TermKind
from kvlog.producer.batch import Indexes as Messages
from kvlog.producer.batch import PendingBatch, Refusal
from kvlog.producer.encoding import make_body
from kvlog.producer.routing import Route
from kvlog.validation import NO_DETAILS, Details
from kvlog_readers.messages import LaneContext, Message, Origin
from kvlog_store.errors import ConflictError, KvlogError
from kvlog_store.format.frames import Frame, decode_body, offsets_of, only
from kvlog_store.protocol import AppendRequest, AppendResult, LogStore

_TAILS = 65_536
"""The cost of the frames that a writer leaves outside the stored index, in all lanes together."""

_TABLE_BYTES_A_COST = 256

_V = TypeVar("_V")
Encode = Callable[[list[Route]], tuple[Sequence[Frame], list[Messages]]]


def _offsets_by_key(frame: Frame) -> dict[Term, int]:
    body = decode_body(frame)
    return dict(zip(KEYS.of_body(body), offsets_of(frame, body), strict=False))


def _messages_with(
    terms: Collection[Term], lane: LaneContext, frame: Frame
) -> dict[Term, Message[Any]]:
    """None of them keeps anything of the frame's other messages."""
    body, found = decode_body(frame), {}
    offsets = offsets_of(frame, body)
    for index, term in enumerate(IDEMPOTENCY.of_body(body)):
        if term in terms:
            alone, offset = only(body, index), offsets[index]
            origin = Origin(alone, frame.timestamp_us, offset, lane)
            found[term] = Message(alone.contents.pop(), origin, offset)
    return found


class OwnAppends:
    """The terms that this sender has just appended to a lane, to spare reading them back."""

    def __init__(self, index: LaneIndex, tail: int) -> None:
        self.index = index
        self.offsets: dict[Term, int] = {}
        self._tail = tail
        self._span = range(0)
        """The positions that `offsets` is complete for. The index answers for those before."""
        self._revision: int | None = None
        self._cost = 0
        self.forget_frames()

    def forget_frames(self) -> None:
        self.offsets_in_frames = FrameTables(_offsets_by_key, _TABLE_BYTES_A_COST * self._tail)

    def catch_up(self) -> None:
        """Before the turn, so that other writers do not wait while much is indexed."""
        store, lane = self.index.store, self.index.lane
        if (
            self._cost >= self._tail
            or self.index.end is None
            or self._revision != store.revision(lane)
            or store.known_ends()[lane] > self._span.stop + SHORT_TAIL
        ):
            end = store.lane_info(lane).end
            self.index.update(end, self._tail)
            self.reset(end)

    def move_to(self, end: int) -> None:
        """In the turn. What another has appended or removed since makes all of this void."""
        if end != self._span.stop or self._revision != self.index.store.revision(self.index.lane):
            self.reset(end)

    def reset(self, end: int) -> None:
        if (revision := self.index.store.revision(self.index.lane)) != self._revision:
            self.forget_frames()
        self.offsets, self._span, self._cost, self._revision = {}, range(end, end), 0, revision

    def search(self, terms: Collection[Term], tables: FrameTables[_V]) -> dict[Term, _V]:
        """Among the messages before these."""
        return LaneSearch(self.index, self._span.start, self._tail).newest(terms, tables)

    def extend(self, offsets: dict[Term, int], span: range, frames: int) -> None:
        if span.start == self._span.stop:
            self.offsets |= offsets
            self._cost += len(span) + FRAME_COST * frames
            self._span = range(self._span.start, span.stop)

    def close(self) -> None:
        """Leave the next process little to do."""
        if self.index.outlasts_process and self.index.end is not None:
            with contextlib.suppress(KvlogError):
                self.index.update(self._span.stop)


class Conditions:
    """One sender's. Its caller holds the commit lock."""

    def __init__(self, store: LogStore, indexes: Indexes, receipts: Receipts) -> None:
        self.receipts = receipts
        self._indexes = indexes
        self._tail = max(SHORT_TAIL, _TAILS // store.options().lanes)
        self._own: dict[tuple[str, int], OwnAppends] = {}

    def own(self, kind: TermKind, lane: int) -> OwnAppends:
        if (own := self._own.get((kind.name, lane))) is None:
            own = self._own[kind.name, lane] = OwnAppends(self._indexes.of(kind, lane), self._tail)
        return own

    def close(self) -> None:
        while self._own:
            self._own.popitem()[1].close()


class ConditionalAppend:
    """One lane's part of a batch. It keeps `request.frames` and `framed` as it has last decided."""

    def __init__(
        self,
        conditions: Conditions,
        batch: PendingBatch,
        routes: list[Route],
        request: AppendRequest,
        framed: list[Messages],
        encode: Encode,
        context: LaneContext,
    ) -> None:
        """`request` and `framed` are for the case that no message is refused."""
        self._batch = batch
        self._receipts = conditions.receipts
        self._routes = routes
        self._request = request
        self._framed = framed
        self._encode = encode
        self._context = context
        self._details = details = batch.details or {}
        self._whole = list(request.frames), list(framed)
        indexes = itertools.chain.from_iterable(route[1] for route in routes)
        conditional = [(at, details[at]) for at in indexes if at in details]
        self._terms = {
            at: (batch.key_of(at), each.idempotency_key)
            for at, each in conditional
            if each.idempotency_key is not None
        }
        self._keys = {
            batch.key_of(at) for at, each in conditional if each.expected_offset is not None
        }
        self._own_terms = conditions.own(IDEMPOTENCY, request.lane) if self._terms else None
        self._own_keys = conditions.own(KEYS, request.lane) if self._keys else None
        self._refused: dict[int, Refusal] = {}
        self._newest: dict[Term, int] = {}
        self._end = 0

    @property
    def has_conditions(self) -> bool:
        return bool(self._terms or self._keys)

    def catch_up(self) -> None:
        for own in filter(None, (self._own_terms, self._own_keys)):
            own.catch_up()
        if self._terms:
            self._receipts.catch_up(self._request.lane)

    def foresee(self, end: int) -> None:
        """Decide outside the turn, where a removal may be under way, and so remember nothing."""
        try:
            self.decide(end, 0)
        finally:
            if self._own_keys:
                self._own_keys.forget_frames()

    def decide(self, end: int, stored: int) -> Sequence[Frame]:
        routes, refused = self._routes, {}
        if stored:
            last = self._framed[stored - 1][-1]
            routes = [(n, [at for at in indexes if at > last], one) for n, indexes, one in routes]
            refused = {at: why for at, why in self._refused.items() if at < last}
        repeats = self._repeats(end)
        if self._keys or repeats or len(set(self._terms.values())) < len(self._terms) or stored:
            routes = self._judge(routes, end, repeats, refused)
        frames, framed = self._encode(routes) if refused or stored else self._whole
        every = [*self._request.frames[:stored], *frames]
        self._request.frames, self._framed[stored:] = every, framed
        self._refused, self._end = refused, end
        return frames

    def finish(self, result: AppendResult) -> dict[int, Refusal]:
        """After an error nothing counts as refused: the reason may be a message that has failed."""
        if result.error:
            return {}
        if result.offsets and result.offsets[0] == self._end:
            frames = self._request.frames
            span = range(self._end, result.offsets[-1] + frames[-1].span)
            if self._own_keys:
                self._own_keys.extend(self._newest, span, len(frames))
            if self._own_terms:
                self._own_terms.extend(dict.fromkeys(self._terms.values(), 0), span, len(frames))
        return self._refused

    def _repeats(self, end: int) -> dict[Term, Any]:
        """The messages, stored or since removed, that have one of the batch's idempotency keys."""
        if (own := self._own_terms) is None:
            return {}
        terms = dict(zip(self._terms.values(), self._terms, strict=True))
        own.move_to(end)
        if not own.offsets.keys().isdisjoint(terms):
            own.reset(end)  # the message itself is needed
        tabulate = functools.partial(_messages_with, terms, self._context)
        stored = own.search(terms, FrameTables(tabulate, sys.maxsize))
        removed = self._receipts.find(self._request.lane, terms, end).items()
        return {term: self._recalled(terms[term], receipt) for term, receipt in removed} | stored

    def _recalled(self, index: int, receipt: Receipt) -> Message[Any]:
        """The first message's identity, place and time, with the rest from its repeat."""
        body = make_body(self._batch, range(index, index + 1), receipt.sender, True)
        body.ids, body.contents = receipt.id, []
        origin = Origin(body, receipt.timestamp_us, receipt.offset, self._context)
        return Message(self._batch.contents[index], origin, receipt.offset)

    def _newest_offsets(self, end: int) -> dict[Term, int]:
        if (own := self._own_keys) is None:
            return {}
        own.move_to(end)
        newest = {key: own.offsets[key] for key in self._keys if key in own.offsets}
        if unknown := self._keys - newest.keys():
            newest |= own.search(unknown, own.offsets_in_frames)
        return newest

    def _judge(
        self, routes: list[Route], end: int, firsts: dict[Term, Any], refused: dict[int, Refusal]
    ) -> list[Route]:
        """The routes without the messages that it adds to `refused`."""
        batch, newest = self._batch, self._newest_offsets(end)
        passed: list[Route] = []
        for lane, indexes, atomic in routes:
            kept: list[int] = []
            for unit in [indexes] if atomic and indexes else zip(indexes):
                last: int = unit[-1]
                details: Details = self._details.get(last, NO_DETAILS)
                key, term, expected = (
                    batch.key_of(last),
                    self._terms.get(last),
                    details.expected_offset,
                )
                if term in firsts:
                    refused.update(dict.fromkeys(unit, firsts[term]))
                elif expected is not None and expected != (actual := newest.get(key, -1)):
                    refused.update(dict.fromkeys(unit, ConflictError(key or b"", expected, actual)))
                else:
                    kept += unit
                    end += len(unit)
                    if details.audience is None:
                        newest[key] = end - 1
                    if term:
                        firsts[term] = last
            if kept:
                passed.append((lane, kept, atomic))
        self._newest = newest
        return passed
