"""Reads a lane: its extent, seeks and cursors. It takes no lock, except for a recovery."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvlog_store.errors import CorruptionError
from kvlog_store.folder.lane_files import Ends, LaneFiles, PageFile, RemovedError, page_reader
from kvlog_store.folder.live import Live
from kvlog_store.format import fragments
from kvlog_store.format.frames import Frame
from kvlog_store.fs import disk
from kvlog_store.fs.faults import translated
from kvlog_store.records import LaneInfo, Segment

_READ_BYTES = 64 * 1024  # more would leave the cache before it is decoded
_T = TypeVar("_T")

Passed = Callable[[int, int], bool]
"""Given a position and the running maximum of timestamps there: is the goal here or later?"""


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
    def __init__(self, files: LaneFiles, live: Live, recover: Callable[[], None] | None) -> None:
        """Without `recover` it is read-only, and works out for itself what recovery would keep."""
        self.files = files
        self.path = files.path
        self._live = live
        self._recover = recover
        self._surveyed: tuple[PageFile, PageFile] | None = None

    def look(self, number: int) -> PageFile:
        return self._believable(self.files.look(number))

    def newest(self) -> tuple[Ends, PageFile | None]:
        while True:
            ends, file = self.files.newest()
            with contextlib.suppress(RemovedError):
                return ends, file and self._believable(file)

    def _believable(self, file: PageFile) -> PageFile:
        while not (file.state.sealed or self._live.vouches_for(file.state.generation)):
            if self._recover:
                self._recover()
                return self.files.look(file.header.number)
            if self._surveyed and self._surveyed[0] == file:
                return self._surveyed[1]
            with contextlib.suppress(FileNotFoundError):
                self._surveyed = file, self._survey(file)
            file = self.files.look(file.header.number)  # a writer may have come in the meantime
        return file

    def _survey(self, file: PageFile) -> PageFile:
        watermark = fragments.find_watermark(page_reader(file.path), file.path, file.state.synced)
        if watermark != file.state.synced:
            # Deliver only what is synced. A read-only medium refuses, and has nothing to sync.
            with disk.opened(file.path) as fd, contextlib.suppress(OSError):
                disk.sync(fd)
        return file._replace(state=file.state._replace(watermark=watermark))

    def info(self) -> LaneInfo:
        ends, file = self.newest()
        if file is None:
            return LaneInfo(start=ends.position, end=ends.position, disorder_us=ends.disorder_us)
        return LaneInfo(
            start=ends.position,
            end=file.watermark.position,
            bytes=file.header.bytes_before + file.watermark.file_bytes - ends.bytes_before,
            disorder_us=file.watermark.disorder_us,
            gaps=self.files.gaps(),
        )

    def oldest_segment(self) -> Segment | None:
        while True:
            ends, newest = self.newest()
            if newest is None:
                return None
            with contextlib.suppress(RemovedError):
                watermark = self.look(ends.oldest).watermark
                return Segment(end=watermark.position, newest_us=watermark.newest_us)

    def seek_time(self, timestamp_us: int) -> int:
        while True:
            ends, newest = self.newest()
            if newest is None:
                return ends.position
            if newest.watermark.newest_us < timestamp_us:
                return newest.watermark.position
            if ends.newest_us >= timestamp_us:
                return ends.position

            def passed(_: int, newest_us: int) -> bool:
                return newest_us < timestamp_us

            with contextlib.suppress(RemovedError):
                file = self.find_file(ends, passed)
                try:
                    for frame, newest_us, *_ in file.walk(*self.find_place(file, passed)):
                        if newest_us >= timestamp_us:
                            return frame.position
                except FileNotFoundError:
                    raise self.files.absence(file.header.number) from None
                return file.watermark.position

    def find_file(self, ends: Ends, passed: Passed) -> PageFile:
        """The last file that starts at or before the goal, or else the oldest."""

        def probe(number: int, _: int) -> tuple[int, int] | None:
            header = self.files.look(number).header
            return (number, number) if passed(header.position, header.newest_us) else None

        return self.look(_last_match(ends.oldest + 1, ends.newest, probe) or ends.oldest)

    def find_place(self, file: PageFile, passed: Passed) -> tuple[int, int, int]:
        """The page, slot and position of a frame's end, at most about a page before the goal."""
        watermark, header = file.watermark, file.header
        if passed(watermark.position, watermark.newest_us):
            return watermark.page, watermark.slots, watermark.position
        if not passed(header.position + 1, header.newest_us):
            return 1, 0, header.position

        def probe(first_page: int, high: int) -> tuple[int, tuple[int, int, int]] | None:
            for frame, newest_us, page, slot, *_ in file.walk(first_page, 0, None, high):
                if not passed(frame.end, newest_us):
                    break
                return max(first_page, page - 1), (page, slot, frame.end)
            return None

        return _last_match(1, watermark.page, probe) or (1, 0, header.position)


class LaneCursor:
    def __init__(self, reader: LaneReader, position: int) -> None:
        self._reader = reader
        self.path = reader.path
        self.position = position
        self._read_bytes = 1  # grows, so that a look at one frame stays cheap
        self._file: PageFile | None = None
        self._found: Iterator[fragments.Found] = iter(())
        """The frames that are left up to `_file`'s watermark."""

    @translated
    def read(self) -> list[Frame]:
        frames: list[Frame] = []
        try:
            while not frames:
                try:
                    self._take(frames)
                    if not frames and not self._advance():
                        break
                except (RemovedError, FileNotFoundError):
                    self.close()  # finding the position again tells retention from damage
        except (CorruptionError, OSError):
            self.close()
            if not frames:
                raise
        return frames

    def _take(self, frames: list[Frame]) -> None:
        room = self._read_bytes
        self._read_bytes = min(room * 64, _READ_BYTES)
        for found in self._found:
            frame = found[0]
            end = frame.position + frame.span
            if end > self.position:
                self.position = end
                if size := len(frame.body):
                    frames.append(frame)
                    room -= size
                    if room <= 0:
                        return

    def _advance(self) -> bool:
        """Find more to walk through. False at the lane's end."""
        reader, seen = self._reader, self._file
        if seen is None:
            return self._locate()
        if not seen.state.sealed:
            file = reader.look(seen.header.number)
            if file.watermark.position == seen.watermark.position and not file.state.sealed:
                return False
            place = seen.watermark.page, seen.watermark.slots, seen.watermark.position
        else:
            number = seen.header.number + 1
            if reader.files.ends().newest < number and not self._exists(number):
                return False
            file = reader.look(number)
            place = 1, 0, seen.watermark.position
            if file.header.position != seen.watermark.position:
                raise self._break_before(file)
        self._file, self._found = file, file.walk(*place)
        return True

    def _exists(self, number: int) -> bool:
        return disk.exists(self._reader.files.file_path(number))

    def _break_before(self, file: PageFile) -> Exception:
        if self._reader.files.ends().position == file.header.position:
            return RemovedError()  # the lane was emptied, and then skipped forward
        return CorruptionError("the file does not continue the one before it", file.path, 0)

    def _locate(self) -> bool:
        ends = self._reader.files.ends()
        self.position = max(self.position, ends.position)
        if ends.oldest > ends.newest and not self._exists(ends.oldest):
            return False

        def passed(position: int, _: int) -> bool:
            return position <= self.position

        file = self._reader.find_file(ends, passed)
        self._file, self._found = file, file.walk(*self._reader.find_place(file, passed))
        return True

    def close(self) -> None:
        self._file, self._found = None, iter(())
