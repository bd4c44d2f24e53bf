"""`DiskQueue` itself, which checks the arguments."""

import operator
import os
import weakref
from collections.abc import Iterable
from typing import Annotated, Self

import msgspec

from kvlog_store.errors import ConfigError, MessageTooLargeError
from kvlog_store.format.pages import MAX_RECORD_BYTES
from kvlog_store.paths import local_path
from kvlog_store.queue.fifo import Fifo
from kvlog_store.queue.locked import LockedFifo
from kvlog_store.schemas import analysed

_Record = bytes | bytearray | memoryview


@analysed
class _Batch(msgspec.Struct, array_like=True, gc=False):
    """Lets one pass in C check the records' types and sizes."""

    records: list[Annotated[bytes, msgspec.Meta(max_length=MAX_RECORD_BYTES)]]


class DiskQueue:
    """A first-in, first-out queue of records of 0 to 4,089 bytes, in one file.

    The file is created if it is missing. Any number of threads and processes may share it. What a
    call has done survives a crash of the process, and after `sync` or `close` a power cut.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        name = os.fsdecode(path)
        self._path = os.path.realpath(local_path(name, "queue's location", "the path of a file"))
        if os.path.isfile(name) and os.path.realpath(name) != self._path:
            raise ConfigError(
                f"{name!r} could mean {self._path} or {os.path.abspath(name)}; write one of those"
            )
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise ConfigError(f"a queue is one ordinary file, and {self._path} is not")
        self._fifo = LockedFifo(self._path)
        weakref.finalize(self, self._fifo.release).atexit = False
        self._fifo.open()

    def enqueue(self, record: _Record) -> None:
        """Add a record at the end."""
        if type(record) is not bytes:
            record = _as_bytes(record)
        if len(record) > MAX_RECORD_BYTES:
            raise _too_large(len(record))
        self._fifo.run(Fifo.enqueue, record)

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
            self._fifo.run(Fifo.enqueue_many, batch)
        else:
            self._fifo.run(Fifo.state, None)

    def dequeue(self) -> bytes | None:
        """Remove and return the oldest record, or None if there is none."""
        return self._fifo.run(Fifo.dequeue, None)

    def dequeue_many(self, n: int) -> list[bytes]:
        """Remove and return the oldest `n` records, or as many as there are."""
        if operator.index(n) < 0:
            raise ConfigError(f"cannot dequeue {n} records")
        return self._fifo.run(Fifo.dequeue_many, operator.index(n))

    def peek(self) -> bytes | None:
        """The record that `dequeue` would return, left in the queue."""
        return self._fifo.run(Fifo.peek, None)

    def __len__(self) -> int:
        return self._fifo.run(Fifo.unread, None)

    @property
    def num_items(self) -> int:
        """How many records were ever enqueued."""
        return self._fifo.run(Fifo.state, None).items

    def sync(self) -> None:
        """Put every enqueue and dequeue so far on the disk, those of other processes too."""
        self._fifo.run(lambda fifo, _: fifo.file.sync(), None)

    def close(self) -> None:
        """Sync, and let go of the file. The queue is closed even if the sync raises."""
        self._fifo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"DiskQueue({self._path!r})"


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
