import pytest


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


@pytest.fixture(params=["folder", "nats"])
def shared(request, backup):
    """A destination that processes can share."""
    return backup if request.param == "folder" else request.getfixturevalue("nats_location")
