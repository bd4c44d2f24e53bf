"""Who gets in on the loopback when there is no users file."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from kvlog.kafka import peers
from kvlog.kafka.protocol import apis
from tests.kafka.wire import batch, encode
from tests.support.waiting import wait_for

AS_STRANGER = """
import os, socket, sys
import encodings.idna
os.setgroups([]), os.setgid(54321), os.setuid(54321)
request = bytes.fromhex(sys.argv[2])
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock:
    try:
        sock.sendall(len(request).to_bytes(4) + request)
        print(len(sock.recv(4)) if sys.argv[3] == "waits" else 0)
    except ConnectionError:
        print(0)
"""
PRODUCE = encode(
    apis.PRODUCE,
    8,
    acks=1,
    topic_data=[{"name": "t", "partition_data": [{"records": batch(b"v")}]}],
)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")


@pytest.fixture(params=["kernel", "search"], autouse=True)
def way(request, monkeypatch):
    if request.param == "search":
        monkeypatch.setattr(peers, "kernel_tells", lambda _: False)


def is_answered(port, manner="waits"):
    command = [sys.executable, "-c", AS_STRANGER, str(port), PRODUCE.hex(), manner]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=30).stdout) > 0


def port_of(broker):
    return int(broker.bootstrap_servers.rpartition(":")[2])


@as_root
@pytest.mark.parametrize("manner", ["waits", "leaves"])
def test_another_user_is_refused(broker, wire, caplog, manner):
    assert not is_answered(port_of(broker), manner)
    wait_for(lambda: "refused a client that is another user's" in caplog.text)
    assert wire.values() == []


@as_root
def test_insecure_lets_another_user_in(start, connect):
    wire = connect(broker := start(insecure=True))
    wire.create()
    assert (is_answered(port_of(broker)), wire.values()) == (True, [b"v"])


@as_root
def test_a_socket_that_was_closed_before_the_check_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        is_answered(listener.getsockname()[1], "leaves")
        with listener.accept()[0] as sock:
            assert [peers.is_own_by_kernel(sock), peers.is_own_by_search(sock)] == [False, False]


@pytest.mark.parametrize(("host", "address"), [("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")])
def test_its_own_user_gets_in_by_ipv6(start, host, address):
    """Java connects to an IPv4 address in the second way."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6")
    sock = socket.create_connection((address, port_of(start(host=host))), 30)
    with contextlib.closing(sock):
        sock.sendall(len(PRODUCE).to_bytes(4) + PRODUCE)
        assert sock.recv(4)
