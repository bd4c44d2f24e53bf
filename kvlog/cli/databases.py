"""The DATABASE of `kvlog relay`: how to connect, and which of its errors may pass."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from kvlog import ConfigError

# Without these, a server that vanishes from the network would stall the relay for hours.
# Keepalives cover the wait for an answer, and the last one a query that is never acknowledged.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}
_POSTGRES_PASSING = (
    "25006",  # read_only_sql_transaction: after a failover, the old primary may come back so
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout
)


@attrs.frozen(kw_only=True)
class Database:
    connect: Callable[[], Any] = attrs.field(repr=False)
    error: type[Exception]
    """The base of the driver's errors."""
    may_pass: Callable[[Any], bool]
    """Whether waiting may mend one of those errors."""


def find_database(address: str) -> Database:
    address = re.sub(r"^(\w+)\+\w+://", r"\1://", address)  # SQLAlchemy's URLs name a driver
    address = address.removeprefix("sqlite:///")
    if address.startswith(("postgresql://", "postgres://")):
        return _postgres(address)
    if "://" in address:
        raise ConfigError("DATABASE is the path of a SQLite file, or a postgresql:// URL")
    return _sqlite(address)


def _sqlite(path: str) -> Database:
    import sqlite3

    if not os.path.isfile(path):
        raise ConfigError(f"there is no SQLite file {path!r}")
    uri = f"{Path(path).absolute().as_uri()}?mode=rw"  # never a new, empty database
    passing = (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_LOCKED,
        sqlite3.SQLITE_PROTOCOL,
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
    )

    def may_pass(error: sqlite3.Error) -> bool:
        code = getattr(error, "sqlite_errorcode", 0)  # the low byte is its family
        replaced = code == sqlite3.SQLITE_READONLY_DBMOVED or not os.path.exists(path)
        return replaced or (code & 0xFF) in passing

    return Database(
        connect=functools.partial(sqlite3.connect, uri, uri=True, check_same_thread=False),
        error=sqlite3.Error,
        may_pass=may_pass,
    )


def _postgres(url: str) -> Database:
    try:
        import psycopg
    except ImportError as error:
        raise ConfigError(f"PostgreSQL needs kvlog's extra 'postgres' and libpq: {error}") from None

    def connect() -> object:
        settings: dict[str, Any] = {**_POSTGRES_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(url)}
        return psycopg.connect(**settings)

    def may_pass(error: psycopg.Error) -> bool:
        if isinstance(error, psycopg.OperationalError):
            return "permission denied for database" not in str(error)  # a sign-in has no code
        return error.sqlstate in _POSTGRES_PASSING

    return Database(connect=connect, error=psycopg.Error, may_pass=may_pass)
