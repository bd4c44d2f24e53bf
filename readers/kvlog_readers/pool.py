"""The threads on which a subscription's jobs run.

Not a `ThreadPoolExecutor`, whose threads never end while it is open, and are joined at exit even if
a callback hangs.
"""

import collections
import os
import threading
from collections.abc import Sequence

from kvlog_readers.callbacks import Call, refuse_coroutine
from kvlog_readers.source import Source
from kvlog_store.diagnostics import logger
from kvlog_store.threads import Wakeup, new_lock, new_thread

_IDLE_SECONDS = 10.0


class Pool:
    """Up to `size` threads, which start when they are needed and end when they have been idle."""

    def __init__(self, source: Source, size: int) -> None:
        self.source = source
        self.threads: set[threading.Thread] = set()
        self._size = size
        self._pid = os.getpid()
        self._lock = new_lock()
        self._calls: collections.deque[Call] = collections.deque()
        self._idle: dict[Wakeup, None] = {}
        self._closed = self._lacks_threads = False

    def start(self, calls: Sequence[Call]) -> None:
        self._calls.extend(calls)
        self._engage(len(calls))

    def check(self) -> None:
        if self._lacks_threads:
            self._engage(len(self._calls))

    def close(self, *, wait: bool) -> None:
        with self._lock:
            self._closed, threads = True, list(self.threads)
            for wakeup in self._idle:
                wakeup.set()
        for thread in threads if wait else ():
            thread.join()

    def _engage(self, count: int) -> None:
        for _ in range(count):
            with self._lock:
                if self._idle:
                    self._idle.popitem()[0].set()  # the newest, so that the others can end
                    continue
                if not self._calls or len(self.threads) >= self._size:
                    return
                self.threads.add(thread := new_thread("kvlog-job", self._run))
            try:
                thread.start()
            except RuntimeError as error:
                self.threads.discard(thread)
                if not self._lacks_threads:
                    logger.warning("log %r: jobs wait for a thread: %s", self.source.name, error)
                self._lacks_threads = True
                return

    def _run(self) -> None:
        wakeup, woken = Wakeup(), True
        while os.getpid() == self._pid:  # a callback may fork
            with self._lock:
                self._idle.pop(wakeup, None)
                call = self._calls.popleft() if self._calls else None
                if call is None and woken and not self._closed:
                    self._idle[wakeup] = None
                elif call is None:
                    self.threads.discard(threading.current_thread())
                    return
            if call is None:
                woken = wakeup.wait(_IDLE_SECONDS)
            else:
                woken = True
                self._make(call)

    def _make(self, call: Call) -> None:
        try:
            refuse_coroutine(call.callback.call(call.argument()))
        except BaseException as error:
            call.finish(error)
        else:
            call.finish(None)
