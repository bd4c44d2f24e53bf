"""Where things are under a location.

LOG.kvlog/log.json                  format version, name and stored options
LOG.kvlog/lanes                     each lane's oldest and newest file
LOG.kvlog/live                      what the processes that have the log open share
LOG.kvlog/journal                   commits that have not moved into the lanes yet
LOG.kvlog/locks/                    empty files that only those who may write can open
LOG.kvlog/growing                   there while a provisional log is given its lanes
LOG.kvlog/PARTITION-BUCKET/N.dq     a lane's page files, numbered from 1
LOG.kvlog/erasures                  hashes of the keys that were erased
LOG.kvlog/index/                    derived data, which may be deleted at any time
LOG.kvlog/markers/MARKER/           a marker's positions and members
.kvlog-reserve/                     space that is set aside for a full disk
"""

import os
import re

import xxhash

LOG_SUFFIX = ".kvlog"
SETTINGS = "log.json"
LANES = "lanes"
LIVE = "live"
JOURNAL = "journal"
GROWING = "growing"
MARKERS = "markers"
ERASURES = "erasures"
GAPS = "gaps"
HOLES = "holes"
INDEX = "index"
LOCKS = "locks"
LOCK_NAMES = "door present write sync checkpoint lane-sync rewrite markers leases".split()  # noqa: SIM905
REWRITTEN = "rewritten.tmp"
ORIGINALS, ORIGINAL_SUFFIX = "damaged", ".damaged"
RESERVE = ".kvlog-reserve"

_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,99}")
_LANE_FOLDER = re.compile(r"([0-9]{1,3})-([0-9]{1,3})")
_PAGE_FILE = re.compile(r"([0-9]{12})\.dq")


def is_plain(name: str) -> bool:
    return _PLAIN.fullmatch(name) is not None


def entry_name(name: str) -> str:
    """A log's or marker's name on disk.

    File systems may fold case, normalise Unicode and limit length, so any name that is not plain
    becomes a readable hint and a hash. The name itself is then stored inside.
    """
    if is_plain(name):
        return name
    hint = re.sub(r"[^a-z0-9]+", "_", name.lower())[:40]
    return f"{hint}~{xxhash.xxh3_128_hexdigest(name.encode())}"


def log_folder(location: str, name: str) -> str:
    return os.path.join(location, entry_name(name) + LOG_SUFFIX)


def log_stem(log: str) -> str:
    """The `entry_name` in a log folder's path."""
    return os.path.basename(log).removesuffix(LOG_SUFFIX)


def journal(log: str) -> str:
    return f"{log}/{JOURNAL}"


def lock_file(log: str, name: str) -> str:
    return f"{log}/{LOCKS}/{name}.lock"


def lane_folder(log: str, lane: int, buckets: int) -> str:
    return os.path.join(log, f"{lane // buckets}-{lane % buckets}")


def lane_folders(log: str, entries: list[str]) -> dict[str, tuple[int, int]]:
    """Those among a log's entries, each with its partition and bucket."""
    matches = filter(None, map(_LANE_FOLDER.fullmatch, entries))
    return {os.path.join(log, m[0]): (int(m[1]), int(m[2])) for m in matches}


def page_file(lane: str, number: int) -> str:
    return f"{lane}/{number:012d}.dq"


def page_file_number(entry: str) -> int | None:
    match = _PAGE_FILE.fullmatch(entry)
    return None if match is None else int(match[1])
