"""Logs that are replaced, streams that go back, and leaders that only seem to."""

import contextlib
import shutil
import threading
import time

import pytest

from kvlog import KvlogError, LogManager, LogNotFoundError, ReadMarker, StoreError
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.streams import Streams
from kvlog_store.records import Member, Progress
from tests.nats.verbs import Operator, append, bodies
from tests.support.processes import run
from tests.support.waiting import wait_for

NUMBERS = [b"%d" % n for n in range(9)]


def test_a_follower_of_a_deleted_log_gets_an_error_and_none_of_the_next(nats_location):
    got = []
    with LogManager(nats_location) as manager, LogManager(nats_location, read_only=True) as other:
        with manager.open_log("log") as log:
            log.add(b"old").result()
        follower = other.open_log("log").register_reader(
            ReadMarker.from_start(), lambda message: got.append(message.content)
        )
        wait_for(lambda: got)
        manager.delete_log("log")
        manager.open_log("log").add_many(NUMBERS).result()
        with pytest.raises(LogNotFoundError, match="has been deleted"):
            follower.wait(20)
    assert got == [b"old"]


@pytest.mark.parametrize("added", [1, 8], ids=["still behind", "past it again"])
@pytest.mark.parametrize("kept", [0, 2])
def test_a_marker_in_a_restored_lane_skips_nothing(nats_location, kept, added):
    def add(contents):
        with LogManager(nats_location) as manager:
            log = manager.open_log("log")
            for content in contents:
                log.add(content).result()

    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.drain(ReadMarker.from_identifier_or_start("m"), lambda m: print(m.content.decode()))
    """
    add([b"kept"] * kept)
    restore = Operator(nats_location).back_up_lane()
    add([b"lost"] * 3)
    run(code, nats_location)
    restore()
    add([b"new"] * added)
    second = run(code, nats_location)
    assert second.stdout.split() == ["kept"] * kept + ["new"] * added
    assert "starts again from the oldest message" in second.stderr


def test_delete_when_read_keeps_what_a_marker_has_only_seemed_to_pass(nats_location):
    marker, got = ReadMarker.from_identifier_or_start("m"), []
    with LogManager(nats_location) as manager:
        log = manager.open_log("log", timeslice=0.001)
        restore = Operator(nats_location).back_up_lane()
        log.add_many(NUMBERS[:3]).result()
        log.drain(marker, id)
    restore()
    with LogManager(nats_location) as manager:
        log = manager.open_log("log")
        for number in NUMBERS:
            log.add(number).result()
            time.sleep(0.002)  # each in a timeslice of its own
        log.configure(delete_when_read=True)
        assert log.trim().messages == 0
        log.drain(marker, lambda message: got.append(message.content))
    assert got == NUMBERS


@pytest.mark.parametrize("kept", [0, 2])
def test_a_producer_into_a_restored_lane_gets_an_error(log, nats_location, open_at, kept):
    append(log, *NUMBERS[:kept])
    restore = Operator(nats_location).back_up_lane()
    append(log, b"lost", b"lost")
    restore()
    for _ in range(2):
        with pytest.raises(StoreError, match="as after a restore"):
            append(log, b"refused")
    reopened = open_at(nats_location)
    append(reopened, b"new")
    assert bodies(reopened) == [*NUMBERS[:kept], b"new"]


@pytest.mark.parametrize("added", [0, 3, 9])
@pytest.mark.parametrize("watching", [False, True])
def test_a_reader_in_a_restored_lane_gets_an_error(log, nats_location, open_at, watching, added):
    restore, reader = Operator(nats_location).back_up_lane(), open_at(nats_location)
    append(log, *NUMBERS[:5], at=1)
    cursor = reader.cursor(0, 0)
    while cursor.read():
        pass
    if watching:
        reader.watch(lambda lane: None, 1)
    restore()
    append(open_at(nats_location), *NUMBERS[:added], at=2)
    with pytest.raises(StoreError, match="as after a restore"):
        wait_for(cursor.read)


def test_a_server_that_is_restored_from_its_files_under_a_running_service(own_server, tmp_path):
    server, got = own_server(), []
    marker = ReadMarker.from_identifier_or_start("m")
    with LogManager(f"{server.url}&lease=1") as manager:
        log = manager.open_log("log")
        log.add(b"kept").result()
        shutil.copytree(server.folder / "n0", tmp_path / "backup")
        reader = log.register_reader(marker, lambda message: got.append(message.content))
        log.add(b"lost").result()
        reader.wait_until_caught_up(30)
        server.kill()
        shutil.rmtree(server.folder / "n0")
        shutil.copytree(tmp_path / "backup", server.folder / "n0")
        server.start()
        with pytest.raises(StoreError, match="as after a restore"):
            log.add(b"refused").result()
        with pytest.raises(KvlogError, match=r"restore|no marker"):
            reader.wait(30)
        log.close()
        log = manager.open_log("log")
        log.add(b"new").result()
        log.drain(marker, lambda message: got.append(message.content))
    assert got == [b"kept", b"lost", b"kept", b"new"]


@pytest.fixture
def stale_leader(monkeypatch):
    """After `lag()`, requests that were made before get their old answers, until a catch-up."""
    answers, lagging = {}, threading.Event()
    request, catch_up = Connection.request, Streams.catch_up

    async def remembering(self, subject, payload, *rest):
        key = subject, payload
        if not (lagging.is_set() and key in answers and subject.startswith("$JS.API.STREAM.")):
            answers[key] = await request(self, subject, payload, *rest)
        return answers[key]

    async def catching_up(self, stream, budget):
        self.connection.clustered = True
        await catch_up(self, stream, budget)
        for key in [key for key in answers if key[0].endswith(stream)]:
            del answers[key]

    monkeypatch.setattr(Connection, "request", remembering)
    monkeypatch.setattr(Streams, "catch_up", catching_up)
    return lagging.set


@pytest.mark.parametrize("told_by", ["load", "claim", "caller"])
def test_a_stale_leader_does_not_put_the_end_before_a_marker(
    nats_location, open_at, stale_leader, told_by
):
    writer, reader = open_at(nats_location), open_at(nats_location)
    append(writer, b"a")
    for _ in range(2):
        assert reader.lane_info(0).end == 1
    append(writer, b"b", b"c")
    writer.markers.create("m", [Progress(position=3)])
    reader.markers.join("m", Member(id="r", partitions=frozenset({0})))
    if told_by == "claim":
        assert reader.markers.claim("m", 0, "r")
    elif told_by == "load":
        assert reader.markers.load("m")
    stale_leader()
    assert (reader.lane_info(0, 3) if told_by == "caller" else reader.lane_info(0)).end == 3
    assert bodies(reader) == [b"a", b"b", b"c"]


def test_a_stale_leader_hides_no_marker_that_is_older_than_a_known_message(
    nats_location, open_at, stale_leader
):
    writer, trimmer = open_at(nats_location), open_at(nats_location)
    assert trimmer.markers.names() == []
    writer.markers.create("new", [Progress()])
    append(writer, b"a")
    assert trimmer.lane_info(0).end == 1
    stale_leader()
    with contextlib.closing(trimmer), trimmer.markers.exclusive():
        assert trimmer.markers.names() == ["new"]
