"""The background threads that all logs of a process share, so that an idle log takes none.

Rules:

- One thread at a time, the leader, waits for the next task. Before it runs that, it hands over.
- A few tasks run at once. More threads start only while those are stuck, so a blocked log holds up
  no other. Spare threads end, and all do when nothing is scheduled.
- A task never runs beside itself.
- Scheduling takes no lock, so a signal handler may do it, or interrupt it.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from kvlog_store import process
from kvlog_store.clock import Deadline, steady
from kvlog_store.diagnostics import logger
from kvlog_store.threads import Wakeup, new_lock, new_thread, start_thread

_AT_ONCE = 4
_STUCK_SECONDS = 0.05
_SPARE_SECONDS = 1.5


class Task:
    def __init__(
        self, work: Callable[[], object], postponed: Callable[[], float | None] = lambda: None
    ) -> None:
        """`postponed` is asked first, and may name a later moment. It must not block."""
        self.work = work
        self.postponed = postponed
        self.thread: int | None = None
        """The one that runs it now."""
        self.cancelled = False

    def run_at(self, moment: float) -> bool:
        """On the steady clock, or sooner if it is due sooner. False if no thread can be had."""
        return _scheduler.add(self, moment)

    def withdraw(self) -> None:
        _scheduler.remove(self)

    def cancel(self, deadline: Deadline) -> bool:
        """For good. False if a run that is under way outlasts the deadline."""
        self.cancelled = True
        self.withdraw()
        return self.join(deadline)

    def join(self, deadline: Deadline) -> bool:
        """False if a run that is under way outlasts the deadline."""
        while self.thread not in (None, threading.get_ident()):
            if deadline.passed():
                return False
            time.sleep(0.001)
        return True


class _Scheduler:
    def __init__(self) -> None:
        self._due: dict[Task, float] = {}
        self._running: set[Task] = set()
        self._waiting: set[object] = set()
        """A token for the leader, and for each thread that waits to lead."""
        self._threads: list[threading.Thread] = []
        self._started_at = 0.0
        self._wakeup: Wakeup | None = None
        self._leadership = new_lock()

    def add(self, task: Task, moment: float) -> bool:
        if task.cancelled:
            return False
        if moment < self._due.get(task, moment + 1):
            self._due[task] = moment
        self._wake()
        return bool(self._waiting) or self._start_thread()

    def remove(self, task: Task) -> None:
        self._due.pop(task, None)
        self._wake()

    def join_if_idle(self) -> None:
        for thread in self._threads.copy():
            while thread.is_alive() and not (self._due or self._running):
                thread.join(_STUCK_SECONDS)

    def abandon(self) -> None:
        for task in self._running:
            task.thread = None
        self._due = {}  # not `clear`: without the GIL, a fork can leave a busy dict locked
        self._wake()  # under gevent its threads live on in a child, and must end

    def _wake(self) -> None:
        if wakeup := self._wakeup:
            wakeup.set()

    def _start_thread(self) -> bool:
        started = Wakeup()
        thread = new_thread("kvlog-worker", lambda: self._work(started))
        try:
            start_thread(thread)
        except RuntimeError:  # the interpreter is ending, or the process may have no more
            return False
        self._threads.append(thread)
        for ended in [old for old in self._threads if not old.is_alive()]:
            with contextlib.suppress(ValueError):  # another thread was first
                self._threads.remove(ended)
        started.wait(_STUCK_SECONDS)
        return True

    def _work(self, token: Wakeup) -> None:
        self._waiting.add(token)
        token.set()
        while True:
            if (task := self._lead()) is None:
                self._waiting.discard(token)
                if self._waiting or not self._due:  # after leaving, so that `add` sees one or other
                    return
            else:
                self._waiting.discard(token)
                if not self._waiting and self._due:
                    self._start_thread()
                self._run(task)
            self._waiting.add(token)

    def _lead(self) -> Task | None:
        """The next task, or None if this thread is not needed."""
        if not self._leadership.acquire(timeout=_SPARE_SECONDS):
            return None
        try:
            wakeup = self._wakeup = Wakeup()
            while due := self._due.copy():
                free = [task for task in due if task not in self._running]
                task = min(free, key=due.__getitem__, default=None)
                moment = None if task is None else due[task]
                if moment is not None and len(self._running) >= _AT_ONCE:
                    moment = max(moment, self._started_at + _STUCK_SECONDS)
                if task and moment is not None and moment <= steady():
                    self._running.add(task)
                    self._due.pop(task, None)
                    if (later := task.postponed()) is None or task.cancelled:
                        task.thread, self._started_at = threading.get_ident(), steady()
                        return task
                    self._due.setdefault(task, later)
                    self._running.discard(task)
                    continue
                wakeup.wait(
                    None if moment is None else min(moment - steady(), threading.TIMEOUT_MAX)
                )
            return None
        finally:
            self._leadership.release()

    def _run(self, task: Task) -> None:
        try:
            if not task.cancelled:
                task.work()
        except BaseException as error:
            with contextlib.suppress(Exception):
                logger.error("a callback or background task ended abruptly", exc_info=error)
        finally:
            task.thread = None
            self._running.discard(task)
            self._wake()


_scheduler = _Scheduler()


def join_idle_threads() -> None:
    """Wait for the threads to end, if they have nothing left to do."""
    _scheduler.join_if_idle()


def _after_fork() -> None:
    global _scheduler
    _scheduler.abandon()
    _scheduler = _Scheduler()


process.on_fork(_after_fork)
