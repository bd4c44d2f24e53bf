"""`copy`: logs from one location to another, frame by frame, once or for as long as they grow.

    following.py    runs round after round, and keeps a `hold` in each log of the source
    run.py          all the logs: what comes in which order, and what a failure does
    log.py          one log, which has the next three
    markers.py      its markers
    mirror.py       its `removals`
    link.py         its messages, `lane` by lane
    destination.py  makes the destination's log a standby, if the `comparison` allows that

Rules:

- A message has the same position on both sides, so the destination's ends are all the state that
  a second run needs, and each append names the end that it expects.
- A *cut* is every log's markers, and then every log's ends. Its markers are placed only once all
  those ends are reached. So no marker is ahead of what its reader had written to any log.
- The destination gets the source's id and branches before any message, so cursors hold in both. A
  source of format 1 has no id, and its copy takes cursors without one.
- The source is only read, except for the marker that a follower holds in it.
"""

import contextlib
import os
from collections.abc import Callable

from kvlog.admin.family import check_public, family
from kvlog.copying.following import Event, Follower
from kvlog.copying.link import Locations
from kvlog.copying.report import CopiedLog, CopyProgress, CopyReport
from kvlog.copying.run import Run
from kvlog.validation import check_log_name
from kvlog_store.errors import ConfigError
from kvlog_store.locations import open_store

__all__ = ["CopiedLog", "CopyProgress", "CopyReport", "copy"]


def copy(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    log: str | None = None,
    *,
    progress: Callable[[CopyProgress], object] | None = None,
    rename: str | None = None,
    stop: Event | None = None,
) -> CopyReport:
    """Copy one log and its dead letters, or every log, with markers. The source may be in use.

    Running it again copies only what the destination lacks. With `stop`, it follows the source
    until that is set. `rename` is the log's name in the destination.
    """
    for name in (name for name in (log, rename) if name is not None):
        check_public(check_log_name(name))
    if rename is not None and log is None:
        raise ConfigError(f"name the log that is to be copied as {rename!r}")
    check_callbacks(progress, stop)
    stopping = None if stop is None else stop.is_set
    with (
        contextlib.closing(open_store(source, read_only=True, stopping=stopping)) as origin,
        contextlib.closing(open_store(destination, read_only=False, stopping=stopping)) as target,
        contextlib.closing(open_store(destination, read_only=True, stopping=stopping)) as untouched,
    ):
        if origin.location == target.location and (
            log is None or rename is None or rename in family(log, lambda: [rename])
        ):
            raise ConfigError(f"the source and the destination are both {origin.location}")
        locations = Locations(origin, target, untouched)
        with contextlib.closing(Run(locations, log, rename, progress, stop is not None)) as run:
            return run.once() if stop is None else Follower(run, stop).follow()


def check_callbacks(progress: object, stop: object) -> None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is a callable, not {type(progress).__name__}")
    if stop is not None and not callable(getattr(stop, "is_set", None)):
        raise TypeError(f"stop is an object like threading.Event, not {type(stop).__name__}")
