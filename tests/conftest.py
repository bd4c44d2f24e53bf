import contextlib
import os
import pathlib
import signal
import tempfile
import uuid

import hypothesis
import pytest

import kvlog
from tests.support import reaper
from tests.support.nats_cluster import NO_SERVER, NatsCluster, find_server

reaper.start()
hypothesis.settings.register_profile("kvlog", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("kvlog")
# A script's background job starts with SIGINT ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def nats_program():
    if find_server() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_SERVER)


@pytest.fixture(scope="session")
def nats_server(nats_program, tmp_path_factory):
    """One for each test process. KVLOG_TEST_NATS_NODES=3 makes it a cluster, which is slower."""
    nodes = int(os.environ.get("KVLOG_TEST_NATS_NODES", "1"))
    with NatsCluster(tmp_path_factory.mktemp("nats"), nodes) as server:
        yield server


@pytest.fixture
def nats_location(nats_server):
    """The lease is short, so that a killed reader's lanes move soon."""
    return nats_server.url_with(prefix=uuid.uuid4().hex, lease=2)


@pytest.fixture(params=["folder", "memory", "nats"])
def location(request, tmp_path):
    """An empty location on each back end. Several managers may open it."""
    if request.param == "folder":
        return str(tmp_path / "data")
    if request.param == "nats":
        return request.getfixturevalue("nats_location")
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def reachable():
    """A folder that other users can get into, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o755)
        yield pathlib.Path(path)


@pytest.fixture
def manager(location):
    """What a test leaves in a folder is verified when it ends."""
    with kvlog.LogManager(location) as manager:
        yield manager
    if os.path.isdir(location):
        assert kvlog.verify(location).damage == ()


@pytest.fixture
def log(manager):
    return manager.open_log("log")
