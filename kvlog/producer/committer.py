"""Stores one batch, lane by lane, so that an interrupted attempt can be taken up again."""

import itertools
from typing import Any

from kvlog.producer.batch import PendingBatch
from kvlog.producer.routing import Router, pack_frames, pack_whole
from kvlog.retention import Retention
from kvlog_readers.messages import Codec, Message, Origin
from kvlog_readers.replay import frames_between
from kvlog_store.clock import now_us
from kvlog_store.errors import KvlogError, StoreError
from kvlog_store.format.frames import Body, Frame, encode_frame
from kvlog_store.protocol import LogStore
from kvlog_store.records import AppendRequest


class Committer:
    """Its caller holds the sender's turn."""

    def __init__(self, store: LogStore, retention: Retention) -> None:
        self._store = store
        self._retention = retention
        self._router = Router(store.options())
        self._buckets = store.options().buckets

    def ship(self, batch: PendingBatch, sender_id: str) -> KvlogError | None:
        try:
            if batch.unsent is None:
                if not batch.count:
                    return None
                if self._limited() or (only := self._router.only_lane(batch)) is None:
                    batch.routes = self._router.route(batch)
                    batch.unsent = self._pack([(sender_id, batch)])
                else:  # the same, in a third of the time
                    batch.routes = [(only, range(batch.count), False)]
                    batch.timestamp_us = now_us()
                    batch.unsent = [(only, [pack_whole(batch, sender_id)])]
            elif batch.unsent:
                batch.unsent[0] = self._without_stored(*batch.unsent[0])
            unsent = batch.unsent
            while unsent:
                lane, frames = unsent[0]
                if frames:
                    self._store.append([AppendRequest(lane, frames)])[0].confirmed()
                del unsent[0]
        except KvlogError as error:
            return error
        except Exception as cause:
            failure = StoreError(f"storing failed: {cause!r}")
            failure.__cause__ = cause
            return failure
        return None

    def ship_one(self, body: Body, codec: Codec[Any] | None) -> Message[Any]:
        """Store a body of one message, whose `keys` is that message's key."""
        lane = self._router.route_one(body.keys)  # type: ignore[arg-type]
        frame = encode_frame(body, now_us())
        if self._limited() and self._retention.admit([frame]):
            frame.timestamp_us = now_us()
        self._store.append([AppendRequest(lane, [frame])])[0].confirmed()
        partition, bucket = divmod(lane, self._buckets)
        origin = Origin(
            body.sender,
            body.ids,
            1,
            body.keys,
            body.headers,
            frame.timestamp_us,
            partition,
            bucket,
            0,
            codec,
        )
        return Message(body.contents[0], origin, 0)

    def ship_as(
        self,
        runs: list[tuple[str, PendingBatch]],
        *,
        lane: int | None = None,
        audience: str | None = None,
    ) -> None:
        """Store messages that already have an identity: a sender, and a list in `batch.ids`."""
        for _, batch in runs:
            if lane is None:
                batch.routes = self._router.route(batch)
            else:
                batch.routes = [(lane, range(batch.count), False)]
        for target, frames in self._pack(runs, audience):
            self._store.append([AppendRequest(target, frames)])[0].confirmed()

    def _pack(
        self, runs: list[tuple[str, PendingBatch]], audience: str | None = None
    ) -> list[tuple[int, list[Frame]]]:
        """The frames of routed batchs by lane, once the log has room for them."""
        while True:
            lanes: dict[int, list[Frame]] = {}
            timestamp_us = now_us()
            for sender_id, batch in runs:
                batch.timestamp_us = timestamp_us
                pack_frames(lanes, batch, sender_id, audience)
            # After a wait for room, the timestamp is out of date.
            if not (self._limited() and self._retention.admit(itertools.chain(*lanes.values()))):
                return list(lanes.items())

    def _limited(self) -> bool:
        return self._store.options().max_bytes is not None

    def _without_stored(self, lane: int, frames: list[Frame]) -> tuple[int, list[Frame]]:
        if not frames:
            return lane, frames
        missing = {frame.identity(): frame for frame in frames}
        self._store.append([AppendRequest(lane, [])])[
            0
        ].confirmed()  # lets the store finish what was interrupted
        end = self._store.lane_info(lane).end
        start = self._store.seek_time(lane, frames[0].timestamp_us)
        for frame in frames_between(self._store, lane, start, end):
            missing.pop(frame.identity(), None)
        return lane, list(missing.values())
