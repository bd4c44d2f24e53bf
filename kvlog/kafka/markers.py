"""A group's offsets in one topic, which are the marker of that name. All of this blocks.

Rules:

- For a group's members the server claims every lane of the marker, or none. Embedded readers that
  come later find no lane free, and wait.
- It claims nothing while the marker has another member, so then the Kafka clients wait.
- It joins without asking for a share, so that an attempt does not make embedded readers rebalance.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.topics import Topic
from kvlog_readers.group import Group
from kvlog_readers.lane import Plan, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.source import valid_progress
from kvlog_store.errors import IncompatibleMarkerError, LaneLostError
from kvlog_store.records import Progress


class MarkerInUse(Exception):
    """Embedded readers have it, or another server does."""


class MarkerClaim:
    def __init__(self, topic: Topic, name: str, lanes: Iterable[int], max_markers: int) -> None:
        """Creates the marker if need be. Raises `MarkerInUse`."""
        self._topic = topic
        markers = topic.store.markers
        if markers.load(name) is None:
            if len(markers.names()) >= max_markers:
                raise KafkaError(Code.POLICY_VIOLATION, f"a topic has at most {max_markers} groups")
            with markers.exclusive():
                starts = topic.source.offsets_at("start")
                markers.create(
                    name, [Progress(position=start, uncommitted=True) for start in starts]
                )
        elif markers.members(name):
            raise MarkerInUse
        self._group = Group(topic.source, ReadMarker.from_identifier_or_start(name), Style())
        try:
            self._group.join(shares=False)
            if not all(map(self._group.claim, lanes)):
                raise MarkerInUse
        except BaseException:
            self._group.close()
            raise
        topic.resources.add(self)

    def held(self) -> bool:
        """False once a cluster's lease has run out. Its lanes are lost together. It does no I/O."""
        return next(iter(self._group.lanes.values())).held()

    def commit(self, lane: int, offset: int) -> None:
        """A negative offset takes the lane's offset away."""
        claimed = self._group.lanes[lane]
        if offset == (saved := claimed.saved).position and not saved.uncommitted:
            return
        info = self._topic.store.lane_info(lane, max(0, offset))
        if offset > info.end:  # the messages that come to lie before it would be skipped
            raise KafkaError(Code.OFFSET_OUT_OF_RANGE)
        progress = replace(
            saved.moved_to(info.start if offset < 0 else offset),
            handled=saved.handled + max(0, offset - saved.position),
            uncommitted=offset < 0,
        )
        if self._group.save([Plan(claimed, progress)]):
            raise LaneLostError("the lane is no longer this server's")

    def close(self) -> None:
        self._topic.resources.discard(self)
        self._group.close()


def committed(topic: Topic, name: str, lanes: Iterable[int]) -> dict[int, int]:
    """The offsets of those of the lanes that have one."""
    records = topic.store.markers.load(name) or []
    saved = {lane: records[lane].progress for lane in lanes if 0 <= lane < len(records)}
    return {
        lane: valid_progress(topic.store, lane, progress).position
        for lane, progress in saved.items()
        if not progress.uncommitted
    }


def readers(topic: Topic, name: str) -> list[str] | None:
    """The ids of the marker's members, or None if the topic has no such marker."""
    markers = topic.store.markers
    return None if markers.load(name) is None else [member.id for member in markers.members(name)]


def delete(topic: Topic, name: str) -> None:
    try:
        topic.log.delete_marker(name)
    except IncompatibleMarkerError:
        raise KafkaError(Code.NON_EMPTY_GROUP) from None
