"""Handles what is stored now in the caller's thread."""

import contextlib
import time

from kvlog_readers.callbacks import Callback, describe
from kvlog_readers.consumer import GroupConsumer, LaneConsumer
from kvlog_readers.dispatcher import Dispatcher, Failure
from kvlog_readers.markers import ReadMarker
from kvlog_readers.source import Source
from kvlog_store import process
from kvlog_store.closing import closing
from kvlog_store.diagnostics import logger
from kvlog_store.records import LaneInfo


class Drain:
    def __init__(self, source: Source, marker: ReadMarker, callback: Callback) -> None:
        self.source = source
        self.name = marker.identifier
        self._marker = marker
        self._callbacks = [callback]
        self._stopping = False
        self._dispatcher: Dispatcher | None = None

    def stop(self) -> None:
        self._stopping = True
        if dispatcher := self._dispatcher:
            dispatcher.interrupt(for_good=True)

    def after_fork(self) -> None:
        """A child that unwinds through it saves nothing."""
        self.stop()
        if self._dispatcher:
            self._dispatcher.lane.released = True

    def run(self, ends: dict[int, int] | None = None) -> int:
        """Up to `ends`, or else the lanes' present ends. Returns how many messages it handled."""
        count, warned = 0, False
        with closing(GroupConsumer(self.source, self._marker, None)) as group:
            group.join()
            infos = {} if ends else self.source.infos()
            ends = {lane: info.end for lane, info in infos.items()} if ends is None else ends
            while True:
                ends = dict((n, ends[n]) for n, at in group.positions(ends).items() if at < ends[n])
                for number in list(ends):
                    if not self._stopping and (lane := group.claim(number)):
                        with contextlib.closing(lane):
                            count += self._run_lane(lane, ends.pop(number), infos.get(number))
                    continue  # for signals: see threads.py
                if self._stopping or not ends:
                    return count
                if not warned:
                    logger.warning("marker %r has other readers; waiting for them", self.name)
                    warned = True
                time.sleep(self.source.read_interval)

    def _run_lane(self, lane: LaneConsumer, end: int, info: LaneInfo | None) -> int:
        """With the `info` that `end` is from, it goes further if compaction has overtaken it."""
        dispatcher = self._dispatcher = Dispatcher(lane, lane.start.attempts)
        tried = lane.saved

        def save() -> None:
            nonlocal tried
            process.check_fork()
            if (progress := dispatcher.progress()) != tried and not lane.released:
                tried = progress  # after a failed `update_state`, a second must not pass for it
                dispatcher.update_states(self._callbacks)
                lane.save(progress)

        def deliver(end: int) -> None:
            lane.fetcher.end = end
            while not self._stopping and lane.position < end:
                if dispatcher.save_is_due():
                    save()
                outcome = dispatcher.deliver(self._callbacks, dispatcher.room())
                if isinstance(outcome, Failure):
                    if isinstance(outcome.error, Exception):
                        dispatcher.note(lane.position, describe(outcome.error), attempt=True)
                    raise outcome.error
                if not outcome:
                    if not lane.fetcher.holding:
                        break
                    time.sleep(self.source.read_interval)
                continue  # for signals: see threads.py

        try:
            deliver(end)
            for later in self.source.extensions(lane.lane, info) if info else ():
                deliver(later)
                continue  # for signals: see threads.py
        finally:
            save()
        return dispatcher.delivered
