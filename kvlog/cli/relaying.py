"""The moves of `kvlog relay`, with their threads, connections and open logs.

Logs take turns on one connection. A move that takes long, as one to a full log may, keeps its
thread and its connection, and the others go on without it.
"""

import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

from kvlog import KvlogError, Log, LogClosedError, LogManager, LogNotFoundError, Outbox, StoreError
from kvlog.cli.databases import Database
from kvlog.cli.stopping import GRACE_SECONDS
from kvlog.cli.terminal import complain
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline, steady

_PATIENCE_SECONDS = 0.25
_MOST_OPEN = 100
_KEEP_OPEN_SECONDS = 10.0
"""A log without rows is then closed, so that it costs nothing, and can be deleted."""


class Settings(NamedTuple):
    only: str | None
    table: str
    adopt: Sequence[str]
    create: bool


class Trouble:
    """Reports a failure once, however often it is tried again."""

    def __init__(self) -> None:
        self._text: str | None = None
        self._backoff = Backoff(0.1, 5.0)
        self._due = Deadline(0)

    def note(self, text: str) -> float:
        """Returns the pause before the next try."""
        if text != self._text:
            complain(f"warning: {text}; trying again")
        self._text, self._due = text, Deadline(pause := self._backoff.next())
        return pause

    def is_due(self) -> bool:
        return self._due.passed()

    def end(self, which: str = "") -> None:
        if self._text:
            complain(f"relaying again{which}")
        self._text = None
        self._backoff.reset()


class Relaying:
    def __init__(self, manager: LogManager, source: Database, settings: Settings) -> None:
        self._manager = manager
        self._source = source
        self._settings = settings
        self._spare: list[Any] = []
        self._jobs: dict[str, Future[int]] = {}
        self._logs: dict[str, tuple[Log[bytes], float]] = {}
        """Each with the time of its last move."""

    def names(self) -> list[str]:
        """The logs that have rows. One that is named is also tried when it is not yet open."""
        with self._outbox() as outbox:
            names = outbox.log_names()
        if only := self._settings.only:
            return [only] if only in names or only not in self._logs else []
        self._close_idle()
        return names

    def start(self, name: str) -> None:
        if name not in self._jobs:
            job = self._jobs[name] = Future()
            threading.Thread(target=self._move, args=(name, job), daemon=True).start()
            concurrent.futures.wait([job], _PATIENCE_SECONDS)
            if len(self._logs) > _MOST_OPEN:
                self._close_idle()

    def ended(self, *, wait: bool = False) -> Iterator[tuple[str, Future[int]]]:
        for name, job in self._jobs.copy().items():
            if concurrent.futures.wait([job], None if wait else 0).done:
                yield name, self._jobs.pop(name)

    def _move(self, name: str, job: Future[int]) -> None:
        try:
            log = self._manager.open_log(name, create=self._settings.create)
            self._logs[name] = log, steady()
            with self._outbox() as outbox:
                count = outbox.relay(log, adopt=self._settings.adopt)
        except BaseException as error:
            if isinstance(error, StoreError | LogNotFoundError | LogClosedError):
                self._close(name)  # the next try starts afresh
            job.set_exception(error)
        else:
            job.set_result(count)

    def _close_idle(self) -> None:
        for name, (_, used_at) in sorted(self._logs.copy().items(), key=lambda each: each[1][1]):
            is_spare = len(self._logs) > _MOST_OPEN or steady() > used_at + _KEEP_OPEN_SECONDS
            if is_spare and (name not in self._jobs or self._jobs[name].done()):
                self._close(name)

    def _close(self, name: str) -> None:
        with contextlib.suppress(KeyError, KvlogError):  # rows stay until they are confirmed
            self._logs.pop(name)[0].close()

    @contextlib.contextmanager
    def _outbox(self) -> Iterator[Outbox]:
        connection, sound = self._take_spare() or self._source.connect(), False
        try:
            yield Outbox(connection, table=self._settings.table)
            sound = True
        except KvlogError:
            sound = True
            raise
        finally:
            if sound and not self._spare:
                self._spare.append(connection)
            else:
                connection.close()

    def _take_spare(self) -> Any:
        with contextlib.suppress(IndexError):
            return self._spare.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        concurrent.futures.wait(self._jobs.values(), GRACE_SECONDS)
        while connection := self._take_spare():
            connection.close()
