"""`LogManager`: a location, and the logs that are open in it."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack, overload

import attrs

from kvlog.admin.upgrade import upgrade
from kvlog.log import Log
from kvlog.options import (
    MAX_LANES,
    LocalOptions,
    LogOptions,
    check_count,
    check_flag,
    check_match,
    check_options,
    check_together,
)
from kvlog.runtime import lifetime
from kvlog.runtime.open_log import NEVER, OpenLog
from kvlog_readers.durations import Duration, check_timeout
from kvlog_readers.markers import check_name
from kvlog_readers.messages import Codec
from kvlog_readers.threads import called_back
from kvlog_store.clock import Deadline
from kvlog_store.errors import ConfigError, LogClosedError
from kvlog_store.locations import open_store
from kvlog_store.records import FORMAT_VERSION, StoredOptions

MAX_LOG_NAME_BYTES = 255
MAX_DEAD_LOG_NAME_BYTES = 1536
"""A log's and a marker's longest names, escaped and joined."""
MAX_SENDER_LABEL_BYTES = 255

_T = TypeVar("_T")


def check_log_name(name: str) -> str:
    dead = isinstance(name, str) and name.endswith(".dead")
    return check_name(name, "a log's name", MAX_DEAD_LOG_NAME_BYTES if dead else MAX_LOG_NAME_BYTES)


class LogManager:
    """The logs at `location`: a folder, `memory://` or `nats://...`."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        sender_id: str | None = None,
        read_partitions: Iterable[int] | None = None,
        read_only: bool = False,
    ) -> None:
        label = (os.uname().nodename or "kvlog") if sender_id is None else sender_id
        self._label = check_name(label, "sender_id", MAX_SENDER_LABEL_BYTES)
        self._read_partitions = _check_partitions(read_partitions)
        self._read_only = check_flag(read_only, "read_only")
        self._store = open_store(location, read_only=read_only)
        self._logs: dict[str, Log[Any]] = {}
        self._replaced: list[Log[Any]] = []
        self._lock = threading.RLock()
        self._closing = self._closed = self._ending = False
        lifetime.track(self)

    @overload
    def open_log(
        self, name: str, *, create: bool = True, codec: Codec[_T], **options: Unpack[LogOptions]
    ) -> Log[_T]: ...

    @overload
    def open_log(
        self, name: str, *, create: bool = True, codec: None = None, **options: Unpack[LogOptions]
    ) -> Log[bytes]: ...

    def open_log(self, name: str, *, create: bool = True, **options: Any) -> Log[Any]:
        """Open a log, creating it unless `create` is False. While open, it is the same object."""
        check_log_name(name)
        check_flag(create, "create")
        stored, local = check_options(options)
        shape = check_together(StoredOptions(**stored))
        with self._lock:
            self._check_open()
            log = self._logs.get(name)
            if log is not None and not log._closing:
                check_match(name, stored, log._use().store.options())
                check_match(name, local, log._options)
                return log
            timeouts = self._store.timeouts
            defaults = LocalOptions(max_write_time=timeouts.write, max_read_time=timeouts.read)
            settings = attrs.evolve(defaults, **local)
            opening = self._open(name, shape if create and not self._read_only else None, settings)
            try:
                check_match(name, stored, opening.store.options())
            except ConfigError:
                opening.close_store()
                raise
            self._replaced = [old for old in (*self._replaced, log) if old and not old._closed]
            reopen = functools.partial(self._open, name, None, settings)
            log = self._logs[name] = Log(opening, reopen, settings, self._read_only)
            return log

    def log_names(self) -> list[str]:
        self._check_open()
        return self._store.log_names()

    def delete_log(self, name: str) -> None:
        """Remove a log and its markers for good. If it is open here, it is closed first."""
        check_log_name(name)
        self._check_open()
        if self._read_only:
            raise ConfigError("a read-only manager cannot delete a log")
        if log := self._logs.get(name):
            log.close()
        self._store.delete_log(name)

    def upgrade_log(self, name: str) -> bool:
        """Bring a log to the newest format, and say whether that changed it.

        It must be closed elsewhere. If it is open here and of an older format, it is closed first.
        """
        check_log_name(name)
        self._check_open()
        if self._read_only:
            raise ConfigError("a read-only manager cannot upgrade a log")
        log = self._logs.get(name)
        if log and not log._closing and log._use().store.identity.format < FORMAT_VERSION:
            log.close()
        return upgrade(self._store, name)

    def close(self, timeout: Duration | None = None) -> None:
        """Close every log, as `Log.close` does."""
        deadline = Deadline(check_timeout(timeout))
        self._closing = True
        for log in self._every_log():
            log._begin_closing()
        if called_back():
            lifetime.in_background(self._close_for_later)
        else:
            self._close(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LogManager {self._store.location!r}{' (closed)' if self._closing else ''}>"

    def _open(self, name: str, create: StoredOptions | None, options: LocalOptions) -> OpenLog:
        lifetime.track(self)
        opening = OpenLog(
            self._store,
            name,
            create,
            options,
            label=self._label,
            read_partitions=self._read_partitions,
            read_only=self._read_only,
        )
        opening.sender.immediate |= self._ending
        return opening

    def _check_open(self) -> None:
        if self._closing:
            raise LogClosedError("the manager is closed")

    def _every_log(self) -> list[Log[Any]]:
        return [*self._replaced, *self._logs.copy().values()]

    def _close(self, deadline: Deadline) -> None:
        with self._lock:  # an `open_log` that is under way ends first
            logs = self._every_log()
        with contextlib.ExitStack() as steps:  # these run last to first, whatever each raises
            steps.callback(self._close_store, logs)
            for log in logs:
                steps.callback(log._close, deadline)
            # A callback of one log may add to another, so all readers end before any log does.
            for log in logs:
                log._begin_closing()
                steps.callback(log._join_readers, deadline)

    def _close_for_later(self) -> None:
        logs = self._every_log()
        for log in logs:
            if opening := log._opening:
                opening.await_readers(NEVER)
        for log in logs:
            log._close_for_later()

    def _close_store(self, logs: list[Log[Any]]) -> None:
        with self._lock:
            if not self._closed and all(log._closed for log in logs):
                self._closed = True
                lifetime.forget(self)
                self._store.close()

    def _begin_winding_down(self) -> None:
        self._ending = True
        for log in self._every_log():
            if opening := log._opening:
                opening.begin_closing()

    def _wind_down(self, deadline: Deadline) -> None:
        if self._closing:
            self._close(deadline)
            return
        with contextlib.ExitStack() as steps:
            for log in self._every_log():
                steps.callback(log._wind_down, deadline)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        for log in self._every_log():
            log._after_fork()
        self._store.after_fork()


def _check_partitions(partitions: Iterable[int] | None) -> frozenset[int] | None:
    if partitions is None:
        return None
    if not isinstance(partitions, Iterable):
        raise TypeError(f"read_partitions is an iterable of int, not {type(partitions).__name__}")
    checked = frozenset(
        check_count(partition, "each of read_partitions", least=0, most=MAX_LANES - 1)
        for partition in partitions
    )
    if not checked:
        raise ConfigError("read_partitions is empty; leave it out to read every partition")
    return checked
