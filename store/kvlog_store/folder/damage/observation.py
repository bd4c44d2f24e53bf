"""What the checks share: their findings, and how to look beside writers."""

import time
from collections.abc import Callable
from typing import TypeVar

import attrs
import msgspec

from kvlog_store.errors import unsupported
from kvlog_store.findings import Finding
from kvlog_store.folder import tables
from kvlog_store.folder.live import GENERATION, Live
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.records import Provisional, StoredOptions

_T = TypeVar("_T")
_PAUSES = (0.0, 0.001, 0.004, 0.02, 0.1)


@attrs.define
class Findings:
    damage: list[Finding] = attrs.Factory(list)
    notes: list[Finding] = attrs.Factory(list)

    def add(self, other: "Findings") -> None:
        self.damage += other.damage
        self.notes += other.notes


@attrs.frozen
class Writers:
    """Whoever has the log open. Without `live`, the caller has made sure that nobody has."""

    live: Live | None = None

    def vouch_for(self, generation: int) -> bool:
        return self.live is not None and self.live.vouches_for(generation)

    def present(self) -> bool:
        return self.live is not None and self.live.has_writers(self.live.words[GENERATION])

    def settled(self, look: Callable[[], _T], whole: Callable[[_T], object]) -> _T:
        """Look until what is seen is whole. Damage stays, and a write that is under way ends."""
        seen = look()
        for pause in _PAUSES:
            if whole(seen) or not self.present():
                break
            time.sleep(pause)
            seen = look()
        return seen


def check_table(
    path: str, kind: type[_T], shape: StoredOptions, writers: Writers
) -> tuple[list[_T | None], list[Finding]]:
    """Each row's value as a reader would get it, and the damage, which may have spared it."""
    rows, may_be_growing = shape.lanes, isinstance(shape, Provisional)

    def look() -> tuple[list[_T | None], list[Finding]]:
        size = rows * tables.ROW_BYTES
        data = disk.read_or_none(path, size if may_be_growing else size + 1)
        if data is None:
            return [None] * rows, [Finding(problem="the file is missing", file=path)]
        values: list[_T | None] = []
        damage = []
        if len(data) != size:
            problem = "the file is cut short" if len(data) < size else "the file is too long"
            damage.append(Finding(problem=problem, file=path, page=len(data) // PAGE_BYTES))
        for lane in range(rows):
            at = lane * tables.ROW_BYTES
            row = data[at : at + tables.ROW_BYTES]
            values.append(tables.decode_row(row, kind))
            copies = row[: tables.SECTOR_BYTES], row[tables.SECTOR_BYTES :]
            if len(row) == tables.ROW_BYTES and not all(_is_sound(c, kind, path) for c in copies):
                extent = "both copies" if values[-1] is None else "one copy"
                problem = f"damage to {extent} of the record of lane {lane}"
                damage.append(Finding(problem=problem, file=path, page=at // PAGE_BYTES))
        return values, damage

    return writers.settled(look, lambda seen: not seen[1])


def _is_sound(sector: bytes, kind: type[object], path: str) -> bool:
    stored = tables.decode_record(sector, msgspec.Raw)
    if stored is None:
        return False
    if msgspec.msgpack.encode(tables.decode_record(sector, kind)) != bytes(stored):
        raise unsupported(path, "a record of another kind")  # its checksum holds
    return tables.encode_row(stored).startswith(sector)
