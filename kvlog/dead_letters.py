"""Messages that keep failing: putting them aside, and handing them back."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from kvlog.options import LocalOptions
from kvlog.producer.identified import Identified, store_identified
from kvlog.producer.sender import Sender
from kvlog.retention import Retention
from kvlog_readers.callbacks import Callback
from kvlog_readers.drain import Drain
from kvlog_readers.fetcher import Source
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Message
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import LogNotFoundError, marker_not_found
from kvlog_store.protocol import LogStore
from kvlog_store.records import StoredOptions

if TYPE_CHECKING:
    from kvlog.runtime.open_log import OpenLog

MAX_ERROR_CHARACTERS = 4000
REDRIVE_MARKER = "redrive"
_ORIGIN = "kvlog."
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
)

OpenStore = Callable[[str, StoredOptions | None], LogStore]


def dead_letter_log(log: str, marker: str) -> str:
    """The name of the log that holds a marker's dead letters."""
    escaped = (name.replace("%", "%25").replace(".", "%2E") for name in (log, marker))
    return "{}.{}.dead".format(*escaped)


class DeadLetterWriter:
    """A subscription's way into its dead-letter log, which is created at the first burial."""

    def __init__(
        self, log: str, marker: str, label: str, open_log: OpenStore, options: LocalOptions
    ) -> None:
        self._origin = log, marker
        self._name = dead_letter_log(log, marker)
        self._label = label
        self._open_log = open_log
        self._options = attrs.evolve(options, send_delay=0, codec=None)
        self._lock = threading.Lock()

    def bury(self, message: Message[Any], attempts: int, error: str) -> None:
        values = (
            *self._origin,
            message.partition,
            message.bucket,
            message.sender_id,
            message.id,
            message.timestamp.isoformat(),
            attempts,
            error[:MAX_ERROR_CHARACTERS],
        )
        headers = dict(message.headers)
        headers.update((_ORIGIN + f, str(v)) for f, v in zip(_FIELDS, values, strict=True))
        # Opened for each burial, so that it can be deleted or repaired while workers run.
        with self._lock, contextlib.closing(self._open_log(self._name, StoredOptions())) as store:
            retention = Retention(self._name, store)
            retention.give_up = Deadline(self._options.max_write_time)
            sender = Sender(self._name, self._label, store, retention, self._options)
            sender.accept(message.content, message.key, headers, len(message.content)).result()
        logger.error(
            "message (%s, %d) is now a dead letter in log %r",
            message.sender_id,
            message.id,
            self._name,
        )


def redrive(opening: "OpenLog", marker: str) -> int:
    """Append a marker's dead letters to their lanes again, addressed to that marker alone."""
    if marker not in (names := opening.store.markers.names()):
        raise marker_not_found(marker, names)
    name = dead_letter_log(opening.name, marker)
    try:
        store = opening.open_sibling(name, None)
    except LogNotFoundError:
        return 0
    shape = opening.store.options()

    def lane_of(letter: Message[Any]) -> int | None:
        headers = letter.headers
        try:
            lane = int(headers["kvlog.partition"]) * shape.buckets + int(headers["kvlog.bucket"])
        except (KeyError, ValueError):
            return None  # someone added it to the dead-letter log by hand
        return lane if 0 <= lane < shape.lanes else None

    def hand_back(letters: Batch[Any]) -> None:
        for lane, group in itertools.groupby(letters, lane_of):
            store_identified(opening.sender, map(_original, group), lane=lane, audience=marker)

    with contextlib.closing(store):
        source: Source = attrs.evolve(
            opening.source,
            name=name,
            store=store,
            partitions=frozenset(range(store.options().partitions)),
            codec=None,
            read_lag_time=0,
        )
        start = ReadMarker.from_identifier_or_start(REDRIVE_MARKER)
        callback = Callback(hand_back, hand_back, batched=True, update_state=None)
        return Drain(source, start, callback, opening.label).run()


def _original(letter: Message[Any]) -> Identified:
    headers = dict(letter.headers)
    origin = {field: headers.pop(_ORIGIN + field, "") for field in _FIELDS}
    known = origin["sender_id"] and origin["id"].isdecimal()
    return Identified(
        sender_id=origin["sender_id"] if known else letter.sender_id,
        id=int(origin["id"]) if known else letter.id,
        content=letter.content,
        key=letter.key,
        headers=headers,
    )
