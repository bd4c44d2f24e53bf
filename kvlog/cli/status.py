"""`kvlog status`. rich is loaded only for a table, since it would slow every command's start."""

import os
import time
from collections.abc import Iterator
from typing import Annotated

import attrs
import msgspec
import typer

from kvlog import KvlogError, LogManager
from kvlog.cli import terminal
from kvlog.cli.arguments import AnyLog, Location, existing, parse_interval
from kvlog.cli.survey import Survey, take_survey

Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON, for scripts.")]


def status(
    location: Location,
    log: AnyLog = None,
    json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it up to date, with rates.")
    ] = False,
    interval: Annotated[
        float,
        typer.Option(metavar="DURATION", parser=parse_interval, help="The time between updates."),
    ] = 1.0,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 while a lane is stuck.")
    ] = False,
) -> None:
    """Show logs, their sizes, and how far each marker is behind."""
    if check and watch:
        raise typer.BadParameter("give --check or --watch, not both")
    with LogManager(existing(location), read_only=True) as manager:
        first = take_survey(manager, log)
        surveys = _watch(manager, log, first, interval) if watch else iter([first])
        if watch and not json and os.isatty(terminal.STDOUT):
            _show_live(surveys, lanes=log is not None)
        for survey in surveys:
            if json:
                print_json(survey.as_json())
            else:
                from kvlog.cli import tables

                tables.show(tables.overview(survey, lanes=log is not None))
                terminal.write(b"\n" if watch else b"")
            report_errors(survey)
    markers = (marker for each in first.logs.values() for marker in each.markers.values())
    is_stuck = any(lane.stuck for marker in markers for lane in marker.lanes)
    raise typer.Exit(1 if first.errors or (check and is_stuck) else 0)


def print_json(value: object) -> None:
    terminal.write(terminal.printable_json(msgspec.json.encode(value)) + b"\n")


def report_errors(survey: Survey) -> None:
    for line in _error_lines(survey):
        terminal.complain(line)


def _error_lines(survey: Survey) -> list[str]:
    return [f"log {name!r}: {error}" if name else error for name, error in survey.errors.items()]


def _watch(
    manager: LogManager, log: str | None, survey: Survey, interval: float
) -> Iterator[Survey]:
    """Without end, and through an outage, which is when it is watched most."""
    yield attrs.evolve(survey, rates={})
    while True:
        time.sleep(interval)
        before = survey
        try:
            survey = take_survey(manager, log)
        except KvlogError as error:
            survey = Survey(logs={}, errors={log or "": str(error)})
        yield survey.since(before)


def _show_live(surveys: Iterator[Survey], *, lanes: bool) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    from kvlog.cli import tables

    with Live(auto_refresh=False) as live:
        for survey in surveys:
            errors = (Text(terminal.printable(line), style="red") for line in _error_lines(survey))
            live.update(Group(tables.overview(survey, lanes=lanes), *errors), refresh=True)
