"""The subscriptions, drains and consumers of one open log."""

import contextlib
import time
from collections.abc import Callable, Sequence

from kvlog_readers.callbacks import Callback, describe
from kvlog_readers.drain import Drain
from kvlog_readers.markers import ReadMarker
from kvlog_readers.options import ReaderOptions
from kvlog_readers.polling import Poller
from kvlog_readers.pool import Pool
from kvlog_readers.replay import Replay
from kvlog_readers.retries import SetAside
from kvlog_readers.source import Source
from kvlog_readers.subscription import Coordinator
from kvlog_readers.worker import Worker
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import IncompatibleMarkerError, LogClosedError
from kvlog_store.threads import is_held_here, new_lock


class Readers:
    def __init__(
        self, source: Source, flush: Callable[[Deadline], bool], log_is_calling: Callable[[], bool]
    ) -> None:
        self._source = source
        self._flush = flush
        self._log_is_calling = log_is_calling
        self._lock = new_lock()
        self._subscriptions: list[Coordinator] = []
        self._drains: set[Drain] = set()
        self._pollers: list[Poller] = []
        self._stopping = False

    def includes(self, part: object) -> bool:
        """Whether `part` reads this log, and so may hold what closing it needs."""
        if isinstance(part, Poller):
            return part.source is self._source and part.in_call_here
        if part is self:
            return is_held_here(self._lock)
        return (
            isinstance(part, Coordinator | Worker | Pool | Drain | Replay)
            and part.source is self._source
        )

    def subscribe(
        self,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        options: ReaderOptions,
        set_aside: SetAside | None,
    ) -> Coordinator:
        with self._lock:
            self._check_running()
            self._subscriptions = list(old for old in self._subscriptions if not old.forgettable)
            if running := self._running(marker.identifier):
                return self._join(running, callbacks, options)
            coordinator = Coordinator(
                self._source,
                marker,
                callbacks,
                options=options,
                set_aside=set_aside,
                flush=self._flush,
                log_is_calling=self._log_is_calling,
            )
            try:
                self._subscriptions.append(coordinator)
                coordinator.start()
            except BaseException:
                coordinator.cancel()
                raise
        return coordinator

    def _join(
        self, running: Coordinator, callbacks: Sequence[Callback], options: ReaderOptions
    ) -> Coordinator:
        if options != running.options:
            raise IncompatibleMarkerError(
                f"marker {running.name!r} already runs here with {running.options}"
            )
        logger.warning(
            "log %r: marker %r already runs here; the new readers join at its current position",
            self._source.name,
            running.name,
        )
        new = [c for c in callbacks if not any(old.is_for(c.reader) for old in running.callbacks)]
        running.set_callbacks([*running.callbacks, *new])
        return running

    def unsubscribe(self, reader: object, *, patient: bool = True) -> bool:
        waits = []
        stopped = []
        with self._lock:
            for running in self._subscriptions:
                rest = list(
                    callback for callback in running.callbacks if not callback.is_for(reader)
                )
                if running.stopping or len(rest) == len(running.callbacks):
                    continue
                if rest:
                    waits.append(running.set_callbacks(rest))
                else:
                    running.stop()
                    stopped.append(running)
        if patient and not self._log_is_calling():
            for wait in waits:
                wait()
            for running in stopped:
                running.join(NEVER)
        return bool(waits or stopped)

    def drain(self, drain: Drain, ends: dict[int, int] | None = None) -> int:
        name = drain.name
        try:
            with self._lock:
                self._check_running()
                busy = [d.name for d in self._drains.copy()] + list(
                    p.name for p in self._pollers if not p.closing
                )
                if self._running(name) or (name and name in busy):
                    raise IncompatibleMarkerError(f"marker {name!r} already runs on this Log")
                self._drains.add(drain)
            return drain.run(ends)
        finally:
            self._drains.discard(drain)  # no call may come before this one

    def poller(self, marker: ReadMarker) -> Poller:
        with self._lock:
            self._check_running()
            self._pollers = list(old for old in self._pollers if not old.ended.is_set)
            poller = Poller(self._source, marker)
            try:
                self._pollers.append(poller)
                poller.start()
            except BaseException:
                poller.close()
                raise
        return poller

    def errors(self) -> list[tuple[str | None, str]]:
        """The marker and the error of each subscription that an error has stopped."""
        return [(each.name, describe(each.error)) for each in self._subscriptions if each.error]

    def _running(self, name: str | None) -> Coordinator | None:
        return next(
            (s for s in self._subscriptions if name and s.name == name and not s.stopping), None
        )

    def _check_running(self) -> None:
        if self._stopping:
            raise LogClosedError(f"log {self._source.name!r} is closed")

    def stop(self) -> None:
        """Ask them all to stop. Takes no lock, so it is safe anywhere."""
        self._stopping = True
        every: list[Coordinator | Drain | Poller] = [
            *self._subscriptions,
            *self._drains.copy(),
            *self._pollers,
        ]
        for each in every:
            each.stop()

    def join(self, deadline: Deadline) -> None:
        """Wait for them to end, and raise an error that stopped a subscription unseen."""
        with self._lock:  # a registration that is under way ends first
            self.stop()
        with contextlib.ExitStack() as joining:
            for running in self._subscriptions:
                joining.callback(running.join, deadline)
            for poller in self._pollers:
                joining.callback(poller.close)
        while self._drains:
            if deadline.passed():
                raise TimeoutError(f"a drain of log {self._source.name!r} is stuck in its reader")
            time.sleep(0.002)

    def after_fork(self) -> None:
        for drain in self._drains:
            drain.after_fork()
        for running in self._subscriptions:
            running.after_fork()
        for poller in self._pollers:
            poller.after_fork()
