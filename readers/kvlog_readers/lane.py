"""One lane while a reader owns it: fetches for its `LaneProgress`, and plans its saves."""

import contextlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvlog_readers.fetcher import Fetcher
from kvlog_readers.messages import Batch, delivery_us_of
from kvlog_readers.progress import Fetched, LaneProgress
from kvlog_readers.source import Source
from kvlog_store.clock import now_us, steady
from kvlog_store.errors import CorruptionError, KvlogError
from kvlog_store.format.frames import MAX_POSITION
from kvlog_store.protocol import Lease, Save
from kvlog_store.records import Order, Progress, Stuck
from kvlog_store.rows import Rows, RowWriter, shortened
from kvlog_store.scan import holes_among, is_hole
from kvlog_store.threads import Lock

LARGE_BYTES = 1024 * 1024
"""Only a few lanes at a time may keep the rest of a batch that is larger than this."""


class Style(NamedTuple):
    """How a reader takes its messages."""

    order: Order | None = None
    """None is that of the marker's last subscription, for as long as its rows need that."""
    schedules: bool = True
    """Whether scheduled messages wait for their time."""
    ranges_only: bool = False
    takes_over: bool = True
    """Whether a lane that it claims is no longer a Kafka group's."""


class Plan(NamedTuple):
    """A save of one lane."""

    lane: "Lane"
    progress: Progress
    appended: bytes = b""
    changes: int = -1
    """`LaneProgress.changes`, unless this leaves the saved rows as they are."""
    finished: int = 0
    """How many offsets are finished, and not missed."""


class Lane:
    """It has one user at a time, but another may `fetch` meanwhile."""

    def __init__(
        self,
        source: Source,
        number: int,
        start: Progress,
        style: Style,
        marker: str | None = None,
        lease: Lease | None = None,
        rows: Rows | None = None,
        end: int | None = None,
    ) -> None:
        self.source, self.number, self.start, self.lease = source, number, start, lease
        self.rows = Rows() if rows is None else rows
        self.owner_died = bool(lease and lease.found.owner)
        """Whether the owner before this one ended without releasing the lane."""
        self.saved, self.saved_changes = start, 0
        self.stuck: Stuck | None = start.stuck
        self._error: str | None = None
        self._complaint: str | None = None
        self.recovering = self.released = False
        self.known_end = -1
        """The lane's end at the last hint, if that told it."""
        self.fetcher = self._new_fetcher(start.unread, marker, end)
        self._revision = -1
        """That at which the rows were last looked over."""
        self._marker, self._style = marker, style
        self._fetched_to = start.unread
        """-1 while a fetch is under way, and so after one that was interrupted."""
        self._missed = start.missed
        self._count = start.unread - start.missed - len(self.rows)
        self._first_revision = source.store.revision(number)
        self._rewrite_id: int | None = None
        self._writer = lease and RowWriter(lease.found.epoch + 1, source.store.markers.inline_bytes)
        self.order = style.order or (start.order if any(self.rows.failed()) else "lane")
        self.restart(start.unread)

    def restart(self, unread: int, taken: Container[int] = ()) -> None:
        """Forget all but the rows."""
        order, ranges = self.order, self._style.ranges_only
        policy: Order = "lane" if ranges and order == "key" else order
        end = MAX_POSITION if self.fetcher.end is None else self.fetcher.end
        self.progress = LaneProgress(
            policy, unread, self.rows, ranges or order == "lane", end, taken
        )

    def seek(self, offset: int, position: int, taken: Container[int]) -> None:
        """From `position`."""
        self._missed, self._fetched_to = self.missed(position), -1
        self.fetcher.losses.clear()
        self.restart(offset, taken)

    def describe(self) -> str:
        where = self.source.describe(self.number)
        return where if self._marker is None else f"{where}, marker {self._marker!r}"

    def held(self) -> bool:
        return not self.released and (self.lease is None or self.lease.held())

    # Fetching.

    def take_fetched(self, limit: int) -> Batch[Any] | None:
        return self.progress.take(now_us(), int(steady() * 1e6), limit, False)

    def take(self, limit: int) -> Batch[Any] | None:
        """For a reader that fetches in its own thread."""
        while (run := self.take_fetched(limit)) is None and self.progress.wanted >= 0:
            self.fetch_wanted()
        return run

    def fetch_wanted(self) -> None:
        try:
            offset, is_row = self.want()
            self.offer(self.fetch(offset, is_row))
        except BaseException:
            self.progress.has_more = True
            raise

    def wait_us(self) -> int | None:
        return self.progress.wait_us(now_us(), int(steady() * 1e6))

    def want(self) -> tuple[int, bool]:
        """The arguments for `fetch`. A hint that comes after this leads to another."""
        progress, losses = self.progress, self.fetcher.losses
        while losses and losses[0].stop <= min(self.saved.unread, progress.unread):
            self._missed += len(losses.pop(0))
        progress.has_more = progress.has_more and progress.wants_row
        return progress.wanted, progress.wants_row

    def fetch(self, offset: int, is_row: bool) -> Fetched:
        if is_row:
            fetcher = self._new_fetcher(offset, self._marker, self.fetcher.end)
            fetcher.reports_losses = False
            with contextlib.closing(fetcher):
                fetched = self._next(fetcher)
            fetched.stop = max(fetched.stop, offset + 1)
            fetched.lost_to = max([0] + [lost.stop for lost in fetcher.losses if offset in lost])
            return fetched
        fetcher = self.fetcher
        if offset != self._fetched_to:
            fetcher.losses[:] = [gone for gone in fetcher.losses if gone.stop <= offset]
            fetcher.seek(offset)
        self._fetched_to = -1
        fetched = self._next(fetcher)
        self._fetched_to = fetched.stop
        return fetched

    def fetch_at_hand(self) -> bool:
        """Fetch what is wanted, if that has just been confirmed and needs no I/O."""
        progress = self.progress
        if progress.wants_row or progress.wanted != self._fetched_to or progress.wanted < 0:
            return False
        if self.fetcher.position >= self.known_end or not self.fetcher.refill_at_hand():
            return False
        try:
            self.fetch_wanted()
        except KvlogError:  # the next fetch meets it again
            return False
        return True

    def offer(self, fetched: Fetched) -> None:
        progress = self.progress
        if fetched.lost_to:
            self._lose(fetched.start, fetched.lost_to)
        if fetched.batch is not None and fetched.stop != self.known_end and not progress.wants_row:
            progress.has_more = True
        progress.offer(fetched)

    def _next(self, fetcher: Fetcher) -> Fetched:
        start, batch, dues = fetcher.position, fetcher.next(), None
        if batch is not None and fetcher.has_delivery_times and self._style.schedules:
            dues = list(map(delivery_us_of, batch))
        return Fetched(start, fetcher.position, batch, dues, fetcher.batch_bytes)

    def _new_fetcher(self, offset: int, marker: str | None, end: int | None) -> Fetcher:
        lag = self.source.read_lag_time
        return Fetcher(self.source, self.number, offset, marker=marker, end=end, lag=lag)

    # Messages that are gone.

    def missed(self, offset: int) -> int:
        """How many messages were gone when the marker came to them, on its way to `offset`."""
        return self._missed + sum(len(gone) for gone in self.fetcher.losses if gone.stop <= offset)

    def _lose(self, start: int, end: int, spared: Container[int] = ()) -> None:
        lost = list(offset for offset in self.rows.between(start, end) if offset not in spared)
        for offset in lost:
            self.progress.remove(offset)
        self._missed += len(lost)
        if lost:
            self.source.report_loss(self.number, len(lost), self._marker)

    def is_erased(self, offset: int) -> bool:
        """For a message that was fetched. Compaction counts too."""
        store = self.source.store
        changed = store.revision(self.number) != self._first_revision
        return changed and is_hole(store, self.number, offset)

    def forget_removed(self, lock: Lock, running: Callable[[], Container[int]]) -> bool:
        """Drop the rows whose messages are gone, under `lock`. False if none can have gone.

        Their errors may quote an erased key, and so may what the row log has of earlier rows.
        """
        store, holes = self.source.store, []
        if not self.rows or (revision := store.revision(self.number)) == self._revision:
            return False
        info = store.lane_info(self.number)
        if rewritten := info.rewrite_id is None or info.rewrite_id != self._rewrite_id:
            with lock:
                offsets = [at for span in info.sparse for at in self.rows.between(*span[:2])]
            with contextlib.suppress(CorruptionError):  # whoever fetches them is told
                holes = holes_among(store, self.number, info, offsets)
        with lock:
            self._lose(0, info.start, spared := running())
            for offset in holes:
                self.rows.put(offset, 0) if offset in spared else self.progress.remove(offset)
            if rewritten and info.sparse and self._writer:
                self._writer.start_afresh()
                self.progress.forget_unread()
                self.progress.changes += 1
            self._revision, self._rewrite_id = revision, info.rewrite_id
        return True

    # Saving.

    @property
    def is_dirty(self) -> bool:
        return (
            self.progress.changes != self.saved_changes
            or self.progress.unread != self.saved.unread
            or self.recovering != self.saved.recovering
            or self.has_notes
        )

    @property
    def has_notes(self) -> bool:
        return self.stuck != self.saved.stuck or self._complaint is not None

    def note_stuck(self, stuck: Stuck) -> None:
        if self.stuck is None or stuck.offset < self.stuck.offset:
            self.stuck = stuck

    def complain(self, text: str, *, lasting: bool) -> None:
        """Of an error that belongs to no message. Unless it lasts, the next `plan` clears it."""
        self._complaint = self._error or shortened(text)
        self._error = self._complaint if lasting else self._error

    def plan(self, unread: int) -> Plan:
        rows, missed, self._complaint = self.rows, self.missed(unread), None
        position = rows.oldest(unread)
        count = unread - missed - len(rows) + len(rows.between(unread, MAX_POSITION))
        if self.stuck and self.stuck.offset < unread and self.stuck.offset not in rows:
            self.stuck = None
        progress = Progress(
            position=position,
            ahead=unread - position,
            missed=max(missed, self.saved.missed),
            handled=self.saved.handled + max(0, count - self._count),
            error=self._error,
            stuck=self.stuck,
            recovering=self.recovering,
            order=self.order,
        )
        planned = self._writer.plan(progress, rows) if self._writer else (progress, b"")
        return Plan(self, *planned, self.progress.changes, count)

    def changed_plan(self, unread: int) -> Plan | None:
        if (plan := self.plan(unread)).progress != self.saved:
            return plan
        self.on_saved(plan)
        return None

    def plan_notes(self) -> Plan:
        """What it has to tell, with the progress that is saved already."""
        room = self.source.store.markers.inline_bytes - len(self.saved.recent_rows)
        text, self._complaint = self._complaint or self._error or self.saved.error, None
        error = text and shortened(text, room)
        return Plan(self, replace(self.saved, stuck=self.stuck, error=error or None))

    def on_saved(self, plan: Plan) -> None:
        self.saved = plan.progress
        if plan.changes >= 0:
            self.saved_changes, self._count = plan.changes, plan.finished
            if self._writer:
                self._writer.saved()


def needing_no_space(plan: Plan) -> Plan:
    """On a full disk the saved rows stay, and the marker passes what is before the oldest job."""
    if not plan.appended:
        return plan
    old = plan.lane.saved
    position = max(old.position, plan.progress.position)
    if position >= old.unread:
        return Plan(plan.lane, old.moved_to(position))
    return Plan(plan.lane, replace(old, position=position, ahead=old.unread - position))


def save_of(plan: Plan) -> Save:
    assert plan.lane.lease is not None
    return Save(plan.lane.lease, plan.progress, plan.appended)
