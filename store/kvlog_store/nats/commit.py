"""Stores the lanes of one commit side by side.

Rules:

- `decide` runs in the caller's thread, and reads through the loop. So it runs between two calls of
  the loop, and the other lanes go on meanwhile.
- A lane that has its turn never waits for another lane's. Two writers may get their turns in
  opposite orders, and would then hold each other up.
- No task waits for the caller. If an interrupt takes the caller away, each ends by itself.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from kvlog_store.errors import KvlogError, UnexpectedEndError
from kvlog_store.format.frames import Frame
from kvlog_store.nats.loop import LoopThread
from kvlog_store.nats.writer import new_token
from kvlog_store.protocol import AppendRequest, AppendResult


class Lanes(Protocol):
    """What a commit needs of its log. A token names a turn, and is empty for a plain write."""

    lane_tasks: set[asyncio.Task[None]]
    """Of all the log's commits."""

    def begin_commit(self) -> None: ...

    async def take_turn(self, lane: int, token: str, *, announce: bool) -> int: ...

    async def end_turn(self, lane: int, token: str) -> None: ...

    async def write_lane(self, request: AppendRequest, offsets: list[int], token: str) -> None: ...


class _Part:
    """One request, and how far it has come."""

    def __init__(self, request: AppendRequest) -> None:
        self.request = request
        self.result = AppendResult([])
        self.token = new_token() if request.decide else ""
        self.end = 0
        """The lane's, in this writer's turn."""
        self.frames: Sequence[Frame] = ()
        """What `decide` has chosen for that end."""
        self.done = False

    def decide(self) -> None:
        assert self.request.decide is not None
        try:
            self.frames = self.request.decide(self.end, len(self.result.offsets))
        except KvlogError as error:
            self.frames, self.result.error = (), error


class Commit:
    def __init__(self, thread: LoopThread, lanes: Lanes, requests: Sequence[AppendRequest]) -> None:
        self._thread = thread
        self._lanes = lanes
        self._parts = list(map(_Part, requests))
        self._in_turn: list[_Part] = []
        """They wait for the caller to decide."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._unexpected: BaseException | None = None

    def store(self) -> list[AppendResult]:
        try:
            self._run_to_end()
        except KvlogError as error:
            for part in self._parts:
                part.result.error = part.result.error or (None if part.done else error)
        finally:
            if any(part.request.decide and not part.done for part in self._parts):
                with contextlib.suppress(KvlogError):
                    self._thread.run(self._abandon())
        return [part.result for part in self._parts]

    def _run_to_end(self) -> None:
        in_turn = self._thread.run(self._begin())
        while in_turn:
            for part in in_turn:
                part.decide()
            in_turn = self._thread.run(self._go_on(in_turn))

    async def _begin(self) -> list[_Part]:
        earlier = set(self._lanes.lane_tasks)
        self._lanes.begin_commit()
        for part in self._parts:
            if part.request.decide:
                self._start(part, functools.partial(self._take_turn, announce=False))
            else:
                self._start(part, functools.partial(self._write, earlier=earlier))
        return await self._next_in_turn()

    async def _go_on(self, decided: list[_Part]) -> list[_Part]:
        for part in decided:
            self._start(part, self._write_decided)
        return await self._next_in_turn()

    async def _next_in_turn(self) -> list[_Part]:
        """Empty once every lane is done."""
        try:
            while self._tasks and not (self._in_turn or self._unexpected):
                self._changed.clear()
                await self._changed.wait()
            if self._unexpected:
                raise self._unexpected
        except BaseException:
            self._cancel()
            raise
        in_turn, self._in_turn = self._in_turn, []
        return in_turn

    async def _abandon(self) -> None:
        self._cancel()
        for part in self._parts:
            await self._lanes.end_turn(part.request.lane, part.token)

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, part: _Part, step: Callable[[_Part], Awaitable[None]]) -> None:
        task = self._thread.spawn(self._run_step(part, step))
        self._tasks.add(task)
        self._lanes.lane_tasks.add(task)
        task.add_done_callback(self._note_end)

    async def _run_step(self, part: _Part, step: Callable[[_Part], Awaitable[None]]) -> None:
        try:
            await step(part)
        except KvlogError as error:
            part.result.error = error
            await self._finish(part)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._lanes.lane_tasks.discard(task)
        # A lane that the loop's end has cancelled must not pass for stored.
        failure = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._unexpected = self._unexpected or failure
        if self._in_turn or self._unexpected or not self._tasks:
            self._changed.set()

    async def _write(self, part: _Part, earlier: set[asyncio.Task[None]]) -> None:
        if earlier and not part.request.frames:
            # An interrupted commit may not have noticed yet, or not have reached this lane.
            await asyncio.wait(earlier)
        await self._lanes.write_lane(part.request, part.result.offsets, part.token)
        part.done = True

    async def _take_turn(self, part: _Part, *, announce: bool) -> None:
        part.end = await self._lanes.take_turn(part.request.lane, part.token, announce=announce)
        self._in_turn.append(part)

    async def _write_decided(self, part: _Part) -> None:
        try:
            if part.frames:
                request = AppendRequest(part.request.lane, part.frames, part.end)
                await self._lanes.write_lane(request, part.result.offsets, part.token)
        except UnexpectedEndError:
            await self._take_turn(part, announce=True)
        else:
            await self._finish(part)

    async def _finish(self, part: _Part) -> None:
        part.done = True
        await self._lanes.end_turn(part.request.lane, part.token)
