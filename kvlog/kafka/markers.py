"""A group's offsets in one topic, which are the marker of that name. All of this blocks.

Rules:

- For a group's members the server claims every lane of the marker, or none. Embedded readers that
  come later find no lane free, and wait.
- It claims nothing while the marker has another member, so then the Kafka clients wait.
- It joins without asking for a share, so that an attempt does not make embedded readers rebalance.
"""

import contextlib
from collections.abc import Iterable

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.topics import Topic
from kvlog_readers.consumer import GroupConsumer, LaneConsumer
from kvlog_readers.markers import ReadMarker
from kvlog_readers.source import valid_progress
from kvlog_store.errors import IncompatibleMarkerError
from kvlog_store.records import UNCOMMITTED, Progress


class MarkerInUse(Exception):
    """Embedded readers have it, or another server does."""


class MarkerClaim:
    def __init__(self, topic: Topic, name: str, lanes: Iterable[int], max_markers: int) -> None:
        """Creates the marker if need be. Raises `MarkerInUse`."""
        self._topic = topic
        self._lanes: dict[int, LaneConsumer] = {}
        markers = topic.store.markers
        if markers.load(name) is None:
            if len(markers.names()) >= max_markers:
                raise KafkaError(Code.POLICY_VIOLATION, f"a topic has at most {max_markers} groups")
            with markers.exclusive():
                starts = topic.source.offsets_at("start")
                markers.create(name, [_uncommitted(start) for start in starts])
        elif markers.members(name):
            raise MarkerInUse
        with contextlib.ExitStack() as held:
            member = GroupConsumer(topic.source, ReadMarker.from_identifier_or_start(name), None)
            held.callback(member.close)
            member.join()
            for lane in lanes:
                if (claimed := member.claim(lane)) is None:
                    raise MarkerInUse
                held.callback(claimed.close)
                self._lanes[lane] = claimed
            self._held = held.pop_all()
        topic.resources.add(self)

    def held(self) -> bool:
        """False once a cluster's lease has run out. Its lanes are lost together. It does no I/O."""
        return next(iter(self._lanes.values())).held()

    def commit(self, lane: int, offset: int) -> None:
        """A negative offset takes the lane's offset away."""
        claimed = self._lanes[lane]
        if offset == claimed.saved.position and claimed.saved.last_error != UNCOMMITTED:
            return
        info = self._topic.store.lane_info(lane, max(0, offset))
        if offset > info.end:  # the messages that come to lie before it would be skipped
            raise KafkaError(Code.OFFSET_OUT_OF_RANGE)
        progress = Progress(position=offset, missed=claimed.saved.missed)
        claimed.save(_uncommitted(info.start) if offset < 0 else progress)

    def close(self) -> None:
        self._topic.resources.discard(self)
        self._held.close()


def _uncommitted(start: int) -> Progress:
    return Progress(position=start, last_error=UNCOMMITTED)


def committed(topic: Topic, name: str, lanes: Iterable[int]) -> dict[int, int]:
    """The offsets of those of the lanes that have one."""
    records = topic.store.markers.load(name) or []
    saved = {lane: records[lane].progress for lane in lanes if 0 <= lane < len(records)}
    return {
        lane: valid_progress(topic.store, lane, progress).position
        for lane, progress in saved.items()
        if progress.last_error != UNCOMMITTED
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
