"""Replaces a lane's page files by ones with fewer messages, beside writers and readers.

Rules:

- Only a sealed file is replaced. Its successor is built outside the checkpoint lock, and one at a
  time in the whole log, so the room for one file is enough.
- The list of holes names the file as pending before it is replaced. Whoever finds it so, under the
  checkpoint lock, finishes the job: see `settle`.
- The lane's first files can become one, which takes the number of the last of them. The table gives
  up the others only after that, and a reader that meets both skips what it has had.
- The first file can lose its first frames. The table learns of the new start only after that.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

import msgspec

from kvlog_store.closing import closing
from kvlog_store.errors import CorruptionError, StoreBusyError
from kvlog_store.folder import layout
from kvlog_store.folder.holes import Holes, SparseFile
from kvlog_store.folder.lane_files import NOT_SEALED, LaneFiles, PageFile, RemovedError
from kvlog_store.folder.live import Live
from kvlog_store.folder.page_file import write_sealed
from kvlog_store.format.frames import Frame, before_position, from_position
from kvlog_store.format.holes import holes_in, joining_empty
from kvlog_store.format.metadata import Header
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
from kvlog_store.fs.locks import FileLock
from kvlog_store.records import NONE_PURGED, Purged

UnderLock = Callable[[Callable[[], object]], None]


def new_rewrite_id() -> int:
    return int.from_bytes(os.urandom(7)) + 1


@contextlib.contextmanager
def rewriting(log_folder: str, live: Live, timeout: float) -> Iterator[None]:
    """Be the log's only rewriter. The timeout runs only while the present one makes no progress."""
    live.check_before_change()
    with closing(FileLock(layout.lock_file(log_folder, "rewrite"), os.O_WRONLY)) as lock:
        while True:
            revision = live.revision()
            try:
                lock.lock(timeout)
                break
            except StoreBusyError:
                if live.revision() == revision:
                    raise
            continue  # for signals: see threads.py
        yield


def settle(files: LaneFiles, count: int | None = None) -> bool:
    """Finish a pending replacement, or forget one that never came about. False if there is none.

    The caller holds the checkpoint lock. `count` is the file's holes, if it knows them.
    """
    holes = files.holes()
    if holes.pending is None:
        return False
    disk.sync_folder(files.path, "rewritten file")
    ends = files.after_merge(before := files.ends(), holes)
    # Also if it reads the same: whoever wrote it may not have synced it.
    files.save_ends(ends, "ends after a rewrite")
    files.remove_before(ends.oldest)
    if holes.pending >= ends.oldest:
        holes = holes.with_file(_measured(files, files.look(holes.pending), count), ends.oldest)
    was_cut = ends.position > before.position  # which spares the index, as other retention does
    rewrite_id = holes.rewrite_id if was_cut else new_rewrite_id()
    files.save_holes(
        Holes(rewrite_id, holes.files, None, holes.purged, holes.rewrites + 1), "settled rewrite"
    )
    return True


def _measured(files: LaneFiles, file: PageFile, count: int | None) -> SparseFile:
    header, freed = file.header, 0
    if count is None:
        count = 0
        with contextlib.suppress(CorruptionError):  # its readers report that, and a repair counts
            count = sum(map(holes_in, _frames_of(file)))
    if disk.exists(files.file_path(header.number + 1)):
        stated = files.look(header.number + 1).header.bytes_before - header.bytes_before
        freed = stated - file.watermark.file_bytes
    return SparseFile(header.number, header.position, file.watermark.position, count, freed)


def _frames_of(file: PageFile) -> Iterator[Frame]:
    return (found[0] for found in file.walk(1, 0, file.header.position))


class LaneRewriter:
    """Its caller is inside `rewriting`."""

    def __init__(
        self, files: LaneFiles, live: Live, under_lock: UnderLock, seal: Callable[[int], None]
    ) -> None:
        """`under_lock` settles before and measures after. `seal(number)` makes a file final."""
        self._files = files
        self._live = live
        self._under_lock = under_lock
        self._seal = seal
        self._temporary = os.path.join(files.path, layout.REWRITTEN)

    def rewrite(self, numbers: range, change: Callable[[Frame], Frame], purged: Purged) -> None:
        """Replace one file, or the lane's first few. Raises `RemovedError` if one has gone."""
        old = self._sealed(numbers)
        last = old[-1].header
        header = old[0].header._replace(number=last.number, slice_end_us=last.slice_end_us)
        self._replace(old, header, change, purged)

    def cut(self, number: int, position: int) -> None:
        """Take from the oldest file the messages before `position`, unless that is all."""
        [file] = self._sealed(range(number, number + 1))
        header = file.header
        try:
            for frame, newest_us, *_ in file.walk(1, 0, header.position):
                if frame.end > position:
                    if frame.position < position and frame.body:
                        gone_us = before_position(frame, position).timestamp_us
                        newest_us = max(header.newest_us, gone_us)
                        header = header._replace(position=position, newest_us=newest_us)
                    break
                header = header._replace(position=frame.end, newest_us=newest_us)
        except FileNotFoundError:
            raise self._files.absence(number) from None
        if file.header.position < header.position < file.watermark.position:
            self._replace([file], header, lambda frame: frame, NONE_PURGED)

    def _sealed(self, numbers: range) -> list[PageFile]:
        self._seal(numbers[-1])
        files = [self._files.look(number) for number in numbers]
        for file in files:
            if not file.state.sealed:
                raise CorruptionError(NOT_SEALED, file.path, 0)
        return files

    def _replace(
        self,
        old: list[PageFile],
        header: Header,
        change: Callable[[Frame], Frame],
        purged: Purged,
    ) -> None:
        files, count = self._files, 0

        def changed() -> Iterator[Frame]:
            nonlocal count
            for file in old:
                try:
                    for frame in _frames_of(file):
                        if frame.position < header.position < frame.end:
                            frame = from_position(frame, header.position)
                        if frame.end > header.position:
                            new = change(frame) if frame.body else frame
                            count += holes_in(new)
                            yield new
                except FileNotFoundError:
                    raise files.absence(file.header.number) from None

        def replace() -> None:
            if files.ends().oldest > old[0].header.number:
                raise RemovedError
            holes = files.holes()
            files.save_holes(
                msgspec.structs.replace(
                    holes, pending=header.number, purged=holes.purged.then(purged)
                ),
                "pending rewrite",
            )
            self._live.announce_removal()
            disk.rename(self._temporary, old[-1].path)
            settle(files, count)
            self._live.announce_removal()

        self.remove_temporary()
        try:
            merged = [file.path for file in old]
            watermark = write_sealed(self._temporary, header, joining_empty(changed()), merged)
            if watermark.position != old[-1].watermark.position:
                raise CorruptionError("the files do not continue each other", old[-1].path, 0)
            self._under_lock(replace)
        except BaseException:
            if os.getpid() == self._live.pid:
                with ignoring():
                    self.remove_temporary()
            raise

    def remove_temporary(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            disk.unlink(self._temporary)
