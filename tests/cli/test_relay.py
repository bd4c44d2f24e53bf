import contextlib
import os
import re
import signal
import socket
import sqlite3
import subprocess

import psycopg
import pytest

from kvlog import LogManager, Outbox
from kvlog.cli.databases import find_database
from kvlog.cli.relaying import Relaying, Settings
from tests.cli.verbs import COMMAND, fill, stop, stored
from tests.support.logs import contents
from tests.support.nats_cluster import NatsCluster
from tests.support.postgres import postgres as postgres
from tests.support.postgres import running_postgres
from tests.support.waiting import wait_for


def stage(connection, content, log="log", **options):
    Outbox(connection, **options).stage(log, content)
    connection.commit()


@pytest.fixture
def database(tmp_path):
    return tmp_path / "app ?#%41.db"


@pytest.fixture
def connection(database):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        yield connection


def test_once(cli, shared_location, database, connection):
    fill(shared_location, [])
    stage(connection, b"a")
    stage(connection, b"b", table="other")
    relay = "relay", shared_location, "log", database, "--once"
    assert cli(*relay).text == "Relayed 1 message to 'log'.\n"
    assert cli(*relay).text == "Relayed 0 messages to 'log'.\n"
    cli(*relay, "--table", "other")
    assert stored(shared_location) == [b"a", b"b"]


def names_in(location):
    with LogManager(location, read_only=True) as manager:
        return {name: contents(manager.open_log(name).read()) for name in manager.log_names()}


def test_once_for_every_log(cli, shared_location, database, connection):
    fill(shared_location, [])
    relay = "relay", shared_location, f"sqlite+aiosqlite:///{database}", "--once"
    Outbox(connection).create_table()
    assert cli(*relay).text == "Relayed 0 messages.\n"
    for content, log in (b"a", "log"), (b"b", "it's new"), (b"c", "log"):
        stage(connection, content, log)
    first = cli(*relay, status=1)
    assert first.text == "Relayed 2 messages to 'log'.\n"
    assert re.search("no log.*it's new.*--create", first.complaint)
    assert cli(*relay, "--create").text == 'Relayed 1 message to "it\'s new".\n'
    assert names_in(shared_location) == {"log": [b"a", b"c"], "it's new": [b"b"]}


def test_a_log_in_trouble_holds_up_no_other(spawn, folder, database, connection):
    with LogManager(folder) as manager:
        manager.open_log("a", compact=True)
        manager.open_log("log")
        for log in "a", "b", "log":
            stage(connection, log.encode(), log)
        process = spawn("relay", folder, database)
        assert re.search(b"position 1 .*needs a key", process.stderr.readline())
        assert b"no log 'b'" in process.stderr.readline()
        stage(connection, b"later")
        wait_for(lambda: stored(folder) == [b"log", b"later"])
        manager.open_log("b")
        assert process.stderr.readline() == b"kvlog: relaying again to 'b'\n"
        manager.open_log("a").configure(compact=False)
        assert process.stderr.readline() == b"kvlog: relaying again to 'a'\n"
    assert stop(process, signal.SIGTERM, status=0).err == ""
    assert names_in(folder) == {"a": [b"a"], "b": [b"b"], "log": [b"log", b"later"]}


@pytest.mark.parametrize("limit", ["_KEEP_OPEN_SECONDS", "_MOST_OPEN"])
def test_it_closes_a_log_that_has_no_more_rows(folder, database, connection, monkeypatch, limit):
    monkeypatch.setattr(f"kvlog.cli.relaying.{limit}", 0)
    stage(connection, b"a")
    settings = Settings(None, "kvlog_outbox", (), create=True)
    with (
        LogManager(folder) as manager,
        Relaying(manager, find_database(str(database)), settings) as relaying,
    ):
        log = manager.open_log("log")
        relaying.start("log")
        assert [job.result() for _, job in relaying.ended(wait=True)] == [1]
        assert (relaying.names(), repr(log)) == ([], "<Log 'log' (closed)>")


def test_what_waiting_cannot_mend_ends_it(cli, folder, database):
    fill(folder, [])
    assert "no SQLite file" in cli("relay", folder, "log", database, status=1).complaint
    assert not database.exists()
    database.write_text("some text, and not a database")
    assert "not a database" in cli("relay", folder, "log", database, status=1).complaint


def test_it_runs_until_it_is_stopped_and_waits_for_room(spawn, folder, database, connection):
    fill(folder, [bytes(60_000)], max_bytes=100_000)
    process = spawn("relay", folder, "log", database)
    stage(connection, b"a")
    wait_for(lambda: stored(folder)[1:] == [b"a"])
    stage(connection, b"b" * 60_000)
    assert b"is full; trying again" in process.stderr.readline()
    with LogManager(folder) as manager:
        manager.open_log("log").configure(max_bytes=None)
    assert process.stderr.readline() == b"kvlog: relaying again\n"
    assert stop(process, signal.SIGTERM, status=0).err == ""
    assert stored(folder)[1:] == [b"a", b"b" * 60_000]


def test_it_survives_outages_of_the_cluster(spawn, tmp_path, database, connection, nats_program):
    with NatsCluster(tmp_path / "nats", 1, sync=True) as server:
        fill(server.url, [])
        stage(connection, b"before")
        server.kill()
        process = spawn("relay", server.url, "log", database)
        assert b"trying again" in process.stderr.readline()
        server.start()
        wait_for(lambda: stored(server.url))
        server.kill()
        stage(connection, b"during")
        server.start()
        wait_for(lambda: stored(server.url)[-1] == b"during", 60)
        stop(process, signal.SIGINT, status=0)


def test_it_survives_an_outage_of_postgres(cli, spawn, folder):
    fill(folder, [])
    with running_postgres() as server, psycopg.connect(server.url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE app")
        url = server.url.removesuffix("postgres").replace("@", ":hunter2@") + "app"
        with psycopg.connect(url) as connection:
            stage(connection, b"before")
            process = spawn("relay", folder, "log", url)
            wait_for(lambda: stored(folder))
            admin.execute("ALTER DATABASE app ALLOW_CONNECTIONS false")
            admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE datname = 'app' AND pid <> %s",
                [connection.info.backend_pid],
            )
            stage(connection, b"during")
        warnings = process.stderr.readline() + process.stderr.readline()
        assert warnings.count(b"trying again") == 2
        assert b"hunter2" not in warnings
        once = cli("relay", folder, "log", url, "--once", status=1)
        assert "not currently accepting connections" in once.err.partition("kvlog: the database")[2]
        admin.execute("ALTER DATABASE app ALLOW_CONNECTIONS true")
        wait_for(lambda: stored(folder)[-1] == b"during")
        stop(process, signal.SIGTERM, status=0)


@pytest.mark.parametrize("action", ["ABORT, 'audit'", "IGNORE"])
def test_a_refused_delete_ends_it(cli, folder, database, connection, action):
    fill(folder, [])
    stage(connection, b"a")
    connection.execute(
        f"CREATE TRIGGER keep BEFORE DELETE ON kvlog_outbox BEGIN SELECT RAISE({action}); END"
    )
    said = cli("relay", folder, "log", database, status=1).complaint
    assert re.search("audit; the relay cannot delete rows|look for a trigger", said)
    assert stored(folder) == []


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o666, 0o555)])
def test_a_database_that_it_cannot_write_ends_it(folder, tmp_path, journal, file_mode, folder_mode):
    fill(folder, [])
    database = tmp_path / "app" / "app.db"
    database.parent.mkdir()
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute(f"PRAGMA journal_mode = {journal}")
        stage(connection, b"a")
    database.chmod(file_mode)
    database.parent.chmod(folder_mode)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*as_a_user, *COMMAND, "relay", folder, "log", database]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    database.parent.chmod(0o755)
    assert (done.returncode, stored(folder)) == (1, [])
    assert "attempt to write a readonly database" in done.stderr


def test_it_passes_a_blocked_log_and_waits_for_a_busy_database(spawn, folder, database, connection):
    fill(folder, [bytes(60_000)], max_bytes=100_000, when_full="block")
    stage(connection, b"a" * 60_000)
    process = spawn("relay", folder, database, "--create")
    stage(connection, b"b", log="other")
    wait_for(lambda: connection.execute("SELECT count(*) FROM kvlog_outbox").fetchall() == [(1,)])
    connection.execute("BEGIN IMMEDIATE")
    with LogManager(folder) as manager:
        manager.open_log("log").configure(max_bytes=None)
    assert b"database is locked" in process.stderr.readline()
    connection.rollback()
    assert process.stderr.readline() == b"kvlog: relaying again\n"
    assert stored(folder)[1:] == [b"a" * 60_000]


def test_missing_privileges_end_it(cli, folder, postgres):
    fill(folder, [])
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute("CREATE ROLE guest LOGIN")
        admin.execute("CREATE DATABASE shop")
        url = postgres.url.removesuffix("postgres") + "shop"
        with psycopg.connect(url) as connection:
            stage(connection, b"a")
        relay = "relay", folder, "log", url.replace("kvlog@", "guest@")
        assert "the database: permission denied for table" in cli(*relay, status=1).err
        admin.execute("REVOKE CONNECT ON DATABASE shop FROM PUBLIC")
        said = cli(*relay, status=1).err  # the server may write there too
        assert re.search("kvlog: the database: .*permission denied for database", said)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="the option is Linux's")
@pytest.mark.parametrize(
    ("query", "milliseconds"), [("", 25_000), ("?tcp_user_timeout=70000", 70_000)]
)
def test_an_unacknowledged_query_has_a_time_limit(postgres, query, milliseconds):
    with (
        find_database(postgres.url + query).connect() as connection,
        socket.socket(fileno=os.dup(connection.fileno())) as link,
    ):
        assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == milliseconds
