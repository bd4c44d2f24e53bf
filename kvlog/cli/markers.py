"""`kvlog markers`."""

import contextlib
from typing import Annotated, Literal

import typer

from kvlog import ConfigError, Cursor, LogManager
from kvlog.cli import terminal
from kvlog.cli.arguments import AnyLog, Location, LogName, MarkerName, existing, existing_log
from kvlog.cli.help import Command, Group
from kvlog.cli.status import Json, print_json, report_errors
from kvlog.cli.survey import take_survey
from kvlog.cli.times import parse_time
from kvlog_readers.markers import Start
from kvlog_store.errors import marker_not_found

app = typer.Typer(cls=Group, help="List, reset and delete markers.")

_ENDS: dict[str, Literal["start", "end"]] = {"start": "start", "end": "end"}


@app.command("list", cls=Command)
def list_markers(location: Location, log: AnyLog = None, json: Json = False) -> None:
    """Show each marker's lag, owners and last error."""
    with LogManager(existing(location), read_only=True) as manager:
        survey = take_survey(manager, log)
    if json:
        print_json(survey.markers_json())
    else:
        from kvlog.cli import tables

        tables.show(tables.markers(survey))
    report_errors(survey)
    raise typer.Exit(1 if survey.errors else 0)


@app.command(cls=Command)
def reset(
    location: Location,
    log: LogName,
    marker: MarkerName,
    to: Annotated[
        str,
        typer.Option(
            metavar="start|end|TIME|CURSOR", help="A time is like 2026-03-01, 14:30 or 15m."
        ),
    ],
) -> None:
    """Move a marker that is not in use."""
    place = _parse_place(to)
    with existing_log(location, log) as opened:
        # A marker made by a typing error would hold back `delete_when_read` for ever.
        if marker not in (names := opened.marker_names()):
            raise marker_not_found(marker, names)
        opened.reset_marker(marker, place)
        unread = terminal.counted(opened.status().markers[marker].lag, "message")
    terminal.say(f"Marker {marker!r} now has {unread} to read.")


def _parse_place(typed: str) -> Start:
    with contextlib.suppress(ConfigError):
        return Cursor.parse(typed)
    try:
        return _ENDS.get(typed.lower()) or parse_time(typed)
    except typer.BadParameter as error:
        problem = f"{error.message}, nor start or end, nor a cursor"
        raise typer.BadParameter(problem, param_hint="--to") from None


@app.command(cls=Command)
def delete(location: Location, log: LogName, marker: MarkerName) -> None:
    """Forget a marker that is not in use."""
    with existing_log(location, log) as opened:
        opened.delete_marker(marker)
    terminal.say(f"Deleted marker {marker!r}.")
