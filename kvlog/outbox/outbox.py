"""`Outbox`: stages messages in a database, and relays the committed ones to their log."""

import re
from collections.abc import Iterable
from typing import Any

from kvlog.admin.family import check_public
from kvlog.log import Log, handle_of
from kvlog.options import check_flag
from kvlog.outbox.links import finish, link_for, type_name
from kvlog.outbox.postgres import PostgresTable
from kvlog.outbox.rows import Row, new_row
from kvlog.outbox.sqlite import SqliteTable
from kvlog.outbox.table import Table
from kvlog.persistor import KeepsOptions
from kvlog.validation import (
    DeliveryTime,
    Details,
    Headers,
    Key,
    check_details,
    check_key,
    check_log_name,
    check_tombstone,
    encode_content,
    with_conditions,
)
from kvlog_readers.messages import Codec
from kvlog_readers.validation import Time
from kvlog_store.errors import ConfigError

DEFAULT_TABLE = "kvlog_outbox"
_TABLES: dict[str, type[Table]] = {"postgresql": PostgresTable, "sqlite": SqliteTable}


class OutboxBase(KeepsOptions):
    _awaited: bool

    def __init__(self, connection: Any, *, table: str = DEFAULT_TABLE) -> None:
        self._name = check_table(table)
        self._connection = connection
        self._link = link_for(connection, awaited=self._awaited)

    def _table(self) -> Table:
        link = self._link(self._connection)
        if link.vendor not in _TABLES:
            raise ConfigError(f"an outbox needs SQLite or PostgreSQL, and this is {link.vendor}")
        return _TABLES[link.vendor](link, self._name)

    def __repr__(self) -> str:
        return f"<{'aio.' * self._awaited}Outbox {self._name!r}>"


class Outbox(OutboxBase):
    """A staging table in SQLite or PostgreSQL.

    It takes a connection of sqlite3, psycopg 3, Django or SQLAlchemy, or a `Session`. It keeps no
    state, so make one wherever it is needed. The connection's errors pass through.
    """

    _awaited = False

    def create_table(self) -> None:
        """Make the table if it is missing: in the open transaction, or else at once."""
        finish(self._table().create())

    def stage(
        self,
        log_name: str,
        content: Any = None,
        key: Key | None = None,
        headers: Headers | None = None,
        *,
        codec: Codec[Any] | None = None,
        event_time: Time | None = None,
        partition: int | None = None,
        idempotency_key: str | None = None,
        deliver_at: DeliveryTime | None = None,
        deleted: bool = False,
    ) -> tuple[str, int]:
        """Insert a message in the connection's transaction, and return its (sender_id, id).

        The arguments are those of `Log.add`. With `deleted` it is a tombstone, and has no content.
        """
        details = check_details(headers, event_time, partition, deliver_at)
        row = checked_row(log_name, content, key, codec, details, idempotency_key, deleted)
        finish(self._table().insert(log_name, row))
        return row.sender_id.decode(), row.id

    def log_names(self) -> list[str]:
        """The names that committed rows are waiting for. It needs a connection as `relay` does."""
        return finish(self._table().log_names())

    def relay(self, log: Log[Any], *, adopt: str | Iterable[str] = ()) -> int:
        """Move the log's committed rows into it, and return how many.

        A row is deleted once its message is confirmed. The connection must have no open
        transaction, and is left with none. Rows that were staged for another log of this name stay
        and are reported, unless `adopt` has that log's id.
        """
        if not isinstance(log, Log):
            raise TypeError(f"relay takes a kvlog.Log, not {type_name(log)}")
        return finish(self._table().relay(handle_of(log), adopt))


def checked_row(
    log_name: str,
    content: object,
    key: object,
    codec: Codec[Any] | None,
    details: Details | None,
    idempotency_key: object,
    deleted: bool,
) -> Row:
    check_public(check_log_name(log_name))
    if check_flag(deleted, "deleted"):
        if content not in (None, b"") or (details and details.deliver_at_us is not None):
            raise ConfigError("a tombstone has neither a content nor a deliver_at")
        return new_row(log_name, b"", *check_tombstone(key, details, None, idempotency_key))
    if codec is None and isinstance(content, str | dict | list | None):
        raise TypeError(
            f"content is bytes, not {type_name(content)}; give stage a codec for a value, "
            "or deleted=True for a tombstone"
        )
    checked = check_key(key)
    details = with_conditions(details, checked, None, idempotency_key)
    return new_row(log_name, encode_content(content, codec), checked, details)


def check_table(table: str) -> str:
    if not isinstance(table, str):
        raise TypeError(f"table is a str, not {type(table).__name__}")
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", table):
        raise ConfigError(
            "a table's name is up to 63 lower-case letters, digits and underscores, "
            f"and does not start with a digit: {table!r}"
        )
    return table
