"""Closes a store later, once the callbacks on which a `close` has given up have returned.

Until then their subscriptions keep their lanes, so that no other owner runs beside them.
"""

from collections.abc import Callable, Sequence

from kvlog_store import process
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError
from kvlog_store.protocol import Store
from kvlog_store.threads import Flag, new_thread, start_thread

_deferred: dict[Flag, Store] = {}


def defer(location: Store, after: Sequence[Flag], close: Callable[[], None]) -> bool:
    """False if there is nothing to wait for, or no thread to wait in."""

    def wait_and_close() -> None:
        for flag in after:
            flag.wait()
        try:
            close()
        except KvlogError as error:
            logger.error("closing after a stuck callback: %s", error)
        finally:
            del _deferred[closed]
            closed.set()

    if not after:
        return False
    _deferred[closed := Flag()] = location
    try:
        start_thread(new_thread("kvlog-closer", wait_and_close))
    except RuntimeError:  # the interpreter is ending, and the callbacks with it
        del _deferred[closed]
        return False
    return True


def deferred_in(location: Store) -> list[Flag]:
    """For each of its logs that is yet to be closed, what is set afterwards."""
    return [closed for closed, other in _deferred.copy().items() if other is location]


process.on_fork(_deferred.clear)
