"""The arguments that the commands share, and opening what they name."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kvlog import ConfigError, KvlogError, Log, LogManager, LogNotFoundError

Location = Annotated[str, typer.Argument(metavar="LOCATION", help="A folder, or a nats:// URL.")]
LogName = Annotated[str, typer.Argument(metavar="LOG", help="The log's name.")]
AnyLog = Annotated[str | None, typer.Argument(metavar="LOG", help="One log; by default, all.")]
MarkerName = Annotated[str, typer.Argument(metavar="MARKER", help="The marker's name.")]

_NEIGHBOURS_TRIED = 500


def check_location(location: str) -> str:
    """A mistyped URL would pass for a folder, with the password in its name."""
    if re.match(r"nats:(?!//)|nats/+.*@", location, re.I):
        raise ConfigError("a cluster's location starts with nats://")
    return location


def existing(location: str) -> str:
    """`location`, unless it is a folder that is not there."""
    path = os.path.expanduser(check_location(location))
    if not location or "://" in location or os.path.exists(path):
        return location
    parent = next(folder for folder in Path(os.path.abspath(path)).parents if folder.is_dir())
    if found := ", ".join(map(repr, _locations_in(parent))):
        raise LogNotFoundError(f"there is no folder {location!r}; there are logs in {found}")
    raise LogNotFoundError(f"there is no folder {location!r}, and no logs in {parent}")


@contextlib.contextmanager
def existing_log(location: str, name: str, *, read_only: bool = False) -> Iterator[Log[bytes]]:
    with LogManager(existing(location), read_only=read_only) as manager:
        yield manager.open_log(name, create=False)


def chosen_logs(manager: LogManager, name: str | None) -> list[str]:
    return manager.log_names() if name is None else [name]


def _locations_in(parent: Path) -> list[str]:
    found = []
    with contextlib.suppress(OSError):
        for folder in [parent, *itertools.islice(parent.iterdir(), _NEIGHBOURS_TRIED)]:
            with contextlib.suppress(KvlogError), LogManager(folder, read_only=True) as manager:
                if manager.log_names():
                    found.append(str(folder))
    return sorted(found)
