"""`copy` with `stop`."""

import asyncio
import datetime
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvlog
from kvlog import ConfigError, LogManager
from kvlog.copying.hold import hold_name
from kvlog.copying.run import Run
from kvlog.prometheus import Collector
from tests.copying.verbs import (
    add,
    following,
    kept,
    lags,
    open_log,
    read,
    status,
    stored,
    wait_until_kept,
)
from tests.support.damage import snapshot
from tests.support.formats import unpack
from tests.support.link import Link
from tests.support.logs import drained, named, numbered
from tests.support.waiting import wait_for


@pytest.fixture
def link(nats_location):
    with Link(nats_location) as link:
        yield link


def held(location, name="log"):
    """The follower's marker."""
    markers = status(location, name).markers
    return next((each for marker, each in markers.items() if "(kvlog " in marker), None)


def stopped():
    (stop := threading.Event()).set()
    return stop


@pytest.mark.parametrize("direction", ["to", "from"])
def test_it_follows_messages_markers_and_new_logs(folder, location, direction, source):
    ours, theirs = (source, location) if direction == "to" else (location, source)
    add(ours, numbered(3))
    with following(ours, theirs) as future:
        wait_until_kept(theirs, numbered(3))
        add(ours, numbered(3, 3))
        read(ours)
        add(ours, [], "new")
        wait_for(lambda: (lags(theirs), kept(theirs, "new")) == ({"m": 0}, []))
        add(ours, numbered(9), "new", partitions=3, ttl=3600)
        with open_log(ours) as log:
            log.reset_marker("m", "start")
        wait_for(lambda: (lags(theirs), len(kept(theirs, "new"))) == ({"m": 6}, 9))
        add(ours, [b"last"])
    assert (future.result().ok, future.result().messages) == (True, 16)
    for name in ("log", "new"):
        assert stored(theirs, name) == stored(ours, name)
        assert status(theirs, name).options == status(ours, name).options
        assert held(ours, name).lag == 0


def test_it_holds_what_a_faster_worker_has_read(source, link):
    add(source, numbered(2), delete_when_read=True)
    lag = []
    with following(source, link.url, progress=lag.append) as future, open_log(source) as log:
        wait_for(lambda: held(source))  # though the destination has never been reached
        log.add_many(numbered(100, 2)).result()
        drained(log)
        assert log.trim().messages == 0
        wait_for(lambda: lag and (lag[-1].done, lag[-1].total) == (0, 102) and lag[-1].lag > 0)
        samples = {
            (each.name, each.labels.get("marker")): each.value
            for metric in Collector(source).collect()
            for each in metric.samples
        }
        assert samples["kvlog_marker_lag_messages", held(source).name] == 102
        assert samples["kvlog_marker_oldest_unread_age_seconds", held(source).name] > 0
        link.mend()
        wait_for(lambda: log.trim() and not log.status().messages)
    assert (kept(link.url), future.result().ok) == (numbered(102), True)
    assert lags(link.url) == {"m": 0}


@pytest.mark.parametrize(("rename", "left"), [(None, 3), ("device-1", 0)])
def test_only_an_upload_counts_as_a_reader(source, backup, rename, left):
    add(source, numbered(3), delete_when_read=True)
    kvlog.copy(source, backup, "log", rename=rename, stop=stopped())
    with open_log(source) as log:
        log.trim()
    assert (held(source).lag, len(kept(source))) == (0, left)
    assert kept(backup, rename or "log") == numbered(3)


def test_what_other_retention_takes_is_counted_and_told(source, backup, caplog):
    add(source, numbered(2))
    kvlog.copy(source, backup, stop=stopped())
    add(source, numbered(3, 2))
    with open_log(source) as log:
        log.configure(ttl=0.001)
        wait_for(lambda: log.trim() and not log.status().messages)
    report = kvlog.copy(source, backup, stop=stopped())
    assert (report.ok, report.logs[0].missed, held(source).missed) == (False, 3, 3)
    assert "3 messages left the source" in caplog.text


@pytest.mark.parametrize("direction", ["to", "from"])
def test_it_waits_out_an_outage_also_at_its_start(source, nats_location, link, direction, caplog):
    ours, theirs = (source, nats_location) if direction == "to" else (nats_location, source)
    add(ours, [b"0"])
    with following(
        *(link.url if each == nats_location else each for each in (ours, theirs))
    ) as future:
        wait_for(lambda: "keeps trying" in caplog.text)
        for count in range(1, 3):
            link.mend()
            wait_until_kept(theirs, numbered(count))
            link.cut()
            add(ours, numbered(1, count))
        read(ours)
        link.mend()
        wait_for(lambda: lags(theirs) == {"m": 0})
    assert (stored(theirs), future.result().ok) == (stored(ours), True)


@pytest.mark.long
@pytest.mark.parametrize("fault", [Link.cut, Link.silence])
def test_it_stops_amid_an_outage_and_says_so(source, link, fault):
    add(source, [b"0"])
    link.mend()
    with following(source, link.url) as future:
        wait_until_kept(link.url, [b"0"])
        fault(link)
        add(source, [b"1"])
    assert not future.result().ok
    assert "nats://" in future.result().logs[0].error


def test_it_waits_for_a_source_and_outlasts_its_destruction(source, backup, caplog):
    with following(source, backup) as future:
        wait_for(lambda: "there are no logs" in caplog.text)
        add(source, numbered(3))
        read(source)
        wait_for(lambda: lags(backup) == {"m": 0} and not held(source).lag)
        shutil.rmtree(source / "log.kvlog" / "markers" / "m")  # as `rm -r` may begin
        shutil.rmtree(source)
    assert (kept(backup), lags(backup), source.exists()) == (numbered(3), {"m": 0}, False)
    assert not future.result().ok
    assert "no logs" in future.result().error


def test_a_log_can_be_deleted_and_created_again_beside_it(source, backup, caplog):
    for name in ("a", "b", "b.m.dead"):
        add(source, [b"old"], name)
    with following(source, backup) as future:
        wait_until_kept(backup, [b"old"], "b.m.dead")
        with LogManager(source) as manager:
            manager.delete_log("b")
        for name in "ba":
            add(source, [b"new"], name)
        wait_for(lambda: "delete it there" in caplog.text)
        wait_until_kept(backup, [b"old", b"new"], "a")
        assert kept(backup, "b") == [b"old"]
        with LogManager(backup) as manager:
            manager.delete_log("b")
        wait_until_kept(backup, [b"new"], "b")
    assert future.result().ok


def test_a_log_that_is_back_before_the_next_listing_is_followed_again(source, backup, monkeypatch):
    def list_logs(run, list_logs=Run.list_logs):
        if away.exists() and "b" not in run.logs:
            away.rename(source / "b.kvlog")
        return None if away.exists() else list_logs(run)

    away = source.with_name("away")
    monkeypatch.setattr(Run, "list_logs", list_logs)
    for name in "ab":
        add(source, [b"old"], name)
    with following(source, backup):
        wait_for(lambda: kept(backup, "b") and not held(source, "b").lag)
        (source / "b.kvlog").rename(away)
        wait_for(lambda: not away.exists())
        add(source, [b"new"], "b")
        wait_until_kept(backup, [b"old", b"new"], "b")


def test_a_standby_that_is_lost_is_made_again(source, backup):
    add(source, numbered(3))
    with following(source, backup):
        wait_until_kept(backup, numbered(3))
        os.rename(backup, backup.with_name("lost"))
        wait_until_kept(backup, numbered(3))


def test_it_ends_when_the_standby_is_taken_into_use(source, shared):
    add(source, numbered(3))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(kvlog.copy, source, shared, stop=(stop := threading.Event()))
        try:
            wait_until_kept(shared, numbered(3))
            add(shared, [b"own"])
            assert "branched at offset 3" in str(future.exception(30))
        finally:
            stop.set()
    assert kept(shared) == [*numbered(3), b"own"]


@pytest.mark.parametrize("branched", [False, True])
def test_a_follower_that_is_refused_leaves_no_marker(source, backup, branched):
    add(source, numbered(3))
    if branched:
        kvlog.copy(source, backup)
    add(backup, [b"own"])
    before = snapshot(source), snapshot(backup)
    with pytest.raises(ConfigError, match="other messages"):
        kvlog.copy(source, backup, stop=threading.Event())
    assert (snapshot(source), snapshot(backup)) == before


def test_it_tells_when_the_options_part_and_copies_a_last_new_log_whole(source, backup, caplog):
    add(source, numbered(3))
    with following(source, backup), open_log(source) as log:
        wait_until_kept(backup, numbered(3))
        log.configure(ttl=60)
        wait_for(lambda: "ttl is None in the destination, and 60.0 in the source" in caplog.text)
        add(source, numbered(2), "new")
        read(source, name="new")
    assert lags(backup, "new") == {"m": 0}


def test_a_second_address_of_the_source_is_refused(nats_location, link):
    add(nats_location, numbered(3))
    link.mend()
    with pytest.raises(ConfigError, match="two addresses"):
        kvlog.copy(nats_location, link.url, stop=threading.Event())
    assert (status(nats_location).standby, lags(nats_location)) == (False, {})


def test_a_log_of_an_older_release_is_followed_as_it_is(tmp_path, backup, caplog):
    before = snapshot(source := unpack("release-2", tmp_path / "source"))
    assert kvlog.copy(source, backup, "orders", stop=stopped()).ok
    assert (snapshot(source), stored(backup, "orders")) == (before, stored(source, "orders"))
    assert "holds no marker" in caplog.text


def test_many_waiting_messages_move_with_their_marker(source, location):
    with open_log(source) as log, following(source, location):
        for count in (3000, 6000):
            log.add_many(numbered(3000), deliver_at=datetime.timedelta(hours=1)).result()
            drained(log)
            wait_for(lambda n=count: lags(location) and status(location).markers["m"].waiting == n)
    assert kvlog.verify(location).ok
    with open_log(location) as log:
        log.add(b"now")
        assert (drained(log), log.status().markers["m"].waiting) == ([b"now"], 6000)


def test_a_markers_name_fits_whatever_the_destination():
    names = [hold_name(text, None) for text in ("/" + "é" * 300, "/" + "é" * 301, "/\udcff\n\0")]
    assert len(set(names)) == 3
    assert all(named(name) for name in names)


def test_from_asyncio(source, backup):
    async def main():
        seen, stop = asyncio.Queue(), asyncio.Event()
        task = asyncio.create_task(kvlog.aio.copy(source, backup, progress=seen.put, stop=stop))
        while (await seen.get()).done < 3:
            pass
        add(source, [b"last"])
        stop.set()
        assert (await task).messages == 4
        task = asyncio.create_task(kvlog.aio.copy(source, backup, stop=asyncio.Event()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        with LogManager(backup) as manager:
            manager.delete_log("log")
        return await kvlog.aio.copy(source, backup)

    add(source, numbered(3))
    assert asyncio.run(main()).messages == 4
