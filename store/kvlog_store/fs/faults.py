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


def is_fault(error: BaseException, *others: type[Exception]) -> bool:
    """Whether the store has failed, or it is one of the `others`.

    A signal handler's `TimeoutError` is an `OSError` too, and is no fault.
    """
    if isinstance(error, OSError):
        return error.errno is not None and not isinstance(error, TimeoutError)
    return isinstance(error, (StoreError, *others))


class ignoring:
    """For a step that may fail. It passes over faults and `others`.

    As a generator, on Python 3.12 it would leave every caller's frame to the cycle collector, whose
    callbacks swallow a Ctrl-C.
    """

    def __init__(self, *others: type[Exception]) -> None:
        self._others = others

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return error is not None and is_fault(error, *self._others)


def is_full(error: BaseException | None) -> bool:
    """Whether this is, or was caused by, a lack of space or inodes."""
    if isinstance(error, StoreError):
        error = error.__cause__
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def store_error(error: OSError, path: str) -> Exception:
    """What to raise for it. One that a signal's handler has raised stays as it is."""
    if not is_fault(error):
        raise error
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
