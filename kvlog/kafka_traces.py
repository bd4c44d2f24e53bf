"""How the rest of kvlog knows the messages and the markers of Kafka clients."""

import re

from kvlog_store.protocol import Markers
from kvlog_store.rows import is_kafkas, rows_or_repeats

SERVER_LABEL = "kvlog-kafka-"
"""It starts the ids of the server's senders and members."""
IDEMPOTENT_SENDER = re.compile(r"kafka-([0-9a-f]{1,16})-([0-9]{1,5})-([0-9]{1,3})")
"""A producer's id and epoch, and the lane."""


def is_kafka_sender(sender: str) -> bool:
    return sender.startswith(SERVER_LABEL) or bool(IDEMPOTENT_SENDER.fullmatch(sender))


def is_kafka_group(markers: Markers, name: str) -> bool:
    """The members come first, since one may commit and leave meanwhile."""
    is_served = any(member.id.startswith(SERVER_LABEL) for member in markers.members(name))
    return is_served or has_kafka_lane(markers, name)


def has_kafka_lane(markers: Markers, name: str) -> bool:
    """Whether Kafka clients were the last to have one of the marker's lanes."""
    return any(
        is_kafkas(*rows_or_repeats(markers, name, lane, record.progress))
        for lane, record in enumerate(markers.load(name) or ())
    )
