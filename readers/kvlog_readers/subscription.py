"""A registered marker at work.

One thread owns the subscription: it claims and gives up lanes, starts and joins a worker for each,
and keeps the first error that stops one of them, for whoever waits or closes. It also watches for
callbacks that hang, since the workers that wait for them cannot.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from kvlog_readers.callbacks import Callback, ReaderGone, describe
from kvlog_readers.consumer import REBALANCE_INTERVAL, GroupConsumer
from kvlog_readers.job_worker import JobWorker
from kvlog_readers.markers import ReadMarker
from kvlog_readers.options import ReaderOptions
from kvlog_readers.pool import Pool
from kvlog_readers.retries import SetAside
from kvlog_readers.source import Source
from kvlog_readers.threads import Slots
from kvlog_readers.validation import Duration, check_timeout
from kvlog_readers.worker import Shared, Worker
from kvlog_store import process
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import RAISED, logger
from kvlog_store.errors import ConfigError, KvlogError, LogClosedError, StoreBusyError, StoreError
from kvlog_store.threads import Flag, Wakeup, new_thread, start_thread

_OTHERS_POLL_INTERVAL = 0.05
_REVOKE_WAIT = 2.0
_IDLE_INTERVAL = 2.0
"""How often a subscription looks at its group while that has nothing to read."""


class Subscription:
    """Readers that run under one marker. `Log.register_reader` returns it."""

    def __init__(self, coordinator: "Coordinator") -> None:
        self._coordinator = coordinator

    def wait_until_caught_up(self, timeout: Duration | None = None) -> None:
        """Wait until the marker has passed the log's present end, whoever owns the lanes."""
        self._coordinator.wait_until_caught_up(Deadline(check_timeout(timeout)))

    def wait(self, timeout: Duration | None = None) -> None:
        """Block until the subscription is closed, or raise the error that stopped it."""
        self._coordinator.wait(check_timeout(timeout))

    def close(self, timeout: Duration | None = None) -> None:
        """Let running callbacks return, save the marker and stop.

        From a callback of this log, or a signal handler that interrupted it, it only asks for that.
        """
        deadline = Deadline(check_timeout(timeout))
        process.check_fork()
        self._coordinator.stop()
        if not self._coordinator.log_is_calling():
            self._coordinator.join(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Coordinator:
    def __init__(
        self,
        source: Source,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        *,
        options: ReaderOptions,
        set_aside: SetAside | None,
        flush: Callable[[Deadline], bool],
        log_is_calling: Callable[[], bool],
    ) -> None:
        """`flush` waits until what the log has accepted is stored."""
        self.subscription = Subscription(self)
        self.source = source
        self.name = marker.identifier
        self.options = options
        self.log_is_calling = log_is_calling
        self.stopping = False
        self.error: BaseException | None = None
        self.ended = Flag()
        self.on_ended: set[Callable[[], None]] = set()
        """Called once `ended` is set, for waiters that have no thread to block."""
        self._flush = flush
        self._shared = Shared(
            marker=self.name,
            callbacks=tuple(callbacks),
            options=options,
            slots=Slots(options.concurrency),
            large_slots=Slots(options.concurrency),
            pool=Pool(source, options.concurrency),
            set_aside=set_aside,
            on_saved=self._on_saved,
            on_error=self._on_error,
        )
        self._passed: dict[int, int] = {}
        self._workers: dict[int, Worker] = {}
        self._waiters: list[Wakeup] = []
        self._error_raised = self._abandoned = self._idle = False
        self._active_at = steady()
        self._wakeup = Wakeup()
        self._group = GroupConsumer(source, marker, self._wake)
        self._tickets = itertools.count()
        """Whoever draws the first, the thread or `cancel`, ends the subscription."""

    def start(self) -> None:
        """Call `cancel` if this raises."""
        self._group.join()
        start_thread(new_thread("kvlog-subscription", self._run))

    def cancel(self) -> None:
        """After an interrupted `start`, the thread may or may not come to run."""
        self.stop()
        self._run()
        self.ended.wait(_REVOKE_WAIT)

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        return self._shared.callbacks

    def set_callbacks(self, callbacks: Sequence[Callback]) -> Callable[[], None]:
        """Returns a function that waits until the former callbacks are out of use."""
        self._shared.callbacks = tuple(callbacks)
        answered = [worker.ask_to_save() for worker in self._workers.copy().values()]

        def wait() -> None:
            while not all(test() for test in answered):
                time.sleep(0.002)

        return wait

    def stop(self) -> None:
        self.stopping = True
        for worker in self._workers.copy().values():
            worker.stop()
        self._wakeup.set()

    def join(self, deadline: Deadline) -> None:
        stuck = []
        try:
            self.ended.wait(deadline.left())
        finally:  # also on KeyboardInterrupt, after which the store is closed
            if not self.ended.is_set:
                workers = self._workers.copy()
                stuck = [lane for lane, worker in workers.items() if worker.thread.is_alive()]
                self._abandoned = True
                self.ended.wait(_REVOKE_WAIT)
        if stuck:
            lanes = "; ".join(map(self.source.describe, stuck))
            raise TimeoutError(f"a callback is stuck in {lanes}; its message will come again")
        if not self._error_raised:
            self.raise_error()

    def raise_error(self) -> None:
        if self.error is not None:
            self._error_raised = True
            raise self.error

    @property
    def forgettable(self) -> bool:
        return self.ended.is_set and (self.error is None or self._error_raised)

    def after_fork(self) -> None:
        """The readers stay with the parent; in the child this is a closed subscription."""
        for worker in self._workers.values():
            worker.after_fork()
        self.stopping = self._error_raised = self.ended.is_set = True
        self._workers = {}

    def _refuse_own_callback(self) -> None:
        process.check_fork()
        threads = [worker.thread for worker in self._workers.copy().values()]
        if threading.current_thread() in {*threads, *self._shared.pool.threads.copy()}:
            raise ConfigError("a callback cannot wait for its own subscription")

    def wait(self, timeout: float | None) -> None:
        self._refuse_own_callback()
        if not self.ended.wait(timeout):
            raise TimeoutError("the subscription is still running")
        self.raise_error()

    def wait_until_caught_up(self, deadline: Deadline) -> None:
        self._refuse_own_callback()
        self._check_running()
        if not self._flush(deadline):
            raise TimeoutError("the log is still storing what it has accepted")
        self.source.follow()
        infos = self.source.infos()
        further = {lane: self.source.extensions(lane, info) for lane, info in infos.items()}
        ends = {lane: info.end for lane, info in infos.items()}
        while ends:
            self._wait_for(ends, deadline)
            ends = {lane: end for lane in ends if (end := next(further[lane], 0))}

    def _wait_for(self, behind: dict[int, int], deadline: Deadline) -> None:
        wakeup = Wakeup()
        try:
            self._waiters.append(wakeup)
            while behind := self._still_behind(behind):
                self._check_running()
                if deadline.passed():
                    unread = sum(end - self._passed.get(lane, 0) for lane, end in behind.items())
                    raise TimeoutError(f"the marker is still {unread} messages behind")
                wakeup.wait(deadline.left_up_to(_OTHERS_POLL_INTERVAL))
                continue  # for signals: see threads.py
        finally:
            self._waiters.remove(wakeup)

    def _check_running(self) -> None:
        if self.ended.is_set:
            self.raise_error()
            raise LogClosedError("the subscription is closed")

    def _still_behind(self, ends: dict[int, int]) -> dict[int, int]:
        if not self.ended.is_set and (others := ends.keys() - self._workers.copy().keys()):
            with contextlib.suppress(StoreBusyError):
                for lane, position in self._group.positions(others).items():
                    self._passed[lane] = max(self._passed.get(lane, 0), position)
        behind = {lane: end for lane, end in ends.items() if self._passed.get(lane, 0) < end}
        for lane, end in behind.items():
            if self._shared.goals.get(lane, 0) < end:
                self._shared.goals[lane] = end
                self._wake(lane)
        return behind

    def _wake(self, lane: int) -> None:
        self._active_at = steady()
        if self._idle:
            self._wakeup.set()
        if worker := self._workers.get(lane):
            worker.wakeup.set()

    def _on_saved(self, lane: int, position: int) -> None:
        self._passed[lane] = position
        for wakeup in tuple(self._waiters):
            wakeup.set()

    def _on_error(self, error: BaseException) -> None:
        if self.error is None and not isinstance(error, ReaderGone):
            self.error = error
            what = "log %r: a subscription stopped"
            logger.error(what, self.source.name, exc_info=error, extra={RAISED: True})
        self.stop()

    def _run(self) -> None:
        if next(self._tickets):
            return
        try:
            with contextlib.closing(self._group):
                try:
                    self._lead()
                except BaseException as error:
                    self._shared.stopped_by = describe(error)
                    raise
                finally:
                    self._join_workers()
        except BaseException as error:
            self._on_error(error)
        finally:
            self.ended.set()
            for tell in self.on_ended.copy():
                tell()

    def _lead(self) -> None:
        complaint = None
        while not self.stopping:
            for worker in self._workers.values():
                worker.dispatcher.interrupt()  # so that slow callbacks save, and take turns
            self._watch()
            try:
                self._idle = False
                self._rebalance()
                self._idle = self._is_idle()
                complaint = None
            except StoreBusyError as error:
                if complaint != str(error):
                    logger.warning("log %r: %s; trying again", self.source.name, error)
                complaint = str(error)
            self._wakeup.wait(_IDLE_INTERVAL if self._idle else REBALANCE_INTERVAL)

    def _watch(self) -> None:
        self._shared.hangs.observe(self._shared.slots.stalled_seconds(), steady())
        for worker in self._workers.values():
            worker.watch()

    def _is_idle(self) -> bool:
        if steady() - self._active_at < _IDLE_INTERVAL:
            return False
        workers = self._workers
        if all(worker.idle for worker in workers.values()):
            with contextlib.suppress(KvlogError):  # that lane's owner reports it
                if not self._group.lags_outside(workers):
                    return True
        self._active_at = steady()
        return False

    def _rebalance(self) -> None:
        group = self._group
        members = group.members
        self._withdraw_if_hung()
        share = group.share()
        if group.members != members or self._workers.keys() != share:
            self._active_at = steady()
        for lane, worker in self._workers.copy().items():
            if lane not in share and (not group.withdrawn or worker.is_movable()):
                worker.leave()
            if not worker.thread.is_alive():
                del self._workers[lane]
        for lane in sorted(share - self._workers.keys()):
            if not self.stopping:
                self._start_worker(lane)

    def _withdraw_if_hung(self) -> None:
        """Let the other members have the lanes that only wait for this one's callbacks."""
        group = self._group
        was_withdrawn = group.withdrawn
        movable = was_withdrawn or any(worker.is_movable() for worker in self._workers.values())
        with contextlib.suppress(StoreError):  # such as a full disk: it then keeps its lanes
            group.withdraw(movable and self._shared.hangs.is_hung)
        if group.withdrawn and not was_withdrawn:
            what = "log %r: the callbacks of marker %r do not return; offering its other lanes"
            logger.info(what, self.source.name, self.name)

    def _start_worker(self, number: int) -> None:
        if (lane := self._group.claim(number)) is None:
            return
        try:
            self._on_saved(number, lane.position)
            kind = Worker if self.options.order == "lane" else JobWorker
            worker = self._workers[number] = kind(self._shared, lane)
            if self.stopping:
                worker.stop()
            try:
                worker.thread.start()
            except RuntimeError as error:
                raise StoreBusyError(f"cannot start a thread for a lane: {error}") from error
        except BaseException:
            lane.close()
            raise

    def _join_workers(self) -> None:
        self.stop()
        next_look = Deadline(REBALANCE_INTERVAL)
        for worker in self._workers.values():
            while worker.thread.is_alive() and not self._abandoned:
                worker.thread.join(_OTHERS_POLL_INTERVAL)
                if next_look.passed():
                    self._watch_while_closing()
                    next_look = Deadline(REBALANCE_INTERVAL)
            if worker.thread.is_alive():
                worker.revoke()
        self._shared.pool.close(wait=not self._abandoned)

    def _watch_while_closing(self) -> None:
        """A close that waits for a callback must not leave the other lanes without a reader."""
        self._watch()
        if any(worker.is_calling() for worker in self._workers.values()):
            with contextlib.suppress(Exception):  # it may be what has stopped the subscription
                self._group.share()
                self._group.withdraw(True)
        for worker in self._workers.values() if self._group.withdrawn else ():
            worker.leave()
