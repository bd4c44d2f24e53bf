"""Brings a log of an older format to the present one. The caller holds the location's lock.

Rules:

- Every release opens a log under that lock, and this one upgrades it first. So whoever has an
  older log open for writing is of an older release, and none can come once this is done.
- Only `log.json` changes, in one atomic step. A journal is replayed later, as after any crash.
"""

import os

from kvlog_store.diagnostics import logger
from kvlog_store.errors import open_in_older_release
from kvlog_store.folder import presence, reserve
from kvlog_store.folder.settings import encode_settings, read_settings, save_settings
from kvlog_store.fs import disk
from kvlog_store.records import FORMAT_VERSION


def upgrade(log_folder: str) -> None:
    old, location = read_settings(log_folder), os.path.dirname(log_folder)
    if old.identity.format == FORMAT_VERSION:
        return
    if presence.is_anyone_present(log_folder):
        raise open_in_older_release(old.name, location)
    data = encode_settings(old.name, old.options, old.identity.current())
    disk.remove_temporaries(log_folder)
    reserve.prepare(location)
    reserve.drawing(location, lambda: save_settings(log_folder, data))
    logger.info("%s was upgraded to format %d", log_folder, FORMAT_VERSION)
