"""Frames to pages and back. No I/O: the caller supplies and stores the pages.

A fragment is a disk-queue record that starts with its kind. A WHOLE or FIRST fragment goes on with
the frame's envelope, which is never split. The rest of each fragment is a piece of the body. A
frame with an empty body is a gap: it takes up positions and holds no message.
"""

import contextlib
import mmap
import re
import struct
from collections.abc import Callable, Sequence

import xxhash

from kvlog_store.errors import CorruptionError
from kvlog_store.format import binary
from kvlog_store.format.frames import HEAD_BYTES, MAX_BODY_BYTES, MAX_POSITION, Frame
from kvlog_store.format.metadata import Watermark
from kvlog_store.format.pages import (
    COUNT,
    COUNT_OFFSET,
    EMPTY_PAGE,
    MAGIC,
    MAX_RECORD_BYTES,
    PAGE_BYTES,
    SLOT,
    slot_offset,
)

MIDDLE = 3
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, MIDDLE, 4

_FIELDS = struct.Struct("<QQqq")  # position, count, timestamp, running maximum of timestamps
_HEAD = struct.Struct("<BQ32s")  # kind, checksum, fields
_HEAD_BYTES = _HEAD.size
_PIECE_BYTES = MAX_RECORD_BYTES - 1
_MIDDLE_START = bytes([MAGIC, MIDDLE])
_MIDDLE_END = SLOT.pack(1, MAX_RECORD_BYTES) + COUNT.pack(1)
_BETWEEN_MIDDLES = _MIDDLE_END + _MIDDLE_START
_match_middle_pages = re.compile(
    b"(?s)(?:%s.{%d}%s)+" % (re.escape(_MIDDLE_START), _PIECE_BYTES, re.escape(_MIDDLE_END))
).match
_MAX_SLOTS = (COUNT_OFFSET - 1) // (SLOT.size + 1)
_LONGEST_READ_PAGES = 64
_SPILL_PIECES = 256
_NO_LAST_PAGE = 2**62

_hash = xxhash.xxh3_64_intdigest  # not in the .pxd, so that the fuzzer can replace it
_pack_fields, _pack_head, _pack_slot = _FIELDS.pack, _HEAD.pack, SLOT.pack_into
_new_watermark = tuple.__new__  # half the cost of Watermark(...), which each append pays


def pack(
    tail: bytearray, watermark: Watermark, frames: Sequence[Frame]
) -> tuple[bytes | bytearray, Watermark]:
    """Add frames after `watermark`, whose page is `tail`.

    Returns the pages from that one on, and the new watermark. `tail` becomes the last of them.
    """
    page, slots, used, items, position, newest_us, disorder_us = watermark
    finished: list[bytes | memoryview] = []
    for frame in frames:
        body = frame.body
        timestamp_us = frame.timestamp_us
        disorder_us = max(disorder_us, frame.disorder_after(newest_us))
        newest_us = max(newest_us, timestamp_us)
        fields = _pack_fields(position, frame.span, timestamp_us, newest_us)
        checksum = _hash(body, _hash(fields))
        position += frame.span

        room = COUNT_OFFSET - 4 * (slots + 1) - used - _HEAD_BYTES
        if room <= 0:
            finished.append(bytes(tail))
            tail[:] = EMPTY_PAGE
            page, slots, used, room = page + 1, 0, 1, MAX_RECORD_BYTES - _HEAD_BYTES
        if len(body) <= room:
            fragment = _pack_head(_WHOLE, checksum, fields) + body
        else:
            view = memoryview(body)
            _put(tail, slots, used, _pack_head(_FIRST, checksum, fields) + view[:room])
            finished.append(bytes(tail))
            *middles, last = [
                view[at : at + _PIECE_BYTES] for at in range(room, len(body), _PIECE_BYTES)
            ]
            if middles:
                pieces: list[bytes | memoryview] = [_BETWEEN_MIDDLES] * (2 * len(middles) + 1)
                pieces[0], pieces[1::2], pieces[-1] = _MIDDLE_START, middles, _MIDDLE_END
                finished += pieces
            tail[:] = EMPTY_PAGE
            page, slots, used = page + 1 + len(middles), 0, 1
            items += 1 + len(middles)
            fragment = bytes([_LAST]) + last
        used = _put(tail, slots, used, fragment)
        slots += 1
        items += 1
    data = b"".join([*finished, tail]) if finished else tail
    return data, _new_watermark(
        Watermark, (page, slots, used, items, position, newest_us, disorder_us)
    )


def _put(page: bytearray, slot: int, used: int, fragment: bytes) -> int:
    end = used + len(fragment)
    page[used:end] = fragment
    _pack_slot(page, COUNT_OFFSET - 4 * (slot + 1), used, end - used)
    page[COUNT_OFFSET], page[COUNT_OFFSET + 1] = (slot + 1) & 0xFF, (slot + 1) >> 8
    return end


def cut_page(page: bytes, watermark: Watermark, path: str) -> bytearray:
    """The watermark's page as it was when `watermark` was the end."""
    if len(page) < PAGE_BYTES:
        raise CorruptionError("the file is cut short", path, watermark.page)
    slots, used = watermark.slots, watermark.used
    slots_at = COUNT_OFFSET - 4 * slots
    if page[0] != MAGIC or (slots and sum(SLOT.unpack_from(page, slots_at)) != used):
        raise CorruptionError("the page's layout is damaged", path, watermark.page)
    cut = bytearray(page)
    cut[used:slots_at] = bytes(max(0, slots_at - used))
    cut[COUNT_OFFSET:] = COUNT.pack(slots)
    return cut


Found = tuple[Frame, int, int, int, int, int]
"""A frame; the running maximum of timestamps; and the page, slots, used bytes and fragments walked
at its end."""


class Walk:
    """Gives the checked frames from (`page`, `slot`) up to `end`, or raises `CorruptionError`.

    `read_pages(first, count)` gives the file's pages. The first frame must be at `position`; with
    None, the walk finds its footing at the first frame that starts there or later, and may give
    up after page `footing_by`. Without an `end` it goes on until something is wrong, if only that
    the file is over. Its first read has `span` pages, and each further one more, so that a seek or
    a reader at the lane's end reads little.

    It keeps no frame that it has given. After an exception it is of no further use.
    """

    def __init__(
        self,
        read_pages: Callable[[int, int], bytes],
        path: str,
        page: int,
        slot: int,
        position: int | None,
        end: Watermark | None,
        footing_by: int | None = None,
        span: int = 2,
    ) -> None:
        self._read_pages = read_pages
        self._path = path
        self._end = end
        self._last_page = _NO_LAST_PAGE if end is None else end.page
        self._footing_by = _NO_LAST_PAGE if footing_by is None else footing_by
        self._span = span
        if position is not None and position >= 2**63:
            raise CorruptionError(f"position {position} is missing", path, page)
        self._position = -1 if position is None else position
        """That of the next frame, or -1 until the walk has found its footing."""
        self._page, self._slot = page, slot
        self._passed_page, self._passed_slot = page, slot
        self._used = self._walked = self._newest_us = 0
        self._chunk = b""
        self._base = 0
        """Where `_page` is in `_chunk`."""
        self._slots = -1
        """How many `_page` has, or -1 until it has been looked at."""

    def __iter__(self) -> "Walk":
        return self

    def __next__(self) -> Found:
        if (frame := self._next_frame()) is None:
            raise StopIteration
        return frame, self._newest_us, self._page, self._slot, self._used, self._walked

    def passed(self) -> tuple[int, int, int]:
        """The page, slot and position at which the last sound frame ended, even after an error."""
        return self._passed_page, self._passed_slot, self._position

    def take(
        self,
        frames: list[Frame],
        start: int,
        stop: int | None,
        room: int,
        place_of: Callable[[int, int, int], int] | None,
    ) -> bool:
        """Add those to `frames` that are no gaps, end after `start`, and begin before `stop`.

        True if it stopped because their bodies have filled `room`. A frame's place comes from
        the page and slot at which the one before it ended, and its own last page.
        """
        while stop is None or self._position < stop:
            page, slot = self._passed_page, self._passed_slot
            if (frame := self._next_frame()) is None:
                break
            if self._position > start and (size := len(frame.body)):
                if place_of is not None:
                    frame.place = place_of(page, slot, self._page)
                frames.append(frame)
                if (room := room - size) <= 0:
                    return True
        return False

    def _next_frame(self) -> Frame | None:
        while self._slot < self._slots or self._find_fragment(None):
            at = self._take_fragment()
            chunk, stop, first_page = self._chunk, self._base + self._used, self._page
            kind = chunk[at]
            body: bytes | memoryview
            if kind == _WHOLE and stop - at >= _HEAD_BYTES:
                body = binary.cut(chunk, at + _HEAD_BYTES, stop)
            elif kind == _FIRST and stop - at >= _HEAD_BYTES:
                body = self._join(memoryview(chunk)[at + _HEAD_BYTES : stop])
            elif self._position < 0 and _MIDDLE <= kind <= _LAST:
                continue
            else:
                raise CorruptionError("a fragment is out of place", self._path, first_page)
            checksum, position, span, timestamp_us, newest_us = binary.envelope_at(chunk, at + 1)
            found = _hash(body, _hash(binary.cut(chunk, at + 9, at + _HEAD_BYTES)))
            if found != checksum:
                extent = "" if self._page == first_page else f" that runs on to page {self._page}"
                raise CorruptionError(f"wrong checksum in a frame{extent}", self._path, first_page)
            if position > MAX_POSITION or span > MAX_POSITION - position:
                raise CorruptionError("a frame's position is too large", self._path, first_page)
            frame = Frame.__new__(Frame)  # compiled, this makes no Python integers
            frame.span, frame.timestamp_us, frame.body = span, timestamp_us, body
            frame.position, frame.place = position, 0
            if frame.position != self._position >= 0:
                raise self._missing(first_page)
            self._position, self._newest_us = frame.position + frame.span, newest_us
            self._passed_page, self._passed_slot = self._page, self._slot
            return frame
        if self._end is not None and 0 <= self._position != self._end.position:
            raise self._missing(self._last_page)
        return None

    def _missing(self, page: int) -> CorruptionError:
        position = None if self._position < 0 else self._position
        return CorruptionError(f"position {position} is missing", self._path, page)

    def _take_fragment(self) -> int:
        """Move past the next slot, and return where in the chunk its fragment starts."""
        self._slot += 1
        offset, size = binary.pair_at(self._chunk, self._base + COUNT_OFFSET - 4 * self._slot)
        self._used = offset + size
        if not 0 < offset < self._used <= COUNT_OFFSET - 4 * self._slots:
            raise CorruptionError(
                "a slot points outside the page's records", self._path, self._page
            )
        self._walked += 1
        return self._base + offset

    def _join(self, first: memoryview) -> bytes | memoryview:
        """The body that starts with this piece."""
        pieces, first_page = [first], self._page
        spilled = None  # a large body's earlier pieces, so that their pages can go
        while not self._find_fragment(pieces):
            if self._page > self._last_page:
                raise self._missing(self._last_page)
            spilled = spilled or _room_for_a_body()
            self._spill(pieces, spilled, first_page)
        at = self._take_fragment()
        if self._chunk[at] != _LAST:
            raise CorruptionError("a fragment is out of place", self._path, self._page)
        pieces.append(memoryview(self._chunk)[at + 1 : self._base + self._used])
        if spilled is None:
            return b"".join(pieces)
        self._spill(pieces, spilled, first_page)
        return memoryview(spilled)[: spilled.tell()].toreadonly()

    def _spill(self, pieces: list[memoryview], spilled: mmap.mmap, first_page: int) -> None:
        try:
            for piece in pieces:
                spilled.write(piece)
        except ValueError:
            raise CorruptionError("a frame never ends", self._path, first_page) from None
        pieces.clear()

    def _find_fragment(self, pieces: list[memoryview] | None) -> bool:
        """Go to a page with a slot that has not been taken. False if there is none.

        Within a frame, the middle pages on the way go to `pieces`. Once those are many, it also
        gives False, and goes on in the next call.
        """
        while self._slot >= self._slots:
            if self._slots >= 0:
                self._page, self._base = self._page + 1, self._base + PAGE_BYTES
                self._slot, self._slots = 0, -1
            if self._page > self._last_page:
                return False
            if self._base + PAGE_BYTES > len(self._chunk):
                if pieces is None and self._position < 0 and self._page > self._footing_by:
                    return False
                if pieces is not None and len(pieces) > _SPILL_PIECES:
                    return False
                self._read()
            if (pieces is not None or self._position < 0) and self._pass_middle_pages(pieces):
                continue
            chunk, base = self._chunk, self._base
            slots = chunk[base + COUNT_OFFSET] | chunk[base + COUNT_OFFSET + 1] << 8
            if self._page == self._last_page and self._end is not None:
                slots = self._end.slots  # a writer may be changing this page's count right now
            if chunk[base] != MAGIC or slots > _MAX_SLOTS:
                raise CorruptionError("not a record page", self._path, self._page)
            self._slots = slots
        return True

    def _read(self) -> None:
        self._chunk, self._base = b"", 0
        self._chunk = self._read_pages(
            self._page, min(self._span, self._last_page - self._page + 1)
        )
        self._span = min(self._span * 4, _LONGEST_READ_PAGES)
        if len(self._chunk) < PAGE_BYTES:
            raise CorruptionError("the file is cut short", self._path, self._page)

    def _pass_middle_pages(self, pieces: list[memoryview] | None) -> bool:
        """Go past the chunk's next pages that hold one full MIDDLE fragment each, if any do."""
        chunk, base = self._chunk, self._base
        if chunk[base + 1] != _MIDDLE or not (run := _match_middle_pages(chunk, base)):
            return False
        stop = run.end()
        if pieces is not None:
            view = memoryview(chunk)
            pieces += [view[at : at + _PIECE_BYTES] for at in range(base + 2, stop, PAGE_BYTES)]
        count = (stop - base) // PAGE_BYTES
        self._page, self._base, self._walked = self._page + count, stop, self._walked + count
        return True


def _room_for_a_body() -> mmap.mmap:
    """Memory that is taken only as it is written, so that a growing body is never moved."""
    room = mmap.mmap(-1, MAX_BODY_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # small pages cost a fault each
        room.madvise(mmap.MADV_HUGEPAGE)
    return room


def unfinished_frame(
    read_pages: Callable[[int, int], bytes], page: int, slot: int, position: int, end: Watermark
) -> Frame | None:
    """The next frame, unchecked and without its body, if it runs on past the page it starts in.

    Its time is that of its first message.
    """
    data = read_pages(page, 3).ljust(3 * PAGE_BYTES, b"\0")
    if page < end.page and slot >= COUNT.unpack_from(data, COUNT_OFFSET)[0]:
        data, slot = data[PAGE_BYTES:], 0
    offset, size = SLOT.unpack_from(data, slot_offset(slot))
    if offset + _HEAD_BYTES < COUNT_OFFSET:
        kind, _, fields = _HEAD.unpack_from(data, offset)
        found_at, span, timestamp_us, _ = _FIELDS.unpack(fields)
        if kind == _FIRST and found_at == position and position + span < 2**63:
            head = data[offset + _HEAD_BYTES : offset + size] + data[PAGE_BYTES + 2 :][:HEAD_BYTES]
            return Frame(span, Frame(span, timestamp_us, head).first_us, b"", position)
    return None


def find_watermark(
    read_pages: Callable[[int, int], bytes], path: str, known: Watermark
) -> Watermark:
    """The end of the intact frames that follow `known`."""
    watermark = known
    frames = Walk(read_pages, path, known.page, known.slots, known.position, None)
    try:
        for frame, newest_us, page, slots, used, walked in frames:
            disorder_us = max(watermark.disorder_us, frame.disorder_after(watermark.newest_us))
            watermark = Watermark(
                page, slots, used, known.items + walked, frame.end, newest_us, disorder_us
            )
    except CorruptionError:
        pass  # after the synced mark, the first bad byte is simply where the frames end
    return watermark
