"""Looks after Django's database connections around callbacks.

Django closes a broken connection only when a request begins or ends. A reader's thread has no
requests, so one dropped connection would fail every later message.
"""

import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import attrs

from kvlog_readers.callbacks import Callback

_Call = Callable[..., Any]


def uses_django() -> bool:
    return "django.db" in sys.modules and bool(sys.modules["django.conf"].settings.configured)


def reconnecting(callback: Callback) -> Callback:
    """After a failure it closes the connections that are broken. It changes nothing else."""
    if not uses_django():
        return callback
    save = callback.update_state and _reconnecting(callback.update_state)
    return attrs.evolve(callback, call=_reconnecting(callback.call), update_state=save)


def as_requests(callback: Callback) -> object:
    """A reader whose calls have their connections opened and closed as a request's are."""
    if callback.update_state:  # it may keep a transaction open from one call to the next
        return callback.reader
    db, sync = importlib.import_module("django.db"), importlib.import_module("asgiref.sync")
    for settings in db.connections.settings.values():
        settings["CONN_HEALTH_CHECKS"] = True  # or a dropped one would cost a message an attempt

    def call(given: object) -> object:
        db.close_old_connections()
        try:
            return callback.call(given)
        finally:
            db.close_old_connections()

    async def call_awaited(given: object) -> object:
        async with sync.ThreadSensitiveContext():  # its own thread for the ORM, as under ASGI
            try:
                return await callback.call(given)  # type: ignore[misc]
            finally:
                await sync.sync_to_async(db.connections.close_all)()

    read = call_awaited if callback.is_async else call
    return types.SimpleNamespace(**{"read_batch" if callback.batched else "read": read})


def _reconnecting(call: _Call) -> _Call:
    def blocking(*given: object) -> object:
        try:
            return call(*given)
        except Exception:
            _close_broken()
            raise

    async def awaited(*given: object) -> object:
        try:
            return await call(*given)
        except Exception:
            await importlib.import_module("asgiref.sync").sync_to_async(_close_broken)()
            raise

    is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
    return awaited if is_async else blocking


def _close_broken() -> None:
    for each in sys.modules["django.db"].connections.all(initialized_only=True):
        # With a transaction left open, a new connection would go on without the work that it lost.
        if each.connection and each.errors_occurred and each.autocommit and not each.is_usable():
            each.close()
