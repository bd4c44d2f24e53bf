"""The rows of a staging table. Their layout is stored data, described in docs/integrations.md.

A message's identity comes from the process that stages it, never from the database: a rollback,
a dropped table, a copy and a restored backup all make a database hand out the same numbers again.
"""

import itertools
import secrets
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import msgspec

from kvlog.outbox.selection import Dialect, Selection, suffix_for
from kvlog.persistor import staging_id
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES
from kvlog.producer.bulk import Prepared, store_prepared
from kvlog.producer.sender import Sender
from kvlog.validation import Details
from kvlog_store import process
from kvlog_store.errors import ConfigError, CorruptionError, LogFullError

FORMAT = 1
BATCH_ROWS = 2000
COLUMNS = "format, sender_id, id, key, headers, content"
SIZE = "length(content) + coalesce(length(key), 0) + coalesce(length(headers), 0)"

_decode_headers = msgspec.json.Decoder(dict[str, str]).decode


class Row(NamedTuple):
    format: int
    sender_id: bytes
    id: int
    key: bytes | None
    headers: bytes | None
    content: bytes


Batch = dict[int, Row]
"""Rows by their position, in order."""


class Table(Protocol):
    """A staging table, as seen through one connection."""

    dialect: Dialect

    def create(self) -> None: ...

    def insert(self, log: str, row: Row) -> None: ...

    def in_transaction(self) -> bool: ...

    def last_position(self, rows: Selection) -> int | None:
        """None if none of them is committed, or there is no table."""

    def check_deletable(self, rows: Selection, last: int, room: int) -> None:
        """Raise if `take` could yield the first rows now, but not delete them."""

    def take(self, rows: Selection, last: int, room: int) -> AbstractContextManager[Batch]:
        """The first rows, kept from other relays, and deleted if the block ends well."""


def _become_new_sender() -> None:
    global _sender_id, _ids
    _sender_id, _ids = f"outbox-{secrets.token_hex(12)}".encode(), itertools.count()


_sender_id: bytes
_ids: "itertools.count[int]"
_become_new_sender()
process.on_fork(_become_new_sender)


def new_row(log: str, content: bytes, key: bytes | None, headers: Mapping[str, str]) -> Row:
    process.check_fork()
    encoded = msgspec.json.encode(dict(headers)) if headers else None
    return Row(FORMAT, _sender_id + suffix_for(staging_id(log)), next(_ids), key, encoded, content)


def fitting(sizes: Iterable[tuple[int, int]], room: int) -> list[int]:
    """The leading positions, at least one, whose rows fit in `room` bytes."""
    positions: list[int] = []
    for position, size in sizes:
        room -= size + MESSAGE_OVERHEAD_BYTES
        if room < 0 and positions:
            break
        positions.append(position)
    return positions


def delete_ignored(table: str) -> ConfigError:
    return ConfigError(
        f"rows stay in table {table} when the relay deletes them, so they would be relayed for "
        "ever; look for a trigger or policy that keeps them"
    )


def store_rows(sender: Sender, rows: Batch, table: str) -> None:
    """Return once their messages are confirmed. An error that is due to one row names it."""

    def named(position: int) -> str:
        row = rows[position]
        return f"table {table}, position {position} (sender {row.sender_id!r}, id {row.id!r})"

    messages = []
    for position, row in rows.items():
        try:
            messages.append(message := _to_message(row))
        except (ConfigError, CorruptionError) as error:
            raise type(error)(f"{named(position)}: {error}") from error.__cause__
        if message.key is None:
            try:
                sender.check_keyless()
            except ConfigError as error:
                raise ConfigError(
                    f"{named(position)}: {error}; give the row a key, delete it, or relay it "
                    "with compact=False"
                ) from None
    try:
        store_prepared(sender, messages)
    except LogFullError as error:
        if len(rows) > 1:  # one that is too large for the log always comes alone
            raise
        raise LogFullError(f"{named(min(rows))}: {error}") from None


def _to_message(row: Row) -> Prepared:
    if row.format != FORMAT:
        raise ConfigError(
            f"the row has format {row.format}, and this release of kvlog reads format {FORMAT}; "
            "upgrade kvlog"
        )
    try:
        # SQLite takes any type in any column, and a frame with a wrong one could not be read.
        row = msgspec.convert(tuple(row), Row, builtin_types=(bytes,))
        details = Details(len(row.headers or b""), identity=(row.sender_id.decode(), row.id))
        details.idempotency_key = f"{row.sender_id.decode()}:{row.id}"
        details.headers = None if row.headers is None else _decode_headers(row.headers) or None
        return Prepared(row.content, row.key, details)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorruptionError(f"the row is invalid: {error}") from error
