"""`drain`, `read`, and markers by hand."""

import datetime

import pytest

import kvlog
from kvlog_readers import fetcher
from kvlog_store.errors import StoreBusyError
from tests.support.logs import contents, drained, named, numbered


def test_drain_stops_at_what_was_stored(log):
    log.add_many(numbered(3))
    assert log.drain(named(), lambda message: log.add(b"echo").result()) == 3
    assert drained(log) == [b"echo"] * 3
    assert drained(log) == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_drain_lets_an_error_through_and_keeps_its_place(log, error):
    def read(message):
        if message.content == b"2":
            raise error

    log.add_many(numbered(4))
    with pytest.raises(error):
        log.drain(named(), read)
    assert drained(log) == [b"2", b"3"]


def test_drain_keeps_the_marker_when_update_state_fails(log):
    class Reader:
        def read(self, message): ...

        def update_state(self):
            raise OSError("cannot commit")

    log.add(b"a")
    with pytest.raises(OSError, match="cannot commit"):
        log.drain(named(), Reader())
    assert drained(log) == [b"a"]


def test_a_reader_that_changes_its_batch_harms_no_other(log):
    class Greedy:
        def read_batch(self, messages):
            messages.contents.clear()

    log.add_many(numbered(5))
    assert log.drain(named(), Greedy()) == 5
    assert log.status().markers["m"].lag == 0


def test_read_is_a_snapshot(log):
    log.add(b"a")
    messages, batches = log.read(), log.read_batches()
    log.add(b"b").result()
    assert contents(messages) == [b"a"]
    [batch] = batches
    assert (batch.contents, len(batch), batch[-1].content, list(batch[1:])) == ([b"a"], 1, b"a", [])
    assert log.marker_names() == []


def test_markers_can_be_reset_and_deleted(log):
    first, second = log.add(b"a").result(), log.add(b"b").result()
    assert first.timestamp < second.timestamp
    drained(log)
    for to, unread in (("start", [b"a", b"b"]), (second.timestamp, [b"b"]), ("end", [])):
        log.reset_marker("m", to)
        assert drained(log) == unread
    with log.register_reader(named(), id), pytest.raises(kvlog.IncompatibleMarkerError):
        log.delete_marker("m")
    with pytest.raises(kvlog.ConfigError):
        log.reset_marker("m", "middle")
    log.delete_marker("m")
    with pytest.raises(kvlog.ConfigError, match="no marker"):
        log.reset_marker("m", datetime.datetime.now())


def test_status_is_frozen(log):
    log.add_many(numbered(7))
    drained(log)
    log.add_many(numbered(2)).result()
    status = log.status()
    assert (status.name, status.messages, status.markers["m"].lag) == ("log", 9, 2)
    with pytest.raises(AttributeError):
        status.messages = 0
    with pytest.raises(TypeError):
        status.markers["m"] = None


def test_a_fault_amid_a_batch_skips_nothing(log, monkeypatch):
    decode, faults = fetcher.decode_body, [StoreBusyError("an election")] * 2

    def faulty(frame):
        if frame.position == 4 and faults:
            raise faults.pop()
        return decode(frame)

    monkeypatch.setattr(fetcher, "decode_body", faulty)
    for content in numbered(6):
        log.add(content, headers={"decoded": "at once"}).result()
    got = []
    log.register_reader(named(), got.append).wait_until_caught_up(30)
    assert (contents(got), faults) == (numbered(6), [])
