"""Reads a marker's record of format 1 or 2, whose `last_error` also held the reader's state."""

import contextlib
import datetime
import re
from typing import Annotated

import attrs
import msgspec

from kvlog_store.clock import to_us
from kvlog_store.records import MarkerRecord, Progress, Stuck
from kvlog_store.rows import Rows, shortened
from kvlog_store.schemas import analysed

_NOTES = re.compile(
    r"(.*?) ?(?:\[stuck at (\d{1,18}) since ([-\dT:.]{23}Z)\])? ?(\[recovering\])?",
    re.ASCII | re.DOTALL,
)
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]


@attrs.frozen(kw_only=True)
class _Progress:
    position: _Count = 0
    attempts: _Count = 0
    last_error: str | None = None
    missed: int = 0


@analysed
@attrs.frozen(kw_only=True)
class ReleasedRecord:
    """It is stored as a map, and a `MarkerRecord` as an array."""

    progress: _Progress = _Progress()
    owner: str | None = None
    epoch: int = 0


StoredRecord = MarkerRecord | ReleasedRecord


def current(record: StoredRecord) -> MarkerRecord:
    if isinstance(record, MarkerRecord):
        return record
    old, rows, stuck = record.progress, Rows(), None
    notes = _NOTES.fullmatch(shortened(old.last_error or ""))
    assert notes is not None
    error = notes[1] or None
    if uncommitted := error == "no offset has been committed":
        error = None
    if notes[2]:
        with contextlib.suppress(ValueError):
            stuck = Stuck(int(notes[2]), to_us(datetime.datetime.fromisoformat(notes[3])))
    if old.attempts:
        rows.put(old.position, 0, old.attempts, error)
    progress = Progress(
        position=old.position,
        ahead=len(rows),
        missed=old.missed,
        handled=old.position - old.missed,
        error=None if rows else error,
        stuck=stuck,
        recovering=bool(notes[4]),
        uncommitted=uncommitted,
        recent_rows=rows.encode(),
    )
    return MarkerRecord(progress=progress, owner=record.owner, epoch=record.epoch)
