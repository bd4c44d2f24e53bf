"""Makes one failing message a dead letter, whether or not its marker has readers.

It joins the marker's group with its request. The subscription that owns the lane sees that, and
stores the letter. While the lane has no owner, this claims it and does the same.
"""

import time

from kvlog_readers.group import Group
from kvlog_readers.lane import Lane, Style
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import delivery_us_of
from kvlog_readers.retries import HUNG, SetAside
from kvlog_readers.source import Source
from kvlog_store.clock import Deadline
from kvlog_store.closing import closing
from kvlog_store.errors import ConfigError, IncompatibleMarkerError, marker_not_found
from kvlog_store.rows import Row, rows_or_repeats

_PAUSE = 0.05


def skip(
    source: Source, name: str, number: int, offset: int, set_aside: SetAside, timeout: float
) -> None:
    markers = source.store.markers
    if name not in (names := markers.names()):
        raise marker_not_found(name, names)
    source.offsets_at({number: offset})  # refuses a place that the log does not have
    where, deadline = f"offset {offset} of lane {number}", Deadline(timeout)

    def is_failing() -> bool | None:
        """None once it is finished."""
        saved, rows = rows_or_repeats(markers, name, number, group.saved([number])[number])
        if offset < saved.unread and offset not in rows:
            return None
        return rows.has_failed(offset) or bool(saved.stuck and saved.stuck.offset == offset)

    with closing(Group(source, ReadMarker.from_identifier_or_start(name), Style())) as group:
        if not (failing := is_failing()):
            state = "has finished" if failing is None else "is not failing at"
            raise ConfigError(f"marker {name!r} {state} {where}; its status names what fails")
        group.join(shares=False, skips=(number, offset))
        while is_failing() is not None:
            if (lane := group.claim(number)) and _give_up(group, lane, offset, set_aside):
                return
            group.release(number)
            if deadline.passed():
                raise IncompatibleMarkerError(
                    f"the reader of marker {name!r} did not give up {where} in {timeout:g} s: its "
                    "callback is still running, or it is no subscription; stop it, and skip again"
                )
            time.sleep(_PAUSE)
            continue  # for signals: see threads.py


def _give_up(group: Group, lane: Lane, offset: int, set_aside: SetAside) -> bool:
    """False if the lane was lost meanwhile."""
    unread, rows = lane.start.unread, lane.rows
    if offset < unread and offset not in rows:
        return True
    while unread < offset:  # a callback hung before these could be saved
        fetched = lane.fetch(unread, True)
        for message in fetched.batch or ():
            if (earlier := message.offset or 0) < offset:
                rows.put(earlier, delivery_us_of(message))
        unread = min(fetched.stop, offset)
    batch, row = lane.fetch(offset, True).batch, rows.get(offset) or Row()
    if batch is not None and batch.offsets[0] == offset:
        set_aside(batch[0], row.attempts, row.error or HUNG, None)
    rows.remove(offset)
    return not group.save([lane.plan(max(unread, offset + 1))])
