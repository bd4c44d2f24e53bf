"""What these tests do to a log, through the store and behind its back."""

import asyncio
import json
import re

import nats

from kvlog_store.format.frames import Frame
from tests.support.stores import append_to


def append(log, *bodies, at=0):
    for body in bodies:
        append_to(log, 0, [Frame(1, at, body)])


def bodies(log, position=0):
    cursor = log.cursor(0, position)
    return [bytes(frame.body) for frames in iter(cursor.read, []) for frame in frames]


class Operator:
    """A plain NATS client on the streams of a location with one log."""

    def __init__(self, location):
        self._server = location.partition("?")[0].partition(",")[0]
        self.prefix = re.search(r"prefix=([\w-]+)", location)[1]

    def request(self, subject, payload=b"", headers=None):
        async def send():
            async with await nats.connect(self._server) as client:
                return await client.request(subject, payload, timeout=10, headers=headers)

        answer = json.loads(asyncio.run(send()).data)
        assert "error" not in answer, answer
        return answer

    def api(self, verb, **request):
        return self.request(f"$JS.API.STREAM.{verb}", json.dumps(request).encode())

    def stream_names(self):
        return sorted(self.api("NAMES", subject=f"{self.prefix}.>")["streams"] or [])

    @property
    def lane_stream(self):
        return next(name for name in self.stream_names() if name.endswith("_0"))

    @property
    def lane_subject(self):
        return self.api(f"INFO.{self.lane_stream}")["config"]["subjects"][0]

    def lane_state(self):
        return self.api(f"INFO.{self.lane_stream}")["state"]
