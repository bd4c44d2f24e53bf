"""Notices a fork, whether or not Python's hooks ran.

A host such as uWSGI forks in C. So every public call starts with `check_fork`, and whatever a
child must never do, such as unlocking its parent's lock, compares process ids itself.

Handlers do not block, and do not depend on each other's order.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable

from kvlog_store.threads import Lock, new_lock

pid = os.getpid()
"""The process whose state this is. In a child it differs until `check_fork` has run."""

_MADV_WIPEONFORK = 18


def _page_that_forks_wipe() -> mmap.mmap | None:
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        page.madvise(-1)
        return None  # an emulator, which accepts any advice and follows none
    with contextlib.suppress(OSError):
        page.madvise(_MADV_WIPEONFORK)
        return page
    return None


_page = _page_that_forks_wipe() if sys.platform == "linux" else None
unforked = memoryview(_page or bytearray(1))
"""While its first byte is set, `check_fork` has nothing to do. Looking is six times faster."""

_handlers: list[Callable[[], None]] = []
_resetting: dict[int, Lock] = {}  # by process, since an inherited lock may be held


def on_fork(handler: Callable[[], None]) -> None:
    """Have `handler` drop the parent's state in a child, before the child's first use of kvlog."""
    _handlers.append(handler)


def check_fork() -> None:
    global pid
    if (now := os.getpid()) != pid:
        with _resetting.setdefault(now, new_lock()):
            if now != pid:
                for handler in _handlers:
                    handler()
                pid = now
    unforked[0] = _page is not None


def forks_without_hooks() -> bool:
    """Whether this is uWSGI's master, in which kvlog starts no thread that it can do without.

    Its workers would hang for ever if a thread wanted the interpreter's lock at the fork.
    """
    master = getattr(sys.modules.get("uwsgi"), "masterpid", None)
    return master is not None and master() == os.getpid()


os.register_at_fork(after_in_child=check_fork)
