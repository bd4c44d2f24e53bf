"""Asks before a command removes or skips messages.

Until the answer is yes, the log is only opened read-only, so that not even retention changes it.
"""

import os
from collections.abc import Callable
from typing import Annotated

import typer

from kvlog import CorruptionError
from kvlog.cli import terminal

FINAL = "This cannot be undone."

Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do not ask first. Needed without a terminal.")
]


def confirm(question: str) -> None:
    """Return only if the answer is yes."""
    if not (os.isatty(terminal.STDIN) and os.isatty(terminal.STDERR)):
        terminal.complain(f"{question} There is no terminal to ask; add --yes")
        raise typer.Exit(2)
    if terminal.ask(f"{question} [y/N]").lower() not in ("y", "yes"):
        terminal.complain("nothing was changed")
        raise typer.Exit(1)


def confirm_loss(question: str, loss: Callable[[], str | None]) -> None:
    """`loss` says what would go, or is None if nothing would."""
    try:
        said = loss()
    except CorruptionError as error:
        said = f"Damage hides how many messages that affects ({error})."
    if said:
        confirm(f"{question} {said}")
