"""A small log to hurt, and the verbs for hurting it."""

import itertools
import random
from pathlib import Path

import pytest

import kvlog
from kvlog import CorruptionError, LogManager
from kvlog_store.folder.store import FolderStore
from kvlog_store.format.frames import Body, encode_frame
from kvlog_store.records import Progress, StoredOptions
from tests.support.logs import contents
from tests.support.stores import append_to, append_to_files

PAGE = 4096
MINUTE_US = 60_000_000
START_US = 28_333_333 * MINUTE_US
SIZES = (10, 300, 0, 9000, 50, 1500, 1500, 20, 7)
"""Of the frames in each file: several in a page, one across three pages, and some in the last."""
FILES = 3
PER_FRAME = 2
PER_FILE = PER_FRAME * len(SIZES)


class Victim:
    """A log of two partitions, of which the first has three files and the second has one frame.

    Marker "m" has read the first frame of the first lane. Unless `merged`, each frame is
    stored as it is.
    """

    def __init__(self, location, name="log", *, merged=False, **options):
        self.location, self.name = Path(location), name
        self.lanes = [[], []]
        store = FolderStore(str(location), read_only=False)
        shape = StoredOptions(partitions=2, timeslice=60.0, **options)
        log = store.open_log(name, shape, store.timeouts)
        self.folder = Path(log.path)
        chance = random.Random(1)
        for minute in range(FILES):
            start_us = START_US + minute * MINUTE_US
            frames = [
                self._frame(0, chance.randbytes(n), start_us + i) for i, n in enumerate(SIZES)
            ]
            (append_to if merged else append_to_files)(log, 0, frames)
        append_to(log, 1, [self._frame(1, b"other", START_US)])
        log.markers.create("m", [Progress(position=PER_FRAME), Progress()])
        log.close()
        self.messages = [*self.lanes[0], *self.lanes[1]]

    def _frame(self, lane, filler, timestamp_us):
        first = len(self.lanes[lane])
        pair = [b"%d:%d:" % (lane, first) + filler, b"%d:%d" % (lane, first + 1)]
        self.lanes[lane] += pair
        return encode_frame(Body(f"sender-{lane}", first, pair), timestamp_us)

    def file(self, number, lane=0):
        return self.folder / f"{lane}-0" / f"{number:012d}.dq"

    def read(self):
        with LogManager(self.location) as manager:
            log = manager.open_log(self.name, create=False)
            return [content for batch in log.read_batches() for content in batch.contents]

    def error(self):
        """What stops a reader."""
        with pytest.raises(CorruptionError) as caught:
            self.read()
        return caught.value

    def verify(self):
        (report,) = kvlog.verify(self.location).logs
        return report

    def repair(self):
        """Repair it, and check what every repair promises."""
        (report,) = kvlog.repair(self.location).logs
        after = self.verify()
        assert after.damage == ()
        kept = self.read()
        assert kept == [message for message in self.messages if message in set(kept)]
        assert len(kept) == report.messages == after.messages
        with LogManager(self.location) as manager:
            log = manager.open_log(self.name)
            assert log.status().messages == len(kept)
            assert log.status().bytes == sum(path.stat().st_size for path in self.page_files())
        return report

    def takes_appends(self):
        before = self.read()
        with LogManager(self.location) as manager:
            log = manager.open_log(self.name, send_delay=0)
            added = [log.add(b"new-%d" % key, key=b"%d" % key).result() for key in range(4)]
        assert {message.partition for message in added} == {0, 1}
        assert sorted(self.read()) == sorted(before + contents(added))
        assert self.verify().damage == ()

    def page_files(self):
        return sorted(self.folder.glob("*/*.dq"))


def snapshot(folder):
    """Every file's bytes, and every folder."""
    return {p: p.read_bytes() if p.is_file() else None for p in sorted(Path(folder).rglob("*"))}


def restore(folder, saved):
    for path in sorted(Path(folder).rglob("*"), reverse=True):
        if path not in saved:
            path.rmdir() if path.is_dir() else path.unlink()
    for path, data in saved.items():
        if data is None:
            path.mkdir(exist_ok=True)
        elif not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)


def at(page, offset=0):
    """Where a byte of a record page lies in its file. The write page is at `at(0)`."""
    return (page + 1) * PAGE + offset


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset, bit=0):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1 << bit]))


def zero(path, offset, size=PAGE):
    overwrite(path, offset, bytes(size))


def cut(path, size):
    with open(path, "r+b") as file:
        file.truncate(size)


def injuries(path, chance, flips):
    """(What, how) for a file: missing, cut and zeroed at each page, and some flipped bits."""
    size = path.stat().st_size
    yield "missing", path.unlink
    for start in range(0, size, PAGE):
        end = min(start + PAGE, size)
        yield f"zeros at {start}", lambda s=start, e=end: zero(path, s, e - s)
        length = chance.choice([start, chance.randrange(start, end)])
        yield f"cut at {length}", lambda n=length: cut(path, n)
        # Most of a page's structure is at its edges.
        edges = itertools.cycle([(start, min(start + 440, end)), (end - 24, end), (start, end)])
        for low, high in itertools.islice(edges, flips):
            offset, bit = chance.randrange(low, high), chance.randrange(8)
            yield f"bit {bit} of byte {offset}", lambda o=offset, b=bit: flip(path, o, b)
