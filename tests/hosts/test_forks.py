"""Forks beside other writers, with Python's hooks and, as in uWSGI, without them."""

import contextlib
import textwrap

import pytest

from kvlog import ConfigError, LogManager
from tests.hosts.checks import stored
from tests.support.forks import FORKS
from tests.support.processes import PRELUDE, run, running, start_together


@pytest.fixture(params=FORKS)
def forking(request):
    """Turns code into code that starts afresh, and forks in each way."""

    def forking(code):
        script = FORKS[request.param] + PRELUDE + textwrap.dedent(code)
        return f"os.execv(sys.executable, [sys.executable, '-c', {script!r}, *sys.argv[1:]])"

    return forking


def test_a_child_that_just_exits_leaves_its_parents_locks(folder, forking):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"a").result()
        if (pid := os.fork()) == 0:
            sys.exit()
        print(os.waitpid(pid, 0)[1], flush=True)
        input()
    """
    with running(forking(code), folder) as parent, LogManager(folder) as manager:
        assert parent.stdout.readline() == "0\n"
        with pytest.raises(ConfigError, match="open elsewhere"):
            manager.delete_log("log")


def test_a_parent_and_its_children_write_one_lane(location, forking):
    code = """
        log = LogManager(sys.argv[1]).open_log("log", send_delay=600)
        log.add(b"confirmed").result()
        log.add(b"buffered")
        children = []
        for writer in range(3):
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                break
            children.append(pid)
        else:
            writer = 3
        for number in range(100):
            log.add(b"%d" % number, str(writer)).result()
        log.add(b"100", str(writer))
        if writer == 3:
            assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    """
    run(forking(code), location)
    messages = stored(location)
    assert [m.content for m in messages if m.key is None] == [b"confirmed", b"buffered"]
    for writer in range(4):
        assert [int(m.content) for m in messages if m.key == b"%d" % writer] == list(range(101))
    assert len({(m.sender_id, m.id) for m in messages}) == len(messages)
    assert len({m.sender_id for m in messages}) == 4


def test_three_writers_of_which_one_keeps_forking(folder):
    code = """
        import threading
        log = LogManager(sys.argv[1]).open_log("log", send_delay=0)
        print("ready", flush=True)
        input()
        def write():
            for number in range(600):
                log.add(b"%-20000d" % number, sys.argv[2])
        writing = threading.Thread(target=write)
        writing.start()
        while sys.argv[2] == "0" and writing.is_alive():
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
    """
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(running(code, folder, n)) for n in range(3)]
        start_together(writers)
        assert [writer.wait(100) for writer in writers] == [0, 0, 0]
    messages = stored(folder)
    for writer in range(3):
        assert [int(m.content) for m in messages if m.key == b"%d" % writer] == list(range(600))
