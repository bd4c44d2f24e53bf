"""A log's named markers, a folder each.

Rules:

- A marker's folder appears whole. If its positions are damaged or missing it starts again from
  each lane's oldest message: repeats, never skips.
- A position is saved only after the lane is synced that far.
- Owning a lane is holding a lock: on a byte of the log's `leases`, or on a file of its own where
  bytes cannot be locked. Being a member is holding a member file.
- A reader that finds no room for that file is *unlisted*: it holds a shared lock on `members`,
  which keeps the marker in use, but other openings do not count it when they share out the lanes.
- A forked child leaves its parent's memberships and leases alone.
- Creating, joining, resetting, deleting and `sync` hold the log's `markers` lock.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import xxhash
from msgspec.structs import replace

from kvlog_store.closing import Keep, closing, keep_nothing
from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    CorruptionError,
    marker_in_use,
    marker_not_found,
)
from kvlog_store.folder import layout, leases, presence, reserve, tables
from kvlog_store.folder.leases import Lanes, Lease, Membership, UnlistedMembership, member_of
from kvlog_store.folder.live import Live, checked, way_out
from kvlog_store.folder.positions import INLINE_BYTES, POSITIONS, Positions
from kvlog_store.fs import descriptors, disk, mounts
from kvlog_store.fs.faults import is_full, store_error, translated
from kvlog_store.fs.locks import CREATING, ByteLock, FileLock, folder_lock, is_byte_locked, locked
from kvlog_store.protocol import Lease as AnyLease
from kvlog_store.protocol import Save
from kvlog_store.records import MarkerRecord, Member, Progress, RowLog
from kvlog_store.threads import is_held_here, new_lock

NAME = "name"
_MEMBERS = "members"
_NAME_LIMIT_BYTES = 4096
_TAKERS = "lane that a named reader owns", "log that has a named reader"
DAMAGED = "the saved position was damaged; reading starts again from the oldest message"


def stored_name(marker_folder: str) -> str | None:
    """The name of the marker in this folder, or None if that is lost."""
    if layout.is_plain(entry := os.path.basename(marker_folder)):
        return entry
    record = disk.read_or_none(os.path.join(marker_folder, NAME), _NAME_LIMIT_BYTES)
    return None if record is None else tables.decode_record(record, str)


class FolderMarkers:
    inline_bytes = INLINE_BYTES

    def __init__(self, lanes: Lanes, timeout: float, *, read_only: bool) -> None:
        self.path = os.path.join(lanes.path, layout.MARKERS)
        self._lanes = lanes
        self._timeout = timeout
        self._read_only = read_only
        self._mutex = new_lock()
        self._has_byte_locks: bool | None = None
        self._unlisted: list[tuple[str, UnlistedMembership]] = []

    @property
    def live(self) -> Live:
        return self._lanes.live

    def renew(self, stale: Live) -> bool:
        return self._lanes.renew(stale)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """The log gains no lanes inside it."""
        self._lanes.check_before_change()
        if is_held_here(self._mutex):
            yield
            return
        if self._read_only:
            mounts.check_writable(self.path)
        try:
            while True:
                with self._mutex, locked(self._lock_file("markers"), self._timeout):
                    if not self.live.is_replaced():
                        yield
                        return
                self._lanes.check_before_change()
        except OSError as error:
            raise store_error(error, self.path) from error

    def is_held_here(self) -> bool:
        return is_held_here(self._mutex)

    def _lock_file(self, name: str) -> str:
        return layout.lock_file(self._lanes.path, name)

    def folders(self) -> list[str]:
        entries = disk.entries(self.path)
        return [os.path.join(self.path, entry) for entry in entries if not entry.startswith(".")]

    @checked
    def names(self) -> list[str]:
        names = []
        for folder in self.folders():
            if (name := stored_name(folder)) is not None:
                names.append(name)
            elif disk.exists(folder):
                raise CorruptionError("the marker's name is lost", os.path.join(folder, NAME))
        return sorted(names)

    @checked
    def load(self, name: str) -> list[MarkerRecord] | None:
        folder = self._folder(name)
        if not disk.exists(folder):
            return None
        records = Positions(folder).read_all(self.live.lanes)
        return [record or self._record(folder, lane) for lane, record in enumerate(records)]

    @checked
    def row_log(self, name: str, lane: int, log: RowLog) -> bytes:
        return Positions(self._folder(name)).read_row_log(lane, log)

    @translated
    @way_out
    def save(self, saves: Sequence[Save]) -> list[AnyLease]:
        if held := list(save for save in saves if save.lease.held()):
            self._lanes.check_before_change()
            with descriptors.turn(id(held[0].lease) >> 4):
                leases.save(self._lanes, cast(list[tuple[Lease, Progress, bytes]], held))
        return list(save.lease for save in saves if not save.lease.held())

    @checked
    @way_out
    def create(self, name: str, lanes: Sequence[Progress]) -> None:
        folder = self._folder(name)
        table = self._encode(lanes)
        with self.exclusive():
            if disk.exists(folder):
                disk.sync_folder(self.path, "found marker")  # its creator may have died before this
                return
            disk.remove_temporaries(self.path)
            with disk.building(folder, "new marker") as temporary:
                disk.mkdir(temporary)
                disk.mkdir(os.path.join(temporary, _MEMBERS))
                if not layout.is_plain(name):
                    disk.write_file(
                        os.path.join(temporary, NAME), tables.encode_record(name), "marker's files"
                    )
                disk.write_file(os.path.join(temporary, POSITIONS), table, "marker's files")
                disk.sync_folder(temporary, "marker's files")

    @checked
    @way_out
    def reset(
        self, name: str, lanes: Sequence[Progress], row_logs: Mapping[int, bytes] | None = None
    ) -> None:
        table = self._encode(lanes)
        named = {lane: each.row_log for lane, each in enumerate(lanes) if each.row_log}
        with self.exclusive():
            path = (positions := Positions(self._unused(name))).path
            for lane, data in (row_logs or {}).items():
                positions.append_rows(lane, named[lane], data)
            disk.remove_temporaries(positions.folder)
            try:
                disk.replace_file(path, table, "reset")
            except OSError as error:
                if not (is_full(error) and disk.exists(path)):
                    raise
                # A crash may then leave only some lanes reset.
                disk.overwrite_file(path, table, "reset in place")
            positions.remove_row_logs(keep=named)

    @checked
    @way_out
    def delete(self, name: str) -> None:
        with self.exclusive():
            disk.discard_folder(self._unused(name), "deleted marker")

    @translated
    def join(
        self, name: str, member: Member, keep: Keep = keep_nothing
    ) -> Membership | UnlistedMembership:
        with self.exclusive():
            folder = self._existing(name)
            # Whoever created it, or reset it, may have died just before these steps.
            disk.sync_folder(self.path, "joined marker")
            disk.sync_folder(folder, "joined reset")
            if stored_name(folder) != name:
                disk.replace_file(
                    os.path.join(folder, NAME), tables.encode_record(name), "marker's lost name"
                )
            members = os.path.join(folder, _MEMBERS)
            with contextlib.suppress(FileExistsError):
                disk.mkdir(members)
            disk.remove_temporaries(members)
            try:
                return reserve.drawing(
                    self.live.location, lambda: Membership(members, member, self.exclusive, keep)
                )
            except OSError as error:
                if not is_full(error):
                    raise
            unlisted = UnlistedMembership(members, member, self._timeout, keep)
            self._unlisted.append((name, unlisted))
            return unlisted

    @checked
    def members(self, name: str) -> list[Member]:
        folder = os.path.join(self._folder(name), _MEMBERS)
        members = [each.member for of, each in self._unlisted if of == name and each.lock.is_open()]
        with contextlib.suppress(FileNotFoundError):
            for entry in disk.listdir(folder):
                member = member_of(entry)
                if member and self._alive(os.path.join(folder, entry)):
                    members.append(member)
        return sorted(members, key=lambda member: member.id)

    @translated
    @way_out
    def claim(
        self, name: str, lane: int, member_id: str, keep: Keep = keep_nothing
    ) -> Lease | None:
        self._lanes.check_before_change()
        folder = self._folder(name)
        keep(lock := self._lane_lock(folder, lane))
        try:
            if lock.try_lock():
                if not descriptors.room_for_lock(-1):
                    raise presence.too_many_locks(_TAKERS[self._locks_bytes()], self._lanes.path)
                info = self._lanes.lane_info(lane)  # recovery may move the marker back
                if self._record(folder, lane).progress.unread > info.end:
                    self._lanes.recover(lane)  # that gave way, if another had the lock
                if (found := self._record(folder, lane)).progress.unread > info.end:
                    # No writer has noticed, so any of the lane's messages may be new.
                    found = _move_back(folder, lane, found, info.end, info.start)
                if found.progress.error == DAMAGED:
                    logger.error("%s, lane %d: %s", folder, lane, DAMAGED)
                lease = Lease(lock, Positions(folder), self._lanes, lane, found, member_id)
                keep(lease)
                return lease
        except BaseException:
            lock.close()
            raise
        lock.close()
        return None

    def _locks_bytes(self) -> bool:
        if self._has_byte_locks is None:
            live = os.path.join(self._lanes.path, layout.LIVE)
            self._has_byte_locks = is_byte_locked(live, 0) is not None
        return self._has_byte_locks

    def _lane_lock(self, folder: str, lane: int) -> FileLock | ByteLock:
        if not self._locks_bytes():
            return FileLock(os.path.join(folder, f"{lane}.lock"), CREATING)
        marker = xxhash.xxh3_64_intdigest(os.fsencode(os.path.basename(folder))) >> 12
        return ByteLock(self._lock_file("leases"), marker << 10 | lane)

    def rewind(self, lane: int, end: int) -> None:
        """Move back each marker that is past `end`, before the lane grows past it again."""
        for folder in self.folders():
            record = Positions(folder).read(lane)
            if record and record.progress.unread > end:
                _move_back(folder, lane, record, end, end)

    def sync(self, lane: int) -> None:
        """Finish the saves that were written and not synced, before files go because of them."""
        with self.exclusive():
            for folder in self.folders():
                # The lane was never claimed, or this is a stray file.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    self._sync_row(folder, lane)

    def _sync_row(self, folder: str, lane: int) -> None:
        table = Positions(folder)
        # After a failed sync only a new write reaches the disk. A living owner makes its own.
        with closing(self._lane_lock(folder, lane)) as lock:
            if lock.try_lock() and (record := table.read(lane)):
                table.write({lane: record}, None)
        with disk.opened(table.path) as fd:
            disk.sync(fd, "markers before removal")

    def _folder(self, name: str) -> str:
        return os.path.join(self.path, layout.entry_name(name))

    def _existing(self, name: str) -> str:
        if not disk.exists(folder := self._folder(name)):
            raise marker_not_found(name, self.names())
        return folder

    def _unused(self, name: str) -> str:
        if members := self.members(name):
            raise marker_in_use(name, [member.id for member in members])
        folder = self._existing(name)
        with (
            contextlib.suppress(FileNotFoundError),
            closing(folder_lock(os.path.join(folder, _MEMBERS))) as lock,
        ):
            if not lock.try_lock():
                raise marker_in_use(name, ["a reader that joined on a full disk"])
        return folder

    def _encode(self, lanes: Sequence[Progress]) -> bytes:
        for lane, progress in enumerate(lanes):
            self._lanes.sync_through(lane, progress.unread)
        every = [*lanes, *[Progress()] * (self.live.lanes - len(lanes))]
        return tables.encode_table(MarkerRecord(progress=progress) for progress in every)

    def _record(self, folder: str, lane: int) -> MarkerRecord:
        if record := Positions(folder).read(lane):
            return record
        start = self._lanes.lane_info(lane).start
        return MarkerRecord(progress=Progress(position=start, error=DAMAGED))

    def _alive(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError), closing(FileLock(path)) as lock:
            if not lock.try_lock(fcntl.LOCK_SH):
                return True
            if not self._read_only:
                disk.unlink(path)
        return False


def _move_back(folder: str, lane: int, record: MarkerRecord, end: int, to: int) -> MarkerRecord:
    moved = replace(record, progress=record.progress.at_most(to))
    Positions(folder).write({lane: moved}, "marker moved back")
    logger.warning(
        "%s was at %d in lane %d, which now ends at %d, so it goes on from %d; "
        "the lane was restored to an older state, or has lost its end",
        folder,
        record.progress.unread,
        lane,
        end,
        moved.progress.position,
    )
    return moved
