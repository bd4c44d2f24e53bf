"""What a marker's folder stores: the table `positions`, and a row log for some of the lanes.

Rules:

- A row log, and its name, are on disk before a record names it. The one that it replaces goes only
  once that record is on disk too.
- Only a lane's owner writes its record and its row logs.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import cast

from kvlog_store.folder import tables
from kvlog_store.fs import disk
from kvlog_store.records import MarkerRecord, RowLog
from kvlog_store.released_markers import StoredRecord, current

POSITIONS = "positions"
STORED = cast(type[MarkerRecord], StoredRecord)
INLINE_BYTES = 280
"""What a sector has left beside the largest of a record's other fields."""
_ROWS = ".rows"


class Positions:
    def __init__(self, marker_folder: str) -> None:
        self.folder = marker_folder
        self.path = os.path.join(marker_folder, POSITIONS)
        self._table = tables.Table(self.path, STORED)

    def read(self, lane: int) -> MarkerRecord | None:
        """None if it is damaged."""
        record = self._table.read(lane)
        return None if record is None else current(record)

    def read_all(self, lanes: int) -> list[MarkerRecord | None]:
        """In one read. A record that is None may only have been torn by a write."""
        data, size = b"", tables.ROW_BYTES
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            data = disk.read_at(self.path, lanes * size, 0)
        rows = (data[at : at + size] for at in range(0, lanes * size, size))
        return [
            record and current(record)
            for record in (tables.decode_row(row, STORED) for row in rows)
        ]

    def write(self, records: Mapping[int, MarkerRecord], why: str | None) -> None:
        """Without a `why`, they are not synced."""
        with disk.opened(self.path, os.O_WRONLY | os.O_CREAT) as fd:
            for lane, record in records.items():
                disk.write_all(fd, tables.encode_row(record), lane * tables.ROW_BYTES)
            if why:
                disk.sync(fd, why)

    def row_log_path(self, lane: int, log: RowLog) -> str:
        return os.path.join(self.folder, f"{lane}.{log.generation:x}{_ROWS}")

    def read_row_log(self, lane: int, log: RowLog) -> bytes:
        return disk.read_or_none(self.row_log_path(lane, log), log.size) or b""

    def append_rows(self, lane: int, log: RowLog, data: bytes) -> None:
        path, at = self.row_log_path(lane, log), log.size - len(data)
        with disk.opened(path, os.O_WRONLY | os.O_CREAT | (0 if at else os.O_TRUNC)) as fd:
            disk.write_all(fd, data, at)
            disk.sync(fd, "rows")
        if not at:
            disk.sync_folder(self.folder, "new row log")

    def remove_row_logs(self, lane: int | None = None, *, keep: Mapping[int, RowLog]) -> None:
        """Those of one lane, or of all."""
        kept = set(map(self.row_log_path, keep, keep.values()))
        for entry in disk.listdir(self.folder):
            path = os.path.join(self.folder, entry)
            if entry.endswith(_ROWS) and entry.startswith("" if lane is None else f"{lane}."):
                with contextlib.suppress(FileNotFoundError):
                    disk.unlink(path) if path not in kept else None
