"""Changes a lane, under its lock: appends, new files, recovery and removal.

Rules:

- A file is synced and sealed before its successor exists.
- A new file has its name on disk, and is in the `lanes` table, before it takes a frame.
- The table gives up a file before the file is removed.
- After a power cut, markers are moved back to the lane's end before the lane is used.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Callable, Iterator

import attrs
import msgspec

from kvlog_store.errors import CorruptionError, KvlogError, StoreBusyError, StoreError
from kvlog_store.folder import layout
from kvlog_store.folder.lane_files import Ends, LaneFiles, PageFile, ends_after
from kvlog_store.folder.live import GENERATION, Live
from kvlog_store.folder.tail import Tail, create_file
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import SYNCING, UNSURE_AT, Header
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.fs.faults import store_error
from kvlog_store.fs.locks import FileLock, locked
from kvlog_store.records import AppendRequest, AppendResult, StoredOptions

MAX_FILE_BYTES = 256 * 1024 * 1024
_LOCK_NOW = fcntl.LOCK_EX | fcntl.LOCK_NB
_SHORT_WAIT = 0.02


def file_limit_pages(options: StoredOptions) -> int:
    """A file whose last page has this number takes no further append."""
    share = MAX_FILE_BYTES if options.max_bytes is None else options.max_bytes // options.lanes // 8
    return max(2, min(share, MAX_FILE_BYTES) // PAGE_BYTES - 2)


class LaneWriter:
    def __init__(
        self, files: LaneFiles, live: Live, timeout: float, rewind: Callable[[int, int], None]
    ) -> None:
        """`rewind(lane, end)` moves back the markers that are past `end`."""
        self._files = files
        self._live = live
        self._timeout = timeout
        self._rewind = rewind
        self._size_at = live.sizes_at + files.lane
        self._mutex = threading.Lock()
        self._lock: FileLock | None = None
        self._tail: Tail | None = None
        self._appends = False

    def append(self, request: AppendRequest, options: StoredOptions, limit: int) -> AppendResult:
        result = AppendResult([])
        try:
            # This repeats `_locked`, which would add a fifth to the cost of a small append.
            with self._mutex:
                lock = self._lock or self._open_lock()
                try:
                    try:
                        fcntl.flock(lock.fd, _LOCK_NOW)
                    except BlockingIOError:
                        lock.lock(self._timeout)
                    self._appends = True
                    self._append(request, options, limit, result.offsets)
                except OSError as error:
                    raise store_error(error, self._files.path) from error
                finally:
                    fcntl.flock(lock.fd, fcntl.LOCK_UN)
        except KvlogError as error:
            result.error = error
        return result

    def _append(
        self, request: AppendRequest, options: StoredOptions, limit: int, offsets: list[int]
    ) -> None:
        frames, expected_end = request.frames, request.expected_end
        tail = self._catch_up()
        if expected_end is not None and expected_end != (end := self._end(tail)):
            raise StoreError(f"{self._files.path} ends at {end}, not at {expected_end}")
        while frames:
            timestamp_us = frames[0].timestamp_us
            if (
                tail is None
                or tail.sealed
                or tail.watermark.page >= limit
                or timestamp_us >= tail.header.slice_end_us
            ):
                tail = self._roll(tail, timestamp_us, options)
            count = 1
            while count < len(frames) and frames[count].timestamp_us < tail.header.slice_end_us:
                count += 1
            page, position = tail.watermark.page, tail.watermark.position
            stored = frames[:count]
            tail.append(stored, options.durable)
            for frame in stored:
                offsets.append(position)
                position += frame.span
            if tail.watermark.page != page:
                self._live.words[self._size_at] += (tail.watermark.page - page) * PAGE_BYTES
            self._live.announce(self._files.lane, tail.watermark.position)
            frames = frames[count:]

    def skip_to(self, position: int, options: StoredOptions, limit: int) -> None:
        with self._locked(self._timeout):
            tail = self._catch_up()
            end = self._end(tail)
            if position <= end:
                return
            if tail is None:
                ends = self._files.ends()
                self._files.save_ends(msgspec.structs.replace(ends, position=position))
                return
            self._appends = True
            gap = Frame(position - end, tail.watermark.newest_us, b"")
            # Durably, or a power cut could leave it in the list and give its place to messages.
            request = AppendRequest(self._files.lane, [gap])
            self._append(request, attrs.evolve(options, durable=True), limit, [])
            self._files.save_gaps((*self._files.gaps(), (end, position)))

    def recover(self) -> None:
        with self._locked(self._timeout):
            self._catch_up()

    def sync(self, file: PageFile) -> None:
        """Put on disk what `file` held, and advance its mark. Writers go on in the meantime."""
        try:
            self._sync_in_turn(file.path)
        except FileNotFoundError:
            return  # retention sealed it first
        # A writer's failed sync makes this one worthless, until the file is recovered.
        _, newest = self._files.newest()
        activities = (file.activity, newest and newest.activity)
        doubtful = file.state.synced != file.watermark and SYNCING in activities
        try:
            with self._locked(self._timeout if doubtful else 0):
                tail = self._catch_up()
                if tail and tail.path == file.path:
                    tail.mark_synced(file.watermark)
        except StoreBusyError:
            if doubtful:
                raise

    def _sync_in_turn(self, path: str) -> None:
        """Callers take turns, so that each knows how the sync before its own has ended."""
        with locked(path, self._timeout), disk.opened(path, os.O_RDWR) as fd:
            if disk.pread(fd, 1, UNSURE_AT) == b"\0":
                disk.write_all(fd, b"\1", UNSURE_AT)
                disk.sync(fd)
            else:
                with self._locked(self._timeout):
                    if (tail := self._catch_up()) and tail.path == path:
                        tail.distrust()
                        self._catch_up()
            disk.write_all(fd, b"\0", UNSURE_AT)

    def sync_ends(self) -> None:
        """Write the lane's row again: whoever wrote it may have failed to sync it."""
        with self._locked(self._timeout):
            self._files.save_ends(self._files.ends())

    def drop_before(self, position: int) -> None:
        with self._locked(self._timeout):
            tail = self._catch_up()
            ends = kept = self._files.ends()
            for number in range(ends.oldest, ends.newest + 1):
                file = self._files.look(number)
                if file.watermark.position > position:
                    break
                if tail and number == ends.newest:
                    tail.seal()
                    self._close_tail()
                after = ends_after(file.header, file.watermark)
                kept = msgspec.structs.replace(after, newest=ends.newest)
            if kept == ends:
                return
            self._files.save_ends(kept)
            self._measure()
            for entry in disk.listdir(self._files.path):  # also what an earlier crash left
                found = layout.page_file_number(entry)
                if found is not None and found < kept.oldest:
                    disk.unlink(self._files.file_path(found))

    def correct_size(self) -> None:
        """Set the lane's size hint, unless a writer is at work and keeps it anyway."""
        with contextlib.suppress(StoreBusyError), self._locked(_SHORT_WAIT):
            self._measure()

    def release_sealed(self) -> None:
        if self._tail and self._mutex.acquire(blocking=False):
            try:
                if self._tail and self._tail.peek().sealed:
                    self._close_tail()
            finally:
                self._mutex.release()

    def close(self) -> None:
        try:
            if self._tail and self._appends:
                _, file = self._files.newest()
                if file and file.state.synced != file.watermark:
                    self.sync(file)
                with contextlib.suppress(StoreBusyError), self._locked(_SHORT_WAIT):
                    if tail := self._catch_up():
                        tail.trim()
                _, file = self._files.newest()
                if file:
                    self.sync(file)  # this time for the mark itself
        finally:
            with self._mutex:
                self.abandon()

    def abandon(self) -> None:
        self._close_tail()
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    @contextlib.contextmanager
    def _locked(self, timeout: float) -> Iterator[None]:
        if not self._mutex.acquire(timeout=timeout):
            raise StoreBusyError(f"{self._files.path} stayed locked for {timeout:g} s")
        try:
            lock = self._lock or self._open_lock()
            try:
                lock.lock(timeout)
                yield
            finally:
                fcntl.flock(lock.fd, fcntl.LOCK_UN)
                if not self._appends:
                    self.abandon()  # a reader of many lanes needs no descriptors for them
        finally:
            self._mutex.release()

    def _open_lock(self) -> FileLock:
        try:
            self._lock = FileLock(self._files.path)
        except FileNotFoundError:
            raise CorruptionError("the lane's folder is missing", self._files.path) from None
        except OSError as error:
            raise store_error(error, self._files.path) from error
        return self._lock

    def _close_tail(self) -> None:
        tail, self._tail = self._tail, None
        if tail:
            tail.close()

    def _end(self, tail: Tail | None) -> int:
        return tail.watermark.position if tail else self._files.ends().position

    def _measure(self) -> None:
        ends, file = self._files.newest()
        total = file.header.bytes_before + file.watermark.file_bytes if file else ends.bytes_before
        self._live.words[self._size_at] = total - ends.bytes_before

    def _catch_up(self) -> Tail | None:
        """The lane's newest file, recovered if need be, or None if it has no file."""
        tail = self._tail
        if tail and (tail.is_current() or tail.refresh()) and not tail.sealed:
            return tail
        self._close_tail()
        ends, file = self._files.newest()
        if file is None:
            return None
        if file.header.number != ends.newest:
            disk.sync_folder(self._files.path)
            self._files.save_ends(msgspec.structs.replace(ends, newest=file.header.number))
        tail = self._tail = Tail(file, self._live.words[GENERATION])
        if not tail.refresh():
            known, watermark = tail.survey()
            if not self._live.vouches_for(file.state.generation):
                self._rewind(self._files.lane, watermark.position)
            tail.recover(known, watermark)
            self._measure()
            self._live.announce(self._files.lane, watermark.position)
        return tail

    def _roll(self, tail: Tail | None, timestamp_us: int, options: StoredOptions) -> Tail:
        ends = self._files.ends()
        before: Ends = ends
        if tail:
            tail.seal()
            sealed = self._files.look(tail.header.number)
            before = ends_after(sealed.header, sealed.watermark)
        self._close_tail()
        slice_us = round(options.timeslice * 1e6)
        header = Header(
            self._files.lane,
            before.oldest,
            (timestamp_us // slice_us + 1) * slice_us,
            before.position,
            before.newest_us,
            before.disorder_us,
            before.bytes_before,
        )
        if not tail or header.number % 64 == 0:  # seldom: a listing grows with the lane
            disk.remove_temporaries(self._files.path)
        create_file(self._files.file_path(header.number), header, self._live.words[GENERATION])
        self._files.save_ends(msgspec.structs.replace(ends, newest=header.number))
        self._measure()
        successor = self._catch_up()
        if successor is None:
            raise CorruptionError("the file is missing", self._files.file_path(header.number), 0)
        return successor
