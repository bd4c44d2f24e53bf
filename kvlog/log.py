"""`Log`: the face of one open log."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Self, Unpack, overload

from kvlog.admin.erasure import erase, rewritable
from kvlog.admin.skipping import skip
from kvlog.options import ChangeableOptions, changed, check_options
from kvlog.persistor import ExternalPersistor, Staging
from kvlog.producer import bulk
from kvlog.producer.bulk import Transaction
from kvlog.producer.sender import Sender
from kvlog.reading import Reading
from kvlog.retention import Trimmed
from kvlog.runtime.log_handle import LogHandle
from kvlog.status import LogStatus, log_status
from kvlog.validation import (
    MAX_CONTENT_BYTES,
    BytesLike,
    DeliveryTime,
    Headers,
    Key,
    check_details,
    check_key,
    check_tombstone,
    encode_content,
    require_key,
    with_conditions,
)
from kvlog_readers.markers import Start, check_marker_name, check_start
from kvlog_readers.messages import Message, T
from kvlog_readers.validation import Duration, Time, check_count, check_timeout
from kvlog_store.clock import Deadline
from kvlog_store.errors import ConfigError
from kvlog_store.process import unforked


class Log(Reading[T]):
    """An open log. Get one from `LogManager.open_log`; every method is safe from any thread."""

    def __init__(self, handle: LogHandle) -> None:
        self._handle = handle
        self._codec = handle.options.codec

    @property
    def name(self) -> str:
        return self._handle.name

    # Writing.

    @overload
    def add(
        self: "Log[bytes]",
        content: BytesLike,
        key: Key | None = None,
        *,
        headers: Headers | None = None,
        persistor: ExternalPersistor | None = None,
        event_time: Time | None = None,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> Future[Message[bytes]]: ...

    @overload
    def add(
        self,
        content: T,
        key: Key | None = None,
        *,
        headers: Headers | None = None,
        persistor: ExternalPersistor | None = None,
        event_time: Time | None = None,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> Future[Message[T]]: ...

    def add(
        self,
        content: Any,
        key: Any = None,
        *,
        headers: Any = None,
        persistor: ExternalPersistor | None = None,
        event_time: Any = None,
        partition: Any = None,
        expected_offset: Any = None,
        idempotency_key: Any = None,
        deliver_at: Any = None,
    ) -> Future[Message[Any]]:
        """Append a message. By default, the death of the process cannot lose it after this.

        It is confirmed, and safe from a power cut, when the future resolves.
        """
        sender = _sender_of(self._handle)
        codec = sender.codec
        if codec is not None or type(content) is not bytes or len(content) > MAX_CONTENT_BYTES:
            content = encode_content(content, codec)
        size = len(content)
        if key is not None:
            key = check_key(key)
            size += len(key or b"")
        details = None
        if not (
            headers is None and event_time is None and partition is None and deliver_at is None
        ):
            details = check_details(headers, event_time, partition, deliver_at)
        if expected_offset is not None or idempotency_key is not None:
            details = with_conditions(details, key, expected_offset, idempotency_key)
        if details is not None:
            sender.checked(details)
            size += details.size
        if persistor is not None:
            return _resolved(Staging(self._handle, sender, content, key, details).stage(persistor))
        return sender.add(content, key, details, size)

    def delete(
        self,
        key: Key,
        *,
        headers: Headers | None = None,
        persistor: ExternalPersistor | None = None,
        event_time: Time | None = None,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
    ) -> Future[Message[T]]:
        """Append a tombstone, which tells readers that `key` is gone. It removes nothing."""
        sender = self._handle.writing()
        checked, details = check_tombstone(
            key, check_details(headers, event_time, partition), expected_offset, idempotency_key
        )
        if persistor is not None:
            return _resolved(Staging(self._handle, sender, b"", checked, details).stage(persistor))
        return sender.add(b"", checked, sender.checked(details), len(checked) + details.size)

    def add_many(
        self,
        contents: Iterable[T],
        key: Key | None = None,
        *,
        headers: Headers | None = None,
        event_time: Time | None = None,
        partition: int | None = None,
        deliver_at: DeliveryTime | None = None,
    ) -> Future[int]:
        """Append each of `contents`, in order but not atomically. Resolves to their count."""
        sender = _sender_of(self._handle)
        details = sender.checked(check_details(headers, event_time, partition, deliver_at))
        return bulk.add_many(sender, contents, check_key(key), details)

    def transaction(
        self,
        key: Key | None = None,
        *,
        partition: int | None = None,
        expected_offset: int | None = None,
        idempotency_key: str | None = None,
    ) -> Transaction[T]:
        """A `with` block whose messages go to one lane, all or none. Leaving it confirms them."""
        sender, checked = self._handle.writable().sender, check_key(key)
        whole = check_details(None, None, partition)
        whole = sender.checked(with_conditions(whole, checked, expected_offset, idempotency_key))
        if checked is None:
            sender.check_keyless()
        return Transaction(self._handle.writing, self._codec, checked, whole)

    def flush(self, timeout: Duration | None = None) -> None:
        """Wait until all that was added is done, and raise an error that no future has shown."""
        deadline = Deadline(check_timeout(timeout))
        sender = self._handle.use().sender
        if not sender.flush(deadline):
            raise TimeoutError(f"log {self.name!r} is still storing what it has accepted")
        sender.raise_unseen()

    # Looking after it.

    def status(self) -> LogStatus:
        """A snapshot of the log's size, and of its markers."""
        opened = self._handle.use()
        opened.sender.confirm_written()
        return log_status(self.name, opened.store, opened.readers.errors())

    def configure(self, **options: Unpack[ChangeableOptions]) -> None:
        """Change `durable`, `compression`, retention or compaction, for every user of the log."""
        stored, local = check_options(options)
        for name in (stored | local).keys() - ChangeableOptions.__annotations__.keys():
            raise ConfigError(
                f"configure changes only durable, compression, retention and compaction, not {name}"
            )
        opened = self._handle.writable()
        if stored.get("compact") and not opened.store.options().compact:
            rewritable(opened.location, opened.store, "compaction")
        before = opened.store.options()
        opened.store.configure(lambda old: changed(old, stored))
        opened.dead_letters.follow(before, opened.store.options())

    def trim(self) -> Trimmed:
        """Apply the retention options now. An open log does so by itself, once a second."""
        opened = self._handle.writable()
        opened.source.follow()
        return opened.retention.trim()

    def compact(self) -> Trimmed:
        """Remove every superseded message and expired tombstone now. It needs `compact=True`."""
        opened = self._handle.writable()
        if not rewritable(opened.location, opened.store, "compaction").options().compact:
            raise ConfigError(
                f"log {self.name!r} keeps every message; call configure(compact=True) first"
            )
        opened.flush_for_reading()
        return opened.retention.compact()

    def erase(self, key: Key) -> int:
        """Remove a key's messages from the disk now, and its dead letters too. Returns how many."""
        checked, opened = require_key(key, "erase"), self._handle.writable()
        opened.flush_for_reading()
        return erase(opened.location, self.name, opened.store, checked, opened.timeouts)

    def marker_names(self) -> list[str]:
        return self._handle.use().store.markers.names()

    def reset_marker(self, name: str, to: Start) -> None:
        """Move a marker. Raises `IncompatibleMarkerError` while it has readers."""
        check_marker_name(name)
        check_start(to)
        opened = self._handle.writable()
        opened.flush_for_reading()
        with opened.store.markers.exclusive():
            opened.store.markers.reset(name, opened.source.reset_to(name, to))

    def delete_marker(self, name: str) -> None:
        """Forget a marker. Raises `IncompatibleMarkerError` while it has readers."""
        self._handle.writable().store.markers.delete(check_marker_name(name))

    def skip(self, marker: str, lane: int, offset: int) -> None:
        """Make one failing message a dead letter of that marker. Its readers may be running."""
        name, opened = check_marker_name(marker), self._handle.writable()
        check_count(lane, "lane", least=0, most=2**63)
        check_count(offset, "offset", least=0, most=2**63)
        opened.source.follow()
        set_aside = functools.partial(opened.dead_letters.store, name)
        skip(opened.source, name, lane, offset, set_aside, opened.timeouts.write)

    def redrive(self, marker: str) -> int:
        """Hand a marker's dead letters back to its readers alone, and return how many.

        In a compacted log, it skips those whose keys have since been updated or deleted.
        """
        opened = self._handle.writable()
        opened.source.follow()
        return opened.dead_letters.redrive(check_marker_name(marker), opened.sender)

    # Closing.

    def close(self, timeout: Duration | None = None) -> None:
        """Stop the readers, save their markers and store what was added.

        After `timeout`, it raises `TimeoutError` for a stuck callback, whose message comes again.
        From one of its callbacks, or a signal handler that interrupted it, it only asks for that.
        """
        self._handle.close(Deadline(check_timeout(timeout)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Log {self.name!r}{' (closed)' if self._handle.closing else ''}>"


def _sender_of(handle: LogHandle) -> Sender:
    """`handle.writing()`. Its declaration also tells Cython the type of what it gives."""
    sender = handle.sender
    return sender if sender is not None and unforked[0] else handle.writing()


def _resolved(message: Message[Any]) -> Future[Message[Any]]:
    future: Future[Message[Any]] = Future()
    future.set_result(message)
    return future


def handle_of(log: Log[Any]) -> LogHandle:
    """The internal interface behind a `Log`."""
    return log._handle  # noqa: SLF001
