"""The subscriptions, drains and consumers of one open log."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvlog_readers.callbacks import Callback, describe
from kvlog_readers.consumer import Polling
from kvlog_readers.drain import Drain
from kvlog_readers.markers import ReadMarker
from kvlog_readers.options import ReaderOptions
from kvlog_readers.replay import Replay
from kvlog_readers.retries import SetAside
from kvlog_readers.source import Source
from kvlog_readers.subscription import Coordinator, Registration
from kvlog_readers.supervisor import Supervisor
from kvlog_readers.workers import Workers
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import IncompatibleMarkerError, LogClosedError
from kvlog_store.threads import Flag, is_held_here, new_lock

_Polling = TypeVar("_Polling", bound=Polling)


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
        self._pollers: list[Polling] = []
        self._stopping = False

    def includes(self, part: object) -> bool:
        """Whether `part` reads this log, and so may hold what closing it needs."""
        if isinstance(part, Polling):
            return part.source is self._source and part.in_call_here
        if part is self:
            return is_held_here(self._lock)
        kinds = Coordinator | Supervisor | Workers | Drain | Replay
        return isinstance(part, kinds) and part.source is self._source

    def subscribe(
        self,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        options: ReaderOptions,
        set_aside: SetAside | None,
    ) -> Registration:
        with self._lock:
            self._check_running()
            self._subscriptions = list(old for old in self._subscriptions if not old.forgettable)
            if (running := self._running(marker.identifier)) and options != running.options:
                raise IncompatibleMarkerError(
                    f"marker {running.name!r} already runs here with {running.options}"
                )
            if running and (registration := running.add(callbacks)):
                what = "log %r: marker %r already runs here; the new readers join at its position"
                logger.warning(what, self._source.name, running.name)
                return registration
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
            return coordinator.registrations[0]

    def unsubscribe(self, reader: object, *, patient: bool = True) -> bool:
        with self._lock:
            ending = [
                each for running in self._subscriptions for each in running.remove_reader(reader)
            ]
        for registration in ending if patient and not self._log_is_calling() else ():
            registration.join(NEVER)
        return bool(ending)

    def drain(self, drain: Drain) -> int:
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
            return drain.run()
        finally:
            self._drains.discard(drain)  # no call may come before this one

    def poller(self, poller: _Polling) -> _Polling:
        """Start it."""
        with self._lock:
            self._check_running()
            self._pollers = list(old for old in self._pollers if not old.ended.is_set)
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
        every: list[Coordinator | Drain | Polling] = [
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

    def lingering(self) -> list[Flag]:
        """For each subscription that still waits for a stuck callback, what is set at its end."""
        return [each.whole.ended for each in self._subscriptions if each.is_lingering]

    def after_fork(self) -> None:
        for drain in self._drains:
            drain.stop()
        for running in self._subscriptions:
            running.after_fork()
        for poller in self._pollers:
            poller.after_fork()
