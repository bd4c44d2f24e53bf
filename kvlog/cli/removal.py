"""`kvlog erase` and `kvlog delete`.

Until the answer is yes, the log is only opened read-only, so that not even retention changes it.
"""

import os
from collections.abc import Callable
from typing import Annotated

import typer

from kvlog import CorruptionError, LogManager, UnsupportedFormatError
from kvlog.admin.erasure import rewritable
from kvlog.admin.family import family
from kvlog.cli import terminal
from kvlog.cli.arguments import KeyBase64, Location, LogName, chosen_key, existing, existing_log
from kvlog.cli.stopping import Stopped
from kvlog.cli.terminal import complain, counted, say
from kvlog.log import handle_of

_Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do not ask first. Needed without a terminal.")
]


def erase(
    location: Location,
    log: LogName,
    key: Annotated[str | None, typer.Argument(metavar="KEY", help="The key to erase.")] = None,
    key_option: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The same, as 'read' takes it.")
    ] = None,
    key_base64: KeyBase64 = None,
    yes: _Yes = False,
) -> None:
    """Remove a key's messages from the disk for good.

    Its dead letters go too, and so do the damaged files that a repair has kept. It asks first.
    """
    chosen = chosen_key(key if key_option is None else key_option, key_base64)
    if chosen is None or None not in (key, key_option):
        raise typer.BadParameter("give one KEY to erase")
    named = f"key {chosen.decode(errors='backslashreplace')!r}"
    if not yes:
        with existing_log(location, log, read_only=True) as opened:
            inner = handle_of(opened).use()
            rewritable(inner.location, log, inner.store, "erasing")

            def question() -> str:
                found = counted(sum(1 for _ in opened.read(key=chosen)), "message")
                return f"Erase {named} from {log!r}, with its {found} and its dead letters?"

            _confirm(question)
    try:
        with existing_log(location, log) as opened:
            count = opened.erase(chosen)
    except Stopped as stop:
        complain(f"{stop}; run it again to finish erasing")
        raise
    say(f"Erased {counted(count, 'message')} of {named} from {log!r}.")


def delete(location: Location, log: LogName, yes: _Yes = False) -> None:
    """Remove a whole log, with its messages and markers, for good.

    No program may have the log open for writing. Its dead-letter logs stay. It asks first.
    """
    if not yes:
        held = _holdings(location, log)
        _confirm(lambda: f"Delete the log {log!r}, {held}?")
    with LogManager(existing(location)) as manager:
        manager.delete_log(log)
        say(f"Deleted {log!r}.")
        for name in list(family(log, manager.log_names))[1:]:
            say(f"Its dead letters are still in the log {name!r}.")


def _holdings(location: str, log: str) -> str:
    try:
        with existing_log(location, log, read_only=True) as opened:
            status = opened.status()
    except (CorruptionError, UnsupportedFormatError) as error:
        return f"which cannot be read ({error})"
    messages, markers = counted(status.messages, "message"), counted(len(status.markers), "marker")
    return f"with its {messages} and {markers}"


def _confirm(question: Callable[[], str]) -> None:
    """Return only if the answer is yes."""
    if not (os.isatty(terminal.STDIN) and os.isatty(terminal.STDERR)):
        complain("this cannot be undone, and there is no terminal to ask; add --yes")
        raise typer.Exit(2)
    if terminal.ask(f"{question()} This cannot be undone. [y/N]").lower() not in ("y", "yes"):
        complain("nothing was removed")
        raise typer.Exit(1)
