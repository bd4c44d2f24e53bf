"""Replaces a lane's damaged files with ones that hold their intact frames, and gaps for the rest.

Each file is replaced in one step, oldest first, and no position changes. So a repair that is
interrupted leaves a lane that is damaged in fewer places, and the next one goes on from there.
"""

import heapq
import os
from collections.abc import Iterator

import msgspec

from kvlog_store.errors import CorruptionError
from kvlog_store.folder.damage.check_file import FileCheck
from kvlog_store.folder.damage.check_lane import LaneCheck, continues, file_numbers
from kvlog_store.folder.damage.originals import Originals
from kvlog_store.folder.damage.salvage import Salvage, Saved
from kvlog_store.folder.lane_files import Ends, LaneFiles, continuing, ends_after
from kvlog_store.folder.page_file import write_sealed
from kvlog_store.format import metadata
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import Header, State, Watermark
from kvlog_store.fs import disk


class LaneRepair:
    def __init__(
        self,
        files: LaneFiles,
        lane: LaneCheck,
        originals: Originals,
        reached: int,
        *,
        empties_journal: bool,
    ) -> None:
        """`reached` is a position that the lane is known to have had.

        With `empties_journal`, the lane's files get all its frames from there, on disk.
        """
        self._empties_journal = empties_journal
        self._files = files
        self._lane = lane
        self._originals = originals
        self._reached = reached
        self.actions: list[str] = []
        self.start_unknown = self.end_unknown = False
        """Whether messages may be lost there that no gap accounts for."""

    def run(self, ends: Ends | None) -> Ends:
        """Return the lane's new row. `ends` is the old one, if it has survived."""
        checked = self._lane.files
        if not os.path.isdir(self._files.path):
            self.end_unknown = ends is None
            disk.make_folders(self._files.path, "lane's folder")
            self.actions.append(f"{os.path.basename(self._files.path)} was created again")
        before = ends = ends or self._infer_start()
        newest = max(checked, default=ends.oldest - 1)
        for number in file_numbers(self._files.path):
            if number > newest:  # no part of the lane, but it would pass for the next file
                self._originals.move(self._files.file_path(number))
        journaled = self._lane.journaled
        if not checked and journaled and journaled[-1].end > before.position:
            newest += 1
            checked = {newest: FileCheck(path=self._files.file_path(newest))}
        for number, file in checked.items():
            header, watermark = file.header, file.watermark
            sound = not file.damage and not (number == newest and self._lacks_journaled(file))
            if header and watermark and sound and continues(header, before):
                if header.bytes_before != before.bytes_before:  # the files before it have changed
                    header = header._replace(bytes_before=before.bytes_before)
                    write_header(file.path, header, "repaired header")
            else:
                header, watermark = self._rebuild(file, before, checked.get(number + 1))
            before = ends_after(header, watermark)
        return msgspec.structs.replace(ends, newest=newest)

    def _lacks_journaled(self, newest: FileCheck) -> bool:
        """Whether the journal has frames that no checkpoint will put into the newest file."""
        try:
            lacking = continuing(self._lane.journaled, newest.end or 0, newest.path)
        except CorruptionError:
            return True
        return bool(lacking) and self._empties_journal

    def _infer_start(self) -> Ends:
        checked = self._lane.files
        if not checked:
            return Ends(position=self._reached)
        oldest = min(checked)
        if header := checked[oldest].header:
            fields = header.position, header.newest_us, header.disorder_us, header.bytes_before
            return Ends(oldest, oldest, *fields)
        position = next(self._known_positions(), 0)
        self.start_unknown = position > 0
        return Ends(oldest, oldest, position)

    def _known_positions(self) -> Iterator[int]:
        for file in self._lane.files.values():
            if file.header:
                yield file.header.position
            yield from (saved.frame.position for saved in _salvaged(file, 0, None))

    def _rebuild(
        self, file: FileCheck, before: Ends, successor: FileCheck | None
    ) -> tuple[Header, Watermark]:
        old = file.header
        header = Header(
            self._files.lane,
            before.oldest,
            old.slice_end_us if old else 0,
            before.position,
            max(before.newest_us, old.newest_us if old else metadata.NEVER_US),
            max(before.disorder_us, old.disorder_us if old else 0),
            before.bytes_before,
        )
        existed = self._originals.keep(file.path)
        frames = self._with_gaps(file, header, successor)
        with disk.building(file.path, "rebuilt file") as temporary:
            watermark = write_sealed(temporary, header, frames)
        name = os.path.relpath(file.path, os.path.dirname(self._files.path))
        outcome = "rebuilt from its intact frames" if existed else "replaced by an empty file"
        self.actions.append(f"{name} was {outcome}")
        return header, watermark

    def _with_gaps(
        self, file: FileCheck, header: Header, successor: FileCheck | None
    ) -> Iterator[Frame]:
        limit = successor.header.position if successor and successor.header else None
        position, newest_us, saw_end = header.position, header.newest_us, False
        journaled = (
            Saved(frame, frame.timestamp_us, False)
            for frame in self._lane.journaled
            if limit is None or frame.end <= limit
        )
        for frame, stored_newest_us, ends_in_write_page in heapq.merge(
            _salvaged(file, position, limit),
            () if successor and limit is None else journaled,
            key=lambda saved: saved.frame.position,
        ):
            if frame.position < position:
                continue
            if frame.position > position:
                # A seek by time relies on the running maximum, which a lost frame may have set.
                gap_us = stored_newest_us if stored_newest_us > frame.timestamp_us else newest_us
                yield Frame(frame.position - position, max(gap_us, newest_us), b"")
            yield frame
            position, newest_us = frame.end, max(newest_us, stored_newest_us)
            saw_end = ends_in_write_page
        if limit is not None:
            end = limit
        elif file.state:
            end = file.state.watermark.position
        else:
            end = position if successor else self._reached
            self.end_unknown = not (successor or saw_end)
        if end > position:
            yield Frame(end - position, newest_us, b"")


def write_header(path: str, header: Header, why: str) -> None:
    """In place. One sector is written, whole or not at all."""
    page = metadata.encode_metadata_page(header, State(header.start, header.start, 0, False))
    with disk.opened(path, os.O_WRONLY) as fd:
        disk.write_all(fd, page[metadata.HEADER_AT : metadata.UNSURE_AT], metadata.HEADER_AT)
        disk.sync(fd, why)


def _salvaged(file: FileCheck, start: int, end: int | None) -> Iterator[Saved]:
    if file.salvageable:
        with disk.opened(file.path) as fd:
            yield from Salvage(fd).frames(start, end)
