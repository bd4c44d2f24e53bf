"""What an index finds messages by: their key, or their key and idempotency key together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from kvlog.keys.runs import FRAME_MASK
from kvlog_store.format.frames import Body, ExtendedBody, Frame, decode_body, keys_of, offsets_of
from kvlog_store.format.partitioners import HASHES
from kvlog_store.records import StoredOptions

Term = Any
"""None stands for a message that has none."""

hash_bytes = xxhash.xxh3_64_intdigest

STRAY = FRAME_MASK
"""The probe that stands for every key which is not in its own partition."""


class TermKind(NamedTuple):
    name: str
    occurs_in: Callable[[Frame], bool]
    """False spares decoding the frame."""
    of_body: Callable[[Body], Sequence[Term]]
    """Each message's."""
    probes: Callable[[Iterable[Term]], list[int]]

    def offsets_in(self, frame: Frame) -> Iterator[tuple[Term, int]]:
        """Each message's term and offset. It may leave out those that have none."""
        if not self.occurs_in(frame):
            return iter(())
        body = decode_body(frame)
        return zip(self.of_body(body), offsets_of(frame, body), strict=False)


def has_stray(keys: Iterable[bytes], shape: StoredOptions, lane: int) -> bool:
    partitions = map(shape.partitions.__rmod__, map(HASHES[shape.partitioner], keys))
    return shape.partitions > 1 and any(map((lane // shape.buckets).__ne__, partitions))


def _keys(body: Body) -> Sequence[bytes | None]:
    """A redriven message is an old one over again, and is not its key's newest."""
    return () if body.audience is not None else keys_of(body)


def _key_probes(keys: Iterable[bytes]) -> list[int]:
    return [digest | FRAME_MASK for digest in map(hash_bytes, keys)]


def _idempotency_terms(body: Body) -> Sequence[Term]:
    texts = body.idempotency_keys if isinstance(body, ExtendedBody) else None
    pairs = zip(keys_of(body), texts or (), strict=False)
    return [None if pair[1] is None else pair for pair in pairs]


def _idempotency_probes(terms: Iterable[tuple[bytes | None, str]]) -> list[int]:
    return [hash_bytes((key or b"") + text.encode()) | FRAME_MASK for key, text in terms]


KEYS = TermKind("keys", lambda _: True, _keys, _key_probes)
IDEMPOTENCY = TermKind(
    "idempotency", lambda frame: frame.has_idempotency_keys, _idempotency_terms, _idempotency_probes
)
