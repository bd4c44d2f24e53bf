"""Whatever writes to the journal. It is all done under the write lock."""

import collections
import os
from collections.abc import Sequence

from kvlog_store.diagnostics import logger
from kvlog_store.errors import CorruptionError, unexpected_end
from kvlog_store.folder import layout
from kvlog_store.folder.journal import file
from kvlog_store.folder.journal.read import LARGEST_ENTRY_BYTES
from kvlog_store.folder.live import (
    EPOCH,
    HEAD,
    ORIGIN,
    RESYNCED,
    RESYNCING,
    RING_BYTES,
    SALT,
    SHOWN,
    START,
    TURNS,
    WRITING,
    Live,
)
from kvlog_store.folder.log_lock import LogLock
from kvlog_store.format import journal
from kvlog_store.format.frames import Frame
from kvlog_store.format.journal import ENTRY_BYTES, HEADER_BYTES, Entry, Ring
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.protocol import AppendRequest

_FILL_BYTES = 128 * 1024
_ZEROS = bytes(PAGE_BYTES)


def begin(live: Live, synced: tuple[int, int]) -> None:
    """Give a new generation the entries that a crash has left, on disk.

    `synced` is `last_synced`, from before the words were cleared.
    """
    path = layout.journal(live.folder)
    found = file.read_sound(live.folder, older=False)
    assert found.ring is not None
    if file.is_cut_short(found, synced):
        logger.error("%s: %s", path, file.CUT_SHORT)
    _publish_ring(live, found.ring)
    live.store(EPOCH, found.epoch + 1)
    live.store(HEAD, found.end)
    live.store(START, found.start)
    live.store(RESYNCED, found.synced)
    live.store(RESYNCING, 1)  # nothing tells whether the last sync has failed
    with disk.opened(path, os.O_RDWR) as fd:
        if disk.size(fd) > HEADER_BYTES:
            _resync(live, fd, "recovered journal")


def _publish_ring(live: Live, ring: Ring) -> None:
    live.store(RING_BYTES, ring.size)
    live.store(ORIGIN, ring.origin)
    live.store(SALT, ring.salt)


def _resync(live: Live, fd: int, why: str) -> None:
    path = layout.journal(live.folder)
    ring, mark, head = (
        Ring(live.word(SALT), live.word(RING_BYTES), live.word(ORIGIN)),
        live.synced(),
        live.word(HEAD),
    )
    live.store(RESYNCING, 1)
    disk.write_all(fd, disk.pread(fd, HEADER_BYTES, 0), 0)
    while mark < head:
        offset, stop, at = ring.offset(mark), ring.after(mark, head - mark), 0
        data = disk.pread(fd, stop - mark + LARGEST_ENTRY_BYTES, offset)
        while mark < stop:  # the kernel may have dropped what it could not write
            entry = journal.decode_entry(data, at, ring, offset + at)
            if entry is None or entry.mark != mark:
                raise CorruptionError("the disk lost unsynced entries", path, offset // PAGE_BYTES)
            at, mark = at + entry.size, ring.after(mark, entry.size)
        disk.write_all(fd, data[:at], offset)
    disk.sync(fd, why)
    check_present(live, os.fsencode(path))
    live.store(RESYNCED, head)
    live.store(RESYNCING, 0)


def check_present(live: Live, path: bytes) -> None:
    """After a sync, so that nothing is confirmed in files that are no longer the log's."""
    if not live.is_in_place():
        live.check()
    if not disk.has_entry(path):
        raise CorruptionError("the file is missing", os.fsdecode(path))


class Appender:
    def __init__(self, live: Live, own: collections.deque[Entry]) -> None:
        self.lock = LogLock(live, "write")
        self.durable = True
        self.mark = 0
        """Where this opening's last entry ends."""
        self._live = live
        self._keep, self._drop_kept = own.append, own.clear
        self._ring = Ring(0, 1, 0)
        self._filled = 0

    def put(self, lane: int, frame: Frame) -> int:
        """It keeps the frame, and gives its position: -1 if the lane is closed or the ring full."""
        position = self._next(lane)
        if position < 0 or not self._has_room(len(frame.body) + ENTRY_BYTES):
            return -1
        entry = Entry.__new__(Entry)
        entry.mark, entry.size = self._live.word(HEAD), len(frame.body) + ENTRY_BYTES
        entry.lane, entry.frame, frame.position = lane, frame, position
        if entry.mark != self.mark:
            self._drop_kept()
        self._enter(lane, position, frame)
        self._keep(entry)
        return position

    def write(self, request: AppendRequest, offsets: list[int]) -> bool:
        """False, with nothing written, where `put` gives -1."""
        lane, frames = request.lane, request.frames
        if (position := self._next(lane)) < 0:
            return False
        if request.decide:
            frames = request.decide(position, 0)
        elif request.expected_end not in (None, position):
            raise unexpected_end(self._live.folder, position, request.expected_end)
        size = size_of(frames)
        if size > LARGEST_ENTRY_BYTES or not self._has_room(size):
            return False
        self.mark = self._live.word(HEAD)  # even no frames rest on those before them
        for frame in frames:
            self._enter(lane, position, frame)
            offsets.append(position)
            position += frame.span
        return True

    def _next(self, lane: int) -> int:
        self._catch_up()
        live = self._live
        if live.word(HEAD) != self.mark or live.synced() >= self.mark:
            live.hint(TURNS, live.word(TURNS) + 1)
        return live.word(live.ends_at + lane) - 1

    def _has_room(self, size: int) -> bool:
        live = self._live
        return live.word(HEAD) + size - live.word(START) <= self._ring.size

    def _enter(self, lane: int, position: int, frame: Frame) -> None:
        live, ring = self._live, self._ring
        mark = live.word(HEAD)
        data = journal.encode_entry(
            ring, mark, live.synced(), live.word(EPOCH), lane, position, frame
        )
        offset, size = ring.offset(mark), len(data)
        if offset + size > self._filled:
            self._fill(offset + size)
        live.store(WRITING, 1)
        if (done := disk.pwrite_small(self.lock.journal, data, offset)) < size:
            disk.write_all(self.lock.journal, data[done:], offset + done)
        self._publish(lane, position + frame.span, ring.after(mark, size))

    def _publish(self, lane: int, end: int, head: int) -> None:
        self._live.store(self._live.ends_at + lane, end + 1)
        self._live.store(HEAD, head)
        self.mark = head
        if not self.durable:
            self._live.store(SHOWN, head)
        self._live.store(WRITING, 0)

    def _fill(self, needed: int) -> None:
        """Zeros ahead: a sync that leaves the size alone skips the file system's own journal."""
        self._filled = disk.size(self.lock.journal)
        if needed > self._filled:
            goal = max(needed, min(needed + min(needed, _FILL_BYTES), self._ring.size))
            while self._filled < goal:  # in pages, or each sync would write a whole large folio
                zeros = _ZEROS[self._filled % PAGE_BYTES :]
                self._filled += disk.pwrite_small(self.lock.journal, zeros, self._filled)

    def _catch_up(self) -> None:
        live = self._live
        if live.word(HEAD) < self.mark:  # an older copy was written over the log
            live.retire()
            live.check()
        if live.word(WRITING):
            self._mend()
        if live.word(SALT) != self._ring.salt:
            self._filled = 0
            self._ring = Ring(live.word(SALT), live.word(RING_BYTES), live.word(ORIGIN))

    def _mend(self) -> None:
        """Finish what the last holder had written whole, since the disk may come to have it."""
        live, fd = self._live, self.lock.journal
        if (header := journal.decode_header(disk.pread(fd, HEADER_BYTES, 0))) is None:
            raise CorruptionError(file.DAMAGED, layout.journal(live.folder), 0)
        _publish_ring(live, ring := header[0])
        mark = live.word(HEAD)
        data = disk.pread(fd, LARGEST_ENTRY_BYTES, ring.offset(mark))
        entry = journal.decode_entry(data, 0, ring, ring.offset(mark))
        if entry is not None and (entry.mark, entry.epoch) == (mark, live.word(EPOCH)):
            self._publish(entry.lane, entry.frame.end, ring.after(mark, entry.size))
        elif not self.durable:
            live.store(SHOWN, mark)
        live.store(WRITING, 0)

    def close_lanes(self, lanes: Sequence[int]) -> None:
        """They take no further entry, until the holder of the checkpoint lock opens them."""
        self._catch_up()
        for lane in lanes:
            self._live.store(self._live.ends_at + lane, 0)

    def resync(self, why: str) -> None:
        """Write again all that is not known to be on disk, and sync that."""
        self._catch_up()
        _resync(self._live, self.lock.journal, why)

    def write_start(self, start: int) -> None:
        self._catch_up()
        header = journal.encode_header(self._ring, start, self._live.word(EPOCH))
        disk.write_all(self.lock.journal, header, 0)

    def reset(self, ring: Ring) -> None:
        """Leave only a header, which the next sync takes along. No entry is left, nor lane open."""
        live, fd = self._live, self.lock.journal
        live.store(WRITING, 1)
        disk.write_all(fd, journal.encode_header(ring, ring.origin, 0), 0)
        self._catch_up()
        disk.truncate(fd, HEADER_BYTES)


def size_of(frames: Sequence[Frame]) -> int:
    size = 0
    for frame in frames:
        size += len(frame.body) + ENTRY_BYTES
    return size
