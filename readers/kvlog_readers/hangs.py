"""Tells callbacks that hang from those that are always slow.

A worker whose callbacks hang gives up lanes. If every slow callback counted, a busy group of slow
workers would pass its lanes around without end, and some lanes would never get a turn.
"""

import collections
import sys
import traceback
from collections.abc import Iterable

from kvlog_readers.calls import Call

STUCK_SECONDS = 2.0
"""After this long, a callback hangs, unless others have lately returned after as long."""
_USUAL_STALLS = 2
_REMEMBERED_STALLS = 8
_REMEMBERED_FOR = 30
"""A stall is forgotten after this many times its own length."""


class HangDetector:
    def __init__(self) -> None:
        self._since: dict[tuple[Call, int | None], float] = {}
        """When each call was first seen with its message."""
        self._stalls = collections.deque[tuple[float, float]](maxlen=_REMEMBERED_STALLS)

    def hung(self, calls: Iterable[Call], now: float) -> dict[Call, float]:
        """Those that hang, and for how long. Call it a few times a second."""
        before, places = self._since, ((call, call.in_hand) for call in calls)
        self._since = {place: before.pop(place, now) for place in places}
        for since in before.values():
            if (seconds := now - since) >= STUCK_SECONDS:
                self._stalls.append((seconds, now + _REMEMBERED_FOR * seconds))
        recent = [seconds for seconds, until in self._stalls if now < until]
        patience = 2 * max(recent) if len(recent) >= _USUAL_STALLS else STUCK_SECONDS
        ages = ((call, now - since) for (call, _), since in self._since.items())
        return {call: seconds for call, seconds in ages if seconds >= patience}


def stack_of(call: Call) -> str:
    if executor := call.callbacks[0].executor:
        return executor.stack(call)
    frame = sys._current_frames().get(call.thread)  # noqa: SLF001 - documented
    return "".join(traceback.format_stack(frame)) if frame else ""
