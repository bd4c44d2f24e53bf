"""Routes, encodes and appends one batch, so that an interrupted attempt can be taken up again."""

from kvlog.producer.batch import PendingBatch
from kvlog.producer.encoding import encode_batch
from kvlog.producer.routing import Router
from kvlog.retention import Retention
from kvlog_store.clock import now_us
from kvlog_store.errors import KvlogError, StoreError
from kvlog_store.protocol import AppendRequest, AppendResult, LogStore
from kvlog_store.scan import frames_between


class Committer:
    """Its caller holds the sender's commit lock."""

    def __init__(self, sender_id: str, store: LogStore, retention: Retention) -> None:
        self._router = Router(store.options())
        self._sender_id = sender_id
        self._store = store
        self._retention = retention

    def commit(self, batch: PendingBatch) -> KvlogError | None:
        """Set the batch's results, and return its first error."""
        try:
            if batch.requests is None:
                requests = batch.requests = self._prepare(batch)
                batch.results = self._store.append(requests)
            elif batch.results is None:
                batch.results = list(map(self._resume, batch.requests))
        except KvlogError as error:
            return error
        except Exception as cause:
            failure = StoreError(f"storing failed: {cause!r}")
            failure.__cause__ = cause
            return failure
        for result in batch.results:
            if result.error:
                return result.error
        return None

    def _prepare(self, batch: PendingBatch) -> list[AppendRequest]:
        """The batch's frames, once the log has room for them."""
        routes = self._router.route(batch)
        batch.timestamp_us = now_us()
        requests, batch.framed = encode_batch(batch, routes, self._sender_id)
        if self._store.options().max_bytes is not None:
            frames = [frame for request in requests for frame in request.frames]
            if frames and self._retention.admit(sum(frame.weight for frame in frames)):
                batch.timestamp_us = now_us()  # it had to wait
                for frame in frames:
                    frame.timestamp_us = batch.timestamp_us
        return requests

    def _resume(self, request: AppendRequest) -> AppendResult:
        """Find the frames that an interrupted append has stored, and append the rest."""
        store, lane, frames = self._store, request.lane, request.frames
        try:
            store.append([AppendRequest(lane, [])])[0].confirmed()
            start, end = store.seek_time(lane, frames[0].timestamp_us), store.lane_info(lane).end
            found = {f.identity(): f.position for f in frames_between(store, lane, start, end)}
        except KvlogError as error:
            return AppendResult([], error)
        offsets = [found[identity] for f in frames if (identity := f.identity()) in found]
        [rest] = store.append([AppendRequest(lane, frames[len(offsets) :])])
        return AppendResult(offsets + rest.offsets, rest.error)
