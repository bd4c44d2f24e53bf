"""What the processes that have a log open share: one small mapped file, never synced.

A *generation* lasts while any process has the log open for writing. One that finds itself alone
draws a new number and works out the words afresh. A power cut always ends a generation, so a file's
state that bears the present number can be believed without a scan.

A read-only opening believes the words only once it has seen that their generation is running. It
may find the file missing, or shorter as in older formats, and then works with a copy of it.

The file also tells a log from a later one of its name, since its inode is not used again while it
is mapped. All other files are found by path. So an opening calls `check` before it changes one, and
after it has read one.
"""

import array
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from kvlog_store.errors import LogNotFoundError, StoreError
from kvlog_store.folder import layout, presence, reserve
from kvlog_store.fs import disk, syscalls
from kvlog_store.fs.faults import is_fault, store_error
from kvlog_store.fs.futex import Futex
from kvlog_store.fs.locks import FileLock, inherited, is_byte_locked

GENERATION = 0
OPTION_CHANGES = 1  # odd during one, so that a death there hides nothing
REMOVALS = 2  # changes before and after each
RESTORES = 3  # how often a lane was found in an older state
COMMITS = 4  # changes once there is more to read, and can be waited for
SALT, RING_BYTES, ORIGIN, EPOCH, START, HEAD = range(5, 11)  # the journal's
SYNCED, RESYNCED, SHOWN = range(11, 14)  # one lock guards each, and the highest counts
WRITING, SYNCING, RESYNCING = range(14, 17)  # set until that has succeeded
TURNS, SYNCED_TURNS, RELEASED, GOAL, GOAL_UNTIL, TIMED_GOAL, STREAK = range(17, 24)  # see crowd.py
_PER_LANE = 24
_SYNCED, _RESYNCED = SYNCED, RESYNCED  # C variables, which cannot be imported
BUSY_SECONDS = 0.00025
"""A waiter looks again this long after an unsynced commit, so a rapid writer need not wake it."""
_WORD_BYTES = 8
_REPLACED = "was deleted or replaced"
_RESTORED = "was replaced by an older state"


class LogReplacedError(LogNotFoundError, StoreError):
    """The log that was opened is no longer there. For a writer, the store has failed."""


def live_bytes(lanes: int) -> int:
    return (_PER_LANE + 4 * lanes) * _WORD_BYTES


def filed_at(lanes: int) -> int:
    return _PER_LANE + lanes


def _random() -> int:
    return int.from_bytes(os.urandom(8)) // 4 + 1


def successor(lanes: int) -> bytes:
    """The file for a log that is about to get that many lanes. It starts amid an option change."""
    return array.array("Q", [0, 1]).tobytes().ljust(live_bytes(lanes), b"\0")


class Live:
    def __init__(self, log_folder: str, lanes: int, *, read_only: bool) -> None:
        self.lanes = lanes
        self.ends_at = _PER_LANE
        """For each lane, one more than the position of its next entry. With 0 it takes none."""
        self.filed_at = filed_at(lanes)
        """Twice the end of each lane's files, plus one unless they may be in disorder."""
        self.sizes_at = self.filed_at + lanes
        self.on_append: Callable[[int], None] | None = None
        """What to call with a lane in which this opening has confirmed messages."""
        self.reached = [0] * lanes
        """The furthest end that this opening has seen in each lane."""
        self.pid = os.getpid()
        self.folder, self.location = log_folder, os.path.dirname(log_folder)
        self.read_only = read_only
        self._futex: Futex | None = None
        self._commit = int.from_bytes(os.urandom(4))  # so that writers do not repeat each other
        self._busy_until = 0.0
        self._path = os.path.join(log_folder, layout.LIVE)
        self._size = live_bytes(lanes)
        self._fate: str | None = None
        self._held: FileLock | presence.Presence | None = None
        self._generation = self._restores = self._first_stamp = 0
        self._doubted: tuple[int, int] | None = None
        self._copy: bytearray | None = bytearray(self._size)
        self._is_written_through = False
        self._view(memoryview(self._copy))
        if read_only and not self._map_for_reading():
            self._held = FileLock(log_folder)  # only to keep its inode
            self._known_by = log_folder, disk.identity(self._held.fd)

    def _view(self, data: memoryview) -> None:
        self.words = self._readable = data.cast("Q")
        if not data.readonly:
            self._writable = self.words

    def hint(self, index: int, value: int) -> None:
        """`store`, where that costs nothing and cannot fail."""
        if not self._is_written_through:
            self.store(index, value)

    def word(self, index: int) -> int:
        """`words[index]`, at the speed of C."""
        return self._readable[index]

    def store(self, index: int, value: int) -> None:
        if self._is_written_through:  # where a store into the mapping could kill
            self._write(index, value)
        else:
            self._writable[index] = value

    def _write(self, index: int, value: int) -> None:
        data = array.array("Q", [value]).tobytes()
        with contextlib.suppress(FileNotFoundError), disk.opened(self._path, os.O_WRONLY) as fd:
            if disk.identity(fd) == self._known_by[1]:  # otherwise the next check fails
                reserve.drawing(
                    self.location, lambda: disk.write_all(fd, data, index * _WORD_BYTES)
                )

    def enter(self, begin: Callable[["Live"], None]) -> None:
        """Open it for writing, under the log's door. `begin` sets up a new generation's words."""
        reserve.prepare(self.location)
        alone = not presence.is_anyone_present(self.folder)
        alone = reserve.drawing(self.location, lambda: self._map_for_writing(alone))
        self._generation = _random() if alone else self.words[GENERATION]
        self._restores = self.words[RESTORES]
        self._held = presence.Presence(self.folder, self._generation)
        if alone:
            begin(self)
            self.store(GENERATION, self._generation)
            self.wake_all()
        self.end_option_change()

    def _map_for_writing(self, alone: bool) -> bool:
        """Whether the words must be set up."""
        with disk.opened(self._path, os.O_RDWR | os.O_CREAT) as fd:
            old = disk.pread(fd, self._size, 0)
            if alone := alone or len(old) < self._size or not any(old[:_WORD_BYTES]):
                changes = array.array("Q", [0, _random() * 2]).tobytes()
                disk.write_all(fd, changes.ljust(self._size, b"\0"), 0)
            self._known_by, self._copy = (self._path, disk.identity(fd)), None
            self._view(memoryview(disk.map_file(fd, self._size)))
            self._is_written_through = disk.copies_on_write(fd)
        return alone

    def _map_for_reading(self) -> bool:
        """False if the file is missing or short. The copy is then brought up to date."""
        with contextlib.suppress(FileNotFoundError), disk.opened(self._path) as fd:
            if self._held and not self.is_in_place():
                return False
            if disk.size(fd) >= self._size:
                identity = disk.identity(fd)
                self._view(disk.view_file(fd, self._size))
                self._known_by, self._copy = (self._path, identity), None
                return True
            if copy := self._copy:
                copy[:] = disk.pread(fd, self._size, 0).ljust(self._size, b"\0")
        return False

    def is_running(self) -> bool:
        """Whether the words can be believed."""
        if not self.read_only:
            return True
        if self._copy is not None and not self._map_for_reading():
            return False
        seen = self.words[GENERATION], self.words[HEAD]
        if seen[0] != self._generation and seen != self._doubted:
            self._generation, self._doubted = seen[0] * self.has_writers(seen[0]), seen
        return seen[0] == self._generation != 0

    def has_writers(self, generation: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return 0 < generation < 2**63 and bool(is_byte_locked(self._path, generation))
        return False

    def vouches_for(self, generation: int) -> bool:
        return self.is_running() and generation == self._generation

    def is_in_place(self) -> bool:
        return disk.is_at(*self._known_by)

    def check(self) -> None:
        """Raise unless the files under the log's path are still those that were opened."""
        if self._fate is None:
            try:
                if not self.is_in_place():
                    self._fate = _REPLACED
                elif self.read_only:
                    if self._copy is not None:
                        self._map_for_reading()
                elif self.words[GENERATION] != self._generation or (
                    self.words[RESTORES] != self._restores and any(self.reached)
                ):
                    self._fate = _RESTORED
                self._restores = self.words[RESTORES]
            except OSError as error:
                raise store_error(error, self.folder) from error
        if self._fate:
            raise LogReplacedError(
                f"the log in {self.folder} {self._fate} while it was open; "
                "close it, and open it again"
            )

    def retire(self) -> None:
        """The log has another `live` file. Wake those who wait on this one, so that they see it."""
        self._fate = _REPLACED
        if not self.read_only:
            self.store(GENERATION, _random())
            self.wake_all()

    def check_before_change(self) -> None:
        if os.getpid() != self.pid:
            raise inherited(self.folder)
        self.check()

    def is_replaced(self) -> bool:
        with contextlib.suppress(StoreError):
            self.check()
        return self._fate is not None

    def saw(self, lane: int, end: int) -> None:
        if end > self.reached[lane]:
            self.reached[lane] = end

    def restored(self, lane: int, end: int) -> None:
        """A lane has gone back. That stops the openings that may know its lost messages."""
        self.store(self.ends_at + lane, 0)
        self._restores = self.words[RESTORES] + 1
        self.store(RESTORES, self._restores)
        if end < self.reached[lane]:
            self._fate = _RESTORED

    def synced(self) -> int:
        return max(self.word(_SYNCED), self.word(_RESYNCED))

    def confirmed(self) -> int:
        return max(self.word(SHOWN), self.synced())

    def filed(self, lane: int) -> int | None:
        """The end of a lane's files, if that is known without a look at them."""
        word = self.word(self.filed_at + lane)
        return word // 2 if word % 2 and self.is_running() else None

    def stamp(self) -> int:
        """0 at first. It changes with whatever the words of one running generation do not tell."""
        now = self.words[GENERATION] if self.is_running() else hash(self.words.tobytes()) % 2**62
        self._first_stamp = self._first_stamp or now
        return 2**64 if self._fate else now ^ self._first_stamp

    def revision(self) -> int:
        return self.words[GENERATION] ^ self.words[REMOVALS] ^ self.words[RESTORES]

    def announce_removal(self) -> None:
        self.store(REMOVALS, _random())

    def end_option_change(self) -> None:
        """The caller holds the log's door."""
        if self.words[OPTION_CHANGES] % 2 and os.getpid() == self.pid:
            self.store(OPTION_CHANGES, self.words[OPTION_CHANGES] + 1)

    def can_be_woken(self) -> bool:
        return self._copy is None

    def futex(self) -> Futex:
        futex = self._futex = self._futex or Futex(self.words, COMMITS)
        return futex

    def wake_all(self) -> None:
        self._commit += 1
        try:
            self.store(COMMITS, self._commit)
        except (OSError, StoreError) as error:  # waiters also look by themselves, now and then
            if not is_fault(error):
                raise
        (self._futex or self.futex()).wake()

    def wake_readers(self) -> None:
        now = syscalls.seconds()
        if now >= self._busy_until:
            self._busy_until = now + BUSY_SECONDS / 2
            self.wake_all()

    def leave(self) -> None:
        if self._held:
            self._held.close()

    def close(self) -> None:
        self.leave()
        # The mapping goes with its last view; a thread that is still here sees a copy.
        self._is_written_through = False
        self._view(memoryview(bytearray(self.words)))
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
