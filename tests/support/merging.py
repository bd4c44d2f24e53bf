"""Lanes of small frames of every kind, and what their messages are."""

import itertools

from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Body, ExtendedBody, Frame
from kvlog_store.format.merging import merged

YEAR_US = 365 * 86_400 * 10**6
START_US = 1_700_000_000 * 10**6
KEYS = [b"key-%d" % number for number in range(12)]
_SENDERS = ["a", "host-1234-0123456789abcdef", "s" * 40, "é", "s" * 300]


def small_frames(random, count, *, steps=(0, 1, 7, 900, 10**6, -5, -2000)):
    """Placed from 0. Each is later than the one before by one of `steps`."""
    frames, time_us, ids = [], START_US, itertools.count(random.choice([0, 250, 2**32 - 9, 2**63]))
    senders = _SENDERS[: random.randint(1, len(_SENDERS))]
    for _ in range(count):
        time_us += random.choice(steps)
        frame = framing.encode_frame(_body(random, random.choice(senders), ids), time_us)
        frames.append(framing.compressed(frame) if random.random() < 0.05 else frame)
    return placed(frames)


def _body(random, sender, ids):
    count = random.choice([1, 1, 1, 1, 2, 5])

    def column(*values):
        return random.choices(values, k=count) if random.random() < 0.3 else None

    sizes = random.choices([0, 9, 100, 300, 9000], [5, 50, 50, 10, 0.3], k=count)
    contents = [(random.randbytes(4) * size)[:size] for size in sizes]
    numbers = list(itertools.islice(ids, count))
    keys = column(None, *KEYS) or random.choice([None, *KEYS])
    headers = column(None, {}, {"a": "b"}, {"é": "x" * 40, "b": ""}, {"long": "x" * 300})
    plain = sender, random.choice([numbers, *[numbers[0]] * 5]), contents, keys, 1, headers
    if random.random() < 0.85:
        return Body(*plain, "marker" if random.random() < 0.01 else None)
    body = ExtendedBody(*plain, None, column(None, [("a", None)]), column(None, -5, START_US))
    body.idempotency_keys = random.choice([None, [f"once-{number}" for number in numbers]])
    if isinstance(keys, bytes) and random.random() < 0.5:
        body.contents, body.tombstones = [b""] * count, [True] * count
    return body if body.flags() else Body(*plain)


def placed(frames, position=0):
    starts = itertools.accumulate((frame.span for frame in frames), initial=position)
    pairs = zip(frames, starts, strict=False)
    return [Frame(frame.span, frame.timestamp_us, frame.body, start) for frame, start in pairs]


def merged_at_random(random, frames):
    """As checkpoints at any moments would leave them."""
    made, at = [], 0
    while at < len(frames):
        part = frames[at : (at := at + random.choice([1, 3, 20, 60, 400]))]
        made += merged(part, random.random() < 0.3)
    return made


def rows(frames):
    """Each message's offset, time and all else."""
    found = []
    for frame in frames:
        body = framing.decode_body(frame)
        for index, offset in enumerate(framing.offsets_of(frame, body)):
            names = "headers", "raw_headers", "event_times", "tombstones", "idempotency_keys"
            columns = (getattr(body, name, None) for name in names)
            extras = [(column[index] or None) if column else None for column in columns]
            time_us = framing.time_of(frame.timestamp_us, body, index)
            identity = framing.sender_of(body, index), framing.id_of(body, index)
            key, content = framing.keys_of(body)[index], body.contents[index]
            found.append((offset, time_us, *identity, key, content, body.audience, *extras))
    return found
