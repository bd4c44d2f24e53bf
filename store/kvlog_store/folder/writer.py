"""Changes a lane's files: appends, new files, recovery and removal. Under the checkpoint lock.

Rules:

- The lane's word in `live` says "in disorder" from before a change until it has succeeded. Whoever
  finds it so recovers the lane, and so does the first in each generation.
- A file is synced and sealed before its successor exists.
- A new file has its name on disk, and is in the `lanes` table, before it takes a frame.
- The table gives up a file before the file is removed.
- After a power cut or a restore, markers are moved back to the lane's end before the lane is used.
"""

import itertools
import operator
from collections.abc import Callable, Sequence

import msgspec

from kvlog_store.errors import CorruptionError
from kvlog_store.folder import tail
from kvlog_store.folder.holes import SparseFile
from kvlog_store.folder.lane_files import (
    NOT_SEALED,
    LaneFiles,
    PageFile,
    continuing,
    ends_after,
    lane_bytes,
)
from kvlog_store.folder.live import GENERATION, Live
from kvlog_store.folder.rewriter import settle
from kvlog_store.format.frames import Frame
from kvlog_store.format.holes import holes_in
from kvlog_store.format.merging import merged
from kvlog_store.format.metadata import NEVER_US, Header
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.records import StoredOptions

MAX_FILE_BYTES = 256 * 1024 * 1024
_SMALL_FILE_PAGES = 16
"""With a `ttl`, a larger file ends with its step. A smaller one is cheap to cut instead."""


def file_limit_pages(options: StoredOptions) -> int:
    """A file whose last page has this number takes no further append."""
    return max(2, min(options.segment_bytes, MAX_FILE_BYTES) // PAGE_BYTES - 2)


class LaneWriter:
    def __init__(
        self,
        files: LaneFiles,
        live: Live,
        options: StoredOptions,
        rewind: Callable[[int, int], None] = lambda lane, end: None,
    ) -> None:
        """`rewind(lane, end)` moves back the markers that are past a lane whose files end there."""
        self.files = files
        self.options = options
        self.has_appended = False
        self._last: PageFile | None = None
        """As it has left its newest file."""
        self._live = live
        self._rewind = rewind
        self._word = live.filed_at + files.lane
        self._size_at = live.sizes_at + files.lane

    def newest(self) -> tuple[int, PageFile | None]:
        """The end of its files and the last of them, recovered if need be."""
        live, files = self._live, self.files
        word, generation = live.words[self._word], live.words[GENERATION]
        if (file := self._last) and word == 2 * file.watermark.position + 1 and file.is_current():
            return word // 2, file
        ends, file = files.newest()
        end = file.watermark.position if file else ends.position
        is_final = file is None or file.state.sealed
        if word == 2 * end + 1 and (is_final or (file and file.state.generation == generation)):
            return end, file
        self._begin()
        if file and file.header.number != ends.newest:
            disk.sync_folder(files.path, "found file")
            files.save_ends(msgspec.structs.replace(ends, newest=file.header.number), "found file")
        if file and not is_final:
            file = tail.recover(file, generation)
            end = file.watermark.position
        if end < word // 2 or not word:
            self._rewind(files.lane, end)
        if end < word // 2:
            live.restored(files.lane, end)
        self._finish(end, measure=True)
        return end, file

    def _begin(self) -> None:
        self._live.store(self._word, self._live.words[self._word] & ~1)

    def _finish(self, end: int, *, measure: bool = False) -> None:
        if measure:
            self._live.store(self._size_at, lane_bytes(*self.files.newest(), self.files.holes()))
        self._live.store(self._word, 2 * end + 1)

    def append(
        self,
        journaled: list[Frame],
        others: Sequence[Frame],
        why: str | None,
        newest: tuple[int, PageFile | None] | None = None,
    ) -> None:
        """Add the journal's frames that it lacks, merged, and then the others as they are.

        Without a `why`, they are not synced.
        """
        (end, file), frames = newest or self.newest(), []
        if journaled := journaled and continuing(journaled, end, self.files.path):
            for run in _by_timeslice(journaled, round(self.options.timeslice * 1e6)):
                frames += merged(run, self.options.compression is not None)
        frames += others
        if not frames and not (why and file and file.state.synced != file.watermark):
            return
        self.has_appended, first = True, 0
        self._begin()
        for index, frame in enumerate(frames):
            if self._needs_new_file(file, frame.timestamp_us):
                file = self._roll(file and self._add(file, frames[first:index], why), frame)
                first = index
        assert file is not None
        self._last = self._add(file, frames[first:], why)
        self._finish(self._last.watermark.position)

    def _add(self, file: PageFile, frames: list[Frame], why: str | None) -> PageFile:
        if not frames and (not why or file.state.synced == file.watermark):
            return file
        holes = sum(map(holes_in, frames))
        # Holes go to the disk first, or a power cut could leave them in the list.
        longer = tail.append(file, frames, why or ("frames with holes" if holes else None))
        grown = longer.watermark.file_bytes - file.watermark.file_bytes
        self._live.store(self._size_at, self._live.words[self._size_at] + grown)
        if holes:
            header, listed = file.header, self.files.holes()
            holes += earlier.holes if (earlier := listed.of(header.number)) else 0
            sparse = SparseFile(header.number, header.position, longer.watermark.position, holes, 0)
            self.files.save_holes(
                listed.with_file(sparse, self.files.ends().oldest), "list of holes"
            )
        return longer

    def _needs_new_file(self, file: PageFile | None, timestamp_us: int) -> bool:
        if file is None or file.state.sealed or timestamp_us >= file.header.slice_end_us:
            return True
        end, step_us = file.watermark, self.options.ttl_step_us
        later = step_us and timestamp_us // step_us > end.newest_us // step_us
        is_large = end.page >= _SMALL_FILE_PAGES
        return bool(later and is_large) or end.page >= file_limit_pages(self.options)

    def _roll(self, file: PageFile | None, first: Frame) -> PageFile:
        before = ends = self.files.ends()
        if file:
            before = ends_after(file.header, tail.seal(file).watermark)
        slice_us = round(self.options.timeslice * 1e6)
        header = Header(
            self.files.lane,
            before.oldest,
            (first.timestamp_us // slice_us + 1) * slice_us,
            before.position,
            before.newest_us,
            before.disorder_us,
            before.bytes_before,
        )
        if not file or header.number % 64 == 0:  # seldom: a listing grows with the lane
            disk.remove_temporaries(self.files.path)
        path, generation = self.files.file_path(header.number), self._live.words[GENERATION]
        successor = tail.create(path, header, generation)
        self.files.save_ends(
            ends := msgspec.structs.replace(ends, newest=header.number), "newest file"
        )
        self._live.store(self._size_at, lane_bytes(ends, successor, self.files.holes()))
        return successor

    def sync(self) -> None:
        """Put all that its files have on disk."""
        end, file = self.newest()
        if file is None and end:
            # Whoever wrote it may have failed to sync it.
            self.files.save_ends(self.files.ends(), "skipped lane")
        elif file and file.state.synced != file.watermark:
            self.append([], [], "lane")

    def save_state(self, why: str) -> None:
        self.sync()
        if file := self.newest()[1]:
            tail.save_state(file, why)

    def skip_to(self, position: int, newest_us: int = NEVER_US) -> None:
        end, file = self.newest()
        if position <= end:
            return
        if file is None:
            self._begin()
            newest_us = max(newest_us, (ends := self.files.ends()).newest_us)
            ends = msgspec.structs.replace(ends, position=position, newest_us=newest_us)
            self.files.save_ends(ends, "skip")
            self._finish(position)
            return
        # Durably, or a power cut could leave it in the list and give its place to messages.
        self.append([], [Frame(position - end, file.watermark.newest_us, b"")], "gap")
        self.files.save_gaps((*self.files.gaps(), (end, position)), "list of gaps")

    def seal(self, number: int) -> None:
        """Make a file final, if it is the newest. The next append starts another."""
        end, file = self.newest()
        if file and file.header.number == number:
            self._begin()
            tail.seal(file)
            self._finish(end)

    def change_files(self, change: Callable[[], object]) -> None:
        """Call `change`, which keeps the lane's end, with no rewrite pending."""
        end, _ = self.newest()
        if settle(self.files):
            self._live.announce_removal()
        self._begin()
        try:
            change()
        finally:
            self._finish(end, measure=True)

    def drop_before(self, position: int) -> None:
        """Inside `change_files`."""
        files = self.files
        ends = kept = files.ends()
        for number in range(ends.oldest, ends.newest + 1):
            file = files.look(number)
            if not file.state.sealed and number < ends.newest:
                raise CorruptionError(NOT_SEALED, file.path, 0)
            if file.watermark.position > position:
                break
            if number == ends.newest:
                tail.seal(file)
            after = ends_after(file.header, file.watermark)
            kept = msgspec.structs.replace(after, newest=ends.newest)
        if kept == ends:
            return
        if shrunk := files.holes().of(kept.oldest - 1):
            kept = msgspec.structs.replace(
                kept, bytes_before=kept.bytes_before + shrunk.freed_bytes
            )
        self._live.announce_removal()
        files.save_ends(kept, "removal")
        self._live.announce_removal()
        files.remove_before(kept.oldest)


def _by_timeslice(frames: list[Frame], slice_us: int) -> list[list[Frame]]:
    times = list(map(_time_of, frames))
    if min(times) // slice_us == max(times) // slice_us:
        return [frames]
    runs = itertools.groupby(frames, lambda frame: frame.timestamp_us // slice_us)
    return [list(run) for _, run in runs]


_time_of = operator.attrgetter("timestamp_us")
