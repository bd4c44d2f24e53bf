"""The event loop's thread among forks, exits and frozen clocks."""

import asyncio
import concurrent.futures
import subprocess
import sys
import textwrap
import threading

import freezegun
import pytest

from kvlog import LogClosedError, LogManager, StoreError
from kvlog_store.nats.connection import Connection
from tests.support.logs import contents, drained
from tests.support.processes import run, running
from tests.support.waiting import wait_for


def stored(location):
    with LogManager(location) as manager:
        return contents(manager.open_log("log", create=False).read())


@pytest.mark.parametrize("fork_hooks", [True, False])
def test_a_child_and_its_parent_both_go_on(nats_location, fork_hooks):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"before").result()
        if (child := os.fork()) == 0:
            log.add(b"child")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        log.add(b"parent").result()
    """
    assert run(code, nats_location, fork_hooks=fork_hooks).stderr == ""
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


def test_a_child_of_a_fork_without_hooks_has_its_own_connection(nats_location):
    code = """
        from kvlog_store.nats.store import NatsStore
        from kvlog_store.records import StoredOptions
        from tests.nats.verbs import append, bodies
        store = NatsStore(sys.argv[1])
        inherited = store.open_log("log", StoredOptions(), store.timeouts)
        append(inherited, b"before")
        if (child := os.fork()) == 0:
            try:
                append(inherited, b"never")
            except StoreError:
                store.after_fork()
                append(store.open_log("log", None, store.timeouts), b"child")
                store.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        append(inherited, b"parent")
        print(*bodies(inherited))
    """
    assert run(code, nats_location, fork_hooks=False).stdout == "b'before' b'child' b'parent'\n"


def test_uwsgis_master_has_no_thread_and_reconnects_in_its_next_call(own_server):
    server = own_server()
    code = """
        import threading, types
        sys.modules["uwsgi"] = types.SimpleNamespace(masterpid=os.getpid)
        with LogManager(sys.argv[1]) as closed_here:
            closed_here.open_log("other")
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"a").result()
        print(len(sys._current_frames()), flush=True)
        sys.stdin.readline()
        log.add(b"b").result()
        thread = threading.Thread(target=lambda: log.add(b"c").result())
        thread.start()
        thread.join()
        log.add(b"d").result()
    """
    with running(code, server.url.replace("127.0.0.1", "localhost")) as master:
        assert master.stdout.readline() == "1\n"
        wait_for(lambda: server.connections() == 1)
        server.kill()
        server.start()
        master.stdin.close()
        assert master.wait(60) == 0
    assert stored(server.url) == [b"a", b"b", b"c", b"d"]


def test_interrupts_at_any_moment_leave_the_connection_usable(nats_location):
    code = """
        import gc, random
        from kvlog_store.nats.store import NatsStore
        from kvlog_store.records import StoredOptions
        store = NatsStore(sys.argv[1])
        log = store.open_log("log", StoredOptions(), store.timeouts)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(1)
        gc.disable()  # a collection may run any callback in this thread, and swallow the interrupt
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.001))
                for _ in range(1000):
                    log.lane_info(0)
                sys.exit("the interrupt was swallowed")
            except KeyboardInterrupt:
                pass
        print(log.lane_info(0).end)
        store.close()
    """
    assert run(code, nats_location).stdout == "0\n"


def test_a_signal_to_another_thread_reaches_a_waiting_call(own_server):
    server = own_server()
    code = """
        import threading
        manager = LogManager(sys.argv[1])
        print(manager.log_names(), flush=True)
        sys.stdin.readline()
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
        manager.log_names()
    """
    with running(code, server.url) as program:
        program.stdout.readline()
        server.pause(0)
        print(file=program.stdin, flush=True)
        assert program.wait(20) == 7  # the call itself would take 30 s


def under_gevent(code, *args):
    pytest.importorskip("gevent")
    start = "from gevent import monkey; monkey.patch_all()\nimport os, sys\nfrom kvlog import *\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code), *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_several_managers_work_under_gevent_and_beside_asyncio(nats_location):
    code = """
        import asyncio, gevent

        def use(name):
            with LogManager(sys.argv[1]) as manager:
                log = manager.open_log(name)
                for n in range(20):
                    log.add(b"a").result()
                    assert asyncio._get_running_loop() is expected
                return len(list(log.read()))

        async def inside_a_loop():
            global expected
            expected = asyncio.get_running_loop()
            return use("d")

        expected = None
        first = LogManager(sys.argv[1]).open_log("first")
        print([job.get() for job in [gevent.spawn(use, name) for name in "abc"]])
        print(asyncio.run(inside_a_loop()), first.add(b"a").result().content)
    """
    by_name = nats_location.replace("127.0.0.1", "localhost")
    assert under_gevent(code, by_name) == "[20, 20, 20]\n20 b'a'\n"


def test_a_childs_copy_of_the_loop_stays_still_under_gevent(own_server):
    code = """
        import time
        from kvlog_store.nats.connection import Connection
        log = LogManager(sys.argv[1]).open_log("log")
        if (child := os.fork()) == 0:
            Connection.request = lambda *_: os._exit(1)
            time.sleep(1.5)  # long enough for the parent's refresher
            os._exit(0)
        print(os.waitpid(child, 0)[1], log.add(b"a").result().content)
    """
    assert under_gevent(code, own_server().url) == "0 b'a'\n"


def test_an_interrupt_in_the_loops_greenlet_reaches_the_main_one():
    code = """
        import asyncio, signal, time
        from kvlog_store.nats.loop import LoopThread

        async def interrupt_soon():
            asyncio.get_running_loop().call_later(0.01, signal.raise_signal, signal.SIGINT)

        thread = LoopThread()
        try:
            thread.run(interrupt_soon())
            time.sleep(30)
        except KeyboardInterrupt:
            print(thread.run(asyncio.sleep(0, "interrupted")))
    """
    assert under_gevent(code) == "interrupted\n"


def test_a_loop_that_dies_is_an_error_and_not_a_hang(nats_location):
    code = """
        import selectors
        manager = LogManager(sys.argv[1])
        manager.log_names()
        selectors.PollSelector.select = lambda *_: 1 / 0
        for _ in range(2):
            try:
                manager.log_names()
            except StoreError as error:
                print(error)
    """
    assert run(code, nats_location).stdout.count("has ended: ZeroDivisionError") == 2


@pytest.mark.parametrize(
    "call",
    [lambda log: list(log.read()), lambda log: log.get("k"), lambda log: log.status()],
    ids=["read", "get", "status"],
)
def test_a_call_that_close_overtakes_says_that_the_log_is_closed(nats_location, monkeypatch, call):
    asking = threading.Event()

    async def unanswered(*_, **__):
        monkeypatch.undo()
        asking.set()
        await asyncio.Event().wait()

    with LogManager(nats_location) as manager:
        manager.open_log("log").add(b"v", "k")
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        LogManager(nats_location, read_only=True) as manager,
    ):
        log = manager.open_log("log")
        monkeypatch.setattr(Connection, "request", unanswered)
        outcome = pool.submit(call, log)
        assert asking.wait(30)
    assert isinstance(outcome.exception(), LogClosedError)
    assert isinstance(outcome.exception(), StoreError)
