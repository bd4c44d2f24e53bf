"""Has a standby give up what erasing and compaction have taken from its source.

A follower has that done in another thread, so that its messages keep flowing. A destination that
cannot rewrite is built anew instead, but not merely to drop superseded messages.
"""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Executor, Future

from kvlog.copying.destination import set_mirrored
from kvlog.copying.lane import LaneCopy
from kvlog.copying.link import Link, opened
from kvlog.copying.markers import carry_markers
from kvlog.copying.removals import (
    LaneRemoval,
    OvertakenError,
    erasures_of,
    keeps_superseded,
    removals_of,
    unfollowed,
)
from kvlog.keys.erasure import forget_errors
from kvlog.keys.index import remove_stored_runs
from kvlog_store.clock import Deadline, steady
from kvlog_store.errors import ConfigError, CorruptionError
from kvlog_store.protocol import LogStore, RebuildableStore, RewritableLog
from kvlog_store.records import NONE_PURGED, Erasure, Provisional
from kvlog_store.scan import epoch

_MOST_TRIES = 8
_RETRY_SECONDS = 5.0


class Mirror:
    def __init__(self, link: Link, background: Executor) -> None:
        self.problem: str | None = None
        self._link, self._retry = link, Deadline(0)
        self._background = background
        self._job: tuple[Future[str], list[LaneRemoval]] | None = None
        self._revisions: list[int] = []

    def forget(self) -> None:
        """Before the link is closed."""
        job, self._job, self._revisions = self._job, None, []
        for lane in job[1] if job else ():
            lane.is_cancelled = True
        if job and not job[0].cancel():
            job[0].exception()

    def remove(self, *, is_last: bool) -> None:
        """It costs little unless the source has removed something."""
        link = self._link
        link.connect()
        if self._job:
            if not (is_last or self._job[0].done()):
                return
            with contextlib.suppress(OvertakenError):
                set_mirrored(link.destination, self._job[0].result())
            self.forget()
        revisions = list(map(link.source.revision, range(len(link.ends))))
        is_due = revisions != self._revisions
        if is_due and link.destination.identity.standby and (is_last or self._retry.passed()):
            began, self.problem = steady(), self._try_to_remove(is_last)
            self._revisions = [] if self.problem else revisions
            self._retry = Deadline(
                max(_RETRY_SECONDS, 10 * (steady() - began)) * bool(self.problem)
            )

    def _try_to_remove(self, waits: bool) -> str | None:
        try:
            erasures = erasures_of(self._link.source)
        except CorruptionError as error:  # which stops no message
            return f"the copy cannot follow what was erased: {error}"
        for _ in range(_MOST_TRIES):
            with contextlib.suppress(OvertakenError):
                return self._remove(erasures, waits)
        return f"{self._link.where} cannot keep up with the source's compaction; copy it again"

    def _remove(self, erasures: list[Erasure], waits: bool) -> str | None:
        link, infos = self._link, self._link.infos()
        source, log = link.source, link.destination
        mirrored = removals_of(source, log, infos, erasures)
        if mirrored != log.identity.mirrored and not isinstance(log.options(), Provisional):
            for lane, info in enumerate(infos):
                for _ in link.copy_lane(lane, info):
                    pass
            link.take_receipts(surely=True)
            whole_keys = keeps_superseded(source, log)
            new = unfollowed(erasures, log.identity.mirrored)
            lanes = [
                LaneRemoval(source, n, infos, new, end, whole_keys=whole_keys)
                for n, end in enumerate(link.ends)
            ]
            if isinstance(log, RewritableLog):
                work = functools.partial(_rewrite, source, log, lanes, mirrored, erases=bool(new))
                if not waits:
                    self._job = self._background.submit(work), lanes
                    return None
                work()
            elif problem := self._rebuild(lanes):
                return problem
            set_mirrored(link.destination, mirrored)
        if erasures and isinstance(log, RewritableLog):  # for copies of the copy
            known = set(log.erasures())
            if lacking := [each for each in erasures if each not in known]:
                log.add_erasures(lacking)
        return None

    def _rebuild(self, lanes: Sequence[LaneRemoval]) -> str | None:
        link, (_, target, untouched) = self._link, self._link.locations
        assert isinstance(target, RebuildableStore)
        spans = zip(lanes, map(range, link.ends), strict=True)
        if not any(lane.finds_in(link.destination, span) for lane, span in spans):
            return None
        link.disconnect()
        problem = None
        try:
            with opened(untouched, link.new_name) as old:
                target.rebuild(link.new_name, functools.partial(_fill, old, lanes))
        except ConfigError as error:
            problem = f"{link.where} keeps keys that the source has erased or deleted: {error}"
        except OvertakenError:
            link.connect()
            raise
        link.connect()
        return problem


def _rewrite(
    source: LogStore,
    log: RewritableLog,
    lanes: Sequence[LaneRemoval],
    goal: str,
    *,
    erases: bool,
) -> str:
    for lane, removal in enumerate(lanes):
        own, theirs, spans = log.lane_info(lane), removal.info, log.segments(lane)
        if isinstance(source, RewritableLog) and own.start == theirs.start and theirs.sparse:
            # Files that the source has merged become one here too, or emptied ones would pile up.
            end = max((span.stop for span in source.segments(lane)[:1]), default=0)
            if first := [span for span in spans if span.stop <= end]:
                spans[: len(first)] = [range(own.start, first[-1].stop)]
        for span in filter(functools.partial(removal.finds_in, log), spans):
            purged = theirs.purged._replace(epoch=epoch(log) + 1)
            is_news = max(own.purged.end, span.start) < purged.end
            log.rewrite(lane, span, removal.change, purged if is_news else NONE_PURGED)
        if log.lane_info(lane).rewrite_id != own.rewrite_id:
            remove_stored_runs(log, lane)
    if erases or not source.options().compact:
        forget_errors(log)
        log.remove_remnants()
    return goal


def _fill(old: LogStore, lanes: Sequence[LaneRemoval], new: LogStore) -> None:
    for lane, removal in enumerate(lanes):
        for _ in LaneCopy(old, new, lane, 0).copy(old.lane_info(lane), removal.change):
            pass
    carry_markers(old, new)
    forget_errors(new)
