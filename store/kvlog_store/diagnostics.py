"""kvlog's own log records. A user's handler may add them to a log, and so come back into kvlog."""

import logging
import threading
from typing import Any

RAISED = "kvlog_raised"
"""Marks a record, through `extra`, whose error a caller also gets as an exception."""

emitting: set[int] = set()
"""The threads that are inside a handler for one of these records. They may hold any lock."""


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """A record that arises while a handler has another is dropped, or there would be no end."""
        thread = threading.get_ident()
        if thread not in emitting:
            try:
                emitting.add(thread)
                self.logger.log(level, msg, *args, stacklevel=2, **kwargs)
            finally:
                emitting.discard(thread)


logger = _Logger(logging.getLogger("kvlog"))
nats_logger = _Logger(logging.getLogger("kvlog.nats"))
