"""`kvlog erase` and `kvlog delete`."""

from typing import Annotated

import typer

from kvlog import CorruptionError, LogManager, UnsupportedFormatError
from kvlog.admin.erasure import rewritable
from kvlog.admin.family import family
from kvlog.cli.arguments import KeyBase64, Location, LogName, chosen_key, existing, existing_log
from kvlog.cli.asking import FINAL, Yes, confirm
from kvlog.cli.stopping import Stopped
from kvlog.cli.terminal import complain, counted, say
from kvlog.log import handle_of


def erase(
    location: Location,
    log: LogName,
    key: Annotated[str | None, typer.Argument(metavar="KEY", help="The key to erase.")] = None,
    key_option: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The same, as 'read' takes it.")
    ] = None,
    key_base64: KeyBase64 = None,
    yes: Yes = False,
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
            rewritable(inner.location, inner.store, "erasing")
            found = counted(sum(1 for _ in opened.read(key=chosen)), "message")
        confirm(f"Erase {named} from {log!r}, with its {found} and its dead letters? {FINAL}")
    try:
        with existing_log(location, log) as opened:
            count = opened.erase(chosen)
    except Stopped as stop:
        complain(f"{stop}; run it again to finish erasing")
        raise
    say(f"Erased {counted(count, 'message')} of {named} from {log!r}.")


def delete(location: Location, log: LogName, yes: Yes = False) -> None:
    """Remove a whole log, with its messages, markers and dead letters, for good.

    No program may have the log open for writing. It asks first.
    """
    if not yes:
        confirm(f"Delete the log {log!r}, {_holdings(location, log)}? {FINAL}")
    with LogManager(existing(location)) as manager:
        manager.delete_log(log)
    say(f"Deleted {log!r}.")


def _holdings(location: str, log: str) -> str:
    try:
        with LogManager(existing(location), read_only=True) as manager:
            own, *dead = (
                manager.open_log(name).status() for name in family(log, manager.log_names)
            )
    except (CorruptionError, UnsupportedFormatError) as error:
        return f"which cannot be read ({error})"
    messages, markers = counted(own.messages, "message"), counted(len(own.markers), "marker")
    letters = counted(sum(status.messages for status in dead), "dead letter")
    return f"with its {messages}, {markers} and {letters}"
