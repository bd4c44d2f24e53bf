"""What the demo's processes do. These are ordinary users of kvlog."""

from multiprocessing.connection import Connection
from pathlib import Path
from typing import BinaryIO

import attrs

from kvlog import Batch, Log, LogManager, ReadMarker

PRODUCERS = 4
MARKER = "demo"


@attrs.frozen(kw_only=True)
class Job:
    location: str = attrs.field(repr=False)
    log: str
    paths: list[Path]
    lines: int

    @property
    def batch_size(self) -> int:
        """Small enough that even a few lines reach every producer, and that markers are saved."""
        return max(1, min(5000, self.lines // 50))


def produce(parent: Connection, log: Log[bytes], blocks: list[tuple[str, list[bytes]]]) -> None:
    """In a forked child, with its parent's log."""
    confirmations = [log.add_many(messages, key) for key, messages in blocks]
    parent.send(sum(confirmation.result() for confirmation in confirmations))


class _Recorder:
    """Writes down what arrives. After `halt_after` messages it stops in mid-batch, to be killed."""

    def __init__(self, parent: Connection, journal: BinaryIO, halt_after: int | None) -> None:
        self._parent = parent
        self._journal = journal
        self._left = halt_after

    def read_batch(self, messages: Batch[bytes]) -> None:
        contents = messages.contents[: self._left]
        self._journal.write(b"\n".join([*contents, b""]))
        self._journal.flush()
        if self._left is not None:
            self._left -= len(contents)
            if not self._left:
                self._parent.send("partway")
                self._parent.poll(None)
                raise SystemExit("the demo ended without killing its reader")


def read(parent: Connection, job: Job, journal: Path, halt_after: int | None) -> None:
    with LogManager(job.location) as manager, journal.open("wb") as file:
        log = manager.open_log(job.log, create=False, read_batch_size=job.batch_size)
        parent.send("ready")
        recorder = _Recorder(parent, file, halt_after)
        reader = log.register_reader(ReadMarker.from_identifier_or_start(MARKER), recorder)
        reader.wait_until_caught_up()
    parent.send("caught up")
