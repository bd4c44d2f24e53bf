"""Hands one lane's messages to its readers side by side, for the orders "key" and "none".

Rules:

- The marker's place is that of the oldest unfinished job. `lane.position` runs ahead of it, by at
  most `read_batch_size` messages from the last save.
- Only the lane's thread changes anything here. An executor only adds to `_finished`.
- A job has one slot, and its key, from `take` until `collect` has seen its last call end.
- While it has no job it is a plain `Dispatcher`, and can give messages one at a time.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from kvlog_readers.callbacks import Call, Callback, Executor
from kvlog_readers.consumer import LaneConsumer
from kvlog_readers.dispatcher import Attempts, Dispatcher, Exhausted, Failure
from kvlog_readers.messages import Message
from kvlog_readers.notes import DIED, Note
from kvlog_readers.options import ReaderOptions
from kvlog_readers.threads import KeyLocks, Slots
from kvlog_readers.window import Job, Window
from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError
from kvlog_store.records import Progress
from kvlog_store.scan import holes_among

_WAITING_BYTES = 64 * 1024 * 1024
"""What a subscription's waiting jobs may hold, for all lanes together."""


class JobDispatcher(Dispatcher):
    def __init__(
        self,
        lane: LaneConsumer,
        attempts: int,
        options: ReaderOptions,
        *,
        slots: Slots,
        keys: KeyLocks,
        pool: Executor,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(lane, attempts)
        self.running: dict[Call, Job] = {}
        self.failures: collections.deque[Failure] = collections.deque()
        """Their jobs wait for `pause` or `excuse`."""
        self.recovering = False
        self._options = options
        self._slots = slots
        self._keys = keys
        self._pool = pool
        self._wake = wake
        self._window = Window()
        self._unsaved: collections.deque[int] = collections.deque()
        self._unstarted: list[Call] = []
        self._finished: collections.deque[tuple[Call, BaseException | None]] = collections.deque()
        self._unlocked: collections.deque[Job] = collections.deque()
        self._executors: set[Executor] = set()
        self._rewrite_id: int | None = 0
        self._last_resume_at = 0.0
        self._share_bytes = _WAITING_BYTES // len(lane.source.lanes)

    @property
    def position(self) -> int:
        position = self.lane.position  # first, since `admit` moves it last
        return oldest.offset if (oldest := self._window.oldest) else position

    @property
    def has_events(self) -> bool:
        return bool(self._finished or self._unlocked or self.failures)

    def in_hand(self) -> int | None:
        oldest = self._window.oldest
        return oldest.offset if oldest and oldest.is_taken else super().in_hand()

    def has_tried(self, end: int) -> bool:
        """Whether each job before `end` that could run has returned."""
        if self.lane.position < end or self._window.has_ready:
            return self.position >= end
        return all(job.offset >= end for job in self.running.values())

    # Starting.

    def may_start(self) -> bool:
        window = self._window
        if (resume_at := window.next_resume_at) is not None and resume_at <= (now := steady()):
            if resume_at:
                self.forget_removed()
            window.resume(now)
        return window.has_ready or self._has_room()

    def _has_room(self) -> bool:
        lane, unsaved = self.lane, self._unsaved
        while unsaved and unsaved[0] < lane.saved.position:
            unsaved.popleft()
        return (
            len(unsaved) < lane.source.read_batch_size
            and self._window.waiting_bytes < self._share_bytes
        )

    def admit(self) -> bool:
        """Make a job of the lane's next message. False if there is none, or no room for it."""
        lane = self.lane
        if not self._has_room() or (messages := lane.peek(1)) is None:
            return False
        offset, message = lane.position, messages[0]
        key = message.key if self._options.order == "key" else None
        job = Job(offset, messages, key, _size_of(message), lane.missed(offset))
        if self._failed.offset == offset:
            job.attempts = self._failed
        job.served = tuple(reader for reader, done in self._ahead.items() if done > offset)
        self._window.add(job)
        self._unsaved.append(offset)
        lane.position = offset + 1
        return True

    def take(self, callbacks: Sequence[Callback]) -> bool:
        """Give the caller's slot to the oldest job that may run. False if there is none."""
        limit = self._options.max_attempts
        while job := self._window.take():
            if not (unserved := [each for each in callbacks if each not in job.served]):
                self._window.remove(job)
            elif limit and job.attempts and job.attempts.count >= limit:
                error = Exception(job.attempts.error or DIED)
                self.failures.append(Exhausted(unserved[0], job.messages, error))
            elif job.key is None or self._lock_key(job, job.key):
                self._prepare(job, unserved[0])
                return True
        return False

    def _lock_key(self, job: Job, key: bytes) -> bool:
        """The key may run in another lane, through `buckets` or `partition=`."""

        def on_free() -> None:
            self._unlocked.append(job)
            self._wake()

        if not (locked := self._keys.try_lock(key, on_free)):
            self._window.pause(job, math.inf)
        return locked

    def _prepare(self, job: Job, callback: Callback) -> None:
        call = Call(callback, self._fresh(job.messages[:]), self._decode, self._on_finished)
        self.running[call] = job
        self._unstarted.append(call)

    def start(self) -> None:
        """Start what was taken, with one trip to each executor."""
        calls: dict[Executor, list[Call]] = {}
        for call in self._unstarted:
            calls.setdefault(call.callback.executor or self._pool, []).append(call)
        self._unstarted = []
        self._executors.update(calls)
        for executor, its_calls in calls.items():
            executor.start(its_calls)

    # Finishing.

    def _on_finished(self, call: Call, error: BaseException | None) -> None:
        self._finished.append((call, error))
        self._wake()

    def collect(self, callbacks: Sequence[Callback], *, go_on: bool = True) -> None:
        """Deal with the calls that have ended. With `go_on`, their jobs go to the next reader."""
        while self._unlocked:
            if (waiting := self._unlocked.popleft()).offset in self._window.jobs:
                self._window.pause(waiting, 0.0)
        if not self.running:
            self._executors.clear()
        for executor in self._executors:
            executor.check()
        while self._finished:
            call, error = self._finished.popleft()
            if (job := self.running.pop(call, None)) is None:
                continue
            self._served.add(call.callback)
            if error is not None:
                self.failures.append(Failure(call.callback, job.messages, error))
            else:
                job.served += (call.callback,)
                following = next((each for each in callbacks if each not in job.served), None)
                if following is None:
                    self._window.remove(job)
                    self.delivered += 1
                elif go_on:
                    self._prepare(job, following)
                    continue
            if job.key is not None:
                self._keys.unlock(job.key)
            self._slots.release()
        self.start()

    def calls_only(self, callbacks: Sequence[Callback]) -> bool:
        return all(call.callback in callbacks for call in self.running)

    # Failures.

    def attempts_at(self, offset: int) -> Attempts:
        if (job := self._window.jobs.get(offset)) is None:
            return super().attempts_at(offset)
        job.attempts = job.attempts or Attempts(offset)
        return job.attempts

    def pause(self, offset: int, seconds: float) -> None:
        if (job := self._window.jobs.get(offset)) is None:
            super().pause(offset, seconds)
            return
        self._window.pause(job, steady() + seconds)
        self._last_resume_at = max(self._last_resume_at, job.resume_at)

    def has_pauses(self) -> bool:
        return self._last_resume_at > steady() or super().has_pauses()

    def is_waiting(self) -> bool:
        return self._window.oldest is not None or super().is_waiting()

    def pause_left(self) -> float:
        resume_at = self._window.next_resume_at
        return super().pause_left() if resume_at is None else resume_at - steady()

    def end_pauses(self) -> None:
        super().end_pauses()
        self._last_resume_at = 0.0
        for job in self._window.jobs.values():
            if steady() < job.resume_at < math.inf:
                self._window.pause(job, 0.0)

    def excuse(
        self, excused: Sequence[Callback], position: int, callbacks: Sequence[Callback]
    ) -> None:
        if (job := self._window.jobs.get(position)) is None:
            super().excuse(excused, position, callbacks)
            return
        job.served += tuple(excused)
        if all(callback in job.served for callback in callbacks):
            self._window.remove(job)
        else:
            self._window.pause(job, 0.0)

    def forget_removed(self) -> None:
        lane, window = self.lane, self._window
        if window.oldest is None:
            super().forget_removed()
            return
        info = lane.source.store.lane_info(lane.lane)
        if info.rewrite_id is not None and info.rewrite_id == self._rewrite_id:
            return
        holes: list[int] = []
        with contextlib.suppress(CorruptionError):  # the jobs in hand are whole
            holes = holes_among(lane.source.store, lane.lane, info, list(window.jobs))
        lane.seek(lane.position)
        self._rewrite_id = info.rewrite_id
        for job in (window.jobs[offset] for offset in holes):
            self.has_news = True
            if not job.is_taken:
                window.remove(job)
                continue
            self._rewrite_id = None  # it must go too, if it fails
            if job.attempts:
                job.attempts.error = None

    # Saving.

    def progress(self) -> Progress:
        position = self.lane.position  # first, as above
        if oldest := self._window.oldest:
            return self._progress_at(oldest.offset, oldest.missed, oldest.attempts)
        return self._progress_at(position, self.lane.missed(position), self._failed)

    def text_of(self, note: Note) -> str | None:
        return (attrs.evolve(note, recovering=True) if self.recovering else note).text()

    def finished_so_far(self, callbacks: Sequence[Callback]) -> Progress:
        return self.progress()

    def save_is_due(self) -> bool:
        """In a recovery the marker follows closely, so that a second death narrows the search."""
        if self.position == self.lane.saved.position:
            return False
        full = len(self._unsaved) >= self.lane.source.read_batch_size
        return self.recovering or (full and not self._has_room()) or super().save_is_due()


def _size_of(message: Message[Any]) -> int:
    headers = sum(len(name) + len(value or b"") for name, value in message.raw_headers)
    return len(message.content) + len(message.key or b"") + headers
