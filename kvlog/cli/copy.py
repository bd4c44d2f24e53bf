"""`kvlog copy`."""

from typing import Annotated

import typer

import kvlog
from kvlog.cli import stopping
from kvlog.cli.arguments import AnyLog, existing, location_argument
from kvlog.cli.progress import progress_bar
from kvlog.cli.terminal import complain, counted, say


def copy(
    source: Annotated[str, location_argument("SOURCE", "A location; it may be in use.")],
    destination: Annotated[str, location_argument("DESTINATION", "Another location.")],
    log: AnyLog = None,
) -> None:
    """Copy logs with their markers. A second run copies only what is missing."""
    try:
        with stopping.deferred(), progress_bar() as show:

            def on_progress(now: kvlog.CopyProgress) -> None:
                stopping.check()
                show(f"{now.log}: {now.done:,} of {now.total:,}", now.done, now.total)

            report = kvlog.copy(existing(source), destination, log, progress=on_progress)
    except stopping.Stopped as stop:
        complain(f"{stop}; run it again to finish the copy")
        raise
    for copied in report.logs:
        if copied.unsupported:
            say(f"{copied.name}: NOT COPIED")  # the warning has said why
            continue
        markers = counted(len(copied.markers), "marker")
        say(f"{copied.name}: copied {counted(copied.messages, 'message')} and {markers}")
        for note in copied.notes:
            say(f"  {note}")
        if not copied.keeps_cursors:
            say("  the source's cursors will hold there once you close the log and copy again")
    if any(copied.unsupported for copied in report.logs):
        raise typer.Exit(1)
