"""The markers of a log in memory."""

from collections.abc import Mapping, Sequence

import attrs
from msgspec.structs import replace

from kvlog_store.closing import Keep, keep_nothing
from kvlog_store.errors import marker_in_use, marker_not_found
from kvlog_store.protocol import Lease, Save
from kvlog_store.records import MarkerRecord, Member, Progress, RowLog
from kvlog_store.threads import Lock, new_lock


class MemoryMarkers:
    inline_bytes = 1024

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._records: dict[str, list[MarkerRecord]] = {}
        self._row_logs: dict[tuple[str, int], bytearray] = {}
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

    def row_log(self, name: str, lane: int, log: RowLog) -> bytes:
        return bytes(self._row_logs.get((name, lane), b"")[: log.size])

    def save(self, saves: Sequence[Save]) -> list[Lease]:
        with self._lock:
            for lease, progress, appended in saves:
                assert isinstance(lease, _Lease)
                if lease.held():
                    self._save(lease.name, lease.lane, progress, appended)
                continue  # for signals: see threads.py
        return list(save.lease for save in saves if not save.lease.held())

    def _save(self, name: str, lane: int, progress: Progress, appended: bytes) -> None:
        record = replace(self._records[name][lane], progress=progress)
        kept = progress.row_log.size - len(appended) if progress.row_log else 0
        self._row_logs.setdefault((name, lane), bytearray())[kept:] = appended
        self._records[name][lane] = record

    def exclusive(self) -> Lock:
        return self._lock

    def create(self, name: str, lanes: Sequence[Progress]) -> None:
        records = [MarkerRecord(progress=progress) for progress in lanes]
        self._records.setdefault(name, self._for_each_lane(records))

    def reset(
        self, name: str, lanes: Sequence[Progress], row_logs: Mapping[int, bytes] | None = None
    ) -> None:
        with self._lock:
            records = [
                MarkerRecord(progress=progress, epoch=record.epoch)
                for progress, record in zip(lanes, self._emptied(name, lanes), strict=False)
            ]
            self._row_logs.update(((name, n), bytearray(r)) for n, r in (row_logs or {}).items())
            self._records[name] = self._for_each_lane(records)

    def delete(self, name: str) -> None:
        with self._lock:
            self._emptied(name)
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
            keep(lease := _Lease(name, records, lane, found, member_id))
            records[lane] = replace(found, owner=member_id, epoch=found.epoch + 1)
            return lease

    def _find(self, name: str) -> list[MarkerRecord]:
        if name not in self._records:
            raise marker_not_found(name, self.names())
        return self._records[name]

    def _emptied(self, name: str, lanes: Sequence[Progress] = ()) -> list[MarkerRecord]:
        if members := self.members(name):
            raise marker_in_use(name, [member.id for member in members])
        for lane in range(self._lanes):
            if not (lane < len(lanes) and lanes[lane].row_log):
                self._row_logs.pop((name, lane), None)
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
        self, name: str, records: list[MarkerRecord], lane: int, found: MarkerRecord, owner: str
    ) -> None:
        self.name, self.lane, self.found = name, lane, found
        self._owner = owner
        self._records = records

    def held(self) -> bool:
        record = self._records[self.lane]
        return record.owner == self._owner and record.epoch == self.found.epoch + 1

    def close(self) -> None:
        if self.held():
            self._records[self.lane] = replace(self._records[self.lane], owner=None)
