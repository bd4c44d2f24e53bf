"""Consumers that follow one key."""

import asyncio
import threading

import pytest

import kvlog
from kvlog import ConfigError, Cursor, LogManager, ReadMarker, aio
from kvlog.keys import following
from kvlog_readers import fetcher
from tests.support.aio import in_loop, new_threads
from tests.support.logs import contents, named, numbered
from tests.support.waiting import wait_for

START = ReadMarker.from_start()


def test_stored_messages_and_then_new_ones_with_no_gap_or_repeat(manager, location):
    log, got = manager.open_log("log", partitions=3), []

    def produce():
        with LogManager(location) as other:
            for content in numbered(300):
                other.open_log("log").add(content, b"%d" % (int(content) % 3))

    (producer := threading.Thread(target=produce)).start()
    marker = START
    while len(got) < 100:
        with log.consumer(marker, key="1") as consumer:
            got += consumer.poll(7, min_messages=min(7, 100 - len(got)), timeout=30)
            marker = ReadMarker.from_cursor(Cursor.parse(str(consumer.cursor)))
    producer.join()
    assert contents(got) == numbered(300)[1::3]


def test_from_now_seek_and_a_poll_that_does_not_wait(log):
    log.add(b"old", "key")
    with log.consumer(ReadMarker.from_now(), key="key") as consumer:
        for content in numbered(3):
            log.add(b"other")
            log.add(content, "key").result()
            assert contents(consumer.poll(timeout=0)) == [content]
        consumer.commit()
        consumer.seek(log.cursor("start"))
        assert next(iter(consumer)).content == b"old"
        assert contents(log.read(after=consumer.cursor, key="key")) == numbered(3)


def test_the_cursor_keeps_up_with_other_keys_and_the_feed_ends_with_its_followers(log):
    threads = new_threads()
    with log.consumer(START, key="quiet") as consumer:
        assert consumer.poll(timeout=0) == []
        log.add_many(numbered(50), "busy").result()
        wait_for(lambda: consumer.cursor == log.cursor("end"))
    wait_for(lambda: "kvlog-feed" not in {thread.name for thread in threads()})


def test_a_follower_that_falls_behind_goes_back_to_the_index(folder, monkeypatch):
    monkeypatch.setattr(following, "_INBOX_BYTES", 1000)
    with LogManager(folder) as manager:
        log = manager.open_log("log", codec=kvlog.JsonCodec())
        with log.consumer(START, key="k") as slow, log.consumer(START, key="k") as quick:
            assert slow.poll(timeout=0) == quick.poll(timeout=0) == []
            for number in range(50):
                log.add([number], "k")
                quick.poll(timeout=30)[0].value.clear()
            assert [m.value for m in slow.poll(min_messages=50)] == [[n] for n in range(50)]


def test_it_follows_a_log_that_gets_its_partitions_later(manager, location):
    with manager.open_log("log").consumer(START, key="k") as consumer:
        assert consumer.poll(timeout=0) == []
        with LogManager(location) as other:
            log = other.open_log("log", partitions=8)
            sent = {log.add(b"x", "k", partition=partition).result() for partition in range(8)}
        assert set(consumer.poll(min_messages=8, timeout=30)) == sent


def test_a_named_marker_is_refused(log):
    with pytest.raises(ConfigError, match="without a name"):
        log.consumer(named(), key="key")
    assert log.marker_names() == []


@in_loop
async def test_many_followers_read_each_message_once(folder, monkeypatch):
    async with aio.LogManager(folder) as manager:
        log = await manager.open_log("log")
        followers = [await log.consumer(START, key=key) for key in numbered(50)]
        await asyncio.gather(*(follower.poll(timeout=0) for follower in followers))
        decoded, decode = [], fetcher.decode_body
        monkeypatch.setattr(fetcher, "decode_body", lambda f: decoded.append(f.span) or decode(f))
        polls = asyncio.gather(*(follower.poll(timeout=30) for follower in followers))
        for key in numbered(50):
            await log.add(key, key)
        assert list(map(contents, await polls)) == [[key] for key in numbered(50)]
        assert sum(decoded) == 50
