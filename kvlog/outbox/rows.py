"""The rows of a staging table. Their layout is stored data: see docs/internals/outbox.md.

A message's identity comes from the process that stages it, never from the database: a rollback,
a dropped table, a copy and a restored backup all make a database hand out the same numbers again.
"""

import datetime
import itertools
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from kvlog.outbox.selection import suffix_for
from kvlog.persistor import options_of, staging_id
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES
from kvlog.producer.bulk import Prepared, store_prepared
from kvlog.producer.sender import Sender
from kvlog.validation import Details, check_details, check_tombstone, with_conditions
from kvlog_store import process
from kvlog_store.errors import ConfigError, CorruptionError, KvlogError, LogFullError

BATCH_ROWS = 2000
COLUMNS = "format, sender_id, id, key, headers, content"
SIZE = "length(content) + coalesce(length(key), 0) + coalesce(length(headers), 0)"


class Row(NamedTuple):
    format: int
    sender_id: bytes
    id: int
    key: bytes | None
    headers: bytes | None
    content: bytes


class _Options(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What the column `headers` holds in format 2. In format 1 it holds only a mapping of them."""

    deliver_at: datetime.datetime | None = None
    """It comes first, where a `Selection` finds it."""
    event_time: datetime.datetime | None = None
    headers: dict[str, str] | list[tuple[str, bytes | None]] | None = None
    partition: int | None = None
    idempotency_key: str | None = None
    deleted: bool = False


_decode_headers = msgspec.json.Decoder(dict[str, str]).decode
_decode_options = msgspec.json.Decoder(_Options).decode

Batch = dict[int, Row]
"""Rows by their position, in order."""


def _become_new_sender() -> None:
    global _sender_id, _ids
    _sender_id, _ids = f"outbox-{secrets.token_hex(12)}".encode(), itertools.count()


_sender_id: bytes
_ids: "itertools.count[int]"
_become_new_sender()
process.on_fork(_become_new_sender)


def new_row(log: str, content: bytes, key: bytes | None, details: Details | None) -> Row:
    process.check_fork()
    headers, options = options_of(details)
    version = 2 if options or isinstance(headers, list) else 1
    column = _Options(headers=headers or None, **options) if version == 2 else headers
    encoded = msgspec.json.encode(column) if column else None
    return Row(version, _sender_id + suffix_for(staging_id(log)), next(_ids), key, encoded, content)


def to_batch(found: Iterable[tuple[Any, ...]]) -> Batch:
    """Each has its position, and then the `COLUMNS`."""
    return {row[0]: Row._make(row[1:]) for row in found}


def fitting(sizes: Iterable[tuple[int, int]], room: int) -> list[int]:
    """The leading positions, at least one, whose rows fit in `room` bytes."""
    positions: list[int] = []
    for position, size in sizes:
        room -= size + MESSAGE_OVERHEAD_BYTES
        if room < 0 and positions:
            break
        positions.append(position)
    return positions


def store_rows(sender: Sender, rows: Batch, table: str) -> None:
    """Return once their messages are confirmed. An error that is due to one row names it."""

    def named(position: int) -> str:
        row = rows[position]
        return f"table {table}, position {position} (sender {row.sender_id!r}, id {row.id!r})"

    messages = []
    for position, row in rows.items():
        try:
            messages.append(_to_message(row, sender))
        except (ConfigError, CorruptionError) as error:
            raise type(error)(f"{named(position)}: {error}") from error.__cause__
    try:
        store_prepared(sender, messages)
    except LogFullError as error:
        if len(rows) > 1:  # one that is too large for the log always comes alone
            raise
        raise LogFullError(f"{named(min(rows))}: {error}") from None


def _to_message(row: Row, sender: Sender) -> Prepared:
    if row.format not in (1, 2):
        raise ConfigError(
            f"the row has format {row.format}, and this release of kvlog reads formats 1 and 2; "
            "upgrade kvlog"
        )
    try:
        # SQLite takes any type in any column, and a frame with a wrong one could not be read.
        row = msgspec.convert(tuple(row), Row, builtin_types=(bytes,))
        details = _details_of(row)
        details.identity = sender_id, number = row.sender_id.decode(), row.id
    except (msgspec.DecodeError, UnicodeDecodeError, KvlogError, TypeError) as error:
        raise CorruptionError(f"the row is invalid: {error}") from error
    details.idempotency_key = details.idempotency_key or f"{sender_id}:{number}"
    sender.checked(details)
    if row.key is None:
        try:
            sender.check_keyless()
        except ConfigError as error:
            advice = "give the row a key, delete it, or relay it with compact=False"
            raise ConfigError(f"{error}; {advice}") from None
    return Prepared(row.content, row.key, details)


def _details_of(row: Row) -> Details:
    if row.headers is None:
        return Details()
    if row.format == 1:
        return Details(len(row.headers), _decode_headers(row.headers) or None)
    given = _decode_options(row.headers)
    details = check_details(given.headers, given.event_time, given.partition, given.deliver_at)
    if given.deleted:
        return check_tombstone(row.key, details, None, given.idempotency_key)[1]
    return with_conditions(details, row.key, None, given.idempotency_key) or Details()
