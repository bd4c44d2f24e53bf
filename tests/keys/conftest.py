import uuid

import pytest

import kvlog
from kvlog.keys import index_state, terms
from kvlog.keys.compactor import Compactor


@pytest.fixture(params=["folder", "memory"])
def local(request, tmp_path):
    """A location that can compact and erase."""
    location = str(tmp_path / "data") if request.param == "folder" else f"memory://{uuid.uuid4()}"
    yield location
    if request.param == "folder":
        [verified] = kvlog.verify(location, "log").logs
        assert (verified.damage, verified.notes) == ((), ())


@pytest.fixture
def no_background(monkeypatch):
    monkeypatch.setattr(Compactor, "look", lambda self: None)


@pytest.fixture
def small_runs(monkeypatch):
    """A few frames are enough for a run of the index."""
    monkeypatch.setattr(index_state, "FRAME_COST", 700)


@pytest.fixture
def colliding(monkeypatch):
    """All keys share two hashes."""
    monkeypatch.setattr(terms, "hash_bytes", lambda data: (sum(data) % 2) << 63)
