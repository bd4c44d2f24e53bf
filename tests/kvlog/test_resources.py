"""Threads, descriptors and memory do not follow the number of logs, markers or lanes."""

import pytest

from kvlog import LogManager
from tests.support.processes import run


def test_idle_and_closed_logs_keep_no_thread_and_nothing_in_their_manager(folder):
    code = """
        import gc, threading, weakref
        manager = LogManager(sys.argv[1])
        logs = [manager.open_log(f"log{n}", ttl=3600) for n in range(60)]
        futures = [log.add(b"a") for log in logs]
        deadline = time.monotonic() + 30
        while not all(future.done() for future in futures) or threading.active_count() > 3:
            assert time.monotonic() < deadline, threading.enumerate()
            time.sleep(0.01)
        references = list(map(weakref.ref, logs))
        while logs:
            logs.pop().close()
        del futures
        gc.collect()
        assert not any(reference() for reference in references)
    """
    run(code, folder)


def test_blocked_logs_hold_up_no_other(folder):
    with LogManager(folder) as manager:
        options = {"max_bytes": 50_000, "when_full": "block", "send_delay": 0.005}
        blocked = [manager.open_log(f"log{n}", **options) for n in range(10)]
        for log in blocked:
            log.add(bytes(30_000)).result()
            log.add(bytes(30_000))
        assert manager.open_log("free").add(b"a").result(30).offset == 0
        for log in blocked:
            log.configure(max_bytes=None)


def test_idle_retention_reads_one_marker_of_many(folder):
    code = """
        import threading
        log, opened, enough = LogManager(sys.argv[1]).open_log("log"), [], threading.Event()
        for n in range(30):
            log.drain(ReadMarker.from_identifier_or_start(f"m{n}"), id)
        log.add(b"unread").result()
        log.configure(delete_when_read=True)
        log.trim()

        def audit(event, arguments):
            if event == "open" and str(arguments[0]).endswith("positions"):
                opened.append(arguments[0])
                if len(opened) >= 2:
                    enough.set()

        sys.addaudithook(audit)
        assert enough.wait(30)
        assert len(set(opened)) == 1
    """
    run(code, folder)


@pytest.fixture(scope="module")
def large_lanes(tmp_path_factory):
    """24 lanes, each with a small message and then one of 4 MiB, or a transaction as large."""
    folder = tmp_path_factory.mktemp("large")
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=24, durable=False)
        for partition in range(24):
            log.add(b"small", partition=partition)
            with log.transaction(partition=partition) as transaction:
                for size in [2**22] if partition % 2 else [2**16] * 64:
                    transaction.add(bytes(size))
    return folder


@pytest.mark.parametrize(
    "reading",
    [
        "for message in log.read(): see(message)",
        "for message in log.read(last=10_000): see(message)",
        "log.drain(start, see)",
        "log.register_reader(start, see).wait_until_caught_up(60)",
        "c = log.consumer(start)\n        while len(seen) < 804: list(map(see, c.poll(10)))",
    ],
)
def test_a_reader_holds_a_few_large_frames_whatever_the_number_of_lanes(large_lanes, reading):
    code = f"""
        import tracemalloc
        log = LogManager(sys.argv[1], read_only=True).open_log("log", read_batch_size=16)
        start, seen = ReadMarker.from_start(), []
        see = lambda message: seen.append((message.lane, message.offset)) or time.sleep(0.0002)
        tracemalloc.start()
        {reading}
        frames_held = tracemalloc.get_traced_memory()[1] / 2**22
        assert len(seen) == len(set(seen)) == 804
        assert frames_held < 9, frames_held
    """
    run(code, large_lanes)


def test_a_subscription_waits_out_a_spell_without_descriptors(folder):
    code = """
        import contextlib, logging, resource, threading
        log, got = LogManager(sys.argv[1]).open_log("log"), []
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("m"), got.append)
        log.add(b"before")
        subscription.wait_until_caught_up(30)
        noticed, hogs = threading.Event(), []
        logging.getLogger("kvlog").addFilter(lambda record: noticed.set())
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        while not noticed.wait(0.01):
            with contextlib.suppress(OSError):
                while True:
                    hogs.append(os.open("/dev/null", os.O_RDONLY))
        for descriptor in hogs:
            os.close(descriptor)
        log.add(b"after")
        subscription.wait_until_caught_up(30)
        assert len(got) == 2
    """
    run(code, folder)
