"""`kvlog relay`."""

import contextlib
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kvlog import Log, LogFullError, Outbox, StoreError
from kvlog.cli import stopping
from kvlog.cli.arguments import Location, LogName, existing_log, parse_interval
from kvlog.cli.databases import Database, find_database
from kvlog.cli.terminal import complain, counted, say
from kvlog.outbox.outbox import DEFAULT_TABLE, check_table
from kvlog_store.backoff import Backoff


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
) -> None:
    """Move an outbox's committed rows into a log.

    It runs until it is stopped.
    """
    check_table(table)
    source = find_database(database)

    def move(link: Any, target: Log[bytes]) -> int:
        with stopping.deferred():  # a batch that ends well is not repeated
            return Outbox(link, table=table).relay(target, adopt=adopt or ())

    try:
        if once:
            with (
                existing_log(location, log) as opened,
                contextlib.closing(source.connect()) as link,
            ):
                count = move(link, opened)
                say(f"Relayed {counted(count, 'message')} to {log!r}.")
        else:
            with contextlib.suppress(stopping.Stopped):  # how a service is meant to end
                _Service(source, move, interval).run(lambda: existing_log(location, log))
    except source.error as error:
        complain(_describe(error))
        raise typer.Exit(1) from None


class _Service:
    """Relays for ever, through outages of the database and of the store."""

    def __init__(
        self, source: Database, move: Callable[[Any, Log[bytes]], int], interval: float
    ) -> None:
        self._source = source
        self._move = move
        self._interval = interval
        self._trouble: str | None = None
        self._backoff = Backoff(0.1, 5.0)

    def run(self, open_log: Callable[[], contextlib.AbstractContextManager[Log[bytes]]]) -> None:
        while True:
            try:
                with open_log() as log:
                    self._keep_connecting(log)
            except (StoreError, LogFullError) as error:
                self._pause(str(error))

    def _keep_connecting(self, log: Log[bytes]) -> None:
        while True:
            try:
                with contextlib.closing(self._source.connect()) as link:
                    self._keep_moving(link, log)
            except self._source.error as error:
                if not self._source.may_pass(error):
                    raise
                self._pause(_describe(error))

    def _keep_moving(self, link: object, log: Log[bytes]) -> None:
        while True:
            moved = self._move(link, log)
            if self._trouble:
                complain("relaying again")
            self._trouble = None
            self._backoff.reset()
            time.sleep(0 if moved else self._interval)

    def _pause(self, trouble: str) -> None:
        if trouble != self._trouble:
            complain(f"warning: {trouble}; trying again")
        self._trouble = trouble
        time.sleep(self._backoff.next())


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return "; ".join([f"the database: {first_line}", *getattr(error, "__notes__", ())])
