import uuid

import hypothesis
import pytest

hypothesis.settings.register_profile("kvlog", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("kvlog")


@pytest.fixture(params=["folder", "memory"])
def location(request, tmp_path):
    """An empty location on each back end. Several managers may open it."""
    if request.param == "folder":
        return str(tmp_path / "data")
    return f"memory://{uuid.uuid4().hex}"
