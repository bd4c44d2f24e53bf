"""A server or an account with no room. KVLOG_TEST_NATS_NODES=3 runs these on a cluster."""

import contextlib
import os
import threading
import time

import nats.errors
import pytest

from kvlog import LogManager, ReadMarker, StoreError
from kvlog_store.errors import CorruptionError
from kvlog_store.nats.store import NatsStore
from kvlog_store.records import Timeouts
from tests.nats.verbs import Operator, append, bodies
from tests.support.processes import run
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(params=["server", "account"])
def limited(request):
    return request.param


@pytest.fixture
def url(own_server, nodes, limited):
    """Of servers with room for 6 MB each."""
    if limited == "server":
        return own_server(nodes, jetstream="max_file_store: 6MB").url
    account = f"A {{ jetstream {{ max_file: {6 * nodes}MB }}, users: [{{user: me}}] }}"
    return own_server(nodes, config=f"accounts {{ {account} }}\nno_auth_user: me").url


@pytest.fixture
def has_leaders(nodes, limited):
    if nodes > 1 and limited == "server":
        pytest.skip("servers of a cluster that are past their limit lead no stream")


def fill(log):
    """Returns the numbers of the confirmed messages."""
    for number in range(2000):
        try:
            log.add(b"%100000d" % number).result()
        except StoreError as error:
            failure = error
            break
    assert "is full" in str(failure)
    return list(range(number))


def fill_from_outside(url, nodes, size=100_000):
    """Another program takes all the room, so that not even a record can be published."""
    operator = Operator(url)
    operator.api("CREATE.other", name="other", subjects=["other"], num_replicas=nodes)
    for payload in (bytes(size), bytes(size // 50), bytes(50)):
        with contextlib.suppress(AssertionError, nats.errors.Error):
            while True:
                operator.request("other", payload, timeout=2)
                # A cluster's servers take writes while they tell each other what an account uses.
                time.sleep(0.1 if nodes > 1 and len(payload) == size else 0)


def takes(log):
    with contextlib.suppress(StoreError):
        return log.add(b"again").result()


def test_a_restarted_reader_drains_a_full_log(url):
    with LogManager(url) as manager:
        log = manager.open_log("log", delete_when_read=True)
        log.drain(ReadMarker.from_identifier_or_start("reader"), print)
        confirmed = fill(log)
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.drain(ReadMarker.from_identifier_or_start("reader"), lambda m: print(int(m.content)))
        log.trim()
    """
    assert list(map(int, run(code, url).stdout.split()))[: len(confirmed)] == confirmed
    with LogManager(url) as manager:
        log = manager.open_log("log")
        assert log.status().messages == 0
        wait_for(lambda: takes(log))


def test_producers_leave_room_to_configure_and_trim(url):
    with LogManager(url) as manager, LogManager(url) as operator:
        log = manager.open_log("log")
        confirmed = fill(log)
        for _ in range(3):
            with pytest.raises(StoreError, match="is full"):
                log.add(bytes(400_000)).result()
        same = operator.open_log("log")
        assert [int(message.content) for message in same.read()][: len(confirmed)] == confirmed
        same.configure(ttl=0.001)
        same.trim()
        assert same.status().messages == 0
        wait_for(lambda: takes(log), 60)


@pytest.mark.usefixtures("has_leaders")
def test_retention_needs_no_publish_and_is_not_taken_for_loss(url, nodes, open_at):
    log, behind = open_at(url), open_at(url)
    append(log, b"a", b"b", b"c", b"d")
    cursor = behind.cursor(0, 0)
    assert cursor.peek() == (0, 0)
    fill_from_outside(url, nodes)
    with pytest.raises(StoreError, match="is full"):
        append(log, bytes(1000))

    log.drop_before(0, 1)
    assert Operator(url).lane_state()["first_seq"] == 2
    assert cursor.read()[0].position == 1
    fresh = open_at(url)
    assert (fresh.lane_info(0).start, fresh.size(), bodies(fresh)) == (1, 3, [b"b", b"c", b"d"])

    Operator(url).api(f"MSG.DELETE.{Operator(url).lane_stream}", seq=3)
    with pytest.raises(CorruptionError, match="not by retention"):
        bodies(fresh)
    log.drop_before(0, 4)
    assert (bodies(open_at(url)), open_at(url).lane_info(0).start) == ([], 4)


@pytest.mark.usefixtures("has_leaders")
def test_a_ttl_frees_a_server_that_takes_no_record(url, nodes):
    with LogManager(url) as manager:
        log = manager.open_log("log", ttl=3600, timeslice=1)
        for _ in range(8):
            log.add(bytes(100_000)).result()
    fill_from_outside(url, nodes)
    code = """
        import datetime, freezegun
        with freezegun.freeze_time(datetime.timedelta(days=2)), LogManager(sys.argv[1]) as manager:
            manager.open_log("log").trim()
    """
    run(code, url)
    operator = Operator(url)
    assert operator.lane_state()["bytes"] < 1000
    # The start is in a head as well.
    assert '"start":8' in operator.last_head()


def test_a_log_is_deleted_from_a_server_that_takes_no_record(url, nodes, monkeypatch):
    with LogManager(url) as manager:
        manager.open_log("kept").add(b"kept").result()
        manager.open_log("log", partitions=2).add(bytes(600_000)).result()
    fill_from_outside(url, nodes)
    monkeypatch.setattr(NatsStore, "timeouts", Timeouts(write=15, read=30))
    with LogManager(url) as manager:
        manager.delete_log("log")
        assert manager.log_names() == ["kept"]
        kept = manager.open_log("kept")
        assert [message.content for message in kept.read()] == [b"kept"]
        wait_for(lambda: takes(kept))


def test_a_log_is_deleted_even_if_that_makes_no_room(own_server):
    url = own_server(jetstream="max_file_store: 1MB").url
    with LogManager(url) as manager:
        manager.open_log("log").close()
        Operator(url).api("CREATE.other", name="other", subjects=["other"])
        for _ in range(2):
            Operator(url).request("other", bytes(900_000))
        manager.delete_log("log")
        assert (manager.log_names(), Operator(url).stream_names()) == ([], ["kvlog_logs"])
        Operator(url).api("DELETE.other")
        assert takes(manager.open_log("log"))


def test_a_message_that_does_not_fit_leaves_the_room_free(own_server, open_at):
    log = open_at(own_server(jetstream="max_file_store: 3MB").url)
    with pytest.raises(StoreError, match="is full"):
        append(log, os.urandom(5_000_000))
    append(log, b"small")
    assert bodies(log) == [b"small"]


def test_a_subscription_waits_out_a_server_that_takes_no_record(own_server, caplog):
    url, got, full = own_server(jetstream="max_file_store: 1MB").url, [], threading.Event()

    def handle(message):
        got.append(message.content)
        full.wait(60)

    with LogManager(url) as manager:
        log = manager.open_log("log")
        reader = log.register_reader(ReadMarker.from_identifier_or_start("reader"), handle)
        log.add(b"before").result()
        wait_for(lambda: got)
        fill_from_outside(url, 1)
        full.set()
        wait_for(lambda: "is full" in caplog.text)
        Operator(url).api("DELETE.other")
        log.add(b"after").result()
        reader.wait_until_caught_up(30)
    assert got == [b"before", b"after"]
