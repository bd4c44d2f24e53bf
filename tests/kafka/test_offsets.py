"""What a group's commits and members leave in its markers, and what they do not."""

import confluent_kafka
import pytest

from kvlog import ConfigError, LogManager, copy, dead_letter_log
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog.kafka_traces import is_kafka_group
from tests.kafka.consuming import consumer, take
from tests.kafka.server import ServerProcess
from tests.kafka.wire import batch, record
from tests.support.logs import contents, drained, named, numbered
from tests.support.stores import store_of
from tests.support.waiting import wait_for


def take_over(log):
    """What an embedded reader of `g` gets, until it has had every lane."""
    with log.register_reader(named("g"), (got := []).append) as subscription:
        wait_for(lambda: not is_kafka_group(store_of(log).markers, "g"))
        subscription.wait_until_caught_up(30)
    return got


def forget(wire, *lanes, topic="t", group="g"):
    topics = [{"name": topic, "partitions": [{"partition_index": lane} for lane in lanes]}]
    answer = wire.ask(apis.OFFSET_DELETE, group_id=group, topics=topics)
    return answer.error_code or [each.error_code for each in answer.topics[0].partitions]


@pytest.mark.parametrize(
    ("offset", "first"), [(-2, 0), (-1, 2), (-7, 2), (4, 4), (6, 2), (2**62, 2)]
)
def test_a_commit_comes_back_as_given_and_makes_no_reader_skip(
    location, start, connect, offset, first
):
    with start(location) as broker:
        wire = connect(broker)
        wire.create()
        wire.produce(batch(*numbered(5)))
        assert [wire.commit(each) for each in (2, offset)] == [Code.NONE] * 2
    wire = connect(start(location))
    wire.produce(batch(*numbered(5, 5)))
    assert wire.committed() == [offset]
    with LogManager(location) as manager:
        assert drained(manager.open_log("t"), "g") == numbered(10)[first:]
    assert wire.committed() == [10]


@pytest.mark.parametrize("metadata", ["AgAAAYx3", "é" * 4096], ids=["short", "longest"])
def test_metadata_is_kept_beside_the_members(location, start, connect, metadata, tmp_path):
    broker = start(location)
    wire = connect(broker)
    wire.create()
    wire.produce(batch(b"a", b"b"))
    member = wire.join()
    for offset, text in (1, metadata), (1, "other"), (1, None), (2, metadata):
        assert wire.commit(offset, member, metadata=text) == Code.NONE
        assert (wire.committed(), wire.answers[0].metadata) == ([offset], text or "")
    assert wire.commit(1, member, metadata="x" * 4097) == Code.OFFSET_METADATA_TOO_LARGE
    broker.close()
    copy(location, tmp_path / "copy")
    for place, outcome in (location, Code.NONE), (tmp_path / "copy", Code.UNKNOWN_MEMBER_ID):
        wire = connect(start(place))
        assert (wire.committed(), wire.answers[0].metadata) == ([2], metadata)
        assert wire.heartbeat(member) == outcome


def test_an_erase_leaves_a_commit_as_it_was(wire, embedded):
    wire.produce(batch(record(key=b"a"), record(key=b"b")))
    wire.commit(-2, metadata="kept")
    embedded.open_log("t").erase("a")
    assert (wire.committed(), wire.answers[0].metadata) == ([-2], "kept")


def test_the_first_versions_commit_and_fetch(wire):
    wire.produce(batch(*numbered(3)))
    for version in 0, 1:
        topics = [{"name": "t", "partitions": [{"committed_offset": 1 + version}]}]
        wire.ask(apis.OFFSET_COMMIT, version, group_id="g", topics=topics)
        topics = [{"name": "t", "partition_indexes": [0]}]
        [topic] = wire.ask(apis.OFFSET_FETCH, version, group_id="g", topics=topics).topics
        assert topic.partitions[0].committed_offset == 1 + version


def test_one_request_asks_for_several_groups(wire):
    wire.commit(0, group="a")
    groups = wire.ask(apis.OFFSET_FETCH, 8, groups=[{"group_id": n} for n in ("a", "b", "")]).groups
    assert [(len(each.topics), each.error_code) for each in groups] == [(1, 0), (0, 0), (0, 24)]
    found = wire.ask(apis.FIND_COORDINATOR, 4, coordinator_keys=["a", "b"]).coordinators
    assert [(each.key, each.node_id) for each in found] == [("a", 0), ("b", 0)]


def test_offsets_are_deleted_unless_a_member_subscribes(wire, embedded):
    assert forget(wire, 0) == Code.GROUP_ID_NOT_FOUND
    for lane in 0, 1:
        wire.produce(batch(b"v"), lane=lane)
        wire.commit(1, lane=lane)
    member = wire.join()
    assert forget(wire, 0) == [Code.GROUP_SUBSCRIBED_TO_TOPIC]
    wire.leave(member)
    assert forget(wire, 0, 9) == [Code.NONE, Code.UNKNOWN_TOPIC_OR_PARTITION]
    assert wire.committed([0, 1]) == [-1, 1]
    assert (forget(wire, 1), embedded.open_log("t").marker_names()) == ([Code.NONE], [])


def test_a_group_that_never_commits_leaves_nothing(location, start, connect):
    wire = connect(start(location, max_groups=2))
    with LogManager(location) as manager:
        log = manager.open_log("t", delete_when_read=True)
        log.add_many(numbered(3)).result()
        drained(log, "embedded")
        for name in "abc":
            wire.leave(wire.join(name))
        wire.join("silent", session_timeout_ms=100)
        wait_for(lambda: log.marker_names() == ["embedded"])
        log.trim()
        assert list(log.read()) == []


def test_what_a_killed_server_has_claimed_goes_with_the_next(folder, connect, embedded):
    log = embedded.open_log("t", partitions=2)
    with ServerProcess(folder) as server:
        wire = connect(server)
        wire.join("stable", session_timeout_ms=500)
        wire.send_join("unassigned")
        wire.receive()
        server.kill()
        assert log.marker_names() == ["stable", "unassigned"]
        server.start()
        wait_for(lambda: not log.marker_names())


def test_a_group_that_only_looks_in_leaves_the_waiting_jobs_alone(wire, embedded):
    log = embedded.open_log("t")
    log.add(b"later", deliver_at="1h", partition=0)
    log.add(b"done", partition=0).result()
    assert drained(log, "g") == [b"done"]
    wire.leave(wire.join())
    assert (drained(log, "g"), log.status().markers["g"].waiting) == ([], 1)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_members_keep_their_partitions_through_a_restart(folder, embedded, how):
    log, changes = embedded.open_log("t", partitions=2), []
    log.add_many(numbered(2000)).result()
    with ServerProcess(folder) as server:
        server.bootstrap_servers = server.address
        with consumer(server, reconnect_backoff_max_ms=100, session_timeout_ms=45_000) as reader:
            noted = {f"on_{n}": lambda *_, n=n: changes.append(n) for n in ("assign", "revoke")}
            reader.subscribe(["t"], **noted)
            got = take(reader, 2000)
            getattr(server, how)()
            server.start()
            log.add_many(numbered(2000, 2000)).result()
            got += take(reader, 2000)
            reader.commit(asynchronous=False)
            assert changes == ["assign"]
    assert sorted(each.value() for each in got) == sorted(numbered(4000))
    assert log.status().markers["g"].lag == 0


@pytest.mark.parametrize("meanwhile", ["reset", "read", "reading"])
def test_members_join_anew_if_their_marker_was_used_meanwhile(
    broker, wire, start, connect, embedded, cleanup, meanwhile
):
    member, log = wire.join(), embedded.open_log("t")
    broker.close()
    if meanwhile == "reset":
        log.reset_marker("g", "end")
    elif meanwhile == "read":
        take_over(log)
    else:
        cleanup.enter_context(log.consumer(named("g")))
    assert connect(start()).heartbeat(member) == Code.UNKNOWN_MEMBER_ID
    assert log.marker_names() == ["g"]


@pytest.mark.parametrize("settings", [{"group.protocol": "consumer"}, {}], ids=["new", "share"])
def test_a_consumer_of_a_newer_kind_fails_at_once(broker, wire, settings, caplog):
    kind = confluent_kafka.Consumer if settings else confluent_kafka.ShareConsumer
    address = {"bootstrap.servers": broker.bootstrap_servers, "log_level": 0}
    reader = kind(address | settings | {"group.id": "g"})
    reader.subscribe(["t"])

    def failure():
        try:
            return (message := reader.poll(0.1)) and message.error()
        except confluent_kafka.KafkaException as error:
            return error

    assert "not supported" in str(wait_for(failure, 10))
    assert ("group.protocol=classic" if settings else "no share groups") in caplog.text
    reader.close()


class TestRedrive:
    @pytest.fixture
    def log(self, location, cleanup):
        """Its marker `g` has read all, and has one dead letter."""

        def handle(message):
            assert message.content != b"bad"

        log = cleanup.enter_context(LogManager(location)).open_log("t", partitions=2)
        log.add_many([b"bad", b"good"], partition=0).result()
        with log.register_reader(named("g"), handle, max_attempts=1) as subscription:
            subscription.wait_until_caught_up(30)
        return log

    def test_to_a_kafka_group_it_is_refused(self, log, location, start, connect):
        wire = connect(start(location))
        member = wire.join()
        for step in (lambda: wire.commit(0, member, lane=1)), (lambda: wire.leave(member)), bool:
            with pytest.raises(ConfigError, match="Kafka clients cannot get redriven"):
                log.redrive("g")
            step()
        assert (take_over(log), log.redrive("g"), drained(log, "g")) == ([], 1, [b"bad"])

    def test_a_group_that_comes_later_gives_the_letter_back(self, log, location, start, connect):
        assert log.redrive("g") == 1
        wire = connect(start(location))
        wire.leave(wire.join())
        assert wire.commit(3) == Code.NONE
        with LogManager(location) as manager:
            letters = contents(manager.open_log(dead_letter_log("t", "g")).read())
        assert letters == [b"bad", b"bad"]
        take_over(log)
        assert (log.redrive("g"), drained(log, "g")) == (1, [b"bad"])
