"""Moves a marker in a copy forward to where its source has it, with its waiting messages."""

from collections.abc import Sequence

from msgspec.structs import replace

from kvlog_readers.group import new_member_id
from kvlog_store.closing import Holder, closing
from kvlog_store.errors import marker_in_use
from kvlog_store.protocol import LogStore, Save
from kvlog_store.records import MarkerRecord, Member, Progress
from kvlog_store.rows import Rows, RowWriter, rows_or_repeats

_LABEL = "copy"


def _rank(progress: Progress, rows: Rows) -> tuple[int, ...]:
    """It rises with whatever a reader does."""
    attempts = sum(row[2] for row in rows.failed())
    return progress.position, progress.unread, -len(rows), attempts


def _may_be_unsynced(record: MarkerRecord) -> bool:
    """Whether an earlier copy may have stopped between writing it and putting it on disk."""
    return not record.epoch or (record.owner or "").startswith(f"{_LABEL}-")


class MarkerCopy:
    def __init__(
        self, log: LogStore, name: str, lanes: Sequence[tuple[Progress, Rows]], ends: Sequence[int]
    ) -> None:
        self._markers, self._name = log.markers, name
        self._wanted = [
            (progress, rows) if progress.unread <= end else (progress.at_most(end), Rows())
            for (progress, rows), end in zip(lanes, ends, strict=True)
        ]
        records = self._markers.load(name)
        found = (
            rows_or_repeats(log.markers, name, n, r.progress) for n, r in enumerate(records or ())
        )
        ranks = [(_rank(*new), _rank(*old)) for new, old in zip(self._wanted, found, strict=False)]
        self.is_ahead = any(old > new for new, old in ranks)
        self.behind = [
            n
            for n in range(len(lanes))
            if not records
            or ranks[n][0] > ranks[n][1]
            or (ranks[n][0] == ranks[n][1] and _may_be_unsynced(records[n]))
        ]

    def run(self) -> None:
        """Raises `IncompatibleMarkerError` if the marker has readers."""
        markers, name = self._markers, self._name
        member = Member(id=new_member_id(_LABEL), partitions=frozenset())
        with markers.exclusive(), closing(Holder()) as membership:
            markers.create(name, [each.moved_to(each.position) for each, _ in self._wanted])
            if members := markers.members(name):
                raise marker_in_use(name, [other.id for other in members])
            markers.join(name, member, membership.keep)
            for lane in self.behind:
                with closing(Holder()) as claim:
                    if (lease := markers.claim(name, lane, member.id, claim.keep)) is None:
                        raise marker_in_use(name, ["a reader that has just started"])
                    (progress, rows), old = self._wanted[lane], lease.found.progress
                    counters = {
                        "handled": max(progress.handled, old.handled),
                        "missed": max(progress.missed, old.missed),
                    }
                    writer = RowWriter(lease.found.epoch + 1, markers.inline_bytes)
                    if markers.save(
                        [Save(lease, *writer.plan(replace(progress, **counters), rows))]
                    ):
                        raise marker_in_use(name, ["a reader that has just started"])
                continue  # for signals: see threads.py
