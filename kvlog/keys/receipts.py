"""Remembers idempotency keys for a day, after their messages have been removed.

A *receipt* is a hash of a message's key and idempotency key, with the message's identity, offset
and time. A log's receipts are the messages of a second log, which is made for the first of them.

Rules:

- Whoever removes messages stores their receipts first. So whoever looks for a repeat searches the
  lane first, and here after that.
- Only on a full disk do whole segments go first, since the way out must need no space.
"""

import contextlib
import hashlib
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from kvlog.keys.index import LaneIndex
from kvlog.keys.search import FrameTables, LaneSearch
from kvlog.keys.terms import IDEMPOTENCY, KEYS, Term
from kvlog_store.clock import now_us
from kvlog_store.errors import CorruptionError, LogClosedError, LogNotFoundError, StoreFullError
from kvlog_store.format.frames import (
    Body,
    Frame,
    decode_body,
    encode_frame,
    id_of,
    ids_of,
    keys_of,
    offsets_of,
    sender_of,
    senders_of,
    time_of,
)
from kvlog_store.protocol import AppendRequest, LogStore, Store
from kvlog_store.records import INTERNAL_SUFFIX, StoredOptions, Timeouts
from kvlog_store.scan import frames_between
from kvlog_store.threads import new_lock

REMEMBERED_US = 86_400 * 10**6
_OPTIONS = StoredOptions(durable=False, ttl=REMEMBERED_US / 1e6)
_PLACE = struct.Struct("<Qq")
_FRAME_RECEIPTS = 256
_APPEND_RECEIPTS = 65_536
_TABLE_BYTES = 1024 * 1024


class Receipt(NamedTuple):
    sender: str
    id: int
    offset: int
    timestamp_us: int


def receipts_log(log: str) -> str:
    return log + INTERNAL_SUFFIX


class Receipts:
    """Those of one opening of a log."""

    def __init__(self, location: Store, name: str, log: LogStore, timeouts: Timeouts) -> None:
        self._location = location
        self._name = receipts_log(name)
        self._log = log
        self._timeouts = timeouts
        self._opening, self._saving = new_lock(), new_lock()
        self._index: LaneIndex | None = None
        self._unsaved: dict[Term, Receipt] = {}
        self._kept_to: dict[int, int] = {}
        self._revisions: dict[int, int] = {}
        """For each lane, the one for which `_end` takes in all receipts."""
        self._end = 0
        self._closed = False
        self._tables = FrameTables(_receipts_in, _TABLE_BYTES)

    # Removing.

    def keep_before(self, lane: int, position: int) -> None:
        """For retention, which may then remove the lane's messages up to there."""
        if (start := self._kept_to.get(lane, 0)) < position:
            self._keep(lane, range(start, position), lambda _: ())
            self._kept_to[lane] = position

    def keep_changed(self, lane: int, span: range, change: Callable[[Frame], Frame]) -> None:
        """For a rewrite, which needs space itself and so fails on a full disk."""

        def staying(frame: Frame) -> Collection[int]:
            return set(offsets_of(new := change(frame), decode_body(new)))

        self._keep(lane, span, staying)
        self.save()

    def save(self) -> None:
        """Call it after the removal too, for what a full disk has refused."""
        with self._saving:
            if self._unsaved and (index := self._opened(_OPTIONS)):
                self.expire()
                store, frames = index.store, list(_frames_of(self._unsaved, now_us()))
                offsets = store.append([AppendRequest(0, frames)])[0].confirmed()
                store.sync_through(0, offsets[-1] + frames[-1].span)
                self._unsaved = {}

    def expire(self) -> None:
        if index := self._opened(None):
            index.store.drop_before(0, index.store.seek_time(0, now_us() - REMEMBERED_US))

    def _keep(self, lane: int, span: range, staying: Callable[[Frame], Collection[int]]) -> None:
        start = max(span.start, self._log.seek_time(lane, now_us() - REMEMBERED_US))
        self._add(self._leaving(lane, range(start, span.stop), staying))

    def _leaving(
        self, lane: int, span: range, staying: Callable[[Frame], Collection[int]]
    ) -> Iterator[tuple[Term, Receipt]]:
        with contextlib.suppress(CorruptionError):  # removal is one way to get past damage
            for frame in frames_between(self._log, lane, span.start, span.stop):
                if frame.has_idempotency_keys:
                    body, kept = decode_body(frame), staying(frame)
                    rows = zip(IDEMPOTENCY.of_body(body), offsets_of(frame, body), strict=True)
                    for index, (term, offset) in enumerate(rows):
                        if term and offset in span and offset not in kept:
                            identity = sender_of(body, index), id_of(body, index)
                            time_us = time_of(frame.timestamp_us, body, index)
                            yield self._digest(lane, term), Receipt(*identity, offset, time_us)
                continue  # for signals: see threads.py

    def _add(self, receipts: Iterable[tuple[Term, Receipt]]) -> None:
        with self._saving:
            for count, (digest, receipt) in enumerate(receipts, 1):
                self._unsaved[digest] = receipt
                if count % _APPEND_RECEIPTS == 0:
                    with contextlib.suppress(StoreFullError):
                        self.save()
                continue  # for signals: see threads.py
            with contextlib.suppress(StoreFullError):
                self.save()

    def take_from(self, other: "Receipts", taken: int) -> int:
        """For a copy of that one's log. Returns what to give as `taken` the next time."""
        end = other.end()
        for count, table in enumerate(other.tables(taken if taken <= end else 0)):
            if not count:
                self._refresh()
            self._unsaved.update(self._lacking(table))
            if len(self._unsaved) >= _APPEND_RECEIPTS:
                self.save()
            continue  # for signals: see threads.py
        self.save()
        return end

    def end(self) -> int:
        return index.store.lane_info(0).end if (index := self._opened(None)) else 0

    def tables(self, start: int = 0) -> Iterator[dict[Term, Receipt]]:
        """All from there on that still count."""
        if index := self._opened(None):
            start = max(start, index.store.seek_time(0, now_us() - REMEMBERED_US))
            yield from map(_receipts_in, frames_between(index.store, 0, start, self.end()))

    def _lacking(self, table: dict[Term, Receipt]) -> Iterator[tuple[Term, Receipt]]:
        known = self._search(table)
        return ((digest, each) for digest, each in table.items() if known.get(digest) != each)

    # Looking up. The caller holds the sender's commit lock.

    def catch_up(self, lane: int) -> None:
        if (revision := self._log.revision(lane)) != self._revisions.get(lane):
            self._refresh()
            self._revisions[lane] = revision

    def find(self, lane: int, terms: Collection[Term], end: int) -> dict[Term, Receipt]:
        """`end` is the lane's. A receipt past that is of a message that a restore has undone."""
        self.catch_up(lane)
        if not self._end:
            return {}
        digests, oldest_us = {self._digest(lane, t): t for t in terms}, now_us() - REMEMBERED_US
        return {
            digests[digest]: receipt
            for digest, receipt in self._search(digests).items()
            if receipt.timestamp_us >= oldest_us and receipt.offset < end
        }

    def _refresh(self) -> None:
        if index := self._opened(None):
            index.update(end := index.store.lane_info(0).end)
            self._end = end

    def _search(self, digests: Collection[Term]) -> dict[Term, Receipt]:
        if self._index is None:
            return {}
        return LaneSearch(self._index, self._end).newest(digests, self._tables)

    def _digest(self, lane: int, term: Term) -> bytes:
        key, text = term
        head = f"{self._log.identity.id} {lane} {len(key) if key is not None else ''} ".encode()
        return hashlib.blake2b(head + (key or b"") + text.encode(), digest_size=16).digest()

    def _opened(self, create: StoredOptions | None) -> LaneIndex | None:
        with self._opening, contextlib.suppress(*() if create else (LogNotFoundError,)):
            if self._closed:
                raise LogClosedError("the log is closed")
            if self._index is None:
                store = self._location.open_log(self._name, create, self._timeouts)
                self._index = LaneIndex(store, 0, KEYS)
        return self._index

    def close(self) -> None:
        with self._opening:
            self._closed = True
            if self._index:
                self._index.store.close()


def _frames_of(receipts: dict[Term, Receipt], timestamp_us: int) -> Iterator[Frame]:
    by_sender: dict[str, list[tuple[Term, Receipt]]] = {}
    for row in receipts.items():
        by_sender.setdefault(row[1].sender, []).append(row)
    for sender, rows in by_sender.items():
        for at in range(0, len(rows), _FRAME_RECEIPTS):
            digests, part = zip(*rows[at : at + _FRAME_RECEIPTS], strict=True)
            places = [_PLACE.pack(each.offset, each.timestamp_us) for each in part]
            body = Body(sender, [each.id for each in part], places, list(digests))
            yield encode_frame(body, timestamp_us)


def _receipts_in(frame: Frame) -> dict[Term, Receipt]:
    body = decode_body(frame)
    rows = zip(keys_of(body), senders_of(body), ids_of(body), body.contents, strict=True)
    return {
        digest: Receipt(sender, number, *_PLACE.unpack(place))
        for digest, sender, number, place in rows
    }
