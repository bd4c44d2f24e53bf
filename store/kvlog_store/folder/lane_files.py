"""Looks at a lane's files without a lock, beside writers, and keeps no descriptor.

A lane's files are numbered without holes. The `lanes` table gives the oldest and the newest, so a
file that is absent between them is damage and not retention. The newest may lag by a crash: the
true one is the first that is not sealed or has no successor.
"""

import bisect
import contextlib
import operator
import os
import time
from typing import NamedTuple

import msgspec

from kvlog_store.errors import CorruptionError
from kvlog_store.folder import layout, tables
from kvlog_store.folder.holes import NO_HOLES, Holes
from kvlog_store.format import fragments, metadata
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import Header, State, Watermark
from kvlog_store.format.pages import PAGE_BYTES, page_offset
from kvlog_store.fs import disk

NOT_SEALED = "the file has a successor but is not sealed"

Spans = tuple[tuple[int, int], ...]
_LIST_LIMIT_BYTES = 16 * 1024 * 1024


class Ends(msgspec.Struct, frozen=True, array_like=True):
    """A lane's row in the `lanes` table. With `oldest` above `newest` the lane has no file."""

    oldest: int = 1
    newest: int = 0
    position: int = 0
    """This and the fields below describe the lane just before its oldest file."""
    newest_us: int = metadata.NEVER_US
    disorder_us: int = 0
    bytes_before: int = 0


class PageFile(NamedTuple):
    """A file as it was when it was looked at."""

    path: str
    header: Header
    state: State

    def walk(
        self, page: int, slot: int, position: int | None, footing_by: int | None = None
    ) -> fragments.Walk:
        return fragments.Walk(
            self.read_pages, self.path, page, slot, position, self.watermark, footing_by
        )

    def read_pages(self, first: int, count: int) -> bytes:
        return disk.read_at(self.path, count * PAGE_BYTES, page_offset(first))

    def is_current(self) -> bool:
        """Whether the file still has this state."""
        state = metadata.encode_state(*self.state)
        try:
            return disk.read_at(self.path, len(state), metadata.STATE_AT) == state
        except FileNotFoundError:
            return False

    @property
    def watermark(self) -> Watermark:
        return self.state.watermark


def ends_after(header: Header, watermark: Watermark) -> Ends:
    """The lane's ends once this file and those before it are gone: where the next one starts."""
    size = header.bytes_before + watermark.file_bytes
    return Ends(
        header.number + 1,
        header.number,
        watermark.position,
        watermark.newest_us,
        watermark.disorder_us,
        size,
    )


def lane_bytes(ends: Ends, newest: PageFile | None, holes: Holes) -> int:
    if newest is None:
        return 0
    total = newest.header.bytes_before + newest.watermark.file_bytes - ends.bytes_before
    return max(0, total - holes.freed_bytes(ends.oldest)) if holes.files else total


class RemovedError(Exception):
    """Retention took a file while it was being looked at. Start again from the lane's ends."""


def continuing(frames: list[Frame], end: int, path: str) -> list[Frame]:
    """Those of a lane's journaled frames that it lacks, if it ends at `end` in `path`."""
    lacking = frames[bisect.bisect_right(frames, end, key=operator.attrgetter("end")) :]
    if lacking and end + sum(map(operator.attrgetter("span"), lacking)) != lacking[-1].end:
        raise missing_before_journal(end, path)
    return lacking


def missing_before_journal(position: int, path: str) -> CorruptionError:
    return CorruptionError(
        f"position {position} is missing, and the journal goes on after it", path
    )


class LaneFiles:
    def __init__(self, log_folder: str, lane: int, buckets: int) -> None:
        self.lane = lane
        self.path = layout.lane_folder(log_folder, lane, buckets)
        self._table = tables.Table(os.path.join(log_folder, layout.LANES), Ends)
        self.gaps_path = os.path.join(self.path, layout.GAPS)
        self.holes_path = os.path.join(self.path, layout.HOLES)

    def ends(self) -> Ends:
        ends = self._table.read(self.lane)
        if ends is None:
            problem = f"the record of lane {os.path.basename(self.path)} is damaged or missing"
            page = self.lane * tables.ROW_BYTES // PAGE_BYTES
            raise CorruptionError(problem, self._table.path, page)
        return ends

    def save_ends(self, ends: Ends, why: str) -> None:
        self._table.write(self.lane, ends, why)

    def file_path(self, number: int) -> str:
        return layout.page_file(self.path, number)

    def absence(self, number: int) -> Exception:
        """What it means that a file was not found."""
        if number < self.ends().oldest:
            return RemovedError()
        return CorruptionError("the file is missing", self.file_path(number), 0)

    def look(self, number: int) -> PageFile:
        path = self.file_path(number)
        attempts = tables.READ_ATTEMPTS
        while True:
            try:
                data = disk.read_at(path, metadata.METADATA_BYTES, 0)
            except FileNotFoundError:
                raise self.absence(number) from None
            header = metadata.decode_header(data, path)
            if (header.lane, header.number) != (self.lane, number):
                raise CorruptionError("the file belongs elsewhere", path, 0)
            try:
                state = metadata.decode_state(data, path)
                return PageFile(path, header, state)
            except CorruptionError:
                attempts -= 1
                if not attempts:
                    raise
                time.sleep(0.0001)

    def newest(self) -> tuple[Ends, PageFile | None]:
        while True:
            ends = self.ends()
            number = ends.newest
            try:
                file = self.look(number) if number >= ends.oldest else None
                while (not file or file.state.sealed) and disk.exists(self.file_path(number + 1)):
                    number += 1
                    file = self.look(number)
            except RemovedError:
                continue
            return ends, file

    def gaps(self) -> Spans:
        """The spans that gap frames cover. Only counts of messages depend on this list."""
        return self.listed_gaps() or ()

    def listed_gaps(self) -> Spans | None:
        """None if the list is damaged."""
        record = disk.read_or_none(self.gaps_path, _LIST_LIMIT_BYTES)
        return () if record is None else tables.decode_record(record, Spans)

    def save_gaps(self, gaps: Spans, why: str) -> None:
        disk.replace_file(self.gaps_path, tables.encode_record(gaps), why)

    def holes(self) -> Holes:
        return self.listed_holes() or NO_HOLES

    def listed_holes(self) -> Holes | None:
        """None if the list is damaged."""
        record = disk.read_or_none(self.holes_path, _LIST_LIMIT_BYTES)
        return NO_HOLES if record is None else tables.decode_record(record, Holes)

    def save_holes(self, holes: Holes, why: str) -> None:
        disk.replace_file(self.holes_path, tables.encode_record(holes), why)

    def after_merge(self, ends: Ends, holes: Holes) -> Ends:
        """`ends` without what the pending file has taken in or cut off, if it is in place."""
        if holes.pending is not None and holes.pending >= ends.oldest:
            with contextlib.suppress(CorruptionError, RemovedError):
                header = self.look(holes.pending).header
                if holes.pending == ends.oldest and header.position > ends.position:
                    return msgspec.structs.replace(
                        ends, position=header.position, newest_us=header.newest_us
                    )
                if (header.position, header.bytes_before) == (ends.position, ends.bytes_before):
                    return msgspec.structs.replace(ends, oldest=holes.pending)
        return ends

    def numbers_before(self, oldest: int) -> list[int]:
        numbers = map(layout.page_file_number, disk.listdir(self.path))
        return [number for number in numbers if number is not None and number < oldest]

    def remove_before(self, oldest: int) -> None:
        """Also what an earlier crash has left."""
        for number in self.numbers_before(oldest):
            disk.unlink(self.file_path(number))
