"""The staging table in SQLite.

SQLite has one write lock, and the application needs it, so a relay holds no lock while the log
stores. The delete therefore comes after the messages are stored, and is tried once beforehand, in a
transaction that is rolled back. Two relays may store the same rows. Each goes in the table's order,
and the log knows the repeats.
"""

import contextlib
from collections.abc import Iterator

from kvlog.outbox.links import Rows
from kvlog.outbox.rows import COLUMNS, Row, to_batch
from kvlog.outbox.selection import Selection
from kvlog.outbox.table import Store, Table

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


class SqliteTable(Table):
    blob = "x'{}'"

    async def create(self) -> None:
        await self._link.run(_CREATE.format(self._table))

    async def insert(self, log: str, row: Row) -> None:
        # No look at the schema first: a transaction that has read does not wait for the write lock.
        try:
            await super().insert(log, row)
        except Exception as error:
            if not self._is_missing(error):
                raise
            await self.create()
            await super().insert(log, row)

    async def _look(self, query: str, **values: object) -> Rows:
        async with self._link.transaction():
            try:
                return await self._link.run(query, **values)
            except Exception as error:
                if not self._is_missing(error):
                    raise
                return []

    async def _check_deletable(self, rows: Selection, room: int) -> None:
        with self._deleting():
            # EXCLUSIVE waits for readers where a commit would.
            async with self._link.transaction("BEGIN EXCLUSIVE", keep=False):
                if positions := await self._first_positions(rows, room):
                    await self._delete(rows, positions[-1])

    async def _move(self, rows: Selection, room: int, store: Store) -> int | None:
        async with self._link.transaction():
            if not (positions := await self._first_positions(rows, room)):
                return None
            bounds = {**rows.values, "last": positions[-1]}
            query = f"SELECT position, {COLUMNS} {rows.up_to} ORDER BY position"
            found = await self._link.run(query, **bounds)
        await store(batch := to_batch(found))
        stored = {(position, row.sender_id, row.id) for position, row in batch.items()}
        with self._deleting():
            async with self._link.transaction("BEGIN IMMEDIATE"):
                left = await self._link.run(
                    f"SELECT position, sender_id, id {rows.up_to}", **bounds
                )
                if not stored.issuperset(left):  # the table was made anew in the meantime
                    return 0
                await self._delete(rows, positions[-1])
        return len(left)

    async def _delete(self, rows: Selection, last: int) -> None:
        await self._link.run(f"DELETE {rows.up_to}", **rows.values, last=last)
        if await self._link.run(f"SELECT 1 {rows.up_to} LIMIT 1", **rows.values, last=last):
            raise self._delete_ignored()

    @contextlib.contextmanager
    def _deleting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"the relay cannot delete rows from {self._name}")
            raise

    def _is_missing(self, error: Exception) -> bool:
        """SQLite has no code of its own for this, and SQLAlchemy wraps the driver's error."""
        return str(getattr(error, "orig", error)) == f"no such table: {self._name}"
