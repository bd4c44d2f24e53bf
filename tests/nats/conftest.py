import contextlib
import os

import pytest

from kvlog_store.nats.store import NatsStore
from kvlog_store.records import StoredOptions
from tests.support.nats_cluster import NatsCluster


@pytest.fixture
def own_server(nats_program, tmp_path, cleanup):
    """Starts a server, or a cluster, that the test may configure and kill."""

    def start(nodes=1, **settings):
        return cleanup.enter_context(NatsCluster(tmp_path / "nats", nodes, **settings))

    return start


@pytest.fixture
def nodes():
    """For tests that hold on one server and on a cluster, which is much slower."""
    return int(os.environ.get("KVLOG_TEST_NATS_NODES", "1"))


@pytest.fixture
def connect(cleanup):
    def connect(url, read_only=False):
        return cleanup.enter_context(contextlib.closing(NatsStore(url, read_only=read_only)))

    return connect


@pytest.fixture
def open_at(connect, cleanup):
    """Opens the log "log" on a connection of its own."""

    def open_at(url, timeouts=NatsStore.timeouts, **options):
        log = connect(url).open_log("log", StoredOptions(**options), timeouts)
        return cleanup.enter_context(contextlib.closing(log))

    return open_at


@pytest.fixture
def log(nats_location, open_at):
    return open_at(nats_location)
