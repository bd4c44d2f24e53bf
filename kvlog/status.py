"""A snapshot of a log and its markers."""

import contextlib
import datetime
import types
from collections.abc import Mapping

import attrs

from kvlog_readers.notes import Note, Stuck
from kvlog_readers.source import valid_progress
from kvlog_store.clock import from_us, now_us, to_us
from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.format.frames import decode_body, from_position, keys_of, offsets_of
from kvlog_store.protocol import LogStore
from kvlog_store.records import LaneInfo, MarkerRecord, StoredOptions, fixed
from kvlog_store.scan import count_from, first_frame, frames_between


@attrs.frozen(kw_only=True)
class LaneStatus:
    partition: int
    bucket: int
    messages: int
    bytes: int


@attrs.frozen(kw_only=True)
class StuckMessage:
    """A lane's oldest unfinished message, which has failed or whose callback does not return."""

    offset: int
    key: bytes | None
    """None also if the message can no longer be read."""
    since: datetime.datetime


@attrs.frozen(kw_only=True)
class MarkerLaneStatus:
    partition: int
    bucket: int
    lag: int
    """Messages that are kept and unread."""
    missed: int
    """Messages that were removed unread."""
    handled: int
    """How far the marker has come. Only its changes mean anything, as a rate."""
    oldest_unread: datetime.datetime | None
    owner: str | None
    attempts: int
    last_error: str | None
    """Why the next message has not been handled yet."""
    stuck: StuckMessage | None = None


@attrs.frozen(kw_only=True)
class MarkerStatus:
    name: str
    lag: int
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
    buckets = store.options().buckets
    lanes = []
    for lane, (record, info) in enumerate(zip(records, infos, strict=False)):  # it may grow
        progress = record.progress
        if progress.position > info.end:
            progress = valid_progress(store, lane, progress)
        lag = count_from(store, lane, info, progress.position)
        note = Note.parse(progress.failure)
        stuck = note.stuck if note.stuck and note.stuck.offset >= progress.position else None
        lanes.append(
            MarkerLaneStatus(
                partition=lane // buckets,
                bucket=lane % buckets,
                lag=lag,
                missed=progress.missed + info.lost_from(progress.position),
                handled=progress.position - progress.missed,
                oldest_unread=_time_at(store, lane, info, progress.position) if lag else None,
                owner=record.owner if record.owner in living else None,
                attempts=progress.attempts,
                last_error=note.error,
                stuck=_stuck_message(store, lane, info, stuck) if stuck else None,
            )
        )
    oldest = min((lane.oldest_unread for lane in lanes if lane.oldest_unread), default=None)
    worst = max(lanes, key=lambda lane: (lane.attempts, lane.last_error is not None))
    return MarkerStatus(
        name=name,
        lag=sum(lane.lag for lane in lanes),
        missed=sum(lane.missed for lane in lanes),
        oldest_unread_age=None if oldest is None else max(0, now_us() - to_us(oldest)) / 1e6,
        owners=tuple(sorted({lane.owner for lane in lanes if lane.owner})),
        attempts=worst.attempts,
        last_error=worst.last_error or (None if living else stopped_by),
        lanes=tuple(lanes),
    )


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
