"""A snapshot of a log and its markers."""

import contextlib
import datetime
import types
from collections.abc import Mapping

import attrs

from kvlog_readers.source import lost_by, valid_progress
from kvlog_store.clock import from_us, now_us, to_us
from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.format.frames import decode_body, from_position, keys_of, offsets_of
from kvlog_store.protocol import LogStore
from kvlog_store.records import LaneInfo, MarkerRecord, StoredOptions, Stuck, fixed
from kvlog_store.rows import rows_or_repeats
from kvlog_store.scan import count_from, first_frame, frames_between, holes_among


@attrs.frozen(kw_only=True)
class LaneStatus:
    partition: int
    bucket: int
    messages: int
    bytes: int


@attrs.frozen(kw_only=True)
class StuckMessage:
    """One whose callback does not return, or whose error holds up other messages."""

    offset: int
    key: bytes | None
    """None also if the message can no longer be read."""
    since: datetime.datetime


@attrs.frozen(kw_only=True)
class MarkerLaneStatus:
    partition: int
    bucket: int
    lag: int
    """Messages that are kept, unfinished and not waiting."""
    waiting: int = 0
    """Those that a reader has put off, until their time or a retry."""
    missed: int
    """Messages that were removed unread."""
    handled: int
    """A counter of the messages that the marker has passed."""
    oldest_unread: datetime.datetime | None
    owner: str | None
    attempts: int
    last_error: str | None
    failing: int | None = None
    """The offset of the unfinished message that has failed most often."""
    stuck: StuckMessage | None = None


@attrs.frozen(kw_only=True)
class MarkerStatus:
    name: str
    lag: int
    waiting: int = 0
    missed: int
    oldest_unread_age: float | None
    """In seconds; None when nothing is unread."""
    owners: tuple[str, ...]
    """The living readers that own lanes."""
    attempts: int
    last_error: str | None
    lanes: tuple[MarkerLaneStatus, ...]


@attrs.frozen(kw_only=True)
class LogStatus:
    name: str
    options: StoredOptions
    messages: int
    """Those that are kept."""
    appended: int
    """All that were ever stored, kept or not."""
    bytes: int
    lanes: tuple[LaneStatus, ...]
    markers: Mapping[str, MarkerStatus]
    standby: bool = False
    """Whether it is a copy to which nothing else has added."""
    stopped: tuple[str, ...] = ()
    """The errors that have stopped subscriptions of this `Log`."""


def log_status(name: str, store: LogStore, stopped: list[tuple[str | None, str]]) -> LogStatus:
    """`stopped` has the marker and the error of each subscription that stopped here."""
    options = fixed(store.latest_options())
    infos = [store.lane_info(lane) for lane in range(options.lanes)]
    stopped_by = dict(stopped)
    markers = {
        marker: _marker_status(store, marker, records, infos, stopped_by.get(marker))
        for marker in store.markers.names()
        if (records := store.markers.load(marker)) is not None
    }
    lanes = tuple(
        LaneStatus(
            partition=lane // options.buckets,
            bucket=lane % options.buckets,
            messages=count_from(store, lane, info, 0),
            bytes=info.bytes,
        )
        for lane, info in enumerate(infos)
    )
    return LogStatus(
        name=name,
        options=options,
        messages=sum(lane.messages for lane in lanes),
        appended=sum(info.end for info in infos),
        bytes=sum(lane.bytes for lane in lanes),
        lanes=lanes,
        markers=types.MappingProxyType(markers),
        standby=store.identity.standby,
        stopped=tuple(error for _, error in stopped),
    )


def _marker_status(
    store: LogStore,
    name: str,
    records: list[MarkerRecord],
    infos: list[LaneInfo],
    stopped_by: str | None,
) -> MarkerStatus:
    living = {member.id for member in store.markers.members(name)}
    pairs = enumerate(zip(records, infos, strict=False))  # it may grow
    lanes = [
        _lane_status(store, name, lane, record, info, living) for lane, (record, info) in pairs
    ]
    oldest = min((lane.oldest_unread for lane in lanes if lane.oldest_unread), default=None)
    worst = max(lanes, key=lambda lane: (lane.attempts, lane.last_error is not None))
    return MarkerStatus(
        name=name,
        lag=sum(lane.lag for lane in lanes),
        waiting=sum(lane.waiting for lane in lanes),
        missed=sum(lane.missed for lane in lanes),
        oldest_unread_age=None if oldest is None else max(0, now_us() - to_us(oldest)) / 1e6,
        owners=tuple(sorted({lane.owner for lane in lanes if lane.owner})),
        attempts=worst.attempts,
        last_error=worst.last_error or (None if living else stopped_by),
        lanes=tuple(lanes),
    )


def _lane_status(
    store: LogStore, name: str, lane: int, record: MarkerRecord, info: LaneInfo, living: set[str]
) -> MarkerLaneStatus:
    progress, now = record.progress, now_us()
    if progress.unread > info.end:
        progress = valid_progress(store, lane, progress)
    progress, rows = rows_or_repeats(store.markers, name, lane, progress)
    missed, gone = progress.missed + lost_by(info, progress, rows), rows.between(0, info.start)
    with contextlib.suppress(CorruptionError, UnsupportedFormatError):
        sparse = [offset for span in info.sparse for offset in rows.between(span.start, span.end)]
        gone += holes_among(store, lane, info, sparse)
    for offset in gone:
        rows.remove(offset)
    stuck = progress.stuck
    if stuck and (row := rows.get(stuck.offset)):
        rows.put(stuck.offset, 0, row.attempts, row.error)  # it counts as lag, even in a pause
    elif stuck and stuck.offset < max(progress.unread, info.start):
        stuck = None
    waiting = rows.count_waiting(now)
    lag = count_from(store, lane, info, progress.unread) + len(rows) - waiting
    due = (row[:2] for row in rows.items() if row[1] <= now) if len(rows) > waiting else iter(())
    first, due_us = next(due, (progress.unread, 0))
    oldest = _time_at(store, lane, info, first) if lag else None
    failing, _, attempts, error = max(
        rows.failed(), key=lambda row: row[2], default=(0, 0, 0, None)
    )
    partition, bucket = divmod(lane, store.options().buckets)
    return MarkerLaneStatus(
        partition=partition,
        bucket=bucket,
        lag=lag,
        waiting=waiting,
        missed=missed,
        handled=progress.handled,
        oldest_unread=oldest if attempts and first == failing else _later(oldest, due_us),
        owner=record.owner if record.owner in living else None,
        attempts=attempts,
        last_error=progress.error or error,
        failing=None if error is None else failing,
        stuck=_stuck_message(store, lane, info, stuck) if stuck else None,
    )


def _later(stored: datetime.datetime | None, due_us: int) -> datetime.datetime | None:
    """A scheduled message has been unread only since it was due."""
    return stored and max(stored, from_us(due_us))


def _stuck_message(store: LogStore, lane: int, info: LaneInfo, stuck: Stuck) -> StuckMessage:
    """The key comes from the log, so that no marker keeps one that has been erased."""
    offset, key = stuck.offset, None
    with contextlib.suppress(CorruptionError, UnsupportedFormatError):
        if offset < info.end and (frame := first_frame(store, lane, offset, offset + 1)):
            body = decode_body(frame)
            if offset in (offsets := offsets_of(frame, body)):
                key = keys_of(body)[offsets.index(offset)]
    return StuckMessage(offset=offset, key=key, since=from_us(stuck.since_us))


def _time_at(store: LogStore, lane: int, info: LaneInfo, position: int) -> datetime.datetime | None:
    # A status is most wanted when a reader is stuck at damage, which its last error then names.
    with contextlib.closing(store.cursor(lane, position)) as cursor:
        try:
            found = cursor.peek()
            if found and (
                found[0] < position or any(s.start <= found[0] < s.end for s in info.sparse)
            ):
                frames = (
                    from_position(frame, position) if frame.has_flags else frame
                    for frame in frames_between(store, lane, position, info.end)
                )
                found = next(((f.position, f.first_us) for f in frames if f.count), None)
        except (CorruptionError, UnsupportedFormatError):
            return None
    return from_us(found[1]) if found else None
