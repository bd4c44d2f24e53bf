"""The two clocks. freezegun moves the wall clock in every thread, and never the steady one."""

import datetime
import functools
import time
import types
from collections.abc import Callable

# freezegun replaces time.monotonic, and a wait that used it would never end.
steady: Callable[[], float] = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_BUILT_IN: type = types.BuiltinFunctionType


def now_us() -> int:
    if type(time_ns := time.time_ns) is _BUILT_IN:
        nanoseconds: int = time_ns()
        return nanoseconds // 1000
    # freezegun's time_ns gives the real time near the bottom of a thread's stack; this does not.
    return round(datetime.datetime.now(datetime.UTC).timestamp() * 1e6)


def to_us(moment: datetime.datetime) -> int:
    """Microseconds since 1970. A naive time is local."""
    if moment.utcoffset() is None:
        # Looking up the local zone overflows in the first and the last year.
        edge = moment.year in (datetime.MINYEAR, datetime.MAXYEAR)
        moment = moment.replace(tzinfo=datetime.UTC) if edge else moment.astimezone()
    return (moment - _EPOCH) // _MICROSECOND


def from_us(timestamp_us: int) -> datetime.datetime:
    return _EPOCH + timestamp_us * _MICROSECOND


class Deadline:
    """A moment on the steady clock. A timeout of None never comes."""

    def __init__(self, timeout: float | None) -> None:
        self._at = None if timeout is None else steady() + timeout

    def left(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - steady())

    def left_up_to(self, seconds: float) -> float:
        left = self.left()
        return seconds if left is None else min(left, seconds)

    def passed(self) -> bool:
        return self.left() == 0


NEVER = Deadline(None)
