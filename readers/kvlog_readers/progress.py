"""A marker's progress in one lane, and which messages may go out next. No I/O, threads or clocks.

Every message before `unread` is finished, unless it is a *job*. A job is in one state at a time:

    later ──▶ in line ──▶ admitted ──▶ taken ──▶ finished
                             ▲───────────┘ `retry`

It is *later* until its time has come, and holds up nothing. Then it waits *in line* for its
*group*: its lane or its key, as the order has it. The one *admitted* job of a group holds that
until it is finished. With `ranges`, unread messages go out in runs, and become jobs only to wait.

Rules:

- A job's message is kept only while it is in line behind one that is running. Any other is fetched
  again: `take` names what it lacks in `wanted`, and `offer` brings that.
- Whatever step a signal interrupts, `progress` passes no unfinished message.
"""

import bisect
import collections
import heapq
from collections.abc import Collection, Container, Sequence
from typing import Any

import msgspec

from kvlog_readers.messages import Batch
from kvlog_store.format.frames import MAX_POSITION
from kvlog_store.records import Order
from kvlog_store.rows import Row, Rows

_OFFSET_BITS = 64
"""A queue's entry is one integer, with its time above its offset. A pair takes thrice the room."""
_OFFSET = 2**_OFFSET_BITS - 1
_LANE = b""


class Fetched(msgspec.Struct, gc=False):
    """All the messages that a reader gets between two offsets."""

    start: int
    stop: int
    batch: Batch[Any] | None = None
    dues: Sequence[int] | None = None
    """Each message's delivery time or 0, if any has one."""
    size: int = 0
    """In bytes."""
    lost_to: int = 0
    """Retention or damage has taken the rows from `start` up to here."""


class LaneProgress:
    def __init__(
        self,
        order: Order,
        unread: int,
        rows: Rows,
        ranges: bool,
        end: int = MAX_POSITION,
        taken: Container[int] = (),
    ) -> None:
        """It leaves alone the rows from `end` on, and those that are `taken` already."""
        self.unread, self.rows = unread, rows
        self.has_more = True
        """Whether there may be unread messages. Whoever fetches them says."""
        self.wanted = -1
        """The offset from which the last `take` needs a fetch, or -1."""
        self.wants_row = False
        self.changes = 0
        """How many messages have been finished or put off."""
        self.most_kept = self.most_kept_bytes = 0
        """Past these, it makes no new job."""
        self._kept_bytes = 0
        self._kept: dict[int, tuple[Batch[Any], int]] = {}
        """Each message that is kept, and its size."""
        self.in_order, self._by_key, self._ranges = order == "lane", order == "key", ranges
        self._unread: Fetched | None = None
        self._at = 0
        """The index of the next message in `_unread`."""
        self._recalled: Fetched | None = None
        self._run_from = -1
        """While a range is out, the first offset that it may not have finished."""
        self._rowless: set[int] = set()
        self._groups: dict[int, bytes] = {}
        self._lines: dict[bytes, collections.deque[int] | None] = {}
        self._moving: set[bytes] = set()
        """The groups whose admitted job is not pausing."""
        self._admitted: list[int] = []
        """On the steady clock."""
        self._later = [
            (0 if error and order != "none" else due_us) << _OFFSET_BITS | offset
            for offset, due_us, _, error in rows.items()
            if offset < end and offset not in taken
        ]
        """On the wall clock. Jobs that had their place in a line get it back first."""
        heapq.heapify(self._later)
        self._yields = False
        self._now_us = self._steady_us = 0

    # Taking.

    def take(self, now_us: int, steady_us: int, limit: int, whole: bool) -> Batch[Any] | None:
        """One job, or a range of up to `limit`. With `whole`, a range may start with its retry."""
        self.wanted, self._now_us, self._steady_us = -1, now_us, steady_us
        if self._run_from >= 0:
            return None
        if self._yields:  # after a retry, so that any number of them leave the others a share
            run = self._take_new(limit)
            self._yields = self.wanted >= 0
            if run is not None or self._yields:
                return run
        run = self._take_admitted(limit if whole else 1) if self._admitted else None
        if run is None and self.wanted < 0:
            run = self._take_new(limit)
        if run is None and self.wanted < 0:
            self._recalled = None
        return run

    def offer(self, fetched: Fetched) -> None:
        if self.wants_row:
            self._recalled = fetched
        elif fetched.start == self.unread:
            self._unread, self._at = fetched, 0
            self._advance(0)

    def _take_admitted(self, limit: int) -> Batch[Any] | None:
        queue = self._admitted
        while queue and queue[0] >> _OFFSET_BITS <= self._steady_us:
            job = self._message_of(offset := queue[0] & _OFFSET)
            if self.wanted >= 0:
                return None
            is_retry = heapq.heappop(queue) > _OFFSET
            if job is not None:
                self._yields = is_retry
                if offset in self._groups:
                    self._moving.add(self._groups[offset])
                return self._extended(job, limit)
            self.remove(offset)
        return None

    def _extended(self, job: Batch[Any], limit: int) -> Batch[Any]:
        recalled, offset = self._recalled, job.offsets[0]
        is_last = self._ranges and limit > 1 and offset + 1 == self.unread
        if not is_last or recalled is None or recalled.batch is None:
            return job
        self._unread, self._recalled = recalled, None
        self._at = bisect.bisect_left(recalled.batch.offsets, offset)
        return self._take_range(recalled, recalled.batch, limit)

    def _take_new(self, limit: int) -> Batch[Any] | None:
        queue = self._later
        while not self._is_held():
            if queue and queue[0] >> _OFFSET_BITS <= self._now_us:
                job = self._message_of(offset := queue[0] & _OFFSET)
                if self.wanted >= 0:
                    break
                heapq.heappop(queue)
                if job is None:
                    self.remove(offset)
                elif self._admit(offset, job, self._recalled):
                    self._yields = self.rows.has_failed(offset)
                    return job
                continue
            fetched = self._unread
            if fetched is None or (batch := fetched.batch) is None or self._at == len(batch):
                self._unread = None
                self.wanted, self.wants_row = self.unread if self.has_more else -1, False
                break
            at, offset = self._at, batch.offsets[self._at]
            if fetched.dues is not None and self._must_wait(offset, fetched.dues[at]):
                if offset not in self.rows:
                    self.rows.put(offset, fetched.dues[at])
                    heapq.heappush(queue, fetched.dues[at] << _OFFSET_BITS | offset)
                self.changes += 1
                self._advance(at + 1)
            elif self._ranges:
                return self._take_range(fetched, batch, limit)
            else:
                self._rowless.add(offset)
                self._advance(at + 1)
                if self._admit(offset, job := batch[at : at + 1], fetched):
                    return job
        return None

    def _is_held(self) -> bool:
        if self._kept:
            return len(self._kept) >= self.most_kept or self._kept_bytes > self.most_kept_bytes
        return self.in_order and bool(self._groups)

    def _must_wait(self, offset: int, due_us: int) -> bool:
        return due_us > self._now_us or (due_us != 0 and offset in self.rows)

    def _take_range(self, fetched: Fetched, batch: Batch[Any], limit: int) -> Batch[Any]:
        at, stop = self._at, min(len(batch), self._at + limit)
        for index in range(at + 1, stop) if fetched.dues is not None else ():
            if fetched.dues is not None and self._must_wait(
                batch.offsets[index], fetched.dues[index]
            ):
                stop = index
                break
        self._run_from = self.unread
        self._advance(stop)
        return batch if stop - at == len(batch) else batch[at:stop]

    def _advance(self, at: int) -> None:
        fetched, self._at = self._unread, at
        assert fetched is not None
        if fetched.batch is not None and at < len(fetched.batch):
            self.unread = fetched.batch.offsets[at]
        else:
            self.unread = fetched.stop
            if self._run_from < 0:
                self._unread = None

    def _message_of(self, offset: int) -> Batch[Any] | None:
        """None if it is gone, or else is `wanted`."""
        if (kept := self._unkeep(offset)) is not None:
            return kept
        if offset not in self._rowless and offset not in self.rows:
            return None
        recalled = self._recalled
        if recalled is None or not recalled.start <= offset < recalled.stop:
            self.wanted, self.wants_row, self._recalled = offset, True, None
        elif (batch := recalled.batch) is not None:
            at = bisect.bisect_left(batch.offsets, offset)
            if at < len(batch) and batch.offsets[at] == offset:
                return batch[at : at + 1]
        return None

    def _admit(self, offset: int, job: Batch[Any], origin: Fetched | None) -> bool:
        """Whether it may run now."""
        group = job[0].key if self._by_key else _LANE if self.in_order else None
        if group is None or group not in self._lines:
            if wait_us := self._hold(offset, group):
                self.resume(offset, self._steady_us + wait_us)
            return not wait_us
        line = self._lines[group] = self._lines[group] or collections.deque()
        line.append(offset)
        if group in self._moving and origin is not None and origin.batch is not None:
            size = len(job.contents[0]) + origin.size // len(origin.batch)
            self._kept[offset] = job, size
            self._kept_bytes += size
        else:
            self.changes += 1
        return False

    def _hold(self, offset: int, group: bytes | None) -> int:
        """Returns how long the job has yet to pause."""
        row = self.row_of(offset)
        wait_us = 0 if row is None else max(0, row.due_us - self._now_us)
        if group is not None:
            self._groups[offset] = group
            self._lines.setdefault(group, None)
            self._park(group) if wait_us else self._moving.add(group)
        return wait_us

    def _park(self, group: bytes) -> None:
        self._moving.discard(group)
        for offset in reversed(self._lines[group] or ()):
            if self._unkeep(offset) is None:
                break

    def _unkeep(self, offset: int) -> Batch[Any] | None:
        if (kept := self._kept.pop(offset, None)) is None:
            return None
        self._kept_bytes -= kept[1]
        return kept[0]

    # Finishing.

    def done(self, run: Batch[Any], count: int) -> None:
        """So many of its first messages are finished. A job that is not needs `retry` or `resume`.

        The rest of a range is unread again.
        """
        first, run_from = run.offsets[0], self._run_from
        if count and (run_from < 0 or first < run_from):
            self.remove(first)
            count, run = (count - 1, run[1:]) if run_from >= 0 else (0, run)
        if run_from < 0:
            return
        self.changes += count
        if count < len(run):
            if run.offsets[count] < run_from:
                self.unread, self._unread, self.has_more = run_from, None, True
            else:
                self._advance(self._at - len(run) + count)
        self._run_from = -1
        if self._unread is not None:
            self._advance(self._at)

    def retry(self, offset: int, row: Row) -> None:
        """Give a message that is taken this row. It holds its group, and waits for `resume`."""
        self.rows.put(offset, *row)
        self._rowless.discard(offset)
        self.changes += 1
        self._recalled = None
        if self.in_order:
            self.unread = max(self.unread, offset + 1)
            self._groups[offset], self._lines[_LANE] = _LANE, None
            self.forget_unread()
        else:
            self.stall(offset)

    def stall(self, offset: int) -> None:
        """This job will take long, so keep none of the messages that are in line behind it."""
        if offset in self._groups:
            self._park(self._groups[offset])

    def resume(self, offset: int, steady_us: int = 0) -> None:
        """Have a job that is taken go out again, at that time."""
        if offset < self.unread:
            heapq.heappush(self._admitted, steady_us << _OFFSET_BITS | offset)

    def remove(self, offset: int) -> None:
        """Finish a job in any state."""
        if offset in self._rowless:
            self._rowless.remove(offset)
        else:
            self.rows.remove(offset)
        self.changes += 1
        if self._groups:
            self._unkeep(offset)
            self.let_go(offset)

    def let_go(self, offset: int) -> None:
        """Admit the next job of this one's group."""
        if (group := self._groups.pop(offset, None)) is None:
            return
        if line := self._lines[group]:
            wait_us = self._hold(following := line.popleft(), group)
            self.resume(following, wait_us and self._steady_us + wait_us)
        else:
            del self._lines[group]
            self._moving.discard(group)

    def hurry(self, offsets: Collection[int]) -> None:
        """End the pauses of these jobs."""
        for queue in (self._admitted, self._later):
            queue[:] = [at & _OFFSET if at & _OFFSET in offsets else at for at in queue]
            heapq.heapify(queue)
        for offset in offsets:
            if row := self.rows.get(offset):
                self.rows.put(offset, 0, row.attempts, row.error)

    def forget_unread(self) -> None:
        """Let go of what was fetched, unless a range of it is out."""
        if self._run_from < 0:
            self._unread, self._recalled, self.has_more = None, None, True

    # Looking.

    def progress(self, in_hand: int = -1) -> int:
        """Give each job its row, and return the first offset that is not accounted for.

        A range that is out has finished its messages before `in_hand`.
        """
        for offset in sorted(self._rowless):
            self.rows.put(offset, 0)
        self._rowless.clear()
        if self._run_from < 0:
            return self.unread
        self._run_from = max(self._run_from, in_hand)
        return self._run_from

    @property
    def is_out(self) -> bool:
        """Whether a range is."""
        return self._run_from >= 0

    def row_of(self, offset: int) -> Row | None:
        """For a message that is taken."""
        return (
            None
            if offset in self._rowless or offset >= self._run_from >= 0
            else self.rows.get(offset)
        )

    def is_dry(self) -> bool:
        """Whether a `take` is sure to give and want nothing."""
        return not (self.has_more or self._admitted or self._later) and self._unread is None

    def unread_bytes(self) -> int:
        """The size of the fetch that has unread messages left."""
        return 0 if self._unread is None else self._unread.size

    def holds_up_others(self, offset: int) -> bool:
        group = self._groups.get(offset)
        return self.in_order or (group is not None and bool(self._lines[group]))

    def has_passed(self, end: int, now_us: int) -> bool:
        """Whether all messages before `end` are finished, or are scheduled for after `now_us`."""
        passed = self.unread if self._run_from < 0 else self._run_from
        return min(passed, min(self._rowless, default=end)) >= end and self.rows.are_scheduled(
            end, now_us
        )

    def wait_us(self, now_us: int = 0, steady_us: int = 0) -> int | None:
        """How long it is until the next job is due: from now, or else from the last `take`."""
        if self._run_from >= 0 or not (self._admitted or self._later):
            return None
        now_us, steady_us = now_us or self._now_us, steady_us or self._steady_us
        waits = [(self._admitted[0] >> _OFFSET_BITS) - steady_us] if self._admitted else []
        if self._later and not self._is_held():
            waits.append((self._later[0] >> _OFFSET_BITS) - now_us)
        return min(waits, default=None)
