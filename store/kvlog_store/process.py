"""Notices a fork, whether or not Python's hooks ran.

A host such as uWSGI forks in C. So every public call starts with `check_fork`, and whatever a
child must never do, such as unlocking its parent's lock, compares process ids itself.

Handlers do not block, and do not depend on each other's order.
"""

import os
import threading
from collections.abc import Callable

pid = os.getpid()
"""The process whose state this is. In a child it differs until `check_fork` has run."""

_handlers: list[Callable[[], None]] = []
_resetting: dict[int, threading.RLock] = {}  # by process, since an inherited lock may be held


def on_fork(handler: Callable[[], None]) -> None:
    """Have `handler` drop the parent's state in a child, before the child's first use of kvlog."""
    _handlers.append(handler)


def check_fork() -> None:
    global pid
    if (now := os.getpid()) != pid:
        with _resetting.setdefault(now, threading.RLock()):  # noqa: TID251
            if now != pid:
                for handler in _handlers:
                    handler()
                pid = now


os.register_at_fork(after_in_child=check_fork)
