"""Ctrl-C and SIGTERM. Both raise `Stopped` in the main thread; a later one kills the process."""

import contextlib
import signal
from collections.abc import Callable, Iterator

import attrs

from kvlog_store.clock import steady

GRACE_SECONDS = 1.0


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.signal = number


@attrs.define
class _State:
    deferring: bool = False
    pending: int | None = None
    first_at: float | None = None
    action: Callable[[], object] | None = None


_state = _State()


@contextlib.contextmanager
def on_signals() -> Iterator[None]:
    global _state
    _state = _State()
    with contextlib.ExitStack() as restoring:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # as it is in a script's background job
                restoring.callback(signal.signal, number, signal.signal(number, _on_signal))
        yield


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold a signal back until `check`, the block's end, or the end of the grace."""
    _state.deferring = True
    try:
        yield
        check()
    finally:
        _state.deferring = False
        _take_pending()


def instead(action: Callable[[], object]) -> None:
    """From now on the first signal calls this, and raises nothing."""
    _state.action = action


def check(*_: object) -> None:
    if number := _take_pending():
        raise Stopped(number)


def _take_pending() -> int | None:
    if number := _state.pending:
        _state.pending = None
        signal.setitimer(signal.ITIMER_REAL, 0)
    return number


def _on_signal(number: int, _: object) -> None:
    if _state.first_at is not None:
        # Wrappers such as timeout(1) send one signal twice, which is not impatience.
        if steady() - _state.first_at > GRACE_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        return
    _state.first_at = steady()
    if _state.action:
        _state.action()
        return
    if not _state.deferring:
        raise Stopped(number)
    _state.pending = number
    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS)
