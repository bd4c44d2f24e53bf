"""With the default options, a call that has returned outlives its process."""

import os
import signal

import pytest

import kvlog
from tests.support.logs import contents, numbered
from tests.support.processes import run

DEATHS = {
    "SIGTERM": ("os.kill(os.getpid(), signal.SIGTERM); signal.pause()", -signal.SIGTERM),
    "SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    "_exit": ("os._exit(7)", 7),
}
# Each call has a log of its own, so that a later call cannot store an earlier one's messages.
CALLS = """
    manager, items = LogManager(sys.argv[1]), [b"%d" % n for n in range(20)]
    calls = {
        "large": lambda log, key: log.add(bytes(100_000), key),
        "list": lambda log, key: log.add_many(items, key),
        "generator": lambda log, key: log.add_many((item for item in items), key),
        "delete": lambda log, key: log.delete(key),
        "add": lambda log, key: [log.add(item, key) for item in items],
    }
    logs = {name: manager.open_log(name) for name in calls}

    def write(key):
        for name, call in calls.items():
            call(logs[name], key)
"""
WRITTEN = {
    "large": [bytes(100_000)],
    "list": numbered(20),
    "generator": numbered(20),
    "delete": [None],
    "add": numbered(20),
}
SLOW_ON_NATS = pytest.mark.parametrize(
    "location", ["folder", pytest.param("nats", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture(params=["folder", "nats"])
def location(request, folder):
    return str(folder) if request.param == "folder" else request.getfixturevalue("nats_location")


def stored(location, name="log"):
    with kvlog.LogManager(location) as manager:
        messages = list(manager.open_log(name, create=False).read())
    if os.path.isdir(location):
        assert kvlog.verify(location).damage == ()
    return messages


def check_calls(location, *keys):
    for name, written in WRITTEN.items():
        found = {}
        for message in stored(location, name):
            found.setdefault(message.key, []).append(None if message.deleted else message.content)
        assert found == dict.fromkeys(keys, written), name


@SLOW_ON_NATS
@pytest.mark.parametrize("death", DEATHS)
def test_a_process_dies_after_its_calls(location, death):
    die, status = DEATHS[death]
    run(f"{CALLS}\n    write('main'); {die}", location, status=status)
    check_calls(location, b"main")


def test_a_process_is_killed_after_the_calls_of_its_threads(location):
    code = """
    import threading
    threads = [threading.Thread(target=write, args=[key]) for key in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    run(CALLS + code, location, status=-signal.SIGKILL)
    check_calls(location, b"a", b"b", b"c", b"d")


@SLOW_ON_NATS
@pytest.mark.parametrize("fork_hooks", [True, False])
def test_forked_children_die_after_their_calls(location, fork_hooks):
    code = "\n    write('parent')"
    for death, (die, status) in DEATHS.items():
        code += f"""
    if (pid := os.fork()) == 0:
        write({death!r}); {die}
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == {int(status)}
    """
    run(CALLS + code, location, fork_hooks=fork_hooks)
    check_calls(location, b"parent", *map(str.encode, DEATHS))


@SLOW_ON_NATS
def test_a_pool_that_terminates_its_workers_stores_everything(location):
    code = """
        import multiprocessing
        log = LogManager(sys.argv[1]).open_log("log")

        def add(number):
            log.add(b"%d" % number)

        multiprocessing.set_start_method("fork")  # no other can find a function of `python -c`
        with multiprocessing.Pool(2) as pool:
            pool.map(add, range(500))
    """
    run(code, location)
    assert sorted(contents(stored(location)), key=int) == numbered(500)


def test_a_script_that_fills_its_log_fails_at_the_add_that_is_refused(location):
    code = """
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=64_000)
        for number in range(100):
            log.add(b"%5000d" % number)
            print(number)
    """
    done = run(code, location, status=1)
    assert "LogFullError" in done.stderr
    returned = done.stdout.split()
    assert 0 < len(returned) < 100
    assert list(map(int, contents(stored(location)))) == list(map(int, returned))


@pytest.mark.parametrize("kind", ["list", "iter"])
def test_add_many_raises_the_refusal_of_any_of_its_batches(location, kind):
    code = f"""
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=64_000)
        log.add_many({kind}([b"%100d" % number for number in range(5000)]))
        os._exit(0)
    """
    done = run(code, location, status=1)
    found = list(map(int, contents(stored(location))))
    assert found == list(range(len(found)))
    assert f"is full (add_many had accepted {len(found)} messages)" in done.stderr


def test_add_many_raises_an_early_refusal_although_its_last_batch_is_written(location):
    code = """
        import contextlib
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=64_000)
        log.add(bytes(40_000))

        def items():
            yield bytes(40_000)
            with contextlib.suppress(LogFullError):
                log.flush()
            log.add(b"another caller's")
            yield b"last"

        log.add_many(items())
        os._exit(0)
    """
    assert "is full (add_many had accepted 0 messages)" in run(code, location, status=1).stderr
    assert contents(stored(location)) == [bytes(40_000), b"another caller's"]


def test_an_idle_log_resolves_a_future_that_nobody_waits_for(location):
    code = """
        import threading
        signal.alarm(60)
        log, called = LogManager(sys.argv[1]).open_log("log"), threading.Event()
        polled = log.add(b"0")
        while not polled.done():
            time.sleep(0.001)
        log.add(b"1").add_done_callback(lambda future: future.exception() or called.set())
        called.wait()
        os._exit(polled.result().offset)
    """
    run(code, location)
    assert contents(stored(location)) == numbered(2)
