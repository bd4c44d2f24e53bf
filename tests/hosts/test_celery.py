"""Celery's prefork workers end with os._exit, so they run no atexit handler."""

import pytest

from tests.hosts.checks import APPS, check_replies
from tests.support.processes import run
from tests.support.servers import host
from tests.support.waiting import wait_for

TASKS = 40
WORKER = "-A tasks worker --concurrency 2 --without-gossip --without-mingle --without-heartbeat"


@pytest.mark.parametrize(("verb", "defaults"), [("wait", ""), ("forget", ""), ("forget", "1")])
@pytest.mark.parametrize(("options", "workers"), [("", 1), ("--max-tasks-per-child 5", 8)])
def test_prefork_workers_lose_nothing(
    location, tmp_path, monkeypatch, verb, defaults, options, workers
):
    for name in ("queue", "control", "replies"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("WORK", str(tmp_path))
    monkeypatch.setenv("LOCATION", location)
    monkeypatch.setenv("DEFAULT_OPTIONS", defaults)
    code = f"""
        sys.path.insert(0, sys.argv[1])
        import tasks
        for number in range({TASKS}):
            tasks.add.delay(sys.argv[2], str(number))
    """
    run(code, APPS, verb)
    replies = [tmp_path / "replies" / str(number) for number in range(TASKS)]
    with host("celery", *f"{WORKER} {options}".split(), cwd=APPS):
        wait_for(lambda: all(reply.exists() for reply in replies), 90)
    check_replies(location, [reply.read_text() for reply in replies], workers)
