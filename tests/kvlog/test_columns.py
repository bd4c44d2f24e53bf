"""`to_arrow` says what `read` says, and no error ends its stream quietly."""

import datetime
from random import Random

import duckdb
import polars
import pyarrow
import pytest

import kvlog.aio
from kvlog import CorruptionError, LogClosedError, LogManager
from kvlog_readers import columns
from kvlog_store.clock import from_us
from tests.support.aio import in_loop
from tests.support.columns import expected, rows_of
from tests.support.damage import Victim, flip
from tests.support.formats import unpack
from tests.support.logs import numbered
from tests.support.merging import KEYS, merged_at_random, small_frames
from tests.support.processes import run
from tests.support.stores import append_to, store_of

HEADERS = [None, {"a": "é", "": ""}, [("a", b"1"), ("a", b"\xff")], [("a", b"1"), ("a", None)]]
TIMES = [None, from_us(0), datetime.datetime.min.replace(tzinfo=datetime.UTC)]
USERS = {
    "pyarrow": lambda stream: len(stream.read_all()),
    "pandas": lambda stream: len(stream.read_pandas()),
    "polars": lambda stream: len(polars.DataFrame(stream)),
    "duckdb": lambda stream: duckdb.sql("select count(*) from stream").fetchall()[0][0],
}


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(columns, "_ENOUGH_ROWS", 3)
    monkeypatch.setattr(columns, "_RUN_ROWS", 2)


def check(log, *period, **start):
    messages = list(log.read(*period, **start))
    assert rows_of(log.to_arrow(*period, **start).read_all()) == expected(messages)
    return messages


@pytest.mark.parametrize("seed", range(2))
def test_frames_of_every_kind(manager, seed, monkeypatch):
    random, log = Random(seed), manager.open_log("log", buckets=2)
    monkeypatch.setattr(columns, "_RUN_ROWS", [1024, 7][seed])
    monkeypatch.setattr(columns, "_ENOUGH_ROWS", 100)
    for lane in range(2):
        append_to(store_of(log), lane, merged_at_random(random, small_frames(random, 200)))
    messages = check(log)
    assert len(messages) > 500
    for _ in range(8):
        check(log, *sorted(message.timestamp for message in random.sample(messages, 2)))
        check(log, after=log.cursor({0: random.randrange(200), 1: random.randrange(200)}))


def test_the_journal_and_what_compaction_and_erasure_leave(folder):
    random = Random(0)
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2, compression="zstd", durable=False)
        for number in range(400):
            key = random.choice([b"", b"%d" % number, *KEYS])
            details = {"headers": random.choice(HEADERS), "event_time": random.choice(TIMES)}
            log.add(b"x" * (number % 50), key, **details) if number % 9 else log.delete(key)
        assert len(check(log)) == 400
        erased = log.erase(KEYS[0])
        assert 400 > 400 - erased == len(check(log))
        log.configure(compact=True)
        log.compact()
        messages = check(log)
        assert len(messages) < 60
        assert check(log, messages[5].timestamp, messages[-5].timestamp)


@pytest.mark.parametrize("sample", ["release-1", "release-2", "crash-2"])
def test_older_formats(sample, tmp_path):
    with LogManager(unpack(sample, tmp_path), read_only=True) as manager:
        assert sum(len(check(manager.open_log(name))) for name in manager.log_names())


def test_an_empty_log_has_the_schema_and_no_later_message(log):
    stream = log.to_arrow()
    log.add(b"later").result()
    [batch] = stream
    assert (len(batch), batch.schema) == (0, columns.SCHEMA)


def test_small_frames_are_joined_and_large_ones_are_cut():
    with LogManager("memory://test-columns") as manager:
        singles, shared, large = map(manager.open_log, ["singles", "shared", "large"])
        for content in numbered(2000):
            singles.add(content)
            large.add(bytes(10_000))
        shared.add_many([b""] * 3000, key=b"k" * 10_000)  # its frames store the key once
        assert [len(batch) for batch in singles.to_arrow()] == [2000]
        for log, total in (shared, 30e6), (large, 20e6):
            sizes = [batch.nbytes for batch in log.to_arrow()]
            assert max(sizes) < total / 2 < total < sum(sizes)
            manager.delete_log(log.name)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("count", USERS.values(), ids=USERS)
def test_a_library_gets_all_rows_or_the_error(count, folder):
    victim = Victim(folder)
    with LogManager(folder, read_only=True) as manager:
        assert count(manager.open_log("log").to_arrow()) == len(victim.messages)
        late = manager.open_log("log").to_arrow()
        late.read_next_batch()
    with pytest.raises(Exception, match="log 'log' is closed"):
        count(late)
    flip(victim.file(2), victim.file(2).read_bytes().rindex(b"sender-0"))
    with LogManager(folder, read_only=True) as manager:
        damaged = manager.open_log("log").to_arrow()
        assert len(damaged.read_next_batch())
        with pytest.raises(Exception, match="checksum"):
            count(damaged)
        with pytest.raises(CorruptionError):  # again, and not the stream's end
            damaged.read_next_batch()


@in_loop
@pytest.mark.usefixtures("small_batches")
async def test_asyncio_iterates_over_record_batches(location):
    async with kvlog.aio.LogManager(location) as manager:
        log = await manager.open_log("log", send_delay=60)
        for content in numbered(10):
            await log.add(content, "key")
        table = pyarrow.Table.from_batches([batch async for batch in log.to_arrow()])
        assert rows_of(table) == expected([message async for message in log.read()])
        assert len(table) == 10
        with pytest.raises(TypeError):
            log.to_arrow(after="start")
    with pytest.raises(LogClosedError):
        await anext(log.to_arrow())


def test_it_needs_only_pyarrow_and_names_the_extra():
    code = """
        log = LogManager("memory://").open_log("log")
        log.add(b"a", headers={"b": "c"})
        print("pyarrow" in sys.modules)
        sys.modules["pyarrow"] = sys.modules["numpy"] = None
        try:
            log.to_arrow()
        except ConfigError as error:
            print("extra 'arrow'" in str(error))
        del sys.modules["pyarrow"]
        print(log.to_arrow().read_all()["headers"].to_pylist())
    """
    assert run(code).stdout.splitlines() == ["False", "True", "[[('b', 'c')]]"]


def test_a_program_ends_cleanly_while_arrows_threads_read_on():
    code = """
        import pyarrow.dataset
        log = LogManager("memory://").open_log("log")
        log.add_many([b"a"] * 1_000_000)
        stream = log.to_arrow()
        print(len(pyarrow.dataset.Scanner.from_batches(stream).head(2)))
    """
    done = run(code)
    assert (done.stdout, done.stderr) == ("2\n", "")
