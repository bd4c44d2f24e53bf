import pytest

import kvlog
from kvlog import LogManager, ReadMarker, dead_letter_log
from tests.support.jobs import dead
from tests.support.logs import contents, drained, named, numbered
from tests.support.processes import running
from tests.support.stores import store_of
from tests.support.waiting import wait_for


def refusing(bad, calls):
    def read(message):
        calls.append(message.content)
        if message.content in bad:
            raise ValueError(f"bad {message.content.decode()}")

    return read


class RefusingBatches:
    def __init__(self):
        self.got = []

    def read_batch(self, messages):
        assert b"7" not in messages.contents
        self.got += messages.contents


def test_names_cannot_collide():
    assert dead_letter_log("orders", "billing") == "orders.billing.dead"
    pairs = [("a.b", "c"), ("a", "b.c"), ("a%2Eb", "c")]
    assert len({dead_letter_log(*pair) for pair in pairs}) == 3


def test_a_message_that_keeps_failing_is_put_aside(manager, log):
    calls, others = [], []
    log.add(b"0")
    sent = log.add(b"1", "key", headers={"trace": "t"}).result()
    log.add(b"2")
    readers = refusing({b"1"}, calls), others.append, refusing({b"1"}, [])
    log.register_reader(named(), *readers, max_attempts=3, backoff=(0, 0)).wait_until_caught_up(30)
    assert (calls, contents(others)) == ([b"0", b"1", b"1", b"1", b"2"], numbered(3))
    [letter] = dead(manager)
    assert (letter.content, letter.key) == (b"1", b"key")
    headers = letter.headers
    assert headers.pop("kvlog.traceback").endswith("ValueError: bad 1\n")
    assert headers == {
        "kvlog.offset": "1",
        "trace": "t",
        "kvlog.log": "log",
        "kvlog.marker": "m",
        "kvlog.partition": "0",
        "kvlog.bucket": "0",
        "kvlog.sender_id": sent.sender_id,
        "kvlog.id": "1",
        "kvlog.timestamp": sent.timestamp.isoformat(),
        "kvlog.attempts": "3",
        "kvlog.error": "ValueError: bad 1",
        "kvlog.log_id": store_of(log).identity.id,
    }


def test_only_the_bad_message_of_a_batch_is_put_aside(manager, log):
    log.add_many(numbered(20))
    with log.register_reader(named(), RefusingBatches()):
        wait_for(lambda: log.status().markers["m"].attempts >= 3)
    log.register_reader(
        named(), (reader := RefusingBatches()), max_attempts=2
    ).wait_until_caught_up(30)
    assert reader.got == [content for content in numbered(20) if content != b"7"]
    assert contents(dead(manager)) == [b"7"]


def test_a_message_that_cannot_be_decoded_is_put_aside(manager):
    with manager.open_log("log") as raw:
        raw.add_many([b"1", b"{", b"3"])
    log, got = manager.open_log("log", codec=kvlog.JsonCodec(int)), []
    log.register_reader(named(), got.append, max_attempts=1).wait_until_caught_up(30)
    assert [message.value for message in got] == [1, 3]
    assert contents(dead(manager)) == [b"{"]


def test_the_marker_waits_for_the_dead_letter(manager, log, caplog):
    graveyard = manager.open_log("log.m.dead", max_bytes=32 * 1024)
    log.add(b"x" * 40_000)
    subscription = log.register_reader(named(), lambda m: 1 / 0, max_attempts=1)
    wait_for(lambda: "cannot store a dead letter" in caplog.text)
    assert log.status().markers["m"].lag == 1
    graveyard.configure(max_bytes=None)
    subscription.wait_until_caught_up(30)
    assert len(dead(manager)) == 1


def test_a_message_that_kills_its_process_is_put_aside(folder):
    code = """
        def read(message):
            if message.content == b"13":
                os.kill(os.getpid(), signal.SIGKILL)
            os.write(1, message.content + b" ")

        with LogManager(sys.argv[1]) as manager:
            marker = ReadMarker.from_identifier_or_start("m")
            log = manager.open_log("log")
            log.register_reader(marker, read, max_attempts=2, concurrency=2).wait_until_caught_up()
    """
    with LogManager(folder) as manager:
        manager.open_log("log", buckets=2).add_many(numbered(40)).result()
        statuses, handled = [], set()
        for _ in range(4):
            with running(code, folder) as worker:
                handled.update(worker.stdout.read().split())
                statuses.append(worker.wait())
        assert statuses == [-9, -9, -9, 0]
        assert handled == set(map(str, range(40))) - {"13"}
        [letter] = dead(manager)
        assert (letter.content, letter.headers["kvlog.attempts"]) == (b"13", "2")


def test_redrive_reaches_that_marker_alone(manager):
    log = manager.open_log("log", partitions=2, buckets=2)
    sent = [log.add(content, content, headers={"h": "v"}).result() for content in numbered(8)]
    with log.register_reader(named(), refusing({b"2", b"5"}, []), max_attempts=1) as subscription:
        subscription.wait_until_caught_up(30)
    assert len(drained(log, "other")) == 8
    assert (log.redrive("m"), log.redrive("m"), log.redrive("other")) == (2, 0, 0)
    got = []
    log.drain(named(), got.append)

    def essence(m):
        return m.content, m.key, m.headers, m.sender_id, m.id, m.partition, m.bucket

    assert sorted(map(essence, got)) == [essence(sent[2]), essence(sent[5])]
    assert (drained(log, "other"), list(log.read())) == ([], sent)
    assert log.status().markers["other"].lag == 0
    with pytest.raises(kvlog.ConfigError, match="no marker"):
        log.redrive("typo")


def test_max_attempts_needs_a_name(log):
    with pytest.raises(kvlog.ConfigError, match="named marker"):
        log.register_reader(ReadMarker.from_start(), print, max_attempts=1)


def test_an_earlier_logs_letters_are_not_redriven_into_the_new_one(manager, caplog):
    for content in (b"old", b"new"):
        log = manager.open_log("log")
        log.add(content)
        with log.register_reader(named(), lambda m: 1 / 0, max_attempts=1) as subscription:
            subscription.wait_until_caught_up(30)
        if content == b"old":
            log.close()
            manager._handle.store.delete_log("log")  # without its letters, as an interrupt may
    assert (log.redrive("m"), drained(log)) == (1, [b"new"])
    assert contents(dead(manager)) == [b"old", b"new"]
    assert "1 dead letters in log 'log.m.dead' are of an earlier log" in caplog.text
