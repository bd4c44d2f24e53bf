"""One opening's lanes and journal: which way a write takes, and when it is synced or moved."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Protocol, TypeVarTuple

from kvlog_store.diagnostics import logger
from kvlog_store.errors import CorruptionError, KvlogError, StoreFullError
from kvlog_store.folder import layout, presence, reserve, tail
from kvlog_store.folder.journal import file as journal_file
from kvlog_store.folder.journal.append import Appender, size_of
from kvlog_store.folder.journal.checkpoint import Checkpointer
from kvlog_store.folder.journal.read import JournalReader
from kvlog_store.folder.journal.sync import Syncer
from kvlog_store.folder.lane_files import LaneFiles, PageFile
from kvlog_store.folder.live import HEAD, OPTION_CHANGES, RING_BYTES, START
from kvlog_store.folder.reader import LaneReader
from kvlog_store.folder.settings import Settings
from kvlog_store.folder.writer import LaneWriter
from kvlog_store.format.frames import Frame
from kvlog_store.format.holes import holes_in
from kvlog_store.format.journal import ENTRY_BYTES, HEADER_BYTES
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring, store_error
from kvlog_store.fs.locks import locked
from kvlog_store.protocol import AppendRequest
from kvlog_store.records import StoredOptions

LARGE_BYTES = 64 * 1024
"""More than this for one lane goes past the journal, so that it is written only once."""
LARGE_UNSYNCED_BYTES = 8 * 1024
"""The same without `durable`, where that also spares it a checkpoint's sync."""
_SMALL_AFTER_UNSYNCED = 64
"""To take entries again, that lane must be synced. So this many small commits go past it too."""
STEP_SECONDS = 0.008
"""A writer does about this much of a checkpoint in one call."""
_SHORT_WAIT = 0.02
_Arguments = TypeVarTuple("_Arguments")


class Owner(Protocol):
    def reload(self) -> StoredOptions:
        """Have the stored options adopted."""

    def rewind(self, lane: int, end: int) -> None:
        """Move back the markers that are past `end`."""


class Lanes:
    def __init__(
        self,
        journal: JournalReader,
        settings: Settings,
        timeout: float,
        owner: Owner,
    ) -> None:
        """`adopt` follows."""
        options = settings.options
        live = self.live = journal.live
        self.journal, self.path, self._timeout = journal, live.folder, timeout
        files = [LaneFiles(live.folder, lane, options.buckets) for lane in range(live.lanes)]
        self._owner = owner
        self.writers = [LaneWriter(each, live, options, self._rewind_to_end) for each in files]
        self.readers = [LaneReader(each, journal, self.try_recover) for each in files]
        self._appender = Appender(live, journal.own)
        self._syncer = Syncer(live, self._appender, timeout)
        self.checkpointer = Checkpointer(
            journal, self._appender, self._syncer, self.writers, timeout
        )
        self.locks = [self._appender.lock, self._syncer.lock, self.checkpointer.lock]
        self._run, self._put = self._appender.lock.run, self._appender.put
        self._opened = [False] * live.lanes
        """Whether this opening has seen that the lane's files are there."""
        self._small_ones = [0] * live.lanes
        self._synced = [0] * live.lanes
        self._unsized = list(range(live.lanes))
        self._written: set[int] = set()
        self._unwoken: set[int] = set()
        self._checkpoint_at = self._tidied_at = 0
        self._has_complained = self._met_full_disk = False
        self._uses_reserve = reserve.serves(settings.name)

    def options(self) -> StoredOptions:
        if self.live.word(OPTION_CHANGES) != self._changes:
            return self._owner.reload()
        return self._options

    def adopt(self, options: StoredOptions, changes: int) -> None:
        self._options = options
        self._durable = self._appender.durable = options.durable
        largest = LARGE_BYTES if options.durable else LARGE_UNSYNCED_BYTES
        self._largest = min(largest, journal_file.ring_bytes(options) // 4)
        for writer in self.writers:
            writer.options = options
        self._changes = -1 if changes % 2 else changes  # amid a change, look again each time

    def _rewind_to_end(self, lane: int, filed: int) -> None:
        self._owner.rewind(lane, self.checkpointer.end_of(lane, filed))

    # The checkpoint lock.

    def change(self, work: Callable[[*_Arguments], object], *arguments: *_Arguments) -> None:
        self.checkpointer.lock.run(self._timeout, work, *arguments)

    def try_change(self, work: Callable[[], object], timeout: float = 0) -> bool:
        return self.checkpointer.lock.try_run(timeout, work)

    def try_recover(self, lane: int) -> bool:
        recover = functools.partial(reserve.drawing, self.live.location, self.writers[lane].newest)
        return not self.live.read_only and self.try_change(recover)

    # Writing.

    def is_locked_here(self) -> bool:
        return bool(self._appender.lock.is_held_here() or self.checkpointer.lock.is_held_here())

    def put(self, lane: int, frame: Frame) -> int:
        position = -1
        self.options()
        is_small = len(frame.body) + ENTRY_BYTES <= self._largest
        if is_small and self._opened[lane] and not self._met_full_disk:
            try:
                position = self._run(self._timeout, self._put, lane, frame)
            except StoreFullError:
                self._met_full_disk = True
                raise
        if position < 0:
            offsets: list[int] = []
            self.write(AppendRequest(lane, [frame]), offsets)
            return offsets[0]
        self._entered(lane, position + frame.span)
        return position

    def write(self, request: AppendRequest, offsets: list[int]) -> None:
        self.options()
        write = functools.partial(self._write, request, offsets)
        try:
            if self._uses_reserve and request.decide:  # which sees what a failed try has left
                reserve.drawing(self.live.location, write)
                return
            if self._met_full_disk:
                reserve.refill(self.live.location)
                self._met_full_disk = False
            write()
        except OSError as error:
            raise store_error(error, self.path) from error
        except StoreFullError:
            self._met_full_disk = True
            raise

    def fits_journal(self, request: AppendRequest) -> bool:
        """Whether it is likely to need only the write lock."""
        return self._opened[request.lane] and size_of(request.frames) <= self._largest

    def _write(self, request: AppendRequest, offsets: list[int]) -> None:
        lane, frames = request.lane, request.frames
        is_small = size_of(frames) <= self._largest
        if request.expected_end is not None and any(map(holes_in, frames)):
            is_small = False  # they must be listed with their file
        if is_small and not self._opened[lane] and self.live.word(self.live.ends_at + lane):
            self._opened[lane] = self._is_as_known(lane)
        if is_small and self._opened[lane] and self._enter(request, offsets):
            return
        try:
            self.change(self._write_slowly, request, offsets, is_small)
        finally:
            self.live.wake_all()
        if offsets and (on_append := self.live.on_append):
            on_append(lane)

    def _enter(self, request: AppendRequest, offsets: list[int]) -> bool:
        if not self._run(self._timeout, self._appender.write, request, offsets):
            return False
        self._entered(request.lane, offsets[-1] + 1 if offsets else 0)
        return True

    def _write_slowly(self, request: AppendRequest, offsets: list[int], is_small: bool) -> None:
        lane, words = request.lane, self.live.words
        if is_small and (not self._small_ones[lane] or words[self.live.ends_at + lane]):
            self.checkpointer.open(lane)
            self._opened[lane] = True
            if words[HEAD] - words[START] >= words[RING_BYTES] // 2:
                with ignoring(CorruptionError):  # this lane may be sound, and have room
                    self.checkpointer.checkpoint()
            if self._enter(request, offsets):
                return
        unsynced = _SMALL_AFTER_UNSYNCED * (not self._durable)
        self._small_ones[lane] = max(0, self._small_ones[lane] - 1) if is_small else unsynced
        self.checkpointer.write(request, offsets, self._durable)
        self.live.saw(lane, offsets[-1] + 1 if offsets else 0)

    def _entered(self, lane: int, end: int) -> None:
        live = self.live
        live.saw(lane, end)
        self._written.add(lane)
        if not self._durable:
            live.wake_readers()
        if live.on_append is not None:
            self._unwoken.add(lane)
            if not self._durable:
                self._wake()
        if self._appender.mark >= self._checkpoint_at:
            self._checkpoint_if_half_full()

    def _checkpoint_if_half_full(self) -> None:
        words = self.live.words
        half = words[RING_BYTES] // 2
        if words[HEAD] - words[START] >= half:
            self._checkpoint_at = words[HEAD] + half // 4  # if it fails, or another is at it
            if self._try_checkpoint(STEP_SECONDS):
                self._checkpoint_at = words[HEAD] + half // 4 // self.live.lanes
        self._checkpoint_at = max(self._checkpoint_at, words[START] + half)

    def _try_checkpoint(self, seconds: float | None) -> bool:
        try:
            if self.checkpointer.lock.try_run(0, self.checkpointer.checkpoint, seconds):
                self._has_complained = False
                return True
        except KvlogError as error:
            if not self._has_complained:
                logger.warning("the journal keeps its messages for now: %s", error)
            self._has_complained = True
        return False

    def _wake(self) -> None:
        """A lane that is woken too early is woken again by the watcher."""
        lanes, self._unwoken = self._unwoken, set()
        if on_append := self.live.on_append:
            for lane in lanes.copy():
                on_append(lane)

    # Syncing.

    def unconfirmed(self) -> int:
        return self._appender.mark if self._durable else 0

    def confirm(self, mark: int | None) -> None:
        live = self.live
        if mark is None:
            head = 0 if live.read_only else live.word(HEAD)
            mark = head if head > live.confirmed() else 0
        if mark > live.synced():
            self._syncer.sync("commit", mark)
        if self._unwoken:
            self._wake()

    def sync_through(self, lane: int, position: int) -> None:
        live = self.live
        if position <= self._synced[lane]:
            return
        if live.read_only:
            self._sync_for_writers(lane)
            self._synced[lane] = position
            return
        self._syncer.sync("entries before a save", live.confirmed())
        if not live.words[live.ends_at + lane]:
            ends, file = self.readers[lane].newest()
            if file and file.state.synced.position < min(position, file.watermark.position):
                if not self.sync_unlocked(file, "lane before a save"):
                    self.change(self.writers[lane].sync)
            elif not file and ends.position and not self.try_change(self.writers[lane].sync):
                with disk.opened(os.path.join(self.path, layout.LANES)) as fd:
                    disk.sync(fd, "skipped lane, unlocked")
        self._synced[lane] = position

    def _sync_for_writers(self, lane: int) -> None:
        """A read-only medium refuses, and has nothing to sync."""
        if not self.options().durable:
            _, file = self.readers[lane].newest()
            for path in filter(None, (self.journal.path, file and file.path)):
                with ignoring(), disk.opened(path) as fd:
                    disk.sync(fd, "source of a copy")

    def sync_unlocked(self, file: PageFile, why: str) -> bool:
        """Callers take turns, so that each knows how the sync before its own has ended."""
        with (
            locked(layout.lock_file(self.path, "lane-sync"), self._timeout),
            contextlib.suppress(FileNotFoundError),  # retention has sealed it first
        ):
            return tail.sync_unlocked(file, why)
        return True

    # Upkeep.

    def size(self) -> int:
        live, size = self.live, 0
        for lane in self._unsized.copy():
            with contextlib.suppress(CorruptionError):  # that lane's own users are told
                if live.filed(lane) is None and not self.try_recover(lane):
                    size += self.readers[lane].info().bytes
                    continue
            self._unsized = list(other for other in self._unsized if other != lane)
        return (
            size
            + sum(live.words[live.sizes_at :][: live.lanes])
            + live.words[HEAD]
            - live.words[START]
        )

    def tidy(self) -> Callable[[], None] | None:
        live, words = self.live, self.live.words
        self.journal.forget()
        quiet, self._tidied_at = self._tidied_at == words[HEAD], words[HEAD]
        for lock in () if self._written else self.locks:
            lock.release(wait=False)
        used = words[HEAD] - words[START]
        moves = used > (0 if quiet else words[RING_BYTES] // 4)
        doubts = any(
            word and not word % 2 for word in words[live.filed_at : live.sizes_at].tolist()
        )
        if moves or doubts or self._written or words[HEAD] > live.confirmed():
            return functools.partial(self._settle, moves)
        return None

    def _settle(self, moves: bool) -> None:
        """Also finish what dead writers have left, and notice files that have gone."""
        live, written, self._written = self.live, self._written, set()
        if moves:
            self._try_checkpoint(None)
        with ignoring(CorruptionError):
            self.confirm(None)
        for lane, word in enumerate(live.words[live.filed_at : live.sizes_at].tolist()):
            if lane in written:
                self._opened[lane] = self._is_as_known(lane)
            elif word and not word % 2:
                with ignoring(CorruptionError):
                    self.try_recover(lane)
                    live.wake_all()

    def _is_as_known(self, lane: int) -> bool:
        filed = self.live.words[self.live.filed_at + lane] // 2
        with ignoring(CorruptionError):
            ends, file = self.readers[lane].files.newest()
            return (file.watermark if file else ends).position >= filed
        return False

    def resize(self) -> None:
        """Give the journal the size that suits the options, if it can be done now."""
        if self.live.words[RING_BYTES] != journal_file.ring_bytes(self._options):
            with ignoring(CorruptionError):
                self.change(self.checkpointer.empty, self._options)

    def finish(self) -> None:
        """Put on disk what this opening has written. The last one leaves the journal empty."""
        self._syncer.sync("entries at closing", self._appender.mark)
        for lane, writer in enumerate(self.writers):
            if writer.has_appended and not self.try_change(writer.sync, _SHORT_WAIT):
                self.sync_through(lane, 2**63)
        with ignoring(CorruptionError), presence.door(self.path, 10 * _SHORT_WAIT):
            self.live.leave()
            is_used = len(disk.read_at(self.journal.path, 1, HEADER_BYTES))
            if is_used and not presence.is_anyone_present(self.path):
                self.change(self.checkpointer.empty, self._options)
            for writer in self.writers:
                if writer.has_appended:
                    self.try_change(functools.partial(writer.save_state, "state at closing"))
                continue  # for signals: see threads.py
