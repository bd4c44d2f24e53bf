"""The thread that runs a store's event loop, since nats-py needs one.

Rules:

- A call never waits on a loop that cannot answer: one that has ended, a parent's, or its own.
- Callers wait with `threads.Flag` only. `concurrent.futures` is not safe beside signals.
- Under gevent this thread is a greenlet, and asyncio allows one running loop for all of them. So
  the loop counts as running only between its waits, and nothing on it starts a `threading.Thread`.
- uWSGI's master must have no thread when it forks. There its main thread runs the loop during each
  call, and between calls the server sees a paused client. A call from another thread ends that.
"""

import _thread
import asyncio
import contextlib
import os
import selectors
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from kvlog_store import process
from kvlog_store.clock import steady
from kvlog_store.errors import LogClosedError, StoreBusyError, StoreError
from kvlog_store.fs.faults import is_fault
from kvlog_store.threads import Flag, new_lock, new_thread, start_thread

T = TypeVar("T")

_get_running_loop = asyncio._get_running_loop  # noqa: SLF001 - for authors of event loops
_set_running_loop = asyncio._set_running_loop  # noqa: SLF001


# Not epoll: a forked child shares that, and could unregister its parent's sockets.
class _Selector(selectors.PollSelector):
    def __init__(self) -> None:
        super().__init__()
        self.other_loop: asyncio.AbstractEventLoop | None = None
        """The running loop of the other greenlets."""
        self._pid = os.getpid()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        own_loop = _get_running_loop()
        _set_running_loop(self.other_loop)
        try:
            return super().select(timeout)
        finally:
            if os.getpid() != self._pid:
                # A greenlet outlives a fork. It must not act for the parent, or clean up after it.
                Flag().wait()
            self.other_loop = _get_running_loop()
            _set_running_loop(own_loop)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.selector = _Selector()
        super().__init__(self.selector)
        self.sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def time(self) -> float:
        return steady()

    def tell(self, call: Callable[[], object]) -> None:
        """Have it make a call, from any thread, unless it has been closed."""
        try:
            self.call_soon_threadsafe(call)
        except RuntimeError:
            if not self.is_closed():  # a signal's handler has raised it
                raise

    def _write_to_self(self) -> None:
        """asyncio's own passes over every `OSError`, and so over a handler's `TimeoutError`."""
        try:
            if (sock := self._csock) is not None:  # type: ignore[attr-defined]
                sock.send(b"\0")
        except OSError as error:
            if not is_fault(error):
                raise

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Surrounds the running of this loop in a thread that may be running another."""
        self.selector.other_loop = _get_running_loop()
        _set_running_loop(None)
        try:
            yield
        finally:
            _set_running_loop(self.selector.other_loop)

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        self.sockets.add(sock)
        await super().sock_connect(sock, address)

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        answer: asyncio.Future[Any] = self.create_future()

        def deliver(outcome: object) -> None:
            if not answer.done():
                answer.set_result(outcome)

        def look_up() -> None:
            outcome: object
            try:
                outcome = socket.getaddrinfo(host, port, **hints)
            except (OSError, UnicodeError) as error:
                outcome = OSError(str(error))
            self.tell(lambda: deliver(outcome))

        try:
            look_up() if process.forks_without_hooks() else _thread.start_new_thread(look_up, ())
        except RuntimeError:  # the program is exiting, and its last flush still has to connect
            look_up()
        if isinstance(outcome := await answer, OSError):
            raise outcome
        return outcome


class _Call(Generic[T]):
    """Its task stays on the loop's thread. Freeing one runs a callback, which would swallow the
    exception of a signal's handler."""

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self.work = work
        self.started = False
        self.results: list[T] = []
        self.error: BaseException | None = None
        self.done = Flag()
        self.on_done: Callable[[], None] = lambda: None
        self._task: asyncio.Task[T] | None = None

    def start(self) -> None:
        self.started = True
        self._task = asyncio.create_task(self.work)
        self._task.add_done_callback(self._finish)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
        elif not self.started:
            self.work.close()

    def _finish(self, task: asyncio.Task[T]) -> None:
        self._task = None
        if not task.cancelled():
            self.error = task.exception()
            if self.error is None:
                self.results.append(task.result())
        self.done.set()
        self.on_done()


class ConnectionClosedError(LogClosedError, StoreError):
    """Another thread has closed the manager. No append meets it, since closing waits for those."""


class LoopThread:
    """Starts with its first use."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = new_lock()
        self._loop: _Loop | None = None
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._ended = Flag()
        self._failure: BaseException | None = None
        self._calls: set[_Call[Any]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def running(self) -> bool:
        return self._loop is not None and not self._stopped and self._pid == os.getpid()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the loop, and wait for it. An interrupt cancels it."""
        call, loop = _Call(work), None
        try:
            self._calls.add(call)
            if self._pid != os.getpid():
                raise StoreError("this connection to NATS is a parent's; use the log again")
            with self._lock:
                loop = self._started()
                loop.tell(call.start)  # if it has ended, that finishes the call
                if self._thread is None:
                    _run_here(loop, call)
            call.done.wait()
        finally:
            self._calls.discard(call)
            if loop is None:
                work.close()
            elif not call.done.is_set:
                loop.tell(call.cancel)
        if call.results:
            return call.results.pop()
        if not call.started:
            work.close()
        raise call.error or self._closed()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """From the loop, start work that `stop` ends at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            was_running, self._stopped = self.running, True
        if not was_running or self._loop is None:
            return
        self._loop.tell(self._loop.stop)
        if self._thread is None:
            self._serve(self._loop)
        elif self._thread.ident != threading.get_ident():
            self._ended.wait()
            self._thread.join()

    def abandon(self) -> None:
        """Close the sockets of a loop that does not run: a dead one, or a forked child's copy."""
        for sock in list(self._loop.sockets) if self._loop else ():
            sock.close()

    def _started(self) -> _Loop:
        if self._stopped:
            raise self._closed()
        try:
            self._loop = loop = self._loop or _Loop()
        except OSError as error:
            if not is_fault(error):
                raise
            raise StoreBusyError(f"cannot start the connection to NATS: {error}") from error
        inside = self._thread.ident == threading.get_ident() if self._thread else loop.is_running()
        if inside:
            raise StoreError("a handler cannot wait for the NATS connection that it interrupted")
        if self._thread is None and not (
            process.forks_without_hooks() and threading.current_thread() is threading.main_thread()
        ):
            self._start_thread(loop)
        return loop

    def _start_thread(self, loop: _Loop) -> None:
        thread = new_thread("kvlog-nats", lambda: self._serve(loop))
        try:
            start_thread(thread)
            self._thread = thread
        except RuntimeError as error:
            raise StoreError(f"cannot start the connection to NATS: {error}") from error
        finally:
            if self._thread is None:
                # After an interrupt the thread may or may not run. It is given up with its loop.
                self.abandon()
                self._loop = None

    def _serve(self, loop: _Loop) -> None:
        try:
            with loop.entered():
                _run_until_stopped(loop)
                loop.run_until_complete(_cancel_the_rest())
            loop.close()
        except BaseException as error:
            self._failure = error
            self.abandon()
        finally:
            self._stopped = True
            for call in tuple(self._calls):
                call.done.set()
            self._ended.set()

    def _closed(self) -> StoreError:
        if self._failure is None:
            return ConnectionClosedError("the connection to NATS has been closed")
        return StoreError(f"the thread of the connection to NATS has ended: {self._failure!r}")


def _run_here(loop: _Loop, call: _Call[Any]) -> None:
    finished = loop.create_future()
    call.on_done = lambda: finished.set_result(None)
    with loop.entered():
        loop.run_until_complete(finished)


def _run_until_stopped(loop: _Loop) -> None:
    while True:
        try:
            return loop.run_forever()
        except (KeyboardInterrupt, SystemExit) as error:
            # Under gevent a signal's handler runs in any greenlet. This was meant for the main one.
            if (gevent := sys.modules.get("gevent")) is None:
                raise
            hub = gevent.get_hub()
            hub.loop.run_callback(hub.parent.throw, error)


async def _cancel_the_rest() -> None:
    # nats-py swallows a cancellation in places, so one round may not do.
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.05)
