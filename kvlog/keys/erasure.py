"""Removes a key's messages from one log's files.

It reads every frame and does not ask the index, since it must not miss one. It goes from the oldest
to the newest, so an erase that is cut short never makes an old message the key's newest.
"""

import bisect
import contextlib

import attrs

from kvlog_readers.group import new_member
from kvlog_store.format.frames import Frame, decode_body, keeping, keys_of
from kvlog_store.protocol import AppendRequest, RewritableLog
from kvlog_store.scan import frames_between, is_hole


def erase_key(store: RewritableLog, key: bytes) -> int:
    """Returns how many messages it removed, not counting redriven copies."""

    def without_key(frame: Frame) -> Frame:
        body = decode_body(frame)
        if key not in (keys := keys_of(body)):
            return frame
        return keeping(frame, body, [at for at, other in enumerate(keys) if other != key])

    lanes = range(store.options().lanes)
    for result in store.append([AppendRequest(lane, []) for lane in lanes]):
        result.confirmed()  # what a writer left unfinished when it died is now stored, or gone
    found = [_find(store, lane, key) for lane in lanes]  # damage is met before any change
    for lane, (spans, _) in enumerate(found):
        for span in spans:
            store.rewrite(lane, span, without_key)
    _forget_errors(store)
    store.remove_remnants()
    return sum(count for _, count in found)


def _find(store: RewritableLog, lane: int, key: bytes) -> tuple[list[range], int]:
    """The segments that have the key, and how many messages."""
    spans = store.segments(lane)
    holding: dict[range, None] = {}
    count = 0
    for frame in frames_between(store, lane, spans[0].start, spans[-1].stop) if spans else ():
        body = decode_body(frame)
        if matches := keys_of(body).count(key):
            holding[spans[bisect.bisect(spans, frame.position, key=lambda s: s.stop)]] = None
            count += matches if body.audience is None else 0
    return list(holding), count


def _forget_errors(store: RewritableLog) -> None:
    """A marker's last error may quote its message. A living reader drops it by itself."""
    markers, member = store.markers, new_member("erase", frozenset())
    for name in markers.names():
        for lane, record in enumerate(markers.load(name) or ()):
            if record.progress.last_error and is_hole(store, lane, record.progress.position):
                with contextlib.closing(markers.join(name, member)):
                    if lease := markers.claim(name, lane, member.id):
                        with contextlib.closing(lease):
                            lease.save(
                                attrs.evolve(lease.found.progress, attempts=0, last_error=None)
                            )
