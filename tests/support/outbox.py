"""A database of either kind, and verbs for tests of the outbox."""

import contextlib
import sqlite3

import psycopg
import pytest

from kvlog import Outbox
from tests.support.stores import store_of

CONNECT = """
import sqlite3
address, data = sys.argv[1:3]
if address.startswith("postgresql:"):
    import psycopg
    db = psycopg.connect(address)
else:
    db = sqlite3.connect(address, timeout=60)
log = LogManager(data).open_log("orders")
"""


class Database:
    def __init__(self, kind, address, stack):
        self.kind, self.address, self._stack = kind, address, stack

    def connect(self, *, autocommit=False, **options):
        if self.kind == "postgres":
            connection = psycopg.connect(self.address, autocommit=autocommit, **options)
        else:
            options = {"check_same_thread": False, "timeout": 60, **options}
            level = None if autocommit else "DEFERRED"
            connection = sqlite3.connect(self.address, isolation_level=level, **options)
        return self._stack.enter_context(contextlib.closing(connection))

    def query(self, statement):
        with contextlib.closing(self.connect(autocommit=True)) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def rows(self):
        return self.query("SELECT count(*) FROM kvlog_outbox")[0][0]


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    with contextlib.ExitStack() as stack:
        if request.param == "sqlite":
            yield Database("sqlite", str(tmp_path / "app.db"), stack)
        else:
            yield Database("postgres", request.getfixturevalue("postgres").new_url(), stack)


only_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def stage(log, db, *items, key="k"):
    return [log.add(item, key, persistor=Outbox(db)).result() for item in items]


def commit(log, db, *items, key="k"):
    staged = stage(log, db, *items, key=key)
    db.commit()
    return staged


def identities(messages):
    return [(message.sender_id, message.id) for message in messages]


def before_append(log, monkeypatch, call):
    store = store_of(log)
    write = store.write
    monkeypatch.setattr(store, "write", lambda *args: (call(), write(*args))[1])
