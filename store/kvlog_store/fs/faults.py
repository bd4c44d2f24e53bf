"""Turns the operating system's errors into kvlog's."""

import errno
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kvlog_store.errors import StoreBusyError, StoreError, StoreFullError

_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOLCK)
"""The machine is short of something for now, so readers wait and try again."""

_P = ParamSpec("_P")
_R = TypeVar("_R")


def is_full(error: BaseException | None) -> bool:
    """Whether this is, or was caused by, a lack of space or inodes."""
    if isinstance(error, StoreError):
        error = error.__cause__
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def store_error(error: OSError, path: str) -> StoreError:
    kind = StoreBusyError if error.errno in _PASSING else StoreError
    if is_full(error):
        kind = StoreFullError
    return kind(f"cannot use {error.filename or path}: {error.strerror or error}")


def translated(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a method raise `StoreError` for `OSError`. Its object has a `path`."""

    @functools.wraps(method)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return method(*args, **kwargs)
        except OSError as error:
            raise store_error(error, args[0].path) from error  # type: ignore[attr-defined]

    return wrapper
