"""What the processes that have a log open share: one small mapped file, never synced.

A *generation* lasts while any process has the log open for writing, and one that finds itself alone
draws a new number. A power cut always ends a generation, so a file's state that bears the present
number can be believed without a scan.

The other words are hints: a count of option changes, which is odd during one so that a death there
hides nothing, each lane's end and size, a word that changes before each removal, one that changes
after commits and can be waited for, and the journal's state. Readers see a lane only up to the
highest of its end here, its journaled end and its file's synced mark.

A read-only opening may find the file missing, or cut off after the sizes as in format 1. It then
works with a copy of what there is, until a writer has made the file whole.

The file also tells a log from a later one of its name, since its inode is not used again while it
is mapped. All other files are found by path. So an opening calls `check` before it changes one, and
after it has read one. Within a generation a lane's end never goes back, unless files were restored.
"""

import array
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from kvlog_store.clock import steady
from kvlog_store.errors import LogNotFoundError, StoreError
from kvlog_store.folder import layout, presence, reserve
from kvlog_store.fs import disk
from kvlog_store.fs.faults import store_error
from kvlog_store.fs.futex import Futex
from kvlog_store.fs.locks import ByteLock, FileLock, inherited

GENERATION, OPTION_CHANGES, ENDS = 0, 1, 2
_REMOVALS, _COMMITS, _JOURNAL = 0, 1, 2  # after the sizes
JOURNAL_WORDS = 5
BUSY_SECONDS = 0.00025
"""A waiter looks again this long after a commit, so a rapid writer need not wake it."""
_WORD_BYTES = 8
_REPLACED = "was deleted or replaced"
_RESTORED = "was replaced by an older state"


class LogReplacedError(LogNotFoundError, StoreError):
    """The log that was opened is no longer there. For a writer, the store has failed."""


def live_bytes(lanes: int) -> int:
    return (ENDS + _JOURNAL + JOURNAL_WORDS + 4 * lanes) * _WORD_BYTES


def _new_generation() -> int:
    return int.from_bytes(os.urandom(8)) // 2 + 1


def successor(lanes: int) -> bytes:
    """The file for a log that is about to get that many lanes. It starts amid an option change."""
    return array.array("Q", [_new_generation(), 1]).tobytes().ljust(live_bytes(lanes), b"\0")


class _WrittenWords:
    """The words, for changing them where a store into the mapping could kill."""

    def __init__(self, live: "Live", path: str, identity: disk.Identity) -> None:
        self._words, self._location = live.words, live.location
        self._path, self._identity = path, identity

    def __getitem__(self, index: int) -> int:
        return self._words[index]

    def __setitem__(self, index: int, value: int) -> None:
        data = array.array("Q", [value]).tobytes()
        with contextlib.suppress(FileNotFoundError), disk.opened(self._path, os.O_WRONLY) as fd:
            if disk.identity(fd) == self._identity:  # otherwise the next check fails
                reserve.drawing(
                    self._location, lambda: disk.write_all(fd, data, index * _WORD_BYTES)
                )


class Live:
    """Made under the location's lock, so that nobody comes or probes in the meantime."""

    def __init__(self, log_folder: str, lanes: int, *, read_only: bool) -> None:
        self.lanes = lanes
        self.sizes_at = ENDS + lanes
        self.sizes = slice(self.sizes_at, self.sizes_at + lanes)
        self._removals_at = self.sizes.stop + _REMOVALS
        self.commits_at = self.sizes.stop + _COMMITS
        self.journal_at = self.sizes.stop + _JOURNAL
        self.journaled_at = self.journal_at + JOURNAL_WORDS
        """For each lane, the end of its frames in synced entries of the journal."""
        self.entered_at = self.journaled_at + lanes
        """The same for all entries of the journal's present round, synced or not."""
        self.on_append: Callable[[int, int], None] | None = None
        """What to call with a lane that this opening has appended to, and its end."""
        self._futex: Futex | None = None
        self._commit = int.from_bytes(os.urandom(4))  # so that writers do not repeat each other
        self._busy_until = 0.0
        self.reached = [0] * lanes
        """The furthest end that this opening has seen in each lane."""
        self.pid = os.getpid()
        self.location = os.path.dirname(log_folder)
        self._folder = log_folder
        self._path = os.path.join(log_folder, layout.LIVE)
        self._size = live_bytes(lanes)
        self._read_only = read_only
        self._fate: str | None = None
        self._lock: FileLock | ByteLock | None = None
        self._copy: bytearray | None = None
        self.words = memoryview(bytearray(self._size)).cast("Q")
        self.hints: memoryview | _WrittenWords = self.words
        """The same words, for changing them."""
        self.alone = not presence.is_anyone_present(log_folder)
        if not read_only:
            reserve.prepare(self.location)
            reserve.drawing(self.location, self._map_for_writing)
            self._lock = presence.enter(log_folder)
        elif not self._map_for_reading():
            self._lock = FileLock(log_folder)  # only to keep its inode
            self._known_by = log_folder, disk.identity(self._lock.fd)
            self._copy = bytearray(self._size)
            self.words = memoryview(self._copy).cast("Q")
            self._map_for_reading()
        self._generation = self.words[GENERATION]
        self._generations = {self._generation}  # those that this opening can go on in
        self._ended_generation = self._generation if read_only and self.alone else 0

    def _map_for_writing(self) -> None:
        with disk.opened(self._path, os.O_RDWR | os.O_CREAT) as fd:
            changes = disk.pread(fd, _WORD_BYTES, OPTION_CHANGES * _WORD_BYTES)
            if int.from_bytes(changes, sys.byteorder) % 2:
                disk.sync_folder(self._folder)  # whoever changed them may have died before this
            if self.alone or disk.size(fd) < self._size:
                generation = array.array("Q", [_new_generation()]).tobytes()
                disk.write_all(fd, generation.ljust(self._size, b"\0"), 0)
            self._known_by = self._path, disk.identity(fd)
            self.words = self.hints = memoryview(disk.map_file(fd, self._size)).cast("Q")
            if disk.copies_on_write(fd):
                self.hints = _WrittenWords(self, *self._known_by)
        self.end_option_change()

    def _map_for_reading(self) -> bool:
        """False if the file is missing or short. The copy is then brought up to date."""
        with contextlib.suppress(FileNotFoundError), disk.opened(self._path) as fd:
            if self._lock and not disk.is_at(*self._known_by):
                return False
            if disk.size(fd) >= self._size:
                words, identity = disk.view_file(fd, self._size).cast("Q"), disk.identity(fd)
                self.words, self._known_by, self._copy = words, (self._path, identity), None
                return True
            if copy := self._copy:
                copy[:] = disk.pread(fd, self._size, 0).ljust(self._size, b"\0")
        return False

    def check(self) -> None:
        """Raise unless the files under the log's path are still those that were opened."""
        if self._fate is None:
            try:
                if not disk.is_at(*self._known_by):
                    self._fate = _REPLACED
                elif self._read_only:
                    if self._copy is not None:
                        self._map_for_reading()
                elif (generation := self.words[GENERATION]) not in self._generations:
                    self._fate = _RESTORED if any(self.reached) else None
                    self._generations.add(generation)
            except OSError as error:
                raise store_error(error, self._folder) from error
        if self._fate:
            raise LogReplacedError(
                f"the log in {self._folder} {self._fate} while it was open; "
                "close it, and open it again"
            )

    def retire(self) -> None:
        """The log has another `live` file. Wake those who wait on this one, so that they see it."""
        self._fate = _REPLACED
        if not self._read_only:
            self.hints[GENERATION] = _new_generation()
            self.wake_all()

    def check_before_change(self) -> None:
        if os.getpid() != self.pid:
            raise inherited(self._folder)
        self.check()

    def is_replaced(self) -> bool:
        with contextlib.suppress(StoreError):
            self.check()
        return self._fate is not None

    def saw(self, lane: int, end: int) -> None:
        if end > self.reached[lane]:
            self.reached[lane] = end

    def end_known(self, lane: int) -> int:
        """What the lane's end is at least, unless its files were restored."""
        return max(self.reached[lane], self.confirmed(lane))

    def confirmed(self, lane: int) -> int:
        if self._copy is not None:
            self._map_for_reading()
        return max(self.words[ENDS + lane], self.words[self.journaled_at + lane])

    def journaled(self, lane: int) -> int:
        return self.words[self.journaled_at + lane]

    def check_end(self, lane: int, end: int) -> None:
        """Deal with a lane that has gone back. The caller holds the lane's lock.

        An opening that knew the lost messages cannot go on. Any other starts a generation, which
        stops those, and has every lane recovered and its markers moved back before it is used.
        """
        if end < self.reached[lane]:
            self._fate = _RESTORED
        elif end < self.confirmed(lane):
            self._generations.add(generation := _new_generation())
            self.hints[GENERATION] = generation
            for index in (*range(ENDS, self.sizes_at), *range(self.journal_at, len(self.words))):
                self.hints[index] = 0
        self.check()
        self.reached[lane] = end

    def vouches_for(self, generation: int) -> bool:
        if self._copy is not None:
            self._map_for_reading()
        return generation == self.words[GENERATION] and generation not in (
            0,
            self._ended_generation,
        )

    def revision(self) -> int:
        return self.words[GENERATION] ^ self.words[self._removals_at]

    def announce_removal(self) -> None:
        """A random number and not a count, since each lane's writer has only that lane's lock."""
        self.hints[self._removals_at] = _new_generation()

    def end_option_change(self) -> None:
        """The caller holds the location's lock."""
        if self.words[OPTION_CHANGES] % 2 and os.getpid() == self.pid:
            self.hints[OPTION_CHANGES] += 1

    def ends(self) -> list[int]:
        """Each lane's end, as a hint. All change with the generation, and when the log goes."""
        words = self.words
        journaled = words[self.journaled_at : self.entered_at]
        ends = list(map(max, words[ENDS : self.sizes_at], journaled))
        if words[GENERATION] == self._generation and not self._fate:
            return ends
        shift = 2**64 if self._fate else words[GENERATION]
        return [end + shift for end in ends]

    def announce(self, lane: int, end: int) -> None:
        """Let readers see a lane up to `end`. The caller holds its lock."""
        self.hints[ENDS + lane] = self.reached[lane] = end
        if on_append := self.on_append:
            on_append(lane, end)

    def can_be_woken(self) -> bool:
        return self._copy is None

    def futex(self) -> Futex:
        """That of the word at `commits_at`."""
        futex = self._futex = self._futex or Futex(self.words, self.commits_at)
        return futex

    def wake_all(self) -> None:
        self._commit += 1
        try:  # noqa: SIM105 - `suppress` would double the cost
            self.hints[self.commits_at] = self._commit
        except (OSError, StoreError):  # waiters also look by themselves, now and then
            pass
        (self._futex or self.futex()).wake()

    def wake_readers(self) -> None:
        now = steady()
        busy, self._busy_until = now < self._busy_until, now + BUSY_SECONDS / 2
        if not busy:
            self.wake_all()

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        # The mapping goes with its last view; a thread that is still here sees a copy.
        self.words = self.hints = memoryview(bytearray(self.words)).cast("Q")
        self._futex = self._copy = None


class _WithLive(Protocol):
    @property
    def live(self) -> Live: ...


class _OfALog(_WithLive, Protocol):
    path: str

    def renew(self, stale: Live) -> bool:
        """Go on with a provisional log that has got another `live` file. False if it is not one."""


_L = TypeVar("_L", bound=_WithLive)
_S = TypeVar("_S", bound=_OfALog)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def checked(method: Callable[Concatenate[_S, _P], _R]) -> Callable[Concatenate[_S, _P], _R]:
    """Let no result or error come from the files of another log, and translate `OSError`."""

    @functools.wraps(method)
    def wrapper(self: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        live = self.live
        try:
            result = method(self, *args, **kwargs)
            live.check()
        except Exception as error:
            if live.is_replaced():
                if self.renew(live):
                    return wrapper(self, *args, **kwargs)
                live.check()
            if isinstance(error, OSError):
                raise store_error(error, self.path) from error
            raise
        return result

    return wrapper


def way_out(method: Callable[Concatenate[_L, _P], _R]) -> Callable[Concatenate[_L, _P], _R]:
    """On a full disk, call the method again with the location's reserve."""

    @functools.wraps(method)
    def wrapper(self: _L, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return reserve.drawing(self.live.location, lambda: method(self, *args, **kwargs))

    return wrapper
