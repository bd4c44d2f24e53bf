"""A lane's newest file, open for appending. Its user holds the lane's lock.

Rules:

- Every page, the unfinished last one too, is written at its final offset, and only read from
  there. The mapped write page is a copy for disk-queue readers. It is reused in place, so nothing
  can rest on it after a power cut or beside a writer.
- Rewriting the last page only adds to it, so a torn rewrite spares the frames that it had.
- The state is published after the data is written, and after its sync if that is not left to the
  journal. Readers stop at its watermark. It reaches the disk with the next sync.
- The activity byte is set while the data and the state may disagree.
- A failed sync is never just retried, since the kernel may have marked the pages clean. Recovery
  checks everything after the synced mark and writes it again. Every sync is announced in the file
  beforehand, because its caller may not live to tell that it failed.
"""

import contextlib
import os
from collections.abc import Callable, Sequence

from kvlog_store.diagnostics import logger
from kvlog_store.errors import CorruptionError
from kvlog_store.folder import layout
from kvlog_store.folder.journal_reader import continuing
from kvlog_store.folder.lane_files import PageFile
from kvlog_store.format import fragments, metadata
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import (
    ACTIVITY_AT,
    IDLE,
    METADATA_BYTES,
    SPARE_STATE_AT,
    STATE_AT,
    SYNCING,
    UNSURE_AT,
    WRITING,
    Header,
    State,
    Watermark,
    encode_metadata_page,
)
from kvlog_store.format.pages import (
    EMPTY_PAGE,
    MAPPED_BYTES,
    METADATA,
    PAGE_BYTES,
    WRITE_PAGE_OFFSET,
    page_offset,
)
from kvlog_store.fs import disk

_COPY_PAGES = 256
_FILL_BYTES = 256 * 1024
_QUEUE_METADATA = slice(METADATA.size)
_STATE = slice(STATE_AT, SPARE_STATE_AT)
_SPARE_STATE = slice(SPARE_STATE_AT, METADATA_BYTES)
_WRITE_PAGE = slice(WRITE_PAGE_OFFSET, MAPPED_BYTES)


def create_file(path: str, header: Header, generation: int) -> None:
    state = State(header.start, header.start, generation, sealed=False)
    previous = layout.page_file(os.path.dirname(path), header.number - 1)
    disk.replace_file(path, encode_metadata_page(header, state) + EMPTY_PAGE * 2, like=previous)


class Tail:
    def __init__(self, file: PageFile, generation: int) -> None:
        self.path = file.path
        self.header = file.header
        self.watermark, self.synced, _, self.sealed = file.state
        self.generation = generation
        self._page = bytearray()
        self._known = b""
        self._filled = 0
        self.fd = disk.open_file(self.path, os.O_RDWR)
        try:
            size = disk.size(self.fd)
            if size < self.synced.file_bytes:
                raise CorruptionError("the file is cut short", self.path, size // PAGE_BYTES - 1)
            self._identity = disk.identity(self.fd)
            self._map = disk.map_file(self.fd, MAPPED_BYTES)
        except BaseException:
            disk.close(self.fd)
            raise

    def close(self) -> None:
        self._known = b""
        self._map.close()
        self.close_descriptor()

    def close_descriptor(self) -> None:
        """Keep only the mapping, until `reopen`."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            disk.close(fd)

    def reopen(self) -> bool:
        """False if another file, or none, has taken this one's place."""
        if self.fd >= 0:
            return disk.is_at(self.path, self._identity)
        try:
            self.fd = disk.open_file(self.path, os.O_RDWR)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if isinstance(self._map, disk.WrittenThrough):
            self._map.fd = self.fd
        return disk.identity(self.fd) == self._identity

    def is_current(self) -> bool:
        """Whether the file is as this object left it."""
        return self._map[_STATE] == self._known and not self._map[ACTIVITY_AT]

    def peek(self) -> State:
        return metadata.decode_state(self._map[:METADATA_BYTES], self.path)

    def refresh(self) -> bool:
        """Take in what other processes did. False if the file needs `recover` instead."""
        state = self.peek()
        if self._map[ACTIVITY_AT] or state.generation != self.generation:
            return False
        self._page = self._page_at(state.watermark)
        self.watermark, self.synced, _, self.sealed = state
        self._known = metadata.encode_state(
            self.watermark, self.synced, state.generation, self.sealed
        )
        return True

    def append(self, frames: Sequence[Frame], durable: bool) -> None:
        self._map[ACTIVITY_AT] = SYNCING if durable else WRITING
        old = self.watermark
        try:
            data, watermark = fragments.pack(self._page, old, frames)
            offset = (old.page + 1) * PAGE_BYTES
            if (done := disk.pwrite(self.fd, data, offset)) < len(data):
                disk.write_all(self.fd, data[done:], offset + done)
            if durable:
                if watermark.file_bytes > self._filled:
                    self._fill_ahead(watermark, len(data))
                disk.sync_mapped(self.fd, self._map)
                if self._map[UNSURE_AT] and self.synced != old:
                    self._sync_again(watermark)
        except OSError:
            # If this fails too, the next writer's recovery keeps whichever frames are whole.
            with contextlib.suppress(OSError):
                self._settle(self.synced if durable else old, old)
            raise
        self._publish(watermark, watermark if durable else self.synced)
        self._map[ACTIVITY_AT] = IDLE

    def _fill_ahead(self, watermark: Watermark, written: int) -> None:
        """Write zeros past the end: a sync that leaves the size alone skips the journal."""
        self._filled = disk.size(self.fd)
        if self._filled == watermark.file_bytes and written < _FILL_BYTES // 4:
            zeros = bytes(min(watermark.page // 4 * PAGE_BYTES, _FILL_BYTES))
            with contextlib.suppress(OSError):  # only speed depends on it
                self._filled += disk.pwrite(self.fd, zeros, self._filled)

    def seal(self) -> None:
        """Make the file final, on disk. This may be done again."""
        self._map[ACTIVITY_AT] = SYNCING
        if self.synced != self.watermark:
            disk.sync_mapped(self.fd, self._map)
            if self._map[UNSURE_AT]:
                self._sync_again(self.watermark)
        self.trim()
        self.sealed = True
        self._publish(self.watermark, self.watermark)
        disk.sync_mapped(self.fd, self._map)
        self._map[ACTIVITY_AT] = IDLE

    def trim(self) -> None:
        """Give back the space past the end."""
        self._filled = 0
        if disk.size(self.fd) > self.watermark.file_bytes:
            disk.truncate(self.fd, self.watermark.file_bytes)

    def mark_synced(self, watermark: Watermark) -> None:
        if watermark.position > self.synced.position:
            self._publish(self.watermark, watermark)

    def distrust(self) -> None:
        """Have the file recovered, after a sync outside the lock that may have failed."""
        self._map[ACTIVITY_AT] = SYNCING

    def survey(self, journaled: Callable[[], list[Frame]]) -> tuple[Watermark, Watermark]:
        """The last watermark that can be believed, and the end of the intact frames after it.

        Frames that only the journal has are written to the file first.
        """
        state = self.peek()
        same_generation = state.generation == self.generation
        known = (
            state.watermark
            if same_generation and self._map[ACTIVITY_AT] == WRITING
            else state.synced
        )
        watermark = (
            known if state.sealed else fragments.find_watermark(self._read_pages, self.path, known)
        )
        if not same_generation or watermark.position < state.watermark.position:
            frames = continuing(journaled(), watermark.position, self.path, sealed=state.sealed)
            if frames and not same_generation:
                self._cut(watermark)
            watermark = self._replay(watermark, frames) if frames else watermark
        if same_generation and watermark.position < state.watermark.position:
            # Living readers may be past this point, so its positions cannot be used again.
            raise CorruptionError("the disk lost unsynced frames", self.path, watermark.page)
        return known, watermark

    def _cut(self, end: Watermark) -> None:
        """Or a replay that is cut short could join up with unconfirmed frames after the break."""
        self._map[ACTIVITY_AT] = SYNCING
        disk.truncate(self.fd, end.file_bytes)
        disk.write_all(self.fd, self._page_at(end), page_offset(end.page))
        disk.sync_mapped(self.fd, self._map)

    def _replay(self, end: Watermark, frames: list[Frame]) -> Watermark:
        self._map[ACTIVITY_AT] = SYNCING
        data, watermark = fragments.pack(self._page_at(end), end, frames)
        disk.write_all(self.fd, data, page_offset(end.page))
        return watermark

    def recover(self, known: Watermark, watermark: Watermark) -> None:
        """Make the file end at `watermark`, as `survey` found it."""
        state = self.peek()
        self.sealed = state.sealed
        self._page = self._page_at(watermark)
        excess = disk.size(self.fd) - watermark.file_bytes
        rest = disk.pread(
            self.fd, PAGE_BYTES + min(excess, _FILL_BYTES), page_offset(watermark.page)
        )
        torn = rest.rstrip(b"\0") != self._page.rstrip(b"\0")
        if torn or watermark.position < state.watermark.position:
            logger.warning(
                "%s: dropped an unfinished write after page %d, position %d",
                self.path,
                watermark.page,
                watermark.position,
            )
        if (
            torn
            or excess
            or self._map[ACTIVITY_AT]
            or not watermark == state.watermark == state.synced
        ):
            self._settle(known, watermark)
        else:
            self._publish(watermark, watermark)

    def _settle(self, known: Watermark, watermark: Watermark) -> None:
        """Cut the file at `watermark`, write again what follows `known`, and sync."""
        self._map[ACTIVITY_AT] = SYNCING
        self._page = self._page_at(watermark)
        self.watermark = watermark
        self.trim()
        self._write_again(known.page, watermark.page)
        disk.write_all(self.fd, self._page, page_offset(watermark.page))
        disk.sync_mapped(self.fd, self._map)
        if self._map[UNSURE_AT] and self.synced.page < known.page:
            self._sync_again(known)
        self._publish(watermark, watermark)
        self._map[ACTIVITY_AT] = IDLE

    def _sync_again(self, watermark: Watermark) -> None:
        """A sync outside the lock is under way or has failed, so ours may have passed pages by."""
        self._write_again(self.synced.page, watermark.page + 1)
        disk.sync_mapped(self.fd, self._map)

    def _write_again(self, first: int, end: int) -> None:
        for page in range(first, end, _COPY_PAGES):
            data = self._read_pages(page, min(_COPY_PAGES, end - page))
            disk.write_all(self.fd, data, page_offset(page))

    def _publish(self, watermark: Watermark, synced: Watermark) -> None:
        self._known = b""
        self.watermark = watermark
        self.synced = synced
        state = metadata.encode_state(watermark, synced, self.generation, self.sealed)
        mapped = self._map
        mapped[_WRITE_PAGE] = self._page
        mapped[_QUEUE_METADATA] = metadata.encode_queue_metadata(watermark)
        mapped[_STATE] = state
        mapped[_SPARE_STATE] = state
        self._known = state

    def _read_pages(self, first: int, count: int) -> bytes:
        return disk.pread(self.fd, count * PAGE_BYTES, page_offset(first))

    def _page_at(self, watermark: Watermark) -> bytearray:
        return fragments.cut_page(self._read_pages(watermark.page, 1), watermark, self.path)
