"""Works out what a damaged `log.json`, or a marker's damaged name, used to say."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import msgspec

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.folder import layout, markers, tables
from kvlog_store.folder.damage.check_lane import file_numbers, header_of
from kvlog_store.folder.damage.salvage import Salvage
from kvlog_store.folder.settings import (
    Settings,
    decode_settings,
    intact_fields,
    newer_version,
    read_text,
)
from kvlog_store.format.frames import decode_body
from kvlog_store.format.partitioners import HASHES
from kvlog_store.fs import disk
from kvlog_store.records import (
    BRANCH_PATTERN,
    FORMAT_VERSION,
    Branch,
    LogIdentity,
    Partitioner,
    StoredOptions,
)

_LIMIT_BYTES = 4096
_MOST_ROWS = 512
_FILES_A_LANE, _KEYS_A_LANE = 16, 200
_CONVINCING_BITS = 10
"""A wrong partitioner explains that many keys' partitions by chance once in a thousand times."""
_ID = re.compile("[0-9a-f]{32}")


def _within_a_bit(data: bytes) -> Iterator[bytes]:
    yield data
    for index, byte in enumerate(data):
        for bit in range(8):
            yield data[:index] + bytes([byte ^ 1 << bit]) + data[index + 1 :]


def _name_for(entry: str, candidates: Iterable[str]) -> str | None:
    """The entry holds a hash of the name, so a guess can be checked."""
    return next((name for name in candidates if layout.entry_name(name) == entry), None)


def marker_name(folder: str) -> str | None:
    record = disk.read_or_none(os.path.join(folder, markers.NAME), _LIMIT_BYTES) or b""
    names = (tables.decode_record(version, str) for version in _within_a_bit(record))
    return _name_for(os.path.basename(folder), filter(None, names))


def settings(folder: str, stem: str) -> tuple[Settings, dict[str, str]]:
    """The likeliest settings, and a sentence for each part on where it came from."""
    data = (whole := read_text(folder) or b"")[:_LIMIT_BYTES]
    for fields in filter(None, map(intact_fields, _within_a_bit(data))):
        return decode_settings(fields, folder), {"all": "log.json was restored exactly"}
    partitions, buckets = _shape(folder, _stated(data, b"buckets"))
    timeslice = _timeslice(folder, _stated(data, b"timeslice"))
    account = {
        "options": f"log.json was rebuilt with partitions={partitions}, buckets={buckets} and "
        f"timeslice={timeslice:g}, as the files suggest; durable was reset to True, retention "
        "(ttl, max_bytes, when_full, keep_bytes, delete_when_read), compact and compression were "
        "turned off, and tombstone_ttl is a day again, so set those that the log had with "
        "configure()"
    }
    partitioner = _partitioner(folder, data, partitions)
    if partitions > 1:
        account["options"] += f"; keys go to partitions by {partitioner}"
    options = StoredOptions(
        partitions=partitions, buckets=buckets, timeslice=timeslice, partitioner=partitioner
    )
    identity, account["identity"] = _identity(folder, whole)
    identity = attrs.evolve(identity, has_strays=partitions > 1)
    return Settings(_name_for(stem, _texts(data, b"name")) or stem, options, identity), account


def _identity(folder: str, data: bytes) -> tuple[LogIdentity, str]:
    version = _stated(data, b"format")
    if version and version > FORMAT_VERSION:
        raise newer_version(folder, int(version))
    new = LogIdentity.new(upgraded=not re.search(rb'"upgraded": *false', data))
    for id in filter(_ID.fullmatch, _texts(data, b"id")):
        texts = re.findall(f'"({BRANCH_PATTERN})"', data.decode(errors="replace"))
        branches, standby = tuple(map(Branch.parse, texts)), b'"standby"' in data
        kept = attrs.evolve(new, id=id, branches=branches, standby=standby)
        return kept, f"the log keeps the id {id}"
    return new, "the log has a new id; if it had one before, earlier cursors are refused"


def _partitioner(folder: str, data: bytes, partitions: int) -> Partitioner:
    """The one that the text names, or else the first that explains where recent keys are."""
    stated = set(_texts(data, b"partitioner"))
    for name in HASHES.keys() & stated:
        return name
    if partitions > 1 and _stated(data, b"format") != 1:
        placed = {
            (key, partition)
            for lane, (partition, _) in _lane_folders(folder).items()
            for key in itertools.islice(_newest_keys(lane), _KEYS_A_LANE)
        }
        if len(placed) * math.log2(partitions) >= _CONVINCING_BITS:
            for name, hash_of in HASHES.items():
                if all(hash_of(key) % partitions == partition for key, partition in placed):
                    return name
    return StoredOptions().partitioner


def _newest_keys(lane: str) -> Iterator[bytes]:
    for number in reversed(file_numbers(lane)[-_FILES_A_LANE:]):
        with (
            contextlib.suppress(FileNotFoundError),
            disk.opened(layout.page_file(lane, number)) as fd,
        ):
            for saved in itertools.islice(Salvage(fd).frames(0, None), _KEYS_A_LANE):
                with contextlib.suppress(CorruptionError, UnsupportedFormatError):
                    keys = decode_body(saved.frame).keys
                    yield from filter(None, keys if isinstance(keys, list) else [keys])


def _texts(data: bytes, field: bytes) -> Iterator[Any]:
    for quoted in re.findall(rb'"%b": *("(?:[^"\\]|\\.)*")' % field, data):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.decode(quoted, type=str)


def _stated(data: bytes, option: bytes) -> float | None:
    """What the damaged text says. It counts only where the files agree."""
    match = re.search(rb'"%b": *([0-9]{1,12}(?:\.[0-9]+)?)\s*[,}]' % option, data)
    return float(match[1]) if match else None


def _lane_folders(folder: str) -> dict[str, tuple[int, int]]:
    return layout.lane_folders(folder, disk.listdir(folder))


def _shape(folder: str, stated_buckets: float | None) -> tuple[int, int]:
    places = _lane_folders(folder).values()
    partitions = 1 + max((partition for partition, _ in places), default=0)
    buckets = 1 + max((bucket for _, bucket in places), default=0)
    # The table has a row for each lane, also for those whose folders are gone.
    table = (
        disk.read_or_none(os.path.join(folder, layout.LANES), _MOST_ROWS * tables.ROW_BYTES) or b""
    )
    rows = len(table) // tables.ROW_BYTES
    stated = int(stated_buckets or 0)
    if stated > buckets and rows % stated == 0 and rows >= stated * partitions:
        buckets = stated
    return max(partitions, rows // buckets), buckets


def _timeslice(folder: str, stated: float | None) -> float:
    """Each file's timeslice ends at a multiple of the true one."""
    headers = (
        header_of(layout.page_file(lane, number))
        for lane in _lane_folders(folder)
        for number in file_numbers(lane)
    )
    slice_ends = {header.slice_end_us for header in headers if header} - {0}
    common_us = math.gcd(*slice_ends)
    default = StoredOptions().timeslice
    if stated and stated >= 0.001 and common_us % round(stated * 1e6) == 0:
        return stated
    if len(slice_ends) > 1 and common_us % round(default * 1e6) and common_us >= 1000:
        return common_us / 1e6
    return default
