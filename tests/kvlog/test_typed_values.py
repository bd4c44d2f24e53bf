"""The API takes durations, sizes, choices, times and places as the command line does."""

import asyncio
import datetime

import pytest
from freezegun import freeze_time

import kvlog.aio
from kvlog import ConfigError, LogManager, ReadMarker, Retry
from tests.support.logs import contents
from tests.support.processes import run

SECOND_DAY = datetime.datetime(2026, 3, 2, tzinfo=datetime.UTC)


@pytest.fixture
def days(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        for day in "2026-02-27", "2026-03-04":
            with freeze_time(day):
                log.add(day.encode()).result()
        yield log


def test_options_in_a_fresh_interpreter(folder):
    code = """
        with LogManager(sys.argv[1]) as manager:
            typed = dict(ttl="7d", max_bytes="500MB", when_full="drop-oldest", send_delay="5ms")
            log = manager.open_log("log", compression="ZSTD", **typed)
            assert manager.open_log("log", **typed) is log
            options = log.status().options
            print(options.ttl, options.max_bytes, options.when_full, options.compression)
            log.configure(ttl="none", max_bytes="2 GiB")
            print(log.status().options.ttl, log.status().options.max_bytes)
            log.flush("30s")
    """
    assert run(code, folder).stdout == "604800.0 500000000 drop_oldest zstd\nNone 2147483648\n"


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("ttl", "6m", "minutes or months"),
        ("tombstone_ttl", "6m", "minutes or months"),
        ("ttl", "7", "needs a unit"),
        ("ttl", "-1", "for no limit, write none"),
        ("max_bytes", "500M", "500MB or 500MiB"),
    ],
)
def test_an_unclear_option_creates_nothing(folder, name, typed, cause):
    with LogManager(folder) as manager, pytest.raises(ConfigError, match=f"^{name}: .*{cause}"):
        manager.open_log("log", **{name: typed})
    assert not folder.exists()


@pytest.mark.parametrize(
    "time", [SECOND_DAY.date(), 1772409600, 1772409600.5, "1772409600", "2026-03-02 14:30"]
)
def test_times(days, time):
    assert contents(days.read(since=time)) == [b"2026-03-04"]
    assert contents(days.read(until=time)) == [b"2026-02-27"]
    assert days.cursor(time).offsets == (1,)
    assert days.drain(ReadMarker.from_identifier_or_time("m", time), id) == 1
    days.reset_marker("m", time)
    assert days.status().markers["m"].lag == 1
    assert abs(days.add(b"", event_time=time).result().event_time - SECOND_DAY).days < 2


@pytest.mark.parametrize(
    ("time", "cause"), [(20260301, "could be a date"), (1772409600000, "milliseconds")]
)
def test_a_number_that_is_no_plain_count_of_seconds_is_refused(days, time, cause):
    for use in days.read, days.cursor, ReadMarker.from_time:
        with pytest.raises(ConfigError, match=cause):
            use(time)


def test_words_for_the_ends(location):
    with LogManager(location) as manager:
        log = manager.open_log("log")
        log.add_many([b"a", b"b"])
        log.drain(ReadMarker.from_identifier_or_start("m"), id)
        for words, offset in (
            ("earliest Beginning oldest smallest", 0),
            ("LATEST newest", 2),
        ):
            for word in words.split():
                log.reset_marker("m", word)
                assert log.status().markers["m"].lag == len(list(log.read(word))) == 2 - offset
                assert log.drain(ReadMarker.from_time(word), id) == 2 - offset
                assert log.cursor(word).offsets == (len(list(log.read(until=word))),) == (offset,)
        with pytest.raises(ConfigError, match="not a time"):
            log.add(b"c", event_time="latest")


def test_readers_options(days):
    marker = ReadMarker.from_start()
    with days.register_reader(marker, id, order="Key", backoff=("10ms", "1min")) as subscription:
        subscription.wait_until_caught_up("30s")
    with days.consumer(marker) as consumer:
        assert len(consumer.poll(min_messages=2, timeout="30s")) == 2
    assert Retry(after="2min").after == 120


def test_asyncio(days, folder):
    async def main():
        async with kvlog.aio.LogManager(folder.as_uri()) as manager:
            log = await manager.open_log("log", send_delay="1ms")
            await log.configure(max_bytes="1GB")
            await log.flush("30s")
            assert (await log.cursor("latest")).offsets == (2,)
            return [message.content async for message in log.read(SECOND_DAY.date())]

    assert asyncio.run(main()) == [b"2026-03-04"]
    assert days.status().options.max_bytes == 10**9
