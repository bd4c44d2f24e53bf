"""`kvlog relay`."""

import contextlib
import time
from typing import Annotated

import typer

from kvlog import KvlogError, LogFullError, LogManager, LogNotFoundError, StoreError
from kvlog.cli import stopping
from kvlog.cli.arguments import Location, check_new_name, existing, parse_interval
from kvlog.cli.databases import Database, find_database
from kvlog.cli.relaying import Relaying, Settings, Trouble
from kvlog.cli.terminal import complain, counted, say
from kvlog.outbox.outbox import DEFAULT_TABLE, check_table
from kvlog.outbox.selection import check_marks


def relay(
    location: Location,
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="[LOG] DATABASE",
            help="One log, or by default all. Then a SQLite file, or a postgresql:// URL.",
        ),
    ],
    once: Annotated[
        bool, typer.Option("--once", help="Move what is committed now, and end.")
    ] = False,
    table: Annotated[str, typer.Option(metavar="NAME", help="The staging table.")] = DEFAULT_TABLE,
    interval: Annotated[
        float,
        typer.Option(
            metavar="DURATION",
            parser=parse_interval,
            help="The pause when there is nothing to move.",
        ),
    ] = 0.1,
    adopt: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Also move the rows of this other log of the same name."),
    ] = None,
    create: Annotated[
        bool, typer.Option("--create", help="Create the logs that are missing.")
    ] = False,
) -> None:
    """Move an outbox's committed rows into their logs.

    It runs until it is stopped, and waits out the outages of the database and of the store.
    """
    if len(names) > 2:
        raise typer.BadParameter("give one log and the database, or only the database for all logs")
    only = names[0] if len(names) == 2 else None
    if create and only:
        check_new_name(only)
    settings = Settings(only, check_table(table), check_marks(adopt or ()), create)
    source = find_database(names[-1])
    location = location if create else existing(location)
    try:
        if once:
            raise typer.Exit(_once(location, source, settings))
        with contextlib.suppress(stopping.Stopped):  # how a service is meant to end
            _serve(location, source, settings, interval)
    except source.error as error:
        complain(_describe(error, source, settings))
        raise typer.Exit(1) from None


def _once(location: str, source: Database, settings: Settings) -> int:
    status = 0
    with LogManager(location) as manager, Relaying(manager, source, settings) as relaying:
        names = relaying.names()
        for name in names:
            relaying.start(name)
        for name, job in relaying.ended(wait=True):
            try:
                say(f"Relayed {counted(job.result(), 'message')} to {name!r}.")
            except KvlogError as error:
                complain(_describe(error, source, settings))
                status = 1
    if not names:
        say("Relayed 0 messages.")
    return status


def _serve(location: str, source: Database, settings: Settings, interval: float) -> None:
    outage = Trouble()
    while True:
        try:
            with LogManager(location) as manager, Relaying(manager, source, settings) as relaying:
                troubles: dict[str, Trouble] = {}
                while True:
                    moved = _turn(relaying, troubles, source, settings)
                    outage.end()
                    time.sleep(0 if moved else interval)
        except (StoreError, source.error) as error:
            if not (isinstance(error, StoreError) or source.may_pass(error)):
                raise
            time.sleep(outage.note(_describe(error, source, settings)))


def _turn(
    relaying: Relaying, troubles: dict[str, Trouble], source: Database, settings: Settings
) -> int:
    """What is wrong with one of several logs holds up no other."""
    moved = 0
    for name in relaying.names():
        if name not in troubles or troubles[name].is_due():
            relaying.start(name)
    for name, job in relaying.ended():
        try:
            moved += job.result()
        except KvlogError as error:
            if settings.only and not isinstance(error, StoreError | LogFullError):
                raise
            troubles.setdefault(name, Trouble()).note(_describe(error, source, settings))
        else:
            troubles.pop(name, Trouble()).end("" if settings.only else f" to {name!r}")
    return moved


def _describe(error: Exception, source: Database, settings: Settings) -> str:
    if isinstance(error, LogNotFoundError) and not settings.only:
        return f"{error}; its rows wait until you create it, or give --create"
    if not isinstance(error, source.error):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return "; ".join([f"the database: {first_line}", *getattr(error, "__notes__", ())])
