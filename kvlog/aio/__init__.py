"""kvlog for asyncio: the same logs, with methods that never block the event loop."""

from typing import TYPE_CHECKING

from kvlog.aio.consumer import Consumer
from kvlog.aio.log import Log
from kvlog.aio.manager import LogManager
from kvlog.aio.outbox import Outbox
from kvlog.aio.subscription import Subscription
from kvlog.aio.writing import Transaction

__all__ = ["Consumer", "Log", "LogManager", "Outbox", "Subscription", "Transaction", "copy"]

if TYPE_CHECKING:
    from kvlog.aio.copying import copy
else:
    # Loaded on first use, as `kvlog.copy` is.
    def __getattr__(name):
        if name != "copy":
            raise AttributeError(f"module 'kvlog.aio' has no attribute {name!r}")
        from kvlog.aio.copying import copy

        return copy

    def __dir__():
        return sorted({*globals(), *__all__})
