"""What these tests do to a log, through the store and behind its back."""

import asyncio
import base64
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
        self.prefix = re.search(r"prefix=([\w-]+)", f"{location}&prefix=kvlog")[1]

    def request(self, subject, payload=b"", headers=None, timeout=10):
        return self.request_all([(subject, payload, headers)], timeout)[0]

    def request_all(self, requests, timeout=10):
        async def send():
            async with await nats.connect(self._server) as client:
                return [
                    await client.request(subject, payload, timeout, headers=headers or None)
                    for subject, payload, headers in requests
                ]

        answers = [json.loads(answer.data) for answer in asyncio.run(send())]
        assert all("error" not in answer for answer in answers), answers
        return answers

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

    def back_up_lane(self):
        """Returns a function that puts lane 0's stream back as it is now."""
        stream, subject = self.lane_stream, self.lane_subject
        info = self.api(f"INFO.{stream}")
        seqs = range(1, info["state"]["last_seq"] + 1)
        messages = [self.api(f"MSG.GET.{stream}", seq=seq)["message"] for seq in seqs]

        def restore():
            self.api(f"DELETE.{stream}")
            self.api(f"CREATE.{stream}", **info["config"])
            for message in messages:
                head = re.search(r"Kvlog-Head: (.*)\r", base64.b64decode(message["hdrs"]).decode())
                self.request(subject, base64.b64decode(message["data"]), {"Kvlog-Head": head[1]})

        return restore

    def last_head(self):
        answer = self.api(f"MSG.GET.{self.lane_stream}", last_by_subj=self.lane_subject)
        return base64.b64decode(answer["message"]["hdrs"]).decode()

    def lane_state(self):
        return self.api(f"INFO.{self.lane_stream}")["state"]
