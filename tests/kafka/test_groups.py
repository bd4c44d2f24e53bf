"""Groups over the wire, and their markers."""

import pytest

from kvlog import LogManager
from kvlog.kafka import coordinator
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from tests.kafka.wire import batch
from tests.support.logs import contents, named, numbered
from tests.support.waiting import wait_for


def describe(wire, group="g"):
    return wire.ask(apis.DESCRIBE_GROUPS, groups=[group]).groups[0]


def test_a_rebalance_fences_the_old_generation(broker, wire, connect):
    wire.produce(batch(*numbered(5)))
    old, second = wire.join(protocols=["sticky", "range"]), connect(broker)
    second.send_join()
    wait_for(lambda: wire.heartbeat(old) == Code.REBALANCE_IN_PROGRESS)
    assert wire.commit(3, old) == Code.NONE  # as it gives its partitions up
    wire.send_join(member_id=old["member_id"], protocols=["sticky", "range"])
    leader, follower = wire.receive(), second.receive()
    assert (leader.protocol_name, len(leader.members), follower.members) == ("range", 2, [])
    new = old | {"generation_id": leader.generation_id}
    assert wire.commit(4, new) == Code.REBALANCE_IN_PROGRESS
    second.send(apis.SYNC_GROUP, **new | {"member_id": follower.member_id})
    assignments = [{"member_id": follower.member_id, "assignment": b"yours"}]
    assert wire.ask(apis.SYNC_GROUP, assignments=assignments, **new).assignment == b""
    assert second.receive().assignment == b"yours"
    assert wire.commit(4, old) == wire.heartbeat(old) == Code.ILLEGAL_GENERATION
    assert wire.commit(4) == wire.commit(4, new | {"member_id": "x"}) == Code.UNKNOWN_MEMBER_ID
    assert wire.committed() == [3]


@pytest.mark.parametrize("timeout", ["session_timeout_ms", "rebalance_timeout_ms"])
def test_a_member_that_is_late_is_removed(broker, wire, connect, timeout):
    late, second = wire.join(**{timeout: 200}), connect(broker)
    second.send_join(rebalance_timeout_ms=200 if timeout.startswith("rebalance") else 60_000)
    assert len(second.receive().members) == 1
    assert wire.heartbeat(late) == Code.UNKNOWN_MEMBER_ID


def test_a_leader_that_never_assigns_is_removed(wire):
    wire.send_join(rebalance_timeout_ms=100)
    joined = wire.receive()
    member = {"group_id": "g", "member_id": joined.member_id, "generation_id": 1}
    wait_for(lambda: wire.heartbeat(member) == Code.UNKNOWN_MEMBER_ID)


def test_a_client_that_leaves_while_joining_is_not_waited_for(broker, wire, connect):
    wire.join()
    hasty = connect(broker)
    hasty.send_join()
    wait_for(lambda: len(describe(wire).members) == 2)
    hasty.close()
    wait_for(lambda: len(describe(wire).members) == 1, 10)


def test_a_static_member_comes_back_without_a_rebalance(wire):
    static = {"group_instance_id": "one"}
    wire.send_join(**static)
    old = {"group_id": "g", "member_id": wire.receive().member_id, "generation_id": 1} | static
    assignments = [{"member_id": old["member_id"], "assignment": b"mine"}]
    wire.ask(apis.SYNC_GROUP, assignments=assignments, **old)
    wire.send_join(**static)
    back = wire.receive()
    assert (back.generation_id, back.leader == back.member_id) == (1, False)
    new = old | {"member_id": back.member_id}
    assert wire.ask(apis.SYNC_GROUP, **new).assignment == b"mine"
    assert (wire.heartbeat(new), wire.heartbeat(old)) == (Code.NONE, Code.FENCED_INSTANCE_ID)
    assert wire.ask(apis.LEAVE_GROUP, group_id="g", members=[static]).members[0].error_code == 0
    assert describe(wire).group_state == "Dead"


def test_a_rebalance_goes_on_without_a_static_member_and_keeps_its_place(broker, wire, connect):
    wire.join(group_instance_id="away", rebalance_timeout_ms=100)
    second = connect(broker)
    second.send_join(rebalance_timeout_ms=100)
    joined = second.receive()
    assert joined.leader == joined.member_id
    assert [each.group_instance_id for each in joined.members] == ["away", None]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"group": ""}, Code.INVALID_GROUP_ID),
        ({"group": "g" * 256}, Code.INVALID_GROUP_ID),
        ({"session_timeout_ms": 0}, Code.INVALID_SESSION_TIMEOUT),
        ({"protocols": ["other"]}, Code.INCONSISTENT_GROUP_PROTOCOL),
        ({"member_id": "stranger"}, Code.UNKNOWN_MEMBER_ID),
    ],
)
def test_a_bad_join_disturbs_nobody(wire, options, code):
    member = wire.join()
    wire.send_join(**options)
    assert (wire.receive().error_code, wire.heartbeat(member)) == (code, Code.NONE)


def test_a_partition_has_no_offset_until_one_is_committed(wire, embedded, broker, start, connect):
    for lane in 0, 1:
        wire.produce(batch(*numbered(3)), lane=lane)
    member = wire.join("../Group 1")
    assert wire.committed([0, 1], group="../Group 1") == [-1, -1]
    assert wire.commit(0, member) == Code.NONE
    marker = embedded.open_log("t").status().markers["../Group 1"]
    assert (marker.lag, marker.last_error, len(marker.owners)) == (6, None, 1)
    broker.close()
    wire = connect(start())
    assert wire.committed([0, 1], group="../Group 1") == [0, -1]
    [topic] = wire.ask(apis.OFFSET_FETCH, group_id="../Group 1").topics
    assert (topic.name, [each.partition_index for each in topic.partitions]) == ("t", [0])


def test_one_kind_of_member_waits_for_the_other(location, start, connect, cleanup, monkeypatch):
    monkeypatch.setattr(coordinator, "_CLAIM_TRIES", 1)
    log = cleanup.enter_context(LogManager(location)).open_log("t")
    log.add_many(numbered(6)).result()
    wire = connect(start(location))
    with log.consumer(named("g")) as reader:
        reader.commit(reader.poll(2)[-1])
        wire.send_join()
        assert wire.receive().error_code == Code.COORDINATOR_LOAD_IN_PROGRESS
        assert wire.commit(5) == Code.UNKNOWN_MEMBER_ID
        assert [each.client_id for each in describe(wire).members] == ["kvlog"]
        [result] = wire.ask(apis.DELETE_GROUPS, groups_names=["g"]).results
        assert result.error_code == Code.NON_EMPTY_GROUP
    member = wire.join()
    assert wire.committed() == [2]
    got = []
    with log.register_reader(named("g"), got.append) as subscription:
        with pytest.raises(TimeoutError):
            subscription.wait_until_caught_up(0.3)
        assert wire.commit(4, member) == Code.NONE
        wire.leave(member)
        subscription.wait_until_caught_up(30)
    assert (contents(got), wire.committed()) == (numbered(2, 4), [6])


def test_an_embedded_member_keeps_kafka_clients_from_the_lanes_it_does_not_read(wire, folder):
    with LogManager(folder, read_partitions=[1]) as manager:
        with manager.open_log("t").consumer(named("g")):
            assert wire.commit(0) == Code.UNKNOWN_MEMBER_ID
        assert wire.commit(0) == Code.NONE


def test_a_marker_is_free_once_no_member_subscribes_to_its_topic(wire, embedded):
    wire.create("other")
    member = wire.join(topics=["t", "other"])
    assert [wire.commit(0, member, topic) for topic in ("t", "other")] == [Code.NONE] * 2
    wire.join(topics=["other"], member_id=member["member_id"], session_timeout_ms=100)
    embedded.open_log("t").reset_marker("g", "end")
    assert wire.committed([0, 1]) == [0, 0]
    wait_for(lambda: not embedded.open_log("other").status().markers["g"].owners)


def test_a_topic_can_be_deleted_under_its_group(wire):
    wire.produce(batch(b"v"))
    member = wire.join()
    wire.commit(1, member)
    assert wire.ask(apis.DELETE_TOPICS, topic_names=["t"]).responses[0].error_code == 0
    assert wire.commit(1, member) == Code.UNKNOWN_TOPIC_OR_PARTITION
    wire.create()
    assert (wire.committed(), wire.commit(0, member), wire.committed()) == ([-1], Code.NONE, [0])


def test_after_a_refused_deletion_the_group_claims_its_marker_again(wire, embedded):
    log, member = embedded.open_log("t"), wire.join()
    assert wire.ask(apis.DELETE_TOPICS, topic_names=["t"]).responses[0].error_code
    wait_for(lambda: wire.heartbeat(member) == Code.REBALANCE_IN_PROGRESS)
    wire.join(member_id=member["member_id"])
    assert log.status().markers["g"].owners


def test_listing_and_deleting(wire, embedded):
    embedded.open_log("t").drain(named("embedded"), print)
    wire.join("busy", topics=[])
    assert wire.commit(0, group="idle") == Code.NONE
    listed = [each.group_id for each in wire.ask(apis.LIST_GROUPS).groups]
    assert listed == ["busy", "embedded", "idle"]
    states = [describe(wire, name).group_state for name in [*listed, "none"]]
    assert states == ["Stable", "Empty", "Empty", "Dead"]
    stable = wire.ask(apis.LIST_GROUPS, states_filter=["stable"]).groups
    assert [(each.group_id, each.group_state) for each in stable] == [("busy", "Stable")]
    results = wire.ask(apis.DELETE_GROUPS, groups_names=[*listed, "none"]).results
    codes = [Code.NON_EMPTY_GROUP, Code.NONE, Code.NONE, Code.GROUP_ID_NOT_FOUND]
    assert [each.error_code for each in results] == codes
    assert embedded.open_log("t").marker_names() == []
