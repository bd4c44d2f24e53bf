"""Every file operation of the folder store and of `DiskQueue`.

Callers write `disk.sync(fd)` and never import a name from here, so that the fault simulator can
replace the primitives. The helpers below them use nothing else.

Each sync says `why` it is made. The simulator takes away each kind in turn, and must find a loss.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

from kvlog_store.build import COMPILED
from kvlog_store.fs import libc, permissions, syscalls
from kvlog_store.fs.faults import ignoring

Identity = tuple[int, int]
"""A file's device and inode. No other file has them while this one is open or mapped."""

SECTOR_BYTES = 512
_COPY_ON_WRITE = ("btrfs", "zfs", "bcachefs")
_MADV_POPULATE_WRITE = 23
_NOT_SUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)

# Primitives.

close = syscalls.close if COMPILED else os.close
pread = syscalls.read if COMPILED else os.pread
pwrite = syscalls.write if COMPILED else os.pwrite
pwrite_small = syscalls.pwrite
size = syscalls.size
has_entry = syscalls.has_entry
truncate = os.ftruncate
rename = os.rename
link = os.link
unlink = os.unlink
mkdir = permissions.create_folder
rmdir = os.rmdir
listdir = os.listdir
room = os.statvfs


def open_file(path: str, flags: int, like: str | None = None) -> int:
    """A new file is open to those to whom `like` is, or else its log: see `permissions`."""
    if flags & os.O_CREAT:
        return permissions.create_file(path, flags, like)
    return syscalls.open_existing(path, flags)


def identity(file: str | int) -> Identity:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def copies_on_write(fd: int) -> bool:
    """Whether even overwriting this file takes new space."""
    return libc.file_system(fd) in _COPY_ON_WRITE


class WrittenThrough(mmap.mmap):
    """A mapping whose stores are writes to `fd`. On a full disk those fail, and do not kill."""

    fd: int

    def __setitem__(self, where: Any, value: Any) -> None:
        offsets = range(len(self))[where]
        if isinstance(offsets, int):
            write_all(self.fd, bytes([value]), offsets)
        else:
            write_all(self.fd, value, offsets.start)


def map_file(fd: int, length: int) -> mmap.mmap:
    """Map the start of a file for writing. It must hold no hole: on a full disk, that kills."""
    file_system = libc.file_system(fd)
    if file_system in _COPY_ON_WRITE:
        written = libc.map_shared(WrittenThrough, fd, length, writable=True)
        written.fd = fd
        return written
    mapping = libc.map_shared(mmap.mmap, fd, length, writable=True)
    if file_system == "xfs":
        try:
            mapping.madvise(_MADV_POPULATE_WRITE)  # it may share its blocks with a copy
        except OSError as error:
            if error.errno == errno.EFAULT:  # a store would have killed; old kernels say EINVAL
                mapping.close()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
    return mapping


def view_file(fd: int, length: int) -> memoryview:
    """Map the start of a file for reading."""
    return memoryview(libc.map_shared(mmap.mmap, fd, length, writable=False)).toreadonly()


def msync(mapping: mmap.mmap, why: str) -> None:
    """Make the next `sync` of a file cover what was written to its mapped pages."""
    if sys.platform != "linux":  # there it does anyway, and this would be a second sync
        mapping.flush()


def _flush(fd: int, *, folder: bool) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # there, fsync leaves the data in the drive's cache
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise  # a second sync could succeed although the data is lost
            os.fsync(fd)
    elif folder:
        os.fsync(fd)
    else:
        os.fdatasync(fd)


def sync(fd: int, why: str) -> None:
    """Put a file's bytes and size on disk. Mapped pages need `msync` first."""
    _flush(fd, folder=False)


def sync_folder(path: str, why: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _flush(fd, folder=True)
    except OSError as error:
        # squashfs and its like have no sync, and nothing to sync.
        if error.errno != errno.EINVAL or not os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            raise
    finally:
        os.close(fd)


# Helpers.

TEMPORARY_PREFIX = ".kvlog-tmp-"
_DISCARDING = TEMPORARY_PREFIX + "discarding-"
_DISCARDED = ".kvlog-discarded"


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY, like: str | None = None) -> Iterator[int]:
    fd = open_file(path, flags, like)
    try:
        yield fd
    finally:
        close(fd)


def sync_mapped(fd: int, mapping: mmap.mmap, why: str) -> None:
    msync(mapping, why)
    sync(fd, why)


def exists(path: str) -> bool:
    """False also for what is left of a discarded folder."""
    try:
        close(open_file(path, os.O_RDONLY))
        return not _is_discarded(path)
    except FileNotFoundError:
        return False


def entries(folder: str) -> list[str]:
    """The names in a folder, without what is left of discarded ones."""
    names = listdir(folder)
    noted = [name.removeprefix(_DISCARDING) for name in names if name.startswith(_DISCARDING)]
    gone = [name for name in noted if not exists(os.path.join(folder, name))]
    return [name for name in names if name not in gone]


def is_at(path: str | bytes, expected: Identity) -> bool:
    """Whether `path` still names that file."""
    try:
        return syscalls.identity(os.fsencode(path)) == expected
    except (FileNotFoundError, NotADirectoryError):
        return False


def write_all(fd: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    done = pwrite(fd, data, offset)
    while done < len(data):
        written = pwrite(fd, memoryview(data)[done:], offset + done)
        if not written:
            raise OSError(errno.EIO, "the disk took no bytes")
        done += written


def read_file(path: str, limit: int) -> bytes:
    with opened(path) as fd:
        return pread(fd, min(size(fd), limit), 0)


def read_or_none(path: str, limit: int) -> bytes | None:
    try:
        return read_file(path, limit)
    except FileNotFoundError:
        return None


def read_at(path: str, size: int, offset: int) -> bytes:
    fd = open_file(path, os.O_RDONLY)
    try:
        return pread(fd, size, offset)
    finally:
        close(fd)


def write_file(path: str, data: bytes, why: str, like: str | None = None) -> None:
    """Write and sync a file's content. Its name is safe only once its folder is synced."""
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, like) as fd:
        write_all(fd, data, 0)
        sync(fd, why)


def temporary_path(folder: str) -> str:
    return os.path.join(folder, TEMPORARY_PREFIX + os.urandom(8).hex())


@contextlib.contextmanager
def building(path: str, why: str) -> Iterator[str]:
    """Yield a temporary path. What is built and synced there then gets `path`, durably."""
    folder = os.path.dirname(path)
    temporary, pid = temporary_path(folder), os.getpid()
    try:
        yield temporary
        rename(temporary, path)
    except BaseException:
        if os.getpid() == pid:  # a forked child may be on its way out
            with ignoring():
                remove_tree(temporary)
        raise
    sync_folder(folder, why)


def replace_file(path: str, data: bytes, why: str, like: str | None = None) -> None:
    with building(path, why) as temporary:
        write_file(temporary, data, why, like or path)


def overwrite_file(path: str, data: bytes, why: str) -> None:
    """Replace a file's content by as many bytes, with no new space. Only each sector is atomic."""
    with opened(path, os.O_WRONLY) as fd:
        write_all(fd, data, 0)
        sync(fd, why)
    sync_folder(os.path.dirname(path), why)  # it may just have got its name


def make_folders(path: str, why: str) -> None:
    """Create a folder and its missing parents, durably."""
    parent = os.path.dirname(path)
    if not os.path.isdir(path):
        make_folders(parent, why)
        with contextlib.suppress(FileExistsError):
            mkdir(path)
    # Also when it exists: whoever made it may have died before this step.
    if not os.path.ismount(path):  # then its parent may be of a kind that has no sync
        with contextlib.suppress(PermissionError):
            sync_folder(parent, why)


def remove_tree(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in listdir(path):
            remove_tree(os.path.join(path, name))
        rmdir(path)
    else:
        unlink(path)


def discard_folder(path: str, why: str) -> None:
    """Remove a folder so that after a crash it is whole, or no longer `exists`."""
    parent = os.path.dirname(path)
    try:
        rename(path, temporary_path(parent))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # overlayfs renames no folder of a lower layer, so it is emptied in place. It is gone once
        # it has both marks: a note beside it, which `remove_temporaries` finds, and a flag inside.
        for mark in (_note_for(path), os.path.join(path, _DISCARDED)):
            close(open_file(mark, os.O_WRONLY | os.O_CREAT))
    sync_folder(parent, why)
    remove_temporaries(parent)


def _note_for(folder: str) -> str:
    parent, name = os.path.split(folder)
    return os.path.join(parent, _DISCARDING + name)


def _is_discarded(folder: str) -> bool:
    """The note alone is not enough: someone may have restored the folder since."""
    if not os.path.lexists(_note_for(folder)):
        return False
    names = listdir(folder)
    return _DISCARDED in names or not names


def _finish_discarding(folder: str) -> None:
    if os.path.isdir(folder) and _is_discarded(folder):
        # Whoever marked it may have died before its sync.
        sync_folder(os.path.dirname(folder), "note of discarding")
        sync_folder(folder, "flag of discarding")
        paths = [os.path.join(folder, name) for name in listdir(folder) if name != _DISCARDED]
        for path in sorted(paths, key=os.path.isdir):  # by a log's files, readers see it gone
            remove_tree(path)
        sync_folder(folder, "discarded content")  # the flag goes last
        remove_tree(folder)
    sync_folder(os.path.dirname(folder), "discarded folder")  # and then the note


def remove_temporaries(folder: str) -> None:
    """Clear what crashes left. The caller holds the lock under which they are made."""
    for name in listdir(folder):
        if name.startswith(_DISCARDING):
            _finish_discarding(os.path.join(folder, name.removeprefix(_DISCARDING)))
        if name.startswith(TEMPORARY_PREFIX):
            remove_tree(os.path.join(folder, name))
