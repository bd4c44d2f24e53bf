"""A subscription's reader threads. Each performs the dispatcher's tasks, and one sleeps on the log.

They start when they are needed, and all but one end when they have been idle. Where callbacks run
on an event loop, a few threads do the chores, and the loop itself asks for the next calls.
"""

import threading
import time

from kvlog_readers.calls import Call, Chore
from kvlog_readers.dispatcher import Dispatcher
from kvlog_readers.source import Source
from kvlog_store import process
from kvlog_store.diagnostics import emit_postponed, logger, postponed
from kvlog_store.protocol import Listener
from kvlog_store.threads import Lock, Wakeup, new_thread

_IDLE_SECONDS = 10.0
_CHORE_THREADS = 4
_TRIES = 5


def _take(lock: Lock) -> None:
    """A thread that sleeps on a lock gets that before the interpreter's, so that the running one
    blocks in turn. Short jobs would then cost a switch of threads each."""
    if not lock.acquire(False):
        for _ in range(_TRIES):
            time.sleep(0.0002)
            if lock.acquire(False):
                return
        lock.acquire()


class Workers:
    def __init__(self, source: Source, dispatcher: Dispatcher, listener: Listener) -> None:
        self.source = source
        self.threads: set[threading.Thread] = set()
        self.closed = False
        self._dispatcher, self._listener = dispatcher, listener
        is_on_a_loop = dispatcher.callbacks[0].executor is not None
        self._has_helpers = dispatcher.options.concurrency > 1 or is_on_a_loop
        self._pid = process.pid
        self._idle: dict[Wakeup, None] = {}
        self._is_engaging = self._lacks_threads = False

    def engage(self) -> None:
        """Under the lock: have one more thread look for a task, if there may be one."""
        dispatcher = self._dispatcher
        if self._is_engaging or not dispatcher.has_more():
            return
        if self._idle:
            self._is_engaging = True
            self._idle.popitem()[0].set()  # the newest, so that the others can end
        elif len(self.threads) >= self._most() or not self._start_thread():
            self._listener.wake()

    def _most(self) -> int:
        dispatcher = self._dispatcher
        if dispatcher.callbacks[0].executor is not None:
            return _CHORE_THREADS
        if (options := dispatcher.options).order == "lane":
            return min(options.concurrency, max(1, len(dispatcher.lanes)))
        return options.concurrency + bool(dispatcher.hooks())

    def _start_thread(self) -> bool:
        thread = new_thread("kvlog-reader", self._run)
        try:
            thread.start()
        except RuntimeError as error:
            if not self._lacks_threads:
                logger.warning("log %r: callbacks wait for a thread: %s", self.source.name, error)
            self._lacks_threads = True
            return False
        self.threads.add(thread)
        self._is_engaging = True
        return True

    def close(self) -> None:
        with self._dispatcher.lock:
            wait = not (self._dispatcher.abandoned or self._dispatcher.calls)
            self.closed, threads = True, list(self.threads)
            for wakeup in self._idle:
                wakeup.set()
        self._listener.wake()
        for thread in threads if wait else ():
            thread.join()

    def _run(self) -> None:
        dispatcher, wakeup, woken = self._dispatcher, Wakeup(), True
        task: Call | Chore | None = None
        while True:
            if not process.unforked[0]:
                process.check_fork()
            if process.pid != self._pid:  # a callback may fork
                return
            _take(dispatcher.lock)
            try:
                if task is None:
                    woken |= wakeup not in self._idle
                    self._idle.pop(wakeup, None)
                    self._is_engaging &= not woken
                if (task := self._turn(task)) is None:
                    if self.closed or not woken:
                        self.threads.discard(threading.current_thread())
                        break
                    self._idle[wakeup] = None
            finally:
                dispatcher.lock.release()
            if postponed:
                emit_postponed()
            if task is None:
                woken = wakeup.wait(_IDLE_SECONDS)
            else:
                woken = True
                task.perform()
        emit_postponed()

    def _turn(self, done: Call | Chore | None) -> Call | Chore | None:
        dispatcher = self._dispatcher
        try:
            if done is not None:
                dispatcher.settle(done)
            task = dispatcher.next()
            while (
                self._has_helpers
                and isinstance(task, Call)
                and (executor := task.callbacks[0].executor)
            ):
                executor.start(task, self._finish)
                task = dispatcher.next()
            if task is not None and self._has_helpers and dispatcher.has_more():
                self.engage()
        except Exception as error:
            dispatcher.fail(error)
            return None
        return task

    def _finish(self, call: Call) -> None:
        """On an event loop, which does no chore."""
        with self._dispatcher.lock:
            if (task := self._turn(call)) is not None:
                assert isinstance(task, Chore)
                self._dispatcher.put_back(task)
                self.engage()
