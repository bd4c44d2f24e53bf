"""The marker that a follower holds in its source, at the ends that the destination has on disk.

It keeps `delete_when_read` and compaction from taking what is not copied yet, and its lag is the
follower's. It has no member, so a follower that is killed leaves nothing to wait for, and the
source's log can be deleted or repaired beside a living one.
"""

import contextlib
from collections.abc import Sequence

import xxhash

from kvlog.copying.link import Link
from kvlog.standby import BACKUP_SUFFIX, UPLOAD_SUFFIX
from kvlog_readers.markers import MAX_MARKER_NAME_BYTES
from kvlog_store.clock import Deadline
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError, KvlogError, LogNotFoundError, StoreBusyError
from kvlog_store.protocol import LogStore
from kvlog_store.records import FORMAT_VERSION, Progress
from kvlog_store.redaction import printable
from kvlog_store.rows import shortened

_RETRY_SECONDS, _RETRY_BUSY_SECONDS = 60.0, 0.5


def hold_name(destination: str, rename: str | None) -> str:
    text, suffix = destination, BACKUP_SUFFIX
    if rename is not None:
        text, suffix = f"{destination} as {rename}", UPLOAD_SUFFIX
    data, room = text.encode(errors="backslashreplace"), MAX_MARKER_NAME_BYTES - len(suffix)
    text = printable(data.decode())
    if len(text.encode()) > room:
        text = f"{shortened(text, room - 9)}~{xxhash.xxh32_hexdigest(data)}"
    return text + suffix


class Hold:
    """A source that refuses it is followed all the same."""

    def __init__(self, log: str, name: str) -> None:
        self._log = log
        self._name = name
        self._lanes: list[Progress] = []
        self._is_new = self._has_warned = False
        self._retry = Deadline(0)

    @property
    def ends(self) -> list[int]:
        return [each.position for each in self._lanes]

    @property
    def can_move(self) -> bool:
        return self._retry.passed()

    def take(self, source: LogStore) -> None:
        self._lanes = []
        self.move(source, [], [])

    def move(self, source: LogStore, ends: Sequence[int], missed: Sequence[int]) -> bool:
        """`missed` is added to its counters. False if it has not moved."""
        if not self.can_move:
            return False
        try:
            self._move(source, ends, missed)
        except LogNotFoundError:
            raise
        except KvlogError as error:
            is_busy = isinstance(error, StoreBusyError)
            self._lanes, self._retry = (
                [],
                Deadline(_RETRY_BUSY_SECONDS if is_busy else _RETRY_SECONDS),
            )
            if not (self._has_warned or is_busy):
                logger.warning("log %r: the copy holds no marker in it: %s", self._log, error)
                self._has_warned = True
            return False
        return True

    def _move(self, source: LogStore, ends: Sequence[int], missed: Sequence[int]) -> None:
        markers = source.markers
        if source.identity.format < FORMAT_VERSION:
            raise ConfigError(
                "it is of an older format, and a marker would close it to that release"
            )
        if not self._lanes or (ends and markers.load(self._name) is None):
            with markers.exclusive():
                self._is_new |= markers.load(self._name) is None
                infos = map(source.lane_info, range(source.latest_options().lanes))
                markers.create(self._name, [Progress(position=info.start) for info in infos])
            self._lanes = [record.progress for record in markers.load(self._name) or ()]
        olds = [*self._lanes, *[Progress()] * len(ends)]
        lanes = [
            Progress(
                position=end,
                missed=old.missed + lost,
                handled=old.handled + max(0, end - old.position - lost),
            )
            for old, end, lost in zip(olds, ends, missed, strict=False)
        ]
        if lanes and lanes != self._lanes:
            markers.reset(self._name, lanes)
            self._lanes = lanes

    def undo(self, link: Link) -> None:
        """For a follower that is refused: the source is left as it was."""
        with contextlib.suppress(KvlogError):
            if self._is_new:
                link.source.markers.delete(self._name)
