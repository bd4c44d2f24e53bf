"""Stores what a crash of the second release can leave, with each lane in another state.

Run it with commit a622c87 installed: `python make_crash.py crash-2.tar.gz`.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from make_release import anonymous

WRITE = """
import os, sys, kvlog
manager = kvlog.LogManager(sys.argv[1], sender_id="host")
for name, durable in (("log", True), ("lax", False)):
    log = manager.open_log(name, partitions=4, durable=durable)
    for n in map(int, sys.argv[2]):
        for lane in range(4):
            log.add(b"%1500d" % n, partition=lane).result()
os._exit(0) if n else manager.close()
"""


def crash(location):
    """Lane 0 of "log" keeps all its frames, 1 only its first, 2 a torn one, and 3 a stale state."""
    subprocess.run([sys.executable, "-c", WRITE, location, "0"], check=True)
    paths = sorted(location.glob("log.kvlog/*/*.dq"))
    synced = [path.read_bytes() for path in paths]
    subprocess.run([sys.executable, "-c", WRITE, location, "12345"], check=True)
    paths[1].write_bytes(synced[1])
    paths[2].write_bytes(paths[2].read_bytes()[: 3 * 4096 + 2048])
    paths[3].write_bytes(synced[3][:4096] + paths[3].read_bytes()[4096:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "x:gz") as archive:
        crash(Path(folder))
        for log in ("log.kvlog", "lax.kvlog"):
            archive.add(Path(folder, log), f"data/{log}", filter=anonymous)
