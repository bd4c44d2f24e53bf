"""Offsets, cursors, and reading from them."""

import datetime
import pickle
import re
import uuid

import freezegun
import hypothesis
import pytest
from hypothesis import strategies as st

import kvlog
from kvlog import ConfigError, Cursor, LogManager, ReadMarker
from kvlog_store.format.frames import ExtendedBody, encode_frame
from tests.support.logs import contents, drained, named, numbered
from tests.support.stores import append_to, store_of

NOON = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)


def test_a_confirmed_message_has_the_offset_that_readers_see(manager, location):
    log = manager.open_log("log", partitions=3, buckets=2)
    with LogManager(location) as other:
        logs = log, other.open_log("log")
        futures = [logs[n % 2].add(bytes(n % 9 * 40_000), f"k{n % 7}") for n in range(80)]
        sent = [future.result() for future in futures]
    assert set(sent) == set(log.read())
    for lane in range(6):
        offsets = [m.offset for m in log.read() if m.lane == lane]
        assert offsets == list(range(len(offsets)))
    assert all(m.lane == m.partition * 2 + m.bucket for m in sent)


def test_a_cursor_resumes_after_any_message(manager):
    log = manager.open_log("log", partitions=4)
    for n in range(30):
        log.add(b"%d" % n, str(n))
    messages, cursor = list(log.read()), log.cursor("start")
    for count, message in enumerate(messages, 1):
        cursor = Cursor.parse(str(cursor.after(message)))
        assert list(log.read(after=cursor)) == messages[count:]
    assert cursor == log.cursor("end") == pickle.loads(pickle.dumps(cursor))
    assert re.fullmatch(r"[A-Za-z][\w-]{10,39}", str(cursor))


def test_every_kind_of_reader_starts_at_a_cursor(manager):
    log = manager.open_log("log", partitions=2)
    log.add_many(numbered(5), partition=0)
    log.add_many([b"skipped"], partition=1)
    cursor, got = log.cursor({0: 3}), []
    assert cursor.offsets == (3, 1)
    assert [batch.contents for batch in log.read_batches(after=cursor)] == [[b"3", b"4"]]
    log.register_reader(ReadMarker.from_cursor(cursor), got.append).wait_until_caught_up(30)
    marker = ReadMarker.from_identifier_or_cursor("m", cursor)
    assert (log.drain(marker, got.append), log.drain(marker, got.append)) == (2, 0)
    log.reset_marker("m", cursor)
    assert contents(got) + drained(log) == [b"3", b"4"] * 3


def test_a_cursor_at_a_time(log):
    first, second = log.add(b"a").result(), log.add(b"b").result()
    assert log.cursor(second.timestamp) == log.cursor("start").after(first)


@hypothesis.given(st.data())
def test_a_changed_text_is_no_cursor(data):
    with LogManager("memory://") as manager:
        text = str(manager.open_log("log", partitions=3).cursor("end"))
    at, character = data.draw(st.integers(0, len(text) - 1)), data.draw(st.characters())
    for garbled in (text[:at], text[:at] + character + text[at + 1 :], text + "A", text * 900):
        if garbled != text:
            with pytest.raises(ConfigError, match="not a cursor"):
                Cursor.parse(garbled)
    assert str(Cursor.parse(f" {text}\n")) == text


def test_a_place_that_the_log_never_had_is_refused(manager):
    log = manager.open_log("log", partitions=2)
    old = log.cursor("start")
    manager.delete_log("log")
    log, other = manager.open_log("log", partitions=2), manager.open_log("other", partitions=2)
    drained(log)
    message = other.add(b"a").result()
    for cursor in (old, other.cursor("start")):
        uses = [
            lambda cursor=cursor: log.read(after=cursor),
            lambda cursor=cursor: log.reset_marker("m", cursor),
            lambda cursor=cursor: log.consumer(ReadMarker.from_identifier_or_cursor("new", cursor)),
            lambda cursor=cursor: log.register_reader(ReadMarker.from_cursor(cursor), print),
        ]
        for use in uses:
            with pytest.raises(ConfigError, match="another log"):
                use()
    with pytest.raises(ConfigError, match="another log"):
        log.cursor("end").after(message)
    for place, cause in ({0: 1}, "past the end"), ({2: 0}, "no lane 2"), ({0: -1}, "offset"):
        with pytest.raises(ConfigError, match=cause):
            log.cursor(place)
    for wrong in (lambda: log.read(after=str(old)), lambda: log.cursor([]), lambda: old.after(5)):
        with pytest.raises(TypeError):
            wrong()
    assert log.marker_names() == ["m"]


def test_a_cursor_outlasts_a_copy_but_not_into_an_older_one(manager, log, location):
    log.add(b"a").result()
    early, copy = log.cursor("end"), f"memory://{uuid.uuid4().hex}"
    log.add(b"b").result()
    kvlog.copy(location, copy)
    log.add(b"c")
    with LogManager(copy) as other:
        assert contents(other.open_log("log").read(after=early)) == [b"b"]
        with pytest.raises(ConfigError, match="past the end"):
            other.open_log("log").read(after=log.cursor("end"))


@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6)), max_size=12),
    st.integers(0, 40),
    st.integers(0, 12),
    st.integers(0, 12),
    st.integers(0, 10),
)
def test_last_is_the_end_of_the_same_read(commits, last, since, until, skipped):
    with freezegun.freeze_time(NOON) as clock, LogManager("memory://") as manager:
        log = manager.open_log("log", partitions=3, send_delay=0)
        for partition, count in commits:
            log.add_many(numbered(count), partition=partition)
            clock.tick(1)
        cursor = log.cursor("start")
        for message in list(log.read())[:skipped]:
            cursor = cursor.after(message)
        since, until = (NOON + datetime.timedelta(seconds=s) if s else None for s in (since, until))
        whole = list(log.read(since, until, after=cursor))
        assert list(log.read(since, until, after=cursor, last=last)) == whole[::-1][:last][::-1]


def test_last_passes_over_what_is_meant_for_one_marker(log):
    log.add_many(numbered(8))
    with log.register_reader(named(), lambda m: 1 / 0, max_attempts=1) as subscription:
        subscription.wait_until_caught_up(30)
    assert log.redrive("m") == 8
    assert contents(log.read(last=2)) == [b"6", b"7"]


def test_offsets_may_have_holes(log, caplog):
    log.add(b"0").result()
    sparse = ExtendedBody("s", [7, 8, 9], [b"2", b"5", b"6"], [b"a", b"b", b"c"], offsets=[1, 4, 5])
    append_to(store_of(log), 0, [encode_frame(sparse, 0)])
    log.add(b"7").result()
    expected = [(0, None), (2, b"a"), (5, b"b"), (6, b"c"), (7, None)]
    assert [(m.offset, m.key) for m in log.read()] == expected
    assert [pickle.loads(pickle.dumps(m)) for m in log.read()] == list(log.read())
    assert contents(log.read(after=log.cursor({0: 3}))) == [b"5", b"6", b"7"]
    assert contents(log.read(last=4)) == [b"2", b"5", b"6", b"7"]
    assert log.drain(named(), lambda message: None) == 5
    assert (log.status().markers["m"].missed, caplog.text) == (0, "")
