"""When a reader's lanes are saved. Its methods are called under the dispatcher's lock.

There is one save at a time, for all lanes. It covers what was finished before `update_state`.
Whoever needs one draws a *ticket*, and waits until `tried` or `saved` has reached that.
"""

import functools
from collections.abc import Callable, Collection

from kvlog_readers.callbacks import Callback, describe, may_pass
from kvlog_readers.calls import Call, Chore, StateUpdate
from kvlog_readers.group import Group
from kvlog_readers.lane import Lane, Plan
from kvlog_readers.options import DEFAULT_BACKOFF
from kvlog_store.backoff import Backoff
from kvlog_store.clock import steady
from kvlog_store.diagnostics import logger
from kvlog_store.errors import StoreBusyError


class Saver:
    def __init__(
        self,
        group: Group,
        retries: bool,
        on_end: Callable[[list[Plan], BaseException | None], None],
    ) -> None:
        """`on_end` gets the error too, unless trying again may help."""
        self.asked = self.tried = self.saved = 0
        self.error: BaseException | None = None
        self.plans: list[Plan] | None = None
        """Those of the save that is under way."""
        self.is_patient = self._retries = retries
        """Whether it tries again after a failure."""
        self.readers: set[Callback] = set()
        """Those that have been called since the last save."""
        self._group, self._on_end = group, on_end
        self._ticket, self._covered = 0, set[Callback]()
        self._backoff, self._not_before = Backoff(*DEFAULT_BACKOFF), 0.0

    def ask(self) -> int:
        self.asked += 1
        return self.asked

    def is_over(self, ticket: int) -> bool:
        """Whether that save has ended, well or not, and no other is under way."""
        return ticket <= self.tried and self.plans is None

    def is_due(self) -> bool:
        if self.asked <= self.saved or self.plans is not None:
            return False
        return steady() >= self._not_before if self.is_patient else self.asked > self.tried

    def begin(self, plans: list[Plan], hooks: list[Callback]) -> Call | Chore | None:
        self.plans, self._ticket = plans, self.asked
        self._covered, self.readers = self.readers, set()
        if not plans:
            self._end(None)
            return None
        return StateUpdate(hooks) if hooks else self._storing()

    def begin_notes(self, lanes: Collection[Lane]) -> Chore | None:
        """A save that moves no marker, and so needs no `update_state` and answers no ticket."""
        noted = list(lane for lane in lanes if lane.has_notes)
        if self.plans is not None or not noted:
            return None
        self.plans, self._ticket, self._covered = list(map(Lane.plan_notes, noted)), 0, set()
        return self._storing()

    def on_updated(self, error: BaseException | None) -> Chore | None:
        if error is None:
            return self._storing()
        if passes := may_pass(error) and self._retries:
            what = "log %r: update_state failed; the marker stays"
            logger.error(what, self._group.source.name, exc_info=error)
            for plan in self.plans or ():
                plan.lane.complain(f"update_state: {describe(error)}", lasting=False)
        self._end(error, passes)
        return None

    def _storing(self) -> Chore:
        return Chore(functools.partial(self._group.save, self.plans or ()), self._on_stored)

    def _on_stored(self, chore: Chore) -> None:
        if passes := isinstance(chore.error, StoreBusyError) and self.is_patient:
            logger.warning("log %r: %s; trying again", self._group.source.name, chore.error)
        self._end(chore.error, passes)

    def _end(self, error: BaseException | None, passes: bool = True) -> None:
        plans, self.plans, self.error = self.plans or [], None, error
        self.tried = max(self.tried, self._ticket)
        if error is not None:
            self.readers |= self._covered
            self._not_before = steady() + self._backoff.next()
        elif self._ticket:
            self.saved, self._not_before = self._ticket, 0.0
            self._backoff.reset()
        self._on_end(plans, None if passes else error)
