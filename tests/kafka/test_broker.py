"""Starting and stopping: `Broker`, its fixture and `kvlog serve`."""

import inspect
import subprocess
import sys
import threading

import attrs
import freezegun
import pytest

import kvlog
from kvlog import ConfigError
from kvlog.cli import serve
from kvlog.cli.app import run as run_command
from kvlog.kafka import Broker, limits
from kvlog.kafka.protocol import apis
from kvlog_store import units
from kvlog_store.format.journal import HEADER_BYTES
from tests.kafka.server import ServerProcess
from tests.kafka.wire import batch
from tests.support.logs import contents, numbered
from tests.support.processes import run


def test_closing_ends_waits_and_frees_everything(folder, connect):
    before = set(threading.enumerate())
    with Broker(folder) as broker:
        member, waiting, joining = (connect(broker) for _ in range(3))
        member.create()
        member.join()
        waiting.send_fetch({("t", 0): 0}, wait=30_000)
        joining.send_join()
        member.fetch()
        with pytest.raises(TimeoutError):
            broker.wait(0)
    broker.close()
    assert [each.read() for each in (member, waiting, joining)] == [None] * 3
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("kvlog-kafka")]
    with kvlog.LogManager(folder) as manager:
        manager.delete_log("t")
    Broker(folder, int(broker.bootstrap_servers.rpartition(":")[2])).close()


@pytest.mark.parametrize(
    ("advertise", "host", "port"),
    [(None, "127.0.0.1", None), ("localhost", "localhost", None), ("[::1]:1", "::1", 1)],
)
def test_the_advertised_address(start, connect, advertise, host, port):
    broker = start(advertise=advertise)
    wire, port = connect(broker), port or int(broker.bootstrap_servers.rpartition(":")[2])
    for told in wire.ask(apis.METADATA).brokers[0], wire.ask(apis.FIND_COORDINATOR, key="g"):
        assert (told.host, told.port) == (host, port)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"port": 65_536}, "port"),
        ({"host": ""}, "neither an address"),
        ({"advertise": "0.0.0.0"}, "HOST:PORT that clients use"),
        ({"advertise": "PLAINTEXT://kafka:9092"}, "HOST:PORT that clients use"),
        ({"partitions": 0}, "partitions"),
        ({"location": "ftp://x"}, "unknown kind of location"),
    ],
)
def test_unusable_options(start, options, cause):
    with pytest.raises(ConfigError, match=cause):
        start(**options)


def test_waits_end_under_a_frozen_clock(wire):
    with freezegun.freeze_time("2020-01-01"):
        assert wire.fetch(wait=20).records == b""


def test_a_port_that_is_taken(broker, folder, capfd):
    port = broker.bootstrap_servers.rpartition(":")[2]
    assert run_command(["serve", str(folder), "--port", port]) == 1
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in capfd.readouterr().err


def test_the_command_has_the_brokers_defaults():
    given = {name: each.default for name, each in inspect.signature(serve.serve).parameters.items()}
    parsers = {"max_request_bytes": units.parse_size, "idle_timeout": units.parse_duration}
    defaults = attrs.asdict(limits.DEFAULTS)
    assert {name: parsers.get(name, int)(given[name]) for name in defaults} == defaults
    assert (given["host"], given["port"]) == ("127.0.0.1", "9092")


def test_sigterm_answers_all_that_it_stores(folder, connect):
    with ServerProcess(folder, stderr=subprocess.PIPE) as server, server.process.stderr as errors:
        wire = connect(server)
        wire.create()
        for value in numbered(300):
            wire.send_batches({("t", 0): batch(value)})
        answered = len(wire.produced())
        assert (server.stop(), errors.read()) == (0, "")
    while wire.read():
        answered += 1
    assert (folder / "t.kvlog" / "journal").stat().st_size == HEADER_BYTES
    with kvlog.LogManager(folder) as manager:
        assert contents(manager.open_log("t").read()) == numbered(answered)


def test_a_forked_child_and_the_exit_leave_it_sound(folder):
    done = run(
        """
        import kafka
        from kvlog.kafka import Broker
        broker = Broker(sys.argv[1])
        def send():
            with kafka.KafkaProducer(bootstrap_servers=broker.bootstrap_servers) as producer:
                print(producer.send("t", b"v").get(30).offset, flush=True)
        send()
        if not os.fork():
            send()
            broker.close()
            sys.exit()
        assert os.wait()[1] == 0
        send()
        """,
        folder,
    )
    assert (done.stdout.split(), done.stderr) == (["0", "1", "2"], "")
    assert kvlog.verify(folder).damage == ()


def test_the_fixture_gives_each_test_an_empty_broker(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["kvlog.kafka.testing"]\n')
    (tmp_path / "test_it.py").write_text(
        "import confluent_kafka, kvlog, pytest\n"
        "@pytest.mark.parametrize('topic', 'ab')\n"
        "def test_it(kafka_broker, topic):\n"
        "    settings = {'bootstrap.servers': kafka_broker.bootstrap_servers}\n"
        "    confluent_kafka.Producer(settings).list_topics(topic)\n"
        "    assert kvlog.LogManager(kafka_broker.location).log_names() == [topic]\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'temp'}"]
    assert "2 passed" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_without_the_extra_the_command_names_it():
    code = "sys.modules['cramjam'] = None; from kvlog.cli import main; main()"
    assert "extra 'kafka'" in run(code, "serve", "memory://", status=1).stderr
