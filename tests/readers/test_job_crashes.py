"""Jobs in processes that are killed, fork or exit."""

import collections

import pytest

from kvlog import LogManager
from tests.support.jobs import add_keyed, dead, lanes
from tests.support.logs import drained, numbered
from tests.support.processes import run, running
from tests.support.stores import store_of
from tests.support.waiting import wait_for

OPEN = """
        log = (manager := LogManager(sys.argv[1])).open_log("log")
        marker = ReadMarker.from_identifier_or_start("m")
"""
POISONED = {
    "threads": f"""{OPEN}
        def read(message):
            time.sleep(0.002)
            if message.content == b"13":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.002)
            os.write(1, message.content + b" ")

        options = {{"order": "key", "concurrency": 8, "max_attempts": 1}}
        log.register_reader(marker, read, **options).wait_until_caught_up()
        manager.close()
    """,
    "asyncio": """
        import asyncio, kvlog

        async def read(message):
            await asyncio.sleep(0.002)
            if message.content == b"13":
                os.kill(os.getpid(), signal.SIGKILL)
            await asyncio.sleep(0.002)
            os.write(1, message.content + b" ")

        async def main():
            async with kvlog.aio.LogManager(sys.argv[1]) as manager:
                log = await manager.open_log("log")
                marker = ReadMarker.from_identifier_or_start("m")
                options = {"order": "none", "concurrency": 8, "max_attempts": 1}
                await (await log.register_reader(marker, read, **options)).wait_until_caught_up()

        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("kind", ["threads", "asyncio"])
def test_a_job_that_kills_its_process_is_the_only_one_set_aside(folder, kind):
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2)
        for content in numbered(60):
            log.add(content, content[-1:])
        log.flush()
        statuses, handled = [], set()
        while 0 not in statuses:
            assert len(statuses) < 6
            with running(POISONED[kind], folder) as worker:
                handled.update(worker.stdout.read().split())
                statuses.append(worker.wait())
        assert handled == set(map(str, range(60))) - {"13"}
        [letter] = dead(manager)
        assert (letter.content, letter.headers["kvlog.attempts"]) == (b"13", "1")
        assert "the process ended" in letter.headers["kvlog.error"]


def test_after_one_kill_the_unfinished_jobs_come_again_side_by_side(folder):
    code = f"""{OPEN}
        import threading
        together = threading.Barrier(2)

        def read(message):
            if message.content in (b"b1", b"c1"):
                together.wait() if sys.argv[2] == "again" else time.sleep(3600)
            os.write(1, message.content + b"\\n")

        options = {{"order": "key", "concurrency": 3, "max_attempts": 1}}
        log.register_reader(marker, read, **options).wait_until_caught_up(30)
    """
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        add_keyed(log, b"a1", b"b1", b"c1", b"b2", b"a2", b"c2", b"a3")
        with running(code, folder, "first") as worker:
            assert [worker.stdout.readline() for _ in range(3)] == ["a1\n", "a2\n", "a3\n"]
            wait_for(lambda: lanes(log)[0].lag == 4)
        by_key = collections.defaultdict(str)
        for key, number in run(code, folder, "again").stdout.split():
            by_key[key] += number
        assert by_key == {"b": "12", "c": "12"}
        assert manager.log_names() == ["log"]
        assert not store_of(log).markers.load("m")[0].progress.recovering


@pytest.mark.parametrize("fork_hooks", [True, False])
def test_a_child_of_a_job_runs_no_other_job(folder, fork_hooks):
    code = f"""{OPEN}
        import warnings
        warnings.simplefilter("ignore")
        parent = os.getpid()

        def read(message):
            os.write(1, b"%s%s " % (b"" if os.getpid() == parent else b"child-", message.content))
            if message.content == b"1" and (child := os.fork()):
                os.waitpid(child, 0)

        log.add_many(b"%d" % n for n in range(20))
        log.register_reader(marker, read, order="none", concurrency=4).wait_until_caught_up(30)
    """
    out = run(code, folder, fork_hooks=fork_hooks).stdout
    assert sorted(out.encode().split()) == sorted(numbered(20))


def test_an_exit_waits_for_running_jobs_and_keeps_the_others(folder):
    code = f"""{OPEN}
        import threading
        together = threading.Barrier(3)
        log.add_many(b"%d" % n for n in range(5))

        def read(message):
            together.wait()
            while not subscription._coordinator.stopping:
                time.sleep(0.002)

        subscription = log.register_reader(marker, read, order="none", concurrency=2)
        together.wait()
    """
    run(code, folder)
    with LogManager(folder) as manager:
        assert drained(manager.open_log("log")) == numbered(3, 2)
