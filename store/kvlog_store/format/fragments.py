"""Frames to pages and back. No I/O: the caller supplies and stores the pages.

A fragment is a disk-queue record that starts with its kind. A WHOLE or FIRST fragment goes on with
the frame's envelope, which is never split. The rest of each fragment is a piece of the body. A
frame with an empty body is a gap: it takes up positions and holds no message.
"""

import io
import struct
from collections.abc import Callable, Iterator, Sequence

import xxhash

from kvlog_store.errors import CorruptionError
from kvlog_store.format.frames import MAX_BODY_BYTES, Frame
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

WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4

_FIELDS = struct.Struct("<QQqq")  # position, count, timestamp, running maximum of timestamps
_HEAD = struct.Struct("<BQ32s")  # kind, checksum, fields
_HEAD_BYTES = _HEAD.size
_PIECE_BYTES = MAX_RECORD_BYTES - 1
_MIDDLE_START = bytes([MAGIC, MIDDLE])
_MIDDLE_END = SLOT.pack(1, MAX_RECORD_BYTES) + COUNT.pack(1)
_BETWEEN_MIDDLES = _MIDDLE_END + _MIDDLE_START
_MIDDLE_COLUMNS = [
    (offset, bytes([byte]))
    for offset, byte in (
        *enumerate(_MIDDLE_START),
        *enumerate(_MIDDLE_END, PAGE_BYTES - len(_MIDDLE_END)),
    )
]
_MAX_SLOTS = (COUNT_OFFSET - 1) // (SLOT.size + 1)
_LONGEST_READ_PAGES = 64
_SPILL_PIECES = 256

_hash = xxhash.xxh3_64_intdigest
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
        if timestamp_us >= newest_us:
            newest_us = timestamp_us
        else:
            disorder_us = max(disorder_us, newest_us - timestamp_us)
        fields = _FIELDS.pack(position, frame.span, timestamp_us, newest_us)
        checksum = _hash(body, _hash(fields))
        position += frame.span

        room = COUNT_OFFSET - 4 * (slots + 1) - used - _HEAD_BYTES
        if room <= 0:
            finished.append(bytes(tail))
            tail[:] = EMPTY_PAGE
            page, slots, used, room = page + 1, 0, 1, MAX_RECORD_BYTES - _HEAD_BYTES
        if len(body) <= room:
            fragment = _HEAD.pack(WHOLE, checksum, fields) + body
        else:
            view = memoryview(body)
            _put(tail, slots, used, _HEAD.pack(FIRST, checksum, fields) + view[:room])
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
            fragment = bytes([LAST]) + last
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
    SLOT.pack_into(page, COUNT_OFFSET - 4 * (slot + 1), used, end - used)
    COUNT.pack_into(page, COUNT_OFFSET, slot + 1)
    return end


def cut_page(page: bytes, watermark: Watermark, path: str) -> bytearray:
    """The watermark's page as it was when `watermark` was the end."""
    if len(page) < PAGE_BYTES:
        raise CorruptionError("the file is cut short", path, watermark.page)
    slots_at = COUNT_OFFSET - SLOT.size * watermark.slots
    if page[0] != MAGIC or (
        watermark.slots and sum(SLOT.unpack_from(page, slots_at)) != watermark.used
    ):
        raise CorruptionError("the page's layout is damaged", path, watermark.page)
    records = page[: watermark.used].ljust(slots_at, b"\0")
    return bytearray(records + page[slots_at:COUNT_OFFSET] + COUNT.pack(watermark.slots))


Found = tuple[Frame, int, int, int, int, int]
"""A frame; the running maximum of timestamps; and the page, slots, used bytes and fragments walked
at its end."""


def walk(
    read_pages: Callable[[int, int], bytes],
    path: str,
    page: int,
    slot: int,
    position: int | None,
    end: Watermark | None,
    footing_by: int | None = None,
    span: int = 2,
) -> Iterator[Found]:
    """Yield the checked frames from (`page`, `slot`) up to `end`, or raise `CorruptionError`.

    `read_pages(first, count)` gives the file's pages. The first frame must be at `position`; with
    None, the walk finds its footing at the first frame that starts there or later, and may give
    up after page `footing_by`. Without an `end` it goes on until something is wrong, if only that
    the file is over. Its first read has `span` pages, and each further one more, so that a seek or
    a reader at the lane's end reads little.
    """
    last_page = 2**62 if end is None else end.page
    pieces: list[memoryview] = []
    spilled: io.BytesIO | None = None  # a large body's earlier pieces, so that their pages can go
    ready: list[Frame] = []  # a frame is yielded from here, so that a paused walk does not keep it
    checksum = first_page = walked = 0
    fields = b""
    while page <= last_page:
        if footing_by is not None and page > footing_by and position is None and not pieces:
            return
        chunk = read_pages(page, min(span, last_page - page + 1))
        span = min(span * 4, _LONGEST_READ_PAGES)
        if len(chunk) < PAGE_BYTES:
            raise CorruptionError("the file is cut short", path, page)
        if len(pieces) > _SPILL_PIECES:
            spilled = spilled or io.BytesIO()
            spilled.writelines(pieces[:-1])
            del pieces[:-1]
            if spilled.tell() > MAX_BODY_BYTES:
                raise CorruptionError("a frame never ends", path, first_page)
        view = memoryview(chunk)
        base = 0
        while base + PAGE_BYTES <= len(chunk):
            if (pieces or position is None) and (run := _middle_pages(chunk, base)):
                stop = base + run * PAGE_BYTES
                if pieces:
                    starts = range(base + len(_MIDDLE_START), stop, PAGE_BYTES)
                    pieces += [view[at : at + _PIECE_BYTES] for at in starts]
                base, page, walked = stop, page + run, walked + run
                continue
            top = base + COUNT_OFFSET
            # A writer may be changing the last page's count right now.
            slots = end.slots if end and page == last_page else COUNT.unpack_from(chunk, top)[0]
            if chunk[base] != MAGIC or slots > _MAX_SLOTS:
                raise CorruptionError("not a record page", path, page)
            limit = COUNT_OFFSET - 4 * slots
            while slot < slots:
                slot += 1
                offset, size = SLOT.unpack_from(chunk, top - 4 * slot)
                used = offset + size
                if not 0 < offset < used <= limit:
                    raise CorruptionError("a slot points outside the page's records", path, page)
                walked += 1
                at = base + offset
                kind = chunk[at]
                body: bytes | memoryview
                if WHOLE <= kind <= FIRST and not pieces and size >= _HEAD_BYTES:
                    _, checksum, fields = _HEAD.unpack_from(chunk, at)
                    first_page = page
                    body = view[at + _HEAD_BYTES : at + size]
                    if kind == FIRST:
                        pieces.append(body)
                        continue
                elif kind == LAST and pieces:
                    pieces.append(view[at + 1 : at + size])
                    if spilled:
                        spilled.writelines(pieces)
                        body, spilled = spilled.getvalue(), None  # this makes no copy
                    else:
                        body = b"".join(pieces)
                    pieces = []
                elif position is None and kind in (MIDDLE, LAST) and not pieces:
                    continue
                else:
                    raise CorruptionError("a fragment is out of place", path, page)
                if _hash(body, _hash(fields)) != checksum:
                    extent = "" if page == first_page else f" that runs on to page {page}"
                    raise CorruptionError(f"wrong checksum in a frame{extent}", path, first_page)
                found_at, count, timestamp_us, newest_us = _FIELDS.unpack(fields)
                if found_at != position and position is not None:
                    raise CorruptionError(f"position {position} is missing", path, first_page)
                position = found_at + count
                ready.append(Frame(count, timestamp_us, body, found_at))
                del body
                yield ready.pop(), newest_us, page, slot, used, walked
            base, page, slot = base + PAGE_BYTES, page + 1, 0
    if end and (pieces or position not in (None, end.position)):
        raise CorruptionError(f"position {position} is missing", path, end.page)


def unfinished_frame(
    read_pages: Callable[[int, int], bytes], page: int, slot: int, position: int, end: Watermark
) -> Frame | None:
    """The next frame, unchecked and without its body, if it runs on past the page it starts in."""
    data = read_pages(page, 2).ljust(2 * PAGE_BYTES, b"\0")
    if page < end.page and slot >= COUNT.unpack_from(data, COUNT_OFFSET)[0]:
        data, slot = data[PAGE_BYTES:], 0
    offset, _ = SLOT.unpack_from(data, slot_offset(slot))
    if offset + _HEAD_BYTES < COUNT_OFFSET:
        kind, _, fields = _HEAD.unpack_from(data, offset)
        found_at, span, timestamp_us, _ = _FIELDS.unpack(fields)
        if kind == FIRST and found_at == position:
            return Frame(span, timestamp_us, b"", position)
    return None


def _middle_pages(chunk: bytes, base: int) -> int:
    """How many pages from `base` on hold one full MIDDLE fragment each.

    Most pages do. Checking them a byte column at a time keeps the loop over them in C.
    """
    if not chunk.startswith(_MIDDLE_START, base):
        return 0
    run = (len(chunk) - base) // PAGE_BYTES
    for offset, byte in _MIDDLE_COLUMNS:
        column = chunk[base + offset : base + run * PAGE_BYTES : PAGE_BYTES]
        run -= len(column.lstrip(byte))
    return run


def find_watermark(
    read_pages: Callable[[int, int], bytes], path: str, known: Watermark
) -> Watermark:
    """The end of the intact frames that follow `known`."""
    watermark = known
    frames = walk(read_pages, path, known.page, known.slots, known.position, None)
    try:
        for frame, newest_us, page, slots, used, walked in frames:
            disorder_us = max(watermark.disorder_us, newest_us - frame.timestamp_us)
            watermark = Watermark(
                page, slots, used, known.items + walked, frame.end, newest_us, disorder_us
            )
    except CorruptionError:
        pass  # after the synced mark, the first bad byte is simply where the frames end
    return watermark
