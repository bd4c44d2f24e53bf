"""The records that a handler has taken, until they are stored.

Rules:

- `put` touches neither the log nor any lock that is held during I/O. The scheduler's threads open
  the log after a fork, wait for room and commit.
- Where no thread may run, which is at the exit and in uWSGI's master, the caller stores them.
- Each record ends up confirmed, or counted in `dropped`.
- The log empties this buffer before it closes, and at the exit.
"""

import collections
import logging
import threading
import time
import weakref

from kvlog.logging.records import encode_record
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES
from kvlog.producer.sender import Sender
from kvlog.runtime.log_handle import LogHandle
from kvlog.runtime.manager_handle import hook_worker_exits
from kvlog.scheduler import Task
from kvlog.validation import MAX_CONTENT_BYTES
from kvlog_store import process
from kvlog_store.clock import Deadline, steady
from kvlog_store.errors import KvlogError, StoreError
from kvlog_store.threads import is_held_here, new_lock

_DELAY_SECONDS = 0.005
_FLUSH_CHECK_SECONDS = 0.001

storing: set[int] = set()
"""The threads that are storing records, for any handler."""


class Buffer:
    def __init__(self, log: LogHandle, capacity_bytes: int) -> None:
        self._log = log
        self._capacity_bytes = capacity_bytes
        self.reset()
        _buffers.add(self)
        log.buffers.append(self.flush)

    def reset(self) -> None:
        """In a forked child. The parent stores what was buffered."""
        self.dropped = 0
        self._reported = 0
        self._records: collections.deque[bytes] = collections.deque()
        self._bytes = self._taken = self._finished = 0
        self._flushed = 0
        """`_finished`, once the drops among those have been reported too."""
        self._scheduled = False
        self._task = Task(self._store_all)
        self._lock, self._store_lock = new_lock(), new_lock()

    def put(self, content: bytes) -> None:
        size = len(content) + MESSAGE_OVERHEAD_BYTES
        too_large = len(content) > MAX_CONTENT_BYTES
        with self._lock:  # with no call between the steps, so no signal handler runs there
            if too_large or self._bytes + size > self._capacity_bytes:
                self.dropped += 1
                return
            self._bytes += size
            self._taken += 1
            self._records.append(content)
        if not self._has_no_thread():
            self._schedule()
        elif not self._log.is_calling():  # or it goes with the next record or flush
            self._store_here()

    def count_dropped(self, count: int) -> None:
        with self._lock:
            self.dropped += count

    def flush(self, deadline: Deadline) -> None:
        """Wait until all that was put so far is stored or dropped, or until the deadline."""
        process.check_fork()
        goal = self._taken
        if self._flushed >= goal or is_held_here(self._store_lock):
            return
        if self._has_no_thread() or not self._task.run_at(0.0):
            self._store_here()
            return
        while self._flushed < goal and not deadline.passed():
            time.sleep(_FLUSH_CHECK_SECONDS)

    def take_unreported(self) -> logging.LogRecord | None:
        """A record that says how many were dropped since the last such one."""
        with self._lock:
            count, self._reported = self.dropped - self._reported, self.dropped
        if not count:
            return None
        text, values = "%d of this process's records did not reach log %r", (count, self._log.name)
        record = logging.LogRecord(
            "kvlog.logging", logging.WARNING, __file__, 0, text, values, None
        )
        record.dropped = count
        return record

    def _has_no_thread(self) -> bool:
        return self._log.exiting or process.forks_without_hooks()

    def _schedule(self) -> None:
        if self._scheduled:
            return
        scheduled = False
        try:
            self._scheduled = True  # first, since the task may run and clear it at once
            if self._log.opened is None:
                hook_worker_exits()  # a forked worker may end before the log is open again
            scheduled = self._task.run_at(steady() + _DELAY_SECONDS)
        finally:
            if not scheduled:
                self._scheduled = False

    def _store_here(self) -> None:
        sender = self._log.sender
        if not (is_held_here(self._store_lock) or (sender and sender.is_locked_here())):
            self._store_all()

    def _store_all(self) -> None:
        thread = threading.get_ident()
        with self._store_lock:
            try:
                storing.add(thread)
                self._scheduled = False
                goal, stored = self._taken, False
                while self._records and self._finished < goal:
                    stored = self._store_next()
                    continue  # for signals: see threads.py
                if stored:  # a report is tried only after a success, so it never causes another
                    self._report()
            finally:
                self._flushed = self._finished
                storing.discard(thread)

    def _store_next(self) -> bool:
        """One commit's worth. False if any of it was dropped."""
        try:
            sender = self._log.writing_buffered()
            room = sender.room
        except KvlogError:
            self._drop_all()
            return False
        contents: list[bytes] = []
        stored = 0
        try:
            self._take_up_to(room, contents)
            errors = _store(sender, contents)
            stored = errors.count(None)
        finally:
            self._finish(contents, stored)
        if self._log.ending and any(isinstance(error, StoreError) for error in errors):
            self._drop_all()  # or the end would wait out the same fault for each commit
        return stored == len(contents)

    def _take_up_to(self, room: float, taken: list[bytes]) -> None:
        """At least one, if there is one."""
        records = self._records
        while records and (
            (room := room - len(records[0]) - MESSAGE_OVERHEAD_BYTES) >= 0 or not taken
        ):
            taken.append(records.popleft())

    def _drop_all(self) -> None:
        contents: list[bytes] = []
        try:
            self._take_up_to(self._bytes, contents)
        finally:
            self._finish(contents, 0)

    def _finish(self, contents: list[bytes], stored: int) -> None:
        count = len(contents)
        size = sum(map(len, contents)) + count * MESSAGE_OVERHEAD_BYTES
        with self._lock:
            self.dropped += count - stored
            self._bytes -= size
            self._finished += count

    def _report(self) -> None:
        before = self._reported
        if (record := self.take_unreported()) is None:
            return
        sender = self._log.sender
        if sender is None or any(_store(sender, [encode_record(record)])):
            self._reported = before


def _store(sender: Sender, contents: list[bytes]) -> list[KvlogError | None]:
    """Each one's error. Having been seen here, it is not raised by the log's `flush` or `close`."""
    thread, futures, refusal = sender.caller(), [], None
    try:
        for content in contents:
            futures.append(sender.accept(content, None, None, len(content), thread))
    except KvlogError as error:
        refusal = error
    return [future.exception() for future in futures] + [refusal] * (len(contents) - len(futures))


def _after_fork() -> None:
    storing.clear()
    for buffer in _buffers:
        buffer.reset()


_buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
process.on_fork(_after_fork)
