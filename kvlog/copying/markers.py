"""Reads a log's markers with their waiting messages, and puts them in place in a copy.

A lane that a copy has placed follows the source wherever that goes. One that the destination's own
readers or operator have moved is theirs, and only moves forward.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from kvlog.copying.link import Link
from kvlog.standby import HOLD_SUFFIXES
from kvlog_store.errors import CorruptionError, IncompatibleMarkerError
from kvlog_store.protocol import LogStore, Markers
from kvlog_store.records import MarkerRecord, Progress, RowLog
from kvlog_store.rows import (
    Rows,
    decode_rows,
    read_row_log,
    repeating,
    rows_or_repeats,
    spare_generation,
)

_INLINE_BYTES_A_MARKER = 16 * 1024


class Place(NamedTuple):
    progress: Progress
    row_log: bytes = b""


Places = dict[str, list[Place]]
"""By marker. One that has lost its name has no lanes."""


class MarkerCopy:
    def __init__(self, link: Link) -> None:
        self.places: Places | None = None
        """The source's, as they were last read."""
        self.notes: dict[str, str | None] = {}
        """For each marker, why it does not stand where the source's stood."""
        self.problem: str | None = None
        self._link = link
        self._placed: Places | None = None

    @property
    def is_placed(self) -> bool:
        return self.places == self._placed is not None and not self._link.lacks_receipts

    def read(self) -> bool:
        """True if one has gone, or gone back."""
        old, self.places, self.problem = self.places or {}, None, None
        try:
            self.places = _read_markers(self._link.source, old)
        except CorruptionError as error:  # which stops no message
            self.problem = f"its markers cannot be read: {error}"
        return _has_gone_back(old, self.places or {})

    def forget(self) -> None:
        self.places = self._placed = None

    def place(self, places: Places) -> None:
        """Those of a cut whose ends every log has reached."""
        link, placed = self._link, self._placed
        link.connect()
        link.take_receipts()
        if places == placed and not any(self.notes.values()):
            return
        link.source.lane_info(0)  # they may have been read while it was being deleted
        notes = self.notes = {name: self.notes.get(name) for name in places}
        for name, lanes in places.items():
            if not lanes:
                notes[name] = f"marker {name!r} is gone or has lost its name; left out"
            elif lanes != (placed or {}).get(name) or notes[name]:
                notes[name] = _place_marker(link.destination, name, lanes, link.ends)
        is_fewer = placed is None or placed.keys() - places.keys()
        if is_fewer and link.destination.identity.standby and all(places.values()):
            _remove_markers(link.destination, places)
        self._placed = places


def _read_markers(log: LogStore, known: Places, *, holds: bool = False) -> Places:
    """It reads no row log again that `known` has. Followers' markers come only with `holds`."""

    def place(name: str, lane: int, progress: Progress) -> Place:
        for old in known.get(name, [])[lane : lane + 1]:
            if old.progress.row_log == progress.row_log:
                return Place(progress, old.row_log)
        try:
            return Place(*read_row_log(log.markers, name, lane, progress))
        except CorruptionError as error:
            return Place(repeating(progress, error))

    return {
        name: [place(name, n, each.progress) for n, each in enumerate(log.markers.load(name) or ())]
        for name in log.markers.names()
        if holds or not name.endswith(HOLD_SUFFIXES)
    }


def _has_gone_back(old: Places, new: Places) -> bool:
    return any(
        len(new.get(name, ())) < len(lanes)
        or any(
            a.progress.unread > b.progress.unread for a, b in zip(lanes, new[name], strict=False)
        )
        for name, lanes in old.items()
    )


def _place_marker(
    log: LogStore, name: str, lanes: Sequence[Place], ends: Sequence[int]
) -> str | None:
    """Returns a note if it does not then stand where the source's does."""
    # After a power cut, a source that nobody has opened can have a marker past its end.
    wanted = [
        Place(replace(progress, copied=True), row_log)
        if progress.unread <= end
        else Place(replace(progress.at_most(end), copied=True))
        for (progress, row_log), end in zip(lanes, ends, strict=False)
    ]
    markers = log.markers
    with markers.exclusive():
        markers.create(name, _without_rows(wanted))
        records = markers.load(name) or []
        moving = _movable(markers, name, records, wanted)
        try:
            _reset(markers, name, records, moving)
        except IncompatibleMarkerError:
            if any(records[n].progress.unread < new.progress.unread for n, new in moving.items()):
                return f"marker {name!r} is in use in the destination; it stays"
    if len(moving) < min(len(records), len(wanted)):
        return f"marker {name!r} is further on in the destination; it was not moved back"
    return None


def _movable(
    markers: Markers, name: str, records: list[MarkerRecord], wanted: list[Place]
) -> dict[int, Place]:
    pairs = enumerate(zip(records, wanted, strict=False))
    return {
        n: new for n, (old, new) in pairs if not _is_further(markers, name, n, old.progress, new)
    }


def carry_markers(old: LogStore, log: LogStore) -> None:
    """As they are, into a log that is built anew."""
    for name, lanes in _read_markers(old, {}, holds=True).items():
        log.markers.create(name, _without_rows(lanes))
        _reset(log.markers, name, log.markers.load(name) or [], dict(enumerate(lanes)))


def _remove_markers(log: LogStore, kept: Places) -> None:
    """Those that a copy has placed, and that the source no longer has."""
    markers = log.markers
    for name in set(markers.names()) - kept.keys():
        with markers.exclusive(), contextlib.suppress(IncompatibleMarkerError):
            if (records := markers.load(name)) and all(each.progress.copied for each in records):
                markers.delete(name)


def _without_rows(lanes: Sequence[Place]) -> list[Progress]:
    return [replace(each.moved_to(each.position), copied=each.copied) for each, _ in lanes]


def _is_further(markers: Markers, name: str, lane: int, own: Progress, wanted: Place) -> bool:
    if own.copied:
        return False
    if (own.position, own.unread) != (place := (wanted.progress.position, wanted.progress.unread)):
        return (own.position, own.unread) > place
    return _work(rows_or_repeats(markers, name, lane, own)[1]) > _work(decode_rows(*wanted))


def _work(rows: Rows) -> tuple[int, int]:
    """It rises with whatever a reader does."""
    return -len(rows), sum(row[2] for row in rows.failed())


def _reset(
    markers: Markers, name: str, records: list[MarkerRecord], lanes: Mapping[int, Place]
) -> None:
    """Rows are a series of changes, so those that do not fit a record can end its row log."""
    every, row_logs = [record.progress for record in records], {}
    room = min(markers.inline_bytes, _INLINE_BYTES_A_MARKER // max(1, len(records)))
    for lane, (progress, data) in lanes.items():
        if len(progress.recent_rows) + len((progress.error or "").encode()) > room:
            progress, data = replace(progress, recent_rows=b""), data + progress.recent_rows
        log, contents = every[lane].row_log, (len(data), xxhash.xxh3_64_intdigest(data))
        if data and not (log and (log.size, log.checksum) == contents):
            log, row_logs[lane] = RowLog(spare_generation(records[lane].epoch), *contents), data
        every[lane] = replace(progress, row_log=log if data else None)
    if lanes:
        markers.reset(name, every, row_logs)
