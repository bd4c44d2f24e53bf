from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytest.register_assert_rewrite("tests.hosts.checks")


def pytest_ignore_collect(config):
    """These tests need what `make hosts` installs, so they run only when they are named."""
    named = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    return None if any(path.is_relative_to(HERE) for path in named) else True


@pytest.fixture(params=["folder", "nats"])
def location(request, folder):
    """An empty location on each back end that processes can share."""
    return str(folder) if request.param == "folder" else request.getfixturevalue("nats_location")
