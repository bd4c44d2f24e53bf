"""Checks users' plain arguments: durations, sizes, counts, choices, names and times."""

import datetime
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from kvlog_store.errors import ConfigError
from kvlog_store.times import end_named, from_seconds, parse_time
from kvlog_store.units import parse_duration, parse_size, quoted

Duration = float | datetime.timedelta | str
Size = int | str
Time = datetime.datetime | datetime.date | float | str

_TIMES_AT_ENDS = {
    "start": datetime.datetime.min.replace(tzinfo=datetime.UTC),
    "end": datetime.datetime.max.replace(tzinfo=datetime.UTC),
}

_Value = TypeVar("_Value")


def check_duration(
    value: object, what: str, *, least: float = 0.0, parse: Callable[[str], float] = parse_duration
) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    elif isinstance(value, str):
        value = parsed(parse, value, what)
    if isinstance(value, bool) or not isinstance(value, int | float):
        kind = type(value).__name__
        raise TypeError(f"{what} is seconds, a timedelta or a text such as '30s', not {kind}")
    if not least <= value <= threading.TIMEOUT_MAX:
        raise ConfigError(
            f"{what} must be from {least:g} to {threading.TIMEOUT_MAX:.0f} seconds, not {value}"
        )
    return float(value)


def check_timeout(timeout: Duration | None) -> float | None:
    return None if timeout is None or timeout == math.inf else check_duration(timeout, "timeout")


def check_count(value: object, what: str, *, least: int = 1, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} is an int, not {type(value).__name__}")
    if not least <= value <= most:
        raise ConfigError(f"{what} must be from {least} to {most}, not {value}")
    return value


def check_size(value: object, what: str, *, least: int, most: int) -> int:
    if isinstance(value, str):
        value = parsed(parse_size, value, what)
    return check_count(value, what, least=least, most=most)


def check_choice(kind: object, value: object, what: str) -> Any:
    """One of the `Literal` type `kind`, in any case, and with hyphens for its underscores."""
    if not isinstance(value, str):
        raise TypeError(f"{what} is a str, not {type(value).__name__}")
    if (choice := value.strip().lower().replace("-", "_")) not in get_args(kind):
        choices = ", ".join(map(repr, get_args(kind)))
        raise ConfigError(f"{what} is one of {choices}, not {quoted(value)}")
    return choice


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


def check_moment(moment: object) -> datetime.datetime:
    """A date stands for the start of that day, and a number for seconds since 1970."""
    if isinstance(moment, datetime.datetime):
        return moment
    if isinstance(moment, datetime.date):
        return datetime.datetime.combine(moment, datetime.time())
    if isinstance(moment, str):
        return parse_time(moment)
    if isinstance(moment, bool) or not isinstance(moment, int | float):
        kind = type(moment).__name__
        raise TypeError(f"a time is a datetime, a date, seconds since 1970 or a text, not {kind}")
    return from_seconds(moment)


def check_time(time: object) -> datetime.datetime:
    """A moment, or a word for one of a log's ends, which lie before and after every message."""
    end = end_named(time) if isinstance(time, str) else None
    return _TIMES_AT_ENDS[end] if end else check_moment(time)


def parsed(parse: Callable[[str], _Value], typed: str, what: str) -> _Value:
    try:
        return parse(typed)
    except ConfigError as error:
        raise ConfigError(f"{what}: {error}") from None
