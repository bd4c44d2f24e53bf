"""What a running reader holds: its membership of a marker, and a lease on each of its lanes."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Sequence
from typing import Protocol

import attrs
from msgspec.structs import replace

from kvlog_store import process
from kvlog_store.closing import Keep
from kvlog_store.folder.live import Live, way_out
from kvlog_store.folder.positions import Positions
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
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
    member_id, *numbers = entry.split(".")
    try:
        bits, *skips = (int(digits, 16) for digits in numbers)
    except ValueError:
        return None
    partitions = frozenset(bit for bit in range(bits.bit_length()) if bits >> bit & 1)
    message = (skips[0], skips[1]) if len(skips) == 2 else None
    return Member(id=member_id, partitions=partitions, skips=message)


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
        self._suffix = "".join(f".{number:x}" for number in member.skips or ())
        self.path = self._path_for(member.partitions)
        # It gets its name once it is locked: an unlocked member file is a dead member's.
        self._lock = FileLock(disk.temporary_path(folder), os.O_RDONLY | os.O_CREAT)
        try:
            keep(self)
            self._lock.lock(0)
            disk.rename(self._lock.path, self.path)
            self._lock.pin()
        except BaseException:
            self._lock.close()
            raise

    def _path_for(self, partitions: frozenset[int]) -> str:
        return f"{self._stem}.{sum(1 << partition for partition in partitions):x}{self._suffix}"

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
        positions: Positions,
        lanes: Lanes,
        lane: int,
        found: MarkerRecord,
        owner: str,
    ) -> None:
        self.positions, self.lane, self.found = positions, lane, found
        self.record = replace(found, owner=owner, epoch=found.epoch + 1)
        self.may_have_leftovers = True
        """Whether the lane may have row logs that its next record will not name."""
        self.is_unsure = False
        """Whether its last save has failed. It then stays the owner, as it would if it died."""
        self._lock = lock
        self._lanes = lanes
        self._is_open, self._pid = True, process.pid
        positions.write({lane: self.record}, None)

    @property
    def live(self) -> Live:
        return self._lanes.live

    def held(self) -> bool:
        return (
            self._is_open and bool(process.unforked[0]) and self._pid == process.pid
        ) or self._lock.is_open()

    def close(self) -> None:
        self._is_open = False
        try:
            if self.held():
                with ignoring():  # the next owner takes it for a crash
                    self._lanes.check_before_change()
                    self._clear_owner()
        finally:
            self._lock.close()

    @way_out
    def _clear_owner(self) -> None:
        record = self.record if self.is_unsure else replace(self.record, owner=None)
        self.positions.write({self.lane: record}, None)


def save(lanes: Lanes, saves: Sequence[tuple[Lease, Progress, bytes]]) -> None:
    """With one sync, and one for each row log that grows."""
    positions = saves[0][0].positions
    for lease, progress, appended in saves:
        lanes.sync_through(lease.lane, progress.unread)
        old, new = lease.record.progress.row_log, progress.row_log
        lease.may_have_leftovers |= (old and old.generation) != (new and new.generation)
        if new and appended:
            positions.append_rows(lease.lane, new, appended)
        lease.record, lease.is_unsure = replace(lease.record, progress=progress), True
    positions.write({lease.lane: lease.record for lease, _, _ in saves}, "save")
    for lease, progress, _ in saves:
        lease.is_unsure = False
        if lease.may_have_leftovers:
            kept = {lease.lane: progress.row_log} if progress.row_log else {}
            positions.remove_row_logs(lease.lane, keep=kept)
            lease.may_have_leftovers = False
