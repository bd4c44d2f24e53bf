"""A registered marker at work.

Its reader threads deliver. One more thread owns it: that one claims and gives up lanes, saves the
marker, watches for callbacks that hang, and keeps the first error for whoever waits or closes.

A lane is given up only once none of its callbacks runs, also after a `close` that has timed out.
Only the order "none" lets another owner start beside them.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Self

from kvlog_readers.callbacks import Callback, ReaderGone
from kvlog_readers.calls import Call
from kvlog_readers.dispatcher import Dispatcher
from kvlog_readers.group import REBALANCE_INTERVAL, Group
from kvlog_readers.hangs import HangDetector, stack_of
from kvlog_readers.lane import Lane, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.options import ReaderOptions
from kvlog_readers.owned import Owned
from kvlog_readers.retries import SetAside, name_of
from kvlog_readers.source import Source
from kvlog_readers.suspects import Suspicion
from kvlog_readers.validation import Duration, check_timeout
from kvlog_readers.workers import Workers
from kvlog_store import process
from kvlog_store.clock import Deadline, now_us, steady
from kvlog_store.closing import Holder
from kvlog_store.diagnostics import RAISED, STACK, emit_postponed, logger
from kvlog_store.errors import ConfigError, KvlogError, LogClosedError, StoreBusyError, StoreError
from kvlog_store.records import Stuck
from kvlog_store.threads import Flag, Wakeup, new_lock, new_thread, start_thread

_POLL_INTERVAL = 0.05
_GIVING_UP_WAIT = 2.0
_IDLE_INTERVAL = 2.0
"""How often a subscription looks at its group while that has nothing to read."""
_CLOCK_JUMP = 0.05


class Registration:
    """The readers that one call has registered."""

    def __init__(self, coordinator: "Coordinator", callbacks: Sequence[Callback]) -> None:
        self.coordinator, self.callbacks = coordinator, tuple(callbacks)
        self.ended = Flag()
        self.on_ended: set[Callable[[], None]] = set()
        """Called once `ended` is set, for waiters that have no thread to block."""
        self.ticket = 0
        """That of the save after which it ends."""

    def end(self) -> None:
        self.ended.set()
        for tell in self.on_ended.copy():
            tell()

    def stop(self) -> None:
        self.coordinator.remove(self)

    def join(self, deadline: Deadline) -> None:
        if self.coordinator.stopping:
            self.coordinator.join(deadline)
        elif not self.ended.wait(deadline.left()):
            raise TimeoutError("a callback of the subscription is still running")


class Subscription:
    """Readers that run under one marker. `Log.register_reader` returns it."""

    def __init__(self, registration: Registration) -> None:
        self._registration, self._coordinator = registration, registration.coordinator

    def wait_until_caught_up(self, timeout: Duration | None = None) -> None:
        """Wait until the marker has passed the log's present end, whoever owns the lanes.

        It waits for retries, but not for messages that are scheduled for later.
        """
        deadline = Deadline(check_timeout(timeout))
        self._coordinator.refuse_own_callback()
        self._coordinator.wait_until_caught_up(self._registration, deadline)

    def wait(self, timeout: Duration | None = None) -> None:
        """Block until the subscription is closed, or raise the error that stopped it."""
        seconds = check_timeout(timeout)
        self._coordinator.refuse_own_callback()
        if not self._registration.ended.wait(seconds):
            raise TimeoutError("the subscription is still running")
        self._coordinator.raise_error()

    def close(self, timeout: Duration | None = None) -> None:
        """Let running callbacks return, save the marker and stop.

        From a callback of this log, or a signal handler that interrupted it, it only asks for that.
        """
        deadline = Deadline(check_timeout(timeout))
        process.check_fork()
        self._registration.stop()
        if not self._coordinator.log_is_calling():
            self._registration.join(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Coordinator:
    def __init__(
        self,
        source: Source,
        marker: ReadMarker,
        callbacks: Sequence[Callback],
        *,
        options: ReaderOptions,
        set_aside: SetAside | None,
        flush: Callable[[Deadline], bool],
        log_is_calling: Callable[[], bool],
    ) -> None:
        """`flush` waits until what the log has accepted is stored."""
        self.source, self.name, self.options = source, marker.identifier, options
        self.log_is_calling = log_is_calling
        self.error: BaseException | None = None
        self.registrations = [Registration(self, callbacks)]
        self.whole = Registration(self, ())
        """It ends when nothing of the subscription is left."""
        self._flush = flush
        self._group = Group(source, marker, Style(options.order))
        self._dispatcher = Dispatcher(self._group, callbacks, options, set_aside, self._on_error)
        self._leaving: list[Registration] = []
        self._registering = new_lock()
        self._listening = Holder()
        self._workers: Workers | None = None
        self._hangs, self._is_hung = HangDetector(), False
        self._given_up = Flag()
        """Set once an abandoned subscription holds only the lanes whose callbacks run."""
        self._error_raised = False
        self._complaint: str | None = None
        self._clock_offset = now_us() / 1e6 - steady()
        self._recheck = Deadline(source.store.recheck_seconds)
        self._tickets = itertools.count()
        """Whoever draws the first, the thread or `cancel`, ends the subscription."""

    def start(self) -> None:
        """Call `cancel` if this raises."""
        self._group.join(shares=True)
        start_thread(new_thread("kvlog-subscription", self._run))

    def cancel(self) -> None:
        """After an interrupted `start`, the thread may or may not come to run."""
        self.stop()
        self._run()
        self.whole.ended.wait(_GIVING_UP_WAIT)

    # Readers come and go.

    def add(self, callbacks: Sequence[Callback]) -> Registration | None:
        """None if it is too late. A reader that is here already still gets each message once."""
        with self._registering:
            present = self._dispatcher.callbacks
            own = (
                next((old for old in present if old.is_for(new.reader)), new) for new in callbacks
            )
            if self.stopping:
                return None
            self.registrations += (registration := Registration(self, list(own)),)
            self._take_callbacks()
        return registration

    def remove(self, registration: Registration) -> None:
        """Safe in a signal handler."""
        with self._registering:
            if self.registrations == [registration]:
                self.stop()
            elif registration in self.registrations and not self.stopping:
                self._leaving += (registration,)
                self.registrations = list(r for r in self.registrations if r is not registration)
                self._take_callbacks()

    def remove_reader(self, reader: object) -> list[Registration]:
        """Returns what ends once it is out of use."""
        ending = []
        with self._registering:
            for registration in () if self.stopping else self.registrations:
                theirs = list(each for each in registration.callbacks if each.is_for(reader))
                if rest := tuple(each for each in registration.callbacks if each not in theirs):
                    registration.callbacks, registration = rest, Registration(self, theirs)
                    self.registrations = [*self.registrations, registration]
                ending += [registration] * bool(theirs)
                self.remove(registration)
        return ending

    def _take_callbacks(self) -> None:
        every = (each for registration in self.registrations for each in registration.callbacks)
        self._dispatcher.callbacks = tuple(dict.fromkeys(every))
        self._dispatcher.interrupt()
        self._dispatcher.attention.set()

    # Ending.

    @property
    def stopping(self) -> bool:
        return self._dispatcher.stopping

    @property
    def is_lingering(self) -> bool:
        """Whether it still waits for a callback on which closing has given up."""
        return self._dispatcher.abandoned and not self.whole.ended.is_set

    def stop(self) -> None:
        """Takes no lock, so it is safe anywhere."""
        self._dispatcher.stop()
        self._dispatcher.attention.set()

    def join(self, deadline: Deadline) -> None:
        dispatcher, stuck = self._dispatcher, {}
        try:
            self.whole.ended.wait(0 if dispatcher.abandoned else deadline.left())
        finally:  # also on KeyboardInterrupt, after which the log is closed
            if not (self.whole.ended.is_set or dispatcher.abandoned):
                stuck, dispatcher.abandoned = dispatcher.calls.copy(), True
                dispatcher.attention.set()
                self._given_up.wait(_GIVING_UP_WAIT)
                self.whole.ended.wait(_POLL_INTERVAL)
        if stuck:
            places = (
                owned.lane.describe() if owned else "update_state" for owned in stuck.values()
            )
            raise TimeoutError(f"a callback is stuck in {'; '.join(dict.fromkeys(places))}")
        if not self._error_raised:
            self.raise_error()

    def raise_error(self) -> None:
        if self.error is not None:
            self._error_raised = True
            raise self.error

    @property
    def forgettable(self) -> bool:
        return self.whole.ended.is_set and (self.error is None or self._error_raised)

    def after_fork(self) -> None:
        """The readers stay with the parent; in the child this is a closed subscription."""
        self._registering, self._error_raised = new_lock(), True
        self.stop()
        for registration in (self.whole, *self.registrations, *self._leaving):
            registration.ended.is_set = True

    def _on_error(self, error: BaseException) -> None:
        if self.error is None and not isinstance(error, ReaderGone):
            self.error = error
            what = "log %r: a subscription stopped"
            logger.error(what, self.source.name, exc_info=error, extra={RAISED: True})
        self.stop()

    # Waiting.

    def refuse_own_callback(self) -> None:
        process.check_fork()
        if self._workers and threading.current_thread() in self._workers.threads:
            raise ConfigError("a callback cannot wait for its own subscription")

    def wait_until_caught_up(self, registration: Registration, deadline: Deadline) -> None:
        self._check_running(registration)
        if not self._flush(deadline):
            raise TimeoutError("the log is still storing what it has accepted")
        self.source.follow()
        infos, since_us = self.source.infos(), now_us()
        further = {lane: self.source.extensions(lane, info) for lane, info in infos.items()}
        ends = {lane: info.end for lane, info in infos.items()}
        while ends:
            self._wait_for(ends, since_us, registration, deadline)
            ends = {lane: end for lane in ends if (end := next(further[lane], 0))}

    def _wait_for(
        self, ends: dict[int, int], since_us: int, registration: Registration, deadline: Deadline
    ) -> None:
        wakeup, tickets = Wakeup(), dict[int, int]()
        try:
            self._dispatcher.waiters += (wakeup,)
            has_ended = registration.ended.is_set
            while ends := self._still_behind(ends, since_us, tickets):
                if has_ended:
                    self._check_running(registration)
                if deadline.passed():
                    raise TimeoutError(f"the marker is still {self._lag(ends)} messages behind")
                wakeup.wait(deadline.left_up_to(_POLL_INTERVAL))
                has_ended = registration.ended.is_set
                continue  # for signals: see threads.py
        finally:
            self._dispatcher.waiters.remove(wakeup)

    def _lag(self, ends: dict[int, int]) -> int:
        lanes, saved = self._group.lanes.copy(), self._group.seen
        return sum(
            end - (lanes[n].saved if n in lanes else saved[n]).position for n, end in ends.items()
        )

    def _check_running(self, registration: Registration) -> None:
        if registration.ended.is_set:
            self.raise_error()
            raise LogClosedError("the subscription is closed")

    def _still_behind(
        self, ends: dict[int, int], since_us: int, tickets: dict[int, int]
    ) -> dict[int, int]:
        """It changes no lane, since a signal may raise anywhere in this thread."""
        dispatcher, ends = self._dispatcher, self._group.known_behind(ends)
        own = {}
        with dispatcher.lock:
            ticket = 0
            for number in ends.keys() & dispatcher.lanes.keys():
                lane = dispatcher.lanes[number].lane
                if number not in tickets and lane.progress.has_passed(ends[number], since_us):
                    ticket = tickets[number] = ticket or dispatcher.saver.ask()
                    dispatcher.attention.set()
                own[number] = lane.saved.position >= ends[number] or (
                    lane.held()
                    and tickets.get(number, dispatcher.saver.asked + 1) <= dispatcher.saver.saved
                )
        others = dict(item for item in ends.items() if item[0] not in own)
        members, share = self._group.members, self._group.own_share
        if not self.whole.ended.is_set and (len(members) > 1 or not others.keys() <= share):
            with contextlib.suppress(StoreBusyError):
                others = self._group.behind(others, since_us)
        return others | dict((number, ends[number]) for number in own if not own[number])

    # On its own thread.

    def _run(self) -> None:
        if next(self._tickets):
            return
        pid, dispatcher = process.pid, self._dispatcher
        try:
            with contextlib.closing(self._group), contextlib.closing(self._listening):
                if not self.stopping:
                    self._lead(pid)
        except BaseException as error:
            self._on_error(error)
        finally:
            if self._workers and process.pid == pid:
                self._workers.close(wait=not (dispatcher.abandoned or dispatcher.calls))
            self._given_up.set()
            for registration in (self.whole, *self.registrations, *self._leaving):
                registration.end()

    def _lead(self, pid: int) -> None:
        dispatcher, next_tick = self._dispatcher, 0.0
        self._listening.keep(listener := self.source.store.listen(self.source.read_interval))
        dispatcher.listen_to(listener)
        workers = self._workers = Workers(self.source, dispatcher, listener)
        while process.pid == pid:  # under gevent, a forked child would go on with it
            if steady() >= next_tick:
                next_tick = steady() + REBALANCE_INTERVAL
                self._tick()
            self._save()
            self._part()
            if self.stopping and not dispatcher.lanes:
                return
            with dispatcher.lock:
                workers.engage()
                active = (each.leaving or each.lane.is_dirty for each in dispatcher.lanes.values())
                dispatcher.dozing = not (self._leaving or dispatcher.calls or any(active))
            emit_postponed()
            idle = self._group.interval(_IDLE_INTERVAL) - REBALANCE_INTERVAL
            dispatcher.attention.wait(next_tick - steady() + idle * dispatcher.dozing)

    def _tick(self) -> None:
        dispatcher, offset = self._dispatcher, now_us() / 1e6 - steady()
        with dispatcher.lock:
            dispatcher.interrupt()  # so that lanes with slow callbacks take turns
            dispatcher.turn_is_over = bool(dispatcher.calls) and self.options.order != "lane"
            hung = self._hangs.hung(dispatcher.calls, steady())
            self._is_hung = dispatcher.is_blocked_by(len(hung))
            for call, seconds in hung.items():
                self._report(call, dispatcher.calls[call], seconds)
            if abs(offset - self._clock_offset) > _CLOCK_JUMP or self._recheck.passed():
                self._clock_offset = offset
                self._recheck = Deadline(self.source.store.recheck_seconds)
                for owned in dispatcher.lanes.values():
                    owned.lane.progress.has_more = True
                    dispatcher.look_at(owned)
            dispatcher.saver.ask()
        try:
            self._rebalance()
            self._complaint = None
        except StoreBusyError as error:
            if self._complaint != str(error):
                logger.warning("log %r: %s; trying again", self.source.name, error)
            self._complaint = str(error)
        except Exception as error:
            with dispatcher.lock:
                dispatcher.fail(error)

    def _report(self, call: Call, owned: Owned | None, seconds: float) -> None:
        where, what = f"log {self.source.name!r}", "update_state"
        if owned and (message := call.message):
            lane, offset = owned.lane, message.offset or 0
            if lane.stuck and lane.stuck.offset < offset:
                return
            lane.note_stuck(Stuck(offset, now_us() - round(seconds * 1e6)))
            where, what = lane.describe(), f"the callback for the message at {name_of(message)}"
        if not call.is_reported:
            call.is_reported, stack = True, stack_of(call)
            logger.warning("%s: %s has run for %.0f s", where, what, seconds, extra={STACK: stack})

    def _rebalance(self) -> None:
        dispatcher, group = self._dispatcher, self._group
        if self.stopping:  # a close that waits must not leave the other lanes without a reader
            with contextlib.suppress(Exception):  # it may be what has stopped the subscription
                if dispatcher.calls:
                    group.share()
                    group.withdraw(True)
            return
        was_withdrawn = group.withdrawn
        movable = was_withdrawn or not all(owned.runs for owned in dispatcher.lanes.values())
        with contextlib.suppress(StoreError):  # such as a full disk: it then keeps its lanes
            group.withdraw(movable and self._is_hung)
        if group.withdrawn and not was_withdrawn:
            what = "log %r: the callbacks of marker %r do not return; offering its other lanes"
            logger.info(what, self.source.name, self.name)
        group.rebalance(self._give_up, self._take_on)
        with dispatcher.lock:
            dispatcher.skip([member.skips for member in group.members if member.skips])
        for owned in dispatcher.lanes.values():
            self._forget_removed(owned)

    def _forget_removed(self, owned: Owned) -> None:
        with contextlib.suppress(KvlogError):  # whoever fetches from the lane reports it
            if owned.lane.forget_removed(self._dispatcher.lock, owned.running):
                with self._dispatcher.lock:
                    self._dispatcher.look_at(owned)

    def _take_on(self, lane: Lane) -> None:
        try:
            suspicion = Suspicion.of(lane, self.options)
        except BaseException:
            self._group.release(lane.number)
            raise
        with self._dispatcher.lock:
            self._dispatcher.add(lane, suspicion)
            assert self._workers is not None
            self._workers.engage()

    def _give_up(self, lane: Lane) -> None:
        with self._dispatcher.lock:
            owned = self._dispatcher.lanes[lane.number]
            if not (self._group.withdrawn and owned.runs):
                self._dispatcher.leave(owned)

    def _save(self) -> None:
        """With `update_state`, that is left to a reader thread, so that it takes a slot."""
        dispatcher = self._dispatcher
        with dispatcher.lock:
            for owned in dispatcher.lanes.values():
                if not owned.leaving and (self.stopping or not owned.lane.held()):
                    dispatcher.leave(owned)
                if owned.leaving and (
                    dispatcher.abandoned or not (owned.runs or owned.is_fetching)
                ):
                    owned.last_ticket = owned.last_ticket or dispatcher.saver.ask()
            for registration in self._leaving:
                if not (registration.ticket or dispatcher.uses(registration.callbacks)):
                    registration.ticket = dispatcher.saver.ask()
            leaving = list(owned for owned in dispatcher.lanes.values() if owned.leaving)
        for owned in leaving:
            self._forget_removed(owned)
        with dispatcher.lock:
            chore = (
                dispatcher.saver.begin_notes(self._group.lanes.values())
                if dispatcher.saver.hooks(dispatcher.callbacks)
                else dispatcher.begin_save()
            )
        if chore:
            chore.perform()
            with dispatcher.lock:
                dispatcher.settle(chore)

    def _part(self) -> None:
        """From the lanes and the readers whose last save is over."""
        dispatcher = self._dispatcher
        for executor in {
            each.executor for call in dispatcher.calls.copy() for each in call.callbacks
        }:
            if executor:
                executor.check(stopping=self.stopping, abandoned=dispatcher.abandoned)
        with dispatcher.lock:
            in_vain = bool(dispatcher.saver.hooks(dispatcher.callbacks)) and (
                self._is_hung or dispatcher.abandoned
            )
            saved = [
                owned
                for owned in dispatcher.lanes.values()
                if owned.last_ticket and (in_vain or dispatcher.saver.is_over(owned.last_ticket))
            ]
            for registration in self._leaving.copy():
                if 0 < registration.ticket <= dispatcher.saver.tried:
                    self._leaving.remove(registration)
                    dispatcher.forget_readers()
                    registration.end()
            is_given_up = dispatcher.abandoned and len(saved) == len(dispatcher.lanes)
            free = self.options.order == "none"
            parting = [owned.lane for owned in saved if free or not owned.runs]
            for lane in parting:
                del dispatcher.lanes[lane.number]
        for lane in parting:
            if not lane.held():
                logger.warning(
                    "%s: the lane was taken over; unsaved messages come again", lane.describe()
                )
            self._group.release(lane.number)
        if is_given_up:
            self._given_up.set()
