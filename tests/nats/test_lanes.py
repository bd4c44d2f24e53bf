"""Lost answers, rival writers, large frames, retention and damage."""

import asyncio
import concurrent.futures
import os
import threading

import pytest

from kvlog_store.errors import (
    ConfigError,
    CorruptionError,
    LogNotFoundError,
    StoreBusyError,
    StoreError,
)
from kvlog_store.format.frames import Frame
from kvlog_store.nats import chain
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.retry import Unavailable
from kvlog_store.nats.streams import Streams
from kvlog_store.records import Timeouts
from tests.nats.verbs import Operator, append, bodies
from tests.support.stores import append_to
from tests.support.waiting import wait_for

MIB = 1024 * 1024


@pytest.fixture
def lose(monkeypatch):
    """Loses the request, or the answer, of the next publish that holds `marked`."""

    def lose(what, marked, meanwhile=lambda: None):
        publish = Streams.publish

        async def unreliable(self, subject, payload, *rest):
            if marked not in payload:
                return await publish(self, subject, payload, *rest)
            monkeypatch.setattr(Streams, "publish", publish)
            if what == "answer":
                await publish(self, subject, payload, *rest)
            await asyncio.to_thread(meanwhile)
            raise Unavailable("lost by the test")

        monkeypatch.setattr(Streams, "publish", unreliable)

    return lose


@pytest.fixture
def no_notices(monkeypatch):
    async def ignore(message):
        """As if the connection were down each time."""

    listen = Connection.listen
    monkeypatch.setattr(
        Connection, "listen", lambda self, subject, _: listen(self, subject, ignore)
    )


@pytest.mark.parametrize("rivals", [[], [b"r1"], [b"r1", b"r2"]])
@pytest.mark.parametrize("lost", ["request", "answer"])
def test_an_unknown_outcome_stores_once(
    no_notices, log, nats_location, open_at, lose, lost, rivals
):
    rival = open_at(nats_location)
    lose(lost, b"mine", lambda: append(rival, *rivals))
    append(log, b"mine", b"next")
    expected = [b"mine", *rivals] if lost == "answer" else [*rivals, b"mine"]
    assert bodies(rival) == [*expected, b"next"]


def test_an_outcome_that_retention_hides_is_an_error(no_notices, log, nats_location, open_at, lose):
    rival = open_at(nats_location)
    lose("answer", b"mine", lambda: rival.drop_before(0, 1))
    with pytest.raises(StoreError, match="cannot tell"):
        append(log, b"mine")
    assert rival.lane_info(0).end == 1


def test_a_notice_tells_an_outcome_that_retention_has_removed(log, nats_location, open_at, lose):
    rival = open_at(nats_location)

    def hurry_on():
        append(rival, *[b"r"] * 200)
        rival.drop_before(0, 201)

    lose("answer", b"mine", hurry_on)
    append(log, b"mine")
    assert log.lane_info(0).end == 201


@pytest.mark.parametrize("by", ["its writer", "another"])
@pytest.mark.parametrize("lands", ["before", "after"])
def test_an_empty_append_settles_a_write_in_doubt(nats_location, open_at, monkeypatch, lands, by):
    log, operator, sent = open_at(nats_location, Timeouts(write=0)), Operator(nats_location), []

    async def hold_back(self, subject, payload, timeout, headers=None):
        sent.append((subject, payload, headers))
        raise Unavailable("held back by the test")

    append(log, b"a")
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "request", hold_back)
        with pytest.raises(StoreBusyError):
            append(log, b"late")
    late = next(request for request in sent if b"late" in request[1])
    if lands == "before":
        operator.request(*late)
    append_to(open_at(nats_location) if by == "another" else log, 0, [])
    with pytest.raises(AssertionError, match="wrong last sequence"):
        operator.request(*late)
    assert bodies(log) == ([b"a", b"late"] if lands == "before" else [b"a"])


def test_an_idle_writer_goes_on_after_retention(no_notices, log, nats_location, open_at):
    rival = open_at(nats_location)
    append(log, b"a")
    append(rival, b"b", b"c")
    rival.drop_before(0, 3)
    append(log, b"d")
    assert (bodies(rival), rival.lane_info(0).end) == ([b"d"], 4)


def test_the_largest_message(log):
    body = os.urandom(64 * MIB + 70_000)
    append(log, b"before", body, b"after")
    assert bodies(log, 1) == [body, b"after"]


def test_an_unfinished_frame_is_absent_and_then_removed(nats_location, open_at, lose):
    log, reader = open_at(nats_location, Timeouts(write=0)), open_at(nats_location)
    cursor = reader.cursor(0, 0)
    lose("request", b"the end")
    with pytest.raises(StoreBusyError):
        append(log, bytes(2 * MIB) + b"the end")
    assert (cursor.read(), reader.lane_info(0).end, reader.size()) == ([], 0, 0)
    append(reader, b"next")
    assert [bytes(frame.body) for frame in cursor.read()] == bodies(log) == [b"next"]
    assert Operator(nats_location).lane_state()["messages"] == 1


def test_a_frame_that_is_cut_short_starts_again(log, nats_location, open_at, lose):
    rival, body = open_at(nats_location), os.urandom(MIB + 1000) + b"the end"
    lose("request", b"the end", lambda: append(rival, b"rival"))
    append(log, body)
    assert bodies(rival) == [b"rival", body]


def test_a_distant_writer_is_not_starved(nats_location, open_at, monkeypatch):
    distant, near = open_at(nats_location), [open_at(nats_location) for _ in range(2)]
    publish, done = Streams.publish, threading.Event()

    async def slow(self, subject, payload, *rest):
        if b"distant" in payload:
            await asyncio.sleep(0.05)
        return await publish(self, subject, payload, *rest)

    def hammer(log):
        while not done.is_set():
            append(log, b"near")

    monkeypatch.setattr(Streams, "publish", slow)
    sent = [b"distant 1", b"distant 2" * 150_000, b"distant 3"]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        hammering = pool.map(hammer, near)
        try:
            wait_for(lambda: distant.lane_info(0).end > 20)
            pool.submit(append, distant, *sent).result(timeout=30)
        finally:
            done.set()
        list(hammering)
    assert [body for body in bodies(distant) if body != b"near"] == sent


def test_retention_frees_the_servers_space(log, nats_location, open_at):
    other = open_at(nats_location)
    append(log, os.urandom(MIB), b"small", large := os.urandom(MIB))
    assert other.size() == 2 * MIB + 5
    log.drop_before(0, 2)
    wait_for(lambda: other.size() == MIB)
    assert bodies(other) == [large]
    log.drop_before(0, 3)
    assert Operator(nats_location).lane_state()["bytes"] < 1000
    assert open_at(nats_location).lane_info(0).end == 3


def test_segments_end_with_their_timeslice_or_their_share(nats_location, open_at):
    log = open_at(nats_location, max_bytes=8000, timeslice=1.0)
    append_to(log, 0, [Frame(1, n, bytes(500)) for n in range(5)])
    append(log, b"later", at=1_000_000)
    segments = []
    while segment := log.oldest_segment(0):
        segments.append((segment.end, segment.newest_us))
        log.drop_before(0, segment.end)
    assert segments == [(2, 1), (4, 3), (5, 4), (6, 1_000_000)]


def test_a_reader_passes_what_retention_takes_from_under_it(log, nats_location, open_at):
    append(log, *[b"%d" % n for n in range(50)])
    cursor = open_at(nats_location).cursor(0, 0)
    assert cursor.read()[0].position == 0
    log.drop_before(0, 40)
    assert cursor.read()[0].position == 40


@pytest.mark.parametrize(
    ("second", "seq"),
    [(b"b", 2), (bytes(MIB), 2), (bytes(MIB), 3)],
    ids=["whole", "first part", "middle part"],
)
def test_a_removed_message_is_reported(log, nats_location, second, seq):
    append(log, b"a", second, b"c")
    operator = Operator(nats_location)
    operator.api(f"MSG.DELETE.{operator.lane_stream}", seq=seq)
    cursor = log.cursor(0, 0)
    assert [bytes(frame.body) for frame in cursor.read()] == [b"a"]
    for _ in range(2):
        with pytest.raises(CorruptionError, match=f"{operator.lane_stream}.*positions 1 to 1 are"):
            cursor.read()
    assert bodies(log, 2) == [b"c"]


def test_a_purged_stream_does_not_pass_for_an_empty_lane(log, nats_location, open_at):
    append(log, b"a", b"b")
    operator = Operator(nats_location)
    operator.api(f"PURGE.{operator.lane_stream}")
    for opening in (log, open_at(nats_location)):
        with pytest.raises(CorruptionError, match="kvlog did not remove it"):
            bodies(opening)
    with pytest.raises(CorruptionError, match="kvlog did not remove it"):
        append(open_at(nats_location), b"c")


def test_a_strangers_message_is_reported(log, nats_location):
    append(log, b"a")
    operator = Operator(nats_location)
    operator.request(operator.lane_subject, b"hello")
    for use in (bodies, lambda log: append(log, b"b")):
        with pytest.raises(CorruptionError, match="message 2: its Kvlog-Head header is missing"):
            use(log)


def test_a_damaged_payload_is_never_delivered(log, nats_location):
    head = chain.Head(seq=1, end=1, checksum=chain.checksum(b"\x91\x93\x01\x00\xc4\x01a"))
    operator = Operator(nats_location)
    headers = {chain.HEADER: chain.encode_head(head)}
    operator.request(operator.lane_subject, b"\x91\x93\x01\x00\xc4\x01b", headers)
    with pytest.raises(CorruptionError, match="checksum"):
        bodies(log)


def test_a_deleted_stream_is_not_waited_for_without_end(nats_location, open_at):
    log, operator = open_at(nats_location, Timeouts(read=0.2)), Operator(nats_location)
    operator.api(f"DELETE.{operator.lane_stream}")
    with pytest.raises(StoreError, match="stream not found") as raised:
        bodies(log)
    assert not isinstance(raised.value, StoreBusyError)


def test_only_a_log_that_no_writer_has_open_is_deleted(nats_location, open_at, connect):
    writer, store = open_at(nats_location), connect(nats_location)
    onlooker = connect(nats_location, read_only=True).open_log("log", None, Timeouts(read=0))
    with pytest.raises(ConfigError, match="open elsewhere"):
        store.delete_log("log")
    writer.close()
    store.delete_log("log")
    operator = Operator(nats_location)
    assert operator.stream_names() == [f"{operator.prefix}_logs"]

    def failure():
        with pytest.raises((StoreError, LogNotFoundError)) as raised:
            onlooker.lane_info(0)
        return raised.type

    wait_for(lambda: failure() is LogNotFoundError)


@pytest.mark.parametrize("interrupted", ["create", "delete"])
def test_an_interrupted_creation_or_deletion_is_finished(
    nats_location, open_at, connect, monkeypatch, interrupted
):
    step, store = getattr(Streams, interrupted), connect(nats_location)

    async def fail_at_a_lane(self, stream, *rest):
        if (stream if interrupted == "delete" else stream["name"]).endswith("_1"):
            raise StoreBusyError("interrupted by the test")
        await step(self, stream, *rest)

    def create_and_delete():
        log = open_at(nats_location, partitions=2)
        append(log, b"old")
        log.close()
        store.delete_log("log")

    with monkeypatch.context() as patch:
        patch.setattr(Streams, interrupted, fail_at_a_lane)
        with pytest.raises(StoreBusyError):
            create_and_delete()
    assert store.log_names() == []
    log = open_at(nats_location, partitions=2)
    append_to(log, 1, [Frame(1, 0, b"new")])
    assert (bodies(log), log.lane_info(1).end) == ([], 1)
    assert len(Operator(nats_location).stream_names()) == 4
