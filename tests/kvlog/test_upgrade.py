import datetime

import attrs
import pytest

import kvlog
from kvlog import ConfigError, LogManager, LogNotFoundError, dead_letter_log
from kvlog_store.records import LogIdentity
from tests.support.damage import Victim, snapshot
from tests.support.formats import create_format_1, identity_of, opened
from tests.support.logs import drained, named, numbered
from tests.support.processes import run

DEAD = dead_letter_log("log", "m")


def formats(location, *names):
    return [identity_of(location, name).format for name in names]


def test_it_keeps_messages_options_and_markers_and_happens_once(location, manager):
    create_format_1(location, max_bytes=10**7)
    log = manager.open_log("log")
    log.add_many(numbered(3))
    drained(log)
    log.add(b"unread")
    assert manager.upgrade_log("log") is True
    identity = identity_of(location)
    assert (identity.format, len(identity.id), identity.upgraded) == (2, 32, True)
    log = manager.open_log("log", max_bytes=10**7)
    assert manager.upgrade_log("log") is False
    assert (drained(log), identity_of(location)) == ([b"unread"], identity)


def test_it_changes_no_file_but_the_settings(folder):
    victim = Victim(folder, identity=LogIdentity())
    before = snapshot(folder)
    assert run("print(LogManager(sys.argv[1]).upgrade_log('log'))", folder).stdout == "True\n"
    after = snapshot(folder)
    assert before.keys() == after.keys()
    assert [path for path in after if after[path] != before[path]] == [victim.folder / "log.json"]


def test_dead_letter_logs_follow_their_log(location, manager):
    names = "log", DEAD, dead_letter_log(DEAD, "again"), dead_letter_log("other", "m")
    for name in names:
        create_format_1(location, name)
    with opened(location), pytest.raises(ConfigError, match="open elsewhere"):
        manager.upgrade_log("log")
    assert formats(location, *names) == [1, 1, 1, 1]
    with opened(location, DEAD), pytest.raises(ConfigError, match="open elsewhere"):
        manager.upgrade_log("log")
    assert manager.upgrade_log("log") is True
    assert formats(location, *names) == [2, 2, 2, 1]


def test_a_missing_log_or_a_read_only_manager_is_refused(location, manager):
    create_format_1(location)
    with pytest.raises(LogNotFoundError, match="'log'"):
        manager.upgrade_log("lag")
    with LogManager(location, read_only=True) as reader, pytest.raises(ConfigError):
        reader.upgrade_log("log")
    assert formats(location, "log") == [1]


def test_format_1_takes_no_option_of_format_2(folder):
    create_format_1(folder)
    with opened(folder) as log, pytest.raises(ConfigError, match="kvlog upgrade"):
        log.configure(lambda options: attrs.evolve(options, partitioner="crc32"))
    assert kvlog.verify(folder).ok


@pytest.mark.parametrize(
    "use",
    [
        lambda log: log.add(b"a", event_time=datetime.datetime.now(datetime.UTC)),
        lambda log: log.add(b"a", headers=[("twice", "1"), ("twice", "2")]),
        lambda log: log.add_many([b"a"], headers=[("binary", b"\xff")]),
        lambda log: log.delete("key"),
    ],
    ids=["event time", "repeated header", "binary header", "tombstone"],
)
def test_what_needs_format_2_is_refused_until_the_upgrade(location, manager, use):
    create_format_1(location)
    with pytest.raises(ConfigError, match="kvlog upgrade"):
        use(manager.open_log("log")).result()
    manager.upgrade_log("log")
    use(log := manager.open_log("log")).result()
    assert [message.offset for message in log.read()] == [0]


def test_a_dead_letter_from_before_the_upgrade_is_redriven_after_it(location, manager):
    create_format_1(location)
    log = manager.open_log("log")
    log.add(b"poison").result()
    with log.register_reader(named(), lambda m: int(m.content), max_attempts=1) as reader:
        reader.wait_until_caught_up(30)
    manager.open_log(DEAD)
    assert formats(location, "log", DEAD) == [1, 1]
    manager.upgrade_log("log")
    assert formats(location, "log", DEAD) == [2, 2]
    assert manager.open_log("log").redrive("m") == 1


def test_cursors_outlast_an_upgrade_and_a_copy(folder, tmp_path):
    code = """
        def after(location, cursor):
            with LogManager(location) as manager:
                return [m.offset for m in manager.open_log("log").read(after=Cursor.parse(cursor))]

        source, backup, other = sys.argv[1:]
        cursors = []
        with LogManager(source) as manager:
            for _ in range(2):
                log = manager.open_log("log")
                log.add(b"before").result()
                cursors.append(str(log.cursor("end")))
                log.add(b"after").result()
                copy(source, backup)
                print([after(place, c) for place in (source, backup) for c in cursors])
                manager.upgrade_log("log")
        with LogManager(other) as manager:
            manager.open_log("log").add_many([b""] * 9)
        for cursor in cursors:
            try:
                after(other, cursor)
            except ConfigError:
                print("refused")
    """
    create_format_1(folder)
    lines = run(code, folder, tmp_path / "backup", tmp_path / "other").stdout.splitlines()
    assert lines == ["[[1], [1]]", str([[1, 2, 3], [3]] * 2), "refused", "refused"]
