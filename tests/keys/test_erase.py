import shutil

import pytest

import kvlog
from kvlog import CorruptionError, LogManager
from kvlog.keys.erasure import erase_key
from tests.keys.verbs import (
    check_lookups,
    check_status,
    files_with,
    fill,
    frozen,
    index_files,
    open_log,
    page_files,
)
from tests.support.damage import at, flip
from tests.support.logs import contents, drained, named
from tests.support.stores import checkpoint, store_of
from tests.support.waiting import wait_for

KEY, SECRET = b"customer-of-ours", b"a-private-matter"


def fail_on_secret(message):
    if SECRET in message.content:
        raise ValueError(message.content)


def test_a_key_goes_from_every_lane_and_file_and_the_rest_is_unchanged(local, caplog):
    with frozen() as clock, open_log(local, partitions=2, buckets=2) as log:
        drained(log)
        for hour in range(3):
            log.add(SECRET * 1000, KEY, headers={"h": SECRET.decode()}, partition=hour % 2)
            fill(log, 20)
            with log.transaction(KEY, idempotency_key=f"{SECRET}{hour}") as transaction:
                transaction.add(SECRET)
            clock.tick(3600)
        others = [message for message in log.read() if message.key != KEY]
        log.delete(KEY)  # not flushed, and in both partitions
        assert log.erase(KEY) == 8
        assert files_with(local, KEY) == files_with(local, SECRET) == []
        assert check_lookups(log, [KEY, b"k1"]) == others
        marker = check_status(log).markers["m"]
        assert (marker.lag, marker.missed, len(drained(log))) == (60, 0, 60)
        assert log.erase(KEY) == 0
        assert log.add(b"new", KEY).result() == log.get(KEY)
    assert not caplog.records


def test_a_file_without_the_key_is_left_alone(folder):
    with frozen() as clock, open_log(folder) as log:
        for key in ("other", KEY, "other"):
            log.add(b"", key).result()
            clock.tick(3600)
        checkpoint(log)
        before = [path.stat().st_ino for path in page_files(folder)]
        log.erase(KEY)
        after = [path.stat().st_ino for path in page_files(folder)]
    assert list(map(int.__eq__, before, after)) == [True, False, True]


def test_dead_letters_and_redriven_copies_go_too(local):
    with LogManager(local) as manager:
        log = manager.open_log("log")
        for key in (KEY, "other"):
            log.add(SECRET if key == KEY else b"a-private-matter?", key)
        with log.register_reader(named(), fail_on_secret, max_attempts=1):
            wait_for(lambda: log.status().markers["m"].lag == 0)
        log.redrive("m")
        assert log.erase(KEY) == 1
        letters = manager.open_log(kvlog.dead_letter_log("log", "m"))
        assert [letter.key for letter in letters.read()] == [b"other"]
        assert drained(log) == [b"a-private-matter?"]
        assert files_with(local, KEY) == []


def test_a_dead_letter_that_is_made_during_the_erase_goes_too(local, monkeypatch):
    def add_letter_and_erase(store, *rest):
        if store is store_of(log):
            letters.add(SECRET, KEY).result()
        return erase_key(store, *rest)

    with LogManager(local) as manager:
        log, letters = map(manager.open_log, ["log", kvlog.dead_letter_log("log", "m")])
        log.add(SECRET, KEY)
        monkeypatch.setattr("kvlog.admin.erasure.erase_key", add_letter_and_erase)
        assert log.erase(KEY) == 1
        assert (letters.status().appended, list(letters.read())) == (1, [])


@pytest.mark.parametrize("running", [False, True])
def test_a_reader_that_was_stuck_on_the_message_forgets_it(folder, running):
    with open_log(folder) as log:
        log.add(SECRET, KEY)
        log.add(b"next", "other")
        with log.register_reader(named(), fail_on_secret) as subscription:
            wait_for(lambda: log.status().markers["m"].last_error)
            if not running:
                subscription.close()
            log.erase(KEY)
            if running:
                wait_for(lambda: log.status().markers["m"].lag == 0)
        assert files_with(folder, SECRET) == []


@pytest.mark.parametrize("taken_by", ["retention", "repair"])
def test_an_error_goes_though_the_message_that_it_quotes_had_gone_already(folder, taken_by):
    with open_log(folder) as log:
        log.add(SECRET, KEY).result()
        with pytest.raises(ValueError, match="private"):
            log.drain(named(), fail_on_secret)
        if taken_by == "retention":
            log.configure(ttl=0.001)
            wait_for(lambda: log.trim() and not log.status().messages)
        else:
            fill(log, 1, size=9000)
    if taken_by == "repair":
        [file] = page_files(folder)
        flip(file, file.read_bytes().rindex(KEY))
        assert kvlog.repair(folder).lost == 1
    with open_log(folder) as log:
        assert log.erase(KEY) == 0
    assert files_with(folder, SECRET) == []


def test_no_letter_is_made_of_a_message_that_was_erased_in_hand(folder):
    def erase_and_fail(message):
        other.erase(KEY)
        raise ValueError

    with open_log(folder) as log, open_log(folder) as other:
        log.add(SECRET, KEY)
        with log.register_reader(named(), erase_and_fail, max_attempts=1):
            wait_for(lambda: log.status().markers["m"].lanes[0].handled)
    assert files_with(folder, SECRET) == []


@pytest.mark.usefixtures("small_runs")
def test_what_repairs_and_crashes_have_left_goes_too(folder, caplog):
    with frozen() as clock, open_log(folder) as log:
        for _ in range(2):
            log.add(SECRET, KEY)
            fill(log, 100, size=200, filed=True)
            clock.tick(3600)
        log.get(KEY)
    lane, (first, _) = folder / "log.kvlog/0-0", page_files(folder)
    for leftover in ("000000000000.dq", "rewritten.tmp"):
        shutil.copy(first, lane / leftover)
    flip(first, at(1, 100))
    with open_log(folder) as log, pytest.raises(CorruptionError):
        log.erase(KEY)
    assert kvlog.repair(folder).lost == 11
    with open_log(folder) as log:
        assert log.erase(KEY) == 1
        assert files_with(folder, KEY) == index_files(folder) == []
        assert len(contents(log.read())) == 190
    assert "which a repair had kept" in caplog.text


def test_a_compressed_message_goes_too(local):
    with open_log(local, compression="zstd") as log:
        log.add(SECRET * 50, KEY)
        fill(log, 9, size=500)
        checkpoint(log)
        size = log.status().bytes
        assert log.erase(KEY) == 1
        assert (len(check_lookups(log)), log.status().bytes <= size) == (9, True)


def test_erase_needs_a_key():
    with open_log("memory://") as log, pytest.raises(TypeError, match="erase needs a key"):
        log.erase(None)
