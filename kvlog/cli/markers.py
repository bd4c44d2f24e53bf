"""`kvlog markers`."""

from typing import Annotated

import typer

from kvlog import Log, LogManager
from kvlog.cli.arguments import (
    AnyLog,
    Location,
    LogName,
    MarkerName,
    as_parser,
    existing,
    existing_log,
    parse_count,
)
from kvlog.cli.asking import FINAL, Yes, confirm_loss
from kvlog.cli.forecast import Forecast
from kvlog.cli.help import Command, Group
from kvlog.cli.status import Json, print_json, report_errors
from kvlog.cli.survey import take_survey
from kvlog.cli.terminal import counted, say
from kvlog.log import handle_of
from kvlog_readers.markers import check_start
from kvlog_store.errors import marker_in_use, marker_not_found

app = typer.Typer(cls=Group, help="List, reset and delete markers, or skip a failing message.")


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
    yes: Yes = False,
) -> None:
    """Move a marker that is not in use. It asks before it skips unread messages."""
    place = as_parser(check_start)(to)
    if not yes and place != "start":
        with existing_log(location, log, read_only=True) as opened:
            forecast = _forecast_for(opened, marker)
            place = cursor = opened.cursor(place)  # what comes in the meantime is not skipped

            def skipped() -> str | None:
                count = forecast.skipped_by(marker, cursor.offsets)
                return f"That skips {counted(count, 'unread message')}." if count else None

            confirm_loss(f"Move the marker {marker!r}?", skipped)
    with existing_log(location, log) as opened:
        opened.reset_marker(marker, place)
        unread = counted(opened.status().markers[marker].lag, "message")
    say(f"Marker {marker!r} now has {unread} to read.")


@app.command(cls=Command)
def delete(location: Location, log: LogName, marker: MarkerName, yes: Yes = False) -> None:
    """Forget a marker that is not in use. It asks first if messages are kept only for it."""
    if not yes:
        with existing_log(location, log, read_only=True) as opened:
            forecast = _forecast_for(opened, marker)

            def released() -> str | None:
                count = forecast.held_by(marker)
                return (
                    f"That removes {counted(count, 'unread message')}. {FINAL}" if count else None
                )

            confirm_loss(f"Delete the marker {marker!r}?", released)
    with existing_log(location, log) as opened:
        opened.delete_marker(marker)
    say(f"Deleted marker {marker!r}.")


@app.command(cls=Command)
def skip(
    location: Location,
    log: LogName,
    marker: MarkerName,
    lane: Annotated[
        int, typer.Argument(metavar="LANE", parser=parse_count, help="As 'status' shows it.")
    ],
    offset: Annotated[
        int,
        typer.Argument(metavar="OFFSET", parser=parse_count, help="The message's, in that lane."),
    ],
) -> None:
    """Make one failing message a dead letter. The marker's readers may be running."""
    with existing_log(location, log) as opened:
        opened.skip(marker, lane, offset)
    say(f"Marker {marker!r} has passed offset {offset} of lane {lane}; 'redrive' hands it back.")


def _forecast_for(log: Log[bytes], marker: str) -> Forecast:
    """A refusal comes before any question."""
    store = handle_of(log).use().store
    if marker not in (names := store.markers.names()):
        raise marker_not_found(marker, names)
    if members := store.markers.members(marker):
        raise marker_in_use(marker, [member.id for member in members])
    return Forecast(store)
