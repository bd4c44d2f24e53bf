"""Reads the journal for a lane's recovery, without a lock."""

import bisect
import operator
import os

from kvlog_store.errors import CorruptionError
from kvlog_store.folder import layout
from kvlog_store.folder.live import GENERATION, Live
from kvlog_store.format import journal
from kvlog_store.format.frames import Frame
from kvlog_store.format.journal import Contents
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk

SALT, END, SYNCED, FILLED, SYNC_STATE = range(5)
"""The journal's words in `live`. The salt is 0 until a generation starts a round of its own."""
MAX_JOURNAL_BYTES = 16 * 1024 * 1024
DAMAGED = "the journal is damaged"
_position_of = operator.attrgetter("position")


def journal_path(log_folder: str) -> str:
    return os.path.join(log_folder, layout.JOURNAL)


def read_journal(path: str) -> Contents:
    """Beside a writer, an entry can seem bad. So damage must show twice at one place."""
    before = None
    while True:
        data = disk.read_or_none(path, 2 * MAX_JOURNAL_BYTES) or b""
        contents = journal.decode(data)
        seen = data[: journal.HEADER_BYTES], contents.damaged_at
        if contents.damaged_at is None or seen == before:
            return contents
        before = seen


def damage_in(contents: Contents, path: str) -> CorruptionError | None:
    at = contents.damaged_at
    return None if at is None else CorruptionError(DAMAGED, path, at // PAGE_BYTES)


def continuing(frames: list[Frame], end: int, path: str, *, sealed: bool = False) -> list[Frame]:
    """Those of a lane's journaled frames that it lacks, if it ends at `end` in the file `path`."""
    lacking = frames[bisect.bisect_left(frames, end, key=_position_of) :]
    for frame in lacking:
        if sealed or frame.position != end:
            raise CorruptionError(
                f"position {end} is missing, and the journal goes on after it", path
            )
        end = frame.end
    return lacking


class JournalReader:
    def __init__(self, log_folder: str, live: Live) -> None:
        self.path = journal_path(log_folder)
        self._live = live
        self._inherited: tuple[int, Contents] | None = None

    def contents(self) -> Contents:
        """Raises `CorruptionError`. What an earlier generation has left is read only once."""
        generation, kept = self._live.words[GENERATION], self._inherited
        if self._has_started():
            contents = read_journal(self.path)
        elif kept and kept[0] == generation:
            contents = kept[1]
        else:
            contents = read_journal(self.path)
            self._inherited = generation, contents
        if error := damage_in(contents, self.path):
            raise error
        return contents

    def frames(self, lane: int, *, inherited: bool = True) -> list[Frame]:
        """With `inherited`, only those of an earlier generation are wanted."""
        if inherited and self._has_started():
            return []
        return self.contents().frames.get(lane, [])

    def forget(self) -> None:
        self._inherited = None

    def _has_started(self) -> bool:
        live = self._live
        return live.vouches_for(live.words[GENERATION]) and bool(live.words[live.journal_at + SALT])
