"""What stands behind a `LogManager`: its store and its logs, across forks and until the exit."""

import atexit
import contextlib
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from kvlog.options import LocalOptions, ManagerOptions, check_match
from kvlog.runtime import stop_signals
from kvlog.runtime.lifecycle import Lifecycle, State
from kvlog.runtime.lingering import defer, deferred_in
from kvlog.runtime.log_handle import LogHandle
from kvlog.runtime.open_log import OpenLog
from kvlog_readers.threads import running_in
from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, LogClosedError
from kvlog_store.protocol import Store
from kvlog_store.records import StoredOptions
from kvlog_store.threads import new_lock

EXIT_WAIT = 10.0
"""How long the exit waits for running callbacks."""
_ORPHAN_WAIT = 2.0
"""How long closing waits for an interrupted opening, which may be waiting for a silent server."""

_Face = TypeVar("_Face")


class ManagerHandle(Lifecycle):
    def __init__(self, store: Store, options: ManagerOptions) -> None:
        super().__init__("the manager")
        self.store = store
        self.options = options
        self.logs: dict[LogHandle, Any] = {}
        """Those that are not closed yet, each with the object that users have for it."""
        self._by_name: weakref.WeakValueDictionary[str, LogHandle] = weakref.WeakValueDictionary()
        self._exiting = False
        _managers[self] = None

    def use(self) -> Store:
        process.check_fork()
        if self.closing:
            raise LogClosedError("the manager is closed")
        return self.store

    def open_log(
        self,
        name: str,
        create: StoredOptions | None,
        stored: dict[str, Any],
        local: dict[str, Any],
        face: Callable[[LogHandle], _Face],
    ) -> _Face:
        def existing() -> _Face | None:
            self.use()
            log = self._by_name.get(name)
            if log and (found := self.logs.get(log)) and not log.closing:
                check_match(name, local, log.options)
                log.use().take_options(stored)
                return found  # type: ignore[no-any-return]
            return None

        def new() -> _Face:
            store = self.store
            timeouts = store.timeouts
            defaults = LocalOptions(max_write_time=timeouts.write, max_read_time=timeouts.read)
            options = attrs.evolve(defaults, **local)
            log = LogHandle(store, name, create, options, self.options, self._opened, self._closed)
            try:
                made = self.logs[log] = face(log)
                self.use()  # closing may not have waited for this
                log.use().take_options(stored)
            except KvlogError:
                log.close(NEVER)
                raise
            self._by_name[name] = log
            return made

        return existing() or self.errand(lambda: existing() or new())

    def close_log(self, name: str) -> None:
        """Also the openings of it whose opening or closing was interrupted."""
        with self._lock:
            logs = self.logs.copy()
        for log in logs:
            if log.name == name:
                log.close(NEVER)

    def _opened(self, log: OpenLog) -> None:
        log.sender.immediate |= self._exiting or process.forks_without_hooks()
        if self.state is State.INHERITED:
            self.state = State.OPEN
        hook_worker_exits()

    def _closed(self, log: LogHandle) -> None:
        self.logs.pop(log, None)

    def stop_readers(self) -> None:
        for log in self.logs.copy():
            if self.closing:
                log.begin_closing()
            log.stop_readers()

    def _finish(self, deadline: Deadline) -> None:
        if not self._orphans_end(Deadline(deadline.left_up_to(_ORPHAN_WAIT))):
            self._lock, self._orphans = new_lock(), []  # it will close its log by itself
        with self._lock:  # an `open_log` that is under way ends first
            logs = self.logs.copy()
        self.stop_readers()
        with contextlib.ExitStack() as steps:  # these run last to first, whatever each raises
            steps.callback(self._close_store)
            for log in logs:
                steps.callback(log.finish_closing, deadline)
            # A callback of one log may add to another, so all readers end before any log does.
            for log in logs:
                steps.callback(log.join_readers, deadline)

    def _close_store(self) -> None:
        if all(log.state is State.CLOSED for log in self.logs.copy()):
            self._release(self._free)

    def _free(self) -> None:
        _managers.pop(self, None)
        if not defer(self.store, deferred_in(self.store), self.store.close):
            self.store.close()

    def _runs_here(self) -> bool:
        return any(log.is_calling() for log in self.logs.copy()) or running_in(
            lambda part: part is self.store
        )

    def begin_exit(self) -> None:
        self._exiting = True
        self.stop_readers()

    def wind_down(self, deadline: Deadline) -> None:
        if self.closing:
            self.finish_closing(deadline)
            return
        with contextlib.ExitStack() as steps:
            for log in self.logs.copy():
                steps.callback(log.wind_down, deadline)

    def after_fork(self) -> None:
        super().after_fork()
        for log in self.logs:
            log.after_fork()
        self.store.after_fork()


_managers: dict[ManagerHandle, None] = {}
_hooked: set[str] = set()
before_exit: list[Callable[[Deadline], None]] = []
"""Each hands the logs what it still holds for them."""


def hook_worker_exits() -> None:
    """These hosts' workers end without running `atexit`. If one is not loaded, this is not one."""
    for name in ("multiprocessing.util", "billiard.util"):
        if name not in _hooked and (util := sys.modules.get(name)):
            _hooked.add(name)

            def hook(_: object = None, util: Any = util) -> None:
                util.Finalize(None, _wind_down, exitpriority=100)

            hook()
            # A starting worker drops the hooks that importing its main module has set.
            util.register_after_fork(_wind_down, hook)
    if "celery" not in _hooked and "celery" in sys.modules:
        _hooked.add("celery")
        importlib.import_module("celery.signals").worker_process_shutdown.connect(_wind_down)


def _wind_down(**_: object) -> None:
    process.check_fork()
    if _managers:
        with stop_signals.deferred():
            _wind_down_managers()


def _wind_down_managers() -> None:
    for step in before_exit:
        step(Deadline(EXIT_WAIT))
    managers = list(_managers)
    deadline = Deadline(EXIT_WAIT)
    for manager in managers:
        manager.begin_exit()
    for manager in managers:
        try:
            manager.wind_down(deadline)
        except Exception as error:
            logger.error("at exit: %s", error)


def _after_fork() -> None:
    _hooked.clear()
    for manager in _managers:
        manager.after_fork()


atexit.register(_wind_down)
process.on_fork(_after_fork)
