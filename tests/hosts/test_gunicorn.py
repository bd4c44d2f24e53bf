import pytest

from tests.hosts.checks import check_replies, serve_requests

GUNICORN = "wsgi:application --bind 127.0.0.1:{port} --workers 2 --no-control-socket"
LOADINGS = pytest.mark.parametrize("loading", ["", "--preload"], ids=["in workers", "preload"])
WORKERS = pytest.mark.parametrize("worker", ["sync", "gthread --threads 4", "gevent"])


@LOADINGS
@WORKERS
def test_each_confirmed_add_is_stored(location, loading, worker):
    options = f"{GUNICORN} {loading} --worker-class {worker}"
    replies = serve_requests("gunicorn", options, "wait", location, ADD_AT_IMPORT=1)
    contents = check_replies(location, replies)
    assert len(contents) == len(replies) + (2 if loading else 4)


@LOADINGS
@WORKERS
def test_a_worker_that_is_stopped_stores_what_nobody_waited_for(location, loading, worker):
    options = f"{GUNICORN} {loading} --worker-class {worker}"
    check_replies(location, serve_requests("gunicorn", options, "forget", location))


@LOADINGS
def test_so_does_a_worker_that_is_replaced(location, loading):
    options = f"{GUNICORN} {loading} --max-requests 60"
    check_replies(location, serve_requests("gunicorn", options, "forget", location), workers=5)


@WORKERS
def test_the_default_options_work_in_forked_workers(location, worker):
    options = f"{GUNICORN} --preload --worker-class {worker}"
    replies = serve_requests(
        "gunicorn", options, "forget", location, ADD_AT_IMPORT=1, DEFAULT_OPTIONS=1
    )
    assert len(check_replies(location, replies)) == len(replies) + 2
