"""Small checksummed records, and tables of them that are updated in place.

A table's row is two copies of one record, a sector each. A power cut leaves each copy old or new,
and damage to one leaves the other. An update needs no new space, so it works on a full disk.
"""

import os
import struct
import time
from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec
import xxhash

from kvlog_store.fs import disk

SECTOR_BYTES = disk.SECTOR_BYTES
ROW_BYTES = 2 * SECTOR_BYTES
READ_ATTEMPTS = 3
"""A read beside a write can see both copies torn. Damage stays, and that does not."""

_PREFIX = struct.Struct("<QI")
_T = TypeVar("_T")


def encode_record(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return _PREFIX.pack(xxhash.xxh3_64_intdigest(data), len(data)) + data


def decode_record(record: bytes, kind: type[_T]) -> _T | None:
    """None if it is damaged. Bytes after the record are ignored."""
    if len(record) < _PREFIX.size:
        return None
    checksum, size = _PREFIX.unpack_from(record)
    data = record[_PREFIX.size : _PREFIX.size + size]
    if xxhash.xxh3_64_intdigest(data) != checksum:
        return None
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def encode_row(value: object) -> bytes:
    record = encode_record(value)
    if len(record) > SECTOR_BYTES:
        raise ValueError(f"a record of {len(record)} bytes does not fit a sector")
    return record.ljust(SECTOR_BYTES, b"\0") * 2


def encode_table(values: Iterable[object]) -> bytes:
    return b"".join(map(encode_row, values))


def decode_row(row: bytes, kind: type[_T]) -> _T | None:
    first = decode_record(row[:SECTOR_BYTES], kind)
    return first if first is not None else decode_record(row[SECTOR_BYTES:], kind)


class Table(Generic[_T]):
    """A row for each lane. Whoever writes a row holds that row's lock."""

    def __init__(self, path: str, kind: type[_T]) -> None:
        self.path = path
        self._kind = kind

    def read(self, row: int) -> _T | None:
        """None if the row is damaged or the file is missing."""
        for attempt in range(READ_ATTEMPTS):
            if attempt:
                time.sleep(0.0001)
            try:
                data = disk.read_at(self.path, ROW_BYTES, row * ROW_BYTES)
            except (FileNotFoundError, NotADirectoryError):
                return None
            if (value := decode_row(data, self._kind)) is not None:
                return value
        return None

    def write(self, row: int, value: _T, why: str | None) -> None:
        """Without a `why`, it is not synced."""
        with disk.opened(self.path, os.O_WRONLY | os.O_CREAT) as fd:
            disk.write_all(fd, encode_row(value), row * ROW_BYTES)
            if why:
                disk.sync(fd, why)
