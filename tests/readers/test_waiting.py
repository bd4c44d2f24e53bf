"""Messages that wait for their time or for a retry, across closes and rebalances."""

import datetime
import pickle

import freezegun
import pytest

import kvlog
from kvlog import ConfigError, LogManager, ReadMarker, Retry, aio
from kvlog.prometheus import Collector
from tests.keys.verbs import files_with
from tests.support.aio import in_loop
from tests.support.jobs import Jobs, add_keyed, dead, lanes
from tests.support.logs import contents, drained, named, numbered
from tests.support.processes import run
from tests.support.stores import checkpoint
from tests.support.waiting import wait_for

HOUR = datetime.timedelta(hours=1)
SOON = datetime.timedelta(seconds=0.3)

in_a_folder = pytest.mark.parametrize("location", ["folder"], indirect=True)
in_each_order = pytest.mark.parametrize("order", ["lane", "key", "none"])
as_jobs = pytest.mark.parametrize("order", ["key", "none"])


def now():
    return datetime.datetime.now(datetime.UTC)


def later(hours=2):
    return freezegun.freeze_time(now() + hours * HOUR, tick=True)


def counts(log):
    marker = log.status().markers["m"]
    return marker.lag, marker.waiting


def work(log, reader, **options):
    with log.register_reader(named(), reader, **options) as subscription:
        subscription.wait_until_caught_up(30)


@in_each_order
def test_a_scheduled_message_is_not_early_and_holds_up_nothing(log, order):
    got = []
    log.add(b"much later", "key", deliver_at=HOUR)
    soon = log.add(b"soon", "key", deliver_at=SOON).result()
    log.add(b"overdue", "key", deliver_at=-HOUR)
    log.add(b"now", "key")
    with log.register_reader(named(), lambda m: got.append((m, now())), order=order):
        wait_for(lambda: len(got) == 3)
    assert [m.content for m, _ in got if m != soon] == [b"overdue", b"now"]
    assert all(at >= m.deliver_at for m, at in got if m.deliver_at)
    assert (counts(log), lanes(log)[0].stuck, lanes(log)[0].oldest_unread) == ((0, 1), None, None)


def test_only_what_follows_the_log_gets_it_early(log):
    sent = log.add(b"later", deliver_at=(time := now() + HOUR)).result()
    log.add(b"now")
    checkpoint(log)
    stored, plain = log.read()
    assert (stored, stored.deliver_at, plain.deliver_at, stored.attempt) == (sent, time, None, 1)
    assert pickle.loads(pickle.dumps(stored)) == stored
    with log.consumer(ReadMarker.from_start()) as consumer:
        assert consumer.poll(timeout=0) == [stored, plain]
    assert log.drain(ReadMarker.from_start(), id) == 1
    assert (list(log.peek(named())), drained(log), list(log.peek(named()))) == (
        [plain],
        [b"now"],
        [],
    )
    with later():
        assert (counts(log), list(log.peek(named()))) == ((1, 0), [stored])
        assert log.status().markers["m"].oldest_unread_age < 1.5 * 3600
        assert (drained(log), drained(log)) == ([b"later"], [])


def test_a_named_consumer_waits_for_it_and_never_commits_past_it(log):
    log.add(b"hour", deliver_at=HOUR)
    log.add(b"first")
    with log.consumer(named()) as consumer:
        [first] = consumer.poll(timeout=0)
        soon = log.add(b"soon", deliver_at=SOON).result()
        assert (consumer.poll(timeout=30), now() >= soon.deliver_at) == ([soon], True)
        consumer.commit(first)
        assert consumer.cursor.offsets == (0,)
    with log.consumer(named()) as consumer:
        assert consumer.poll(timeout=0) == [soon]
        consumer.commit(soon)
    with later(), log.consumer(named()) as consumer:
        assert contents(consumer.poll(timeout=0)) == [b"hour"]
        consumer.commit()
    assert counts(log) == (0, 0)


@in_a_folder
def test_a_running_subscription_follows_a_jump_of_the_clock(log):
    log.add(b"a", deliver_at=HOUR)
    log.register_reader(named(), (jobs := Jobs())).wait_until_caught_up(30)
    with later():
        jobs.wait_until_finished(b"a")


@in_a_folder
def test_bad_times_are_refused(manager):
    log = manager.open_log("log", ttl="1h")
    for time in (HOUR, now() + 2 * HOUR, "in 2h", datetime.timedelta.max):
        with pytest.raises(ConfigError, match=r"ttl of 3600 s|outside the years"):
            log.add(b"a", deliver_at=time)
    with pytest.raises(TypeError, match=r"timedelta\(seconds=60\)"):
        log.add(b"a", deliver_at=60)
    with pytest.raises(ConfigError, match="ttl"), log.transaction() as transaction:
        transaction.add(b"a", deliver_at=2 * HOUR)
    log.add_many([b"b", b"c"], deliver_at="30m")
    assert [round((m.deliver_at - now()) / HOUR, 2) for m in log.read()] == [0.5, 0.5]


@as_jobs
def test_restarts_repeat_nothing_and_keep_each_jobs_time_and_attempts(manager, log, order):
    calls, options = [], {"order": order, "concurrency": 4, "max_attempts": 2}

    def send(message):
        calls.append((message.content, message.attempt))
        if int(message.content) % 2 and message.attempt == 1:
            raise Retry(after=HOUR)

    for content in numbered(4):
        log.add(content, content)
    log.add_many(numbered(1196, 4))
    for _ in range(3):
        with log.register_reader(named(), send, **options):
            wait_for(lambda: all(lane.owner for lane in lanes(log)) and counts(log) == (0, 600))
    assert (sorted(calls), lanes(log)[0].stuck) == (sorted((c, 1) for c in numbered(1200)), None)
    with later():
        work(log, send, **options)
    assert sorted(calls[1200:]) == sorted((c, 2) for c in numbered(1200)[1::2])
    assert (counts(log), manager.log_names()) == ((0, 0), ["log"])


@pytest.mark.parametrize("order", ["lane", "key"])
def test_a_retry_keeps_its_place_in_line_for_every_later_reader(log, order):
    (jobs := Jobs()).errors[b"a1"] = [Retry(after=HOUR)]
    add_keyed(log, b"a1", b"a2")
    for _ in range(2):
        with log.register_reader(named(), jobs, order=order):
            wait_for(lambda: lanes(log)[0].owner and counts(log)[1])
        add_keyed(log, b"a3")
    with log.consumer(named()) as consumer:
        assert (consumer.poll(timeout=0), jobs.started) == ([], [b"a1"])
    assert drained(log) == []
    with later():
        assert drained(log) == [b"a1", b"a2", b"a3", b"a3"]


@in_a_folder
def test_more_jobs_than_read_batch_size_pass_a_waiting_one(log):
    (jobs := Jobs()).errors[b"0"] = [Retry(after=HOUR)]
    log.add_many(numbered(10_501))
    with log.register_reader(named(), jobs, order="none"):
        wait_for(lambda: counts(log) == (0, 1))
    assert len(jobs.finished) == 10_500


@in_a_folder
def test_retries_that_are_always_due_leave_other_jobs_a_share(log):
    (jobs := Jobs()).errors[b"0"] = [Retry(after=0)] * 1_000_000
    log.add_many(numbered(100))
    with log.register_reader(named(), jobs, order="none"):
        wait_for(lambda: len(jobs.finished) == 99)


@in_a_folder
def test_with_max_attempts_the_default_pauses_start_at_a_second(log):
    times = []

    def read(message):
        times.append(now())
        assert message.attempt == 2

    log.add(b"a")
    work(log, read, max_attempts=5)
    assert times[1] - times[0] >= datetime.timedelta(seconds=1)


@pytest.mark.parametrize("reader", ["leave", "Batches()"])
def test_an_exit_counts_as_an_attempt(folder, reader):
    code = f"""
        def leave(message):
            if message.content == b"2":
                sys.exit(3)

        class Batches:
            def read_batch(self, messages):
                list(map(leave, messages))

        with LogManager(sys.argv[1]) as manager:
            log, marker = manager.open_log("log"), ReadMarker.from_identifier_or_start("m")
            log.register_reader(marker, {reader}, max_attempts=2).wait_until_caught_up(30)
    """
    with LogManager(folder) as manager:
        (log := manager.open_log("log")).add_many(numbered(5)).result()
        for status in [3] * (2 + (reader != "leave")) + [0]:
            run(code, folder, status=status)
        [letter] = dead(manager)
        assert (letter.content, letter.headers["kvlog.error"]) == (b"2", "SystemExit: 3")
        assert counts(log) == (0, 0)


@in_a_folder
def test_retention_keeps_a_waiting_message_until_it_is_done(manager):
    log = manager.open_log("log", delete_when_read=True)
    log.add(b"later", deliver_at=HOUR)
    log.add_many(numbered(5))
    assert (len(drained(log)), log.trim().messages) == (5, 0)
    with later():
        assert (drained(log), log.trim().messages) == ([b"later"], 6)


@in_a_folder
def test_a_waiting_message_that_expires_is_missed_once(log):
    log.add(b"later", deliver_at=3 * HOUR)
    drained(log)
    log.configure(ttl="1h")
    with later(4):
        log.trim()
        assert (counts(log), lanes(log)[0].missed) == ((0, 0), 1)
        log.add(b"new")
        assert (drained(log), lanes(log)[0].missed) == ([b"new"], 1)


@in_a_folder
@pytest.mark.parametrize("removal", ["erase", "compact"])
def test_a_waiting_message_that_is_removed_waits_no_more(manager, folder, removal):
    log = manager.open_log("log", compact=True)
    for key in numbered(100):
        log.add(b"later", b"private-" + key, deliver_at=HOUR)
    drained(log)
    if removal == "erase":
        log.erase(b"private-77")
        assert files_with(folder, b"private-77") == []
    else:
        log.delete(b"private-77")
        log.compact()
    assert counts(log)[1] == 99
    with later():
        assert drained(log).count(b"later") == 99
    assert (counts(log), lanes(log)[0].missed) == ((0, 0), 0)


@in_a_folder
@pytest.mark.parametrize("owner", ["drain", "idle consumer", "polling consumer", "rows out"])
def test_a_lanes_owner_drops_the_errors_that_quote_an_erased_key(manager, folder, owner):
    def refuse(message):
        raise Retry(HOUR) from ValueError(message.key)

    log = manager.open_log("log")
    log.add_many(numbered(3), "private"), log.add_many(numbered(30), "other")
    with log.register_reader(named(), refuse, order="none"):
        wait_for(lambda: counts(log) == (0, 33))
    assert any("markers" in str(file) for file in files_with(folder, b"private"))
    if owner == "drain":
        log.add(b"new")
        log.drain(named(), lambda _: log.erase("private"))
    else:
        with later(2 * (owner == "rows out")), log.consumer(named()) as consumer:
            assert len(consumer.poll(timeout=0)) == 33 * (owner == "rows out")
            log.erase("private")
            if owner == "polling consumer":
                wait_for(lambda: not (consumer.poll(timeout=0) or files_with(folder, b"private")))
    assert files_with(folder, b"private") == []
    assert counts(log) == (0, 30)


@pytest.mark.parametrize("count", [2, 2000])
def test_a_copy_has_the_waiting_messages_and_not_the_finished(log, location, tmp_path, count):
    log.add_many(numbered(count), deliver_at=HOUR)
    log.add(b"done")
    drained(log)
    for source, target in ((location, tmp_path / "backup"),) * 2:
        assert kvlog.copy(source, target).logs[0].markers == ("m",)
    log.close()
    with LogManager(tmp_path / "backup") as manager:
        copied = manager.open_log("log")
        assert counts(copied) == (0, count)
        with later():
            assert drained(copied) == numbered(count)


@pytest.mark.parametrize("repaired", [True, False])
@pytest.mark.parametrize("harm", ["unlink", "flip"])
def test_damaged_rows_repeat_messages_but_lose_none_and_none_is_early(folder, harm, repaired):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"before")
        log.add_many(numbered(100), deliver_at=HOUR)
        log.add(b"after")
        drained(log)
    [path] = folder.rglob("*.rows")
    path.unlink() if harm == "unlink" else path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert [finding.file for finding in kvlog.verify(folder).damage] == [str(path)]
    if repaired:
        assert "oldest unfinished message" in kvlog.repair(folder).logs[0].actions[0]
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        assert (drained(log), counts(log)) == ([b"after"], (0, 100))
    assert kvlog.verify(folder).damage == ()


def test_no_counter_falls(log, location):
    def totals():
        families = Collector(location).collect()
        return [s.value for f in families for s in f.samples if s.name.endswith("_total")]

    log.add_many(numbered(5))
    log.add(b"later", deliver_at=HOUR)
    drained(log)
    before = totals()
    for place in "start", "end", "start":
        log.reset_marker("m", place)
        assert totals() == before
    with log.consumer(named()) as consumer:
        consumer.poll(timeout=0)
        consumer.commit()
        consumer.seek(log.cursor("start"))
        consumer.commit()
    assert lanes(log)[0].handled == 10


@in_loop
async def test_with_asyncio(location):
    got = []

    async def read(message):
        got.append((message.content, message.attempt, now() >= message.deliver_at))
        if message.attempt == 1:
            raise Retry(after=0)

    async with aio.LogManager(location) as manager:
        log = await manager.open_log("log")
        await log.add(b"later", deliver_at=HOUR)
        await log.add_many([b"soon"], deliver_at=SOON)
        subscription = await log.register_reader(named(), read)
        while len(got) < 2:
            await subscription.wait_until_caught_up(30)
        assert got == [(b"soon", 1, True), (b"soon", 2, True)]
        await subscription.close()
        assert [message async for message in log.peek(named())] == []
