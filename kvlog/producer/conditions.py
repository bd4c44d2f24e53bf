"""Decides which messages their `expected_offset` or `idempotency_key` keeps out of a lane.

Rules:

- The decision is made in the writer's turn, for the lane's end at that moment: see
  `AppendRequest.decide`. The log and its receipts are the truth, so no index has to survive.
- `catch_up` does all the searching, before the turn. See `Recent` for what is left to do in it.
- A batch's messages are judged in order, and each sees those before it. A transaction is one.
- A repeat is known first, so that a retried conditional append does not conflict with itself.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from kvlog.keys.index import SHORT_TAIL, Indexes
from kvlog.keys.receipts import Receipt, Receipts
from kvlog.keys.recent import Recent
from kvlog.keys.search import FrameTables
from kvlog.keys.terms import IDEMPOTENCY, KEYS, Term, TermKind
from kvlog.producer.batch import Indexes as Messages
from kvlog.producer.batch import PendingBatch, Refusal
from kvlog.producer.encoding import make_body
from kvlog.producer.placement import Placement
from kvlog.producer.routing import Route
from kvlog.validation import NO_DETAILS
from kvlog_readers.messages import LaneContext, Message, Origin
from kvlog_store.errors import ConflictError, DecideAgainError, KvlogError
from kvlog_store.format.frames import Frame, decode_body, keys_of, offsets_of, only
from kvlog_store.protocol import AppendRequest, AppendResult, LogStore

_TAILS = 65_536
"""The cost of the frames that a writer leaves outside the stored index, in all lanes together."""

Encode = Callable[[list[Route]], tuple[Sequence[Frame], list[Messages]]]


class Conditions:
    """One sender's. Its caller holds the commit lock."""

    def __init__(self, store: LogStore, indexes: Indexes, receipts: Receipts) -> None:
        self.receipts = receipts
        self._indexes = indexes
        self._tail = max(SHORT_TAIL, _TAILS // store.options().lanes)
        self._recent: dict[tuple[str, int], Recent] = {}

    def recent(self, kind: TermKind, lane: int, user: str = "") -> Recent:
        if (made := self._recent.get(name := (user or kind.name, lane))) is None:
            made = self._recent[name] = Recent(self._indexes.of(kind, lane), self._tail)
        return made

    def recent_anywhere(self, lane: int) -> Recent:
        """A `Placement` has its own, since catching up voids what another user has looked up."""
        return self.recent(KEYS, lane, "placement")

    def close(self) -> None:
        while self._recent:
            self._recent.popitem()[1].close()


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
        placement: Placement | None,
    ) -> None:
        """`request` and `framed` are for the case that no message is refused."""
        self._batch = batch
        self._receipts = conditions.receipts
        self._routes = routes
        self._request = request
        self._framed = framed
        self._encode = encode
        self._context = context
        self.placement = placement
        self._details = details = batch.details or {}
        self._whole = list(request.frames), list(framed)
        self._terms: dict[Term, int] = {}
        """Each with the index of a message that has it."""
        self._keys: set[Term] = set()
        self._is_plain = True
        """False if it repeats itself, or one of its messages stands for a whole frame."""
        for route in routes:
            for at in route[1]:
                each = details.get(at, NO_DETAILS)
                text, key = (
                    each.idempotency_key,
                    batch.key if batch.keys is None else batch.keys[at],
                )
                if each.body or (text and self._terms.setdefault((key, text), at) != at):
                    self._is_plain = False
                if each.expected_offset is not None:
                    self._keys.add(key)
        self._recent_terms = conditions.recent(IDEMPOTENCY, request.lane) if self._terms else None
        self._recent_keys = conditions.recent(KEYS, request.lane) if self._keys else None
        self.has_conditions = bool(self._terms or self._keys)
        self._is_caught_up = False
        self._tries = self._end = 0
        self._firsts: dict[Term, Any] = {}
        """The messages, stored or since removed, that have one of `_terms`."""
        self._older: dict[Term, int] = {}
        self._refused: dict[int, Refusal] = {}
        self._placed: tuple[dict[Term, int], dict[Term, int]] = {}, {}
        """The offsets that the last decision gives to keys, and to terms."""

    def catch_up(self) -> None:
        self._is_caught_up = False
        if recent := self._recent_keys:
            recent.catch_up()
            self._older = recent.older_offsets(self._keys)
        if recent := self._recent_terms:
            recent.catch_up()
            firsts = recent.older(self._terms, FrameTables(self._repeated_in, 0))
            firsts |= recent.read(self._terms.keys(), self._repeated_in)
            receipts = self._receipts.find(self._request.lane, self._terms, recent.end)
            for term in receipts.keys() - firsts.keys() if receipts else ():
                firsts[term] = self._recalled(self._terms[term], receipts[term])
            self._firsts = firsts
        self._is_caught_up = True

    def foresee(self, end: int) -> None:
        """Decide outside the turn, by what `catch_up` has seen."""
        recent = self._recent_keys
        self._choose(recent.end if recent else end, 0)

    def decide(self, end: int, stored: int) -> Sequence[Frame]:
        if not self._is_caught_up:
            raise DecideAgainError("catching up was interrupted")
        tries, self._tries = self._tries, self._tries + 1
        if recent := self._recent_keys:
            recent.advance(end, tries)
            if self.placement:
                self.placement.advance(tries)
        if recent := self._recent_terms:
            recent.advance(end, tries)
            if late := (recent.offsets.keys() & self._terms.keys()).difference(self._firsts):
                self._firsts |= recent.read(late, self._repeated_in)
                if late.difference(self._firsts):
                    recent.send_back()
        self._tries = tries
        return self._choose(end, stored)

    def finish(self, result: AppendResult) -> dict[int, Refusal]:
        """After an error nothing counts as refused: the reason may be a message that has failed."""
        if result.error:
            return {}
        if result.offsets and result.offsets[0] == self._end:
            if self._recent_keys:
                self._recent_keys.extend(self._placed[0], self._end, self._request.frames)
            if self._recent_terms:
                self._recent_terms.extend(self._placed[1], self._end, self._request.frames)
        return self._refused

    def _repeated_in(self, frame: Frame) -> dict[Term, Message[Any]]:
        """None of them keeps anything of the frame's other messages."""
        body, found = decode_body(frame), {}
        offsets = offsets_of(frame, body)
        for index, term in enumerate(IDEMPOTENCY.of_body(body)):
            if term in self._terms:
                alone, offset = only(body, index), offsets[index]
                origin = Origin(alone, frame.timestamp_us, offset, self._context)
                found[term] = Message(alone.contents.pop(), origin, offset)
        return found

    def _recalled(self, index: int, receipt: Receipt) -> Message[Any]:
        """The first message's identity, place and time, with the rest from its repeat."""
        body = make_body(self._batch, range(index, index + 1), receipt.sender, True)
        body.ids, body.contents = receipt.id, []
        origin = Origin(body, receipt.timestamp_us, receipt.offset, self._context)
        return Message(self._batch.contents[index], origin, receipt.offset)

    def _choose(self, end: int, stored: int) -> Sequence[Frame]:
        routes, refused = self._routes, {}
        if stored:
            last = self._framed[stored - 1][-1]
            routes = [(n, [at for at in indexes if at > last], one) for n, indexes, one in routes]
            refused = {at: why for at, why in self._refused.items() if at < last}
        if stored or self._keys or self._firsts or not self._is_plain:
            routes = self._judge(routes, end, refused)
        else:
            indexes = itertools.chain.from_iterable([route[1] for route in routes])
            offsets = dict(zip(indexes, itertools.count(end)))
            self._placed = {}, {term: offsets[at] for term, at in self._terms.items()}
        frames, framed = self._encode(routes) if refused or stored else self._whole
        every = [*self._request.frames[:stored], *frames]
        self._request.frames, self._framed[stored:] = every, framed
        self._refused, self._end = refused, end
        return frames

    def _judge(self, routes: list[Route], end: int, refused: dict[int, Refusal]) -> list[Route]:
        """The routes without the messages that it adds to `refused`."""
        batch, firsts = self._batch, dict(self._firsts)
        keys, terms = self._placed = {}, {}
        passed: list[Route] = []
        for lane, indexes, atomic in routes:
            kept: list[int] = []
            for unit in [indexes] if atomic and indexes else zip(indexes):
                last: int = unit[-1]
                details, key = self._details.get(last, NO_DETAILS), batch.key_of(last)
                term, expected = (key, details.idempotency_key), details.expected_offset
                if term in firsts:
                    refused.update(dict.fromkeys(unit, firsts[term]))
                elif expected is not None and (error := self._unmet(last, expected, keys)):
                    refused.update(dict.fromkeys(unit, error))
                elif details.body:
                    kept += unit
                    keys.update(zip(keys_of(details.body), itertools.count(end)))
                    end += len(details.body.contents)
                else:
                    kept += unit
                    end += len(unit)
                    if details.audience is None:
                        keys[key] = end - 1
                    if details.idempotency_key is not None:
                        firsts[term], terms[term] = last, end - 1
            if kept:
                passed.append((lane, kept, atomic))
        return passed

    def _unmet(self, index: int, expected: int, placed: dict[Term, int]) -> KvlogError | None:
        placement, key = self.placement, self._batch.key_of(index)
        if placement and (error := placement.refusal(index, self._request.lane, expected)):
            return error
        recent = self._recent_keys.offsets if self._recent_keys else {}
        actual = placed.get(key, recent.get(key, self._older.get(key, -1)))
        return None if actual == expected else ConflictError(key or b"", expected, actual)
