"""Which log a staged row belongs to, and the tables that earlier releases left."""

import asyncio
import re
import sqlite3

import psycopg
import pytest

import kvlog
from kvlog import ConfigError, LogManager, Outbox, aio
from tests.support.logs import contents
from tests.support.outbox import commit, only_postgres, only_sqlite
from tests.support.outbox import database as database
from tests.support.postgres import postgres as postgres
from tests.support.processes import run


@pytest.fixture
def db(database):
    return database.connect()


@pytest.fixture
def logs(tmp_path):
    with LogManager(tmp_path / "a") as a, LogManager(tmp_path / "b") as b:
        yield a.open_log("orders"), b.open_log("orders")


def offered(text):
    return re.findall(r"--adopt (\w+)", text)


def test_each_log_gets_its_own_rows_and_the_others_are_reported_once(db, database, logs, caplog):
    a, b = logs
    for log, content in (a, b"a1"), (b, b"b1"), (a, b"a2"), (b, b"b2"), (a, b"a3"):
        commit(log, db, content)
    assert (Outbox(db).relay(b), Outbox(db).relay(b), database.rows()) == (2, 0, 3)
    [warning] = caplog.messages
    assert "3 rows for another log named 'orders'" in warning
    assert Outbox(db).relay(a) == 3
    assert [contents(log.read()) for log in logs] == [[b"a1", b"a2", b"a3"], [b"b1", b"b2"]]


def test_more_than_a_batch_of_anothers_rows_holds_nothing_up(db, logs, monkeypatch):
    monkeypatch.setattr("kvlog.outbox.table.BATCH_ROWS", 2)
    for log in logs:
        commit(log, db, b"1", b"2", b"3")
    assert Outbox(db).relay(logs[1]) == 3


@only_sqlite
def test_a_log_that_is_copied_and_moved_keeps_its_rows(db, tmp_path, caplog):
    with LogManager(tmp_path / "old") as manager:
        commit(manager.open_log("orders"), db, b"a")
    kvlog.copy(tmp_path / "old", tmp_path / "copy")
    with LogManager((tmp_path / "copy").rename(tmp_path / "moved")) as manager:
        assert Outbox(db).relay(manager.open_log("orders")) == 1
    assert caplog.messages == []


def test_the_rows_of_a_deleted_log_are_adopted_in_order(db, logs, caplog):
    with LogManager("memory://") as manager:
        commit(manager.open_log("orders"), db, b"old")
        manager.open_log("orders").close()
        manager.delete_log("orders")
        log = manager.open_log("orders")
        assert Outbox(db).relay(log) == 0
        [gone] = offered(caplog.text)
        commit(logs[0], db, b"another's")
        commit(log, db, b"new")
        with pytest.raises(ConfigError, match="adopt takes"):
            Outbox(db).relay(log, adopt="orders")
        assert Outbox(db).relay(log, adopt=gone) == 2
        assert contents(log.read()) == [b"old", b"new"]


@only_sqlite
def test_a_wrapper_stages_for_the_log_and_a_bare_name_for_any(db, logs):
    class Wrapper:
        def stage(self, log, content, key, headers):
            return Outbox(db).stage(log, content, key, headers)

    logs[0].add(b"wrapped", persistor=Wrapper())
    Outbox(db).stage("orders", b"bare", None, {})
    db.commit()
    for log in reversed(logs):
        Outbox(db).relay(log)
    assert [contents(log.read()) for log in logs] == [[b"wrapped"], [b"bare"]]


@only_postgres
def test_asyncio(database, tmp_path, caplog):
    async def main():
        async with (
            aio.LogManager(tmp_path / "a") as one,
            aio.LogManager(tmp_path / "b") as other,
            await psycopg.AsyncConnection.connect(database.address, autocommit=True) as db,
        ):
            a, b, outbox = (
                await one.open_log("orders"),
                await other.open_log("orders"),
                aio.Outbox(db),
            )
            for log in a, a, b:
                await log.add(b"x", persistor=outbox)
            assert (await outbox.relay(b), database.rows()) == (1, 2)
            assert await outbox.relay(b, adopt=offered(caplog.text)) == 2

    asyncio.run(main())


@only_sqlite
def test_the_command_reports_and_adopts(db, database, logs, tmp_path):
    commit(logs[0], db, b"a")
    code = "from kvlog.cli.app import run\nsys.exit(run(sys.argv[1:]))"
    relay = code, "relay", tmp_path / "b", "orders", database.address, "--once"
    first = run(*relay)
    assert first.stdout == "Relayed 0 messages to 'orders'.\n"
    [other] = offered(first.stderr)
    second = run(*relay, "--adopt", other)
    assert (second.stdout, second.stderr) == ("Relayed 1 message to 'orders'.\n", "")


RELEASED_TABLE = {
    "sqlite": """CREATE TABLE "kvlog_outbox" (position INTEGER PRIMARY KEY AUTOINCREMENT,
        log TEXT NOT NULL, format INTEGER NOT NULL, sender_id BLOB NOT NULL, id INTEGER NOT NULL,
        key BLOB, headers BLOB, content BLOB NOT NULL, UNIQUE (log, position))""",
    "postgres": """CREATE TABLE "kvlog_outbox" (position bigint GENERATED ALWAYS AS IDENTITY,
        log text NOT NULL, format integer NOT NULL, sender_id bytea NOT NULL, id bigint NOT NULL,
        key bytea, headers bytea, content bytea NOT NULL, PRIMARY KEY (log, position))""",
}
SENDER = "outbox-5f0c9a1e7b3d4c62a8e0f917"


def test_a_table_that_a_release_left_is_relayed_whole_and_takes_new_rows(db, database, logs):
    database.query(RELEASED_TABLE[database.kind])
    marks = ", ".join(["?" if isinstance(db, sqlite3.Connection) else "%s"] * 5)
    db.cursor().executemany(
        "INSERT INTO kvlog_outbox (log, format, sender_id, id, key, headers, content) "
        f"VALUES ('orders', 1, {marks})",
        [
            (SENDER.encode(), 0, None, None, b""),
            (SENDER.encode(), 1, b"\xff", '{"é":"v"}'.encode(), b"\0"),
        ],
    )
    [new] = commit(log := logs[0], db, b"new")
    assert (Outbox(db).relay(log), database.rows()) == (3, 0)
    assert [(m.sender_id, m.id, m.key, m.headers, m.content) for m in log.read()] == [
        (SENDER, 0, None, {}, b""),
        (SENDER, 1, b"\xff", {"é": "v"}, b"\0"),
        (new.sender_id, new.id, b"k", {}, b"new"),
    ]
