"""Syncs the journal once for everyone who waits."""

import os

from kvlog_store.folder import layout
from kvlog_store.folder.journal.append import Appender, check_present
from kvlog_store.folder.journal.crowd import Crowd
from kvlog_store.folder.live import COMMITS, HEAD, RESYNCING, SYNCED, SYNCING, Live
from kvlog_store.folder.log_lock import LogLock
from kvlog_store.fs import disk, syscalls

PATIENCE_SECONDS = 0.5
"""How long one sync may take before its process counts as paused, and others do without it."""
_LOOK_SECONDS = 0.002
_NOW = 2**63 - 1


class Syncer:
    def __init__(self, live: Live, appender: Appender, timeout: float) -> None:
        self.lock = LogLock(live, "sync")
        self._live, self._crowd = live, Crowd(live)
        self._path = os.fsencode(layout.journal(live.folder))
        self._appender = appender
        self._timeout = timeout
        self._stalled_at = -1
        """`SYNCED`, when the lock's holder was last taken for paused."""

    def sync(self, why: str, mark: int = _NOW) -> None:
        """Wait until the entries before `mark` are on disk, or else all that is written now."""
        live = self._live
        give_up_at, before, synced = 0.0, -1, -1
        while True:
            commits = live.word(COMMITS)
            if live.synced() >= mark:
                return
            is_free = not live.word(SYNCING) or commits == before  # whoever set that may have died
            if is_free and mark != _NOW and (pause := self._crowd.pause(_LOOK_SECONDS)):
                live.futex().wait(commits, pause)
                continue
            if is_free and self.lock.try_run(0, self._sync, why, mark):
                break
            if live.word(SYNCED) != synced:
                synced, give_up_at = live.word(SYNCED), syscalls.seconds() + PATIENCE_SECONDS
            is_overdue = syscalls.seconds() >= give_up_at or synced == self._stalled_at
            if is_overdue or self.lock.is_held_here():
                self._stalled_at = synced
                self._resync()
                break
            live.futex().wait(commits, _LOOK_SECONDS)
            before = commits
        live.wake_all()

    def _sync(self, why: str, mark: int) -> None:
        live = self._live
        self._stalled_at = -1
        if live.synced() >= mark:
            return
        sound, head = not (live.word(SYNCING) or live.word(RESYNCING)), live.word(HEAD)
        live.store(SYNCING, 1)
        self._crowd.before_sync()
        if sound:
            disk.sync(self.lock.journal, why)
            check_present(live, self._path)
        if not sound or live.word(RESYNCING):  # another's failure may have cost us pages
            self._resync()
        self._crowd.after_sync()
        live.store(SYNCED, head)
        live.store(SYNCING, 0)

    def _resync(self) -> None:
        self._appender.lock.run(self._timeout, self._appender.resync, "entries again")
