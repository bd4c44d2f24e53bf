"""Makes a subscription's or a drain's calls on an event loop, each in a task of its own.

Rules:

- A call that is cut short, or cannot be made because the loop has ended, gets `ReaderGone`. That
  stops the subscription, and is not counted as an attempt at the message.
- No thread waits for a loop that will not answer.
"""

import asyncio
import contextvars
import functools
import inspect
import traceback
import types
from collections.abc import Callable, Iterable, Iterator

import attrs

from kvlog.aio.threads import tell
from kvlog.runtime.log_handle import LogHandle
from kvlog_readers.callbacks import Callback, ReaderGone
from kvlog_readers.calls import Call, Run
from kvlog_store.clock import steady

LONGEST_SLICE = 0.002
"""How long kvlog keeps the loop before it lets other tasks run."""

_current = contextvars.ContextVar[tuple["LoopReaders", Call]]("kvlog_call")


def current_readers() -> "LoopReaders | None":
    """Those whose running callback is, or has started, the current task."""
    readers, call = _current.get((None, None))
    return readers if readers and call in readers.tasks else None


class LoopReaders:
    """The readers of one registration. They run on its loop, and in its context."""

    def __init__(self, readers: Iterable[object], log: LogHandle) -> None:
        self.log = log
        self.callbacks = [attrs.evolve(Callback.of(reader), executor=self) for reader in readers]
        self.tasks: dict[Call, asyncio.Task[None] | None] = {}
        self.leaving: Callable[[], bool] = bool
        """Whether it is too late for more messages. `update_state` is still called."""
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()

    def leave(self) -> None:
        """On the loop: cancel the running calls, and take no more messages."""
        self.leaving = lambda: True
        _cancel(self.tasks.copy().values())

    # From any thread.

    def start(self, call: Call, finish: Callable[[Call], None]) -> None:
        self.tasks[call], self._finish = None, finish
        if asyncio._get_running_loop() is self._loop:  # noqa: SLF001 - documented
            self._start(call)
        else:
            tell(self._loop, self._start, call)

    def check(self, *, stopping: bool, abandoned: bool) -> None:
        if self._loop.is_closed() or (stopping and not self._loop.is_running()):
            for call, task in self.tasks.copy().items():
                tell(self._loop, _cancel, [task])
                self._end(call, ReaderGone("the reader's event loop has ended"))
        elif abandoned and not self.leaving():
            tell(self._loop, self.leave)

    def _end(self, call: Call, error: BaseException | None) -> None:
        """Only the first time counts."""
        if self.tasks.pop(call, self) is not self:
            call.error = error or call.error
            self._finish(call)

    def stack(self, call: Call) -> str:
        task = self.tasks.get(call)
        frames = _frames(task.get_coro()) if task else ()
        return "".join(traceback.StackSummary.extract((f, f.f_lineno) for f in frames).format())

    # On the loop.

    def _start(self, call: Call) -> None:
        if call in self.tasks:
            context = self._context.copy()
            task = self._loop.create_task(self._run(call), name="kvlog-reader", context=context)
            self.tasks[call] = task
            task.add_done_callback(functools.partial(self._on_done, call))

    def _on_done(self, call: Call, task: asyncio.Task[None]) -> None:
        cut_short = task.cancelled() or task.exception() is not None
        self._end(call, ReaderGone("the reader's task was cancelled") if cut_short else None)

    async def _run(self, call: Call) -> None:
        _current.set((self, call))
        steps = call.steps()
        if isinstance(call, Run) and call.is_simple():
            steps = iter([(call.callbacks[0], functools.partial(self._give_each, call))])
        yield_at = steady() + LONGEST_SLICE
        for callback, step in steps:
            try:
                if steady() > yield_at:  # a callback need not ever suspend
                    await asyncio.sleep(0)
                    yield_at = steady() + LONGEST_SLICE
                if isinstance(call, Run) and self.leaving():
                    raise asyncio.CancelledError
                if isinstance(other := callback.executor, LoopReaders) and other is not self:
                    await other.visit(step, (self, call))
                elif (result := step()) is not None and inspect.isawaitable(result):
                    await result
            except asyncio.CancelledError as cause:
                if self.leaving():
                    raise
                # It is the callback's own affair, such as awaiting a cancelled task.
                call.error = RuntimeError("the callback raised CancelledError")
                call.error.__cause__ = cause
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                call.error = error

    async def _give_each(self, run: Run) -> None:
        """`run.steps` for the usual case, at a third of the cost."""
        read, yield_at = run.callbacks[0].call, steady() + LONGEST_SLICE
        for message in run.own_copy(run.messages):
            run.message = message
            if steady() > yield_at:
                await asyncio.sleep(0)
                yield_at = steady() + LONGEST_SLICE
            if (result := read(message)) is not None and inspect.isawaitable(result):
                await result
            if run.interrupted or self.leaving():
                return

    async def visit(self, step: Callable[[], object], caller: tuple["LoopReaders", Call]) -> None:
        """Make a step of a call that another registration of the same marker leads."""

        async def make() -> BaseException | None:
            _current.set(caller)
            try:
                if inspect.isawaitable(result := step()):
                    await result
            except SystemExit as error:  # which would end the loop
                return error
            return None

        job = self._context.copy().run(asyncio.run_coroutine_threadsafe, make(), self._loop)
        if error := await asyncio.wrap_future(job):
            raise error


def _cancel(tasks: Iterable[asyncio.Task[None] | None]) -> None:
    for task in filter(None, tasks):
        task.cancel()


def _frames(awaited: object) -> Iterator[types.FrameType]:
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None)
