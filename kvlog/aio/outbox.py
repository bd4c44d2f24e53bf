"""`Outbox` for asyncio."""

import importlib
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from kvlog.aio.log import Log, parts_of
from kvlog.aio.threads import ThreadPool
from kvlog.outbox.links import DjangoLink, finish, type_name
from kvlog.outbox.outbox import OutboxBase, checked_row
from kvlog.outbox.table import Table, call_here
from kvlog.validation import DeliveryTime, Headers, Key, check_details
from kvlog_readers.messages import Codec
from kvlog_readers.validation import Time

_T = TypeVar("_T")


class Outbox(OutboxBase):
    """The staging table of `kvlog.Outbox`, whose methods it has.

    It takes psycopg's `AsyncConnection`, SQLAlchemy's `AsyncSession` or `AsyncConnection`, or
    `django.db.connection`.
    """

    _awaited = True

    async def create_table(self) -> None:
        await self._do(lambda table: table.create())

    async def stage(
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
        details = check_details(headers, event_time, partition, deliver_at)
        row = checked_row(log_name, content, key, codec, details, idempotency_key, deleted)
        await self._do(lambda table: table.insert(log_name, row))
        return row.sender_id.decode(), row.id

    async def log_names(self) -> list[str]:
        return await self._do(lambda table: table.log_names())

    async def relay(self, log: Log[Any], *, adopt: str | Iterable[str] = ()) -> int:
        """When it is cancelled, the rows in hand stay."""
        if not isinstance(log, Log):
            raise TypeError(f"relay takes a kvlog.aio.Log, not {type_name(log)}")
        run = call_here if self._link is DjangoLink else ThreadPool(1).run
        return await self._do(lambda table: table.relay(parts_of(log).handle, adopt, run))

    async def _do(self, work: Callable[[Table], Coroutine[Any, Any, _T]]) -> _T:
        if self._link is not DjangoLink:
            return await work(self._table())
        # Where Django's own async methods go. In one piece, since other tasks share the connection.
        in_thread = importlib.import_module("asgiref.sync").sync_to_async
        return await in_thread(lambda: finish(work(self._table())))()  # type: ignore[no-any-return]
