"""Chooses the back end for a location."""

import contextlib
import os
from collections.abc import Callable

from kvlog_store.errors import ConfigError, KvlogError
from kvlog_store.folder import layout
from kvlog_store.folder.store import FolderStore
from kvlog_store.memory.store import MemoryStore
from kvlog_store.paths import local_path, scheme_of, url_in
from kvlog_store.protocol import Store


def open_store(
    location: str | os.PathLike[str], *, read_only: bool, stopping: Callable[[], bool] | None = None
) -> Store:
    """`stopping` is for a caller that tries again by itself, until that is true.

    Its calls then wait for no server that is out of reach, and for none at all once it is stopping.
    """
    checked = check_location(location)
    if checked.startswith("memory://"):
        return MemoryStore(checked.removeprefix("memory://"))
    if checked.startswith("nats://"):
        try:
            from kvlog_store.nats.store import NatsStore
        except ModuleNotFoundError as error:
            raise ConfigError("a nats:// location needs kvlog's extra 'nats' installed") from error
        return NatsStore(checked, read_only=read_only, stopping=stopping)
    return FolderStore(checked, read_only=read_only)


def check_location(location: str | os.PathLike[str]) -> str:
    """A memory:// or nats:// URL, or else a folder's path."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise TypeError(f"a location is a path or a URL, not {type(location).__name__}")
    if (url := url_in(text)) and (scheme := scheme_of(url)) in ("memory", "nats"):
        return scheme + url[len(scheme) :]
    path = local_path(text, "location", "a path, memory:// or nats://HOST:PORT")
    if (folder := _log_folder_around(path)) and not logs_in(path):
        parent = os.path.dirname(folder)
        names = [name for name in logs_in(parent) if layout.log_folder(parent, name) == folder]
        advice = use_instead(parent if os.path.isabs(path) else os.path.relpath(parent), names)
        raise ConfigError(f"{path!r} belongs to one log, and is not a location{advice}")
    return path


def logs_in(folder: str) -> list[str]:
    """Empty if it cannot be listed."""
    with contextlib.suppress(KvlogError):
        return FolderStore(folder, read_only=True).log_names()
    return []


def use_instead(location: str, logs: list[str]) -> str:
    import shlex  # keeps `import kvlog` short

    named = "".join(f" and the log {shlex.quote(name)}" for name in logs)
    return f"; use the location {shlex.quote(location)}{named}"


def _log_folder_around(path: str) -> str | None:
    """The folder of the log that `path` is or lies in, if there is one."""
    folder = os.path.realpath(path)
    while (parent := os.path.dirname(folder)) != folder:
        files = (os.path.join(folder, name) for name in (layout.SETTINGS, layout.LANES))
        if folder.endswith(layout.LOG_SUFFIX) and any(map(os.path.isfile, files)):
            return folder
        folder = parent
    return None
