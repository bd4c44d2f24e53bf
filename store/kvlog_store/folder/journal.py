"""Makes a commit durable with one sync, which its lanes and other processes' commits share.

A commit writes its frames to their lanes without a sync, and then once more as one entry here.
Whoever comes first syncs the journal for all entries so far, and the others wait for that.

Rules:

- The lanes have every frame before the journal does. So the journal is only read after a power cut
  or a failed write-back, and syncing the lanes always does as well as syncing the journal. That is
  the answer to a journal that is full, cannot be written, or is held by a stopped process.
- Frames get an entry only if those before them in their lane are synced or have one.
- Readers see them only once one of the two is synced.
- A *round* of entries ends with a checkpoint, which syncs every lane that it names. Only then is it
  overwritten or removed.
- After a sync that failed, or whose caller died, that file is never synced again.
- Locks are taken in this order: the journal's write lock, a lane's lock, the journal's sync lock.
"""

import contextlib
import os
from collections.abc import Callable, Sequence

from kvlog_store.clock import steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, StoreBusyError, StoreError
from kvlog_store.folder import layout
from kvlog_store.folder.journal_reader import (
    END,
    FILLED,
    MAX_JOURNAL_BYTES,
    SALT,
    SYNC_STATE,
    SYNCED,
    JournalReader,
)
from kvlog_store.folder.live import Live
from kvlog_store.folder.write_lock import WriteLock
from kvlog_store.folder.writer import Entry, LaneWriter
from kvlog_store.format import journal
from kvlog_store.format.journal import HEADER_BYTES, Run
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.protocol import AppendRequest, AppendResult
from kvlog_store.records import StoredOptions

LARGE_BYTES = 64 * 1024
"""More than this for one lane goes past the journal, so that it is written only once."""
BYTES_A_LANE = 256 * 1024
_LEAST_BYTES = 1024 * 1024
_SHARE_OF_MAX_BYTES = 16
_FILL_BYTES = 256 * 1024
_FRAME_OVERHEAD_BYTES = 64
_PATIENCE_SECONDS = 0.25
"""How long another process may hold one of the journal's locks before this one does without."""
_LOOK_SECONDS = 0.002
_RETRY_SECONDS = 1.0
_IDLE, _SYNCING, _FAILED = 0, 1, 2


def capacity_bytes(options: StoredOptions) -> int:
    """A checkpoint takes a sync for each lane, so with more lanes it must come less often."""
    capacity = min(max(_LEAST_BYTES, options.lanes * BYTES_A_LANE), MAX_JOURNAL_BYTES)
    if options.max_bytes is not None:
        capacity = min(capacity, options.max_bytes // _SHARE_OF_MAX_BYTES)
    return capacity if options.durable else 0


class _OpenJournal:
    """The file of one round. The next round may have another."""

    def __init__(self, path: str, salt: int, flags: int = 0) -> None:
        self.salt = salt
        self.fd = disk.open_file(path, os.O_RDWR | flags)
        self._path = path

    def reopen(self) -> bool:
        return self.fd >= 0 and disk.is_at(self._path, disk.identity(self.fd))

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            disk.close(fd)

    close_descriptor = close


class _Commit(Entry):
    __slots__ = ("entered", "requests", "results", "size")

    def __init__(self) -> None:
        Entry.__init__(self)
        self.requests: list[AppendRequest] = []
        self.size = 0
        self.results: dict[int, AppendResult] = {}
        self.entered = False


class Journal:
    def __init__(
        self,
        reader: JournalReader,
        live: Live,
        writers: Sequence[LaneWriter],
        keeping: set[WriteLock],
        timeout: float,
    ) -> None:
        self.capacity = 0
        """Without any, the journal takes no entries."""
        self.path = reader.path
        self._folder = os.path.dirname(self.path)
        self._reader = reader
        self._live = live
        self._at = live.journal_at
        self._writers = writers
        self._timeout = timeout
        # The journal's own file comes and goes, so two that stay carry its locks.
        self._write_lock = WriteLock(os.path.join(self._folder, layout.LIVE), live, keeping, "file")
        self._sync_lock = WriteLock(os.path.join(self._folder, layout.LANES), live, keeping, "file")
        self._patience = self._write_patience = self._sync_patience = min(
            timeout, _PATIENCE_SECONDS
        )
        self._retry_at = 0.0
        self.locks = [self._write_lock, self._sync_lock]

    def commit(self, requests: Sequence[AppendRequest]) -> dict[int, AppendResult]:
        """Store the requests that it can, and return their results by lane."""
        commit = _Commit()
        for request in requests:
            size = 0
            for frame in request.frames:
                size += len(frame.body) + _FRAME_OVERHEAD_BYTES
            fits = 0 < size <= LARGE_BYTES and commit.size + size <= self.capacity // 2
            if fits and request.expected_end is None:
                commit.requests.append(request)
                commit.size += size
        if not commit.requests or (self._retry_at and steady() < self._retry_at):
            return {}
        # Deciding takes long, and would hold up the writers of other lanes.
        hurried = len(requests) == 1 and requests[0].decide
        try:
            self._write_lock.run_with(
                self._write, commit, None, None, 0 if hurried else self._write_patience, True
            )
        except KvlogError:
            if not (hurried or commit.results):
                self._write_patience = 0
        if commit.ends and not (commit.entered and self._wait_for_sync(commit.ends)):
            for lane in commit.ends:
                if error := self._writers[lane].append(AppendRequest(lane, [])).error:
                    commit.results[lane] = AppendResult([], error)
        return commit.results

    def _write(self, commit: _Commit, _b: None, _c: None) -> None:
        words, hints, at = self._live.words, self._live.hints, self._at
        self._write_patience, self._retry_at = self._patience, 0.0
        try:
            full = words[at + END] + commit.size > self.capacity
            if full or not words[at + SALT] or words[at + SYNC_STATE] == _FAILED:
                self._checkpoint(self._start_round, self._patience)
            for request in commit.requests:
                writer = self._writers[request.lane]
                commit.results[request.lane] = writer.append(request, commit)
            if commit.runs:
                self._append_entry(commit.runs)
                for lane, end in commit.ends.items():  # after the entry is safe from the next one
                    hints[self._live.entered_at + lane] = end
                commit.entered = True
        except (KvlogError, OSError):
            self._retry_at = steady() + _RETRY_SECONDS
            raise

    def _append_entry(self, runs: list[Run]) -> None:
        words, hints, at = self._live.words, self._live.hints, self._at
        salt, offset = words[at + SALT], words[at + END]
        data = journal.encode_entry(salt, offset, words[at + SYNCED], runs)
        end = offset + len(data)
        if end > words[at + FILLED]:
            # Zeros ahead: a sync that leaves the size alone skips the file system's own journal.
            ahead = min(end + min(end, _FILL_BYTES) + PAGE_BYTES, self.capacity)
            data = data.ljust(ahead - ahead % PAGE_BYTES - offset, b"\0")
            hints[at + FILLED] = offset + len(data)
        disk.write_all(self._file(self._write_lock, salt), data, offset)
        hints[at + END] = end

    def _file(self, lock: WriteLock, salt: int) -> int:
        file: _OpenJournal | None = lock.file
        if file is None or file.salt != salt:
            lock.close_file()
            file = lock.file = _OpenJournal(self.path, salt)
        return file.fd

    # Syncing.

    def _wait_for_sync(self, ends: dict[int, int]) -> bool:
        """False if the lanes must be synced instead."""
        live, state_at = self._live, self._at + SYNC_STATE
        words, give_up_at, before = live.words, 0.0, -1
        while True:
            commits = words[live.commits_at]
            if self._is_confirmed(ends):
                break
            if (state := words[state_at]) == _FAILED:
                return False
            try:
                if state == _IDLE or commits == before:  # its caller may have died
                    self._sync_lock.run_with(self._sync, ends, None, None, 0, True)
                    live.wake_all()
                    if self._is_confirmed(ends):
                        break
                    return False  # the log was restored in the meantime
            except StoreBusyError:
                pass
            except (KvlogError, OSError):
                return False
            give_up_at = give_up_at or steady() + self._sync_patience
            if steady() >= give_up_at:
                self._sync_patience = 0
                return False
            live.futex().wait(commits, _LOOK_SECONDS)
            before = commits
        self._sync_patience = self._patience
        for lane, end in ends.items():
            live.saw(lane, end)
            if on_append := live.on_append:
                on_append(lane, end)
        return True

    def _is_confirmed(self, ends: dict[int, int]) -> bool:
        for lane, end in ends.items():  # noqa: SIM110 - a generator cannot be compiled here
            if self._live.confirmed(lane) < end:
                return False
        return True

    def _sync(self, ends: dict[int, int], _b: None, _c: None) -> None:
        """Raises `StoreError` if it cannot."""
        live, at = self._live, self._at
        words, hints = live.words, live.hints
        if self._is_confirmed(ends):
            return
        end, entered = words[at + END], words[live.entered_at :].tolist()
        if words[at + SYNC_STATE] != _IDLE or not words[at + SALT]:
            hints[at + SYNC_STATE] = _FAILED
            raise StoreError(f"a sync of {self.path} did not finish")
        fd = self._file(self._sync_lock, words[at + SALT])
        hints[at + SYNC_STATE] = _SYNCING
        try:
            disk.sync(fd)
        except OSError as error:
            hints[at + SYNC_STATE] = _FAILED
            logger.warning("cannot sync %s, so the lanes are synced instead: %s", self.path, error)
            raise StoreError(f"cannot sync {self.path}") from error
        for index, lane_end in enumerate(entered, live.journaled_at):
            if lane_end > words[index]:
                hints[index] = lane_end
        hints[at + SYNCED] = end
        hints[at + SYNC_STATE] = _IDLE

    # Checkpoints.

    def remove(self, *, surely: bool) -> None:
        """Sync the lanes, and remove the file. Unless `surely`, a power cut may bring it back, and
        it stays if another process is busy with it or a lane is in trouble."""
        timeout = self._timeout if surely else self._patience
        try:
            if disk.exists(self.path):
                self._write_lock.run(lambda: self._checkpoint(self._unlink, timeout), timeout)
        except (KvlogError, OSError):
            if surely:
                raise
        if surely:
            disk.sync_folder(self._folder)

    def _checkpoint(self, then: Callable[[], None], timeout: float) -> None:
        """The caller holds the write lock."""
        live = self._live
        if live.words[self._at + SALT]:
            lanes = [lane for lane, end in enumerate(live.words[live.entered_at :]) if end]
        else:
            lanes = sorted(self._reader.contents().frames.keys() & range(live.lanes))
        for lane in lanes:
            self._writers[lane].sync_in_lock(timeout)
        self._sync_lock.run(then, timeout)
        self._reader.forget()
        live.wake_all()

    def _unlink(self) -> None:
        self._end_round()
        self._write_lock.close_file()
        with contextlib.suppress(FileNotFoundError):
            disk.unlink(self.path)

    def _end_round(self) -> None:
        live = self._live
        live.hints[self._at + SALT] = 0
        for index in range(live.entered_at, len(live.words)):
            if live.words[index]:
                live.hints[index] = 0

    def _start_round(self) -> None:
        words, hints, at = self._live.words, self._live.hints, self._at
        sound = words[at + SALT] and words[at + SYNC_STATE] == _IDLE
        reuse = sound and words[at + FILLED] <= 2 * self.capacity and disk.exists(self.path)
        salt = int.from_bytes(os.urandom(8)) // 2 + 1
        if reuse:
            self._end_round()
        else:
            self._unlink()
            hints[at + FILLED] = HEADER_BYTES
        with contextlib.closing(_OpenJournal(self.path, salt, os.O_CREAT)) as file:
            disk.write_all(file.fd, journal.encode_header(salt), 0)
            disk.sync(file.fd)
        if not reuse:
            disk.sync_folder(self._folder)
        hints[at + END] = hints[at + SYNCED] = HEADER_BYTES
        hints[at + SYNC_STATE] = _IDLE
        hints[at + SALT] = salt
