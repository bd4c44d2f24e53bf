"""Kafka's clients see the same in merged frames as in the small ones."""

import uuid
from random import Random

import pytest

from kvlog import LogManager
from kvlog_store.format.frames import decode_body, keeping
from kvlog_store.format.merging import merged
from kvlog_store.scan import frames_between
from tests.kafka.test_idempotence import OUT_OF_ORDER, pair
from tests.kafka.wire import batch, records_in
from tests.support.merging import merged_at_random, rows, small_frames
from tests.support.stores import append_to, store_of


@pytest.fixture
def serving(start, connect, cleanup):
    """A connection to a new broker, whose topic `t` has these frames."""

    def serving(frames, location=None):
        location = location or f"memory://{uuid.uuid4().hex}"
        store = store_of(cleanup.enter_context(LogManager(location)).open_log("t", partitions=1))
        if frames:
            append_to(store, 0, frames, 0)
        return connect(start(location)), store

    return serving


@pytest.mark.parametrize("seed", range(2))
def test_fetches_and_searches_by_time(serving, location, seed):
    lane = small_frames(random := Random(seed), 200)
    (plain, _), (wire, _) = serving(lane), serving(merged_at_random(random, lane), location)

    def records(wire, offset):
        found = []
        while more := records_in(wire.fetch(offset, each=5000).records):
            found, offset = found + more, more[-1].offset + 1
        return list(map(repr, found))

    for offset, time_us, *_ in random.sample(rows(lane), 6):
        assert records(wire, offset) == records(plain, offset)
        found, expected = wire.offset_at(time_us // 1000), plain.offset_at(time_us // 1000)
        assert (found.offset, found.timestamp) == (expected.offset, expected.timestamp)


@pytest.fixture
def produced(serving):
    """One merged frame, in which producer 7 has the sequences 0 to 9 and another a message."""
    wire, store = serving([])
    batches = [
        pair(7, 0),
        pair(7, 2),
        batch(b"other", producer=8),
        *(pair(7, n) for n in (4, 6, 8)),
    ]
    assert list(map(wire.produce, batches)) == [0, 2, 4, 5, 7, 9]
    [frame] = merged(list(frames_between(store, 0, 0, 11)), compress=True)
    return frame


def test_repeats_are_found_in_a_merged_frame(serving, produced, location):
    wire, _ = serving([produced], location)
    assert [wire.produce(pair(7, n)) for n in (8, 0, 6, 2, 4)] == [9, 0, 7, 2, 5]
    assert wire.produce(batch(b"other", producer=8)) == 4
    assert [wire.produce(pair(7, n)) for n in (9, 12, 10)] == [OUT_OF_ORDER, OUT_OF_ORDER, 11]


def test_one_message_that_compaction_has_left_tells_a_repeat(serving, produced, location):
    wire, _ = serving([keeping(produced, decode_body(produced), [1, 4, 6, 9])], location)
    assert [wire.produce(pair(7, n)) for n in (8, 0, 4, 10)] == [9, 0, 5, 11]
