"""Decides what a subscription or a drain does next, over all its lanes. It has no threads.

A driver asks for the `next` task, performs it, and has it `settle`d. A task is a `Call` of users'
code, which takes one of `concurrency` slots, or a `Chore`: a fetch, a verdict, a save or a wait.

Rules:

- The driver holds `lock` for every method that does not say otherwise. None of them blocks.
- There is one save at a time, for all lanes. It covers what was finished before `update_state`.
- A lane hands out at most `read_batch_size` messages beyond its last save.
- Memory follows `concurrency`: only so many lanes keep the rest of a large batch between turns.
"""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kvlog_readers.callbacks import Callback, ReaderGone, Retry, UnawaitedError, describe, may_pass
from kvlog_readers.calls import Call, Run, Served, StateUpdate
from kvlog_readers.group import Group
from kvlog_readers.lane import LARGE_BYTES, Lane, Plan
from kvlog_readers.messages import Batch
from kvlog_readers.options import DEFAULT_BACKOFF, ReaderOptions
from kvlog_readers.retries import DIED, Fate, Retries, SetAside, Verdict
from kvlog_readers.suspects import Suspicion
from kvlog_store.backoff import Backoff
from kvlog_store.clock import now_us, steady
from kvlog_store.diagnostics import logger, postpone_under
from kvlog_store.errors import StoreBusyError
from kvlog_store.protocol import Listener
from kvlog_store.records import Stuck
from kvlog_store.rows import Row
from kvlog_store.threads import Wakeup, new_lock

_KEPT_BYTES = 32 * 1024 * 1024
"""What the jobs that are in line behind a running one may hold, for all lanes together."""
_LONGEST_WAIT = 60.0


class Chore:
    """Work that may block, and what follows it under the lock."""

    result: Any = None
    error: BaseException | None = None

    def __init__(self, work: Callable[[], object], then: "Callable[[Chore], None]") -> None:
        self._work, self.then = work, then

    def perform(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error


class Owned:
    """What the dispatcher knows of a lane."""

    def __init__(self, lane: Lane, suspicion: Suspicion | None) -> None:
        self.lane, self.suspicion = lane, suspicion
        self.runs: set[Run] = set()
        """Those that are taken, until their fate is known."""
        self.is_fetching = self.has_had_turn = self.leaving = False
        self.last_ticket = 0
        """That of the save after which it is released."""
        self.served: Served = {}
        self.failed: Served = {}
        self.skips: set[int] = set()
        self.doomed: set[int] = set()
        self.singly_until = 0
        """The end of a batch that has failed, whose messages now come one at a time."""
        self.alarm_at = math.inf
        self.backoff = Backoff(*DEFAULT_BACKOFF)

    @property
    def is_busy(self) -> bool:
        return bool(self.runs) or self.is_fetching

    def running(self) -> list[int]:
        return [run.messages.offsets[0] for run in self.runs]


class Dispatcher:
    def __init__(
        self,
        group: Group,
        callbacks: Sequence[Callback],
        options: ReaderOptions,
        set_aside: SetAside | None,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`on_error` gets each error that must stop the reader, under the lock."""
        self.lock = new_lock()
        postpone_under(self.lock)
        self.callbacks = tuple(callbacks)
        """Anyone may replace these."""
        self.stopping = self.abandoned = False
        """Anyone may set these. Once it is abandoned, a failure does not count."""
        self.lanes: dict[int, Owned] = {}
        self.calls: dict[Call, Owned | None] = {}
        self.delivered = 0
        self.attention = Wakeup()
        """It is set when a save ends or a leaving lane falls quiet, and else only if `dozing`."""
        self.dozing = self.turn_is_over = False
        self.waiters: list[Wakeup] = []
        self.asked = self.tried = self.saved = 0
        """Tickets: the last save that was asked for, that has ended, and that has succeeded."""
        self.save_error: BaseException | None = None
        self.listening_until = -1.0
        self._group, self.options, self._on_error = group, options, on_error
        self._retries = Retries(options, set_aside)
        self._listener: Listener | None = None
        self._ready: collections.OrderedDict[Owned | None, None] = collections.OrderedDict()
        """The lanes that may have work, in turn. None stands for looking at the log's growth."""
        self._chores: collections.deque[Call | Chore] = collections.deque()
        self._alarms: list[tuple[float, int]] = []
        self._large: set[Owned] = set()
        self._short_of_room: list[Owned] = []
        self._running_keys: dict[bytes, list[tuple[Owned, int]]] = {}
        self._unsaved_readers: set[Callback] = set()
        self._update: tuple[list[Plan], int, set[Callback]] | None = None
        """What the save that is under way covers."""
        self._save_backoff, self._save_after = Backoff(*DEFAULT_BACKOFF), 0.0
        self._suspect: tuple[Owned, Run] | None = None
        self._barrier = 0
        """No run starts until the save with this ticket has succeeded."""
        self._batch_size, self._decode = group.source.read_batch_size, bool(group.source.codec)

    # Lanes.

    def listen_to(self, listener: Listener) -> None:
        self._listener, self._ready[None] = listener, None

    def add(self, lane: Lane, suspicion: Suspicion | None) -> None:
        lane.progress.most_kept = self._batch_size
        lane.progress.most_kept_bytes = _KEPT_BYTES // len(lane.source.lanes)
        owned = self.lanes[lane.number] = Owned(lane, suspicion)
        self.look_at(owned)

    def look_at(self, owned: Owned) -> None:
        """It may have work now."""
        if not (owned.is_fetching or owned.leaving):
            self._ready[owned] = None

    def leave(self, owned: Owned) -> None:
        """Start nothing more in the lane."""
        owned.leaving = True
        self._ready.pop(owned, None)
        self._free_room(owned)
        for run in owned.runs:
            run.interrupted = True
        if (suspect := self._suspect) and suspect[0] is owned and not suspect[1].thread:
            self._conclude(*suspect, 0, Verdict(Fate.AGAIN))

    def is_over(self, owned: Owned) -> bool:
        """Whether the last save of a lane that is leaving has ended, well or not."""
        return owned.last_ticket <= self.tried and self._update is None

    def uses(self, callbacks: Collection[Callback]) -> bool:
        """Whether a call has one of these readers that has left."""
        gone = set(callbacks).difference(self.callbacks)
        calls = itertools.chain(self.calls, *(owned.runs for owned in self.lanes.values()))
        return any(gone.intersection(call.callbacks) for call in calls)

    def forget_readers(self) -> None:
        """The messages that waited for those that have left go on."""
        for owned in self.lanes.values():
            for callback in {*owned.served, *owned.failed}.difference(self.callbacks):
                owned.served.pop(callback, None)
                owned.lane.progress.hurry(owned.failed.pop(callback, ()))
                self.look_at(owned)

    def skip(self, messages: Collection[tuple[int, int]]) -> None:
        """These lanes' offsets become dead letters, once they are not running."""
        for number, owned in self.lanes.items():
            old, owned.skips = owned.skips, {at for lane, at in messages if lane == number}
            if owned.skips - old:
                owned.lane.progress.hurry(owned.skips - old)
                self.look_at(owned)

    # Choosing.

    def has_more(self) -> bool:
        """Whether another thread might get a task."""
        is_free = len(self.calls) < self.options.concurrency
        return bool(self._chores or (is_free and (self._ready or self._must_save())))

    def is_active(self) -> bool:
        return bool(self.calls) or any(o.leaving or o.lane.is_dirty for o in self.lanes.values())

    def slots(self) -> int:
        return 1 if self._suspect else self.options.concurrency

    def is_overslept(self) -> bool:
        """Whether the thread that listens would miss an alarm."""
        return bool(self._alarms) and self._alarms[0][0] < self.listening_until

    def put_back(self, chore: Chore) -> None:
        self._chores.appendleft(chore)

    def next(self) -> Call | Chore | None:
        while True:
            if self._chores:
                return self._chores.popleft()
            if len(self.calls) >= self.options.concurrency:
                return None
            if self.asked > self.saved and (saving := self.begin_save()):
                return saving
            if self.stopping or self.saved < self._barrier:
                return None
            if self._suspect is not None:
                if self.calls or self._suspect[1].thread:
                    return None
                if self._suspect[1].is_accused:
                    return self._start(*self._suspect)
                self._accuse(*self._suspect)
                continue
            if self._alarms and self._alarms[0][0] <= steady():
                self._ring()
            if not self._ready:
                return None
            owned = next(iter(self._ready))
            if self.turn_is_over:
                self.turn_is_over = False
                self._ready.move_to_end(owned)
                if owned is not None and len(self._ready) > 1:
                    self._limit_memory(owned)
            elif owned is None:
                del self._ready[None]
                return self._listening()
            elif (task := self._task_of(owned)) is not None:
                return task

    def _task_of(self, owned: Owned) -> Call | Chore | None:
        lane, callbacks = owned.lane, self.callbacks
        progress, now, steady_us = lane.progress, now_us(), int(steady() * 1e6)
        room = self._batch_size - progress.changes + lane.saved_changes
        if room <= 0 or not lane.held():  # the save, or the lane's release, brings it back
            del self._ready[owned]
            self.ask_to_save()
            return None
        if (suspicion := owned.suspicion) is not None:
            if suspicion.is_over(lane, owned.running(), now, steady_us):
                owned.suspicion, lane.recovering = None, False
            elif suspicion.alone:
                room = 1
        if progress.unread < owned.singly_until or owned.skips:
            room = 1
        whole = callbacks[0].batched and not self.options.max_attempts
        messages = progress.take(now, steady_us, room, whole)
        if messages is None or progress.order == "lane":
            del self._ready[owned]
        if messages is not None:
            return self._run_of(owned, messages, callbacks)
        if progress.wanted >= 0 and owned.has_had_turn:
            owned.has_had_turn, self._ready[owned] = False, None
            return None
        if progress.wanted >= 0:
            owned.is_fetching = True
            fetch = functools.partial(lane.fetch, *lane.want())
            return Chore(fetch, functools.partial(self._on_fetched, owned))
        if self._large:
            self._limit_memory(owned)
        if lane.fetcher.holding:
            self._set_alarm(owned, lane.source.read_interval)
        if (wait_us := progress.wait_us(now, steady_us)) is not None:
            self._set_alarm(owned, wait_us / 1e6)
        for waiter in self.waiters:
            waiter.set()
        return None

    def _run_of(
        self, owned: Owned, messages: Batch[Any], callbacks: Sequence[Callback]
    ) -> Call | Chore | None:
        run, offset = Run(messages, callbacks, owned.served, self._decode), messages.offsets[0]
        if self.options.order == "key" and (key := messages[0].key) is not None:
            if key in self._running_keys:  # in another lane, through `buckets` or `partition=`
                self._running_keys[key].append((owned, offset))
                return None
            run.key, self._running_keys[key] = key, []
        owned.runs.add(run)
        limit, rows = self.options.max_attempts, owned.lane.rows
        row = run.row = (rows and rows.get(offset)) or run.row
        is_accused = row.error == DIED and limit is not None
        is_guilty = limit is not None and is_accused and row.attempts >= limit
        if is_guilty or offset in owned.skips or offset in owned.doomed:
            work = functools.partial(self._retries.give_up, owned.lane, messages[0], row, Fate.GONE)
            return Chore(work, functools.partial(self._on_verdict, owned, run, 0))
        if (suspicion := owned.suspicion) is not None and suspicion.alone:
            suspicion.alone -= 1
            is_accused = True
        if is_accused and len(messages) == 1:
            self._suspect = owned, run
            return None
        return self._start(owned, run)

    def _start(self, owned: Owned, run: Run) -> Run:
        self.calls[run], run.thread = owned, -1
        run.interrupted = self.stopping
        if self.dozing:
            self.dozing = False
            self.attention.set()
        return run

    def _accuse(self, owned: Owned, run: Run) -> None:
        progress, run.is_accused = owned.lane.progress, True
        progress.done(run.messages, 0)
        progress.retry(run.messages.offsets[0], Row(0, run.row.attempts + 1, DIED))
        self._barrier = self.ask_to_save()

    def _limit_memory(self, owned: Owned) -> None:
        progress = owned.lane.progress
        if progress.unread_bytes <= LARGE_BYTES:
            self._free_room(owned)
        elif owned in self._large or len(self._large) < self.options.concurrency:
            self._large.add(owned)
        else:
            progress.forget_unread()
            self._ready.pop(owned, None)
            self._short_of_room.append(owned)

    def _free_room(self, owned: Owned) -> None:
        if owned in self._large:
            self._large.remove(owned)
            while self._short_of_room:
                self.look_at(self._short_of_room.pop(0))

    # Waiting.

    def _set_alarm(self, owned: Owned, seconds: float) -> None:
        if (at := steady() + seconds) < owned.alarm_at - 0.001:
            owned.alarm_at = at
            heapq.heappush(self._alarms, (at, owned.lane.number))

    def _ring(self) -> None:
        now = steady()
        while self._alarms and self._alarms[0][0] <= now:
            at, number = heapq.heappop(self._alarms)
            if (owned := self.lanes.get(number)) and owned.alarm_at == at:
                owned.alarm_at = math.inf
                owned.lane.progress.has_more |= owned.lane.fetcher.holding
                self.look_at(owned)

    def _listening(self) -> Chore:
        assert self._listener is not None
        now = steady()
        until = (
            min(now + _LONGEST_WAIT, self._alarms[0][0]) if self._alarms else now + _LONGEST_WAIT
        )
        self.listening_until = now if self._ready else until
        wait = functools.partial(self._listener.wait, max(0.0, self.listening_until - now))
        return Chore(wait, self._on_listened)

    def _on_listened(self, chore: Chore) -> None:
        self.listening_until = -1.0
        if chore.error is not None:
            self.fail(chore.error)
        elif chore.result:
            self._group.active_at = steady()
            for number, end in chore.result.items():
                if (owned := self.lanes.get(number)) is not None:
                    owned.lane.known_end, owned.lane.progress.has_more = end, True
                    self.look_at(owned)
            if self.dozing:
                self.dozing = False
                self.attention.set()
        self._ready[None] = None

    # Settling.

    def settle(self, task: Call | Chore) -> None:
        if isinstance(task, Chore):
            task.then(task)
        elif (owned := self.calls.pop(task)) is None:
            self._on_updated(task)
        else:
            assert isinstance(task, Run)
            self._on_run(owned, task)

    def fail(self, error: BaseException, owned: Owned | None = None) -> None:
        """Stop. An error that belongs to no lane is saved in each."""
        for each in (
            () if isinstance(error, ReaderGone) else [owned] if owned else self.lanes.values()
        ):
            each.lane.complain(describe(error), lasting=True)
        self._on_error(error)

    def _on_fetched(self, owned: Owned, chore: Chore) -> None:
        owned.is_fetching, lane = False, owned.lane
        if chore.error is None:
            lane.offer(chore.result)
            owned.backoff.reset()
            self.look_at(owned)
            if not owned.leaving and chore.result[0].batch is not None:
                self._ready.move_to_end(owned, last=False)
                owned.has_had_turn = lane.progress.order != "lane"
        elif isinstance(chore.error, StoreBusyError) and self.options.retries:
            lane.progress.has_more = True
            self._set_alarm(owned, owned.backoff.next())
            logger.warning("%s: %s; trying again", lane.describe(), chore.error)
        else:
            self.fail(chore.error, owned)
        if owned.leaving:
            self.attention.set()

    def _on_run(self, owned: Owned, run: Run) -> None:
        count, error = run.finished(is_over=True), run.error
        self.delivered += count
        self._unsaved_readers.update(run.callbacks)
        if error is None or self.abandoned:
            self._conclude(owned, run, count, None if error is None else Verdict(Fate.AGAIN))
            return
        if isinstance(error, UnawaitedError):
            self.fail(error, owned)
        elif not (may_pass(error) and self.options.retries):
            self._on_error(error)
        message, row = run.messages[count], Row() if count else run.row
        judge = functools.partial(self._retries.judge, owned.lane, run, message, row)
        self._chores.append(Chore(judge, functools.partial(self._on_verdict, owned, run, count)))

    def _on_verdict(self, owned: Owned, run: Run, count: int, chore: Chore) -> None:
        verdict, offset = chore.result or Verdict(Fate.AGAIN), run.messages.offsets[count]
        if verdict.fate is Fate.EXCUSED:
            owned.served.setdefault(run.culprit or run.callbacks[0], set()).add(offset)
            if all(offset in owned.served.get(each, ()) for each in run.callbacks):
                verdict = Verdict(Fate.GONE)
        self._conclude(owned, run, count, verdict)
        if chore.error is not None:
            self.fail(chore.error, owned)

    def _conclude(self, owned: Owned, run: Run, count: int, verdict: Verdict | None) -> None:
        lane, offsets = owned.lane, run.messages.offsets
        owned.runs.discard(run)
        if run.key is not None:
            for other, offset in self._running_keys.pop(run.key):
                other.lane.progress.resume(offset)
                self.look_at(other)
        if verdict is not None and verdict.fate is Fate.GONE:
            count, verdict = count + 1, None
            owned.doomed.discard(offsets[count - 1])
            for each in self.lanes.values() if run.row.error == DIED else ():
                if each.suspicion and each.lane.recovering:  # the culprit is found
                    each.suspicion.alone = 0
        lane.progress.done(run.messages, count)
        for unfinished in itertools.chain(owned.served.values(), owned.failed.values()):
            unfinished.difference_update(offsets[:count])
        if lane.stuck is not None and lane.stuck.offset in offsets[:count]:
            lane.stuck = None
        if verdict is not None:
            self._put_off(owned, run, count, verdict)
        if self._suspect is not None and self._suspect[1] is run:
            self._suspect, self._barrier = None, self.ask_to_save()
        elif lane.recovering:
            self.ask_to_save()
        if owned.leaving:
            owned.last_ticket = 0
            self.attention.set()
        else:
            self.look_at(owned)
            if lane.progress.order == "lane" and (self._large or lane.progress.unread_bytes):
                self._limit_memory(owned)

    def _put_off(self, owned: Owned, run: Run, count: int, verdict: Verdict) -> None:
        lane, offset, error = owned.lane, run.messages.offsets[count], run.error
        progress, culprit = lane.progress, run.culprit or run.callbacks[0]
        if run.size > 1 and self.options.max_attempts:
            owned.singly_until = run.messages.offsets[count + run.size - 1] + 1
            lane.recovering |= isinstance(error, SystemExit)  # so the next owner goes singly too
        if verdict.fate is Fate.AGAIN:
            if run.is_accused:
                progress.retry(offset, run.row)
            progress.resume(offset)
            return
        if verdict.fate is Fate.DOOMED:
            owned.doomed.add(offset)
        elif len(run.callbacks) > 1:
            owned.failed.setdefault(culprit, set()).add(offset)
        progress.retry(offset, verdict.row)
        progress.resume(offset, int((steady() + verdict.pause) * 1e6))
        is_stuck = (
            verdict.row.error and progress.holds_up_others(offset) and not isinstance(error, Retry)
        )
        if is_stuck and (lane.stuck is None or offset < lane.stuck.offset):
            lane.stuck = Stuck(offset, now_us())
        elif not is_stuck and lane.stuck is not None and lane.stuck.offset == offset:
            lane.stuck = None

    # Saving.

    def ask_to_save(self) -> int:
        self.asked += 1
        return self.asked

    def give_way_to_last_save(self) -> None:
        """For a driver whose task an interrupt may have cut off."""
        self.stopping, self._update = True, None
        self.calls.clear()
        self._chores.clear()
        self.ask_to_save()

    def hooks(self) -> list[Callback]:
        """Whose `update_state` comes before a save. Those that have left since the last count."""
        every = dict.fromkeys((*self.callbacks, *self._unsaved_readers))
        return list(callback for callback in every if callback.update_state)

    def _must_save(self) -> bool:
        if self.asked <= self.saved or self._update is not None:
            return False
        if self.stopping:
            return self.asked > self.tried and not (self.abandoned and self.hooks())
        return steady() >= self._save_after

    def begin_notes(self) -> Chore | None:
        """A save that moves no marker, and so needs no `update_state`."""
        lanes = list(owned.lane for owned in self.lanes.values() if owned.lane.has_notes)
        if self._update is not None or not lanes:
            return None
        self._update = (plans := list(map(Lane.plan_notes, lanes))), 0, set()
        return self._storing(plans)

    def begin_save(self) -> Call | Chore | None:
        """If one has been asked for."""
        if not self._must_save():
            return None
        plans = []
        for owned in list(owned for owned in self.lanes.values() if owned.lane.is_dirty):
            if plan := self._plan(owned):
                plans.append(plan)
            else:
                self.look_at(owned)
        if not plans:
            self.tried = self.saved = self.asked
            self._tell_of_save()
            return None
        hooks, self._update = self.hooks(), (plans, self.asked, self._unsaved_readers)
        self._unsaved_readers = {each for call in self.calls for each in call.callbacks}
        if not hooks:
            return self._storing(plans)
        self.calls[update := StateUpdate(hooks)] = None
        return update

    def _plan(self, owned: Owned) -> Plan | None:
        in_hand = -1
        for run in owned.runs if owned.lane.progress.is_out else ():
            in_hand = run.messages.offsets[min(run.finished(is_over=False), len(run.messages) - 1)]
        return owned.lane.changed_plan(owned.lane.progress.progress(in_hand))

    def _storing(self, plans: list[Plan]) -> Chore:
        return Chore(functools.partial(self._group.save, plans), self._on_stored)

    def _on_updated(self, update: Call) -> None:
        assert self._update is not None
        if (error := update.error) is None:
            self._chores.append(self._storing(self._update[0]))
            return
        if may_pass(error) and self.options.retries:
            what = "log %r: update_state failed; the marker stays"
            logger.error(what, self._group.source.name, exc_info=error)
            for plan in self._update[0]:
                plan.lane.complain(f"update_state: {describe(error)}", lasting=False)
        else:
            self.fail(error)
        self._end_save(error)

    def _on_stored(self, chore: Chore) -> None:
        if isinstance(chore.error, StoreBusyError) and self.options.retries and not self.stopping:
            name = self._group.source.name
            logger.warning("log %r: %s; trying again", name, chore.error)
        elif chore.error is not None:
            self.fail(chore.error)
        self._end_save(chore.error)

    def _end_save(self, error: BaseException | None) -> None:
        assert self._update is not None
        (plans, ticket, readers), self._update = self._update, None
        self.tried = max(self.tried, ticket)
        self.save_error = error
        if error is not None:
            self._unsaved_readers |= readers
            self._save_after = steady() + self._save_backoff.next()
        elif ticket:
            self.saved, self._save_after = ticket, 0.0
            self._save_backoff.reset()
        for plan in plans:
            if owned := self.lanes.get(plan.lane.number):
                self.look_at(owned)
        self._tell_of_save()

    def _tell_of_save(self) -> None:
        for waiter in (self.attention, *self.waiters):
            waiter.set()
