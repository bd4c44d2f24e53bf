"""Handles what is stored now in the caller's thread, one lane after another."""

import time

from kvlog_readers.callbacks import Callback
from kvlog_readers.calls import Call, Chore
from kvlog_readers.dispatcher import Dispatcher
from kvlog_readers.group import REBALANCE_INTERVAL, Group
from kvlog_readers.lane import Lane, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.options import DEFAULT_BACKOFF, ReaderOptions
from kvlog_readers.source import Source
from kvlog_store import process
from kvlog_store.clock import Deadline, now_us
from kvlog_store.closing import closing
from kvlog_store.diagnostics import emit_postponed, logger
from kvlog_store.errors import LaneLostError
from kvlog_store.records import LaneInfo
from kvlog_store.threads import Wakeup

_OPTIONS = ReaderOptions(1, None, "lane", (0, 0), retries=False)
_PATIENCE_US = round(DEFAULT_BACKOFF[1] * 1e6)
"""It waits for a retry that is due this soon, so that no default pause leaves messages behind."""


class Drain:
    def __init__(
        self,
        source: Source,
        marker: ReadMarker,
        callback: Callback,
        ends: dict[int, int] | None = None,
    ) -> None:
        """It reads up to `ends`, or else the lanes' present ends."""
        self._ends = ends
        self.source, self.name = source, marker.identifier
        self._marker, self._callback = marker, callback
        self._stopping = False
        self._pid = process.pid
        self._errors: list[BaseException] = []
        self._dispatcher: Dispatcher | None = None

    def stop(self) -> None:
        self._stopping = True
        if dispatcher := self._dispatcher:
            dispatcher.stop()

    def run(self) -> int:
        """Returns how many messages it handled."""
        count, warned, since_us = 0, False, now_us()
        with closing(Group(self.source, self._marker, Style())) as group:
            group.join(shares=False)
            infos = self.source.infos() if self._ends is None else {}
            ends = self._ends or {lane: info.end for lane, info in infos.items()}
            while True:
                ends = group.behind(ends, since_us)
                for number in list(ends):
                    if not self._stopping and (lane := group.claim(number, ends[number])):
                        del ends[number]
                        count += self._run_lane(group, lane, infos.get(number))
                        group.release(number)
                    continue  # for signals: see threads.py
                if self._stopping or not ends:
                    return count
                if not warned:
                    logger.warning("marker %r has other readers; waiting for them", self.name)
                    warned = True
                time.sleep(self.source.read_interval)

    def _run_lane(self, group: Group, lane: Lane, info: LaneInfo | None) -> int:
        """With the `info` that its end is from, it goes further if compaction has overtaken it."""
        dispatcher = Dispatcher(group, [self._callback], _OPTIONS, None, self._on_error)
        self._dispatcher, dispatcher.stopping = dispatcher, self._stopping
        dispatcher.add(lane, None)
        try:
            self._deliver(dispatcher, lane)
            for later in self.source.extensions(lane.number, info) if info else ():
                lane.fetcher.end, lane.progress.has_more = later, True
                self._deliver(dispatcher, lane)
                continue  # for signals: see threads.py
        finally:
            # A second `update_state` must not pass for one that has failed.
            if dispatcher.saver.error is None:
                dispatcher.give_way_to_last_save()
                dispatcher.forget_removed(dispatcher.lanes[lane.number])
                self._work(dispatcher)
        if self._errors:
            raise self._errors[0]
        if not lane.held() and process.pid == self._pid:
            raise LaneLostError(f"{lane.describe()} has passed to another reader")
        return dispatcher.delivered

    def _deliver(self, dispatcher: Dispatcher, lane: Lane) -> None:
        while not self._stopping:
            dispatcher.look_at(dispatcher.lanes[lane.number])
            self._work(dispatcher)
            soon_us = now_us() + _PATIENCE_US
            retries = (due_us for _, due_us, _, _ in lane.rows.failed() if due_us <= soon_us)
            wait_us = lane.wait_us() if any(retries) else None
            if not lane.fetcher.holding and (wait_us is None or wait_us > _PATIENCE_US):
                return
            lane.progress.has_more |= lane.fetcher.holding
            time.sleep(0 if self._stopping else self.source.read_interval)

    def _work(self, dispatcher: Dispatcher) -> None:
        """Only this thread uses the dispatcher, so it takes no lock."""
        next_save = Deadline(REBALANCE_INTERVAL)
        while process.pid == self._pid and (task := dispatcher.next()) is not None:
            self._perform(task)
            process.check_fork()  # a child that unwinds through here saves nothing
            dispatcher.settle(task)
            emit_postponed()
            if next_save.passed() and not dispatcher.stopping:
                next_save = Deadline(REBALANCE_INTERVAL)
                dispatcher.forget_removed(*dispatcher.lanes.values())
                dispatcher.saver.ask()

    def _perform(self, task: Call | Chore) -> None:
        if isinstance(task, Chore) or (executor := self._callback.executor) is None:
            task.perform()
            return
        finished = Wakeup()
        executor.start(task, lambda _: finished.set())
        while not finished.wait(REBALANCE_INTERVAL):
            executor.check(stopping=self._stopping, abandoned=False)

    def _on_error(self, error: BaseException) -> None:
        self._errors.append(error)
        self.stop()
