"""Signing in, and servers that kvlog cannot use."""

import base64
import binascii
import json
import logging
import os
import socket
import subprocess
import threading
import traceback

import nacl.signing
import pytest

from kvlog_store.errors import ConfigError, LogNotFoundError, StoreBusyError, StoreError
from kvlog_store.records import StoredOptions, Timeouts
from tests.nats.verbs import Operator, append, bodies
from tests.support.nats_cluster import free_ports


def works(log):
    append(log, b"a")
    return bodies(log)[-1] == b"a"


def signed_in(url, user):
    return url.replace("://", f"://{user}@")


@pytest.mark.parametrize(
    ("rule", "right", "wrong"),
    [
        ('user: me, password: "hunter2/x"', "me:hunter2%2Fx", "me:hunter2"),
        ("token: hunter2x", "hunter2x", "hunter2"),
    ],
)
def test_passwords_and_tokens_work_and_never_show(own_server, open_at, caplog, rule, right, wrong):
    caplog.set_level(logging.DEBUG)
    server = own_server(config=f"authorization {{ {rule} }}")
    log = open_at(signed_in(server.url, right), Timeouts(write=0.3))
    assert works(log)
    with pytest.raises(ConfigError, match="refused the user") as refused:
        open_at(signed_in(server.url, wrong))
    server.kill()
    with pytest.raises(StoreBusyError) as down:
        append(log, b"b")
    shown = [*traceback.format_exception(refused.value), *traceback.format_exception(down.value)]
    assert "hunter2" not in "".join([*shown, caplog.text, repr(log)])


class Key:
    """An nkey of an operator, an account or a user."""

    def __init__(self, kind):
        self._key = nacl.signing.SigningKey.generate()
        code = (ord(kind) - ord("A")) << 3
        self.public = self._text(bytes([code]) + bytes(self._key.verify_key))
        self.seed = self._text(bytes([18 << 3 | code >> 5, (code & 31) << 3]) + bytes(self._key))

    @staticmethod
    def _text(raw):
        checked = raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        return base64.b32encode(checked).decode().rstrip("=")

    def issue(self, subject, kind, **claims):
        def encode(raw):
            return base64.urlsafe_b64encode(raw).rstrip(b"=")

        body = {"iss": self.public, "sub": subject.public, "iat": 1}
        body["nats"] = {"type": kind, "version": 2, **claims}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encode(self._key.sign(signed).signature)).decode()


def test_a_credentials_file(own_server, open_at, tmp_path):
    operator, system, account, user = map(Key, "OAAU")
    free = {"subs": -1, "data": -1, "payload": -1}
    limits = {**free, "conn": -1, "disk_storage": -1, "streams": -1}
    server = own_server(
        config=f"""
        operator: "{operator.issue(operator, "operator")}"
        system_account: {system.public}
        resolver: MEMORY
        resolver_preload {{
            {system.public}: "{operator.issue(system, "account")}"
            {account.public}: "{operator.issue(account, "account", limits=limits)}"
        }}"""
    )

    def url_with(key):
        lines = ["-----BEGIN NATS USER JWT-----", account.issue(user, "user", **free)]
        lines += ["------END NATS USER JWT------", "", "-----BEGIN USER NKEY SEED-----", key.seed]
        (tmp_path / key.public).write_text("\r\n".join([*lines, "------END USER NKEY SEED------"]))
        return f"{server.url}&creds={tmp_path / key.public}"

    assert works(open_at(url_with(user)))
    with pytest.raises(ConfigError, match="refused the user"):
        open_at(url_with(Key("U")))


@pytest.fixture
def certificate(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    return cert, key


def test_tls_before_the_servers_greeting(own_server, nats_location, open_at, certificate):
    cert, key = certificate
    files = f'cert_file: "{cert}", key_file: "{key}"'
    url = own_server(config=f"tls {{ {files}, handshake_first: true, timeout: 10 }}").url
    assert works(open_at(f"{url}&tls_ca={cert}&tls_handshake_first=true"))
    with pytest.raises(StoreBusyError, match="needs tls_handshake_first=true"):
        open_at(f"{url}&tls_ca={cert}")
    with pytest.raises(ConfigError, match=r"TLS with .* failed.*tls_handshake_first"):
        open_at(f"{nats_location}&tls_handshake_first=true")


def test_tls_with_a_client_certificate(own_server, open_at, certificate):
    cert, key = certificate
    files = f'cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}"'
    server = own_server(config=f"tls {{ {files}, verify: true, timeout: 10 }}")
    assert works(open_at(f"{server.url}&tls_ca={cert}&tls_cert={cert}&tls_key={key}"))
    with pytest.raises(ConfigError, match="certificate verify failed"):
        open_at(server.url)
    # The server may hang up before its complaint has been read.
    with pytest.raises((ConfigError, StoreBusyError), match=r"tls_cert|cannot reach"):
        open_at(f"{server.url}&tls_ca={cert}")


def test_tls_is_never_dropped_in_silence(nats_location, open_at):
    with pytest.raises(ConfigError, match="does not offer"):
        open_at(f"{nats_location}&tls=true")


def test_an_old_server_is_refused_by_name(connect):
    def serve():
        peer, _ = listener.accept()
        with peer, peer.makefile("rb") as lines:
            peer.sendall(b'INFO {"version":"2.9.10","headers":true,"max_payload":1048576}\r\n')
            for line in lines:
                if line == b"PING\r\n":
                    peer.sendall(b"PONG\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        with pytest.raises(ConfigError, match=r"2\.9\.10; kvlog needs 2\.10\.27"):
            connect(f"nats://127.0.0.1:{listener.getsockname()[1]}").log_names()
        server.join()


def test_a_server_that_was_never_reached_is_not_waited_for(own_server, connect):
    server = own_server()
    server.kill()
    store = connect(server.url)
    with pytest.raises(StoreBusyError, match=f"cannot reach {server.plain_url}"):
        store.log_names()
    server.start()
    assert store.log_names() == []


def test_one_living_server_is_enough(nats_server, open_at):
    dead = ",".join(f"127.0.0.1:{port}" for port in free_ports(3))
    assert works(open_at(nats_server.url_with(prefix="one-living").replace("?", f",{dead}?")))


def test_a_server_without_jetstream(own_server, open_at):
    with pytest.raises(ConfigError, match="JetStream"):
        open_at(own_server(jetstream=None).url)


def test_a_missing_permission_is_named(own_server, open_at):
    user = 'user: me, password: pw, permissions { publish { deny: "kvlog.*.lane.*" } }'
    server = own_server(config=f"authorization {{ users: [{{ {user} }}] }}")
    log = open_at(signed_in(server.url, "me:pw"), Timeouts(write=0.5))
    with pytest.raises(ConfigError, match=r"permissions violation for publish to .kvlog\."):
        append(log, b"a")


def test_the_permissions_in_the_manual_are_enough(own_server, open_at):
    allowed = 'publish: ["kvlog.>", "$JS.API.>", "_INBOX.>"], subscribe: ["kvlog.>", "_INBOX.>"]'
    user = f"user: me, password: pw, permissions {{ {allowed} }}"
    server = own_server(config=f"authorization {{ users: [{{ {user} }}] }}")
    assert works(open_at(signed_in(server.url, "me:pw")))


@pytest.mark.parametrize(
    "config",
    [
        "max_payload: 65536",
        "accounts { A { jetstream: enabled, limits { max_payload: 65536 }, users: [{user: me}] } }"
        "\nno_auth_user: me",
    ],
    ids=["server", "account"],
)
def test_a_small_max_payload_is_respected(own_server, open_at, config):
    log, body = open_at(own_server(config=config).url), os.urandom(300_000)
    append(log, body)
    assert bodies(log) == [body]


def test_a_full_server_says_so_and_keeps_what_it_confirmed(own_server, open_at):
    log = open_at(own_server(jetstream="max_file_store: 1MB").url)
    confirmed = []

    def fill():
        for _ in range(100):
            append(log, body := os.urandom(100_000))
            confirmed.append(body)

    with pytest.raises(StoreError, match="insufficient resources"):
        fill()
    assert bodies(log) == confirmed != []


def test_a_log_that_the_server_cannot_hold_leaves_nothing(nats_location, open_at):
    with pytest.raises(ConfigError, match="5 replicas"):
        open_at(f"{nats_location}&replicas=5", partitions=2)
    assert [name for name in Operator(nats_location).stream_names() if "_logs" not in name] == []
    assert open_at(nats_location, partitions=3).options() == StoredOptions(partitions=3)


def test_looking_creates_nothing(nats_location, connect):
    store = connect(nats_location, read_only=True)
    with pytest.raises(LogNotFoundError, match="it has no logs"):
        store.open_log("log", None, store.timeouts)
    assert Operator(nats_location).stream_names() == []
