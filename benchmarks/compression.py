"""JSON lines in batches and one at a time, with and without compression."""

import functools
import itertools
import json
import random
import sysconfig
from pathlib import Path

from benchmarks.costs import bytes_on_disk
from benchmarks.data import batched, check, last_of
from benchmarks.results import READS, WRITES
from benchmarks.stores import Kvlog, KvlogImmediate

SHARE = "share of the contents"


@functools.cache
def file_records():
    """A JSON line for each file of this Python's standard library, as an inventory would have."""
    root, lines = Path(sysconfig.get_path("stdlib")), []
    tops = [path for path in root.iterdir() if path.name != "site-packages"]
    for path in sorted(itertools.chain(tops, *(top.rglob("*") for top in tops))):
        status = path.lstat()
        record = {"path": str(path), "type": path.suffix, "size": status.st_size}
        record |= {"inode": status.st_ino, "mode": oct(status.st_mode), "uid": status.st_uid}
        lines.append(json.dumps(record | {"modified": status.st_mtime}).encode())
    return lines


def json_batches(count, compression):
    def contender(run):
        contents = list(itertools.islice(itertools.cycle(file_records()), run.scaled(count)))
        batches = batched(contents, 1000)
        with Kvlog(run.path, True, compression=compression) as store:
            with run.timed():
                store.write_batches(batches)
            figures = {WRITES: len(contents) / run.seconds}
            check(store.scan(), contents)
            with run.timed():
                last_of(store.scan())
            figures[READS] = len(contents) / run.seconds
            return figures | {"bytes each": store.log.status().bytes / len(contents)}

    return contender


def json_singles(count):
    """Events like the service's, each a commit of its own."""

    def contender(run):
        chance, contents = random.Random(0), []
        for number in range(run.scaled(count)):
            event = {
                "order": f"order-{chance.randrange(1000):04}",
                "cents": chance.randrange(10**5),
            }
            event |= {"currency": "EUR", "state": "paid", "at": 1.8e9 + number + chance.random()}
            contents.append(json.dumps(event).encode())
        with KvlogImmediate(run.path, False, compression="zstd") as store:
            store.write_each(contents)
        used = bytes_on_disk(run.path)
        with Kvlog(run.path, False) as store:
            check(store.scan(), contents)
        return {SHARE: used / sum(map(len, contents))}

    return contender
