"""`LogManager` for asyncio."""

import asyncio
import functools
import os
from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack, overload

import kvlog.log
import kvlog.manager
from kvlog.aio.closing import Closer
from kvlog.aio.log import Log, parts_of
from kvlog.aio.threads import ThreadPool
from kvlog.options import LogOptions
from kvlog.runtime.lifecycle import State
from kvlog.runtime.log_handle import LogHandle
from kvlog.validation import check_log_name
from kvlog_readers.messages import Codec
from kvlog_readers.validation import Duration
from kvlog_store.clock import Deadline
from kvlog_store.errors import LogClosedError
from kvlog_store.threads import new_lock

_THREADS = 4

_T = TypeVar("_T")


class LogManager:
    """The logs at `location`: a folder, `memory://` or `nats://...`.

    The location is opened, and the arguments are checked, by `async with` or the first call.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        sender_id: str | None = None,
        read_partitions: Iterable[int] | None = None,
        read_only: bool = False,
    ) -> None:
        if isinstance(read_partitions, Iterable):
            read_partitions = tuple(read_partitions)
        self._make = functools.partial(
            kvlog.manager.LogManager,
            location,
            sender_id=sender_id,
            read_partitions=read_partitions,
            read_only=read_only,
        )
        self._manager: kvlog.manager.LogManager | None = None
        self._making = new_lock()
        self._logs: dict[LogHandle, Log[Any]] = {}
        self._pool = ThreadPool(_THREADS)
        self._closing = False
        self._closer = Closer(self._begin_closing, self._finish_closing, self._owns)
        self._read_only = read_only

    @overload
    async def open_log(
        self, name: str, *, create: bool = True, codec: Codec[_T], **options: Unpack[LogOptions]
    ) -> Log[_T]: ...

    @overload
    async def open_log(
        self, name: str, *, create: bool = True, codec: None = None, **options: Unpack[LogOptions]
    ) -> Log[bytes]: ...

    async def open_log(self, name: str, *, create: bool = True, **options: Any) -> Log[Any]:
        """Open a log, creating it unless `create` is False. While open, it is the same object."""
        log = await self._pool.run(lambda: self._opened().open_log(name, create=create, **options))
        if (handle := kvlog.log.handle_of(log)) not in self._logs:
            kept = {old: ours for old, ours in self._logs.items() if old.state is not State.CLOSED}
            self._logs = {**kept, handle: Log(log)}
        return self._logs[handle]

    async def log_names(self) -> list[str]:
        return await self._pool.run(lambda: self._opened().log_names())

    async def delete_log(self, name: str) -> None:
        """Remove a log and its markers for good. If it is open here, it is closed first."""
        check_log_name(name)
        manager = await self._pool.run(self._opened)
        for log in self._logs.values():
            if log.name == name and not self._read_only:
                await log.close()
        await self._pool.run(manager.delete_log, name)

    async def upgrade_log(self, name: str) -> bool:
        """Bring a log to the newest format, and say whether that changed it."""
        return await self._pool.run(lambda: self._opened().upgrade_log(name))

    async def close(self, timeout: Duration | None = None) -> None:
        """Close every log, as `Log.close` does."""
        await self._closer.close(timeout)

    async def __aenter__(self) -> Self:
        try:
            await self._pool.run(self._opened)
        except asyncio.CancelledError:
            self._closer.start(None)  # there will be no `__aexit__` for what is being opened
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._manager).replace("<", "<aio.", 1) if self._manager else "<aio.LogManager>"

    def _opened(self) -> kvlog.manager.LogManager:
        if self._manager is None and not self._closing:
            with self._making:
                if self._manager is None and not self._closing:
                    self._manager = self._make()
        if self._manager is None or self._closing:
            raise LogClosedError("the manager is closed")
        return self._manager

    def _owns(self, log: LogHandle) -> bool:
        return log in self._logs

    def _begin_closing(self) -> None:
        self._closing = True
        for log in self._logs:
            log.begin_closing()

    def _finish_closing(self, deadline: Deadline) -> None:
        with self._making:
            manager = self._manager
        if manager:
            for log in self._logs.values():
                parts_of(log).empty_line(deadline)
            manager.close(deadline.left())
            for log in self._logs.values():
                parts_of(log).closer.raise_unreported(deadline)
