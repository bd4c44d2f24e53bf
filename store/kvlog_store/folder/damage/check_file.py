"""Checks one page file, to the last byte.

A file is a function of its header and its frames. So the frames are read and packed again, and
the outcome must be the file. In a lane's newest file, what follows the synced mark and the copies
for disk-queue readers are exempt: a writer or a power cut may have left them in any state.
"""

import contextlib
import functools
from collections.abc import Iterator

import attrs

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.findings import Finding, finding_of
from kvlog_store.folder.damage.observation import Findings, Writers
from kvlog_store.folder.damage.salvage import METADATA_PAGE, WRITE_PAGE, Salvage, read_pages
from kvlog_store.folder.lane_files import NOT_SEALED
from kvlog_store.format import fragments, metadata
from kvlog_store.format.frames import Frame, decode_body
from kvlog_store.format.holes import holes_in
from kvlog_store.format.metadata import Header, State, Watermark
from kvlog_store.format.pages import EMPTY_PAGE, METADATA, PAGE_BYTES
from kvlog_store.fs import disk

_BATCH_PAGES = 64


@attrs.define
class Gap:
    start: int
    end: int
    after_us: int | None
    before_us: int | None = None


@attrs.define
class Tally:
    """A lane's intact frames so far."""

    messages: int = 0
    holes: int = 0
    end: int = 0
    last_us: int | None = None
    gaps: list[Gap] = attrs.Factory(list)
    unsupported: str | None = None
    """The first frame of a newer kind."""

    def count(self, frame: Frame) -> None:
        """Raises `CorruptionError` if its body holds no messages."""
        last = self.gaps[-1] if self.gaps and self.gaps[-1].end == frame.position else None
        if frame.body:
            self._decode(frame)
            self.last_us = frame.timestamp_us
            if last:
                last.before_us = frame.timestamp_us
        elif last:
            last.end = frame.end
        else:
            self.gaps.append(Gap(frame.position, frame.end, self.last_us))
        self.end = frame.end

    def _decode(self, frame: Frame) -> None:
        try:
            self.messages += len(decode_body(frame).contents)
        except UnsupportedFormatError as error:
            self.unsupported = self.unsupported or str(error)
        self.holes += holes_in(frame)


@attrs.define
class FileCheck(Findings):
    path: str = attrs.field(kw_only=True)
    header: Header | None = None
    state: State | None = None
    watermark: Watermark | None = None
    """Where its frames end, if that is known."""
    end: int | None = None
    """The position there."""
    holes: int = 0
    salvageable: bool = False
    """False if it is missing, or is another file of the log under this one's name."""


class FileChecker:
    def __init__(self, fd: int, path: str, writers: Writers, tally: Tally) -> None:
        self._fd = fd
        self._path = path
        self._writers = writers
        self._tally = tally
        self._read = functools.partial(read_pages, fd)
        self._result = FileCheck(path=path, salvageable=True)

    def run(self, lane: int, number: int, *, has_successor: bool) -> FileCheck:
        result, holes_before = self._result, self._tally.holes
        first_page = self._writers.settled(lambda: self._read(METADATA_PAGE, 1), _has_state)
        try:
            with contextlib.suppress(CorruptionError):
                result.state = metadata.decode_state(first_page, self._path)
            header = metadata.decode_header(first_page, self._path)
            if (header.lane, header.number) != (lane, number):
                result.salvageable, result.state = False, None
                raise CorruptionError("the file belongs elsewhere", self._path, 0)
            result.header = header
            self._check(first_page, header, has_successor)
        except CorruptionError as error:
            result.damage.append(finding_of(error))
            if result.salvageable:
                for saved in Salvage(self._fd).frames(self._tally.end, None):
                    self._tally.count(saved.frame)
        result.holes = self._tally.holes - holes_before
        return result

    def _check(self, first_page: bytes, header: Header, has_successor: bool) -> None:
        result = self._result
        state = metadata.decode_state(first_page, self._path)
        certain = state.sealed or self._writers.vouch_for(state.generation)
        known = state.watermark if certain else state.synced
        if state.sealed:
            result.watermark, result.end = known, known.position
        expected = metadata.encode_metadata_page(header, state)
        if len(first_page) == PAGE_BYTES and not _same_but_for_state(first_page, expected):
            result.damage.append(self._finding("unused bytes are not zero", 0))
        if has_successor and not state.sealed:
            result.damage.append(self._finding(NOT_SEALED, 0))
        self._check_frames(header, known)
        result.watermark = known if certain else self._count_unsynced(known)
        result.end = result.watermark.position
        if has_successor:
            result.damage += self._stale_parts(first_page, expected, result.watermark)
        elif not self._writers.present():
            notes = list(self._stale_parts(first_page, expected, result.watermark))
            if not self._writers.present():
                result.notes += [
                    attrs.evolve(note, problem=f"{note.problem}, as after a crash")
                    for note in notes
                ]

    def _check_frames(self, header: Header, end: Watermark) -> None:
        page, watermark = bytearray(EMPTY_PAGE), header.start
        batch: list[Frame] = []
        first_page = 1
        for frame, _, last_page, *_ in fragments.Walk(
            self._read, self._path, 1, 0, header.position, end
        ):
            self._count(frame, first_page)
            first_page = last_page
            batch.append(frame)
            if last_page >= watermark.page + _BATCH_PAGES:
                watermark, batch = self._compare(page, watermark, batch), []
        watermark = self._compare(page, watermark, batch)
        if watermark != end:
            raise CorruptionError("the file's state does not match its frames", self._path, 0)
        if fragments.cut_page(self._read(watermark.page, 1), watermark, self._path) != page:
            raise CorruptionError("the page's layout is damaged", self._path, watermark.page)

    def _count(self, frame: Frame, page: int) -> None:
        try:
            self._tally.count(frame)
        except CorruptionError as error:
            raise CorruptionError(error.problem, self._path, page) from error

    def _compare(self, page: bytearray, watermark: Watermark, frames: list[Frame]) -> Watermark:
        """Check the pages that these frames finish."""
        packed, new = fragments.pack(page, watermark, frames)
        for first in range(watermark.page, new.page, _BATCH_PAGES):
            count = min(_BATCH_PAGES, new.page - first)
            stored = self._read(first, count)
            for index in range(count):
                found = stored[index * PAGE_BYTES : (index + 1) * PAGE_BYTES]
                at = (first + index - watermark.page) * PAGE_BYTES
                if found != packed[at : at + PAGE_BYTES]:
                    raise CorruptionError("the page's layout is damaged", self._path, first + index)
        return new

    def _count_unsynced(self, synced: Watermark) -> Watermark:
        """Count what recovery would keep, and return its end."""
        watermark = fragments.find_watermark(self._read, self._path, synced)
        with contextlib.suppress(CorruptionError):  # a writer may be recovering it right now
            for frame, *_ in fragments.Walk(
                self._read, self._path, synced.page, synced.slots, synced.position, watermark
            ):
                self._tally.count(frame)
        return watermark

    def _stale_parts(
        self, first_page: bytes, expected: bytes, watermark: Watermark
    ) -> Iterator[Finding]:
        states = slice(metadata.STATE_AT, metadata.METADATA_BYTES)
        if first_page[states] != expected[states]:
            yield self._finding("the two copies of the file's state differ", 0)
        if not first_page.startswith(metadata.encode_queue_metadata(watermark)):
            yield self._finding("the disk-queue metadata does not match the frames", 0)
        stored = self._read(watermark.page, 1)
        last_page = fragments.cut_page(stored, watermark, self._path)
        if self._read(WRITE_PAGE, 1) != last_page:
            yield self._finding(f"the write page is not a copy of page {watermark.page}", 0)
        beyond = self._read(watermark.page + 1, 1)
        sealed = self._result.state is not None and self._result.state.sealed
        if stored != last_page:
            yield self._finding("there are bytes after the last frame", watermark.page)
        elif disk.size(self._fd) > watermark.file_bytes and (sealed or any(beyond)):
            yield self._finding("there are bytes after the last frame", watermark.page + 1)

    def _finding(self, problem: str, page: int) -> Finding:
        return Finding(problem=problem, file=self._path, page=page)


def _has_state(first_page: bytes) -> bool:
    places = metadata.STATE_AT, metadata.SPARE_STATE_AT
    return any(metadata.decode_state_copy(first_page, place) for place in places)


def _same_but_for_state(first_page: bytes, expected: bytes) -> bool:
    fixed = slice(METADATA.size, metadata.UNSURE_AT), slice(metadata.METADATA_BYTES, None)
    flags = first_page[metadata.UNSURE_AT] <= 1 and first_page[metadata.SYNCING_AT] <= 1
    return flags and all(first_page[part] == expected[part] for part in fixed)
