"""What stands behind a `Log`, across forks and until it is closed.

This, with the `OpenLog` that it gives, is the one internal interface that asyncio, the outbox, the
logging handler and the command line may use beside the public API.
"""

import contextlib
from collections.abc import Callable

from kvlog.options import LocalOptions, ManagerOptions
from kvlog.producer.sender import Sender
from kvlog.runtime.lifecycle import Lifecycle, State
from kvlog.runtime.open_log import OpenLog
from kvlog_readers.source import Source
from kvlog_readers.threads import running_in
from kvlog_store import process
from kvlog_store.clock import NEVER, Deadline
from kvlog_store.errors import ConfigError, KvlogError, LogClosedError
from kvlog_store.protocol import Store
from kvlog_store.records import StoredOptions


class LogHandle(Lifecycle):
    def __init__(
        self,
        location: Store,
        name: str,
        create: StoredOptions | None,
        options: LocalOptions,
        manager: ManagerOptions,
        on_opened: Callable[[OpenLog], None],
        on_closed: Callable[["LogHandle"], None],
    ) -> None:
        super().__init__(f"log {name!r}")
        self.name = name
        self.options = options
        self.opened: OpenLog | None = None
        self.sender: Sender | None = None
        """Set while messages can be added with no further step, if no fork has come in between."""
        self.buffers: list[Callable[[Deadline], None]] = []
        """Each stores what is on its way here. They are called before closing, and at the exit."""
        self.exiting = False
        self._location = location
        self._manager = manager
        self._on_opened = on_opened
        self._on_closed = on_closed
        self._open(create)

    def use(self) -> OpenLog:
        """Callbacks may go on using a log while it is closing."""
        process.check_fork()
        if self.state is State.INHERITED:
            self.errand(lambda: self._reopen_if(State.INHERITED))
        if (opened := self.opened) is None:
            raise LogClosedError(f"log {self.name!r} is closed")
        return opened

    def writable(self) -> OpenLog:
        opened = self.use()
        if self._manager.read_only:
            raise ConfigError(f"log {self.name!r} was opened by a read-only manager")
        return opened

    def source(self) -> Source:
        opened = self.opened
        return opened.source if opened and process.unforked[0] else self.use().source

    def ready_sender(self) -> Sender | None:
        """The sender, unless getting it would wait or fail."""
        process.check_fork()
        return self.sender

    def writing(self) -> Sender:
        return (
            (process.unforked[0] and self.sender) or self.ready_sender() or self.writable().sender
        )

    @property
    def ending(self) -> bool:
        return self.closing or self.exiting

    def writing_buffered(self) -> Sender:
        """For `buffers`. In a forked child, they may open the log also while it is closing."""
        if self.opened is None and self.state in (State.INHERITED, State.CLOSING):
            self.errand(lambda: self._reopen_if(State.INHERITED, State.CLOSING))
        return self.writable().sender

    def _reopen_if(self, *states: State) -> None:
        if self.opened is None and self.state in states:
            self._open(None)
            if self.ending:
                self.stop_readers()

    def _flush_buffers(self, deadline: Deadline) -> None:
        for flush in self.buffers:
            flush(deadline)

    def _open(self, create: StoredOptions | None) -> None:
        opened = OpenLog(
            self._location, self.name, create, self.options, self._manager, self.is_calling
        )
        self._on_opened(opened)
        self.opened, self.sender = opened, None if self._manager.read_only else opened.sender
        if self.state is State.INHERITED:
            self.state = State.OPEN

    def stop_readers(self) -> None:
        if opened := self.opened:
            if opened.retention.give_up is NEVER:
                opened.retention.give_up = Deadline(self.options.max_write_time)
            opened.readers.stop()

    def join_readers(self, deadline: Deadline) -> None:
        if opened := self.opened:
            self.stop_readers()
            opened.readers.join(deadline)

    def time_to_store(self, left: float | None) -> Deadline:
        """Closing stores what was added also after a stuck callback, when no time is `left`."""
        return Deadline(None if left is None else max(left, self.options.max_write_time))

    def finish_closing(self, deadline: Deadline) -> None:
        try:
            super().finish_closing(deadline)
        finally:
            if self.state is State.CLOSED and not (self.late_error or self.is_calling()):
                self._on_closed(self)  # not while its error is still to come

    def _finish_for_later(self) -> None:
        super()._finish_for_later()
        if self.state is State.CLOSED and self.late_error is None:
            self._on_closed(self)

    def _finish(self, deadline: Deadline) -> None:
        left = deadline.left()
        if self.opened is None:
            self._flush_buffers(self.time_to_store(left))
        if not self._orphans_end(deadline):
            raise self._still_closing()
        with self._lock:  # a reopening that is under way ends first
            if (opened := self.opened) is None:
                self.state = State.CLOSED
                return
        try:
            self.join_readers(deadline)
        finally:
            self._flush_buffers(storing := self.time_to_store(left))
            if not opened.sender.close(storing):
                raise TimeoutError(f"log {self.name!r} is still storing, or in a done-callback")
            try:
                opened.sender.raise_unseen(closing=True)
            except KvlogError as error:
                self.late_error = error
            self._release(lambda: self._free(opened))

    def _free(self, opened: OpenLog) -> None:
        self.sender = self.opened = None
        try:
            with contextlib.suppress(TimeoutError):
                opened.readers.join(Deadline(0))  # those that an interrupt has kept it from
        finally:
            opened.close_store()

    def _runs_here(self) -> bool:
        opened = self.opened
        return opened is not None and (
            opened.sender.is_locked_here() or running_in(opened.includes)
        )

    def wind_down(self, deadline: Deadline) -> None:
        """At exit. The log stays usable, since other exit handlers may still add to it."""
        if self.closing:
            self.finish_closing(deadline)
            return
        self.exiting = True
        self.stop_readers()
        self._flush_buffers(NEVER)
        if opened := self.opened:
            opened.sender.immediate = True
            with contextlib.ExitStack() as steps:
                steps.callback(opened.sender.raise_unseen, closing=True)
                steps.callback(opened.retention.expire_once)
                steps.callback(opened.sender.join_callbacks, deadline)
                steps.callback(opened.sender.flush, NEVER)
                steps.callback(self._flush_buffers, NEVER)  # with what the callbacks have logged
                self.join_readers(deadline)

    def after_fork(self) -> None:
        super().after_fork()
        opened, self.opened, self.sender = self.opened, None, None
        if opened:
            opened.sender.after_fork()
            opened.readers.after_fork()
