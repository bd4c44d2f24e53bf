"""Relays whose database refuses, stalls or drops them, and processes that fork without hooks."""

import asyncio
import contextlib
import sqlite3
import uuid

import psycopg
import pytest

from kvlog import ConfigError, LogManager, Outbox, aio
from tests.support.logs import contents, numbered
from tests.support.outbox import CONNECT, before_append, commit, only_postgres, only_sqlite
from tests.support.outbox import database as database
from tests.support.postgres import postgres as postgres
from tests.support.processes import run
from tests.support.waiting import wait_for

both_apis = pytest.mark.parametrize("api", ["sync", "aio"])


@pytest.fixture
def location(folder):
    return str(folder)


@pytest.fixture
def log(manager):
    return manager.open_log("orders")


@pytest.fixture
def db(database):
    return database.connect()


@contextlib.contextmanager
def relaying(api, folder):
    """A log of that API, and a function that relays to it through a new PostgreSQL connection."""
    with asyncio.Runner() as runner:
        manager = LogManager(folder) if api == "sync" else aio.LogManager(folder)
        result = (lambda value: value) if api == "sync" else runner.run
        log = result(manager.open_log("orders"))

        def relay(url):
            kind = psycopg.Connection if api == "sync" else psycopg.AsyncConnection
            link = result(kind.connect(url, application_name="relay"))
            try:
                return result((Outbox if api == "sync" else aio.Outbox)(link).relay(log))
            finally:
                result(link.close())

        try:
            yield log, relay
        finally:
            result(manager.close())


@only_sqlite
@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_read_only_database_gives_no_messages(db, database, log, journal):
    db.execute(f"PRAGMA journal_mode = {journal}")
    commit(log, db, b"a")
    with contextlib.closing(sqlite3.connect(f"file:{database.address}?mode=ro", uri=True)) as link:
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            Outbox(link).relay(log)
        assert not link.in_transaction
    assert list(log.read()) == []


@only_sqlite
@pytest.mark.parametrize(("kept", "stored"), [(b"0", 0), (b"2400", 2500)])
@pytest.mark.parametrize(
    ("action", "error", "says"),
    [("ABORT, 'audit'", sqlite3.IntegrityError, "audit"), ("IGNORE", ConfigError, "trigger")],
)
def test_a_trigger_that_keeps_a_row_repeats_nothing(
    db, database, log, folder, kept, stored, action, error, says
):
    sent = [b"%d" % n for n in range(2500)]
    commit(log, db, *sent)
    db.execute(
        f"CREATE TRIGGER keep BEFORE DELETE ON kvlog_outbox WHEN old.content = x'{kept.hex()}' "
        f"BEGIN SELECT RAISE({action}); END"
    )
    with pytest.raises(error, match=says):
        Outbox(db).relay(log)
    assert says in run(CONNECT + "Outbox(db).relay(log)", database.address, folder, status=1).stderr
    assert contents(log.read()) == sent[:stored]
    db.execute("DROP TRIGGER keep")
    Outbox(db).relay(log)
    assert (contents(log.read()), database.rows()) == (sent, 0)


@only_sqlite
@pytest.mark.parametrize("hold", ["SELECT * FROM kvlog_outbox", "DELETE FROM kvlog_outbox WHERE 0"])
def test_a_busy_delete_repeats_nothing(db, database, log, monkeypatch, hold):
    other, impatient = database.connect(autocommit=True), database.connect(timeout=0)

    def occupy():
        other.execute("BEGIN")
        other.execute(hold).fetchall()

    commit(log, db, b"0")
    occupy()
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        Outbox(impatient).relay(log)
    other.execute("ROLLBACK")
    assert list(log.read()) == []

    before_append(log, monkeypatch, occupy)
    for item in b"1", b"2", b"3":
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            Outbox(impatient).relay(log)
        other.execute("ROLLBACK")
        commit(log, db, item)
    monkeypatch.undo()
    assert Outbox(impatient).relay(log) == 4
    assert contents(log.read()) == [b"0", b"1", b"2", b"3"]


@only_postgres
@both_apis
def test_a_store_may_outlast_the_idle_timeout(db, database, log, folder, monkeypatch, api):
    commit(log, db, b"a")
    not_yet = """SELECT 1 FROM pg_stat_activity WHERE application_name = 'relay'
        AND now() - state_change < '0.7 s'"""
    with relaying(api, folder) as (target, relay):
        before_append(target, monkeypatch, lambda: wait_for(lambda: not database.query(not_yet)))
        assert relay(database.address + "%20-cidle_in_transaction_session_timeout%3D500") == 1


@only_postgres
def test_the_sessions_own_timeout_is_back_afterwards(db, log):
    db.execute("SET idle_in_transaction_session_timeout = '1h'")
    commit(log, db, b"a")
    Outbox(db).relay(log)
    assert db.execute("SHOW idle_in_transaction_session_timeout").fetchall() == [("1h",)]


@only_postgres
@both_apis
def test_a_connection_lost_in_a_batch_repeats_nothing(db, database, log, folder, monkeypatch, api):
    commit(log, db, *numbered(3))
    end = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
    with relaying(api, folder) as (target, relay):
        before_append(
            target, monkeypatch, lambda: database.query(f"{end} WHERE application_name = 'relay'")
        )
        with pytest.raises(psycopg.OperationalError):
            relay(database.address)
        monkeypatch.undo()
        assert relay(database.address) == 3
    assert (contents(log.read()), database.rows()) == (numbered(3), 0)


@only_postgres
@both_apis
@pytest.mark.parametrize(
    ("trigger", "body", "error"),
    [
        ("TRIGGER keep BEFORE DELETE ON kvlog_outbox", "RETURN NULL", ConfigError),
        (
            "CONSTRAINT TRIGGER keep AFTER DELETE ON kvlog_outbox INITIALLY DEFERRED",
            "RAISE 'audit'",
            psycopg.errors.RaiseException,
        ),
    ],
)
def test_a_postgres_trigger_stops_it_in_time(db, database, log, folder, api, trigger, body, error):
    commit(log, db, b"a")
    database.query(
        f"CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body}; END$$;"
        f"CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION keep()"
    )
    with relaying(api, folder) as (_, relay), pytest.raises(error):
        relay(database.address)
    assert (list(log.read()), database.rows()) == ([], 1)


def url_with(database, privileges):
    """That of a new role with only these privileges."""
    role, [(schema,)] = f"r{uuid.uuid4().hex}", database.query("SELECT current_schema()")
    database.query(f"CREATE ROLE {role} LOGIN")
    for privilege in privileges:
        on = f"SCHEMA {schema}" if privilege in ("USAGE", "CREATE") else "kvlog_outbox"
        database.query(f"GRANT {privilege} ON {on} TO {role}")
    return database.address.replace("kvlog@", f"{role}@")


@only_postgres
@both_apis
def test_relaying_needs_exactly_the_documented_privileges(db, database, log, folder, api):
    commit(log, db, b"a")
    needed = {"USAGE", "SELECT", "UPDATE", "DELETE"}
    with relaying(api, folder) as (_, relay):
        for missing in sorted(needed):
            with pytest.raises(
                (psycopg.errors.InsufficientPrivilege, ConfigError),
                match="lacks USAGE" if missing == "USAGE" else "permission denied",
            ):
                relay(url_with(database, needed - {missing}))
        assert list(log.read()) == []
        assert relay(url_with(database, needed)) == 1


@only_postgres
@pytest.mark.parametrize("needed", [{"USAGE", "INSERT"}, {"USAGE", "CREATE"}])
def test_staging_needs_exactly_the_documented_privileges(db, database, log, needed):
    if "INSERT" in needed:
        Outbox(db).create_table()
    for missing in needed:
        with (
            psycopg.connect(url_with(database, needed - {missing})) as link,
            pytest.raises(psycopg.ProgrammingError),
        ):
            commit(log, link, b"refused")
    with psycopg.connect(url_with(database, needed)) as link:
        commit(log, link, b"a")
    assert database.rows() == 1


def test_workers_forked_without_hooks_are_other_senders():
    code = """
        import ctypes, sqlite3
        def stage():
            print(*Outbox(sqlite3.connect(":memory:")).stage("a", b"", None, {}), flush=True)
        stage()
        for _ in range(2):
            if ctypes.PyDLL(None).fork() == 0:
                stage()
                os._exit(0)
            os.wait()
        stage()
    """
    assert len(set(run(code).stdout.splitlines())) == 4
