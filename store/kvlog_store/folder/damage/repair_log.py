"""Repairs a log's folder: its lanes, table, journal, settings, markers and gap lists, in turn.

Each step is atomic, and rests only on those before it. The gap lists come last, so a gap that is
not listed is a loss that has not been reported yet, whichever run of the repair made it.

A run that died or failed may have left a step that can be seen but is not on disk. The next run
knows that by the file `repairing`, and first puts all such steps there.
"""

import array
import contextlib
import datetime
import os

import attrs
from msgspec.structs import replace

from kvlog_store.clock import from_us
from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.findings import Loss, RepairedLog
from kvlog_store.folder import layout, live, markers, tables
from kvlog_store.folder.damage import inference
from kvlog_store.folder.damage.check_lane import LaneCheck, check_lane, unlisted
from kvlog_store.folder.damage.check_log import (
    REPAIRING,
    LogCheck,
    MarkerCheck,
    check_log,
    verify_log,
)
from kvlog_store.folder.damage.observation import Writers
from kvlog_store.folder.damage.originals import Originals
from kvlog_store.folder.damage.repair_lane import LaneRepair, write_header
from kvlog_store.folder.holes import Holes
from kvlog_store.folder.journal import file as journal
from kvlog_store.folder.lane_files import Ends
from kvlog_store.folder.positions import POSITIONS
from kvlog_store.folder.remnants import remove_given_up
from kvlog_store.folder.rewriter import new_rewrite_id
from kvlog_store.folder.settings import encode_settings
from kvlog_store.folder.upgrade import alone_with, upgrade
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring
from kvlog_store.records import MarkerRecord, Progress, lane_name

_MOST_MESSAGES_A_FILE = 2**28


def repair_log(folder: str, name: str | None, timeout: float) -> RepairedLog:
    with contextlib.suppress(CorruptionError, UnsupportedFormatError):
        upgrade(folder, timeout)  # otherwise the repair writes the settings anew
    found = verify_log(folder, name)
    if not (found.damage or found.notes):
        return RepairedLog(name=found.name, messages=found.messages, unsupported=found.unsupported)
    with alone_with(folder, timeout):
        log = check_log(folder, name, Writers())
        flag = os.path.join(folder, REPAIRING)
        if log.interrupted_repair:
            _sync_earlier_steps(log)
        elif log.damage or any(lane.needs_repair for lane in log.lanes):
            disk.replace_file(flag, b"", "note of repairing")
        repaired = _LogRepair(log).run()
        with ignoring():  # the losses are reported only this once
            disk.remove_temporaries(folder)
            disk.unlink(flag)
        return repaired


def _sync_earlier_steps(log: LogCheck) -> None:
    for folder, _, _ in os.walk(log.folder):
        disk.sync_folder(folder, "earlier repair")
    for lane in log.lanes:
        for file in lane.files.values():
            if file.header and not file.damage:
                # A failed sync is not just retried.
                write_header(file.path, file.header, "earlier repair")


def _time(timestamp_us: int | None) -> datetime.datetime | None:
    return None if timestamp_us is None else from_us(timestamp_us)


class _LogRepair:
    def __init__(self, log: LogCheck) -> None:
        self._log = log
        self._originals = Originals(log.folder)
        self._actions: list[str] = []
        self._losses: list[Loss] = []
        self._lanes = list(log.lanes)
        """As they are now."""
        self._empties_journal = log.journal_damaged or (log.journal_is_older and bool(log.damage))

    def run(self) -> RepairedLog:
        log = self._log
        rows = [self._repair_lane(lane, ends) for lane, ends in enumerate(log.rows)]
        if log.table_damaged or rows != log.rows:
            table = os.path.join(log.folder, layout.LANES)
            self._originals.replace(table, tables.encode_table(rows))
            self._actions.append("the table of lanes was written again")
        if log.journal_damaged:
            self._actions.append("the journal's intact frames were put into their lanes")
        if self._empties_journal:
            self._originals.replace(layout.journal(log.folder), journal.empty(log.options))
        self._repair_settings()
        if log.erasures_damaged:
            self._originals.move(os.path.join(log.folder, layout.ERASURES))
            self._actions.append("the list of erased keys is lost; erase recent ones again")
        if not disk.exists(parent := os.path.join(log.folder, layout.MARKERS)):
            disk.make_folders(parent, "markers' folder")
            self._actions.append("all markers are lost; each reader starts as a new one would")
        for marker in log.markers:
            self._repair_marker(marker, rows)
        for lane, now in enumerate(self._lanes):
            self._list_holes(lane, now)
            self._list_gaps(lane, now)
        return RepairedLog(
            name=log.name,
            messages=sum(lane.tally.messages for lane in self._lanes),
            damage=tuple(log.damage),
            actions=tuple(self._actions),
            losses=tuple(self._losses),
            originals=self._originals.path,
            unsupported=log.unsupported,
        )

    def _repair_settings(self) -> None:
        log = self._log
        if log.rewrite_settings or (self._empties_journal and log.journal_is_older):
            path = os.path.join(log.folder, layout.SETTINGS)
            data = encode_settings(log.name, log.options, log.identity.current())
            self._originals.replace(path, data)
            self._actions += log.rewrite_settings.values()
            if layout.log_folder(os.path.dirname(log.folder), log.name) != log.folder:
                self._actions.append("the log's name is lost; repair it by name to restore that")

    def _repair_lane(self, lane: int, ends: Ends | None) -> Ends:
        files, old = self._log.files(lane), self._log.lanes[lane]
        if ends is not None and not self._needs_repair(lane):
            return ends
        if ends is not None and (holes := files.holes()).pending is not None:
            # Its rewriter may have died just before this step.
            disk.sync_folder(files.path, "merge before a repair")
            ends = files.after_merge(ends, holes)
        repair = LaneRepair(
            files,
            old,
            self._originals,
            self._reached(lane, ends),
            empties_journal=self._empties_journal,
        )
        ends = repair.run(ends)
        disk.remove_temporaries(files.path)
        self._actions += repair.actions
        now = self._lanes[lane] = check_lane(files, ends, Writers(), old.journaled)
        partition, bucket = divmod(lane, self._log.options.buckets)
        unknown = Loss(partition=partition, bucket=bucket, messages=None, after=None, before=None)
        known = old.listed_gaps
        if known is None:
            known = tuple((gap.start, gap.end) for gap in old.tally.gaps)
        if repair.start_unknown:
            self._losses.append(unknown)
        for gap in now.tally.gaps:
            if count := unlisted(gap.start, gap.end, known):
                after, before = _time(gap.after_us), _time(gap.before_us)
                self._losses.append(
                    attrs.evolve(unknown, messages=count, after=after, before=before)
                )
        if repair.end_unknown or self._log.journal_damaged:  # a bad entry does not tell its lane
            self._losses.append(attrs.evolve(unknown, after=_time(now.tally.last_us)))
        return ends

    def _needs_repair(self, lane: int) -> bool:
        old = self._log.lanes[lane]
        in_journal = self._empties_journal and bool(old.journaled)
        return old.needs_repair or in_journal or self._log.journal_damaged

    def _reached(self, lane: int, ends: Ends | None) -> int:
        """The furthest position of a lane that anything outside its files remembers."""
        log = self._log
        records = [marker.records[lane] for marker in log.markers if marker.records]
        positions = [record.progress.unread for record in records if record]
        reached = max(log.lanes[lane].tally.end, ends.position if ends else 0, *positions)
        size = live.live_bytes(log.options.lanes)
        hints = disk.read_or_none(os.path.join(log.folder, layout.LIVE), size) or b""
        hint = (
            array.array("Q", hints.ljust(size, b"\0"))[live.filed_at(log.options.lanes) + lane] // 2
        )
        # The hint has no checksum.
        return hint if reached < hint < reached + _MOST_MESSAGES_A_FILE else reached

    def _repair_marker(self, marker: MarkerCheck, rows: list[Ends]) -> None:
        entry = os.path.basename(marker.folder)
        if not marker.records:
            self._originals.move(marker.folder)
            self._actions.append(f"the file {entry!r} was moved out of the markers' folder")
            return
        name = marker.name
        if name is None:
            # Under any name it keeps its place for its reader, which then writes the true one.
            name = inference.marker_name(marker.folder) or entry
            path = os.path.join(marker.folder, markers.NAME)
            self._originals.replace(path, tables.encode_record(name))
            outcome = "lacks its name until its reader starts" if name == entry else "has its name"
            self._actions.append(f"marker {name!r} {outcome} again")
        records = [
            self._valid_record(name, lane, record, rows[lane].position, lane in marker.damaged_rows)
            for lane, record in enumerate(marker.records)
        ]
        path = os.path.join(marker.folder, POSITIONS)
        if records != marker.records:
            self._originals.replace(path, tables.encode_table(records))
        elif marker.table_damaged:
            self._originals.replace(path, tables.encode_table(records))
            self._actions.append(f"marker {name!r} was restored exactly")

    def _valid_record(
        self, name: str, lane: int, record: MarkerRecord | None, start: int, lost_rows: bool
    ) -> MarkerRecord:
        where = lane_name(lane, self._log.options.buckets)
        end = self._lanes[lane].end
        if record is None:
            self._actions.append(f"marker {name!r} was reset to the oldest message of {where}")
            return MarkerRecord(progress=Progress(position=start))
        if end is not None and record.progress.unread > end:
            self._actions.append(f"marker {name!r} was moved back to the end of {where}")
            return replace(record, progress=record.progress.at_most(end))
        if lost_rows:
            self._actions.append(
                f"marker {name!r} was moved back to its oldest unfinished message of {where}"
            )
            return replace(record, progress=record.progress.moved_to(record.progress.position))
        return record

    def _list_holes(self, lane: int, now: LaneCheck) -> None:
        files, sparse = self._log.files(lane), tuple(now.sparse_files())
        if self._needs_repair(lane) and (sparse or disk.exists(files.holes_path)):
            remove_given_up(files)
            old = files.holes()
            files.save_holes(
                Holes(new_rewrite_id(), sparse, None, old.purged, old.rewrites + 1),
                "repaired holes",
            )
            self._actions.append(f"the list of holes in {os.path.basename(files.path)} was renewed")

    def _list_gaps(self, lane: int, now: LaneCheck) -> None:
        gaps = tuple((gap.start, gap.end) for gap in now.tally.gaps)
        if self._needs_repair(lane) and gaps != now.listed_gaps:
            files = self._log.files(lane)
            self._originals.keep(files.gaps_path)
            files.save_gaps(gaps, "repaired gaps")
            self._actions.append(f"the list of gaps in {os.path.basename(files.path)} was renewed")
