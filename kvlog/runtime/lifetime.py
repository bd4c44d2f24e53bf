"""What happens to open managers when the process forks or ends."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Protocol

from kvlog_store import process
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import logger

EXIT_WAIT = 10.0
"""How long the exit waits for running callbacks."""


class Tracked(Protocol):
    def _after_fork(self) -> None: ...

    def _begin_winding_down(self) -> None: ...

    def _wind_down(self, deadline: Deadline) -> None: ...


_open: dict[Tracked, None] = {}
_hooked_pid = 0


def track(manager: Tracked) -> None:
    global _hooked_pid
    _open[manager] = None
    # multiprocessing's workers end without running atexit. If it is not loaded, this is not one.
    if _hooked_pid != os.getpid() and (util := sys.modules.get("multiprocessing.util")):
        _hooked_pid = os.getpid()
        _hook_worker_exit()
        # A starting worker drops the hooks that importing its main module has set.
        util.register_after_fork(_wind_down, _hook_worker_exit)


def forget(manager: Tracked) -> None:
    _open.pop(manager, None)


def in_background(finish: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # the interpreter is ending, and does it then
        threading.Thread(target=finish, name="kvlog-closer", daemon=True).start()


def _hook_worker_exit(_: object = None) -> None:
    sys.modules["multiprocessing.util"].Finalize(None, _wind_down, exitpriority=100)


def _wind_down() -> None:
    managers = list(_open)
    deadline = Deadline(EXIT_WAIT)
    for manager in managers:
        manager._begin_winding_down()
    for manager in managers:
        try:
            manager._wind_down(deadline)
        except Exception as error:
            logger.error("at exit: %s", error)


def _after_fork() -> None:
    for manager in _open:
        manager._after_fork()


atexit.register(_wind_down)
process.on_fork(_after_fork)
