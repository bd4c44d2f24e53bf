"""Changes a lane's newest file, under the checkpoint lock. Each step gives the file as it is then.

Rules:

- Every page, the unfinished last one too, is written at its final offset, and only read from
  there. The write page is a copy for disk-queue readers. It is reused in place, so nothing can rest
  on it after a power cut or beside a writer.
- Rewriting the last page only adds to it, so a torn rewrite spares the frames that it had.
- The state is published after the data is written, and after its sync if it gets one. Readers stop
  at its watermark. It reaches the disk with the next sync.
- A failed sync is never just retried, since the kernel may have marked the pages clean. Recovery
  checks everything after the synced mark and writes it again. A sync of published frames is
  announced in the file, because its caller may not live to tell that it failed.
"""

import os
from collections.abc import Sequence

from kvlog_store.diagnostics import logger
from kvlog_store.errors import CorruptionError
from kvlog_store.folder import layout
from kvlog_store.folder.lane_files import PageFile
from kvlog_store.format import fragments, metadata
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import HEADER_AT, SYNCING_AT, UNSURE_AT, Header, State, Watermark
from kvlog_store.format.pages import EMPTY_PAGE, PAGE_BYTES, page_offset
from kvlog_store.fs import disk

_COPY_PAGES = 256
_LOOK_BYTES = 256 * 1024


def create(path: str, header: Header, generation: int) -> PageFile:
    state = State(header.start, header.start, generation, sealed=False)
    previous = layout.page_file(os.path.dirname(path), header.number - 1)
    data = metadata.encode_metadata_page(header, state) + EMPTY_PAGE * 2
    disk.replace_file(path, data, "new file", previous)
    return PageFile(path, header, state)


def append(file: PageFile, frames: Sequence[Frame], why: str | None) -> PageFile:
    """Without a `why`, it is not synced."""
    old, synced, generation, _ = file.state
    with disk.opened(file.path, os.O_RDWR) as fd:
        page = _page_at(fd, file, old)
        data, end = fragments.pack(page, old, frames)
        disk.write_all(fd, data, page_offset(old.page))
        if why:
            _sync(fd, file, why)
            if disk.pread(fd, 1, UNSURE_AT) != b"\0":  # another's failed sync may have cost pages
                _sync_again(fd, file, end, "frames again")
        return _publish(fd, file, State(end, end if why else synced, generation, False), page)


def seal(file: PageFile) -> PageFile:
    """Make the file final, on disk. This may be done again."""
    if file.state.synced != file.watermark:
        file = append(file, (), "frames before a seal")
    return save_state(file._replace(state=file.state._replace(sealed=True)), "seal")


def save_state(file: PageFile, why: str) -> PageFile:
    """Put its state and its write page on disk. Its frames are there already."""
    with disk.opened(file.path, os.O_RDWR) as fd:
        for _ in range(2):
            _publish(fd, file, file.state, _page_at(fd, file, file.watermark))
            disk.sync(fd, why)
            if disk.pread(fd, 1, UNSURE_AT) == b"\0":
                break
            continue  # for signals: see threads.py
    return file


def sync_unlocked(file: PageFile, why: str) -> bool:
    """Sync it beside a writer. False if another sync may have failed, and cost this one pages."""
    with disk.opened(file.path, os.O_RDWR) as fd:
        if disk.pread(fd, 1, UNSURE_AT) != b"\0":
            return False
        disk.write_all(fd, b"\1", UNSURE_AT)
        disk.sync(fd, why)
        disk.write_all(fd, b"\0", UNSURE_AT)
        return disk.pread(fd, 1, SYNCING_AT) == b"\0"


def recover(file: PageFile, generation: int) -> PageFile:
    """Make the file end after its last intact frame, on disk."""
    stated, synced, *_ = file.state
    with disk.opened(file.path, os.O_RDWR) as fd:
        if (size := disk.size(fd)) < synced.file_bytes:
            raise CorruptionError("the file is cut short", file.path, size // PAGE_BYTES - 1)
        end = fragments.find_watermark(file.read_pages, file.path, synced)
        if file.state.generation == generation and end.position < stated.position:
            # Living readers may be past this point, so its positions cannot be used again.
            raise CorruptionError("the disk lost unsynced frames", file.path, end.page)
        page = _page_at(fd, file, end)
        rest = disk.pread(
            fd, PAGE_BYTES + min(size - end.file_bytes, _LOOK_BYTES), page_offset(end.page)
        )
        torn = rest.rstrip(b"\0") != page.rstrip(b"\0")
        if torn or end.position < stated.position:
            problem = "%s: dropped an unfinished write after page %d, position %d"
            logger.warning(problem, file.path, end.page, end.position)
        if file.state.generation != generation:
            disk.write_all(fd, b"\0", UNSURE_AT)  # the sync that it announced has put it on disk
        was_begun = disk.pread(fd, 1, SYNCING_AT) != b"\0"
        if torn or was_begun or size > end.file_bytes or not end == stated == synced:
            disk.write_all(fd, b"\1", SYNCING_AT)  # once it is cut, nothing else shows the need
            disk.truncate(fd, end.file_bytes)
            disk.write_all(fd, page, page_offset(end.page))
            _sync_again(fd, file, end, "recovered lane")
        return _publish(fd, file, State(end, end, generation, False), page)


def _sync(fd: int, file: PageFile, why: str) -> None:
    if file.state.synced != file.watermark:
        disk.write_all(fd, b"\1", SYNCING_AT)
    disk.sync(fd, why)


def _sync_again(fd: int, file: PageFile, end: Watermark, why: str) -> None:
    for page in range(file.state.synced.page, end.page + 1, _COPY_PAGES):
        data = file.read_pages(page, min(_COPY_PAGES, end.page + 1 - page))
        disk.write_all(fd, data, page_offset(page))
    _sync(fd, file, why)


def _publish(fd: int, file: PageFile, state: State, page: bytearray) -> PageFile:
    """It leaves out the byte of `sync_unlocked`."""
    disk.write_all(fd, page, PAGE_BYTES)
    disk.write_all(fd, metadata.encode_queue_metadata(state.watermark).ljust(HEADER_AT, b"\0"), 0)
    disk.write_all(fd, b"\0" + metadata.encode_state(*state) * 2, SYNCING_AT)
    return PageFile(file.path, file.header, state)


def _page_at(fd: int, file: PageFile, watermark: Watermark) -> bytearray:
    page = disk.pread(fd, PAGE_BYTES, page_offset(watermark.page))
    return fragments.cut_page(page, watermark, file.path)
