"""The lanes of one commit go side by side, with conditions too."""

import asyncio
import concurrent.futures
import json
import signal
import threading

import pytest

from kvlog_store.errors import ConfigError, StoreError
from kvlog_store.format.frames import Frame
from kvlog_store.nats.connection import Connection
from kvlog_store.nats.loop import ConnectionClosedError
from kvlog_store.nats.retry import Unavailable
from kvlog_store.nats.streams import Streams
from kvlog_store.nats.writer import Writer
from kvlog_store.protocol import AppendRequest
from kvlog_store.records import Timeouts
from tests.support.waiting import wait_for

LANES = 16


@pytest.fixture
def log(nats_location, open_at, monkeypatch):
    """A turn that is not given back is held for good."""
    monkeypatch.setattr("kvlog_store.nats.write_queue._HOLD_SECONDS", 3600)
    return open_at(nats_location, partitions=LANES)


def plain(lane, body=b"plain"):
    return AppendRequest(lane, [Frame(1, 0, body)])


def conditional(lane, before=lambda: None):
    def decide(end, stored):
        before()
        return [Frame(1, 0, b"at %d" % end)]

    return AppendRequest(lane, [], decide=decide)


def bodies(log, lane):
    return [bytes(frame.body) for frames in iter(log.cursor(lane, 0).read, []) for frame in frames]


def turns_held(log):
    return [lane for lane, writer in enumerate(log._writers) if writer.write_queue._held]


def before_publishing(monkeypatch, step):
    """`step` gets the lane, and may return the answer in the server's place."""
    request = Connection.request

    async def stepping(self, subject, *rest):
        answer = await step(int(subject.rpartition(".")[2])) if ".lane." in subject else None
        return answer or await request(self, subject, *rest)

    monkeypatch.setattr(Connection, "request", stepping)


@pytest.mark.parametrize(
    "make",
    [
        plain,
        lambda lane: plain(lane, bytes(30_000)),
        conditional,
        lambda lane: (plain, conditional)[lane % 2](lane),
    ],
    ids=["plain", "large", "conditional", "mixed"],
)
def test_every_lane_is_sent_before_any_is_answered(log, monkeypatch, make):
    everyone = asyncio.Barrier(LANES)

    async def meet(lane):
        await asyncio.wait_for(everyone.wait(), 30)

    before_publishing(monkeypatch, meet)
    results = log.append(list(map(make, range(LANES))))
    assert [result.confirmed() for result in results] == [[0]] * LANES


def test_decide_runs_in_the_callers_thread_and_may_read(log):
    log.append([plain(0)])
    seen = []

    def look():
        seen.append((threading.get_ident(), bodies(log, 0)))

    log.append([conditional(lane, look) for lane in range(1, LANES)])
    assert seen == [(threading.get_ident(), [b"plain"])] * (LANES - 1)
    assert turns_held(log) == []


def test_a_lane_does_not_wait_for_the_turn_of_another(log, nats_location, open_at, monkeypatch):
    other, take_turn = open_at(nats_location), Writer.take_turn
    free = threading.Event()

    async def late_in_lane_0(self, *arguments, **options):
        while self is log._writers[0] and not free.is_set():
            await asyncio.sleep(0.01)
        return await take_turn(self, *arguments, **options)

    monkeypatch.setattr(Writer, "take_turn", late_in_lane_0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        commit = pool.submit(log.append, [conditional(0), conditional(1)])
        try:
            wait_for(lambda: bodies(other, 1) == [b"at 0"] and not turns_held(log))
        finally:
            free.set()
    assert [result.confirmed() for result in commit.result()] == [[0], [0]]


def test_only_an_overtaken_lane_is_decided_again(log, nats_location, open_at):
    other, asked = open_at(nats_location), []

    def ask(lane):
        asked.append(lane)
        if lane == 1 and asked.count(1) == 1:
            other.append([plain(1)])[0].confirmed()

    results = log.append([conditional(lane, lambda lane=lane: ask(lane)) for lane in range(3)])
    assert [result.confirmed() for result in results] == [[0], [1], [0]]
    assert (sorted(asked), bodies(log, 1)) == ([0, 1, 1, 2], [b"plain", b"at 1"])


def test_rivals_with_conditions_on_every_lane_all_get_through(log, nats_location, open_at):
    def commit(log, lanes):
        for _ in range(5):
            for result in log.append(list(map(conditional, lanes))):
                result.confirmed()

    logs = [log, open_at(nats_location), open_at(nats_location)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(commit, logs, [range(4), range(3, -1, -1), [2, 0, 3, 1]]))
    assert [bodies(log, lane) for lane in range(4)] == [[b"at %d" % n for n in range(15)]] * 4


@pytest.mark.parametrize("failing", ["turn", "decide", "publish", "plain"])
def test_a_lane_that_fails_stops_no_other(log, monkeypatch, failing):
    info = Streams.info

    def refuse():
        if failing == "decide":
            raise ConfigError("refused by the test")

    async def refuse_reading(self, stream, *rest, **more):
        if failing == "turn" and stream.endswith("_1"):
            raise StoreError("refused by the test")
        return await info(self, stream, *rest, **more)

    async def refuse_publishing(lane):
        if lane == 1:
            error = {"code": 400, "err_code": 10003, "description": "refused by the test"}
            return json.dumps({"error": error}).encode()

    second = plain(1) if failing == "plain" else conditional(1, refuse)
    with monkeypatch.context() as patch:
        patch.setattr(Streams, "info", refuse_reading)
        if failing in ("publish", "plain"):
            before_publishing(patch, refuse_publishing)
        results = log.append([conditional(0), second, plain(2), conditional(3)])
    assert [result.offsets for result in results] == [[0], [], [0], [0]]
    assert [bool(result.error) for result in results] == [False, True, False, False]
    assert "refused by the test" in str(results[1].error)
    assert turns_held(log) == []
    assert log.append([conditional(1)])[0].confirmed() == [0]


def test_closing_the_connection_fails_the_lanes_that_are_not_stored(nats_location, open_at):
    log = open_at(nats_location, partitions=2)
    results = log.append([conditional(lane, log._connection.thread.stop) for lane in range(2)])
    assert [type(result.error) for result in results] == [ConnectionClosedError] * 2


@pytest.mark.parametrize("moment", ["deciding", "publishing"])
def test_an_interrupt_frees_every_turn_and_lets_nothing_land_late(log, monkeypatch, moment):
    request, main = Connection.request, threading.get_ident()
    late, settled = [], threading.Event()

    def interrupt():
        if moment == "deciding":
            raise KeyboardInterrupt

    async def slow(self, subject, payload, *rest):
        if ".lane." not in subject or not payload or settled.is_set():
            return await request(self, subject, payload, *rest)
        late.append(asyncio.create_task(land_later(self, subject, payload, *rest)))
        if moment == "publishing" and len(late) == 4:
            signal.pthread_kill(main, signal.SIGINT)
        return await asyncio.shield(late[-1])

    async def land_later(*arguments):
        while not settled.is_set():
            await asyncio.sleep(0.01)
        return await request(*arguments)

    monkeypatch.setattr(Connection, "request", slow)
    with pytest.raises(KeyboardInterrupt):
        log.append([plain(0), conditional(1), conditional(2), conditional(3, interrupt)])
    assert turns_held(log) == []
    for result in log.append([AppendRequest(lane, []) for lane in range(4)]):
        result.confirmed()
    settled.set()
    wait_for(lambda: all(task.done() for task in late))
    results = log.append(list(map(conditional, range(4))))
    assert [result.confirmed() for result in results] == [[0]] * 4


@pytest.mark.parametrize("make", [plain, conditional])
def test_lanes_whose_answers_are_lost_are_stored_once(log, monkeypatch, make):
    request, lost = Connection.request, set()

    async def losing(self, subject, *rest):
        answer = await request(self, subject, *rest)
        if ".lane." in subject and subject not in lost:
            lost.add(subject)
            raise Unavailable("lost by the test")
        return answer

    monkeypatch.setattr(Connection, "request", losing)
    results = log.append(list(map(make, range(LANES))))
    assert [result.confirmed() for result in results] == [[0]] * LANES
    assert (len(lost), [len(bodies(log, lane)) for lane in range(LANES)]) == (LANES, [1] * LANES)


@pytest.mark.timeout(300)
@pytest.mark.long
def test_commits_over_many_lanes_outlast_a_server(own_server, open_at):
    cluster, stop = own_server(3), threading.Event()
    logs = [open_at(cluster.url, Timeouts(read=90, write=90), partitions=6) for _ in range(2)]
    confirmed = [[], []]

    def commit(writer):
        while not stop.is_set():
            body = b"%d:%d" % (writer, len(confirmed[writer]))
            requests = [conditional(lane) if lane % 2 else plain(lane, body) for lane in range(6)]
            offsets = [result.confirmed()[0] for result in logs[writer].append(requests)]
            confirmed[writer].append((body, offsets))

    def wait_for_commits():
        goal = max(map(len, confirmed)) + 10
        wait_for(lambda: min(map(len, confirmed)) >= goal or any(w.done() for w in writers), 120)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writers = [pool.submit(commit, writer) for writer in range(2)]
        try:
            wait_for_commits()
            cluster.kill(cluster.nodes[0])
            wait_for_commits()
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None, None]
    for lane in range(6):
        places = [(offsets[lane], body) for each in confirmed for body, offsets in each]
        expected = [b"at %d" % offset if lane % 2 else body for offset, body in sorted(places)]
        logs[0].lane_info(lane, reaching=len(places))
        assert bodies(logs[0], lane) == expected
