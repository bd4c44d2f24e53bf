"""What a subscription knows of a lane beyond its progress: its runs, and who has failed on what."""

import math

from kvlog_readers.callbacks import Retry
from kvlog_readers.calls import Run, Served
from kvlog_readers.lane import Lane, Plan
from kvlog_readers.options import DEFAULT_BACKOFF
from kvlog_readers.retries import DIED, Fate, Verdict
from kvlog_readers.suspects import Suspicion
from kvlog_store.backoff import Backoff
from kvlog_store.clock import now_us, steady
from kvlog_store.records import Stuck
from kvlog_store.rows import Row


class Owned:
    def __init__(self, lane: Lane, suspicion: Suspicion | None) -> None:
        self.lane, self.suspicion = lane, suspicion
        self.runs: set[Run] = set()
        """Those that are taken, until their fate is known."""
        self.is_fetching = self.has_had_turn = self.leaving = False
        self.last_ticket = 0
        """That of the save after which it is released."""
        self.served: Served = {}
        self.failed: Served = {}
        self.skips: set[int] = set()
        self.doomed: set[int] = set()
        self.singly_until = 0
        """The end of a batch that has failed, whose messages now come one at a time."""
        self.alarm_at, self.backoff = math.inf, Backoff(*DEFAULT_BACKOFF)

    def running(self) -> list[int]:
        return [run.offsets[0] for run in self.runs]

    def accuse(self, run: Run) -> None:
        run.is_accused = True
        self.lane.progress.done(run.messages, 0)
        self.lane.progress.retry(run.offsets[0], Row(0, run.row.attempts + 1, DIED))

    def conclude(self, run: Run, count: int, verdict: Verdict | None) -> None:
        """So many messages of the run are finished. The verdict is on the next."""
        lane, culprit = self.lane, run.culprit or run.callbacks[0]
        self.runs.discard(run)
        if verdict is not None:
            is_gone = verdict.fate is Fate.GONE
            if verdict.fate is Fate.EXCUSED:
                self.served.setdefault(culprit, set()).add(offset := run.offsets[count])
                is_gone = all(offset in self.served.get(each, ()) for each in run.callbacks)
            count, verdict = (count + 1, None) if is_gone else (count, verdict)
        lane.progress.done(run.messages, count)
        if self.served or self.failed or self.doomed:
            for offsets in (self.doomed, *self.served.values(), *self.failed.values()):
                offsets.difference_update(run.offsets[:count])
        if lane.stuck is not None and lane.stuck.offset in run.offsets[:count]:
            lane.stuck = None
        if verdict is None:
            return
        offset = run.offsets[count]
        if verdict.singly:
            self.singly_until = run.offsets[count + run.size - 1] + 1
            lane.recovering |= isinstance(run.error, SystemExit)  # so the next owner does that too
        if verdict.fate is Fate.AGAIN:
            if run.is_accused:
                lane.progress.retry(offset, run.row)
            lane.progress.resume(offset)
            return
        if verdict.fate is Fate.DOOMED:
            self.doomed.add(offset)
        elif len(run.callbacks) > 1:
            self.failed.setdefault(culprit, set()).add(offset)
        lane.progress.retry(offset, verdict.row)
        lane.progress.resume(offset, int((steady() + verdict.pause) * 1e6))
        is_error = verdict.row.error is not None and not isinstance(run.error, Retry)
        if is_error and lane.progress.holds_up_others(offset):
            lane.note_stuck(Stuck(offset, now_us()))
        elif lane.stuck is not None and lane.stuck.offset == offset:
            lane.stuck = None

    def plan(self) -> Plan | None:
        in_hand = -1
        for run in self.runs if self.lane.progress.is_out else ():
            in_hand = run.offsets[min(run.finished(False), len(run.offsets) - 1)]
        return self.lane.changed_plan(self.lane.progress.progress(in_hand))
