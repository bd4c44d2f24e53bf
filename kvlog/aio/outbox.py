"""`Outbox` for psycopg's `AsyncConnection`: kvlog.outbox.postgres, with each step awaited."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kvlog.aio.log import Log, parts_of
from kvlog.aio.threads import ThreadPool
from kvlog.outbox.outbox import DEFAULT_TABLE, IN_TRANSACTION, check_durable, check_table, type_name
from kvlog.outbox.rows import BATCH_ROWS, fitting, new_row, store_rows
from kvlog.outbox.selection import Selection
from kvlog_store.errors import ConfigError

if TYPE_CHECKING:
    import psycopg


class Outbox:
    """The staging table of `kvlog.Outbox`, through a `psycopg.AsyncConnection`."""

    def __init__(
        self, connection: "psycopg.AsyncConnection[Any]", *, table: str = DEFAULT_TABLE
    ) -> None:
        driver = sys.modules.get("psycopg")
        if not (driver and isinstance(connection, driver.AsyncConnection)):
            raise TypeError(
                f"kvlog.aio.Outbox takes a psycopg.AsyncConnection, not {type_name(connection)}; "
                "use kvlog.Outbox for others"
            )
        from kvlog.outbox import postgres  # not above, since psycopg is optional

        self._postgres = postgres
        self._connection: psycopg.AsyncConnection[Any] = connection
        self._name = check_table(table)

    async def create_table(self) -> None:
        """Make the table if it is missing: in the open transaction, or else at once."""
        with contextlib.suppress(*self._postgres.MADE_BY_ANOTHER):
            async with self._connection.transaction():
                if not await self._exists():
                    await self._run(self._postgres.CREATE)

    async def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str]
    ) -> tuple[str, int]:
        """Insert a message in the connection's transaction. `Log.add` calls this."""
        idle = not self._postgres.in_transaction(self._connection)
        if not await self._exists():
            if idle:
                await self._connection.rollback()
            await self.create_table()
        row = new_row(log, content, key, headers)
        await self._run(self._postgres.INSERT, log, *row)
        return row.sender_id.decode(), row.id

    async def relay(self, log: Log[Any], *, adopt: str | Iterable[str] = ()) -> int:
        """Move the log's committed rows into it, and return how many.

        When it is cancelled, the rows in hand stay.
        """
        if not isinstance(log, Log):
            raise TypeError(f"relay takes a kvlog.aio.Log, not {type_name(log)}")
        pool, sql, handle = ThreadPool(1), self._postgres, parts_of(log).handle
        sender = (await pool.run(handle.writable)).sender
        check_durable(handle)
        if sql.in_transaction(self._connection):
            raise ConfigError(IN_TRANSACTION)
        rows, survey = Selection(handle, adopt, self._name, sql.DIALECT), []
        async with self._connection.transaction():
            if await self._exists():
                survey = await self._run(rows.survey, log.name)
            else:
                sql.check_not_hidden(await self._run(sql.HIDDEN_IN), self._name)
        count, last = 0, rows.last_position(survey)
        while last is not None:
            async with self._connection.transaction():
                for statement in sql.SET_UP:
                    await self._run(statement)
                sizes = await self._run(sql.first_of(rows), log.name, last, BATCH_ROWS)
                if not (positions := fitting(sizes, sender.room)):
                    break
                taken = await self._run(sql.TAKE, log.name, positions)
                batch = sql.to_batch(taken, positions, self._name)
                await pool.run(store_rows, sender, batch, self._name)
                check_durable(handle)
            count += len(batch)
        return count

    def __repr__(self) -> str:
        return f"<aio.Outbox {self._name!r}>"

    async def _exists(self) -> bool:
        return await self._run(self._postgres.EXISTS) == [(True,)]

    async def _run(self, statement: str, *values: object) -> list[Any]:
        from psycopg import AsyncCursor
        from psycopg.rows import tuple_row

        cursor = AsyncCursor(self._connection, row_factory=tuple_row)
        await cursor.execute(statement.format(self._name), values, prepare=False, binary=True)
        return await cursor.fetchall() if cursor.description else []
