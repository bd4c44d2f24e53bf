"""Whether a destination's log continues into the source's, and what to say if it does not."""

import contextlib
from collections.abc import Iterator

from kvlog_store.errors import ConfigError
from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Frame, decode_body, from_position
from kvlog_store.format.holes import holes_in, is_empty
from kvlog_store.protocol import LogStore
from kvlog_store.records import SHAPE, LaneInfo, Provisional, branch_at, lane_name
from kvlog_store.scan import first_frame, frames_between

_NAMED_LANES = 4
_NAMED_LOGS = 5
_CHOICE = "Choose the one that is to go on, save the other under a new name (--as), and delete it"
_REMEDY = "delete it there, or copy the source's under another name (--as)"


class BranchedError(ConfigError):
    """The destination is the same log, and is in use as the original. Nothing may be copied.

    It has an argument for each such log.
    """

    def __str__(self) -> str:
        places = sorted(self.args, key=lambda place: "have branched at" not in place)
        more = [f"So it is with {len(places) - _NAMED_LOGS} more"] * (len(places) > _NAMED_LOGS)
        return ". ".join([*places[:_NAMED_LOGS], *more, f"Nothing was changed. {_CHOICE}"])


def compare(source: LogStore, destination: LogStore, where: str) -> list[int]:
    """The destination's ends. Raises `ConfigError` if it has anything that the source never had."""
    options, shape = source.latest_options(), destination.latest_options()
    if isinstance(shape, Provisional):
        return [0] * options.lanes  # it takes any shape, and is given that before any message
    # In this order, a log that is reached by two addresses never seems to be behind itself.
    goals = [source.lane_info(lane) for lane in range(options.lanes)]
    held = [destination.lane_info(lane) for lane in range(shape.lanes)]
    ends = [info.end for info in held]
    destination.reread_options()  # a standby branches before it takes a message
    theirs, own = source.identity, destination.identity
    other_log = "" if theirs.id == own.id else ", so it is another log of that name"
    for option in SHAPE:
        if (found := getattr(shape, option)) != (wanted := getattr(options, option)):
            raise ConfigError(
                f"{where} has {option}={found!r}, and the source has {wanted!r}{other_log}; "
                + _REMEDY
            )
    verdicts = [
        _agree(source, destination, n, *infos)
        for n, infos in enumerate(zip(goals, held, strict=True))
    ]
    parted = branch_at(theirs.branches, ends) != branch_at(own.branches, ends) or not (
        own.standby or set(own.branches[-1:]) <= set(theirs.branches)
    )
    if theirs.id == own.id and (parted or False in verdicts):
        place = _where_branched(source, destination, goals, ends, verdicts)
        problem = f"{where} holds other messages than the source: {place}"
        raise ConfigError(f"{problem}. {_CHOICE}") if own.standby else BranchedError(problem)
    unknown_ids = all(each.upgraded or each.id is None for each in (theirs, own))
    if False in verdicts or not (
        theirs.id == own.id or unknown_ids or any(verdicts) or not any(ends)
    ):
        raise ConfigError(
            f"{where} holds other messages than the source{other_log}, as when a log is deleted "
            f"and created again; {_REMEDY}"
        )
    return ends


def _where_branched(
    source: LogStore,
    destination: LogStore,
    goals: list[LaneInfo],
    ends: list[int],
    verdicts: list[bool | None],
) -> str:
    def name(lane: int) -> str:
        return lane_name(lane, source.options().buckets)

    if not (branches := set(source.identity.branches) ^ set(destination.identity.branches)):
        lane = verdicts.index(False)
        return (
            f"it is ahead, or the two have branched, in {name(lane)}, where it ends at "
            f"{ends[lane]} and the source at {goals[lane].end}"
        )
    fork = [min(offsets) for offsets in zip(*(each.ends for each in branches), strict=True)]
    theirs, own = (
        [max(0, b - a) for a, b in zip(fork, side, strict=True)]
        for side in ([info.end for info in goals], ends)
    )
    lanes = sorted(range(len(fork)), key=lambda lane: not (theirs[lane] or own[lane]))
    places = [f"offset {fork[lane]} of {name(lane)}" for lane in lanes[:_NAMED_LANES]]
    more = f", and in {len(lanes) - len(places)} more lanes" if len(lanes) > len(places) else ""
    return (
        f"the two have branched at {' and '.join(places)}{more}. Messages since then: "
        f"{sum(theirs)} in the source, and {sum(own)} there"
    )


def _agree(
    source: LogStore, destination: LogStore, lane: int, goal: LaneInfo, held: LaneInfo
) -> bool | None:
    """Whether the destination holds only what the source held. None if no message tells.

    A message gets to the same position of another log only by a copy, which has made this check.
    So the last message that both still have vouches for those before it.
    """
    end, floor = held.end, max(goal.start, held.start)
    if end > goal.end:
        return False
    start, step = end, 1
    while start > floor:  # further and further back, until it is past any gaps
        stop, start, step = start, max(floor, start - step), step * 2
        if verdicts := set(_overlapping(source, destination, lane, start, stop)) - {None}:
            return all(verdicts)
    # Retention has left them nothing in common. At least the times must be in order.
    if not end or (following := first_frame(source, lane, end, goal.end)) is None:
        return None
    if following.position < end and not (following.is_merged or is_empty(following)):
        return False
    if (last := first_frame(destination, lane, end - 1, end)) is None:
        return None
    following = from_position(following, end)
    next_us = following.timestamp_us if holes_in(following) else following.first_us
    return False if last.timestamp_us - next_us > goal.disorder_us else None


def _overlapping(
    source: LogStore, destination: LogStore, lane: int, start: int, end: int
) -> Iterator[bool | None]:
    """`_same_origin` for every two frames that overlap."""
    with (
        contextlib.closing(frames_between(source, lane, start, end)) as originals,
        contextlib.closing(frames_between(destination, lane, start, end)) as copies,
    ):
        original, copy = next(originals, None), next(copies, None)
        while original and copy:
            if original.position < copy.end and copy.position < original.end:
                yield _same_origin(original, copy)
            if original.end <= copy.end:
                original = next(originals, None)
            else:
                copy = next(copies, None)
            continue  # for signals: see threads.py


def _messages(frame: Frame) -> dict[int, tuple[int, str, int, bytes]]:
    """For each offset: the time, the sender, the id and the content."""
    body = decode_body(frame)
    times, senders = framing.times_of(frame.timestamp_us, body), framing.senders_of(body)
    rows = zip(times, senders, framing.ids_of(body), body.contents, strict=True)
    return dict(zip(framing.offsets_of(frame, body), rows, strict=True))


def _same_origin(original: Frame, copy: Frame) -> bool | None:
    """Whether two frames once had the same messages where they overlap. None if nothing tells.

    Either may have lost messages since, or have been merged with others.
    """
    if is_empty(copy):
        return None
    if (original.position, original.identity()) == (copy.position, copy.identity()):
        return True
    originals, copies = _messages(original), _messages(copy)
    times = (row[0] for at, row in copies.items() if original.position <= at < original.end)
    if any(time_us > original.timestamp_us for time_us in times):  # this also tells in a hole
        return False
    if shared := originals.keys() & copies.keys():
        return all(originals[offset] == copies[offset] for offset in shared)
    if originals and not (original.is_merged or copy.is_merged):
        time_and_sender = {row[:2] for row in (*originals.values(), *copies.values())}
        return original.end == copy.end and len(time_and_sender) == 1
    return None
