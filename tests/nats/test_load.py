"""Rival writers, commits of many lanes, and what idle logs and readers cost."""

import asyncio
import concurrent.futures
import json
import os
import signal
import subprocess
import threading
import tracemalloc

import attrs
import pytest

from kvlog import LogManager, ReadMarker
from kvlog_store.format.frames import Frame
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.refresher import Refresher
from kvlog_store.protocol import AppendRequest
from kvlog_store.records import Progress, StoredOptions
from tests.nats.verbs import append, bodies
from tests.support.nats_cluster import find_server
from tests.support.waiting import wait_for

MIB = 1024 * 1024


def test_rivals_open_join_and_add_without_an_error(nats_location):
    """Servers from 2.11 refuse a publish while a cluster replicates another to its subject."""
    together = threading.Barrier(3, timeout=60)

    def rival(name):
        with LogManager(nats_location) as manager:
            together.wait()
            log = manager.open_log("log")
            together.wait()
            log.register_reader(ReadMarker.from_identifier_or_start("m"), lambda message: None)
            return [log.add(f"{name}{n}".encode()).result().content for n in range(100)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        added = [content for contents in pool.map(rival, "abc") for content in contents]
    with LogManager(nats_location) as manager:
        assert sorted(message.content for message in manager.open_log("log").read()) == sorted(
            added
        )


@pytest.mark.parametrize(
    ("status", "code"), [(400, 10164), (429, 10167), (503, 10163), (500, 10194), (500, 10007)]
)
def test_a_refusal_that_passes_is_retried(nats_location, open_at, monkeypatch, status, code):
    request, refused = Connection.request, set()

    async def refusing_once(self, subject, payload, timeout, headers=None):
        if headers and subject not in refused:
            refused.add(subject)
            return json.dumps({"error": {"code": status, "err_code": code}}).encode()
        return await request(self, subject, payload, timeout, headers)

    monkeypatch.setattr(Connection, "request", refusing_once)
    log = open_at(nats_location)
    append(log, b"a")
    assert (bodies(log), len(refused)) == ([b"a"], 2)


def test_a_stream_whose_queue_overflows_loses_no_write(own_server, open_at):
    """Servers from 2.11 have this limit."""
    version = subprocess.run([find_server(), "--version"], capture_output=True, text=True).stdout
    if "v2.10." in version:
        pytest.skip("this server's queues have no limit")
    log = open_at(own_server(jetstream="max_buffered_msgs: 1").url)
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: log.markers.create(f"{n}", [Progress()]), range(300)))
    assert len(log.markers.names()) == 300


@pytest.fixture
def in_flight(monkeypatch):
    """The bytes of the requests that have no answer yet, and the most there ever were."""
    request, sizes = Connection.request, {"now": 0, "most": 0}

    async def counting(self, subject, payload, *rest):
        sizes["now"] += len(payload)
        sizes["most"] = max(sizes["most"], sizes["now"])
        try:
            return await request(self, subject, payload, *rest)
        finally:
            sizes["now"] -= len(payload)

    monkeypatch.setattr(Connection, "request", counting)
    return sizes


def test_a_commit_of_512_lanes_keeps_little_in_flight(own_server, open_at, in_flight):
    log, frames = open_at(own_server().url, partitions=512), [Frame(1, 0, bytes(100_000))]
    results = log.append([AppendRequest(lane, frames) for lane in range(512)])
    assert [result.confirmed() for result in results] == [[0]] * 512
    assert in_flight["most"] < 3 * MIB


def test_empty_requests_settle_an_interrupted_commit(nats_location, open_at, monkeypatch):
    log, request, late = open_at(nats_location, partitions=8), Connection.request, []
    frames, main = [Frame(1, 0, bytes(50_000))], threading.get_ident()

    async def slow(self, subject, payload, *rest):
        if ".lane." in subject and payload:
            late.append(asyncio.create_task(land_later(self, subject, payload, *rest)))
            if len(late) == 2:
                signal.pthread_kill(main, signal.SIGINT)
            return await asyncio.shield(late[-1])
        return await request(self, subject, payload, *rest)

    async def land_later(*arguments):
        while not settled.is_set() and not arguments[1].endswith(".0"):
            await asyncio.sleep(0.01)
        return await request(*arguments)

    settled = threading.Event()
    monkeypatch.setattr(Connection, "request", slow)
    with pytest.raises(KeyboardInterrupt):
        log.append([AppendRequest(lane, frames) for lane in range(8)])
    results = log.append([AppendRequest(lane, []) for lane in range(8)])
    ends = [log.lane_info(lane).end for lane in range(8)]
    settled.set()
    wait_for(lambda: all(task.done() for task in late))
    assert [result.error for result in results] == [None] * 8
    assert [open_at(nats_location).lane_info(lane).end for lane in range(8)] == ends
    assert ends[1:] == [0] * 7


def test_idle_requests_do_not_follow_logs_lanes_or_watchers(own_server, connect, monkeypatch):
    server, rounds = own_server(), []
    reload_logs = Refresher._reload_logs

    async def counting(self):
        rounds.append(await asyncio.to_thread(server.requests))
        await reload_logs(self)

    monkeypatch.setattr("kvlog_store.nats.refresher._INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("kvlog_store.nats.refresher._LANE_SECONDS", 0)
    store = connect(server.url)
    logs = [store.open_log(f"{n}", StoredOptions(partitions=4), store.timeouts) for n in range(20)]
    for log in logs:
        log.known_ends()
        for _ in range(10):
            log.watch(lambda lane: None, 0.1)
    monkeypatch.setattr(Refresher, "_reload_logs", counting)
    wait_for(lambda: all(log.known_ends() == [0] * 4 for log in logs) and len(rounds) > 8)
    assert 0 < rounds[8] - rounds[3] <= 5 * 5

    other = connect(server.url).open_log("7", None, store.timeouts)
    other.configure(lambda options: attrs.evolve(options, ttl=5.0))
    append(other, b"a")
    wait_for(lambda: logs[7].options().ttl == 5 and logs[7].known_ends() == [1, 0, 0, 0])


def test_a_reader_keeps_no_payload_between_calls(log):
    large = os.urandom(6 * MIB)
    append(log, *[b"small"] * 20, large, *[large[:300_000]] * 8, at=5)
    cursor, held, read = log.cursor(0, 0), [], []
    tracemalloc.start()
    try:
        while (next_frame := cursor.peek()) is not None:
            assert next_frame == (len(read), 5)
            read += [len(frame.body) for frame in cursor.read()]
            log.lane_info(0)  # the client holds on to its last answer
            held.append(tracemalloc.get_traced_memory()[0])
            cursor.close()
    finally:
        tracemalloc.stop()
    assert read == [5] * 20 + [6 * MIB] + [300_000] * 8
    assert max(held) < 2 * MIB


def test_a_peek_does_not_fetch_a_large_frame(log, monkeypatch):
    append(log, bytes(6 * MIB), at=7)
    request, received = Connection.request, []

    async def counting(*arguments):
        received.append(len(answer := await request(*arguments)))
        return answer

    monkeypatch.setattr(Connection, "request", counting)
    assert log.cursor(0, 0).peek() == (0, 7)
    assert sum(received) < 2 * MIB
