"""Signals from another process, at many instants. Each round is a fork of a fresh interpreter."""

import json

import pytest

from kvlog import LogManager
from tests.support.processes import run

ROUNDS = """
    import faulthandler, json, random
    def outcomes(rounds, child, number, longest_delay):
        '''Run `child(round, ready)`, and signal it soon after it calls `ready()`.'''
        choices, statuses = random.Random(sys.argv[2]), []
        for round in range(rounds):
            reading, writing = os.pipe()
            if (pid := os.fork()) == 0:
                faulthandler.dump_traceback_later(15, exit=True)
                child(round, lambda: os.write(writing, b"."))
                os._exit(0)
            os.close(writing)
            os.read(reading, 1)
            os.close(reading)
            until = time.perf_counter() + choices.uniform(0, longest_delay)
            while time.perf_counter() < until:
                pass
            os.kill(pid, number)
            statuses.append(os.waitpid(pid, 0)[1])
            if statuses.count(0) < round - 3:
                break
        return statuses
"""


@pytest.mark.parametrize("seed", range(2))
def test_one_ctrl_c_in_an_add_loop_then_close(folder, seed):
    code = """
    def child(round, ready):
        manager = LogManager(sys.argv[1])
        log, accepted = manager.open_log(str(round)), 0
        try:
            ready()
            while True:
                log.add(b"%d" % accepted)
                accepted += 1
        except KeyboardInterrupt:
            pass
        os.write(1, b"%d\\n" % accepted)
        manager.close()
    print(json.dumps(outcomes(50, child, signal.SIGINT, 0.03)))
    """
    done = run(ROUNDS + code, folder, seed)
    *counts, statuses = map(json.loads, done.stdout.splitlines())
    assert statuses == [0] * 50, done.stderr[-3000:]
    with LogManager(folder) as manager:
        for name, accepted in enumerate(counts):
            with manager.open_log(str(name), create=False) as log:
                numbers = [int(each) for batch in log.read_batches() for each in batch.contents]
            # The add that was interrupted may have been accepted too.
            assert numbers in (list(range(accepted)), list(range(accepted + 1)))
    assert sum(counts) > 0


def test_an_open_log_leaves_the_collector_no_code_that_could_swallow_a_ctrl_c(folder):
    """Python ignores what a handler raises in a finalizer, or in a weak reference's callback."""
    code = """
    import gc
    def collect(after):
        sys.setprofile(lambda frame, event, _: event == "call" and print(after, frame.f_code))
        gc.collect()
        sys.setprofile(None)
    gc.collect()
    gc.disable()
    manager = LogManager(sys.argv[1])
    log = manager.open_log("log")
    collect("open")
    for _ in range(20_000):
        log.add(b"message")
    collect("add")
    assert len(list(log.read(last=10))) == 10
    collect("read")
    with log.consumer(ReadMarker.from_identifier_or_start("polling")) as consumer:
        assert consumer.poll(timeout=30)
    del consumer
    collect("poll")
    log.register_reader(ReadMarker.from_identifier_or_start("called"), id).close()
    collect("subscription")
    manager.close()
    """
    assert run(code, folder).stdout == ""


@pytest.mark.parametrize("seed", range(6))
def test_sigterm_just_as_a_subscription_begins_to_wait(folder, seed):
    code = """
    def child(round, ready):
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log", partitions=4)
            subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), id)
            signal.signal(signal.SIGTERM, lambda *_: subscription.close())
            ready()
            subscription.wait()
    print(json.dumps(outcomes(50, child, signal.SIGTERM, 0.0001)))
    """
    done = run(ROUNDS + code, folder, seed)
    assert json.loads(done.stdout) == [0] * 50, done.stderr[-3000:]
