"""`Handler`."""

import logging
import threading
from typing import Any

from kvlog.log import Log, handle_of
from kvlog.logging import buffer
from kvlog.logging.records import encode_record
from kvlog_readers.validation import Size, check_size
from kvlog_store import process
from kvlog_store.clock import Deadline

_MOST_NESTED = 2
"""A signal handler or a `__str__` may log in the middle of a record, but not without end."""

_depths: dict[int, int] = {}
"""By thread, how many records it is encoding."""


class Handler(logging.Handler):
    """Stores each record in `log` as JSON, without waiting for the disk or a server.

    Records wait in a buffer of `buffer_bytes`. Those that cannot be stored count in `dropped`.
    """

    def __init__(
        self,
        log: Log[Any],
        level: int | str = logging.NOTSET,
        *,
        buffer_bytes: Size = 32 * 1024 * 1024,
    ) -> None:
        if not isinstance(log, Log):
            raise TypeError(
                f"log is a Log from kvlog.LogManager.open_log, not {type(log).__name__}"
            )
        buffer_bytes = check_size(buffer_bytes, "buffer_bytes", least=1024, most=2**62)
        self._log = handle_of(log)
        self._log.writing().check_keyless()
        self._log.use().store.check_append()
        self._buffer = buffer.Buffer(self._log, buffer_bytes)
        super().__init__(level)

    @property
    def dropped(self) -> int:
        """How many of this process's records were not confirmed."""
        process.check_fork()
        return self._buffer.dropped

    def handle(self, record: logging.LogRecord) -> bool:
        """Unlike other handlers it takes no lock, so that no thread waits for another."""
        passed: object = self.filter(record)
        if passed:  # from Python 3.12, a filter may give another record
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        if not process.unforked[0]:
            process.check_fork()
        thread = threading.get_ident()
        depth = _depths.get(thread, 0)
        # Storing kvlog's complaint about storing a record could bring the next complaint.
        if depth >= _MOST_NESTED or (thread in buffer.storing and _is_kvlogs(record)):
            self._buffer.count_dropped(1)
            return
        try:
            _depths[thread] = depth + 1
            self._buffer.put(encode_record(record))
        except Exception:
            self._buffer.count_dropped(1)
            self.handleError(record)
        finally:
            if depth:
                _depths[thread] = depth
            else:
                _depths.pop(thread, None)

    def flush(self) -> None:
        """Wait for the records so far, for the log's `max_write_time` at most."""
        self._buffer.flush(Deadline(self._log.options.max_write_time))

    def close(self) -> None:
        """Flush, and say on standard error how many drops the log has no record of.

        The log stays open and the handler usable, since `dictConfig` closes handlers still in use.
        """
        self.flush()
        if (record := self._buffer.take_unreported()) and logging.lastResort:
            logging.lastResort.handle(record)
        super().close()


def _is_kvlogs(record: logging.LogRecord) -> bool:
    return str(record.name).partition(".")[0] == "kvlog"


process.on_fork(_depths.clear)
