"""What differs between versions of the server: how it answers clients that contend."""

import contextlib
import uuid

import pytest

from kvlog import LogManager, ReadMarker
from tests.hosts.checks import stored
from tests.support.nats_cluster import NatsCluster
from tests.support.processes import running, start_together


@pytest.fixture(scope="module", params=[1, 3], ids=["one node", "three nodes"])
def cluster(request, nats_program, tmp_path_factory):
    with NatsCluster(tmp_path_factory.mktemp("nats"), request.param) as cluster:
        yield cluster


@pytest.fixture
def location(cluster):
    return cluster.url_with(prefix=uuid.uuid4().hex, lease=4)


def at_once(count, code, location):
    """Run `code` in several processes that start together, and return what each printed."""
    code = f"""
        manager = LogManager(sys.argv[1])
        print("ready", flush=True)
        input()
        {code.strip()}
        manager.close()
    """
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running(code, location, n)) for n in range(count)]
        start_together(processes)
        outputs = [process.stdout.read() for process in processes]
        assert [process.wait() for process in processes] == [0] * count
    return outputs


def test_three_writers_on_one_lane(location):
    with LogManager(location) as manager:
        manager.open_log("log")
    code = """
        log = manager.open_log("log")
        futures = (log.add(b"%d" % number, sys.argv[2]) for number in range(100))
        print([str(error) for future in futures if (error := future.exception())])
    """
    assert at_once(3, code, location) == ["[]\n"] * 3
    messages = stored(location)
    for writer in range(3):
        assert [int(m.content) for m in messages if m.key == b"%d" % writer] == list(range(100))


def test_processes_create_logs_and_join_groups_at_once(location):
    code = """
        for name in "abc":
            log = manager.open_log(name, partitions=2)
            log.add(sys.argv[2].encode()).result()
            show = lambda message, name=name: os.write(1, name.encode() + message.content + b" ")
            marker = ReadMarker.from_identifier_or_start("m")
            log.register_reader(marker, show).wait_until_caught_up(60)
    """
    handled = "".join(at_once(4, code, location)).split()
    assert sorted(handled) == [f"{name}{number}" for name in "abc" for number in range(4)]


def test_a_log_from_creation_to_deletion(location):
    marker, got = ReadMarker.from_identifier_or_start("m"), []
    with LogManager(location) as manager:
        log = manager.open_log("log", partitions=2, delete_when_read=True)
        log.drain(marker, got.append)
        large = log.add(bytes(3_000_000), "key").result()
        with log.transaction("key") as transaction:
            transaction.add(b"one")
            transaction.add(b"two")
        assert log.drain(marker, got.append) == 3
        assert [message.content for message in got] == [large.content, b"one", b"two"]
        log.trim()
        assert log.status().messages == 0
        manager.delete_log("log")
        assert manager.log_names() == []
