"""The DATABASE of `kvlog relay`: how to connect, and which of its errors may pass."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from kvlog import ConfigError

# Without these, a server that vanishes from the network would stall the relay for hours.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}


@attrs.frozen(kw_only=True)
class Database:
    connect: Callable[[], Any] = attrs.field(repr=False)
    error: type[Exception]
    """The base of the driver's errors."""
    outages: tuple[type[Exception], ...]


def find_database(address: str) -> Database:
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
    return Database(
        connect=functools.partial(sqlite3.connect, uri, uri=True),
        error=sqlite3.Error,
        outages=(sqlite3.OperationalError,),
    )


def _postgres(url: str) -> Database:
    try:
        import psycopg
    except ImportError as error:
        raise ConfigError(f"PostgreSQL needs kvlog's extra 'postgres' and libpq: {error}") from None

    def connect() -> object:
        settings: dict[str, Any] = {**_POSTGRES_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(url)}
        return psycopg.connect(**settings)

    # After a failover, the old primary may come back read-only.
    demoted = psycopg.errors.ReadOnlySqlTransaction
    return Database(
        connect=connect, error=psycopg.Error, outages=(psycopg.OperationalError, demoted)
    )
