"""Tells callbacks that hang from those that are always slow.

A worker whose callbacks hang gives up lanes. If every slow callback counted, a busy group of slow
workers would pass its lanes around without end, and some lanes would never get a turn.
"""

import collections

STUCK_SECONDS = 2.0
"""After this long, a callback counts as stuck."""
_USUAL_STALLS = 2
_REMEMBERED_STALLS = 8
_REMEMBERED_FOR = 30
"""A stall is forgotten after this many times its own length."""


class HangDetector:
    """A *stall* is a time in which no callback could start, and none returned."""

    def __init__(self) -> None:
        self.is_hung = False
        self._seconds = 0.0
        self._stalls = collections.deque[tuple[float, float]](maxlen=_REMEMBERED_STALLS)

    def observe(self, stalled_seconds: float, now: float) -> None:
        """Call it a few times a second, with the length of the present stall."""
        if self._seconds >= STUCK_SECONDS and stalled_seconds < self._seconds:
            self._stalls.append((self._seconds, now + _REMEMBERED_FOR * self._seconds))
        self._seconds = stalled_seconds
        recent = [seconds for seconds, until in self._stalls if now < until]
        patience = 2 * max(recent) if len(recent) >= _USUAL_STALLS else STUCK_SECONDS
        self.is_hung = stalled_seconds >= patience
