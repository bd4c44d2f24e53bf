"""Lets a thread sleep on a log's `live` file until a writer wakes it, and finds what has grown."""

import os
import time
from typing import Any

from kvlog_store.folder import live as words
from kvlog_store.folder.journal.read import JournalReader
from kvlog_store.fs import syscalls

CHECK_SECONDS = 1.0
_COMMITS, _SHOWN, _BUSY_SECONDS = words.COMMITS, words.SHOWN, words.BUSY_SECONDS
_CROWDED_RATE = 3000.0
"""Past so many commits a second, from several writers, it lets the next ones gather for a moment.
Waking for each sync would take more of the processor from the writers than it spares in waiting."""
_GATHER_SECONDS, _LONGEST_GATHER_SECONDS = 0.001, 0.002
_RATE_SECONDS = 0.005


class Ends:
    def __init__(self, journal: JournalReader) -> None:
        self.live, self.journal = journal.live, journal
        self._words = b""
        self._commits, self._shown, self._entries = self.live.word(_COMMITS), 0, 0
        self._nap = self._rate = self._looked_at = 0.0
        self._check_at = syscalls.seconds() + CHECK_SECONDS
        self._seen = journal.ends()

    def check(self) -> None:
        if self.live.is_replaced() or self.live.read_only:
            self._words = b""  # its ends may have changed, though its words have not

    def grown(self) -> dict[int, int]:
        """The lanes that have, since the last call, each with its end."""
        commits, shown, grown = self.live.word(_COMMITS), self.live.word(_SHOWN), {}
        is_busy = shown > 0 and (commits != self._commits or shown != self._shown)
        self._commits, self._shown, self._nap = commits, shown, _BUSY_SECONDS * is_busy
        if (state := self.live.words.tobytes()) != self._words:
            self._words, seen, now = state, self._seen, syscalls.seconds()
            ends = self._seen = self.journal.ends()
            for lane in range(len(ends)):
                if ends[lane] != seen[lane]:
                    grown[lane] = ends[lane]
            entries = self.journal.entries - self._entries
            share = (now - self._looked_at) / _RATE_SECONDS
            self._rate = (self._rate + entries / _RATE_SECONDS) / (1 + share)
            if entries > 1 and self._rate > _CROWDED_RATE and not shown:
                self._nap = min(
                    _GATHER_SECONDS * self._rate / _CROWDED_RATE, _LONGEST_GATHER_SECONDS
                )
            self._entries, self._looked_at = self.journal.entries, now
        return grown

    def sleep(self, timeout: float) -> None:
        """Until a commit after the last call of `grown`."""
        if (now := syscalls.seconds()) >= self._check_at:
            self._check_at = now + CHECK_SECONDS
            self.check()
        elif self._nap:
            time.sleep(min(timeout, self._nap))
        else:
            self.live.futex().wait(self._commits, min(timeout, self._check_at - now))


class FutexListener:
    def __init__(self, log: Any) -> None:
        """It follows the `FolderLog` to another journal when that gains lanes."""
        self._log, self._ends = log, Ends(log.lanes.journal)
        self._is_woken = self._is_sleeping = False

    def wait(self, timeout: float) -> dict[int, int]:
        if self._log.live is not self._ends.live:
            self._ends = Ends(self._log.lanes.journal)
            return dict.fromkeys(range(self._ends.live.lanes), -1)
        self._is_sleeping = True
        if timeout > 0 and not self._is_woken:
            self._ends.sleep(timeout)
        self._is_woken = self._is_sleeping = False
        return self._ends.grown()

    def wake(self) -> None:
        self._is_woken = True
        if self._is_sleeping and self._ends.live.pid == os.getpid():
            self._ends.live.wake_all()

    def close(self) -> None:
        """It holds nothing."""
