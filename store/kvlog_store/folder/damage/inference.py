"""Works out what a damaged `log.json`, or a marker's damaged name, used to say."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator

import msgspec

from kvlog_store.folder import layout, markers, tables
from kvlog_store.folder.damage.check_lane import file_numbers, header_of
from kvlog_store.folder.settings import Settings, encode_settings
from kvlog_store.fs import disk
from kvlog_store.records import LogIdentity, StoredOptions

_LIMIT_BYTES = 4096
_LANE_FOLDER = re.compile(r"([0-9]{1,3})-([0-9]{1,3})")
_MOST_ROWS = 512
_NAME = re.compile(rb'"name": ("(?:[^"\\]|\\.)*")')
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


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


def settings(folder: str, stem: str) -> tuple[str | None, StoredOptions, LogIdentity, str]:
    """The log's name if it can be found, its options, and an account of where they came from."""
    data = disk.read_or_none(os.path.join(folder, layout.SETTINGS), _LIMIT_BYTES) or b""
    for version in _within_a_bit(data):
        with contextlib.suppress(*_UNDECODABLE):
            found = msgspec.json.decode(version, type=Settings)
            if encode_settings(found.name, found.options, found.identity) == version:
                return found.name, found.options, found.identity, "log.json was restored exactly"
    names = []
    for quoted in _NAME.findall(data):
        with contextlib.suppress(*_UNDECODABLE):
            names.append(msgspec.json.decode(quoted, type=str))
    partitions, buckets = _shape(folder, _stated(data, b"buckets"))
    timeslice = _timeslice(folder, _stated(data, b"timeslice"))
    account = (
        f"log.json was rebuilt with partitions={partitions}, buckets={buckets} and "
        f"timeslice={timeslice:g}, as the files suggest; durable was reset to True and retention "
        "to keep everything, so set them again with configure()"
    )
    options = StoredOptions(partitions=partitions, buckets=buckets, timeslice=timeslice)
    return _name_for(stem, names), options, LogIdentity.new(upgraded=True), account


def _stated(data: bytes, option: bytes) -> float | None:
    """What the damaged text says. It counts only where the files agree."""
    match = re.search(rb'"%b": *([0-9]{1,12}(?:\.[0-9]+)?)\s*[,}]' % option, data)
    return float(match[1]) if match else None


def _lane_folders(folder: str) -> dict[str, tuple[int, int]]:
    matches = filter(None, map(_LANE_FOLDER.fullmatch, disk.listdir(folder)))
    return {os.path.join(folder, m[0]): (int(m[1]), int(m[2])) for m in matches}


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
