"""Many processes, forks, exits and signals."""

import contextlib
import os
import signal

import pytest

import kvlog
from kvlog import LogManager
from tests.support.logs import contents, drained, numbered
from tests.support.processes import PRELUDE, run, running, start_together


def stored(folder):
    assert kvlog.verify(folder).ok
    with LogManager(folder) as manager:
        return list(manager.open_log("log", create=False).read())


def test_processes_create_and_fill_one_log_at_once(folder):
    code = """
        print("ready", flush=True)
        input()
        log = LogManager(sys.argv[1]).open_log("log", partitions=2, timeslice=0.02)
        for n in range(1000):
            future = log.add(b"%d" % n, sys.argv[2])
            if n % 10 == 0:
                future.result()
    """
    with contextlib.ExitStack() as stack:
        producers = [stack.enter_context(running(code, folder, n)) for n in range(5)]
        start_together(producers)
        assert [producer.wait() for producer in producers] == [0] * 5
    messages = stored(folder)
    for n in range(5):
        assert contents(m for m in messages if m.key == b"%d" % n) == numbered(1000)


def test_an_exit_without_close_stores_everything(folder):
    code = """
        import atexit, threading
        atexit.register(lambda: log.add(b"atexit"))
        log = LogManager(sys.argv[1]).open_log("log", send_delay=600)
        log.add(b"main")
        main = threading.main_thread()
        threading.Thread(target=lambda: (main.join(), log.add(b"thread"))).start()
        raise KeyError
    """
    run(code, folder, status=1)
    assert contents(stored(folder)) == [b"main", b"thread", b"atexit"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
@pytest.mark.parametrize("handled", [False, True], ids=["no handler", "a handler"])
def test_a_request_to_stop_waits_for_an_exit_that_is_under_way(folder, stop, handled):
    code = f"""
        if {handled}:
            signal.signal(signal.{stop.name}, lambda *_: os._exit(7))
        manager, once = LogManager(sys.argv[1]), [signal.{stop.name}]
        for name in "a", "b":
            future = manager.open_log(name, send_delay=600).add(name.encode())
            future.add_done_callback(lambda _: once and os.kill(os.getpid(), once.pop()))
    """
    run(code, folder, status=7 if handled else -stop)
    with LogManager(folder) as manager:
        assert [contents(manager.open_log(name).read()) for name in "ab"] == [[b"a"], [b"b"]]


def test_an_exit_without_close_saves_markers(folder):
    code = """
        import threading
        log, last = LogManager(sys.argv[1]).open_log("log"), threading.Event()
        log.register_reader(ReadMarker.from_identifier_or_start("m"), lambda m: last.set())
        log.add(b"a")
        last.wait()
    """
    run(code, folder)
    with LogManager(folder) as manager:
        assert drained(manager.open_log("log")) == []


def test_an_exit_waits_for_a_done_callback(folder):
    code = """
        import atexit, threading, time
        log = LogManager(sys.argv[1]).open_log("log", send_delay=600)
        called, exiting = threading.Event(), threading.Event()
        atexit.register(exiting.set)

        def slowly(_):
            called.set()
            exiting.wait()
            time.sleep(0.2)
            print("finished")

        future = log.add(b"a")
        future.add_done_callback(slowly)
        future.result(timeout=30)  # a background thread stores it
        called.wait()
    """
    assert run(code, folder).stdout == "finished\n"


def test_a_forked_child_is_a_sender_of_its_own(folder):
    code = """
        import concurrent.futures
        log, got = LogManager(sys.argv[1]).open_log("log", send_delay=600), []
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), got.append)
        log.add(b"first").result()
        pending = log.add(b"buffered")
        pending.add_done_callback(lambda _: print("callback", flush=True))
        if (pid := os.fork()) == 0:
            assert isinstance(pending.exception(0), StoreError)
            assert concurrent.futures.wait([pending], 0).done
            subscription.close()
            log.add(b"child")
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        subscription.wait_until_caught_up(30)
        assert len(got) == 3
    """
    assert run(code, folder).stdout == "callback\n"
    first, child, buffered = stored(folder)
    assert contents([first, child, buffered]) == [b"first", b"child", b"buffered"]
    assert first.sender_id == buffered.sender_id != child.sender_id


def test_a_child_does_not_keep_a_dead_parents_lanes(folder):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"a")
        log.register_reader(ReadMarker.from_identifier_or_start("m"), id).wait_until_caught_up()
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    with running(code, folder) as parent, LogManager(folder) as manager:
        parent.stdout.readline()
        parent.wait()
        log = manager.open_log("log")
        log.add(b"b")
        assert drained(log) == [b"b"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_worker_that_returns_loses_nothing(tmp_path, folder, method):
    script = tmp_path / "script.py"
    script.write_text(
        f"""{PRELUDE}
import multiprocessing
log = LogManager({str(folder)!r}).open_log("log", send_delay=600)
def work(n):
    log.add(b"%d" % n)
if __name__ == "__main__":
    for n in range(2):
        worker = multiprocessing.get_context({method!r}).Process(target=work, args=(n,))
        worker.start()
        worker.join()
"""
    )
    run("os.execv(sys.executable, [sys.executable, sys.argv[1]])", script)
    assert contents(stored(folder)) == numbered(2)


def test_a_stopped_lock_holder_is_not_overridden_and_a_dead_one_is(folder):
    code = """
        from kvlog_store.fs import disk
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"confirmed").result()
        disk.sync = lambda fd, why: why == "large commit" and os.kill(os.getpid(), signal.SIGSTOP)
        log.add(b"unsynced" * 10_000).result()  # too large for the journal
    """
    with running(code, folder) as holder, LogManager(folder) as manager:
        os.waitpid(holder.pid, os.WUNTRACED)
        log = manager.open_log("log", max_write_time=0.2)
        with pytest.raises(kvlog.StoreError, match="stayed locked"):
            log.add(b"refused").result()
        assert drained(log) == [b"confirmed"]
        holder.kill()
        holder.wait()
        log.add(b"after").result()
        assert drained(log) == [b"unsynced" * 10_000, b"after"]


@pytest.mark.parametrize("send_delay", [0, 0.001])
def test_keyboard_interrupts_lose_and_repeat_nothing(folder, send_delay):
    code = """
        import random
        random.seed(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with LogManager(sys.argv[1]) as manager:
            options = {"buckets": 2, "timeslice": 0.05, "durable": False}
            log = manager.open_log("log", send_delay=float(sys.argv[2]), **options)
            n, confirmed = 0, []
            for _ in range(1500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00002, 0.0005))
                    for _ in range(10_000):
                        n += 1
                        log.add((b"%d" % n).ljust(n % 7 * 900), str(n)).result()
                        confirmed.append(n)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    pass
        print(*confirmed)
    """
    confirmed = set(map(int, run(code, folder, send_delay).stdout.split()))
    messages = stored(folder)
    numbers = [int(message.content) for message in messages]
    assert numbers == sorted(set(numbers)) == [int(message.key) for message in messages]
    assert confirmed <= set(numbers)


@pytest.mark.parametrize(
    "main",
    [
        "subscription.wait()",
        "while True: log.add(b'x')",
        "while True: log.add(b'x').result()",
        "while True: log.status()",
    ],
)
def test_a_signal_handler_may_add_and_close(folder, main):
    code = f"""
        manager = LogManager(sys.argv[1])
        log = manager.open_log("log")
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), id)
        signal.signal(signal.SIGTERM, lambda *_: (log.add(b"bye"), manager.close()))
        print("ready", flush=True)
        try:
            {main}
        except LogClosedError:
            pass
    """
    with running(code, folder) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert contents(stored(folder)).count(b"bye") == 1
