"""Which of the rows that bear a log's name are its own.

A row that was staged through an open log has a *mark*, the start of that log's id, at the end of
its `sender_id`. A column would be plainer, but roles that stage and relay may not alter a table.
A row without a mark belongs to any log of its name.
"""

import re
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvlog.runtime.log_handle import LogHandle
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError

_SENDER_BYTES = len("outbox-") + 24
"""The length of a `sender_id` before its mark."""
_SEPARATOR = b"-to-"
_MARK_DIGITS = 12
_MARK = f"substr(sender_id, {_SENDER_BYTES + len(_SEPARATOR) + 1})"

_reported: weakref.WeakKeyDictionary[LogHandle, set[str]] = weakref.WeakKeyDictionary()


def suffix_for(log_id: str | None) -> bytes:
    return _SEPARATOR + log_id[:_MARK_DIGITS].encode() if log_id else b""


class Dialect(NamedTuple):
    parameter: str
    blob: str
    """The format of a literal, for its bytes as hexadecimal digits."""


class Selection:
    """The rows that one relay may move, as SQL."""

    def __init__(
        self, log: LogHandle, adopt: str | Iterable[str], table: str, dialect: Dialect
    ) -> None:
        self.log = log.name
        self._handle = log
        self._table = table
        marks = [adopt] if isinstance(adopt, str) else list(adopt)
        for mark in marks:
            if not (isinstance(mark, str) and re.fullmatch(f"[0-9a-f]{{{_MARK_DIGITS}}}", mark)):
                raise ConfigError(f"adopt takes the ids that a relay has reported, not {mark!r}")
        marks.append((log.use().store.identity.id or "")[:_MARK_DIGITS])
        listed = ", ".join(dialect.blob.format(mark.encode().hex()) for mark in marks)
        separator = f"substr(sender_id, {_SENDER_BYTES + 1}, {len(_SEPARATOR)})"
        # PostgreSQL expects most rows to pass a `<>`, and so reads them by the index, with no sort.
        self.condition = (
            f"({separator} <> {dialect.blob.format(_SEPARATOR.hex())} "
            f"OR length(sender_id) = 0 OR {_MARK} IN ({listed}))"
        )
        self.survey = (
            f"SELECT CASE WHEN {self.condition} THEN NULL ELSE {_MARK} END, count(*), "
            f'max(position) FROM "{table}" WHERE log = {dialect.parameter} GROUP BY 1 ORDER BY 3'
        )
        """The query whose result `last_position` takes. Its parameter is the log's name."""

    def last_position(self, survey: Iterable[tuple[Any, ...]]) -> int | None:
        """None if no row is selected. The others are reported, once for each open log."""
        last, reported = None, _reported.setdefault(self._handle, set())
        for found, count, position in survey:
            if found is None:
                last = position
            elif (mark := found.decode(errors="replace")) not in reported:
                reported.add(mark)
                logger.warning(
                    "table %s has %d %s for another log named %r, with the id %s: one that is in "
                    "another location, or was deleted. Relay to that log, or take its rows for "
                    "this one with adopt=%r or --adopt %s",
                    *(self._table, count, "row" if count == 1 else "rows", self.log),
                    *(mark, mark, mark),
                )
        return last
