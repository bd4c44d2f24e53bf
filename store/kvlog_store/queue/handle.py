"""`DiskQueue` itself: arguments, errors, and the lock that every operation holds."""

import operator
import os
import weakref
from collections.abc import Callable, Iterable
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock
from typing import Annotated, Self, TypeVar

import msgspec

from kvlog_store import process
from kvlog_store.errors import (
    ConfigError,
    LogClosedError,
    MessageTooLargeError,
    StoreBusyError,
    StoreError,
)
from kvlog_store.format.pages import MAX_RECORD_BYTES
from kvlog_store.fs import disk
from kvlog_store.fs.locks import FileLock
from kvlog_store.queue.durability import create_if_missing
from kvlog_store.queue.fifo import Fifo, open_fifo
from kvlog_store.threads import new_lock

_LOCK_TIMEOUT_SECONDS = 10.0
_TRY_LOCK = LOCK_EX | LOCK_NB

_Record = bytes | bytearray | memoryview
_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class _Batch(msgspec.Struct, array_like=True, gc=False):
    """Lets one pass in C check the records' types and sizes."""

    records: list[Annotated[bytes, msgspec.Meta(max_length=MAX_RECORD_BYTES)]]


class _Descriptors:
    """What an open queue must give back, also when it is dropped without `close`."""

    def __init__(self) -> None:
        self.data = -1
        self.lock: FileLock | None = None

    def release(self) -> None:
        if self.lock is not None:
            self.lock.close()
        fd, self.data = self.data, -1
        if fd >= 0:
            disk.close(fd)


class DiskQueue:
    """A first-in, first-out queue of records of 0 to 4,089 bytes, in one file.

    The file is created if it is missing. Any number of threads and processes may share it. What a
    call has done survives a crash of the process, and after `sync` or `close` a power cut.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        name = os.fsdecode(path)
        if not name or "\0" in name:
            raise ConfigError(f"{name!r} is not a path for a queue's file")
        self._path = os.path.realpath(name)
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise ConfigError(f"a queue is one ordinary file, and {self._path} is not")
        self._mutex = new_lock()
        self._pid = os.getpid()
        self._in_use = self._closing = self._closed = False
        self._descriptors = _Descriptors()
        weakref.finalize(self, self._descriptors.release).atexit = False
        try:
            try:
                create_if_missing(self._path)
                self._descriptors.data = disk.open_file(self._path, os.O_RDWR)
                self._lock = self._open_lock()
                self._fifo = open_fifo(self._path, self._descriptors.data)
                self._kind = type(self._fifo)
            except OSError as error:
                raise StoreError(f"cannot open the queue {self._path}: {error}") from error
            self._locked(lambda fifo, _: fifo.check(), None)
        except BaseException:
            self._descriptors.release()
            raise

    def enqueue(self, record: _Record) -> None:
        """Add a record at the end."""
        if type(record) is not bytes:
            record = _as_bytes(record)
        if len(record) > MAX_RECORD_BYTES:
            raise _too_large(len(record))
        self._locked(self._kind.enqueue, record)

    def enqueue_many(self, records: Iterable[_Record]) -> None:
        """Add all the records next to each other, or none of them."""
        if isinstance(records, str | bytes | bytearray | memoryview):
            raise TypeError(f"enqueue_many takes many records, not one {type(records).__name__}")
        given = list(records)
        try:
            batch = msgspec.convert((given,), _Batch, builtin_types=(bytes,)).records
        except (msgspec.ValidationError, ValueError, BufferError):
            # A rarer kind of buffer, or something to complain of.
            batch = list(map(_as_bytes, given))
            if (size := max(map(len, batch))) > MAX_RECORD_BYTES:
                raise _too_large(size) from None
        if batch:
            self._locked(self._kind.enqueue_many, batch)
        else:
            self._locked(Fifo.state, None)

    def dequeue(self) -> bytes | None:
        """Remove and return the oldest record, or None if there is none."""
        return self._locked(Fifo.dequeue, None)

    def dequeue_many(self, n: int) -> list[bytes]:
        """Remove and return the oldest `n` records, or as many as there are."""
        if operator.index(n) < 0:
            raise ConfigError(f"cannot dequeue {n} records")
        return self._locked(Fifo.dequeue_many, operator.index(n))

    def peek(self) -> bytes | None:
        """The record that `dequeue` would return, left in the queue."""
        return self._locked(Fifo.peek, None)

    def __len__(self) -> int:
        return self._locked(Fifo.unread, None)

    @property
    def num_items(self) -> int:
        """How many records were ever enqueued."""
        return self._locked(Fifo.state, None).items

    def sync(self) -> None:
        """Put every enqueue and dequeue so far on the disk, those of other processes too."""
        self._locked(lambda fifo, _: fifo.sync(), None)

    def close(self) -> None:
        """Sync, and let go of the file. The queue is closed even if the sync raises."""
        if os.getpid() != self._pid:
            self._after_fork()
        with self._mutex:
            if self._in_use:
                self._closing = True  # in a signal handler: a later close completes this one
            elif not self._closed:
                try:
                    self._closing = False
                    self._locked(lambda fifo, _: fifo.finish(), None)
                finally:
                    self._closing = self._closed = True
                    self._fifo.unmap()
                    self._descriptors.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"DiskQueue({self._path!r})"

    def _locked(
        self, operation: Callable[[Fifo, _Argument], _Result], argument: _Argument
    ) -> _Result:
        # No context manager of our own: it would double the time of a call, and KeyboardInterrupt
        # could come between its steps and leave the file locked.
        if (pid := process.pid if process.unforked[0] else os.getpid()) != self._pid:
            self._after_fork()
        with self._mutex:
            if self._closing:
                raise LogClosedError(f"the queue {self._path} is closed")
            if self._in_use:
                raise StoreBusyError(f"a signal handler interrupted a call on {self!r}")
            fd = self._lock.fd
            try:
                self._in_use = True
                if fd < 0:  # in a forked child
                    self._lock = self._open_lock()
                    fd = self._lock.fd
                try:
                    flock(fd, _TRY_LOCK)
                except BlockingIOError:
                    self._lock.lock(_LOCK_TIMEOUT_SECONDS)
                result = operation(self._fifo, argument)
                flock(fd, LOCK_UN)
                return result
            except BaseException as error:
                if fd >= 0 and os.getpid() == pid:  # a forked child may be on its way out
                    flock(fd, LOCK_UN)
                if isinstance(error, OSError):
                    raise StoreError(f"cannot use the queue {self._path}: {error}") from error
                raise
            finally:
                self._in_use = False

    def _after_fork(self) -> None:
        """Forget the parent's threads. Its lock is closed, so the next call opens another."""
        process.check_fork()
        with _adopting:
            if self._pid != os.getpid():
                self._mutex, self._in_use = new_lock(), False
                self._pid = os.getpid()

    def _open_lock(self) -> FileLock:
        lock = self._descriptors.lock = FileLock(self._path)
        if not os.path.sameopenfile(lock.fd, self._descriptors.data):
            lock.close()
            raise StoreError(f"{self._path} was replaced while the queue was open")
        return lock


def _as_bytes(record: _Record) -> bytes:
    try:
        return bytes(memoryview(record))
    except TypeError:
        hint = "; encode it first" if isinstance(record, str) else ""
        raise TypeError(f"a record is bytes-like, not {type(record).__name__}{hint}") from None


def _too_large(size: int) -> MessageTooLargeError:
    return MessageTooLargeError(
        f"a record of {size:,} bytes is past the queue's limit of {MAX_RECORD_BYTES:,}"
    )


_adopting = new_lock()


def _renew_lock() -> None:
    global _adopting
    _adopting = new_lock()


process.on_fork(_renew_lock)
