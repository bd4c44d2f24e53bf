"""What a staged message can carry, with and without an open log."""

import datetime

import pytest
from freezegun import freeze_time

from kvlog import ConfigError, JsonCodec, LogManager, MessageTooLargeError, Outbox
from tests.support.logs import contents, drained
from tests.support.outbox import database as database
from tests.support.outbox import only_sqlite
from tests.support.postgres import postgres as postgres

THEN = datetime.datetime(1969, 7, 20, 20, 17, 40, 5, tzinfo=datetime.UTC)
SOON = datetime.datetime(2999, 1, 1, tzinfo=datetime.UTC)
DAY = datetime.timedelta(days=1)
OPTIONS = [
    {},
    {"headers": {"deliver_at": "é"}},
    {"headers": [("a", b"\xff"), ("a", None)]},
    {"event_time": THEN, "headers": {"a": "b"}},
    {"event_time": 0, "partition": 0},
    {"deliver_at": SOON, "partition": 3},
    {"idempotency_key": "request é"},
]


@pytest.fixture
def db(database):
    return database.connect()


@pytest.fixture
def log(folder):
    with LogManager(folder) as manager:
        yield manager.open_log("orders", partitions=4)


def essence(m):
    event_time = m.event_time != m.timestamp and m.event_time
    return m.content, m.key, m.raw_headers, event_time, m.deliver_at, m.partition, m.deleted


def test_a_staged_message_arrives_as_an_added_one(db, location):
    with LogManager(location) as manager:
        added, through, bare = (manager.open_log(name, partitions=4) for name in "abc")
        outbox, shown = Outbox(db), []
        for number, options in enumerate(OPTIONS):
            added.add(b"x", key := f"key {number}", **options)
            shown.append(through.add(b"x", key, persistor=outbox, **options).result())
            outbox.stage("c", b"x", key, **options)
        added.delete("gone", event_time=THEN)
        shown.append(through.delete("gone", event_time=THEN, persistor=outbox).result())
        outbox.stage("c", key="gone", event_time=THEN, deleted=True)
        db.commit()
        assert outbox.log_names() == ["b", "c"]
        assert outbox.relay(through) == outbox.relay(bare) == len(OPTIONS) + 1
        expected = {m.key: essence(m) for m in added.read()}
        for messages in through.read(), bare.read(), shown:
            assert {m.key: essence(m) for m in messages} == expected


def test_an_idempotency_key_is_shared_with_add(db, database, log):
    log.add(b"added", "k", idempotency_key="1")
    for content, request in (b"again", "1"), (b"staged", "2"), (b"twice", "2"):
        Outbox(db).stage("orders", content, "k", idempotency_key=request)
    db.commit()
    Outbox(db).relay(log)
    log.add(b"thrice", "k", idempotency_key="2")
    assert (contents(log.read()), database.rows()) == ([b"added", b"staged"], 0)


def test_a_tombstone_finds_a_key_in_another_partition(db, log):
    home = log.add(b"a", "k").result().partition
    Outbox(db).stage("orders", b"b", "k", partition=(home + 1) % 4)
    db.commit()
    Outbox(db).relay(log)
    Outbox(db).stage("orders", key="k", deleted=True)
    db.commit()
    Outbox(db).relay(log)
    assert sorted(m.partition for m in log.read() if m.deleted) == sorted([home, (home + 1) % 4])


def test_a_row_beyond_the_ttl_waits_in_the_table_and_holds_up_no_other(db, database, folder):
    with freeze_time("2030-03-01") as clock, LogManager(folder) as manager:
        log, outbox = manager.open_log("orders", ttl=4 * DAY), Outbox(db)
        outbox.stage("orders", b"in ten days", deliver_at=10 * DAY)
        outbox.stage("orders", b"now", headers={"deliver_at": "2999"})
        outbox.stage("orders", b"tomorrow", deliver_at=DAY)
        db.commit()
        got = {}
        for day in range(12):
            outbox.relay(log)
            log.trim()
            got |= dict.fromkeys(drained(log), (day, database.rows()))
            clock.tick(DAY)
    assert got == {b"now": (0, 1), b"tomorrow": (1, 1), b"in ten days": (10, 0)}


@only_sqlite
def test_a_plain_row_keeps_the_released_layout(db, database):
    Outbox(db).stage("orders", {"a": 1}, "k", {"h": "v"}, codec=JsonCodec())
    Outbox(db).stage("orders", b"", deliver_at=SOON, headers=[("h", b"\xff")], partition=0)
    db.commit()
    assert database.query("SELECT format, key, headers, content FROM kvlog_outbox") == [
        (1, b"k", b'{"h":"v"}', b'{"a":1}'),
        (
            2,
            None,
            b'{"deliver_at":"2999-01-01T00:00:00Z","headers":[["h","/w=="]],"partition":0}',
            b"",
        ),
    ]


@only_sqlite
@pytest.mark.parametrize(
    ("arguments", "options", "error", "says"),
    [
        (("orders", "text"), {}, TypeError, "give stage a codec"),
        (("orders", None, "k"), {}, TypeError, "deleted=True"),
        (("orders", 7), {}, TypeError, "not int"),
        ((b"orders", b""), {}, TypeError, "log's name"),
        (("", b""), {}, ConfigError, "log's name"),
        (("orders", b"", bytes(70_000)), {}, MessageTooLargeError, "the key"),
        (("orders",), {"deleted": True}, TypeError, "needs a key"),
        (("orders", b"a", "k"), {"deleted": True}, ConfigError, "a tombstone has neither"),
        (("orders", b""), {"deliver_at": 60}, TypeError, "timedelta"),
        (("orders", b""), {"idempotency_key": ""}, ConfigError, "empty"),
    ],
)
def test_bad_input_stages_nothing(db, arguments, options, error, says):
    with pytest.raises(error, match=says):
        Outbox(db).stage(*arguments, **options)
    assert (db.in_transaction, Outbox(db).log_names()) == (False, [])


@only_sqlite
def test_add_checks_what_the_log_would_refuse(db, log):
    log.configure(ttl=DAY)
    for options in {"partition": 4}, {"deliver_at": 2 * DAY}, {"expected_offset": -1}:
        with pytest.raises(ConfigError, match=r"no 4|ttl|expected_offset"):
            log.add(b"a", "k", persistor=Outbox(db), **options)
    assert Outbox(db).log_names() == []
