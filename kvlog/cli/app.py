"""Ties the commands together, and turns whatever ends one into a line and an exit status."""

import signal
import traceback
from typing import Annotated

import typer

from kvlog import KvlogError
from kvlog.cli import (
    append,
    copy,
    damage,
    markers,
    read,
    relay,
    removal,
    serve,
    settings,
    status,
    stopping,
    terminal,
    upkeep,
    work,
)
from kvlog.cli.arguments import advice_for_joined
from kvlog.cli.help import Command, Group
from kvlog_store.build import COMPILED

app = typer.Typer(
    cls=Group,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    append.append,
    read.read,
    work.work,
    status.status,
    settings.create,
    settings.configure,
    upkeep.trim,
    upkeep.compact,
    removal.erase,
    removal.delete,
    upkeep.redrive,
    damage.verify,
    damage.repair,
    copy.copy,
    upkeep.upgrade,
    relay.relay,
    serve.serve,
    serve.passwd,
):
    app.command(cls=Command)(_command)
app.add_typer(markers.app, name="markers")


def _show_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        terminal.say(f"kvlog {importlib.metadata.version('kvlog')}")
        # Not on standard output, where scripts expect the version alone.
        terminal.complain("compiled" if COMPILED else "not compiled, and therefore slower")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """A durable, partitioned message log."""


def run(arguments: list[str]) -> int:
    with terminal.reporting(arguments):
        try:
            with stopping.on_signals():
                command = typer.main.get_command(app)
                status: int | None = command.main(
                    arguments or ["--help"], prog_name="kvlog", standalone_mode=False
                )
            return status or 0
        except stopping.Stopped as stop:
            return 128 + stop.signal
        except terminal.OutputClosed:
            return 128 + signal.SIGPIPE
        except terminal.OutputFailed as error:
            terminal.complain(str(error))
        except typer.TyperException as error:
            context = getattr(error, "ctx", None)
            hint = f" (see '{context.command_path} --help')" if context else ""
            if context and "location" in context.params and "log" not in context.params:
                hint = advice_for_joined(context.params["location"]) + hint
            terminal.complain(error.format_message().removesuffix(".") + hint)
            return error.exit_code
        except (KvlogError, OSError) as error:
            terminal.complain(str(error))
        except Exception:  # a fault of kvlog's own, so whoever reports it needs all of this
            for line in terminal.without_secrets(traceback.format_exc()).splitlines():
                terminal.complain(line)
        return 1
