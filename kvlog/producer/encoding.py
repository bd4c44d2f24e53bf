"""Turns a routed batch into frames. Nothing else in kvlog builds one from messages."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from kvlog.producer.batch import Indexes, PendingBatch
from kvlog.producer.routing import Route
from kvlog.validation import NO_DETAILS, Details
from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Body, ExtendedBody, Frame
from kvlog_store.protocol import AppendRequest

_FRAME_BYTES = 256 * 1024
_SEARCHED_FRAME_BYTES = 48 * 1024
"""For messages that may be looked up one by one, since a lookup reads a whole frame."""
_FRAME_MESSAGES = 4096

_T = TypeVar("_T")


def encode_batch(
    batch: PendingBatch, routes: list[Route], sender_id: str
) -> tuple[list[AppendRequest], list[list[Indexes]]]:
    """A request for each lane, and for each of them the messages in each of its frames."""
    limit = _FRAME_BYTES if batch.keys is None and batch.refused is None else _SEARCHED_FRAME_BYTES
    small = batch.count == 1 or (
        batch.size <= limit and batch.count <= _FRAME_MESSAGES and not batch.details
    )
    if small and len(routes) == 1:  # the same as below, without the bookkeeping
        [(lane, indexes, atomic)] = routes
        return [AppendRequest(lane, [_frame(batch, indexes, sender_id, atomic)])], [[indexes]]
    frames: dict[int, list[Frame]] = {}
    framed: dict[int, list[Indexes]] = {}
    for lane, indexes, atomic in routes:
        for part in [indexes] if small or atomic else _split(batch, indexes, limit):
            frames.setdefault(lane, []).append(_frame(batch, part, sender_id, atomic))
            framed.setdefault(lane, []).append(part)
    return list(itertools.starmap(AppendRequest, frames.items())), list(framed.values())


def _frame(batch: PendingBatch, indexes: Indexes, sender_id: str, one_key: bool) -> Frame:
    ready = batch.encoded
    encoded = ready[1] if ready and ready[0] == len(indexes) == batch.count else None
    body = make_body(batch, indexes, sender_id, one_key)
    return framing.encode_frame(body, batch.timestamp_us, encoded)


def _split(batch: PendingBatch, indexes: Indexes, limit: int) -> list[Indexes]:
    """Frames are of a moderate size, and have one sender and one audience."""
    runs: Iterable[Indexes] = [indexes]
    if (details := batch.details) and any(d.identity for d in _pick_details(details, indexes)):

        def origin(index: int) -> tuple[str | None, str | None]:
            each = details.get(index, NO_DETAILS)
            return each.identity and each.identity[0], each.audience

        runs = (list(run) for _, run in itertools.groupby(indexes, origin))
    step = max(1, min(_FRAME_MESSAGES, limit * batch.count // batch.size))
    return [run[at : at + step] for run in runs for at in range(0, len(run), step)]


def make_body(batch: PendingBatch, indexes: Indexes, sender_id: str, one_key: bool) -> Body:
    if batch.details and (ready := batch.details.get(indexes[0], NO_DETAILS).body):
        return ready
    contents, first = batch.contents, batch.first_id
    keys: Any = batch.key
    if len(indexes) < batch.count:
        contents = _pick(contents, indexes)
    if batch.keys is not None:
        keys = batch.keys[indexes[0]] if one_key else _pick(batch.keys, indexes)
    if isinstance(indexes, range):
        body = Body(sender_id, first + indexes.start, contents, keys, indexes.step)
    else:
        body = Body(sender_id, [first + index for index in indexes], contents, keys)
    return with_details(body, _pick_details(batch.details, indexes)) if batch.details else body


def with_details(body: Body, details: list[Details]) -> Body:
    if identity := details[0].identity:
        body.sender, body.id_step, body.audience = identity[0], 1, details[0].audience
        body.ids = [each.identity[1] for each in details if each.identity]
    body.headers = _column([each.headers for each in details], None)
    for one in details:
        if one.is_extended:
            break
    else:
        return body
    raw_headers = _column([each.raw_headers for each in details], None)
    event_times = _column([each.event_time_us for each in details], None)
    tombstones = _column([each.deleted for each in details], False)
    idempotency_keys = _column([each.idempotency_key for each in details], None)
    delivery_times = _column([each.deliver_at_us for each in details], None)
    further = raw_headers, event_times, tombstones, None, idempotency_keys, delivery_times
    return ExtendedBody(*msgspec.structs.astuple(body), *further)  # type: ignore[call-arg]


def _column(values: list[_T], absent: object) -> list[_T] | None:
    for value in values:
        if value is not absent:
            return values
    return None


def _pick_details(details: dict[int, Details], indexes: Indexes) -> list[Details]:
    return [details.get(index, NO_DETAILS) for index in indexes]


def _pick(column: list[_T], indexes: Indexes) -> list[_T]:
    if isinstance(indexes, range):
        return column[indexes.start : indexes.stop : indexes.step]
    return [column[index] for index in indexes]
