"""`kvlog.logging.Handler`. What concerns forks, signals and the exit runs in new interpreters."""

import datetime
import json
import logging
import threading

import pytest

from kvlog import ConfigError, JsonCodec, LogManager
from kvlog.logging import Handler
from tests.support.forks import FORKS
from tests.support.nats_cluster import NatsCluster
from tests.support.processes import run, running
from tests.support.waiting import wait_for

SET_UP = """\
import kvlog, logging, threading
manager = LogManager(sys.argv[1])
log = manager.open_log("log", **eval(sys.argv[2]))
handler = kvlog.logging.Handler(log)
logging.basicConfig(level=logging.DEBUG, handlers=[handler])
"""


def script(code):
    return SET_UP + "if True:" + code


def logger_for(handler):
    logger = logging.Logger("app")
    logger.addHandler(handler)
    return logger


def records_in(location):
    with LogManager(location, read_only=True) as manager:
        return [json.loads(m.content) for m in manager.open_log("log", create=False).read()]


def texts_in(location):
    return [r["message"] for r in records_in(location) if not r["logger"].startswith("kvlog")]


def test_a_record_is_stored_as_json_without_any_flush(manager):
    log = manager.open_log("log", codec=JsonCodec(), send_delay=3600)
    logger, items = logger_for(Handler(log, logging.INFO)), ["tea"]
    before = datetime.datetime.now(datetime.UTC)
    logger.debug("below the level")
    try:
        int("x")
    except ValueError:
        logger.exception("order %s\nfailed", items, extra={"items": items})
    items.clear()
    wait_for(lambda: log.status().messages)
    [message] = log.read()
    record = message.value
    assert before <= datetime.datetime.fromisoformat(record.pop("time")) <= message.timestamp
    assert record.pop("exception").endswith(
        "ValueError: invalid literal for int() with base 10: 'x'"
    )
    assert type(record.pop("line")) is type(record.pop("process")) is int
    assert record == {
        "level": "ERROR",
        "logger": "app",
        "message": "order ['tea']\nfailed",
        "file": __file__,
        "function": "test_a_record_is_stored_as_json_without_any_flush",
        "thread": "MainThread",
        "stack": None,
        "extra": {"items": ["tea"]},
    }


def test_values_that_json_cannot_hold_become_text_and_a_bad_format_is_counted(folder, capsys):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    extra = {"n": 1, "path": folder, "loop": loop, "odd": Unprintable()}
    with LogManager(folder) as manager:
        logger = logger_for(handler := Handler(manager.open_log("log")))
        logger.info("%d", "not a number")
        logger.info("file \udcff", extra=extra)
    record, report = records_in(folder)
    assert "Unprintable object" in record["extra"].pop("odd")
    assert record["extra"] == {"n": 1, "path": str(folder), "loop": "[[...]]"}
    assert record["message"] == r"file \udcff"
    assert (handler.dropped, report["extra"]) == (1, {"dropped": 1})
    assert "--- Logging error ---" in capsys.readouterr().err


def test_a_log_that_could_take_no_record_is_refused(folder):
    with LogManager(folder) as manager, LogManager(folder, read_only=True) as looking:
        with pytest.raises(ConfigError, match="needs a key"):
            Handler(manager.open_log("log", compact=True))
        with pytest.raises(ConfigError, match="read-only"):
            Handler(looking.open_log("log"))
        with pytest.raises(TypeError, match="open_log, not str"):
            Handler("log")


@pytest.mark.parametrize("send_delay", [0, 0.005])
def test_it_does_not_wait_for_a_blocked_log_and_accounts_for_every_record(folder, send_delay):
    with LogManager(folder) as manager:
        log = manager.open_log("log", max_bytes=40_000, when_full="block", send_delay=send_delay)
        logger = logger_for(handler := Handler(log, buffer_bytes=200_000))

        def write(name):
            for number in range(1000):
                logger.info("%s %04d", name, number)

        threads = [threading.Thread(target=write, args=[name]) for name in "abcd"]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
        assert handler.dropped > 3000
        log.configure(max_bytes=None)
    texts = texts_in(folder)
    assert len(texts) + handler.dropped == 4000
    assert sorted(texts, key=lambda text: text[0]) == sorted(set(texts))
    assert sum(r["extra"]["dropped"] for r in records_in(folder) if r["extra"]) == handler.dropped


def test_a_full_log_costs_records_but_raises_nothing_and_starts_no_loop(folder):
    code = """
        seen = []
        handler.addFilter(lambda record: seen.append(record.name) or True)
        logging.info("x" * 50_000)
        for _ in range(20):
            handler.flush()
        assert (seen, handler.dropped) == (["root", "kvlog"], 2), seen
        log.flush()
        logging.info("this fits")
        manager.close()
    """
    assert run(script(code), folder, {"max_bytes": 40_000}).stderr == ""
    assert [r["message"] for r in records_in(folder)] == [
        "this fits",
        "2 of this process's records did not reach log 'log'",
    ]


def test_a_record_that_logs_itself_comes_to_an_end(folder):
    class Chatty:
        def __str__(self):
            logger.info("inner %s", self)
            return "text"

    with LogManager(folder) as manager:
        logger = logger_for(handler := Handler(manager.open_log("log")))
        logger.info("outer %s", Chatty())
    assert (texts_in(folder), handler.dropped) == (["inner text", "outer text"], 1)


def test_kvlogs_other_records_are_stored(folder):
    code = """
        jobs = manager.open_log("jobs")
        jobs.add(b"bad")
        marker = ReadMarker.from_identifier_or_start("m")
        jobs.register_reader(marker, lambda m: 1 / 0, max_attempts=1).wait_until_caught_up(60)
    """
    run(script(code), folder, {})
    assert any(r["logger"] == "kvlog" and "m.dead" in r["message"] for r in records_in(folder))


def test_the_exit_stores_the_rest_also_after_another_configuration(folder):
    code = """
        import logging.config
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        for number in range(1000):
            logging.info("%d", number)
    """
    late = "import atexit, logging\natexit.register(logging.info, 'late')\n"
    assert run(script(code), folder, {}, prelude=late).stderr == ""
    assert texts_in(folder) == [*map(str, range(1000)), "late"]


def test_the_exit_gives_up_on_a_blocked_log_and_says_how_many_were_dropped(folder):
    code = """
        for number in range(1000):
            logging.info("%d", number)
    """
    options = {"max_bytes": 40_000, "when_full": "block", "max_write_time": 0.1}
    said = run(script(code), folder, options).stderr
    assert 0 < len(texts_in(folder)) < 1000
    assert int(said.split()[0]) >= 1000 - len(texts_in(folder))


def test_records_after_the_close_are_counted(folder):
    code = """
        manager.close()
        logging.info("too late")
    """
    assert (
        run(script(code), folder, {}).stderr
        == "1 of this process's records did not reach log 'log'\n"
    )


@pytest.mark.parametrize("fork", FORKS)
def test_a_forked_child_stores_its_own_records_and_none_of_its_parents(folder, fork):
    code = """
        for ending in "manager.close()", "sys.exit()", "handler.flush()":
            logging.info("parent")
            if not (child := os.fork()):
                logging.info(ending)
                eval(ending)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    assert "did not reach" not in run(script(code), folder, {}, prelude=FORKS[fork]).stderr
    expected = ["handler.flush()", "manager.close()", *["parent"] * 3, "sys.exit()"]
    assert sorted(texts_in(folder)) == expected


def test_a_worker_neither_waits_to_open_the_log_nor_loses_its_last_record(folder):
    code = """
        import fcntl, glob, multiprocessing
        [path] = glob.glob(sys.argv[1] + "/*/locks/door.lock")
        door = os.open(path, os.O_WRONLY)
        fcntl.flock(door, fcntl.LOCK_EX)  # as while someone else opens it

        def work():
            logging.info("worker")
            logged.set()

        logged = multiprocessing.get_context("fork").Event()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        assert logged.wait(60)
        fcntl.flock(door, fcntl.LOCK_UN)
        worker.join()
    """
    run(script(code), folder, {})
    assert texts_in(folder) == ["worker"]


def test_signal_handlers_may_log_and_raise(folder):
    code = """
        class Interrupt(BaseException):
            pass

        def on_alarm(*_):
            logging.info("signal")
            raise Interrupt

        signal.signal(signal.SIGALRM, on_alarm)
        import gc
        gc.disable()  # a collection may run any callback in this thread, and swallow the interrupt
        logging.info("main")
        record = logging.makeLogRecord({"name": "app", "msg": "main"})
        for number in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0001 + number * 1e-6)
                while True:
                    handler.handle(record)
            except Interrupt:
                pass
        logging.info("last")
        while [m.value["message"] for m in log.read(last=1)] != ["last"]:
            time.sleep(0.01)
        assert handler.dropped == 0
    """
    run(script(code).replace("**eval", "codec=JsonCodec(), **eval"), folder, {})
    assert texts_in(folder).count("signal") == 300


def test_it_does_not_wait_for_a_server_that_is_down(tmp_path, nats_program):
    code = """
        logging.info("before")
        handler.flush()
        print(flush=True)
        input()
        logging.info("during")
        print(handler.dropped, flush=True)
        input()
        manager.close()
    """
    with NatsCluster(tmp_path / "nats", 1) as server, running(script(code), server.url, {}) as app:
        app.stdout.readline()
        server.kill(0)
        print(file=app.stdin, flush=True)
        assert app.stdout.readline() == "0\n"
        server.start(0)
        print(file=app.stdin, flush=True)
        assert app.wait(60) == 0
        assert [text for text in texts_in(server.url) if text in ("before", "during")] == [
            "before",
            "during",
        ]


def test_forks_amid_threads_and_retention_leave_each_writers_records_in_order(folder):
    code = """
        def write(name, count):
            for number in range(count):
                logging.info("%s %05d", name, number)

        threads = [threading.Thread(target=write, args=[name, 3000]) for name in "ab"]
        list(map(threading.Thread.start, threads))
        for name in "cde":
            if not (child := os.fork()):
                write(name, 500)
                manager.close()
                os._exit(handler.dropped > 0)
            assert os.waitpid(child, 0)[1] == 0
        list(map(threading.Thread.join, threads))
        handler.flush()
        assert (log.status().appended, handler.dropped) == (7500, 0)
    """
    run(script(code), folder, {"max_bytes": 1_000_000, "when_full": "drop_oldest"})
    texts = texts_in(folder)
    assert 0 < len(texts) < 7500
    assert sorted(texts, key=lambda text: text[0]) == sorted(set(texts))
