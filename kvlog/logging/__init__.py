"""A handler for Python's `logging` that stores records in a log."""

from kvlog.logging.handler import Handler

__all__ = ["Handler"]
