"""The thread that runs a store's event loop, since nats-py needs one."""

import asyncio
import concurrent.futures
import selectors
import socket
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from kvlog_store.clock import steady
from kvlog_store.errors import StoreError

T = TypeVar("T")


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # Not epoll: a forked child shares that, and could unregister its parent's sockets.
        super().__init__(selectors.PollSelector())
        self.sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def time(self) -> float:
        return steady()

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        self.sockets.add(sock)
        await super().sock_connect(sock, address)

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        try:
            return await super().getaddrinfo(host, port, **hints)
        except RuntimeError:
            # Executors take no work once the program is exiting, and the last flush comes later.
            return socket.getaddrinfo(host, port, **hints)


class LoopThread:
    """Starts with its first use."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[_Loop, threading.Thread] | None = None
        self._stopped = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def running(self) -> bool:
        return self._running is not None and not self._stopped

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the loop, and wait for it. An interrupt cancels it."""
        with self._lock:
            if self._stopped:
                work.close()
                raise StoreError("the connection to NATS has been closed")
            if self._running is None:
                loop = _Loop()
                thread = threading.Thread(
                    target=_serve, args=[loop], name="kvlog-nats", daemon=True
                )
                thread.start()
                self._running = loop, thread
            future = asyncio.run_coroutine_threadsafe(work, self._running[0])
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise StoreError("the connection to NATS has been closed") from None
        finally:
            future.cancel()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """From the loop, start work that `stop` ends at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self) -> None:
        with self._lock:
            was_running, self._stopped = self.running, True
        if was_running and self._running is not None:
            loop, thread = self._running
            loop.call_soon_threadsafe(loop.stop)
            thread.join()

    def abandon(self) -> None:
        """In a forked child: drop its copies of the sockets, which would outlive the parent."""
        self._lock = threading.RLock()
        self._stopped = True
        if self._running is not None:
            for sock in list(self._running[0].sockets):
                sock.close()


def _serve(loop: _Loop) -> None:
    loop.run_forever()
    loop.run_until_complete(_cancel_the_rest())
    loop.close()


async def _cancel_the_rest() -> None:
    # nats-py swallows a cancellation in places, so one round may not do.
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.05)
