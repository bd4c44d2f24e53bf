"""Gives a provisional log the files of its final shape. The caller holds its door.

Rules:

- The first lane, and each table's first row, stay as they are. So do the locks on them.
- `log.json` changes last. Until then the further folders and rows mean nothing, and the file
  `growing` tells whoever fixes the shape next that there may be some.
- The `live` file is replaced, since its layout follows the lanes. That stops every opening until it
  has renewed itself, for which it needs the door.
"""

import contextlib
import os

from kvlog_store.folder import layout, tables
from kvlog_store.folder.lane_files import Ends
from kvlog_store.folder.live import successor
from kvlog_store.folder.positions import POSITIONS
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
from kvlog_store.records import MarkerRecord, StoredOptions


def is_needed(log_folder: str, shape: StoredOptions) -> bool:
    return shape.lanes > 1 or disk.exists(os.path.join(log_folder, layout.GROWING))


def prepare(log_folder: str, shape: StoredOptions, marker_folders: list[str]) -> None:
    """The caller also holds the markers' lock."""
    disk.replace_file(os.path.join(log_folder, layout.GROWING), b"", "note of growing")
    lanes = [layout.lane_folder(log_folder, lane, shape.buckets) for lane in range(shape.lanes)]
    found = layout.lane_folders(log_folder, disk.listdir(log_folder))
    for lane in sorted(found.keys() - lanes):
        disk.rmdir(lane)
    for lane in lanes[1:]:
        if lane not in found:
            disk.mkdir(lane, lanes[0])
    _resize(os.path.join(log_folder, layout.LANES), Ends(), shape.lanes)
    for folder in marker_folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # `verify` reports that
            _resize(os.path.join(folder, POSITIONS), MarkerRecord(), shape.lanes)
            # A reset may have died just before this step.
            disk.sync_folder(folder, "reset before growing")
    # And so may a deletion.
    disk.sync_folder(os.path.join(log_folder, layout.MARKERS), "deletion before growing")
    disk.replace_file(os.path.join(log_folder, layout.LIVE), successor(shape.lanes), "grown live")


def finish(log_folder: str) -> None:
    with ignoring():  # it means nothing in a log whose shape is fixed
        disk.unlink(os.path.join(log_folder, layout.GROWING))


def _resize(table: str, blank: object, rows: int) -> None:
    with disk.opened(table, os.O_WRONLY) as fd:
        disk.write_all(fd, tables.encode_row(blank) * (rows - 1), tables.ROW_BYTES)
        disk.truncate(fd, rows * tables.ROW_BYTES)
        disk.sync(fd, "grown table")
