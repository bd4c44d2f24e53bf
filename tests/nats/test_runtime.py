"""The event loop's thread among forks, exits and frozen clocks."""

import threading

import freezegun
import pytest

from kvlog import LogManager, StoreError
from tests.support.logs import contents, drained
from tests.support.processes import run, running
from tests.support.waiting import wait_for


def stored(location):
    with LogManager(location) as manager:
        return contents(manager.open_log("log", create=False).read())


def test_a_child_and_its_parent_both_go_on(nats_location):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"before").result()
        if (child := os.fork()) == 0:
            log.add(b"child")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        log.add(b"parent").result()
    """
    assert run(code, nats_location).stderr == ""
    assert stored(nats_location) == [b"before", b"child", b"parent"]


def test_a_child_does_not_keep_its_dead_parents_connection(own_server):
    server = own_server()
    code = """
        LogManager(sys.argv[1]).open_log("log")
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with running(code, server.url) as parent:
        assert parent.stdout.readline() == "forked\n"
        assert server.connections() == 1
        parent.kill()
        wait_for(lambda: server.connections() == 0)


def test_the_last_flush_can_reconnect_by_name(own_server):
    server = own_server()
    code = """
        log = LogManager(sys.argv[1]).open_log("log", send_delay=60)
        log.add(b"at exit")
        print("added", flush=True)
        sys.stdin.read()
    """
    with running(code, server.url.replace("127.0.0.1", "localhost")) as program:
        program.stdout.readline()
        server.kill()
        program.stdin.close()
        server.start()
        assert program.wait(60) == 0
    assert stored(server.url) == [b"at exit"]


def test_a_frozen_clock_stops_no_timeout(own_server):
    server = own_server()
    with freezegun.freeze_time("2020-02-02"), LogManager(server.url) as manager:
        log = manager.open_log("log", max_write_time=0.3, max_read_time=0.3)
        assert log.add(b"a").result().timestamp.year == 2020
        assert drained(log) == [b"a"]
        server.pause(0)
        with pytest.raises(StoreError, match="no answer"):
            log.add(b"b").result()
        server.resume(0)


def test_closing_leaves_no_thread_or_connection(own_server):
    server, before = own_server(), set(threading.enumerate())
    with LogManager(server.url) as manager:
        manager.open_log("log").add(b"a")
    assert set(threading.enumerate()) <= before
    wait_for(lambda: server.connections() == 0)
