"""Letting go of a lock, wherever a signal's handler raises.

Rules:

- A handler may raise between a call's return and the use of its result. So whatever takes a lock
  that outlasts the call first passes it to the caller's `Keep`.
- A handler may raise inside `close`. So `close` may be repeated, and then does what was left. It
  may also come before the lock was taken.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=Closable)

Keep = Callable[[Closable], None]
"""It may be called more than once. Closing what it got last releases the lock."""


class Holder:
    """Closes what was last given to `keep`."""

    def __init__(self) -> None:
        self._kept: Closable | None = None

    def keep(self, kept: Closable) -> None:
        self._kept = kept

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()


def keep_nothing(_: Closable) -> None:
    """For a caller that no handler can interrupt."""


@contextlib.contextmanager
def closing(thing: _C) -> Iterator[_C]:
    """Like `contextlib.closing`, but it finishes a `close` that was interrupted."""
    try:
        try:
            yield thing
        finally:
            thing.close()
    except BaseException:
        thing.close()
        raise
