"""The steps of a copy over all its logs, and a run that takes each of them once.

Rules:

- One log's failure stops no other log's messages. It holds back all markers, since nothing tells
  which readers have written to that log.
- Every log is checked before any is changed, so a destination that has branched is left as it is.
"""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvlog.admin.family import family, heads, public_names, renamed
from kvlog.copying.comparison import BranchedError
from kvlog.copying.link import GoneError, Link, Locations
from kvlog.copying.log import LogCopy
from kvlog.copying.markers import Places
from kvlog.copying.report import CopyProgress, CopyReport
from kvlog_store.clock import NEVER, Deadline, now_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    ConfigError,
    KvlogError,
    LogNotFoundError,
    StoreBusyError,
    UnexpectedEndError,
    log_not_found,
)

PASSING = UnexpectedEndError, LogNotFoundError
"""One side has changed under an opening. The next opening tells whether that matters."""
_MOST_TRIES = 3
_T = TypeVar("_T")


class Run:
    def __init__(
        self,
        locations: Locations,
        log: str | None,
        rename: str | None,
        progress: Callable[[CopyProgress], object] | None,
        tries_again: bool,
    ) -> None:
        self.locations, self.rename = locations, rename
        self.logs: dict[str, LogCopy] = {}
        """Those that the source has."""
        self.cut: dict[LogCopy, Places] | None = None
        self.has_gone_back = False
        """Set when a log has failed or gone, or a marker has gone or moved back."""
        self._log, self._progress, self._tries_again = log, progress, tries_again
        self._every: dict[str, LogCopy] = {}
        self._names: set[str] = set()
        self._needed: dict[LogCopy, dict[int, int]] = {}
        """The cut's ends, for the logs that have not reached them."""
        self._began_us = now_us()
        self._background = ThreadPoolExecutor(1, "kvlog-copy")

    def once(self) -> CopyReport:
        for _ in range(_MOST_TRIES):
            for log in self.logs.values():
                log.retry = Deadline(0)
            self.list_logs()
            count = len(self._every) - len(self.logs)  # of those that have gone
            self.check()
            self.read_markers()
            self.make_cut(is_last=True)
            self.check()
            self.copy()
            self.remove(is_last=True)
            self.place()
            is_raced = (isinstance(log.error, PASSING) for log in self.logs.values())
            if not any(is_raced) and count == len(self._every) - len(self.logs):
                break
        errors = [log.error for log in self.logs.values() if log.error]
        for error in errors:
            if not isinstance(error, ConfigError):
                raise error
        if not self.logs:
            raise self._absence()
        self.raise_if_all_refused()
        report = self.report()
        for each in report.logs:
            if each.error:
                part = "not wholly" if each.messages or each.markers else "not"
                logger.warning("log %r was %s copied: %s", each.name, part, each.error)
            if each.missed:
                logger.warning("log %r: %s", each.name, each.notes[0])
        return report

    def raise_if_all_refused(self) -> None:
        errors = [log.error for log in self.logs.values() if not log.is_left_out]
        if errors and all(isinstance(error, ConfigError) for error in errors):
            assert errors[0]
            raise type(errors[0])("; ".join(dict.fromkeys(map(str, errors))))

    def report(self) -> CopyReport:
        failed = next((log.name for log in self.logs.values() if log.error), None)
        logs = (log for _, log in sorted(self._every.items()) if not log.is_left_out)
        return CopyReport(
            logs=tuple(log.report(failed, is_gone=log.name not in self.logs) for log in logs)
        )

    def close(self) -> None:
        with self._background, contextlib.ExitStack() as closing:
            for log in self.logs.values():
                closing.callback(log.close)

    # One log's failure.

    def attempt(self, log: LogCopy, step: Callable[[], _T]) -> _T | None:
        """None if it has failed, or the log is waiting to be tried again."""
        if log.is_left_out or log.name not in self.logs or (log.error and not log.retry.passed()):
            return None
        try:
            return step()
        except KvlogError as error:
            is_busy = isinstance(error, StoreBusyError)
            if isinstance(error, BranchedError) or (is_busy and not self._tries_again):
                raise
            self._fail(log, error)
        return None

    def _fail(self, log: LogCopy, error: KvlogError) -> None:
        members = self.logs.values() if isinstance(error, ConfigError) else ()
        for each in (log, *(other for other in members if other.head is log)):
            with contextlib.suppress(KvlogError):
                each.close()
            if each in self._needed:
                self.cut, self._needed = None, {}
        self.has_gone_back = True
        if isinstance(error, GoneError):
            del self.logs[log.name]
            self._names.discard(log.name)
            log.error = None
        else:
            log.error = error
            log.retry = Deadline(log.backoff.next()) if self._tries_again else NEVER

    def _checked(self) -> list[LogCopy]:
        return [log for log in self.logs.values() if log.link.is_checked]

    # The steps.

    def list_logs(self) -> None:
        """Raises `LogNotFoundError` if there is none."""
        names = public_names(self.locations.origin)
        if set(names) != self._names or not self.logs:
            self._names = set(names)
            for head in heads(names) if self._log is None else {self._log} & self._names:
                for name in family(head, lambda: names):
                    self._add(name, head)
        if not self.logs:
            raise self._absence()

    def _add(self, name: str, head: str) -> None:
        if name not in self._every:
            new_name = renamed(name, head, self.rename) if self.rename else name
            link = Link(self.locations, name, new_name, self._began_us)
            self._every[name] = LogCopy(
                link, self._every[head] if name != head else None, self._background
            )
        self.logs.setdefault(name, self._every[name])

    def _absence(self) -> LogNotFoundError:
        where = self.locations.origin.location
        if self._log is None:
            return LogNotFoundError(f"there are no logs in {where}")
        return log_not_found(self._log, where, sorted(self._names))

    def check(self) -> None:
        """In an outage, none is taken for checked: that could hide a branch."""
        names = functools.cache(lambda: set(self.locations.untouched.log_names()))
        logs = [log for log in self.logs.values() if not (log.link.is_checked or log.is_left_out)]
        branched: list[str] = []
        for log in logs if any(log.retry.passed() for log in logs) else ():
            before, log.retry = log.error, Deadline(0) if self._tries_again else log.retry
            try:
                self.attempt(log, functools.partial(log.link.check, names))
            except BranchedError as error:
                branched += error.args
            if log.error is not before and isinstance(log.error, StoreBusyError):
                for other in set(logs).intersection(self.logs.values()) - {log}:
                    self._fail(other, log.error)
                break
        if branched:
            raise BranchedError(*branched)

    def read_markers(self) -> None:
        """Their readers may have written to a new log, so the logs are listed after them."""
        for log in list(self.logs.values()):
            self.has_gone_back |= bool(self.attempt(log, log.markers.read))
        self.list_logs()

    def make_cut(self, *, is_last: bool) -> None:
        """The last one is also of one moment: no log has what came of a message that one lacks."""
        logs = list(self.logs.values())
        for log in logs:
            self.attempt(log, log.link.aim)
        moment_us = now_us()
        for log in logs if is_last else ():
            self.attempt(log, functools.partial(log.link.aim_until, moment_us))
        self.cut, self._needed = None, {}
        if len(logs) == len(self.logs) and all(log.link.goals for log in self.logs.values()):
            self.cut = {log: log.markers.places for log in logs if log.markers.places is not None}
            self._needed = {log: log.link.goals for log in self.logs.values()}

    def copy(self, seconds: float | None = None) -> None:
        """Each log goes on towards its goals, for about that long at most."""
        for log in self._checked():
            if self._tries_again and not (log.steps or log.error) and log.link.is_at_goals:
                continue
            deadline = Deadline(seconds)
            self.attempt(log, log.link.connect)
            self.tell(log)
            while log.link.is_connected and not deadline.passed() and self.attempt(log, log.step):
                self.tell(log)
        self._note_reached()

    def tell(self, log: LogCopy) -> None:
        if self._progress and log.link.goals and (now := self.attempt(log, log.link.progress)):
            self._progress(now)

    def _note_reached(self) -> None:
        needed = self._needed.items()
        self._needed = {log: ends for log, ends in needed if not log.link.has_reached(ends)}

    def remove(self, *, is_last: bool) -> None:
        for log in self._checked():
            if not log.steps:
                self.attempt(log, functools.partial(log.mirror.remove, is_last=is_last))

    def place(self) -> None:
        """The cut's markers, if its ends are reached."""
        if self.cut is not None and not self._needed:
            cut, self.cut = self.cut, None
            for log in filter(cut.__contains__, self._checked()):
                self.attempt(log, functools.partial(log.markers.place, cut[log]))
