import contextlib
import json
import os
import random
import signal
import sqlite3
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psycopg
import psycopg.rows
import pytest

from kvlog import (
    ConfigError,
    CorruptionError,
    JsonCodec,
    LogFullError,
    LogManager,
    Outbox,
    StoreError,
)
from kvlog.outbox import rows
from tests.support.logs import contents, drained, numbered
from tests.support.outbox import (
    CONNECT,
    before_append,
    commit,
    identities,
    only_postgres,
    only_sqlite,
    stage,
)
from tests.support.outbox import database as database
from tests.support.postgres import postgres  # noqa: F401
from tests.support.processes import run, running, start_together
from tests.support.waiting import wait_for


@pytest.fixture
def db(database):
    return database.connect()


@pytest.fixture
def manager(tmp_path):
    with LogManager(tmp_path / "data") as manager:
        yield manager


@pytest.fixture
def log(manager):
    return manager.open_log("orders", partitions=2)


def test_a_committed_message_arrives_as_it_was_staged(db, database, location):
    with LogManager(location) as manager:
        log = manager.open_log("it's 100% é", partitions=4)
        headers = {"né": "a\0'%s"}
        staged = [
            log.add(b"\0\xff", b"\0k", headers=headers, persistor=Outbox(db)).result(),
            log.add(b"", b"", persistor=Outbox(db)).result(),
            log.add(b"keyless", persistor=Outbox(db)).result(),
        ]
        db.commit()
        assert list(log.read()) == []
        assert Outbox(db).relay(log) == 3
        got = sorted(log.read(), key=lambda message: message.id)
        assert [(m.content, m.key, m.headers) for m in got] == [
            (b"\0\xff", b"\0k", headers),
            (b"", b"", {}),
            (b"keyless", None, {}),
        ]
        assert identities(got) == identities(staged)
        assert got[0].partition == staged[0].partition
        assert (database.rows(), Outbox(db).relay(log)) == (0, 0)


def test_typed_values_are_encoded_once(db, manager):
    log = manager.open_log("typed", codec=JsonCodec(list[int]))
    commit(log, db, [1, 2])
    Outbox(db).relay(log)
    assert [message.value for message in log.read()] == [[1, 2]]


def test_making_the_table_neither_commits_nor_breaks_the_transaction(db, database, log):
    database.query("CREATE TABLE orders (n integer)")
    outbox = Outbox(db)
    for n, end in [(1, db.rollback), (2, db.commit)]:
        db.execute(f"INSERT INTO orders VALUES ({n})")
        log.add(b"%d" % n, persistor=outbox)
        end()
    assert database.query("SELECT n FROM orders") == [(2,)]
    assert (outbox.relay(log), contents(log.read())) == (1, [b"2"])


def test_a_message_that_opens_the_transaction_is_rolled_back_too(db, database, log):
    stage(log, db, b"never")
    assert database.rows() == 0  # the table is there for others already
    assert Outbox(database.connect()).relay(log) == 0
    db.rollback()
    assert Outbox(db).relay(log) == 0


def test_a_relay_that_starts_first_finds_nothing(db, log):
    assert Outbox(db).relay(log) == 0
    commit(log, db, b"later")
    assert Outbox(db).relay(log) == 1


def test_processes_make_the_table_at_once(database, log, tmp_path):
    database.query("CREATE TABLE orders (n integer)")
    code = CONNECT + (
        "print(flush=True)\ninput()\n"
        "if sys.argv[3] == '1': db.execute('INSERT INTO orders VALUES (1)')\n"
        "log.add(b'x', persistor=Outbox(db))\ndb.commit()"
    )
    with contextlib.ExitStack() as stack:
        args = database.address, tmp_path / "data"
        writers = [stack.enter_context(running(code, *args, n % 2)) for n in range(4)]
        start_together(writers)
        assert [writer.wait(60) for writer in writers] == [0] * 4
    assert Outbox(database.connect()).relay(log) == len(set(identities(log.read()))) == 4
    assert database.query("SELECT count(*) FROM orders") == [(2,)]


@only_postgres
@pytest.mark.parametrize(("end", "expected"), [("commit", [b"1", b"2"]), ("rollback", [b"2"])])
def test_the_loser_of_a_race_for_the_table_goes_on(database, log, end, expected):
    first, second = database.connect(), database.connect()
    for connection in first, second:
        connection.execute("SELECT 1")
    stage(log, first, b"1")
    blocked = f"SELECT 1 FROM pg_locks WHERE pid = {second.info.backend_pid} AND NOT granted"
    with ThreadPoolExecutor() as pool:
        racing = pool.submit(commit, log, second, b"2")
        wait_for(lambda: database.query(blocked))
        getattr(first, end)()
        racing.result()
    Outbox(first).relay(log)
    assert contents(log.read()) == expected


def test_identities_outlive_rollbacks_tables_and_databases(db, database, log):
    staged = stage(log, db, b"rolled back")
    db.rollback()
    staged += commit(log, db, b"relayed")
    Outbox(db).relay(log)
    staged += commit(log, db, b"after the table was empty")
    database.query("DROP TABLE kvlog_outbox")
    staged += commit(log, db, b"in a new table")
    with contextlib.closing(sqlite3.connect(":memory:")) as other:
        staged += commit(log, other, b"elsewhere")
        assert Outbox(other).relay(log) == 1
    assert len(set(identities(staged))) == 5


def test_a_forked_child_is_another_sender():
    code = """
        import sqlite3
        def stage():
            print(*Outbox(sqlite3.connect(":memory:")).stage("a", b"", None, {}), flush=True)
        stage()
        child = os.fork()
        child and os.wait()
        stage()
    """
    assert len(set(run(code).stdout.splitlines())) == 3


def test_logs_share_a_table_and_tables_are_apart(db, log, manager):
    other = manager.open_log("other")
    stage(other, db, b"b")
    log.add(b"c", persistor=Outbox(db, table="order"))
    commit(log, db, b"a")
    assert (Outbox(db).relay(log), contents(log.read())) == (1, [b"a"])
    assert (Outbox(db).relay(other), contents(other.read())) == (1, [b"b"])
    assert Outbox(db, table="order").relay(log) == 1


def test_with_autocommit_a_message_follows_the_explicit_transaction(database, log):
    db = database.connect(autocommit=True)
    db.execute("BEGIN")
    stage(log, db, b"never")
    db.execute("ROLLBACK")
    stage(log, db, b"at once")
    assert database.rows() == 1
    assert (Outbox(db).relay(log), contents(log.read())) == (1, [b"at once"])


def test_the_connections_own_settings_do_not_matter(database, log):
    if database.kind == "sqlite":
        db = database.connect(detect_types=sqlite3.PARSE_DECLTYPES)
        db.row_factory, db.text_factory = lambda cursor, row: {"row": row}, bytes
    else:
        db = database.connect(row_factory=psycopg.rows.dict_row, cursor_factory=psycopg.RawCursor)
        db.isolation_level, db.prepare_threshold = psycopg.IsolationLevel.SERIALIZABLE, 0
    commit(log, db, b"a", b"b")
    assert (Outbox(db).relay(log), contents(log.read())) == (2, [b"a", b"b"])
    assert isinstance(db.execute("SELECT 1").fetchone(), dict)


def test_relay_refuses_an_open_transaction_and_leaves_it_open(db, log):
    stage(log, db, b"pending")
    with pytest.raises(ConfigError, match="has one open"):
        Outbox(db).relay(log)
    assert list(log.read()) == []
    db.commit()
    assert Outbox(db).relay(log) == 1


@only_sqlite
@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3's autocommit is new in 3.12")
def test_sqlites_autocommit_attribute(db, log):
    db.autocommit = False
    commit(log, db, b"a")
    with pytest.raises(ConfigError, match="autocommit=False"):
        Outbox(db).relay(log)
    db.autocommit = True
    assert (Outbox(db).relay(log), Outbox(db).relay(log)) == (1, 0)


def test_rows_are_not_traded_for_messages_that_a_power_cut_could_take(db, database, log):
    commit(log, db, b"a")
    log.configure(durable=False)
    with pytest.raises(ConfigError, match="durable=False"):
        Outbox(db).relay(log)
    assert (database.rows(), list(log.read())) == (1, [])


def test_rows_stay_when_the_log_fails(db, database, log, monkeypatch):
    def fail():
        raise StoreError("no disk")

    commit(log, db, b"a")
    before_append(log, monkeypatch, fail)
    with pytest.raises(StoreError):
        Outbox(db).relay(log)
    monkeypatch.undo()
    assert (database.rows(), Outbox(db).relay(log)) == (1, 1)


def test_a_backlog_larger_than_the_log_gets_through_without_repeats(db, manager):
    log = manager.open_log("small", max_bytes=200_000, when_full="refuse", delete_when_read=True)
    items = [item.ljust(5000) for item in numbered(100)]
    commit(log, db, *items)
    got = []
    for _ in range(20):
        with contextlib.suppress(LogFullError):
            Outbox(db).relay(log)
        got += drained(log)
    assert got == items


def test_memory_follows_the_batch_and_not_the_backlog(db, log):
    commit(log, db, *[bytes(2**20)] * 64)
    tracemalloc.start()
    try:
        assert Outbox(db).relay(log) == 64
        assert tracemalloc.get_traced_memory()[1] < 48 * 2**20
    finally:
        tracemalloc.stop()


def test_writers_go_on_while_the_log_stores_and_the_call_still_ends(db, database, log, monkeypatch):
    commit(log, db, b"first")
    impatient = database.connect()
    sqlite = database.kind == "sqlite"
    impatient.execute("PRAGMA busy_timeout = 0" if sqlite else "SET lock_timeout = 1")
    before_append(log, monkeypatch, lambda: commit(log, impatient, b"meanwhile"))
    assert (Outbox(db).relay(log), database.rows()) == (1, 1)


@only_postgres
def test_a_lower_position_that_commits_later_is_not_missed(db, database, log):
    slow = database.connect()
    stage(log, slow, b"slow")
    commit(log, db, b"quick")
    assert Outbox(db).relay(log) == 1
    slow.commit()
    assert (Outbox(db).relay(log), contents(log.read())) == (1, [b"quick", b"slow"])


@only_postgres
def test_nothing_is_left_in_the_session_for_a_pooler_to_lose(db, log):
    for item in numbered(8):
        stage(log, db, item)
        db.commit()
        Outbox(db).relay(log)
    left = """SELECT statement FROM pg_prepared_statements
        UNION SELECT pg_listening_channels()
        UNION SELECT locktype FROM pg_locks WHERE locktype = 'advisory'"""
    assert db.execute(left).fetchall() == []


def test_a_kill_between_confirm_and_delete_repeats_nothing(db, database, log, tmp_path):
    staged = commit(log, db, b"a", b"b")
    code = CONNECT + (
        "from kvlog.outbox import rows\nstore = rows.store_prepared\n"
        "rows.store_prepared = lambda *a: (store(*a), os.kill(os.getpid(), signal.SIGKILL))\n"
        "Outbox(db).relay(log)"
    )
    run(code, database.address, tmp_path / "data", status=-signal.SIGKILL)
    assert Outbox(db).relay(log) == 2
    assert identities(log.read()) == identities(staged)


def test_two_relays_keep_each_keys_order_and_repeat_nothing(database, log, tmp_path):
    stop = tmp_path / "stop"
    code = CONNECT + (
        "import kvlog.outbox.table\nkvlog.outbox.table.BATCH_ROWS = 7\n"
        "print(flush=True)\n"
        "while not os.path.exists(sys.argv[3]): Outbox(db).relay(log) or time.sleep(0.002)"
    )
    Outbox(database.connect()).create_table()

    def write(key):
        db, rng, kept = database.connect(), random.Random(key), []
        for start in range(0, 150, 5):
            stage(log, db, *numbered(5, start), key=key)
            if rng.random() < 0.2:
                db.rollback()
            else:
                db.commit()
                kept += numbered(5, start)
        return kept

    args = code, database.address, tmp_path / "data", stop
    keys = [b"a", b"b", b"c"]
    with running(*args) as one, running(*args) as two, ThreadPoolExecutor() as pool:
        one.stdout.readline(), two.stdout.readline()
        committed = list(pool.map(write, keys))
        wait_for(lambda: database.rows() == 0)
        stop.touch()
        assert (one.wait(60), two.wait(60)) == (0, 0)
    assert [[m.content for m in log.read() if m.key == key] for key in keys] == committed


@only_postgres
def test_a_second_relay_waits_for_the_first(db, database, log, monkeypatch):
    commit(log, db, b"1")
    storing, go_on = threading.Event(), threading.Event()
    before_append(log, monkeypatch, lambda: (storing.set(), go_on.wait()))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(Outbox(database.connect()).relay, log)
        storing.wait()
        commit(log, db, b"2")
        second = pool.submit(Outbox(db).relay, log)
        with pytest.raises(TimeoutError):
            second.result(0.1)
        go_on.set()
        assert (first.result(), second.result()) == (1, 1)
    assert contents(log.read()) == [b"1", b"2"]


@only_sqlite
def test_a_second_relay_passes_a_stalled_one_and_nothing_is_repeated(
    db, database, log, monkeypatch, tmp_path
):
    def overtake():
        commit(log, database.connect(), b"2")
        code = CONNECT + "print(Outbox(db).relay(log))"
        assert run(code, database.address, tmp_path / "data").stdout == "2\n"

    commit(log, db, b"1")
    store = rows.store_prepared
    monkeypatch.setattr(rows, "store_prepared", lambda *a: (overtake(), store(*a)))
    assert (Outbox(db).relay(log), contents(log.read())) == (0, [b"1", b"2"])


@only_sqlite
def test_rows_of_a_table_that_is_made_anew_in_a_batch_are_kept(db, database, log, monkeypatch):
    def replace():
        monkeypatch.undo()
        database.query("DROP TABLE kvlog_outbox")
        commit(log, database.connect(), b"new")

    commit(log, db, b"old")
    before_append(log, monkeypatch, replace)
    Outbox(db).relay(log)
    assert (contents(log.read()), database.rows()) == ([b"old", b"new"], 0)


def insert_by_hand(database, db, values):
    """The documented layout, which every later release must read."""
    Outbox(db).create_table()
    marks = ", ".join(["?" if database.kind == "sqlite" else "%s"] * 7)
    columns = "log, format, sender_id, id, key, headers, content"
    db.cursor().executemany(f"INSERT INTO kvlog_outbox ({columns}) VALUES ({marks})", values)
    db.commit()


def test_format_1_is_read_and_many_senders_share_a_commit(db, database, log, monkeypatch):
    headers = json.dumps({"a": "b"}).encode()
    values = [("orders", 1, b"s%d" % (n % 3), n, b"k", headers, b"%d" % n) for n in range(30)]
    insert_by_hand(database, db, values)
    appends = []
    before_append(log, monkeypatch, lambda: appends.append(1))
    assert (Outbox(db).relay(log), len(appends)) == (30, 1)
    assert [(m.sender_id, m.id, m.key, m.headers, m.content) for m in log.read()] == [
        (f"s{n % 3}", n, b"k", {"a": "b"}, b"%d" % n) for n in range(30)
    ]


@pytest.mark.parametrize(
    ("row", "error", "says"),
    [
        (("orders", 3, b"s", 7, None, None, b""), ConfigError, "id 7.*format 3.*upgrade"),
        (("orders", 2, b"s", 7, None, b'{"deleted":true}', b""), CorruptionError, "needs a key"),
        (("orders", 2, b"s", 7, None, b'{"ttl":1}', b""), CorruptionError, "unknown field"),
        (("orders", 2, b"s", 7, None, b'{"partition":2}', b""), ConfigError, "id 7.*and no 2"),
        (("orders", 1, b"s", 7, None, b"[1]", b""), CorruptionError, "kvlog_outbox.*id 7"),
    ],
)
def test_a_row_that_cannot_be_read_is_named_and_kept(db, database, log, row, error, says):
    insert_by_hand(database, db, [row])
    with pytest.raises(error, match=says):
        Outbox(db).relay(log)
    assert (database.rows(), list(log.read())) == (1, [])


@pytest.mark.parametrize(
    ("change", "error", "says"),
    [
        ({"compact": True}, ConfigError, "needs a key; give the row a key"),
        ({"max_bytes": 100_000}, LogFullError, "can never fit"),
    ],
)
def test_a_row_that_the_log_no_longer_takes_is_named_and_kept(db, log, change, error, says):
    for content, key in [(b"before", "a"), (bytes(200_000), None), (b"after", "a")]:
        log.add(content, key, persistor=Outbox(db))
    db.commit()
    log.configure(**change)
    with pytest.raises(error, match=f"table kvlog_outbox, position 2 .*{says}"):
        Outbox(db).relay(log)
    db.execute("DELETE FROM kvlog_outbox WHERE position = 2")
    db.commit()
    Outbox(db).relay(log)
    assert contents(log.read()) == [b"before", b"after"]


@only_sqlite
def test_text_in_a_blob_column_does_not_reach_the_log(db, database, log):
    insert_by_hand(database, db, [("orders", 1, b"s", 7, None, None, "dGV4dA==")])
    with pytest.raises(CorruptionError, match="id 7"):
        Outbox(db).relay(log)


@only_sqlite
def test_bad_arguments(db, log):
    with pytest.raises(TypeError, match=r"this is a sqlite3\.Cursor"):
        Outbox(db.cursor())
    for table in ['a"; DROP TABLE b', "", "a" * 64, "a\n"]:
        with pytest.raises(ConfigError, match="table's name"):
            Outbox(db, table=table)
    with pytest.raises(TypeError, match="not str"):
        Outbox(db).relay("orders")


@only_sqlite
def test_relaying_leaves_no_descriptor_open(db, log):
    def once():
        commit(log, db, b"a")
        Outbox(db).relay(log)
        return len(os.listdir("/dev/fd"))

    first = once()
    assert max(once() for _ in range(5)) <= first


@only_postgres
@pytest.mark.parametrize(("end", "kept"), [("commit", 1), ("rollback", 0)])
def test_first_use_in_a_pipeline(db, database, log, end, kept):
    database.query("CREATE TABLE orders (n integer)")
    with db.pipeline():
        db.execute("INSERT INTO orders VALUES (1) RETURNING n").fetchall()
        stage(log, db, b"a")
        getattr(db, end)()
    assert len(database.query("SELECT n FROM orders")) == Outbox(db).relay(log) == kept
