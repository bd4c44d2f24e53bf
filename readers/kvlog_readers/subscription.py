"""A registered marker: its readers, waiting for it, and closing it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Self

from kvlog_readers.callbacks import Callback, ReaderGone
from kvlog_readers.dispatcher import Dispatcher
from kvlog_readers.group import Group
from kvlog_readers.lane import Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.options import ReaderOptions
from kvlog_readers.retries import SetAside
from kvlog_readers.source import Source
from kvlog_readers.supervisor import Ending, Supervisor
from kvlog_readers.validation import Duration, check_timeout
from kvlog_store import process
from kvlog_store.clock import Deadline, now_us
from kvlog_store.diagnostics import RAISED, logger
from kvlog_store.errors import ConfigError, LogClosedError, StoreBusyError
from kvlog_store.threads import Wakeup, new_lock, new_thread, start_thread

_POLL_INTERVAL = 0.05
_GIVING_UP_WAIT = 2.0


class Registration(Ending):
    """The readers that one call has registered."""

    def __init__(self, coordinator: "Coordinator", callbacks: Sequence[Callback]) -> None:
        super().__init__(callbacks)
        self.coordinator = coordinator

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
        self.whole = Ending(())
        """It ends when nothing of the subscription is left."""
        self._flush = flush
        self._group = Group(source, marker, Style(options.order))
        self._dispatcher = Dispatcher(self._group, callbacks, options, set_aside, self._on_error)
        self._supervisor = Supervisor(self._group, self._dispatcher)
        self._registering = new_lock()
        self._error_raised = False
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
                self._supervisor.leaving += (registration,)
                self.registrations = list(r for r in self.registrations if r is not registration)
                self._take_callbacks()

    def remove_reader(self, reader: object) -> list[Registration]:
        """Returns what ends once it is out of use."""
        ending = []
        with self._registering:
            for registration in () if self.stopping else self.registrations:
                theirs = list(each for each in registration.callbacks if each.is_for(reader))
                rest = tuple(each for each in registration.callbacks if each not in theirs)
                if theirs and rest:
                    registration.callbacks, registration = rest, Registration(self, theirs)
                    self.registrations = [*self.registrations, registration]
                if theirs:
                    ending.append(registration)
                    self.remove(registration)
                continue  # for signals: see threads.py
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
                self._supervisor.given_up.wait(_GIVING_UP_WAIT)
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
        for registration in (self.whole, *self.registrations, *self._supervisor.leaving):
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
        if (workers := self._supervisor.workers) and threading.current_thread() in workers.threads:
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

    def _run(self) -> None:
        if next(self._tickets):
            return
        try:
            self._supervisor.run()
        except BaseException as error:
            self._on_error(error)
        finally:
            for registration in (self.whole, *self.registrations, *self._supervisor.leaving):
                registration.end()
