"""One opening of a log in one process: its store, sender, retention and readers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from kvlog import scheduler
from kvlog.admin.erasure import rewritable
from kvlog.dead_letters import DeadLetters
from kvlog.django_connections import reconnecting
from kvlog.keys.following import Feed, Follower
from kvlog.keys.index import Indexes
from kvlog.options import MAX_LANES, LocalOptions, ManagerOptions, check_match, opened_with
from kvlog.producer.sender import Sender
from kvlog.retention import Retention
from kvlog.runtime.lingering import defer
from kvlog_readers.callbacks import Callback
from kvlog_readers.consumer import Polling
from kvlog_readers.drain import Drain
from kvlog_readers.markers import ReadMarker, check_marker
from kvlog_readers.options import Pauses, ReaderOptions
from kvlog_readers.peek import Peek
from kvlog_readers.poller import Poller
from kvlog_readers.registry import Readers
from kvlog_readers.replay import Bounds
from kvlog_readers.source import Source
from kvlog_readers.subscription import Registration
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.errors import ConfigError
from kvlog_store.protocol import Store
from kvlog_store.records import Order, Provisional, StoredOptions, Timeouts, fixed

BLOCKED_POLL = 0.05


class OpenLog:
    def __init__(
        self,
        location: Store,
        name: str,
        create: StoredOptions | None,
        options: LocalOptions,
        manager: ManagerOptions,
        is_calling: Callable[[], bool],
    ) -> None:
        self.location = location
        self.timeouts = timeouts = Timeouts(
            write=options.max_write_time, read=options.max_read_time
        )
        self.name = name
        self.store = location.open_log(name, create, timeouts)
        self._read_only = manager.read_only
        self.source = Source(
            name,
            self.store,
            label=manager.label,
            partitions=manager.read_partitions,
            codec=options.codec,
            read_interval=options.read_interval,
            read_batch_size=options.read_batch_size,
            read_lag_time=options.read_lag_time,
        )
        self.retention = Retention(location, name, self.store, timeouts)
        self.indexes = Indexes(self.store)
        self.sender = Sender(self.source, self.retention, self.indexes, options)
        self.readers = Readers(self.source, self.sender.flush, is_calling)
        self._feed = Feed(self.source)
        self.dead_letters = DeadLetters(self.source, self.indexes, location, timeouts, options)
        if not manager.read_only:
            self.retention.start()

    def includes(self, part: object) -> bool:
        parts = self.store, self.store.markers, self.sender, self.retention
        return any(part is own for own in parts) or self.readers.includes(part)

    def take_options(self, given: Mapping[str, Any]) -> None:
        """Those of `open_log`. The log must have them, unless it is provisional and takes them."""
        store = self.store
        if given and self.source.is_provisional and not self._read_only:
            self.flush_for_reading()
            if isinstance(options := store.options(), Provisional):
                if store.lane_info(0).end:  # a power cut has undone the fixing of its shape
                    store.configure(fixed)
                elif (wanted := opened_with(self.name, given, options)) != options:
                    if wanted.compact and not options.compact:
                        rewritable(self.location, store, "compaction")
                    store.configure(functools.partial(opened_with, self.name, given))
        if given:
            check_match(self.name, given, store.latest_options())

    def readable(self, *, follows: bool = False) -> Source:
        """The log for a reader that starts now, after everything that has been accepted.

        One that `follows` the log may wait for partitions that a provisional one may still get.
        """
        self.flush_for_reading()
        if not (follows and self.source.is_provisional):
            self.source.check_partitions()
        return self.source

    def flush_for_reading(self) -> None:
        """Store what has been accepted, unless that waits for the room that a reader will make."""
        if self.store.options().when_full != "block":
            self.sender.flush(NEVER)
        else:
            while not (self.retention.blocked or self.sender.flush(Deadline(BLOCKED_POLL))):
                pass
        self.source.follow()

    def subscribe(
        self,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        concurrency: int,
        max_attempts: int | None,
        order: Order,
        backoff: Pauses | None,
    ) -> Registration:
        if not callbacks:
            raise ConfigError("give at least one reader")
        options = ReaderOptions.checked(concurrency, max_attempts, order, backoff)
        if order == "lane":
            options = attrs.evolve(options, concurrency=min(concurrency, MAX_LANES))
        if (name := self._check_marker(marker)) is None and max_attempts is not None:
            raise ConfigError("max_attempts needs a named marker, which names the dead-letter log")
        set_aside = functools.partial(self.dead_letters.store, name) if name else None
        self.readable(follows=True)
        return self.readers.subscribe(
            marker, list(map(reconnecting, callbacks)), options, set_aside
        )

    def new_drain(self, marker: ReadMarker, callback: Callback, bounds: Bounds) -> Drain:
        """For `readers.drain`. The bounds' `last` is the most that it handles."""
        self._check_marker(marker)
        source, ends = self.readable(), None
        if not bounds.reach_the_end:
            ends = Peek(source, marker, lambda: source).ends(bounds.until_us, bounds.last)
        return Drain(source, marker, callback, ends)

    def poller(self, marker: ReadMarker, key: bytes | None = None) -> Polling:
        self._check_marker(marker)
        self.readable(follows=True)
        if key is None:
            return self.readers.poller(Poller(self.source, marker))
        return self.readers.poller(Follower(self._feed, self.indexes, marker, key))

    def peek(self, marker: ReadMarker, current: Callable[[], Source]) -> Peek:
        return Peek(self.readable(), check_marker(marker), current)

    def _check_marker(self, marker: ReadMarker) -> str | None:
        if check_marker(marker).identifier is not None and self._read_only:
            raise ConfigError("a read-only manager cannot save a named marker")
        return marker.identifier

    def close_store(self) -> None:
        """A subscription keeps the lanes of its stuck callbacks, and so needs the store."""
        self.retention.expire_once()
        self.retention.close()
        scheduler.join_idle_threads()
        if not defer(self.location, self.readers.lingering(), self._close_store):
            self._close_store()

    def _close_store(self) -> None:
        with self.sender.commit_lock, self.sender.confirm_lock:
            self.store.close()
