"""The staging table in SQLite.

SQLite has one write lock, and the application needs it. So relays take turns through a lock file
beside the database, and never hold the write lock while the log stores. The delete therefore comes
after the messages are stored, and is tried once beforehand, in a transaction that is rolled back.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from kvlog.outbox.relay_lock import relay_lock
from kvlog.outbox.rows import BATCH_ROWS, COLUMNS, SIZE, Batch, Row, delete_ignored, fitting
from kvlog.outbox.selection import Dialect, Selection
from kvlog_store.errors import ConfigError

_CREATE = """CREATE TABLE IF NOT EXISTS {} (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    log TEXT NOT NULL,
    format INTEGER NOT NULL,
    sender_id BLOB NOT NULL,
    id INTEGER NOT NULL,
    key BLOB,
    headers BLOB,
    content BLOB NOT NULL,
    UNIQUE (log, position)
)"""


class SqliteTable:
    dialect = Dialect("?", "x'{}'")

    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._connection = connection
        self._name = name
        self._table = f'"{name}"'

    def create(self) -> None:
        self._run(_CREATE.format(self._table))

    def insert(self, log: str, row: Row) -> None:
        # No look at the schema first: a transaction that has read does not wait for the write lock.
        insert = f"INSERT INTO {self._table} (log, {COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        try:
            self._run(insert, log, *row)
        except sqlite3.OperationalError as error:
            if not _is_missing_table(error):
                raise
            self.create()
            self._run(insert, log, *row)

    def in_transaction(self) -> bool:
        if getattr(self._connection, "autocommit", None) is False:
            raise ConfigError(
                "a sqlite3 connection with autocommit=False always has a transaction open; "
                "give the relay a connection without that setting"
            )
        return self._connection.in_transaction

    def last_position(self, rows: Selection) -> int | None:
        try:
            return rows.last_position(self._run(rows.survey, rows.log))
        except sqlite3.OperationalError as error:
            if not _is_missing_table(error):
                raise
            return None

    def check_deletable(self, rows: Selection, last: int, room: int) -> None:
        # EXCLUSIVE waits for readers where a commit would.
        with self._deleting("BEGIN EXCLUSIVE"):
            if positions := self._first_positions(rows, last, room):
                up_to = self._up_to(rows)
                self._run(f"DELETE {up_to}", rows.log, positions[-1])
                if self._run(f"SELECT 1 {up_to} LIMIT 1", rows.log, positions[-1]):
                    raise delete_ignored(self._name)

    @contextlib.contextmanager
    def take(self, rows: Selection, last: int, room: int) -> Iterator[Batch]:
        database = os.fsdecode(self._run("PRAGMA database_list")[0][2])
        with relay_lock(database, self._name, rows.log):
            count = len(self._first_positions(rows, last, room))
            first = f"SELECT position, {COLUMNS} {self._up_to(rows)} ORDER BY position LIMIT ?"
            batch = {row[0]: Row._make(row[1:]) for row in self._run(first, rows.log, last, count)}
            yield batch
            if batch:
                self._delete(rows, batch)

    def _up_to(self, rows: Selection) -> str:
        """Its parameters are the log's name and the last position."""
        return f"FROM {self._table} WHERE log = ? AND position <= ? AND {rows.condition}"

    def _first_positions(self, rows: Selection, last: int, room: int) -> list[int]:
        sizes = f"SELECT position, {SIZE} {self._up_to(rows)} ORDER BY position LIMIT ?"
        return fitting(self._run(sizes, rows.log, last, BATCH_ROWS), room)

    def _delete(self, rows: Selection, batch: Batch) -> None:
        # By identity too, in case the table was made anew in the meantime.
        delete = f"DELETE FROM {self._table} WHERE position = ? AND sender_id = ? AND id = ?"
        taken = [(position, row.sender_id, row.id) for position, row in batch.items()]
        with self._deleting("BEGIN IMMEDIATE"):
            self._connection.executemany(delete, taken)
            left = self._run(
                f"SELECT position, sender_id, id {self._up_to(rows)}", rows.log, max(batch)
            )
            if left and not set(left).isdisjoint(taken):
                raise delete_ignored(self._name)
            self._run("COMMIT")

    @contextlib.contextmanager
    def _deleting(self, begin: str) -> Iterator[None]:
        """A transaction that is rolled back unless the block commits it."""
        try:
            self._run(begin)
            yield
        except sqlite3.Error as error:
            error.add_note(f"the relay cannot delete rows from {self._name}")
            raise
        finally:
            if self._connection.in_transaction:
                self._run("ROLLBACK")

    def _run(self, statement: str, *values: object) -> list[Any]:
        with contextlib.closing(self._connection.cursor()) as cursor:
            cursor.row_factory = None
            return cursor.execute(statement, values).fetchall()


def _is_missing_table(error: sqlite3.OperationalError) -> bool:
    return str(error).startswith("no such table")  # SQLite has no code of its own for this
