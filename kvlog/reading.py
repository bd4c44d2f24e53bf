"""The methods of `Log` that read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic

from kvlog.keys.lookup import NEWEST, KeyLookup
from kvlog.runtime.log_handle import LogHandle
from kvlog.validation import Key, check_followed, check_key, require_key
from kvlog_readers.callbacks import Callback, Reader
from kvlog_readers.consumer import Consumer
from kvlog_readers.cursors import Cursor
from kvlog_readers.markers import ReadMarker, Start, check_start
from kvlog_readers.messages import Batch, Message, T
from kvlog_readers.options import Pauses
from kvlog_readers.replay import Bounds, Replay
from kvlog_readers.subscription import Subscription
from kvlog_readers.validation import Time, check_count
from kvlog_store.records import Order

if TYPE_CHECKING:
    import pyarrow

Place = Start | Mapping[int, int]


class Reading(Generic[T]):
    _handle: LogHandle

    def register_reader(
        self,
        marker: ReadMarker,
        *readers: Reader[T],
        concurrency: int = 1,
        max_attempts: int | None = None,
        order: Order = "lane",
        backoff: Pauses | None = None,
    ) -> Subscription:
        """Have `readers` called, on background threads, with every message from `marker` on.

        At most `concurrency` callbacks run at once. By `order`, never two of one "lane", never two
        of one "key", or any with "none". `backoff` is the first and the longest pause after a
        failure.
        """
        return self.register_readers(
            marker,
            readers,
            concurrency=concurrency,
            max_attempts=max_attempts,
            order=order,
            backoff=backoff,
        )

    def register_readers(
        self,
        marker: ReadMarker,
        readers: Iterable[Reader[T]],
        *,
        concurrency: int = 1,
        max_attempts: int | None = None,
        order: Order = "lane",
        backoff: Pauses | None = None,
    ) -> Subscription:
        """`register_reader`, with the readers in an iterable."""
        callbacks = [Callback.threaded(reader) for reader in readers]
        options = concurrency, max_attempts, order, backoff
        return Subscription(self._handle.use().subscribe(marker, callbacks, *options))

    def unregister_reader(self, reader: Reader[T]) -> bool:
        """Stop calling `reader`, and say whether it was registered. Its marker stays."""
        return self._handle.use().readers.unsubscribe(reader)

    def consumer(self, marker: ReadMarker, *, key: Key | None = None) -> Consumer[T]:
        """Read from `marker` on by `poll` and `commit`, in your own thread.

        With `key` and a marker that has no name, it gives only that key's messages.
        """
        return Consumer(self._handle.use().poller(marker, check_followed(marker, key)))

    def drain(
        self,
        marker: ReadMarker,
        reader: Reader[T],
        *,
        until: Time | None = None,
        limit: int | None = None,
    ) -> int:
        """Give `reader` what is stored and due now, in this thread, and return how many messages.

        It stops before the time `until`, and after the `limit` oldest messages.
        """
        opened, bounds = self._handle.use(), Bounds.of_drain(until, limit)
        return opened.readers.drain(opened.new_drain(marker, Callback.threaded(reader), bounds))

    def peek(
        self,
        marker: ReadMarker,
        until: Time | None = None,
        *,
        last: int | None = None,
        key: Key | None = None,
    ) -> Iterator[Message[T]]:
        """`read`, for the messages that are due for `marker` now. The marker stays where it is."""
        bounds, checked = Bounds.checked(None, until, None, last), check_key(key)
        peek = self._handle.use().peek(marker, self._handle.source)
        return peek.messages(bounds.until_us, bounds.last, checked)

    def read(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        after: Cursor | None = None,
        last: int | None = None,
        key: Key | None = None,
    ) -> Iterator[Message[T]]:
        """What is stored now, with the lanes merged by time.

        It starts at `since` and at `after`, and ends before `until`. `last` keeps only that many.
        With `key`, it gives only that key's messages, which it finds by an index.
        """
        bounds = Bounds.checked(since, until, after, last)
        if (checked := check_key(key)) is None:
            return self._replay(bounds).merged()
        return self._lookup(checked, bounds).merged()

    def get(self, key: Key) -> Message[T] | None:
        """The key's newest message, or None if it has none or that is a tombstone."""
        newest = self._lookup(require_key(key, "get"), NEWEST).newest()
        return None if newest is None or newest.deleted else newest

    def read_batches(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        after: Cursor | None = None,
    ) -> Iterator[Batch[T]]:
        """`read`, in batches, and in any order across lanes."""
        return self._replay(Bounds.checked(since, until, after, None)).batches()

    def to_arrow(
        self,
        since: Time | None = None,
        until: Time | None = None,
        *,
        after: Cursor | None = None,
    ) -> "pyarrow.RecordBatchReader":
        """`read_batches`, as a stream of Arrow's columns that can be read once.

        They are lane, offset, timestamp, event_time, key, content, headers and deleted. It needs
        the extra "arrow".
        """
        batches = self.read_batches(since, until, after=after)
        return self._handle.errand(_load_reader_of)(batches)

    def cursor(self, at: Place) -> Cursor:
        """The place at "start", "end", a time, or the given offsets of some lanes.

        Lanes that the mapping leaves out are at their end.
        """
        if isinstance(at, Mapping):
            at = {
                check_count(lane, "a lane", least=0, most=2**63): check_count(
                    offset, "an offset", least=0, most=2**63
                )
                for lane, offset in at.items()
            }
        else:
            at = check_start(at)
        opened = self._handle.use()
        opened.flush_for_reading()
        return opened.source.cursor_at(at)

    def _replay(self, bounds: Bounds) -> Replay:
        return Replay(self._handle.use().readable(), bounds, self._handle.source)

    def _lookup(self, key: bytes, bounds: Bounds) -> KeyLookup:
        opened = self._handle.use()
        return KeyLookup(opened.readable(), opened.indexes, key, bounds, self._handle.source)


def _load_reader_of() -> Callable[[Iterator[Batch[Any]]], "pyarrow.RecordBatchReader"]:
    """An errand, since no signal may interrupt an import: see threads.py."""
    from kvlog_readers.columns import reader_of

    return reader_of
