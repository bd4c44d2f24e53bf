"""What root creates in someone else's folder gets that folder's owner and mode.

Otherwise one command under `sudo` would lock a service out of its own log. The folder's owner can
plant links in it, so only what has just been created is given away, and by its descriptor.
"""

import contextlib
import os
import stat


def create_file(path: str, flags: int) -> int:
    """Open with `flags`, which include `O_CREAT`."""
    folder = _foreign_folder(path)
    if folder is None:
        return os.open(path, flags, 0o666)
    while True:
        with contextlib.suppress(FileExistsError):
            fd = os.open(path, flags | os.O_EXCL, 0o600)
            _give_away(fd, folder, 0o666)
            return fd
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, flags & ~os.O_CREAT | os.O_NOFOLLOW)


def create_folder(path: str) -> None:
    os.mkdir(path)
    if folder := _foreign_folder(path):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not os.listdir(fd):  # or it is not the one that was just made
                _give_away(fd, folder, 0o2777)
        finally:
            os.close(fd)


def _foreign_folder(path: str) -> os.stat_result | None:
    """The status of the folder of `path`, if we are root and it is for another user or group."""
    if os.geteuid():
        return None
    folder = os.stat(os.path.dirname(path))
    foreign = folder.st_uid or (folder.st_gid and folder.st_mode & stat.S_IWGRP)
    return folder if foreign and not folder.st_mode & stat.S_ISVTX else None  # not one like /tmp


def _give_away(fd: int, folder: os.stat_result, mode_bits: int) -> None:
    with contextlib.suppress(OSError):  # some file systems and containers allow neither
        os.fchmod(fd, folder.st_mode & mode_bits)
        os.fchown(fd, folder.st_uid, folder.st_gid)
