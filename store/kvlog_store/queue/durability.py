"""How a queue's file gets to the disk, and back to a sound state. The caller holds its lock.

- A state is believed only if the pages since the checkpoint match its hashes. So the metadata may
  reach the disk before the data: the queue then goes back to the checkpoint.
- A state's last page is the write page or, if a crash came as that was being moved, at its final
  place. Records are only ever added to either, so a torn write spares those that were there.
- A write page with records of the checkpoint is reused only once its copy is synced.
- What a failed sync was to write is checked and written again before anything builds on it.
- A closed file is on disk, and serves as the first checkpoint.
"""

import contextlib
import mmap
import os
import secrets

from kvlog_store.diagnostics import logger
from kvlog_store.errors import CorruptionError
from kvlog_store.format import metadata
from kvlog_store.format.pages import MAPPED_BYTES, PAGE_BYTES, WRITE_PAGE_OFFSET, page_offset
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
from kvlog_store.queue import packing
from kvlog_store.queue.state import (
    CHECKPOINT,
    CLOSED,
    COMMITTING,
    CURRENT,
    EDITING,
    EXTRAS,
    NEW_FILE,
    NEXT,
    PHASE,
    READY,
    STATE,
    SYNCED,
    SYNCING,
    State,
    commit,
    decode_state,
    hash_page,
)


def create_if_missing(path: str) -> None:
    """The file gets its name only when it is whole, and never replaces a rival's."""
    if os.path.lexists(path):
        return
    folder = os.path.dirname(path)
    disk.make_folders(folder, "queue's folder")
    # Not the store's kind of temporary name: a store in the same folder would clear that away.
    temporary = os.path.join(folder, f".kvlog-queue-{secrets.token_hex(8)}")
    pid = os.getpid()
    try:
        disk.write_file(temporary, NEW_FILE, "new queue")
        with contextlib.suppress(FileExistsError):
            disk.link(temporary, path)
    finally:
        if os.getpid() == pid:  # a forked child may be on its way out
            with ignoring():
                disk.unlink(temporary)


class DurableFile:
    read_only = False

    def __init__(self, path: str, fd: int) -> None:
        if disk.size(fd) < MAPPED_BYTES:
            raise CorruptionError(f"it is not a page file: it has under {MAPPED_BYTES} bytes", path)
        self.path = path
        self.fd = fd
        self.map = self._map()
        self.written_through = not self.read_only and disk.copies_on_write(fd)
        """Whether the mapping's stores are writes, each of which may fail."""
        self._name_synced = False

    def _map(self) -> mmap.mmap:
        return disk.map_file(self.fd, MAPPED_BYTES)

    def read_page(self, page: int) -> bytes:
        return disk.pread(self.fd, PAGE_BYTES, page_offset(page))

    def check(self) -> None:
        """Leave the file closed or ready, with a state that its pages bear out."""
        if self.map[PHASE] == CLOSED:
            self._closed_state()
        else:
            self._recover()

    def settle(self) -> None:
        """Finish or undo a change that was cut short."""
        if self.map[PHASE] not in (CLOSED, READY):
            self._recover()

    def make_ready(self) -> None:
        if self.map[PHASE] != CLOSED:
            self.settle()
            return
        state, tail = self._closed_state()
        packed = STATE.pack(*state)
        self.map[WRITE_PAGE_OFFSET:] = tail
        self.map[CHECKPOINT] = self.map[CURRENT] = packed
        self.map[PHASE] = READY

    def sync(self) -> None:
        self.settle()
        if not self._name_synced:
            with contextlib.suppress(PermissionError):
                disk.sync_folder(os.path.dirname(self.path), "queue's name")
            self._name_synced = True
        if self.map[PHASE] == CLOSED:
            # It may be a fresh copy, or the crate's.
            disk.sync_mapped(self.fd, self.map, "found queue")
            return
        self._checkpoint()

    def finish(self) -> None:
        """Sync, and leave the bytes that the crate would have."""
        self.sync()
        if self.map[PHASE] == CLOSED:
            return
        end = page_offset(self._decode(CURRENT).pages)
        if disk.size(self.fd) > end:
            disk.truncate(self.fd, end)
        self.map[PHASE] = CLOSED
        self.map[EXTRAS] = bytes(EXTRAS.stop - EXTRAS.start)

    def _checkpoint(self) -> None:
        self.map[PHASE] = SYNCING
        disk.sync_mapped(self.fd, self.map, "queue")
        self.map[PHASE] = SYNCED
        self.map[CHECKPOINT] = self.map[CURRENT]
        self.map[PHASE] = READY

    def _decode(self, where: slice) -> State:
        try:
            return decode_state(self.map[where])
        except CorruptionError as error:
            raise CorruptionError(error.problem, self.path, 0) from None

    def _closed_state(self) -> tuple[State, bytes]:
        state = self._decode(CURRENT)
        pages_there = disk.size(self.fd) // PAGE_BYTES - 1
        if pages_there < state.pages:
            raise CorruptionError("the file ends before this page does", self.path, pages_there)
        try:
            tail, used = packing.rewind(self.map[WRITE_PAGE_OFFSET:], state.write_slot)
        except CorruptionError as error:
            raise CorruptionError(error.problem, self.path, state.pages) from None
        return state._replace(used=used, life=_new_life(), chain=0, digest=hash_page(tail)), tail

    def _recover(self) -> None:
        phase = self.map[PHASE]
        if phase > SYNCED:
            raise CorruptionError("its metadata is not that of a queue", self.path, 0)
        state = self._decode(NEXT if phase == COMMITTING else CURRENT)
        checkpoint = state if phase == SYNCED else self._decode(CHECKPOINT)
        if disk.size(self.fd) < page_offset(checkpoint.pages):
            raise CorruptionError("the file ends before its synced pages do", self.path)
        tail = self._find_tail(state) if self._chain_holds(checkpoint, state) else None
        if tail is None:
            tail = self._find_tail(checkpoint)
            if tail is None:
                raise CorruptionError("synced records are damaged", self.path, checkpoint.pages)
            logger.warning(
                "%s: not all reached the disk; back at the last sync, without %d later records",
                self.path,
                state.items - checkpoint.items,
            )
            state = checkpoint._replace(life=_new_life())
        elif phase == SYNCING:
            # The sync may as well have returned, just before a power cut: so do it over.
            for page in range(checkpoint.pages, state.pages):
                disk.write_all(self.fd, self.read_page(page), page_offset(page))
            disk.write_all(self.fd, tail, WRITE_PAGE_OFFSET)
            self._checkpoint()
            return

        if phase == COMMITTING:
            self.map[CURRENT] = self.map[NEXT]
        elif phase == SYNCED:
            self.map[CHECKPOINT] = self.map[CURRENT]
        self.map[PHASE] = EDITING
        self.map[WRITE_PAGE_OFFSET:] = tail
        commit(self.map, STATE.pack(*state), self.written_through)

    def _chain_holds(self, checkpoint: State, state: State) -> bool:
        if state.pages < checkpoint.pages or disk.size(self.fd) < page_offset(state.pages):
            return False
        chain = checkpoint.chain
        for page in range(checkpoint.pages, state.pages):
            chain = hash_page(self.read_page(page), chain)
        return chain == state.chain

    def _find_tail(self, state: State) -> bytes | None:
        for page in (self.map[WRITE_PAGE_OFFSET:], self.read_page(state.pages)):
            with contextlib.suppress(CorruptionError):
                tail, used = packing.rewind(page, state.write_slot)
                if (used, hash_page(tail, state.chain)) == (state.used, state.digest):
                    return tail
        return None


class LogFileView(DurableFile):
    """A page file of a log, which keeps its own state in the metadata page. It is never changed."""

    read_only = True

    def _map(self) -> mmap.mmap:
        copy = mmap.mmap(-1, MAPPED_BYTES, mmap.MAP_PRIVATE)
        copy[:] = disk.pread(self.fd, MAPPED_BYTES, 0)
        return copy

    def sync(self) -> None:
        """There is nothing to sync."""

    finish = sync


def open_durable(path: str, fd: int) -> DurableFile:
    of_a_log = metadata.has_signature(disk.pread(fd, metadata.METADATA_BYTES, 0))
    return LogFileView(path, fd) if of_a_log else DurableFile(path, fd)


def _new_life() -> int:
    return 1 + secrets.randbits(31)
