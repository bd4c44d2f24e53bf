"""A registered marker at work.

One thread owns the subscription: it claims and gives up lanes, starts and joins a worker for each,
and keeps the first error that stops one of them, for whoever waits or closes.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from kvlog_readers.callbacks import Callback, ReaderGone
from kvlog_readers.durations import Duration, check_timeout
from kvlog_readers.fetcher import Source
from kvlog_readers.group import new_member, share_lanes
from kvlog_readers.markers import ReadMarker, starting_progress
from kvlog_readers.threads import Slots, Wakeup, called_back
from kvlog_readers.worker import SAVE_INTERVAL, Bury, Team, Worker
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import RAISED, logger
from kvlog_store.errors import ConfigError, LogClosedError, StoreBusyError
from kvlog_store.records import Member

_OTHERS_POLL_INTERVAL = 0.05
_REVOKE_WAIT = 2.0


class Subscription:
    """Readers that run under one marker. `Log.register_reader` returns it."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def wait_until_caught_up(self, timeout: Duration | None = None) -> None:
        """Wait until the marker has passed the log's present end, whoever owns the lanes."""
        self._engine.wait_until_caught_up(Deadline(check_timeout(timeout)))

    def wait(self, timeout: Duration | None = None) -> None:
        """Block until the subscription is closed, or raise the error that stopped it."""
        self._engine.refuse_own_callback()
        if not self._engine.ended.wait(check_timeout(timeout)):
            raise TimeoutError("the subscription is still running")
        self._engine.raise_error()

    def close(self, timeout: Duration | None = None) -> None:
        """Let running callbacks return, save the marker and stop.

        From a callback, or a signal handler that interrupted kvlog, it only asks for that.
        """
        deadline = Deadline(check_timeout(timeout))
        self._engine.stop()
        if not called_back():
            self._engine.join(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Engine:
    def __init__(
        self,
        source: Source,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        *,
        label: str,
        concurrency: int,
        max_attempts: int | None,
        bury: Bury | None,
        settle: Callable[[Deadline], bool],
    ) -> None:
        """`settle` waits until what the log has accepted is stored."""
        self.subscription = Subscription(self)
        self.name = marker.identifier
        self.options = concurrency, max_attempts
        self.stopping = False
        self.ended = threading.Event()
        self.on_ended: set[Callable[[], None]] = set()
        """Called once `ended` is set, for waiters that have no thread to block."""
        self._source = source
        self._settle = settle
        self._team = Team(
            source=source,
            marker=self.name,
            callbacks=tuple(callbacks),
            slots=Slots(concurrency),
            max_attempts=max_attempts,
            bury=bury,
            on_saved=self._on_saved,
            on_error=self._on_error,
        )
        self._start = starting_progress(source.store, marker)
        self._passed = {lane: progress.position for lane, progress in enumerate(self._start)}
        self._workers: dict[int, Worker] = {}
        self._waiters: list[Wakeup] = []
        self._error: BaseException | None = None
        self._error_raised = self._abandoned = False
        self._wakeup = Wakeup()
        self._member = new_member(label, source.partitions)
        self._members: list[Member] = []
        self._share: set[int] = set() if self.name else set(source.lanes())
        with contextlib.ExitStack() as held:
            if self.name:
                held.callback(source.store.markers.join(self.name, self._member).close)
            held.callback(source.store.watch(self._wake, source.read_interval).close)
            self._held = held.pop_all()
        self._thread = threading.Thread(target=self._run, name="kvlog-subscription", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:
            self.stopping = True
            self.ended.set()
            self._held.close()
            raise

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        return self._team.callbacks

    def set_callbacks(self, callbacks: Sequence[Callback]) -> Callable[[], None]:
        """Returns a function that waits until the former callbacks are out of use."""
        self._team.callbacks = tuple(callbacks)
        answered = [worker.ask_to_save() for worker in list(self._workers.values())]

        def wait() -> None:
            while not all(test() for test in answered):
                time.sleep(0.002)

        return wait

    def stop(self) -> None:
        self.stopping = True
        for worker in list(self._workers.values()):
            worker.stop()
        self._wakeup.set()

    def join(self, deadline: Deadline) -> None:
        stuck = []
        try:
            self.ended.wait(deadline.left())
        finally:  # also on KeyboardInterrupt, after which the store is closed
            if not self.ended.is_set():
                workers = self._workers.copy()
                stuck = [lane for lane, worker in workers.items() if worker.thread.is_alive()]
                self._abandoned = True
                self.ended.wait(_REVOKE_WAIT)
        if stuck:
            lanes = "; ".join(map(self._source.describe, stuck))
            raise TimeoutError(f"a callback is stuck in {lanes}; its message will come again")
        if not self._error_raised:
            self.raise_error()

    def raise_error(self) -> None:
        if self._error is not None:
            self._error_raised = True
            raise self._error

    @property
    def forgettable(self) -> bool:
        return self.ended.is_set() and (self._error is None or self._error_raised)

    def after_fork(self) -> None:
        """The readers stay with the parent; in the child this is a closed subscription."""
        self.stopping = self._error_raised = True
        self._workers = {}
        self.ended = threading.Event()
        self.ended.set()

    def refuse_own_callback(self) -> None:
        if any(w.thread is threading.current_thread() for w in list(self._workers.values())):
            raise ConfigError("a callback cannot wait for its own subscription")

    def wait_until_caught_up(self, deadline: Deadline) -> None:
        self.refuse_own_callback()
        self._check_running()
        if not self._settle(deadline):
            raise TimeoutError("the log is still storing what it has accepted")
        behind = self._source.ends()
        wakeup = Wakeup()
        self._waiters.append(wakeup)
        try:
            while behind := self._still_behind(behind):
                self._check_running()
                if deadline.passed():
                    unread = sum(end - self._passed[lane] for lane, end in behind.items())
                    raise TimeoutError(f"the marker is still {unread} messages behind")
                wakeup.wait(deadline.left_up_to(_OTHERS_POLL_INTERVAL))
        finally:
            self._waiters.remove(wakeup)

    def _check_running(self) -> None:
        if self.ended.is_set():
            self.raise_error()
            raise LogClosedError("the subscription is closed")

    def _still_behind(self, ends: dict[int, int]) -> dict[int, int]:
        if self.name and not self.ended.is_set() and ends.keys() - self._workers.copy().keys():
            with contextlib.suppress(StoreBusyError):
                for lane, record in enumerate(self._source.store.markers.load(self.name) or ()):
                    self._passed[lane] = max(self._passed[lane], record.progress.position)
        behind = {lane: end for lane, end in ends.items() if self._passed[lane] < end}
        for lane, end in behind.items():
            if self._team.goals.get(lane, 0) < end:
                self._team.goals[lane] = end
                self._wake(lane)
        return behind

    def _wake(self, lane: int) -> None:
        if worker := self._workers.get(lane):
            worker.wakeup.set()

    def _on_saved(self, lane: int, position: int) -> None:
        self._passed[lane] = position
        for wakeup in tuple(self._waiters):
            wakeup.set()

    def _on_error(self, error: BaseException) -> None:
        if self._error is None and not isinstance(error, ReaderGone):
            self._error = error
            logger.error(
                "log %r: a subscription stopped",
                self._source.name,
                exc_info=error,
                extra={RAISED: True},
            )
        self.stop()

    def _run(self) -> None:
        try:
            with self._held:
                try:
                    self._lead()
                finally:
                    self._join_workers()
        except BaseException as error:
            self._on_error(error)
        finally:
            self.ended.set()
            for tell in self.on_ended.copy():
                tell()

    def _lead(self) -> None:
        while not self.stopping:
            try:
                self._rebalance()
            except StoreBusyError as error:
                logger.warning("log %r: %s; trying again", self._source.name, error)
            self._wakeup.wait(SAVE_INTERVAL)

    def _rebalance(self) -> None:
        store = self._source.store
        if self.name and (members := store.markers.members(self.name)) != self._members:
            owners = share_lanes(members, store.options())
            self._share = {lane for lane, owner in owners.items() if owner == self._member.id}
            self._members = members
        for lane, worker in list(self._workers.items()):
            worker.dispatcher.interrupt = True  # so that slow callbacks save, and take turns
            if lane not in self._share:
                worker.stop()
            if not worker.thread.is_alive():
                del self._workers[lane]
        for lane in sorted(self._share - self._workers.keys()):
            if not self.stopping:
                self._start_worker(lane)

    def _start_worker(self, lane: int) -> None:
        lease, progress = None, self._start[lane]
        if self.name:
            lease = self._source.store.markers.claim(self.name, lane, self._member.id)
            if lease is None:
                return
            progress = lease.found.progress
            self._on_saved(lane, progress.position)
        try:
            worker = self._workers[lane] = Worker(self._team, lane, progress, lease)
            worker.stopping = self.stopping
            worker.thread.start()
        except BaseException:
            if lease:
                lease.close()
            raise

    def _join_workers(self) -> None:
        self.stop()
        for worker in self._workers.values():
            while worker.thread.is_alive() and not self._abandoned:
                worker.thread.join(_OTHERS_POLL_INTERVAL)
            if worker.thread.is_alive():
                worker.revoke()
