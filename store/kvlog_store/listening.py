"""A `Listener` for a log on which a thread cannot sleep by itself."""

from collections.abc import Callable

from kvlog_store.closing import Closable
from kvlog_store.threads import Wakeup


class WatchingListener:
    def __init__(
        self, watch: Callable[[Callable[[int], None], float], Closable], interval: float
    ) -> None:
        self._grown: set[int] = set()
        self._wakeup = Wakeup()
        self._watch = watch(self._on_append, interval)

    def _on_append(self, lane: int) -> None:
        self._grown.add(lane)
        self._wakeup.set()

    def wait(self, timeout: float) -> dict[int, int]:
        self._wakeup.wait(timeout)
        lanes = self._grown.copy()
        self._grown -= lanes
        return dict.fromkeys(lanes, -1)

    def wake(self) -> None:
        self._wakeup.set()

    def close(self) -> None:
        self._watch.close()
