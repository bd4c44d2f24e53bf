"""Chooses the back end for a location."""

import contextlib
import os
import re

from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError
from kvlog_store.folder import layout
from kvlog_store.folder.store import FolderStore
from kvlog_store.fs import disk, libc
from kvlog_store.memory.store import MemoryStore
from kvlog_store.protocol import Store

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_SERVER = r"(?:[^/\s:@,]+(?::[^/\s@,]*)?@)?(?:[\w.-]*|\[[0-9A-Fa-f:.]+\]):[0-9]{2,5}"
_ADDRESS = re.compile(rf"{_SERVER}(?:, ?{_SERVER})*/?|(?i:nats|memory|kafka):(?!//).*")
_NETWORK_FILE_SYSTEMS = {"nfs": "NFS", "smbfs": "SMB"}

_warned: set[str] = set()


def open_store(location: str | os.PathLike[str], *, read_only: bool) -> Store:
    path = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(path, str):
        raise TypeError(f"a location is a path or a URL, not {type(location).__name__}")
    url = _URL.match(path)
    if url is None:
        store = FolderStore(path, read_only=read_only)
        if store.path not in _warned and (doubt := _doubt_about(location, store.path)):
            _warned.add(store.path)
            logger.warning("%s", doubt)
        return store
    scheme = url[1].lower()
    if scheme == "memory":
        return MemoryStore(path[url.end() :])
    if scheme == "nats":
        try:
            from kvlog_store.nats.store import NatsStore
        except ModuleNotFoundError as error:
            raise ConfigError("a nats:// location needs kvlog's extra 'nats' installed") from error
        return NatsStore(path, read_only=read_only)
    raise ConfigError(f"unknown kind of location {scheme}://; use a path, memory:// or nats://")


def log_folder_around(path: str) -> str | None:
    """The folder of the log that `path` is or lies in, if there is one."""
    folder = os.path.realpath(os.path.expanduser(path))
    while (parent := os.path.dirname(folder)) != folder:
        files = (os.path.join(folder, name) for name in (layout.SETTINGS, layout.LANES))
        if folder.endswith(layout.LOG_SUFFIX) and any(map(os.path.isfile, files)):
            return folder
        folder = parent
    return None


def is_folder_of(folder: str, log: str) -> bool:
    return layout.log_folder(os.path.dirname(folder), log) == folder


def _doubt_about(location: str | os.PathLike[str], folder: str) -> str | None:
    """Why a folder is probably not what its user wants."""
    if isinstance(location, str) and _ADDRESS.fullmatch(location):
        shown = re.sub(r"[^,]*@", "", location)  # without a password
        return (
            f"the location {shown!r} looks like a server's address, but is taken as a folder; "
            "write nats://HOST:PORT for a NATS server, or ./NAME if you mean a folder"
        )
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    with contextlib.suppress(OSError), disk.opened(folder) as fd:
        if kind := _NETWORK_FILE_SYSTEMS.get(libc.file_system(fd) or ""):
            return (
                f"{folder} is on {kind}, where locks and mapped files do not work as kvlog needs, "
                "so messages can be lost; use a local disk, or a nats:// location"
            )
    return None
