"""What the processes that have a log open share: one small mapped file, never synced.

A *generation* lasts while any process has the log open for writing. Each holds a shared lock on the
log's folder, and one that finds itself alone draws a new number. A power cut always ends a
generation, so a file's state that bears the present number can be believed without a scan.

The other words are hints: a count of option changes, which is odd during one so that a death there
hides nothing, and each lane's end and size.
"""

import array
import contextlib
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterator

from kvlog_store.clock import steady
from kvlog_store.errors import ConfigError
from kvlog_store.folder import layout
from kvlog_store.fs import disk
from kvlog_store.fs.locks import FileLock, locked

GENERATION, OPTION_CHANGES, ENDS = 0, 1, 2
_WORD_BYTES = 8
_SHORTEST_PAUSE = 0.0005


def live_bytes(lanes: int) -> int:
    return (ENDS + 2 * lanes) * _WORD_BYTES


@contextlib.contextmanager
def alone_with(log_folder: str, timeout: float) -> Iterator[None]:
    """Make sure that nobody has a log open for writing, and keep it so."""
    with (
        locked(os.path.dirname(log_folder), timeout),
        contextlib.closing(FileLock(log_folder)) as presence,
    ):
        if not presence.try_lock():
            raise ConfigError(f"the log in {log_folder} is open elsewhere; close it there first")
        yield


class Live:
    """Made under the location's lock, so that nobody comes or probes in the meantime."""

    def __init__(self, log_folder: str, lanes: int, *, read_only: bool) -> None:
        self.lanes = lanes
        self.sizes_at = ENDS + lanes
        self.watchers: list[Watcher] = []
        self._ended_generation = 0
        path = os.path.join(log_folder, layout.LIVE)
        size = live_bytes(lanes)
        self.words = memoryview(bytearray(size)).cast("Q")
        self._presence = FileLock(log_folder)
        try:
            self.alone = self._presence.try_lock()
            if read_only:
                self._presence.close()
                with contextlib.suppress(FileNotFoundError), disk.opened(path) as fd:
                    if disk.size(fd) >= size:
                        mapped = mmap.mmap(fd, size, access=mmap.ACCESS_READ)
                        self.words = memoryview(mapped).cast("Q")
                self._ended_generation = self.words[GENERATION] if self.alone else 0
                return
            with disk.opened(path, os.O_RDWR | os.O_CREAT) as fd:
                if self.alone or disk.size(fd) < size:
                    generation = array.array(
                        "Q", [int.from_bytes(os.urandom(8)) // 2 + 1]
                    ).tobytes()
                    disk.write_all(fd, generation.ljust(size, b"\0"), 0)
                self.words = memoryview(disk.map_file(fd, size)).cast("Q")
            self.end_option_change()
            self._presence.lock(0, fcntl.LOCK_SH)
        except BaseException:
            self._presence.close()
            raise

    def vouches_for(self, generation: int) -> bool:
        return generation == self.words[GENERATION] and generation not in (
            0,
            self._ended_generation,
        )

    def end_option_change(self) -> None:
        """The caller holds the location's lock."""
        self.words[OPTION_CHANGES] += self.words[OPTION_CHANGES] % 2

    def ends(self) -> list[int]:
        return self.words[ENDS : self.sizes_at].tolist()

    def announce(self, lane: int, end: int) -> None:
        self.words[ENDS + lane] = end
        for watcher in self.watchers:
            watcher.notice(lane, end)

    def close(self) -> None:
        self._presence.close()
        # The mapping goes with its last view; a thread that is still here sees a copy.
        self.words = memoryview(bytearray(self.words)).cast("Q")


class Watcher:
    """One thread that polls all lanes' ends, so that their own threads can sleep."""

    def __init__(self, live: Live, wake: Callable[[int], None], interval: float) -> None:
        self._live = live
        self._wake = wake
        self._interval = interval
        self._seen = live.ends()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="kvlog-watcher", daemon=True)
        self._thread.start()
        live.watchers.append(self)

    def notice(self, lane: int, end: int) -> None:
        self._seen[lane] = end
        self._wake(lane)

    def _poll(self) -> None:
        pause = _SHORTEST_PAUSE
        active_at = steady()
        while not self._closed.wait(pause):
            ends = self._live.ends()
            if ends != self._seen:
                active_at = steady()
                for lane, end in enumerate(ends):
                    if end != self._seen[lane]:
                        self.notice(lane, end)
            # A busy log is polled often, and a quiet one ever less so.
            pause = min(self._interval, max(_SHORTEST_PAUSE, (steady() - active_at) / 8))

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._live.watchers.remove(self)
        self._thread.join()
