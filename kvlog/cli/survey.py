"""The status of a location's logs at one moment, and its JSON form."""

from collections.abc import Mapping

import attrs

from kvlog import KvlogError, LogManager, LogNotFoundError, LogStatus, MarkerStatus
from kvlog.cli.arguments import chosen_logs
from kvlog.cli.json_form import text_or_base64
from kvlog_store.clock import steady


@attrs.frozen(kw_only=True)
class Survey:
    logs: Mapping[str, LogStatus]
    errors: Mapping[str, str]
    """Why a log is not among `logs`."""
    taken_at: float = attrs.Factory(steady)
    rates: Mapping[tuple[str, str | None], float] | None = None
    """Messages a second: appended, by (log, None), and handled, by (log, marker)."""

    def since(self, before: "Survey") -> "Survey":
        seconds = self.taken_at - before.taken_at
        old = before.counts()
        rates = {
            key: max(0, count - old[key]) / seconds  # it may have been deleted and made again
            for key, count in self.counts().items()
            if key in old
        }
        return attrs.evolve(self, rates=rates)

    def as_json(self) -> dict[str, object]:
        return {"logs": list(map(self._log_json, self.logs.values())), "errors": self.errors}

    def markers_json(self) -> dict[str, object]:
        markers = [
            {"log": log.name, **self._marker_json(log, marker)}
            for log in self.logs.values()
            for marker in log.markers.values()
        ]
        return {"markers": markers, "errors": self.errors}

    def counts(self) -> dict[tuple[str, str | None], int]:
        counts: dict[tuple[str, str | None], int] = {}
        for log in self.logs.values():
            counts[log.name, None] = log.appended
            for marker in log.markers.values():
                counts[log.name, marker.name] = sum(lane.handled for lane in marker.lanes)
        return counts

    def _log_json(self, log: LogStatus) -> dict[str, object]:
        markers = {name: self._marker_json(log, marker) for name, marker in log.markers.items()}
        fields = attrs.asdict(log, recurse=False, filter=attrs.filters.exclude("stopped"))
        return {**fields, "markers": markers, **self._rate_json(log.name, None)}

    def _marker_json(self, log: LogStatus, marker: MarkerStatus) -> dict[str, object]:
        fields = attrs.asdict(marker)
        for lane in fields["lanes"]:
            if stuck := lane["stuck"]:
                stuck.update([text_or_base64("key", stuck.pop("key"))])
        return {**fields, **self._rate_json(log.name, marker.name)}

    def _rate_json(self, log: str, marker: str | None) -> dict[str, object]:
        return {} if self.rates is None else {"rate": self.rates.get((log, marker))}


def take_survey(manager: LogManager, only: str | None) -> Survey:
    """One log's damage does not hide the others."""
    logs, errors = {}, {}
    for name in chosen_logs(manager, only):
        try:
            with manager.open_log(name, create=False) as log:
                logs[name] = log.status()
        except KvlogError as error:
            if only is not None:
                raise
            if not isinstance(error, LogNotFoundError):  # deleted since it was listed
                errors[name] = str(error)
    return Survey(logs=logs, errors=errors)
