import pytest

from tests.support.damage import Victim


@pytest.fixture
def victim(folder):
    return Victim(folder)
