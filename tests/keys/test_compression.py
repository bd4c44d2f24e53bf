import os
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvlog
from kvlog import ConfigError, CorruptionError
from kvlog_store.format import compression
from kvlog_store.format.frames import (
    MAX_BODY_BYTES,
    Body,
    Frame,
    compressed,
    decode_body,
    encode_frame,
)
from kvlog_store.scan import frames_between
from tests.keys.verbs import START, open_log
from tests.support.logs import contents
from tests.support.stores import append_to, checkpoint, store_of

LINES = [
    b'{"event": "click", "page": "/products/%d", "user": %d}' % (n % 9, n) for n in range(3000)
]


def packed(log):
    return [frame.is_compressed for frame in frames_between(store_of(log), 0, 0, 2**40)]


def test_messages_read_back_the_same_in_fewer_bytes(manager):
    log = manager.open_log("log", compression="zstd")
    log.add_many(LINES, "k").result()
    rich = log.add(LINES[0] * 9, "r", headers=[("a", None)], event_time=START, idempotency_key="i")
    assert list(log.read(key="r")) == [rich.result()]
    assert contents(log.read())[:-1] == LINES
    assert all(packed(log))
    assert log.status().bytes < sum(map(len, LINES)) / 5


def test_only_frames_that_shrink_are_compressed_and_only_while_it_is_on(log):
    for option, content in [
        (None, bytes(9000)),
        ("zstd", bytes(9000)),
        ("zstd", os.urandom(9000)),
        ("zstd", b""),
        (None, bytes(9000)),
    ]:
        log.configure(compression=option)
        assert log.add(content).result() == next(log.read(last=1))
        checkpoint(log)
    assert packed(log) == [False, True, False, False, False]


def test_max_bytes_counts_stored_bytes(manager):
    log = manager.open_log("log", compression="zstd", max_bytes=64 * 1024)
    for _ in range(4):
        log.add(bytes(1_000_000)).result()
    assert log.status().messages == 4


def test_frames_that_unpack_to_much_are_not_joined_into_one_batch(folder):
    with open_log(folder, compression="zstd") as log:
        for _ in range(5):
            log.add(bytes(1_000_000)).result()
        assert [len(batch) for batch in log.read_batches()] == [1] * 5


def test_the_option_is_checked():
    with (
        pytest.raises(ConfigError, match="'zstd', not 'gzip'"),
        open_log("memory://", compression="gzip"),
    ):
        pass


def with_payload(payload, size):
    return Frame(1, 0, struct.pack("<BIII", 0xC1, 32, 1, size) + payload)


@pytest.fixture(scope="module")
def bomb():
    compressor = compression.zstd().ZstdCompressor(1)
    return b"".join(compressor.compress(bytes(2**22)) for _ in range(64)) + compressor.flush()


@pytest.mark.parametrize("stated", [1000, MAX_BODY_BYTES + 1, 2**32 - 1])
def test_a_frame_that_unpacks_past_its_limit_is_damage(bomb, stated, folder):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptionError, match="unpack"):
            decode_body(with_payload(bomb, stated))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    with open_log(folder) as log:
        append_to(store_of(log), 0, [with_payload(bomb, stated)])
    assert "unpack" in kvlog.verify(folder).damage[0].problem
    assert kvlog.repair(folder).lost == 1


def test_a_compressed_body_holds_no_further_one():
    inner = compressed(encode_frame(Body("s", 0, [bytes(500)]), 0)).body
    with pytest.raises(CorruptionError):
        decode_body(with_payload(compression.compress(inner), len(inner)))


@given(st.data())
def test_any_change_to_a_compressed_body_gives_messages_or_an_error(data):
    body = bytearray(compressed(encode_frame(Body("s", 0, LINES[:5]), 0)).body)
    body[data.draw(st.integers(5, len(body) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        found = decode_body(Frame(5, 0, bytes(body[: data.draw(st.integers(1, len(body)))])))
    except CorruptionError:
        return
    assert len(found.contents) == 5
