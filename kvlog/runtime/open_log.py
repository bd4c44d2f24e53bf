"""One opening of a log in one process: its store, sender, retention and running readers."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from kvlog.dead_letters import DeadLetterWriter
from kvlog.options import LocalOptions
from kvlog.producer.sender import Sender
from kvlog.retention import Retention
from kvlog_readers.callbacks import Callback
from kvlog_readers.drain import Drain
from kvlog_readers.fetcher import Source
from kvlog_readers.markers import ReadMarker
from kvlog_readers.subscription import Engine, Subscription
from kvlog_readers.threads import called_back
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError, IncompatibleMarkerError, LogClosedError
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import StoredOptions, Timeouts

NEVER = Deadline(None)
BLOCKED_POLL = 0.05


class OpenLog:
    def __init__(
        self,
        location: Store,
        name: str,
        create: StoredOptions | None,
        options: LocalOptions,
        *,
        label: str,
        read_partitions: frozenset[int] | None,
        read_only: bool,
    ) -> None:
        self.name = name
        self.label = label
        self._location = location
        self._options = options
        self._read_only = read_only
        self.store = self.open_sibling(name, create)
        every = frozenset(range(self.store.options().partitions))
        self.source = Source(
            name=name,
            store=self.store,
            partitions=every if read_partitions is None else read_partitions & every,
            codec=options.codec,
            read_interval=options.read_interval,
            read_batch_size=options.read_batch_size,
            read_lag_time=options.read_lag_time,
        )
        self.retention = Retention(name, self.store)
        self.sender = Sender(name, label, self.store, self.retention, options)
        self._lock = threading.RLock()
        self._engines: list[Engine] = []
        self._drains: list[Drain] = []
        self._stopping = False
        if not read_only:
            with contextlib.suppress(RuntimeError):  # no threads while the interpreter ends
                self.retention.start()

    def open_sibling(self, name: str, create: StoredOptions | None) -> LogStore:
        timeouts = Timeouts(write=self._options.max_write_time, read=self._options.max_read_time)
        return self._location.open_log(name, create, timeouts)

    def readable(self) -> Source:
        """The log for a reader that starts now, after everything that has been accepted."""
        if not self.source.partitions:
            count = self.store.options().partitions
            raise ConfigError(f"read_partitions names none of log {self.name!r}'s 0 to {count - 1}")
        self.settle()
        return self.source

    def settle(self) -> None:
        """Store what has been accepted, unless that waits for the room that a reader will make."""
        if self.store.options().when_full != "block":
            self.sender.settle(NEVER)
            return
        while not (self.retention.blocked or self.sender.settle(Deadline(BLOCKED_POLL))):
            pass

    def subscribe(
        self,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        concurrency: int,
        max_attempts: int | None,
    ) -> Subscription:
        name = self._check_marker(marker)
        if max_attempts is not None and name is None:
            raise ConfigError("max_attempts needs a named marker, which names the dead-letter log")
        source = self.readable()
        with self._lock:
            self._check_running()
            self._engines = [engine for engine in self._engines if not engine.forgettable]
            if running := self._running(name):
                return self._join(running, callbacks, (concurrency, max_attempts))
            dead_letters = None
            if name and max_attempts:
                dead_letters = DeadLetterWriter(
                    self.name, name, self.label, self.open_sibling, self._options
                )
            engine = Engine(
                source,
                marker,
                callbacks,
                label=self.label,
                concurrency=concurrency,
                max_attempts=max_attempts,
                bury=dead_letters.bury if dead_letters else None,
                settle=self.sender.settle,
            )
            self._engines.append(engine)
        engine.start()
        return engine.subscription

    def _join(
        self, engine: Engine, callbacks: Sequence[Callback], options: tuple[int, int | None]
    ) -> Subscription:
        if options != engine.options:
            raise IncompatibleMarkerError(
                "marker {!r} already runs here with concurrency={} and max_attempts={}".format(
                    engine.name, *engine.options
                )
            )
        logger.warning(
            "log %r: marker %r already runs here; the new readers join at its current position",
            self.name,
            engine.name,
        )
        new = [c for c in callbacks if not any(old.is_for(c.reader) for old in engine.callbacks)]
        engine.set_callbacks([*engine.callbacks, *new])
        return engine.subscription

    def unsubscribe(self, reader: object, *, patient: bool = True) -> bool:
        waits = []
        stopped = []
        with self._lock:
            for engine in self._engines:
                rest = [callback for callback in engine.callbacks if not callback.is_for(reader)]
                if engine.stopping or len(rest) == len(engine.callbacks):
                    continue
                if rest:
                    waits.append(engine.set_callbacks(rest))
                else:
                    engine.stop()
                    stopped.append(engine)
        if patient and not called_back():
            for wait in waits:
                wait()
            for engine in stopped:
                engine.join(NEVER)
        return bool(waits or stopped)

    def drain(
        self,
        marker: ReadMarker,
        callback: Callback,
        on_start: Callable[[Drain], None] | None = None,
    ) -> int:
        name = self._check_marker(marker)
        drain = Drain(self.readable(), marker, callback, self.label)
        try:
            with self._lock:
                self._check_running()
                if self._running(name) or (name and any(d.name == name for d in self._drains)):
                    raise IncompatibleMarkerError(f"marker {name!r} already runs on this Log")
                self._drains.append(drain)
            if on_start:
                on_start(drain)
            return drain.run()
        finally:
            with contextlib.suppress(ValueError):
                self._drains.remove(drain)

    def _running(self, name: str | None) -> Engine | None:
        return next((e for e in self._engines if name and e.name == name and not e.stopping), None)

    def _check_running(self) -> None:
        if self._stopping:
            raise LogClosedError(f"log {self.name!r} is closed")

    def _check_marker(self, marker: ReadMarker) -> str | None:
        if not isinstance(marker, ReadMarker):
            raise TypeError(
                f"a marker is a ReadMarker, not {type(marker).__name__}; "
                "for a name, use ReadMarker.from_identifier_or_start(name)"
            )
        if marker.identifier is not None and self._read_only:
            raise ConfigError("a read-only manager cannot save a named marker")
        return marker.identifier

    def begin_closing(self) -> None:
        """Ask the readers to stop. Takes no lock, so it is safe anywhere."""
        if not self._stopping:
            self._stopping = True
            self.retention.give_up = Deadline(self._options.max_write_time)
        for engine in tuple(self._engines):
            engine.stop()
        for drain in tuple(self._drains):
            drain.stop()

    def join_readers(self, deadline: Deadline) -> None:
        """Wait for the readers to end, and raise an error that stopped one unseen."""
        with self._lock:  # a registration that is under way ends first
            self.begin_closing()
        with contextlib.ExitStack() as joining:
            for engine in self._engines:
                joining.callback(engine.join, deadline)
        self.await_readers(deadline)

    def await_readers(self, deadline: Deadline) -> None:
        for engine in self._engines:
            engine.ended.wait(deadline.left())
        while self._drains:
            if deadline.passed():
                raise TimeoutError(f"a drain of log {self.name!r} is stuck in its reader")
            time.sleep(0.002)

    def close_sender(self, deadline: Deadline) -> None:
        if not self.sender.close(deadline):
            raise TimeoutError(f"log {self.name!r} is still storing, or in a done-callback")

    def close_store(self) -> None:
        self.retention.close()
        with self.sender.turn:
            self.store.close()

    def after_fork(self) -> None:
        self.sender.after_fork()
        for engine in self._engines:
            engine.after_fork()
