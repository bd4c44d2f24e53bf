"""Logs that this kvlog shares with its first release."""

import collections

import pytest

import kvlog
from kvlog import ConfigError, LogManager
from tests.compatibility.conftest import finish, next_line
from tests.support.damage import snapshot
from tests.support.formats import create_format_1, identity_of
from tests.support.logs import contents, named
from tests.support.waiting import wait_for

OPEN = """
manager = LogManager(sys.argv[1])
log = manager.open_log("log", create=False)
marker = ReadMarker.from_identifier_or_start("m")
"""
PRODUCER = f"""{OPEN}
name = sys.argv[2]
print("ready")
for line in sys.stdin:
    for n in range(int(line), int(line) + 40):
        key = str(n % 8)
        log.add(f"{{name}} {{key}} {{n}}".encode(), key=key, headers={{"n": str(n)}}).result()
        if n % 10 == 0:
            log.trim()
    print("added")
manager.close()
"""
WORKER = f"""{OPEN}
out = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
def handle(message):
    assert message.content.endswith(b" " + message.headers["n"].encode())
    os.write(out, b"%s %s\\n" % (sys.argv[3].encode(), message.content))
log.register_reader(marker, handle)
sys.stdin.read()
manager.close()
"""
DUMP = f"""{OPEN}
for m in log.read():
    print(m.content, m.key, dict(m.headers), m.sender_id, m.id, m.timestamp, m.partition, m.bucket)
"""


def test_both_write_read_and_trim_one_log_at_once_in_one_group(old, new, location, tmp_path):
    create_format_1(location, partitions=4, timeslice=0.05, delete_when_read=True)
    handled, releases = tmp_path / "handled", {"old": old, "new": new}
    workers = [each.start(WORKER, location, handled, name) for name, each in releases.items()]
    producers = [each.start(PRODUCER, location, name) for name, each in releases.items()]
    with LogManager(location, read_only=True) as manager:
        log = manager.open_log("log")

        def owners():
            marker = log.status().markers.get("m")
            return {lane.owner for lane in marker.lanes} if marker else {None}

        wait_for(lambda: len(found := owners()) == 2 and None not in found)
        assert [next_line(producer) for producer in producers] == ["ready"] * 2
        for first in (0, 40, 80):
            for producer in producers:
                print(first, file=producer.stdin, flush=True)
            assert [next_line(producer) for producer in producers] == ["added"] * 2
            wait_for(lambda: log.status().markers["m"].lag == 0)
        assert log.status().messages < log.status().appended == 240
        assert log.status().markers["m"].missed == 0
    for process in (*producers, *workers):
        finish(process)

    rows = [line.split() for line in handled.read_text().splitlines()]
    assert {(worker, sender) for worker, sender, *_ in rows} == {
        (worker, sender) for worker in releases for sender in releases
    }
    order = collections.defaultdict(list)
    for _, sender, key, number in rows:
        order[sender, int(key)].append(int(number))
    assert order == {(name, key): [*range(key, 120, 8)] for name in releases for key in range(8)}
    assert kvlog.verify(location).ok
    assert old.run("print(verify(sys.argv[1]).ok)", location) == ["True"]
    assert identity_of(location).format == 1


def test_the_first_release_takes_the_lanes_of_a_worker_whose_job_hangs(
    old, new, location, tmp_path
):
    hanging = f"""{OPEN}
from kvlog_readers import hangs, worker
hangs.STUCK_SECONDS = worker.STUCK_SECONDS = 0.05
log.register_reader(marker, lambda _: (print("hung"), time.sleep(3600)), order="key").wait()
"""
    create_format_1(location, partitions=4)
    (handled := tmp_path / "handled").touch()
    with LogManager(location) as manager:
        log = manager.open_log("log")

        def add(n):
            log.add(b"job %d" % n, "key", headers={"n": str(n)}, partition=n).result()

        add(0)
        hung = new.start(hanging, location)
        assert next_line(hung) == "hung"
        old.start(WORKER, location, handled, "old")
        for n in range(1, 4):
            add(n)
        wait_for(lambda: handled.read_text().count("old job") == 3)
        assert wait_for(lambda: log.status().markers["m"].lanes[0].stuck).key == b"key"
        [shown] = old.run(f"{OPEN}print(log.status().markers['m'].last_error)", location)
        assert shown.startswith("[stuck at 0 since ")
        hung.kill()
        wait_for(lambda: not log.status().markers["m"].lag)
        assert log.status().markers["m"].lanes[0].stuck is None
    assert handled.read_text().endswith("old job 0\n")


def test_each_reads_the_same_messages_and_puts_a_key_in_the_same_partition(old, new, location):
    old.run("LogManager(sys.argv[1]).open_log('log', partitions=3, buckets=2)", location)
    write = f"""{OPEN}
for key in "abcdef":
    log.add(b"one", key=key, headers={{"é": key}})
log.add_many([b"", b"many", bytes(20_000)])
with log.transaction("a") as transaction:
    transaction.add(b"first")
    transaction.add(b"second")
manager.close()
"""
    for release in (old, new):
        release.run(write, location)
    lines = old.run(DUMP, location)
    assert len(lines) == 22
    assert new.run(DUMP, location) == lines
    with LogManager(location) as manager:
        places = {(m.key, m.partition) for m in manager.open_log("log").read() if m.key}
    assert len(places) == 6


def test_dead_letters_of_one_are_redriven_by_the_other(both, location):
    create_format_1(location)
    bury = f"""{OPEN}
log.add(b"poison", headers={{"a": "b"}}).result()
log.register_reader(marker, lambda m: int(m.content), max_attempts=1).wait_until_caught_up(30)
manager.close()
"""
    redrive = (
        f"{OPEN}log.redrive('m'); log.drain(marker, lambda m: print(m.content, dict(m.headers)))"
    )
    both[0].run(bury, location)
    assert both[1].run(redrive, location) == ["b'poison' {'a': 'b'}"]


def test_a_consumer_and_a_cursor_work_on_what_the_first_release_stores(old, new, location):
    add = "LogManager(sys.argv[1]).open_log('log').add_many([b'a', b'b', b'c']).result()"
    consume = f"""{OPEN}
with log.consumer(marker) as consumer:
    first, *_ = consumer.poll(timeout=30)
    consumer.commit(first)
print(log.cursor("end"))
"""
    resume = f"{OPEN}print(*(m.offset for m in log.read(after=Cursor.parse(sys.argv[2]))))"
    old.run(add, location)
    [cursor] = new.run(consume, location)
    assert old.run(f"{OPEN}print(log.drain(marker, lambda message: None))", location) == ["2"]
    old.run(add, location)
    assert new.run(resume, location, cursor) == ["3 4 5"]


def test_the_settings_of_format_1_stay_byte_for_byte_the_same(old, new, tmp_path):
    create = "LogManager(sys.argv[1]).open_log('Zürich', partitions=2, timeslice=60, ttl=5)"
    change = "LogManager(sys.argv[1]).open_log('Zürich').configure(max_bytes=10**6, ttl=None)"
    old.run(create, tmp_path / "old")
    kvlog.copy(tmp_path / "old", tmp_path / "new")
    theirs, ours = sorted(tmp_path.glob("*/*/log.json"), reverse=True)
    created = theirs.read_bytes()
    assert ours.read_bytes() == created
    old.run(change, tmp_path / "old")
    new.run(change, tmp_path / "new")
    assert ours.read_bytes() == theirs.read_bytes() != created


def test_each_sees_the_options_that_the_other_sets_while_it_runs(both, location):
    create_format_1(location)
    watch = f"""{OPEN}
print(log.status().options.ttl)
while log.status().options.ttl is None:
    time.sleep(0.01)
print(log.status().options.ttl)
"""
    watcher = both[0].start(watch, location)
    assert next_line(watcher) == "None"
    both[1].run(f"{OPEN}log.configure(ttl=500)", location)
    assert finish(watcher) == ["500.0"]


REFUSED = """
uses = [lambda: LogManager(sys.argv[1]).open_log("log"), lambda: verify(sys.argv[1], "log")]
for use in uses + [lambda: repair(sys.argv[1], "log")] * os.path.isdir(sys.argv[1]):
    try:
        use()
        print("accepted")
    except ConfigError as error:
        print(error)
"""


@pytest.mark.parametrize("upgraded", [False, True])
def test_the_first_release_refuses_format_2_and_changes_nothing(old, location, tmp_path, upgraded):
    if upgraded:
        create_format_1(location)
    with LogManager(location) as manager:
        manager.open_log("log").add(b"kept")
        manager.upgrade_log("log")
    before = snapshot(tmp_path)
    refusals = old.run(REFUSED, location)
    assert len(refusals) >= 2
    assert all("format version 2" in line and "upgrade kvlog" in line for line in refusals)
    assert snapshot(tmp_path) == before
    with LogManager(location) as manager:
        assert contents(manager.open_log("log").read()) == [b"kept"]


def test_an_upgrade_waits_for_the_first_release_to_close_the_log(old, location):
    use = """
        manager = LogManager(sys.argv[1])
        log = manager.open_log("log")
        log.add(b"read").result()
        print(log.drain(ReadMarker.from_identifier_or_start("m"), lambda message: None))
        sys.stdin.read()
        log.add(b"unread").result()
        manager.close()
    """
    user = old.start(use, location)
    assert next_line(user) == "1"
    with LogManager(location) as manager:
        with pytest.raises(ConfigError, match="open elsewhere"):
            manager.upgrade_log("log")
        finish(user)
        assert manager.upgrade_log("log")
        got = []
        manager.open_log("log").drain(named(), got.append)
    assert contents(got) == [b"unread"]
