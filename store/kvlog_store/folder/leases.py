"""What a running reader holds: its membership of a marker, and a lease on each of its lanes."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from typing import Protocol

import attrs

from kvlog_store.closing import Keep
from kvlog_store.errors import (
    LaneLostError,
)
from kvlog_store.folder import tables
from kvlog_store.folder.live import Live, way_out
from kvlog_store.fs import descriptors, disk
from kvlog_store.fs.faults import ignoring, translated
from kvlog_store.fs.locks import ByteLock, FileLock, folder_lock
from kvlog_store.records import LaneInfo, MarkerRecord, Member, Progress


class Lanes(Protocol):
    path: str
    live: Live

    def renew(self, stale: Live) -> bool: ...

    def check_before_change(self) -> None: ...

    def lane_info(self, lane: int) -> LaneInfo: ...

    def recover(self, lane: int) -> None: ...

    def sync_through(self, lane: int, position: int) -> None: ...


def member_of(entry: str) -> Member | None:
    member_id, _, digits = entry.partition(".")
    try:
        bits = int(digits, 16)
    except ValueError:
        return None
    partitions = frozenset(bit for bit in range(bits.bit_length()) if bits >> bit & 1)
    return Member(id=member_id, partitions=partitions)


class Membership:
    def __init__(
        self,
        folder: str,
        member: Member,
        exclusive: Callable[[], contextlib.AbstractContextManager[object]],
        keep: Keep,
    ) -> None:
        self._stem = os.path.join(folder, member.id)
        self._exclusive = exclusive
        self.path = self._path_for(member.partitions)
        # It gets its name once it is locked: an unlocked member file is a dead member's.
        self._lock = FileLock(disk.temporary_path(folder), os.O_RDONLY | os.O_CREAT)
        try:
            keep(self)
            self._lock.lock(0)
            disk.rename(self._lock.path, self.path)
        except BaseException:
            self._lock.close()
            raise

    def _path_for(self, partitions: frozenset[int]) -> str:
        return f"{self._stem}.{sum(1 << partition for partition in partitions):x}"

    def set_partitions(self, partitions: frozenset[int]) -> None:
        # A listing beside the rename may miss the member, and must not then reset its marker.
        with self._exclusive():
            if self._lock.is_open():
                disk.rename(self.path, path := self._path_for(partitions))
                self.path = path

    def close(self) -> None:
        own = self._lock.is_open()
        self._lock.close()
        if own:
            with ignoring():
                disk.unlink(self.path)


class UnlistedMembership:
    """That of a reader which found no room for a member file."""

    def __init__(self, folder: str, member: Member, timeout: float, keep: Keep) -> None:
        self.member = member
        self.lock = folder_lock(folder)
        try:
            keep(self)
            self.lock.lock(timeout, fcntl.LOCK_SH)
        except BaseException:
            self.lock.close()
            raise

    def set_partitions(self, partitions: frozenset[int]) -> None:
        self.member = attrs.evolve(self.member, partitions=partitions)

    def close(self) -> None:
        self.lock.close()


class Lease:
    def __init__(
        self,
        lock: FileLock | ByteLock,
        table: tables.Table[MarkerRecord],
        lanes: Lanes,
        lane: int,
        found: MarkerRecord,
        owner: str,
    ) -> None:
        self.path = table.path
        self.found = found
        self._lock = lock
        self._table = table
        self._lanes = lanes
        self._lane = lane
        self._record = attrs.evolve(found, owner=owner, epoch=found.epoch + 1)
        table.write(lane, self._record, None)

    @property
    def live(self) -> Live:
        return self._lanes.live

    def held(self) -> bool:
        return self._lock.is_open()

    @translated
    @way_out
    def save(self, progress: Progress) -> None:
        if not self.held():
            raise LaneLostError("the lane is no longer this reader's")
        self._lanes.check_before_change()
        with descriptors.turn(hash(self.path) + self._lane):
            self._lanes.sync_through(self._lane, progress.position)
            self._record = attrs.evolve(self._record, progress=progress)
            self._table.write(self._lane, self._record, "save")

    def close(self) -> None:
        try:
            if self.held():
                with ignoring():  # the next owner takes it for a crash
                    self._lanes.check_before_change()
                    self._clear_owner()
        finally:
            self._lock.close()

    @way_out
    def _clear_owner(self) -> None:
        self._table.write(self._lane, attrs.evolve(self._record, owner=None), None)
