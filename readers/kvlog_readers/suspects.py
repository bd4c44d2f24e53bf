"""Finds the message that kills its process, for a subscription with `max_attempts`.

A *suspect* runs alone, with an attempt saved beforehand, so that a further death is blamed on it.
In the order "lane", the messages that the dead owner had not saved are suspects.

A death among jobs that ran side by side is seldom a message's fault. So the next owner only notes
that it is *recovering*, and goes on at full speed, with a save after each job. If it dies among the
same jobs, the first few of those that are left are the suspects of the owner after it.
"""

import math

from kvlog_readers.lane import Lane
from kvlog_readers.options import ReaderOptions

_SUSPECTS_A_SLOT = 2


class Suspicion:
    def __init__(self, until: int, alone: float) -> None:
        self.until = until
        """The dead owner took no message from here on."""
        self.alone = alone
        """How many more messages are suspects."""

    @classmethod
    def of(cls, lane: Lane, options: ReaderOptions) -> "Suspicion | None":
        """For a lane that has just been claimed."""
        died, start = lane.owner_died, lane.start
        if not (options.max_attempts and (died or start.recovering)):
            return None
        end = lane.source.store.lane_info(lane.number).end
        until = min(end, start.unread + lane.source.read_batch_size)
        if options.order == "lane":
            return cls(until, math.inf)
        lane.recovering = True
        return cls(until, _SUSPECTS_A_SLOT * options.concurrency * (died and start.recovering))

    def is_over(self, lane: Lane, running: list[int]) -> bool:
        """Whether every message that may have been running has had another try."""
        wait_us = lane.wait_us()
        return min([lane.progress.unread, *running]) >= self.until and (
            wait_us is None or wait_us > 0
        )
