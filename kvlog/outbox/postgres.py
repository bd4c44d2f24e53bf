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

from kvlog.outbox.rows import BATCH_ROWS, COLUMNS, SIZE, Batch, Row, delete_ignored, fitting
from kvlog.outbox.selection import Dialect, Selection
from kvlog_store.errors import ConfigError

DIALECT = Dialect("%s", "decode('{}', 'hex')")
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
SET_UP = (
    READ_COMMITTED,
    # What would refuse the delete at the commit does so before the messages are stored.
    "SET CONSTRAINTS ALL IMMEDIATE",
    # The transaction is idle while the log stores, however long that takes. In place of the
    # timeouts, keepalives free the rows of a relay whose machine has gone.
    """SELECT set_config(name, value, true) FROM (VALUES
        ('idle_in_transaction_session_timeout', '0'), ('transaction_timeout', '0'),
        ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'),
        ('tcp_keepalives_count', '3')
    ) AS wanted (name, value) WHERE current_setting(name, true) IS NOT NULL""",
)
"""The start of a transaction that takes rows. Each setting ends with the transaction."""
HIDDEN_IN = """SELECT nspname FROM pg_class JOIN pg_namespace space ON space.oid = relnamespace,
    regexp_split_to_table(current_setting('search_path'), ' *, *') AS entry
    WHERE relname = '{}' AND NOT has_schema_privilege(space.oid, 'USAGE')
    AND nspname = replace(btrim(entry, '"'), '$user', current_user)"""
"""The search path silently skips a schema that the role may not use."""
TAKE = f"""WITH taken AS (DELETE FROM "{{}}" WHERE log = %s AND position = ANY(%s) RETURNING *)
    SELECT position, {COLUMNS} FROM taken ORDER BY position"""


def first_of(rows: Selection) -> str:
    return f"""SELECT position, {SIZE} FROM "{{}}"
        WHERE log = %s AND position <= %s AND {rows.condition}
        ORDER BY position LIMIT %s FOR UPDATE"""


def in_transaction(connection: psycopg.BaseConnection[Any]) -> bool:
    status = connection.info.transaction_status
    return status not in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)


def check_not_hidden(schemas: Sequence[tuple[Any, ...]], table: str) -> None:
    """`schemas` is the result of `HIDDEN_IN`."""
    if schemas:
        raise ConfigError(
            f"table {table} is in schema {schemas[0][0]!r}, on which this role lacks USAGE"
        )


def to_batch(taken: Sequence[tuple[Any, ...]], positions: list[int], table: str) -> Batch:
    """`taken` is the result of `TAKE` for `positions`, which are locked."""
    if len(taken) < len(positions):
        raise delete_ignored(table)
    return {row[0]: Row._make(row[1:]) for row in taken}


class PostgresTable:
    dialect = DIALECT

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

    def last_position(self, rows: Selection) -> int | None:
        survey = []
        with self._connection.transaction():
            self._run(READ_COMMITTED)
            if self._exists():
                survey = self._run(rows.survey, rows.log).fetchall()
            else:
                check_not_hidden(self._run(HIDDEN_IN).fetchall(), self._name)
        return rows.last_position(survey)

    def check_deletable(self, rows: Selection, last: int, room: int) -> None:
        """`take` deletes before it yields, so it finds out in time by itself."""

    @contextlib.contextmanager
    def take(self, rows: Selection, last: int, room: int) -> Iterator[Batch]:
        with self._connection.transaction():
            for statement in SET_UP:
                self._run(statement)
            sizes = self._run(first_of(rows), rows.log, last, BATCH_ROWS).fetchall()
            positions = fitting(sizes, room)
            taken = self._run(TAKE, rows.log, positions).fetchall() if positions else []
            yield to_batch(taken, positions, self._name)

    def _exists(self) -> bool:
        return self._run(EXISTS).fetchone() == (True,)

    def _run(self, statement: str, *values: object) -> psycopg.Cursor[tuple[Any, ...]]:
        cursor = psycopg.Cursor(self._connection, row_factory=tuple_row)
        return cursor.execute(statement.format(self._name), values, prepare=False, binary=True)
