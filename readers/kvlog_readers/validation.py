"""Checks the plain arguments that users give: durations, counts, names and times."""

import datetime
import math
import threading

from kvlog_store.errors import ConfigError

Duration = float | datetime.timedelta


def check_duration(value: object, what: str, *, least: float = 0.0) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} is a number of seconds or a timedelta, not {type(value).__name__}")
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


def check_time(moment: datetime.datetime) -> datetime.datetime:
    if not isinstance(moment, datetime.datetime):
        raise TypeError(f"a time is a datetime, not {type(moment).__name__}")
    return moment
