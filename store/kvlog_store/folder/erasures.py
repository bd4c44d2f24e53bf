"""`erasures`: one record that lists a log's erasures. Only a log that has had one has the file."""

import os
from collections.abc import Iterable

from kvlog_store.errors import CorruptionError
from kvlog_store.folder import layout, tables
from kvlog_store.fs import disk
from kvlog_store.records import Erasure

_LIMIT_BYTES = 2**31


def read(log_folder: str) -> list[Erasure]:
    path = os.path.join(log_folder, layout.ERASURES)
    if (data := disk.read_or_none(path, _LIMIT_BYTES)) is None:
        return []
    if (erasures := tables.decode_record(data, list[Erasure])) is None:
        raise CorruptionError("the list of erased keys is damaged", path)
    return erasures


def add(log_folder: str, erasures: Iterable[Erasure]) -> None:
    """The caller holds the log's door."""
    data = tables.encode_record([*read(log_folder), *erasures])
    path, like = (os.path.join(log_folder, name) for name in (layout.ERASURES, layout.LANES))
    disk.replace_file(path, data, "erasures", None if disk.exists(path) else like)
