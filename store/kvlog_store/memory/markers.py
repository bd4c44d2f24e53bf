"""The markers of a log in memory."""

from collections.abc import Sequence

import attrs

from kvlog_store.closing import Keep, keep_nothing
from kvlog_store.errors import LaneLostError, marker_in_use, marker_not_found
from kvlog_store.records import MarkerRecord, Member, Progress
from kvlog_store.threads import Lock, new_lock


class MemoryMarkers:
    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._records: dict[str, list[MarkerRecord]] = {}
        self.forget_users()

    def forget_users(self) -> None:
        self._lock = new_lock()
        self._members: dict[tuple[str, str], Member] = {}

    def resize(self, lanes: int) -> None:
        self._lanes = lanes
        for records in self._records.values():
            records[:] = self._for_each_lane(records)

    def _for_each_lane(self, records: list[MarkerRecord]) -> list[MarkerRecord]:
        return records[: self._lanes] + [MarkerRecord()] * (self._lanes - len(records))

    def names(self) -> list[str]:
        return sorted(self._records)

    def load(self, name: str) -> list[MarkerRecord] | None:
        records = self._records.get(name)
        return None if records is None else list(records)

    def exclusive(self) -> Lock:
        return self._lock

    def create(self, name: str, lanes: Sequence[Progress]) -> None:
        records = [MarkerRecord(progress=progress) for progress in lanes]
        self._records.setdefault(name, self._for_each_lane(records))

    def reset(self, name: str, lanes: Sequence[Progress]) -> None:
        with self._lock:
            records = [
                MarkerRecord(progress=progress, epoch=record.epoch)
                for progress, record in zip(lanes, self._unused(name), strict=False)
            ]
            self._records[name] = self._for_each_lane(records)

    def delete(self, name: str) -> None:
        with self._lock:
            self._unused(name)
            del self._records[name]

    def join(self, name: str, member: Member, keep: Keep = keep_nothing) -> "_Membership":
        keep(membership := _Membership(self._members, (name, member.id)))
        with self._lock:
            self._find(name)
            self._members[name, member.id] = member
        return membership

    def members(self, name: str) -> list[Member]:
        joined = self._members.copy()
        return [joined[key] for key in sorted(joined) if key[0] == name]

    def claim(
        self, name: str, lane: int, member_id: str, keep: Keep = keep_nothing
    ) -> "_Lease | None":
        with self._lock:
            records = self._find(name)
            found = records[lane]
            if (name, found.owner) in self._members:
                return None
            keep(lease := _Lease(records, lane, found, member_id))
            records[lane] = attrs.evolve(found, owner=member_id, epoch=found.epoch + 1)
            return lease

    def _find(self, name: str) -> list[MarkerRecord]:
        if name not in self._records:
            raise marker_not_found(name, self.names())
        return self._records[name]

    def _unused(self, name: str) -> list[MarkerRecord]:
        if members := self.members(name):
            raise marker_in_use(name, [member.id for member in members])
        return self._find(name)


class _Membership:
    def __init__(self, members: dict[tuple[str, str], Member], key: tuple[str, str]) -> None:
        self._members = members
        self._key = key

    def set_partitions(self, partitions: frozenset[int]) -> None:
        self._members[self._key] = attrs.evolve(self._members[self._key], partitions=partitions)

    def close(self) -> None:
        self._members.pop(self._key, None)


class _Lease:
    def __init__(
        self, records: list[MarkerRecord], lane: int, found: MarkerRecord, owner: str
    ) -> None:
        self._owner = owner
        self._records = records
        self._lane = lane
        self.found = found

    def held(self) -> bool:
        record = self._records[self._lane]
        return record.owner == self._owner and record.epoch == self.found.epoch + 1

    def save(self, progress: Progress) -> None:
        if not self.held():
            raise LaneLostError("the lane is no longer this reader's")
        self._records[self._lane] = attrs.evolve(self._records[self._lane], progress=progress)

    def close(self) -> None:
        if self.held():
            self._records[self._lane] = attrs.evolve(self._records[self._lane], owner=None)
