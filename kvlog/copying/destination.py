"""Creates a copy's log, or takes up one that is there, and makes it a standby."""

import contextlib
from collections.abc import Iterator

import attrs

from kvlog.copying.comparison import compare
from kvlog.copying.lane import LaneCopy
from kvlog.copying.removals import erasures_of, removals_of
from kvlog_store.errors import ConfigError, CorruptionError, UnexpectedEndError
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import (
    SHAPE,
    Erasure,
    LogIdentity,
    Provisional,
    StoredOptions,
    fixed,
    lane_name,
)


def describe(target: Store, name: str) -> str:
    return f"log {name!r} in {target.location}"


def prepare(source: LogStore, target: Store, name: str, notes: dict[str, None]) -> bool:
    """Give it the source's shape and id. False if it lacks the id, since that needs it closed."""
    options = source.latest_options()
    if isinstance(options, Provisional) and source.lane_info(0).end:
        options = fixed(source.latest_options())  # a power cut has undone the fixing of its shape
    theirs = source.identity
    wanted = attrs.evolve(theirs.current(), standby=True, mirrored=None)
    with contextlib.closing(target.open_log(name, options, target.timeouts, wanted)) as log:
        if _shaped(options, own := log.options()) != own:
            log.configure(lambda now: _shaped(options, now))
        held = log.identity
        id, upgraded = (theirs.id, theirs.upgraded) if wanted.id == theirs.id else (held.id, True)
        if (held.id, held.upgraded) == (id, upgraded):
            return True
        ends = compare(source, log, describe(target, name))
    try:
        target.change_identity(
            name, lambda now: attrs.evolve(now, id=id, upgraded=upgraded) if now == held else now
        )
    except ConfigError:  # it is open, which does not stop a copy
        return False
    if id != held.id and any(ends):
        notes["the destination now has the source's id; its own cursors are void"] = None
    return True


def _shaped(wanted: StoredOptions, own: StoredOptions) -> StoredOptions:
    """A destination takes from the source only what nobody has named for it."""
    if not isinstance(own, Provisional):
        return own
    if not own.configured:
        return wanted
    shape = {option: getattr(wanted, option) for option in SHAPE}
    return own if isinstance(wanted, Provisional) else attrs.evolve(fixed(own), **shape)


def make_standby(source: LogStore, destination: LogStore, ends: list[int]) -> bool:
    """`ends` are from `compare`. False for an original that lacks nothing of its standby."""
    theirs, own = source.identity, destination.identity
    is_level = (source.lane_info(lane).end == end for lane, end in enumerate(ends))
    if theirs.standby and not own.standby and any(ends) and all(is_level):
        return False
    mirrored = own.mirrored if own.standby else "" if any(ends) else None
    new = attrs.evolve(own, branches=theirs.branches, standby=True, mirrored=mirrored)
    _amend(destination, own, new)
    if theirs == own != new and source.reread_options() and source.identity == new:
        _amend(destination, new, own)
        raise ConfigError("the source and the destination are two addresses of one log")
    return True


def begin(source: LogStore, destination: LogStore, lanes: list[LaneCopy], began_us: int) -> None:
    """A new copy starts where the source did when the run began. What has gone since is missed."""
    infos = [source.lane_info(lane) for lane in range(len(lanes))]
    for lane, (each, info) in enumerate(zip(lanes, infos, strict=True)):
        if info.start and (source.removed_us(lane) or 0) < began_us:
            each.skip_to(info.start)
            each.missed = 0
    erasures: list[Erasure] = []
    with contextlib.suppress(CorruptionError):  # the mirror reports it
        erasures = erasures_of(source)
    set_mirrored(destination, removals_of(source, destination, infos, erasures))


def set_mirrored(destination: LogStore, mirrored: str) -> None:
    if (own := destination.identity).standby:
        _amend(destination, own, attrs.evolve(own, mirrored=mirrored))


def _amend(destination: LogStore, old: LogIdentity, new: LogIdentity) -> None:
    if new != old:
        destination.amend(lambda now: new if now == old else now)
        if destination.identity != new:
            raise UnexpectedEndError("something else has changed the destination")


def other_options(source: LogStore, destination: LogStore) -> Iterator[str]:
    theirs = attrs.asdict(fixed(source.options()))
    for option, own in attrs.asdict(fixed(destination.options())).items():
        if own != theirs[option]:
            yield f"{option} is {own!r} in the destination, and {theirs[option]!r} in the source"


def losses(source: LogStore, destination: LogStore) -> Iterator[str]:
    for lane in range((options := destination.options()).lanes):
        goal, held = source.lane_info(lane), destination.lane_info(lane)
        lost = goal.lost_from(goal.start) - goal.lost_from(max(goal.start, held.end))
        if (lacking := held.lost_from(goal.start) - lost) > 0:
            where = lane_name(lane, options.buckets)
            yield f"{where}: the destination has removed or lost {lacking} earlier messages"
