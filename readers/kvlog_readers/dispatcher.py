"""Decides what a subscription or a drain does next, over all its lanes. It has no threads.

A driver asks for the `next` task, performs it, and has it `settle`d. A task is a `Call` of users'
code, which takes one of `concurrency` slots, or a `Chore`: a fetch, a verdict, a save or a wait.

Rules:

- The driver holds `lock` for every method that does not say otherwise. None of them blocks.
- In the order "lane", `update_state` waits for a slot. In the others it runs beside the jobs.
- A lane hands out at most `read_batch_size` messages beyond its last save.
- Memory follows `concurrency`: only so many lanes keep the rest of a large batch between turns.
"""

import collections
import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kvlog_readers.callbacks import Callback, ReaderGone, UnawaitedError, describe, may_pass
from kvlog_readers.calls import Call, Chore, Run
from kvlog_readers.group import Group
from kvlog_readers.lane import LARGE_BYTES, Lane, Plan
from kvlog_readers.messages import Batch
from kvlog_readers.options import ReaderOptions
from kvlog_readers.owned import Owned
from kvlog_readers.retries import DIED, Fate, Retries, SetAside, Verdict
from kvlog_readers.saving import Saver
from kvlog_readers.suspects import Suspicion
from kvlog_store import clock
from kvlog_store.diagnostics import logger, postpone_under
from kvlog_store.errors import KvlogError, StoreBusyError
from kvlog_store.fs import syscalls
from kvlog_store.protocol import Listener
from kvlog_store.rows import Row
from kvlog_store.threads import Wakeup, new_lock

_KEPT_BYTES = 32 * 1024 * 1024
"""What the jobs that are in line behind a running one may hold, for all lanes together."""
_LONGEST_WAIT = 60.0


class Dispatcher:
    def __init__(
        self,
        group: Group,
        callbacks: Sequence[Callback],
        options: ReaderOptions,
        set_aside: SetAside | None,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`on_error` gets each error that must stop the reader."""
        self.lock, self.options = new_lock(), options
        self.saver = Saver(group, options.retries, self._on_saved)
        postpone_under(self.lock)
        self.callbacks = tuple(callbacks)
        """Anyone may replace these."""
        self.stopping = self.abandoned = False
        """Once it is abandoned, a failure does not count."""
        self.lanes: dict[int, Owned] = {}
        self.calls: dict[Call, Owned | None] = {}
        self.delivered = 0
        self.attention = Wakeup()
        """It is set when a save ends or a leaving lane falls quiet, and by any work if `dozing`."""
        self.dozing = self.turn_is_over = False
        self.waiters: list[Wakeup] = []
        self._group, self._on_error, self._retries = group, on_error, Retries(options, set_aside)
        self._listener: Any = None
        self._listening_until = -1.0
        self._ready: collections.OrderedDict[Owned | None, None] = collections.OrderedDict()
        """The lanes that may have work, in turn. None stands for a look at the log's growth."""
        self._chores: collections.deque[Chore] = collections.deque()
        self._alarms: list[tuple[float, int]] = []
        self._large: set[Owned] = set()
        self._short_of_room: list[Owned] = []
        self._running_keys: dict[bytes, list[tuple[Owned, int]]] = {}
        self._suspect: tuple[Owned, Run] | None = None
        self._barrier = 0
        """No run starts until the save with this ticket has succeeded."""
        self._slots, self._limit = options.concurrency, options.max_attempts or 0
        self._by_key, self._by_lane = options.order == "key", options.order == "lane"
        self._batch_size = group.source.read_batch_size
        self._decode = group.source.codec is not None

    def stop(self) -> None:
        """Takes no lock, so it is safe anywhere."""
        self.stopping, self.saver.is_patient = True, False
        self.interrupt()

    def interrupt(self) -> None:
        """From anywhere: end each run after the message in hand."""
        for call in self.calls.copy():
            call.interrupted = True

    def fail(self, error: BaseException, owned: Owned | None = None) -> None:
        """Stop. An error that belongs to no lane is saved in each."""
        lanes = [owned] if owned else self.lanes.values()
        for each in () if isinstance(error, ReaderGone) else lanes:
            each.lane.complain(describe(error), lasting=True)
        self._on_error(error)

    # Lanes and readers.

    def add(self, lane: Lane, suspicion: Suspicion | None) -> None:
        lane.progress.most_kept = self._batch_size
        lane.progress.most_kept_bytes = _KEPT_BYTES // len(lane.source.lanes)
        owned = self.lanes[lane.number] = Owned(lane, suspicion)
        self.look_at(owned)

    def look_at(self, owned: Owned) -> None:
        """It may have work now."""
        if owned.leaving:
            self.attention.set()
        elif not owned.is_fetching:
            self._ready[owned] = None

    def leave(self, owned: Owned) -> None:
        """Start nothing more in the lane."""
        owned.leaving = True
        self._ready.pop(owned, None)
        self._free_room(owned)
        for run in owned.runs:
            run.interrupted = True
        if (suspect := self._suspect) and suspect[0] is owned and not suspect[1].thread:
            self._conclude(owned, suspect[1], 0, Verdict(Fate.AGAIN))

    def uses(self, callbacks: Collection[Callback]) -> bool:
        """Whether a call has one of these readers that has left."""
        gone = set(callbacks).difference(self.callbacks)
        calls = itertools.chain(self.calls, *[owned.runs for owned in self.lanes.values()])
        return any(gone.intersection(call.callbacks) for call in calls)

    def forget_readers(self) -> None:
        """The messages that waited for those that have left go on."""
        for owned in self.lanes.values():
            for callback in {*owned.served, *owned.failed}.difference(self.callbacks):
                owned.served.pop(callback, None)
                owned.lane.progress.hurry(owned.failed.pop(callback, ()))
                self.look_at(owned)

    def forget_removed(self, owned: Owned) -> None:
        """It may block, and takes the lock itself."""
        with contextlib.suppress(KvlogError):  # whoever fetches from the lane reports it
            if owned.lane.forget_removed(self.lock, owned.running):
                with self.lock:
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
        is_free = len(self.calls) < self._slots
        may_save = (is_free or not self._by_lane) and self.saver.is_due()
        return bool(self._chores or (is_free and self._ready) or may_save)

    def is_blocked_by(self, hung: int) -> bool:
        return hung >= (1 if self._suspect else self._slots)

    def put_back(self, chore: Chore) -> None:
        self._chores.appendleft(chore)

    def next(self) -> Call | Chore | None:
        saver = self.saver
        while True:
            if self._chores:
                return self._chores.popleft()
            is_free = len(self.calls) < self._slots
            may_save = saver.asked > saver.saved and (is_free or not self._by_lane)
            if may_save and (task := self.begin_save()) is not None:
                return task
            if self.stopping or not is_free or saver.saved < self._barrier:
                return None
            if self._suspect is not None:
                suspect, run = self._suspect
                if self.calls or run.thread:
                    return None
                if run.is_accused:
                    return self._start(suspect, run)
                suspect.accuse(run)
                self._barrier = saver.ask()
                continue
            if self._alarms:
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
        lane, callbacks, progress = owned.lane, self.callbacks, owned.lane.progress
        now_us, steady_us = clock.now_us(), int(syscalls.seconds() * 1e6)
        room = self._batch_size - progress.changes + lane.saved_changes
        if room <= 0 or not lane.held():  # the save, or the lane's release, brings it back
            del self._ready[owned]
            self.saver.ask()
            return None
        if owned.suspicion is not None and owned.suspicion.is_over(lane, owned.running()):
            owned.suspicion, lane.recovering = None, False
        is_suspect = owned.suspicion is not None and owned.suspicion.alone > 0
        if is_suspect or owned.skips or progress.unread < owned.singly_until:
            room = 1
        whole = not self._limit and callbacks[0].batched
        messages = progress.take(now_us, steady_us, room, whole)
        if messages is None and not owned.has_had_turn and lane.fetch_at_hand():
            owned.has_had_turn = not progress.in_order
            messages = progress.take(now_us, steady_us, room, whole)
        if messages is None or progress.in_order:
            del self._ready[owned]
        if messages is not None:
            return self._run_of(owned, messages, callbacks, is_suspect)
        if progress.wanted >= 0 and owned.has_had_turn:
            self._ready[owned] = None
        elif progress.wanted >= 0:
            owned.is_fetching = True
            fetch = functools.partial(lane.fetch, *lane.want())
            return Chore(fetch, functools.partial(self._on_fetched, owned))
        else:
            self._rest(owned)
        owned.has_had_turn = False
        return None

    def _run_of(
        self, owned: Owned, messages: Batch[Any], callbacks: tuple[Callback, ...], is_suspect: bool
    ) -> Call | Chore | None:
        run = Run(messages, callbacks, owned.served, self._decode)
        offset = run.offsets[0]
        if self._by_key and (key := messages[0].key) is not None:
            if key in self._running_keys:  # in another lane, through `buckets` or `partition=`
                self._running_keys[key].append((owned, offset))
                return None
            run.key, self._running_keys[key] = key, []
        owned.runs.add(run)
        is_accused = is_guilty = False
        if (row := owned.lane.progress.row_of(offset)) is not None:
            run.row, is_accused = row, self._limit > 0 and row.error == DIED
            is_guilty = is_accused and row.attempts >= self._limit
        if is_guilty or offset in owned.skips or offset in owned.doomed:
            for each in self.lanes.values() if is_guilty else ():
                if each.suspicion and each.lane.recovering:
                    each.suspicion.alone = 0
            work = functools.partial(self._retries.give_up, owned.lane, messages[0], run.row)
            return Chore(work, functools.partial(self._on_verdict, owned, run, 0))
        if not (is_accused or is_suspect):
            return self._start(owned, run)
        if is_suspect and owned.suspicion:
            owned.suspicion.alone -= 1
        self._suspect = owned, run
        return None

    def _start(self, owned: Owned, run: Run) -> Run:
        self.calls[run], run.thread = owned, -1
        run.interrupted = self.stopping or run.callbacks is not self.callbacks
        self._stir()
        return run

    def _stir(self) -> None:
        if self.dozing:
            self.dozing = False
            self.attention.set()

    def _limit_memory(self, owned: Owned) -> None:
        if owned.lane.progress.unread_bytes() <= LARGE_BYTES:
            self._free_room(owned)
        elif owned in self._large or len(self._large) < self._slots:
            self._large.add(owned)
        else:
            owned.lane.progress.forget_unread()
            self._ready.pop(owned, None)
            self._short_of_room.append(owned)

    def _free_room(self, owned: Owned) -> None:
        if owned in self._large:
            self._large.remove(owned)
            while self._short_of_room:
                self.look_at(self._short_of_room.pop(0))

    # Waiting.

    def _rest(self, owned: Owned) -> None:
        """The lane has nothing to hand out for now."""
        lane = owned.lane
        self._limit_memory(owned)
        if lane.fetcher.holding:
            self._set_alarm(owned, lane.source.read_interval)
        if (wait_us := lane.progress.wait_us()) is not None:
            self._set_alarm(owned, wait_us / 1e6)
        for waiter in self.waiters if len(self._ready) <= 1 else ():
            waiter.set()

    def _set_alarm(self, owned: Owned, seconds: float) -> None:
        if (at := syscalls.seconds() + seconds) < owned.alarm_at - 0.001:
            owned.alarm_at = at
            heapq.heappush(self._alarms, (at, owned.lane.number))
            if at < self._listening_until:
                self._listener.wake()

    def _ring(self) -> None:
        now = syscalls.seconds()
        while self._alarms and self._alarms[0][0] <= now:
            at, number = heapq.heappop(self._alarms)
            if (owned := self.lanes.get(number)) and owned.alarm_at == at:
                owned.alarm_at = math.inf
                owned.lane.progress.has_more |= owned.lane.fetcher.holding
                self.look_at(owned)

    def listen_to(self, listener: Listener) -> None:
        self._listener, self._ready[None] = listener, None

    def _listening(self) -> Chore:
        now, seconds = syscalls.seconds(), 0.0 if self._ready else _LONGEST_WAIT
        if self._alarms:
            seconds = min(seconds, self._alarms[0][0] - now)
        self._listening_until = now + seconds
        return Chore(functools.partial(self._listener.wait, seconds), self._on_listened)

    def _on_listened(self, chore: Chore) -> None:
        self._listening_until = -1.0
        if chore.error is not None:
            self.fail(chore.error)
        elif chore.result:
            self._group.active_at = syscalls.seconds()
            for number, end in chore.result.items():
                if (owned := self.lanes.get(number)) is not None:
                    owned.lane.known_end, owned.lane.progress.has_more = end, True
                    self.look_at(owned)
            self._stir()
        self._ready[None] = None

    # Settling.

    def settle(self, task: Call | Chore) -> None:
        if isinstance(task, Chore):
            task.then(task)
        elif (owned := self.calls.pop(task)) is not None:
            self._on_run(owned, task)  # type: ignore[arg-type]
        elif chore := self.saver.on_updated(task.error):
            self._chores.append(chore)

    def _on_fetched(self, owned: Owned, chore: Chore) -> None:
        owned.is_fetching, lane = False, owned.lane
        if chore.error is None:
            lane.offer(chore.result)
            owned.backoff.reset()
            self.look_at(owned)
            if not owned.leaving and chore.result.batch is not None:
                self._ready.move_to_end(owned, last=False)
                owned.has_had_turn = not lane.progress.in_order
        elif isinstance(chore.error, StoreBusyError) and self.options.retries:
            lane.progress.has_more = True
            self._set_alarm(owned, owned.backoff.next())
            logger.warning("%s: %s; trying again", lane.describe(), chore.error)
        else:
            self.fail(chore.error, owned)

    def _on_run(self, owned: Owned, run: Run) -> None:
        count, error = run.finished(True), run.error
        self.delivered += count
        self.saver.readers.update(run.callbacks)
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
        self._conclude(owned, run, count, chore.result or Verdict(Fate.AGAIN))
        if chore.error is not None:
            self.fail(chore.error, owned)

    def _conclude(self, owned: Owned, run: Run, count: int, verdict: Verdict | None) -> None:
        owned.conclude(run, count, verdict)
        if run.key is not None:
            for other, offset in self._running_keys.pop(run.key):
                other.lane.progress.resume(offset)
                self.look_at(other)
        if self._suspect is not None and self._suspect[1] is run:
            self._suspect, self._barrier = None, self.saver.ask()
        elif owned.lane.recovering:
            self.saver.ask()
        owned.last_ticket, progress = 0, owned.lane.progress
        if owned.leaving or not progress.is_dry():
            self.look_at(owned)
            if progress.in_order and not owned.leaving:
                self._limit_memory(owned)
        else:
            self._rest(owned)

    # Saving.

    def hooks(self) -> list[Callback]:
        """Whose `update_state` comes before a save. Those that have left since the last count."""
        running = (callback for call in self.calls for callback in call.callbacks)
        every = dict.fromkeys((*self.callbacks, *self.saver.readers, *running))
        return list(callback for callback in every if callback.update_state)

    def begin_save(self) -> Call | Chore | None:
        """If one is due. After `abandoned`, no `update_state` is called any more."""
        hooks = self.hooks() if self.saver.is_due() else None
        if hooks is None or (hooks and self.abandoned):
            return None
        plans = []
        for owned in list(owned for owned in self.lanes.values() if owned.lane.is_dirty):
            if plan := owned.plan():
                plans.append(plan)
            elif not owned.leaving:
                self.look_at(owned)
        if isinstance(task := self.saver.begin(plans, hooks), Call):
            self.calls[task] = None
        return task

    def give_way_to_last_save(self) -> None:
        """For a driver whose task an interrupt may have cut off."""
        self.stop()
        self.calls.clear()
        self._chores.clear()
        self.saver.plans = None
        self.saver.ask()

    def _on_saved(self, plans: list[Plan], error: BaseException | None) -> None:
        if error is not None:
            self.fail(error)
        for plan in plans:
            if owned := self.lanes.get(plan.lane.number):
                self.look_at(owned)
        for waiter in (self.attention, *self.waiters):
            waiter.set()
