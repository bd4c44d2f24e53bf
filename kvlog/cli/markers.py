"""`kvlog markers`."""

from typing import Annotated

import typer

from kvlog import LogManager
from kvlog.cli import terminal
from kvlog.cli.arguments import (
    AnyLog,
    Location,
    LogName,
    MarkerName,
    as_parser,
    existing,
    existing_log,
)
from kvlog.cli.help import Command, Group
from kvlog.cli.status import Json, print_json, report_errors
from kvlog.cli.survey import take_survey
from kvlog_readers.markers import check_start
from kvlog_store.errors import marker_not_found

app = typer.Typer(cls=Group, help="List, reset and delete markers.")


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
    place = as_parser(check_start)(to)
    with existing_log(location, log) as opened:
        # A marker made by a typing error would hold back `delete_when_read` for ever.
        if marker not in (names := opened.marker_names()):
            raise marker_not_found(marker, names)
        opened.reset_marker(marker, place)
        unread = terminal.counted(opened.status().markers[marker].lag, "message")
    terminal.say(f"Marker {marker!r} now has {unread} to read.")


@app.command(cls=Command)
def delete(location: Location, log: LogName, marker: MarkerName) -> None:
    """Forget a marker that is not in use."""
    with existing_log(location, log) as opened:
        opened.delete_marker(marker)
    terminal.say(f"Deleted marker {marker!r}.")
