"""Timestamps for a log in which one key's messages go to several lanes.

Only their timestamps say which of those is the newest. So each batch is stamped later than all that
is stored, even if this clock has gone back or is behind another host's.
"""

import contextlib

from kvlog_store.clock import now_us
from kvlog_store.errors import CorruptionError
from kvlog_store.protocol import AppendRequest, LogStore


class Stamps:
    def __init__(self, store: LogStore) -> None:
        self._store = store
        self._ends: dict[int, int] = {}
        """How far each lane is known to have nothing that would sort after `_least_us`."""
        self._least_us = 0

    def next(self) -> int:
        for lane, end in enumerate(self._store.known_ends()):
            if self._ends.get(lane) != end:
                with contextlib.suppress(CorruptionError):  # that lane's own users are told
                    newest_us = self._store.lane_info(lane).newest_us
                    self._least_us = max(self._least_us, newest_us + 1)
                self._ends[lane] = end
        self._least_us = max(now_us(), self._least_us)
        return self._least_us

    def stored(self, request: AppendRequest, offsets: list[int]) -> None:
        """Spares a look at its own frames, whose ids order them."""
        if offsets and self._ends.get(request.lane) == offsets[0]:
            frames = request.frames[: len(offsets)]
            self._ends[request.lane] += sum(frame.span for frame in frames)
            self._least_us = max(self._least_us, frames[-1].timestamp_us)
