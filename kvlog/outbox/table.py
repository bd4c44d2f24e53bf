"""A staging table, and what is the same about it in every database."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from kvlog.outbox.links import Link, Rows
from kvlog.outbox.rows import BATCH_ROWS, COLUMNS, SIZE, Batch, Row, fitting, store_rows
from kvlog.outbox.selection import Selection
from kvlog.runtime.log_handle import LogHandle
from kvlog_store.errors import ConfigError

Store = Callable[[Batch], Awaitable[None]]
Run = Callable[..., Awaitable[Any]]
"""Makes a call that may block, with its arguments."""

_INSERT = f"INSERT INTO {{}} (log, {COLUMNS}) VALUES (:log, :{COLUMNS.replace(', ', ', :')})"
# One step down the index for each name, however many rows it has.
_NAMES = """WITH RECURSIVE found (log) AS (
    SELECT min(log) FROM {0}
    UNION ALL
    SELECT (SELECT min(log) FROM {0} WHERE log > found.log) FROM found WHERE log IS NOT NULL
) SELECT log FROM found WHERE log IS NOT NULL"""


async def call_here(call: Callable[..., Any], *arguments: object) -> Any:
    return call(*arguments)


class Table:
    blob: str
    """The format of a literal, for its bytes as hexadecimal digits."""

    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self._name = name
        self._table = f'"{name}"'

    async def create(self) -> None:
        """If it is missing: in the open transaction, or else at once."""
        raise NotImplementedError

    async def insert(self, log: str, row: Row) -> None:
        await self._link.run(_INSERT.format(self._table), log=log, **row._asdict())

    async def log_names(self) -> list[str]:
        self._check_idle()
        found = await self._look(_NAMES.format(self._table))
        return [name if isinstance(name, str) else name.decode() for [name] in found]

    async def relay(self, log: LogHandle, adopt: str | Iterable[str], run: Run = call_here) -> int:
        sender = (await run(log.writable)).sender
        _check_durable(log)
        self._check_idle()
        rows = Selection(log, adopt, self._name, self.blob)

        async def store(batch: Batch) -> None:
            await run(store_rows, sender, batch, self._name)
            _check_durable(log)

        # Only an end, so that busy writers cannot keep this call going. Each batch starts from the
        # table's first row, since a lower position may commit later.
        if not rows.find_end(await self._look(rows.survey, **rows.values)):
            return 0
        await self._check_deletable(rows, sender.room)
        count = 0
        while (moved := await self._move(rows, sender.room, store)) is not None:
            count += moved
        return count

    async def _look(self, query: str, **values: object) -> Rows:
        """In a transaction of its own. It finds nothing if there is no table."""
        raise NotImplementedError

    async def _check_deletable(self, rows: Selection, room: int) -> None:
        """Raise if `_move` could store the first rows now, but not delete them."""

    async def _move(self, rows: Selection, room: int, store: Store) -> int | None:
        """Store and delete the first rows, and say how many it deleted. None if there are none."""
        raise NotImplementedError

    async def _first_positions(self, rows: Selection, room: int, lock: str = "") -> list[int]:
        query = f"SELECT position, {SIZE} {rows.up_to} ORDER BY position LIMIT {BATCH_ROWS} {lock}"
        return fitting(await self._link.run(query, **rows.values, last=rows.last), room)

    def _check_idle(self) -> None:
        if self._link.in_transaction():
            raise ConfigError(
                "a relay runs transactions of its own, and this connection has one open; "
                "commit or roll back first, or give the relay another connection"
            )

    def _delete_ignored(self) -> ConfigError:
        return ConfigError(
            f"rows stay in table {self._name} when the relay deletes them, so they would be "
            "relayed for ever; look for a trigger or policy that keeps them"
        )


def _check_durable(log: LogHandle) -> None:
    if not log.use().store.options().durable:
        raise ConfigError(
            f"log {log.name!r} has durable=False, so a power cut could take messages whose rows "
            "were deleted; call configure(durable=True) before relaying to it"
        )
