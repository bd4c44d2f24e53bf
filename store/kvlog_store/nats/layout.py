"""The names of streams and subjects. Stored logs depend on them.

A user's name never becomes part of a subject: a hash stands for it, and the record holds the name.
"""

import hashlib
from typing import Any

import attrs

from kvlog_store.errors import unsupported

RECORD_VERSION = 2
"""That of heads. They have the fields of version 1, but older releases refuse them."""
MARKER_VERSION = 3
DESCRIBED_CHARACTERS = 200
"""How much of a log's name is in its streams' descriptions."""
DEFAULT_REPLICAS = 3


def check_format(version: int, where: str, newest: int = RECORD_VERSION) -> None:
    if version > newest:
        raise unsupported(where, f"format version {version}")


def _key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


@attrs.frozen
class CatalogLayout:
    prefix: str

    @property
    def stream(self) -> str:
        return f"{self.prefix}_logs"

    @property
    def all_logs(self) -> str:
        return f"{self.prefix}.logs.*"

    def log(self, name: str) -> str:
        return f"{self.prefix}.logs.{_key(name)}"

    def config(self) -> dict[str, Any]:
        return {
            "name": self.stream,
            "description": "kvlog: the list of logs",
            "subjects": [self.all_logs],
            "max_msgs_per_subject": 1,
        }


@attrs.frozen
class ReserveLayout:
    prefix: str

    @property
    def stream(self) -> str:
        return f"{self.prefix}_reserve"

    def subject(self, topic: str) -> str:
        return f"{self.prefix}.reserve.{topic}"

    def config(self) -> dict[str, Any]:
        return {
            "name": self.stream,
            "description": "kvlog: padding, which is deleted to make room in a full server",
            "subjects": [self.subject("padding")],
        }


def marker_stream_description(name: str) -> str:
    return f"kvlog: markers of {name[:DESCRIBED_CHARACTERS]!a}"


@attrs.frozen
class LogLayout:
    prefix: str
    id: str
    """New each time a log is created, so a stale process cannot touch its successor."""

    def subject(self, *tokens: str | int) -> str:
        return ".".join(map(str, (self.prefix, self.id, *tokens)))

    def lane_stream(self, lane: int) -> str:
        return f"{self.prefix}_{self.id}_{lane}"

    @property
    def marker_stream(self) -> str:
        return f"{self.prefix}_{self.id}_markers"

    def marker(self, name: str) -> str:
        return self.subject("marker", _key(name))

    def progress(self, name: str, lane: int) -> str:
        return self.subject("progress", _key(name), lane)

    def row_logs(self, name: str) -> str:
        """How the subjects of a marker's row logs start. A lane and a generation follow."""
        return self.subject("progress", f"{_key(name)}-")

    def configs(self, name: str, lanes: int) -> list[dict[str, Any]]:
        log = ascii(name[:DESCRIBED_CHARACTERS])
        markers = {
            "name": self.marker_stream,
            "description": marker_stream_description(name),
            "subjects": [self.subject("marker", "*"), self.subject("progress", "*", "*")],
            "max_msgs_per_subject": 1,
        }
        return [markers, *(self._lane_config(log, lane) for lane in range(lanes))]

    def _lane_config(self, log: str, lane: int) -> dict[str, Any]:
        # Lanes share no stream, since a purge by subject reads every block with that subject.
        subject = self.subject("lane", lane)
        return {
            "name": self.lane_stream(lane),
            "description": f"kvlog: lane {lane} of {log}",
            "subjects": [subject],
            "discard": "new",
            "republish": {
                "src": subject,
                "dest": self.subject("stored", lane),
                "headers_only": True,
            },
        }
