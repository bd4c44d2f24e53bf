"""Changes a lane, under its lock: appends, new files, recovery and removal.

Rules:

- A file is synced and sealed before its successor exists.
- A new file has its name on disk, and is in the `lanes` table, before it takes a frame.
- Frames that wait for the journal's sync are synced here before anything is decided by them.
- The table gives up a file before the file is removed.
- After a power cut or a restore, markers are moved back to the lane's end before the lane is used.
"""

import contextlib
import os
from collections.abc import Callable, Sequence

import msgspec

from kvlog_store.errors import CorruptionError, KvlogError, StoreBusyError, unexpected_end
from kvlog_store.folder import reserve
from kvlog_store.folder.holes import SparseFile
from kvlog_store.folder.journal_reader import JournalReader, continuing
from kvlog_store.folder.lane_files import (
    NOT_SEALED,
    Ends,
    LaneFiles,
    PageFile,
    ends_after,
    lane_bytes,
)
from kvlog_store.folder.live import GENERATION, Live
from kvlog_store.folder.rewriter import settle
from kvlog_store.folder.tail import Tail, create_file
from kvlog_store.folder.write_lock import WriteLock
from kvlog_store.format.frames import Frame
from kvlog_store.format.holes import holes_in
from kvlog_store.format.journal import Run
from kvlog_store.format.metadata import SYNCING, UNSURE_AT, Header
from kvlog_store.format.pages import MAPPED_BYTES, PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.fs.locks import locked
from kvlog_store.protocol import AppendRequest, AppendResult
from kvlog_store.records import StoredOptions

MAX_FILE_BYTES = 256 * 1024 * 1024
_SHORT_WAIT = 0.02
_SMALL_FILE_PAGES = 16
"""With a `ttl`, a larger file ends with its step. A smaller one is cheap to cut instead."""


def file_limit_pages(options: StoredOptions) -> int:
    """A file whose last page has this number takes no further append."""
    share = MAX_FILE_BYTES if options.max_bytes is None else options.max_bytes // options.lanes // 8
    return max(2, min(share, MAX_FILE_BYTES) // PAGE_BYTES - 2)


def _split(frames: Sequence[Frame], slice_end_us: int) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """The leading frames that lie in a timeslice, as the first does, and the rest."""
    count = 1
    while count < len(frames) and frames[count].timestamp_us < slice_end_us:
        count += 1
    return frames[:count], frames[count:]


class Entry:
    """What the journal must store for one commit."""

    __slots__ = ("ends", "runs")

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.ends: dict[int, int] = {}
        """By lane, where its runs end."""


class LaneWriter:
    def __init__(
        self,
        files: LaneFiles,
        live: Live,
        lock: WriteLock,
        journal: JournalReader,
        timeout: float,
        rewind: Callable[[int, int], None],
    ) -> None:
        """`rewind(lane, end)` moves back the markers that are past `end`. `set_options` follows."""
        self._files = files
        self._live = live
        self._lock = lock
        self._journal = journal
        self._timeout = timeout
        self._rewind = rewind
        self._size_at = live.sizes_at + files.lane
        self._appended = False

    def set_options(self, options: StoredOptions) -> None:
        self._options, self._limit = options, file_limit_pages(options)
        self._step_us = options.ttl_step_us

    def append(self, request: AppendRequest, entry: Entry | None = None) -> AppendResult:
        """The frames that it adds to `entry` are neither synced nor shown to readers."""
        result = AppendResult([])
        try:
            self._lock.run_with(self._append, request, result.offsets, entry, self._timeout, True)
        except KvlogError as error:
            result.error = error
        if entry is None or request.lane not in entry.ends:
            self._live.wake_readers()
        return result

    def _append(
        self, request: AppendRequest, offsets: list[int], entry: Entry | None, durable: bool = False
    ) -> None:
        frames, live, lane = request.frames, self._live, request.lane
        tail: Tail | None = self._lock.file
        if tail is None or tail.sealed or not tail.is_current():
            tail = self._catch_up()
        sparse = False
        decides = request.decide or request.expected_end is not None or not frames
        if decides and tail and live.confirmed(lane) < self._end(tail):
            self._sync_tail(tail)
        if request.decide:
            frames = request.decide(self._end(tail), 0)
        elif request.expected_end is not None:
            if request.expected_end != (end := self._end(tail)):
                raise unexpected_end(self._files.path, end, request.expected_end)
            sparse = any(map(holes_in, frames))
            durable |= sparse  # or a power cut could leave the holes in the list
        while frames:
            timestamp_us = frames[0].timestamp_us
            if (
                tail is None
                or tail.sealed
                or tail.watermark.page >= self._limit
                or timestamp_us >= tail.header.slice_end_us
                or (self._step_us and self._ends_step(tail, timestamp_us))
            ):
                tail = self._roll(tail, timestamp_us)
            stored, frames = frames, ()
            if len(stored) > 1:
                stored, frames = _split(stored, tail.header.slice_end_us)
            before = tail.watermark
            position = before.position
            self._appended = True
            if entry and position not in (tail.synced.position, live.words[live.entered_at + lane]):
                entry = None  # a replay could not reach these frames
            tail.append(stored, not entry and (durable or self._options.durable))
            for frame in stored:
                offsets.append(position)
                position += frame.span
            if entry:
                fields = [(frame.span, frame.timestamp_us, frame.body) for frame in stored]
                entry.runs.append((lane, before.position, fields))
                entry.ends[lane] = position
            if pages := tail.watermark.page - before.page:
                live.hints[self._size_at] += pages * PAGE_BYTES
            if not entry:
                live.announce(lane, position)
            if sparse:
                self._list_holes(tail, sum(map(holes_in, stored)))

    def _ends_step(self, tail: Tail, timestamp_us: int) -> bool:
        later = timestamp_us // self._step_us > tail.watermark.newest_us // self._step_us
        return later and tail.watermark.page >= _SMALL_FILE_PAGES

    def _list_holes(self, tail: Tail, count: int) -> None:
        number, holes = tail.header.number, self._files.holes()
        count += listed.holes if (listed := holes.of(number)) else 0
        file = SparseFile(number, tail.header.position, tail.watermark.position, count, 0)
        self._files.save_holes(holes.with_file(file, self._files.ends().oldest))

    def skip_to(self, position: int) -> None:
        self._lock.run(lambda: self._skip_to(position), self._timeout)

    def _skip_to(self, position: int) -> None:
        tail = self._catch_up()
        end = self._end(tail)
        if position <= end:
            return
        if tail is None:
            self._rewind(self._files.lane, end)
            self._files.save_ends(msgspec.structs.replace(self._files.ends(), position=position))
            self._live.announce(self._files.lane, position)
            return
        gap = Frame(position - end, tail.watermark.newest_us, b"")
        # Durably, or a power cut could leave it in the list and give its place to messages.
        self._append(AppendRequest(self._files.lane, [gap]), [], None, durable=True)
        self._files.save_gaps((*self._files.gaps(), (end, position)))

    def recover(self) -> None:
        reserve.drawing(self._live.location, lambda: self._lock.run(self._catch_up, self._timeout))

    def sync_in_lock(self, timeout: float) -> None:
        """Put all that the lane has on disk, and show it to readers."""

        def sync() -> None:
            if tail := self._catch_up():
                self._sync_tail(tail)

        self._lock.run(sync, timeout)

    def _sync_tail(self, tail: Tail) -> None:
        if tail.synced != tail.watermark:
            tail.append((), durable=True)
        self._live.announce(self._files.lane, tail.watermark.position)

    def sync(self, file: PageFile) -> None:
        """Put on disk what `file` held, and advance its mark. Writers go on in the meantime."""

        def mark() -> None:
            if (tail := self._catch_up()) and tail.path == file.path:
                tail.mark_synced(file.watermark)

        try:
            self._sync_in_turn(file.path)
        except FileNotFoundError:
            return  # retention sealed it first
        # A writer's failed sync makes this one worthless, until the file is recovered.
        _, newest = self._files.newest()
        activities = (file.activity, newest and newest.activity)
        doubtful = file.state.synced != file.watermark and SYNCING in activities
        try:
            self._lock.run(mark, self._timeout if doubtful else 0)
        except StoreBusyError:
            if doubtful:
                raise

    def _sync_in_turn(self, path: str) -> None:
        """Callers take turns, so that each knows how the sync before its own has ended."""

        def write_again() -> None:
            if (tail := self._catch_up()) and tail.path == path:
                tail.distrust()
                self._catch_up()

        with locked(path, self._timeout), disk.opened(path, os.O_RDWR) as fd:
            if disk.pread(fd, 1, UNSURE_AT) == b"\0":
                disk.write_all(fd, b"\1", UNSURE_AT)
                with disk.map_file(fd, min(disk.size(fd), MAPPED_BYTES)) as mapping:
                    disk.sync_mapped(fd, mapping)
            else:
                self._lock.run(write_again, self._timeout)
            disk.write_all(fd, b"\0", UNSURE_AT)

    def sync_ends(self) -> None:
        """Write the lane's row again: whoever wrote it may have failed to sync it."""
        self._lock.run(lambda: self._files.save_ends(self._files.ends()), self._timeout)

    def seal(self, number: int) -> None:
        """Make a file final, if it is the newest. The next append starts another."""

        def seal() -> None:
            if (tail := self._catch_up()) and tail.header.number == number:
                tail.seal()
                self._lock.close_file()

        self._lock.run(seal, self._timeout)

    def change_files(self, change: Callable[[], object], timeout: float | None = None) -> None:
        """Call `change` under the lock, with no rewrite pending and no file open."""

        def run() -> None:
            self._catch_up()
            self._lock.close_file()
            settle(self._files)
            change()
            self._measure()

        self._lock.run(run, self._timeout if timeout is None else timeout)

    def drop_before(self, position: int) -> None:
        self._lock.run(lambda: self._drop_before(position), self._timeout)

    def _drop_before(self, position: int) -> None:
        tail = self._catch_up()
        if settle(self._files):
            self._measure()
        ends = kept = self._files.ends()
        for number in range(ends.oldest, ends.newest + 1):
            file = self._files.look(number)
            if not file.state.sealed and number < ends.newest:
                raise CorruptionError(NOT_SEALED, file.path, 0)
            if file.watermark.position > position:
                break
            if tail and number == ends.newest:
                tail.seal()
                self._lock.close_file()
            after = ends_after(file.header, file.watermark)
            kept = msgspec.structs.replace(after, newest=ends.newest)
        if kept == ends:
            return
        if shrunk := self._files.holes().of(kept.oldest - 1):
            kept = msgspec.structs.replace(
                kept, bytes_before=kept.bytes_before + shrunk.freed_bytes
            )
        self._live.announce_removal()
        self._files.save_ends(kept)
        self._measure()
        self._files.remove_before(kept.oldest)

    def correct_size(self) -> None:
        """Set the lane's size hint, unless a writer is at work and keeps it anyway."""
        with contextlib.suppress(StoreBusyError):
            self._lock.run(self._measure, _SHORT_WAIT)

    def close(self) -> None:
        def trim() -> None:
            if tail := self._catch_up():
                tail.trim()

        if self._appended and not self._live.is_replaced():
            _, file = self._files.newest()
            if file and file.state.synced != file.watermark:
                self.sync(file)
            with contextlib.suppress(StoreBusyError):
                self._lock.run(trim, _SHORT_WAIT)
            _, file = self._files.newest()
            if file:
                self.sync(file)  # this time for the mark itself
            self._appended = False

    def _end(self, tail: Tail | None) -> int:
        return tail.watermark.position if tail else self._files.ends().position

    def _measure(self) -> None:
        self._live.hints[self._size_at] = lane_bytes(*self._files.newest(), self._files.holes())

    def _catch_up(self) -> Tail | None:
        """The lane's newest file, recovered if need be, or None if it has no file."""
        tail: Tail | None = self._lock.file
        if (
            tail is not None
            and (tail.is_current() or tail.refresh())
            and not tail.sealed
            and tail.watermark.position >= self._live.end_known(self._files.lane)
        ):
            return tail
        return self._open_tail()

    def _open_tail(self) -> Tail | None:
        lane, live = self._files.lane, self._live
        self._lock.close_file()
        live.check()
        ends, file = self._files.newest()
        if file is None:
            live.check_end(lane, ends.position)
            continuing(self._journal.frames(lane), ends.position, self._files.path, sealed=True)
            return None
        if live.vouches_for(file.state.generation):
            live.check_end(lane, file.watermark.position)  # which may end the generation
        vouched = live.vouches_for(file.state.generation)
        if file.header.number != ends.newest:
            disk.sync_folder(self._files.path)
            self._files.save_ends(msgspec.structs.replace(ends, newest=file.header.number))
        tail = self._lock.file = Tail(file, live.words[GENERATION])
        if not tail.refresh():
            known, watermark = tail.survey(
                lambda: self._journal.frames(lane, inherited=not vouched)
            )
            if not vouched:
                live.check_end(lane, watermark.position)
                tail.generation = live.words[GENERATION]
                self._rewind(lane, watermark.position)
            tail.recover(known, watermark)
            self._measure()
            live.announce(lane, watermark.position)
        return tail

    def _roll(self, tail: Tail | None, timestamp_us: int) -> Tail:
        self._live.check()
        ends = self._files.ends()
        before: Ends = ends
        if tail:
            tail.seal()
            sealed = self._files.look(tail.header.number)
            before = ends_after(sealed.header, sealed.watermark)
        else:
            self._rewind(self._files.lane, ends.position)
        self._lock.close_file()
        slice_us = round(self._options.timeslice * 1e6)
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
