"""Tells readers of other processes' appends. One thread polls for the whole process.

The thread exists only while someone watches. Its work follows the number of watched logs, and not
that of watchers: a log that has just changed is polled often, and all others once an interval.
"""

import functools
import threading
from collections.abc import Callable

from kvlog_store import process
from kvlog_store.clock import steady
from kvlog_store.diagnostics import logger
from kvlog_store.folder.live import Live
from kvlog_store.threads import Wakeup, new_lock, new_thread

_SHORTEST_PAUSE = 0.0005
_CHECK_SECONDS = 1.0


class Watch:
    """One caller's interest in one log, until it is closed."""

    def __init__(self, live: Live, wake: Callable[[int], None], interval: float) -> None:
        process.check_fork()
        self.live, self.wake, self.interval = live, wake, interval
        _poller.add(self)

    def close(self) -> None:
        process.check_fork()
        _poller.remove(self)


class _WatchedLog:
    def __init__(self, live: Live) -> None:
        self.live = live
        self.watches: tuple[Watch, ...] = ()
        self._words = b""
        self._seen = live.ends()

    def notice(self, lane: int) -> None:
        self._seen[lane] = self.live.reached[lane]
        self._wake(lane)

    def check(self) -> None:
        if self.live.is_replaced():
            self._words = b""  # its ends have changed, though its words have not

    def poll(self) -> bool:
        if (words := self.live.words.tobytes()) == self._words:
            return False
        self._words = words
        ends = self.live.ends()
        if ends == self._seen:
            return False
        seen, self._seen = self._seen, ends.copy()
        for lane, end in enumerate(ends):
            if end != seen[lane]:
                self._wake(lane)
        return True

    def _wake(self, lane: int) -> None:
        for watch in self.watches:
            try:
                watch.wake(lane)
            except Exception as error:  # the other watchers go on
                logger.error("a reader could not be woken: %r", error)


class _Poller:
    def __init__(self) -> None:
        self._lock = new_lock()
        self._logs: dict[Live, _WatchedLog] = {}
        self._intervals: list[float] = []
        self._thread: threading.Thread | None = None
        self._changed = Wakeup()

    def add(self, watch: Watch) -> None:
        with self._lock:
            live = watch.live
            log = self._logs.get(live) or self._logs.setdefault(live, _WatchedLog(live))
            log.watches += (watch,)
            live.on_append = log.notice
            self._intervals.append(watch.interval)
            try:
                if self._thread is None:
                    self._changed = Wakeup()
                    self._thread = new_thread(
                        "kvlog-watcher", functools.partial(self._run, self._changed)
                    )
                    self._thread.start()
            except BaseException:
                self.remove(watch)
                raise
            self._changed.set()

    def remove(self, watch: Watch) -> None:
        with self._lock:
            log = self._logs.get(watch.live)
            if log is None or watch not in log.watches:
                return
            log.watches = tuple(other for other in log.watches if other is not watch)
            self._intervals.remove(watch.interval)
            if not log.watches:
                watch.live.on_append = None
                del self._logs[watch.live]
            if self._logs:
                self._changed.set()
                return
            thread, self._thread = self._thread, None
            changed, self._changed = self._changed, Wakeup()
            changed.set()
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(
                _CHECK_SECONDS
            )  # it may be waiting for what a signal handler's caller holds

    def _run(self, changed: Wakeup) -> None:
        active_at: dict[_WatchedLog, float] = {}
        interval = sweep_at = check_at = 0.0
        pause: float | None = None
        while True:
            if changed.wait(pause):
                if changed is not self._changed:
                    return
                interval = min(self._intervals.copy(), default=_CHECK_SECONDS)
                sweep_at = 0
            now = steady()
            if now < sweep_at:
                logs = list(active_at)
            else:
                logs, sweep_at = list(self._logs.copy().values()), now + interval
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


_poller = _Poller()


def _forget_parent() -> None:
    global _poller
    _poller = _Poller()


process.on_fork(_forget_parent)
