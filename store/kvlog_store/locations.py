"""Chooses the back end for a location."""

import functools
import os
import re

from kvlog_store.errors import ConfigError
from kvlog_store.folder.store import FolderStore
from kvlog_store.memory.store import MemoryStore
from kvlog_store.protocol import Store

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def open_store(location: str | os.PathLike[str], *, read_only: bool) -> Store:
    path = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(path, str):
        raise TypeError(f"a location is a path or a URL, not {type(location).__name__}")
    _keep_freed_buffers()
    url = _URL.match(path)
    if url is None:
        return FolderStore(path, read_only=read_only)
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


@functools.cache
def _keep_freed_buffers() -> None:
    """Stop glibc from handing each batch's buffers back to the kernel.

    Faulting them in again halves the rate of a small program. glibc keeps free heap up to twice the
    largest mapped block that was ever freed, so free one. Its pages are never touched, and a
    program that has set malloc's thresholds itself is not affected.
    """
    bytes(4 * 1024 * 1024)
