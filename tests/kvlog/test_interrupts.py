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
                    raise KeyboardInterrupt
        try:
            sys.setprofile(profile)
            call(*args)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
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
    sys.modules["kvlog_readers.polling"].REBALANCE_INTERVAL = 0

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


@pytest.mark.parametrize("play", PLAYS)
def test_the_log_works_as_before(location, play):
    back_end = location.partition("://")[0] if "://" in location else "folder"
    if (back_end, play) == ("nats", "erase"):
        pytest.skip("a cluster cannot erase")
    stride = os.environ.get("KVLOG_TEST_STRIDE", STRIDES[back_end])
    assert int(run(EVERY_PLACE + PLAYS[play] + "\n    rounds(play)", location, stride).stdout) > 0
