import contextlib
import logging
import os
import shutil
import ssl
import subprocess

import pytest
import trustme

import kvlog
from kvlog.kafka import Broker
from kvlog.kafka.users import set_password
from tests.kafka.wire import PASSWORD, Wire


@pytest.fixture
def start(folder, cleanup, caplog):
    """Starts brokers. None may log a fault of its own, or leave damage in the folder."""
    yield lambda location=folder, **options: cleanup.enter_context(Broker(location, **options))
    cleanup.close()
    faults = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not [each for each in faults if each.exc_info and each.name in ("kvlog", "asyncio")]
    if any(folder.glob("*.kvlog")) and not (folder / "damaged on purpose").exists():
        assert kvlog.verify(folder).damage == ()


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture
def connect(cleanup):
    def connect(server, **options):
        address = getattr(server, "bootstrap_servers", None) or server.address
        return cleanup.enter_context(contextlib.closing(Wire(address, **options)))

    return connect


@pytest.fixture
def wire(broker, connect):
    """A connection to a broker that has the topic `t`, of two partitions."""
    wire = connect(broker)
    assert wire.create("t", 2).error_code == 0
    return wire


@pytest.fixture
def embedded(folder, cleanup):
    """A manager beside the broker."""
    return cleanup.enter_context(kvlog.LogManager(folder))


@pytest.fixture
def kcat():
    if shutil.which("kcat") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("kcat is not installed")

    def kcat(broker, *arguments, input=""):
        command = ["kcat", "-b", broker.bootstrap_servers, *map(str, arguments)]
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return kcat


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    set_password(str(folder / "users"), "alice", PASSWORD)
    return folder


@pytest.fixture
def tls(files):
    return ssl.create_default_context(cafile=files / "ca.pem")
