"""Stores what a release's users would have, and what the release itself reads from it.

Run it with that release installed: `python make_release.py ARCHIVE`. It made `release-1.tar.gz`
at commit 0230fe3 and `release-2.tar.gz` at a622c87. An archive is never replaced.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import kvlog
from kvlog import DiskQueue, LogManager, ReadMarker

IS_FIRST = not hasattr(kvlog, "Cursor")
CRASH = """
import os, sys, kvlog
log = kvlog.LogManager(sys.argv[1], sender_id="host").open_log("orders")
for n in range(6):
    log.add(b"journaled %d" % n, key=b"%d" % n).result()
os._exit(0)
"""


def refuse(message):
    if message.content == b"order 3":
        raise ValueError("no such article")


def write(location):
    with LogManager(location, sender_id="host") as manager:
        log = manager.open_log("orders", partitions=2)
        for n in range(8):
            log.add(b"order %d" % n, key=b"%d" % n, headers={"é": str(n)}).result()
        named = ReadMarker.from_identifier_or_start
        with log.register_reader(named("billing"), refuse, max_attempts=1) as reader:
            reader.wait_until_caught_up(30)
        with log.register_reader(named("stuck"), refuse):
            while log.status().markers["stuck"].attempts < 2:
                time.sleep(0.01)
        if not IS_FIRST:
            prices = manager.open_log("prices", compact=True, tombstone_ttl=1e9, compression="zstd")
            for n in range(20):
                prices.add(b"%d " % n * 50, key=b"%d" % (n % 3)).result()
            prices.delete(b"0").result()
            prices.compact()


def cut_the_power(location):
    """Six confirmed messages are then in the journal, and in no page file."""
    pages = {path: path.read_bytes() for path in location.glob("orders.kvlog/*/*.dq")}
    subprocess.run([sys.executable, "-c", CRASH, location], check=True)
    for path, data in pages.items():
        path.write_bytes(data)


def describe(log):
    messages = [
        [
            m.partition,
            m.timestamp.isoformat(),
            m.sender_id,
            m.id,
            repr((m.key, m.content, dict(m.headers))),
        ]
        for m in log.read()
    ]
    markers = {name: [m.lag, m.attempts, m.last_error] for name, m in log.status().markers.items()}
    return {"messages": messages, "markers": markers}


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(scratch, tar):
    write(location := scratch / "data")
    if not IS_FIRST:
        cut_the_power(location)
    shutil.rmtree(location / ".kvlog-reserve", ignore_errors=True)
    with LogManager(location, read_only=True) as manager:
        logs = {name: describe(manager.open_log(name)) for name in manager.log_names()}
    (scratch / "expected.json").write_text(json.dumps(logs))
    with DiskQueue(scratch / "queue") as queue:
        queue.enqueue_many(bytes([n]) * (n * 40) for n in range(20))
        queue.dequeue_many(5)
    for name in ("data", "queue", "expected.json"):
        tar.add(scratch / name, name, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "x:gz") as archive:
        main(Path(folder), archive)
