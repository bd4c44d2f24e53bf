"""A fault of the server is never taken for an answer, and is over when it is over."""

import contextlib
import resource

import pytest

from kvlog import LogManager, ReadMarker
from kvlog.kafka import Broker
from kvlog.kafka.protocol import apis
from kvlog_store.errors import ConfigError, StoreBusyError, StoreError
from kvlog_store.nats.retry import RetryBudget
from kvlog_store.records import Member, Progress, StoredOptions, Timeouts
from tests.kafka.wire import Wire
from tests.nats.verbs import Operator, append, bodies
from tests.support.stores import saves
from tests.support.waiting import wait_for

SHORT = Timeouts(read=0.1, write=0.1)
USER = "authorization { users: [{user: me, password: right}] }"
needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs prlimit")


def check_passes(server, calls):
    """Each call gives its right answer or says that the store is busy, and later the answer."""
    busy = 0
    with server.out_of_descriptors():
        for call, right in calls:
            try:
                assert call() == right
            except StoreBusyError:
                busy += 1
    assert [call() for call, _ in calls] == [right for _, right in calls]
    if not busy:
        pytest.skip("this server had it all in memory")


@pytest.fixture
def restarted(own_server, connect):
    """A server with a log that it has not read since its start, and a store connected to it."""
    server = own_server()
    store = connect(server.url)
    log = store.open_log("log", StoredOptions(), store.timeouts)
    append(log, b"a", b"b")
    log.markers.create("m", [Progress()])
    log.markers.join("m", Member(id="me", partitions=frozenset([0])))
    assert saves(log.markers, log.markers.claim("m", 0, "me"), Progress(position=1))
    log.close()
    server.stop()
    server.start()
    store = connect(server.url)
    store.timeouts = SHORT
    store._connection.thread.run(store._connection.request("$JS.API.INFO", b"", 10))
    return server, store


@needs_prlimit
def test_logs_that_cannot_be_read_are_not_missing(restarted):
    server, store = restarted

    def lanes():
        return store.open_log("log", None, SHORT).options().lanes

    check_passes(server, [(store.log_names, ["log"]), (lanes, 1)])


@needs_prlimit
@pytest.mark.parametrize(
    ("call", "right"),
    [
        pytest.param(bodies, [b"a", b"b"], id="messages"),
        pytest.param(lambda log: log.markers.names(), ["m"], id="markers"),
        pytest.param(lambda log: log.markers.load("m")[0].progress.position, 1, id="progress"),
    ],
)
def test_what_cannot_be_read_is_neither_missing_nor_damaged(restarted, call, right):
    server, store = restarted
    log = store.open_log("log", None, SHORT)
    check_passes(server, [(lambda: call(log), right)])


@needs_prlimit
def test_a_kafka_group_waits_for_its_offset(restarted, monkeypatch):
    server, check, faults = restarted[0], RetryBudget.check, []
    monkeypatch.setattr(RetryBudget, "check", lambda *given: faults.append(check(*given)))
    with Broker(server.url) as broker, contextlib.closing(Wire(broker.bootstrap_servers)) as wire:
        wire.metadata("log")
        with server.out_of_descriptors():
            topics = [{"name": "log", "partition_indexes": [0]}]
            wire.send(apis.OFFSET_FETCH, group_id="m", topics=topics)
            wait_for(lambda: faults or not wire.is_silent())
        assert wire.receive().topics[0].partitions[0].committed_offset == 1


@needs_prlimit
def test_an_older_file_that_cannot_be_read_is_not_passed_over(own_server, open_at):
    server, large = own_server(), [bytes([n]) * 400_000 for n in range(25)]
    append(open_at(server.url), *large)
    server.stop()
    server.start()
    log = open_at(server.url, SHORT)
    assert log.lane_info(0).end == len(large)
    check_passes(server, [(lambda: bodies(log) == large, True)])


@needs_prlimit
def test_a_log_that_could_not_be_created_can_be_later(own_server, connect):
    server = own_server()
    store = connect(server.url)
    store.open_log("first", StoredOptions(), store.timeouts)
    store.timeouts = SHORT
    with server.out_of_descriptors(), pytest.raises(StoreBusyError):
        store.open_log("log", StoredOptions(), SHORT)
    del store.timeouts
    append(store.open_log("log", StoredOptions(), store.timeouts), b"a")


def test_logs_without_their_list_are_not_an_empty_location(nats_location, log, connect):
    operator, store = Operator(nats_location), connect(nats_location)
    operator.api(f"DELETE.{operator.prefix}_logs")
    store.timeouts = SHORT
    with pytest.raises(StoreError, match=f"{operator.prefix}_logs is missing"):
        store.log_names()


@pytest.mark.parametrize(
    ("refusing", "said"),
    [
        ("password: other", "refused the user"),
        ('password: right, permissions: {publish: {deny: ">"}}', "violation for publish"),
        ('password: right, permissions: {subscribe: {deny: ">"}}', "violation for subscription"),
    ],
    ids=["password", "publish", "subscribe"],
)
def test_a_subscription_outlasts_a_refusal(own_server, refusing, said):
    server, got = own_server(config=USER), []
    with LogManager(server.url.replace("//", "//me:right@")) as manager:
        log = manager.open_log("log", max_read_time=0.3, max_write_time=0.3)
        log.add(b"before").result()
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), got.append)
        subscription.wait_until_caught_up(30)
        server.reconfigure("password: right", refusing)

        def is_refused():
            with pytest.raises(StoreBusyError) as busy:
                log.status()
            return said in str(busy.value)

        wait_for(is_refused)
        server.reconfigure(refusing, "password: right")
        with LogManager(server.url.replace("//", "//me:right@")) as other:
            other.open_log("log").add(b"after").result()
        wait_for(lambda: got[-1].content == b"after")


def test_a_wrong_password_is_not_waited_out(own_server, connect):
    with pytest.raises(ConfigError, match="refused the user"):
        connect(own_server(config=USER).url.replace("//", "//me:wrong@")).log_names()
