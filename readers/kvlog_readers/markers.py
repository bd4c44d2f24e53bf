"""Where a reader starts."""

import contextlib
import datetime

import attrs

from kvlog_readers.cursors import Cursor, check_cursor
from kvlog_readers.validation import Time, check_name, check_time
from kvlog_store.errors import ConfigError
from kvlog_store.times import End, end_named

MAX_MARKER_NAME_BYTES = 255

Start = Time | Cursor
"""A text may also be a cursor's, or a word for one of the log's ends."""


def check_marker_name(name: str) -> str:
    return check_name(name, "a marker's name", MAX_MARKER_NAME_BYTES)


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
    def from_time(cls, t: Time) -> "ReadMarker":
        """From each lane's first message stored at or after `t`. A naive time is local."""
        return cls(None, check_time(t))

    @classmethod
    def from_cursor(cls, cursor: Cursor) -> "ReadMarker":
        """From the place that `cursor` names."""
        return cls(None, check_cursor(cursor))

    @classmethod
    def from_identifier_or_start(cls, name: str) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_start`."""
        return cls(check_marker_name(name), "start")

    @classmethod
    def from_identifier_or_now(cls, name: str) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_now`."""
        return cls(check_marker_name(name), "end")

    @classmethod
    def from_identifier_or_time(cls, name: str, t: Time) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_time`."""
        return cls(check_marker_name(name), check_time(t))

    @classmethod
    def from_identifier_or_cursor(cls, name: str, cursor: Cursor) -> "ReadMarker":
        """From where `name` stopped; the first time, as `from_cursor`."""
        return cls(check_marker_name(name), check_cursor(cursor))


def check_marker(marker: ReadMarker) -> ReadMarker:
    if not isinstance(marker, ReadMarker):
        raise TypeError(
            f"a marker is a ReadMarker, not {type(marker).__name__}; "
            "for a name, use ReadMarker.from_identifier_or_start(name)"
        )
    return marker


def start_of(marker: ReadMarker) -> Start:
    return marker._start  # noqa: SLF001


def check_start(start: Start) -> End | datetime.datetime | Cursor:
    if isinstance(start, str):
        if end := end_named(start):
            return end
        with contextlib.suppress(ConfigError):
            return Cursor.parse(start)
    try:
        return start if isinstance(start, Cursor) else check_time(start)
    except (ConfigError, TypeError) as error:
        raise type(error)(f"a place is 'start', 'end', a cursor or a time, and {error}") from None
