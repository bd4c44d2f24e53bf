import array
import asyncio
import collections
import concurrent.futures
import copy
import datetime
import enum
import pickle
import sys
import threading

import pytest

import kvlog
from kvlog import LogManager
from kvlog_store.format.partitioners import hash_key
from tests.support.logs import contents, numbered
from tests.support.stores import store_of
from tests.support.waiting import wait_for

MIB = 1024 * 1024


@pytest.fixture
def slow(manager):
    """A log that sends nothing by itself while a test runs."""
    return manager.open_log("slow", send_delay=600)


def test_the_confirmed_message_is_the_one_that_is_read(manager):
    log = manager.open_log("log", partitions=4, buckets=2)
    before = datetime.datetime.now(datetime.UTC)
    futures = [
        log.add(b"%d" % n, f"k{n % 5}", headers={"n": str(n)} if n % 2 else None) for n in range(20)
    ]
    sent = [future.result() for future in futures]
    assert list(log.read()) == sent
    assert len(set(sent)) == 20
    message = sent[3]
    assert (message.content, message.key, message.headers) == (b"3", b"k3", {"n": "3"})
    assert before <= message.timestamp <= datetime.datetime.now(datetime.UTC)
    assert message != sent[4]


def test_a_message_is_read_only_and_can_be_copied(log):
    log.add(b"a", "k", headers={"h": "v"})
    [message] = log.read()
    for name in ("content", "key", "id", "timestamp"):
        with pytest.raises(AttributeError):
            setattr(message, name, None)
    message.headers["h"] = "changed"
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message
    assert message.headers == {"h": "v"}


def test_sizes_from_nothing_to_the_limit(log):
    sent = [b"", b"x", bytes(range(256)) * 16, b"y" * 4089, b"z" * (64 * MIB), b""]
    for content in sent:
        log.add(content, key=b"k" * 65536)
    assert contents(log.read()) == sent


def test_mutable_content_is_copied(slow):
    buffer = bytearray(b"one")
    slow.add(buffer, key=buffer)
    slow.add(memoryview(b"a-b-c")[::2])
    slow.add(array.array("B", [1, 2]))
    slow.add_many([buffer, b"x"])
    buffer[:] = b"two"
    assert contents(slow.read()) == [b"one", b"abc", b"\1\2", b"one", b"x"]
    assert next(slow.read()).key == b"one"


def test_the_key_hash_is_fixed():
    assert [hash_key(key) for key in (b"", b"a", b"customer-7")] == [
        0x2D06800538D394C2,
        0xE6C632B61E964E1F,
        0xFBEA082C2997EE28,
    ]


def test_a_key_keeps_its_partition_and_similar_keys_spread(manager):
    log = manager.open_log("log", partitions=4, send_delay=0.005)
    for n in range(800):
        log.add(b"%d" % n, f"customer-{n % 200}")
    log.add(b"800", b"customer-0")
    log.add(b"801", b"")
    messages = list(log.read())
    assert all(m.partition == hash_key(m.key) % 4 for m in messages)
    assert min(collections.Counter(m.partition for m in messages).values()) > 120
    assert contents(messages) == numbered(802)


def test_buckets_take_turns_message_by_message(manager):
    log = manager.open_log("log", buckets=3)
    log.add_many(numbered(4)).result()
    log.add(b"4").result()
    log.add_many(iter(numbered(5, 5)))
    assert [(m.content, m.bucket) for m in log.read()] == [(b"%d" % n, n % 3) for n in range(10)]


def test_keyless_messages_spread_evenly(manager):
    log = manager.open_log("log", partitions=4, send_delay=600)
    log.add_many(numbered(4000)).result()
    for _ in range(8):
        log.add(b"x").result()
    assert [lane.messages for lane in log.status().lanes] == [1002] * 4


def test_a_batch_leaves_after_the_delay_or_when_it_is_full(manager):
    wait_for(manager.open_log("delay", send_delay=0.01).add(b"a").done)
    log = manager.open_log("size", send_delay=600, send_batch_size=3)
    futures = [log.add(b"a"), log.add(b"b")]
    assert not futures[0].done()
    log.add(b"c")
    wait_for(futures[0].done)


def test_immediate_mode_stores_before_it_returns(manager):
    log = manager.open_log("log", send_delay=0)
    assert log.add(b"a").done()
    assert log.add_many(iter([b"b", b"c"])).done()
    assert log.status().messages == 3


@pytest.mark.parametrize("timeout", [None, 30])
def test_waiting_sends_the_batch(slow, timeout):
    future = slow.add(b"a")
    assert isinstance(future, concurrent.futures.Future)
    assert not future.cancel()
    assert future.result(timeout).content == b"a"
    assert (future.done(), future.cancelled(), future.exception()) == (True, False, None)


def test_futures_work_with_the_standard_library(log):
    futures = [log.add(content) for content in numbered(50)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert not concurrent.futures.wait([*futures, pool.submit(int)], 30).not_done
    futures += [log.add(content) for content in numbered(50, 50)]
    done = [future.result() for future in concurrent.futures.as_completed(futures, 30)]
    assert sorted(contents(done), key=int) == numbered(100)

    async def add():
        return await asyncio.wrap_future(log.add_many([b"a", b"b"]))

    assert asyncio.run(add()) == 2


def test_done_callbacks_may_add_and_wait(log):
    results = []

    def again(future):
        results.append(future.result().content)
        if len(results) < 20:
            log.add(b"sync").result(30)
            log.add(bytes(MIB)).add_done_callback(again)

    log.add(b"first").add_done_callback(again)
    wait_for(lambda: len(results) == 20)
    assert log.status().messages == 39


@pytest.mark.parametrize("send_delay", [0, 0.005])
def test_threads_keep_their_order_and_share_commits(manager, send_delay):
    log = manager.open_log("log", partitions=2, send_delay=send_delay)

    def produce(thread):
        return [log.add(content, str(thread)).result() for content in numbered(50)]

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        sent = list(pool.map(produce, range(16)))
    stored = list(log.read())
    for thread in range(16):
        assert [m for m in stored if m.key == b"%d" % thread] == sent[thread]
    assert len({m.id for m in stored}) == 800


def test_a_full_buffer_blocks_the_caller(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", send_delay=600)
        accepted = []

        def produce():
            accepted.extend(log.add(bytes(MIB)) for _ in range(40))

        producer = threading.Thread(target=produce)
        with log._handle.sender.commit_lock:  # as while a commit is slow
            producer.start()
            wait_for(lambda: accepted and accepted[0].batch.leader)
            assert len(accepted) <= 8
        producer.join()
        assert sum(1 for _ in log.read()) == 40


def test_add_many_takes_any_iterable(log):
    def reused():
        buffer = bytearray(1)
        for buffer[0] in b"xyz":
            yield buffer

    given = [numbered(10_000), tuple(numbered(3)), reused(), {b"s"}, [], [bytes(MIB)] * 20]
    assert [log.add_many(each, "k").result() for each in given] == [10_000, 3, 3, 1, 0, 20]
    stored = contents(log.read())
    assert stored[:10_007] == [*numbered(10_000), *numbered(3), b"x", b"y", b"z", b"s"]


@pytest.mark.parametrize(
    "content",
    [
        bytearray(b"ab"),
        memoryview(b"a-b-")[::2],
        memoryview(b"ab").cast("H"),
        array.array("B", b"ab"),
        type("Subclass", (bytes,), {})(b"ab"),
    ],
)
def test_add_many_takes_each_kind_of_buffer(log, content):
    assert log.add_many([b"", content]).result() == 2
    assert contents(log.read()) == [b"", b"ab"]


@pytest.mark.parametrize("wrong", ["YWJj", "", None, 5, [1], {}, enum.Enum("E", {"A": b"a"}).A])
def test_add_many_takes_nothing_else_for_bytes(log, wrong):
    with pytest.raises(TypeError, match="accepted 1 messages"):
        log.add_many([b"a", wrong])
    assert contents(log.read()) == [b"a"]


def test_a_list_may_be_changed_and_followed_after_add_many(slow):
    given = [b"a", b"b"]
    slow.add_many(given)
    given[0] = b"changed"
    assert slow.add(b"c", "key").result().id == 2
    assert [(m.content, m.key) for m in slow.read()] == [(b"a", None), (b"b", None), (b"c", b"key")]
    assert given == [b"changed", b"b"]


def test_add_many_says_how_far_it_came(log):
    def failing():
        yield b"c"
        raise KeyError("source")

    with pytest.raises(TypeError, match="accepted 2 messages"):
        log.add_many([b"a", b"b", "text", b"never"])
    with pytest.raises(KeyError, match="accepted 1 messages") as caught:
        log.add_many(failing())
    assert caught.value.accepted == 1
    assert contents(log.read()) == [b"a", b"b", b"c"]


def test_a_transaction_is_one_frame_in_one_lane(manager):
    log = manager.open_log("log", partitions=3, buckets=2, send_delay=600)
    log.add(b"before", "other")
    with log.transaction() as transaction:
        for content in numbered(10_000):
            transaction.add(content)
        assert log.status().messages == 0
    assert log.status().messages == 10_001
    messages = [m for m in log.read() if m.key is None]
    assert contents(messages) == numbered(10_000)
    assert len({(m.partition, m.bucket) for m in messages}) == 1
    with pytest.raises(kvlog.LogClosedError):
        transaction.add(b"late")


def test_a_failed_transaction_stores_nothing(log):
    def overfill():
        with log.transaction("k") as transaction:
            transaction.add(bytes(64 * MIB))
            transaction.add(b"x")

    with pytest.raises(kvlog.MessageTooLargeError):
        overfill()
    assert list(log.read()) == []


def test_each_opening_is_a_new_sender(location):
    identities = set()
    for _ in range(3):
        with LogManager(location, sender_id="web") as manager:
            message = manager.open_log("log").add(b"a").result()
            identities.add((message.sender_id, message.id))
    assert len(identities) == 3
    assert message.sender_id.startswith("web-")


def test_an_error_is_raised_once(manager, caplog):
    log = manager.open_log("log", max_bytes=100_000, send_delay=600)
    log.add(bytes(200_000))
    with pytest.raises(kvlog.LogFullError):
        log.flush()
    assert "1 of its messages failed" in caplog.text
    log.flush()
    with pytest.raises(kvlog.LogFullError):
        log.add(bytes(200_000)).result()
    log.flush()
    future = log.add(bytes(200_000))
    with pytest.raises(kvlog.LogFullError):
        log.close()
    assert future in concurrent.futures.wait([future]).done
    assert isinstance(future.exception(), kvlog.LogFullError)
    log.close()


def test_a_done_callback_that_exits_does_not_stop_later_batches(log):
    futures = [log.add(b"a") for _ in range(3)]
    for future in futures:
        future.add_done_callback(lambda _: threading.current_thread().daemon and sys.exit())
    wait_for(futures[-1].done)
    for content in numbered(3):
        wait_for(log.add(content).done, 5)


def test_a_timed_wait_behind_another_threads_commit_is_served(slow, monkeypatch):
    store, entered, go_on = store_of(slow), threading.Event(), threading.Event()
    write = store.write
    monkeypatch.setattr(store, "write", lambda r: (entered.set(), go_on.wait(), write(r))[2])
    first = threading.Thread(target=slow.add(b"a").result)
    first.start()
    entered.wait()
    second = slow.add(b"b")
    with pytest.raises(TimeoutError):
        second.result(0.05)
    go_on.set()
    wait_for(second.done, 5)
    first.join()
