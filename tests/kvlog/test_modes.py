"""What `add` has done when it returns, for each `send_delay`, and who learns of an error."""

import concurrent.futures
import contextlib
import errno
import os
import sys
import threading
import traceback
from unittest import mock

import pytest

from kvlog import ConflictError, LogFullError, LogManager, StoreError
from kvlog_store.fs import disk
from tests.support.logs import contents, numbered
from tests.support.processes import run
from tests.support.stores import store_of
from tests.support.waiting import wait_for

BUFFERED = 600
each_mode = pytest.mark.parametrize("send_delay", [None, 0, BUFFERED])
CALLS = {
    "add": lambda log, content: log.add(content, "k"),
    "add_many": lambda log, content: log.add_many([content], "k"),
    "iterator": lambda log, content: log.add_many(iter([content]), "k"),
    "conditional": lambda log, content: log.add(content, "k", idempotency_key=str(content[:9])),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def in_new_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@contextlib.contextmanager
def failing_syncs():
    error = OSError(errno.EIO, os.strerror(errno.EIO))
    with mock.patch.object(disk, "sync", side_effect=error):
        yield


@each_call
@each_mode
def test_another_opening_reads_what_has_been_added_unless_it_is_buffered(
    location, manager, send_delay, call
):
    future = call(manager.open_log("log", send_delay=send_delay), b"a")
    if send_delay == 0 or location.startswith("nats"):
        assert future.done() == (send_delay != BUFFERED)
    with LogManager(location) as other:
        assert contents(other.open_log("log").read()) == ([] if send_delay else [b"a"])
        future.result()
        assert contents(other.open_log("log").read()) == [b"a"]


@each_call
def test_the_default_returns_before_the_sync_and_confirms_after_it(folder, call):
    go_on, sync = threading.Event(), disk.sync
    with LogManager(folder) as manager, LogManager(folder, read_only=True) as reading:
        log = manager.open_log("log")
        call(log, b"first").result()
        with mock.patch.object(disk, "sync", lambda *args: (go_on.wait(30), sync(*args))):
            future = call(log, b"second")
            assert not future.done()
            assert contents(reading.open_log("log").read()) == [b"first"]
            go_on.set()
            wait_for(future.done)
        assert contents(reading.open_log("log").read()) == [b"first", b"second"]


@each_call
@pytest.mark.parametrize("send_delay", [None, 0])
def test_the_call_raises_its_own_error_once(manager, send_delay, call):
    log = manager.open_log("log", max_bytes=100_000, send_delay=send_delay)
    with pytest.raises(LogFullError):
        call(log, bytes(200_000))
    log.flush()
    call(log, b"fits")
    assert contents(log.read()) == [b"fits"]


@each_call
def test_a_buffer_leaves_the_error_to_the_future(manager, call):
    future = call(manager.open_log("log", max_bytes=100_000, send_delay=BUFFERED), bytes(200_000))
    assert isinstance(future.exception(), LogFullError)


@pytest.mark.parametrize("send_delay", [None, 0])
def test_add_raises_its_conflict_once(manager, send_delay):
    log = manager.open_log("log", send_delay=send_delay)
    log.add(b"a", "k")
    with pytest.raises(ConflictError):
        log.add(b"b", "k", expected_offset=-1)
    log.flush()
    assert contents(log.read()) == [b"a"]


@each_call
@pytest.mark.parametrize("send_delay", [None, BUFFERED])
@pytest.mark.parametrize("learns_by", ["result", "flush", "close"])
def test_a_later_failed_sync_is_raised(folder, send_delay, learns_by, call):
    with LogManager(folder) as manager:
        log = manager.open_log("log", send_delay=send_delay)
        call(log, b"before").result()
        with failing_syncs():
            future = call(log, b"unsynced")
            if send_delay is None:
                wait_for(future.done)
            else:
                in_new_thread(lambda: log._handle.sender.wait(future.batch, None))
        with pytest.raises(StoreError, match="Input/output"):
            getattr(future if learns_by == "result" else log, learns_by)()
        assert isinstance(future.exception(), StoreError)
        log = manager.open_log("log")
        call(log, b"after").result()
        log.flush()
        assert contents(log.read()) in ([b"before", b"after"], [b"before", b"unsynced", b"after"])


@each_call
def test_a_call_that_confirms_raises_a_failed_sync(folder, call):
    with LogManager(folder) as manager:
        log = manager.open_log("log", send_delay=0)
        call(log, b"before")
        with failing_syncs(), pytest.raises(StoreError, match="Input/output"):
            call(log, b"unsynced")
        log.flush()


def test_a_new_thread_does_not_get_the_error_of_one_that_had_its_id(manager):
    log, ids = manager.open_log("log", max_bytes=100_000, send_delay=BUFFERED), []

    def fail():
        ids.append(threading.get_ident())
        log.add(bytes(200_000))

    def succeed():
        log.add(b"fits")
        log.flush()
        return threading.get_ident() in ids

    def had_its_id():
        in_new_thread(fail)
        with pytest.raises(LogFullError):
            log.flush()
        return in_new_thread(succeed)

    wait_for(had_its_id)


@each_mode
def test_a_thread_keeps_its_order_across_every_kind_of_call(manager, send_delay):
    log = manager.open_log("log", partitions=2, send_delay=send_delay and 0.001)

    def produce(key):
        def transact(content):
            with log.transaction(key) as transaction:
                transaction.add(content)

        calls = [
            lambda content: log.add(content, key),
            lambda content: log.add_many([content], key),
            lambda content: log.add(content.ljust(70_000), key),
            lambda content: log.add(content, key, idempotency_key=content.decode()),
            lambda content: log.add_many(iter([content]), key),
            transact,
        ]
        pairs = [call for first in calls for second in calls for call in (first, second)]
        for call, content in zip(pairs, numbered(72), strict=True):
            call(content)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(produce, "abc"))
    stored = list(log.read())
    for key in b"a", b"b", b"c":
        assert [m.content.strip() for m in stored if m.key == key] == numbered(72)


def test_threads_share_a_confirmation_on_nats(nats_location, monkeypatch):
    with LogManager(nats_location) as manager, concurrent.futures.ThreadPoolExecutor(9) as pool:
        log, commits = manager.open_log("log"), []
        write = store_of(log).write

        def waiting():
            stacks = map(traceback.extract_stack, sys._current_frames().values())
            return sum(any(entry.name == "call_within" for entry in stack) for stack in stacks)

        def held(requests):
            commits.append(sum(frame.count for each in requests for frame in each.frames))
            wait_for(lambda: len(commits) > 1 or waiting() >= 8)
            return write(requests)

        monkeypatch.setattr(store_of(log), "write", held)
        calls = [pool.submit(lambda: log.add(b"first").done())]
        wait_for(lambda: commits)
        calls += [pool.submit(lambda: log.add(b"later").done()) for _ in range(8)]
        assert all(call.result() for call in calls)
        assert commits == [1, 8]


HANDLER_ADDS = """
    import faulthandler, itertools
    faulthandler.dump_traceback_later(90, exit=True)
    log = LogManager(sys.argv[1]).open_log("log", send_delay=eval(sys.argv[2]))
    own, handlers, tried = [], [], set()

    def add():
        future = log.add(b"%d" % len(own), "own")
        own.append(future)
        return future

    def profile(frame, event, _):
        place = tuple((each.f_code, each.f_lasti) for each in (frame, frame.f_back or frame))
        if event in ("call", "c_return") and place not in tried and not handled:
            tried.add(place)
            handled.append(place)
            if len(tried) % int(sys.argv[4]):
                handled.clear()
            else:
                handlers.append(log.add(b"%d" % len(handlers), "handler"))

    add().result()
    handled = [None]
    while handled:
        handled.clear()
        add()
        sys.setprofile(profile)
        eval(sys.argv[3])
        sys.setprofile(None)
    for key, futures in ("own", own), ("handler", handlers):
        stored = list(log.read(key=key))
        assert stored == [future.result() for future in futures], key
        assert stored
    log.close()
"""


@each_mode
def test_a_signal_handler_adds_while_it_has_interrupted_an_add_or_a_wait(location, send_delay):
    run(HANDLER_ADDS, location, send_delay, "add().result(), add(), log.flush()", 5)


@each_mode
def test_a_signal_handler_adds_while_it_has_interrupted_a_checkpoint(folder, send_delay):
    """A large commit first moves its lane's entries out of the journal."""
    run(HANDLER_ADDS, folder, send_delay, "log.add(bytes(70_000)).result()", 11)
