"""Where a reader starts."""

import datetime
from typing import Literal

import attrs

from kvlog_store.clock import to_us
from kvlog_store.errors import ConfigError
from kvlog_store.protocol import LogStore
from kvlog_store.records import Progress

MAX_MARKER_NAME_BYTES = 255

Start = Literal["start", "end"] | datetime.datetime


def check_name(name: str, what: str, limit_bytes: int) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} is a str, not {type(name).__name__}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise ConfigError(f"{what} must be valid Unicode, and {name[:80]!r} is not") from None
    if not 0 < size <= limit_bytes:
        raise ConfigError(f"{what} has 1 to {limit_bytes} bytes of UTF-8, not {size}")
    return name


def check_marker_name(name: str) -> str:
    return check_name(name, "a marker's name", MAX_MARKER_NAME_BYTES)


def check_time(moment: datetime.datetime) -> datetime.datetime:
    if not isinstance(moment, datetime.datetime):
        raise TypeError(f"a time is a datetime, not {type(moment).__name__}")
    return moment


@attrs.frozen
class ReadMarker:
    """A reader's starting point. With an identifier, its progress is saved and resumed."""

    identifier: str | None
    _start: Start

    @classmethod
    def from_start(cls) -> "ReadMarker":
        """From the oldest message that is kept."""
        return cls(None, "start")

    @classmethod
    def from_now(cls) -> "ReadMarker":
        """After everything that the `Log` has accepted when the reader is registered."""
        return cls(None, "end")

    @classmethod
    def from_time(cls, t: datetime.datetime) -> "ReadMarker":
        """From each lane's first message stored at or after `t`. A naive time is local."""
        return cls(None, check_time(t))

    @classmethod
    def from_identifier_or_start(cls, name: str) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_start`."""
        return cls(check_marker_name(name), "start")

    @classmethod
    def from_identifier_or_now(cls, name: str) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_now`."""
        return cls(check_marker_name(name), "end")

    @classmethod
    def from_identifier_or_time(cls, name: str, t: datetime.datetime) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_time`."""
        return cls(check_marker_name(name), check_time(t))


def progress_at(store: LogStore, start: Start) -> list[Progress]:
    """Each lane's position at `start`."""
    lanes = range(store.options().lanes)
    if start == "start":
        positions = [store.lane_info(lane).start for lane in lanes]
    elif start == "end":
        positions = [store.lane_info(lane).end for lane in lanes]
    else:
        positions = [store.seek_time(lane, to_us(start)) for lane in lanes]
    return [Progress(position=position) for position in positions]


def starting_progress(store: LogStore, marker: ReadMarker) -> list[Progress]:
    """Where `marker` stands in each lane. A new named one is saved first."""
    name = marker.identifier
    if name is None:
        return progress_at(store, marker._start)
    while (records := store.markers.load(name)) is None:
        store.markers.create(name, progress_at(store, marker._start))
    return [record.progress for record in records]
