"""The queue's operations. The caller holds the file's lock.

Everything that can change is read from the mapping in each call, so another process or an interrupt
leaves nothing stale here. Finished pages never change within a life, and may be cached.
"""

from kvlog_store.errors import ConfigError, CorruptionError
from kvlog_store.format.pages import (
    COUNT,
    COUNT_OFFSET,
    EMPTY_PAGE,
    MAGIC,
    METADATA,
    PAGE_BYTES,
    SLOT,
    WRITE_PAGE_OFFSET,
    page_offset,
    slot_offset,
)
from kvlog_store.fs import disk
from kvlog_store.queue import packing
from kvlog_store.queue import state as states
from kvlog_store.queue.durability import DurableFile
from kvlog_store.queue.state import (
    CHECKPOINT,
    EDITING,
    PHASE,
    READY,
    STATE,
    State,
    hash_page,
)

_FIRST_SLOT = slot_offset(0)
_SLOT_BYTES = SLOT.size
_unpack_state, _pack_state = STATE.unpack_from, STATE.pack
_put_slot, _put_count = SLOT.pack_into, COUNT.pack_into


class Fifo:
    def __init__(self, file: DurableFile) -> None:
        self.file = file
        self._map, self._path = file.map, file.path
        self._written_through = file.written_through
        self._in_place = not (file.written_through or file.read_only)
        self._write_page = memoryview(self._map)[WRITE_PAGE_OFFSET:]
        # A life, a page, and that page's records or the number of records before it.
        self._decoded: tuple[int, int, list[bytes]] = (0, 0, [])
        self._counted = (0, 1, 0)

    def unmap(self) -> None:
        self._write_page.release()
        self._map.close()

    def enqueue(self, record: bytes) -> None:
        if not self._in_place:
            self.enqueue_many([record])  # which stores through no buffer
            return
        mapped = self._map
        if mapped[PHASE] != READY:
            self.file.make_ready()
        _, pages, items, read_page, read_slot, _, slot, used, life, chain, _ = _unpack_state(mapped)
        size = len(record)
        end = used + size
        slot_at = _FIRST_SLOT - _SLOT_BYTES * slot
        page = self._write_page
        if end > slot_at:
            self._store(page.tobytes(), pages)
            chain = hash_page(page, chain)
            if read_page == pages and read_slot == slot:
                read_page, read_slot = pages + 1, 0
            pages, slot, slot_at, used, end = pages + 1, 0, _FIRST_SLOT, 1, 1 + size
            mapped[PHASE] = EDITING
            page[:] = EMPTY_PAGE
        mapped[PHASE] = EDITING
        page[used:end] = record
        _put_slot(page, slot_at, used, size)
        _put_count(page, COUNT_OFFSET, slot + 1)
        digest = hash_page(page, chain)
        self._commit(
            _pack_state(
                MAGIC, pages, items + 1, read_page, read_slot, pages, slot + 1,
                end, life, chain, digest,
            )
        )  # fmt: skip

    def enqueue_many(self, records: list[bytes]) -> None:
        """Takes at least one record."""
        if self.file.read_only:
            raise ConfigError(f"{self._path} belongs to a log, so a DiskQueue can only read it")
        mapped = self._map
        if mapped[PHASE] != READY:
            self.file.make_ready()
        _, pages, items, read_page, read_slot, _, slot, used, life, chain, _ = _unpack_state(mapped)
        if (read_page, read_slot) == (pages, slot) and used + len(records[0]) > slot_offset(slot):
            read_page, read_slot = pages + 1, 0
        finished, slot, used = packing.pack(mapped[WRITE_PAGE_OFFSET:], slot, used, records)
        tail = finished.pop()
        if finished:
            self._store(b"".join(finished), pages)
            pages += len(finished)
            for page in finished:
                chain = hash_page(page, chain)
        mapped[PHASE] = EDITING
        mapped[WRITE_PAGE_OFFSET:] = tail
        self._commit(
            _pack_state(
                MAGIC, pages, items + len(records), read_page, read_slot, pages, slot,
                used, life, chain, hash_page(tail, chain),
            )
        )  # fmt: skip

    def _commit(self, state: bytes) -> None:
        states.commit(self._map, state, self._written_through)

    def _store(self, data: bytes, first: int) -> None:
        """Write finished pages, so that the write page can be reused."""
        _, synced_pages, *_, synced_slots = METADATA.unpack_from(self._map, CHECKPOINT.start)
        offset = page_offset(first)
        if synced_pages == first and synced_slots:
            disk.write_all(self.file.fd, data[:PAGE_BYTES], offset)
            self.file.sync()
            data, offset = data[PAGE_BYTES:], offset + PAGE_BYTES
        if data:
            disk.write_all(self.file.fd, data, offset)

    def dequeue(self, _: None) -> bytes | None:
        if self._map[PHASE] != READY:
            self.file.make_ready()
        _magic, pages, items, page, slot, _page, write_slot, used, life, chain, digest = (
            _unpack_state(self._map)
        )
        if page < pages:
            records = self._finished(life, page, slot)
            record: bytes = records[slot]
            slot += 1
            if slot == len(records):
                page, slot = page + 1, 0
        elif slot < write_slot:
            record = self._unfinished(slot)
            slot += 1
        else:
            return None
        self._commit(
            _pack_state(
                MAGIC, pages, items, page, slot, pages, write_slot, used, life, chain, digest
            )
        )
        return record

    def dequeue_many(self, limit: int) -> list[bytes]:
        self.file.make_ready()
        state = self.state()
        page, slot = state.read_page, state.read_slot
        taken: list[bytes] = []
        while len(taken) < limit and page < state.pages:
            try:
                records = self._finished(state.life, page, slot)
            except CorruptionError:
                if not taken:
                    raise
                break  # the next call meets the damage
            end = slot + limit - len(taken)
            taken += records[slot:end]
            page, slot = (page, end) if end < len(records) else (page + 1, 0)
        end = min(slot + limit - len(taken), state.write_slot)
        if page == state.pages and slot < end:
            taken += packing.unpack(self._map[WRITE_PAGE_OFFSET:], end)[slot:]
            slot = end
        if taken:
            self._commit(_pack_state(*state[:3], page, slot, *state[5:]))
        return taken

    def peek(self, _: None) -> bytes | None:
        state = self.state()
        if state.read_page < state.pages:
            return self._finished(state.life, state.read_page, state.read_slot)[state.read_slot]
        return self._unfinished(state.read_slot) if state.read_slot < state.write_slot else None

    def unread(self, _: None) -> int:
        """The format does not store this. Count pages from the nearest one whose place is known."""
        state = self.state()
        target = state.read_page
        known = [(1, 0), (state.pages, state.items - state.write_slot)]
        if self._counted[0] == state.life:
            known.append(self._counted[1:])
        start, before = min(known, key=lambda place: abs(place[0] - target))
        before += sum(map(self._count, range(start, target)))
        before -= sum(map(self._count, range(target, start)))
        unread = state.items - before - state.read_slot
        if not 0 <= unread <= state.items:
            raise CorruptionError("its record counts do not add up", self._path, target)
        self._counted = (state.life, target, before)
        return unread

    def state(self, _: None = None) -> State:
        self.file.settle()
        return State._make(_unpack_state(self._map))

    def _count(self, page: int) -> int:
        try:
            return packing.count_records(self.file.read_page(page))
        except CorruptionError as error:
            raise CorruptionError(error.problem, self._path, page) from None

    def _finished(self, life: int, page: int, slot: int) -> list[bytes]:
        """The records of a finished page, which has `slot`."""
        cached_life, cached_page, records = self._decoded
        if cached_page != page or cached_life != life:
            data = self.file.read_page(page)
            try:
                records = packing.unpack(data, packing.count_records(data))
            except CorruptionError as error:
                raise CorruptionError(error.problem, self._path, page) from None
            self._decoded = (life, page, records)
        if slot >= len(records):
            raise CorruptionError("the read cursor is past its records", self._path, page)
        return records

    def _unfinished(self, slot: int) -> bytes:
        offset, size = SLOT.unpack_from(self._write_page, _FIRST_SLOT - _SLOT_BYTES * slot)
        offset += WRITE_PAGE_OFFSET
        return self._map[offset : offset + size]
