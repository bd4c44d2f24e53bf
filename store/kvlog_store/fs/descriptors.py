"""Shares out the process's descriptors, so that the application keeps room for its own."""

import resource
import sys

from kvlog_store import process
from kvlog_store.threads import Lock, new_lock

locks: set[object] = set()
"""Whatever holds a descriptor for a lock."""

_kept: set[object] = set()
_turns: dict[int, Lock] = {}


def limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def room_for_lock(more: int = 0) -> bool:
    most = limit()
    return len(locks) + more < most - max(most // 8, min(most // 2, 64))


def keep(holder: object) -> bool:
    """Whether `holder` may keep two descriptors, only for speed, until it calls `give_back`.

    All such holders get about a quarter of what the locks leave.
    """
    if len(_kept) >= (limit() - len(locks)) // 7:
        return False
    _kept.add(holder)
    return True


give_back = _kept.discard


def turn(number: int) -> Lock:
    """A lock for work that holds a few descriptors across a sync, in any number of threads.

    Different numbers share a lock only as far as the limit demands.
    """
    index = number % max(1, min(limit() // 16, 4096))
    return _turns.get(index) or _turns.setdefault(index, new_lock())


process.on_fork(_kept.clear)
process.on_fork(_turns.clear)
