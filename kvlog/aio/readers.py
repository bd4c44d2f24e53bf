"""Lets the core's lane threads call a reader that lives on an event loop.

Rules:

- A lane's thread hears of the end of each call, so a marker passes only what has returned.
- A call that is cut short, or cannot be made because the loop has ended, raises `ReaderGone`.
  That stops the subscription, and is not counted as an attempt at the message.
- No thread waits for a loop that will not answer.
"""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from kvlog.aio.threads import tell
from kvlog.runtime.log_handle import LogHandle
from kvlog_readers.callbacks import Call, Callback, ReaderGone, Round
from kvlog_readers.messages import Batch
from kvlog_readers.subscription import Coordinator
from kvlog_store.clock import steady
from kvlog_store.threads import Wakeup

LONGEST_SLICE = 0.002
"""How long kvlog keeps the loop before it lets other tasks run."""
_POLL_INTERVAL = 0.1


class _Visit:
    """Work that a lane's thread has given to the loop."""

    def __init__(
        self,
        reader: "LoopReader",
        work: Callable[[], Awaitable[None]],
        on_over: Callable[[BaseException | None], None],
    ) -> None:
        """`on_over` gets the work's error. It may be called again, and the first time counts."""
        self.reader = reader
        self.work = work
        self.on_over = on_over
        self.over = False
        self.task: asyncio.Task[None] | None = None
        self.error: BaseException | None = ReaderGone("the reader's task was cancelled")


_current: contextvars.ContextVar[_Visit | None] = contextvars.ContextVar(
    "kvlog_visit", default=None
)


def current_reader() -> "LoopReader | None":
    """The reader whose running callback is, or has started, the current task."""
    visit = _current.get()
    return visit.reader if visit and not visit.over else None


class LoopReader:
    def __init__(self, reader: object, log: LogHandle) -> None:
        self.log = log
        self._parts = parts = Callback.of(reader)
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._visits: set[_Visit] = set()
        self.leaving: Callable[[], bool] = bool
        """Whether it is too late for more messages. `update_state` is still called."""
        self.coordinator: Coordinator | None = None
        self.callback = Callback(
            reader,
            self._call,
            parts.batched,
            functools.partial(self._call_once, parts.update_state) if parts.update_state else None,
            self._call_each,
            executor=self,
        )

    def leave(self) -> None:
        """On the loop: cancel the running calls, and take no more messages."""
        self.leaving = lambda: True
        _cancel(self._visits.copy())

    # On a lane's thread.

    def start(self, calls: Sequence[Call]) -> None:
        self._send([_Visit(self, functools.partial(self._make, c), c.finish) for c in calls])

    def check(self) -> None:
        if self._visits and self._is_gone():
            visits = self._visits.copy()
            for visit in visits:
                self._end(visit, ReaderGone("the reader's event loop ended, or closing timed out"))
            tell(self._loop, _cancel, visits)

    def _call(self, given: object) -> None:
        self._call_once(self._give, given)

    def _call_once(self, call: Callable[..., object], *args: object) -> None:
        async def once() -> None:
            if inspect.isawaitable(result := call(*args)):
                await result

        if (error := self._visit(once)) is not None:
            raise error

    def _call_each(self, current: Round, messages: Batch[Any]) -> None:
        async def each() -> None:
            yield_at = steady() + LONGEST_SLICE
            for message in messages:
                current.message = message
                if steady() > yield_at:  # a callback need not ever suspend
                    await asyncio.sleep(0)
                    yield_at = steady() + LONGEST_SLICE
                if current.decode:
                    message.value  # noqa: B018 - a refusal is a failure, and spares the reader
                if (result := self._give(message)) is not None and inspect.isawaitable(result):
                    await result
                if current.interrupted:
                    return

        if (error := self._visit(each)) is not None:
            raise error

    def _visit(self, work: Callable[[], Awaitable[None]]) -> BaseException | None:
        errors: list[BaseException | None] = []
        wakeup = Wakeup()

        def on_over(error: BaseException | None) -> None:
            errors.append(error)
            wakeup.set()

        self._send([_Visit(self, work, on_over)])
        self.check()
        while not (errors or wakeup.wait(_POLL_INTERVAL)):
            self.check()
        return errors[0]

    def _send(self, visits: list[_Visit]) -> None:
        self._visits.update(visits)
        tell(self._loop, self._start, visits)

    def _end(self, visit: _Visit, error: BaseException | None) -> None:
        """On either thread."""
        visit.over = True
        visit.on_over(error)
        self._visits.discard(visit)

    def _is_gone(self) -> bool:
        if self._loop.is_closed():
            return True
        coordinator = self.coordinator
        # A subscription ends under a running call only when closing has given up on that call.
        return bool(
            coordinator
            and (coordinator.ended.is_set or (coordinator.stopping and not self._loop.is_running()))
        )

    # On the loop.

    def _give(self, given: object) -> object:
        if self.leaving():
            raise ReaderGone("the reader's task was cancelled")
        return self._parts.call(given)

    async def _make(self, call: Call) -> None:
        if (result := self._give(call.argument())) is not None and inspect.isawaitable(result):
            await result

    def _start(self, visits: list[_Visit]) -> None:
        for visit in visits:
            if not visit.over:
                visit.task = self._loop.create_task(
                    self._run(visit), name="kvlog-reader", context=self._context.copy()
                )
                visit.task.add_done_callback(functools.partial(self._on_done, visit))

    def _on_done(self, visit: _Visit, task: asyncio.Task[None]) -> None:
        visit.task = None  # its context leads back here, and a circle would keep the message
        self._end(visit, visit.error)

    async def _run(self, visit: _Visit) -> None:
        _current.set(visit)
        try:
            await visit.work()
        except asyncio.CancelledError as cause:
            if not self.leaving():  # the callback's own affair, such as awaiting a cancelled task
                visit.error = RuntimeError("the callback raised CancelledError")
                visit.error.__cause__ = cause
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            visit.error = error
        else:
            visit.error = None


def _cancel(visits: set[_Visit]) -> None:
    for visit in visits:
        if visit.task:
            visit.task.cancel()
