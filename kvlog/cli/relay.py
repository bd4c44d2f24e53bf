"""`kvlog relay`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from kvlog import LogFullError, Outbox, StoreError
from kvlog.cli import stopping
from kvlog.cli.arguments import Location, LogName, existing_log
from kvlog.cli.databases import Database, find_database
from kvlog.cli.terminal import complain, counted, say
from kvlog.outbox.outbox import DEFAULT_TABLE, check_table
from kvlog_store.backoff import Backoff

_Connect = Callable[[], contextlib.AbstractContextManager[Callable[[], int]]]


def relay(
    location: Location,
    log: LogName,
    database: Annotated[
        str, typer.Argument(metavar="DATABASE", help="A SQLite file, or a postgresql:// URL.")
    ],
    once: Annotated[
        bool, typer.Option("--once", help="Move what is committed now, and end.")
    ] = False,
    table: Annotated[str, typer.Option(metavar="NAME", help="The staging table.")] = DEFAULT_TABLE,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The pause when there is nothing to move.")
    ] = 0.1,
) -> None:
    """Move an outbox's committed rows into a log, until it is stopped."""
    if not 0.001 <= interval <= 86400:
        raise typer.BadParameter("--interval is from 0.001 to 86400 seconds")
    check_table(table)
    source = find_database(database)

    @contextlib.contextmanager
    def connect() -> Iterator[Callable[[], int]]:
        with existing_log(location, log) as opened, contextlib.closing(source.connect()) as link:
            outbox = Outbox(link, table=table)

            def move() -> int:
                with stopping.deferred():  # a batch that ends well is not repeated
                    return outbox.relay(opened)

            yield move

    try:
        if once:
            with connect() as move:
                say(f"Relayed {counted(move(), 'message')} to {log!r}.")
        else:
            with contextlib.suppress(stopping.Stopped):  # how a service is meant to end
                _keep_relaying(connect, source, interval)
    except source.error as error:
        complain(_describe(error, source))
        raise typer.Exit(1) from None


def _keep_relaying(connect: _Connect, source: Database, interval: float) -> None:
    outages: tuple[type[Exception], ...] = (StoreError, LogFullError, *source.outages)
    trouble, backoff = None, Backoff(0.1, 5.0)
    while True:
        try:
            with connect() as move:
                while True:
                    moved = move()
                    if trouble:
                        complain("relaying again")
                    trouble = None
                    backoff.reset()
                    time.sleep(0 if moved else interval)
        except outages as error:
            before, trouble = trouble, _describe(error, source)
            if trouble != before:
                complain(f"warning: {trouble}; trying again")
        time.sleep(backoff.next())


def _describe(error: Exception, source: Database) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"the database: {first_line}" if isinstance(error, source.error) else str(error)
