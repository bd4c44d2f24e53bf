"""Durations as users give them: seconds, or a `timedelta`."""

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
