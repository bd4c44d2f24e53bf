"""Whom a paused process, or a user who may only read, can hold up.

Whoever must not be held up has a `max_write_time` of an hour, so a wait shows as a hang.
"""

import contextlib
import itertools
import os
import signal
import subprocess

import pytest

import kvlog
from tests.support.journal import NO_UPKEEP, OPEN, VERBS, commits, hear, say, stored
from tests.support.processes import run, running

STRANGER = 54321

LOCK_EVERYTHING = f"""
        import fcntl
        os.setgroups([]), os.setgid({STRANGER}), os.setuid({STRANGER})
        held = set()
        while True:
            for folder, _, names in os.walk(sys.argv[1]):
                for path in [folder, *(os.path.join(folder, name) for name in names)]:
                    try:
                        fd = os.open(path, os.O_RDONLY)
                        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        held.add(os.path.basename(path))
                    except (PermissionError, BlockingIOError, FileNotFoundError):
                        pass
            print(*held, flush=True)
            input()
"""

EVERY_KIND_OF_WORK = """
        os.umask(0o022)
        marker = ReadMarker.from_identifier_or_start

        def work():
            manager = LogManager(sys.argv[1])
            log = manager.open_log("log", max_write_time=5)
            yield
            log.add(b"small", "k").result(), log.add(bytes(100_000), "large").result()
            yield
            manager.open_log("other", max_write_time=5).add(b"new").result()
            yield
            assert log.drain(marker("old"), id) == log.drain(marker("new"), id) - 1 == 2
            yield
            log.reset_marker("old", "start")
            yield
            log.delete_marker("old")
            yield
            assert log.erase("k") == 1
            yield
            log.configure(delete_when_read=True), log.trim()
            assert log.status().messages == 0
            yield
            log.add(b"last").result()
            manager.close()
            assert os.path.getsize(sys.argv[1] + "/log.kvlog/journal") < 100
            yield
            with LogManager(sys.argv[1]) as manager:
                manager.delete_log("log")
                assert manager.log_names() == ["other"]

        for _ in work():
            print("step", flush=True)
            input()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
@pytest.mark.parametrize("opened_up", [False, True], ids=["as made", "after chmod"])
def test_the_locks_of_a_user_who_may_only_read_have_no_effect(reachable, opened_up):
    use = """
        os.umask(0o022)
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log")
            if not log.status().messages:
                log.add(b"first").result()
                log.drain(ReadMarker.from_identifier_or_start("old"), id)
                log.reset_marker("old", "end")
    """
    run(use, reachable)
    if opened_up:
        subprocess.run(["chmod", "-R", "a+rX", reachable], check=True)
        run(use, reachable)  # a writer takes the right to read its locks away again
    with running(LOCK_EVERYTHING, reachable) as stranger:
        held = set(hear(stranger).split())
        assert {reachable.name, "log.kvlog", "journal", "live", "positions", "0-0"} <= held
        with running(EVERY_KIND_OF_WORK, reachable) as worker:
            while hear(worker):
                say(stranger), hear(stranger), say(worker)
            assert worker.wait() == 0


def test_a_read_only_process_that_is_paused_while_it_opens_a_log_holds_up_nobody(folder):
    opener = """
        import fcntl
        from kvlog_store.fs import disk

        def pause_after(module, name):
            def pausing(*arguments, real=getattr(module, name)):
                result = real(*arguments)
                if log is None:
                    print(name, flush=True)
                    input()
                return result

            setattr(module, name, pausing)

        log = None
        for name in ("open_file", "identity", "size", "pread", "view_file", "listdir", "close"):
            pause_after(disk, name)
        pause_after(fcntl, "flock"), pause_after(fcntl, "fcntl")
        log = LogManager(sys.argv[1], read_only=True).open_log("log")
        print("open", len(list(log.read())), flush=True)
    """
    worker = """
        os.fsync = os.fdatasync = id  # they would only slow this down
        while True:
            with LogManager(sys.argv[1]) as manager:
                for name in ("log", "other"):
                    log = manager.open_log(name, max_write_time=3600)
                    log.add(b"a").result()
                    assert log.drain(ReadMarker.from_identifier_or_start("m"), id) == 1
                log.close(), manager.delete_log("other")
            print("done", flush=True)
            input()
    """
    with running(worker, folder) as working:
        assert hear(working) == "done"
        with running(opener, folder) as opening:
            calls = []
            while " " not in (call := hear(opening)) and call:
                calls.append(call)
                say(working)
                assert hear(working) == "done"
                say(opening)
    assert {"open_file", "pread", "view_file", "close"} <= set(calls)
    assert call == f"open {len(calls) + 1}"


def stopping(operation, why, work):
    """A writer that confirms commit "a", and then is stopped before an operation of `work`."""
    return f"""
        log = open_log(delete_when_read=True)
        log.drain(ReadMarker.from_identifier_or_start("old"), id)
        commit(b"a")
        pause()

        def stop(name, *rest):
            if {why!r} in (None, *rest):
                os.kill(os.getpid(), signal.SIGSTOP)

        before({operation!r}, stop)
        {work}
    """


_FILL = "while True: log.add(bytes(60_000), partition=0)"
PLACES = {
    "commit": stopping("pwrite_small", None, "log.add(bytes(9), partition=0)"),
    "sync": stopping("sync", "commit", "log.add(bytes(9), partition=0).result()"),
    "checkpoint": stopping("sync", "checkpoint", _FILL),
    "end of a checkpoint": stopping("sync", "start", _FILL),
    "large commit": stopping("sync", "large commit", "log.add(bytes(100_000), partition=0)"),
}


@contextlib.contextmanager
def writer_to_stop(folder, place):
    """Yields a function that has it go on to that place, and returns the process."""

    def stop():
        say(writer)
        assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
        return writer

    with running(VERBS + NO_UPKEEP + PLACES[place], folder) as writer:
        assert hear(writer) == "paused"
        yield stop
    assert kvlog.verify(folder).damage == ()


@pytest.mark.parametrize("place", PLACES)
def test_a_paused_writer_holds_up_no_reader(folder, place):
    readers = """
        def show(messages):
            print(*sorted(m.content.decode() for m in messages if any(m.content)), flush=True)

        marker = ReadMarker.from_identifier_or_start
        with LogManager(sys.argv[1], read_only=True) as manager:
            show(manager.open_log("log").read())
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log", max_write_time=3600, max_read_time=3600)
            show(log.read())
            log.drain(marker("first"), (got := []).append), show(got)
            with log.register_reader(marker("second"), (got := []).append) as subscription:
                subscription.wait_until_caught_up(), show(got)
            log.drain(marker("old"), (got := []).append), show(got)
            log.status()
    """
    with writer_to_stop(folder, place) as stop:
        stop()
        assert run(readers, folder).stdout.splitlines() == ["a0 a1 a2 a3"] * 5


@pytest.mark.parametrize("place", PLACES)
def test_a_paused_writer_holds_up_writers_only_from_the_write_lock_or_a_checkpoint(folder, place):
    other = f"""
        log, count = open_log(max_write_time={3600 if place == "sync" else 0.2}), 0
        commit(b"b")
        pause()
        try:
            while count < 50:  # more than the journal holds
                log.add(b"x" * 60_000, partition=1).result()
                count += 1
        except StoreError as error:
            assert "stayed locked for 0.2 s" in str(error), error
        print(count, flush=True)
        input()
        commit(b"c")
    """
    with (
        writer_to_stop(folder, place) as stop,
        running(VERBS + NO_UPKEEP + other, folder) as process,
    ):
        assert hear(process) == "paused"
        stopped = stop()
        say(process)
        count = int(hear(process))
        assert count in {"commit": [0], "sync": [50]}.get(place, range(1, 50))
        stopped.send_signal(signal.SIGKILL), stopped.wait()
        say(process)
        assert process.wait() == 0
    kept = list(filter(any, stored(folder)))
    assert kept == commits(*"abc") + [b"x" * 60_000] * count


DEATHS = {
    "in its sync": "before('sync', lambda *_: leave()), log.add(b'orphan').result()",
    "before its sync": "before('sync', pause), log.add(b'orphan'), leave()",
}
_FOLLOW = """
        import queue
        got = queue.Queue()
        log.register_reader(ReadMarker.from_now(), got.put).wait_until_caught_up(30)
        pause()
        print(got.get(timeout=30).content.decode())
"""
_SHOW = "        print(*{m.content.decode() for m in log.read()} & {'orphan'})\n"
_READ_ONLY = "        log = LogManager(sys.argv[1], read_only=True).open_log('log')\n"
HEIRS = {
    "writer": OPEN + "        pause(), log.add(b'next').result()\n" + _SHOW,
    "waiting reader": VERBS + "        log = open_log()\n" + _FOLLOW,
    "waiting read-only reader": VERBS + _READ_ONLY + _FOLLOW,
    "new read-only reader": VERBS + "        pause()\n" + _READ_ONLY + _SHOW,
    "open": VERBS + NO_UPKEEP + "        pause()\n        log = open_log()\n" + _SHOW,
    "open beside another": OPEN + "        pause()\n        log, old = open_log(), log\n" + _SHOW,
}


@pytest.mark.parametrize(
    ("heir", "death"), [("writer", "before its sync"), *zip(HEIRS, itertools.cycle(DEATHS))]
)
def test_what_a_dead_writer_has_added_gets_confirmed(folder, heir, death):
    code = f"""
        log = open_log()
        commit(b"a")
        pause()
        {DEATHS[death]}
    """
    with running(VERBS + NO_UPKEEP + code, folder) as writer:
        assert hear(writer) == "paused"
        with running(HEIRS[heir], folder) as process:
            assert hear(process) == "paused"
            say(writer)
            assert writer.wait() == 0
            say(process)
            assert hear(process) == "orphan"
