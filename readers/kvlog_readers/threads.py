"""Tells whether a thread is inside one of a log's own parts."""

import sys
import types
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_R = TypeVar("_R")


def call_within(self: object, work: Callable[[*_Arguments], _R], *arguments: *_Arguments) -> _R:
    """Call `work` as a method of `self` would. A compiled one has no frame for `running_in`."""
    return work(*arguments)


def running_in(belongs: Callable[[object], bool]) -> bool:
    """Whether this thread is inside a method of an object that `belongs`.

    The caller is then a callback of that object, or a signal handler that interrupted it. It may be
    on a thread that closing would join, or above a lock that closing needs. Asking the stack costs
    the methods nothing, and an interrupt cannot leave a stale answer behind.
    """
    frame: types.FrameType | None = sys._getframe(1)  # noqa: SLF001 - documented
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and belongs(frame.f_locals.get("self")):
            return True
        frame = frame.f_back
    return False
