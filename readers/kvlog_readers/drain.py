"""Handles what is stored now in the caller's thread."""

import contextlib
import time
from collections.abc import Callable

from kvlog_readers.callbacks import Callback
from kvlog_readers.dispatcher import Dispatcher, describe, refuse_coroutine
from kvlog_readers.fetcher import Fetcher, Source
from kvlog_readers.group import new_member
from kvlog_readers.markers import ReadMarker, starting_progress
from kvlog_readers.worker import SAVE_INTERVAL
from kvlog_store.clock import steady
from kvlog_store.diagnostics import logger
from kvlog_store.protocol import Lease
from kvlog_store.records import Progress


class Drain:
    def __init__(self, source: Source, marker: ReadMarker, callback: Callback, label: str) -> None:
        self.name = marker.identifier
        self.stopping = False
        self._source = source
        self._marker = marker
        self._callback = callback
        self._label = label
        self._dispatcher: Dispatcher | None = None
        self._count = 0

    def stop(self) -> None:
        self.stopping = True
        if dispatcher := self._dispatcher:
            dispatcher.interrupt = True

    def run(self) -> int:
        start = starting_progress(self._source.store, self._marker)
        ends = {
            lane: end for lane, end in self._source.ends().items() if start[lane].position < end
        }
        if self.name:
            self._run_named(self.name, ends)
        else:
            for lane, end in ends.items():
                self._run_lane(lane, end, start[lane], None)
        return self._count

    def _run_named(self, name: str, ends: dict[int, int]) -> None:
        markers = self._source.store.markers
        member = new_member(self._label, frozenset())  # it takes no share from a group
        warned = False
        with contextlib.closing(markers.join(name, member)):
            while True:
                for lane in list(ends):
                    if not self.stopping and (lease := markers.claim(name, lane, member.id)):
                        with contextlib.closing(lease):
                            self._run_lane(lane, ends.pop(lane), lease.found.progress, lease)
                records = markers.load(name) if ends else None
                if self.stopping or records is None:
                    return
                ends = {lane: e for lane, e in ends.items() if records[lane].progress.position < e}
                if ends and not warned:
                    logger.warning("marker %r has other readers; waiting for them", name)
                    warned = True
                time.sleep(self._source.read_interval)

    def _run_lane(self, lane: int, end: int, saved: Progress, lease: Lease | None) -> None:
        source = self._source
        fetcher = Fetcher(
            source, lane, saved.position, marker=self.name, end=end, lag=source.read_lag_time
        )
        dispatcher = self._dispatcher = Dispatcher(fetcher, saved, decode=source.codec is not None)
        saved_at = steady()

        def save() -> None:
            nonlocal saved, saved_at
            progress = dispatcher.progress()
            if progress != saved:
                # Set first: after a failed `update_state`, a second one must not pass for it.
                saved, saved_at = progress, steady()
                if self._callback.update_state:
                    refuse_coroutine(self._callback.update_state())
                if lease:
                    lease.save(progress)

        def room() -> int:
            if steady() - saved_at >= SAVE_INTERVAL:
                save()
            if dispatcher.position - saved.position >= source.read_batch_size:
                save()
            return source.read_batch_size - (dispatcher.position - saved.position)

        with contextlib.closing(fetcher):
            try:
                self._deliver(dispatcher, end, room)
            finally:
                save()

    def _deliver(self, dispatcher: Dispatcher, end: int, room: Callable[[], int]) -> None:
        while not self.stopping and dispatcher.position < end:
            limit = room()
            if not dispatcher.fetch():
                if not dispatcher.fetcher.holding:
                    return
                time.sleep(self._source.read_interval)
                continue
            before = dispatcher.position
            failure = dispatcher.deliver([self._callback], limit)
            self._count += dispatcher.position - before
            if failure:
                if isinstance(failure.error, Exception):
                    dispatcher.note(dispatcher.position, describe(failure.error), attempt=True)
                raise failure.error
