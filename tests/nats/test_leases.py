"""Owners that fall silent, and outages that come between a claim and its release."""

import threading

import pytest

from kvlog_store.errors import StoreBusyError
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.retry import Unavailable
from kvlog_store.records import Member, Progress, Timeouts
from tests.support.stores import saves
from tests.support.waiting import wait_for


class Reader:
    """A member of marker "m" on a connection of its own, which can be cut."""

    def __init__(self, name, log, monkeypatch):
        self.name, self.markers = name, log.markers
        self.cut, self.deaf = threading.Event(), threading.Event()
        connection = log.markers._connection

        async def request(subject, *rest):
            if not self.cut.is_set():
                answer = await Connection.request(connection, subject, *rest)
                if not (self.deaf.is_set() and ".progress." in subject):
                    return answer
                self.cut.set()
            raise Unavailable("cut by the test")

        monkeypatch.setattr(connection, "request", request)
        self.markers.create("m", [Progress()])
        self.markers.join("m", Member(id=name, partitions=frozenset({0})))

    def claim(self):
        return self.markers.claim("m", 0, self.name)


@pytest.fixture
def reader(nats_location, open_at, monkeypatch):
    def reader(name, lease=1):
        url = nats_location.replace("lease=2", f"lease={lease}")
        return Reader(name, open_at(url, Timeouts(write=0.3)), monkeypatch)

    return reader


def test_a_silent_owner_gives_up_before_it_is_replaced(reader):
    silent, heir = reader("silent"), reader("heir")
    old = wait_for(silent.claim)
    assert saves(silent.markers, old, Progress(position=1))
    silent.cut.set()
    new = wait_for(heir.claim)
    assert not old.held()
    assert (new.found.owner, new.found.progress.position) == ("silent", 1)

    silent.cut.clear()
    wait_for(lambda: len(heir.markers.members("m")) == 2)
    assert not saves(silent.markers, old, Progress(position=2))
    old.close()
    record = heir.markers.load("m")[0]
    assert (record.owner, record.progress.position, old.held()) == ("heir", 1, False)


def test_a_late_owner_with_no_successor_keeps_its_work(reader):
    late = reader("late")
    lease = wait_for(late.claim)
    late.cut.set()
    wait_for(lambda: not lease.held())
    late.cut.clear()
    assert saves(late.markers, lease, Progress(position=7))
    lease.close()
    assert wait_for(late.claim).found.progress.position == 7


def test_a_silent_owner_cannot_undo_a_reset(reader, log):
    silent = reader("silent")
    lease = wait_for(silent.claim)
    silent.cut.set()
    wait_for(lambda: log.markers.members("m") == [])
    log.markers.reset("m", [Progress(position=3)])
    silent.cut.clear()
    assert not saves(silent.markers, lease, Progress(position=9))
    assert log.markers.load("m")[0].progress.position == 3


def test_a_release_during_an_outage_is_completed_later(reader):
    first, second = reader("first", lease=600), reader("second", lease=600)
    lease = first.claim()
    first.cut.set()
    lease.close()
    assert second.claim() is None
    first.cut.clear()
    assert wait_for(second.claim).found.owner is None


def test_a_claim_whose_answer_was_lost_is_given_back(reader):
    first, second = reader("first", lease=600), reader("second", lease=600)
    first.deaf.set()
    with pytest.raises(StoreBusyError):
        first.claim()
    assert second.claim() is None
    first.deaf.clear()
    first.cut.clear()
    assert wait_for(second.claim).found.owner is None
