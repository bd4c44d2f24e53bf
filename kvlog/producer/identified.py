"""Stores messages under an identity that they already have, as relays and redrives do."""

from collections.abc import Iterable

import attrs

from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES, Parcel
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
    runs: list[tuple[str, Parcel]] = []  # a frame has one sender, but many frames share a commit
    room = sender.room

    def ship() -> None:
        if runs:
            with sender.turn:
                sender.check_open()
                sender.shipper.ship_as(runs, lane=lane, audience=audience)

    for message in messages:
        size = len(message.content) + len(message.key or b"") + MESSAGE_OVERHEAD_BYTES
        size += sum(len(name) + len(value) for name, value in (message.headers or {}).items())
        if size > room:
            ship()
            runs, room = [], sender.room
        room -= size
        if not runs or message.sender_id != runs[-1][0]:
            parcel = Parcel(sender, message.key)
            runs.append((message.sender_id, parcel))
            parcel.ids, parcel.headers = [], {}
        assert isinstance(parcel.ids, list)
        assert parcel.headers is not None
        if message.key != parcel.key:
            parcel.mix_keys().append(message.key)
        if message.headers:
            parcel.headers[parcel.count] = message.headers
        parcel.ids.append(message.id)
        parcel.contents.append(message.content)
        parcel.size += size
        parcel.count += 1
    ship()
