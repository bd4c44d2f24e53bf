"""A lane's *rows*: one for each unfinished message before its marker's next unread offset.

They are stored as a series of *changes*. The latest are in the marker's record, and move to the
lane's *row log* when they outgrow that. Once most of that log is outdated, a new generation starts.
So a save costs as much as has changed, however many rows there are. A change may also carry
*notes*, which are the Kafka server's. They last until a reader saves the lane.

Rules:

- No call comes between the steps that change the columns, so a signal cannot leave them uneven.
- An owner appends only to a generation that it has begun, and only while its saves succeed.
"""

import bisect
import itertools
import os
import struct
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from kvlog_store.errors import CorruptionError
from kvlog_store.protocol import Markers
from kvlog_store.records import MAX_ERROR_BYTES, Progress, RowLog
from kvlog_store.schemas import analysed

_FINISHED = 2**63 - 1
"""The due time of a row that is gone."""
_SIZE = struct.Struct("<I")
_ROWS_A_CHANGE = 16_384
_SPARE_ROWS = 1024
_GENERATIONS_A_CLAIM = 2**24

_Number = Annotated[int, msgspec.Meta(ge=0, le=_FINISHED)]


class Row(NamedTuple):
    due_us: int = 0
    attempts: int = 0
    error: str | None = None
    """None unless the message has failed."""


@analysed
class _Change(msgspec.Struct, array_like=True, gc=False):
    offsets: list[_Number]
    dues: list[_Number]
    attempts: list[_Number]
    errors: list[str | None]
    notes: dict[str, bytes] | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Change).decode


def shortened(error: str, size: int = MAX_ERROR_BYTES) -> str:
    return error.encode()[:size].decode(errors="ignore")


class Rows:
    """Columns in the order of the offsets, at 32 bytes a row."""

    def __init__(self) -> None:
        self.changed: set[int] = set()
        """The offsets whose rows differ from the row log's."""
        self.logged_end = 0
        """The row log has no row from here on."""
        self.notes: dict[str, bytes] = {}
        self._offsets, self._dues, self._attempts = array("q"), array("q"), array("q")
        self._errors: list[str | None] = []
        self._count = self._first = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, offset: int) -> bool:
        return self._index(offset) >= 0

    def __iter__(self) -> Iterator[int]:
        return itertools.compress(self._offsets, map(_FINISHED.__ne__, self._dues))

    def items(self) -> Iterator[tuple[int, int, int, str | None]]:
        """Each offset, with the fields of its `Row`."""
        columns = zip(self._offsets, self._dues, self._attempts, self._errors, strict=True)
        return itertools.compress(columns, map(_FINISHED.__ne__, self._dues))

    def failed(self) -> Iterator[tuple[int, int, int, str | None]]:
        columns = zip(self._offsets, self._dues, self._attempts, self._errors, strict=True)
        return itertools.compress(columns, self._errors)

    def between(self, start: int, end: int) -> list[int]:
        part = slice(*(bisect.bisect_left(self._offsets, at) for at in (start, end)))
        alive = map(_FINISHED.__ne__, self._dues[part])
        return list(itertools.compress(self._offsets[part], alive))

    def get(self, offset: int) -> Row | None:
        at = self._index(offset)
        return None if at < 0 else Row(self._dues[at], self._attempts[at], self._errors[at])

    def has_failed(self, offset: int) -> bool:
        return (at := self._index(offset)) >= 0 and self._errors[at] is not None

    def oldest(self, default: int) -> int:
        """The lowest offset, unless `default` is lower."""
        while self._count and self._dues[self._first] == _FINISHED:
            self._first += 1
        return min(default, self._offsets[self._first]) if self._count else default

    @property
    def end(self) -> int:
        """It has no row from here on."""
        return self._offsets[-1] + 1 if self._offsets else 0

    def count_waiting(self, now_us: int) -> int:
        return sum(map(now_us.__lt__, self._dues)) - len(self._dues) + self._count

    def are_scheduled(self, end: int, now_us: int) -> bool:
        """Whether those before `end` all wait for a time after `now_us`, and have never failed."""
        stop = bisect.bisect_left(self._offsets, end)
        return min(self._dues[:stop], default=_FINISHED) > now_us and not any(self._errors[:stop])

    def put(self, offset: int, due_us: int, attempts: int = 0, error: str | None = None) -> None:
        self.changed.add(offset)
        error = error and sys.intern(error)  # in an outage, all rows have the same
        at, count = bisect.bisect_left(self._offsets, offset), len(self._offsets)
        self._first = min(self._first, at)
        if at < count and self._offsets[at] == offset:
            self._count += self._dues[at] == _FINISHED
            self._dues[at], self._attempts[at], self._errors[at] = due_us, attempts, error
            return
        new = array("q", (offset, due_us, attempts))
        self._offsets[at:at], self._dues[at:at], self._attempts[at:at] = new[:1], new[1:2], new[2:]
        self._errors[at:at] = (error,)
        self._count += 1

    def remove(self, offset: int) -> None:
        """If it has a row."""
        if (at := self._index(offset)) < 0:
            return
        self.changed.add(offset)
        self._dues[at], self._attempts[at], self._errors[at] = _FINISHED, 0, None
        self._count -= 1
        if offset >= self.logged_end:
            self.changed.discard(offset)
        if len(self._dues) > 2 * self._count + _SPARE_ROWS:
            self._squeeze()

    def encode(self, offsets: Sequence[int] | None = None) -> bytes:
        """As changes: those of these rising offsets, or else all rows."""
        if offsets is None:
            self._squeeze()
            return _encoded(self._offsets, self._dues, self._attempts, self._errors)
        rows = [self.get(offset) or Row(_FINISHED) for offset in offsets]
        return _encoded(offsets, *zip(*rows, strict=True)) if rows else b""

    def apply(self, data: bytes) -> None:
        """Raises `CorruptionError`."""
        at = 0
        while at < len(data):
            try:
                end = at + _SIZE.size + _SIZE.unpack_from(data, at)[0]
                self._apply(_decode(memoryview(data)[at + _SIZE.size : end]))
            except (struct.error, ValueError) as error:
                raise CorruptionError("the marker's rows are invalid") from error
            at = end

    def _apply(self, change: _Change) -> None:
        offsets, columns = change.offsets, msgspec.structs.astuple(change)[:4]
        self.notes.update(change.notes or ())
        if len(set(map(len, columns))) > 1 or not all(map(int.__lt__, offsets, offsets[1:])):
            raise ValueError("uneven columns")
        old = bisect.bisect_right(offsets, self._offsets[-1]) if self._offsets else 0
        old = len(offsets) if _FINISHED in change.dues[old:] else old
        for offset, due_us, *rest in itertools.islice(zip(*columns, strict=True), old):
            self.remove(offset) if due_us == _FINISHED else self.put(offset, due_us, *rest)
        self._offsets.extend(offsets[old:])
        self._dues.extend(change.dues[old:])
        self._attempts.extend(change.attempts[old:])
        self._errors += [error and sys.intern(error) for error in change.errors[old:]]
        self._count += len(offsets) - old
        self.changed.clear()

    def _index(self, offset: int) -> int:
        at = bisect.bisect_left(self._offsets, offset)
        found = at < len(self._offsets) and self._offsets[at] == offset
        return at if found and self._dues[at] != _FINISHED else -1

    def _squeeze(self) -> None:
        if self._count < len(self._dues):
            alive = list(map(_FINISHED.__ne__, self._dues))
            numbers = self._offsets, self._dues, self._attempts
            offsets, dues, attempts = (array("q", itertools.compress(c, alive)) for c in numbers)
            self._errors = list(itertools.compress(self._errors, alive))
            self._offsets, self._dues, self._attempts, self._first = offsets, dues, attempts, 0


def _encoded(*columns: Sequence[object]) -> bytes:
    starts = range(0, len(columns[0]), _ROWS_A_CHANGE)
    parts = (_encode([list(each[at : at + _ROWS_A_CHANGE]) for each in columns]) for at in starts)
    return b"".join(_SIZE.pack(len(part)) + part for part in parts)


def encode_note(name: str, note: bytes | None) -> bytes:
    part = _encode([[], [], [], [], {name: note}])
    return _SIZE.pack(len(part)) + part if note else b""


def is_kafkas(progress: Progress, rows: Rows) -> bool:
    """Whether a Kafka group has had the lane since the last embedded reader did."""
    return progress.uncommitted or bool(rows.notes)


def _checked(progress: Progress, row_log: bytes) -> bytes:
    if progress.row_log and xxhash.xxh3_64_intdigest(row_log) != progress.row_log.checksum:
        raise CorruptionError("the marker's rows are damaged or missing")
    return row_log


def decode_rows(progress: Progress, row_log: bytes) -> Rows:
    """Raises `CorruptionError`."""
    return _decoded(progress, _checked(progress, row_log))


def _decoded(progress: Progress, row_log: bytes) -> Rows:
    rows = Rows()
    rows.apply(row_log)
    rows.apply(progress.recent_rows)
    for offset in rows.between(0, progress.position) + rows.between(progress.unread, _FINISHED):
        rows.remove(offset)
    return rows


def read_row_log(
    markers: Markers, name: str, lane: int, progress: Progress
) -> tuple[Progress, bytes]:
    """Beside the lane's owner, who may have replaced it. Raises `CorruptionError`."""
    while True:
        log = progress.row_log
        try:
            return progress, _checked(progress, markers.row_log(name, lane, log) if log else b"")
        except CorruptionError:
            records = markers.load(name)
            if not records or records[lane].progress.row_log == log:
                raise
            progress = records[lane].progress


def read_rows(markers: Markers, name: str, lane: int, progress: Progress) -> tuple[Progress, Rows]:
    progress, row_log = read_row_log(markers, name, lane, progress)
    return progress, _decoded(progress, row_log)


def rows_or_repeats(
    markers: Markers, name: str, lane: int, progress: Progress
) -> tuple[Progress, Rows]:
    """With damaged rows, the marker stands at its oldest unfinished message."""
    try:
        return read_rows(markers, name, lane, progress)
    except CorruptionError as error:
        return repeating(progress, error), Rows()


def repeating(progress: Progress, damage: CorruptionError) -> Progress:
    return replace(progress.moved_to(progress.position), error=str(damage))


def first_generation(epoch: int) -> int:
    """Those of a claim come after those of all earlier claims."""
    return epoch * _GENERATIONS_A_CLAIM


def spare_generation(epoch: int) -> int:
    """For a row log that no owner writes: one that comes after that claim's and before the next."""
    return first_generation(epoch + 1) - 1 - int.from_bytes(os.urandom(3)) // 2


class RowWriter:
    """Decides what a lane's owner writes at each save."""

    def __init__(self, epoch: int, inline_bytes: int) -> None:
        self._inline_bytes = inline_bytes
        self._generation = first_generation(epoch)
        self._log: RowLog | None = None
        self._hash = xxhash.xxh3_64()
        self._logged = 0
        self._is_current = self._is_saved = False

    def start_afresh(self) -> None:
        """The next save leaves no trace of the rows that are gone."""
        self._is_current = False

    def plan(self, progress: Progress, rows: Rows) -> tuple[Progress, bytes]:
        """The progress with its rows, and what its row log gains. Call `saved` once that is."""
        whole = self._logged + len(rows.changed) > 2 * len(rows) + _SPARE_ROWS or not rows
        whole, self._is_saved = whole or not (self._is_current and self._is_saved), False
        if whole:
            self._log, self._logged, self._is_current, rows.logged_end = None, 0, True, 0
        data = rows.encode(None if whole else sorted(rows.changed))
        if len(data) + len((progress.error or "").encode()) <= self._inline_bytes:
            rows.changed = set(rows) if whole else rows.changed
            return replace(progress, row_log=self._log, recent_rows=data), b""
        if self._log is None:
            self._generation, self._hash = self._generation + 1, xxhash.xxh3_64()
        self._hash.update(data)
        size = len(data) + (self._log.size if self._log else 0)
        self._log = RowLog(self._generation, size, self._hash.intdigest())
        self._logged += len(rows) if whole else len(rows.changed)
        rows.changed, rows.logged_end = set(), rows.end
        return replace(progress, row_log=self._log, recent_rows=b""), data

    def saved(self) -> None:
        self._is_saved = True
