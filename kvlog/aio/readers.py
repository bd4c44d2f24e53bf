"""Lets the core's lane threads call a reader that lives on an event loop.

Rules:

- A lane's thread waits for each call, so a marker passes only what has returned.
- A call that is cut short, or cannot be made because the loop has ended, raises `ReaderGone`.
  That stops the subscription, and is not counted as an attempt at the message.
- No thread waits for a loop that will not answer.
"""

import asyncio
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from kvlog.aio.threads import tell
from kvlog_readers.callbacks import Callback, ReaderGone
from kvlog_readers.messages import Batch
from kvlog_readers.subscription import Engine
from kvlog_store.clock import steady

LONGEST_TURN = 0.002
"""How long kvlog keeps the loop before it lets other tasks run."""
_POLL_INTERVAL = 0.1


class _Trip:
    """One visit of a lane's thread to the loop."""

    def __init__(self, reader: "LoopReader") -> None:
        self.reader = reader
        self.over = threading.Event()
        self.task: asyncio.Task[None] | None = None
        self.error: BaseException | None = ReaderGone("the reader's task was cancelled")


_trip: contextvars.ContextVar[_Trip | None] = contextvars.ContextVar("kvlog_trip", default=None)


def current_reader() -> "LoopReader | None":
    """The reader whose running callback is, or has started, the current task."""
    trip = _trip.get()
    return trip.reader if trip and not trip.over.is_set() else None


class LoopReader:
    def __init__(self, reader: object) -> None:
        self._parts = parts = Callback.of(reader)
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[None]] = set()
        self.leaving: Callable[[], bool] = bool
        """Whether it is too late for more messages. `update_state` is still called."""
        self.engine: Engine | None = None
        self.callback = Callback(
            reader,
            self._call,
            parts.batched,
            functools.partial(self._call_once, parts.update_state) if parts.update_state else None,
            self._call_each,
        )

    def leave(self) -> None:
        """On the loop: cancel the running calls, and take no more messages."""
        self.leaving = lambda: True
        for task in self._tasks:
            task.cancel()

    # On a lane's thread.

    def _call(self, given: object) -> None:
        self._call_once(self._give, given)

    def _call_once(self, call: Callable[..., object], *args: object) -> None:
        async def once() -> None:
            if inspect.isawaitable(result := call(*args)):
                await result

        if (error := self._visit(once)) is not None:
            raise error

    def _call_each(
        self, messages: Batch[Any], interrupted: Callable[[], bool]
    ) -> tuple[int, BaseException | None]:
        done = 0

        async def each() -> None:
            nonlocal done
            turn_ends = steady() + LONGEST_TURN
            for message in messages:
                if (result := self._give(message)) is not None and inspect.isawaitable(result):
                    await result
                done += 1
                if interrupted():
                    return
                if steady() > turn_ends:  # a callback need not ever suspend
                    await asyncio.sleep(0)
                    turn_ends = steady() + LONGEST_TURN

        error = self._visit(each)
        return done, error

    def _visit(self, work: Callable[[], Awaitable[None]]) -> BaseException | None:
        trip = _Trip(self)
        tell(self._loop, self._start, trip, work)
        while not self._is_gone():
            if trip.over.wait(_POLL_INTERVAL):
                return trip.error
        if trip.over.is_set():
            return trip.error
        trip.over.set()
        tell(self._loop, lambda: trip.task and trip.task.cancel())
        return ReaderGone("the reader's event loop ended, or closing timed out")

    def _is_gone(self) -> bool:
        if self._loop.is_closed():
            return True
        engine = self.engine
        # An engine ends under a running call only when closing has given up on that call.
        return bool(
            engine and (engine.ended.is_set() or (engine.stopping and not self._loop.is_running()))
        )

    # On the loop.

    def _give(self, given: object) -> object:
        if self.leaving():
            raise ReaderGone("the reader's task was cancelled")
        return self._parts.call(given)

    def _start(self, trip: _Trip, work: Callable[[], Awaitable[None]]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            trip.over.set()

        if not trip.over.is_set():
            trip.task = self._loop.create_task(
                self._run(trip, work), name="kvlog-reader", context=self._context.copy()
            )
            self._tasks.add(trip.task)
            trip.task.add_done_callback(end)

    async def _run(self, trip: _Trip, work: Callable[[], Awaitable[None]]) -> None:
        _trip.set(trip)
        try:
            await work()
        except asyncio.CancelledError as cause:
            if not self.leaving():  # the callback's own affair, such as awaiting a cancelled task
                trip.error = RuntimeError("the callback raised CancelledError")
                trip.error.__cause__ = cause
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            trip.error = error
        else:
            trip.error = None
