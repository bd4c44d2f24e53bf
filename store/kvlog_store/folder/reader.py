"""Reads a lane: its extent, seeks and cursors. It waits for no lock.

It always looks at the journal before the files, so that no checkpoint can come between the two.

A rewrite may replace a file between any two reads. Each frame has a checksum and a position, so
that gives an error and never a wrong frame. An error is believed once it has come twice in a row,
with no rewrite begun in between.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

from kvlog_store.errors import CorruptionError
from kvlog_store.folder.file_index import FileIndex
from kvlog_store.folder.journal.read import JournalReader, Summary
from kvlog_store.folder.lane_files import (
    NOT_SEALED,
    Ends,
    LaneFiles,
    PageFile,
    RemovedError,
    lane_bytes,
    missing_before_journal,
)
from kvlog_store.folder.live import Live
from kvlog_store.format import fragments
from kvlog_store.format.frames import Frame, first_reaching
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring, is_fault, translated
from kvlog_store.records import LaneInfo, Segment

_READ_BYTES = 128 * 1024  # more would leave the cache before it is decoded
_T = TypeVar("_T")

Passed = Callable[[int, int], bool]
"""Given a position and the running maximum of timestamps there: is the goal here or later?"""
Place = tuple[int, int, int]
"""The page, slot and position at which a frame ends, or a file starts."""


_SLOT_BITS, _PAGE_BITS, _LENGTH_BITS = 10, 20, 6
"""A frame's place is its file's number, its length in pages, and its page and slot."""


class _Doubt:
    """Tells damage from a file that was replaced under a reader."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._revision, self._errors = live.revision(), 0

    def is_damage(self) -> bool:
        """Call it after each `CorruptionError`."""
        revision = self._live.revision()
        self._errors = self._errors + 1 if revision == self._revision else 0
        self._revision = revision
        return self._errors > 1


def _last_match(
    low: int, high: int, probe: Callable[[int, int], tuple[int, _T] | None]
) -> _T | None:
    """Bisect [low, high]. `probe(n, high)` gives the last index it covered and a value, or None.

    Damage is stepped over, so that it only stops the readers that come to it.
    """
    best = None
    while low <= high:
        middle = index = (low + high) // 2
        found = None
        while index <= high:
            try:
                found = probe(index, high)
                break
            except CorruptionError as error:
                index = max(index, error.page or 0) + 1
        if found is None:
            high = middle - 1
        else:
            low, best = found[0] + 1, found[1]
    return best


class LaneReader:
    def __init__(
        self, files: LaneFiles, journal: JournalReader, recover: Callable[[int], bool]
    ) -> None:
        """Where it cannot `recover` a file at once, it works out what recovery would keep."""
        self.files = files
        self.path = files.path
        self.journal = journal
        self._live = journal.live
        self._recover = recover
        self._surveyed: tuple[PageFile, PageFile] | None = None
        self._index: FileIndex | None = None
        self._recent: tuple[int, PageFile] | None = None

    def look(self, number: int) -> PageFile:
        return self._believable(self.files.look(number))

    def look_through(self, number: int, position: int) -> PageFile:
        """As it is, or as it was last time if it had `position` then: a lookup comes many times."""
        revision, recent = self._live.revision(), self._recent
        if recent and recent[0] == revision:
            file = recent[1]
            if file.header.number == number and position < file.watermark.position:
                return file
        self._recent = revision, (file := self.look(number))
        return file

    def newest(self) -> tuple[Ends, PageFile | None]:
        while True:
            ends, file = self.files.newest()
            with contextlib.suppress(RemovedError):
                return ends, file and self._believable(file)

    def _believable(self, file: PageFile) -> PageFile:
        while not (file.state.sealed or self._live.vouches_for(file.state.generation)):
            if file.header.number < self.files.ends().newest:
                file = self.files.look(file.header.number)  # a writer may just have sealed it
                if not file.state.sealed:
                    raise CorruptionError(NOT_SEALED, file.path, 0)
                break
            if self._recover(self.files.lane):
                return self.files.look(file.header.number)
            if self._surveyed and self._surveyed[0] == file:
                return self._surveyed[1]
            try:
                self._surveyed = file, self._survey(file)
            except (FileNotFoundError, CorruptionError) as error:
                if (
                    isinstance(error, CorruptionError)
                    and self.files.look(file.header.number) == file
                ):
                    raise
            file = self.files.look(file.header.number)  # a writer may have come in the meantime
        return file

    def _survey(self, file: PageFile) -> PageFile:
        watermark = fragments.find_watermark(file.read_pages, file.path, file.state.synced)
        if watermark != file.state.synced:
            # Deliver only what is synced. A read-only medium refuses, and has nothing to sync.
            with disk.opened(file.path) as fd, ignoring():
                disk.sync(fd, "surveyed file")
        return file._replace(state=file.state._replace(watermark=watermark, synced=watermark))

    def info(self) -> LaneInfo:
        backlog, count = self.journal.backlog(self.files.lane)
        ends, file = self.newest()
        holes, filed = self.files.holes(), file.watermark if file else ends
        end, newest_us, disorder_us, size = backlog.summary(
            Summary(filed.position, filed.newest_us, filed.disorder_us, 0), count, self.path
        )
        return LaneInfo(
            start=ends.position,
            end=end,
            unsettled=end - filed.position,
            bytes=lane_bytes(ends, file, holes) + size,
            sparse=holes.spans(ends.oldest) if holes.files else (),
            rewrite_id=0 if file is None else holes.rewrite_id if holes.pending is None else None,
            rewrites=holes.rewrites,
            purged=holes.purged,
            newest_us=max(0, newest_us),
            disorder_us=disorder_us,
            gaps=self.files.gaps() if file else (),
        )

    def oldest_segment(self) -> Segment | None:
        """What the journal has counts as a part of the file that it will go to."""
        while True:
            ends, newest = self.newest()
            with contextlib.suppress(RemovedError):
                if newest and (oldest := self.look(ends.oldest)).state.sealed:
                    end = oldest.watermark
                    return Segment(end=end.position, newest_us=end.newest_us, bytes=end.file_bytes)
                info = self.info()
                whole = Segment(end=info.end, newest_us=info.newest_us, bytes=info.bytes)
                return None if newest is None and not info.unsettled else whole

    def segments(self) -> list[range]:
        while True:
            ends, newest = self.newest()
            oldest = self.files.after_merge(ends, self.files.holes()).oldest
            with contextlib.suppress(RemovedError):
                files = map(self.look, range(oldest, newest.header.number + 1 if newest else 0))
                return [range(file.header.position, file.watermark.position) for file in files]

    def files_to_rewrite(self, span: range) -> tuple[range, int]:
        """The numbers of the files that a rewrite of `span` starts with, and where they end."""
        ends, newest = self.newest()
        if newest is None or ends.position >= span.stop or newest.watermark.position <= span.start:
            return range(0), span.stop
        file = self.find_file(ends, lambda position, _: position <= span.start)
        if span.start > ends.position:
            return range(file.header.number, file.header.number + 1), file.watermark.position
        file = self.find_file(ends, lambda position, _: position < span.stop)
        return range(ends.oldest, file.header.number + 1), file.watermark.position

    def seek_time(self, timestamp_us: int) -> int:
        backlog, count = self.journal.backlog(self.files.lane)
        doubt = self.doubt()
        while True:
            ends, newest = self.newest()
            if ends.newest_us >= timestamp_us:
                return ends.position
            if newest is None or newest.watermark.newest_us < timestamp_us:
                return backlog.seek(
                    (newest.watermark if newest else ends).position, count, timestamp_us
                )

            def passed(_: int, newest_us: int) -> bool:
                return newest_us < timestamp_us

            with contextlib.suppress(RemovedError):
                file = self.find_file(ends, passed)
                try:
                    for frame, newest_us, *_ in file.walk(*self.find_place(file, passed)):
                        if newest_us >= timestamp_us:
                            return first_reaching(frame, timestamp_us)
                except FileNotFoundError:
                    raise self.files.absence(file.header.number) from None
                except CorruptionError:
                    if doubt.is_damage():
                        raise
                    continue
                return file.watermark.position

    def doubt(self) -> _Doubt:
        return _Doubt(self._live)

    def find_file(self, ends: Ends, passed: Passed) -> PageFile:
        """The last file that starts at or before the goal, or else the oldest."""
        if ends.newest <= ends.oldest:
            return self.look(ends.oldest)
        every = range(ends.oldest, ends.newest + 1)
        index = self._index = self._index or FileIndex()
        try:
            numbers = index.narrow(ends.oldest, ends.newest, passed)
            with contextlib.suppress(CorruptionError):
                file = self._search(ends, numbers, passed, index)
                header, end = file.header, file.watermark
                if (numbers[0] == every[0] or passed(header.position, header.newest_us)) and (
                    numbers[-1] == every[-1] or not passed(end.position, end.newest_us)
                ):
                    return file
        except BaseException:
            self._index = None  # a signal may have interrupted a change to it
            raise
        index = self._index = FileIndex()  # damage or a repair has outdated it
        return self._search(ends, every, passed, index)

    def _search(self, ends: Ends, numbers: range, passed: Passed, index: FileIndex) -> PageFile:
        def probe(number: int, _: int) -> tuple[int, int] | None:
            header = self.files.look(number).header
            index.add(header)
            return (number, number) if passed(header.position, header.newest_us) else None

        file = self.look(_last_match(numbers[0] + 1, numbers[-1], probe) or numbers[0])
        if file.header.position == ends.position and file.header.number > ends.oldest:
            # It has taken in the files before it, but they count until the table gives them up.
            earlier = self._search(ends, range(ends.oldest, file.header.number), passed, index)
            if not passed(earlier.watermark.position, earlier.watermark.newest_us):
                return earlier
        return file

    def find_place(self, file: PageFile, passed: Passed) -> Place:
        """At most about a page before the goal."""
        watermark, header = file.watermark, file.header
        if passed(watermark.position, watermark.newest_us):
            return watermark.page, watermark.slots, watermark.position
        if not passed(header.position + 1, header.newest_us):
            return 1, 0, header.position

        def probe(first_page: int, high: int) -> tuple[int, Place] | None:
            for frame, newest_us, page, slot, *_ in file.walk(first_page, 0, None, high):
                if not passed(frame.end, newest_us):
                    break
                return max(first_page, page - 1), (page, slot, frame.end)
            return None

        return _last_match(1, watermark.page, probe) or (1, 0, header.position)


class LaneCursor:
    """Its state changes only when a step is complete, so an exception anywhere skips no frame."""

    def __init__(
        self, reader: LaneReader, position: int, place: int | None = None, unconfirmed: bool = False
    ) -> None:
        self._reader = reader
        self._unconfirmed = unconfirmed
        self._placing = place is not None
        self._given_place = place
        self.path = reader.path
        self.position = position
        self._read_bytes = 1  # grows, so that a look at one frame stays cheap
        self._file: PageFile | None = None
        """None until `position` has been looked up."""
        self._place: Place = (1, 0, 0)
        self._walk: fragments.Walk | None = None
        """One that goes on from `_place`, with the pages that it has read ahead."""

    @translated
    def read(self) -> list[Frame]:
        filed, journaled = self._first(self._take)
        if journaled:
            self._file, self._walk, self.position = None, None, journaled[-1].end
        return filed or journaled

    @translated
    def peek(self) -> tuple[int, int] | None:
        filed, journaled = self._first(self._peek)
        return (journaled[0].position, journaled[0].first_us) if journaled else filed

    def _first(
        self, step: Callable[[PageFile], _T], *, again: bool = False
    ) -> tuple[_T | None, list[Frame]]:
        """What `step` finds in the files, or else the journal's next frames."""
        journal, lane = self._reader.journal, self._reader.files.lane
        backlog, count = journal.backlog(lane, self._unconfirmed)
        filed = journal.live.filed(lane)
        if (filed is None or self.position < filed) and (found := self._next(step)):
            return found, []
        frames = backlog.after(self.position, count)
        if frames and frames[0].position > self.position:
            if again:
                raise missing_before_journal(self.position, self.path)
            self._file = None  # the lane may have been emptied, and skipped forward
            return self._first(step, again=True)
        return None, frames

    def close(self) -> None:
        self._walk, self._read_bytes = None, 1

    def _next(self, step: Callable[[PageFile], _T]) -> _T | None:
        """Repeat `step` until it gives something, or the lane ends."""
        doubt = None
        while True:
            file = self._file
            try:
                if file and self._has_unread(file):
                    if result := step(file):
                        return result
                elif not self._advance():
                    return None
            except (RemovedError, FileNotFoundError):
                self._file = None  # finding the position again tells retention from damage
            except CorruptionError:
                self._file = None
                if doubt is None:  # frames may have moved since their place was found
                    doubt = self._reader.doubt()
                elif doubt.is_damage():
                    raise

    def _has_unread(self, file: PageFile) -> bool:
        return self._place[2] != file.watermark.position

    def _take(self, file: PageFile) -> list[Frame]:
        walk, self._walk = self._walk or file.walk(*self._place), None
        room = self._read_bytes
        self._read_bytes = min(room * 64, _READ_BYTES)
        frames: list[Frame] = []
        place_of = functools.partial(_place_of, file.header.number) if self._placing else None
        try:
            full = walk.take(frames, self.position, None, room, place_of)
        except (CorruptionError, OSError) as error:
            if walk.passed() == self._place or not is_fault(error, CorruptionError):
                raise
            full = False  # the walk is over, and the next one meets this error first
        if (place := walk.passed()) == self._place:
            raise CorruptionError(f"position {self.position} is missing", file.path, place[0])
        self._pass(place)
        if full and place[2] != file.watermark.position:
            self._walk = walk
        return frames

    def _peek(self, file: PageFile) -> tuple[int, int] | None:
        self._walk = None
        large = fragments.unfinished_frame(file.read_pages, *self._place, file.watermark)
        if large and large.end > self.position:
            return large.position, large.timestamp_us
        walk = file.walk(*self._place)
        frame = next(walk)[0]
        if frame.body and frame.end > self.position:
            return frame.position, frame.first_us
        self._pass(walk.passed())
        return None

    def _pass(self, place: Place) -> None:
        self._place, self.position = place, max(self.position, place[2])

    def _advance(self) -> bool:
        """Find more to walk through. False at the lane's end."""
        reader, seen = self._reader, self._file
        self._walk = None
        if seen is None:
            return self._locate()
        if not seen.state.sealed:
            file = self._file = reader.look(seen.header.number)
            return file.state.sealed or self._has_unread(file)
        number = seen.header.number + 1
        if reader.files.ends().newest < number and not self._exists(number):
            return False
        file = reader.look(number)
        if file.header.position == seen.watermark.position:
            self._file, self._place = file, (1, 0, file.header.position)
        elif file.header.position == reader.files.ends().position:
            # It has taken in the files before it, or the lane was emptied and skipped forward.
            self.position = max(self.position, file.header.position)
            self._file, self._place = file, reader.find_place(file, self._passed)
        else:
            raise CorruptionError("the file does not continue the one before it", file.path, 0)
        return True

    def _exists(self, number: int) -> bool:
        return disk.exists(self._reader.files.file_path(number))

    def _passed(self, position: int, _: int) -> bool:
        return position <= self.position

    def _go_to(self, place: int) -> bool:
        """Whether the place may be right. The first frame that is read there tells."""
        rest, slot = divmod(place, 1 << _SLOT_BITS)
        rest, page = divmod(rest, 1 << _PAGE_BITS)
        number, length = divmod(rest, 1 << _LENGTH_BITS)
        file = self._reader.look_through(number, self.position)
        if file.header.position <= self.position < file.watermark.position:
            self._file, self._place = file, (page, slot, self.position)
            self._walk = fragments.Walk(
                file.read_pages, file.path, *self._place, file.watermark, span=length + 1
            )
        return self._file is not None

    def _locate(self) -> bool:
        place, self._given_place = self._given_place, None
        if place and self._go_to(place):
            return True
        ends = self._reader.files.ends()
        self.position = max(self.position, ends.position)
        if ends.oldest > ends.newest and not self._exists(ends.oldest):
            return False
        file = self._reader.find_file(ends, self._passed)
        self._file, self._place = file, self._reader.find_place(file, self._passed)
        return True


def _place_of(number: int, page: int, slot: int, last_page: int) -> int:
    length = min(last_page - page, (1 << _LENGTH_BITS) - 1)
    return ((number << _LENGTH_BITS | length) << _PAGE_BITS | page) << _SLOT_BITS | slot
