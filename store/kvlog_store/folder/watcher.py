"""Tells readers of other processes' appends.

A process's first few watched logs each have a thread that sleeps until a writer wakes it. One more
thread polls all the others, and those that no writer would wake: a log that has just changed often,
and the rest once an interval. The threads exist only while someone watches, and their work does not
follow the number of watchers.
"""

import threading
from collections.abc import Callable

from kvlog_store import process
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import logger
from kvlog_store.folder.journal.read import JournalReader
from kvlog_store.folder.listener import Ends
from kvlog_store.folder.live import Live
from kvlog_store.fs import futex
from kvlog_store.threads import Wakeup, new_lock, new_thread, start_thread

MOST_WOKEN_LOGS = 4
_SHORTEST_PAUSE = 0.0005
_CHECK_SECONDS = 1.0
_WAKE_AGAIN_SECONDS = 0.002


class Watch:
    """One caller's interest in one log, until it is closed."""

    def __init__(
        self, journal: JournalReader, wake: Callable[[int], None], interval: float
    ) -> None:
        process.check_fork()
        self.journal, self.wake, self.interval = journal, wake, interval
        self._closed = False
        _watcher.add(self)

    def move(self, journal: JournalReader) -> None:
        """Watch the same log by its new `live` file. What came in between counts as an append."""
        _watcher.remove(self)
        self.journal = journal
        _watcher.add(self)
        if self._closed:
            _watcher.remove(self)
        for lane in range(0 if self._closed else journal.live.lanes):
            self.wake(lane)

    def close(self) -> None:
        process.check_fork()
        self._closed = True
        _watcher.remove(self)


class _WatchedLog(Ends):
    watches: tuple[Watch, ...] = ()

    def poll(self) -> bool:
        for lane in (grown := self.grown()):
            self.wake(lane)
        return bool(grown)

    def wake(self, lane: int) -> None:
        for watch in self.watches:
            try:
                watch.wake(lane)
            except Exception as error:  # the other watchers go on
                logger.error("a reader could not be woken: %r", error)


class _WatcherThread:
    """It runs from `start` until `stop`."""

    def __init__(self) -> None:
        self.logs: tuple[_WatchedLog, ...] = ()
        self._stopped = False
        self._thread = new_thread("kvlog-watcher", self._run)

    def start(self) -> None:
        start_thread(self._thread)

    def wake(self) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def join(self) -> None:
        # With a limit, since it may be waiting for what a signal handler's caller holds.
        thread, deadline = self._thread, Deadline(_CHECK_SECONDS)
        while thread.is_alive() and thread is not threading.current_thread():
            thread.join(_WAKE_AGAIN_SECONDS)
            if deadline.passed():
                break
            self.wake()


class _Listener(_WatcherThread):
    """For one log, whose writers wake it."""

    def __init__(self, live: Live) -> None:
        super().__init__()
        self._futex = live.futex()

    def wake(self) -> None:
        if self._stopped:
            self._futex.wake()

    def _run(self) -> None:
        while logs := not self._stopped and self.logs:
            logs[0].poll()
            logs[0].sleep(_CHECK_SECONDS)


class _Poller(_WatcherThread):
    def __init__(self) -> None:
        super().__init__()
        self._changed = Wakeup()

    def wake(self) -> None:
        self._changed.set()

    def _run(self) -> None:
        active_at: dict[_WatchedLog, float] = {}
        interval = sweep_at = check_at = 0.0
        pause: float | None = None
        while True:
            if self._changed.wait(pause):
                if self._stopped:
                    return
                intervals = (watch.interval for log in self.logs for watch in log.watches)
                interval, sweep_at = min(intervals, default=_CHECK_SECONDS), 0
            now = steady()
            if now < sweep_at:
                logs = tuple(active_at)
            else:
                logs, sweep_at = self.logs, now + interval
                if now >= check_at:
                    check_at = now + _CHECK_SECONDS
                    for log in logs:
                        log.check()
            for log in logs:
                if log.poll():
                    active_at[log] = now
            # A busy log is polled often, and a quiet one ever less so.
            active_at = {log: at for log, at in active_at.items() if now - at < 8 * interval}
            quiet = min((now - at for at in active_at.values()), default=8 * interval)
            pause = min(sweep_at - now, max(_SHORTEST_PAUSE, quiet / 8))


class _Watcher:
    def __init__(self) -> None:
        self._lock = new_lock()
        self._logs: dict[Live, tuple[_WatchedLog, _WatcherThread]] = {}

    def add(self, watch: Watch) -> None:
        with self._lock:
            live = watch.journal.live
            log, thread = self._logs.get(live) or (
                _WatchedLog(watch.journal),
                self._thread_for(live),
            )
            try:
                log.watches += (watch,)
                live.on_append = log.wake
                if live not in self._logs:
                    self._logs[live] = log, thread
                    thread.logs += (log,)
                    if len(thread.logs) == 1:
                        thread.start()
                thread.wake()
            except BaseException:
                self.remove(watch)
                raise

    def _thread_for(self, live: Live) -> _WatcherThread:
        threads = {thread for _, thread in self._logs.values()}
        poller = next((thread for thread in threads if isinstance(thread, _Poller)), None)
        room = len(threads - {poller}) < MOST_WOKEN_LOGS
        if room and live.can_be_woken() and futex.can_block():
            return _Listener(live)
        return poller or _Poller()

    def remove(self, watch: Watch) -> None:
        with self._lock:
            if (live := watch.journal.live) not in self._logs:
                return
            log, thread = self._logs[live]
            log.watches = tuple(other for other in log.watches if other is not watch)
            if not log.watches:
                live.on_append = None
                del self._logs[live]
                thread.logs = tuple(other for other in thread.logs if other is not log)
            if thread.logs:
                thread.wake()
                return
            thread.stop()
        thread.join()


_watcher = _Watcher()


def _forget_parent() -> None:
    global _watcher
    _watcher = _Watcher()


process.on_fork(_forget_parent)
