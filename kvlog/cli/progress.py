"""A progress bar on standard error, if that is a terminal."""

import contextlib
import os
from collections.abc import Callable, Iterator

from kvlog.cli import terminal

Show = Callable[[str, int, int | None], None]
"""Takes a caption, how much is done, and how much there is if that is known."""


@contextlib.contextmanager
def progress_bar(*, wanted: bool = True) -> Iterator[Show]:
    if not (wanted and os.isatty(terminal.STDERR)):
        yield lambda caption, done, total: None
        return
    from rich import console, progress  # only here, since it takes as long as a small job

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda caption, done, total: bar.update(
            task, description=terminal.printable(caption), completed=done, total=total
        )
