"""A lane's unfinished jobs, and which of them may run next. No I/O, threads or clocks.

A job is in one state at a time: *blocked* behind an older job of its key, *ready*, *taken* by the
caller, or *paused* after a failure. A finished job is forgotten at once.
"""

import collections
from typing import Any

import attrs
from sortedcontainers import SortedList

from kvlog_readers.callbacks import Callback
from kvlog_readers.dispatcher import Attempts
from kvlog_readers.messages import Batch


@attrs.define(eq=False)
class Job:
    offset: int
    messages: Batch[Any]
    """Its one message."""
    key: bytes | None
    """None if it need not wait for any other job."""
    size_bytes: int
    missed: int
    """How many of the lane's earlier messages were gone."""
    attempts: Attempts | None = None
    served: tuple[Callback, ...] = ()
    """The readers that are done with it."""
    is_taken: bool = False
    resume_at: float = 0.0


class Window:
    def __init__(self) -> None:
        self.jobs: collections.OrderedDict[int, Job] = collections.OrderedDict()
        self.oldest: Job | None = None
        """Other threads may read this."""
        self.waiting_bytes = 0
        """Of the jobs that are not taken."""
        self._by_key: dict[bytes, collections.deque[Job]] = {}
        self._ready: SortedList[int] = SortedList()
        self._paused: SortedList[tuple[float, int]] = SortedList()

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    @property
    def next_resume_at(self) -> float | None:
        return self._paused[0][0] if self._paused else None

    def add(self, job: Job) -> None:
        """Jobs are added in the order of their offsets."""
        self.jobs[job.offset] = job
        self.oldest = self.oldest or job
        self.waiting_bytes += job.size_bytes
        if job.key is not None:
            queue = self._by_key.setdefault(job.key, collections.deque())
            queue.append(job)
            if len(queue) > 1:
                return
        self._ready.add(job.offset)

    def take(self) -> Job | None:
        """The oldest ready job. The caller then pauses or removes it."""
        if not self._ready:
            return None
        job = self.jobs[self._ready.pop(0)]
        job.is_taken = True
        self.waiting_bytes -= job.size_bytes
        return job

    def pause(self, job: Job, until: float) -> None:
        """Put back a job that is taken, or change when a paused one resumes."""
        if job.is_taken:
            self.waiting_bytes += job.size_bytes
        self._paused.discard((job.resume_at, job.offset))
        job.is_taken, job.resume_at = False, until
        self._paused.add((until, job.offset))

    def resume(self, now: float) -> None:
        while self._paused and self._paused[0][0] <= now:
            self._ready.add(self._paused.pop(0)[1])

    def remove(self, job: Job) -> None:
        """In any state."""
        del self.jobs[job.offset]
        if job is self.oldest:
            self.oldest = next(iter(self.jobs.values()), None)
        if not job.is_taken:
            self.waiting_bytes -= job.size_bytes
            self._ready.discard(job.offset)
            self._paused.discard((job.resume_at, job.offset))
        if job.key is not None:
            queue = self._by_key[job.key]
            was_first = queue[0] is job
            queue.remove(job)
            if not queue:
                del self._by_key[job.key]
            elif was_first:
                self._ready.add(queue[0].offset)
