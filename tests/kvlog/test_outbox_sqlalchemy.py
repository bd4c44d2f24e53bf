"""The outbox on SQLAlchemy's sessions and connections, with each driver, sync and async."""

import asyncio
import contextlib
import inspect
import types

import pytest
import sqlalchemy
from sqlalchemy import orm, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from kvlog import ConfigError, LogManager, Outbox, StoreError, aio
from tests.support.logs import contents
from tests.support.outbox import before_append, only_sqlite
from tests.support.outbox import database as database
from tests.support.postgres import postgres as postgres
from tests.support.processes import run

DRIVERS = [
    ("sqlite", "pysqlite"),
    ("sqlite", "aiosqlite"),
    ("postgres", "psycopg"),
    ("postgres", "psycopg2"),
    ("postgres", "psycopg_async"),
    ("postgres", "asyncpg"),
]


def each(test):
    test = pytest.mark.parametrize(("database", "driver"), DRIVERS, indirect=["database"])(test)
    return pytest.mark.parametrize("kind", ["session", "connection"])(test)


@pytest.fixture
def connect(database, driver, kind, folder):
    """Gives an application whose verbs block, whether the driver is async or not."""
    is_async = driver in ("aiosqlite", "psycopg_async", "asyncpg")
    database.query("CREATE TABLE orders (n integer)")
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        async def awaited(result):
            return await result

        def do(result):
            return runner.run(awaited(result)) if inspect.isawaitable(result) else result

        def connect(prepare=id, **options):
            url = sqlalchemy.make_url(f"sqlite+{driver}:///{database.address}")
            if database.kind == "postgres":
                url = sqlalchemy.make_url(database.address).set(drivername=f"postgresql+{driver}")
            if driver == "asyncpg":
                path = {"search_path": url.query["options"].partition("=")[2]}
                url, options["connect_args"] = url.set(query={}), {"server_settings": path}
            engine = (create_async_engine if is_async else sqlalchemy.create_engine)(url, **options)
            prepare(getattr(engine, "sync_engine", engine))
            session = AsyncSession if is_async else orm.Session
            db = session(engine) if kind == "session" else do(engine.connect())
            manager = (aio.LogManager if is_async else LogManager)(folder)
            for close in engine.dispose, db.close, manager.close:
                stack.callback(lambda close=close: do(close()))
            outbox, log = (aio.Outbox if is_async else Outbox)(db), do(manager.open_log("orders"))

            def order(number):
                do(outbox.stage("orders", b"%d" % number, "k"))
                do(db.execute(text(f"INSERT INTO orders VALUES ({number})")))

            def relay():
                return do(outbox.relay(log))

            return types.SimpleNamespace(**locals())

        yield connect


def stored(folder):
    with LogManager(folder, read_only=True) as manager:
        return list(map(int, contents(manager.open_log("orders").read())))


@each
def test_messages_share_the_fate_of_rows(connect, database, folder):
    app = connect()
    do, db = app.do, app.db
    app.order(1)  # which makes the table
    do(db.rollback())
    app.order(2)
    savepoint = do(db.begin_nested())
    app.order(3)
    do(savepoint.rollback())
    savepoint = do(db.begin_nested())
    app.order(4)
    do(savepoint.commit())
    assert database.rows() == 0
    with pytest.raises(ConfigError, match="has one open"):
        app.relay()
    do(db.commit())
    assert do(app.outbox.log_names()) == ["orders"]
    assert (app.relay(), app.relay(), db.in_transaction()) == (2, 0, False)
    assert stored(folder) == [n for [n] in database.query("SELECT n FROM orders")] == [2, 4]


@each
def test_a_savepoint_that_comes_first_does_not_commit(connect, database, folder):
    app = connect()
    do, db = app.do, app.db
    for number, end in enumerate([db.rollback, db.commit, db.rollback]):
        outer = do(db.begin_nested())
        inner = do(db.begin_nested())
        app.order(number)
        do(inner.commit())
        do(outer.commit())
        do(end())
    app.relay()
    assert stored(folder) == [n for [n] in database.query("SELECT n FROM orders")] == [1]


@each
@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=str)
def test_rows_stay_when_the_log_fails(connect, options, database, folder, monkeypatch):
    def fail():
        raise StoreError("no disk")

    app = connect(**options)
    app.do(app.outbox.create_table())
    app.order(1)
    app.do(app.db.commit())
    before_append(app.log, monkeypatch, fail)
    with pytest.raises(StoreError):
        app.relay()
    monkeypatch.undo()
    assert (database.rows(), app.relay(), database.rows(), stored(folder)) == (1, 1, 0, [1])


@each
def test_options_and_bytes_pass_through_each_driver(connect, folder):
    app, headers = connect(), [("%s", b"\0:a"), ("%s", None)]
    app.do(app.log.configure(ttl="1d"))
    app.do(app.outbox.stage("orders", b"\0%(a)s", b"\xff", headers, idempotency_key=":é"))
    app.do(app.log.delete("gone", persistor=app.outbox))
    app.do(app.outbox.stage("orders", b"far", deliver_at="2999-01-01"))
    app.do(app.db.commit())
    assert app.relay() == 2
    with LogManager(folder) as manager:
        got = [
            (m.content, m.key, list(m.raw_headers), m.deleted)
            for m in manager.open_log("orders").read()
        ]
    assert got == [(b"\0%(a)s", b"\xff", headers, False), (b"", b"gone", [], True)]


@pytest.mark.parametrize(("database", "driver"), DRIVERS[:2], indirect=["database"])
@pytest.mark.parametrize("kind", ["session", "connection"])
def test_sqlite_with_a_begin_event_holds_no_lock_while_the_log_stores(
    connect, database, monkeypatch
):
    def prepare(engine):
        listen = sqlalchemy.event.listen
        listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
        listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    app, impatient = connect(prepare), database.connect(autocommit=True, timeout=0)
    app.order(1)
    app.do(app.db.commit())
    before_append(app.log, monkeypatch, lambda: impatient.execute("INSERT INTO orders VALUES (2)"))
    assert (app.relay(), database.rows()) == (1, 0)


@only_sqlite
def test_scoped_and_joined_sessions(database, folder):
    engine = sqlalchemy.create_engine(f"sqlite:///{database.address}")
    scoped = orm.scoped_session(orm.sessionmaker(engine))
    outbox = Outbox(scoped)
    for content, end in (b"1", scoped.remove), (b"2", scoped.commit):
        outbox.stage("orders", content)
        end()
    with LogManager(folder) as manager, engine.begin() as connection:
        with pytest.raises(ConfigError, match="has one open"):
            Outbox(orm.Session(connection)).relay(manager.open_log("orders"))
        assert outbox.relay(manager.open_log("orders")) == 1
    assert stored(folder) == [2]
    for wrong in engine, AsyncSession():
        with pytest.raises(TypeError, match=f"this is a sqlalchemy.*{type(wrong).__name__}"):
            Outbox(wrong)
    engine.dispose()


def test_another_database_is_refused():
    session = orm.Session()
    session.get_bind = lambda: sqlalchemy.create_mock_engine("mysql://", print)
    with pytest.raises(ConfigError, match="SQLite or PostgreSQL, and this is mysql"):
        Outbox(session).stage("orders", b"")


def test_the_outbox_loads_no_framework_or_driver():
    loaded = run("Outbox\nimport kvlog.aio\nprint(*sys.modules)").stdout.split()
    assert not {"django", "sqlalchemy", "psycopg", "sqlite3", "asgiref"} & set(loaded)
