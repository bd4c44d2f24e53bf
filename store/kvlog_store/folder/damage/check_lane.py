"""Checks a lane: that its files are all there, each is sound, and each continues the one before."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import attrs

from kvlog_store.errors import CorruptionError
from kvlog_store.findings import Finding, finding_of
from kvlog_store.folder import layout
from kvlog_store.folder.damage.check_file import FileCheck, FileChecker, Tally
from kvlog_store.folder.damage.observation import Findings, Writers
from kvlog_store.folder.damage.salvage import METADATA_PAGE, read_pages
from kvlog_store.folder.holes import NO_HOLES, Holes, SparseFile
from kvlog_store.folder.lane_files import Ends, LaneFiles, Spans, continuing, ends_after
from kvlog_store.format import metadata
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import Header
from kvlog_store.fs import disk
from kvlog_store.records import LaneInfo


@attrs.define
class LaneCheck(Findings):
    files: dict[int, FileCheck] = attrs.Factory(dict)
    tally: Tally = attrs.Factory(Tally)
    end: int | None = None
    """The position after its last frame, unless damage hides that."""
    listed_gaps: Spans | None = ()
    """None if the list is damaged."""
    gaps_unlisted: bool = False
    holes_unlisted: bool = False
    journaled: list[Frame] = attrs.Factory(list)

    @property
    def needs_repair(self) -> bool:
        return bool(self.damage) or self.gaps_unlisted or self.holes_unlisted

    def sparse_files(self) -> Iterator[SparseFile]:
        """What its list of holes should say."""
        for number, file in self.files.items():
            if (header := file.header) and (end := file.watermark):
                after = ends_after(header, end).bytes_before
                successor = self.files.get(number + 1)
                stated = successor.header.bytes_before if successor and successor.header else after
                if file.holes or stated != after:
                    freed = stated - after
                    yield SparseFile(number, header.position, end.position, file.holes, freed)


def header_of(path: str) -> Header | None:
    with contextlib.suppress(FileNotFoundError, CorruptionError), disk.opened(path) as fd:
        return metadata.decode_header(read_pages(fd, METADATA_PAGE, 1), path)
    return None


def file_numbers(lane_folder: str) -> list[int]:
    try:
        entries = disk.listdir(lane_folder)
    except FileNotFoundError:
        return []
    return sorted(n for n in map(layout.page_file_number, entries) if n is not None)


def continues(header: Header, before: Ends) -> bool:
    # The times may be further on, where a repair has lost the frames that moved them.
    times = header.newest_us >= before.newest_us and header.disorder_us >= before.disorder_us
    return times and (header.number, header.position) == (before.oldest, before.position)


def unlisted(start: int, end: int, listed: Spans) -> int:
    """How many positions of a span are in none of the listed gaps."""
    return LaneInfo(start=start, end=end, gaps=listed).count_from(start)


def check_lane(
    files: LaneFiles, ends: Ends | None, writers: Writers, journaled: list[Frame]
) -> LaneCheck:
    """`ends` is the lane's row, or None if that is lost. The journal was read before the lane."""
    lane = LaneCheck(end=ends.position if ends else None, journaled=journaled)
    if not os.path.isdir(files.path):
        lane.damage.append(Finding(problem="the lane's folder is missing", file=files.path))
    listed = files.listed_holes()
    number, newest = _extent(files, ends)
    before = ends
    follow = True  # as a reader does: to the next file, unless the last one is still being filled
    while number <= newest or (follow and disk.exists(files.file_path(number))):
        file = _check_file(files, number, number < newest, writers, lane)
        if file is None:
            before, lane.end, follow = None, None, False
        else:
            lane.files[number] = file
            lane.add(file)
            header, watermark = file.header, file.watermark
            if (
                header
                and before
                and not (_fits(header, before) or _fits_now(header, before, files))
            ):
                problem = "the file does not continue the one before it"
                lane.damage.append(Finding(problem=problem, file=file.path, page=0))
            before = ends_after(header, watermark) if header and watermark else None
            lane.end = file.end
            follow = number == newest and file.state is not None and file.state.sealed
        number += 1
    if journaled and lane.end is not None:
        _check_journaled(files, lane, lane.end)
    _check_gaps(files, lane)
    _check_holes(files, lane, listed, writers)
    return lane


def _check_journaled(files: LaneFiles, lane: LaneCheck, end: int) -> None:
    try:
        for frame in continuing(lane.journaled, end, files.path):
            lane.tally.count(frame)
            lane.end = frame.end
    except CorruptionError as error:
        lane.damage.append(attrs.evolve(finding_of(error), file=files.path))


def _extent(files: LaneFiles, ends: Ends | None) -> tuple[int, int]:
    """The numbers of the oldest and newest file. The table's newest may lag by a crash."""

    def genuine(number: int) -> bool:
        header = header_of(files.file_path(number))
        return header is not None and (header.lane, header.number) == (files.lane, number)

    numbers = file_numbers(files.path)
    if ends is not None:
        later = (number for number in reversed(numbers) if number > ends.newest)
        return ends.oldest, next(filter(genuine, later), ends.newest)
    # A stray name must not stand for a million missing files.
    anchors = list(filter(genuine, numbers)) or numbers[:1]
    if not anchors:
        return 1, 0
    oldest, newest, present = anchors[0], anchors[-1], set(numbers)
    while oldest - 1 in present:
        oldest -= 1
    while newest + 1 in present:
        newest += 1
    return oldest, newest


def _check_file(
    files: LaneFiles, number: int, has_successor: bool, writers: Writers, lane: LaneCheck
) -> FileCheck | None:
    """None if retention has just taken it."""
    path = files.file_path(number)
    try:
        with disk.opened(path) as fd:
            checker = FileChecker(fd, path, writers, lane.tally)
            return checker.run(files.lane, number, has_successor=has_successor)
    except FileNotFoundError:
        with contextlib.suppress(CorruptionError):
            if number < files.ends().oldest:
                return None
    return FileCheck([Finding(problem="the file is missing", file=path, page=0)], path=path)


def _fits(header: Header, before: Ends) -> bool:
    return continues(header, before) and header.bytes_before == before.bytes_before


def _fits_now(header: Header, before: Ends, files: LaneFiles) -> bool:
    """Whether the file before was rewritten or has gone, or this one has been replaced."""
    holes = files.listed_holes()  # before the row, which a merge changes before it clears its note
    if continues(header, before) and (holes is None or holes.touches(header.number - 1)):
        return True
    with contextlib.suppress(CorruptionError):
        ends = files.after_merge(files.ends(), holes or NO_HOLES)
        if header.number < ends.oldest or _fits(header, ends):
            return True
    return header_of(files.file_path(header.number)) != header


def _check_holes(files: LaneFiles, lane: LaneCheck, listed: Holes | None, writers: Writers) -> None:
    """`listed` was read before the files."""
    if listed is None:
        lane.damage.append(Finding(problem="the list of holes is damaged", file=files.holes_path))
    stated = (file for file in (listed or NO_HOLES).files if file.number in lane.files)
    lane.holes_unlisted = (
        listed is None
        or listed.pending is not None
        or _figures(stated) != _figures(lane.sparse_files())
    )
    if lane.holes_unlisted and not (lane.damage or writers.present()):
        problem = "holes are not listed, as after a crash, so counts of messages may be too high"
        lane.notes.append(Finding(problem=problem, file=files.holes_path))


def _figures(files: Iterable[SparseFile]) -> list[tuple[int, int, int]]:
    return [(f.number, f.holes, f.freed_bytes) for f in files if f.holes or f.freed_bytes]


def _check_gaps(files: LaneFiles, lane: LaneCheck) -> None:
    path = files.gaps_path
    listed = lane.listed_gaps = files.listed_gaps()
    if listed is None:
        lane.damage.append(Finding(problem="the list of gaps is damaged", file=path))
    elif any(unlisted(gap.start, gap.end, listed) for gap in lane.tally.gaps):
        # A gap is listed after it is written, so a crash can come in between.
        lane.gaps_unlisted = True
        problem = "a gap is not listed, so counts of messages are too high until a repair"
        lane.notes.append(Finding(problem=problem, file=path))
