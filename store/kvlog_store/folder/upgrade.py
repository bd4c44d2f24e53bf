"""Brings a log of an older format to the present one.

Rules:

- Whoever has an older log open for writing is of an older release, and none can come after this.
- Every step but the last leaves a log that the older release still opens whole: the frames of its
  journal go into the lanes, an empty journal takes its place, and then `log.json` changes.
"""

import contextlib
import functools
import os
from collections.abc import Iterator

from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    ConfigError,
    CorruptionError,
    UnsupportedFormatError,
    open_in_older_release,
)
from kvlog_store.folder import presence, reserve
from kvlog_store.folder.journal import file as journal
from kvlog_store.folder.lane_files import LaneFiles, continuing
from kvlog_store.folder.live import Live
from kvlog_store.folder.settings import Settings, encode_settings, read_settings, save_settings
from kvlog_store.folder.writer import LaneWriter
from kvlog_store.fs import disk
from kvlog_store.fs.faults import is_full
from kvlog_store.records import FORMAT_VERSION


def upgrade(log_folder: str, timeout: float) -> None:
    if not _may_be_older(log_folder):
        return
    location = os.path.dirname(log_folder)
    with presence.older_releases(log_folder, timeout) as present:
        if (old := read_settings(log_folder)).identity.format == FORMAT_VERSION:
            return
        if present:
            raise open_in_older_release(old.name, location)
        disk.remove_temporaries(log_folder)
        reserve.prepare(location)
        reserve.drawing(location, functools.partial(_upgrade, log_folder, old))
    logger.info("%s was upgraded to format %d", log_folder, FORMAT_VERSION)


def _upgrade(log_folder: str, old: Settings) -> None:
    options = old.options
    live = Live(log_folder, options.lanes, read_only=False)  # words that nobody else sees
    for lane, frames in journal.read_sound(log_folder, older=True).frames.items():
        if lane < options.lanes:
            writer = LaneWriter(LaneFiles(log_folder, lane, options.buckets), live, options)
            lacking = continuing(frames, writer.newest()[0], writer.files.path)
            writer.append([], lacking, "upgraded lane")  # as they are: it knows no merged frames
    journal.create(log_folder, options)
    presence.make_locks(log_folder)
    save_settings(log_folder, encode_settings(old.name, options, old.identity.current()))


def _may_be_older(log_folder: str) -> bool:
    with contextlib.suppress(CorruptionError, UnsupportedFormatError):
        return read_settings(log_folder).identity.format < FORMAT_VERSION
    return True


@contextlib.contextmanager
def alone_with(log_folder: str, timeout: float) -> Iterator[None]:
    """Make sure that no release has the log open for writing, or opens it."""
    with contextlib.ExitStack() as locks:
        present = _may_be_older(log_folder) and locks.enter_context(
            presence.older_releases(log_folder, timeout)
        )
        try:
            if not present:
                locks.enter_context(presence.door(log_folder, timeout))
                present = presence.is_anyone_present(log_folder)
        except OSError as error:
            if not is_full(error):  # without files for its locks, nobody has it open
                raise
        if present:
            raise ConfigError(f"the log in {log_folder} is open elsewhere; close it there first")
        yield
