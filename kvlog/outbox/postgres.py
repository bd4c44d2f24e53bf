"""The staging table in PostgreSQL.

Relays lock rows in order of position, and wait for each other: with SKIP LOCKED one could overtake
the other. Inserts never wait for those locks. Nothing outlives a transaction, not even a prepared
statement, so a pooler may hand each transaction to another server process.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from kvlog.outbox.rows import BATCH_ROWS, COLUMNS, SIZE, Row, fitting

EXISTS = "SELECT to_regclass('\"{}\"') IS NOT NULL"
CREATE = """CREATE TABLE IF NOT EXISTS "{}" (
    position bigint GENERATED ALWAYS AS IDENTITY,
    log text NOT NULL,
    format integer NOT NULL,
    sender_id bytea NOT NULL,
    id bigint NOT NULL,
    key bytea,
    headers bytea,
    content bytea NOT NULL,
    PRIMARY KEY (log, position)
)"""
INSERT = f'INSERT INTO "{{}}" (log, {COLUMNS}) VALUES (%s, %s, %s, %s, %s, %s, %s)'
MADE_BY_ANOTHER = (errors.UniqueViolation, errors.DuplicateTable, errors.DuplicateObject)
"""IF NOT EXISTS does not cover a table that another transaction is making at the same time."""

READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
"""A stricter level fails, where this one waits, when another relay has the rows."""
LAST = 'SELECT max(position) FROM "{}" WHERE log = %s'
FIRST = f"""SELECT position, {SIZE} FROM "{{}}" WHERE log = %s AND position <= %s
    ORDER BY position LIMIT %s FOR UPDATE"""
TAKE = f"""WITH taken AS (DELETE FROM "{{}}" WHERE log = %s AND position = ANY(%s) RETURNING *)
    SELECT {COLUMNS} FROM taken ORDER BY position"""


def in_transaction(connection: psycopg.BaseConnection[Any]) -> bool:
    status = connection.info.transaction_status
    return status not in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)


class PostgresTable:
    def __init__(self, connection: psycopg.Connection[Any], name: str) -> None:
        self._connection = connection
        self._name = name

    def create(self) -> None:
        # A savepoint in an open transaction, and otherwise a transaction of its own.
        with contextlib.suppress(*MADE_BY_ANOTHER), self._connection.transaction():
            if not self._exists():
                self._run(CREATE)

    def insert(self, log: str, row: Row) -> None:
        # Asked every time: a rollback may have taken the table, and a failed insert would abort
        # the caller's transaction.
        idle = not self.in_transaction()
        if not self._exists():
            if idle:
                self._connection.rollback()  # only that query; the table is then committed at once
            self.create()
        self._run(INSERT, log, *row)

    def in_transaction(self) -> bool:
        return in_transaction(self._connection)

    def last_position(self, log: str) -> int | None:
        last: int | None = None
        with self._own_transaction():
            if self._exists():
                [(last,)] = self._run(LAST, log).fetchall()
        return last

    @contextlib.contextmanager
    def take(self, log: str, last: int, room: int) -> Iterator[Sequence[Row]]:
        with self._own_transaction():
            positions = fitting(self._run(FIRST, log, last, BATCH_ROWS).fetchall(), room)
            yield [Row._make(row) for row in self._run(TAKE, log, positions)] if positions else []

    @contextlib.contextmanager
    def _own_transaction(self) -> Iterator[None]:
        with self._connection.transaction():
            self._run(READ_COMMITTED)
            yield

    def _exists(self) -> bool:
        return self._run(EXISTS).fetchone() == (True,)

    def _run(self, statement: str, *values: object) -> psycopg.Cursor[tuple[Any, ...]]:
        cursor = psycopg.Cursor(self._connection, row_factory=tuple_row)
        return cursor.execute(statement.format(self._name), values, prepare=False, binary=True)
