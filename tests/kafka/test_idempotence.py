"""An idempotent producer's batches are stored once and in order, whatever happens in between."""

from unittest import mock

import pytest

from kvlog import LogManager, StoreError
from kvlog.kafka import producers
from kvlog.kafka.protocol import apis
from kvlog_store.folder.log import FolderLog
from kvlog_store.protocol import AppendResult
from tests.kafka.server import ServerProcess
from tests.kafka.wire import batch, record
from tests.support.logs import contents, numbered
from tests.support.processes import running

OUT_OF_ORDER = "OUT_OF_ORDER_SEQUENCE_NUMBER"


def pair(producer, sequence, epoch=0):
    values = numbered(2, sequence)
    records = [record(value, b"key " + value) for value in values]
    return batch(*records, producer=producer, epoch=epoch, sequence=sequence)


@pytest.fixture
def restarted(broker, start, connect):
    def restarted():
        broker.close()
        return connect(start())

    return restarted


def test_a_repeat_gets_the_first_offset_and_a_gap_is_refused(wire):
    me, other = wire.producer_id(), wire.producer_id()
    assert wire.produce(pair(me, 2)) == OUT_OF_ORDER
    sequences = [0, 0, 2, 6, 4, 2, 0, 3, 6]
    for sequence in sequences:  # all at once, so that repeats meet within a commit too
        wire.send_batches({("t", 0): pair(me, sequence)})
    outcomes = [wire.produced()[0] for _ in sequences]
    assert outcomes == [0, 0, 2, OUT_OF_ORDER, 4, 2, 0, OUT_OF_ORDER, 6]
    assert (wire.produce(pair(other, 0)), wire.produce(pair(me, 0), lane=1)) == (8, 0)
    assert wire.values() == numbered(8) + numbered(2)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_newer_epoch_starts_from_zero_and_fences_the_older(wire, restarted, restarts):
    me = wire.producer_id()
    assert [wire.produce(pair(me, 0, epoch)) for epoch in (0, 1)] == [0, 2]
    wire = restarted() if restarts else wire
    assert wire.produce(pair(me, 2, epoch=0)) == "INVALID_PRODUCER_EPOCH"
    assert wire.produce(pair(me, 0, epoch=1)) == 2
    assert wire.produce(pair(me, 2, epoch=2)) == OUT_OF_ORDER
    assert wire.produce(pair(me, 0, epoch=2)) == 4


def test_after_a_sigkill_the_log_tells_each_repeat(location, connect, cleanup):
    if location.startswith("memory"):
        pytest.skip("it ends with its process")
    server = cleanup.enter_context(ServerProcess(location))
    wire = connect(server)
    wire.create(configs={"compression.type": "zstd"})
    me, silent = wire.producer_id(), wire.producer_id()
    log, offsets = cleanup.enter_context(LogManager(location)).open_log("t"), []
    for sequence in range(0, 14, 2):
        offsets.append(wire.produce(pair(me, sequence)))
        log.add_many([b"embedded"] * 300).result()
    server.restart()
    wire = connect(server)
    assert wire.producer_id() not in (me, silent)
    assert wire.produce(batch(b"silent", producer=silent)) == 2114
    assert [wire.produce(pair(me, sequence)) for sequence in range(4, 14, 2)] == offsets[2:]
    assert [wire.produce(pair(me, sequence)) for sequence in (16, 14)] == [OUT_OF_ORDER, 2115]
    assert [each for each in contents(log.read()) if each.isdigit()] == numbered(16)


def test_a_batch_that_was_written_and_never_confirmed_is_found(folder, embedded, start, connect):
    """The embedded manager keeps the log open, so no recovery brings the batch to light."""
    log = embedded.open_log("t")
    log.add(b"embedded").result()
    dies_before_the_sync = """
        from kvlog.kafka import Broker
        from kvlog_store.fs import disk
        with Broker(sys.argv[1]) as broker:
            print(broker.bootstrap_servers, flush=True)
            input()
            disk._flush = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
            print(flush=True)
            broker.wait()
    """
    with running(dies_before_the_sync, folder) as process:
        process.address = process.stdout.readline().strip()
        wire = connect(process)
        me = wire.producer_id()
        assert wire.produce(pair(me, 0)) == 1
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        wire.send_batches({("t", 0): pair(me, 2)})
        assert wire.read() is None
    assert connect(start()).produce(pair(me, 2)) == 3
    assert contents(log.read()) == [b"embedded", *numbered(4)]


@pytest.mark.parametrize("stored", [False, True])
def test_after_a_failed_append_the_log_decides(wire, monkeypatch, stored):
    me, append = wire.producer_id(), FolderLog.write
    wire.produce(pair(me, 0))

    def failing(log, requests):
        if stored:
            append(log, requests)
        return [AppendResult([], StoreError("the sync has failed")) for _ in requests]

    with monkeypatch.context() as patch:
        patch.setattr(FolderLog, "write", failing)
        assert wire.produce(pair(me, 2)) == "REQUEST_TIMED_OUT"
    assert wire.produce(pair(me, 4)) == (4 if stored else "KAFKA_STORAGE_ERROR")
    assert [wire.produce(pair(me, sequence)) for sequence in (0, 2, 4)] == [0, 2, 4]
    assert wire.values() == numbered(6)


@pytest.mark.parametrize("stored", [False, True])
def test_a_search_that_fails_lets_no_later_batch_overtake(wire, restarted, monkeypatch, stored):
    me = wire.producer_id()
    for sequence in (0, 2) if stored else ():
        wire.produce(pair(me, sequence))
    wire = restarted()
    with monkeypatch.context() as patch:
        patch.setattr(FolderLog, "seek_time", mock.Mock(side_effect=StoreError("it is away")))
        assert wire.produce(pair(me, 0)) == "KAFKA_STORAGE_ERROR"
    assert wire.produce(pair(me, 2)) == (2 if stored else OUT_OF_ORDER)
    assert [wire.produce(pair(me, sequence)) for sequence in (0, 2)] == [0, 2]
    assert wire.values() == numbered(4)


def test_a_small_batch_does_not_overtake_one_that_a_full_log_has_refused(wire, embedded):
    log, me = embedded.open_log("full", max_bytes=32_768, when_full="block"), wire.producer_id()
    log.add(bytes(10_000)).result()
    large, small = batch(bytes(20_000), producer=me), batch(b"small", producer=me, sequence=1)
    assert [wire.produce(each, "full") for each in (large, small)] == [
        "REQUEST_TIMED_OUT",
        "KAFKA_STORAGE_ERROR",
    ]
    log.configure(max_bytes=None)
    assert [wire.produce(each, "full") for each in (large, small)] == [1, 2]


def test_a_batch_that_has_lost_messages_is_still_known(wire, embedded, restarted):
    me = wire.producer_id()
    assert [wire.produce(pair(me, sequence)) for sequence in (0, 2, 4)] == [0, 2, 4]
    for key in ("key 0", "key 3", "key 4", "key 5"):
        embedded.open_log("t").erase(key)
    wire = restarted()
    assert [wire.produce(pair(me, sequence)) for sequence in (0, 2, 6)] == [0, 2, 6]
    assert wire.values() == [b"1", b"2", b"6", b"7"]


def test_sequences_wrap_and_message_ids_do_not(wire, embedded, restarted):
    last = 2**31 - 1
    assert [wire.produce(pair(7, sequence)) for sequence in (last - 2, last, 1)] == [0, 2, 4]
    wire = restarted()
    assert [wire.produce(pair(7, sequence)) for sequence in (last, 1, 3)] == [2, 4, 6]
    assert [m.id for m in embedded.open_log("t").read()] == list(range(last - 2, last + 6))


def test_a_producer_that_memory_had_no_room_for_is_found_again(wire, monkeypatch):
    monkeypatch.setattr(producers, "_REMEMBERED", 3)
    every = [7, 8, *(wire.producer_id() for _ in range(4))]
    for _ in range(2):
        assert [wire.produce(pair(each, 0)) for each in every] == list(range(0, 12, 2))


def test_a_producer_goes_on_in_a_topic_that_was_created_anew(wire):
    me = wire.producer_id()
    wire.produce(pair(me, 0))
    wire.ask(apis.DELETE_TOPICS, topic_names=["t"])
    wire.create()
    assert [wire.produce(pair(me, 2)) for _ in range(2)] == [0, 0]
