import asyncio
import datetime
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import freezegun
import pytest

import kvlog
from kvlog import LogFullError, LogManager, ReadMarker
from kvlog_store.clock import NEVER
from tests.support.logs import contents, drained, named
from tests.support.processes import run, running
from tests.support.stores import store_of
from tests.support.waiting import wait_for

LIMIT = 256 * 1024
NOON = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)


def chunk(n):
    return (b"%d" % n).ljust(4000)


def fill(log):
    """Add until the log refuses, and return how many it took."""
    for n in range(1000):
        try:
            log.add(chunk(n)).result()
        except LogFullError:
            return n
    raise AssertionError("the log never filled up")


def test_keep_bytes_leaves_each_lane_its_newest_and_refuses_nothing(manager):
    log = manager.open_log("log", partitions=2, keep_bytes="100kB")
    log.add(b"quiet", partition=1)
    for n in range(200):
        log.add(chunk(n), partition=0).result()
    wait_for(lambda: len(list(log.read())) < 50)
    log.trim()
    quiet, *kept = contents(log.read())
    assert (quiet, kept) == (b"quiet", list(map(chunk, range(200 - len(kept), 200))))
    assert 15 <= len(kept) < 50
    log.add(bytes(500_000), partition=0).result()
    log.trim()
    assert contents(log.read())[-1] == bytes(500_000)


def test_ttl_removes_whole_timeslices_and_counts_the_loss(manager, caplog):
    with freezegun.freeze_time(NOON) as clock:
        log = manager.open_log("log", timeslice=60)
        assert drained(log) == []
        for n in range(5):
            log.add(b"%d" % n).result()
            clock.tick(60)
        log.configure(ttl=150)
        log.trim()
        marker = log.status().markers["m"]
        assert (marker.lag, marker.missed, marker.oldest_unread_age) == (2, 3, 120)
        assert drained(log) == [b"3", b"4"]
        assert log.status().markers["m"].missed == 3
        assert "3 messages were removed before marker 'm'" in caplog.text


def test_an_idle_log_expires_by_itself(manager):
    log = manager.open_log("log", ttl=0.05)
    log.add(b"a").result()
    wait_for(lambda: log.status().bytes == 0)
    log.configure(ttl=None)
    log.add(b"b")
    assert (drained(log), log.status().markers["m"].missed) == ([b"b"], 0)


def test_a_full_log_refuses_and_can_be_drained(manager):
    log = manager.open_log("log", max_bytes=LIMIT, delete_when_read=True)
    count = fill(log)
    assert LIMIT * 0.8 < log.status().bytes <= LIMIT + 16 * 1024
    with pytest.raises(LogFullError):
        log.add(chunk(0)).result()
    assert drained(log) == list(map(chunk, range(count)))
    log.add(b"room").result()
    assert drained(log) == [b"room"]


def test_delete_when_read_waits_for_every_marker(manager):
    log = manager.open_log("log", delete_when_read=True)
    log.add(b"a").result()
    assert log.trim().messages == 0
    log.drain(ReadMarker.from_start(), id)
    assert log.trim().messages == 0
    log.configure(delete_when_read=False)
    for name in ("fast", "slow"):
        drained(log, name)
    log.reset_marker("slow", "start")
    log.configure(delete_when_read=True)
    assert log.trim().messages == 0
    assert drained(log, "slow") == [b"a"]
    wait_for(lambda: log.status().messages == 0)


def test_a_blocked_producer_goes_on_as_readers_make_room(manager):
    log = manager.open_log("log", max_bytes=LIMIT, when_full="block", delete_when_read=True)
    producer = threading.Thread(target=lambda: log.add_many(map(chunk, range(200))).result())
    producer.start()
    wait_for(lambda: log.status().bytes > LIMIT * 0.8)
    assert producer.is_alive()
    got = []
    subscription = log.register_reader(named(), got.append)
    producer.join()
    subscription.wait_until_caught_up(30)
    assert contents(got) == list(map(chunk, range(200)))


def test_closing_does_not_wait_for_room_for_ever(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", max_bytes=LIMIT, max_write_time=0.1, send_delay=0.005)
        fill(log)
        log.configure(when_full="block")
        log.add(chunk(0))
        with pytest.raises(LogFullError):
            log.close()


def test_drop_oldest_keeps_the_newest(manager):
    log = manager.open_log("log", max_bytes=LIMIT, when_full="drop_oldest", buckets=2)
    drained(log)
    assert log.add_many(map(chunk, range(300))).result() == 300
    status = log.status()
    assert LIMIT / 2 < status.bytes <= LIMIT + 32 * 1024
    got = drained(log)
    assert chunk(299) in got
    assert len(got) + log.status().markers["m"].missed == status.appended == 300


def test_a_running_reader_accounts_for_every_message(manager):
    log, got = manager.open_log("log", max_bytes=LIMIT, when_full="drop_oldest"), []
    gate = threading.Event()
    subscription = log.register_reader(named(), lambda m: (gate.wait(), got.append(m)))
    log.add_many(map(chunk, range(600))).result()
    gate.set()
    subscription.wait_until_caught_up(30)
    assert 0 < log.status().markers["m"].missed == 600 - len(got)


def test_the_limit_holds_across_processes(folder):
    code = """
        log = LogManager(sys.argv[1]).open_log("log", max_bytes=2**20, when_full="drop_oldest")
        for _ in range(500):
            log.add(bytes(5000)).result()
    """
    with running(code, folder) as one, running(code, folder) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    on_disk = sum(path.stat().st_size for path in folder.rglob("*.dq"))
    assert 2**19 < on_disk < 2**20 + 64 * 1024


def test_thousands_of_timeslices_need_few_descriptors(folder):
    code = """
        import datetime, resource, freezegun
        from kvlog_store.fs import disk
        disk.sync = disk.sync_folder = lambda *_: None  # 15,000 syncs would only slow this down
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with freezegun.freeze_time("2026-01-01") as clock, LogManager(sys.argv[1]) as manager:
            log, got = manager.open_log("log", timeslice=1, send_delay=0), []
            follower = log.register_reader(ReadMarker.from_identifier_or_start("m"), got.append)
            for n in range(3000):
                log.add(b"%d" % n)
                clock.tick(1)
            follower.wait_until_caught_up(60)
            assert got == list(log.read()) and len(got) == 3000
            assert next(log.read(since=got[1234].timestamp)) == got[1234]
            with LogManager(sys.argv[1]) as other:
                other.open_log("log").configure(ttl=0.5)
                other.open_log("log").trim()
            assert log.status().messages == 0

            def deleted():
                return sum(not entry.stat().st_nlink for entry in os.scandir("/dev/fd"))

            for _ in range(600):
                if not deleted():
                    sys.exit(0)
                time.sleep(0.05)
            sys.exit("a deleted file stays open")
    """
    run(code, folder)
    assert not list(folder.rglob("*.dq"))


def test_an_async_reader_can_start_on_a_blocked_log(folder):
    async def main():
        async with kvlog.aio.LogManager(folder) as manager:
            options = {"max_bytes": LIMIT, "when_full": "block", "delete_when_read": True}
            log, got = await manager.open_log("log", **options), []
            adding = asyncio.create_task(log.add_many(list(map(chunk, range(100)))))
            while (await log.status()).bytes < LIMIT * 0.8:
                await asyncio.sleep(0.01)
            subscription = await log.register_reader(named(), got.append)
            await adding
            await subscription.wait_until_caught_up(30)
            return contents(got)

    assert asyncio.run(main()) == list(map(chunk, range(100)))


def test_delete_when_read_waits_for_a_marker_that_lost_its_name(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", delete_when_read=True)
        drained(log, "Slow One")
        log.add(b"a")
        drained(log, "fast")
    [name] = folder.rglob("name")
    name.unlink()
    kvlog.repair(folder)
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        assert (log.trim().messages, drained(log, "Slow One")) == (0, [b"a"])


def test_damage_in_one_lane_does_not_stop_ttl_in_the_others(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log", buckets=3)
        log.add_many([b"a"] * 3).result()
        log.configure(ttl=0.001)
        log.close()
        [damaged] = folder.glob("log.kvlog/0-0/*.dq")
        damaged.write_bytes(bytes(3 * 4096))
        log = manager.open_log("log")
        wait_for(lambda: list(folder.rglob("*.dq")) == [damaged])
        with pytest.raises(kvlog.CorruptionError):
            log.trim()


@pytest.mark.parametrize("paused_after", ["lane_info", "names", "load"])
def test_a_paused_trim_takes_nothing_from_a_new_marker(location, monkeypatch, paused_after):
    monkeypatch.setattr(kvlog.retention, "_INTERVAL", 1e6)
    with LogManager(location) as one, LogManager(location) as other, ThreadPoolExecutor() as pool:
        trimming, log = (m.open_log("log", delete_when_read=True) for m in (one, other))
        log.add(b"before")
        drained(log, "old")
        store = store_of(trimming)
        owner = store if paused_after == "lane_info" else store.markers
        real, joining = getattr(owner, paused_after), []

        def join():
            log.drain(ReadMarker.from_identifier_or_now("new"), id)
            log.add(b"after")
            drained(log, "old")

        def paused(*arguments):
            found = real(*arguments)
            if not joining:
                joining.append(pool.submit(join))
                wait(joining, 0.3)  # it may have to wait for the trim instead
            return found

        with monkeypatch.context() as patch:
            patch.setattr(owner, paused_after, paused)
            trimming.trim()
        joining[0].result()
        assert (drained(log, "new"), log.status().markers["new"].missed) == ([b"after"], 0)


@pytest.mark.parametrize(
    ("rule", "lifted"),
    [
        ({"ttl": 0.001}, {"ttl": None}),
        ({"ttl": 0.001}, {"ttl": 3600}),
        ({"delete_when_read": True}, {"delete_when_read": False}),
        ({"max_bytes": 64 * 1024, "when_full": "drop_oldest"}, {"max_bytes": None}),
        ({"max_bytes": 64 * 1024, "when_full": "drop_oldest"}, {"when_full": "refuse"}),
    ],
)
def test_a_pass_that_is_under_way_heeds_a_change_of_its_rule(location, monkeypatch, rule, lifted):
    with LogManager(location) as manager, LogManager(location) as other_manager:
        log, other = manager.open_log("log", partitions=1), other_manager.open_log("log")
        log.add_many(map(chunk, range(30))).result()
        expected, changing = list(map(chunk, range(30))), threading.Lock()
        oldest_segment = store_of(log).oldest_segment

        def change_first(lane):
            with changing:
                if len(expected) == 30:
                    other.configure(**lifted)
                    if "when_full" not in lifted:
                        other.add(chunk(30)).result()
                    expected.append(chunk(30))
                    drained(other)
            return oldest_segment(lane)

        other._handle.use().retention.task.cancel(NEVER)  # so that only this pass removes any
        monkeypatch.setattr(store_of(log), "oldest_segment", change_first)
        log.configure(**rule)
        log.trim()
        assert len(expected) == 31
        assert contents(log.read()) == expected[: 30 if "when_full" in lifted else 31]
