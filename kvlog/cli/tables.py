"""A survey, for people."""

import datetime
import os
from collections.abc import Iterable, Iterator

from rich import filesize
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvlog import LogStatus, MarkerStatus
from kvlog.cli import terminal
from kvlog.cli.survey import Survey

_WORDS = ("Log", "Marker", "Owners", "Retention")
_UNLIMITED_WIDTH = 100_000
_SHOWN_KEY_CHARACTERS = 100


def overview(survey: Survey, *, lanes: bool) -> RenderableType:
    if not survey.logs:
        return Text("" if survey.errors else "There are no logs.")
    parts = [_table(_log_row(survey, log) for log in survey.logs.values())]
    if any(log.markers for log in survey.logs.values()):
        parts.append(markers(survey))
    if lanes:
        parts += [_table(_lane_rows(log)) for log in survey.logs.values() if len(log.lanes) > 1]
    return Group(parts[0], *(Padding(part, (1, 0, 0, 0), expand=False) for part in parts[1:]))


def markers(survey: Survey) -> RenderableType:
    rows = []
    errors: list[Text] = []
    any_waits = any(each.waiting for log in survey.logs.values() for each in log.markers.values())
    for log in survey.logs.values():
        for marker in log.markers.values():
            age = marker.oldest_unread_age
            rows.append(
                {
                    "Log": log.name,
                    "Marker": marker.name,
                    "Lag": f"{marker.lag:,}",
                    **({"Waiting": f"{marker.waiting:,}"} if any_waits else {}),
                    **_rate("Read/s", survey, log.name, marker.name),
                    "Oldest": "-" if age is None else duration(age),
                    "Missed": f"{marker.missed:,}",
                    "Owners": ", ".join(marker.owners) or "-",
                }
            )
            lines = _stuck_lines(log, marker)
            errors += (Text(terminal.printable(line), style="yellow") for line in lines)
            if marker.last_error:
                where = f"{marker.name} in {log.name}{_failing(marker)}"
                line = f"Last error of {where}: {marker.last_error}"
                errors.append(Text(terminal.printable(line), style="red"))
    return Group(_table(rows), *errors) if rows else Text("There are no markers.")


def _failing(marker: MarkerStatus) -> str:
    """A stuck message has a line of its own."""
    for number, lane in enumerate(marker.lanes):
        if lane.attempts == marker.attempts > 0:
            is_named = lane.failing is None or (lane.stuck and lane.stuck.offset == lane.failing)
            place = "" if is_named else f"lane {number}, offset {lane.failing}, "
            return f" ({place}attempt {marker.attempts})"
    return ""


def _stuck_lines(log: LogStatus, marker: MarkerStatus) -> Iterator[str]:
    now = datetime.datetime.now(datetime.UTC)
    for number, lane in enumerate(marker.lanes):
        if stuck := lane.stuck:
            message = f"lane {number}, offset {stuck.offset}"
            if stuck.key is not None:
                key = stuck.key.decode(errors="backslashreplace")
                more = "..." if len(key) > _SHOWN_KEY_CHARACTERS else ""
                message += f', key "{key[:_SHOWN_KEY_CHARACTERS]}{more}"'
            since = stuck.since.astimezone().isoformat(" ", "seconds")
            age = duration(max(0.0, (now - stuck.since).total_seconds()))
            yield f"Stuck message of {marker.name} in {log.name}: {message}, since {since} ({age})"


def show(renderable: RenderableType) -> None:
    console = Console(width=None if os.isatty(terminal.STDOUT) else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(renderable)
    terminal.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()).encode())


def duration(seconds: float) -> str:
    """The two largest units."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    left = round(seconds)
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def _log_row(survey: Survey, log: LogStatus) -> dict[str, str]:
    options = log.options
    retention = [
        log.standby and "none while it is a standby",
        options.ttl and f"ttl {duration(options.ttl)}",
        options.max_bytes and f"{filesize.decimal(options.max_bytes)}, then {options.when_full}",
        options.keep_bytes and f"{filesize.decimal(options.keep_bytes)} a lane",
        options.delete_when_read and "until read",
        options.compact and "newest of each key",
    ]
    return {
        "Log": log.name,
        "Messages": f"{log.messages:,}",
        **_rate("Added/s", survey, log.name, None),
        "Size": filesize.decimal(log.bytes),
        "Partitions": str(options.partitions),
        "Buckets": str(options.buckets),
        "Retention": "; ".join(str(rule) for rule in retention if rule) or "keep all",
    }


def _lane_rows(log: LogStatus) -> Iterator[dict[str, str]]:
    for index, lane in enumerate(log.lanes):
        yield {
            "Partition": str(lane.partition),
            "Bucket": str(lane.bucket),
            "Messages": f"{lane.messages:,}",
            "Size": filesize.decimal(lane.bytes),
            **{f"Lag of {name}": f"{m.lanes[index].lag:,}" for name, m in log.markers.items()},
        }


def _rate(heading: str, survey: Survey, log: str, marker: str | None) -> dict[str, str]:
    if survey.rates is None:
        return {}
    rate = survey.rates.get((log, marker))
    return {heading: "-" if rate is None else f"{rate:,.{1 if 0 < rate < 10 else 0}f}"}


def _table(rows: Iterable[dict[str, str]]) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for row in rows:
        for heading in () if table.columns else row:
            words = heading in _WORDS
            table.add_column(
                Text(terminal.printable(heading)),
                justify="left" if words else "right",
                no_wrap=not (words or heading.startswith("Lag of")),
                overflow="fold",
            )
        table.add_row(*(Text(terminal.printable(cell)) for cell in row.values()))
    return table
