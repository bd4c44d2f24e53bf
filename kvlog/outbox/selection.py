"""Which of the rows that bear a log's name a relay moves now.

A row that was staged through an open log has a *mark*, the start of that log's id, at the end of
its `sender_id`. A column would be plainer, but roles that stage and relay may not alter a table.
A row without a mark belongs to any log of its name.

A log's `ttl` counts from when a message is stored. So a scheduled row waits in the table until its
time is within half of that, and holds up no other row.
"""

import re
import weakref
from collections.abc import Iterable
from typing import Any

from kvlog.runtime.log_handle import LogHandle
from kvlog.validation import TIMES_US
from kvlog_store.clock import from_us, now_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError

_SENDER_BYTES = len("outbox-") + 24
"""The length of a `sender_id` before its mark."""
_SEPARATOR = "-to-"
_MARK_DIGITS = 12
_MARK = f"substr(sender_id, {_SENDER_BYTES + len(_SEPARATOR) + 1})"
_SCHEDULED = '{"deliver_at":'
"""How a scheduled row's `headers` begin. Its time follows in UTC, so bytes sort as times do."""

_reported: weakref.WeakKeyDictionary[LogHandle, set[str]] = weakref.WeakKeyDictionary()


def suffix_for(log_id: str | None) -> bytes:
    return (_SEPARATOR + log_id[:_MARK_DIGITS]).encode() if log_id else b""


def check_marks(adopt: str | Iterable[str]) -> list[str]:
    marks = [adopt] if isinstance(adopt, str) else list(adopt)
    for mark in marks:
        if not (isinstance(mark, str) and re.fullmatch(f"[0-9a-f]{{{_MARK_DIGITS}}}", mark)):
            raise ConfigError(f"adopt takes the ids that a relay has reported, not {mark!r}")
    return marks


class Selection:
    """The rows that one relay may move, as SQL."""

    def __init__(self, log: LogHandle, adopt: str | Iterable[str], table: str, blob: str) -> None:
        """`blob` is the format of a literal, for its bytes as hexadecimal digits."""
        self.log = log.name
        self.last = 0
        self._handle = log
        self._table = table

        def literal(text: str) -> str:
            return blob.format(text.encode().hex())

        store = log.use().store
        marks = [*check_marks(adopt), (store.identity.id or "")[:_MARK_DIGITS]]
        separator = f"substr(sender_id, {_SENDER_BYTES + 1}, {len(_SEPARATOR)})"
        # PostgreSQL expects most rows to pass a `<>`, and so reads them by the index, with no sort.
        own = (
            f"({separator} <> {literal(_SEPARATOR)} OR length(sender_id) = 0 "
            f"OR {_MARK} IN ({', '.join(map(literal, marks))}))"
        )
        self.values: dict[str, object] = {"log": log.name}
        rows = f'FROM "{table}" WHERE log = :log'
        if (ttl := store.options().ttl) is not None:
            latest = from_us(min(now_us() + int(ttl * 500_000), TIMES_US[-1]))
            self.values["latest"] = f'{_SCHEDULED}"{latest:%Y-%m-%dT%H:%M:%S}~'.encode()
            early = f"headers BETWEEN :latest AND {literal(f'{_SCHEDULED}#')}"
            rows += f" AND (format <> 2 OR NOT coalesce({early}, false))"
        self.up_to = f"{rows} AND {own} AND position <= :last"
        """Its statements take `values`, and `last`."""
        self.survey = (
            f"SELECT CASE WHEN {own} THEN NULL ELSE {_MARK} END, count(*), max(position) "
            f"{rows} GROUP BY 1 ORDER BY 3"
        )

    def find_end(self, survey: Iterable[tuple[Any, ...]]) -> bool:
        """Set `last` from the survey's result. False if no row is selected.

        The rows of other logs are reported, once for each open log.
        """
        selected, reported = False, _reported.setdefault(self._handle, set())
        for found, count, position in survey:
            if found is None:
                selected, self.last = True, position
            elif (mark := found.decode(errors="replace")) not in reported:
                reported.add(mark)
                logger.warning(
                    "table %s has %d %s for another log named %r, with the id %s: one that is in "
                    "another location, or was deleted. Relay to that log, or take its rows for "
                    "this one with adopt=%r or --adopt %s",
                    *(self._table, count, "row" if count == 1 else "rows", self.log),
                    *(mark, mark, mark),
                )
        return selected
