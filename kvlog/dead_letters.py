"""Messages that keep failing: putting them aside, and handing them back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs

from kvlog.admin.family import REDRIVE_MARKER, dead_letter_log, opened_letters
from kvlog.kafka_traces import is_kafka_group
from kvlog.keys.index import Indexes
from kvlog.keys.lookup import NEWEST, KeyLookup
from kvlog.options import LocalOptions
from kvlog.producer.bulk import Prepared, store_prepared
from kvlog.producer.sender import Sender
from kvlog.retention import Retention
from kvlog.validation import details_of
from kvlog_readers.callbacks import Callback
from kvlog_readers.drain import Drain
from kvlog_readers.fetcher import Fetcher
from kvlog_readers.group import Group
from kvlog_readers.lane import Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Message, given_event_time_us, origins_of
from kvlog_readers.retries import name_of
from kvlog_readers.source import Source, valid_rows
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.closing import closing
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError, LogNotFoundError, marker_not_found
from kvlog_store.format.frames import RawHeaders
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import StoredOptions, Timeouts
from kvlog_store.scan import is_hole
from kvlog_store.threads import new_lock

MAX_ERROR_CHARACTERS = 4000
_TRACEBACK_CHARACTERS = 8000
_FIELDS = (
    "log",
    "marker",
    "partition",
    "bucket",
    "sender_id",
    "id",
    "timestamp",
    "attempts",
    "error",
    "log_id",
    "offset",
    "traceback",
)
_NOT_FOR_KAFKA = "it was redriven, but a Kafka group has taken the marker and cannot get it"
_INHERITED = ("ttl", "durable")
_HEADERS = tuple(f"kvlog.{field}" for field in _FIELDS)


class DeadLetters:
    """One log's way into its dead-letter logs. Each is created at its first letter."""

    def __init__(
        self,
        source: Source,
        indexes: Indexes,
        location: Store,
        timeouts: Timeouts,
        options: LocalOptions,
    ) -> None:
        self._indexes = indexes
        self._source = source
        self._location = location
        self._timeouts = timeouts
        self._options = options
        self._lock = new_lock()

    def store(
        self, marker: str, message: Message[Any], attempts: int, error: str, trace: str | None
    ) -> None:
        if is_hole(self._source.store, message.lane, message.offset or 0):
            return  # it has been erased or superseded since it was read
        name = dead_letter_log(self._source.name, marker)
        values = (
            self._source.name,
            marker,
            message.partition,
            message.bucket,
            message.sender_id,
            message.id,
            message.timestamp.isoformat(),
            attempts,
            error[:MAX_ERROR_CHARACTERS],
            self._source.store.identity.id,
            message.offset,
            trace and trace[-_TRACEBACK_CHARACTERS:],
        )
        origin: RawHeaders = [
            (h, str(v).encode()) for h, v in zip(_HEADERS, values, strict=True) if v is not None
        ]
        options = attrs.evolve(self._options, send_delay=0, codec=None)
        own = self._source.store.options()
        create = StoredOptions(**{name: getattr(own, name) for name in _INHERITED})
        # Opened for each letter, so that it can be deleted or repaired while workers run. Closing
        # it makes the letter durable in any case.
        with (
            self._lock,
            contextlib.closing(self._location.open_log(name, create, self._timeouts)) as store,
        ):
            retention = Retention(self._location, name, store, self._timeouts)
            retention.give_up = Deadline(options.max_write_time)
            sender = Sender(self._source_of(name, store), retention, Indexes(store), options)
            letter = _copy_of(message, origin)
            letter.details.idempotency_key = self._letter_key(store, message)
            try:
                store_prepared(sender, [letter])
            finally:
                sender.close(NEVER)
                retention.receipts.close()
        logger.error("the message at %s is now a dead letter in log %r", name_of(message), name)

    def follow(self, old: StoredOptions, new: StoredOptions) -> None:
        """Pass a change of `ttl` or `durable` on to the dead-letter logs that had the same."""
        changed = [name for name in _INHERITED if getattr(old, name) != getattr(new, name)]

        def change(own: StoredOptions) -> StoredOptions:
            same = (name for name in changed if getattr(own, name) == getattr(old, name))
            return attrs.evolve(own, **{name: getattr(new, name) for name in same})

        names = self._location.log_names() if changed else []
        for _, store in opened_letters(self._location, self._source.name, names, self._timeouts):
            store.configure(change)

    def _letter_key(self, letters: LogStore, message: Message[Any]) -> str:
        """A marker that is reset may fail on a message whose letter was handed back or removed."""
        records = letters.markers.load(REDRIVE_MARKER) or ()
        gone = sum(record.progress.position for record in records) + letters.lane_info(0).start
        return f"{self._source.store.identity.id}:{message.lane}:{message.offset}:{gone}"

    def redrive(self, marker: str, sender: Sender) -> int:
        """Append a marker's dead letters to their lanes again, addressed to that marker alone."""
        markers = self._source.store.markers
        if marker not in (names := markers.names()):
            raise marker_not_found(marker, names)
        name = dead_letter_log(self._source.name, marker)
        try:
            store = self._location.open_log(name, None, self._timeouts)
        except LogNotFoundError:
            return 0
        with (
            contextlib.closing(store),
            closing(Group(self._source, ReadMarker(marker, "start"), Style())) as group,
        ):
            group.join(shares=False)  # so that no Kafka group takes the marker meanwhile
            if is_kafka_group(markers, marker):
                raise ConfigError(
                    f"marker {marker!r} is a Kafka group's, and Kafka clients cannot get redriven "
                    "messages; start an embedded reader of it first, or add the letters anew"
                )
            return self._hand_back(self._source_of(name, store), marker, sender)

    def take_back(self, marker: str) -> None:
        """Make dead letters again of the redriven messages that a Kafka group would pass over."""
        source, markers = self._source.whole(), self._source.store.markers
        if dead_letter_log(source.name, marker) not in self._location.log_names():
            return
        for lane, record in enumerate(markers.load(marker) or ()):
            saved, rows = valid_rows(source.store, marker, lane, record.progress)
            end = source.store.lane_info(lane).end
            with closing(Fetcher(source, lane, saved.position, marker=marker, end=end)) as fetcher:
                fetcher.reports_losses = False
                for message in _redriven(fetcher):
                    if (offset := message.offset or 0) >= saved.unread or offset in rows:
                        self.store(marker, message, 0, _NOT_FOR_KAFKA, None)
                    continue  # for signals: see threads.py

    def _hand_back(self, letters_log: Source, marker: str, sender: Sender) -> int:
        name, store = letters_log.name, letters_log.store
        count = stale = 0

        def hand_back(letters: Batch[Any]) -> None:
            nonlocal count, stale
            ours = list(filter(self._is_ours, letters))
            _check_keys(sender, name, ours)
            originals = ((letter, self._original(letter, marker)) for letter in ours)
            current = list(each for letter, each in originals if self._is_current(letter, each))
            stored = self._store_again(sender, marker, current, resumed=resumed)
            count, stale = count + stored, stale + len(ours) - stored

        resumed = any(record.owner for record in store.markers.load(REDRIVE_MARKER) or ())
        start = ReadMarker.from_identifier_or_start(REDRIVE_MARKER)
        callback = Callback(hand_back, hand_back, batched=True, update_state=None)
        foreign = Drain(letters_log, start, callback).run() - count - stale
        left = "%d dead letters in log %r %s, and were left there"
        if stale:
            logger.warning(left, stale, name, "are no longer their keys' newest messages")
        if foreign:
            logger.warning(
                left, foreign, name, f"are of an earlier log named {self._source.name!r}"
            )
        return count

    def _store_again(
        self, sender: Sender, marker: str, originals: list[Prepared], *, resumed: bool
    ) -> int:
        """Returns how many no later message of their key has kept out."""
        places = self._source.store.markers.load(marker) or ()
        futures = zip(originals, store_prepared(sender, originals), strict=True)
        stored = [(each, future.result()) for each, future in futures if not future.exception()]
        # A copy that the marker had passed is no leftover: someone has reset the redrive.
        again = [
            each
            for each, first in (stored if places and not resumed else ())
            if (first.offset or 0) < places[first.lane].progress.unread
        ]
        for each in again:
            each.details.idempotency_key = None
        return len(stored) - sum(bool(f.exception()) for f in store_prepared(sender, again))

    def _is_current(self, letter: Message[Any], original: Prepared) -> bool:
        """In a compacted log, whether it is still its key's state. It then gets a condition."""
        source, details = self._source.whole(), original.details
        if original.key is None or _is_by_hand(letter) or not source.store.options().compact:
            return True
        lookup = KeyLookup(source, self._indexes, original.key, NEWEST, lambda: source)
        newest = next(lookup.merged(), None)
        lane = (details.partition or 0) * source.buckets + (details.bucket or 0)
        if source.buckets == 1:
            details.expected_offset = newest.offset if newest and newest.lane == lane else -1
        return (newest.sender_id, newest.id) == details.identity if newest else letter.deleted

    def _source_of(self, name: str, store: LogStore) -> Source:
        return Source(
            name,
            store,
            label=self._source.label,
            read_interval=self._source.read_interval,
            read_batch_size=self._source.read_batch_size,
        )

    def _is_ours(self, letter: Message[Any]) -> bool:
        headers, identity = letter.headers, self._source.store.identity
        if "kvlog.log_id" in headers:
            return headers["kvlog.log_id"] == identity.id
        return _is_by_hand(letter) or identity.id is None or identity.upgraded

    def _original(self, letter: Message[Any], marker: str) -> Prepared:
        original, headers = _copy_of(letter, []), letter.headers
        details = original.details
        details.identity, details.audience = (letter.sender_id, letter.id), marker
        details.idempotency_key = f"redrive:{letter.sender_id}:{letter.id}"
        # Someone may have added the letter by hand, with none of these headers.
        with contextlib.suppress(KeyError, ValueError):
            if headers["kvlog.sender_id"] and 0 <= (number := int(headers["kvlog.id"])) < 2**63:
                details.identity = headers["kvlog.sender_id"], number
        with contextlib.suppress(KeyError, ValueError):
            buckets = self._source.buckets
            lane = int(headers["kvlog.partition"]) * buckets + int(headers["kvlog.bucket"])
            if lane in self._source.all_lanes:
                details.partition, details.bucket = divmod(lane, buckets)
        return original


def _redriven(fetcher: Fetcher) -> Iterator[Message[Any]]:
    """Such a message never shares a batch with others."""
    for batch in iter(fetcher.next, None):
        if origins_of(batch)[0].body.audience is not None:
            yield from batch


def _is_by_hand(letter: Message[Any]) -> bool:
    return "kvlog.sender_id" not in letter.headers


def _check_keys(sender: Sender, log: str, letters: list[Message[Any]]) -> None:
    """A letter without a key may be from before its log was compacted."""
    if keyless := next((letter for letter in letters if letter.key is None), None):
        try:
            sender.check_keyless()
        except ConfigError as error:
            raise ConfigError(
                f"the dead letter at offset {keyless.offset} of log {log!r}: {error}; redrive it "
                "with compact=False"
            ) from None


def _copy_of(message: Message[Any], origin: RawHeaders) -> Prepared:
    """With `origin` in place of any headers that say where a dead letter came from."""
    details = details_of([pair for pair in message.raw_headers if pair[0] not in _HEADERS] + origin)
    details.event_time_us, details.deleted = given_event_time_us(message), message.deleted
    return Prepared(message.content, message.key, details)
