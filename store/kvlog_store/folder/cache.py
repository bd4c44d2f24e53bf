"""A folder of derived data, under a log's `index`. Failing to use it only costs time."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from kvlog_store.closing import Holder, Keep, closing
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
from kvlog_store.fs.locks import CREATING, FileLock
from kvlog_store.fs.permissions import LOCK_SUFFIX

_UNFINISHED = disk.TEMPORARY_PREFIX + "cache"


class FolderCache:
    def __init__(self, path: str, *, read_only: bool) -> None:
        self._path = path
        self._read_only = read_only

    def names(self) -> list[str]:
        with ignoring():
            return disk.listdir(self._path)
        return []

    def read(self, name: str, offset: int, size: int) -> bytes:
        with ignoring():
            return disk.read_at(f"{self._path}/{name}", size, offset)
        return b""

    @contextlib.contextmanager
    def try_lock(self) -> Iterator[bool]:
        with closing(Holder()) as holder:
            yield not self._read_only and self._lock(holder.keep)

    def _lock(self, keep: Keep) -> bool:
        with ignoring():
            if not disk.exists(self._path):
                for folder in (os.path.dirname(self._path), self._path):
                    with contextlib.suppress(FileExistsError):
                        disk.mkdir(folder)
                    continue  # for signals: see threads.py
            keep(lock := FileLock(self._path + LOCK_SUFFIX, CREATING))
            return lock.try_lock()
        return False

    def write(self, name: str, chunks: Iterable[bytes]) -> bool:
        unfinished, offset = f"{self._path}/{_UNFINISHED}", 0
        with ignoring():
            with disk.opened(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
                for chunk in chunks:
                    disk.write_all(fd, chunk, offset)
                    offset += len(chunk)
            disk.rename(unfinished, f"{self._path}/{name}")
            return True
        self.remove(_UNFINISHED)
        return False

    def remove(self, name: str) -> None:
        with ignoring():
            disk.unlink(f"{self._path}/{name}")
