"""What an erase, a compaction or a repair leaves when it or other work is cut short."""

import contextlib
import errno
import os
import signal
from unittest import mock

import pytest

import kvlog
from kvlog import StoreError
from kvlog_store.folder import positions, rewriter, tables, writer
from kvlog_store.fs import disk
from tests.keys.verbs import (
    check_lookups,
    check_status,
    files_with,
    fill,
    fill_files,
    frozen,
    open_log,
    page_files,
)
from tests.support.logs import named
from tests.support.processes import run
from tests.support.stores import checkpoint

KEY, SECRET = b"customer-of-ours", b"a-private-matter"


@contextlib.contextmanager
def failing(primitive, ending):
    """Make the operation fail for each path with that ending."""
    real = getattr(disk, primitive)

    def call(*paths):
        if paths[-1].endswith(ending):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(*paths)

    with mock.patch.object(disk, primitive, call), pytest.raises(StoreError):
        yield


@contextlib.contextmanager
def synced_tables(kind=tables.Table):
    """The names of the tables in which a row is written and synced."""
    names, real = [], kind.write

    def write(table, *rows_and_why):
        names.extend([os.path.basename(table.path)] * bool(rows_and_why[-1]))
        real(table, *rows_and_why)

    with mock.patch.object(kind, "write", write):
        yield names


class Quoting:
    def read_batch(self, messages):
        raise ValueError(messages[-1].content)


def fail_on_the_last_message(log):
    with pytest.raises(ValueError, match=SECRET.decode()):
        log.drain(named(), Quoting())


@pytest.mark.parametrize("newest", [0, 1])
def test_an_erase_that_is_cut_short_does_not_bring_a_deleted_key_back(folder, newest):
    with frozen() as clock, open_log(folder, partitions=2) as log:
        log.add(SECRET, KEY, partition=1 - newest).result()
        clock.tick(1)
        log.delete(KEY, partition=newest).result()
        with failing("rename", f"{1 - newest}-0/000000000001.dq"):
            log.erase(KEY)
        assert log.get(KEY) is None


@pytest.mark.usefixtures("no_background")
@pytest.mark.parametrize("newest", [0, 1])
def test_a_compaction_that_is_cut_short_does_not_bring_a_deleted_key_back(folder, newest):
    with frozen() as clock, open_log(folder, partitions=2, compact=True, tombstone_ttl=0) as log:
        log.add(SECRET, KEY, partition=1 - newest).result()
        clock.tick(1)
        log.delete(KEY, partition=newest).result()
        clock.tick(1)
        with failing("rename", f"{1 - newest}-0/000000000001.dq"):
            log.compact()
        assert log.get(KEY) is None
        log.compact()
        assert list(log.read()) == []


@contextlib.contextmanager
def unsettled():
    """A rewrite gets as far as its file's new name, and nobody can finish it."""

    def settle(files, count=None):
        if files.holes().pending is not None:
            raise StoreError("no disk")

    with mock.patch.object(rewriter, "settle", settle), mock.patch.object(writer, "settle", settle):
        yield


@pytest.mark.usefixtures("no_background")
def test_whoever_finishes_a_rewrite_counts_its_holes(folder):
    with open_log(folder, compact=True) as log:
        fill(log, 30)
        with unsettled(), pytest.raises(StoreError):
            log.compact()
        assert check_status(log).messages == 7


@pytest.mark.usefixtures("no_background", "small_runs")
def test_no_index_is_stored_of_a_rewrite_that_a_power_cut_can_undo(folder):
    with frozen() as clock, open_log(folder, compact=True, ttl=1e9) as log:
        fill(log, 100)
        clock.tick(3600)
        fill(log, 70, keys=70, start=100)
        checkpoint(log)
        old = page_files(folder)[0].read_bytes()
        with unsettled():
            with pytest.raises(StoreError):
                log.compact()
            assert len(check_lookups(log, [b"k0"])) == 70
    page_files(folder)[0].write_bytes(old)
    with open_log(folder, read_only=True) as log:
        assert len(check_lookups(log, [b"k0"])) == 170


@pytest.mark.usefixtures("no_background")
def test_a_message_goes_only_for_one_that_is_on_disk(folder):
    with frozen() as clock, open_log(folder, compact=True, durable=False, ttl=1e9) as log:
        log.add(b"old", KEY).result()
        clock.tick(3600)
        log.add(b"new" * 10_000, KEY).result()  # past the journal, and not synced
        synced = []
        with (
            mock.patch.object(disk, "sync", lambda fd, _: synced.append(os.fstat(fd).st_ino)),
            failing("rename", ".dq"),
        ):
            log.compact()
        assert page_files(folder)[1].stat().st_ino in synced


def test_an_erase_takes_what_a_writer_was_storing_when_it_died(folder):
    code = f"""
        from kvlog_store.fs import disk
        log = LogManager(sys.argv[1]).open_log("log")
        log.add(b"", "other").result()
        disk.sync = lambda fd, _: os.kill(os.getpid(), signal.SIGKILL)
        log.add({SECRET!r} * 1000, {KEY!r}).result()
    """
    with open_log(folder) as log:
        log.add(b"", "other").result()
        run(code, folder, status=-signal.SIGKILL)
        assert files_with(folder, SECRET)
        log.erase(KEY)
        assert (log.get(KEY), files_with(folder, SECRET)) == (None, [])


def test_an_erase_clears_an_error_that_quotes_a_later_message_of_a_batch(folder):
    with open_log(folder) as log:
        log.add(b"first", "other")
        log.add(SECRET, KEY)
        fail_on_the_last_message(log)
        assert files_with(folder / "log.kvlog/markers", SECRET)
        log.erase(KEY)
        assert files_with(folder, SECRET) == []
        assert "an erase has removed" in log.status().markers["m"].last_error


def test_a_second_erase_saves_the_marker_that_the_first_may_not_have_synced(folder):
    with open_log(folder) as log:
        log.add(SECRET, KEY)
        fail_on_the_last_message(log)
        log.erase(KEY)
        with synced_tables(positions.Positions) as names:
            log.erase(KEY)
        assert names == ["positions"]


def test_an_erase_removes_a_marker_that_was_half_deleted(folder):
    with open_log(folder) as log:
        log.add(SECRET, KEY)
        fail_on_the_last_message(log)
        with failing("unlink", "positions"):
            log.delete_marker("m")
        log.erase(KEY)
        assert files_with(folder, SECRET) == []


@pytest.mark.usefixtures("no_background")
def test_a_repair_saves_the_lanes_row_again_before_it_removes_merged_files(folder):
    with frozen() as clock, open_log(folder, compact=True) as log:
        fill_files(log, clock, 3, 20)
        with failing("unlink", ".dq"):
            log.compact()
    with synced_tables() as names:
        assert kvlog.repair(folder).lost == 0
    assert (names, len(page_files(folder))) == (["lanes"], 1)


def test_an_erase_syncs_the_newest_file_whose_write_page_may_hold_a_lost_message(folder):
    with open_log(folder) as log:
        log.add(b"", "other").result()
        checkpoint(log)
        with mock.patch.object(disk, "sync", lambda fd, _: synced.append(os.fstat(fd).st_ino)):
            synced = []
            log.erase(KEY)
        [newest] = page_files(folder)
        assert newest.stat().st_ino in synced
