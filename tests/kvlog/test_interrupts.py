"""An exception from a signal's handler, at each place in a call in turn, leaves no lock held."""

import os

import pytest

from tests.support.processes import run

STRIDES = {"memory": 1, "folder": 6, "nats": 8}
"""One place in so many gets an interrupt. KVLOG_TEST_STRIDE=1 takes them all."""

# Python runs handlers as a function starts and after a call into C, and so it does a profiler.
# A lane that stays locked makes a round hang, which `faulthandler` ends.
EVERY_PLACE = """
    import faulthandler, gc, logging, zlib
    logging.disable()
    gc.freeze()
    MARKER = ReadMarker.from_identifier_or_start("m")
    STRIDE, tried, interrupted = int(sys.argv[2]), set(), []
    Interrupt, unraisable = KeyboardInterrupt, []
    sys.unraisablehook = unraisable.append  # Python drops what is raised in a finalizer

    def interrupt(call, *args):
        '''At the first place that has not had an interrupt yet.'''
        def profile(frame, event, _):
            if event in ("call", "c_return"):
                callers = frame, frame.f_back, frame.f_back.f_back or frame
                place = tuple((each.f_code.co_qualname, each.f_lasti) for each in callers)
                if place not in tried and zlib.crc32(repr(place).encode()) % STRIDE == 0:
                    tried.add(place)
                    interrupted.append(place)
                    print(place, file=sys.stderr)
                    raised.append(Interrupt())
                    raise raised[-1]
        raised = []
        try:
            sys.setprofile(profile)
            call(*args)
        except Interrupt as error:
            assert error is raised.pop()
        finally:
            sys.setprofile(None)
        assert not raised or unraisable, "the caller did not get it"
        unraisable.clear()
        gc.collect()

    options = {"durable": False, "send_delay": 0}

    def fill(log):
        for partition in range(2):
            log.add(b"a", "key", partition=partition)

    def check_free(log):
        fill(log)
        assert log.drain(MARKER, id) >= 2
        log.delete_marker("m")

    def rounds(play):
        with LogManager(sys.argv[1]) as manager:
            def open_log():
                return manager.open_log("log", partitions=2, **options)
            while True:
                faulthandler.dump_traceback_later(60, exit=True)
                fill(log := open_log())
                play(log)
                check_free(open_log())
                manager.delete_log("log")
                if not interrupted:
                    return print(len(tried))
                interrupted.clear()
"""

ADD = """
    def play(log):
        log.add(b"first", "other").result()
        interrupt(lambda: log.add(b"b" * 5000, "other", **conditions).result())
        log.add(b"last", "other").result()
        stored = [message.content[:1] for message in log.read(key="other")]
        assert stored in ([b"f", b"l"], [b"f", b"b", b"l"]), stored
"""

PLAYS = {
    "add": f"""{ADD}
    options, conditions = dict(durable=False, send_delay=0.001, timeslice=0.001), dict()
    """,
    "durable add": f"""{ADD}
    options, conditions = dict(send_delay=0), dict(idempotency_key="once")
    """,
    "drain": """
    def play(log):
        interrupt(log.drain, MARKER, id)
    """,
    "consumer": """
    def play(log):
        interrupt(log.consumer, MARKER)
        log.close()
    """,
    "closing a consumer": """
    def play(log):
        interrupt((consumer := log.consumer(MARKER)).close)
        consumer.close()
    """,
    "rebalancing": """
    sys.modules["kvlog_readers.poller"].REBALANCE_INTERVAL = 0

    def lanes_of(log, consumer):
        fill(log)
        return {message.lane for message in consumer.poll(timeout=0)}

    def play(log):
        with log.consumer(MARKER) as first:
            with log.consumer(MARKER) as second:
                interrupt(lambda: first.poll(timeout=0))
                while not (lanes_of(log, first) and lanes_of(log, second)):
                    pass
            interrupt(lambda: first.poll(timeout=0))
            while lanes_of(log, first) != {0, 1}:
                pass
    """,
    "register_reader": """
    def play(log):
        interrupt(log.register_reader, MARKER, id)
        log.close()
    """,
    "administration": """
    def play(log):
        log.drain(MARKER, id)
        log.reset_marker("m", "start")
        interrupt(lambda: (log.reset_marker("m", "start"), log.configure(ttl=9999), log.trim()))
        log.configure(ttl=None)
    """,
    "erase": """
    def play(log):
        log.drain(MARKER, id)
        log.reset_marker("m", "start")
        interrupt(log.erase, "key")
        log.erase("key")
    """,
}


def at_every_place(code, location, *args, sparser=1):
    back_end = location.partition("://")[0] if "://" in location else "folder"
    stride = os.environ.get("KVLOG_TEST_STRIDE", STRIDES[back_end] * sparser)
    assert int(run(EVERY_PLACE + code, location, stride, *args).stdout) > 0


@pytest.mark.parametrize("play", PLAYS)
def test_the_log_works_as_before(location, play):
    if location.startswith("nats") and play == "erase":
        pytest.skip("a cluster cannot erase")
    sparser = 1 if play.endswith("add") or location.startswith("memory") else 3
    at_every_place(PLAYS[play] + "\n    rounds(play)", location, sparser=sparser)


# Each gets a manager of its own. The other one can delete the log only if this one has let go.
OPENING_AND_CLOSING = {
    "opening, and then closing the manager": """
        interrupt(own.open_log, "log")
        own.close()
    """,
    "opening, and then again": """
        interrupt(own.open_log, "log")
        with own.open_log("log") as log:
            fill(log)
    """,
    "creating, and then deleting": """
        interrupt(own.open_log, "new")
        with contextlib.suppress(LogNotFoundError):
            own.delete_log("new")
        assert own.log_names() == ["log"]
    """,
    "upgrading": """
        interrupt(own.upgrade_log, "log")
        own.close()
    """,
    "closing a log": """
        log, future = in_use(own)
        interrupt(log.close)
        log.close()
        assert future.done() and not future.exception()
    """,
    "closing a log, and then opening and deleting it": """
        interrupt(own.open_log("new").close)
        own.open_log("new").add(b"a")
        own.delete_log("new")
    """,
    "closing a manager": """
        log, future = in_use(own)
        interrupt(own.close)
        own.close()
        assert future.done() and not future.exception()
    """,
}


@pytest.mark.parametrize("play", OPENING_AND_CLOSING)
def test_a_log_is_open_or_closed(location, play):
    code = f"""
    import contextlib

    def in_use(own):
        log = own.open_log("log", send_delay=600)
        log.consumer(MARKER)
        log.register_reader(ReadMarker.from_identifier_or_start("other"), id)
        return log, log.add(b"buffered")

    def play(own):{OPENING_AND_CLOSING[play]}

    with LogManager(sys.argv[1]) as manager:
        while not tried or interrupted:
            interrupted.clear()
            faulthandler.dump_traceback_later(60, exit=True)
            manager.open_log("log", partitions=2, durable=False).close()
            with LogManager(sys.argv[1]) as own:
                play(own)
                manager.delete_log("log")
    print(len(tried))
    """
    at_every_place(code, location, sparser=3 if "in_use" in OPENING_AND_CLOSING[play] else 1)


def test_a_log_that_a_forked_child_opens_again_is_open_or_closed(folder):
    code = """
    with LogManager(sys.argv[1]) as manager:
        while True:
            log = manager.open_log("log", durable=False)
            (closed, tell), (reading, writing) = os.pipe(), os.pipe()
            if os.fork() == 0:
                interrupt(log.marker_names)
                log.close()
                os.read(closed, 1)
                manager.delete_log("log")
                os.write(writing, repr(interrupted).encode())
                os._exit(0)
            log.close()
            os.write(tell, b".")
            assert os.wait()[1] == 0
            if not (places := eval(os.read(reading, 10_000))):
                break
            tried.update(places)
            list(map(os.close, (closed, tell, reading, writing)))
    print(len(tried))
    """
    at_every_place(code, str(folder))


def test_an_opening_that_outlasts_its_manager_closes_its_log(folder):
    code = """
        import threading
        from kvlog.runtime import manager_handle
        from tests.support.waiting import wait_for
        manager_handle._ORPHAN_WAIT = 0
        manager, go_on = LogManager(sys.argv[1]), threading.Event()
        store, open_log = manager._handle.store, manager._handle.store.open_log

        def slowly(*args):
            os.kill(os.getpid(), signal.SIGINT)
            go_on.wait()
            return open_log(*args)

        store.open_log = slowly
        try:
            with manager:
                manager.open_log("log")
        except KeyboardInterrupt:
            go_on.set()
        wait_for(lambda: threading.active_count() == 1)
        LogManager(sys.argv[1]).delete_log("log")
    """
    run(code, folder)


def test_ctrl_c_does_not_wait_for_a_silent_server():
    """The opening by itself would wait for longer than `run` does."""
    code = """
        import socket, threading
        server = socket.create_server(("127.0.0.1", 0))
        ctrl_c = lambda: (held.append(server.accept()), os.kill(os.getpid(), signal.SIGINT))
        held = []
        threading.Thread(target=ctrl_c).start()
        try:
            with LogManager(f"nats://127.0.0.1:{server.getsockname()[1]}") as manager:
                manager.open_log("log", max_write_time=600)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(code).stdout == "interrupted\n"


def test_a_logging_handler_may_open_a_log_whose_opening_logs(folder):
    code = """
        import logging
        from kvlog_store.diagnostics import logger
        manager = LogManager(sys.argv[1])
        store, open_log = manager._handle.store, manager._handle.store.open_log
        store.open_log = lambda *args: (logger.warning("kvlog's"), open_log(*args))[1]

        class Handler(logging.Handler):
            def emit(self, record):
                manager.open_log("log").add(record.getMessage().encode())

        logging.root.addHandler(Handler())
        logging.warning("own")
        print(sorted(message.content for message in manager.open_log("log").read()))
    """
    assert run(code, folder).stdout == """[b"kvlog's", b'own']\n"""


TIME_LIMIT = """
    import concurrent.futures, itertools
    class SoftTimeLimitExceeded(Exception):
        pass
    Interrupt, send_delay = eval(sys.argv[3]), eval(sys.argv[4])
    log = LogManager(sys.argv[1]).open_log("log", send_delay=send_delay)
    beside, numbers = concurrent.futures.ThreadPoolExecutor(2), itertools.count()
    tried_adding, accepted = [], []

    def new(count=1):
        contents = [b"%d" % next(numbers) for _ in range(count)]
        tried_adding.extend(contents)
        return contents

    def add(wait=False):
        [content] = new()
        future = log.add(content)
        accepted.append(content)
        assert not wait or future.result().content == content
        return future

    def add_many():
        contents = new(2)
        future = log.add_many(contents)
        accepted.extend(contents)
        assert future.result() == 2

    for call in add, lambda: add(True), lambda: (add(), log.flush()), add_many:
        call()
        while True:
            faulthandler.dump_traceback_later(60, exit=True)
            earlier = beside.submit(add).result()
            others = [beside.submit(add, True) for _ in range(len(tried) % 3)]
            interrupt(call)
            assert not any(other.exception() for other in [earlier, *others])
            beside.submit(log.flush).result()
            log.flush()
            if not interrupted:
                break
            interrupted.clear()
    stored = [message.content for message in log.read()]
    assert len(stored) == len(set(stored)), "a repeat"
    assert set(accepted) <= set(stored) <= set(tried_adding)
    log.close()
    print(len(tried))
"""


@pytest.mark.parametrize("send_delay", [None, 0, 600])
@pytest.mark.parametrize(
    "error", ["TimeoutError", pytest.param("SoftTimeLimitExceeded", marks=pytest.mark.long)]
)
def test_a_handlers_exception_is_for_its_caller_alone(location, error, send_delay):
    at_every_place(TIME_LIMIT, location, error, send_delay)


# The scheduler sits in a done-callback, so it cannot make up for a lost wake-up.
WAITERS = """
    import concurrent.futures, threading
    log = LogManager(sys.argv[1]).open_log("log", send_delay=600, send_batch_size=2)
    beside = concurrent.futures.ThreadPoolExecutor(2)
    entered, leave = threading.Event(), threading.Event()
    log.add(b"").add_done_callback(lambda _: (entered.set(), leave.wait()))
    log.add(b"")
    entered.wait()

    def until_waiting(count, unless):
        def waiting():
            callers = [each.f_back or each for each in sys._current_frames().values()]
            return sum(each.f_code.co_qualname == "Flag.wait" for each in callers)
        while not (waiting() >= count or unless()):
            time.sleep(0.001)

    def lead(future):
        others = [beside.submit(future.result, 600) for _ in range(2)]
        until_waiting(2, bool)
        interrupt(future.result)
        return others

    def follow(future):
        def send():
            until_waiting(1, lambda: interrupted)
            other = beside.submit(future.result, 600)
            until_waiting(2, lambda: interrupted)
            log.flush()
            return other
        sent = beside.submit(send)
        interrupt(future.result, 600)
        return [sent.result()]

    while True:
        faulthandler.dump_traceback_later(20, exit=True)
        others = eval(sys.argv[3])(log.add(b"a"))
        log.flush()
        assert all(other.result().content == b"a" for other in others)
        if not interrupted:
            break
        interrupted.clear()
    leave.set()
    print(len(tried))
"""


@pytest.mark.parametrize("role", ["lead", "follow"])
def test_all_who_wait_for_a_batch_wake_when_one_is_interrupted(role):
    at_every_place(WAITERS, "memory://waiters", role)
