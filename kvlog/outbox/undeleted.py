"""Remembers the rows whose messages are confirmed and whose delete failed.

The next relay to the same `Log` object deletes them without storing them again. Forgetting a row
is always safe, since that only repeats its message.
"""

import contextlib
import weakref
from collections.abc import Iterator

from kvlog.outbox.rows import BATCH_ROWS, Batch

_MOST_ROWS = 16 * BATCH_ROWS
"""Rows that another process deletes are never crossed off here."""

_Key = tuple[int, bytes, int]
_by_log: "weakref.WeakKeyDictionary[object, dict[_Key, None]]" = weakref.WeakKeyDictionary()


class Undeleted:
    def __init__(self, log: object) -> None:
        self._keys = _by_log.setdefault(log, {})
        self._in_hand: Batch = {}

    def not_yet_stored(self, batch: Batch) -> Batch:
        if not self._keys:
            return batch
        keyed = zip(_keys_of(batch), batch.items(), strict=True)
        return dict(item for key, item in keyed if key not in self._keys)

    def confirm(self, batch: Batch) -> None:
        self._in_hand = batch

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Surrounds one batch, from taking its rows to deleting them."""
        self._in_hand = {}
        try:
            yield
        except BaseException:
            self._keys.update(dict.fromkeys(_keys_of(self._in_hand)))
            self._forget(list(self._keys)[:-_MOST_ROWS])
            raise
        if self._keys:
            self._forget(_keys_of(self._in_hand))

    def _forget(self, keys: list[_Key]) -> None:
        for key in keys:
            self._keys.pop(key, None)


def _keys_of(batch: Batch) -> list[_Key]:
    return [(position, row.sender_id, row.id) for position, row in batch.items()]
