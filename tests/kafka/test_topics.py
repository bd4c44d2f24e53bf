import attrs
import pytest

from kvlog import LogManager
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog_store.records import StoredOptions
from tests.kafka.wire import batch
from tests.support.formats import edit_settings
from tests.support.waiting import wait_for

TOPIC = {"resource_type": 2, "resource_name": "t"}
SET, DELETE, APPEND = range(3)


def alter(wire, *edits, api=apis.INCREMENTAL_ALTER_CONFIGS, **more):
    configs = [{"name": n, "config_operation": how, "value": value} for n, how, value in edits]
    return wire.ask(api, resources=[TOPIC | {"configs": configs}], **more).responses[0]


def described(wire):
    [result] = wire.ask(apis.DESCRIBE_CONFIGS, resources=[TOPIC]).results
    return {each.name: each.value for each in result.configs if each.config_source == 1}


def test_a_topic_is_created_on_first_use_unless_that_is_off(start, connect, embedded):
    wire = connect(start(auto_create=False))
    assert wire.metadata("t")["t"].error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    wire = connect(start(partitions=3))
    answer = wire.ask(apis.METADATA, topics=[{"name": "t"}], allow_auto_topic_creation=False)
    assert (answer.topics[0].error_code, embedded.log_names()) == (3, [])
    assert len(wire.metadata("t")["t"].partitions) == 3
    options = embedded.open_log("t", create=False).status().options
    assert options == StoredOptions(partitions=3, partitioner="murmur2")


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../up", "a b", "é", "x" * 250, "t\n", "__consumer_offsets"]
)
def test_a_forbidden_name_creates_nothing(broker, connect, embedded, name):
    wire = connect(broker)
    assert wire.metadata(name)[name].error_code == Code.INVALID_TOPIC_EXCEPTION
    assert wire.create(name).error_code == Code.INVALID_TOPIC_EXCEPTION
    assert embedded.log_names() == []


def test_logs_that_cannot_be_served_leave_the_others_listed(folder, start, connect, caplog):
    with LogManager(folder) as manager:
        for name in "Orders/EU", "Orders", "newer":
            manager.open_log(name)
    edit_settings(folder / "newer.kvlog", format=99)
    wire = connect(start())
    for _ in range(2):
        codes = {name: topic.error_code for name, topic in wire.metadata().items()}
        assert codes == {"Orders": Code.NONE, "newer": Code.KAFKA_STORAGE_ERROR}
    assert caplog.text.count("log 'Orders/EU' is left out") == 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"name": "t"}, Code.TOPIC_ALREADY_EXISTS),
        ({"partitions": 0}, Code.INVALID_PARTITIONS),
        ({"partitions": 513}, Code.INVALID_PARTITIONS),
        ({"replicas": 3}, Code.INVALID_REPLICATION_FACTOR),
        ({"configs": {"retention.mss": "1"}}, Code.INVALID_CONFIG),
        ({"configs": {"retention.ms": "1h"}}, Code.INVALID_CONFIG),
        ({"configs": {"cleanup.policy": "none"}}, Code.INVALID_CONFIG),
        ({"configs": {"compression.type": "brotli"}}, Code.INVALID_CONFIG),
        ({"configs": {"message.timestamp.type": "LogAppendTime"}}, Code.INVALID_CONFIG),
        ({"validate_only": True}, Code.NONE),
    ],
)
def test_a_creation_that_is_refused_or_only_checked(wire, embedded, arguments, code):
    answer = wire.create(**{"name": "new"} | arguments)
    assert (answer.error_code, bool(answer.error_message)) == (code, bool(code))
    assert embedded.log_names() == ["t"]


@pytest.mark.parametrize(
    ("configs", "options", "shown"),
    [
        ({"retention.ms": "1500"}, {"ttl": 1.5}, None),
        ({"retention.ms": str(2**63 - 1), "segment.bytes": "1000"}, {}, {}),
        ({"retention.bytes": "50000"}, {"keep_bytes": 50_000}, None),
        ({"compression.type": "gzip"}, {"compression": "zstd"}, {"compression.type": "zstd"}),
        (
            {"cleanup.policy": "compact,delete", "retention.ms": "9"},
            {"compact": True, "ttl": 0.009},
            None,
        ),
        (
            {"cleanup.policy": "compact", "retention.ms": "9", "delete.retention.ms": "0"},
            {"compact": True, "tombstone_ttl": 0},
            {"cleanup.policy": "compact", "delete.retention.ms": "0"},
        ),
    ],
)
def test_configs_are_the_stored_options(broker, connect, embedded, configs, options, shown):
    wire, plain = connect(broker), StoredOptions(partitions=2, partitioner="murmur2")
    assert wire.create("t", 2, configs).error_code == 0
    log = embedded.open_log("t", create=False)
    assert log.status().options == attrs.evolve(plain, **options)
    assert described(wire) == (configs if shown is None else shown)
    assert alter(wire, api=apis.ALTER_CONFIGS).error_code == 0
    assert log.status().options == plain
    assert alter(wire, *((name, SET, value) for name, value in configs.items())).error_code == 0
    assert log.status().options == attrs.evolve(plain, **options)


def test_a_change_leaves_the_other_options_alone(wire, embedded):
    log = embedded.open_log("t")
    log.configure(max_bytes=2**20, ttl=60, delete_when_read=True)
    before = log.status().options
    assert alter(wire, ("retention.ms", DELETE, None), validate_only=True).error_code == 0
    assert alter(wire, ("cleanup.policy", APPEND, "compact")).error_code == 0
    assert log.status().options == attrs.evolve(before, compact=True)
    assert alter(wire, ("retention.ms", DELETE, None)).error_code == 0
    assert "compact,delete" in alter(wire, ("retention.ms", SET, "1")).error_message
    assert log.status().options == attrs.evolve(before, compact=True, ttl=None)


def test_compaction_is_refused_on_a_cluster(nats_location, start, connect):
    wire = connect(start(nats_location))
    assert wire.create(configs={"cleanup.policy": "compact"}).error_code == Code.INVALID_CONFIG
    wire.create()
    assert alter(wire, ("cleanup.policy", SET, "compact")).error_code == Code.INVALID_CONFIG


def test_deleting_ends_a_waiting_fetch_and_spares_a_log_in_use(broker, wire, connect, folder):
    def delete():
        return wire.ask(apis.DELETE_TOPICS, topic_names=["t"]).responses[0].error_code

    wire.produce(batch(b"v"))
    with LogManager(folder) as manager:
        manager.open_log("t")
        assert (delete(), wire.values()) == (Code.POLICY_VIOLATION, [b"v"])
    waiting = connect(broker)
    waiting.send_fetch({("t", 0): 1}, wait=20_000)
    wire.fetch()
    assert (delete(), delete()) == (Code.NONE, Code.UNKNOWN_TOPIC_OR_PARTITION)
    assert waiting.fetched()[0].error_code == Code.UNKNOWN_TOPIC_OR_PARTITION


def test_retention_applies_before_any_client_comes(folder, start):
    with LogManager(folder) as manager:
        manager.open_log("t", ttl=0.05, timeslice=0.05).add(b"old")
    start()
    with LogManager(folder, read_only=True) as manager:
        wait_for(lambda: manager.open_log("t").status().messages == 0)


def test_the_partitions_sizes(wire, embedded):
    wire.produce(batch(bytes(50_000)), lane=1)
    [topic] = wire.ask(apis.DESCRIBE_LOG_DIRS).results[0].topics
    sizes = [lane.bytes for lane in embedded.open_log("t").status().lanes]
    assert [each.partition_size for each in topic.partitions] == sizes
    assert sizes[1] > 50_000
