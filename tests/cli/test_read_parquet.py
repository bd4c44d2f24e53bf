import errno
import os
import signal

import pyarrow.parquet
import pytest

from kvlog import LogManager
from kvlog.cli import parquet
from kvlog_readers import columns
from kvlog_store.fs import disk
from tests.cli.verbs import fill, flip, messages_in
from tests.support.columns import expected, rows_of
from tests.support.logs import named, numbered


@pytest.fixture
def file(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "log.parquet"


@pytest.fixture(autouse=True)
def _orders(folder, monkeypatch):
    monkeypatch.setattr(columns, "_ENOUGH_ROWS", 4)
    monkeypatch.setattr(parquet, "_POLL_MESSAGES", 7)
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2, durable=False)
        for number, content in enumerate(numbered(30)):
            log.add(content, str(number % 5), headers={"n": str(number)})
        log.delete("1")


def written(file):
    return rows_of(pyarrow.parquet.read_table(file))


def places(records):
    return sorted((record["lane"], record["offset"]) for record in records)


def test_it_replaces_the_file_that_a_link_names_and_keeps_its_mode(cli, folder, file):
    file.touch(0o640)
    (link := file.with_name("link")).symlink_to(file)
    assert cli("read", folder, "log", "--parquet", link).out == b""
    assert written(file) == expected(messages_in(folder))
    assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "options",
    [
        "--key 1",
        "--key nobody",
        "--last 9",
        "--limit 9",
        "--partition 1",
        "--since 1h",
        "--until 1h",
        "--marker m --peek",
    ],
)
def test_it_has_the_messages_that_would_be_printed(cli, folder, file, options):
    printed = places(cli("read", folder, "log", "--json", *options.split()).records)
    cli("read", folder, "log", "--parquet", file, *options.split())
    assert written(file) == expected(
        m for m in messages_in(folder) if (m.lane, m.offset) in printed
    )


@pytest.mark.parametrize(
    "options", ["--follow", "--json", "--json-values", "--show-cursor", "--marker m --until 1h"]
)
def test_some_options_are_refused(cli, folder, file, options):
    refusal = cli("read", folder, "log", "--parquet", file, *options.split(), status=2).complaint
    assert "--parquet" in refusal
    assert not file.exists()


def test_only_a_regular_file_is_written(cli, folder, file):
    os.mkfifo(file)
    for name in file, file.parent, "-":
        assert "regular file" in cli("read", folder, "log", "--parquet", name, status=1).complaint
    lost = file.parent / "missing" / "log.parquet"
    assert f"write {lost}: No such" in cli("read", folder, "log", "--parquet", lost, status=1).err


def test_a_marker_gives_each_message_to_one_file(cli, folder, file):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"not due", "0", deliver_at="9999-01-01")
        log.add(b"erased", "gone")
        log.erase("gone")
    command, rows = ("read", folder, "log", "--marker", "m", "--parquet"), []
    for name, options, count in ("a", ["--limit", 10], 10), ("b", [], 31), ("c", [], 31):
        cli(*command, file.with_name(name), *options)
        rows += written(file.with_name(name))
        assert len(rows) == count
    due = expected(message for message in messages_in(folder) if not message.deliver_at)
    assert sorted(rows, key=lambda row: row["lane"]) == due
    assert "name a new file" in cli(*command, file.with_name("a"), status=1).complaint


def test_a_marker_that_has_another_reader_is_refused(cli, folder, file):
    with LogManager(folder) as manager, manager.open_log("log").consumer(named()):
        outcome = cli("read", folder, "log", "--marker", "m", "--parquet", file, status=1)
    assert "other readers" in outcome.complaint
    assert list(file.parent.iterdir()) == []


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("fault", ["damage", "full disk", "interrupt"])
def test_a_failure_changes_no_file_and_no_marker(cli, folder, file, monkeypatch, fault, moves):
    fill(folder, [b"the last one"])
    before, sync, finish = {} if moves else {file: b"old"}, disk.sync, columns._Rows.finish
    if not moves:
        file.write_bytes(b"old")

    def sync_on_full_disk(descriptor, why):
        if why == parquet._WHY:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor, why)

    def finish_interrupted(rows):
        signal.raise_signal(signal.SIGINT)
        return finish(rows)

    if fault == "damage":
        flip(folder, b"the last one")
    elif fault == "full disk":
        monkeypatch.setattr(disk, "sync", sync_on_full_disk)
    else:
        monkeypatch.setattr(columns._Rows, "finish", finish_interrupted)
    status = 130 if fault == "interrupt" else 1
    cli("read", folder, "log", "--parquet", file, *["--marker", "m"] * moves, status=status)
    assert {path: path.read_bytes() for path in file.parent.iterdir()} == before
    with LogManager(folder) as manager, manager.open_log("log").consumer(named()) as consumer:
        assert consumer.cursor.offsets == (0, 0)
