"""Finds the intact frames in a damaged page file.

Only a frame's checksum is believed. Slots, counts and kinds merely suggest where to look, so
damage to them loses nothing. A frame is looked for only where a slot points or another frame ends,
never inside a body: a message may itself hold a page file.
"""

import errno
import heapq
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.format.fragments import MIDDLE
from kvlog_store.format.frames import MAX_BODY_BYTES, Frame, decode_body
from kvlog_store.format.pages import (
    COUNT_OFFSET,
    MAX_RECORD_BYTES,
    PAGE_BYTES,
    SLOT,
    page_offset,
    slot_offset,
)
from kvlog_store.fs import disk

METADATA_PAGE, WRITE_PAGE = -1, 0
"""The numbers that `page_offset` takes to a file's first two pages."""

_HEAD = struct.Struct("<BQQQqq")
_FIELDS_AT = 9
_RECORDS_END = 1 + MAX_RECORD_BYTES
_MOST_SLOTS = COUNT_OFFSET // (_HEAD.size + SLOT.size) + 2
_FULL_SLOT = SLOT.pack(1, MAX_RECORD_BYTES)


def read_pages(fd: int, first: int, count: int) -> bytes:
    """A page that the disk cannot read comes back as zeros, and so is damage like any other."""
    try:
        return disk.pread(fd, count * PAGE_BYTES, page_offset(first))
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    if count == 1:
        return bytes(PAGE_BYTES)
    return b"".join(read_pages(fd, page, 1) for page in range(first, first + count))


class Saved(NamedTuple):
    frame: Frame
    newest_us: int
    """The running maximum of timestamps, as it was stored with the frame."""
    ends_in_write_page: bool


class _Match(NamedTuple):
    body: bytes
    pages_on: int
    last_page: bytes
    end: int


def _slots(page: bytes) -> list[tuple[int, int]]:
    """As many as a page can have, whatever its count says. The surplus ones are noise."""
    return list(SLOT.iter_unpack(page[slot_offset(_MOST_SLOTS - 1) : COUNT_OFFSET]))[::-1]


def _middle_signs(page: bytes) -> tuple[bool, bool]:
    return page[1] == MIDDLE, page.startswith(_FULL_SLOT, _RECORDS_END)


def _readable(frame: Frame) -> bool:
    try:
        return not frame.body or bool(decode_body(frame))
    except UnsupportedFormatError:
        return True  # its checksum holds, so a newer kvlog can read it
    except CorruptionError:
        return False


class Salvage:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._last_page = (disk.size(fd) - 1) // PAGE_BYTES - 1
        self._write_page = self._page(WRITE_PAGE)

    def frames(self, start: int, end: int | None) -> Iterator[Saved]:
        """Those between two positions, in order, gap frames too."""
        sources = self._scan(1, self._last_page), self._scan(WRITE_PAGE, WRITE_PAGE)
        for saved in heapq.merge(*sources, key=lambda saved: saved.frame.position):
            frame = saved.frame
            if start <= frame.position and (end is None or frame.end <= end) and _readable(frame):
                start = frame.end
                yield saved

    def _page(self, number: int) -> bytes:
        return read_pages(self._fd, number, 1).ljust(PAGE_BYTES, b"\0")

    def _scan(self, number: int, last: int) -> Iterator[Saved]:
        offset = 1
        while number <= last:
            page = self._page(number)
            slots = [] if all(_middle_signs(page)) else _slots(page)
            edges = {edge for at, size in slots for edge in (at, at + size) if edge <= _RECORDS_END}
            cuts = sorted(edges)
            pages_on = 0
            while slots and not pages_on and offset + _HEAD.size <= _RECORDS_END:
                _, _, position, count, timestamp_us, newest_us = _HEAD.unpack_from(page, offset)
                later = [cut for cut in cuts if cut > offset]
                plausible = 0 < count < 2**48 and position < 2**48 and timestamp_us <= newest_us
                if plausible and (match := self._match(number, page, offset, later, slots)):
                    frame = Frame(count, timestamp_us, match.body, position)
                    yield Saved(frame, newest_us, match.last_page == self._write_page)
                    pages_on, offset = match.pages_on, match.end
                else:
                    offset = later[0] if later else PAGE_BYTES
            if not pages_on:
                pages_on, offset = 1, 1
            number += pages_on

    def _match(
        self, number: int, page: bytes, start: int, cuts: list[int], slots: list[tuple[int, int]]
    ) -> _Match | None:
        """The body that fits the envelope at `start`. The likely ends are tried first."""
        checksum = _HEAD.unpack_from(page, start)[1]
        body_at = start + _HEAD.size
        seed = xxhash.xxh3_64_intdigest(page[start + _FIELDS_AT : body_at])

        def whole(ends: list[int] | range) -> _Match | None:
            for end in ends:
                if xxhash.xxh3_64_intdigest(page[body_at:end], seed) == checksum and end >= body_at:
                    return _Match(page[body_at:end], 0, page, end)
            return None

        if match := whole(cuts):
            return match
        for slot, (at, size) in enumerate(slots):
            end = slot_offset(slot)  # a FIRST fragment fills the page up to its own slot
            if at == start or start + size == end:
                first = page[body_at:end]
                if match := self._continued(number, first, seed, checksum):
                    return match
        return whole(range(body_at, _RECORDS_END + 1))

    def _continued(self, number: int, first: bytes, seed: int, checksum: int) -> _Match | None:
        pieces = [first]
        so_far = xxhash.xxh3_64(first, seed)
        for pages_on in range(1, MAX_BODY_BYTES // (MAX_RECORD_BYTES - 1) + 3):
            page = self._page(number + pages_on)
            signs = _middle_signs(page)
            for version in () if all(signs) else (page, self._write_page):
                stated = min(1 + SLOT.unpack_from(version, _RECORDS_END)[1], _RECORDS_END)
                for end in itertools.chain([stated], range(3, _RECORDS_END + 1)):
                    attempt = so_far.copy()
                    attempt.update(version[2:end])
                    if attempt.intdigest() == checksum:
                        return _Match(b"".join([*pieces, version[2:end]]), pages_on, version, end)
            if not any(signs):
                break
            pieces.append(page[2:_RECORDS_END])
            so_far.update(pieces[-1])
        return None
