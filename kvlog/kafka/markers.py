"""A group's offsets in one topic, which are the marker of that name. All of this blocks.

Rules:

- For a group's members the server claims every lane of the marker, or none. Embedded readers that
  come later find no lane free, and wait.
- It claims nothing while the marker has another member, so then the Kafka clients wait.
- It joins without asking for a share, so that an attempt does not make embedded readers rebalance.
- A commit is kept as it was given, in a note among the lane's rows. The marker moves only to an
  offset that the lane has, so embedded readers skip nothing.
- A note in the first lane may hold the group's members, for the next server.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.topics import Topic
from kvlog.kafka_traces import has_kafka_lane
from kvlog_readers.group import Group
from kvlog_readers.lane import Lane, Plan, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.source import valid_rows
from kvlog_store.errors import IncompatibleMarkerError, KvlogError, LaneLostError
from kvlog_store.records import Progress, RowLog
from kvlog_store.rows import Rows, encode_note, first_generation, rows_or_repeats

_COMMIT, _MEMBERS = "commit", "members"
_EARLIEST = -2


class Commit(NamedTuple):
    offset: int = -1
    metadata: str = ""


class MarkerInUse(Exception):
    """Embedded readers have it, or another server does."""


class MarkerClaim:
    def __init__(self, topic: Topic, name: str, lanes: Iterable[int], max_markers: int) -> None:
        """Creates the marker if need be. Raises `MarkerInUse`."""
        self._topic, self._name = topic, name
        self._markers = markers = topic.store.markers
        if markers.load(name) is None:
            if len(markers.names()) >= max_markers:
                raise KafkaError(Code.POLICY_VIOLATION, f"a topic has at most {max_markers} groups")
            with markers.exclusive():
                starts = topic.source.offsets_at("start")
                markers.create(name, [Progress(position=at, uncommitted=True) for at in starts])
        elif markers.members(name):
            raise MarkerInUse
        was_embedded = not has_kafka_lane(markers, name)
        marker = ReadMarker.from_identifier_or_start(name)
        self._group = Group(topic.source, marker, Style(takes_over=False))
        try:
            self._group.join(shares=False)
            if len(markers.members(name)) > 1 or not all(map(self._group.claim, lanes)):
                raise MarkerInUse  # a redrive joins too, so one of the two sees the other
            if was_embedded:
                topic.opened.dead_letters.take_back(name)
        except BaseException:
            self._group.close()
            raise
        self._rows = {number: lane.rows for number, lane in self._group.lanes.items()}
        self._row_logs = 0
        topic.resources.add(self)

    def held(self) -> bool:
        """False once a cluster's lease has run out. Its lanes are lost together. It does no I/O."""
        return next(iter(self._group.lanes.values())).held()

    @property
    def members(self) -> bytes:
        return self._rows[0].notes.get(_MEMBERS, b"") if 0 in self._rows else b""

    def keep_members(self, members: bytes) -> None:
        if members != self.members:
            rows = self._rows[0]
            self._save({0: (self._group.lanes[0].saved, rows, rows.notes | {_MEMBERS: members})})

    def commit(self, commits: Mapping[int, Commit | None]) -> None:
        """None takes a lane's offset away."""
        changes = {}
        for number, commit in commits.items():
            saved, rows = self._group.lanes[number].saved, self._rows[number]
            position = self._position_for(number, commit, saved)
            note = msgspec.msgpack.encode((position, commit)) if commit else b""
            if note != rows.notes.get(_COMMIT, b"") or saved.uncommitted != (commit is None):
                notes, progress = rows.notes | {_COMMIT: note}, saved
                if position != saved.position:
                    handled = saved.handled + max(0, position - saved.position)
                    progress, rows = replace(saved.moved_to(position), handled=handled), Rows()
                changes[number] = replace(progress, uncommitted=commit is None), rows, notes
        self._save(changes)

    def _position_for(self, lane: int, commit: Commit | None, saved: Progress) -> int:
        if commit and commit.offset == saved.position:
            return saved.position
        offset = commit.offset if commit else _EARLIEST
        info = self._topic.store.lane_info(lane, max(0, offset))
        if offset == _EARLIEST:
            return info.start
        return offset if 0 <= offset <= info.end else saved.position

    def _save(self, changes: Mapping[int, tuple[Progress, Rows, dict[str, bytes]]]) -> None:
        plans = [self._plan(self._group.lanes[number], *each) for number, each in changes.items()]
        if self._group.save(plans):
            raise LaneLostError("the lane is no longer this server's")
        for number, (_, rows, notes) in changes.items():
            self._rows[number], rows.notes = rows, notes

    def _plan(self, lane: Lane, progress: Progress, rows: Rows, notes: dict[str, bytes]) -> Plan:
        """What a commit leaves as it is lies in the row log, so that a commit needs no space."""
        logged = rows.encode() + encode_note(_MEMBERS, notes.get(_MEMBERS))
        recent = encode_note(_COMMIT, notes.get(_COMMIT))
        room = self._markers.inline_bytes - len((progress.error or "").encode())
        if len(recent) > room:
            logged, recent = logged + recent, b""
        log, contents = lane.saved.row_log, (len(logged), xxhash.xxh3_64_intdigest(logged))
        if log and (log.size, log.checksum) == contents:
            logged = b""
        elif logged and lane.lease:
            self._row_logs += 1
            log = RowLog(first_generation(lane.lease.found.epoch + 1) + self._row_logs, *contents)
        else:
            log = None
        return Plan(lane, replace(progress, row_log=log, recent_rows=recent, copied=False), logged)

    def release(self) -> None:
        """Once no member needs it. A marker without any offset goes."""
        with contextlib.closing(self):
            self.keep_members(b"")
            lanes = list(self._group.lanes.values())
        if all(lane.saved.uncommitted for lane in lanes):
            with self._markers.exclusive(), contextlib.suppress(IncompatibleMarkerError):
                records = self._markers.load(self._name)
                if records and all(record.progress.uncommitted for record in records):
                    self._markers.delete(self._name)

    def close(self) -> None:
        self._topic.resources.discard(self)
        self._group.close()


def committed(topic: Topic, name: str, lanes: Iterable[int]) -> dict[int, Commit]:
    """Of those of the lanes that have an offset."""
    records, found = topic.store.markers.load(name) or [], {}
    for lane in lanes:
        if 0 <= lane < len(records) and not records[lane].progress.uncommitted:
            progress, rows = valid_rows(topic.store, name, lane, records[lane].progress)
            found[lane] = Commit(progress.position)
            if note := rows.notes.get(_COMMIT):
                position, commit = msgspec.msgpack.decode(note, type=tuple[int, Commit])
                found[lane] = commit if position == progress.position else found[lane]
    return found


def left_behind(topic: Topic) -> dict[str, bytes]:
    """The groups that had members when a server ended, each with those if they are kept here.

    A copy's members may have read more than it has, so they must join anew.
    """
    markers, found = topic.store.markers, {}
    for name in () if topic.store.identity.standby else markers.names():
        with contextlib.suppress(KvlogError):  # the group's next request reports it
            lanes = [record.progress for record in markers.load(name) or ()]
            members = lanes and rows_or_repeats(markers, name, 0, lanes[0])[1].notes.get(_MEMBERS)
            if members or (lanes and all(lane.uncommitted for lane in lanes)):
                found[name] = members if members and not lanes[0].copied else b""
    return found


def readers(topic: Topic, name: str) -> list[str] | None:
    """The ids of the marker's members, or None if the topic has no such marker."""
    markers = topic.store.markers
    return None if markers.load(name) is None else [member.id for member in markers.members(name)]


def delete(topic: Topic, name: str) -> None:
    try:
        topic.log.delete_marker(name)
    except IncompatibleMarkerError:
        raise KafkaError(Code.NON_EMPTY_GROUP) from None
