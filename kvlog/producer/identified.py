"""Stores messages under an identity that they already have, as relays and redrives do."""

from collections.abc import Iterable

import attrs

from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, PendingBatch
from kvlog.producer.sender import Sender


@attrs.frozen(kw_only=True)
class Identified:
    sender_id: str
    id: int
    content: bytes
    key: bytes | None
    headers: dict[str, str] | None


def store_identified(
    sender: Sender,
    messages: Iterable[Identified],
    *,
    lane: int | None = None,
    audience: str | None = None,
) -> None:
    """Return once all are confirmed, in order. After an error, any leading part may be stored."""
    runs: list[
        tuple[str, PendingBatch]
    ] = []  # a frame has one sender, but many frames share a commit
    room = sender.room

    def ship() -> None:
        if runs:
            with sender.turn:
                sender.check_open()
                sender.committer.ship_as(runs, lane=lane, audience=audience)

    for message in messages:
        size = len(message.content) + len(message.key or b"") + MESSAGE_OVERHEAD_BYTES
        size += sum(len(name) + len(value) for name, value in (message.headers or {}).items())
        if size > room:
            ship()
            runs, room = [], sender.room
        room -= size
        if not runs or message.sender_id != runs[-1][0]:
            batch = PendingBatch(sender, message.key)
            runs.append((message.sender_id, batch))
            batch.ids, batch.headers = [], {}
        assert isinstance(batch.ids, list)
        assert batch.headers is not None
        if message.key != batch.key:
            batch.mix_keys().append(message.key)
        if message.headers:
            batch.headers[batch.count] = message.headers
        batch.ids.append(message.id)
        batch.contents.append(message.content)
        batch.size += size
        batch.count += 1
    ship()
