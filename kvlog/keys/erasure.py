"""Removes a key's messages from one log's files.

It reads every frame and does not ask the index, since it must not miss one. It goes through a lane
from the oldest file to the newest, and takes the lane with the key's newest message last. So an
erase that is cut short never makes an old message the key's newest.
"""

import bisect
import hashlib
from typing import NamedTuple

from msgspec.structs import replace

from kvlog.keys.receipts import Receipts
from kvlog.keys.tombstones import Order, order_of
from kvlog_readers.group import Group
from kvlog_readers.lane import Lane, Plan, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.retries import DIED
from kvlog_readers.source import Source
from kvlog_store.closing import closing
from kvlog_store.format.frames import Frame, decode_body, keeping, keys_of
from kvlog_store.protocol import AppendRequest, LogStore, RewritableLog
from kvlog_store.records import Erasure, LaneInfo
from kvlog_store.scan import frames_between
from kvlog_store.threads import new_lock

_LANES_A_SAVE = 32
_PASSING = Style(takes_over=False)
_ERASED = "an erase has removed the text of this error"


class _Found(NamedTuple):
    newest: Order | tuple[()]
    lane: int
    spans: list[range]
    """The segments that have the key."""
    messages: int


def erase_key(store: RewritableLog, key: bytes, receipts: Receipts | None = None) -> int:
    """Returns how many messages it removed, not counting redriven copies."""

    def without_key(frame: Frame) -> Frame:
        body = decode_body(frame)
        if key not in (keys := keys_of(body)):
            return frame
        return keeping(frame, body, [at for at, other in enumerate(keys) if other != key])

    lanes = range(store.options().lanes)
    for result in store.append([AppendRequest(lane, []) for lane in lanes]):
        result.confirmed()  # what a writer left unfinished when it died is now stored, or gone
    ends = tuple(store.lane_info(lane).end for lane in lanes)
    store.erasures()  # damage is met before any change
    found = [_find(store, lane, key) for lane in lanes]
    for each in sorted(found):
        for span in each.spans:
            if receipts:  # or a late repeat would bring an erased message back
                receipts.keep_changed(each.lane, span, without_key)
            store.rewrite(each.lane, span, without_key)
    forget_errors(store)
    store.remove_remnants()
    if any(ends):
        store.add_erasures([Erasure(digest_of(store.identity.id, key), ends)])
    return sum(each.messages for each in found)


def digest_of(log_id: str | None, key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=16, key=(log_id or "").encode()).digest()


def _find(store: RewritableLog, lane: int, key: bytes) -> _Found:
    spans = store.segments(lane)
    holding: dict[range, None] = {}
    count = 0
    newest: Order | tuple[()] = ()
    for frame in frames_between(store, lane, spans[0].start, spans[-1].stop) if spans else ():
        body = decode_body(frame)
        if matches := (keys := keys_of(body)).count(key):
            holding[spans[bisect.bisect(spans, frame.position, key=lambda s: s.stop)]] = None
            if body.audience is None:
                count += matches
                newest = order_of(frame, body, len(keys) - 1 - keys[::-1].index(key))
    return _Found(newest, lane, list(holding), count)


def forget_errors(store: LogStore) -> None:
    """A marker's errors may quote any message of a batch. A living reader drops them by itself.

    A record without an error is saved too: whoever cleared it may not have synced that.
    """
    source = Source("", store, label="erase", read_interval=1, read_batch_size=1)
    whole_from = {lane: at for lane, info in source.infos().items() if (at := _whole_from(info))}
    lanes = list(whole_from)
    for name in store.markers.names() if lanes else ():
        with store.markers.exclusive():  # nobody deletes it, or finds it in use, meanwhile
            for first in range(0, len(lanes) * bool(store.markers.load(name)), _LANES_A_SAVE):
                with closing(Group(source, ReadMarker(name, "start"), _PASSING)) as group:
                    group.join(shares=False)
                    claimed = filter(None, map(group.claim, lanes[first : first + _LANES_A_SAVE]))
                    group.save(list(_scrubbed(lane, whole_from[lane.number]) for lane in claimed))
                continue  # for signals: see threads.py


def _whole_from(info: LaneInfo) -> int:
    """From here on no message has gone, whether by a rewrite, by retention or by damage."""
    return max([info.start, *(span.end for span in info.sparse), *(end for _, end in info.gaps)])


def _scrubbed(lane: Lane, whole_from: int) -> Plan:
    old = lane.start
    if lane.rows.notes and not (lane.rows or old.error):
        return Plan(lane, old)
    lane.forget_removed(new_lock(), tuple)
    for offset, due_us, attempts, error in list(lane.rows.failed()):
        if offset < whole_from and error != DIED:
            lane.rows.put(offset, due_us, attempts, _ERASED)
    if old.error:
        lane.complain(_ERASED if old.position < whole_from else old.error, lasting=True)
    plan = lane.plan(old.unread)
    progress = replace(
        plan.progress,
        recovering=old.recovering or lane.owner_died,
        uncommitted=old.uncommitted,
        copied=old.copied,
    )
    return plan._replace(progress=progress)
