"""The staging table in PostgreSQL.

Relays lock rows in order of position, and wait for each other: with SKIP LOCKED one could overtake
the other. Inserts never wait for those locks. A batch is deleted before it is stored, and committed
after, so a delete that fails stores nothing. No setting or lock outlives a transaction.
"""

from kvlog.outbox.links import Rows
from kvlog.outbox.rows import COLUMNS, Row, to_batch
from kvlog.outbox.selection import Selection
from kvlog.outbox.table import Store, Table
from kvlog_store.errors import ConfigError

# IF NOT EXISTS does not cover a table that another transaction is making at the same time.
_CREATE = """DO $$ BEGIN
    CREATE TABLE IF NOT EXISTS {} (
        position bigint GENERATED ALWAYS AS IDENTITY,
        log text NOT NULL,
        format integer NOT NULL,
        sender_id bytea NOT NULL,
        id bigint NOT NULL,
        key bytea,
        headers bytea,
        content bytea NOT NULL,
        PRIMARY KEY (log, position)
    );
EXCEPTION WHEN unique_violation OR duplicate_table OR duplicate_object THEN NULL;
END $$"""
_READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
"""A stricter level fails, where this one waits, when another relay has the rows."""
_SET_UP = (
    _READ_COMMITTED,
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
_HIDDEN_IN = """SELECT nspname FROM pg_class JOIN pg_namespace space ON space.oid = relnamespace,
    regexp_split_to_table(current_setting('search_path'), ' *, *') AS entry
    WHERE relname = '{}' AND NOT has_schema_privilege(space.oid, 'USAGE')
    AND nspname = replace(btrim(entry, '"'), '$user', current_user)"""
"""The search path silently skips a schema that the role may not use."""
_TAKE = f"""WITH taken AS (DELETE FROM {{}} WHERE log = :log AND position = ANY(:taken) RETURNING *)
    SELECT position, {COLUMNS} FROM taken ORDER BY position"""


class PostgresTable(Table):
    blob = "decode('{}', 'hex')"

    async def create(self) -> None:
        if self._link.in_transaction():
            await self._make()
        else:
            async with self._link.transaction():
                await self._make()

    async def insert(self, log: str, row: Row) -> None:
        # Asked every time: a rollback may have taken the table, and a failed insert would abort
        # the caller's transaction.
        idle = not self._link.in_transaction()
        if await self._make() and idle:
            await self._link.commit()  # only the table, so that no other writer waits for it
        await super().insert(log, row)

    async def _look(self, query: str, **values: object) -> Rows:
        async with self._link.transaction():
            await self._link.run(_READ_COMMITTED)
            if await self._exists():
                return await self._link.run(query, **values)
            if schemas := await self._link.run(_HIDDEN_IN.format(self._name)):
                where = f"table {self._name} is in schema {schemas[0][0]!r}"
                raise ConfigError(f"{where}, on which this role lacks USAGE")
        return []

    async def _move(self, rows: Selection, room: int, store: Store) -> int | None:
        async with self._link.transaction():
            for statement in _SET_UP:
                await self._link.run(statement)
                continue  # for signals: see threads.py
            if not (positions := await self._first_positions(rows, room, "FOR UPDATE")):
                return None
            taken = await self._link.run(_TAKE.format(self._table), log=rows.log, taken=positions)
            if len(taken) < len(positions):
                raise self._delete_ignored()
            await store(to_batch(taken))
        return len(taken)

    async def _make(self) -> bool:
        """False if it was there."""
        if missing := not await self._exists():
            await self._link.run(_CREATE.format(self._table))
        return missing

    async def _exists(self) -> bool:
        return await self._link.run(f"SELECT to_regclass('{self._table}') IS NOT NULL") == [(True,)]
