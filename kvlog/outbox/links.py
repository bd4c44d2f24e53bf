"""One way to run SQL on every kind of connection that an outbox takes.

Rules:

- The outbox is written once, as coroutines. Those of a blocking connection never suspend, and
  `finish` runs them without a loop.
- A framework's statements go through the framework, so that it begins its transactions and
  savepoints, and learns of a broken connection.
- A link serves one call. A proxy or a scoped session may stand for another connection at the next.
- Whoever has a connection has loaded its package, so none is imported before that.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, TypeVar

from kvlog_store.errors import ConfigError

_T = TypeVar("_T")
Rows = list[tuple[Any, ...]]


def finish(steps: Coroutine[Any, Any, _T]) -> _T:
    try:
        steps.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking connection has suspended")


async def _done(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@functools.lru_cache(64)
def _pyformat(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement)


def _without_views(rows: Iterable[Iterable[Any]]) -> Rows:
    """psycopg2 gives views for bytes."""
    return [tuple([bytes(v) if type(v) is memoryview else v for v in row]) for row in rows]


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


class Link:
    vendor: str

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    async def run(self, statement: str, **values: object) -> Rows:
        """The statement names its values as in `:name`."""
        raise NotImplementedError

    def in_transaction(self) -> bool:
        raise NotImplementedError

    async def commit(self) -> None:
        await _done(self._connection.commit())

    @contextlib.asynccontextmanager
    async def transaction(self, begin: str = "BEGIN", *, keep: bool = True) -> AsyncIterator[None]:
        """Only where none is open. `begin` is for a connection that begins none by itself."""
        explicit = False
        try:
            if explicit := await self._needs_begin():
                await self.run(begin)
            yield
            if explicit:
                await self.run("COMMIT" if keep else "ROLLBACK")
            # Where it can be helped, a session is not rolled back, which would expire its objects.
            await (self.commit() if keep or explicit else _done(self._connection.rollback()))
        except BaseException:
            with contextlib.suppress(Exception):  # the connection may be gone
                if explicit:
                    await self.run("ROLLBACK")
            with contextlib.suppress(Exception):
                await _done(self._connection.rollback())
            raise

    async def _needs_begin(self) -> bool:
        return True


class _Sqlite3(Link):
    vendor = "sqlite"

    def in_transaction(self) -> bool:
        if getattr(self._connection, "autocommit", None) is False:
            raise ConfigError(
                "a sqlite3 connection with autocommit=False always has a transaction open; "
                "give the relay a connection without that setting"
            )
        return bool(self._connection.in_transaction)

    async def run(self, statement: str, **values: object) -> Rows:
        with contextlib.closing(self._connection.cursor()) as cursor:
            cursor.row_factory = None
            return list(cursor.execute(statement, values))


class _Psycopg(Link):
    """It prepares no statement, so a pooler may hand each transaction to another server process."""

    vendor = "postgresql"

    def in_transaction(self) -> bool:
        return self._connection.info.transaction_status.name not in ("IDLE", "UNKNOWN")

    async def run(self, statement: str, **values: object) -> Rows:
        import psycopg

        blocks = isinstance(self._connection, psycopg.Connection)
        kind: Any = psycopg.Cursor if blocks else psycopg.AsyncCursor
        cursor = kind(self._connection, row_factory=psycopg.rows.tuple_row)
        await _done(cursor.execute(_pyformat(statement), values, prepare=False, binary=True))
        # In a pipeline, the description comes only with the result.
        wanted = statement.startswith(("SELECT", "WITH"))
        return list(await _done(cursor.fetchall())) if wanted else []

    async def _needs_begin(self) -> bool:
        return bool(self._connection.autocommit)


class DjangoLink(Link):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self.vendor = connection.vendor

    def in_transaction(self) -> bool:
        return not self._connection.get_autocommit()

    async def run(self, statement: str, **values: object) -> Rows:
        with self._connection.cursor() as cursor:
            cursor.execute(_pyformat(statement), values or None)
            return _without_views(cursor.fetchall()) if cursor.description else []


class _SqlAlchemy(Link):
    """A session or a connection. The async forms have the same methods."""

    def __init__(self, target: Any) -> None:
        super().__init__(target() if callable(target) else target)  # a scoped session
        self._is_session = hasattr(self._connection, "get_bind")
        self._bind = self._connection.get_bind() if self._is_session else self._connection
        self.vendor = self._bind.dialect.name

    def in_transaction(self) -> bool:
        parts = self._connection, self._bind  # a session may have joined a connection's
        return any(hasattr(part, "in_transaction") and part.in_transaction() for part in parts)

    async def run(self, statement: str, **values: object) -> Rows:
        current = await self._current()
        if self.vendor == "sqlite" and current.in_nested_transaction():
            _keep_outermost_savepoint(getattr(current, "sync_connection", current))
        result = await _done(current.execute(_text(statement), values))
        return _without_views(result) if result.returns_rows else []

    async def _needs_begin(self) -> bool:
        if not (current := await self._current()).in_transaction():
            await _done(current.begin())  # whose event may send a BEGIN
        pooled = getattr(current, "sync_connection", current).connection
        if self.vendor == "sqlite":
            return not pooled.driver_connection.in_transaction
        return bool(pooled.dbapi_connection.autocommit)

    async def _current(self) -> Any:
        return await _done(self._connection.connection()) if self._is_session else self._connection


@functools.lru_cache(64)
def _text(statement: str) -> Any:
    return sys.modules["sqlalchemy"].text(statement)


def _keep_outermost_savepoint(connection: Any) -> None:
    """Python's sqlite3 sends no BEGIN before a savepoint that comes first in a transaction.

    Releasing that savepoint would then commit the message, and a later rollback would leave it. So
    a savepoint that may be the outermost stays, until the commit or rollback ends it with the rest.
    """
    driver = connection.connection.driver_connection
    if hasattr(connection, "kvlog_savepoints") or getattr(driver, "autocommit", None) is True:
        return
    inner: set[str] = set()
    connection.kvlog_savepoints = inner

    def rewrite(_: Any, cursor: Any, statement: str, values: Any, *rest: Any) -> tuple[str, Any]:
        if statement.startswith("SAVEPOINT ") and driver.in_transaction:
            inner.add(f"RELEASE {statement}")
        elif statement in inner:
            inner.remove(statement)
        elif statement.startswith("RELEASE SAVEPOINT ") and driver.isolation_level is not None:
            statement = "SELECT 1"
        return statement, values

    sys.modules["sqlalchemy"].event.listen(
        connection, "before_cursor_execute", rewrite, retval=True
    )


_DJANGO = "django.db.backends.base.base.BaseDatabaseWrapper", "django.db.ConnectionProxy"
_BLOCKING: dict[type[Link], tuple[str, ...]] = {
    _Sqlite3: ("sqlite3.Connection",),
    _Psycopg: ("psycopg.Connection",),
    DjangoLink: _DJANGO,
    _SqlAlchemy: (
        "sqlalchemy.Connection",
        "sqlalchemy.orm.Session",
        "sqlalchemy.orm.scoped_session",
    ),
}
_AWAITED: dict[type[Link], tuple[str, ...]] = {
    _Psycopg: ("psycopg.AsyncConnection",),
    DjangoLink: _DJANGO,
    _SqlAlchemy: (
        "sqlalchemy.ext.asyncio.AsyncConnection",
        "sqlalchemy.ext.asyncio.AsyncSession",
        "sqlalchemy.ext.asyncio.async_scoped_session",
    ),
}


def link_for(connection: object, *, awaited: bool) -> type[Link]:
    for link, kinds in (_AWAITED if awaited else _BLOCKING).items():
        for module, _, name in (kind.rpartition(".") for kind in kinds):
            if isinstance(connection, getattr(sys.modules.get(module), name, ())):
                return link
    raise TypeError(
        "kvlog.Outbox takes a connection of sqlite3, psycopg 3 or Django, or SQLAlchemy's Session "
        "or Connection, and kvlog.aio.Outbox an AsyncConnection, an AsyncSession or Django's; "
        f"this is a {type_name(connection)}"
    )
