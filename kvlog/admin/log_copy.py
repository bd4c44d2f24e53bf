"""`copy`: logs from one location to another, frame by frame.

Rules:

- A message has the same position on both sides, so the destination's ends are all the state that
  a second run needs, and each append names the end that it expects.
- Markers are read before the messages and written after them, so none is ever ahead of the copy.
  That holds across a log and its dead-letter logs, since messages pass between them.
- The destination gets the source's id before any message, so cursors hold in both. A source of
  format 1 has none, and its copy takes cursors without one.
- The destination removes nothing from its first change until the last marker is in place.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

import attrs

from kvlog.admin.family import family, heads, public_names
from kvlog.admin.lane_copy import LaneCopy
from kvlog.admin.marker_copy import MarkerCopy
from kvlog.keys.receipts import Receipts
from kvlog.validation import check_log_name
from kvlog_store.diagnostics import logger
from kvlog_store.errors import (
    ConfigError,
    IncompatibleMarkerError,
    LogNotFoundError,
    UnsupportedFormatError,
)
from kvlog_store.locations import open_store
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import SHAPE, Progress, Provisional, StoredOptions, fixed
from kvlog_store.rows import Rows, rows_or_repeats


@attrs.frozen(kw_only=True)
class CopyProgress:
    """How many of the messages that the destination lacked of a log have been copied."""

    log: str
    done: int
    total: int


@attrs.frozen(kw_only=True)
class CopiedLog:
    name: str
    messages: int
    """Those that this run added to the destination."""
    markers: tuple[str, ...] = ()
    """Those that now stand where the source's stood."""
    notes: tuple[str, ...] = ()
    """Where the copy differs from the source, and what it overwrote, a sentence each."""
    keeps_cursors: bool = True
    """False if the destination was open, and so could not be given the source's id."""
    unsupported: str | None = None
    """What a newer kvlog has stored, because of which this log was left out."""


@attrs.frozen(kw_only=True)
class CopyReport:
    logs: tuple[CopiedLog, ...]

    @property
    def messages(self) -> int:
        return sum(log.messages for log in self.logs)


def copy(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    log: str | None = None,
    *,
    progress: Callable[[CopyProgress], object] | None = None,
) -> CopyReport:
    """Copy one log and its dead letters, or every log, with options and markers.

    The source may be in use. Running it again copies only what the destination lacks.
    """
    if log is not None:
        check_log_name(log)
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is a callable, not {type(progress).__name__}")
    with (
        contextlib.closing(open_store(source, read_only=True)) as origin,
        contextlib.closing(open_store(destination, read_only=False)) as target,
        contextlib.closing(open_store(destination, read_only=True)) as untouched,
    ):
        if origin.location == target.location:
            raise ConfigError(f"the source and the destination are both {origin.location}")
        names = sorted(heads(public_names(origin)), key=len) if log is None else [log]
        if not names:
            raise LogNotFoundError(f"there are no logs in {origin.location}")
        copied: dict[str, CopiedLog] = {}

        @contextlib.contextmanager
        def unless_newer(name: str) -> Iterator[None]:
            try:
                yield
            except UnsupportedFormatError as error:
                copied[name] = CopiedLog(name=name, messages=0, unsupported=str(error))

        for name in names:
            with unless_newer(name):
                for member in family(name, origin.log_names):
                    _LogCopy(origin, untouched, member).check()  # a refusal precedes any change
        for name in list(name for name in names if name not in copied):
            with unless_newer(name):
                steps = [_LogCopy(origin, target, n) for n in family(name, origin.log_names)]
                for step in steps:
                    step.copy_messages(progress or (lambda _: None))
                copied.update((step.name, step.finish()) for step in steps)
    left_out = {name: found.unsupported for name, found in copied.items() if found.unsupported}
    if len(left_out) == len(names):
        raise UnsupportedFormatError("; ".join(left_out.values()))
    for name, reason in left_out.items():
        logger.warning("log %r was not copied: %s", name, reason)
    return CopyReport(logs=tuple(copied[name] for name in sorted(copied)))


def _keeping_all(options: StoredOptions) -> StoredOptions:
    # `max_bytes` stays: it sets the size of segments, and with "refuse" it removes nothing.
    return attrs.evolve(
        options, ttl=None, delete_when_read=False, when_full="refuse", compact=False
    )


class _LogCopy:
    """The copy of one log. It keeps the log open only during a step."""

    def __init__(self, origin: Store, target: Store, name: str) -> None:
        self.name = name
        self._origin = origin
        self._target = target
        self._messages = 0
        self._keeps_cursors = True
        self._notes: list[str] = []
        self._markers: dict[str, list[tuple[Progress, Rows]]] = {}
        with self._open(origin) as source:
            self._options = source.options()
            if isinstance(self._options, Provisional) and source.lane_info(0).end:
                self._options = fixed(source.latest_options())
            for marker in source.markers.names():
                if (records := source.markers.load(marker)) is None:
                    self._notes.append(f"marker {marker!r} is gone or has lost its name; left out")
                else:
                    self._markers[marker] = list(
                        rows_or_repeats(source.markers, marker, lane, record.progress)
                        for lane, record in enumerate(records[: self._options.lanes])
                    )

    def check(self) -> None:
        with self._open(self._origin) as source:
            try:
                opened = self._open(self._target)
            except LogNotFoundError:
                return
            with opened as destination:
                self._plan(source, destination)

    def copy_messages(self, report: Callable[[CopyProgress], object]) -> None:
        self._carry_identity()
        with self._open(self._origin) as source, self._open(self._target) as destination:
            lanes = self._plan(source, destination)
            own = fixed(destination.options())
            if own not in map(fixed, (self._options, _keeping_all(self._options))):
                self._note_options(own)
            if any(lane.behind for lane in lanes):
                _set_options(destination, _keeping_all(self._options))
            total = sum(lane.wanted for lane in lanes)
            report(CopyProgress(log=self.name, done=0, total=total))
            for lane in lanes:
                for count in lane.copy():
                    self._messages += count
                    report(CopyProgress(log=self.name, done=self._messages, total=total))
                self._notes += lane.notes()
            with (
                self._receipts(self._origin, source) as theirs,
                self._receipts(self._target, destination) as ours,
            ):
                ours.take_from(theirs)
            if self._messages != total:  # the source's retention got to some of them first
                report(CopyProgress(log=self.name, done=self._messages, total=self._messages))

    def _carry_identity(self) -> None:
        """Create the destination, or change its identity, which needs it closed."""
        with self._open(self._origin) as source:
            options, timeouts = _keeping_all(self._options), self._target.timeouts
            wanted = source.identity.current()
            with contextlib.closing(
                self._target.open_log(self.name, options, timeouts, wanted)
            ) as destination:
                if isinstance(destination.options(), Provisional):
                    destination.configure(self._shaped)
                held = destination.identity
                if wanted.id != source.identity.id:  # it has none
                    wanted = attrs.evolve(held, upgraded=True)
                if held == wanted:
                    return
                empty = all(lane.empty for lane in self._plan(source, destination))
        try:
            self._target.change_identity(self.name, lambda now: wanted if now == held else now)
        except ConfigError:  # it is open, which does not stop a copy
            self._keeps_cursors = False
            return
        if wanted.id != held.id and not empty:
            self._notes.append("the destination now has the source's id; its own cursors are void")

    def _shaped(self, own: StoredOptions) -> StoredOptions:
        """A destination that nobody has given a shape takes the source's."""
        if isinstance(self._options, Provisional) or not isinstance(own, Provisional):
            return own
        shape = {option: getattr(self._options, option) for option in SHAPE}
        return attrs.evolve(fixed(own), **shape)

    def finish(self) -> CopiedLog:
        with self._open(self._target) as destination:
            ends = [destination.lane_info(lane).end for lane in range(self._options.lanes)]
            # After a power cut, a source that nobody has opened can have a marker past its end.
            placed = list(
                marker
                for marker, lanes in self._markers.items()
                if self._place(destination, marker, lanes, ends)
            )
            _set_options(destination, self._options)
        return CopiedLog(
            name=self.name,
            messages=self._messages,
            markers=tuple(placed),
            notes=tuple(self._notes),
            keeps_cursors=self._keeps_cursors,
        )

    def _open(self, store: Store) -> contextlib.closing[LogStore]:
        return contextlib.closing(store.open_log(self.name, None, store.timeouts))

    def _receipts(self, store: Store, log: LogStore) -> contextlib.closing[Receipts]:
        return contextlib.closing(Receipts(store, self.name, log, store.timeouts))

    def _plan(self, source: LogStore, destination: LogStore) -> list[LaneCopy]:
        where = f"log {self.name!r} in {self._target.location}"
        if isinstance(destination.options(), Provisional):
            return []  # it takes any shape, and is given that before any message
        for option in SHAPE:
            wanted, found = getattr(self._options, option), getattr(destination.options(), option)
            if found != wanted:
                raise ConfigError(
                    f"{where} has {option}={found!r}, and the source has {wanted!r}; "
                    "a copy keeps a log's shape"
                )
        lanes = [LaneCopy(source, destination, n) for n in range(self._options.lanes)]
        for lane in lanes:
            if lane.diverges():
                raise ConfigError(
                    f"{where} holds other messages than the source ({lane.name}); "
                    "delete it there, or copy to another location"
                )
        identities = source.identity, destination.identity
        if not (
            source.identity.id == destination.identity.id
            or all(identity.upgraded or identity.id is None for identity in identities)
            or all(lane.empty for lane in lanes)
            or any(lane.shares_a_frame for lane in lanes)
        ):
            raise ConfigError(
                f"{where} is another log of that name: it has another id, and no message of the "
                "source; delete it there, or copy to another location"
            )
        return [] if isinstance(self._options, Provisional) else lanes

    def _note_options(self, own: StoredOptions) -> None:
        for option, old in attrs.asdict(own).items():
            if (new := getattr(self._options, option)) != old:
                self._notes.append(f"{option} was {old!r} in the destination, and is now {new!r}")

    def _place(
        self,
        destination: LogStore,
        marker: str,
        lanes: list[tuple[Progress, Rows]],
        ends: list[int],
    ) -> bool:
        """Move a marker forward. True if it then stands where it is wanted."""
        copy = MarkerCopy(destination, marker, lanes, ends)
        if copy.behind:
            _set_options(destination, _keeping_all(self._options))
            try:
                copy.run()
            except IncompatibleMarkerError:
                self._notes.append(f"marker {marker!r} is in use in the destination; it stays")
                return False
        if ahead := copy.is_ahead:
            self._notes.append(
                f"marker {marker!r} is further on in the destination; it was not moved back"
            )
        return not ahead


def _set_options(log: LogStore, options: StoredOptions) -> None:
    def change(own: StoredOptions) -> StoredOptions:
        if isinstance(own, Provisional):
            return options
        return attrs.evolve(fixed(options), **{option: getattr(own, option) for option in SHAPE})

    if change(own := log.options()) != own:
        log.configure(change)
