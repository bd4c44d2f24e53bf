"""`kvlog work`."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer

from kvlog import ConfigError, JsonCodec, LogManager, MsgpackCodec, ReadMarker, TextCodec
from kvlog.cli import stopping, terminal
from kvlog.cli.arguments import Location, LogName, check_new_name, existing, parse_count
from kvlog.django_connections import as_requests, uses_django
from kvlog_readers.callbacks import Callback, UnawaitedError
from kvlog_readers.markers import check_marker_name, check_start
from kvlog_readers.options import ReaderOptions
from kvlog_store.diagnostics import logger

_CODECS: dict[str, Any] = {"json": JsonCodec, "msgpack": MsgpackCodec, "text": TextCodec}


def work(
    location: Location,
    log: LogName,
    function: Annotated[
        str, typer.Argument(metavar="MODULE:FUNCTION", help="It is called with each message.")
    ],
    marker: Annotated[
        str, typer.Option(metavar="NAME", help="Workers that have the same share the work.")
    ],
    concurrency: Annotated[
        int, typer.Option(metavar="N", help="How many calls may run at once.")
    ] = 1,
    order: Annotated[
        str, typer.Option(metavar="lane|key|none", help="What never has two calls at once.")
    ] = "lane",
    max_attempts: Annotated[
        int | None,
        typer.Option(
            metavar="N", parser=parse_count, help="So many failures make a message a dead letter."
        ),
    ] = None,
    backoff: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="FIRST LONGEST", help="The pauses after a failure, such as 1s 10m."),
    ] = None,
    start: Annotated[
        str,
        typer.Option("--from", metavar="start|end|TIME|CURSOR", help="Where a new marker starts."),
    ] = "start",
    codec: Annotated[
        str | None, typer.Option(metavar="json|msgpack|text", help="Decode each 'message.value'.")
    ] = None,
    create: Annotated[bool, typer.Option("--create", help="Create the log if need be.")] = False,
) -> None:
    """Call a plain or async function for each message, until it is stopped.

    The module is imported from the current folder. On SIGTERM or Ctrl-C, running calls finish, the
    marker is saved, and the exit status is 0. If DJANGO_SETTINGS_MODULE is set, it sets Django up,
    and opens and closes its connections as a request does.
    """
    options: dict[str, Any] = {"concurrency": concurrency, "max_attempts": max_attempts}
    options |= {"order": order, "backoff": backoff}
    try:
        ReaderOptions.checked(**options)
        place = ReadMarker(check_marker_name(marker), check_start(start))
    except ConfigError as error:
        raise typer.BadParameter(str(error)) from None
    if codec is not None and codec not in _CODECS:
        raise typer.BadParameter(f"--codec is one of {', '.join(_CODECS)}, not {codec!r}")
    if create:
        check_new_name(log)
    opening: dict[str, Any] = {"create": create, "codec": codec and _CODECS[codec]()}
    job = Job(location if create else existing(location), log, opening, place, options, function)
    with contextlib.suppress(stopping.Stopped):  # how a service is meant to end
        terminal.leave_logging_to_the_user()
        callback = _load(function)
        logging.getLogger("kvlog").disabled = False  # as a `dictConfig` that omits it leaves it
        logging.basicConfig(
            level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s"
        )
        try:
            (job.run_on_a_loop if callback.is_async else job.run)(
                as_requests(callback) if uses_django() else callback.reader
            )
        except UnawaitedError:
            terminal.complain(f"{function} returns a coroutine, so define it with 'async def'")
            raise typer.Exit(1) from None


def _load(target: str) -> Callback:
    module, colon, path = target.partition(":")
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not (colon and module and path) or module.startswith("."):
        raise typer.BadParameter(f"{target!r} is not MODULE:FUNCTION, such as tasks:send")
    sys.path.insert(0, os.getcwd())
    if settings := os.environ.get("DJANGO_SETTINGS_MODULE"):
        with _importing("django", settings, why="DJANGO_SETTINGS_MODULE is set, but "):
            importlib.import_module("django").setup()
    with _importing(module):
        found = importlib.import_module(module)
    try:
        return Callback.of(functools.reduce(getattr, path.split("."), found))
    except (AttributeError, TypeError) as error:
        raise ConfigError(f"{target}: {error}") from None


@contextlib.contextmanager
def _importing(*modules: str, why: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for module in modules if isinstance(error, ModuleNotFoundError) else ():
            if f"{module}.".startswith(f"{getattr(error, 'name', '')}."):
                where = f"in {os.getcwd()}, or installed"
                raise ConfigError(f"{why}there is no module {module!r} {where}") from None
        for line in traceback.format_exc().splitlines():
            terminal.complain(line)
        raise typer.Exit(1) from None


class Job(NamedTuple):
    location: str
    log: str
    opening: dict[str, Any]
    marker: ReadMarker
    options: dict[str, Any]
    function: str

    def announce(self) -> None:
        what = "log %r: %s works under the marker %r"
        logger.info(what, self.log, self.function, self.marker.identifier)

    def run(self, reader: Any) -> None:
        with LogManager(self.location) as manager:
            log = manager.open_log(self.log, **self.opening)
            with log.register_reader(self.marker, reader, **self.options) as subscription:
                self.announce()
                subscription.wait()

    def run_on_a_loop(self, reader: Any) -> None:
        import asyncio  # not at the top, where it would slow every command's start

        from kvlog import aio

        async def main() -> None:
            loop, asked = asyncio.get_running_loop(), asyncio.Event()
            stopping.instead(lambda: loop.is_closed() or loop.call_soon_threadsafe(asked.set))
            async with aio.LogManager(self.location) as manager:
                log = await manager.open_log(self.log, **self.opening)
                async with await log.register_reader(
                    self.marker, reader, **self.options
                ) as running:
                    self.announce()
                    ends = [loop.create_task(asked.wait()), loop.create_task(ended(running))]
                    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if errors:
                raise errors[0]

        async def ended(subscription: aio.Subscription) -> None:
            try:
                await subscription.wait()
            except (Exception, SystemExit) as error:  # in a task, the second would end the loop
                errors.append(error)

        errors: list[BaseException] = []
        asyncio.run(main())
