"""kvlog's own log records. A user's handler may add them to a log, and so come back into kvlog.

Rules:

- A record that arises while this thread's handler has another is dropped, or there would be no end.
- Handlers have a lock, and one may wait for a commit while it holds that. So whoever a commit
  depends on never calls them: its records wait for the commit's end, or go to another thread.
- No handler gets a secret or a control character, whatever is in a record's arguments or error.
"""

import _thread
import collections
import contextlib
import logging
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

from kvlog_store import process
from kvlog_store.redaction import masked, printable
from kvlog_store.threads import Lock, is_held_here

RAISED = "kvlog_raised"
"""Marks a record, through `extra`, whose error a caller also gets as an exception."""
STACK = "kvlog_stack"
"""Gives a record, through `extra`, the stack of another thread or task."""

emitting: set[int] = set()
"""The threads that are inside a handler for one of these records. They may hold any lock."""
commit_locks: dict[weakref.ref[Lock], None] = {}
postponed: collections.deque[logging.LogRecord] = collections.deque(maxlen=1000)


def postpone_under(lock: Lock) -> None:
    """Keep back the records of whoever holds `lock`. It calls `emit_postponed` afterwards."""
    commit_locks[weakref.ref(lock, commit_locks.pop)] = None


def emit_postponed() -> None:
    while postponed:
        with contextlib.suppress(IndexError):  # another thread took the last
            _emit(postponed.popleft())


def _emit(record: logging.LogRecord) -> None:
    thread = threading.get_ident()
    if thread not in emitting:
        try:
            emitting.add(thread)
            _clean(record)
            logging.getLogger(record.name).handle(record)
        finally:
            emitting.discard(thread)


def _clean(record: logging.LogRecord) -> None:
    try:
        text = record.getMessage()
    except Exception:  # in an argument's `__str__`
        text = str(record.msg)
    record.msg, record.args = printable(masked(text)), ()
    if stack := vars(record).pop(STACK, None):
        record.stack_info = _printable_lines(f"Stack (most recent call last):\n{stack.rstrip()}")
    if record.exc_info and (error := record.exc_info[1]):
        raw = "".join(_traceback(error)).removesuffix("\n")
        record.exc_text = _printable_lines(raw)
        if record.exc_text != raw:
            record.exc_info = None  # or a handler could format it again


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, masked(text).split("\n")))


def _traceback(error: BaseException) -> Iterator[str]:
    """An error's further lines and its notes are indented, so that none passes for a record."""
    in_error = False
    for part in traceback.format_exception(error):
        if part.startswith("\n") and part.endswith(":\n\n"):  # between the errors of a chain
            in_error = False
        elif in_error or not part.startswith((" ", "Traceback (")):
            part = "  " * in_error + part[:-1].replace("\n", "\n  ") + "\n"
            in_error = True
        yield part


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if not self.isEnabledFor(level) or threading.get_ident() in emitting:
            return
        path, line, function, _ = self.logger.findCaller(stacklevel=2)
        error = kwargs.get("exc_info")
        cause = (type(error), error, error.__traceback__) if error else None
        self._dispatch(
            self.logger.makeRecord(
                self.name, level, path, line, msg, args, cause, function, kwargs.get("extra")
            )
        )

    def _dispatch(self, record: logging.LogRecord) -> None:
        # Not `copy`, in whose middle Python 3.11 may collect garbage, and so remove a key.
        if any((lock := ref()) and is_held_here(lock) for ref in list(commit_locks)):
            postponed.append(record)
        else:
            _emit(record)


class _LoopLogger(_Logger):
    """For an event loop on which commits run."""

    def _dispatch(self, record: logging.LogRecord) -> None:
        postponed.append(record)
        with contextlib.suppress(RuntimeError):  # the interpreter is ending
            # Not `Thread.start`, which waits, and under gevent would switch greenlets amid a task.
            _thread.start_new_thread(emit_postponed, ())


logger = _Logger(logging.getLogger("kvlog"))
"""Its `exc_info` is an exception, never True."""
nats_logger = _LoopLogger(logging.getLogger("kvlog.nats"))

process.on_fork(postponed.clear)
