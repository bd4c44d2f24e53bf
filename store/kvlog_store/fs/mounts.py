"""Refuses to write on file systems whose locks and mappings may not reach every writer."""

import contextlib
import os
import re

from kvlog_store.errors import ConfigError
from kvlog_store.fs import disk, libc
from kvlog_store.fs.faults import store_error

OVERRIDE = "KVLOG_ALLOW_UNSAFE_FILE_SYSTEM"
_MOUNT_TABLE = "/proc/self/mountinfo"
# What users call each, and the names that Linux and macOS have for it.
_UNSAFE = {
    "NFS": r"nfs4?",
    "SMB": r"cifs|smb3|smbfs",
    "virtiofs": r"(apple)?virtiofs",
    "FUSE": r".*fuse.*",
    "9p": r"9p",
    "a folder shared with a virtual machine": r"fakeowner|vboxsf|vmhgfs|prl_fs|drvfs",
    "a network file system": (
        r"afpfs|afs|beegfs|ceph|coda|gfs2|gpfs|lustre|ocfs2|panfs|pvfs2|webdav|wekafs"
    ),
}


def check_writable(path: str) -> None:
    """Raise `ConfigError` if `path` is, or would be created, on such a file system."""
    if os.environ.get(OVERRIDE) == "1":
        return
    try:
        names = _file_system_names(path)
    except OSError as error:
        raise store_error(error, path) from error
    for name in names:
        for kind, pattern in _UNSAFE.items():
            if re.fullmatch(pattern, name.lower()):
                raise ConfigError(
                    f"cannot write to {path}: it is on {kind} ({name}), where locks may not keep "
                    "writers apart, so confirmed messages could be lost. Use a local disk, or in a "
                    f"container a named volume. To write there all the same, set {OVERRIDE}=1"
                )


def _file_system_names(path: str) -> list[str]:
    """Neither source is enough: 9p passes on its server's type, and /proc may not be mounted."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    names = [_mounted_type(disk.identity(path)[0])]
    with contextlib.suppress(PermissionError), disk.opened(path) as fd:  # not ours to list
        names.append(libc.file_system(fd))
    return list(filter(None, names))


def _mounted_type(device: int) -> str | None:
    if os.major(device):  # a block device, which spares us a table that can be long
        return None
    with (
        contextlib.suppress(FileNotFoundError, PermissionError),
        open(_MOUNT_TABLE, "rb") as table,
    ):
        if row := re.search(rb"(?m)^\d+ \d+ 0:%d .*? - (\S+)" % os.minor(device), table.read()):
            return os.fsdecode(row[1])
    return None
