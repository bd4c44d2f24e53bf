"""Reading through any back end's log: a range of its frames, and a check of all that it holds."""

import contextlib
from collections.abc import Generator, Iterator

import attrs

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.findings import Finding, VerifiedLog, finding_of
from kvlog_store.format.frames import Frame, decode_body
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import MarkerRecord, lane_name


def frames_between(log: LogStore, lane: int, start: int, end: int) -> Generator[Frame, None, None]:
    """Those that have a position from `start` and before `end`."""
    with contextlib.closing(log.cursor(lane, start)) as cursor:
        while cursor.position < end and (frames := cursor.read()):
            yield from (frame for frame in frames if frame.position < end)
            continue  # for signals: see threads.py


def verify_by_reading(store: Store, name: str) -> VerifiedLog:
    """Read every marker and message. It finds only the first damage in each lane."""
    damage: list[Finding] = []
    messages, newer = 0, None

    @contextlib.contextmanager
    def noting_damage(where: str) -> Iterator[None]:
        nonlocal newer
        try:
            yield
        except UnsupportedFormatError as error:
            newer = newer or str(error)
        except CorruptionError as error:
            damage.append(attrs.evolve(finding_of(error), file=error.file or where))

    with (
        noting_damage(f"log {name!r}"),
        contextlib.closing(store.open_log(name, None, store.timeouts)) as log,
    ):
        markers: dict[str, list[MarkerRecord]] = {}
        with noting_damage(f"log {name!r}"):
            for marker in log.markers.names():
                with noting_damage(f"marker {marker!r}"):
                    markers[marker] = log.markers.load(marker) or []
        options = log.options()
        for lane in range(options.lanes):
            with noting_damage(f"log {name!r}, {lane_name(lane, options.buckets)}"):
                info = log.lane_info(lane)
                for frame in frames_between(log, lane, info.start, info.end):
                    messages += len(decode_body(frame).contents)
                for marker, records in markers.items():
                    if records and records[lane].progress.position > info.end:
                        raise CorruptionError(f"marker {marker!r} is past the lane's end")
                    continue  # for signals: see threads.py
    return VerifiedLog(name=name, messages=messages, damage=tuple(damage), unsupported=newer)
