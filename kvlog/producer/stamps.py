"""Timestamps for a log in which one key's messages go to several lanes.

Only their timestamps say which of those is the newest. So each batch is stamped later than all that
is stored, even if this clock has gone back or is behind another host's.
"""

import contextlib

from kvlog_store.clock import now_us
from kvlog_store.errors import CorruptionError
from kvlog_store.format.frames import Frame
from kvlog_store.protocol import LogStore


class Stamps:
    def __init__(self, store: LogStore) -> None:
        self._store = store
        self._ends: dict[int, int] = {}
        """How far each lane is known to have nothing that would sort after `_least_us`."""
        self._least_us = 0

    def next(self) -> int:
        for lane, end in enumerate(self._store.known_ends()):
            if self._ends.get(lane, -1) < end:
                with contextlib.suppress(CorruptionError):  # that lane's own users are told
                    newest_us = self._store.lane_info(lane).newest_us
                    self._least_us = max(self._least_us, newest_us + 1)
                self._ends[lane] = end
        self._least_us = max(now_us(), self._least_us)
        return self._least_us

    def stored(self, lane: int, position: int, frame: Frame) -> None:
        """Spares a look at its own frame, whose ids order it."""
        if self._ends.get(lane) == position:
            self._ends[lane] += frame.span
            self._least_us = max(self._least_us, frame.timestamp_us)
