"""Applies a log's `ttl`, to its lanes and to its dead letters."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import cast

from kvlog.admin.family import dead_letter_logs
from kvlog.keys.receipts import Receipts
from kvlog_store.clock import now_us, steady
from kvlog_store.errors import CorruptionError, LogNotFoundError
from kvlog_store.protocol import LogStore, RewritableLog, Store
from kvlog_store.records import Timeouts

_AGAIN_US = 10**6


def expire(store: LogStore, receipts: Receipts, lane: int, *, can_cut: bool) -> float:
    """Remove what is due, and return the time at which more will be.

    A segment goes once all of it has expired. If its first message has waited a step for that,
    what has expired is cut off.
    """
    options = store.options()
    if options.ttl is None:
        return math.inf
    ttl_us, done = round(options.ttl * 1e6), False
    while oldest := store.oldest_segment(lane):
        cutoff_us, cut_us = now_us() - ttl_us, _first_us(store, lane) + options.ttl_step_us
        if (due_us := min(oldest.newest_us, cut_us)) >= cutoff_us:
            return due_us + ttl_us
        if done:  # the clock has gone back, and later frames count as no older than earlier ones
            return now_us() + _AGAIN_US
        receipts.keep_before(lane, position := store.seek_time(lane, cutoff_us))
        if oldest.newest_us < cutoff_us or not can_cut:
            store.drop_before(lane, position)
            done = store.oldest_segment(lane) == oldest
        else:
            cast(RewritableLog, store).cut_before(lane, position)
            done = True
        continue  # for signals: see threads.py
    return math.inf


def _first_us(store: LogStore, lane: int) -> float:
    with contextlib.suppress(CorruptionError), contextlib.closing(store.cursor(lane, 0)) as cursor:
        if found := cursor.peek():
            return found[1]
    return math.inf


def expire_dead_letters(location: Store, name: str, timeouts: Timeouts, *, fresh: bool) -> float:
    """Nobody else may ever open them. Returns the time at which more will be due."""
    due_us = math.inf
    names = location.log_names() if fresh else _recent(location.log_names, int(4 * steady()))
    for member in dead_letter_logs(name, names):
        with (
            contextlib.suppress(LogNotFoundError),
            contextlib.closing(location.open_log(member, None, timeouts)) as store,
            contextlib.closing(Receipts(location, member, store, timeouts)) as receipts,
        ):
            for lane in range(store.options().lanes):
                due_us = min(due_us, expire(store, receipts, lane, can_cut=location.can_rewrite))
    return due_us


@functools.lru_cache(1)
def _recent(log_names: Callable[[], list[str]], moment: int) -> list[str]:
    """So that a thousand logs do not each list the other thousand."""
    return log_names()
