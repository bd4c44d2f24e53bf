"""Keeps a copy current, round after round.

A quiet log wakes the follower, and one that is growing is asked at each round instead. Nothing
announces a marker or a new log, so it *looks* for those: often while anything moves, and otherwise
as seldom as keeps it well under a hundredth of a core.
"""

import time
from typing import Protocol

import attrs

from kvlog.copying.hold import Hold, hold_name
from kvlog.copying.log import LogCopy
from kvlog.copying.report import CopyReport
from kvlog.copying.run import PASSING, Run
from kvlog_store.clock import Deadline, steady
from kvlog_store.closing import Closable
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError, KvlogError
from kvlog_store.threads import Wakeup

_ROUND_SECONDS = 0.1
"""Messages gather for so long. Fewer and larger appends spare the source's writers."""
_TURN_SECONDS = 0.25
"""The most that one log's backlog keeps the others waiting."""
_LOOK_SECONDS, _LONGEST_LOOK_SECONDS, _HOLD_SECONDS = 0.3, 30.0, 0.2
_BUSY_SHARE, _IDLE_SHARE = 1 / 5, 1 / 300
_GROWING_SECONDS, _MOVING_SECONDS = 1.0, 3.0
_IDLE_SECONDS = 0.25
_DOUBT_SECONDS = 1.0
"""Markers wait so long after something has gone, since the whole source may be about to go."""
_STOP_SECONDS, _LAST_TRIES = 5.0, 3
_WARN_AGAIN_SECONDS = 60.0


class Event(Protocol):
    def is_set(self) -> bool: ...


class _Followed:
    """What a follower adds to the copy of one log."""

    def __init__(self, log: LogCopy, hold: str, wakeup: Wakeup) -> None:
        self.log, self.hold = log, Hold(log.name, hold)
        self.is_open = self.is_woken = False
        self._told_missed, self._told_notes = 0, list[str]()
        self._wakeup = wakeup
        self._watch: Closable | None = None
        self._growing = Deadline(0)
        self._seen: list[int] = []
        self._counted: list[int] = []
        """The missed messages that the hold has."""

    def open(self) -> None:
        link = self.log.link
        self.hold.take(link.source)
        link.closing.callback(self._close)
        link.ends = link.ends or self.hold.ends  # for its lag, while the destination is away
        self.is_open, self._seen = True, []
        self.aim()

    def _close(self) -> None:
        self.is_open = False
        self._stop_watching()

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()

    def _wake(self, _: int) -> None:
        self.is_woken = True
        self._wakeup.set()

    @property
    def needs_aim(self) -> bool:
        return self.is_open and (self.is_woken or self._watch is None)

    def aim(self) -> bool:
        """True if it has grown."""
        link, self.is_woken = self.log.link, False
        if self._watch is None and self._growing.passed():
            self._watch = link.source.watch(self._wake, _IDLE_SECONDS)
        seen, self._seen = self._seen, link.source.known_ends()
        before = link.goals
        link.aim(n for n, end in enumerate(self._seen) if seen[n : n + 1] != [end])
        if has_grown := bool(before) and link.goals != before:
            self._growing = Deadline(_GROWING_SECONDS)
            self._stop_watching()
        return has_grown

    def warn(self) -> None:
        """Of what the report would say, which comes only at the end."""
        name, missed, notes = self.log.name, sum(self.log.link.missed), self.log.notes
        if count := missed - self._told_missed:
            what = "log %r: %d messages left the source before they could be copied"
            logger.warning(what, name, count)
        for note in notes:
            if note not in self._told_notes:
                logger.warning("log %r: %s", name, note)
        self._told_missed, self._told_notes = missed, notes

    @property
    def needs_move(self) -> bool:
        link = self.log.link
        return link.is_connected and self.hold.can_move and link.ends != self.hold.ends

    def move_hold(self) -> None:
        link = self.log.link
        counted = (*self._counted, *[0] * len(link.missed))
        if self.hold.move(link.source, link.ends, list(map(int.__sub__, link.missed, counted))):
            self._counted = link.missed.copy()


class Follower:
    def __init__(self, run: Run, stop: Event) -> None:
        self._run, self._stop = run, stop
        self._hold = hold_name(run.locations.target.location, run.rename)
        self._followed: dict[LogCopy, _Followed] = {}
        self._wakeup = Wakeup()
        self._next_look = self._next_move = self._doubt = self._moving = Deadline(0)
        self._look_cost = 0.0
        self._has_begun = False
        self._error: KvlogError | None = None
        """Why the source's logs could not be listed."""
        self._warned: dict[str, Deadline] = {}

    def follow(self) -> CopyReport:
        try:
            while not self._stop.is_set():
                began, is_busy = steady(), self._round()
                if is_busy and not any(log.steps for log in self._run.logs.values()):
                    time.sleep(max(0.0, began + _ROUND_SECONDS - steady()))
                while not (is_busy or self._stop.is_set() or self._next_look.passed()):
                    is_busy = self._wakeup.wait(self._next_look.left_up_to(_IDLE_SECONDS))
            return self._finish()
        except ConfigError:
            for each in () if self._has_begun else self._logs():
                each.hold.undo(each.log.link)
            raise

    def _logs(self) -> list[_Followed]:
        for log in self._run.logs.values():
            if log not in self._followed:
                self._followed[log] = _Followed(log, self._hold, self._wakeup)
        return [self._followed[log] for log in self._run.logs.values()]

    def _round(self) -> bool:
        """True if there is more to do without a wake-up."""
        run = self._run
        if self._next_look.passed():
            self._timed_look()
        self._open()
        for each in self._logs():
            if each.needs_aim and run.attempt(each.log, each.aim):
                self._note_movement()
        run.check()
        run.copy(_TURN_SECONDS)
        if self._doubt.passed():
            run.place()
        if self._next_move.passed():
            self._move_holds()
        self._review()
        return run.cut is not None or any(
            each.needs_aim or each.needs_move or each.log.steps or each.log.error
            for each in self._logs()
        )

    def _note_movement(self) -> None:
        if self._moving.passed():
            self._next_look = Deadline(self._next_look.left_up_to(_LOOK_SECONDS))
        self._moving = Deadline(_MOVING_SECONDS)

    def _open(self) -> None:
        for each in self._logs():
            if not each.is_open:
                self._run.attempt(each.log, each.open)
                if each.log.error:  # its lag grows, though the destination cannot be reached
                    self._run.tell(each.log)

    def _timed_look(self) -> None:
        began, used = steady(), time.process_time()
        self._look(is_last=False)
        seconds = steady() - began
        # One slow look says little, and other threads may have used the processor too.
        cost = min(seconds, time.process_time() - used)
        cost, self._look_cost = min(cost, self._look_cost), cost
        pause = cost / (_IDLE_SHARE if self._moving.passed() else _BUSY_SHARE)
        self._next_look = Deadline(min(max(_LOOK_SECONDS, pause), _LONGEST_LOOK_SECONDS))

    def _look(self, *, is_last: bool) -> None:
        run = self._run
        try:
            if is_last or not run.logs:
                run.list_logs()
            self._open()
            run.read_markers()
            self._error = None
        except KvlogError as error:
            if isinstance(error, ConfigError) and not self._has_begun:
                raise
            self._error = error
            return
        self._open()
        run.check()
        for log in list(run.logs.values()):
            if log.link.is_checked:
                run.attempt(log, log.link.keep_up)
                run.tell(log)
        if not all(log.markers.is_placed or log.problem for log in run.logs.values()):
            self._note_movement()
        if is_last or (
            run.cut is None and not all(log.markers.is_placed for log in run.logs.values())
        ):
            run.make_cut(is_last=is_last)
            if run.has_gone_back:
                run.has_gone_back, self._doubt = False, Deadline(_DOUBT_SECONDS)
        if not is_last:
            run.remove(is_last=False)

    def _move_holds(self) -> None:
        began = steady()
        for each in self._logs():
            if each.needs_move:
                self._run.attempt(each.log, each.move_hold)
                self._next_move = Deadline(max(_HOLD_SECONDS, (steady() - began) / _BUSY_SHARE))

    def _review(self) -> None:
        """Tell what has gone wrong. A follower that can copy nothing at all is refused."""
        logs = self._logs()
        self._has_begun |= any(each.log.link.is_connected and not each.log.error for each in logs)
        if not self._has_begun:
            self._run.raise_if_all_refused()
        self._warned = {text: end for text, end in self._warned.items() if not end.passed()}
        problems = {str(self._error): ""} if self._error else {}
        for each in logs:
            each.warn()
            log = each.log
            if log.problem and not isinstance(log.error, PASSING):
                is_named = log.problem.startswith("log ")
                problems.setdefault(log.problem, "" if is_named else f"log {log.name!r}: ")
        meanwhile = ", and moves no marker meanwhile" * any(each.log.error for each in logs)
        for text in problems.keys() - self._warned.keys():
            logger.warning("%s%s; the copy keeps trying%s", problems[text], text, meanwhile)
            self._warned[text] = Deadline(_WARN_AGAIN_SECONDS)

    def _finish(self) -> CopyReport:
        """One more round, for what came before the stop."""
        run, deadline = self._run, Deadline(_STOP_SECONDS)
        for _ in range(_LAST_TRIES):
            for log in run.logs.values():
                log.retry = Deadline(0)
            self._look(is_last=True)
            run.copy(_TURN_SECONDS)
            while not deadline.passed() and _has_more(run):
                run.copy(_TURN_SECONDS)
            if not any(isinstance(log.error, PASSING) for log in run.logs.values()):
                break
        run.remove(is_last=True)
        time.sleep(self._doubt.left() or 0.0 if run.cut else 0.0)
        run.place()
        self._move_holds()
        self._review()
        for log in run.logs.values():
            if not (log.error or log.link.has_reached(log.link.goals)):
                log.error = KvlogError("it was stopped before it had caught up; copy it again")
        return attrs.evolve(run.report(), error=str(self._error) if self._error else None)


def _has_more(run: Run) -> bool:
    return any(
        log.link.is_checked and not log.link.has_reached(log.link.goals)
        for log in run.logs.values()
    )
