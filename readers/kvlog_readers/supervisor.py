"""The thread that owns a subscription, while its reader threads deliver.

It claims and gives up lanes, saves the marker, and watches for callbacks that hang.

A lane is given up only once none of its callbacks runs, also after a `close` that has timed out.
Only the order "none" then lets another owner start beside them.
"""

import contextlib
from collections.abc import Callable, Sequence

from kvlog_readers.callbacks import Callback
from kvlog_readers.calls import Call
from kvlog_readers.dispatcher import Dispatcher
from kvlog_readers.group import REBALANCE_INTERVAL, Group
from kvlog_readers.hangs import HangDetector, stack_of
from kvlog_readers.lane import Lane
from kvlog_readers.owned import Owned
from kvlog_readers.retries import name_of
from kvlog_readers.suspects import Suspicion
from kvlog_readers.workers import Workers
from kvlog_store import process
from kvlog_store.clock import Deadline, now_us, steady
from kvlog_store.diagnostics import STACK, emit_postponed, logger
from kvlog_store.errors import StoreBusyError, StoreError
from kvlog_store.records import Stuck
from kvlog_store.threads import Flag

_IDLE_INTERVAL = 2.0
"""How often it looks at its group while that has nothing to read."""
_CLOCK_JUMP = 0.05


class Ending:
    """Some readers, and whether they are out of use for good."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks, self.ended = tuple(callbacks), Flag()
        self.on_ended: set[Callable[[], None]] = set()
        """Called once `ended` is set, for waiters that have no thread to block."""
        self.ticket = 0
        """That of the save after which it ends."""

    def end(self) -> None:
        self.ended.set()
        for tell in self.on_ended.copy():
            tell()


class Supervisor:
    def __init__(self, group: Group, dispatcher: Dispatcher) -> None:
        self.source, self._group, self._dispatcher = group.source, group, dispatcher
        self.workers: Workers | None = None
        self.leaving: list[Ending] = []
        self.given_up = Flag()
        """Set once it holds no lanes but those in which a callback is stuck."""
        self._hangs, self._is_hung = HangDetector(), False
        self._complaint: str | None = None
        self._clock_offset, self._recheck = 0.0, Deadline(0)

    def run(self) -> None:
        """Until the dispatcher is stopping, and its lanes are saved and free."""
        pid, dispatcher, source = process.pid, self._dispatcher, self.source
        with contextlib.ExitStack() as steps:
            steps.callback(self.given_up.set)
            steps.callback(self._group.close)
            if dispatcher.stopping:
                return
            listener = steps.enter_context(
                contextlib.closing(source.store.listen(source.read_interval))
            )
            dispatcher.listen_to(listener)
            workers = self.workers = Workers(source, dispatcher, listener)
            steps.callback(lambda: workers.close() if process.pid == pid else None)
            self._lead(workers, pid)

    def _lead(self, workers: Workers, pid: int) -> None:
        dispatcher, next_tick = self._dispatcher, 0.0
        while process.pid == pid:  # under gevent, a forked child would go on with it
            if is_tick := steady() >= next_tick:
                next_tick = steady() + REBALANCE_INTERVAL
                self._watch()
                self._look_at_group()
            self._save(is_tick)
            self._part()
            if dispatcher.stopping and not dispatcher.lanes:
                return
            with dispatcher.lock:
                workers.engage()
                active = (each.leaving or each.lane.is_dirty for each in dispatcher.lanes.values())
                dispatcher.dozing = not (self.leaving or dispatcher.calls or any(active))
            emit_postponed()
            idle = self._group.interval(_IDLE_INTERVAL) - REBALANCE_INTERVAL
            dispatcher.attention.wait(next_tick - steady() + idle * dispatcher.dozing)

    def _watch(self) -> None:
        dispatcher, offset = self._dispatcher, now_us() / 1e6 - steady()
        with dispatcher.lock:
            dispatcher.interrupt()  # so that lanes with slow callbacks take turns
            dispatcher.turn_is_over = bool(dispatcher.calls) and dispatcher.options.order != "lane"
            hung = self._hangs.hung(dispatcher.calls, steady())
            self._is_hung = dispatcher.is_blocked_by(len(hung))
            for call, seconds in hung.items():
                self._report(call, dispatcher.calls[call], seconds)
            has_jumped, self._clock_offset = abs(offset - self._clock_offset) > _CLOCK_JUMP, offset
            if rechecks := self._recheck.passed():
                self._recheck = Deadline(self.source.store.recheck_seconds)
            for owned in dispatcher.lanes.values() if rechecks or has_jumped else ():
                owned.lane.progress.has_more |= rechecks
                dispatcher.look_at(owned)

    def _report(self, call: Call, owned: Owned | None, seconds: float) -> None:
        where, what = f"log {self.source.name!r}", "update_state"
        if owned and (message := call.message):
            lane, offset = owned.lane, message.offset or 0
            lane.note_stuck(Stuck(offset, now_us() - round(seconds * 1e6)))
            lane.progress.stall(offset)
            self._dispatcher.look_at(owned)
            where, what = lane.describe(), f"the callback for the message at {name_of(message)}"
        if not call.is_reported:
            call.is_reported, stack = True, stack_of(call)
            logger.warning("%s: %s has run for %.0f s", where, what, seconds, extra={STACK: stack})

    def _look_at_group(self) -> None:
        dispatcher, group = self._dispatcher, self._group
        try:
            if not dispatcher.stopping:
                self._rebalance()
            elif dispatcher.calls:  # a close that waits must not leave other lanes without a reader
                group.share()
                group.withdraw(True)
            self._complaint = None
        except StoreBusyError as error:
            if self._complaint != str(error):
                logger.warning("log %r: %s; trying again", self.source.name, error)
            self._complaint = str(error)
        except Exception as error:
            with dispatcher.lock:
                if not dispatcher.stopping:
                    dispatcher.fail(error)

    def _rebalance(self) -> None:
        dispatcher, group, was_withdrawn = self._dispatcher, self._group, self._group.withdrawn
        movable = was_withdrawn or not all(owned.runs for owned in dispatcher.lanes.values())
        with contextlib.suppress(StoreError):  # such as a full disk: it then keeps its lanes
            group.withdraw(movable and self._is_hung)
        if group.withdrawn and not was_withdrawn:
            what = "log %r: the callbacks of marker %r do not return; offering its other lanes"
            logger.info(what, self.source.name, group.name)
        group.rebalance(self._give_up, self._take_on)
        with dispatcher.lock:
            dispatcher.skip([member.skips for member in group.members if member.skips])
        for owned in dispatcher.lanes.values():
            dispatcher.forget_removed(owned)

    def _take_on(self, lane: Lane) -> None:
        try:
            suspicion = Suspicion.of(lane, self._dispatcher.options)
        except BaseException:
            self._group.release(lane.number)
            raise
        with self._dispatcher.lock:
            self._dispatcher.add(lane, suspicion)
            if self.workers:
                self.workers.engage()

    def _give_up(self, lane: Lane) -> None:
        with self._dispatcher.lock:
            owned = self._dispatcher.lanes[lane.number]
            if not (self._group.withdrawn and owned.runs):
                self._dispatcher.leave(owned)

    def _save(self, is_tick: bool) -> None:
        """With `update_state`, that is left to a reader thread."""
        dispatcher, saver = self._dispatcher, self._dispatcher.saver
        for owned in dispatcher.lanes.values():
            if not owned.leaving and (dispatcher.stopping or not owned.lane.held()):
                with dispatcher.lock:
                    dispatcher.leave(owned)
            if owned.leaving and not owned.last_ticket:
                dispatcher.forget_removed(owned)
                with dispatcher.lock:
                    if dispatcher.abandoned or not (owned.runs or owned.is_fetching):
                        owned.last_ticket = saver.ask()
        with dispatcher.lock:
            for ending in self.leaving:
                if not (ending.ticket or dispatcher.uses(ending.callbacks)):
                    ending.ticket = saver.ask()
            lanes = self._group.lanes.values()
            if is_tick and any(lane.is_dirty for lane in lanes):
                saver.ask()
            chore = saver.begin_notes(lanes) if dispatcher.hooks() else dispatcher.begin_save()
        if chore:
            chore.perform()
            with dispatcher.lock:
                dispatcher.settle(chore)

    def _part(self) -> None:
        """From the lanes and the readers whose last save is over."""
        dispatcher = self._dispatcher
        saver, order = dispatcher.saver, dispatcher.options.order
        executors = {call.callbacks[0].executor for call in dispatcher.calls.copy()}
        for executor in filter(None, executors):
            executor.check(stopping=dispatcher.stopping, abandoned=dispatcher.abandoned)
        with dispatcher.lock:
            is_awaited = self._group.withdrawn or not dispatcher.stopping
            cannot_update = dispatcher.abandoned or (
                self._is_hung and is_awaited and order == "lane"
            )
            in_vain, lanes = cannot_update and bool(dispatcher.hooks()), dispatcher.lanes.values()
            saved = [
                o for o in lanes if o.last_ticket and (in_vain or saver.is_over(o.last_ticket))
            ]
            is_given_up = dispatcher.abandoned and len(saved) == len(lanes)
            parting = [owned.lane for owned in saved if order == "none" or not owned.runs]
            for lane in parting:
                del dispatcher.lanes[lane.number]
            for ending in [each for each in self.leaving if 0 < each.ticket <= saver.tried]:
                self.leaving.remove(ending)
                dispatcher.forget_readers()
                ending.end()
        for lane in parting:
            if not lane.held():
                logger.warning(
                    "%s: the lane was taken over; unsaved messages come again", lane.describe()
                )
            self._group.release(lane.number)
        if is_given_up:
            self.given_up.set()
