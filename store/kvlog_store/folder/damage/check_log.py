"""Checks a log's folder. It changes nothing, and takes no lock."""

import contextlib
import os

import attrs

from kvlog_store.errors import CorruptionError, LogNotFoundError, UnsupportedFormatError
from kvlog_store.findings import Finding, VerifiedLog, finding_of
from kvlog_store.folder import erasures, layout, markers
from kvlog_store.folder.damage import inference
from kvlog_store.folder.damage.check_lane import LaneCheck, check_lane
from kvlog_store.folder.damage.observation import Findings, Writers, check_table
from kvlog_store.folder.journal import file as journal_file
from kvlog_store.folder.lane_files import Ends, LaneFiles
from kvlog_store.folder.live import Live
from kvlog_store.folder.positions import POSITIONS, STORED, Positions
from kvlog_store.folder.settings import listed_name, read_settings
from kvlog_store.fs import disk
from kvlog_store.records import (
    FORMAT_VERSION,
    LogIdentity,
    MarkerRecord,
    Provisional,
    StoredOptions,
)
from kvlog_store.released_markers import current
from kvlog_store.rows import decode_rows

REPAIRING = "repairing"
"""An empty file in the log's folder, from a repair's first change until after its last."""


@attrs.define
class MarkerCheck(Findings):
    folder: str = attrs.field(kw_only=True)
    name: str | None = None
    records: list[MarkerRecord | None] = attrs.Factory(list)
    """Empty if this is no marker's folder at all."""
    table_damaged: bool = False
    damaged_rows: set[int] = attrs.Factory(set)


@attrs.define(kw_only=True)
class LogCheck(Findings):
    folder: str
    name: str
    options: StoredOptions
    identity: LogIdentity
    rewrite_settings: dict[str, str] = attrs.Factory(dict)
    """What to tell the user about each part, if the settings must be written again."""
    interrupted_repair: bool = False
    rows: list[Ends | None] = attrs.Factory(list)
    table_damaged: bool = False
    journal_damaged: bool = False
    journal_is_older: bool = False
    erasures_damaged: bool = False
    lanes: list[LaneCheck] = attrs.Factory(list)
    markers: list[MarkerCheck] = attrs.Factory(list)

    def files(self, lane: int) -> LaneFiles:
        return LaneFiles(self.folder, lane, self.options.buckets)

    @property
    def unsupported(self) -> str | None:
        for number, lane in enumerate(self.lanes):
            if lane.tally.unsupported:
                return f"{self.files(number).path}: {lane.tally.unsupported}"
        return None


def verify_log(folder: str, name: str | None) -> VerifiedLog:
    """`name` is the log's, if the caller knows it."""
    live = Live(folder, 0, read_only=True)
    try:
        log = check_log(folder, name, Writers(live))
    except UnsupportedFormatError as error:
        return VerifiedLog(name=name or _any_name(folder), messages=0, unsupported=str(error))
    finally:
        live.close()
    if not os.path.isdir(folder):
        raise LogNotFoundError(f"log {log.name!r} was deleted while it was being checked")
    if isinstance(log.options, Provisional) and live.is_replaced():  # it has grown meanwhile
        return verify_log(folder, name)
    return VerifiedLog(
        name=log.name,
        messages=sum(lane.tally.messages for lane in log.lanes),
        damage=tuple(log.damage),
        notes=tuple(log.notes),
        unsupported=log.unsupported,
    )


def _any_name(folder: str) -> str:
    try:
        return listed_name(folder)
    except CorruptionError:
        return layout.log_stem(folder)


def check_log(folder: str, name: str | None, writers: Writers) -> LogCheck:
    log = _check_settings(folder, name)
    if disk.exists(flag := os.path.join(folder, REPAIRING)):
        log.interrupted_repair = True
        log.notes.append(Finding(problem="a repair did not finish; run it again", file=flag))
    # Markers come first: one that is read after its lane may have passed the end that was seen.
    _check_markers(log, writers)
    # Settings that had to be worked out do not tell the format.
    older = log.identity.format < FORMAT_VERSION or "identity" in log.rewrite_settings
    synced = journal_file.last_synced(folder)
    journal, error = journal_file.read(folder, older=older)
    log.journal_is_older = older and journal.ring is None
    if error:
        log.journal_damaged = True
        log.damage.append(finding_of(error))
    elif journal_file.is_cut_short(journal, synced) and synced == journal_file.last_synced(folder):
        log.notes.append(Finding(problem=journal_file.CUT_SHORT, file=layout.journal(folder)))
    try:
        erasures.read(folder)
    except CorruptionError as found:
        log.erasures_damaged = True
        log.damage.append(finding_of(found))
    table = os.path.join(folder, layout.LANES)
    log.rows, damage = check_table(table, Ends, log.options, writers)
    log.table_damaged = bool(damage)
    log.damage += damage
    for lane, ends in enumerate(log.rows):
        files = log.files(lane)
        ends = ends and files.after_merge(ends, files.holes())
        log.lanes.append(check_lane(files, ends, writers, journal.frames.get(lane, [])))
        log.add(log.lanes[-1])
    for marker in log.markers:
        _check_reach(marker, log.lanes)
        log.add(marker)
    return log


def _check_settings(folder: str, name: str | None) -> LogCheck:
    stem = layout.log_stem(folder)
    path = os.path.join(folder, layout.SETTINGS)
    if layout.is_plain(stem):
        name = stem
    try:
        settings = read_settings(folder)
    except CorruptionError as error:
        found, account = inference.settings(folder, stem)
        log = LogCheck(
            folder=folder,
            name=name or found.name,
            options=found.options,
            identity=found.identity,
            rewrite_settings=account,
        )
        log.damage.append(finding_of(error))
        return log
    log = LogCheck(
        folder=folder,
        name=name or settings.name,
        options=settings.options,
        identity=settings.identity,
    )
    if not layout.is_plain(stem) and layout.entry_name(settings.name) != stem:
        if name is None:
            problem = "the log's name is lost; a repair that is given the name restores it"
            log.notes.append(Finding(problem=problem, file=path))
        else:
            log.damage.append(Finding(problem="the log's name is lost", file=path))
            log.rewrite_settings["name"] = "the log's name was restored"
    return log


def _check_markers(log: LogCheck, writers: Writers) -> None:
    parent = os.path.join(log.folder, layout.MARKERS)
    try:
        entries = sorted(disk.entries(parent))
    except FileNotFoundError:
        log.damage.append(Finding(problem="the markers' folder is missing", file=parent))
        return
    for entry in entries:
        if not entry.startswith("."):
            folder = os.path.join(parent, entry)
            marker = _check_marker(folder, log.options, writers)
            if disk.exists(folder):  # or it has just been deleted
                log.markers.append(marker)


def _check_marker(folder: str, shape: StoredOptions, writers: Writers) -> MarkerCheck:
    marker = MarkerCheck(folder=folder)
    if not os.path.isdir(folder):
        marker.damage.append(Finding(problem="not a marker's folder", file=folder))
        return marker
    marker.name = markers.stored_name(folder)
    lost = Finding(problem="the marker's name is lost", file=os.path.join(folder, markers.NAME))
    if marker.name is None:
        marker.damage.append(lost)
    elif layout.entry_name(marker.name) != os.path.basename(folder):
        marker.notes.append(attrs.evolve(lost, problem=f"{lost.problem} until its reader starts"))
    table = os.path.join(folder, POSITIONS)
    stored, damage = check_table(table, STORED, shape, writers)
    marker.records = [record and current(record) for record in stored]
    marker.table_damaged = bool(damage)
    marker.damage += damage
    for lane, record in enumerate(marker.records):
        if record and (file := _damaged_rows(Positions(folder), lane, record)):
            marker.damaged_rows.add(lane)
            marker.damage.append(Finding(problem=f"damage to the rows of lane {lane}", file=file))
    return marker


def _damaged_rows(positions: Positions, lane: int, record: MarkerRecord | None) -> str | None:
    """The file, unless the rows are whole. The lane's owner may replace them meanwhile."""
    while record:
        log = record.progress.row_log
        with contextlib.suppress(CorruptionError):
            decode_rows(record.progress, positions.read_row_log(lane, log) if log else b"")
            break
        if (record := positions.read(lane)) and record.progress.row_log == log:
            return positions.row_log_path(lane, log) if log else positions.path
    return None


def _check_reach(marker: MarkerCheck, lanes: list[LaneCheck]) -> None:
    for number, (record, lane) in enumerate(zip(marker.records, lanes, strict=False)):
        if record and lane.end is not None and record.progress.unread > lane.end:
            path = os.path.join(marker.folder, POSITIONS)
            problem = f"the marker is past the end of lane {number}, so messages are gone"
            marker.damage.append(Finding(problem=problem, file=path))
