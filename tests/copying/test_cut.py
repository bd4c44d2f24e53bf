"""A copy of several logs is of one moment, and one log's trouble stops no other."""

import pytest

import kvlog
from kvlog import ConfigError, CorruptionError, LogManager, dead_letter_log
from kvlog.copying.link import Link
from kvlog_store.format.frames import Body, encode_frame
from tests.copying.verbs import add, kept, lags, notes, open_log, read, status, stored
from tests.support.damage import Victim, at, flip
from tests.support.logs import drained, named, numbered
from tests.support.processes import running
from tests.support.stores import store_of
from tests.support.waiting import wait_for


def bill(location, bills="bills"):
    with LogManager(location) as manager:
        orders, log = manager.open_log("orders"), manager.open_log(bills)
        orders.drain(named(), lambda m: log.add(m.content, idempotency_key=m.content.decode()))


PIPELINE = """
with LogManager(sys.argv[1]) as manager:
    orders, bills = manager.open_log("orders", partitions=2), manager.open_log(sys.argv[2])
    orders.register_reader(
        ReadMarker.from_identifier_or_start("m"),
        lambda m: bills.add(m.content, idempotency_key=m.content.decode()),
    )
    print(flush=True)
    for n in range(10**9):
        orders.add(b"%d" % n, str(n))
        time.sleep(0.0005)
"""


@pytest.mark.parametrize("bills", ["bills", "receipts"])
def test_each_order_of_a_running_pipeline_is_billed_once_after_a_restore(source, tmp_path, bills):
    with running(PIPELINE, source, bills) as process:
        process.stdout.readline()
        wait_for(lambda: status(source, "orders").markers["m"].lanes[0].handled)
        for number in range(4):
            assert kvlog.copy(source, tmp_path / str(number)).ok
    for number in range(4):
        bill(restored := tmp_path / str(number), bills)
        assert sorted(kept(restored, bills)) == sorted(kept(restored, "orders"))


@pytest.mark.parametrize("bills", ["a", "z"])
def test_a_reader_that_goes_on_during_the_copy_is_not_ahead_of_a_log_it_made(
    source, location, bills
):
    def go_on(now):
        add(source, [b"%d" % len(kept(source, "orders"))], "orders")
        bill(source, bills)

    add(source, numbered(3), "orders")
    add(source, numbered(3), "other")
    read(source, name="other")
    for _ in range(2):
        assert kvlog.copy(source, location, progress=go_on).ok
    bill(location, bills)
    assert kept(location, bills) == kept(location, "orders")


def test_no_log_gets_what_came_of_a_message_that_another_lacks(source, backup, monkeypatch):
    def aim(link, *lanes, aim=Link.aim):
        aim(link, *lanes)
        add(source, [b"%d" % len(kept(source, "orders"))], "orders")
        bill(source, "z")

    add(source, numbered(3), "orders")
    bill(source, "z")
    monkeypatch.setattr(Link, "aim", aim)
    kvlog.copy(source, backup)
    assert kept(backup, "z") == kept(backup, "orders") == numbered(5)


def test_it_gets_what_a_stalled_reader_has_written_and_not_confirmed(source, backup, monkeypatch):
    add(source, [b"order"], "orders")
    with open_log(source, "bills", partitions=1) as bills:
        monkeypatch.setattr(type(store := store_of(bills)), "tidy", lambda store: None)
        store.short_way().put(0, encode_frame(Body("reader", 0, [b"bill"]), 1))
        read(source, name="orders")
        assert kept(source, "bills") == []
        kvlog.copy(source, backup)
    assert (kept(backup, "bills"), lags(backup, "orders")) == ([b"bill"], {"m": 0})


@pytest.mark.parametrize("shape", [{}, {"partitions": 2}])
@pytest.mark.parametrize("count", [0, 2, 9])
def test_a_log_that_was_created_again_is_reported_and_stops_no_other(
    source, location, shape, count
):
    for name in "abc":
        add(source, numbered(3), name)
    read(source, name="a")
    kvlog.copy(source, location)
    with LogManager(source) as manager:
        manager.delete_log("b")
    add(source, numbered(count), "b", **shape)
    add(source, [b"letter"], dead_letter_log("b", "m"))
    for name in "ac":
        add(source, [b"more"], name)
    read(source, name="a")
    report = kvlog.copy(source, location)
    assert [(log.name, log.messages, bool(log.error)) for log in report.logs] == [
        ("a", 1, False),
        ("b", 0, True),
        ("c", 1, False),
    ]
    assert "another log of that name" in report.logs[1].error
    assert "delete it there" in report.logs[1].error
    assert (report.ok, kept(location, "b")) == (False, numbered(3))
    # Its reader may have written to the log that was not copied.
    assert (lags(location, "a"), report.logs[0].markers) == ({"m": 1}, ())
    assert "markers stay as they were until log 'b' is copied" in notes(report)
    with LogManager(location) as manager:
        manager.delete_log("b")
    assert kvlog.copy(source, location).ok
    assert (stored(location, "b"), lags(location, "a")) == (stored(source, "b"), {"m": 0})


def test_damage_is_raised_once_the_other_logs_and_lanes_are_copied(source, backup):
    flip((victim := Victim(source)).file(2), at(1, 200))
    add(source, numbered(3), "z")
    with pytest.raises(CorruptionError):
        kvlog.copy(source, backup)
    assert kept(backup, "z") == numbered(3)
    assert status(backup).lanes[1].messages == status(victim.location).lanes[1].messages > 0


@pytest.mark.parametrize("shape", [{}, {"partitions": 2}])
def test_a_log_that_was_empty_at_the_last_run_misses_messages_too(source, location, shape):
    add(source, [], delete_when_read=True, **shape)
    assert kvlog.copy(source, location).ok
    with open_log(source) as log:
        log.add_many(numbered(100)).result()
        drained(log)
        log.trim()
    report = kvlog.copy(source, location)
    assert (report.ok, report.logs[0].missed) == (False, 100)
    assert kvlog.copy(source, location).ok


def test_a_marker_follows_a_reset_and_a_deletion_unless_the_copy_has_moved_it(source, location):
    add(source, numbered(4))
    for marker in ("reset", "deleted"):
        read(source, marker)
    with open_log(source) as log:
        log.consumer(named("used")).close()
    kvlog.copy(source, location)
    read(location, "used")
    read(location, "own")
    with open_log(source) as log:
        log.reset_marker("reset", "start")
        log.delete_marker("deleted")
        log.delete_marker("used")
    assert kvlog.copy(source, location).logs[0].markers == ("reset",)
    assert lags(location) == {"reset": 4, "used": 0, "own": 0}


def test_many_devices_ship_their_logs_to_one_location(tmp_path, location):
    for device in ("a.1", "b%2"):
        add(tmp_path / device, [device.encode()], "x.y")
        add(tmp_path / device, [b"letter"], letters := dead_letter_log("x.y", "m"))
        add(tmp_path / device, [b"nested"], dead_letter_log(letters, "n"))
        report = kvlog.copy(tmp_path / device, location, "x.y", rename=device)
        assert (report.messages, report.logs[-1].name) == (3, "x.y")
        assert kept(location, device) == [device.encode()]
        letters = dead_letter_log(device, "m")
        assert kept(location, letters) == [b"letter"]
        assert kept(location, dead_letter_log(letters, "n")) == [b"nested"]
    with LogManager(location) as manager:
        assert len(manager.log_names()) == 6
    with pytest.raises(ConfigError, match="another log of that name"):
        kvlog.copy(tmp_path / "a.1", location, "x.y", rename="b%2")


def test_a_log_is_copied_under_a_new_name_in_its_own_location(source):
    add(source, numbered(3))
    kvlog.copy(source, source, "log", rename="twin")
    assert stored(source, "twin") == stored(source)


@pytest.mark.parametrize(
    ("log", "options", "error"),
    [
        (None, {"rename": "new"}, "name the log"),
        ("log", {"rename": ""}, "name"),
        ("log", {"rename": "new (kvlog receipts)"}, "reserved"),
        ("log", {"rename": "log"}, "both"),
        ("log", {"rename": "log.m.dead"}, "both"),
        ("log", {"rename": 5}, "str"),
        ("log", {"stop": True}, "threading.Event"),
    ],
)
def test_bad_arguments_change_nothing(source, log, options, error):
    add(source, numbered(3))
    with pytest.raises((ConfigError, TypeError), match=error):
        kvlog.copy(source, source, log, **options)
    with LogManager(source) as manager:
        assert manager.log_names() == ["log"]
