"""A Prometheus collector for the figures of `Log.status`."""

import os
from collections.abc import Iterable, Iterator

from kvlog.manager import LogManager
from kvlog.options import check_flag
from kvlog.status import LogStatus
from kvlog.validation import check_log_name
from kvlog_store.clock import now_us, to_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ModuleNotFoundError as error:
    raise ImportError("kvlog.prometheus needs kvlog's extra 'prometheus' installed") from error

__all__ = ["Collector"]

_LOG = ("log",)
_MARKER = ("log", "marker")
_LANE = ("partition", "bucket")
_METRICS: dict[str, tuple[tuple[str, ...], str]] = {
    "up": ((), "Whether the location could be read."),
    "log_up": (_LOG, "Whether the log's status could be read."),
    "log_messages": (_LOG, "Messages that are kept."),
    "log_appended_messages_total": (_LOG, "Messages ever stored."),
    "log_size_bytes": (_LOG, "The size of what is kept."),
    "log_max_bytes": (_LOG, "The log's max_bytes, if it has one."),
    "log_lanes": (_LOG, "Partitions times buckets."),
    "log_standby": (_LOG, "Whether it is a copy to which nothing else has added."),
    "marker_lag_messages": (_MARKER, "Messages that are kept and unread."),
    "marker_waiting_messages": (_MARKER, "Messages that wait for their time or for a retry."),
    "marker_oldest_unread_age_seconds": (_MARKER, "The oldest unread message's age, or 0."),
    "marker_handled_messages_total": (_MARKER, "Messages that the marker has passed."),
    "marker_missed_messages_total": (_MARKER, "Messages that were removed unread."),
    "marker_owners": (_MARKER, "Living readers that own lanes."),
    "marker_failing_lanes": (_MARKER, "Lanes that have an error."),
    "marker_attempts": (_MARKER, "The most failed attempts at a message that is still unread."),
    "marker_stuck_seconds": (_MARKER, "The longest that a lane has been stuck on a message, or 0."),
    "lane_messages": (_LOG + _LANE, "Messages that are kept."),
    "lane_size_bytes": (_LOG + _LANE, "The size of what is kept."),
    "marker_lane_lag_messages": (_MARKER + _LANE, "Messages that are kept and unread."),
}

_Sample = tuple[str, tuple[str, ...], float]


class Collector:
    """Reports on the logs at `location`, or on those named in `logs`; with `lanes`, on each lane.

    Each scrape opens the location read-only and closes it again, so there is nothing to close.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        logs: Iterable[str] | None = None,
        lanes: bool = False,
    ) -> None:
        if isinstance(logs, str):
            raise TypeError("logs is an iterable of names, not one str")
        LogManager(location, read_only=True).close()  # refuses a bad location now
        self._location = location
        self._logs = None if logs is None else sorted(set(map(check_log_name, logs)))
        self._lanes = check_flag(lanes, "lanes")

    def describe(self) -> Iterable[Metric]:
        """The metrics without samples, so that registering does not wait for the store."""
        return _families().values()

    def collect(self) -> Iterable[Metric]:
        families = _families()
        for name, labels, value in self._samples():
            families[name].add_metric(labels, value)
        return [family for family in families.values() if family.samples]

    def _samples(self) -> Iterator[_Sample]:
        # A fault is a 0 and not an exception, which would fail the program's other metrics too.
        up = True
        try:
            with LogManager(self._location, read_only=True) as manager:
                stored = manager.log_names()  # also with `logs`: an outage then costs one wait
                for name in stored if self._logs is None else self._logs:
                    yield from self._samples_of(manager, name)
        except KvlogError as error:
            logger.warning("no metrics: %s", error)
            up = False
        yield "up", (), up

    def _samples_of(self, manager: LogManager, name: str) -> Iterator[_Sample]:
        try:
            with manager.open_log(name, create=False) as log:
                status = log.status()
        except KvlogError as error:
            logger.warning("no metrics for log %r: %s", name, error)
            yield "log_up", (name,), False
            return
        yield "log_up", (name,), True
        yield from _totals(status)
        if self._lanes:
            yield from _lanes(status)


def _families() -> dict[str, CounterMetricFamily | GaugeMetricFamily]:
    return {
        name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
            f"kvlog_{name}", text, labels=labels
        )
        for name, (labels, text) in _METRICS.items()
    }


def _totals(log: LogStatus) -> Iterator[_Sample]:
    yield "log_messages", (log.name,), log.messages
    yield "log_appended_messages_total", (log.name,), log.appended
    yield "log_size_bytes", (log.name,), log.bytes
    yield "log_lanes", (log.name,), len(log.lanes)
    yield "log_standby", (log.name,), log.standby
    if log.options.max_bytes is not None:
        yield "log_max_bytes", (log.name,), log.options.max_bytes
    for marker in log.markers.values():
        labels, lanes = (log.name, marker.name), marker.lanes
        yield "marker_lag_messages", labels, marker.lag
        yield "marker_waiting_messages", labels, marker.waiting
        yield "marker_oldest_unread_age_seconds", labels, marker.oldest_unread_age or 0
        yield "marker_handled_messages_total", labels, sum(lane.handled for lane in lanes)
        yield "marker_missed_messages_total", labels, marker.missed
        yield "marker_owners", labels, len(marker.owners)
        yield "marker_failing_lanes", labels, sum(lane.last_error is not None for lane in lanes)
        yield "marker_attempts", labels, marker.attempts
        since = min((to_us(lane.stuck.since) for lane in lanes if lane.stuck), default=None)
        yield "marker_stuck_seconds", labels, 0 if since is None else max(0, now_us() - since) / 1e6


def _lanes(log: LogStatus) -> Iterator[_Sample]:
    for index, lane in enumerate(log.lanes):
        where = str(lane.partition), str(lane.bucket)
        yield "lane_messages", (log.name, *where), lane.messages
        yield "lane_size_bytes", (log.name, *where), lane.bytes
        for name, marker in log.markers.items():
            yield "marker_lane_lag_messages", (log.name, name, *where), marker.lanes[index].lag
