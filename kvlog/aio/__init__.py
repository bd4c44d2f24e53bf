"""kvlog for asyncio: the same logs, with methods that never block the event loop."""

from kvlog.aio.consumer import Consumer
from kvlog.aio.copying import copy
from kvlog.aio.log import Log
from kvlog.aio.manager import LogManager
from kvlog.aio.outbox import Outbox
from kvlog.aio.subscription import Subscription
from kvlog.aio.writing import Transaction

__all__ = ["Consumer", "Log", "LogManager", "Outbox", "Subscription", "Transaction", "copy"]
