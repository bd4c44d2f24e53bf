"""The staging table in SQLite.

SQLite has one write lock, and the application needs it. So relays take turns through a lock file
beside the database, and hold the write lock only to delete, never while the log stores.
"""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from kvlog.outbox.rows import BATCH_ROWS, COLUMNS, SIZE, Row, fitting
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

_in_memory_turn = threading.RLock()
_lock_files: set[int] = set()


def _after_fork() -> None:
    """A child's copy of a descriptor would keep the lock of a killed parent."""
    global _in_memory_turn
    _in_memory_turn = threading.RLock()
    while _lock_files:
        os.close(_lock_files.pop())


os.register_at_fork(after_in_child=_after_fork)


class SqliteTable:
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

    def last_position(self, log: str) -> int | None:
        last: int | None
        try:
            last = self._run(f"SELECT max(position) FROM {self._table} WHERE log = ?", log)[0][0]
        except sqlite3.OperationalError as error:
            if not _is_missing_table(error):
                raise
            last = None
        return last

    @contextlib.contextmanager
    def take(self, log: str, last: int, room: int) -> Iterator[Sequence[Row]]:
        first = f"FROM {self._table} WHERE log = ? AND position <= ? ORDER BY position LIMIT ?"
        with self._turn(log):
            sizes = self._run(f"SELECT position, {SIZE} {first}", log, last, BATCH_ROWS)
            count = len(fitting(sizes, room))
            found = self._run(f"SELECT position, {COLUMNS} {first}", log, last, count)
            yield [Row._make(row[1:]) for row in found]
            if found:
                self._delete([(position, sender, id) for position, _, sender, id, *_ in found])

    def _delete(self, rows: list[tuple[int, bytes, int]]) -> None:
        # By identity too, in case the table was made anew in the meantime.
        delete = f"DELETE FROM {self._table} WHERE position = ? AND sender_id = ? AND id = ?"
        try:
            self._run("BEGIN IMMEDIATE")
            self._connection.executemany(delete, rows)
            self._run("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._run("ROLLBACK")

    @contextlib.contextmanager
    def _turn(self, log: str) -> Iterator[None]:
        database = os.fsencode(self._run("PRAGMA database_list")[0][2])
        if not database:
            with _in_memory_turn:
                yield
            return
        which = xxhash.xxh3_64_hexdigest(f"{self._name}/{log}".encode())
        file = os.open(database + f"-kvlog-{which}".encode(), os.O_RDONLY | os.O_CREAT, 0o644)
        _lock_files.add(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        finally:
            _lock_files.discard(file)
            os.close(file)

    def _run(self, statement: str, *values: object) -> list[Any]:
        with contextlib.closing(self._connection.cursor()) as cursor:
            cursor.row_factory = None
            return cursor.execute(statement, values).fetchall()


def _is_missing_table(error: sqlite3.OperationalError) -> bool:
    return str(error).startswith("no such table")  # SQLite has no code of its own for this
