import pytest

from tests.hosts.checks import check_replies, serve_requests

UVICORN = (
    "asgi:application --port {port} --workers 2 --no-access-log --timeout-worker-healthcheck 60"
)


@pytest.mark.parametrize("verb", ["wait", "forget"])
def test_workers_lose_nothing(location, verb):
    check_replies(location, serve_requests("uvicorn", UVICORN, verb, location))


def test_by_default_a_shutdown_needs_no_lifespan_hook(location, tmp_path):
    # A shutdown takes longer than a short buffer holds a request's message, but a task goes on.
    options, beats = f"{UVICORN} --lifespan off", tmp_path / "beats"
    replies = serve_requests("uvicorn", options, "forget", location, DEFAULT_OPTIONS=1, BEATS=beats)
    assert set(beats.read_text().split()) - check_replies(location, replies) == set()
