"""A small vocabulary for tests of kvlog.aio."""

import asyncio
import functools
import threading

from tests.support.stores import store_of


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **named):
        asyncio.run(test(*args, **named))

    return run


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def replayed(log):
    return [message.content async for message in log.read()]


def new_threads():
    """Returns a function that lists the threads which have started since, and still run."""
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


class Gate:
    """Within its `with` block, a log's appends are counted, and wait until it is opened."""

    def __init__(self, log, error=None):
        self._store = store_of(log)
        self._error = error
        self._opened = threading.Event()
        self.open = self._opened.set
        self.appends = 0

    def __enter__(self):
        write = self._store.write

        def gated(*args):
            self.appends += 1
            self._opened.wait()
            if self._error:
                raise self._error
            return write(*args)

        self._store.write = gated
        return self

    def __exit__(self, *exc_info):
        del self._store.write
        self.open()
