"""`Outbox`: stages messages in a database, and relays the committed ones to their log."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kvlog.log import Log, handle_of
from kvlog.outbox.rows import Table, new_row, store_rows
from kvlog.outbox.selection import Selection
from kvlog.runtime.log_handle import LogHandle
from kvlog_store.errors import ConfigError

if TYPE_CHECKING:
    import sqlite3

    import psycopg

DEFAULT_TABLE = "kvlog_outbox"
IN_TRANSACTION = (
    "relay runs transactions of its own, and this connection has one open; "
    "commit or roll back first, or give the relay another connection"
)


class Outbox:
    """A staging table in the database of a `sqlite3` or psycopg 3 connection.

    It keeps no state, so make one wherever it is needed. The driver's errors pass through.
    """

    def __init__(
        self,
        connection: "sqlite3.Connection | psycopg.Connection[Any]",
        *,
        table: str = DEFAULT_TABLE,
    ) -> None:
        self._name = check_table(table)
        self._table = _open_table(connection, table)

    def create_table(self) -> None:
        """Make the table if it is missing: in the open transaction, or else at once."""
        self._table.create()

    def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str]
    ) -> tuple[str, int]:
        """Insert a message in the connection's transaction. `Log.add` calls this."""
        row = new_row(log, content, key, headers)
        self._table.insert(log, row)
        return row.sender_id.decode(), row.id

    def relay(self, log: Log[Any], *, adopt: str | Iterable[str] = ()) -> int:
        """Move the log's committed rows into it, and return how many.

        A row is deleted once its message is confirmed. The connection must have no open
        transaction, and is left with none. Rows that were staged for another log of this name stay
        and are reported, unless `adopt` has that log's id.
        """
        if not isinstance(log, Log):
            raise TypeError(f"relay takes a kvlog.Log, not {type_name(log)}")
        handle = handle_of(log)
        sender = handle.writable().sender
        check_durable(handle)
        if self._table.in_transaction():
            raise ConfigError(IN_TRANSACTION)
        rows = Selection(handle, adopt, self._name, self._table.dialect)
        # Only an end, so that busy writers cannot keep this call going. Each batch starts from the
        # table's first row, since a lower position may commit later.
        last = self._table.last_position(rows)
        if last is None:
            return 0
        self._table.check_deletable(rows, last, sender.room)
        count = 0
        while True:
            with self._table.take(rows, last, sender.room) as batch:
                if not batch:
                    return count
                store_rows(sender, batch, self._name)
                check_durable(handle)
            count += len(batch)

    def __repr__(self) -> str:
        return f"<Outbox {self._name!r}>"


def check_table(table: str) -> str:
    if not isinstance(table, str):
        raise TypeError(f"table is a str, not {type(table).__name__}")
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", table):
        raise ConfigError(
            "a table's name is up to 63 lower-case letters, digits and underscores, "
            f"and does not start with a digit: {table!r}"
        )
    return table


def check_durable(log: LogHandle) -> None:
    if not log.use().store.options().durable:
        raise ConfigError(
            f"log {log.name!r} has durable=False, so a power cut could take messages whose rows "
            "were deleted; call configure(durable=True) before relaying to it"
        )


def _open_table(connection: Any, name: str) -> Table:
    # Whoever has a connection has loaded its driver.
    if (driver := sys.modules.get("sqlite3")) and isinstance(connection, driver.Connection):
        from kvlog.outbox.sqlite import SqliteTable

        return SqliteTable(connection, name)
    if (driver := sys.modules.get("psycopg")) and isinstance(connection, driver.Connection):
        from kvlog.outbox.postgres import PostgresTable

        return PostgresTable(connection, name)
    raise TypeError(
        "an Outbox takes a sqlite3.Connection or a psycopg.Connection, and kvlog.aio.Outbox a "
        f"psycopg.AsyncConnection; this is a {type_name(connection)}"
    )


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
