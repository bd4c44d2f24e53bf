"""uWSGI loads the application once, and forks its workers in C, without Python's hooks."""

import signal
import sys

import pytest

from tests.hosts.checks import check_replies, serve_requests

UWSGI = (
    "--master --processes 2 --http-socket 127.0.0.1:{port} --module wsgi --need-app "
    "--disable-logging"
)
MAX_REQUESTS = 60


def serve(options, verb, location, **variables):
    # SIGHUP is uWSGI's graceful reload, and --exit-on-reload makes that its graceful stop.
    options = f"{UWSGI} --exit-on-reload {options}"
    settings = {"stop": signal.SIGHUP, "UWSGI_VIRTUALENV": sys.prefix, **variables}
    return serve_requests("uwsgi", options, verb, location, **settings)


def serve_replacing_workers(verb, location, **variables):
    options = f"--max-requests {MAX_REQUESTS} --min-worker-lifetime 0 --forkbomb-delay 0"
    return serve(options, verb, location, max_requests=MAX_REQUESTS, **variables)


@pytest.mark.parametrize(
    "options", ["", "--threads 4", "--lazy-apps", "--py-call-uwsgi-fork-hooks"]
)
def test_each_confirmed_add_is_stored(location, options):
    check_replies(location, serve(options, "wait", location))


def test_workers_of_a_master_that_has_written_repeat_none_of_its_messages(location):
    replies = serve("", "wait", location, ADD_AT_IMPORT=1)
    assert len(check_replies(location, replies)) == len(replies) + 2


@pytest.mark.parametrize("verb", ["wait", "forget"])
def test_workers_that_are_replaced_lose_nothing(location, verb):
    check_replies(location, serve_replacing_workers(verb, location, ADD_AT_IMPORT=1), workers=5)


def test_a_worker_that_is_told_to_stop_during_its_exit_loses_nothing(location):
    check_replies(location, serve_replacing_workers("hang-up", location), workers=5)


@pytest.mark.parametrize("options", ["", "--threads 4"])
def test_a_worker_that_is_stopped_stores_what_nobody_waited_for(location, options):
    check_replies(location, serve(options, "forget", location))


def test_by_default_workers_that_are_killed_lose_nothing(location):
    # On SIGINT the master ends its workers at once, and these then run no exit handler.
    settings = {"stop": signal.SIGINT, "ADD_AT_IMPORT": 1, "DEFAULT_OPTIONS": 1}
    replies = serve("--skip-atexit", "forget", location, **settings)
    assert len(check_replies(location, replies)) == len(replies) + 2


@pytest.mark.parametrize("defaults", ["", "1"], ids=["buffered", "default options"])
def test_the_master_has_no_other_thread(location, defaults):
    # A worker hangs for ever if such a thread has the interpreter's lock at the fork.
    assert set(serve("", "threads", location, ADD_AT_IMPORT=1, DEFAULT_OPTIONS=defaults)) == {"1"}
