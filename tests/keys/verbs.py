"""A small vocabulary for tests of keys."""

import contextlib
import datetime
from pathlib import Path

import freezegun

from kvlog import LogManager
from tests.support.stores import checkpoint

START = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)


@contextlib.contextmanager
def open_log(location, *, read_only=False, **options):
    with LogManager(location, read_only=read_only) as manager:
        yield manager.open_log("log", **options)


def frozen():
    return freezegun.freeze_time(START)


def fill(log, count, keys=7, *, batch=10, size=0, start=0, filed=False):
    """Message n has the key n % keys, and n is its content. If `filed`, each batch is one frame
    in a page file."""
    for n in range(start, start + count):
        log.add((b"%d" % n).ljust(size), b"k%d" % (n % keys))
        if (n + 1) % batch == 0:
            log.flush()
            if filed:
                checkpoint(log)
    log.flush()


def fill_files(log, clock, files, count, **options):
    """`fill`, in a timeslice for each file."""
    for number in range(files):
        fill(log, count, start=number * count, **options)
        checkpoint(log)
        clock.tick(3600)


def numbers(messages):
    return [int(message.content) for message in messages]


def check_lookups(log, keys=None):
    """The index agrees with reading everything."""
    everything = list(log.read())
    for key in keys or {message.key for message in everything} | {b"absent"}:
        expected = [message for message in everything if message.key == key]
        assert list(log.read(key=key)) == expected
        newest = expected[-1] if expected and not expected[-1].deleted else None
        assert log.get(key) == newest
    return everything


def page_files(folder):
    return sorted(Path(folder).glob("log.kvlog/*/*.dq"))


def index_files(folder):
    return sorted(Path(folder).glob("log.kvlog/index/[ki]*/*"))


def files_with(folder, data):
    return [p for p in Path(folder).rglob("*") if p.is_file() and data in p.read_bytes()]


def check_status(log):
    status = log.status()
    assert status.messages == sum(1 for _ in log.read())
    return status
