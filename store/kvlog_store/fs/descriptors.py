"""Shares out the process's descriptors, so that the application keeps room for its own."""

import resource
import sys

from kvlog_store import process

locks: set[object] = set()
"""Whatever holds a descriptor for a lock."""

_kept: set[object] = set()


def limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def room_for_lock() -> bool:
    most = limit()
    return len(locks) < most - max(most // 8, min(most // 2, 64))


def keep(holder: object) -> bool:
    """Whether `holder` may keep two descriptors, only for speed, until it calls `give_back`.

    All such holders get about a quarter of what the locks leave.
    """
    if len(_kept) >= (limit() - len(locks)) // 7:
        return False
    _kept.add(holder)
    return True


give_back = _kept.discard

process.on_fork(_kept.clear)
