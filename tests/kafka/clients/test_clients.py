"""Clients in Go and JavaScript, with their default settings: `make kafka-clients`."""

import contextlib
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from kvlog.kafka.fetch import FetchApi
from tests.kafka.wire import batch
from tests.support.logs import contents, numbered
from tests.support.nats_cluster import free_ports
from tests.support.waiting import wait_for

pytestmark = pytest.mark.clients
BUILT = Path(__file__).parents[3] / ".tools" / "kafka-clients"
CLIENTS = {
    "sarama 1.22 as 0.11": ["sarama-old", "0.11.0.0"],
    "sarama 1.22 as 2.2": ["sarama-old", "2.2.0"],
    "sarama 1.45": ["sarama", "default"],
    "sarama 1.45 as 2.4": ["sarama", "2.4.0"],
    "kafka-go": ["kafka-go"],
    "KafkaJS": ["kafkajs.mjs"],
    "platformatic": ["platformatic.mjs"],
}
each_client = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)


def command(client, broker, *arguments):
    program, *settings = client
    node = ["node"] * program.endswith(".mjs")
    return [*node, BUILT / program, broker.bootstrap_servers, *settings, *map(str, arguments)]


def run(*arguments, status=0):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=30)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout.splitlines()


@contextlib.contextmanager
def consuming(client, broker, *arguments):
    """Gives the list of its lines so far."""
    pipes, lines = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, []
    with subprocess.Popen(command(client, broker, "consume", *arguments), **pipes) as process:
        reader = threading.Thread(target=lines.extend, args=[map(str.strip, process.stdout)])
        reader.start()
        try:
            yield lines
            process.stdin.close()
            assert process.wait(30) == 0
        finally:
            process.kill()
            reader.join()


def printed(log):
    return [f"{message.offset} {message.content.decode()}" for message in log.read()]


@pytest.fixture
def log(embedded):
    return embedded.open_log("t", partitions=1)


@pytest.fixture
def fetches(monkeypatch):
    """The offset of each fetch."""
    offsets, fetch = [], FetchApi.fetch

    async def noting(api, request, client):
        offsets.extend(p.fetch_offset for each in request.body.topics for p in each.partitions)
        return await fetch(api, request, client)

    monkeypatch.setattr(FetchApi, "fetch", noting)
    return offsets


@each_client
def test_it_produces_consumes_and_commits(broker, log, client):
    run(client, broker, "produce", 20)
    assert contents(log.read()) == numbered(20)
    with consuming(client, broker) as lines:
        wait_for(lambda: len(lines) >= 20 and log.status().markers["g"].lag == 0)
    assert lines == printed(log)


@each_client
@pytest.mark.parametrize(("records", "holes"), [(9, 1), (9, 5000), (0, 3)])
def test_it_passes_the_last_holes_and_waits(fetches, broker, log, client, records, holes):
    log.add_many(numbered(records))
    log.add_many([b"gone"] * holes, key="gone").result()
    log.erase("gone")
    with consuming(client, broker) as lines:
        wait_for(lambda: records + holes in fetches)
        log.add(b"after").result()
        wait_for(lambda: records + holes + 1 in fetches and len(lines) > records)
    assert lines == printed(log)
    assert len(fetches) < 10


def test_kafkajs_resets_a_group_to_the_earliest(broker, wire):
    wire.produce(batch(*numbered(3)))
    wire.commit(3)
    assert run(CLIENTS["KafkaJS"], broker, "reset") == ["-2", "0"]
    with consuming(CLIENTS["KafkaJS"], broker, "latest") as lines:
        wait_for(lambda: len(lines) >= 3)
    assert lines == ["0 0", "1 1", "2 2"]


@pytest.mark.parametrize("name", ["sarama 1.22 as 2.2", "sarama 1.45", "sarama 1.45 as 2.4"])
def test_saramas_admin_client(broker, wire, embedded, name):
    wire.produce(batch(*numbered(3)))
    wire.commit(3, metadata="kept")
    assert run(CLIENTS[name], broker, "admin") == ["2 Empty 3 kept"]
    assert (embedded.log_names(), wire.offset_at(-2).offset) == (["t"], 2)


def test_platformatics_admin_client(broker, wire, embedded):
    wire.commit(0)
    assert (run(CLIENTS["platformatic"], broker, "admin"), embedded.log_names()) == (["2 g"], ["t"])


@pytest.mark.parametrize("client", [["sarama-old", "default"], ["sarama", "3.6.0"]], ids=str)
def test_a_version_that_is_too_old_or_too_new_fails_at_once(broker, log, client, caplog):
    assert run(client, broker, "produce", 1, status=1)[0].startswith("error")
    assert "version to 2.4" in caplog.text


def test_sarama_waits_for_room(broker, embedded, cleanup):
    log = embedded.open_log("t", max_bytes=65_536, when_full="block")
    log.add(bytes(40_000)).result()
    log.configure(max_bytes=32_768)
    arguments = command(CLIENTS["sarama 1.45"], broker, "produce", 1)
    process = cleanup.enter_context(subprocess.Popen(arguments, stdout=subprocess.DEVNULL))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2)
    log.configure(max_bytes=None)
    assert (process.wait(30), contents(log.read())[1:]) == (0, [b"0"])


ZOOKEEPER = (
    "dataDir=./keeper\nclientPortAddress=127.0.0.1\nclientPort={}\nadmin.enableServer=false\n"
)
BURROW = """
[zookeeper]
servers = ["127.0.0.1:{}"]
[httpserver.default]
address = "127.0.0.1:{}"
[cluster.kvlog]
class-name = "kafka"
servers = ["{}"]
offset-refresh = 1
"""


def answer_of(port, path):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as sock:
        sock.sendall(b"GET %s HTTP/1.0\r\n\r\n" % path)
        with contextlib.suppress(ConnectionResetError):
            return sock.recv(65_536) or b"nothing"
        return b"nothing"
    return b""


def test_burrow_sees_the_offsets(broker, wire, cleanup, tmp_path):
    """It needs a ZooKeeper for itself."""

    def start(*arguments):
        process = cleanup.enter_context(subprocess.Popen(arguments, cwd=tmp_path))
        cleanup.callback(process.kill)

    wire.produce(batch(*numbered(3)))
    (keeper, web), root = free_ports(2), BUILT / "burrow" / "usr"
    (tmp_path / "zoo.cfg").write_text(ZOOKEEPER.format(keeper))
    start(
        "java",
        "-cp",
        f"{root}/share/java/*",
        "org.apache.zookeeper.server.ZooKeeperServerMain",
        "zoo.cfg",
    )
    wait_for(lambda: answer_of(keeper, b"/"))
    (tmp_path / "burrow.toml").write_text(BURROW.format(keeper, web, broker.bootstrap_servers))
    start(root / "bin" / "Burrow")
    wait_for(lambda: b'"offsets":[3,0]' in answer_of(web, b"/v3/kafka/kvlog/topic/t"))
