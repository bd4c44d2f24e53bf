"""What a log's folder may hold of messages outside its lanes' files, for erasing."""

import contextlib
import os

from kvlog_store.diagnostics import logger
from kvlog_store.folder import layout
from kvlog_store.folder.lane_files import LaneFiles
from kvlog_store.folder.positions import POSITIONS
from kvlog_store.fs import disk

# A marker's last error may quote a message.
_ORIGINALS = tuple(name + layout.ORIGINAL_SUFFIX for name in (".dq", layout.JOURNAL, POSITIONS))


def remove_from_lane(files: LaneFiles) -> None:
    """What crashes have left. The caller holds the checkpoint lock."""
    remove_given_up(files)
    remove_temporaries(files.path)


def remove_temporaries(folder: str) -> None:
    """For good, and with them all that others have removed there."""
    disk.remove_temporaries(folder)
    disk.sync_folder(folder, "erased temporaries")


def remove_given_up(files: LaneFiles) -> None:
    """The files before the lane's oldest."""
    ends = files.ends()
    if files.numbers_before(ends.oldest):
        # Whoever gave up those files may not have synced that.
        files.save_ends(ends, "files given up")
        files.remove_before(ends.oldest)


def remove_originals(log_folder: str) -> None:
    """All that repairs have kept: a damaged file cannot be shown to be free of a key."""
    for path in _remove_under(os.path.join(log_folder, layout.ORIGINALS), _ORIGINALS):
        logger.warning("erasing has removed %s, which a repair had kept", path)


def remove_index(log_folder: str) -> None:
    """It has only hashes of keys, but someone who guesses a key could confirm it by them."""
    _remove_under(os.path.join(log_folder, layout.INDEX), ("",))


def _remove_under(folder: str, endings: tuple[str, ...]) -> list[str]:
    removed = []
    with contextlib.suppress(FileNotFoundError):
        for name in disk.listdir(folder):
            path = os.path.join(folder, name)
            if os.path.isdir(path) and not os.path.islink(path):
                removed += _remove_under(path, endings)
            elif name.endswith(endings):
                with contextlib.suppress(FileNotFoundError):
                    disk.unlink(path)
                    removed.append(path)
        disk.sync_folder(folder, "erased remnants")
    return removed
