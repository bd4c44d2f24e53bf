"""Stands in for the primitives of `kvlog_store.fs.disk`, to record them and to fail them.

The real files play the page cache, and real syncs are left out. What happens goes into a trace,
from which `drive` works out what a power cut could leave.
"""

import contextlib
import errno
import mmap
import os
import pickle
import signal
import stat
import threading
import traceback

from kvlog_store.folder import layout
from kvlog_store.fs import disk
from tests.simulator.drive import (
    SECTOR,
    Found,
    Msynced,
    Named,
    Resized,
    Stored,
    Synced,
    SyncFailed,
    Wrote,
)
from tests.simulator.faults import FAULTS, STORE


def write_image(folder, image):
    os.mkdir(folder)
    for name, content in image.items():
        path = f"{folder}/{name}"
        if isinstance(content, dict):
            write_image(path, content)
        else:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT)
            os.write(fd, content)
            os.close(fd)


@contextlib.contextmanager
def _replaced(primitives):
    real = {name: getattr(disk, name) for name in primitives}
    vars(disk).update(primitives)
    try:
        yield
    finally:
        vars(disk).update(real)


def no_syncs():
    return _replaced({"sync": lambda fd, why: None, "sync_folder": lambda path, why: None})


class _Mapping(mmap.mmap):
    """Reports slice stores one by one. Those through a buffer show at the next operation."""

    def __setitem__(self, where, value):
        self.recorder.store(self, where, value)


class Recorder:
    """Records everything under `root`, whose present content counts as synced.

    A kind of sync is its primitive and label, as in "sync_folder: new file". Those of the kind
    `without` return as usual, and do nothing.
    """

    def __init__(self, root, without=None, before_write=bool):
        self.without = without
        self._before_write = before_write
        self.sites = set()
        self.hit_at = []  # where in the trace the fault struck
        self.left_out_at = []
        self.trace = []
        self.live_inodes = set()
        self.operations = []
        self.fault = None
        self.failed_syncs = None
        """With a dict here, a failed sync also fails the other thread's next one of that file."""
        self.around = lambda operation: None
        self._root = root
        self._mapped = {}  # inode: [a descriptor of our own, the mapped bytes as last seen]
        self._mutex = threading.RLock()
        self._report = None
        self._find(root)
        self.start = len(self.trace)

    @contextlib.contextmanager
    def installed(self):
        names = ["open_file", "pread", "pwrite", "size", "truncate", "map_file", "msync", "sync"]
        names += ["sync_folder", "rename", "link", "unlink", "mkdir", "rmdir", "listdir"]
        primitives = {name: self._primitive(name) for name in names}
        try:
            with _replaced(primitives | {"pwrite_small": primitives["pwrite"]}):
                yield self
        finally:
            self._look_at_mappings()
            for fd, _ in self._mapped.values():
                os.close(fd)
            self._mapped.clear()

    def note(self, facts):
        """Put facts of the workload in their place among the events."""
        with self._mutex:
            self._look_at_mappings()
            self.trace += facts

    def in_child(self, work):
        """Run `work` in a process that is killed at the fault, or else when `work` is done."""
        self._look_at_mappings()
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            self._report = (writing, len(self.trace))
            self._mutex = threading.RLock()
            try:
                work()
                self._die()
            finally:
                self._die(traceback.format_exc())
        os.close(writing)
        with open(reading, "rb") as pipe:
            report = pipe.read()
        os.waitpid(pid, 0)
        trace, tallies, failure = pickle.loads(report)
        self.operations, self.sites, self.hit_at, self.left_out_at = tallies
        assert failure is None, f"in the child process:\n{failure}"
        self.trace += trace
        for entry in self._mapped.values():
            entry[1] = os.pread(entry[0], len(entry[1]), 0)
        return trace

    def store(self, mapping, where, value):
        with self._mutex:
            if mapping.inode in self._mapped:
                self._begin(STORE)
            mmap.mmap.__setitem__(mapping, where, value)
            if mapping.inode in self._mapped:
                span = where if isinstance(where, slice) else slice(where, where + 1)
                self._wrote(Stored(mapping.inode, span.indices(len(mapping))[0], mapping[span]))

    def _die(self, failure=None):
        try:
            self._look_at_mappings()
            fd, start = self._report
            with open(fd, "wb") as pipe:
                tallies = self.operations, self.sites, self.hit_at, self.left_out_at
                pickle.dump((self.trace[start:], tallies, failure), pipe)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    def _primitive(self, name):
        primitive = getattr(self, f"_{name}")

        def call(*arguments):
            self.around(name)
            try:
                with self._mutex:
                    return primitive(*arguments)
            finally:
                self.around(name)

        return call

    def _begin(self, operation):
        """Count an operation, and raise if it is to fail. True if the fault hits it otherwise."""
        self._look_at_mappings()
        index = len(self.operations)
        self.operations.append(operation)
        fault = self.fault
        if fault is None or operation not in FAULTS[fault.kind]:
            return False
        if not (index == fault.operation or (fault.for_good and index > fault.operation)):
            return False
        self.hit_at.append(len(self.trace))
        if fault.kind == "death":
            self._die()
        if operation in ("sync", "pwrite"):
            return True
        raise self._error()

    def _error(self):
        number = getattr(errno, self.fault.kind, errno.EIO)
        return OSError(number, os.strerror(number))

    def _find(self, path):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            self.trace.append(Found(status.st_ino, None))
            entries = {name: self._find(f"{path}/{name}") for name in sorted(os.listdir(path))}
            self.trace += [Named(status.st_ino, entries), Synced(status.st_ino)]
        else:
            with open(path, "rb") as file:
                self.trace.append(Found(status.st_ino, file.read()))
        return status.st_ino

    def _look_at_mappings(self):
        for inode, entry in self._mapped.items():
            fd, seen = entry
            entry[1] = now = os.pread(fd, len(seen), 0)
            if now != seen:
                for start in range(0, len(now), SECTOR):
                    if now[start : start + SECTOR] != seen[start : start + SECTOR]:
                        self.trace.append(Stored(inode, start, now[start : start + SECTOR]))

    def _wrote(self, event):
        self.trace.append(event)
        if entry := self._mapped.get(event.inode):
            entry[1] = os.pread(entry[0], len(entry[1]), 0)

    def _name(self, changes):
        """Record changes of paths to inodes. Those in one folder are atomic together."""
        folders = {}
        for path, inode in changes.items():
            folder, name = os.path.split(path)
            folders.setdefault(os.stat(folder).st_ino, {})[name] = inode
        self.trace += [Named(folder, entries) for folder, entries in folders.items()]

    def _open_file(self, path, flags, like=None):
        new = flags & os.O_CREAT and not os.path.exists(path)
        self._begin("create" if new else "truncate" if flags & os.O_TRUNC else "open")
        fd = os.open(path, flags, 0o666)
        inode = os.fstat(fd).st_ino
        if os.path.basename(path) == layout.LIVE:
            self.live_inodes.add(inode)
        if new:
            self.trace.append(Found(inode, b""))
            self._name({path: inode})
        elif flags & os.O_TRUNC:
            self.trace.append(Resized(inode, 0))
        return fd

    def _pread(self, fd, length, offset):
        self._begin("pread")
        return os.pread(fd, length, offset)

    def _size(self, fd):
        self._begin("size")
        return os.lseek(fd, 0, os.SEEK_END)

    def _listdir(self, path):
        self._begin("listdir")
        return sorted(os.listdir(path), reverse=True)  # repeatable, and not the order hoped for

    def _pwrite(self, fd, data, offset):
        data = bytes(data)
        self._before_write(data)
        hit = self._begin("pwrite")
        eighths = 1 + len(self.operations) % 7 if hit else 8
        size = -(-len(data) * eighths // 8)
        if offset % SECTOR == 0 and len(data) in (SECTOR, 2 * SECTOR):
            size += -size % SECTOR  # a table's row: see docs/internals/storage.md
        elif offset % SECTOR + len(data) <= SECTOR and offset + len(data) <= os.fstat(fd).st_size:
            # Any other overwrite within one sector is done, or fails and is not begun.
            if hit and self.fault.kind != "short write":
                raise self._error()
            size = len(data)
        part = data[:size]
        assert os.pwrite(fd, part, offset) == len(part)
        self._wrote(Wrote(os.fstat(fd).st_ino, offset, part))
        if hit and self.fault.kind != "short write":
            raise self._error()  # as `write_all` sees a short write and then an error
        return len(part)

    def _truncate(self, fd, size):
        self._begin("truncate")
        os.ftruncate(fd, size)
        self.trace.append(Resized(os.fstat(fd).st_ino, size))

    def _map_file(self, fd, length):
        self._begin("map")
        mapping = (disk.WrittenThrough if disk.copies_on_write(fd) else _Mapping)(fd, length)
        mapping.fd = fd
        mapping.recorder, mapping.inode = self, os.fstat(fd).st_ino
        if mapping.inode not in self._mapped:
            self._mapped[mapping.inode] = [os.dup(fd), mapping[:]]
        return mapping

    def _msync(self, mapping, why):
        self._look_at_mappings()
        self._synced(Msynced(mapping.inode), f"msync: {why}")

    def _sync(self, fd, why):
        inode = os.fstat(fd).st_ino
        failed, me = self.failed_syncs, threading.get_ident()
        if not self._begin("sync"):
            if failed and failed.get(inode, me) != me:
                del failed[inode]
                self.hit_at.append(len(self.trace))
                raise self._error()
            self._synced(Synced(inode), f"sync: {why}")
            return
        self.trace.append(SyncFailed(inode))
        if failed is not None:
            failed[inode] = me
        if self.fault.kind == "failed sync, then death":
            self._die()
        raise self._error()

    def _sync_folder(self, path, why):
        self._begin("sync_folder")
        inode = os.stat(path).st_ino
        if path.startswith(self._root):
            self._synced(Synced(inode), f"sync_folder: {why}")

    def _synced(self, event, site):
        self.sites.add(site)
        if site == self.without:
            self.left_out_at.append(len(self.trace))
        else:
            self.trace.append(event)

    def _rename(self, old, new):
        self._begin("rename")
        os.rename(old, new)
        self._name({old: None, new: os.stat(new).st_ino})

    def _link(self, old, new):
        self._begin("link")
        os.link(old, new)
        self._name({new: os.stat(new).st_ino})

    def _unlink(self, path):
        self._begin("unlink")
        os.unlink(path)
        self._name({path: None})

    def _mkdir(self, path, like=None):
        self._begin("mkdir")
        os.mkdir(path)
        self.trace.append(Found(os.stat(path).st_ino, None))
        self._name({path: os.stat(path).st_ino})

    def _rmdir(self, path):
        self._begin("rmdir")
        os.rmdir(path)
        self._name({path: None})
