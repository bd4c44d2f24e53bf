"""Keeps a request to stop from cutting short an exit that is already under way.

A server may be stopped just as it replaces a worker. The worker's SIGTERM or SIGHUP would then end
it while it stores its buffers. Ctrl-C and SIGKILL still do.
"""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Have SIGTERM and SIGHUP take effect only after the block."""
    with contextlib.ExitStack() as restoring:
        with contextlib.suppress(ValueError):  # only the main thread can set handlers
            restoring.enter_context(_deferred(signal.SIGTERM))
            restoring.enter_context(_deferred(signal.SIGHUP))
        yield


@contextlib.contextmanager
def _deferred(number: int) -> Iterator[None]:
    if signal.getsignal(number) is None:  # the host's own, which Python could not put back
        yield
        return
    received: list[int] = []
    handler = signal.signal(number, lambda *_: received.append(number))
    try:
        yield
    finally:
        signal.signal(number, handler)
        if received:
            signal.raise_signal(number)
