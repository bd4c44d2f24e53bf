"""Opening, options, names, and bad input."""

import datetime
import os
import re
import threading

import pytest

import kvlog
from kvlog import ConfigError, LogClosedError, LogManager, ReadMarker
from tests.support.logs import contents, drained, named
from tests.support.processes import run


def test_an_open_log_is_one_object(manager):
    log = manager.open_log("log", partitions=2, send_delay=0.5)
    assert manager.open_log("log") is manager.open_log("log", partitions=2) is log
    with pytest.raises(ConfigError, match="send_delay"):
        manager.open_log("log", send_delay=0)
    log.close()
    assert manager.open_log("log", send_delay=0) is not log


def test_stored_options_are_read_back(manager):
    minute = datetime.timedelta(minutes=1)
    manager.open_log("log", partitions=3, buckets=2, timeslice=minute, durable=False).close()
    for name, value in {"partitions": 4, "timeslice": 5, "durable": True, "ttl": 9}.items():
        with pytest.raises(ConfigError, match=f"has {name}="):
            manager.open_log("log", **{name: value})
    log = manager.open_log("log", timeslice=60)
    log.configure(durable=True, ttl=minute)
    for fixed in ({"partitions": 3}, {"send_delay": 0}, {"max_bytes": 40_000}):
        with pytest.raises(ConfigError):
            log.configure(**fixed)
    log.close()
    options = manager.open_log("log").status().options
    assert (options.partitions, options.buckets, options.durable, options.ttl) == (3, 2, True, 60)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ConfigError, {"partitions": 0}),
        (ConfigError, {"buckets": 10**9}),
        (ConfigError, {"partitions": 64, "buckets": 64}),
        (ConfigError, {"timeslice": 0}),
        (ConfigError, {"send_delay": -1}),
        (ConfigError, {"send_delay": float("nan")}),
        (ConfigError, {"ttl": float("inf")}),
        (ConfigError, {"read_batch_size": 0}),
        (ConfigError, {"max_bytes": 10}),
        (ConfigError, {"when_full": "explode"}),
        (TypeError, {"partitions": 2.0}),
        (TypeError, {"partitions": True}),
        (TypeError, {"durable": "no"}),
        (TypeError, {"ttl": b"1h"}),
        (TypeError, {"codec": kvlog.TextCodec}),
        (TypeError, {"partitons": 2}),
    ],
)
def test_senseless_options_create_nothing(folder, error, options):
    with LogManager(folder) as manager, pytest.raises(error, match=next(iter(options))):
        manager.open_log("log", **options)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, {"content": "text"}),
        (TypeError, {"content": 5}),
        (TypeError, {"content": None}),
        (TypeError, {"key": 7}),
        (TypeError, {"headers": {"a": 1}}),
        (TypeError, {"headers": [("a", 5)]}),
        (TypeError, {"headers": ["ab"]}),
        (TypeError, {"headers": "ab"}),
        (TypeError, {"event_time": True}),
        (TypeError, {"partition": "0"}),
        (ConfigError, {"partition": 1}),
        (ConfigError, {"partition": -1}),
        (kvlog.MessageTooLargeError, {"headers": [("", None)] * 65537}),
        (kvlog.MessageTooLargeError, {"headers": [("a", b"b" * 40_000)] * 2}),
        (ConfigError, {"key": "\ud800"}),
        (ConfigError, {"headers": {"a": "\ud800"}}),
        (kvlog.MessageTooLargeError, {"key": "é" * 32769}),
        (kvlog.MessageTooLargeError, {"headers": {"a": "b" * 65536}}),
    ],
)
def test_a_bad_message_spares_its_batch(folder, error, arguments):
    with LogManager(folder) as manager:
        log = manager.open_log("log", send_delay=600)
        log.add(b"before")
        with pytest.raises(error):
            log.add(**{"content": b"x", **arguments})
        log.add(b"after")
        assert contents(log.read()) == [b"before", b"after"]


def test_oversized_and_misshapen_input(log):
    huge = bytes(64 * 1024 * 1024 + 1)
    for add in (log.add, lambda content: log.add_many([content])):
        with pytest.raises(kvlog.MessageTooLargeError):
            add(huge)
    with pytest.raises(TypeError, match="iterable"):
        log.add_many(b"one message")
    with pytest.raises(TypeError, match="ReadMarker"):
        log.register_reader("billing", print)
    with pytest.raises(TypeError, match="datetime"):
        log.read(since=(2026, 1, 1))
    assert (list(log.read()), log.marker_names()) == ([], [])


def test_bad_locations(tmp_path):
    (tmp_path / "file").write_text("x")
    for location in ("", "kafka://host", tmp_path / "file"):
        with pytest.raises(ConfigError):
            LogManager(location)
    with pytest.raises(TypeError):
        LogManager(None)


def test_a_folder_that_cannot_be_written(tmp_path):
    code = """
        os.chmod(sys.argv[1], 0o555)
        if os.getuid() == 0:
            os.setuid(65534)
        try:
            LogManager(sys.argv[1] + "/data").open_log("log")
        except StoreError as error:
            print(error, type(error.__cause__).__name__)
    """
    assert re.search(r"/data\S*: Permission denied PermissionError", run(code, tmp_path).stdout)


def test_names_stay_inside_the_location(tmp_path):
    names = ["orders", "Orders", "my log", "a.b", "..", ".", "../../x", "/etc/x", "日本語", "a\0b"]
    with LogManager(tmp_path / "a" / "b") as manager:
        for name in names:
            log = manager.open_log(name)
            log.add(name.encode())
            assert drained(log, name) == [name.encode()]
            assert log.marker_names() == [name]
        assert manager.log_names() == sorted(names)
        for bad in ("", "x" * 256, "\udc80"):
            with pytest.raises(ConfigError):
                manager.open_log(bad)
            with pytest.raises(ConfigError):
                named(bad)
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "a")) == (["a"], ["b"])
    entries = {entry.lower() for entry in os.listdir(tmp_path / "a" / "b")}
    assert len(entries - {".kvlog.lock"}) == len(names)


def test_looking_for_a_log_creates_nothing(folder):
    with LogManager(folder) as manager:
        with pytest.raises(kvlog.LogNotFoundError, match="no logs"):
            manager.open_log("log", create=False)
        assert manager.log_names() == []
    assert not folder.exists()


def test_deleting(manager):
    log = manager.open_log("log", partitions=2)
    log.add(b"a")
    manager.delete_log("log")
    with pytest.raises(LogClosedError):
        log.add(b"b")
    assert manager.log_names() == []
    assert list(manager.open_log("log", partitions=3).read()) == []


def test_a_log_that_is_open_elsewhere_is_not_deleted(folder):
    with LogManager(folder) as one, LogManager(folder) as other:
        one.open_log("log")
        with pytest.raises(ConfigError, match="open elsewhere"):
            other.delete_log("log")


def test_a_read_only_manager_reads_and_follows(manager, location):
    log = manager.open_log("log")
    log.add(b"a").result()
    with LogManager(location, read_only=True) as onlooker:
        seen, got = onlooker.open_log("log"), []
        subscription = seen.register_reader(ReadMarker.from_start(), got.append)
        log.add(b"b").result()
        subscription.wait_until_caught_up(30)
        assert contents(got) == [b"a", b"b"]
        changes = [
            lambda: seen.add(b"x"),
            lambda: drained(seen),
            lambda: seen.configure(ttl=1),
            seen.trim,
            lambda: onlooker.delete_log("log"),
        ]
        for change in changes:
            with pytest.raises(ConfigError, match="read-only"):
                change()
        with pytest.raises(kvlog.LogNotFoundError):
            onlooker.open_log("new")


def test_a_read_only_manager_changes_no_byte(folder):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    run(
        'LogManager(sys.argv[1]).open_log("log", durable=False).add(b"a").result(); os._exit(0)',
        folder,
    )
    before = snapshot()
    with LogManager(folder, read_only=True) as manager:
        log = manager.open_log("log")
        assert (contents(log.read()), log.status().messages) == ([b"a"], 1)
    assert snapshot() == before


def test_use_after_close(manager):
    log = manager.open_log("log")
    log.add_many([bytes(300_000)] * 4).result()
    replay = log.read()
    manager.close()
    uses = [
        lambda: log.add(b"a"),
        lambda: log.add_many([]),
        lambda: log.register_reader(named(), print),
        lambda: drained(log),
        lambda: list(replay),
        lambda: manager.open_log("log"),
        *(log.transaction, log.flush, log.read, log.status, manager.log_names),
    ]
    for use in uses:
        with pytest.raises(LogClosedError):
            use()


def test_closing_leaves_no_thread_or_descriptor(folder):
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=4)
        log.add_many([b"a"] * 200)
        log.register_reader(named(), id).wait_until_caught_up(30)
    for thread in set(threading.enumerate()) - threads:
        thread.join(1)  # it has signalled its end, and may still be returning
    assert set(threading.enumerate()) <= threads
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_importing_loads_only_the_core():
    loaded = run("print(*sys.modules)").stdout.split()
    assert "kvlog" in loaded
    assert not {"typer", "rich", "asyncio", "nats", "psycopg", "sqlite3"} & set(loaded)
    assert [name for name in loaded if ".damage" in name] == []


def test_a_persistor_that_cannot_stage_here_is_refused(log):
    class Async:
        async def stage(self, log, content, key, headers): ...

    for persistor in (Async(), object()):
        with pytest.raises(TypeError, match="persistor"):
            log.add(b"a", persistor=persistor)
