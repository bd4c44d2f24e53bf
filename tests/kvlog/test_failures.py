"""Who learns of a failed write, and what is stored around it. Each runs in a new interpreter."""

import pytest

from kvlog import LogFullError, LogManager, StoreError
from tests.support.logs import contents
from tests.support.processes import run, running


def test_a_collection_of_garbage_at_any_moment_spoils_no_log_record(folder):
    code = """
        import gc, logging
        from kvlog_store import diagnostics, threads
        living = [threads.new_lock() for _ in range(500)]
        list(map(diagnostics.postpone_under, living))
        record = logging.makeLogRecord({"name": "kvlog", "msg": "a record", "levelno": 40})
        for allocations in range(1, 20):
            gc.collect()
            gc.set_threshold(0)
            garbage = [threads.new_lock()]
            garbage.append(garbage)
            diagnostics.postpone_under(garbage[0])
            del garbage
            living += [{} for _ in range(100)]  # so that no dict comes from the free list
            gc.set_threshold(gc.get_count()[0] + allocations - 5)
            diagnostics.logger._dispatch(record)
    """
    assert run(code, folder).stderr.count("a record") == 19


def test_closing_another_log_in_a_callback_raises_its_error(folder):
    code = """
        import threading
        LogManager(sys.argv[2]).open_log("full", max_bytes=40_000).close()
        log, calls = LogManager(sys.argv[1]).open_log("log"), threading.Semaphore(0)
        log.add(bytes(50_000))

        def forward(message):
            try:
                with LogManager(sys.argv[2]) as other:
                    other.open_log("full").add(message.content)
            finally:
                calls.release()

        with log.register_reader(ReadMarker.from_identifier_or_start("m"), forward):
            calls.acquire()
        marker = log.status().markers["m"]
        assert (marker.lag, marker.last_error[:12]) == (1, "LogFullError"), marker
    """
    run(code, folder, folder / "other")


def test_closing_another_log_in_an_async_callback_waits_for_it(folder):
    code = """
        import asyncio
        from kvlog import aio

        async def forward(message):
            async with aio.LogManager(sys.argv[2]) as other:
                task = asyncio.create_task((await other.open_log("to")).add(message.content))
                await asyncio.sleep(0)
            LogManager(sys.argv[2]).delete_log("to")  # refused while it is open
            await task

        async def main():
            async with aio.LogManager(sys.argv[1]) as manager:
                log = await manager.open_log("log")
                await log.add_many([b"a"] * 20)
                assert await log.drain(ReadMarker.from_start(), forward) == 20

        asyncio.run(main())
    """
    run(code, folder, folder / "other")


@pytest.mark.parametrize("first_learns_by", ["log.flush()", "future.result()"])
def test_each_thread_learns_that_its_message_failed(folder, first_learns_by):
    code = f"""
        import concurrent.futures
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=80_000, send_delay=600)
        while not log.add(bytes(3000)).exception():
            pass
        one, two = (concurrent.futures.ThreadPoolExecutor(1) for _ in range(2))
        future, _ = (pool.submit(log.add, bytes(3000)).result() for pool in (one, two))
        assert isinstance(one.submit(lambda: {first_learns_by}).exception(), LogFullError)
        assert one.submit(log.flush).exception() is None
        assert isinstance(two.submit(log.flush).exception(), LogFullError)
        assert two.submit(log.flush).exception() is None
    """
    run(code, folder)


def test_no_number_of_seen_failures_hides_an_unseen_one(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", max_bytes=40_000, send_delay=600)
        too_large = bytes(50_000)
        futures = [log.add(too_large) for _ in range(1500)]
        assert all(future.exception() for future in futures[:1200] + futures[1201:])
        with pytest.raises(LogFullError):
            log.flush()


@pytest.mark.parametrize(("given", "send_delay"), [("list", None), ("iter", None), ("list", 0.005)])
@pytest.mark.parametrize("shape", [{"partitions": 1}, {"partitions": 2, "buckets": 2}])
def test_add_many_stores_a_prefix_and_can_be_resumed(folder, given, send_delay, shape):
    code = f"""
        manager = LogManager(sys.argv[1])
        log = manager.open_log("log", max_bytes=1_000_000, send_delay={send_delay}, **{shape})
        for count in range(945, 1100, 8):
            items = [(b"%d" % n).ljust(1000) for n in range(count)]
            try:
                log.add_many({given}(items), "k").result()
                error = None
            except LogFullError as full:
                error = full
            stored = [message.content for message in log.read()]
            assert stored == items[: len(stored)], "a hole"
            assert len(stored) == (error.accepted if error else count)
            log.configure(max_bytes=None)
            log.add_many(items[len(stored) :], "k").result()
            assert [message.content for message in log.read()] == items
            log.configure(ttl=0.001)
            while log.status().messages:
                log.trim()
            log.configure(ttl=None, max_bytes=1_000_000)
        assert isinstance(error, LogFullError) and str(error.accepted) in str(error)
        log.close()
    """
    run(code, folder)


def test_a_paused_checkpoint_fails_only_the_messages_that_need_its_lock(folder):
    code = """
        import fcntl
        path = sys.argv[1] + "/log.kvlog/locks/checkpoint.lock"
        fcntl.flock(os.open(path, os.O_WRONLY), fcntl.LOCK_EX)
        print("locked", flush=True)
        input()
    """
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2, max_write_time=0.05, send_delay=600)
        log.add(b"0", partition=1).result()
        with running(code, folder) as holder:
            holder.stdout.readline()
            locked, free = log.add(bytes(100_000), partition=0), log.add(b"1", partition=1)
            assert free.result().offset == 1
            with pytest.raises(StoreError, match="stayed locked"):
                log.flush()
            assert isinstance(locked.exception(), StoreError)
        assert contents(log.read()) == [b"0", b"1"]


def test_a_flush_that_times_out_loses_nothing(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", max_bytes=50_000, when_full="block", send_delay=0.005)
        log.add(bytes(30_000)).result()
        log.add(bytes(30_000))
        with pytest.raises(TimeoutError, match="still storing"):
            log.flush(timeout=0.05)
        log.configure(max_bytes=None)
        log.flush(timeout=30)
        assert log.status().messages == 2


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("send_delay", [0, 0.001])
def test_a_logging_handler_that_adds_to_a_full_log_comes_to_rest(folder, send_delay, queued):
    code = f"""
        import contextlib, logging.handlers, queue
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=40_000, send_delay={send_delay})
        records = []

        class Handler(logging.Handler):
            def emit(self, record):
                records.append(record)
                with contextlib.suppress(LogFullError):
                    log.add(bytes(50_000))

        handler, pending = Handler(), queue.Queue()
        if {queued}:
            logging.handlers.QueueListener(pending, handler).start()
            handler = logging.handlers.QueueHandler(pending)
        logging.root.addHandler(handler)
        logging.warning("the application's own record")
        deadline = time.monotonic() + 30
        while len(records) < 2 and time.monotonic() < deadline:  # another thread may log it
            time.sleep(0.001)
        for _ in range(50):
            with contextlib.suppress(LogFullError):
                log.flush()
            pending.join()
        assert 1 < len(records) < 10, len(records)
    """
    run(code, folder)


def test_a_large_blocked_add_gets_its_turn_beside_small_ones(folder):
    small = """
        log = LogManager(sys.argv[1]).open_log("log")
        log.register_reader(ReadMarker.from_identifier_or_start("m"), lambda m: time.sleep(0.002))
        while True:
            log.add(bytes(2000)).result()
    """
    large = """
        log = LogManager(sys.argv[1]).open_log("log")
        while log.status().bytes < 900_000:
            time.sleep(0.01)
        try:
            log.add(bytes(500_000)).result(30)
        except TimeoutError:
            os._exit(3)
        assert log.status().bytes < 1_000_000 + 500_000 + 32 * 1024
    """
    options = {"max_bytes": 1_000_000, "when_full": "block", "delete_when_read": True}
    with LogManager(folder) as manager:
        manager.open_log("log", durable=False, read_batch_size=50, **options)
    with running(small, folder):
        run(large, folder)
