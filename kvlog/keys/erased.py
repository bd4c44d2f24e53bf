"""Remembers which keys were erased, so that `copy` can erase them too.

A copy may hold a key's messages that the source's retention had removed before the erase. So a hole
in the source cannot tell it all. The *erasures* are the messages of a second log, which is made for
the first of them. Each is stored once its erase is finished.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from kvlog_store.clock import now_us
from kvlog_store.format.frames import Body, decode_body, encode_frame, keys_of
from kvlog_store.protocol import AppendRequest, LogStore, Store
from kvlog_store.records import ERASURES_SUFFIX, StoredOptions
from kvlog_store.scan import frames_between

_OPTIONS = StoredOptions(timeslice=3650 * 86_400.0)


class Erasure(NamedTuple):
    digest: bytes
    ends: tuple[int, ...]
    """The key may have new messages from these offsets on."""


def erasures_log(log: str) -> str:
    return log + ERASURES_SUFFIX


def digest_of(log_id: str | None, key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=16, key=(log_id or "").encode()).digest()


def record_erasure(location: Store, name: str, log: LogStore, key: bytes) -> None:
    ends = tuple(log.lane_info(lane).end for lane in range(log.options().lanes))
    if any(ends):
        store_erasures(location, name, [Erasure(digest_of(log.identity.id, key), ends)])


def store_erasures(location: Store, name: str, erasures: Iterable[Erasure]) -> None:
    bodies = (Body("", 0, [msgspec.msgpack.encode(ends)], digest) for digest, ends in erasures)
    if frames := [encode_frame(body, now_us()) for body in bodies]:
        opened = location.open_log(erasures_log(name), _OPTIONS, location.timeouts)
        with contextlib.closing(opened) as store:
            store.append([AppendRequest(0, frames)])[0].confirmed()


def erasures_in(store: LogStore) -> Iterator[Erasure]:
    for frame in frames_between(store, 0, 0, store.lane_info(0).end):
        body = decode_body(frame)
        for digest, ends in zip(keys_of(body), body.contents, strict=True):
            yield Erasure(digest or b"", msgspec.msgpack.decode(ends, type=tuple[int, ...]))
