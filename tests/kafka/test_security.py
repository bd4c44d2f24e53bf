import asyncio
import io
import logging
import socket
import stat
import struct
import sys

import aiokafka
import confluent_kafka
import kafka
import pytest
import scramp

from kvlog import ConfigError
from kvlog.cli.app import run
from kvlog.kafka import limits
from kvlog.kafka.protocol import apis
from kvlog.kafka.protocol.errors import Code
from kvlog.kafka.users import Users
from tests.kafka.wire import PASSWORD, librdkafka


@pytest.fixture
def secure(start, files, caplog):
    caplog.set_level(logging.DEBUG, "kvlog")
    yield start(users=files / "users", tls_cert=files / "cert.pem", tls_key=files / "key.pem")
    logged = [each.getMessage() for each in caplog.get_records("call") if each.name == "kvlog"]
    assert not [line for line in logged if "sésame" in line]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_every_client_signs_in_over_tls(secure, files, tls, kcat, mechanism):
    settings = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(files / "ca.pem")}
    settings |= {"sasl.mechanism": mechanism, "sasl.username": "alice", "sasl.password": PASSWORD}
    producer = confluent_kafka.Producer(settings | librdkafka(secure))
    producer.list_topics("t")
    producer.produce("t", b"c" * 500_000)
    assert producer.flush(30) == 0
    kcat(secure, "-P", "-t", "t", *(f"-X{k}={v}" for k, v in settings.items()), input="kcat\n")
    options = {"bootstrap_servers": secure.bootstrap_servers, "security_protocol": "SASL_SSL"}
    options |= {"ssl_context": tls, "sasl_mechanism": mechanism}
    options |= {"sasl_plain_username": "alice", "sasl_plain_password": PASSWORD}
    with kafka.KafkaProducer(**options) as other:
        other.send("t", b"python").get(30)

    async def read():
        more = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
        async with aiokafka.AIOKafkaConsumer("t", **options, **more) as reader:
            return [(await reader.getone()).value for _ in range(3)]

    assert asyncio.run(read()) == [b"c" * 500_000, b"kcat", b"python"]


def scram(exchange, name, password):
    client = scramp.ScramClient(["SCRAM-SHA-256"], name, password)
    client.set_server_first(exchange(client.get_client_first().encode()).decode())
    return exchange(client.get_client_final().encode())


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
@pytest.mark.parametrize(("name", "password"), [("alice", "sésame"), (PASSWORD, PASSWORD)])
def test_a_wrong_password_and_an_unknown_user_look_alike(
    secure, connect, tls, mechanism, name, password
):
    wire, answers = connect(secure, tls=tls), []

    def exchange(token):
        answers.append(wire.ask(apis.SASL_AUTHENTICATE, auth_bytes=token))
        return answers[-1].auth_bytes

    wire.ask(apis.SASL_HANDSHAKE, mechanism=mechanism)
    if mechanism == "PLAIN":
        exchange(f"\0{name}\0{password}".encode())
    else:
        scram(exchange, name, password)
    assert answers[-1].error_code == Code.SASL_AUTHENTICATION_FAILED
    assert answers[-1].error_message == "the user's name or password is wrong"
    assert wire.read() is None


@pytest.mark.parametrize("stage", range(3))
def test_only_api_versions_is_answered_before_sign_in(start, files, connect, stage):
    broker = start(users=files / "users")
    for api in set(apis.APIS.values()) - {
        apis.API_VERSIONS,
        apis.SASL_HANDSHAKE,
        apis.SASL_AUTHENTICATE,
    }:
        wire = connect(broker)
        steps = [
            (apis.API_VERSIONS, {}),
            (apis.SASL_HANDSHAKE, {"mechanism": "SCRAM-SHA-256"}),
            (apis.SASL_AUTHENTICATE, {"auth_bytes": b"n,,n=alice,r=nonce"}),
        ]
        assert not any(wire.ask(step, **values).error_code for step, values in steps[: stage + 1])
        wire.send(api, acks=1)
        assert wire.read() is None


def test_without_tls_there_is_scram_and_no_plain(start, files, connect):
    broker = start(users=files / "users")
    wire = connect(broker)
    refusal = wire.ask(apis.SASL_HANDSHAKE, mechanism="PLAIN")
    assert refusal.error_code == Code.UNSUPPORTED_SASL_MECHANISM
    assert (refusal.mechanisms, wire.read()) == (["SCRAM-SHA-256", "SCRAM-SHA-512"], None)
    wire = connect(broker)
    wire.ask(apis.SASL_HANDSHAKE, 0, mechanism="SCRAM-SHA-256")  # its tokens then come bare
    assert scram(lambda token: wire.write(token) or wire.read(), "alice", PASSWORD)[:2] == b"v="
    assert wire.create().error_code == 0


def test_strangers_get_little_room_and_little_time(start, files, connect, monkeypatch):
    broker = start(users=files / "users", max_connections=2)
    large = connect(broker)
    large.socket.sendall(struct.pack(">i", limits.SIGN_IN_REQUEST_BYTES + 1))
    assert large.read() is None
    first, second, third = (connect(broker) for _ in range(3))
    assert (third.ask(apis.API_VERSIONS).error_code, first.read()) == (0, None)
    monkeypatch.setattr(limits, "SIGN_IN_SECONDS", 0)
    assert second.read() is None


def test_a_client_without_tls_is_closed_and_one_that_stalls_does_not_delay_closing(
    secure, connect, caplog
):
    stalled, plain = connect(secure), connect(secure)
    plain.send(apis.API_VERSIONS)
    assert plain.bytes_until_closed() <= 7  # TLS's alert
    secure.close()
    assert stalled.read() is None


class OnLoopback(socket.socket):
    """A listener that claims the address it was given, but opens no port to other machines."""

    def __init__(self, address, **_):
        super().__init__()
        self._host = address[0]
        self.bind(("127.0.0.1", 0))
        self.listen()

    def getsockname(self):
        return self._host, super().getsockname()[1]


def test_other_machines_need_sign_in_or_permission(start, files, connect, monkeypatch):
    monkeypatch.setattr(socket, "create_server", OnLoopback)
    with pytest.raises(ConfigError, match=r"--users.*--insecure"):
        start(host="0.0.0.0")
    start(host="0.0.0.0", users=files / "users").close()
    with start("memory://", host="0.0.0.0", insecure=True) as broker:
        assert connect(broker).ask(apis.METADATA).brokers[0].host == "127.0.0.1"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tls_key": "key.pem"}, "needs its certificate"),
        ({"tls_cert": "cert.pem"}, "no PEM certificate with its private key"),
        ({"tls_cert": "missing.pem"}, "missing.pem: No such file"),
        ({"users": "missing"}, "missing: No such file"),
    ],
)
def test_unusable_files(start, files, options, cause):
    with pytest.raises(ConfigError, match=cause):
        start(**{name: files / value for name, value in options.items()})


def passwd(monkeypatch, path, name, typed):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    return run(["passwd", str(path), name])


def test_passwd_adds_and_replaces_lines_and_stores_no_password(tmp_path, monkeypatch):
    path = tmp_path / "users"
    assert passwd(monkeypatch, path, "alice", b"first\n") == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text("# the team\n" + path.read_text())
    assert passwd(monkeypatch, path, "bob", b" spaced \r\n") == 0
    assert passwd(monkeypatch, path, "alice", b"second") == 0
    text, users = path.read_text(), Users(path)
    assert [line.split()[0] for line in text.splitlines()] == ["#", "alice", "bob"]
    assert "second" not in text
    tries = [("alice", "first"), ("alice", "second"), ("bob", " spaced "), ("bob", "")]
    assert [users.has_password(*each) for each in tries] == [False, True, True, False]
    for name, typed in ("a b", b"x"), ("#a", b"x"), ("a", b"\n"), ("a", b"\xff"), ("a", b"\x07"):
        assert passwd(monkeypatch, path, name, typed) == 1
    assert path.read_text() == text


@pytest.mark.parametrize(
    "form", ["\ufeff{}\r\n", "\n\n  {}  ", "# users\r{}\r", "{}\t# ours\n"], ids=repr
)
def test_a_users_file_as_editors_save_it(files, tmp_path, form):
    line = (files / "users").read_text().strip().replace(" ", "\t", 1)
    (tmp_path / "users").write_bytes(form.format(line).encode())
    assert Users(tmp_path / "users").has_password("alice", PASSWORD)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data + b"bob hunter2\n", "line 2 is not a name with its SCRAM verifiers"),
        (lambda data: b"bob:hunter2\n", "line 1 is not"),
        (lambda data: data[:-9], "line 1 is not"),
        (lambda data: data * 2, "line 2 has the same user as line 1"),
        (lambda data: data.decode().encode("utf-16"), "not in UTF-8"),
        (lambda data: b"# nobody\n", "has no users"),
    ],
)
def test_a_bad_users_file_is_refused_and_not_quoted(files, tmp_path, change, cause):
    (tmp_path / "users").write_bytes(change((files / "users").read_bytes()))
    with pytest.raises(ConfigError, match=cause) as raised:
        Users(tmp_path / "users")
    assert "hunter2" not in str(raised.value)
