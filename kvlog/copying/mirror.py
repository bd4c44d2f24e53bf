"""Has a standby give up what erasing and compaction have taken from its source.

A destination that cannot rewrite is built anew, but not merely to drop superseded messages.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence

from kvlog.copying.destination import fingerprint, set_mirrored
from kvlog.copying.lane import LaneCopy
from kvlog.copying.link import Link, opened
from kvlog.copying.markers import carry_markers
from kvlog.copying.removals import LaneRemoval, OvertakenError
from kvlog.keys.erased import Erasure, erasures_in, erasures_log, store_erasures
from kvlog.keys.erasure import forget_errors
from kvlog.keys.index import remove_stored_runs
from kvlog_store.clock import Deadline, steady
from kvlog_store.errors import ConfigError, LogNotFoundError
from kvlog_store.protocol import LogStore, RebuildableStore, RewritableLog
from kvlog_store.records import NONE_PURGED, Provisional
from kvlog_store.scan import epoch

_MOST_TRIES = 8
_RETRY_SECONDS = 5.0


class Mirror:
    def __init__(self, link: Link) -> None:
        self.problem: str | None = None
        self._link, self._retry = link, Deadline(0)
        self.forget()

    def forget(self) -> None:
        self._erasures_end = 0
        self._erasures: dict[Erasure, Erasure] = {}
        """Those that the destination lacks, each also with the ends that it had then."""
        self._revisions: list[int] = []

    def read_erasures(self, names: Collection[str]) -> None:
        """Before messages are copied, which then lack the keys. `names` are the source's logs."""
        link, (origin, target, _) = self._link, self._link.locations
        if erasures_log(link.name) not in names:
            return
        link.connect()
        with opened(origin, erasures_log(link.name)) as theirs:
            if (end := theirs.lane_info(0).end) == self._erasures_end:
                return
            new = set(erasures_in(theirs)).difference(self._erasures)
        with (
            contextlib.suppress(LogNotFoundError),
            opened(target, erasures_log(link.new_name)) as ours,
        ):
            new.difference_update(erasures_in(ours))
        for each in sorted(new):
            ends = map(min, link.ends, (*each.ends, *[0] * len(link.ends)))
            self._erasures[each] = each._replace(ends=tuple(ends))
        self._erasures_end = end

    def remove(self, *, is_last: bool) -> None:
        """It costs little unless the source has removed something."""
        link = self._link
        link.connect()
        revisions = list(map(link.source.revision, range(len(link.ends))))
        is_due = self._erasures or revisions != self._revisions
        if is_due and link.destination.identity.standby and (is_last or self._retry.passed()):
            began, self.problem = steady(), self._try_to_remove()
            self._revisions = [] if self.problem else revisions
            self._retry = Deadline(
                max(_RETRY_SECONDS, 10 * (steady() - began)) * bool(self.problem)
            )

    def _try_to_remove(self) -> str | None:
        for _ in range(_MOST_TRIES):
            with contextlib.suppress(OvertakenError):
                return self._remove()
        return f"{self._link.where} cannot keep up with the source's compaction; copy it again"

    def _remove(self) -> str | None:
        link, infos = self._link, self._link.infos()
        source, log, erasures = link.source, link.destination, self._erasures.values()
        if isinstance(log.options(), Provisional):
            return None
        mirrored, erases = fingerprint(source, log, infos), any(any(each.ends) for each in erasures)
        if erases or mirrored != log.identity.mirrored:
            for lane, info in enumerate(infos):
                for _ in link.copy_lane(lane, info):
                    pass
            link.take_receipts(surely=True)
            lanes = [
                LaneRemoval(source, n, infos, erasures, end) for n, end in enumerate(link.ends)
            ]
            if isinstance(log, RewritableLog):
                _rewrite(source, log, lanes)
                if erases or not source.options().compact:
                    forget_errors(log)
                    log.remove_remnants()
            elif problem := self._rebuild(lanes):
                return problem
            set_mirrored(link.destination, mirrored)
        store_erasures(link.locations.target, link.new_name, self._erasures)
        self._erasures = {}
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


def _rewrite(source: LogStore, log: RewritableLog, lanes: Sequence[LaneRemoval]) -> None:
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


def _fill(old: LogStore, lanes: Sequence[LaneRemoval], new: LogStore) -> None:
    for lane, removal in enumerate(lanes):
        for _ in LaneCopy(old, new, lane, 0).copy(old.lane_info(lane), removal.change):
            pass
    carry_markers(old, new)
    forget_errors(new)
