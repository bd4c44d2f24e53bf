"""A log whose shape nobody has named, and that never held a message, takes the first one named."""

import asyncio
import concurrent.futures
import contextlib
import threading

import attrs
import pytest

import kvlog
import kvlog.aio
from kvlog import ConfigError, Cursor, LogManager, ReadMarker
from kvlog.log import handle_of
from kvlog_store.records import StoredOptions
from tests.support.formats import opened
from tests.support.logs import contents, drained, named, numbered
from tests.support.processes import run, running
from tests.support.waiting import wait_for

MESSAGES = numbered(12)


@pytest.fixture
def other(location):
    with LogManager(location) as manager:
        yield manager


def fill(log, partitions=4):
    for number, content in enumerate(MESSAGES):
        log.add(content, b"%d" % number, partition=number % partitions)
    log.flush()


def shape_of(log):
    options = log.status().options
    return options.partitions, options.buckets


def identity_of(log):
    return handle_of(log).use().store.identity


def has_all(found):
    return sorted(contents(found)) == sorted(MESSAGES)


@pytest.mark.parametrize("same_manager", [False, True])
def test_running_readers_get_every_lane(log, manager, other, same_manager):
    lists = [], [], []
    log.register_reader(named("a"), lists[0].append)
    log.register_reader(ReadMarker.from_now(), lists[1].append)
    log.register_reader(named("c"), lists[2].append, order="key", concurrency=2)
    consumers = log.consumer(named("b")), log.consumer(ReadMarker.from_now())
    identity = identity_of(log)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        polls = [pool.submit(each.poll, min_messages=12, timeout=30) for each in consumers]
        shaped = (manager if same_manager else other).open_log("log", partitions=4, buckets=2)
        fill(shaped)
        assert all(has_all(poll.result()) for poll in polls)
    wait_for(lambda: all(map(has_all, lists)))
    for message in polls[0].result():
        consumers[0].commit(message)
    assert log.status().markers["b"].lag == 0
    assert consumers[1].cursor == shaped.cursor("end")
    identity = attrs.evolve(identity, has_strays=True)  # `fill` names the partitions
    assert (shape_of(log), identity_of(shaped)) == ((4, 2), identity)


def test_a_group_shares_the_new_lanes(log, location, other):
    first, second = [], []
    log.register_reader(named(), first.append)
    with LogManager(location, read_partitions=[3]) as picky:
        subscription = picky.open_log("log").register_reader(named(), second.append)
        shaped = other.open_log("log", partitions=4)
        wait_for(lambda: len(shaped.status().markers["m"].owners) == 2)
        fill(shaped)
        subscription.wait_until_caught_up(30)
        wait_for(lambda: has_all(first + second))
    assert {message.partition for message in second} == {3}


def test_a_reader_of_a_partition_that_never_comes_is_told(log, location):
    with LogManager(location, read_partitions=[3]) as picky:
        consumer = picky.open_log("log").consumer(named())
        log.add(b"x").result()
        with pytest.raises(ConfigError, match="read_partitions names none"):
            consumer.poll(timeout=0)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    "look",
    [
        lambda log, _: has_all(log.read()),
        lambda log, _: log.get(b"7").content == b"7",
        lambda log, _: log.status().messages == 12,
        lambda log, consumer: has_all(consumer.poll(timeout=0)),
    ],
)
def test_an_idle_opening_follows_at_once(log, location, other, read_only, look):
    with LogManager(location, read_only=read_only) as manager:
        idle = manager.open_log("log")
        consumer, begun = idle.consumer(ReadMarker.from_start()), idle.read()
        fill(other.open_log("log", partitions=4))
        assert look(idle, consumer)
        assert list(begun) == []


def test_a_read_only_manager_names_nothing(log, location, other):
    with LogManager(location, read_only=True) as manager:
        with pytest.raises(ConfigError, match="has partitions=1, not 2"):
            manager.open_log("log", partitions=2)
        manager.open_log("log", partitions=1)
    assert shape_of(other.open_log("log", partitions=4)) == (4, 1)


def test_a_bare_opening_adds_by_the_new_shape(log, other):
    shaped = other.open_log("log", partitions=4, partitioner="crc32")
    assert log.add(b"", partition=3).result().partition == 3
    for key in numbered(8):
        assert log.add(b"", key).result().partition == shaped.add(b"", key).result().partition


def test_what_was_accepted_goes_by_a_shape_that_is_named_before_it_is_stored(manager, other):
    log = manager.open_log("log", send_delay=3600)
    futures = [log.add(b"", key) for key in numbered(20)]
    other.open_log("log", partitions=4)
    assert {future.result().partition for future in futures} == {0, 1, 2, 3}
    log = manager.open_log("conditions", send_delay=3600)
    future = log.add(b"", "k", expected_offset=-1)
    other.open_log("conditions", buckets=2)
    with pytest.raises(ConfigError, match="expected_offset needs buckets=1"):
        future.result()


@pytest.mark.parametrize(
    "fix",
    [
        lambda manager: manager.open_log("log").add(b""),
        lambda manager: manager.open_log("log", partitions=1),
        lambda manager: manager.open_log("log", buckets=2),
        lambda manager: manager.open_log("log", timeslice=60),
        lambda manager: manager.open_log("log", partitioner="xxh3"),
    ],
)
def test_a_message_or_any_part_fixes_the_shape(log, manager, fix):
    fix(manager)
    with pytest.raises(ConfigError, match="has partitions=1, not 4: a log's shape is fixed"):
        manager.open_log("log", partitions=4)


def test_what_stores_nothing_fixes_nothing(log, other):
    with pytest.raises(ConfigError, match="no 3"):
        log.add(b"", partition=3)
    log.add_many([]).result()
    with log.transaction():
        pass
    log.configure(ttl=60)
    log.trim()
    log.close()
    options = other.open_log("log", partitions=4).status().options
    assert (options.partitions, options.ttl) == (4, 60)


def test_options_that_nobody_named_are_taken_once(log, other):
    plain = log.status().options
    assert plain == StoredOptions()
    other.open_log("log", ttl=60)
    with pytest.raises(ConfigError, match=r"has ttl=60.0, not 5"):
        other.open_log("log", partitions=2, ttl=5)
    with pytest.raises(ConfigError, match="has durable=True, not False"):
        other.open_log("log", partitions=2, durable=False)
    other.open_log("log", partitions=4, ttl=60)
    assert log.status().options == attrs.evolve(plain, partitions=4, ttl=60)


def test_a_refused_naming_changes_nothing(log, location, other):
    log.configure(max_bytes=65536)
    with pytest.raises(ConfigError, match="max_bytes must be at least"):
        other.open_log("log", partitions=4)
    assert shape_of(other.open_log("log", partitions=2)) == (2, 1)


def test_compaction_is_taken_where_it_works(log, location, other):
    if location.startswith("nats"):
        with pytest.raises(ConfigError, match="compaction"):
            other.open_log("log", partitions=4, compact=True)
        assert shape_of(other.open_log("log", partitions=2)) == (2, 1)
        return
    shaped = other.open_log("log", partitions=4, compact=True)
    fill(shaped)
    fill(shaped)
    log.compact()
    assert has_all(log.read())


def test_markers_stay_and_hold_messages_back(log, other):
    drained(log, "slow")
    shaped = other.open_log("log", partitions=4, delete_when_read=True)
    fill(shaped)
    assert sorted(drained(shaped, "fast")) == sorted(MESSAGES)
    assert shaped.trim().messages == 0
    shaped.close()
    assert sorted(drained(log, "slow")) == sorted(MESSAGES)
    log.trim()
    assert log.status().messages == 0


def test_an_earlier_cursor_means_the_start(log, other):
    cursor = Cursor.parse(str(log.cursor("end")))
    fill(shaped := other.open_log("log", partitions=4))
    messages = list(shaped.read(after=cursor))
    assert has_all(messages)
    for count, message in enumerate(reversed(messages[:4]), 1):
        cursor = Cursor.parse(str(cursor.after(message)))
        assert len(list(log.read(after=cursor))) <= 12 - count
    with pytest.raises(ConfigError, match="another log"):
        shaped.read(after=other.open_log("second").cursor("end"))


def test_one_of_those_that_race_decides(location, manager):
    def act(name, partitions):
        with LogManager(location) as own:
            log = own.open_log(name)
            barrier.wait(30)
            if partitions is None:
                return log.add(b"first", "key").result()
            if partitions == 0:
                return log.consumer(named()).poll(timeout=30)
            with contextlib.suppress(ConfigError):
                return shape_of(own.open_log(name, partitions=partitions))

    barrier = threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for name in "abcd":
            added, read, *shapes = pool.map(act, name * 4, [None, 0, 3, 5])
            log = manager.open_log(name)
            assert list(filter(None, shapes)) == [shape_of(log)] * (shape_of(log) != (1, 1))
            assert contents(read) == [b"first"]
            assert log.add(b"", "key").result().partition == added.partition


def test_asyncio(location):
    async def main():
        async with kvlog.aio.LogManager(location) as one, kvlog.aio.LogManager(location) as two:
            log, got = await one.open_log("log"), []

            async def reader(message):
                got.append(message)

            subscription = await log.register_reader(named(), reader)
            consumer = await log.consumer(ReadMarker.from_now())
            polling = asyncio.create_task(consumer.poll(min_messages=12, timeout=30))
            await two.open_log("log", partitions=4)
            for number, content in enumerate(MESSAGES):
                await log.add(content, partition=number % 4)
            await subscription.wait_until_caught_up(30)
            return got, await polling

    assert all(map(has_all, asyncio.run(main())))


@pytest.mark.parametrize("location", ["folder", "nats"], indirect=True)
def test_a_worker_in_another_process(location):
    worker = """
        log = LogManager(sys.argv[1]).open_log("log")
        marker = ReadMarker.from_identifier_or_now("m")
        subscription = log.register_reader(marker, lambda m: print(m.partition, flush=True))
        print("ready", flush=True)
        subscription.wait()
    """
    producer = """
        log = LogManager(sys.argv[1]).open_log("log", partitions=4)
        for partition in range(4):
            log.add(b"", partition=partition)
    """
    with running(worker, location) as process:
        process.stdout.readline()
        run(producer, location)
        assert sorted(int(process.stdout.readline()) for _ in range(4)) == [0, 1, 2, 3]


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize("location", ["folder", "nats"], indirect=True)
def test_a_worker_outlives_one_that_dies_while_it_names_a_shape(log, location, other, partitions):
    dying = """
        from kvlog_store.folder import log
        from kvlog_store.nats.entry import Entry

        log.save_settings = Entry.changed = lambda *_: os._exit(9)
        LogManager(sys.argv[1]).open_log("log", partitions=5)
    """
    got = []
    log.register_reader(named(), got.append)
    run(dying, location, status=9)
    assert kvlog.verify(location).damage == ()
    fill(other.open_log("log", partitions=partitions), partitions)
    wait_for(lambda: has_all(got))


def test_a_log_of_a_release_has_its_shape_for_good(folder):
    with opened(folder, create=StoredOptions()):  # stored without the option `provisional`
        pass
    with LogManager(folder) as manager, pytest.raises(ConfigError, match="shape is fixed"):
        manager.open_log("log", partitions=4)


def test_a_copy_follows_and_gives_the_shape(log, location, tmp_path):
    spare = tmp_path / "spare"
    drained(log)
    kvlog.copy(location, spare)
    with LogManager(spare) as manager:
        consumer = manager.open_log("log").consumer(ReadMarker.from_start())
        with LogManager(location) as producer:
            fill(producer.open_log("log", partitions=4))
        [copied] = kvlog.copy(location, spare).logs
        assert (copied.messages, copied.markers, copied.notes) == (12, ("m",), ())
        assert has_all(consumer.poll(timeout=0))


def test_a_copy_of_a_provisional_log_leaves_a_fixed_one_fixed(log, location, tmp_path):
    with LogManager(tmp_path / "spare") as manager:
        manager.open_log("log", partitions=1)
        kvlog.copy(location, tmp_path / "spare")
        with pytest.raises(ConfigError, match="shape is fixed"):
            manager.open_log("log", partitions=4)


def test_a_deleted_log_is_not_taken_for_one_that_has_grown(folder):
    with LogManager(folder) as manager, LogManager(folder, read_only=True) as looking:
        manager.open_log("log")
        old = looking.open_log("log")
        manager.delete_log("log")
        fill(manager.open_log("log", partitions=4))
        with pytest.raises(kvlog.LogNotFoundError):
            list(old.read())
