from pathlib import Path

import pytest

HANG_SECONDS = 1800


def pytest_collection_modifyitems(items):
    """These tests do a fixed amount of work, which takes a busy machine many times as long."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(HANG_SECONDS))
