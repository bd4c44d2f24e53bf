"""Where a lane's files start, by offset and by time, as far as seeks have come to know them.

It starts empty, so opening a log costs nothing, and each seek adds the headers that it had to
read. Appends and retention change no header. A repair may, so a seek checks the file that it finds.
"""

import bisect
from collections.abc import Callable

from sortedcontainers import SortedDict

from kvlog_store.format.metadata import Header
from kvlog_store.threads import new_lock


class FileIndex:
    def __init__(self) -> None:
        self._lock = new_lock()
        self._starts: SortedDict[int, tuple[int, int]] = SortedDict()
        """By file number. Positions and the running maximum of timestamps rise with it."""

    def add(self, header: Header) -> None:
        with self._lock:
            self._starts[header.number] = header.position, header.newest_us

    def narrow(self, oldest: int, newest: int, passed: Callable[[int, int], bool]) -> range:
        """The files, from `oldest` to `newest`, that may be the last to start before a goal."""
        with self._lock:
            starts = self._starts
            numbers = starts.keys()
            del numbers[: starts.bisect_right(oldest)]
            known = starts.bisect_right(newest)
            at = bisect.bisect(starts.values(), False, 0, known, key=lambda s: not passed(*s))
            return range(
                numbers[at - 1] if at else oldest, numbers[at] if at < known else newest + 1
            )
