"""`Log`: the face of one open log."""

import contextlib
import datetime
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Generic, Literal, Self, Unpack, overload

import attrs

from kvlog import dead_letters
from kvlog.options import (
    MAX_LANES,
    ChangeableOptions,
    LocalOptions,
    check_count,
    check_options,
    check_together,
)
from kvlog.persistor import ExternalPersistor
from kvlog.producer import bulk
from kvlog.producer.bulk import Transaction
from kvlog.producer.sender import Sender
from kvlog.retention import Trimmed
from kvlog.runtime import lifetime
from kvlog.runtime.open_log import NEVER, OpenLog
from kvlog.status import LogStatus, log_status
from kvlog.validation import (
    MAX_CONTENT_BYTES,
    BytesLike,
    Key,
    check_content,
    check_headers,
    check_key,
)
from kvlog_readers import replay
from kvlog_readers.callbacks import Callback, Reader
from kvlog_readers.durations import Duration, check_timeout
from kvlog_readers.markers import ReadMarker, check_marker_name, check_time, progress_at
from kvlog_readers.messages import Batch, Message, T, single_message
from kvlog_readers.subscription import Subscription
from kvlog_readers.threads import called_back
from kvlog_store.clock import Deadline, now_us, to_us
from kvlog_store.errors import ConfigError, LogClosedError
from kvlog_store.format.frames import hash_key


class Log(Generic[T]):
    """An open log. Get one from `LogManager.open_log`; every method is safe from any thread."""

    def __init__(
        self,
        opening: OpenLog,
        reopen: Callable[[], OpenLog],
        options: LocalOptions,
        read_only: bool,
    ) -> None:
        self._name = opening.name
        self._opening: OpenLog | None = opening
        self._sender: Sender | None = None if read_only else opening.sender
        self._reopen = reopen
        self._options = options
        self._codec = options.codec
        self._read_only = read_only
        self._closing = self._closed = False
        self._late_error: Exception | None = None
        self._lock = threading.RLock()
        self._close_lock = threading.RLock()

    @property
    def name(self) -> str:
        return self._name

    # Writing.

    @overload
    def add(
        self: "Log[bytes]",
        content: BytesLike,
        key: Key | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        persistor: ExternalPersistor | None = None,
    ) -> Future[Message[bytes]]: ...

    @overload
    def add(
        self,
        content: T,
        key: Key | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        persistor: ExternalPersistor | None = None,
    ) -> Future[Message[T]]: ...

    def add(
        self,
        content: Any,
        key: Any = None,
        *,
        headers: Any = None,
        persistor: ExternalPersistor | None = None,
    ) -> Future[Message[Any]]:
        """Append a message. It is confirmed when the future resolves."""
        sender = self._sender or self._writable().sender
        plain = type(content) is bytes and self._codec is None
        if not plain or (size := len(content)) > MAX_CONTENT_BYTES:
            content = self._encode(content)
            size = len(content)
        if key is not None:
            key = check_key(key)
            size += len(key or b"")
        if headers is not None:
            headers, header_size = check_headers(headers)
            size += header_size
        if persistor is not None:
            return self._stage(persistor, content, key, headers)
        if sender.immediate:
            return sender.store_now(content, key, headers, size)
        return sender.accept(content, key, headers, size)

    def add_many(self, contents: Iterable[T], key: Key | None = None) -> Future[int]:
        """Append each of `contents`, in order but not atomically. Resolves to their count."""
        sender = self._sender or self._writable().sender
        return bulk.add_many(sender, contents, check_key(key), self._encode)

    def transaction(self, key: Key | None = None) -> Transaction[T]:
        """A `with` block whose messages go to one lane, all or none. Leaving it confirms them."""
        self._writable()
        return Transaction(lambda: self._writable().sender, check_key(key), self._encode)

    def flush(self) -> None:
        """Wait until all that was added is done, and raise an error that no future has shown."""
        sender = self._use().sender
        sender.settle(NEVER)
        sender.raise_unseen()

    def _encode(self, value: object) -> bytes:
        content = value if self._codec is None else self._codec.encode(value)
        if type(content) is bytes and len(content) <= MAX_CONTENT_BYTES:
            return content
        return check_content(content)

    def _stage(
        self,
        persistor: ExternalPersistor,
        content: bytes,
        key: bytes | None,
        headers: dict[str, str] | None,
    ) -> Future[Message[Any]]:
        if not callable(getattr(persistor, "stage", None)):
            raise TypeError(f"a persistor has a stage method; {type(persistor).__name__} has none")
        if inspect.iscoroutinefunction(persistor.stage):
            raise TypeError("an async persistor would never be awaited here; use kvlog.aio")
        partitions = self._writable().store.options().partitions
        identity = persistor.stage(self._name, content, key, headers or {})
        partition = 0 if key is None else hash_key(key) % partitions
        staged: Future[Message[Any]] = Future()
        staged.set_result(
            single_message(content, key, headers, *identity, now_us(), partition, 0, self._codec)
        )
        return staged

    # Reading.

    def register_reader(
        self,
        marker: ReadMarker,
        *readers: Reader[T],
        concurrency: int = 1,
        max_attempts: int | None = None,
    ) -> Subscription:
        """Have `readers` called, on background threads, with every message from `marker` on."""
        return self.register_readers(
            marker, readers, concurrency=concurrency, max_attempts=max_attempts
        )

    def register_readers(
        self,
        marker: ReadMarker,
        readers: Iterable[Reader[T]],
        *,
        concurrency: int = 1,
        max_attempts: int | None = None,
    ) -> Subscription:
        """`register_reader`, with the readers in an iterable."""
        callbacks = [Callback.threaded(reader) for reader in readers]
        return self._subscribe(marker, callbacks, concurrency, max_attempts)

    def _subscribe(
        self,
        marker: ReadMarker,
        callbacks: list[Callback],
        concurrency: int,
        max_attempts: int | None,
    ) -> Subscription:
        if not callbacks:
            raise ConfigError("give at least one reader")
        concurrency = min(check_count(concurrency, "concurrency", most=2**31), MAX_LANES)
        if max_attempts is not None:
            check_count(max_attempts, "max_attempts", most=2**31)
        return self._use().subscribe(marker, callbacks, concurrency, max_attempts)

    def unregister_reader(self, reader: Reader[T]) -> bool:
        """Stop calling `reader`, and say whether it was registered. Its marker stays."""
        return self._use().unsubscribe(reader)

    def drain(self, marker: ReadMarker, reader: Reader[T]) -> int:
        """Give `reader` what is stored now, in this thread, and return how many messages."""
        return self._use().drain(marker, Callback.threaded(reader))

    def read(
        self, since: datetime.datetime | None = None, until: datetime.datetime | None = None
    ) -> Iterator[Message[T]]:
        """What is stored now, from `since` and before `until`, with the lanes merged by time."""
        return replay.merged(self._lane_batches(since, until))

    def read_batches(
        self, since: datetime.datetime | None = None, until: datetime.datetime | None = None
    ) -> Iterator[Batch[T]]:
        """`read`, in batches, and in any order across lanes."""
        return itertools.chain.from_iterable(self._lane_batches(since, until))

    def _lane_batches(
        self, since: datetime.datetime | None, until: datetime.datetime | None
    ) -> list[Iterator[Batch[Any]]]:
        since_us, until_us = (None if t is None else to_us(check_time(t)) for t in (since, until))
        opening = self._use()
        return replay.lane_batches(
            opening.readable(), since_us, until_us, opening.sender.check_open
        )

    # Looking after it.

    def status(self) -> LogStatus:
        """A snapshot of the log's size, and of its markers."""
        return log_status(self._name, self._use().store)

    def configure(self, **options: Unpack[ChangeableOptions]) -> None:
        """Change `durable` or the retention options, for every user of the log."""
        stored, local = check_options(options)
        for name in (stored | local).keys() - ChangeableOptions.__annotations__.keys():
            raise ConfigError(f"configure changes only durable and retention, not {name}")
        opening = self._writable()
        opening.store.configure(lambda old: check_together(attrs.evolve(old, **stored)))

    def trim(self) -> Trimmed:
        """Apply the retention options now. An open log does so by itself, once a second."""
        return self._writable().retention.trim()

    def marker_names(self) -> list[str]:
        return self._use().store.markers.names()

    def reset_marker(self, name: str, to: Literal["start", "end"] | datetime.datetime) -> None:
        """Move a marker. Raises `IncompatibleMarkerError` while it has readers."""
        if isinstance(to, str) and to not in ("start", "end"):
            raise ConfigError(f"a marker is reset to 'start', 'end' or a datetime, not {to!r}")
        opening = self._writable()
        opening.settle()
        start = to if isinstance(to, str) else check_time(to)
        opening.store.markers.reset(check_marker_name(name), progress_at(opening.store, start))

    def delete_marker(self, name: str) -> None:
        """Forget a marker. Raises `IncompatibleMarkerError` while it has readers."""
        self._writable().store.markers.delete(check_marker_name(name))

    def redrive(self, marker: str) -> int:
        """Hand a marker's dead letters back to its readers alone, and return how many."""
        return dead_letters.redrive(self._writable(), check_marker_name(marker))

    # OpenLog and closing.

    def close(self, timeout: Duration | None = None) -> None:
        """Stop the readers, save their markers and store what was added.

        After `timeout`, it raises `TimeoutError` for a stuck callback, whose message comes again.
        From a callback, or a signal handler that interrupted kvlog, it only asks for all that.
        """
        deadline = Deadline(check_timeout(timeout))
        self._begin_closing()
        if called_back():
            lifetime.in_background(self._close_for_later)
        else:
            self._close(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Log {self._name!r}{' (closed)' if self._closing else ''}>"

    def _use(self) -> OpenLog:
        with self._lock:
            if self._closed or (self._closing and self._opening is None):
                raise LogClosedError(f"log {self._name!r} is closed")
            if self._opening is None:
                self._opening = self._reopen()
                self._sender = None if self._read_only else self._opening.sender
            return self._opening

    def _writable(self) -> OpenLog:
        opening = self._use()
        if self._read_only:
            raise ConfigError(f"log {self._name!r} was opened by a read-only manager")
        return opening

    def _begin_closing(self) -> None:
        self._closing = True
        if opening := self._opening:
            opening.begin_closing()

    def _join_readers(self, deadline: Deadline) -> None:
        if opening := self._opening:
            opening.join_readers(deadline)

    def _close(self, deadline: Deadline) -> None:
        left = deadline.left()
        if not self._close_lock.acquire(timeout=-1 if left is None else left):
            raise TimeoutError(f"log {self._name!r} is still closing; a callback may be stuck")
        try:
            with self._lock:
                opening = self._opening
            if opening and not self._closed:
                try:
                    opening.join_readers(deadline)
                finally:
                    opening.close_sender(self._time_to_store(left))
                    self._closed, self._sender = True, None
                    opening.close_store()
                    opening.sender.raise_unseen()
            self._closed = True
            error, self._late_error = self._late_error, None
            if error:
                raise error
        finally:
            self._close_lock.release()

    def _time_to_store(self, left: float | None) -> Deadline:
        """Closing stores what was added also after a stuck callback, when no time is `left`."""
        return Deadline(None if left is None else max(left, self._options.max_write_time))

    def _close_for_later(self) -> None:
        with self._close_lock:
            try:
                self._close(NEVER)
            except Exception as error:  # it has been logged, and the next `close` raises it
                self._late_error = error

    def _wind_down(self, deadline: Deadline) -> None:
        """At exit. The log stays usable, since other exit handlers may still add to it."""
        if self._closing:
            self._close(deadline)
        elif opening := self._opening:
            opening.sender.immediate = True
            with contextlib.ExitStack() as steps:
                steps.callback(opening.sender.raise_unseen)
                steps.callback(opening.sender.settle, NEVER)
                opening.join_readers(deadline)

    def _after_fork(self) -> None:
        if self._opening:
            self._opening.after_fork()
        self._opening = self._sender = self._late_error = None
        self._lock, self._close_lock = threading.RLock(), threading.RLock()
