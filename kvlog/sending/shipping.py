"""Stores one parcel, lane by lane, so that an interrupted attempt can be taken up again."""

import contextlib

from kvlog.retention import Retention
from kvlog.sending.parcel import Parcel
from kvlog.sending.routing import Router, pack_frames
from kvlog_store.clock import now_us
from kvlog_store.errors import KvlogError, StoreError
from kvlog_store.frames import Frame
from kvlog_store.protocol import LogStore


class Shipper:
    """Its caller holds the sender's turn."""

    def __init__(self, store: LogStore, retention: Retention) -> None:
        self._store = store
        self._retention = retention
        self._router = Router(store.options())

    def ship(self, parcel: Parcel, sender_id: str) -> KvlogError | None:
        try:
            if parcel.unsent is None:
                if not parcel.count:
                    return None
                parcel.routes = self._router.route(parcel)
                parcel.unsent = self.pack(parcel, sender_id)
            elif parcel.unsent:
                parcel.unsent[0] = self._without_stored(*parcel.unsent[0])
            unsent = parcel.unsent
            while unsent:
                lane, frames = unsent[0]
                if frames:
                    self._store.append(lane, frames)
                del unsent[0]
        except KvlogError as error:
            return error
        except Exception as cause:
            failure = StoreError(f"storing failed: {cause!r}")
            failure.__cause__ = cause
            return failure
        return None

    def pack(self, parcel: Parcel, sender_id: str) -> list[tuple[int, list[Frame]]]:
        """The frames of a routed parcel, once the log has room for them."""
        while True:
            parcel.timestamp_us = now_us()
            lanes = pack_frames(parcel, sender_id)
            if self._store.options().max_bytes is None or not self._retention.admit(lanes):
                return lanes

    def ship_as(
        self,
        runs: list[tuple[str, Parcel]],
        *,
        lane: int | None = None,
        audience: str | None = None,
    ) -> None:
        """Store messages that already have an identity: a sender, and a list in `parcel.ids`."""
        for _, parcel in runs:
            if lane is None:
                parcel.routes = self._router.route(parcel)
            else:
                parcel.routes = [(lane, range(parcel.count), False)]
        while True:
            lanes: dict[int, list[Frame]] = {}
            for sender_id, parcel in runs:
                parcel.timestamp_us = now_us()
                for target, frames in pack_frames(parcel, sender_id, audience):
                    lanes.setdefault(target, []).extend(frames)
            limited = self._store.options().max_bytes is not None
            if not (limited and self._retention.admit(list(lanes.items()))):
                break
        for target, frames in lanes.items():
            self._store.append(target, frames)

    def _without_stored(self, lane: int, frames: list[Frame]) -> tuple[int, list[Frame]]:
        if not frames:
            return lane, frames
        missing = {frame.identity(): frame for frame in frames}
        self._store.append(lane, [])  # lets the store finish what was interrupted
        end = self._store.lane_info(lane).end
        cursor = self._store.cursor(lane, self._store.seek_time(lane, frames[0].timestamp_us))
        with contextlib.closing(cursor):
            while cursor.position < end and (found := cursor.read()):
                for frame in found:
                    missing.pop(frame.identity(), None)
        return lane, list(missing.values())
