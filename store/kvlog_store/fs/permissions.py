"""Who may use the files and folders that kvlog creates.

Something new takes the owner, group, mode and ACL of the first model that exists:

1. the path `like`, such as the file that it replaces;
2. inside a log, for a file the table of lanes, which every writer can write, and for a folder the
   folder that it is in;
3. for root, the folder that it is in, if that is someone else's. Otherwise one command under `sudo`
   would lock a service out of its own log.

Without a model the umask decides. With one, it is at no instant open to anyone to whom the model is
not. The folder's owner can plant links, so only what has just been created is changed, and by its
descriptor.

Whoever can open a file can lock it. So only its owner may read a file that is there to be locked.
"""

import contextlib
import os
import stat
import struct
import sys
from typing import NamedTuple

from kvlog_store.fs.faults import ignoring

LOCK_SUFFIX = ".lock"
_LOG_SUFFIX = ".kvlog"
_MODELS_IN_A_LOG = ("lanes", "log.json")  # a repair may find the first missing
_FILE_BITS, _FOLDER_BITS = 0o666, 0o3777
_LOCK_BITS = 0o622
_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_ACL_HEADER_BYTES, _ACL_ENTRY, _ACL_OWNING_GROUP = 4, struct.Struct("<HHI"), 4


class _Model(NamedTuple):
    owner: int
    group: int
    mode: int
    acl: bytes | None


def create_file(path: str, flags: int, like: str | None = None) -> int:
    """Open with `flags`, which include `O_CREAT`. A file that exists is left as it is."""
    while True:
        if not flags & os.O_EXCL:
            with contextlib.suppress(FileNotFoundError):
                return os.open(path, flags & ~os.O_CREAT | os.O_NOFOLLOW)
        folder = os.path.dirname(path)
        bits = _LOCK_BITS if path.endswith(LOCK_SUFFIX) else _FILE_BITS
        model = _model(like, _file_of_log(folder), folder, bits)
        try:
            fd = os.open(path, flags | os.O_EXCL, _first_mode(model, folder) if model else bits)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
        else:
            if model:
                _imitate(fd, model)
            return fd
        continue  # for signals: see threads.py


def create_folder(path: str, like: str | None = None) -> None:
    parent = os.path.dirname(path)
    model = _model(like, parent if _file_of_log(parent) else None, parent, _FOLDER_BITS)
    os.mkdir(path, _first_mode(model, parent) if model else 0o777)
    if model:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not os.listdir(fd):  # or it is not the one that was just made
                _imitate(fd, model)
        finally:
            os.close(fd)


def keep_from_readers(lock: str) -> bool:
    """Undo what a `chmod -R` has done to a lock's file, as far as this user may. True if so."""
    if (status := os.lstat(lock)).st_mode & _FILE_BITS & ~_LOCK_BITS:
        with contextlib.suppress(PermissionError):
            fd = os.open(lock, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if os.fstat(fd).st_nlink == 1:
                    os.fchmod(fd, status.st_mode & _LOCK_BITS)
            finally:
                os.close(fd)
            return True
    return False


def openness(path: str) -> tuple[int, int]:
    """A key that sorts the most private file first, and a missing one last."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = 0o777
    return mode & stat.S_IRWXO, mode & stat.S_IRWXG


def _model(like: str | None, in_log: str | None, folder: str, bits: int) -> _Model | None:
    for path in filter(None, (like, in_log)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            return _Model(status.st_uid, status.st_gid, status.st_mode & bits, _acl(path, _ACL))
        continue  # for signals: see threads.py
    if os.geteuid() == 0:
        status = os.stat(folder)
        foreign = status.st_uid or (status.st_gid and status.st_mode & stat.S_IWGRP)
        if foreign and not status.st_mode & stat.S_ISVTX:  # not one like /tmp
            return _Model(status.st_uid, status.st_gid, status.st_mode & bits, _acl(folder, _ACL))
    return None


def _file_of_log(folder: str) -> str | None:
    """The model for files, if `folder` is or lies in a log's."""
    while (parent := os.path.dirname(folder)) != folder:
        if folder.endswith(_LOG_SUFFIX):
            for name in _MODELS_IN_A_LOG:
                if os.path.isfile(path := os.path.join(folder, name)):
                    return path
        folder = parent
    return None


def _first_mode(model: _Model, folder: str) -> int:
    """As much of the model's mode as is safe before the group and the ACL are the model's too."""
    if model.acl or _acl(folder, _DEFAULT_ACL):
        return model.mode & stat.S_IRWXU
    status = os.stat(folder)
    inherits = status.st_mode & stat.S_ISGID or sys.platform != "linux"
    group = status.st_gid if inherits else os.getegid()
    return model.mode if group == model.group else _for_any_group(model.mode)


def _for_any_group(mode: int) -> int:
    """The group and the others get only what both had."""
    return mode & ~0o077 | (mode >> 3 & mode & 0o007) * 0o011


def _imitate(fd: int, model: _Model) -> None:
    """As far as this user and this file system allow. What fails leaves it narrower."""
    with ignoring():
        os.fchown(fd, -1, model.group)
    with ignoring():
        os.fchown(fd, model.owner, -1)
    with ignoring():
        same_group = os.fstat(fd).st_gid == model.group
        if sys.platform == "linux":
            if model.acl:
                os.setxattr(fd, _ACL, model.acl if same_group else _without_group(model.acl))
            elif _acl(fd, _ACL):  # from its folder's default
                os.removexattr(fd, _ACL)
        # With an ACL, the group's bits are the limit for everyone that it names.
        os.fchmod(fd, model.mode if same_group or model.acl else _for_any_group(model.mode))


def _acl(file: str | int, name: str) -> bytes | None:
    if sys.platform == "linux":
        with ignoring():
            return os.getxattr(file, name)
    return None


def _without_group(acl: bytes) -> bytes:
    return acl[:_ACL_HEADER_BYTES] + b"".join(
        _ACL_ENTRY.pack(tag, 0 if tag == _ACL_OWNING_GROUP else rights, whose)
        for tag, rights, whose in _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER_BYTES:])
    )
